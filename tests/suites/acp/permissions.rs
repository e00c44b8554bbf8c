//! Permission requests are the run's approvals.

use super::*;

fn appends(word: &str) -> Value {
    shell(&format!("echo {word} >> log"))
}

#[test]
fn each_answer_covers_its_own_call_and_always_covers_the_rest() {
    let batch = calls(["a", "b", "c", "d", "e"].map(appends));
    let world = World::new().script([batch, calls([appends("f")]), say("Done.")]);
    let (mut editor, session) = Editor::in_session(&world, &["--ask", "shell"]);
    editor.prompt(&session, "Go.");
    for (word, option) in
        [("a", "allow_once"), ("b", "reject_once"), ("c", "unheard_of"), ("d", "allow_always")]
    {
        assert_eq!(editor.choose(option)["rawInput"], appends(word)["arguments"]);
    }
    editor.stops("end_turn");
    assert_eq!(world.read("log"), "a\nd\ne\nf\n");
    // A denial is settled at once, also while an earlier call runs.
    let mut statuses = editor.results("status");
    statuses.sort_unstable();
    assert_eq!(statuses, ["denied", "denied", "ok", "ok", "ok", "ok"]);
}

#[test]
fn a_request_shows_all_of_what_would_run() {
    let command = format!("true {}\n```\n\u{202e}; rm x", "long ".repeat(100));
    let world =
        World::new().script([calls([shell(&command)]), calls([write("new", "line\n")]), say("Done.")]);
    let (mut editor, session) = Editor::in_session(&world, &["--ask", "*"]);
    editor.prompt(&session, "Go.");
    let mut shown = || text(&editor.choose("reject_once")["content"][0]["content"]["text"]).to_owned();
    assert_eq!(shown(), format!("````\ncommand: {}\n````", command.replace('\u{202e}', "\\u{202e}")));
    assert_has(&shown(), "\n+line\n");
    editor.stops("end_turn");
}

#[test]
fn a_request_that_gets_no_answer_runs_nothing_unless_it_is_approved_elsewhere() {
    let world = World::new().script([calls([appends("a")]), say("Done.")]);
    let (mut editor, session) = Editor::in_session(&world, &["--ask", "shell"]);
    let replies = [
        (json!({ "result": { "outcome": { "outcome": "cancelled" } } }), "cancelled"),
        (json!({ "error": { "code": -32601, "message": "not supported" } }), "end_turn"),
    ];
    for (mut reply, reason) in replies {
        editor.prompt(&session, "Go.");
        reply["id"] = editor.next()["id"].take();
        editor.send(reply);
        editor.stops(reason);
    }
    editor.prompt(&session, "Go.");
    editor.next();
    editor.cancel(&session);
    editor.stops("cancelled");
    assert_eq!(world.read("log"), "");

    editor.prompt(&session, "Go.");
    editor.next();
    world.cli(&["approve", text(&world.cli(&["runs", "--json"]).events()[0]["run"])]).exits(0);
    editor.stops("end_turn");

    editor.prompt(&session, "Go.");
    editor.next();
    editor.hang_up().exits(0);
    assert_eq!((world.read("log").as_str(), statuses(&world)[4].as_str()), ("a\n", "cancelled"));
}
