//! What the next turn of a thread keeps from the last one.

use serde_json::{Value, json};

use crate::support::*;

fn next_turn(world: &World, flags: &[&str]) -> Ran {
    world.cli(&[&["run", "--json", "Go on."], flags].concat())
}

fn started(ran: &Ran) -> Value {
    ran.all("run.started").remove(0)
}

fn lane(run: &Value) -> String {
    format!("{}:{}", text(&run["worker"]), text(&run["isolation"]))
}

#[test]
fn the_printed_follow_up_keeps_the_rules() {
    let world = World::new().script([say("Hello.")]);
    let first = world.cli(&["run", "--workspace", ".", "--ask", "shell", "--deny", "write", "Hi."]).exits(0);
    let hint = first.stderr.lines().find_map(|line| line.strip_prefix("next turn: turnhost ")).unwrap();
    let hint: Vec<_> = hint.split(' ').chain(["--json"]).collect();

    let world = world.script([calls([write("a", "1"), shell("touch b")]), say("Done.")]);
    let next = world.cli(&hint).exits(3);
    assert_eq!((next.statuses(), next.pending().len()), (vec!["denied".into()], 1));
    assert!(next.all("run.warning").is_empty() && world.workspace().read_dir().unwrap().count() == 0);
}

#[test]
fn a_turn_that_continues_keeps_all_that_the_last_one_had_and_flags_add_to_it() {
    let world = World::new().script([calls([shell("echo $A $B $C >> log")]), say("Done.")]);
    let world = world.config("allow_hosts = ['old.example']\n[env]\nC = 'old'");
    let flags = ["--env", "A=1", "--env", "B=2", "--allow-host", "a.example", "--isolation", "none"];
    let first = world.run(&[&flags[..], &["--max-steps", "2"]].concat()).exits(0);

    let world = world.config("[env]\nC = 'new'");
    let second = next_turn(&world, &["--continue", "--env", "B=3", "--allow-host", "b.example"]).exits(0);
    assert_eq!((second.thread(), lane(&started(&second))), (first.thread(), "rust:none".into()));
    assert_eq!(started(&second)["hosts"], json!(["a.example", "b.example"]));
    assert_eq!(world.read("log"), "1 2 old\n1 3 new\n");

    let world = world.script([calls([write("a", "1")]), calls([write("b", "1")]), say("Done.")]);
    let third = next_turn(&world, &["--continue", "--isolation", "process"]).exits(3);
    assert_eq!(
        (&third.stopped()["reason"], lane(&started(&third))),
        (&json!("budget"), "rust:process".into())
    );
}

#[test]
fn continue_finds_the_newest_thread_of_the_folder() {
    let world = World::new().script([say("Done.")]);
    next_turn(&world, &["--continue"]).refused(&["no thread", "--thread", "--workspace"]);
    let other = world.path("other");
    std::fs::create_dir(&other).unwrap();
    let other = other.to_str().unwrap();
    world.run(&[]).exits(0);
    let here = world.run(&[]).exits(0).thread();
    let there = next_turn(&world, &["--workspace", other]).exits(0).thread();
    assert_eq!(next_turn(&world, &["--continue"]).exits(0).thread(), here);
    assert_eq!(next_turn(&world, &["--continue", "--workspace", other]).exits(0).thread(), there);
}

#[test]
fn a_rule_that_is_dropped_or_overruled_gives_a_warning() {
    let world = World::new().script([say("Done.")]);
    let thread = world.run(&["--ask", "shell", "--deny", "edit", "--allow", "write"]).exits(0).thread();
    let overruled = next_turn(&world, &["--continue", "--allow", "shell"]).exits(0);
    assert_has(&overruled.warnings().concat(), r#"ask "shell" is kept"#);
    let warnings = next_turn(&world, &["--thread", &thread, "--ask", "shell"]).exits(0).warnings();
    assert_eq!(warnings.len(), 1);
    assert_has(&warnings[0], r#"deny "edit" does not apply"#);
    assert_has(&world.cli(&["run", "--thread", &thread, "Go."]).exits(0).stderr, "with --continue");
}

#[test]
#[ignore = "needs npm and its registry"]
fn a_blind_thread_stays_blind_until_another_worker_is_named() {
    let world = World::new().script([say("Done.")]).without("TURNHOST_WORKER");
    let first = world.run(&["--worker", "rust"]).exits(0);
    let thread = first.thread();
    let fork = world.cli(&["fork", "--json", &first.id(), "--at", "0", "--isolation", "process"]).exits(0);
    assert_eq!(lane(&started(&fork)), "rust:process");
    for flags in [&[][..], &["--isolation", "process"]] {
        let next = next_turn(&world, &[&["--thread", &thread], flags].concat()).exits(0);
        assert_eq!((lane(&started(&next)), next.all("content.disclosed").len()), ("rust:process".into(), 0));
    }
    let world = world.env("TURNHOST_WORKER", "pi");
    assert_eq!(started(&next_turn(&world, &["--continue"]).exits(0))["visibility"], "blind");
    let named = next_turn(&world, &["--thread", &thread]).exits(0);
    assert_eq!(lane(&started(&named)), "pi:wasm");
    assert_has(&named.warnings()[0], "was blind");
}

#[test]
fn over_http_a_turn_inherits_only_what_a_request_could_ask_for() {
    let world = World::new().script([say("Done.")]);
    let loose = ["--allow", "write", "--allow-host", "a.example", "--max-steps", "50", "--isolation", "none"];
    let thread = world.run(&[&loose[..], &["--deny", "shell", "--env", "A=1"]].concat()).exits(0).thread();

    let world = world.script([calls([shell("true")]), calls([write("a", "1")]), say("Done.")]);
    let world = world.config("max_steps = 2\nrules = [{ tool = 'write', action = 'ask' }]");
    let server = world.serve(&[]);
    server.try_start(json!({ "inherit": true })).problem(400, "invalid_input");
    let path = server.start(json!({ "thread": thread, "inherit": true }));
    let run = server.settle(&path);
    assert_eq!((lane(&run), &run["hosts"], &run["env"]), ("rust:process".into(), &json!([]), &json!(["A"])));
    assert_eq!(run["pending"][0]["tool"], "write");
    world.cli(&["approve", text(&run["run"])]).exits(0);
    wait_until("the server's own limit parks it", || server.get(&path).json(200)["reason"] == "budget");
    assert_has(text(&server.get(&path).json(200)["error"]["message"]), "a higher `max_steps`");
    assert_eq!(world.journal(text(&run["run"])).statuses(), ["denied", "ok"]);
}
