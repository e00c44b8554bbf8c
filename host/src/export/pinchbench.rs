//! The transcript that PinchBench's graders take.

use serde_json::{Value, json};
use turnhost_checkpoints::Entry;
use turnhost_contracts::{
    Message, ToolStatus,
    record::{PROGRAM_CAVEATS, Record, Source},
};

use super::{Conversation, message, timestamp};

pub(super) fn transcript(conversation: &Conversation) -> Value {
    conversation.earlier.iter().chain(&conversation.own).filter_map(line).collect()
}

/// Notes and summaries are left out: the format has no role for them, and they are not the user's.
fn line(entry: &Entry) -> Option<Value> {
    // What a loop takes from a reply is in that reply already.
    let message =
        message(entry).filter(|_| entry.record != Record::MessageAdded { source: Source::Model })?;
    let mut fields = match message {
        Message::User(_) => json!({ "role": "user" }),
        Message::Assistant(_) => json!({ "role": "assistant" }),
        Message::Tool(result) => json!({
            "role": "toolResult",
            "toolCallId": result.call,
            "toolName": result.tool,
            "isError": result.status != ToolStatus::Ok,
        }),
        _ => return None,
    };
    fields["content"] = content(message).into();
    if let Record::MessageAdded { source: Source::Worker } = entry.record {
        fields["origin"] = "worker".into();
    }
    if let Record::MessageAdded { source: Source::Program } = entry.record {
        fields["caveats"] = json!(PROGRAM_CAVEATS);
    }
    if let Record::ModelCompleted { spend, .. }
    | Record::ModelAnswered { spend, .. }
    | Record::ProgramAnswered { spend, .. } = &entry.record
    {
        let usage = spend.usage;
        let (input, cached) = (usage.input_tokens, usage.cached_tokens);
        fields["usage"] = json!({
            // Here, unlike in events, input leaves out what the cache served.
            "input": input.map(|input| input.saturating_sub(cached.unwrap_or(0))),
            "cacheRead": cached,
            "output": usage.output_tokens,
            "totalTokens": input.zip(usage.output_tokens).map(|(input, output)| input.saturating_add(output)),
            "cost": { "total": usage.cost_usd },
        });
    }
    Some(json!({ "type": "message", "timestamp": timestamp(entry.at), "message": fields }))
}

fn content(message: &Message) -> Vec<Value> {
    let mut parts = Vec::new();
    if !message.text().is_empty() || matches!(message, Message::Tool(_)) {
        parts.push(json!({ "type": "text", "text": message.text() }));
    }
    for image in message.images() {
        parts.push(json!({ "type": "image", "mimeType": image.media_type, "data": image.base64 }));
    }
    for call in message.calls() {
        // Older graders read `params`.
        let (id, name, arguments) = (call.call, &call.tool, &call.arguments);
        parts.push(
            json!({ "type": "toolCall", "id": id, "name": name, "arguments": arguments, "params": arguments }),
        );
    }
    parts
}
