//! A run's events as session updates.

use std::{
    collections::HashMap,
    path::{Path, PathBuf},
};

use serde_json::{Value, json};
use turnhost::{CallId, EventKind, Isolation, Role, ToolCall, ToolStatus};
use turnhost_protocols::acp::schema::{
    self, ContentChunk, Diff, SessionUpdate, ToolCallContent, ToolCallLocation, ToolCallStatus,
    ToolCallUpdate, ToolCallUpdateFields, ToolKind,
};

use crate::printable::{excerpt, printable};

const TITLE_CHARS_MAX: usize = 200;

/// Translates one run's events.
pub(super) struct Updates {
    workspace: PathBuf,
    /// The part of the current reply that has been sent to the client.
    streamed: String,
    /// Whether the latest run has an agent program.
    has_program: bool,
    /// Whether the latest model call is a loop's own. Only the loop knows what of its reply is meant for the user.
    is_loop_request: bool,
    /// What each open `write` or `edit` changes.
    changes: HashMap<CallId, Vec<ToolCallContent>>,
}

impl Updates {
    pub(super) fn new(workspace: &Path) -> Self {
        Self {
            workspace: workspace.to_owned(),
            streamed: String::new(),
            is_loop_request: false,
            has_program: false,
            changes: HashMap::new(),
        }
    }

    /// For a session that is being loaded. Then the client lacks the prompts too.
    pub(super) fn replayed(&mut self, event: &EventKind) -> Vec<SessionUpdate> {
        match event {
            EventKind::MessageAdded { role: Role::User, text, .. } => {
                vec![SessionUpdate::UserMessageChunk(chunk(text))]
            }
            _ => self.live(event),
        }
    }

    pub(super) fn live(&mut self, event: &EventKind) -> Vec<SessionUpdate> {
        match event {
            EventKind::InputReceived { text, .. } => vec![SessionUpdate::UserMessageChunk(chunk(text))],
            EventKind::ModelReasoning { text, .. } => vec![SessionUpdate::AgentThoughtChunk(chunk(text))],
            EventKind::ModelRequested { .. } => {
                self.is_loop_request = true;
                Vec::new()
            }
            EventKind::ModelDelta { text, .. } if self.is_loop_request => {
                vec![SessionUpdate::AgentThoughtChunk(chunk(text))]
            }
            EventKind::ModelCompleted { .. } if std::mem::take(&mut self.is_loop_request) => Vec::new(),
            EventKind::ModelDelta { text, .. } => {
                self.streamed.push_str(text);
                vec![SessionUpdate::AgentMessageChunk(chunk(text))]
            }
            EventKind::ModelRetry { .. } | EventKind::ModelDiscarded { .. } => {
                self.start_over().into_iter().collect()
            }
            EventKind::RunStarted(info) => {
                self.has_program = info.isolation == Isolation::Sandbox;
                Vec::new()
            }
            // The host never learns how a program's own calls end, and the reply is what the program prints.
            EventKind::ModelCompleted { text, .. } if self.has_program => {
                Vec::from_iter((!text.is_empty()).then(|| SessionUpdate::AgentThoughtChunk(chunk(text))))
            }
            EventKind::ModelCompleted { text, calls, .. } => self.finish_reply(text, calls),
            EventKind::MessageAdded { role: Role::Assistant, source, text, calls, .. }
                if source != "history" =>
            {
                self.finish_reply(text, calls)
            }
            EventKind::ToolStarted { call, .. } => {
                vec![update(*call, ToolCallUpdateFields::new().status(ToolCallStatus::InProgress))]
            }
            EventKind::ToolCompleted { call, status, output, .. } => {
                vec![self.complete_call(*call, *status, output)]
            }
            EventKind::Warning { message, .. } => {
                tracing::warn!("{}", printable(message));
                Vec::new()
            }
            _ => Vec::new(),
        }
    }

    /// Sends what the client lacks of the stored reply, and then its calls. Deltas can be missed, and the protocol cannot
    /// take any back.
    fn finish_reply(&mut self, text: &str, calls: &[ToolCall]) -> Vec<SessionUpdate> {
        let (restart, rest) = match text.strip_prefix(&self.streamed) {
            Some(rest) => (None, rest),
            None if text.trim() == self.streamed.trim() => (None, ""),
            None => (self.start_over(), text),
        };
        self.streamed.clear();
        restart
            .into_iter()
            .chain((!rest.is_empty()).then(|| SessionUpdate::AgentMessageChunk(chunk(rest))))
            .chain(calls.iter().map(|call| self.announce(call)))
            .collect()
    }

    fn start_over(&mut self) -> Option<SessionUpdate> {
        let abandoned = std::mem::take(&mut self.streamed);
        (!abandoned.is_empty()).then(|| host_notice("That reply broke off, and starts over."))
    }

    fn announce(&mut self, call: &ToolCall) -> SessionUpdate {
        let mut announced = schema::ToolCall::new(call.call.to_string(), "");
        announced.update(describe(&call.tool, &call.arguments));
        let text = |name| call.arguments.get(name).and_then(Value::as_str);
        if let Some(path) = text("path").filter(|_| matches!(announced.kind, ToolKind::Read | ToolKind::Edit))
        {
            let path = self.workspace.join(path);
            let parts =
                [&call.arguments].into_iter().chain(call.arguments["edits"].as_array().into_iter().flatten());
            let diffs = parts.filter(|part| part["old"] != "").filter_map(|part| {
                let new = part["new"].as_str().or(part["content"].as_str())?;
                Some(Diff::new(&path, new).old_text(part["old"].as_str().map(str::to_owned)).into())
            });
            self.changes.insert(call.call, diffs.collect());
            announced.locations.push(ToolCallLocation::new(path));
        }
        SessionUpdate::ToolCall(announced)
    }

    fn complete_call(&mut self, call: CallId, status: ToolStatus, output: &str) -> SessionUpdate {
        let is_ok = status == ToolStatus::Ok;
        let change = self.changes.remove(&call).filter(|diffs| is_ok && !diffs.is_empty());
        let fields = ToolCallUpdateFields::new()
            .status(if is_ok { ToolCallStatus::Completed } else { ToolCallStatus::Failed })
            .content(change.unwrap_or_else(|| vec![fenced("", output)]))
            .raw_output(json!({ "status": status, "output": output }));
        update(call, fields)
    }
}

/// What a client needs to show a call.
pub(super) fn describe(tool: &str, arguments: &Value) -> ToolCallUpdateFields {
    let (kind, subject) = match tool {
        "read" => (ToolKind::Read, "path"),
        "write" | "edit" => (ToolKind::Edit, "path"),
        "search" => (ToolKind::Search, "pattern"),
        "shell" => (ToolKind::Execute, "command"),
        "http" => (ToolKind::Fetch, "url"),
        _ => (ToolKind::Other, ""),
    };
    let title =
        excerpt(&format!("{tool} {}", arguments[subject].as_str().unwrap_or_default()), TITLE_CHARS_MAX);
    let fields = ToolCallUpdateFields::new().title(printable(&title).into_owned());
    fields.name(tool.to_owned()).kind(kind).raw_input(arguments.clone())
}

/// Clients show text as Markdown. In a fence longer than any that it holds, it stays text.
pub(super) fn fenced(language: &str, text: &str) -> ToolCallContent {
    let longest = text.split(|c| c != '`').map(str::len).max().unwrap_or(0);
    let fence = "`".repeat(longest.max(2) + 1);
    format!("{fence}{language}\n{}\n{fence}", text.trim_end_matches('\n')).into()
}

/// A message from the host, shown among the model's text.
pub(super) fn host_notice(text: &str) -> SessionUpdate {
    SessionUpdate::AgentMessageChunk(chunk(&format!("\n\n(turnhost: {text})\n\n")))
}

fn chunk(text: &str) -> ContentChunk {
    ContentChunk::new(text.into())
}

fn update(call: CallId, fields: ToolCallUpdateFields) -> SessionUpdate {
    SessionUpdate::ToolCallUpdate(ToolCallUpdate::new(call.to_string(), fields))
}
