//! Labels, and finding runs, through each front end.

use serde_json::{Value, json};
use turnhost::{CallContext, Effect, RunQuery, Tool, ToolDefinition, ToolOutput, Turn};

use crate::support::{postgres::Postgres, *};

fn titles(runs: &[Value]) -> Vec<&str> {
    runs.iter().map(|run| run["title"].as_str().unwrap_or("with history")).collect()
}

fn runs_are_found_alike_by_the_command_and_over_http(world: World) {
    let world = world.script([calls([write("a", "b")]), say("Done."), say("Again.")]);
    let first = world
        .cli(&["run", "--json", "--label", "team=a=b", "--label", "für=größe", "Refund order 42"])
        .exits(0);
    let thread = first.thread();
    world.cli(&["run", "--continue", "--thread", &thread, "--label", "team=c", "And order 43"]).exits(0);
    let server = world.serve(&[]);
    for body in [
        json!({ "prompt": "Refund order 44", "ask": ["write"], "labels": { "team": "c" } }),
        json!({ "prompt": "Ship order 45", "max_steps": 1, "history": [{ "role": "user", "text": "refund" }] }),
    ] {
        server.settle(server.post("/v1/runs", body).header("location"));
    }
    type Filters<'a> = &'a [(&'a str, &'a str)];
    let cases: [(Filters, &[&str]); 8] = [
        (&[("q", "REFUND order")], &["Refund order 44", "Refund order 42"]),
        (&[("q", " "), ("thread", &thread[..8])], &["And order 43", "Refund order 42"]),
        (&[("label", "team=a=b")], &["Refund order 42"]),
        (&[("label", "team=c"), ("label", "für=größe")], &["And order 43"]),
        (&[("label", "team=c"), ("status", "parked")], &["Refund order 44"]),
        (&[("reason", "budget"), ("q", "ship")], &["with history"]),
        (&[("reason", "approval"), ("q", "order")], &["Refund order 44"]),
        (&[("label", "team=C")], &[]),
    ];
    for (filters, expected) in cases {
        let query = url::form_urlencoded::Serializer::new(String::new()).extend_pairs(filters).finish();
        let page = server.get(&format!("/v1/runs?{query}")).json(200);
        assert_eq!(titles(page["runs"].as_array().unwrap()), expected, "{query}");
        let mut command = world.command(&["runs", "--json"]);
        command.args(filters.iter().map(|(name, value)| format!("--{name}={value}")));
        assert_eq!(titles(&Live::start(command).finish().exits(0).events()), expected, "{query}");
    }
    let page = server.get("/v1/runs?q=refund&limit=1").json(200);
    let rest = server.get(&format!("/v1/runs?q=refund&before={}", text(&page["next"]))).json(200);
    assert_eq!(rest["runs"][0]["labels"], json!({ "team": "a=b", "für": "größe" }));

    let many: String = (0..65).map(|index| format!("{index}+")).collect();
    for query in ["label=team", "reason=tired", "q=%3F%21", "q=a&q=b", "labels=a%3Db", &format!("q={many}")] {
        server.get(&format!("/v1/runs?{query}")).problem(400, "invalid_input");
    }
    server.get("/v1/runs?thread=zzz").problem(404, "not_found");
}

#[test]
fn runs_are_found_by_words_labels_thread_and_reason() {
    runs_are_found_alike_by_the_command_and_over_http(World::new());
}

#[test]
#[ignore = "needs TEST_POSTGRES_BIN, which tests/run sets"]
fn runs_are_found_on_postgres() {
    let server = Postgres::shared();
    runs_are_found_alike_by_the_command_and_over_http(
        World::new().env("TURNHOST_STORE", server.url(&server.database())),
    );
}

struct Whose;

#[turnhost::async_trait]
impl Tool for Whose {
    type Arguments = Value;

    fn definition(&self) -> ToolDefinition {
        ToolDefinition::new("whose", "Say whose.", json!({ "type": "object" })).effect(Effect::Read)
    }

    async fn call(&self, _: Value, context: &CallContext) -> ToolOutput {
        ToolOutput::ok(json!(context.labels()).to_string())
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn labels_reach_commands_mcp_servers_and_an_embedders_tools_after_a_park() {
    let proposed =
        [shell("printf %s \"$TURNHOST_LABELS\""), call("test__where", json!({})), call("whose", json!({}))];
    let world = World::new().script(proposed.map(|call| calls([call])).into_iter().chain([say("Done.")]));
    let server = repository().join("host/src/tool/mcp/test_server.py");
    let settings = format!("[mcp.test]\ncommand = 'python3'\nargs = ['{}']", server.display());
    let host = world.host().config(settings).tool(Whose).build().unwrap();
    let run = host.start(Turn::new("Go").label("tenant", "it's \"7\"")).await.unwrap();
    let id = run.id();
    host.approve(id, run.wait().await.unwrap().pending[0].call).await.unwrap();
    host.resume(id).await.unwrap().wait().await.unwrap();

    let (journal, labels) = (world.journal(&id.to_string()), json!({ "tenant": "it's \"7\"" }));
    let outputs = json_lines(&journal.outputs().join("\n"));
    let meta = &outputs[1]["meta"];
    assert_eq!([&outputs[0], &meta["turnhost/labels"], &outputs[2]], [&labels; 3]);
    assert_eq!([&meta["turnhost/run"], &meta["turnhost/thread"]], [&json!(id), &json!(journal.thread())]);
    assert_eq!(host.runs(RunQuery::default().label("tenant", "it's \"7\"")).await.unwrap()[0].run, id);
}

#[test]
fn a_fork_keeps_the_labels_and_adds_its_origin_and_a_plain_follow_up_has_its_own() {
    let world = World::new().script([say("One."), say("Two."), say("Three.")]);
    let labels = |ran: &Ran| ran.all("run.started")[0]["labels"].clone();
    let first = world.run(&["--label", "team=a", "--key", "k"]).exits(0);
    assert_has(&world.cli(&["show", &first.id()]).stdout, "team=a");
    world.run(&["--label", "team=b", "--key", "k"]).refused(&["another request"]);

    let fork = world.cli(&["fork", "--json", &first.id(), "--at", "0"]).exits(0);
    assert_eq!(labels(&fork), json!({ "team": "a", "forked_from": first.id(), "forked_at": "0" }));
    let forks =
        world.cli(&["runs", "--json", "-q", "task", "--label", &format!("forked_from={}", first.id())]);
    assert_eq!(forks.events()[0]["run"], fork.id());
    let next =
        |flags: &[&str]| world.cli(&[&["run", "--json", "--thread", &fork.thread(), "More"], flags].concat());
    assert_eq!(labels(&next(&["--continue"]).exits(0)), json!({ "team": "a" }));
    assert_eq!(labels(&next(&[]).exits(0)), json!({}));
}

#[test]
fn a_bad_label_is_refused_before_anything_is_stored() {
    let world = World::new().script([say("Done.")]).env("TURNHOST_API_KEY", "key-0123456789");
    for (label, words) in [
        ("team", "KEY=VALUE"),
        ("=a", "no key"),
        ("a=b\nc", "control character"),
        ("forked_at=1", "forks"),
        ("a=key-0123456789", "secrets"),
        (&format!("a={}", "x".repeat(257)), "256"),
    ] {
        world.cli(&["run", "Go", "--label", label]).refused(&[words]);
    }
    let server = world.serve(&[]);
    let many: serde_json::Map<_, _> = (0..33).map(|index| (index.to_string(), json!(""))).collect();
    server.try_start(json!({ "labels": many })).problem(413, "limit_exceeded");
    server.try_start(json!({ "labels": { "a=b": "c" } })).problem(400, "invalid_input");
    server.try_start(json!({ "labels": { "a": 1 } })).problem(400, "invalid_input");
    assert_eq!(server.get("/v1/runs").json(200)["runs"], json!([]));
}
