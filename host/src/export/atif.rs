//! Harbor's Agent Trajectory Interchange Format. What it has no field for goes under `extra`.

use std::collections::HashMap;

use serde_json::{Value, json};
use turnhost_checkpoints::Entry;
use turnhost_contracts::{
    CallId, Event, Message, Role, ToolResult, Usage,
    record::{Content, Preamble, Record, Source},
};

use super::{Conversation, message, timestamp, timing::Timing};
use crate::RunSummary;

pub(super) fn trajectory(summary: &RunSummary, conversation: &Conversation) -> Value {
    let RunSummary { run, info, outcome, .. } = summary;
    let mut steps = Steps::default();
    let mut tools = Vec::new();
    // A run that was queued may have got its final preamble when it was first driven.
    let preamble = conversation.own.iter().rev().find_map(|entry| match &entry.content {
        Some(Content::Preamble(preamble)) => Some(preamble),
        _ => None,
    });
    if let Some((first, preamble)) = conversation.own.first().zip(preamble) {
        let at = conversation.earlier.first().unwrap_or(first).at;
        steps.push(json!({ "timestamp": timestamp(at), "source": "system", "message": system(preamble) }));
        tools.extend(preamble.tools.iter().map(|tool| {
            let function =
                json!({ "name": tool.name, "description": tool.description, "parameters": tool.schema });
            json!({ "type": "function", "function": function })
        }));
    }
    for entry in &conversation.earlier {
        steps.add(entry, true);
    }
    for entry in &conversation.own {
        steps.add(entry, false);
        if is_noteworthy(&entry.record) {
            steps.add_event(Event::stored(
                *run,
                entry.seq,
                entry.at,
                entry.record.clone(),
                entry.content.as_ref(),
            ));
        }
    }
    let mut totals = metrics("total_", outcome.usage);
    totals["total_steps"] = steps.list.len().into();
    totals["extra"] = json!(Timing::of(&conversation.own));
    json!({
        "schema_version": "ATIF-v1.8",
        "session_id": run,
        "agent": {
            "name": "turnhost",
            "version": env!("CARGO_PKG_VERSION"),
            "model_name": info.model,
            "tool_definitions": tools,
            "extra": info,
        },
        "steps": steps.list,
        "final_metrics": totals,
        "extra": outcome,
    })
}

#[derive(Default)]
struct Steps {
    list: Vec<Value>,
    /// The model of the turn that is being read.
    model: String,
    /// The index of the step that made each call. Steering and side conversations can come before its result.
    callers: HashMap<CallId, usize>,
}

impl Steps {
    fn push(&mut self, mut step: Value) {
        step["step_id"] = (self.list.len() + 1).into();
        self.list.push(step);
    }

    /// A step that is `copied` is only context: it is not this run's work, and has no metrics.
    fn add(&mut self, entry: &Entry, copied: bool) {
        if let Record::Started { setup } = &entry.record {
            self.model.clone_from(&setup.model);
        }
        let message = match message(entry) {
            Some(Message::Tool(result)) => return self.add_result(result),
            // What a loop takes from a reply is in that reply's step already.
            Some(_) if entry.record == (Record::MessageAdded { source: Source::Model }) => return,
            Some(message) => message,
            None => return,
        };
        let source = match message.role() {
            Role::User => "user",
            Role::Assistant => "agent",
            _ => "system",
        };
        let mut step =
            json!({ "timestamp": timestamp(entry.at), "source": source, "message": message.text() });
        add_images(&mut step, message.images());
        if let Message::Assistant(reply) = message {
            self.callers.extend(reply.calls.iter().map(|call| (call.call, self.list.len())));
            if !reply.reasoning.is_empty() {
                step["reasoning_content"] = reply.reasoning.as_str().into();
            }
            for call in &reply.calls {
                let fields = json!({ "tool_call_id": call.call, "function_name": call.tool, "arguments": call.arguments });
                append(&mut step["tool_calls"], fields);
            }
        }
        match &entry.record {
            Record::ModelCompleted { spend, .. }
            | Record::ModelAnswered { spend, .. }
            | Record::ProgramAnswered { spend, .. }
                if matches!(message, Message::Assistant(_)) =>
            {
                step["model_name"] = match &entry.record {
                    Record::ModelAnswered { model: Some(other), .. } => other.as_str().into(),
                    _ => self.model.as_str().into(),
                };
                if !copied {
                    step["llm_call_count"] = 1.into();
                    step["metrics"] = metrics("", spend.usage);
                    step["extra"]["model_ms"] = spend.duration_ms.into();
                }
            }
            Record::Compacted { replaced, spend } => {
                step["extra"]["compaction"] = json!({ "messages": replaced.len(), "usage": spend.usage });
            }
            Record::MessageAdded { source } => step["extra"]["origin"] = json!(source),
            Record::InputReceived => step["extra"]["origin"] = "steering".into(),
            _ => {}
        }
        if copied || matches!(entry.record, Record::MessageAdded { source: Source::History }) {
            step["is_copied_context"] = true.into();
        }
        self.push(step);
    }

    fn add_result(&mut self, result: &ToolResult) {
        let extra = json!({ "status": result.status });
        let mut fields = json!({ "source_call_id": result.call, "content": result.output, "extra": extra });
        add_images(&mut fields, &result.images);
        if let Some(step) = self.callers.get(&result.call).and_then(|index| self.list.get_mut(*index)) {
            append(&mut step["observation"]["results"], fields);
        }
    }

    /// Keeps an event with the step that it followed.
    fn add_event(&mut self, event: Event) {
        if let Some(step) = self.list.last_mut() {
            append(&mut step["extra"]["events"], json!(event));
        }
    }
}

/// Whether a record tells a reader something that neither the steps nor the totals do.
fn is_noteworthy(record: &Record) -> bool {
    match record {
        Record::Stopped { stop } => !stop.status.is_finished(),
        Record::Resumed { .. }
        | Record::ModelRequested { .. }
        | Record::Masked { .. }
        | Record::ModelRetry { .. }
        | Record::ModelDiscarded { .. }
        | Record::ApprovalRequested { .. }
        | Record::ApprovalDecided { .. }
        | Record::ToolDeferred { .. }
        | Record::NetworkDecided { .. }
        | Record::ProgramRequested { .. }
        | Record::ProgramRefused { .. }
        | Record::WorkerFaulted { .. }
        | Record::Warning { .. }
        | Record::Cancelling { .. } => true,
        _ => false,
    }
}

fn system(preamble: &Preamble) -> String {
    let parts = [&preamble.system, &preamble.instructions, &preamble.briefing];
    parts.map(String::as_str).into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n\n")
}

/// The format wants images as files beside the trajectory, and an export is one document.
fn add_images(object: &mut Value, images: &[turnhost_contracts::Image]) {
    if !images.is_empty() {
        object["extra"]["images"] = json!(images);
    }
}

/// What is not known is left out.
fn metrics(prefix: &str, usage: Usage) -> Value {
    let fields = [
        ("prompt_tokens", json!(usage.input_tokens)),
        ("completion_tokens", json!(usage.output_tokens)),
        ("cached_tokens", json!(usage.cached_tokens)),
        ("cost_usd", json!(usage.cost_usd)),
    ];
    let known = fields.into_iter().filter(|(_, value)| !value.is_null());
    known.map(|(name, value)| (format!("{prefix}{name}"), value)).collect()
}

fn append(list: &mut Value, item: Value) {
    match list {
        Value::Array(items) => items.push(item),
        _ => *list = Value::Array(vec![item]),
    }
}
