//! Thinking that follows the model, and thinking that is refused when it comes back.

use super::*;

#[test]
fn thinking_follows_the_model() {
    let adaptive = || json!({ "type": "adaptive", "display": "summarized" });
    let budget = |tokens: u64| json!({ "type": "enabled", "budget_tokens": tokens, "display": "summarized" });
    let provider = Provider::answering(|_| Reply::say("Done."));
    let mut world = World::new().provider(&provider, Api::Messages);
    for (model, settings, thinking, effort, warns) in [
        ("claude-fable-5-1", "", adaptive(), None, false),
        ("claude-opus-5-5", "reasoning_effort = 'none'", adaptive(), Some("low"), true),
        ("claude-sonnet-5-6", "temperature = 1", adaptive(), None, true),
        ("claude-opus-5", "reasoning_effort = 'none'", json!({ "type": "disabled" }), None, false),
        ("claude-opus-4-8", "temperature = 0.3", json!(null), None, true),
        ("claude-opus-4-8", "reasoning_effort = '8000'", adaptive(), Some("medium"), true),
        ("claude-sonnet-4-6", "reasoning_effort = '40000'", budget(40_000), None, false),
        ("claude-sonnet-4-6", "reasoning_effort = 'xhigh'\ntemperature = 0", adaptive(), Some("high"), true),
        ("claude-haiku-4-5", "reasoning_effort = 'high'", budget(16_384), None, false),
        (
            "claude-haiku-4-5",
            "reasoning_effort = 'high'\nmax_output_tokens = 4000",
            budget(3000),
            None,
            false,
        ),
        ("claude-opus-9", "reasoning_effort = 'high'", adaptive(), Some("high"), false),
    ] {
        world = world.config(&format!("[providers.anthropic]\n{settings}"));
        let ran = world.run(&["--model", &format!("anthropic/{model}")]).exits(0);
        let body = provider.last().json();
        let sent = (&body["thinking"], body["output_config"]["effort"].as_str(), !warnings(&ran).is_empty());
        assert_eq!(sent, (&thinking, effort, warns), "{model} with {settings}");
        assert!(body["tools"].as_array().unwrap().iter().all(|tool| tool["eager_input_streaming"] == true));
    }
}

#[test]
fn refused_reasoning_is_dropped_for_good_and_newer_reasoning_stays() {
    for (api, model) in [(Api::Messages, "anthropic/claude-fable-5-1"), (Api::Responses, "openai/gpt-5.5")] {
        let provider = Provider::replying([
            Reply::calls([write("a", "1"), write("b", "2")]).thinking("Old."),
            Reply::say("One.").thinking("Older still."),
            Reply::calls([write("c", "3")]).thinking("New."),
            Reply::say("Two."),
            Reply::say("Three."),
        ]);
        let world = World::new().provider(&provider, api).env("TURNHOST_MODEL", model);
        let thread = world.run(&[]).exits(0).thread();
        let has_own_id = |item: &&Item| matches!(item, Item::Result { id, .. } if id.starts_with("toolu_"));
        let own_ids = provider.last().items.iter().filter(has_own_id).count();
        assert_eq!(own_ids, if api == Api::Messages { 2 } else { 0 });

        provider.void_signatures();
        let ran = world.run(&["--thread", &thread]).exits(0);
        assert_eq!(ran.all("context.omitted")[0]["reasoning"], json!([1, 4]));
        assert_has(&warnings(&ran), "reasoning");
        assert!(world.run(&["--thread", &thread]).exits(0).all("model.retry").is_empty());
        let requests = provider.requests();
        assert_eq!((requests.len(), requests[5].thoughts()), (6, vec!["New."]));
        assert!(requests[3..].windows(2).all(|pair| pair[1].extends(&pair[0])));
    }
    let refusal = Reply::error(400, "invalid_request_error", "Invalid `signature` in `thinking` block");
    let provider = Provider::replying([refusal]);
    assert_eq!(failure(World::new().provider(&provider, Api::Messages).run(&[]))[0], "provider_refused");
}

#[test]
fn a_gateway_that_refuses_claudes_newer_options_gets_none() {
    let provider = Provider::answering(|request| match request.results().len() {
        _ if request.body.contains("eager_input_streaming") => {
            let message = "tools.0.custom.eager_input_streaming: Extra inputs are not permitted";
            Reply::error(400, "invalid_request_error", message)
        }
        0 => Reply::calls([write("a", "1")]).thinking("First."),
        _ => Reply::say("Done."),
    });
    let world = World::new().provider(&provider, Api::Messages);
    let ran = world.run(&["--model", "anthropic/claude-opus-5-5"]).exits(0);
    assert_has(&warnings(&ran), "eager_input_streaming");
    assert_eq!((provider.count(), &provider.last().json()["thinking"]), (3, &json!({ "type": "adaptive" })));
}
