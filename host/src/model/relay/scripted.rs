//! Answers a program from a script, in the form of the API that it called.

use hyper::StatusCode;
use serde_json::{Value, json};

use super::{Caller, RelayRequest, Relayed, error_response, whole_response};
use crate::model::{FailureKind, ModelError, ModelReply, ModelRequest, presets::Api, script::Script};

const MODEL: &str = "script";

/// A response as one document, and as the events of a stream.
type Forms = (Value, Vec<Value>);

pub(super) async fn send(script: &Script, request: &RelayRequest, caller: Caller) -> Relayed {
    let Caller { respond, ended, mask, thread, step } = caller;
    let cache = &mut None;
    let asked = ModelRequest { thread, step, ..ModelRequest::plain(&[], cache) };
    let played = ended.run_until_cancelled(script.play(&asked)).await;
    let reply = match played.unwrap_or_else(|| Err(ModelError::fatal("the program has ended"))) {
        Ok(reply) => reply,
        Err(error) => {
            let status = match error.kind {
                FailureKind::Transient { .. } => StatusCode::SERVICE_UNAVAILABLE,
                _ => StatusCode::BAD_REQUEST,
            };
            _ = respond.send(error_response(status, &mask.text(&error.message)));
            return Relayed::Failed(error);
        }
    };
    let (document, events) = match request.route.0 {
        Api::Chat => chat(&reply, step),
        Api::Messages => messages(&reply, step),
        Api::Responses => responses(&reply, step),
    };
    let frame = |event: &Value| match (event.as_str(), event["type"].as_str()) {
        (Some(bare), _) => format!("data: {bare}\n\n"),
        (_, Some(name)) => format!("event: {name}\ndata: {event}\n\n"),
        _ => format!("data: {event}\n\n"),
    };
    let (content_type, body) = match request.is_stream {
        true => ("text/event-stream", events.iter().map(frame).collect()),
        false => ("application/json", document.to_string()),
    };
    _ = respond.send(whole_response(content_type, mask.text(&body).into_owned()));
    Relayed::Reply(reply)
}

/// Each call's id, tool and arguments.
fn calls(reply: &ModelReply, step: u32) -> impl Iterator<Item = (String, &str, &str)> {
    reply.calls().enumerate().map(move |(index, (tool, arguments))| {
        (format!("call_{step}_{index}"), tool, if arguments.is_empty() { "{}" } else { arguments })
    })
}

fn tokens(reply: &ModelReply) -> (u64, u64) {
    (reply.usage.input_tokens.unwrap_or(0), reply.usage.output_tokens.unwrap_or(0))
}

fn stop_reason<'a>(reply: &ModelReply, [capped, calling, done]: [&'a str; 3]) -> &'a str {
    match (reply.truncated, reply.calls.is_empty()) {
        (true, _) => capped,
        (false, false) => calling,
        (false, true) => done,
    }
}

fn chat(reply: &ModelReply, step: u32) -> Forms {
    let mut message = json!({ "role": "assistant", "content": reply.text });
    if !reply.calls.is_empty() {
        let call = |(index, (id, name, arguments))| json!({ "index": index, "id": id, "type": "function", "function": { "name": name, "arguments": arguments } });
        message["tool_calls"] = calls(reply, step).enumerate().map(call).collect();
    }
    let (input, output) = tokens(reply);
    let form = |object: &str, field: &str| {
        let reason = stop_reason(reply, ["length", "tool_calls", "stop"]);
        json!({
            "id": format!("chatcmpl-{step}"),
            "object": object,
            "created": 0,
            "model": MODEL,
            "choices": [{ "index": 0, field: message, "finish_reason": reason }],
            "usage": { "prompt_tokens": input, "completion_tokens": output, "total_tokens": input.saturating_add(output) },
        })
    };
    (form("chat.completion", "message"), vec![form("chat.completion.chunk", "delta"), "[DONE]".into()])
}

fn messages(reply: &ModelReply, step: u32) -> Forms {
    // Each block as it ends and as it begins, and the delta between.
    let mut blocks = Vec::new();
    if !reply.text.is_empty() {
        let block = |kind: &str, text: &str| json!({ "type": kind, "text": text });
        blocks.push((block("text", &reply.text), block("text", ""), block("text_delta", &reply.text)));
    }
    for (id, name, arguments) in calls(reply, step) {
        let block = |input: Value| json!({ "type": "tool_use", "id": id, "name": name, "input": input });
        let delta = json!({ "type": "input_json_delta", "partial_json": arguments });
        blocks.push((block(serde_json::from_str(arguments).unwrap_or(json!({}))), block(json!({})), delta));
    }
    let (input, output) = tokens(reply);
    let usage = json!({ "input_tokens": input, "output_tokens": output });
    let message = |content: Vec<&Value>, reason: Option<&str>| {
        json!({
            "id": format!("msg_{step}"),
            "type": "message",
            "role": "assistant",
            "model": MODEL,
            "content": content,
            "stop_reason": reason,
            "usage": usage,
        })
    };
    let reason = stop_reason(reply, ["max_tokens", "tool_use", "end_turn"]);
    let mut events = vec![json!({ "type": "message_start", "message": message(Vec::new(), None) })];
    for (index, (_, start, delta)) in blocks.iter().enumerate() {
        events.push(json!({ "type": "content_block_start", "index": index, "content_block": start }));
        events.push(json!({ "type": "content_block_delta", "index": index, "delta": delta }));
        events.push(json!({ "type": "content_block_stop", "index": index }));
    }
    events.push(json!({ "type": "message_delta", "delta": { "stop_reason": reason }, "usage": usage }));
    events.push(json!({ "type": "message_stop" }));
    (message(blocks.iter().map(|(block, ..)| block).collect(), Some(reason)), events)
}

fn responses(reply: &ModelReply, step: u32) -> Forms {
    let mut events = Vec::new();
    let mut items = Vec::new();
    let mut add = |item: Value, start: Value, mut between: Vec<Value>| {
        between.insert(0, json!({ "type": "response.output_item.added", "item": start }));
        between.push(json!({ "type": "response.output_item.done", "item": item }));
        for mut event in between {
            event["output_index"] = items.len().into();
            event["item_id"] = item["id"].clone();
            events.push(event);
        }
        items.push(item);
    };
    if !reply.text.is_empty() {
        let part = |text: &str| json!({ "type": "output_text", "text": text, "annotations": [] });
        let item = |content: &[Value]| json!({ "type": "message", "id": format!("msg_{step}"), "role": "assistant", "status": "completed", "content": content });
        let between = vec![
            json!({ "type": "response.content_part.added", "content_index": 0, "part": part("") }),
            json!({ "type": "response.output_text.delta", "content_index": 0, "delta": reply.text }),
        ];
        add(item(&[part(&reply.text)]), item(&[]), between);
    }
    for (id, name, arguments) in calls(reply, step) {
        let item = |arguments: &str| json!({ "type": "function_call", "id": format!("fc_{id}"), "call_id": id, "name": name, "arguments": arguments });
        let delta = json!({ "type": "response.function_call_arguments.delta", "delta": arguments });
        add(item(arguments), item(""), vec![delta]);
    }
    let (input, output) = tokens(reply);
    let response = |status: &str, items: &[Value]| {
        json!({
            "id": format!("resp_{step}"),
            "object": "response",
            "created_at": 0,
            "model": MODEL,
            "status": status,
            "output": items,
            "usage": { "input_tokens": input, "output_tokens": output, "total_tokens": input.saturating_add(output) },
        })
    };
    let status = stop_reason(reply, ["incomplete", "completed", "completed"]);
    events.insert(0, json!({ "type": "response.created", "response": response("in_progress", &[]) }));
    events.push(json!({ "type": format!("response.{status}"), "response": response(status, &items) }));
    (response(status, &items), events)
}
