//! A run's diff over HTTP.

use serde_json::json;

use crate::support::*;

#[test]
fn a_diff_is_the_commands_patch_with_its_files_also_while_the_run_is_parked() {
    let world = World::new().script([
        calls([write("new", "one\ntwo\n")]),
        calls([shell("rm old; printf '\\0\\377' > binary")]),
        say("Done."),
    ]);
    world.as_user("echo kept > old");
    let sandbox = world.create_sandbox(&["--workspace", "."]);
    let server = world.serve(&[]);
    let path = server.start(json!({ "sandbox": sandbox, "ask": ["shell"] }));
    let parked = server.settle(&path);
    let first = server.get(&format!("{path}/diff")).json(200);
    let added = json!({ "path": "new", "change": "added", "insertions": 2, "deletions": 0, "binary": false });
    assert_eq!((&first["files"], &first["notes"]), (&json!([added]), &json!([])));

    // What a caller uploads meanwhile is not the run's.
    server.put(&format!("/v1/sandboxes/{sandbox}/files/given"), b"x").json(200);
    let call = text(&parked["pending"][0]["call"]);
    server.post(&format!("{path}/approvals/{call}"), json!({ "decision": "approve" })).json(200);
    server.settle(&path);
    let all = server.get(&format!("{path}/diff")).json(200);
    assert_eq!(all["patch"], world.cli(&["diff", text(&parked["run"])]).exits(0).stdout);
    let files = all["files"]
        .as_array()
        .unwrap()
        .iter()
        .map(|file| json!([file["path"], file["change"], file["binary"]]));
    assert_eq!(
        json!(files.collect::<Vec<_>>()),
        json!([["binary", "added", true], ["new", "added", false], ["old", "deleted", false]])
    );
    assert_eq!(server.get(&format!("{path}/diff?step=1")).json(200), first);
    for query in ["step=9", "step=-1", "stat=1"] {
        server.get(&format!("{path}/diff?{query}")).problem(400, "invalid_input");
    }
}

#[test]
fn a_run_with_no_snapshots_says_so() {
    let world = World::new().script([say("Done.")]).env("TURNHOST_SNAPSHOTS", "off");
    let server = world.serve(&[]);
    let path = server.start(json!({}));
    server.settle(&path);
    assert_has(&server.get(&format!("{path}/diff")).problem(400, "invalid_input"), "TURNHOST_SNAPSHOTS");
}
