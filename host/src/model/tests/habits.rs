//! Reasoning and calls in a reply's text, and reasoning that comes in an unusual place.

use super::*;
use crate::model::{Delta, body::encode, text_calls, think_tags::Splitter};

fn said(text: &str) -> ModelReply {
    read("compat", &sse(&[json!({ "choices": [{ "delta": { "content": text }, "finish_reason": "stop" }] })]))
        .unwrap()
}

fn sent_back(provider: &str, model: &str, streams: &[String]) -> Value {
    let (endpoint, mut conversation) = (endpoint(provider, model, ""), Conversation::new("Go."));
    for stream in streams {
        conversation.settle(decode(&endpoint, [stream.as_bytes()]).unwrap(), ToolStatus::Ok, "done");
        encode(&endpoint, &mut conversation.request());
    }
    let cached = encode(&endpoint, &mut conversation.request());
    assert_eq!(cached, encode(&endpoint, &mut ModelRequest { cache: &mut None, ..conversation.request() }));
    serde_json::from_slice(&cached).unwrap()
}

#[test]
fn tags_that_begin_a_reply_hold_reasoning_wherever_the_stream_splits() {
    for (text, reasoning, answer) in [
        ("\n<think>a < b</think>\n\nYes", "a < b", "Yes"),
        ("<thinking>a</thinking> <think>b</think>c</think>", "ab", "c</think>"),
        ("◁think▷é◁/think▷ü", "é", "ü"),
        ("[THINK]cut [/THI", "cut [/THI", ""),
        (" <th", "", " <th"),
        ("<thinker> is no tag", "", "<thinker> is no tag"),
        ("Write <think>x</think> first.", "", "Write <think>x</think> first."),
    ] {
        let reply = said(text);
        assert_eq!((&*reply.reasoning, &*reply.text), (reasoning, answer));
        let (mut splitter, mut streamed) = (Splitter::default(), [String::new(), String::new()]);
        let mut take = |delta: Delta<'_>| match delta {
            Delta::Reasoning(text) => streamed[0].push_str(text),
            Delta::Text(text) => streamed[1].push_str(text),
        };
        text.chars().for_each(|character| splitter.push(&character.to_string(), &mut take));
        splitter.finish(&mut take);
        assert_eq!(streamed, [reasoning, answer]);
    }
}

#[test]
fn a_closing_tag_alone_ends_reasoning_unless_it_is_only_mentioned() {
    for text in
        ["Two and two.\n</think>\n\n4", "Two and two.</think>4", "So it is 4. </think> 4", "4 then </think>4"]
    {
        let reply = said(text);
        assert_eq!((&*reply.text, &*reply.reasoning), ("4", text.split("</think>").next().unwrap()));
        assert!(reply.warnings[0].contains("stored as reasoning"));
    }
    for text in
        ["It ends at </think> there.", "Split on `</think>`.", "```\n</think>\n```", "s.split(\"</think>\")"]
    {
        assert_eq!(said(text).text, text);
    }
}

#[test]
fn a_call_in_text_is_a_defect_and_talk_of_one_is_not() {
    let judge = |text: &str| {
        let mut reply = ModelReply::new(text);
        text_calls::check(&mut reply, &Conversation::new("").tools, false);
        (reply.defect.is_some(), !reply.warnings.is_empty())
    };
    let json = r#"{"name": "shell", "arguments": {"command": "ls"}}"#;
    for text in [
        &format!("I will look.\n<tool_call>\n{json}"),
        "<tool_call>shell<arg_key>command</arg_key>",
        "<function=shell>\n<parameter=command>ls</parameter></function>",
        "<function=unheard_of>{}",
        "[TOOL_CALLS]shell[ARGS]{}",
        "<function_calls>\n<invoke name=\"shell\">",
        "<｜tool▁calls▁begin｜>",
        json,
        &format!("```json\n[{json}]\n```"),
        &format!("<tools>\n{json}\n</tools>"),
        &format!("[CALL]{json}, {json}[/CALL]"),
        &format!(r#"{{"tool_calls": [{{"function": {json}}}]}}"#),
        r#"[shell(command="ls")]"#,
        r#"<|python_start|>[shell(command="ls"), shell()]<|python_end|>"#,
    ] {
        assert_eq!(judge(text), (true, false), "{text}");
    }
    for text in [
        format!("For example:\n```json\n{json}\n```"),
        format!("I will run this:\n{json}"),
        format!("I will run this:\n{}", json.replace(", ", ",\n  ")),
        format!("{json}\nThat lists them."),
        format!("{}Now <x>{json}</x>", "{\"a\": 1} and {b} ".repeat(100)),
        format!(r#"{{"steps": [{json}]}}"#),
        r#"I will look. [shell(command="ls")]"#.to_owned(),
        r#"shell(command="ls")"#.to_owned(),
    ] {
        assert_eq!(judge(&text), (false, true), "{text}");
    }
    for text in [
        "Qwen wraps each call in <tool_call> tags.",
        "It writes `<tool_call>{...}</tool_call>`.",
        &format!("So:\n```\n<tool_call>{json}</tool_call>\n```\nThat is the format."),
        r#"{"name": "Ada", "arguments": 2}"#,
        &format!("It sends `{json}` or `[shell(command=1)]`."),
        "shell(1) is its page (in section 1)",
        "[shell(x) for x in lines()]",
        &"{\"a\":".repeat(50_000),
        r#"{"name": "shell", "description": "Runs it", "parameters": {}}"#,
    ] {
        assert_eq!(judge(text), (false, false), "{text}");
    }
}

#[test]
fn an_unknown_ending_is_never_silent_in_any_api() {
    let text = json!({ "type": "text", "text": "Half" });
    let call = json!({ "type": "tool_use", "name": "shell" });
    let paused =
        |block| read("anthropic", &json!({ "content": [block], "stop_reason": "pause_turn" }).to_string());
    assert!(paused(text).unwrap().defect.unwrap().cause.contains("pause_turn"));
    assert!(paused(call).unwrap().warnings[0].contains("pause_turn"));
    let queued = json!({ "status": "queued", "output": [{ "type": "message", "content": "Half" }] });
    assert!(read("openai", &queued.to_string()).unwrap().defect.is_some());
    let routed = json!({ "finish_reason": "stop", "native_finish_reason": "MALFORMED_FUNCTION_CALL" });
    assert!(read("openrouter", &sse(&[json!({ "choices": [routed] })])).unwrap().defect.is_some());
}

#[test]
fn mistrals_thinking_goes_back_as_one_part_of_the_content() {
    let thinking = |text| json!({ "type": "thinking", "thinking": [{ "type": "text", "text": text }] });
    let deltas = [json!([thinking("a")]), json!(""), json!([thinking("b")]), json!("Hi.")];
    let stream = sse(&deltas.map(|content| json!({ "choices": [{ "delta": { "content": content } }] })));
    let body = sent_back("mistral", "m", &[stream + "data: [DONE]\n\n"]);
    assert_eq!(body["messages"][2]["content"], json!([thinking("ab"), { "type": "text", "text": "Hi." }]));
}

#[test]
fn azures_encrypted_reasoning_is_taken_from_the_last_event() {
    let done = |item| json!({ "type": "response.output_item.done", "item": item });
    let whole = json!({ "type": "reasoning", "id": "rs", "summary": [], "encrypted_content": "SEALED" });
    let call = json!({ "type": "function_call", "name": "shell", "arguments": "{}" });
    let stream = |output| {
        let last = json!({ "type": "response.completed", "response": { "output": output } });
        [sse(&[done(json!({ "type": "reasoning", "id": "rs" })), done(call.clone()), last])]
    };
    let input = sent_back("azure", "m", &stream(json!([whole, call])))["input"].take();
    assert_eq!((&input[1], input.as_array().unwrap().len()), (&whole, 4));
    assert_eq!(sent_back("azure", "m", &stream(json!([])))["input"][1]["type"], "function_call");
}

#[test]
fn claudes_ids_go_back_with_its_thinking_unless_they_would_be_refused() {
    let thinking = json!({ "type": "thinking", "thinking": "", "signature": "s" });
    let reply =
        |id: &str| json!({ "content": [thinking, { "type": "tool_use", "id": id, "name": "shell" }] });
    let body = sent_back(
        "anthropic",
        "claude-x",
        &["toolu_1", "toolu_1", "a.b", "toolu_2"].map(|id| reply(id).to_string()),
    );
    let ids = [1, 3, 5, 7].map(|turn| {
        let id = &body["messages"][turn]["content"][1]["id"];
        assert_eq!(id, &body["messages"][turn + 1]["content"][0]["tool_use_id"]);
        id.as_str().unwrap()
    });
    assert_eq!(ids, ["toolu_1", "300000000", "500000000", "toolu_2"]);
}

#[test]
fn a_closing_tag_alone_is_text_from_a_model_that_has_no_such_template() {
    let text = "The template ends with:\n\n</think>\n\nRemove that line.";
    let chat = json!({ "choices": [{ "message": { "content": text }, "finish_reason": "stop" }] });
    let messages = json!({ "content": [{ "type": "text", "text": text }], "stop_reason": "end_turn" });
    let responses = json!({ "output": [{ "type": "message", "content": text }] });
    for (provider, model, body) in [
        ("anthropic", "m", &messages),
        ("openai", "m", &responses),
        ("openrouter", "anthropic/claude-opus-5", &chat),
        ("openrouter", "openai/o3", &chat),
        ("compat", "gpt-4.1", &chat),
    ] {
        let reply = decode(&endpoint(provider, model, ""), [body.to_string().as_bytes()]).unwrap();
        assert_eq!((&*reply.text, reply.warnings.len()), (text, 0), "{provider}/{model}");
    }
}

#[test]
fn a_routers_stop_does_not_hide_the_providers_own_reason() {
    let ended = |native: Option<&str>| {
        let choice = json!({ "delta": { "content": "Half" }, "finish_reason": "stop", "native_finish_reason": native });
        read("openrouter", &sse(&vec![json!({ "choices": [choice] }); 2]))
    };
    for native in [None, Some("STOP"), Some("end_turn"), Some("completed"), Some("eos"), Some("tool_use")] {
        let reply = ended(native).unwrap();
        assert!(reply.warnings.is_empty() && !reply.truncated && reply.defect.is_none(), "{native:?}");
    }
    for (native, warning) in [("OTHER", "\"OTHER\""), ("RECITATION", "filter"), ("refusal", "filter")] {
        let warnings = ended(Some(native)).unwrap().warnings;
        assert!(warnings.len() == 1 && warnings[0].contains(warning), "{warnings:?}");
    }
    assert!(ended(Some("MAX_TOKENS")).unwrap().truncated);
    assert!(ended(Some("network_error")).unwrap_err().message.contains("network_error"));
}
