//! Steps, tokens, cost and time, across parks and crashes.

use serde_json::json;

use crate::support::{provider::*, *};

#[track_caller]
fn assert_spent(ran: Ran, flag: &str) {
    let stopped = ran.exits(3).stopped();
    assert_eq!((&stopped["reason"], &stopped["error"]["code"]), (&json!("budget"), &json!("budget_spent")));
    assert_has(text(&stopped["error"]["message"]), flag);
}

#[test]
fn what_was_spent_before_a_park_and_a_crash_still_counts() {
    // A step takes 1,000 tokens and costs $1, so each first limit allows three.
    for (flag, limit, raised) in
        [("--max-steps", "3", "5"), ("--max-tokens", "3000", "5000"), ("--max-cost", "2.9", "4.9")]
    {
        let step = |call| Reply::calls([call]).usage(900, 100);
        let provider = Provider::replying([
            step(shell("echo x >> log")),
            step(write("a", "1")),
            Reply::say("Lost").then_stall(),
            step(write("a", "2")),
            step(write("a", "3")),
            Reply::say("Done.").usage(900, 100),
        ]);
        let world = World::new().provider(&provider, Api::Chat);
        let world = world.config("[providers.compat]\nprices = { input = 1000.0, output = 1000.0 }");
        let id = world.run(&[flag, limit, "--ask", "shell"]).exits(3).id();
        world.cli(&["approve", &id]).exits(0);
        let mut live = Live::start(world.command(&["resume", "--json", &id]));
        live.until("tool.completed");
        live.until("model.delta");
        live.crash();

        assert_spent(world.resume(&id, &[]), flag);
        assert_spent(world.resume(&id, &[]), flag);
        assert_eq!((provider.count(), world.read("a").as_str()), (4, "2"));
        let usage = &world.resume(&id, &[flag, raised]).exits(0).stopped()["usage"];
        assert_eq!((&usage["input_tokens"], &usage["cost_usd"]), (&json!(4500), &json!(5.0)));
        assert_eq!(world.read("log"), "x\n");
    }
}

#[test]
fn time_stops_a_stream_and_stays_spent_across_a_park_and_a_crash() {
    let provider = Provider::answering(|request| match request.results().len() {
        0 => Reply::calls([shell("sleep 2")]),
        _ if request.user_texts().len() == 1 => Reply::say("Slow").then_stall(),
        _ => Reply::say("Done."),
    });
    let world = World::new().provider(&provider, Api::Chat);
    let mut live = world.start(&["--timeout", "1h"]);
    let id = live.id();
    live.until("tool.completed");
    provider.wait_for_stalls(1);
    live.crash();

    assert_spent(world.resume(&id, &["--timeout", "2s"]), "--timeout");
    assert_spent(world.resume(&id, &[]), "--timeout");
    assert_eq!(provider.count(), 2);
    // Only the budget can end this stream.
    assert_spent(world.resume(&id, &["--timeout", "4s"]), "--timeout");
    world.cli(&["steer", &id, "Hurry."]).exits(0);
    world.resume(&id, &["--timeout", "1h"]).exits(0);
}

#[test]
fn time_spent_parked_is_free() {
    let world = World::new().script([calls([shell("true")]), say("Done.")]);
    let parked = world.run(&["--ask", "shell"]).exits(3);
    // Whatever the load, the run cannot have been running for longer than its journal spans.
    let span = |ran: &Ran| {
        let times: Vec<_> = ran.events().iter().filter_map(|event| event["at_ms"].as_u64()).collect();
        times[times.len() - 1] - times[0]
    };
    let limit_ms = span(&parked) + 1000;
    std::thread::sleep(std::time::Duration::from_millis(1500));
    world.cli(&["approve", &parked.id()]).exits(0);
    let resumed = world.resume(&parked.id(), &["--timeout", &format!("{limit_ms}ms")]);
    assert!(resumed.code == Some(0) || span(&resumed) >= 1000, "{resumed:?}");
}

#[test]
fn a_model_that_reports_no_usage_does_not_run_for_free() {
    let world = World::new().script([json!({ "calls": [write("{step}", "x")], "repeat": 100 })]);
    let ran = world.run(&["--max-tokens", "5000"]);
    assert_eq!(ran.stopped()["usage"]["input_tokens"], json!(null));
    assert!((2..10).contains(&ran.all("model.completed").len()));
    assert_spent(ran, "--max-tokens");
}

#[test]
fn a_cost_limit_without_a_price_is_refused_before_any_request() {
    let provider = Provider::replying([Reply::calls([shell("true")])]);
    let world = World::new().provider(&provider, Api::Messages);
    world.run(&["--max-cost", "1"]).refused(&["price"]);
    assert_eq!(provider.count(), 0);
    let id = world.run(&["--ask", "shell"]).exits(3).id();
    world.resume(&id, &["--max-cost", "1"]).refused(&["price"]);
}
