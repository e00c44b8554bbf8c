//! A server under more than it can take. Each run that waits says why, and goes on once the cause is gone.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use serde_json::{Value, json};

use crate::support::{provider::*, *};

fn wait_for_status(server: &Server, paths: &[String], status: &str) -> Vec<Value> {
    let reached = |path: &String| {
        wait_until(&format!("{path} is {status}"), || server.get(path).json(200)["status"] == status);
        server.get(path).json(200)
    };
    paths.iter().map(reached).collect()
}

fn rate_limited(seconds: &str) -> Reply {
    Reply::error(429, "rate_limit_error", "slow down").header("retry-after", seconds)
}

#[test]
fn queued_runs_share_a_providers_long_pause() {
    let provider = Provider::answering(|_| rate_limited("300"));
    let world = World::new().provider(&provider, Api::Chat);
    let server = world.serve(&["--max-runs", "2"]);
    let paths: Vec<_> = (0..20).map(|_| server.start(json!({}))).collect();
    for run in wait_for_status(&server, &paths, "parked") {
        assert_eq!(
            (&run["reason"], &run["error"]["code"]),
            (&json!("provider"), &json!("provider_unavailable"))
        );
        assert_has(text(&run["error"]["message"]), "slow down");
    }
    assert!(provider.count() <= 2, "{} requests", provider.count());
}

#[test]
fn after_a_pause_one_run_probes_and_the_others_follow() {
    let is_back = Arc::new(AtomicBool::new(false));
    let state = is_back.clone();
    let provider = Provider::answering(move |_| {
        if state.load(Ordering::SeqCst) { Reply::say("Done.") } else { rate_limited("7") }
    });
    let world = World::new().provider(&provider, Api::Chat);
    let server = world.serve(&[]);
    let is_waiting = |path: &String| server.get(path).json(200)["error"]["code"] == "provider_unavailable";
    let mut paths = vec![server.start(json!({}))];
    wait_until("the first run says why it waits", || is_waiting(&paths[0]));
    paths.extend((0..5).map(|_| server.start(json!({}))));
    wait_until("all say why they wait", || paths.iter().all(is_waiting));
    provider.wait_for_requests(2);
    is_back.store(true, Ordering::SeqCst);
    assert!(wait_for_status(&server, &paths, "completed").iter().all(|run| run["error"].is_null()));
    // Each request that failed was the only one of its pause.
    let retries =
        paths.iter().map(|path| world.journal(&path["/v1/runs/".len()..]).each("model.retry", "reason"));
    let failed = retries.flatten().filter(|reason| !reason.contains("leave the provider alone")).count();
    assert!(failed <= 3 && provider.count() == failed + 6, "{failed} of {} failed", provider.count());
}

#[test]
#[ignore = "needs python3"]
fn only_a_run_that_is_driven_starts_its_mcp_servers() {
    let gate = Gate::default();
    let held = gate.clone();
    let provider = Provider::answering(move |request| match request.body.contains("test__") {
        true => Reply::say("It has the tools.").after(&held),
        false => Reply::say("It lacks them."),
    });
    let world = World::new().provider(&provider, Api::Chat);
    let (log, program) = (world.path("starts"), repository().join("host/src/tool/mcp/test_server.py"));
    let command = format!("echo >> {}; exec python3 {}", log.display(), program.display());
    let world = world.config(&format!("[mcp.test]\ncommand = 'sh'\nargs = ['-c', '{command}']"));
    let starts = || std::fs::read_to_string(&log).unwrap().lines().count();

    let server = world.serve(&["--max-runs", "1"]);
    let paths: Vec<_> = (0..65).map(|_| server.start(json!({ "ask": ["test__*"] }))).collect();
    for _ in 0..5 {
        server.try_start(json!({})).problem(429, "queue_full");
    }
    assert_eq!(starts(), 1);
    for path in &paths[2..] {
        server.post(&format!("{path}/cancel"), json!({})).text(200);
    }
    gate.open();
    let queued = wait_for_status(&server, &paths[..2], "completed").remove(1);
    assert_eq!((text(&queued["reply"]), starts()), ("It has the tools.", 2));
    assert!(world.journal(text(&queued["run"])).all("run.warning").is_empty());
    world.cli(&["replay", text(&queued["run"])]).exits(0);
}

fn server_with_few_descriptors(world: &World) -> Server {
    let mut command = world.program("sh");
    let script = r#"ulimit -n 160 && exec "$0" serve --json --listen 127.0.0.1:0 --max-runs 300"#;
    command.args(["-c", script, env!("CARGO_BIN_EXE_turnhost")]).env("TURNHOST_TOKEN", TOKEN);
    Server::await_address(Live::start(command))
}

#[test]
fn a_server_that_denies_the_shell_has_room_for_more_runs() {
    let steps = [calls([write("f", "ok"), call("read", json!({ "path": "f" }))]), say("Done.")];
    let denial = "rules = [{ tool = 'shell', action = 'deny' }]";
    let world = World::new().script(steps).config(denial);
    let server = server_with_few_descriptors(&world);
    let paths: Vec<_> = (0..24).map(|_| server.start(json!({}))).collect();
    assert_has(&server.get("/metrics").text(200), "max 12\n");
    for run in wait_for_status(&server, &paths, "completed") {
        assert_eq!(world.journal(text(&run["run"])).statuses(), ["ok", "ok"]);
    }

    // Through a driver, the file tools need a process too.
    let driver = "driver = 'own'\n[drivers.own]\nkind = 'command'\nprogram = ['/bin/true']";
    let world = World::new().script([say("Done.")]).config(&format!("{denial}\n{driver}"));
    assert_has(&server_with_few_descriptors(&world).get("/metrics").text(200), "max 6\n");
}

#[test]
fn a_server_admits_only_the_runs_that_fit_its_limit_on_open_files() {
    let steps = [calls([shell("sleep 1; echo ok > f"), call("read", json!({ "path": "f" }))]), say("Done.")];
    let world = World::new().script(steps);
    let server = server_with_few_descriptors(&world);
    let paths: Vec<_> = (0..24).map(|_| server.start(json!({}))).collect();
    assert_has(&server.get("/metrics").text(200), "max 6\n");
    for run in wait_for_status(&server, &paths, "completed") {
        assert_eq!(world.journal(text(&run["run"])).statuses(), ["ok", "ok"]);
    }
    let log = server.stop().stderr;
    assert!(log.contains("has room for 6 live runs") && !log.contains("short of"), "{log}");
}
