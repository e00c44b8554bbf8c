//! Reads a loop's own model request: checks its form, and finds which of its messages the host has stored.

use std::{
    collections::{HashMap, HashSet, VecDeque},
    sync::Arc,
};

use serde_json::{Map, Value};
use turnhost_contracts::{
    Assistant, CallId, Image, Message, Passage, Role, ToolCall, ToolResult, ToolSpec, ToolStatus,
    limits::CALLS_PER_REPLY_MAX, record::Ordinal,
};
use turnhost_wire::{self as wire, Generate, Refusal, RefusalCode};

use super::{Machine, features::invalid, reply::TOOL_NAME_CHARS_MAX, session::refusal};
use crate::{
    model::{RequestSettings, ToolChoice},
    run::{
        conversation::{check_conversation, shape_of},
        ledger::MessageInfo,
    },
    tool::{is_tool_name, schema::depth},
};

const OWN_TOOLS_MAX: usize = 256;
/// JSON may nest 128 deep, and records and events wrap what a loop writes.
const DEPTH_MAX: usize = 100;
const IMAGE_TYPES: [&str; 4] = ["image/png", "image/jpeg", "image/gif", "image/webp"];

/// A request that is well formed. Whether the loop may make it is not settled yet.
pub(super) struct Draft {
    /// Each with the stored message that it equals, if there is one.
    pub(super) messages: Vec<(Message, Option<Ordinal>)>,
    pub(super) host_tools: Vec<ToolSpec>,
    pub(super) own_tools: Vec<ToolSpec>,
    pub(super) settings: RequestSettings,
}

impl Machine {
    pub(super) fn read_draft(&self, request: &Generate) -> Result<Draft, Refusal> {
        let setup = &self.ledger.run.setup;
        if let Some(model) = request.model.as_ref().filter(|model| !setup.other_models.contains(&model.0)) {
            let message = format!("the model {:.128?} is not among the manifest's `models`", &**model);
            return Err(Refusal { code: RefusalCode::NotPermitted, message: message.into() });
        }
        let host_tools = self.host_tools(request.host_tools.as_deref())?;
        let own_tools = self.own_tools(&request.own_tools)?;
        let settings = match &request.settings {
            Some(text) => serde_json::from_value(json_object("`settings`", text)?)
                .map_err(|error| invalid(format!("`settings` is wrong: {error}")))?,
            None => RequestSettings::NONE.clone(),
        };
        if let Some(ToolChoice::Tool(name)) = &settings.tool_choice
            && !host_tools.iter().chain(&own_tools).any(|tool| tool.name == *name)
        {
            return Err(invalid(format!("`tool_choice` names {name:?}, which is not offered")));
        }
        let messages = self.match_stored(self.conversation(&request.messages)?);
        Ok(Draft { messages, host_tools, own_tools, settings })
    }

    /// In the preamble's order, so that a provider's cache does not depend on the loop's.
    fn host_tools(&self, names: Option<&[wire::Text]>) -> Result<Vec<ToolSpec>, Refusal> {
        let offered = &self.ledger.run.preamble.tools;
        let Some(names) = names else { return Ok(offered.clone()) };
        if let Some(name) = names.iter().find(|name| !offered.iter().any(|tool| tool.name == name.0)) {
            return Err(invalid(format!("the host offers no tool {:.128?}", &**name)));
        }
        Ok(offered.iter().filter(|tool| names.iter().any(|name| tool.name == name.0)).cloned().collect())
    }

    fn own_tools(&self, tools: &[wire::Tool]) -> Result<Vec<ToolSpec>, Refusal> {
        if tools.len() > OWN_TOOLS_MAX {
            return Err(refusal(RefusalCode::TooLarge));
        }
        let mut names = HashSet::new();
        let read = |wire::Tool { name, description, schema }: &wire::Tool| {
            let problem = if !is_tool_name(name) {
                "needs a name of 1 to 64 letters, digits, _ and -"
            } else if self.is_hosts_tool(name) {
                "has the name of one of the host's; rename it"
            } else if !names.insert(name.0.clone()) {
                "is declared twice"
            } else {
                return Ok(ToolSpec::new(&**name, &**description, json_object("a tool's schema", schema)?));
            };
            Err(invalid(format!("the tool {:.128?} {problem}", &**name)))
        };
        tools.iter().map(read).collect()
    }

    /// A tool that a rule denies is the host's too.
    pub(super) fn is_hosts_tool(&self, name: &str) -> bool {
        self.config.tools.get(name).is_some()
            || self.ledger.run.preamble.tools.iter().any(|tool| tool.name == name)
    }

    /// The messages, with each reply's results in the order of its calls.
    fn conversation(&self, given: &[wire::Message]) -> Result<Vec<Message>, Refusal> {
        let mut messages: Vec<Message> = Vec::new();
        // How often each id has been used, and the latest reply's calls that lack a result, by the loop's ids.
        let mut uses: HashMap<&str, u32> = HashMap::new();
        let mut unanswered: Vec<(&str, ToolCall)> = Vec::new();
        for message in given {
            messages.push(match message {
                // Only the user's own words are ever stored with the user's role.
                wire::Message::User { text, images } => {
                    Message::Note(Passage::new(&**text, read_images(images)?))
                }
                wire::Message::Assistant { calls, .. } if calls.len() > CALLS_PER_REPLY_MAX => {
                    return Err(refusal(RefusalCode::TooLarge));
                }
                wire::Message::Assistant { text, calls } => {
                    let mut assistant = Assistant::default();
                    assistant.text.clone_from(&text.0);
                    unanswered.clear();
                    for call in calls.iter() {
                        let earlier_uses =
                            uses.entry(&call.call).and_modify(|count| *count += 1).or_default();
                        let id = self.call_id(&call.call, *earlier_uses);
                        let tool: String = call.tool.chars().take(TOOL_NAME_CHARS_MAX).collect();
                        unanswered.push((&call.call, ToolCall::new(id, &tool, Value::Null)));
                        assistant.calls.push(ToolCall::new(
                            id,
                            tool,
                            json_object("a call's arguments", &call.arguments)?,
                        ));
                    }
                    Message::Assistant(assistant)
                }
                wire::Message::Tool { call, text, images, failed } => {
                    let index = unanswered.iter().position(|(id, _)| *id == &**call);
                    let (_, call) =
                        unanswered.remove(index.ok_or_else(|| refusal(RefusalCode::InvalidContext))?);
                    let status = if *failed { ToolStatus::Error } else { ToolStatus::Ok };
                    let mut result = ToolResult::new(&call, status, &**text);
                    result.images = read_images(images)?;
                    Message::Tool(result)
                }
                _ => return Err(invalid("a message is of a kind that this host does not know")),
            });
        }
        for step in messages.chunk_by_mut(|_, next| next.role() == Role::Tool) {
            let Some((reply, results)) = step.split_first_mut() else { continue };
            results.sort_by_key(|result| {
                reply.calls().iter().position(|call| Some(call.call) == shape_of(result).answers)
            });
        }
        let ends_well = messages.last().is_some_and(|last| last.role() != Role::Assistant);
        if !ends_well || check_conversation(messages.iter().map(shape_of), true).is_err() {
            return Err(refusal(RefusalCode::InvalidContext));
        }
        Ok(messages)
    }

    /// An id of the host's stays as it is. Any other, and one that is used again, gets one that every provider accepts.
    fn call_id(&self, text: &str, earlier_uses: u32) -> CallId {
        let minted = || self.mint_call_id(&[b"given", text.as_bytes(), &earlier_uses.to_be_bytes()]);
        text.parse().ok().filter(|_| earlier_uses == 0).unwrap_or_else(minted)
    }

    /// Pairs each message with a stored one of equal content. Equal messages are used up in the thread's order.
    fn match_stored(&self, messages: Vec<Message>) -> Vec<(Message, Option<Ordinal>)> {
        let (catalog, preamble) = (&self.ledger.catalog, &self.ledger.run.preamble);
        let mut stored: HashMap<_, VecDeque<Ordinal>> = HashMap::new();
        for ordinal in 0..catalog.len() as Ordinal {
            stored.entry(catalog.info(ordinal).fingerprint()).or_default().push_back(ordinal);
        }
        let pair = |message: Message| {
            let equal = stored.get_mut(&MessageInfo::of(&message, preamble).fingerprint());
            (message, equal.and_then(VecDeque::pop_front))
        };
        messages.into_iter().map(pair).collect()
    }

    /// What to send for a message of a draft. A stored reply must be in memory, since only the host has its
    /// signed reasoning.
    pub(super) fn sendable(&self, message: Message, stored: Option<Ordinal>) -> Arc<Message> {
        let Some(ordinal) = stored else { return Arc::new(message) };
        let catalog = &self.ledger.catalog;
        match (catalog.contents(&[ordinal]), message) {
            (Ok(mut contents), _) => contents.remove(0),
            (_, Message::Note(passage)) if catalog.info(ordinal).role == Role::User => {
                Arc::new(Message::User(passage))
            }
            (_, message) => Arc::new(message),
        }
    }
}

/// Parses what a loop gives as JSON text. Blank text is an empty object.
pub(super) fn json_object(what: &str, text: &str) -> Result<Value, Refusal> {
    match serde_json::from_str(text) {
        _ if text.trim().is_empty() => Ok(Map::new().into()),
        Ok(value) if depth(&value) > DEPTH_MAX => Err(invalid(format!("{what} may nest {DEPTH_MAX} deep"))),
        Ok(object @ Value::Object(_)) => Ok(object),
        Ok(_) => Err(invalid(format!("{what} must be a JSON object"))),
        Err(error) => Err(invalid(format!("{what} must be JSON: {error}"))),
    }
}

fn read_images(images: &[wire::Image]) -> Result<Vec<Image>, Refusal> {
    let read = |image: &wire::Image| match IMAGE_TYPES.contains(&&*image.media_type) {
        true => Ok(Image::encoded(&*image.media_type, &*image.base64)),
        false => Err(invalid(format!("an image's type is one of {}", IMAGE_TYPES.join(", ")))),
    };
    images.iter().map(read).collect()
}
