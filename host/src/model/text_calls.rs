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

/// Marks `reply` as defective if it is a call in text, or warns if it may as well be an answer that shows one.
pub(super) fn check(reply: &mut ModelReply, tools: &[ToolSpec], is_summary: bool) {
    if !reply.calls.is_empty() || reply.defect.is_some() {
        return;
    }
    let text = reply.text.trim();
    let block = last_block(text);
    let is_call = |text| has_markup(text, tools) || is_json_call(text, tools);
    let is_meant = match block {
        // A summary may well quote a call.
        _ if is_summary => OPENINGS.iter().any(|opening| text.starts_with(opening)),
        _ if tools.is_empty() => false,
        Some(("", block)) => is_call(block),
        _ => is_call(text),
    };
    let last_line = text.rsplit('\n').next().unwrap_or_default();
    if is_meant {
        reply.defect = Some(Defect::call_in_text());
    } else if !tools.is_empty() && is_call(block.map_or(last_line, |(_, block)| block)) {
        reply.warning = Some("the reply ends with a tool call written as text, which did not run".to_owned());
    }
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

/// Whether `text` is nothing but JSON that names one of `tools` and gives it arguments.
fn is_json_call(text: &str, tools: &[ToolSpec]) -> bool {
    let values = serde_json::Deserializer::from_str(text).into_iter::<Value>();
    let Ok(values) = values.collect::<Result<Vec<_>, _>>() else { return false };
    let Some(first) = values.first() else { return false };
    let calls = first.get("tool_calls").unwrap_or(first);
    let call = calls.get(0).unwrap_or(calls);
    let call = call.get("function").filter(|function| function.is_object()).unwrap_or(call);
    let names = |tool: &ToolSpec| ["name", "tool", "function"].iter().any(|key| call[key] == *tool.name);
    // A tool's definition has parameters too.
    let has_arguments =
        ["arguments", "parameters", "args", "input"].iter().any(|key| call.get(key).is_some());
    tools.iter().any(names) && has_arguments && call.get("description").is_none()
}
