//! A provider that fails: what is retried, what parks the run, and what ends it.

use std::time::{Duration, SystemTime};

use rustix::process::Signal;
use serde_json::json;

use crate::support::{provider::*, *};

fn busy(status: u16) -> Reply {
    Reply::error(status, "api_error", "Try later.").header("retry-after-ms", "1")
}

fn waits(ran: &Ran) -> Vec<u64> {
    ran.all("model.retry").iter().map(|event| event["wait_ms"].as_u64().unwrap()).collect()
}

#[test]
fn passing_errors_are_retried_with_the_same_bytes_after_the_wait_that_was_asked_for() {
    let provider = Provider::replying([
        busy(408).header("retry-after", "600"),
        busy(409),
        Reply::error(429, "rate_limit_error", "Slow down.").header("retry-after", "1"),
        Reply::error(503, "api_error", "Soon.").header("retry-after", "Thu, 01 Jan 1970 00:00:00 GMT"),
        busy(400).header("x-should-retry", "true"),
        Reply::say("Done."),
    ]);
    let ran = World::new().provider(&provider, Api::Chat).run(&[]).exits(0);
    assert_eq!(waits(&ran), [1, 1, 1000, 0, 1]);
    assert_has(&ran.each("model.retry", "reason")[2], "Slow down");
    assert!(provider.requests().iter().all(|request| request.body == provider.last().body));
}

#[test]
fn nothing_is_kept_of_an_attempt_that_breaks() {
    for api in Api::ALL {
        let partial = || Reply::calls([shell("echo x >> log")]).thinking("Void.").saying("Void.");
        let provider = Provider::replying([
            partial().then_error("overloaded_error", "Overloaded"),
            partial().then_cut_off(),
            Reply::calls([write("a", "1")]).usage(700, 10),
            partial().then_break(),
            Reply::error(200, "server_error", "It broke."),
            Reply::say("Done.").usage(800, 10),
        ]);
        let world = World::new().provider(&provider, api);
        let ran = world.run(&[]).exits(0);
        let backoff = [250..=500, 500..=1000, 250..=500, 500..=1000];
        assert_eq!(waits(&ran).len(), 4);
        assert!(
            waits(&ran).iter().zip(backoff).all(|(wait, range)| range.contains(wait)),
            "{:?}",
            waits(&ran)
        );
        assert_eq!(ran.each("tool.started", "tool"), ["write"]);
        assert_eq!(ran.stopped()["usage"]["input_tokens"], 1500);
        assert!(!provider.last().body.contains("Void") && !world.journal(&ran.id()).stdout.contains("Void"));
    }
}

#[test]
fn a_provider_that_stays_down_parks_the_run_and_resume_goes_on() {
    let down = std::iter::repeat_n(busy(500), 6);
    let replies =
        [Reply::calls([shell("echo x >> log")])].into_iter().chain(down).chain([Reply::say("Done.")]);
    let provider = Provider::replying(replies);
    let world = World::new().provider(&provider, Api::Responses);
    let parked = world.run(&[]).exits(3).stopped();
    assert_eq!(
        (&parked["reason"], &parked["error"]["code"]),
        (&json!("provider"), &json!("provider_unavailable"))
    );
    assert_has(text(&parked["error"]["message"]), "Try later");
    assert_eq!(world.resume(text(&parked["run"]), &[]).exits(0).stopped()["reply"], "Done.");
    assert_eq!((world.read("log").as_str(), provider.count()), ("x\n", 8));
}

#[test]
fn a_long_wait_parks_at_once() {
    for wait in ["121".to_owned(), httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(7200))] {
        let provider =
            Provider::replying([Reply::error(429, "rate_limit_error", "No.").header("retry-after", &wait)]);
        let parked = World::new().provider(&provider, Api::Messages).run(&[]).exits(3).stopped();
        assert_eq!((&parked["reason"], provider.count()), (&json!("provider"), 1));
        assert_has(text(&parked["error"]["message"]), "as the provider asks");
    }
}

#[test]
fn lasting_errors_fail_at_once_with_their_cause_and_never_show_the_key() {
    let key = "sk-a-key-for-the-mock";
    for (reply, code, words) in [
        (
            Reply::error(401, "authentication_error", &format!("Bad key {key}")),
            "provider_auth",
            "TURNHOST_API_KEY",
        ),
        (Reply::error(429, "insufficient_quota", "Pay up."), "provider_quota", "TURNHOST_API_KEY"),
        (Reply::say("So").then_error("insufficient_quota", "Pay up."), "provider_quota", "Pay up"),
        (Reply::error(404, "not_found_error", "No such model."), "provider_refused", "model's name"),
        (busy(500).header("x-should-retry", "false"), "provider_unavailable", "Try later"),
    ] {
        let provider = Provider::replying([reply]);
        let ran = World::new().provider(&provider, Api::Chat).env("TURNHOST_API_KEY", key).run(&[]).exits(1);
        assert_eq!((text(&ran.stopped()["error"]["code"]), provider.count()), (code, 1));
        assert_has(text(&ran.stopped()["error"]["message"]), words);
        assert!(!ran.stdout.contains(key) && !ran.stderr.contains(key));
    }
}

#[test]
fn silence_and_pings_have_separate_deadlines() {
    for (reply, key) in [
        (Reply::say("Never.").after(&Gate::default()), "first_token_timeout"),
        (Reply::say("One delta").then_stall(), "progress_timeout"),
    ] {
        let provider = Provider::answering(move |_| reply.clone());
        let world = World::new().provider(&provider, Api::Chat);
        let world = world.config(&format!("[providers.compat]\n{key} = '200ms'"));
        let mut live = world.start(&[]);
        assert_has(text(&live.until("model.retry")["reason"]), key);
        provider.wait_for_hang_ups(1);
    }
}

#[test]
fn a_cancel_hangs_up_on_a_stream_and_cuts_a_wait_short() {
    let patient = Reply::error(429, "rate_limit_error", "Wait.").header("retry-after", "120");
    let provider = Provider::replying([Reply::say("Half").then_stall(), patient, Reply::say("Done.")]);
    let world = World::new().provider(&provider, Api::Messages);
    let mut live = world.start(&[]);
    live.until("model.delta");
    world.cli(&["cancel", &live.id()]).exits(0);
    provider.wait_for_hang_ups(1);
    let thread = live.finish().exits(4).thread();

    let mut live = world.start(&["--thread", &thread]);
    live.until("model.retry");
    live.signal(Signal::INT);
    live.finish().exits(4);
    world.run(&["--thread", &thread]).exits(0);
    assert_eq!(provider.last().items, vec![Item::User("Do the task.".into()); 3]);
}

#[test]
fn a_prompt_that_the_server_cut_gets_one_warning() {
    for (counted, warnings) in [(2300, 1), (9000, 0)] {
        let provider = Provider::replying(
            [Reply::calls([write("a", "1")]), Reply::say("Done.")].map(|reply| reply.usage(counted, 5)),
        );
        let world = World::new().provider(&provider, Api::Chat);
        let ran = world.cli(&["run", "--json", &"word ".repeat(8000)]).exits(0);
        let messages = ran.warnings();
        assert_eq!(messages.iter().filter(|message| message.contains("num_ctx")).count(), warnings);
    }
}

#[test]
fn a_server_resumes_a_run_when_its_wait_for_the_provider_is_over() {
    let later = Reply::error(429, "rate_limit_error", "Later.").header("retry-after", "3600");
    let provider = Provider::replying([later, Reply::say("Done.")]);
    let world = World::new().provider(&provider, Api::Chat);
    let server = world.serve(&[]);
    let path = server.start(json!({}));
    assert_eq!(server.settle(&path)["reason"], "provider");
    // All but a moment of the hour passes.
    let store = rusqlite::Connection::open(world.store()).unwrap();
    let passed = "UPDATE runs SET due = due - 3599900 WHERE due - updated BETWEEN 3590000 AND 3610000";
    assert_eq!((provider.count(), store.execute(passed, []).unwrap()), (1, 1));
    wait_until("the run completes", || server.get(&path).json(200)["status"] == "completed");
}
