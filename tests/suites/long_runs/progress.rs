//! A model that gets nowhere is told so, and then stopped.

use serde_json::{Value, json};

use super::LOOPS;
use crate::support::{provider::*, *};

/// A model that proposes `step(n)` forty times, and then answers.
fn model(step: fn(usize) -> Vec<Value>) -> Provider {
    Provider::replying((0..40).map(|n| Reply::calls(step(n))).chain([Reply::say("Done.")]))
}

fn read(path: &str) -> Value {
    call("read", json!({ "path": path }))
}

fn notices(request: &Request) -> usize {
    request.user_texts().iter().filter(|text| text.contains("Try another approach")).count()
}

#[test]
#[ignore = "needs npm and its registry"]
fn a_model_that_gets_nowhere_has_a_notice_and_then_parks() {
    let cases: [fn(usize) -> Vec<Value>; 6] = [
        |_| vec![shell("false")],
        |n| vec![shell(&format!("echo attempt {n}; false"))],
        |n| vec![call(&format!("tool{n}"), json!({}))],
        |_| vec![shell("echo the same")],
        |n| vec![shell("echo the same"), read(&format!("missing{n}"))],
        |n| vec![if n % 2 == 0 { shell("echo the same") } else { read("missing") }],
    ];
    for (case, step) in cases.into_iter().enumerate() {
        let provider = model(step);
        let world = World::new().provider(&provider, Api::Chat).env("TURNHOST_WORKER", LOOPS[case % 2]);
        let stopped = world.run(&[]).exits(3).stopped();
        assert_eq!(stopped["reason"], "no_progress", "case {case}");
        assert!(provider.count() <= 20, "case {case}");
        assert_eq!((notices(&provider.requests()[3]), notices(&provider.last())), (0, 1), "case {case}");
    }
}

#[test]
fn silent_successes_changing_polls_and_mended_failures_are_progress() {
    let cases: [fn(usize) -> Vec<Value>; 3] = [
        |n| vec![shell(&format!("touch {n}"))],
        |_| vec![shell("echo x >> log; wc -l < log")],
        |n| vec![if n % 7 == 0 { write("a", &n.to_string()) } else { read("missing") }],
    ];
    for step in cases {
        let provider = model(step);
        World::new().provider(&provider, Api::Chat).run(&[]).exits(0);
        assert_eq!(notices(&provider.last()), 0);
    }
}

#[test]
fn the_count_survives_other_parks_and_a_resume_gives_another_chance() {
    let provider = model(|_| vec![read("missing")]);
    let world = World::new().provider(&provider, Api::Messages);
    let id = world.run(&["--max-steps", "10"]).exits(3).id();
    assert_eq!(world.resume(&id, &["--max-steps", "100"]).exits(3).stopped()["reason"], "no_progress");
    assert_eq!((provider.count(), notices(&provider.last())), (16, 1));
    assert_eq!(world.resume(&id, &[]).exits(3).stopped()["reason"], "no_progress");
    assert_eq!((provider.count(), notices(&provider.last())), (32, 2));
}
