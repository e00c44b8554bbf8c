//! Rules, approvals, and the parking that waits for them.

use serde_json::json;

use crate::support::*;

fn append(line: &str) -> serde_json::Value {
    shell(&format!("echo {line} >> log"))
}

#[test]
fn a_call_before_a_gated_one_runs_once() {
    let world = World::new().script([calls([append("once"), write("gated", "x")]), say("Done.")]);
    let parked = world.run(&["--ask", "write"]).exits(3);
    let pending = json!({ "call": parked.pending()[0], "tool": "write", "arguments": write("gated", "x")["arguments"], "kind": "approval" });
    assert_eq!(
        (&parked.stopped()["reason"], &parked.stopped()["pending"]),
        (&json!("approval"), &json!([pending]))
    );
    assert_eq!((world.read("log"), world.read("gated")), ("once\n".into(), String::new()));
    world.cli(&["approve", &parked.id()]).exits(0);
    let resumed = world.resume(&parked.id(), &[]).exits(0);
    assert_eq!(resumed.each("approval.decided", "decision"), ["approve"]);
    assert_ne!(resumed.each("approval.decided", "by")[0], "");
    assert_eq!((world.read("log"), world.read("gated")), ("once\n".into(), "x".into()));
}

#[test]
fn an_approved_call_waits_for_an_earlier_one_that_is_still_pending() {
    let world = World::new().script([calls([append("1"), append("2"), append("3")]), say("Done.")]);
    let parked = world.run(&["--ask", "shell"]).exits(3);
    let (run, ids) = (parked.id(), parked.pending());
    world.cli(&["approve", &run, &ids[2]]).exits(0);
    world.cli(&["deny", &run, &ids[0][..7], "--reason", "not the first"]).exits(0);
    assert_eq!(world.show(&run)["pending"].as_array().unwrap().len(), 1);

    let again = world.resume(&run, &[]).exits(3);
    assert_eq!((again.pending(), again.statuses()), (vec![ids[1].clone()], vec!["denied".into()]));
    assert_has(&again.outputs()[0], "not the first");
    assert_eq!(world.read("log"), "");

    world.cli(&["approve", &run]).exits(0);
    world.resume(&run, &[]).exits(0);
    assert_eq!(world.read("log"), "2\n3\n");
}

#[test]
fn repeated_and_simultaneous_approvals_and_resumes_give_one_effect() {
    let world = World::new().script([calls([append("paid")]), say("Done.")]);
    let run = world.run(&["--ask", "shell"]).exits(3).id();
    let all_at_once = |command| {
        let started: Vec<_> = (0..4).map(|_| Live::start(world.command(&[command, &run]))).collect();
        started.into_iter().map(|live| live.finish().code.unwrap()).collect::<Vec<_>>()
    };
    assert_eq!(all_at_once("approve"), [0; 4]);
    let codes = all_at_once("resume");
    assert!(codes.contains(&0) && codes.iter().all(|code| [0, 2].contains(code)), "{codes:?}");
    world.cli(&["approve", &run]).exits(0);
    assert_eq!(world.read("log"), "paid\n");
    assert_eq!(world.journal(&run).all("approval.decided").len(), 1);
}

#[test]
fn a_decision_cannot_be_contradicted_before_or_after_it_is_acted_on() {
    let world = World::new().script([calls([append("x")]), say("Done.")]);
    let parked = world.run(&["--ask", "shell"]).exits(3);
    let (run, call) = (parked.id(), parked.pending().remove(0));
    world.cli(&["deny", &run]).exits(0);
    for _ in 0..2 {
        world.cli(&["approve", &run]).refused(&[&call, "denied already"]);
        world.cli(&["approve", &run, &call]).refused(&["denied already"]);
        world.cli(&["deny", &run, &call]).exits(0);
        world.resume(&run, &[]).exits(0);
    }
    world.cli(&["approve", &run, "nosuchone"]).refused(&["no call"]);
    assert_eq!(world.read("log"), "");
}

#[test]
fn an_approval_covers_one_call_even_if_the_next_is_identical() {
    let world = World::new().script([calls([append("x")]), calls([append("x")]), say("Done.")]);
    let first = world.run(&["--ask", "shell"]).exits(3);
    world.cli(&["approve", &first.id()]).exits(0);
    let second = world.resume(&first.id(), &[]).exits(3);
    assert_ne!(second.pending(), first.pending());
    world.cli(&["approve", &first.id(), &first.pending()[0]]).exits(0);
    world.resume(&first.id(), &[]).exits(3);
    assert_eq!(world.read("log"), "x\n");
}

#[test]
fn always_lasts_for_the_thread_and_no_further() {
    let world = World::new().script([calls([append("1")]), calls([append("2")]), say("Done.")]);
    let parked = world.run(&["--ask", "shell"]).exits(3);
    world.cli(&["approve", &parked.id(), "--always"]).exits(0);
    world.resume(&parked.id(), &[]).exits(0);
    world.run(&["--ask", "shell", "--thread", &parked.thread()]).exits(0);
    assert_eq!(world.read("log"), "1\n2\n1\n2\n");
    world.run(&["--ask", "shell"]).exits(3);
}

#[test]
fn a_denial_that_is_added_later_beats_an_approval() {
    let world = World::new().script([calls([append("x")]), say("Done.")]);
    let run = world.run(&["--ask", "shell"]).exits(3).id();
    world.cli(&["approve", &run]).exits(0);
    let world = world.config("[[rules]]\ntool = 'shell'\npattern = 'echo *'\naction = 'deny'\n");
    assert_eq!(world.resume(&run, &[]).exits(0).statuses(), ["denied"]);
    assert_eq!(world.run(&["--allow", "shell"]).exits(0).statuses(), ["denied"]);
    assert_eq!(world.read("log"), "");
}

#[test]
fn a_denied_tool_is_not_offered_and_does_not_run() {
    let world = World::new().log_wire().script([calls([append("x")]), say("Done.")]);
    assert_eq!(world.run(&["--deny", "shell", "--allow", "shell"]).exits(0).statuses(), ["denied"]);
    assert_eq!(world.frames()[1]["frame"]["start"]["tools"], json!(["edit", "read", "search", "write"]));
    assert_eq!(world.read("log"), "");
}

#[test]
fn parking_prints_the_whole_command_and_the_commands_that_go_on() {
    let command = format!("echo {}\nrm -rf \u{1b}[2Khidden", "long ".repeat(200));
    let ran = World::new().script([calls([shell(&command)])]).cli(&["run", "--ask", "shell", "Go"]).exits(3);
    assert_eq!(ran.stdout, "");
    for expected in [
        &"long ".repeat(200),
        r"rm -rf \u{1b}[2Khidden",
        "turnhost approve",
        "turnhost deny",
        "turnhost resume",
    ] {
        assert_has(&ran.stderr, expected);
    }
    assert!(!ran.stderr.contains('\u{1b}'));
}
