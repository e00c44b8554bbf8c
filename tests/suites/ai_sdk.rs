//! The TypeScript kit, and agents of Vercel's AI SDK on it. The SDK is the real one, and the model is a mock.

use std::{fs, path::Path, process::Command};

use serde_json::json;

use crate::support::{provider::*, *};

const INSTRUCTIONS: &str = "You prepare releases.";

/// Bundles a script of `sdk/typescript` beside the example's manifest, and has that be the worker.
fn world(provider: &Provider, api: Api, script: &str) -> World {
    let (world, sdk) = (World::new().provider(provider, api), repository().join("sdk/typescript"));
    let bin = std::env::var("TEST_TYPESCRIPT_BIN").expect("tests/typescript/setup prints it");
    let mut bundle = Command::new(Path::new(&bin).join("esbuild"));
    bundle.current_dir(&sdk).args([script, "--bundle"]);
    bundle.arg(format!("--outfile={}", world.path("dist/agent.js").display()));
    Live::start(bundle).finish().exits(0);
    let manifest = world.path("worker.toml");
    fs::copy(sdk.join("examples/ai-sdk/worker.toml"), &manifest).unwrap();
    world.env("TURNHOST_WORKER", manifest)
}

/// The example, in wasm.
fn example(provider: &Provider, api: Api) -> World {
    world(provider, api, "examples/ai-sdk/agent.ts")
}

/// A worker of `sdk/typescript/test/workers`. Bun spares the tests the compiling of each.
fn on_bun(provider: &Provider, name: &str) -> World {
    world(provider, Api::Chat, &format!("test/workers/{name}.ts")).env("TURNHOST_ISOLATION", "process")
}

fn edit_manifest(world: &World, from: &str, to: &str) -> String {
    let path = world.path("worker.toml");
    fs::write(&path, fs::read_to_string(&path).unwrap().replace(from, to)).unwrap();
    path.display().to_string()
}

fn log(line: &str) -> serde_json::Value {
    shell(&format!("echo {line} >> log"))
}

#[test]
#[ignore = "needs npm and its registry"]
fn the_example_goes_on_across_a_park_and_a_kill_and_repeats_nothing() {
    for api in Api::ALL {
        let provider = Provider::replying([
            Reply::calls([log("one"), call("next_version", json!({ "version": "1.2.3" }))])
                .thinking("First."),
            Reply::calls([log("two"), write("VERSION", "1.2.4")]).thinking("Second."),
            Reply::calls([log("three")]),
            Reply::say("Lost").then_stall(),
            Reply::say("Released."),
        ]);
        let world = example(&provider, api);
        let parked = world.run(&["--ask", "write"]).exits(3);
        assert_eq!((provider.count(), world.read("VERSION")), (2, String::new()));
        assert_eq!(parked.each("run.started", "isolation"), ["wasm"]);

        let run = parked.id();
        world.cli(&["approve", &run]).exits(0);
        let live = Live::start(world.command(&["resume", "--json", &run]));
        provider.wait_for_stalls(1);
        live.crash();
        assert_eq!(world.resume(&run, &[]).exits(0).stopped()["reply"], "Released.");

        assert_eq!((world.read("log"), world.read("VERSION")), ("one\ntwo\nthree\n".into(), "1.2.4".into()));
        let requests = provider.requests();
        let results: Vec<_> = requests.iter().map(|request| request.results().len()).collect();
        assert_eq!(results, [0, 2, 4, 5, 5], "only the reply that the kill lost is asked for again");
        assert!(requests.windows(2).all(|pair| pair[1].extends(&pair[0])), "{api:?}");
        let last = provider.last();
        assert!(last.system.starts_with(INSTRUCTIONS), "{}", last.system);
        assert!(["shell", "next_version"].iter().all(|tool| last.tools.iter().any(|name| name == tool)));
        assert_eq!((last.results()[1], last.thoughts()), ("1.2.4", vec!["First.", "Second."]));
        world.cli(&["replay", &run]).exits(0);
    }
}

#[test]
#[ignore = "needs npm and its registry"]
fn a_follow_up_sees_the_last_turns_calls_and_answer() {
    let provider =
        Provider::replying([Reply::calls([shell("echo hi")]), Reply::say("One."), Reply::say("Two.")]);
    let world = example(&provider, Api::Chat);
    world.run(&[]).exits(0);
    assert_eq!(world.cli(&["run", "--continue", "And now?"]).exits(0).stdout, "Two.\n");
    let last = provider.last();
    let said: Vec<_> = last.items.iter().map(|item| item.text().trim()).collect();
    assert_eq!(said, ["Do the task.", r#"{"command":"echo hi"}"#, "hi", "One.", "And now?"]);
}

#[test]
#[ignore = "needs npm and its registry"]
fn steering_reaches_the_next_new_step_and_stays_there_after_a_restart() {
    let gate = Gate::default();
    let provider = Provider::replying([
        Reply::calls([log("one")]),
        Reply::calls([write("a", "1")]),
        Reply::say("Done.").after(&gate),
        Reply::calls([write("b", "2")]),
        Reply::say("That too."),
    ]);
    let world = example(&provider, Api::Chat);
    let run = world.run(&["--ask", "write"]).exits(3).id();
    world.cli(&["steer", &run, "While parked."]).exits(0);
    world.cli(&["approve", &run]).exits(0);
    let mut live = Live::start(world.command(&["resume", "--json", &run]));
    provider.wait_for_requests(3);
    world.cli(&["steer", &run, "During the answer."]).exits(0);
    while live.until("input.received")["text"] != "During the answer." {}
    gate.open();
    live.finish().exits(3);
    world.cli(&["approve", &run]).exits(0);
    assert_eq!(world.resume(&run, &[]).exits(0).stopped()["reply"], "That too.");

    assert_eq!(provider.last().user_texts(), ["Do the task.", "While parked.", "During the answer."]);
    assert!(provider.requests().windows(2).all(|pair| pair[1].extends(&pair[0])));
    assert_eq!((provider.count(), world.read("log")), (5, "one\n".into()));
}

#[test]
#[ignore = "needs npm and its registry"]
fn a_spent_budget_parks_it_and_a_cancel_ends_it() {
    // More steps than the SDK allows by default.
    let steps = (0..22).map(|n| Reply::calls([write("notes", &n.to_string())]));
    let provider = Provider::replying(steps.chain([Reply::say("Lost").then_stall()]));
    let world = example(&provider, Api::Chat);
    let parked = world.run(&["--max-steps", "21"]).exits(3);
    assert_eq!((text(&parked.stopped()["reason"]), provider.count()), ("budget", 21));

    let run = parked.id();
    let live = Live::start(world.command(&["resume", "--json", &run, "--max-steps", "30"]));
    provider.wait_for_stalls(1);
    world.cli(&["cancel", &run]).exits(0);
    assert_eq!(live.finish().stopped()["status"], "cancelled");
    assert_eq!((provider.count(), world.read("notes")), (23, "21".into()));
    assert!(world.journal(&run).all("worker.faulted").is_empty());
}

#[test]
#[ignore = "needs npm and its registry"]
fn the_example_passes_the_check() {
    let provider = Provider::replying([]);
    let world = example(&provider, Api::Chat);
    let manifest = world.path("worker.toml");
    let results = world.cli(&["worker", "check", "--json", manifest.to_str().unwrap()]).exits(0).events();
    let others = results.iter().filter(|result| result["passed"] != true);
    let others: Vec<_> = others.map(|result| text(&result["scenario"])).collect();
    assert_eq!((results.len(), others), (20, vec!["cancel_in_compaction", "compaction", "masking"]));
}

#[test]
#[ignore = "needs npm and its registry"]
fn without_its_grants_it_says_what_to_add() {
    let provider = Provider::replying([]);
    let world = example(&provider, Api::Chat);
    edit_manifest(&world, "grants", "# grants");
    assert_has(
        text(&world.run(&[]).exits(1).stopped()["error"]["message"]),
        r#"put grants = ["prompts", "tools"]"#,
    );
}

#[test]
#[ignore = "needs npm and its registry"]
fn side_conversations_at_once_keep_their_replies_and_an_output_tool_ends_the_agent() {
    let ask = |question: &str| call("own_search", json!({ "question": question }));
    let provider = Provider::answering(move |request| match (request.tools.len(), request.results().len()) {
        (0, _) => Reply::say(&json!({ "answer": format!("about {}", request.user_texts()[0]) }).to_string()),
        (_, 0) => Reply::calls([ask("cats"), write("a", "1"), ask("dogs")]),
        (_, 3) => Reply::calls([write("b", "2")]),
        _ => Reply::calls([call("report", json!({ "ok": true }))]),
    });
    let world = on_bun(&provider, "delegating");
    let run = world.run(&["--ask", "write"]).exits(3).id();
    for code in [3, 0] {
        world.cli(&["approve", &run]).exits(0);
        world.resume(&run, &[]).exits(code);
    }
    assert_eq!(world.journal(&run).stopped()["reply"], r#"{"ok":true}"#);
    let (requests, last) = (provider.requests(), provider.last());
    assert_eq!((requests.len(), last.results()[0], last.results()[2]), (5, "about cats", "about dogs"));
    assert_eq!((&last.json()["tool_choice"], &last.json()["temperature"]), (&json!("required"), &json!(0.5)));
    let aside = requests.iter().find(|request| request.tools.is_empty()).unwrap();
    assert_eq!(aside.system, "Answer briefly.");
    assert_eq!(aside.json()["response_format"]["json_schema"]["schema"]["required"], json!(["answer"]));

    let manifest = world.path("worker.toml:process");
    let check =
        ["worker", "check", manifest.to_str().unwrap(), "--only", "steering", "--only", "running_again"];
    assert_has(&world.cli(&check).exits(0).stdout, "2 of 2 scenarios passed.");
}

#[test]
#[ignore = "needs npm and its registry"]
fn a_loop_on_the_bare_kit_parses_commands_and_the_check_is_told_how() {
    let provider =
        Provider::replying([Reply::say("<run>echo x >> log</run>"), Reply::say("<run>echo DONE</run>")]);
    let world = on_bun(&provider, "commands");
    let manifest = edit_manifest(&world, r#""tools"]"#, r#""tools", "calls"]"#) + ":process";
    let run = world.run(&["--ask", "shell"]).exits(3).id();
    for code in [3, 0] {
        world.cli(&["approve", &run]).exits(0);
        world.resume(&run, &[]).exits(code);
    }
    assert_eq!((provider.count(), world.read("log")), (2, "x\n".into()));

    let only =
        ["batch", "invalid_calls", "denial", "running_again", "own_overflow"].map(|name| ["--only", name]);
    let check = [&["worker", "check", &manifest], only.as_flattened()].concat();
    let report = world.cli(&check).exits(1).stdout;
    assert!(report.starts_with("FAIL  plain_reply") && report.contains("under [check]"), "{report}");

    edit_manifest(
        &world,
        r#""calls"]"#,
        "\"calls\"]\n[check]\naction = '<run>{command}</run>'\nlast_command = 'echo DONE'",
    );
    let report = world.cli(&check).exits(0).stdout;
    assert_has(&report, "invalid_calls is left out\n      The loop only runs commands.");
    assert_has(&report, "4 of 4 scenarios passed. Left out: 1.");

    // A loop whose keys change asks for its stored replies again.
    let bundle = world.path("dist/agent.js");
    let code = fs::read_to_string(&bundle).unwrap();
    assert_has(&code, "`${kind}/");
    fs::write(&bundle, code.replace("`${kind}/", "`${Math.random()}/")).unwrap();
    assert_has(&world.cli(&check).exits(1).stdout, "FAIL  running_again");
    edit_manifest(&world, "{command}", "COMMAND");
    world.cli(&check).refused(&["`check.action`", "{command}"]);
}

#[test]
#[ignore = "needs npm and its registry"]
fn a_prepared_call_keeps_the_hosts_tools_and_no_malformed_call_runs() {
    let search = |arguments| call("own_search", arguments);
    let provider = Provider::replying([
        Reply::calls([search(json!({ "word": "cut" }))]).truncated(),
        Reply::calls([
            call("done", json!({ "answer": 42 })),
            search(json!({ "word": "whole" })),
            log("last"),
        ]),
    ]);
    let world = on_bun(&provider, "prepared");
    edit_manifest(&world, r#""tools"]"#, r#""tools", "calls"]"#);
    fs::copy(repository().join("docs/console.png"), world.path("picture.png")).unwrap();
    let ran = world.run(&["--deny", "search", "--attach", "../picture.png"]).exits(0);
    assert_eq!(ran.stopped()["reply"], r#"{"answer":42}"#);
    let log = world.read("log");
    assert!(["whole\nlast\n", "last\nwhole\n"].contains(&&*log), "{log}");
    let last = provider.last();
    assert!(last.system.starts_with("You are Ada.") && last.images().len() == 1, "{}", last.system);
    assert_has(last.results()[0], "was cut off");
}

#[test]
#[ignore = "needs npm and its registry"]
fn a_request_that_fits_no_frame_is_an_overflow() {
    let provider = Provider::replying([]);
    assert_has(text(&on_bun(&provider, "oversized").run(&[]).exits(0).stopped()["reply"]), "ContextOverflow");
}
