//! Stopping, at a cap or a signal, and going on.

use std::io::Write;

use rustix::process::Signal;

use super::*;
use crate::support::provider::{Api, Gate, Provider, Reply};

fn three_tasks(provider: &Provider) -> World {
    ["a", "b", "c"]
        .iter()
        .fold(World::new().provider(provider, Api::Chat), |world, id| world.task(id, "", MADE_DONE))
}

#[test]
fn a_cap_is_on_all_invocations_together() {
    let provider = Provider::answering(|_| Reply::say("Done.").usage(1000, 0));
    let world = three_tasks(&provider).config("[providers.compat]\nprices = { input = 1000, output = 0 }");
    assert_has(&world.bench(&["--jobs", "1", "--max-cost", "1"]).exits(3).stderr, "a higher --max-cost");
    assert_has(&world.read("out/report.html"), "Trials left to run: 2");
    world.bench(&["--max-cost", "1"]).exits(3);
    assert_eq!((world.trials().len(), provider.count()), (1, 1));
    world.bench(&["--jobs", "1", "--max-tokens", "1500"]).exits(3);
    assert_eq!((world.trials().len(), provider.count()), (2, 2));
    let summary = world.bench(&["--json", "--max-cost", "3"]).exits(0).events().remove(0);
    assert_eq!(fields(&summary, &["spent", "remaining"]), json!([{ "tokens": 3000, "cost_usd": 3.0 }, 0]));
    assert_eq!(summary, world.result("summary.json"));
}

#[test]
fn a_cap_ends_trials_that_are_under_way_and_does_not_score_them() {
    let mut replies = [Reply::say("Hm").then_stall()].into_iter();
    let provider = Provider::answering(move |_| {
        replies.next().unwrap_or(Reply::calls([shell("sleep 600")]).usage(1000, 0))
    });
    let world = three_tasks(&provider);
    world.bench(&["--jobs", "2", "--max-tokens", "1000"]).exits(3);
    assert_eq!((world.trials().len(), provider.count(), world.sandboxes().len()), (0, 2, 0));
    assert_eq!(world.result("summary.json")["spent"]["tokens"], 1000);

    let world = world.script(makes_done());
    assert_has(
        &world.bench(&["--jobs", "1", "--max-tokens", "9000"]).exits(3).stderr,
        "reports no token counts",
    );
}

#[test]
fn after_a_signal_or_a_crash_only_the_missing_trials_run() {
    let (done, stall) = (|| Reply::say("Done."), || Reply::say("Hm").then_stall());
    let provider = Provider::replying([done(), stall(), done(), stall(), done()]);
    let world = three_tasks(&provider);

    let live = world.start_bench(&["--jobs", "1"]);
    provider.wait_for_stalls(1);
    world.bench(&[]).refused(&["another benchmark is writing"]);
    live.signal(Signal::INT);
    live.finish().exits(4);
    let first = world.trials();
    assert_eq!((first.len(), world.sandboxes().len()), (1, 0));

    let live = world.start_bench(&["--jobs", "1"]);
    provider.wait_for_stalls(2);
    live.crash();
    let mut trials =
        fs::File::options().append(true).open(world.workspace().join("out/trials.jsonl")).unwrap();
    trials.write_all(br#"{"task": "c", "la"#).unwrap();

    assert_has(&world.bench(&[]).exits(0).stderr, "2 of 3 trials are done already");
    world.bench(&[]).exits(0);
    assert_eq!((world.trials().len(), &world.trials()[0], provider.count()), (3, &first[0], 5));
    assert!(world.sandboxes().is_empty());
}

#[test]
fn errors_are_tried_again_and_different_benchmarks_are_never_mixed() {
    let world = World::new().script(makes_done()).task("a", "", MADE_DONE).task("b", "", "return");
    world.bench(&[]).exits(0);
    let (first, world) = (world.trial("a"), world.task("b", "", MADE_DONE));
    world.bench(&["--lane", "rust:process"]).exits(0);
    assert_eq!(world.trials().iter().map(|trial| &trial["score"]).collect::<Vec<_>>(), [1.0; 4]);
    assert_eq!(world.trial("a"), first);
    assert_eq!(world.workspace().join("out/trajectories").read_dir().unwrap().count(), 4);

    world.bench(&["--model", "script/demo"]).refused(&["the model differs"]);
    world.bench(&["--judge", "script/demo"]).refused(&["the judge differs"]);
    let world = world.task("a", "", "return {'easy': 1}");
    world.bench(&[]).refused(&["the task a has changed"]);
    assert_eq!(world.trials().len(), 4);
}

/// Kills a benchmark in which one trial has spent 1,000 tokens and goes on, while another has finished with 30.
fn killed_midway() -> (World, Provider) {
    let mut replies =
        [Reply::calls([shell("true")]).usage(1000, 0), Reply::say("Hm").then_stall()].into_iter();
    let gate = Gate::default();
    let provider = Provider::answering(move |request| {
        if request.user_texts()[0] == "Quick" {
            return Reply::say("Done.").usage(30, 0).after(&gate);
        }
        let reply = replies.next().unwrap_or(Reply::say("Done.").usage(200, 0));
        if replies.len() == 0 {
            gate.open();
        }
        reply
    });
    let world = World::new().provider(&provider, Api::Chat).task("long", "", MADE_DONE);
    let world = world.task("quick", "sessions: [{prompt: Quick}]", MADE_DONE);
    let live = world.start_bench(&[]);
    wait_until("the summary has both", || world.read("out/summary.json").contains("1030"));
    live.crash();
    (world, provider)
}

#[test]
fn what_a_killed_benchmark_spent_counts_once() {
    let (world, _provider) = killed_midway();
    for _ in 0..2 {
        assert_eq!(world.bench(&["--json"]).exits(0).events()[0]["spent"]["tokens"], 1230);
    }
}

#[test]
fn a_server_cancels_the_trials_of_a_killed_benchmark() {
    let (world, provider) = killed_midway();
    let server = world.serve(&[]);
    wait_until("the trial is cancelled", || {
        world.cli(&["runs", "--json"]).events().iter().any(|run| run["status"] == "cancelled")
    });
    server.stop();
    assert_eq!(provider.count(), 3);
    assert_eq!(world.bench(&["--json"]).exits(0).events()[0]["spent"]["tokens"], 1230);
    assert!(world.sandboxes().is_empty());
}
