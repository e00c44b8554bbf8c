//! Webhooks, to a receiver on the loopback. The official `standardwebhooks` library checks their signatures.

use std::{
    collections::BTreeMap,
    fs,
    io::Read,
    net::TcpListener,
    sync::atomic::{AtomicUsize, Ordering},
};

use bytes::Bytes;
use hyper::{Request, Response};
use serde_json::{Value, json};

use crate::support::{
    postgres::{Postgres, free_port},
    *,
};

const SECRET: &str = "whsec_dGhlIHNlY3JldCBvZiB0aGUgdGVzdHM/Pz8+Pj4=";

fn with_webhook(world: World, url: &str, more: &str) -> World {
    let settings = format!("[webhooks.app]\nurl = '{url}'\nsecret_env = 'HOOK_SECRET'\n{more}");
    world
        .env("HOOK_SECRET", SECRET)
        .config(&settings)
        .script([calls([write("a", "é\u{2028}\0")]), say("Done.")])
}

fn id(request: &Request<Bytes>) -> String {
    request.headers()["webhook-id"].to_str().unwrap().to_owned()
}

fn payloads(receiver: &Service) -> Vec<Value> {
    receiver.requests().iter().map(|request| serde_json::from_slice(request.body()).unwrap()).collect()
}

/// Runs the official library on `requests`.
fn verify(world: &World, secret: &str, requests: &[Request<Bytes>]) -> Ran {
    let lines = requests.iter().map(|request| {
        let headers: BTreeMap<_, _> =
            request.headers().iter().map(|(name, value)| (name.as_str(), value.to_str().unwrap())).collect();
        format!("{}\n", json!({ "headers": headers, "body": str::from_utf8(request.body()).unwrap() }))
    });
    fs::write(world.path("requests"), lines.collect::<String>()).unwrap();
    let mut python = world.program(std::env::var("TEST_API_PYTHON").expect("tests/run sets TEST_API_PYTHON"));
    python.arg(repository().join("tests/api/verify_webhooks.py")).arg(secret).arg(world.path("requests"));
    Live::start(python).finish()
}

fn nothing_is_lost(world: World) {
    // No other test takes a port of this address while nothing listens.
    let address = format!("127.0.0.2:{}", free_port());
    let world = with_webhook(world, &format!("http://{address}/hook"), "events = ['*']");
    let start = |server: &Server| {
        let run = server.settle(&server.start(json!({ "ask": ["write"], "labels": { "customer": "42" } })));
        text(&run["run"]).to_owned()
    };
    // Nothing listens.
    let server = world.serve(&[]);
    let mut runs = vec![start(&server), start(&server)];
    server.process.crash();

    // The receiver takes a request and never answers, so the host dies with that attempt in flight.
    let silent = TcpListener::bind(&address).unwrap();
    let server = world.serve(&[]);
    runs.push(start(&server));
    let (mut connection, _) = silent.accept().unwrap();
    connection.read_exact(&mut [0; 100]).unwrap();
    server.process.crash();
    drop((silent, connection));
    // A process that another test is starting holds the socket until it has executed its program.
    wait_until("the port is closed", || std::net::TcpStream::connect(&address).is_err());

    // Two hosts share what is queued, and add to it.
    let receiver = Service::at(&address, |_| Response::builder().status(204).body(Bytes::new()).unwrap());
    let servers = [world.serve(&[]), world.serve(&[])];
    for (run, server) in runs.iter().zip(&servers) {
        world.cli(&["approve", run]).exits(0);
        wait_until("it completes", || server.settle(&format!("/v1/runs/{run}"))["status"] == "completed");
    }
    servers[0].post(&format!("/v1/runs/{}/cancel", runs[2]), json!({})).json(200);

    let mut expected = BTreeMap::new();
    for journal in runs.iter().map(|run| world.journal(run)) {
        for mut event in journal.events() {
            event["thread"] = journal.thread().into();
            event["labels"] = json!({ "customer": "42" });
            expected.insert(format!("msg_{}_{}_app", text(&event["run"]), event["seq"]), event);
        }
    }
    wait_until("every event has come", || {
        let ids: Vec<_> = receiver.requests().iter().map(id).collect();
        expected.keys().all(|id| ids.contains(id))
    });
    for server in servers {
        server.stop();
    }
    assert_has(&world.cli(&["doctor"]).stdout, "deliveries that wait: none");

    let requests = receiver.requests();
    let verified = verify(&world, SECRET, &requests).exits(0).events();
    assert!(verified.len() == requests.len() && expected.len() > 25);
    for (request, payload) in requests.iter().zip(verified) {
        let event = &expected[&id(request)];
        assert_eq!((&payload["type"], &payload["data"]), (&event["type"], event));
        humantime::parse_rfc3339(text(&payload["timestamp"])).unwrap();
    }
    assert_has(&verify(&world, "whsec_b3RoZXI=", &requests).exits(1).stderr, "No matching signature");
}

#[test]
#[ignore = "needs TEST_API_PYTHON, which tests/run sets"]
fn deliveries_verify_and_none_is_lost_to_a_killed_host_or_an_outage() {
    nothing_is_lost(World::new());
}

#[test]
#[ignore = "needs TEST_API_PYTHON and TEST_POSTGRES_BIN, which tests/run sets"]
fn deliveries_verify_and_none_is_lost_on_postgres() {
    let server = Postgres::shared();
    nothing_is_lost(World::new().env("TURNHOST_STORE", server.url(&server.database())));
}

#[test]
fn a_command_announces_a_waiting_approval_and_each_stop_before_it_exits() {
    let receiver = Service::answering(200, "");
    let world = with_webhook(World::new(), &receiver.url("/hook"), "");
    let run = world.run(&["--ask", "write"]).exits(3).id();
    world.cli(&["cancel", &run]).exits(0);
    let mut payloads = payloads(&receiver);
    payloads.sort_by_key(|payload| payload["data"]["seq"].as_u64());
    let told: Vec<_> =
        payloads.iter().map(|payload| json!([payload["type"], payload["data"]["status"]])).collect();
    assert_eq!(
        json!(told),
        json!([["approval.requested", null], ["run.stopped", "parked"], ["run.stopped", "cancelled"]])
    );
    assert_eq!(
        (&payloads[0]["data"]["run"], &payloads[0]["data"]["arguments"]["path"]),
        (&json!(run), &json!("a"))
    );
}

#[test]
fn only_a_2xx_ends_the_retries_and_a_receiver_that_is_away_holds_up_no_other() {
    let (elsewhere, attempts) = (Service::answering(200, ""), AtomicUsize::new(0));
    let redirect = elsewhere.url("/moved");
    let receiver = Service::start(move |_| {
        let status = [307, 500, 202][attempts.fetch_add(1, Ordering::SeqCst).min(2)];
        Response::builder().status(status).header("location", &redirect).body(Bytes::new()).unwrap()
    });
    let away = format!(
        "[webhooks.away]\nurl = 'http://127.0.0.1:{}/?key=hidden'\nsecret_env = 'HOOK_SECRET'",
        free_port()
    );
    let world = with_webhook(World::new(), &receiver.url("/hook"), &away);
    let server = world.serve(&[]);
    server.settle(&server.start(json!({})));
    wait_until("the third attempt has come", || receiver.requests().len() >= 3);
    let log = server.stop().stderr;
    assert!(log.contains("app was not delivered") && log.contains("307") && !log.contains("hidden"), "{log}");
    let requests = receiver.requests();
    assert!(requests.iter().all(|again| (id(again), again.body()) == (id(&requests[0]), requests[0].body())));
    assert_eq!(elsewhere.connections(), 0);

    // Its delivery outlasts its run, and goes once the webhook does.
    world.cli(&["gc", "--older-than", "0s"]).exits(0);
    assert_has(&world.cli(&["doctor"]).stdout, "wait: 1 for away\n");
    let world = world.config("");
    assert_has(&world.cli(&["gc", "--older-than", "0s", "--dry-run"]).exits(0).stderr, "no webhook away");
    assert_has(&world.cli(&["doctor"]).stdout, "wait: 1 for away\n");
    assert_has(&world.cli(&["gc", "--older-than", "0s"]).exits(0).stderr, "no webhook away");
    assert!(!world.cli(&["doctor"]).stdout.contains("deliveries"));
}

#[test]
fn a_receiver_that_is_busy_says_when_to_try_again() {
    let receiver = Service::start(|_| {
        Response::builder().status(429).header("retry-after", "200").body(Bytes::new()).unwrap()
    });
    let world = with_webhook(World::new(), &receiver.url("/hook"), "");
    world.run(&[]).exits(0);
    let wait = "SELECT due - created FROM deliveries";
    assert!(
        rusqlite::Connection::open(world.store())
            .unwrap()
            .query_row(wait, [], |row| row.get::<_, i64>(0))
            .unwrap()
            >= 200_000
    );
}

#[test]
fn a_host_without_the_secret_queues_for_one_that_has_it_and_the_secret_is_masked() {
    let receiver = Service::answering(200, "");
    let world = with_webhook(World::new(), &receiver.url("/hook"), "events = ['message.added']")
        .without("HOOK_SECRET");
    assert_has(&world.run(&[]).exits(0).stderr, "HOOK_SECRET is not set");
    world.cli(&["serve", "--listen", "127.0.0.1:0"]).refused(&["[webhooks.app]", "HOOK_SECRET is not set"]);
    assert_eq!(receiver.connections(), 0);

    let settings = fs::read_to_string(world.home().join("config.toml")).unwrap();
    let host = world.host().variable("HOOK_SECRET", SECRET).config(settings).build().unwrap();
    tokio::runtime::Runtime::new().unwrap().block_on(async {
        host.start(format!("Use {SECRET}")).await.unwrap().wait().await.unwrap();
        host.flush_webhooks().await;
    });
    let mut texts: Vec<_> =
        payloads(&receiver).iter().map(|payload| text(&payload["data"]["text"]).to_owned()).collect();
    texts.sort();
    assert_eq!(texts, ["Do the task.", "Use whsec_[secret]"]);
}

#[test]
fn a_wrong_table_is_refused_by_its_line_and_no_secret_is_shown() {
    let url = "http://me:password-0123@127.0.0.1:1/hook";
    for (table, words) in [
        ("url = 'example.com'\nsecret_env = 'A'".to_owned(), "http://"),
        (format!("url = '{url}'"), "secret_env"),
        (format!("url = '{url}'\nsecret_env = 'whsec_abcdefgh'"), "name of a variable"),
        (format!("url = '{url}'\nsecret_env = 'A'\nevents = ['run.stoped']"), "run.stoped"),
        (format!("url = '{url}'\nsecret_env = 'A'\nevents = ['model.delta']"), "not a stored event"),
        (format!("url = '{url}'\nsecret_env = 'A'\nevents = []"), "empty"),
    ] {
        let ran = World::new().config(&format!("[webhooks.app]\n{table}")).cli(&["runs"]);
        assert!(!ran.stderr.contains("password-0123") && !ran.stderr.contains("abcdefgh"), "{}", ran.stderr);
        ran.refused(&["line 1", words]);
    }
    let world = with_webhook(World::new(), url, "").env("HOOK_SECRET", "whsec_not base64!");
    world.cli(&["serve", "--listen", "127.0.0.1:0"]).refused(&["HOOK_SECRET is not a key in base64"]);
    let listed = world.cli(&["config"]).exits(0).stdout;
    assert!(listed.contains("webhooks.app") && !listed.contains("password-0123"), "{listed}");
}
