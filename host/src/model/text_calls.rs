//! Notices a tool call that a model wrote as text, which its server did not turn into a call.
//!
//! Such text is never run: it may quote a file or a page that anyone wrote.

use serde_json::Value;
use turnhost_contracts::ToolSpec;

use super::{
    Defect, ModelReply,
    markdown::{is_in_code, last_block},
};

/// What opens a call in the chat templates of the common families.
const OPENINGS: [&str; 17] = [
    "<tool_call>",
    "<tool_calls>",
    "<tool_use>",
    "<function_call>",
    "<function_calls>",
    "<function=",
    "<invoke name=",
    "<minimax:tool_call>",
    "<seed:tool_call>",
    "[TOOL_CALLS]",
    "[TOOL_REQUEST]",
    "<|python_tag|>",
    "<|tool_call",
    "<|channel|>commentary to=",
    "<｜tool▁call",
    "<｜DSML｜",
    "<start_function_call>",
];
/// Each candidate costs a pass over the text before it.
const CANDIDATES_MAX: usize = 32;

/// How sure it is that the model wanted a call to run.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum Found {
    InProse,
    Meant,
}

/// Marks `reply` as defective if it is a call in text, or warns if it may as well be an answer that shows one.
pub(super) fn check(reply: &mut ModelReply, tools: &[ToolSpec], is_summary: bool) {
    if !reply.calls.is_empty() || reply.defect.is_some() {
        return;
    }
    let text = reply.text.trim();
    let found = match last_block(text) {
        // A summary may well quote a call.
        _ if is_summary => OPENINGS.iter().any(|opening| text.starts_with(opening)).then_some(Found::Meant),
        _ if tools.is_empty() => None,
        Some(("", block)) => find(block, tools),
        Some((_, block)) => find(text, tools).max(find(block, tools).min(Some(Found::InProse))),
        None => find(text, tools),
    };
    match found {
        Some(Found::Meant) => reply.defect = Some(Defect::call_in_text()),
        Some(Found::InProse) => {
            reply.warnings.push("the reply has a tool call written as text, which did not run".to_owned());
        }
        None => {}
    }
}

fn find(text: &str, tools: &[ToolSpec]) -> Option<Found> {
    if has_markup(text, tools) {
        return Some(Found::Meant);
    }
    find_json(text, tools).max(find_python(text, tools))
}

/// Whether `text` has an opening that is not quoted, and that a call follows. Prose that names a tag goes on otherwise.
fn has_markup(text: &str, tools: &[ToolSpec]) -> bool {
    let candidates = OPENINGS.iter().flat_map(|opening| text.match_indices(opening).take(CANDIDATES_MAX));
    candidates.into_iter().any(|(start, opening)| {
        let after = text[start + opening.len()..].trim_start().trim_start_matches(['"', '\'']);
        let name = after.trim_start_matches("functions.").trim_start_matches("call:");
        let is_special_token = !opening.ends_with(['>', ']', '=']);
        let begins_call = is_special_token
            || after.starts_with(['{', '[', '<'])
            || tools.iter().any(|tool| name.strip_prefix(&tool.name).is_some_and(ends_name))
            || (opening.ends_with('=') && start == 0);
        begins_call && !is_in_code(&text[..start])
    })
}

fn ends_name(rest: &str) -> bool {
    !rest.starts_with(char::is_alphanumeric)
}

/// Looks at each JSON object that is not quoted, whatever is around it.
fn find_json(text: &str, tools: &[ToolSpec]) -> Option<Found> {
    let mut found = None;
    // The text outside the objects, up to `end`.
    let mut outside = String::new();
    let mut end = 0;
    let mut misses = 0;
    for (start, _) in text.match_indices('{') {
        if start < end || !text[start + 1..].trim_start().starts_with('"') {
            continue;
        }
        let mut values = serde_json::Deserializer::from_str(&text[start..]).into_iter::<Value>();
        if let Some(Ok(value)) = values.next() {
            outside.push_str(&text[end..start]);
            end = start + values.byte_offset();
            if found.is_none() && holds_call(&value, tools) {
                if is_in_code(&text[..start]) {
                    misses += 1;
                } else {
                    // Deeper down, a call may be data in an answer that is JSON.
                    let call = value["tool_calls"].get(0).unwrap_or(&value);
                    let is_direct = is_call(call, tools) || is_call(&call["function"], tools);
                    found = Some(if is_direct { Found::Meant } else { Found::InProse });
                }
            }
        } else {
            misses += 1;
        }
        if misses == CANDIDATES_MAX {
            break;
        }
    }
    outside.push_str(&text[end..]);
    if has_prose(&outside) { found.min(Some(Found::InProse)) } else { found }
}

/// The parser's own limit of 128 bounds this recursion.
fn holds_call(value: &Value, tools: &[ToolSpec]) -> bool {
    match value {
        Value::Array(items) => items.iter().any(|item| holds_call(item, tools)),
        Value::Object(fields) => is_call(value, tools) || fields.values().any(|it| holds_call(it, tools)),
        _ => false,
    }
}

/// Whether `call` names one of `tools` and gives it arguments.
fn is_call(call: &Value, tools: &[ToolSpec]) -> bool {
    let names = |tool: &ToolSpec| ["name", "tool", "function"].iter().any(|key| call[key] == *tool.name);
    // A tool's definition has parameters too.
    let has_arguments =
        ["arguments", "parameters", "args", "input"].iter().any(|key| call.get(key).is_some());
    tools.iter().any(names) && has_arguments && call.get("description").is_none()
}

/// Looks for Llama's form, `[shell(command="ls")]`, and for the same at a line's start without the brackets.
fn find_python(text: &str, tools: &[ToolSpec]) -> Option<Found> {
    let is_word = |c: char| c == '_' || c.is_alphanumeric();
    let candidates = tools.iter().flat_map(|tool| text.match_indices(&tool.name));
    let calls = candidates.filter_map(|(start, name)| {
        let arguments = text[start + name.len()..].strip_prefix('(')?.trim_start();
        let before = &text[..start];
        let has_keyword = arguments.trim_start_matches(is_word).trim_start().starts_with('=');
        let is_listed = before.ends_with('[') && (has_keyword || arguments.starts_with(')'));
        (is_listed || (has_keyword && (start == 0 || before.ends_with('\n')))).then_some(before)
    });
    let before = calls.take(CANDIDATES_MAX).find(|before| !is_in_code(before))?;
    let is_alone = before.ends_with('[')
        && !has_prose(before)
        && text.rsplit_once(")]").is_some_and(|(_, after)| !has_prose(after));
    Some(if is_alone { Found::Meant } else { Found::InProse })
}

/// Whether `text` has words outside tags such as `<tools>` and `[CALL]`.
fn has_prose(text: &str) -> bool {
    let mut pieces = text.split(['<', '[']);
    let first = pieces.next();
    let after_tags = pieces.map(|piece| piece.split_once(['>', ']']).map_or(piece, |(_, after)| after));
    first.into_iter().chain(after_tags).any(|piece| piece.contains(char::is_alphanumeric))
}
