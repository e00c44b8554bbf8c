//! How the scripted model talks to a loop that writes its own requests.
//!
//! Such a loop may hold side conversations, run only commands, parse them from text, or end on a call. The scenarios
//! are written for a plain loop, and this translates their replies.

use serde_json::{Value, json};
use turnhost_wire::Generate;

use super::{fixtures::FixtureToolKind, sample::sample};
use crate::{ModelReply, launch::CheckHints};

/// How many of a loop's tools are tried as the one that it ends on.
const ENDING_TOOLS_MAX: usize = 8;
const KNOWN_TOOLS_MAX: usize = 256;

/// What the check has learnt of one worker. Until that sends `generate`, nothing is translated.
#[derive(Default)]
pub(super) struct Dialect {
    pub hints: CheckHints,
    pub ending: Ending,
    /// The latest `generate`.
    request: Option<Request>,
    /// How the model can have a call run, as the first request that allowed one showed.
    pub channel: Option<Channel>,
    /// The loop's own tools in any request so far.
    own_tools: Vec<String>,
}

/// How the model gives its answer.
#[derive(Clone, Default)]
pub(super) struct Ending {
    /// One of the loop's own tools, in place of text.
    tool: Option<String>,
    /// Each boolean that a schema asks for. It may decide whether a guardrail trips.
    flag: bool,
}

#[derive(Clone, PartialEq)]
pub(super) enum Channel {
    /// By calling the check's tools.
    Calls,
    /// By giving a command to this tool, which is the check's `shell` or leads to it.
    Command(String),
    /// By writing a command into this text.
    Text(String),
}

struct Request {
    host_tools: Option<Vec<String>>,
    /// Their names and schemas.
    own_tools: Vec<(String, Value)>,
    settings: Value,
}

impl Dialect {
    pub(super) fn new(hints: CheckHints) -> Self {
        Self { hints, ..Self::default() }
    }

    pub(super) fn observe(&mut self, generate: &Generate) {
        let parse = |json: &str| serde_json::from_str(json).unwrap_or_default();
        let request = Request {
            host_tools: (generate.host_tools.as_ref())
                .map(|names| names.iter().map(|name| name.0.clone()).collect()),
            own_tools: generate
                .own_tools
                .iter()
                .map(|tool| (tool.name.0.clone(), parse(&tool.schema)))
                .collect(),
            settings: parse(generate.settings.as_deref().unwrap_or("{}")),
        };
        for (name, _) in &request.own_tools {
            if !self.own_tools.contains(name) && self.own_tools.len() < KNOWN_TOOLS_MAX {
                self.own_tools.push(name.clone());
            }
        }
        self.request = Some(request);
        self.channel = self.channel.take().or_else(|| self.current_channel());
    }

    pub(super) fn holds_own_conversation(&self) -> bool {
        self.request.is_some()
    }

    /// Whether the model can do no work in the latest request, though it can in others. A guardrail's is like that.
    pub(super) fn is_aside(&self) -> bool {
        self.channel.is_some() && self.current_channel().is_none()
    }

    /// The endings to try when the default fails. Frameworks add their output tools last.
    pub(super) fn other_endings(&self) -> Vec<Ending> {
        let tools = self.own_tools.iter().rev().take(ENDING_TOOLS_MAX).cloned().map(Some);
        let tools = [None].into_iter().chain(tools);
        tools.flat_map(|tool| [false, true].map(|flag| Ending { tool: tool.clone(), flag })).skip(1).collect()
    }

    /// A reply that ends the latest request's conversation. It is `text` if the loop takes that.
    pub(super) fn answer(&self, text: &str) -> ModelReply {
        let Some(Request { own_tools, settings, .. }) = &self.request else { return ModelReply::new(text) };
        if let (Some(command), Some(channel)) = (&self.hints.last_command, self.current_channel()) {
            return channel.run(ModelReply::default(), command);
        }
        let choice = &settings["tool_choice"];
        let named = |name: &str| own_tools.iter().find(|(own, _)| own == name);
        let tool = (choice["tool"].as_str().and_then(named))
            .or_else(|| named(self.ending.tool.as_ref()?))
            .or_else(|| own_tools.last().filter(|_| choice == "required"));
        match (tool, settings.get("output_schema")) {
            (Some((name, schema)), _) => ModelReply::default().call(name, &sample(schema, self.ending.flag)),
            (None, Some(output)) => ModelReply::new(sample(&output["schema"], self.ending.flag).to_string()),
            (None, None) => ModelReply::new(text),
        }
    }

    /// The reply to give now in place of `scripted`, and what is left of that. A command is one call a reply.
    pub(super) fn translate(&self, mut scripted: ModelReply) -> (ModelReply, Option<ModelReply>) {
        let channel = self.current_channel().filter(|channel| *channel != Channel::Calls);
        let Some(channel) = channel.filter(|_| !scripted.calls.is_empty()) else { return (scripted, None) };
        let call = scripted.calls.remove(0);
        let arguments: Value = serde_json::from_str(&call.arguments).unwrap_or_default();
        let command = format!("{} {}", call.tool, arguments["text"].as_str().unwrap_or_default());
        let reply = channel.run(ModelReply::new(std::mem::take(&mut scripted.text)), &command);
        (reply, Some(scripted).filter(|rest| !rest.calls.is_empty()))
    }

    fn current_channel(&self) -> Option<Channel> {
        let Request { host_tools, own_tools, .. } = self.request.as_ref()?;
        let offers =
            |tool: &str| host_tools.as_ref().is_none_or(|names| names.iter().any(|name| name == tool));
        if let Some(action) = &self.hints.action {
            Some(Channel::Text(action.clone()))
        } else if FixtureToolKind::ALL.iter().all(|kind| offers(kind.name())) {
            Some(Channel::Calls)
        } else if offers("shell") {
            Some(Channel::Command("shell".into()))
        } else {
            // Only the hint shows that the loop's own tool leads to the host's shell.
            self.hints.last_command.as_ref()?;
            let (name, _) =
                own_tools.iter().find(|(_, schema)| schema["properties"]["command"].is_object())?;
            Some(Channel::Command(name.clone()))
        }
    }
}

impl Channel {
    /// Adds the running of `command` to `reply`.
    fn run(&self, reply: ModelReply, command: &str) -> ModelReply {
        let arguments = json!({ "command": command });
        match self {
            Self::Calls => reply.call("shell", &arguments),
            Self::Command(tool) => reply.call(tool, &arguments),
            Self::Text(action) => {
                ModelReply::new(format!("{}\n{}", reply.text, action.replace(CheckHints::COMMAND, command)))
            }
        }
    }
}
