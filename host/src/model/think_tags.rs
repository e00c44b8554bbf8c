//! Reasoning that a server leaves in the text, between tags such as `<think>`.

use super::{
    Delta, ModelReply,
    endpoint::Endpoint,
    markdown::is_in_code,
    presets::Api,
    profile::{is_claude, is_openai_reasoner},
};

const TAGS: [(&str, &str); 6] = [
    ("<think>", "</think>"),
    ("<thinking>", "</thinking>"),
    ("<thought>", "</thought>"),
    ("<seed:think>", "</seed:think>"),
    ("[THINK]", "[/THINK]"),
    ("◁think▷", "◁/think▷"),
];
/// More white space than this is not held back to see whether a tag follows.
const HELD_BYTES_MAX: usize = 256;

/// Sorts text as it arrives. Only tags that begin the reply count, so an answer can speak of them.
#[derive(Default)]
pub(super) struct Splitter {
    state: State,
    /// What may turn out to be part of a tag.
    held: String,
}

#[derive(Clone, Copy, Default)]
enum State {
    #[default]
    Start,
    Thinking {
        close: &'static str,
    },
    AfterThinking,
    Answer,
}

impl Splitter {
    pub(super) fn push(&mut self, text: &str, emit: &mut dyn FnMut(Delta<'_>)) {
        if let State::Answer = self.state {
            return emit(Delta::Text(text));
        }
        let joined = std::mem::take(&mut self.held) + text;
        let mut rest = joined.as_str();
        loop {
            if let State::Thinking { close } = self.state {
                let Some((thought, after)) = rest.split_once(close) else {
                    let starts = (1..close.len()).rev().filter_map(|length| close.get(..length));
                    let partial = starts.into_iter().find(|start| rest.ends_with(start)).unwrap_or_default();
                    self.held = partial.to_owned();
                    return emit(Delta::Reasoning(&rest[..rest.len() - partial.len()]));
                };
                emit(Delta::Reasoning(thought));
                (self.state, rest) = (State::AfterThinking, after);
            }
            let trimmed = rest.trim_start();
            if let State::AfterThinking = self.state {
                rest = trimmed;
            }
            if let Some((open, close)) = TAGS.iter().find(|(open, _)| trimmed.starts_with(open)) {
                (self.state, rest) = (State::Thinking { close }, &trimmed[open.len()..]);
            } else if rest.len() < HELD_BYTES_MAX && TAGS.iter().any(|(open, _)| open.starts_with(trimmed)) {
                return self.held = rest.to_owned();
            } else {
                self.state = State::Answer;
                return emit(Delta::Text(rest));
            }
        }
    }

    pub(super) fn finish(&mut self, emit: &mut dyn FnMut(Delta<'_>)) {
        let held = std::mem::take(&mut self.held);
        emit(if let State::Thinking { .. } = self.state {
            Delta::Reasoning(&held)
        } else {
            Delta::Text(&held)
        });
    }
}

/// Whether the model may be an open one whose chat template ends the prompt with `<think>`.
pub(super) fn may_start_thinking(endpoint: &Endpoint) -> bool {
    let name = endpoint.model.rsplit('/').next().unwrap_or_default();
    let is_closed = is_claude(name)
        || is_openai_reasoner(name)
        || ["gpt-", "chatgpt-", "gemini-"].iter().any(|family| name.starts_with(family));
    endpoint.api == Api::Chat && !is_closed
}

/// Moves the reasoning in the text of a finished reply to its `reasoning`.
pub(super) fn separate(reply: &mut ModelReply, may_start_thinking: bool) {
    let mut whole = std::mem::take(&mut reply.text);
    if may_start_thinking
        && reply.reasoning.is_empty()
        && let Some(open) = missing_opening(&whole)
    {
        whole.insert_str(0, open);
        // It is a guess, and a wrong one matters in an answer.
        if reply.calls.is_empty() {
            let warning = "the reply has </think> with no <think>, so the text before it is stored as reasoning \
                and left out of the answer";
            reply.warnings.push(warning.to_owned());
        }
    }
    let mut sort = |delta: Delta<'_>| match delta {
        Delta::Text(text) => reply.text.push_str(text),
        Delta::Reasoning(text) => reply.reasoning.push_str(text),
    };
    let mut splitter = Splitter::default();
    splitter.push(&whole, &mut sort);
    splitter.finish(&mut sort);
}

/// Some chat templates end the prompt with the opening tag, so the reply has only the closing one.
fn missing_opening(text: &str) -> Option<&'static str> {
    let (open, close) = TAGS[0];
    let (before, after) = text.split_once(close)?;
    let is_in_sentence = before.ends_with(' ')
        && !before.trim_end_matches(' ').ends_with(['.', '!', '?', '\n'])
        && !after.starts_with(char::is_alphanumeric);
    let is_mentioned =
        is_in_sentence || before.ends_with(['"', '\'', '(', '*', '“', '‘']) || is_in_code(before);
    (!before.contains(open) && !is_mentioned).then_some(open)
}
