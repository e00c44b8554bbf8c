//! Conversations that outgrow the model's window.

use std::fs;

use serde_json::{Value, json};

use super::LOOPS;
use crate::support::{provider::*, *};

const TASK: &str = "Keep “every” word,\n  and this indent: 語";

/// A model with a window, which answers after `steps` of `step(n)`.
fn model(window: u64, steps: usize, step: impl Fn(usize) -> Reply) -> Provider {
    Provider::replying((0..steps).map(step).chain([Reply::say("Done.")])).window(window)
}

/// A step of about 1,000 tokens.
fn bulky(n: usize) -> Reply {
    Reply::calls([write("notes", &format!("{n:04} ").repeat(800))]).thinking(&format!("Step {n}."))
}

fn world(provider: &Provider, api: Api, worker: &str, window: u64) -> World {
    let world = World::new().provider(provider, api).env("TURNHOST_WORKER", worker);
    world.env("TURNHOST_CONTEXT_TOKENS", window.to_string())
}

fn start(world: &World, flags: &[&str]) -> Live {
    Live::start(world.command(&[&["run", "--json", "--workspace", ".", TASK], flags].concat()))
}

/// Checks what must hold of any run that compacts, and gives the number of summaries.
#[track_caller]
fn check_requests(provider: &Provider) -> usize {
    let requests = provider.requests();
    assert_eq!(provider.overflows(), 0);
    for pair in requests.windows(2) {
        assert!(pair.iter().any(|request| request.is_summary()) || pair[1].extends(&pair[0]));
    }
    let (summaries, steps): (Vec<_>, Vec<_>) = requests.iter().partition(|request| request.is_summary());
    assert!(summaries.iter().all(|request| request.tools.is_empty()));
    assert!(steps.iter().all(|request| request.user_texts()[0].matches(TASK).count() == 1));
    summaries.len()
}

#[test]
#[ignore = "needs npm and its registry"]
fn both_loops_compact_over_each_api_and_keep_the_task_and_the_history() {
    for (worker, api) in LOOPS.into_iter().flat_map(|worker| Api::ALL.map(|api| (worker, api))) {
        let provider = model(8000, 16, bulky);
        let world = world(&provider, api, worker, 8000).log_wire();
        let parked = start(&world, &["--max-steps", "9"]).finish().exits(3);
        let done = world.resume(&parked.id(), &["--max-steps", "20"]).exits(0);

        let (summaries, journal) = (check_requests(&provider), world.journal(&parked.id()));
        assert!(summaries >= 2 && summaries == journal.all("context.compacted").len(), "{summaries}");
        assert_has(provider.last().user_texts()[0], SUMMARY);
        let counted: u64 = provider.requests().iter().map(|request| request.tokens()).sum();
        assert_eq!(done.stopped()["usage"]["input_tokens"], counted);
        assert_eq!(journal.statuses(), ["ok"; 16]);
        assert_has(&journal.stdout, "0000 0000");
        let frames = Value::from(world.frames()).to_string();
        assert_eq!(frames.contains(SUMMARY), worker == "pi");
    }
}

#[test]
fn the_providers_count_decides_when_text_is_denser_than_it_looks() {
    let provider = Provider::answering(|request| match request.results().len() {
        _ if request.is_summary() => Reply::say(SUMMARY),
        _ if request.user_texts()[0].contains(SUMMARY) => Reply::say("Done."),
        n => bulky(n).usage(request.tokens() * 3, 10),
    });
    start(&world(&provider, Api::Chat, "rust", 16_000), &[]).finish().exits(0);
    assert_eq!(check_requests(&provider), 1);
    assert!(provider.requests().iter().all(|request| request.tokens() * 3 <= 16_000));
}

#[test]
#[ignore = "needs npm and its registry"]
fn a_window_that_is_smaller_than_the_settings_say_is_found_out() {
    for (worker, api) in LOOPS.into_iter().flat_map(|worker| Api::ALL.map(|api| (worker, api))) {
        let provider = model(6000, 14, bulky);
        let ran = start(&world(&provider, api, worker, 128_000), &[]).finish().exits(0);
        assert_eq!(ran.statuses(), ["ok"; 14]);
        // This mock's Responses API does not name its window, so there it is hit again and again.
        if api != Api::Responses {
            assert_eq!((provider.overflows(), &ran.all("context.limited")[0]["tokens"]), (1, &json!(6000)));
        }
    }
}

#[test]
#[ignore = "needs npm and its registry"]
fn a_provider_that_always_overflows_is_asked_a_bounded_number_of_times() {
    for (worker, summarises) in LOOPS.into_iter().flat_map(|worker| [(worker, true), (worker, false)]) {
        let provider = Provider::answering(move |request| match request.is_summary() && summarises {
            true => Reply::say(SUMMARY),
            false => Reply::error(400, "context_length_exceeded", "Too long for me."),
        });
        let failed = world(&provider, Api::Chat, worker, 16_000).run(&[]).exits(1).stopped();
        assert_eq!(failed["error"]["code"], "context_overflow");
        assert_has(text(&failed["error"]["message"]), "Too long for me");
        assert!(provider.count() <= 8);
    }
}

#[test]
#[ignore = "needs npm and its registry"]
fn many_large_results_in_one_step_never_go_over_the_window() {
    for worker in LOOPS {
        let large = |n| shell(&format!("seq {n}00000 {n}04000"));
        let provider = model(8000, 1, |_| Reply::calls((1..=12).map(large)));
        start(&world(&provider, Api::Messages, worker, 8000), &[]).finish().exits(0);
        assert!(check_requests(&provider) > 0);
        assert!(provider.requests().iter().any(|request| request.body.contains("1204000")));
    }
}

#[test]
#[ignore = "needs npm and its registry"]
fn what_can_never_fit_fails_with_the_reason_and_costs_nothing() {
    for worker in LOOPS {
        let provider = Provider::replying([]);
        let long = "word ".repeat(8000);
        for (window, prompt, reason) in
            [(500, "Go", "system prompt and the tools"), (8000, &*long, "the task")]
        {
            let ran = world(&provider, Api::Chat, worker, window).cli(&["run", "--json", prompt]).exits(1);
            assert_eq!(ran.stopped()["error"]["code"], "context_overflow");
            assert_has(text(&ran.stopped()["error"]["message"]), reason);
        }
        assert_eq!(provider.count(), 0);
    }
}

#[test]
#[ignore = "needs npm and its registry"]
fn a_crash_during_a_summary_loses_neither_the_task_nor_later_input() {
    for worker in LOOPS {
        let (mut steps, mut summaries) = (0..14, 0..);
        let provider = Provider::answering(move |request| match request.is_summary() {
            true if summaries.next() == Some(0) => Reply::say("Lost").then_stall(),
            // A summary as long as this must be cut down.
            true => Reply::say(&"Wordy. ".repeat(5000)),
            false => steps.next().map_or(Reply::say("Done."), bulky),
        })
        .window(8000);
        let world = world(&provider, Api::Messages, worker, 8000);
        let mut live = start(&world, &[]);
        let id = live.id();
        provider.wait_for_stalls(1);
        live.crash();
        world.cli(&["steer", &id, "Use tabs."]).exits(0);
        world.resume(&id, &[]).exits(0);

        assert!(check_requests(&provider) >= 3);
        assert_eq!(provider.last().user_texts().concat().matches("Use tabs.").count(), 1);
        assert_eq!(world.journal(&id).statuses(), ["ok"; 14]);
    }
}

#[test]
#[ignore = "needs npm and its registry"]
fn a_history_that_is_longer_than_the_window_is_compacted_first() {
    for worker in LOOPS {
        let provider = model(8000, 0, bulky);
        let world = world(&provider, Api::Responses, worker, 8000);
        let line =
            |n: usize| json!({ "role": (["user", "assistant"][n % 2]), "text": format!("Message {n}.") });
        fs::write(world.workspace().join("old.json"), Value::from_iter((0..3000).map(line)).to_string())
            .unwrap();
        start(&world, &["--history", "old.json"]).finish().exits(0);
        assert_eq!(provider.overflows(), 0);
        assert_has(&provider.last().user_texts().concat(), TASK);
    }
}

fn heap_kib(pid: u32) -> u64 {
    let status = fs::read_to_string(format!("/proc/{pid}/status")).unwrap();
    let line = status.lines().find_map(|line| line.strip_prefix("RssAnon:")).unwrap();
    line.trim().trim_end_matches(" kB").parse().unwrap()
}

fn two_thousand_steps(worker: &str) {
    const STEPS: usize = 2000;
    const WARM_STEPS: usize = 400;
    /// Half of what the later steps say, which is 16 MB.
    const GROWTH_KIB_MAX: u64 = 8 * 1024;

    let (gate, mut n) = (Gate::default(), 0);
    let last = Reply::say("Done.").after(&gate);
    let provider = Provider::answering(move |request| {
        if request.is_summary() {
            return Reply::say(SUMMARY);
        }
        n += 1;
        if n == STEPS {
            last.clone()
        } else {
            Reply::calls([write("notes", &format!("{n:04} ").repeat(2000))])
        }
    })
    .window(16_000);
    let world = world(&provider, Api::Chat, worker, 16_000);
    let mut live = start(&world, &["--max-steps", "2000"]);
    let mut heap_after = |steps| {
        (0..steps).for_each(|_| drop(live.until("model.completed")));
        heap_kib(live.pid())
    };
    let (early, late) = (heap_after(WARM_STEPS), heap_after(STEPS - 1 - WARM_STEPS));
    gate.open();
    assert_eq!(live.finish().exits(0).stopped()["steps"], STEPS);
    let summaries = check_requests(&provider);
    println!("{worker}: {early} KiB, then {late} KiB; {summaries} summaries");
    assert!(summaries > 100 && late < early + GROWTH_KIB_MAX);
}

#[test]
#[ignore = "slow"]
fn the_blind_loop_takes_two_thousand_steps_in_flat_memory() {
    two_thousand_steps("rust");
}

#[test]
#[ignore = "slow"]
fn pi_takes_two_thousand_steps_in_flat_memory() {
    two_thousand_steps("pi");
}

#[test]
fn a_follow_up_that_compacts_keeps_the_threads_task() {
    let replies = [Reply::say("Ready.")].into_iter().chain((0..9).map(bulky)).chain([Reply::say("Done.")]);
    let provider = Provider::replying(replies).window(8000);
    let world = world(&provider, Api::Chat, "rust", 8000);
    let thread = start(&world, &[]).finish().exits(0).thread();
    world.cli(&["run", "--thread", &thread, "Go on"]).exits(0);
    assert!(check_requests(&provider) > 0);
}

#[test]
fn a_window_that_is_found_out_also_lowers_the_output_cap() {
    let provider = Provider::answering(|request| match request.json()["max_tokens"].as_u64().unwrap() {
        ..30_000 => Reply::say("Done."),
        _ => {
            Reply::error(400, "invalid_request_error", "This model's maximum context length is 32768 tokens.")
        }
    });
    start(&world(&provider, Api::Messages, "rust", 200_000), &[]).finish().exits(0);
}
