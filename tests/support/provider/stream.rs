//! A reply as each API's events, or as its one document.

use serde_json::{Value, json};

use super::{Api, Reply, Request, reply::Ending, request::BYTES_PER_TOKEN, rules::Receipt};

/// Input includes what was cached.
struct Usage {
    input: u64,
    cached: u64,
    output: u64,
}

/// The events that carry a reply's content, and those that end it properly.
type Events = (Vec<Value>, Vec<Value>);

fn usage(request: &Request, reply: &Reply, receipt: &Receipt) -> Usage {
    let arguments: usize = reply.calls.iter().map(|(_, arguments)| arguments.len()).sum();
    let output = (reply.thought.len() + reply.text.len() + arguments).div_ceil(BYTES_PER_TOKEN) as u64;
    match reply.usage {
        Some((input, output)) => Usage { input, cached: 0, output },
        None => Usage { input: request.tokens(), cached: receipt.cached_tokens, output },
    }
}

/// The response to a request that is not for a stream. It has no reasoning.
pub(super) fn document(request: &Request, reply: &Reply, receipt: &Receipt) -> String {
    let Usage { input, output, .. } = usage(request, reply, receipt);
    let text = |part: Value| (!reply.text.is_empty()).then_some(part).into_iter();
    let calls = |form: fn(String, &str, &str) -> Value| {
        let calls = reply.calls.iter().enumerate();
        calls.map(move |(index, (tool, arguments))| form(format!("call_{index}"), tool, arguments))
    };
    let usage = json!({ "input_tokens": input, "output_tokens": output });
    let document = match request.api {
        Api::Chat => {
            let calls = calls(
                |id, name, arguments| json!({ "id": id, "type": "function", "function": { "name": name, "arguments": arguments } }),
            );
            let message =
                json!({ "role": "assistant", "content": reply.text, "tool_calls": Vec::from_iter(calls) });
            let reason = stop_reason(reply, ["length", "tool_calls", "stop"]);
            json!({
                "choices": [{ "index": 0, "message": message, "finish_reason": reason }],
                "usage": { "prompt_tokens": input, "completion_tokens": output },
            })
        }
        Api::Messages => {
            let calls = calls(
                |id, name, arguments| json!({ "type": "tool_use", "id": id, "name": name, "input": arguments.parse::<Value>().unwrap() }),
            );
            let content = Vec::from_iter(text(json!({ "type": "text", "text": reply.text })).chain(calls));
            let reason = stop_reason(reply, ["max_tokens", "tool_use", "end_turn"]);
            json!({ "content": content, "stop_reason": reason, "usage": usage })
        }
        Api::Responses => {
            let calls = calls(
                |id, name, arguments| json!({ "type": "function_call", "call_id": id, "name": name, "arguments": arguments }),
            );
            let message =
                json!({ "type": "message", "content": [{ "type": "output_text", "text": reply.text }] });
            json!({ "status": "completed", "output": Vec::from_iter(text(message).chain(calls)), "usage": usage })
        }
    };
    document.to_string()
}

pub(super) fn encode(request: &Request, reply: &Reply, receipt: &Receipt) -> String {
    let usage = usage(request, reply, receipt);
    let (mut events, end) = match request.api {
        Api::Chat => chat(request, reply, &usage),
        Api::Messages => messages(reply, &usage, &receipt.signature),
        Api::Responses => responses(request, reply, &usage, &receipt.signature),
    };
    match &reply.ending {
        Ending::Proper => events.extend(end),
        Ending::Error(error) => events.push(error.clone()),
        _ => {}
    }
    let frame = |event: &Value| match (event.as_str(), event["type"].as_str()) {
        (Some(bare), _) => format!("data: {bare}\n\n"),
        (_, Some(kind)) if request.api != Api::Chat => format!("event: {kind}\ndata: {event}\n\n"),
        _ => format!("data: {event}\n\n"),
    };
    events.iter().map(frame).collect()
}

/// Everything is streamed in two pieces, unless it is too short.
fn halves(text: &str) -> impl Iterator<Item = &str> {
    let (first, second) = text.split_at(text.floor_char_boundary(text.len() / 2));
    [first, second].into_iter().filter(|half| !half.is_empty())
}

fn chat(request: &Request, reply: &Reply, usage: &Usage) -> Events {
    let mut deltas = vec![json!({ "role": "assistant" })];
    deltas.extend(halves(&reply.thought).map(|half| match request.is_for_mistral() {
        true => {
            json!({ "content": [{ "type": "thinking", "thinking": [{ "type": "text", "text": half }] }] })
        }
        false => json!({ "reasoning_content": half }),
    }));
    deltas.extend(halves(&reply.text).map(|half| json!({ "content": half })));
    for (index, (tool, arguments)) in reply.calls.iter().enumerate() {
        let opening = json!({ "index": index, "id": format!("call_{index}"), "function": { "name": tool } });
        let pieces =
            halves(arguments).map(|half| json!({ "index": index, "function": { "arguments": half } }));
        deltas.extend([opening].into_iter().chain(pieces).map(|piece| json!({ "tool_calls": [piece] })));
    }
    let usage = json!({
        "prompt_tokens": usage.input,
        "completion_tokens": usage.output,
        "prompt_tokens_details": { "cached_tokens": usage.cached },
    });
    let reason = stop_reason(reply, ["length", "tool_calls", "stop"]);
    let end = vec![
        json!({ "choices": [{ "index": 0, "delta": {}, "finish_reason": reason }] }),
        json!({ "choices": [], "usage": usage }),
        json!("[DONE]"),
    ];
    (deltas.iter().map(|delta| json!({ "choices": [{ "index": 0, "delta": delta }] })).collect(), end)
}

fn messages(reply: &Reply, usage: &Usage, signature: &str) -> Events {
    let deltas = |kind: &str, field: &str, text: &str| -> Vec<_> {
        halves(text).map(|half| json!({ "type": kind, field: half })).collect()
    };
    let mut blocks = Vec::new();
    if !reply.thought.is_empty() {
        let mut deltas = deltas("thinking_delta", "thinking", &reply.thought);
        deltas.push(json!({ "type": "signature_delta", "signature": signature }));
        blocks.push((json!({ "type": "thinking", "thinking": "" }), deltas));
    }
    if !reply.text.is_empty() {
        blocks.push((json!({ "type": "text", "text": "" }), deltas("text_delta", "text", &reply.text)));
    }
    for (index, (tool, arguments)) in reply.calls.iter().enumerate() {
        let block = json!({ "type": "tool_use", "id": format!("toolu_{index}_{signature}"), "name": tool, "input": {} });
        blocks.push((block, deltas("input_json_delta", "partial_json", arguments)));
    }
    let input =
        json!({ "input_tokens": usage.input - usage.cached, "cache_read_input_tokens": usage.cached });
    let mut events = vec![json!({ "type": "message_start", "message": { "content": [], "usage": input } })];
    for (index, (block, deltas)) in blocks.iter().enumerate() {
        events.push(json!({ "type": "content_block_start", "index": index, "content_block": block }));
        events.extend(
            deltas.iter().map(|d| json!({ "type": "content_block_delta", "index": index, "delta": d })),
        );
        events.push(json!({ "type": "content_block_stop", "index": index }));
    }
    let delta = json!({ "stop_reason": stop_reason(reply, ["max_tokens", "tool_use", "end_turn"]) });
    let end = json!({ "type": "message_delta", "delta": delta, "usage": { "output_tokens": usage.output } });
    (events, vec![end, json!({ "type": "message_stop" })])
}

fn responses(request: &Request, reply: &Reply, usage: &Usage, signature: &str) -> Events {
    let mut events = vec![json!({ "type": "response.created", "response": { "status": "in_progress" } })];
    let mut output = Vec::new();
    let mut add = |mut item: Value, kind: &str, text: &str| {
        // Azure can hold the encrypted reasoning back until the last event.
        if request.is_for_azure() {
            output.push(item.clone());
            item.as_object_mut().unwrap().remove("encrypted_content");
        }
        let opening = json!({ "type": item["type"], "name": item["name"] });
        events.push(json!({ "type": "response.output_item.added", "item": opening }));
        events.extend(
            halves(text).map(|half| json!({ "type": format!("response.{kind}.delta"), "delta": half })),
        );
        events.push(json!({ "type": "response.output_item.done", "item": item }));
    };
    if !reply.thought.is_empty() {
        let summary = json!([{ "type": "summary_text", "text": reply.thought }]);
        let item =
            json!({ "type": "reasoning", "id": "rs_1", "summary": summary, "encrypted_content": signature });
        add(item, "reasoning_summary_text", &reply.thought);
    }
    if !reply.text.is_empty() {
        let content = json!([{ "type": "output_text", "text": reply.text }]);
        add(
            json!({ "type": "message", "role": "assistant", "content": content }),
            "output_text",
            &reply.text,
        );
    }
    for (index, (tool, arguments)) in reply.calls.iter().enumerate() {
        let id = format!("call_{index}");
        let item = json!({ "type": "function_call", "call_id": id, "name": tool, "arguments": arguments });
        add(item, "function_call_arguments", arguments);
    }
    let status = stop_reason(reply, ["incomplete", "completed", "completed"]);
    let usage = json!({
        "input_tokens": usage.input,
        "output_tokens": usage.output,
        "total_tokens": usage.input.saturating_add(usage.output),
        "input_tokens_details": { "cached_tokens": usage.cached },
    });
    let response = json!({ "id": "resp_1", "status": status, "output": output, "usage": usage });
    (events, vec![json!({ "type": format!("response.{status}"), "response": response })])
}

fn stop_reason(reply: &Reply, [capped, calling, done]: [&'static str; 3]) -> &'static str {
    match (reply.truncated, reply.calls.is_empty()) {
        (true, _) => capped,
        (false, false) => calling,
        (false, true) => done,
    }
}
