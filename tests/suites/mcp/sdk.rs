//! A server on the official SDK.

use super::*;
use crate::support::provider::*;

pub(super) fn modules() -> String {
    format!("{}/..", std::env::var("TEST_MCP_BIN").expect("tests/mcp/setup prints TEST_MCP_BIN"))
}

pub(super) fn script() -> String {
    repository().join("tests/mcp/server.cjs").display().to_string()
}

/// The table of the server `sdk`, to which more keys can be added.
pub(super) fn table() -> String {
    format!("[mcp.sdk]\ncommand = 'node'\nargs = ['{}']\nenv.NODE_PATH = '{}'\n", script(), modules())
}

#[test]
#[ignore = "needs the MCP SDK beside TEST_MCP_BIN"]
fn the_model_is_told_once_that_a_server_which_it_used_has_lost_its_state() {
    const ENDED: &str = "[The session with the MCP server sdk ended when the run paused or its turn ended.";
    let count = || call("sdk__count", json!({}));
    let world = World::new().config(&table()).script([
        calls([write("before any use", "")]),
        calls([count(), count()]),
        calls([write("after", ""), count(), count()]),
        say("Done."),
    ]);
    let run = world.run(&["--ask", "write", "--allow", "sdk__*"]).exits(3).id();
    world.cli(&["approve", &run]).exits(0);
    assert_eq!(world.resume(&run, &[]).exits(3).outputs(), ["Wrote 0 bytes.", "count 1", "count 2"]);
    world.cli(&["approve", &run]).exits(0);
    let resumed = world.resume(&run, &[]).exits(0);
    assert_has(&resumed.outputs()[0], &format!("Wrote 0 bytes.\n{ENDED}"));
    assert_eq!(resumed.outputs()[1..], ["count 1", "count 2"]);
    world.cli(&["replay", &run]).exits(0);

    let world = world.script([calls([count(), count()]), say("Done.")]);
    let next = world.run(&["--thread", &resumed.thread(), "--allow", "sdk__*"]).exits(0).outputs();
    assert!(next[0].starts_with(&format!("count 1\n{ENDED}")) && next[1] == "count 2", "{next:?}");
}

#[test]
#[ignore = "needs the MCP SDK beside TEST_MCP_BIN"]
fn a_server_gets_the_types_that_its_schema_asks_for() {
    let given = [
        json!({"id": "7", "n": "9007199254740991", "tags": "a"}),
        json!({"id": "7", "n": null, "tags": null}),
    ];
    let world =
        World::new().config(&table()).script([calls(given.map(|one| call("sdk__typed", one))), say("Done.")]);
    assert_eq!(
        world.run(&["--allow", "sdk__*"]).exits(0).outputs(),
        [r#"{"id":"7","n":9007199254740991,"tags":["a"]}"#, r#"{"id":"7","n":null}"#]
    );
}

#[test]
#[ignore = "needs the MCP SDK beside TEST_MCP_BIN"]
fn the_model_sees_structured_content_and_instructions_once() {
    const INSTRUCTIONS: &str = "Call `count` before you call `rows`.";
    let rows = |repeat: bool| call("sdk__rows", json!({"repeat": repeat}));
    let replies =
        [Reply::calls([rows(false), rows(true)])].into_iter().chain([(); 3].map(|()| Reply::say("Done.")));
    let provider = Provider::replying(replies);
    let world = World::new().config(&table()).provider(&provider, Api::Chat);
    let ran = world.run(&["--allow", "sdk__*"]).exits(0);
    assert_eq!(ran.outputs()[0], "2 rows\n{\"rows\":[{\"name\":\"Ada\"},{\"name\":\"Grace\"}]}");
    assert_eq!(ran.outputs()[1].matches("Grace").count(), 1);
    world.run(&["--thread", &ran.thread()]).exits(0);
    assert_eq!(provider.last().body.matches(INSTRUCTIONS).count(), 1);
    assert!(provider.last().extends(&provider.requests()[0]));

    world.run(&["--deny", "sdk__*"]).exits(0);
    assert!(!provider.last().body.contains(INSTRUCTIONS));
}

#[test]
#[ignore = "needs the MCP SDK beside TEST_MCP_BIN"]
fn a_run_that_was_queued_gets_its_servers_instructions_too() {
    let gate = Gate::default();
    let provider = Provider::replying([Reply::say("One.").after(&gate), Reply::say("Two.")]);
    let world = World::new().config(&table()).provider(&provider, Api::Chat);
    let server = world.serve(&["--max-runs", "1"]);
    let runs = [server.start(json!({})), server.start(json!({}))];
    assert_eq!(server.get(&runs[1]).json(200)["status"], "queued");
    gate.open();
    runs.iter().for_each(|run| assert_eq!(server.settle(run)["status"], "completed"));
    provider.requests().iter().for_each(|request| assert_has(&request.system, "Call `count`"));
}

#[test]
#[ignore = "needs the MCP SDK beside TEST_MCP_BIN"]
fn a_server_gets_the_hosts_proxy_and_certificates_and_the_variables_that_it_refers_to() {
    const DB: &str = "postgres://me:hunter2222@db/app";
    let proxy = Service::answering(502, "");
    let world = World::new().config(&(table() + "env.URL = '${DB}?x'\nenv.MODE = '${MODE:-fast} $${DB}'"));
    let bundle = world.path("authority.pem");
    std::fs::write(&bundle, "").unwrap();
    let world = (world.env("NODE_EXTRA_CA_CERTS", &bundle))
        .env("HTTPS_PROXY", format!("http://me:proxy-password@{}", proxy.address))
        .script([calls([call("sdk__where", json!({}))]), say("Done.")]);
    world.cli(&["run", "Go"]).refused(&["[mcp.sdk]", "DB is not set"]);

    let world = world.env("DB", DB);
    let output = world.run(&["--allow", "sdk__*"]).exits(0).outputs().remove(0);
    let seen: serde_json::Value = serde_json::from_str(&output).unwrap();
    assert_eq!(seen["env"]["HTTPS_PROXY"], format!("http://me:[secret]@{}", proxy.address));
    assert_eq!(seen["env"]["NODE_EXTRA_CA_CERTS"], json!(bundle));
    assert_eq!(
        json!([seen["env"]["URL"], seen["lengths"]["URL"], seen["env"]["MODE"], seen["env"]["DB"]]),
        json!(["[secret]?x", DB.len() + 2, "fast ${DB}", null])
    );
    assert!(world.files_with("hunter2222").is_empty());
}
