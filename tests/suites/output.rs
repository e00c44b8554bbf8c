//! Output that cannot be delivered, text that a terminal would obey, and approvals on a real terminal.

use std::{
    fs::{self, File},
    process::Stdio,
};

use serde_json::json;

use crate::support::*;

const HOSTILE: &str = "\u{1b}]0;title\u{7}\u{1b}[2K\rover\u{202e}";

#[test]
fn a_reply_that_cannot_be_delivered_is_a_failure_and_the_stored_outcome_stays_true() {
    let world = World::new().script([calls([shell("echo x >> log")]), say("Done.")]);
    let (full, read_only) = (|| File::create("/dev/full").unwrap(), || File::open("/dev/null").unwrap());
    let closed = || std::io::pipe().unwrap().1;
    for flags in [&[][..], &["--json"]] {
        let broken: [(Stdio, _); 3] =
            [(full().into(), "No space"), (read_only().into(), "Bad file"), (closed().into(), "Broken pipe")];
        for (stdout, cause) in broken {
            let mut command = world.command(&[&["run", "--workspace", ".", "Go"], flags].concat());
            let output = command.stdout(stdout).stderr(Stdio::piped()).output().unwrap();
            assert_eq!(output.status.code(), Some(1));
            assert_has(&String::from_utf8_lossy(&output.stderr), cause);
        }
    }
    let runs = world.cli(&["runs", "--json"]).events();
    assert!(runs.len() == 6 && runs.iter().all(|run| run["status"] == "completed"));
    assert_eq!(world.read("log"), "x\n".repeat(6));
    for arguments in [&["runs"][..], &["show", text(&runs[0]["run"])], &["config"], &["key"], &["--help"]] {
        let status = world.command(arguments).stdout(read_only()).stderr(Stdio::null()).status().unwrap();
        assert_eq!(status.code(), Some(1), "{arguments:?}");
    }
}

#[test]
fn progress_is_best_effort() {
    let world = World::new().script([calls([shell("true")]), say("Done.")]);
    let mut command = world.command(&["run", "Go"]);
    let output = command.stdout(Stdio::piped()).stderr(File::create("/dev/full").unwrap()).output().unwrap();
    assert_eq!((output.status.code(), &output.stdout[..]), (Some(0), &b"Done.\n"[..]));
}

#[test]
fn text_from_a_model_or_a_tool_never_controls_the_terminal() {
    let echo = shell("printf '\\033[2Jtool'; exit 1");
    let world = World::new()
        .script([json!({ "text": HOSTILE, "calls": [echo, write(HOSTILE, HOSTILE)] }), say(HOSTILE)]);
    let mut terminal = Terminal::start(&world, &["run", "--workspace", ".", "--ask", "write", HOSTILE]);
    terminal.answer("n");
    let mut shown = terminal.finish(0);
    assert_has(&shown, r"\u{1b}]0;title");
    let run = text(&world.cli(&["runs", "--json"]).events()[0]["run"]).to_owned();
    for arguments in
        [&["runs"][..], &["show", &run], &["events", &run], &["export", &run, "--format", "receipt"]]
    {
        shown += &Terminal::start(&world, arguments).finish(0);
    }
    for control in ["\u{1b}]0", "\u{7}", "\rover", "\u{202e}", "\u{1b}[2J"] {
        assert!(!shown.contains(control), "{control:?} is in {shown:?}");
    }
}

#[test]
fn a_terminal_asks_in_place_and_shows_the_whole_command_or_diff() {
    let long = format!("echo {} >/dev/null\necho x >> log", "y".repeat(3000));
    let edit = call("edit", json!({ "path": "a", "old": "before", "new": "after" }));
    let world = World::new().script([
        calls([shell(&long)]),
        calls([edit]),
        calls([shell("echo y >> log")]),
        say("Done."),
    ]);
    fs::write(world.workspace().join("a"), "before\n").unwrap();
    let mut terminal =
        Terminal::start(&world, &["run", "--workspace", ".", "--ask", "shell", "--ask", "edit", "Go"]);
    let question = terminal.answer("yes, but only if it is safe");
    long.lines().for_each(|line| assert_has(&question, line));
    terminal.answer("y");
    let question = terminal.answer("n too risky");
    assert!(question.contains("-before") && question.contains("+after"), "{question}");
    terminal.answer("p");
    assert_has(&terminal.finish(3), "turnhost approve");

    let run = text(&world.cli(&["runs", "--json"]).events()[0]["run"]).to_owned();
    assert_has(&world.journal(&run).outputs()[1], "too risky");
    assert_eq!((world.read("log"), world.read("a")), ("x\n".into(), "before\n".into()));
    let mut terminal = Terminal::start(&world, &["resume", &run]);
    terminal.answer("y");
    assert_has(&terminal.finish(0), "Done.");
    assert_eq!(world.read("log"), "x\ny\n");
}

#[test]
fn a_terminal_shows_a_commands_output_while_it_runs() {
    let command = r"printf '\033[32mone\033[0m\n'; cat key; until [ -e go ]; do sleep 0.05; done; seq 900000; printf last";
    let world = World::new().env("TERM", "xterm").env("TURNHOST_API_KEY", "sk-0123456789abcdef");
    let world = world.script([calls([shell(command)]), say("Done.")]);
    fs::write(world.workspace().join("key"), "sk-0123456789abcdef \u{202e}\n").unwrap();
    let mut terminal = Terminal::start(&world, &["run", "--workspace", ".", "Go"]);
    assert_has(&terminal.until("│ [secret] \\u{202e}\r\n"), "│ one\r\n");
    fs::write(world.workspace().join("go"), "").unwrap();
    let shown = terminal.finish(0);
    assert!(
        shown.contains("│ […]") && shown.contains("│ 900000\r\n") && shown.contains("│ last\r\n"),
        "{shown}"
    );
    assert!(shown.len() < 2_000_000);

    let world = world.script([calls([shell("echo slow; sleep 0.5")]), say("Done.")]);
    assert!(world.run(&[]).exits(0).all("tool.output").is_empty());
}
