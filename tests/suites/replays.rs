//! `replay` tries a loop against a recording, and `fork` goes on from a step in a new thread.

use serde_json::{Value, json};

use crate::support::{
    provider::{Api, Provider, Reply},
    *,
};

/// A finished run with a park, a denial, steering, bad calls and compactions.
fn recorded() -> (World, String) {
    let step = [shell("echo {step} >> log; seq {step}000 {step}300"), call("nonesuch", json!({}))];
    let script = [calls([write("a", "1")]), json!({ "calls": step, "repeat": 12 }), say("Done.")];
    let world = World::new().env("TURNHOST_CONTEXT_TOKENS", "6000").script(script);
    let run = world.run(&["--ask", "write"]).exits(3).id();
    world.cli(&["deny", &run]).exits(0);
    world.cli(&["steer", &run, "Count instead."]).exits(0);
    assert!(!world.resume(&run, &[]).exits(0).all("context.compacted").is_empty());
    (world, run)
}

fn replays_alike(lanes: &[&str]) {
    let (world, run) = recorded();
    let (journal, log) = (world.journal(&run), world.read("log"));
    std::fs::remove_file(world.path("script.jsonl")).unwrap();
    let requests = journal.all("model.completed").len() + journal.all("context.compacted").len();
    for lane in lanes {
        let replayed = world.cli(&["replay", "--json", &run, "--worker", lane]).exits(0).events();
        assert_eq!(replayed, [json!({ "lane": lane, "matched": requests, "difference": null })]);
    }
    assert_eq!((world.journal(&run).stdout, world.read("log")), (journal.stdout, log));
}

#[test]
fn a_replay_needs_no_model_and_changes_nothing() {
    replays_alike(&["rust:process", "rust:none"]);
}

#[test]
#[ignore = "needs npm and its registry"]
fn pi_replays_what_the_rust_loop_recorded() {
    replays_alike(&["pi:wasm"]);
}

#[test]
#[ignore = "needs python3"]
fn the_first_request_that_differs_is_shown() {
    let (mut world, run) = recorded();
    let first = [
        "greet()",
        "reply = request('model', keep=1, append=[])['model']['message']",
        "results = request('tools', calls=[reply['calls'][0]['call']])['tools']['results']",
    ];
    let adds_a_note = "note = request('author', note={'notice': 'verify'})['author']['message']\n\
                       request('model', keep=1, append=handles([reply, *results, note]))";
    for (last, shown) in [(adds_a_note, "note"), ("finish('failed', 'bored')", "bored")] {
        world = world.puppet("blind", &[&first[..], &[last]].concat());
        let manifest = world.path("worker.toml").display().to_string();
        let said = world.cli(&["replay", &run, "--worker", &manifest]).exits(1).stdout;
        assert_has(&said, "differs at model request 2");
        assert_has(said.split_once("replayed:").unwrap().1, shown);
    }
}

#[test]
fn a_fork_shares_the_history_up_to_its_step_and_outlives_its_parent() {
    let steps = ["one", "two"].map(|word| Reply::calls([shell(&format!("echo {word} | tee -a log"))]));
    let forked = [Reply::calls([write("a", "1")]), Reply::say("Forked.")];
    let provider = Provider::replying(steps.into_iter().chain([Reply::say("Done.")]).chain(forked));
    let world = World::new().provider(&provider, Api::Chat);
    let parent = world.run(&["--ask", "write"]).exits(0);
    let (run, model) = (parent.id(), Api::Messages.model());
    world.cli(&["fork", &run, "--at", "4"]).refused(&["from 0 to 3"]);
    world.cli(&["fork", &run, "--at", "3"]).refused(&["give a prompt"]);

    let fork =
        world.cli(&["fork", "--json", &run, "--at", "1", "--model", &model, "--isolation", "none"]).exits(3);
    assert_has(&fork.stderr, "Files are not rewound");
    assert_ne!(fork.thread(), parent.thread());
    assert_eq!((provider.last().api, provider.last().user_texts()), (Api::Messages, vec!["Do the task."]));

    world.cli(&["gc", "--older-than", "0s"]).exits(0);
    let runs: Vec<Value> =
        world.cli(&["runs", "--json"]).events().iter().map(|run| run["run"].clone()).collect();
    assert_eq!(runs, [fork.id()]);
    world.cli(&["approve", &fork.id()]).exits(0);
    assert_eq!(world.resume(&fork.id(), &[]).exits(0).stopped()["reply"], "Forked.");
    assert_eq!((provider.last().results().len(), provider.last().results()[0].trim()), (2, "one"));
    assert_eq!(world.read("log"), "one\ntwo\n");
}

#[test]
fn steering_and_a_changed_window_are_replayed_where_they_happened() {
    let failing = json!({ "calls": [shell("seq {step}000 {step}300; false")], "repeat": 15 });
    let world = World::new().script([failing, say("Done.")]).env("TURNHOST_CONTEXT_TOKENS", "6000");
    let run = world.run(&["--max-steps", "3"]).exits(3).id();
    world.cli(&["steer", &run, "Try harder."]).exits(0);
    let world = world.without("TURNHOST_CONTEXT_TOKENS");
    assert!(!world.resume(&run, &["--max-steps", "50"]).exits(0).all("message.added").is_empty());
    world.cli(&["replay", &run]).exits(0);
}

#[test]
fn a_fork_keeps_the_runs_lane_and_variables() {
    let world = World::new().without("TURNHOST_WORKER").script([calls([shell("echo $A $B")]), say("Done.")]);
    let run = world.run(&["--worker", "rust:none", "--env", "A=1", "--env", "B=2"]).exits(0).id();
    let fork = world.cli(&["fork", "--json", &run, "--at", "0", "--env", "B=3"]).exits(0);
    assert_eq!([&fork.each("run.started", "isolation")[0], fork.outputs()[0].trim()], ["none", "1 3"]);
}
