//! Checks a turn's messages and rules.

use std::{
    collections::{BTreeSet, HashSet},
    sync::Arc,
};

use base64::{Engine, engine::general_purpose::STANDARD};
use turnhost_contracts::{
    Error, Image, Message, Passage, Role, Rule,
    limits::{MESSAGE_BYTES_MAX, PROMPT_BYTES_MAX, check_bytes},
    record::{Content, Source},
};

use super::{Host, Turn, internal, invalid};
use crate::{
    nearest::{closest, nearest},
    policy::check_rule,
    tool::{Toolbox, builtin},
};

/// Whether a rule may name a tool that this host does not have.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Strangers {
    Refused,
    /// Settings are shared with programs that add tools of their own.
    Possible,
}

impl Host {
    /// Adds the turn's prompt to `messages`, masks them, and checks that they are a conversation.
    pub(super) fn check_messages(
        &self,
        turn: &Turn,
        messages: &mut Vec<(Source, Message)>,
    ) -> Result<(), Error> {
        check_bytes("the prompt", turn.prompt.len(), PROMPT_BYTES_MAX)?;
        check_bytes("the system prompt", turn.system.as_ref().map_or(0, String::len), PROMPT_BYTES_MAX)?;
        if turn.has_prompt() {
            messages.push((Source::Prompt, Message::User(Passage::new(&turn.prompt, turn.images.clone()))));
        }
        let (mut ids, mut due) = (HashSet::new(), Vec::new());
        for (index, (_, message)) in messages.iter_mut().enumerate() {
            let wrong = |problem: &str| invalid(format!("message {} of the history {problem}", index + 1));
            if !message.images().iter().all(is_what_it_says) {
                return Err(wrong("has an image that is not a file of its media type in standard base64"));
            }
            // Through its stored form, so that what is stored is masked and is sure to be read back.
            let stored =
                serde_json::to_string(&Content::Message(Arc::new(message.clone()))).map_err(internal)?;
            let stored = self.mask().text(&stored);
            check_bytes("a message with its images", stored.len(), MESSAGE_BYTES_MAX)?;
            let Ok(Content::Message(masked)) = serde_json::from_str(&stored) else {
                return Err(wrong("nests too deep"));
            };
            *message = Arc::unwrap_or_clone(masked);
            let answers = if let Message::Tool(result) = &*message { Some(result.call) } else { None };
            if answers != due.pop() {
                return Err(wrong("is out of place: each call must be directly followed by its one result"));
            }
            if index == 0 && message.role() == Role::Assistant {
                return Err(wrong("is the model's; begin with the user's"));
            }
            if message.calls().iter().any(|call| !call.arguments.is_object() || !ids.insert(call.call)) {
                return Err(wrong("has a call whose id is not unique, or whose arguments are not an object"));
            }
            due.extend(message.calls().iter().rev().map(|call| call.call));
        }
        Ok(())
    }

    /// Checks a rule that a caller gave for one run.
    pub(super) fn check_rule(&self, rule: &Rule) -> Result<(), Error> {
        let may_be_a_servers = rule.tool.contains("__") && !self.0.settings.mcp.is_empty();
        let strangers = if may_be_a_servers { Strangers::Possible } else { Strangers::Refused };
        check_rule(rule).and_then(|()| check_target(rule, &self.0.tools, strangers))
    }
}

fn is_what_it_says(image: &Image) -> bool {
    let parsed = STANDARD.decode(&image.base64).ok().and_then(|bytes| Image::from_bytes(&bytes).ok());
    parsed.as_ref() == Some(image)
}

/// A misspelt name in a rule would silently leave a tool unguarded.
pub(super) fn check_target(rule: &Rule, tools: &Toolbox, strangers: Strangers) -> Result<(), Error> {
    let Rule { tool, action, .. } = rule;
    let known: BTreeSet<_> = tools.specs().map(|spec| spec.name.as_str()).chain(builtin::NAMES).collect();
    let is_near = closest(tool, known.iter().copied()).is_some_and(|(edits, _)| edits <= 1);
    if !tool.contains('*') && !known.contains(tool.as_str()) && (strangers == Strangers::Refused || is_near) {
        return Err(invalid(format!("there is no tool {tool:?} to {action}; {}", nearest(tool, known))));
    }
    let arguments =
        tools.get(tool).and_then(|found| found.definition.spec.schema.get("properties")?.as_object());
    match rule.argument.as_ref().zip(arguments) {
        Some((name, arguments)) if !arguments.contains_key(name) => {
            let hint = nearest(name, arguments.keys().map(String::as_str));
            Err(invalid(format!("the tool {tool} has no argument {name:?}; {hint}")))
        }
        _ => Ok(()),
    }
}
