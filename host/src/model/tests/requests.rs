//! What providers are sent.

use proptest::{prelude::*, test_runner::RngSeed};
use turnhost_contracts::{Image, Passage};

use super::*;
use crate::model::body::encode;

fn body(endpoint: &Endpoint, conversation: &mut Conversation) -> Value {
    serde_json::from_slice(&encode(endpoint, &mut conversation.request())).unwrap()
}

fn calling() -> ModelReply {
    ModelReply::new("On it.").call("shell", &json!({ "command": "ls" }))
}

/// A stream with reasoning that must come back, and the JSON that it must come back as.
fn signed(provider: &str) -> (String, Value) {
    let start =
        |index, block| json!({ "type": "content_block_start", "index": index, "content_block": block });
    let more = |delta| json!({ "type": "content_block_delta", "index": 0, "delta": delta });
    let done = |item| json!({ "type": "response.output_item.done", "item": item });
    let delta = |delta| json!({ "choices": [{ "delta": delta }] });
    let detail = |text, signature| json!([{ "type": "reasoning.text", "format": "anthropic-claude-v1", "text": text, "signature": signature }]);
    let call = |extra| json!([{ "id": "x", "function": { "name": "shell" }, "extra_content": extra }]);
    let (events, replayed) = match provider {
        "anthropic" => (
            vec![
                start(0, json!({ "type": "thinking", "thinking": "", "signature": "" })),
                more(json!({ "thinking": " hm " })),
                more(json!({ "signature": "SIGNED" })),
                start(1, json!({ "type": "text", "text": "Now." })),
                start(2, json!({ "type": "redacted_thinking", "data": "SIGNED" })),
                start(3, json!({ "type": "tool_use", "name": "shell" })),
            ],
            json!([
                { "type": "thinking", "thinking": " hm ", "signature": "SIGNED" },
                { "type": "text", "text": "Now." },
                { "type": "redacted_thinking", "data": "SIGNED" },
                { "type": "tool_use", "id": "100000000", "name": "shell", "input": {} },
            ]),
        ),
        "openai" => {
            let item =
                json!({ "id": "rs", "type": "reasoning", "summary": [], "encrypted_content": "SIGNED" });
            (vec![done(item.clone()), done(json!({ "type": "function_call", "name": "shell" }))], item)
        }
        "openrouter" => (
            vec![
                delta(json!({ "reasoning_details": detail("h", "") })),
                delta(json!({ "reasoning_details": detail("m", "SIGNED"), "tool_calls": call(Value::Null) })),
            ],
            detail("hm", "SIGNED"),
        ),
        "gemini" => {
            let extra = json!({ "google": { "thought_signature": "SIGNED" } });
            (vec![delta(json!({ "tool_calls": call(extra.clone()) }))], extra)
        }
        _ => (
            vec![delta(json!({ "reasoning_content": "SIGNED", "tool_calls": call(Value::Null) }))],
            json!("SIGNED"),
        ),
    };
    (sse(&events) + "data: [DONE]\n\n", replayed)
}

#[test]
fn reasoning_goes_back_unchanged_and_only_to_its_origin() {
    let places = [
        ("anthropic", "/messages/1/content", true),
        ("openai", "/input/1", true),
        ("openrouter", "/messages/2/reasoning_details", true),
        ("gemini", "/messages/2/tool_calls/0/extra_content", false),
        ("deepseek", "/messages/2/reasoning_content", false),
    ];
    for (provider, place, bound_to_prefix) in places {
        let (stream, replayed) = signed(provider);
        let mut conversation = Conversation::new("Go.");
        conversation.settle(read(provider, &stream).unwrap(), ToolStatus::Ok, "done");
        let own = endpoint(provider, "m", "");
        assert_eq!(body(&own, &mut conversation).pointer(place), Some(&replayed), "{provider}");

        for (other, ..) in places {
            let model = if other == provider { "another" } else { "m" };
            assert!(!body(&endpoint(other, model, ""), &mut conversation).to_string().contains("SIGNED"));
        }
        conversation.rebased = 0..conversation.messages.len();
        assert_eq!(
            body(&own, &mut conversation).to_string().contains("SIGNED"),
            !bound_to_prefix,
            "{provider}"
        );
    }
}

#[test]
fn another_models_calls_get_what_the_provider_demands() {
    let mut conversation = Conversation::new("Go.");
    conversation.settle(calling(), ToolStatus::Ok, "done");
    conversation.messages.push(Arc::new(Message::user("Stop.")));
    let mut messages = |provider| body(&endpoint(provider, "m", ""), &mut conversation)["messages"].take();
    assert_eq!(messages("deepseek")[2]["reasoning_content"], "");
    assert!(
        messages("gemini")[2]["tool_calls"][0]["extra_content"]["google"]["thought_signature"].is_string()
    );
    assert_eq!(messages("mistral")[4]["role"], "assistant");
    assert_eq!(messages("compat")[4]["role"], "user");
}

#[test]
fn mistrals_models_get_alternating_roles_wherever_they_are_served() {
    let mut conversation = Conversation::new("Go.");
    conversation.settle(calling(), ToolStatus::Ok, "done");
    conversation.messages.extend(["Stop.", "Now."].map(|text| Arc::new(Message::user(text))));
    let body = body(&endpoint("compat", "Devstral-Small-2", ""), &mut conversation);
    let roles: Vec<_> = body["messages"].as_array().unwrap().iter().map(|message| &message["role"]).collect();
    assert_eq!(roles[3..], ["tool", "assistant", "user", "assistant", "user"]);
}

#[test]
fn unsigned_reasoning_goes_back_only_to_models_that_sign_none() {
    for (format, kept) in [("anthropic-claude-v1", false), ("google-gemini-v1", false), ("unknown", true)] {
        let details = json!([{ "type": "reasoning.text", "format": format, "text": "UNSIGNED" }]);
        let delta = json!({ "reasoning": "UNSIGNED", "reasoning_details": details, "content": "Hi." });
        let stream = sse(&[json!({ "choices": [{ "delta": delta, "finish_reason": "stop" }] })]);
        let mut conversation = Conversation::new("Go.");
        conversation.settle(read("openrouter", &stream).unwrap(), ToolStatus::Ok, "");
        let body = body(&endpoint("openrouter", "m", ""), &mut conversation);
        assert_eq!(body.to_string().contains("UNSIGNED"), kept, "{format}");
    }
}

#[test]
fn claude_is_cached_at_openrouter_also_under_an_alias() {
    for (model, marked) in [("anthropic/claude", true), ("~anthropic/claude-latest", true), ("qwen/q", false)]
    {
        let body = body(&endpoint("openrouter", model, ""), &mut Conversation::new("Go."));
        assert_eq!(body["cache_control"].is_object(), marked, "{model}");
    }
}

#[test]
fn nothing_blank_or_misnamed_is_sent() {
    fn check(value: &Value) {
        match value {
            Value::String(text) => assert!(!text.trim().is_empty()),
            Value::Array(items) => {
                assert!(!items.is_empty());
                items.iter().for_each(check);
            }
            Value::Object(fields) => fields.values().for_each(check),
            _ => {}
        }
    }
    let mut conversation = Conversation::new(" ");
    (conversation.system, conversation.tools) = (String::new(), Vec::new());
    let odd = ModelReply::new("\n").call("fs.read é".repeat(20), &json!({})).call("", &json!({}));
    conversation.settle(odd, ToolStatus::Invalid, "");
    conversation.settle(ModelReply::new(" "), ToolStatus::Ok, "");
    conversation.messages.push(Arc::new(Message::user("Again.")));
    for provider in PROVIDERS {
        let body = body(&endpoint(provider, "m", ""), &mut conversation);
        check(&body);
        assert!(body.to_string().contains(&format!("\"{}f\"", "fs_read__".repeat(7))), "{body}");
    }
}

#[test]
fn images_follow_all_results_or_become_a_placeholder() {
    let image = Image::from_bytes(b"GIF89a").unwrap();
    let mut conversation = Conversation::new("");
    conversation.messages[0] = Arc::new(Message::User(Passage::new("Look.", vec![image.clone()])));
    conversation.settle(calling().call("shell", &json!({})), ToolStatus::Ok, "done");
    let Message::Tool(result) = Arc::make_mut(&mut conversation.messages[2]) else { unreachable!() };
    result.images.push(image.clone());
    for provider in PROVIDERS {
        let with = body(&endpoint(provider, "m", ""), &mut conversation).to_string();
        assert_eq!(with.matches(&image.base64).count(), 2, "{with}");
        let without = body(&endpoint(provider, "blind", "images = false"), &mut conversation).to_string();
        assert_eq!(
            (without.matches("does not take images").count(), without.contains(&image.base64)),
            (2, false)
        );
    }
    let chat = body(&endpoint("compat", "m", ""), &mut conversation);
    let roles: Vec<_> = chat["messages"].as_array().unwrap().iter().map(|message| &message["role"]).collect();
    assert_eq!(roles, ["system", "user", "assistant", "tool", "tool", "user"]);
}

#[test]
fn the_output_cap_has_the_name_that_the_model_knows() {
    for (provider, model, field) in [
        ("compat", "qwen3", "max_tokens"),
        ("compat", "gpt-oss-20b", "max_tokens"),
        ("compat", "gpt-5", "max_completion_tokens"),
        ("compat", "o3", "max_completion_tokens"),
        ("anthropic", "m", "max_tokens"),
        ("openai", "m", "max_output_tokens"),
    ] {
        let body = body(&endpoint(provider, model, "max_output_tokens = 77"), &mut Conversation::new("Go."));
        assert_eq!(body[field], 77, "{model}");
    }
}

#[test]
fn each_request_extends_the_last_and_marks_the_cache() {
    const MARKER: &str = r#","cache_control":{"type":"ephemeral"}"#;
    for provider in PROVIDERS {
        let (endpoint, mut conversation) = (endpoint(provider, "m", ""), Conversation::new("Go."));
        let mut last = String::new();
        for step in 0..5 {
            let body = String::from_utf8(encode(&endpoint, &mut conversation.request()).into()).unwrap();
            if provider == "anthropic" {
                assert_eq!(body.matches(MARKER).count(), 2 + step.min(1));
                assert!(body.ends_with(&format!("{MARKER}}}]}}]}}")));
            }
            let body = body.replace(MARKER, "");
            assert!(body.starts_with(&last), "{provider}");
            last = body.strip_suffix("]}").unwrap().to_owned();
            conversation.settle(calling(), ToolStatus::Ok, "done");
        }
        assert_eq!(last.contains("prompt_cache_key"), provider == "openai");
    }
}

#[test]
fn earlier_messages_are_not_encoded_again() {
    for provider in PROVIDERS {
        let mut conversation = Conversation::new("");
        let image = Image::from_bytes(b"GIF89a").unwrap();
        conversation.messages[0] = Arc::new(Message::User(Passage::new("Look.", vec![image.clone()])));
        (0..3).for_each(|_| conversation.settle(calling(), ToolStatus::Ok, "done"));
        body(&endpoint(provider, "m", ""), &mut conversation);
        conversation.settle(calling(), ToolStatus::Ok, "done");
        // A fresh encoding would now leave the image out.
        let next = body(&endpoint(provider, "m", "images = false"), &mut conversation);
        assert!(next.to_string().contains(&image.base64), "{provider}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 48, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_cached_body_is_the_same_as_a_fresh_one(edits in prop::collection::vec((0..11u8, 0..12usize), 1..24)) {
        for provider in ["mistral", "anthropic", "openai"] {
            let (endpoint, mut conversation) = (endpoint(provider, "m", ""), Conversation::new("Go."));
            let thinking = decode(&endpoint, [signed(provider).0.as_bytes()]).unwrap();
            for &(edit, place) in &edits {
                let place = place % conversation.messages.len();
                match edit {
                    0..3 => conversation.settle(thinking.clone(), ToolStatus::Ok, "done"),
                    3 => conversation.settle(ModelReply::new(" "), ToolStatus::Ok, ""),
                    4 => conversation.messages.push(Arc::new(Message::user("More."))),
                    5 => conversation.messages.truncate(place + 1),
                    6 => conversation.messages[place] = Arc::new(Message::user("Summary.")),
                    7 => conversation.rebased = 0..place,
8 => conversation.rebased = place..conversation.messages.len(),
9 => conversation.last_masked = Some(place),
                    _ => conversation.system.push('!'),
                }
                let cached = encode(&endpoint, &mut conversation.request());
                let fresh = encode(&endpoint, &mut ModelRequest { cache: &mut None, ..conversation.request() });
                prop_assert_eq!(cached, fresh);
            }
        }
    }
}
