//! Replies that look like an answer and are none.

use super::*;

const CALL_IN_TEXT: &str =
    "<tool_call>\n{\"name\": \"shell\", \"arguments\": {\"command\": \"touch ran\"}}\n</tool_call>";

#[test]
fn reasoning_in_tags_is_neither_the_answer_nor_the_summary() {
    for api in Api::ALL {
        let provider = Provider::answering(|_| Reply::say("<think>Two and two.</think>\n\n4"));
        let world = World::new().provider(&provider, api);
        assert_eq!(world.cli(&["run", "Add."]).exits(0).stdout, "4\n");
        let ran = world.run(&[]).exits(0);
        let streamed = ["model.reasoning", "model.delta"].map(|kind| ran.each(kind, "text").concat());
        assert_eq!(streamed, ["Two and two.", "4"]);
    }
    let mut summaries = ["<think>Only a thought.", CALL_IN_TEXT].into_iter();
    let provider = Provider::answering(move |request| match request.user_texts()[0] {
        _ if request.is_summary() => Reply::say(summaries.next().unwrap_or("<think>Hm.</think>Counted.")),
        "Do the task." => Reply::calls([shell("seq 100000")]),
        _ => Reply::say("Done."),
    });
    let ran =
        World::new().provider(&provider, Api::Chat).env("TURNHOST_CONTEXT_TOKENS", "8000").run(&[]).exits(0);
    let summary = ran.each("context.compacted", "summary").remove(0);
    assert!(summary.ends_with("\nCounted.") && !summary.contains("think"), "{summary}");
}

fn the_model_is_told_and_tries_again(lane: &str) {
    let groq = || "Tool call validation failed: missing properties: 'path'";
    for (unusable, told) in [
        (Reply::say(CALL_IN_TEXT), "written as text"),
        (Reply::say("<think>I could write it.</think>"), "nothing but reasoning"),
        (Reply::error(400, "tool_use_failed", groq()), "missing properties: 'path'"),
        (Reply::say("Let me").then_error("tool_use_failed", groq()), "missing properties: 'path'"),
        (ending("I will write it.", "function_call_filter: MALFORMED_FUNCTION_CALL"), "malformed"),
        (ending("I will write it.", "tool_calls"), "never arrived"),
        (ending("I will wr", "OTHER"), "\"OTHER\""),
    ] {
        let provider = Provider::replying([unusable, Reply::calls([write("a", "1")]), Reply::say("Done.")]);
        let world = World::new().provider(&provider, Api::Chat);
        let ran = world.run(&["--worker", lane]).exits(0);
        assert_eq!((ran.statuses(), ran.all("model.retry").len()), (vec!["ok".to_owned()], 1), "{told}");
        assert!(!world.workspace().join("ran").exists());
        let requests = provider.requests();
        assert_has(requests[1].user_texts()[1], told);
        assert!(requests.windows(2).all(|pair| pair[1].extends(&pair[0])));
        let replayed = world.cli(&["replay", "--json", &ran.id(), "--worker", lane]).exits(0).events();
        assert_eq!(replayed[0]["matched"], 2);
    }
}

#[test]
fn the_model_is_told_what_was_wrong_and_tries_again() {
    the_model_is_told_and_tries_again("rust");
}

#[test]
#[ignore = "needs npm and its registry"]
fn the_same_holds_under_pi() {
    the_model_is_told_and_tries_again("pi:wasm");
}

#[test]
fn a_model_that_never_mends_its_reply_fails_the_run_with_the_cause() {
    for (reply, requests, cause) in [
        (Reply::say(CALL_IN_TEXT), 5, "tool call as text"),
        (ending("Half", "mystery"), 5, "\"mystery\""),
        (Reply::say("<think>Hm.</think>"), 3, "neither text nor calls"),
    ] {
        let provider = Provider::answering(move |_| reply.clone());
        let [code, message] = failure(World::new().provider(&provider, Api::Chat).run(&[]));
        assert_eq!((&*code, provider.count()), ("empty_reply", requests));
        assert_has(&message, cause);
    }
}

#[test]
fn only_the_first_choice_counts() {
    let choice = |index: u32, text: &str| json!({ "index": index, "delta": { "content": text } });
    let provider = Provider::replying([chunks([
        json!({ "choices": [choice(1, "No"), choice(0, "Yes")] }),
        json!({ "choices": [{ "index": 1, "delta": { "content": "!" }, "finish_reason": "length" }] }),
        json!({ "choices": [choice(0, ".")] }),
    ])]);
    let ran = World::new().provider(&provider, Api::Chat).run(&[]).exits(0);
    assert_eq!((text(&ran.stopped()["reply"]), &*warnings(&ran)), ("Yes.", ""));
}

#[test]
fn mistrals_thinking_and_azures_late_reasoning_are_sent_back() {
    for (model, path) in [("mistral/magistral-medium-latest", "/v1"), ("azure/gpt-5.1", "/openai/v1")] {
        let provider = Provider::replying([
            Reply::calls([write("a", "1")]).thinking("A file is needed.").saying("Writing."),
            Reply::say("Done.").thinking("That was all."),
        ]);
        let world = World::new().env("TURNHOST_BASE_URL", format!("http://{}{path}", provider.address()));
        assert_eq!(world.run(&["--model", model]).exits(0).stopped()["reply"], "Done.");
        assert_eq!(provider.last().thoughts(), ["A file is needed."], "{model}");
    }
}
