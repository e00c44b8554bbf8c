//! `chat` at a pseudo-terminal, and the hint that `run` gives in a repository.

use std::fs;

use rustix::process::Signal;
use serde_json::Value;

use crate::support::{provider::*, *};

const CTRL_C: &str = "\x03";
const CTRL_D: &str = "\x04";
const CTRL_P: &str = "\x10";
const UP: &str = "\x1b[A";
/// The editor draws its prompt, and puts the cursor behind it.
const PROMPT: &str = "> \r\x1b[2C";

fn chat(world: &World, flags: &[&str]) -> Terminal {
    let mut terminal = Terminal::start(world, &[&["chat"], flags].concat());
    terminal.until(PROMPT);
    terminal
}

/// Presses `keys` and Enter, and waits for `shown` and then for the next prompt. Gives all that came before that.
#[track_caller]
fn enter(terminal: &mut Terminal, keys: &str, shown: &str) -> String {
    terminal.press(&format!("{keys}\r"));
    terminal.until(shown) + &terminal.until(PROMPT)
}

/// Newest first.
fn runs(world: &World) -> Vec<Value> {
    world.cli(&["runs", "--json"]).exits(0).events()
}

fn titles(world: &World) -> Vec<String> {
    runs(world).iter().rev().map(|run| text(&run["title"]).to_owned()).collect()
}

#[test]
fn a_chat_is_one_thread_in_the_current_folder_and_keeps_its_flags_and_its_history() {
    let provider = Provider::replying([
        Reply::calls([write("a", "one\n")]).usage(1000, 100),
        Reply::say("Written.").usage(1000, 100),
        Reply::say("Pasted.").usage(500, 50),
        Reply::calls([write("a", "two\n")]).usage(1, 1),
        Reply::say("Left alone.").usage(1, 1),
    ]);
    let world = World::new().provider(&provider, Api::Chat);
    let world = world.config("[providers.compat]\nprices = { input = 2.0, output = 8.0 }");
    fs::write(world.path("notes"), "attached-once").unwrap();
    let mut terminal = chat(&world, &["--ask", "write"]);
    enter(&mut terminal, "/cost", "nothing has been spent");
    enter(&mut terminal, "/dif", "there is no command /dif");
    terminal.press("rite x\x7fé\x1b[HW\r");
    assert_has(&terminal.answer("y"), "+one");
    terminal.until("Written.");
    terminal.until(PROMPT);
    assert_eq!(world.read("a"), "one\n");
    enter(&mut terminal, "\x1b[200~/etc/hosts\r\n/exit\x1b[201~ and\\\rmore", "Pasted.");
    let cost = enter(&mut terminal, "/cost", "thread:");
    assert_has(&cost, "last turn: 500 tokens in, 50 out, $0.0014");
    assert_has(&cost, "2500 tokens in, 250 out, $0.0070");
    terminal.press("dropped");
    terminal.until("dropped");
    terminal.press(CTRL_C);
    terminal.until("Ctrl-D or /exit leaves");
    terminal.until(PROMPT);
    terminal.press(CTRL_D);
    assert_has(&terminal.finish(0), "turnhost chat --continue --thread");

    let mut terminal = chat(&world, &["--continue", "--attach", world.path("notes").to_str().unwrap()]);
    terminal.press(&format!("{UP}{CTRL_P} again\r"));
    terminal.answer("a pasted block\ry");
    terminal.answer("n");
    terminal.until(PROMPT);
    terminal.signal(Signal::TERM);
    terminal.finish(4);
    let titles = titles(&world);
    assert_eq!(titles[..2], ["Write é", "/etc/hosts\n/exit and\nmore"]);
    assert!(titles[2].starts_with("Write é again") && titles[2].contains("attached-once"), "{titles:?}");
    assert!(runs(&world).windows(2).all(|pair| pair[0]["thread"] == pair[1]["thread"]));
    assert_eq!(world.read("a"), "one\n");
}

#[test]
fn a_line_that_was_begun_as_steering_never_answers_a_question_that_comes_meanwhile() {
    let (asks, ends) = (Gate::default(), Gate::default());
    let provider = Provider::replying([
        Reply::calls([shell(&format!("echo ran >> log #{}", "x".repeat(100_000)))]).after(&asks),
        Reply::say("Stopped.").after(&ends),
        Reply::say("Next."),
    ]);
    let world = World::new().provider(&provider, Api::Chat);
    let mut terminal = Terminal::start(&world, &["chat", "--ask", "shell", "Go"]);
    terminal.until("workspace");
    terminal.press("ye");
    terminal.until("steer> ");
    asks.open();
    wait_until("the call waits", || runs(&world)[0]["pending"][0].is_object());
    terminal.press("s\r");
    // The question is too long for the terminal to hold, so this line comes while it is still being shown.
    terminal.until("echo ran >> log");
    terminal.press("y\r");
    terminal.answer("n not now");

    assert!(terminal.until("\n").ends_with("n not now\r\n"));

    wait_until("the model is asked again", || provider.count() == 2);
    terminal.press("la");
    terminal.until("steer> ");
    ends.open();
    wait_until("the turn is over", || runs(&world)[0]["status"] == "completed");
    enter(&mut terminal, "te", "Next.");
    terminal.press("/exit\r");
    terminal.finish(0);

    assert_eq!((world.read("log"), titles(&world)), (String::new(), vec!["Go".into(), "late".into()]));
    let journal = world.journal(text(&runs(&world)[1]["run"]));
    assert_eq!(journal.each("input.received", "text"), ["yes", "y"]);
    assert_eq!(journal.each("approval.decided", "reason"), ["not now"]);
}

#[test]
fn ctrl_c_cancels_a_turn_and_the_chat_goes_on() {
    let sleep = |name: &str| Reply::calls([shell(&format!("touch {name}; sleep 600"))]);
    let provider = Provider::replying([
        sleep("1"),
        sleep("2"),
        Reply::calls([write("3", "")]),
        Reply::say("Still here."),
    ]);
    let world = World::new().provider(&provider, Api::Chat);
    let mut terminal = chat(&world, &["--ask", "write"]);
    for (step, typed) in [("1", ""), ("2", "half a li"), ("3", "")] {
        terminal.press("Go\r");
        match step {
            "3" => drop(terminal.until("[p]ark: ")),
            _ => world.wait_for_file(step),
        }
        terminal.press(typed);
        terminal.until(typed);
        terminal.press(CTRL_C);
        terminal.until("cancelled after");
        terminal.until(PROMPT);
    }
    enter(&mut terminal, "Hello?", "Still here.");
    terminal.press(CTRL_D);
    terminal.finish(0);
    let statuses: Vec<_> = runs(&world).iter().map(|run| run["status"].clone()).collect();
    assert_eq!(statuses, ["completed", "cancelled", "cancelled", "cancelled"]);
    wait_until("the commands are dead", || world.processes().is_empty());
}

#[test]
fn a_parked_turn_is_resumed_or_cancelled_and_a_call_that_is_decided_elsewhere_takes_no_line() {
    let world = World::new().script([calls([shell("true")]), calls([write("a", "1")]), say("Done.")]);
    world.run(&["--max-steps", "1", "--ask", "write"]).exits(3);
    let mut terminal = Terminal::start(&world, &["chat", "--continue"]);
    terminal.until("/resume goes on");
    terminal.until(PROMPT);
    enter(&mut terminal, "/resume --max-steps many", "invalid value");
    terminal.press("/resume --max-steps 3\r");
    terminal.until("[p]ark: ");
    world.cli(&["approve", text(&runs(&world)[0]["run"])]).exits(0);
    terminal.until("completed after");
    terminal.until(PROMPT);
    terminal.press("More\r");
    terminal.answer("p");
    terminal.until("/resume goes on");
    terminal.until(PROMPT);
    enter(&mut terminal, "/cancel", "cancelled");
    terminal.press(CTRL_D);
    terminal.finish(0);
    assert_eq!((titles(&world)[1].as_str(), &runs(&world)[0]["status"]), ("More", &"cancelled".into()));
}

#[test]
fn diff_and_undo_go_back_through_the_turns_that_changed_files() {
    let provider = Provider::replying([
        Reply::calls([write("a", "one\n")]),
        Reply::say("First."),
        Reply::calls([shell("echo two >> a")]),
        Reply::say("Second."),
        Reply::say("Only talk."),
        Reply::say("After."),
    ]);
    let world = World::new().provider(&provider, Api::Chat);
    let mut terminal = chat(&world, &[]);
    enter(&mut terminal, "/diff", "no change");
    ["First.", "Second.", "Only talk."].iter().for_each(|reply| drop(enter(&mut terminal, "Go", reply)));
    let diff = enter(&mut terminal, "/diff", "+two");
    assert_has(&diff, "turn: Go (snapshots show no change in the turn after it)");
    assert_has(&diff, "\n one");
    enter(&mut terminal, "/undo", "undone.");
    assert_eq!(world.read("a"), "one\n");
    enter(&mut terminal, "/diff", "+one");

    fs::write(world.workspace().join("a"), "mine\n").unwrap();
    enter(&mut terminal, "/undo", "--force");
    assert_eq!(world.read("a"), "mine\n");
    enter(&mut terminal, "/undo --force", "undone.");
    assert!(!world.workspace().join("a").exists());
    enter(&mut terminal, "/undo", "no change");
    enter(&mut terminal, "Go", "After.");
    terminal.press(CTRL_D);
    terminal.finish(0);
}

#[test]
fn undo_gets_past_a_turn_that_the_user_has_put_back_and_a_named_thread_keeps_its_rules() {
    let provider = Provider::replying([
        Reply::calls([write("a", "")]),
        Reply::say("First."),
        Reply::calls([write("b", "")]),
        Reply::say("Second.\x1b[2J"),
    ]);
    let world = World::new().provider(&provider, Api::Chat);
    let thread = world.run(&["--workspace", ".", "--deny", "shell"]).exits(0).thread();
    let mut terminal = chat(&world, &["--thread", &thread]);
    assert!(!enter(&mut terminal, "More", "Second.").contains("\x1b[2J"));
    assert!(!provider.last().tools.contains(&"shell".to_owned()));
    fs::remove_file(world.workspace().join("b")).unwrap();
    assert_has(&enter(&mut terminal, "/undo", "nothing to undo"), "turn: More");
    assert!(world.workspace().join("a").exists());
    enter(&mut terminal, "/undo", "undone.");
    assert!(!world.workspace().join("a").exists());
    terminal.press(CTRL_D);
    terminal.finish(0);
}

#[test]
fn a_chat_that_cannot_work_is_refused_before_anything_is_typed() {
    let world = World::new().script([say("Done.")]);
    world.cli(&["chat"]).refused(&["needs a terminal", "run --continue"]);
    for (flags, cause) in
        [(&["--continue"][..], "no thread"), (&["--attach", "-"], "stdin"), (&["--json"], "JSON")]
    {
        assert_has(&Terminal::start(&world, &[&["chat"], flags].concat()).finish(2), cause);
    }
}

#[test]
fn a_run_that_gets_an_empty_workspace_says_how_to_use_the_repository() {
    let world = World::new().script([say("Done.")]);
    let hint = |folder: &str, flags: &[&str]| {
        let mut command = world.command(&[&["run", "Go"], flags].concat());
        command.current_dir(world.workspace().join(folder));
        let stderr = Live::start(command).finish().exits(0).stderr;
        Some(stderr.split_once("add --workspace ")?.1.lines().next()?.to_owned())
    };
    assert_eq!(hint(".", &[]), None);
    [".git", "src"].iter().for_each(|name| fs::create_dir(world.workspace().join(name)).unwrap());
    assert_eq!(hint(".", &[]).as_deref(), Some("."));
    assert_eq!(hint("src", &[]).as_deref(), world.workspace().to_str());
    assert_eq!((hint(".", &["--workspace", "src"]), hint(".", &["--profile", "contained"])), (None, None));
}
