//! Arguments of the wrong type.

use super::*;

#[test]
fn quoted_values_and_nulls_are_taken_and_the_rest_is_refused() {
    let world = World::new();
    put(&world, "404", "a\nb\nb\n");
    let (world, outputs) = told(
        world,
        [
            call("read", json!({"path": "404", "offset": "2", "limit": 1.0})),
            call("edit", json!({"path": "404", "old": "b", "new": "7", "all": "true", "edits": null})),
            call("edit", json!({"path": "404", "edits": r#"[{"old": "a", "new": "null", "all": null}]"#})),
            call("shell", json!({"command": "echo ran", "timeout": "600"})),
            call("read", json!({"path": "404", "offset": "two"})),
            call("write", json!({"path": "404", "content": null})),
            call("write", json!({"path": "404", "content": 1.10})),
        ],
    );
    assert_eq!(
        outputs[..4],
        ["b\n[There is more from offset 3.]", "Replaced 2 occurrences.", "Replaced 1 occurrence.", "ran\n"]
    );
    outputs[4..].iter().for_each(|output| assert_has(output, "The arguments are not valid"));
    assert_eq!(world.read("404"), "null\n7\n7\n");
}

#[test]
fn rules_and_approvals_see_the_value_that_runs() {
    let rules = "rules = [{tool = 'edit', argument = 'all', pattern = 'true', action = 'deny'}]";
    let world = World::new().config(rules).script([
        calls([
            call("edit", json!({"path": "a", "old": "x", "new": "y", "all": "True"})),
            call("edit", json!({"path": "a", "edits": [{"old": "x", "new": "y", "all": " true"}]})),
            call("shell", json!({"command": "true", "timeout": "5"})),
        ]),
        say("Done."),
    ]);
    let parked = world.run(&["--ask", "shell"]).exits(3);
    assert_eq!(parked.statuses(), ["denied", "denied"]);
    assert_eq!(parked.stopped()["pending"][0]["arguments"], json!({"command": "true", "timeout": 5}));
}
