//! Checks a turn's options, messages and rules.

use std::{
    collections::{BTreeSet, HashSet},
    sync::Arc,
};

use base64::{Engine, engine::general_purpose::STANDARD};
use turnhost_checkpoints::parse_content;
use turnhost_contracts::{
    Error, Image, Message, Passage, Rule,
    limits::{MESSAGE_BYTES_MAX, PROMPT_BYTES_MAX, check_bytes},
    record::{Budget, Content, Source},
};

use super::request::{Inherit, Turn};
use crate::{
    model::ModelInfo,
    nearest::{closest, nearest},
    policy,
    run::{check_conversation, shape_of},
    secret::Mask,
    services::{Services, internal, invalid},
    tool::{Toolbox, builtin},
};

/// Whether a rule may name a tool that this host does not have.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum UnknownTools {
    Refused,
    /// Settings are shared with programs that add tools of their own.
    Allowed,
}

/// Refuses a turn with no prompt, or with options that contradict each other.
pub(crate) fn check_turn(turn: &Turn) -> Result<(), Error> {
    if !turn.has_prompt() {
        return Err(invalid("the prompt is empty; say what the agent should do"));
    }
    if turn.with_files {
        return Err(invalid("only a fork can begin with a run's `files`").option("files"));
    }
    check_options(turn)
}

/// The same for the first turn of a fork, which needs no prompt.
pub(crate) fn check_fork(turn: &Turn) -> Result<(), Error> {
    if turn.thread.is_some() || !turn.history.is_empty() {
        return Err(invalid(
            "a fork is a new thread with the run's history; give it no thread and no history",
        ));
    }
    if turn.with_files && (turn.workspace.is_some() || turn.sandbox.is_some()) {
        let message = "a fork with `files` gets a new workspace; leave `workspace` and `sandbox` out";
        return Err(invalid(message).option("files").option("workspace").option("sandbox"));
    }
    check_options(turn)
}

fn check_options(turn: &Turn) -> Result<(), Error> {
    let error = if turn.thread.is_some() && !turn.history.is_empty() {
        invalid("history can only begin a new thread; give either history or a thread")
    } else if turn.inherit != Inherit::Nothing && turn.thread.is_none() {
        invalid("only the next turn of a thread can `inherit`; give its `thread`")
            .option("inherit")
            .option("thread")
    } else if turn.sandbox.is_some() && turn.workspace.is_some() {
        invalid("a sandbox has its own workspace; give either `sandbox` or `workspace`")
            .option("sandbox")
            .option("workspace")
    } else {
        return Ok(());
    };
    Err(error)
}

/// Adds the turn's prompt to `messages`, masks them, and checks that they are a conversation.
pub(super) fn check_messages(
    mask: &Mask,
    turn: &Turn,
    messages: &mut Vec<(Source, Message)>,
) -> Result<(), Error> {
    check_bytes("the prompt", turn.prompt.len(), PROMPT_BYTES_MAX)?;
    check_bytes("the system prompt", turn.system.as_ref().map_or(0, String::len), PROMPT_BYTES_MAX)?;
    if turn.has_prompt() {
        messages.push((Source::Prompt, Message::User(Passage::new(&turn.prompt, turn.images.clone()))));
    }
    let wrong = |index: usize, problem| invalid(format!("message {} of the history {problem}", index + 1));
    let mut ids = HashSet::new();
    for (index, (_, message)) in messages.iter_mut().enumerate() {
        if !message.images().iter().all(matches_its_media_type) {
            return Err(wrong(index, "has an image that is not a file of its media type in standard base64"));
        }
        // Through its stored form, so that what is stored is masked and is sure to be read back.
        let stored = serde_json::to_string(&Content::Message(Arc::new(message.clone()))).map_err(internal)?;
        let stored = mask.text(&stored);
        check_bytes("a message with its images", stored.len(), MESSAGE_BYTES_MAX)?;
        let Some(Content::Message(masked)) = parse_content(&stored) else {
            return Err(wrong(index, "nests too deep"));
        };
        *message = Arc::unwrap_or_clone(masked);
        if message.calls().iter().any(|call| !call.arguments.is_object() || !ids.insert(call.call)) {
            return Err(wrong(
                index,
                "has a call whose id is not unique, or whose arguments are not an object",
            ));
        }
    }
    let shapes = messages.iter().map(|(_, message)| shape_of(message));
    check_conversation(shapes, true).map_err(|(index, problem)| wrong(index, problem))
}

fn matches_its_media_type(image: &Image) -> bool {
    let parsed = STANDARD.decode(&image.base64).ok().and_then(|bytes| Image::from_bytes(&bytes).ok());
    parsed.as_ref() == Some(image)
}

/// Checks a rule that a caller gave for one run, which has these `tools` beside those of MCP servers.
pub(super) fn check_rule(services: &Services, tools: &Toolbox, rule: &Rule) -> Result<(), Error> {
    let may_name_a_server_tool = rule.tool.contains("__")
        && (!services.settings.mcp.is_empty() || services.settings.check_mcp_file().is_err());
    let unknown = if may_name_a_server_tool { UnknownTools::Allowed } else { UnknownTools::Refused };
    policy::check_rule(rule)?;
    check_rule_target(rule, tools, unknown)
}

/// A misspelt name in a rule would silently leave a tool unguarded.
pub(crate) fn check_rule_target(rule: &Rule, tools: &Toolbox, unknown: UnknownTools) -> Result<(), Error> {
    let Rule { tool, action, .. } = rule;
    let known: BTreeSet<_> = tools.specs().map(|spec| spec.name.as_str()).chain(builtin::NAMES).collect();
    let is_near = closest(tool, known.iter().copied()).is_some_and(|(edits, _)| edits <= 1);
    if !tool.contains('*') && !known.contains(tool.as_str()) && (unknown == UnknownTools::Refused || is_near)
    {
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

/// Refuses a limit on cost for a model whose price is not known.
pub(crate) fn check_price(budget: &Budget, model: &ModelInfo) -> Result<(), Error> {
    if budget.cost_usd.is_none() || model.prices.is_some() {
        return Ok(());
    }
    let remedy = if model.scripted {
        "a script has none, so"
    } else {
        &format!("set `prices` in [models.{:?}] in config.toml, or", model.name)
    };
    let message = format!(
        "a cost limit needs the price of {}, which is not known; {remedy} limit tokens with `max_tokens`",
        model.name
    );
    Err(invalid(message).option("max_tokens"))
}
