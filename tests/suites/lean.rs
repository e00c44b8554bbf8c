//! The loop `lean` sends fewer tokens, and questions an answer that follows a failure. The model is a mock.

use std::{collections::BTreeMap, fs, rc::Rc, sync::Arc};

use serde_json::json;

use crate::support::{provider::*, *};

const VERIFY: &str = "Check your work before you answer.";

/// A model that reads a file of 2,000 tokens at each of `steps`, and then gives `last`.
fn reader(steps: usize, step: impl Fn(Reply) -> Reply, last: Reply) -> Provider {
    let reads = (0..steps).map(|n| step(Reply::calls([call("read", json!({ "path": format!("{n}.txt") }))])));
    Provider::replying(reads.chain([last]))
}

fn world(provider: &Provider, api: Api, worker: &str, window: u64) -> World {
    let world = World::new().provider(provider, api).env("TURNHOST_WORKER", worker);
    for n in 0..100 {
        let line = format!("file{n:03} ").repeat(100) + "\n";
        fs::write(world.workspace().join(format!("{n}.txt")), line.repeat(10)).unwrap();
    }
    world.env("TURNHOST_CONTEXT_TOKENS", window.to_string())
}

fn is_masked(result: &str) -> bool {
    result.contains("result://")
}

/// What a run's requests cost, in tokens at the plain price.
#[derive(Debug, Default)]
struct Bill {
    tokens: f64,
    /// If the cache serves any prefix of the last step's request, as OpenAI's does.
    with_any_prefix: f64,
    /// If it serves only a prefix that an earlier request marked, as Anthropic's does.
    with_marked_prefixes: f64,
}

impl Bill {
    fn of(requests: &[Arc<Request>]) -> Self {
        const MARKER: &str = r#","cache_control":{"type":"ephemeral"}"#;
        let mut bill = Self::default();
        let mut last_step = Rc::<str>::from("");
        // The latest request that had a marker after so many bytes.
        let mut marked = BTreeMap::<usize, Rc<str>>::new();
        for request in requests {
            let body = Rc::<str>::from(request.body.replace(MARKER, ""));
            let tokens = request.tokens() as f64;
            let cost = |cached_bytes: usize| {
                let share = cached_bytes as f64 / body.len() as f64;
                tokens * (0.1 * share + 1.25 * (1.0 - share))
            };
            let markers = request.body.match_indices(MARKER).enumerate();
            let markers: Vec<_> = markers.map(|(earlier, (at, _))| at - earlier * MARKER.len()).collect();
            let is_hit = |end: usize, earlier: &str| {
                // Anthropic looks 20 blocks back from a marker.
                let is_near = |marker: &usize| body[end..*marker].matches(r#"{"type":"#).count() <= 20;
                body.starts_with(&earlier[..end])
                    && markers.iter().find(|marker| **marker >= end).is_some_and(is_near)
            };
            let hit = marked.iter().rev().find(|(end, earlier)| is_hit(**end, earlier));
            let shared = body.bytes().zip(last_step.bytes()).take_while(|(new, old)| new == old).count();
            bill.tokens += tokens;
            bill.with_any_prefix += cost(shared);
            bill.with_marked_prefixes += cost(hit.map_or(0, |(end, _)| *end));
            marked.extend(markers.iter().map(|end| (*end, body.clone())));
            if !request.is_summary() {
                last_step = body;
            }
        }
        bill
    }
}

fn halves_the_tokens(window: u64) {
    let [pi, lean] = ["pi", "lean"].map(|worker| {
        let provider = reader(100, |reply| reply, Reply::say("Done.")).window(window);
        let ran = world(&provider, Api::Messages, worker, window).run(&[]).exits(0);
        assert_eq!(ran.statuses(), ["ok"; 100]);
        let newest = provider.last().results().last().unwrap().len();
        assert!((8000..8200).contains(&newest), "a result has {newest} bytes");
        Bill::of(&provider.requests())
    });
    let tokens = lean.tokens / pi.tokens;
    let costs =
        [lean.with_any_prefix / pi.with_any_prefix, lean.with_marked_prefixes / pi.with_marked_prefixes];
    println!("a window of {window}: {tokens:.3} of Pi's {} tokens, and {costs:.3?} of its cost", pi.tokens);
    assert!(tokens <= 0.5 && costs.iter().all(|cost| *cost <= 0.8), "{lean:?} against {pi:?}");
}

#[test]
#[ignore = "needs npm and its registry"]
fn it_halves_pis_tokens_in_a_small_window() {
    halves_the_tokens(16_000);
}

/// `LEAN_WINDOW` tries another.
#[test]
#[ignore = "needs npm and its registry"]
fn it_halves_pis_tokens_in_a_large_window() {
    halves_the_tokens(std::env::var("LEAN_WINDOW").map_or(200_000, |window| window.parse().unwrap()));
}

#[test]
fn it_masks_in_batches_and_the_same_way_when_it_is_restarted_at_each_step() {
    for api in Api::ALL {
        let masks = |parks: bool| {
            let provider = reader(10, |reply| reply.thinking("Next."), Reply::say("Done."));
            let world = world(&provider, api, "lean", 44_000).log_wire();
            let mut ran = world.run(&["--max-steps", if parks { "1" } else { "11" }]);
            for steps in (2..=11).filter(|_| parks) {
                ran = world.resume(&ran.exits(3).id(), &["--max-steps", &steps.to_string()]);
            }
            assert_eq!(world.journal(&ran.exits(0).id()).stdout.matches("file000").count(), 1000);
            let frames = world.frames();
            assert!(frames.iter().all(|line| line["frame"].get("checkpoint").is_none()));
            assert!(!json!(frames).to_string().contains("file000"));

            let requests = provider.requests();
            let count = |request: &Request| request.results().into_iter().filter(|it| is_masked(it)).count();
            for pair in requests.windows(2).filter(|pair| count(&pair[0]) == count(&pair[1])) {
                assert!(pair[1].extends(&pair[0]), "{api:?}");
            }
            requests.iter().map(|request| count(request)).collect::<Vec<_>>()
        };
        assert_eq!(masks(false), [0, 0, 0, 0, 0, 3, 3, 3, 6, 6, 6], "{api:?}");
        if api == Api::Messages {
            assert_eq!(masks(true), masks(false));
        }
    }
}

#[test]
fn the_model_can_read_a_masked_result_again() {
    let provider = Provider::answering(|request| {
        let results = request.results();
        let path = match results.len() {
            step @ 0..2 => format!("{step}.txt"),
            2 => {
                let is_in_path = |c: &char| c.is_ascii_alphanumeric() || ":/".contains(*c);
                results[0][results[0].find("result://").unwrap()..].chars().take_while(is_in_path).collect()
            }
            _ => return Reply::say("Done."),
        };
        Reply::calls([call("read", json!({ "path": path }))])
    });
    world(&provider, Api::Chat, "lean:none", 16_000).run(&[]).exits(0);
    let last = provider.last();
    assert!(is_masked(last.results()[0]));
    assert_eq!(last.results()[2].matches("file000").count(), 1000);
}

#[test]
fn it_asks_once_for_a_check_when_the_model_stops_straight_after_a_failure() {
    let fails = || Reply::calls([shell("exit 1"), shell("true")]);
    let replies = [fails(), Reply::say("Fixed."), fails(), Reply::say("It fails.")];
    let provider =
        Provider::replying(replies.into_iter().chain([fails(), Reply::say("Now."), Reply::say("No.")]));
    let world = World::new().provider(&provider, Api::Chat).env("TURNHOST_WORKER", "lean");
    let notices = || provider.last().user_texts().iter().filter(|text| text.contains(VERIFY)).count();

    // It is restarted before the question, and again before it could repeat it.
    let run = world.run(&["--max-steps", "2"]).exits(3).id();
    world.resume(&run, &["--max-steps", "3"]).exits(3);
    let done = world.resume(&run, &["--max-steps", "9"]).exits(0);
    assert_eq!((text(&done.stopped()["reply"]), notices()), ("It fails.", 1));

    let next = world.cli(&["run", "--thread", &done.thread(), "Try again."]).exits(0);
    assert_eq!((next.stdout.trim(), notices()), ("No.", 2));
}

#[test]
fn the_question_outlasts_a_compaction_that_it_causes() {
    let provider = Provider::replying([
        Reply::calls([shell("seq 1000; exit 1")]),
        Reply::say("Fixed."),
        Reply::error(400, "invalid_request_error", "prompt is too long"),
        Reply::say("It fails."),
    ]);
    let done = World::new().provider(&provider, Api::Chat).env("TURNHOST_WORKER", "lean").run(&[]).exits(0);
    assert_eq!(text(&done.stopped()["reply"]), "It fails.");
    assert!(provider.requests()[3].is_summary());
    assert_eq!(provider.last().user_texts().iter().filter(|text| text.contains(VERIFY)).count(), 1);
}

#[test]
fn it_takes_an_answer_after_a_success_or_a_denial_and_rust_takes_any() {
    let cases = [
        ("lean", vec![calls([shell("exit 1")]), calls([shell("true")])]),
        ("lean", vec![calls([write("denied", "x")])]),
        ("rust", vec![calls([shell("exit 1")])]),
    ];
    for (worker, steps) in cases {
        let world = World::new().script(steps.into_iter().chain([say("Done."), say("Checked.")]));
        let ran = world.run(&["--worker", worker, "--deny", "write"]).exits(0);
        assert_eq!(ran.stopped()["reply"], "Done.");
    }
}

#[test]
fn it_passes_the_check_and_what_cannot_apply_is_left_out() {
    let results = World::new().cli(&["worker", "check", "--json", "lean"]).exits(0).events();
    let others: Vec<_> = results.iter().filter(|result| result["passed"] != true).collect();
    let others: Vec<_> =
        others.iter().map(|result| json!([result["scenario"], result["left_out"]])).collect();
    assert_eq!(
        (results.len(), json!(others)),
        (20, json!([["running_again", true], ["own_overflow", true]]))
    );
}
