//! A server on the official SDK.

use super::*;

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
