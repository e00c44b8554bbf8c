//! Finds what in a request would have the provider act on its own: run a tool, fetch an address, or read what the
//! account has stored. The parser's limit on nesting bounds each recursion.

use serde_json::Value;

use crate::model::draft::{list, string};

const CONVERSATION_FIELDS: [&str; 4] = ["system", "instructions", "messages", "input"];
/// Claude's tools that its caller runs. A date follows each name.
const CLAUDE_CLIENT_TOOLS: [&str; 4] = ["bash_", "computer_", "memory_", "text_editor_"];
/// The objects in a function's declaration. Some providers take any other, such as `google_search`, for a tool.
const FUNCTION_PARTS: [&str; 7] =
    ["cache_control", "custom", "format", "function", "input_schema", "output_schema", "parameters"];
const TOOL_CHOICES: [&str; 11] = [
    "allowed_tools",
    "any",
    "apply_patch",
    "auto",
    "computer",
    "custom",
    "function",
    "none",
    "required",
    "shell",
    "tool",
];

pub(super) fn check(body: &Value) -> Result<(), String> {
    check_tools(&body["tools"])?;
    let choice = &body["tool_choice"];
    if choice.get("type").is_some_and(|kind| !TOOL_CHOICES.contains(&string(kind))) {
        return Err(refusal_of(choice));
    }
    let edits = list(&body["context_management"]["edits"]);
    if let Some(edit) = edits.iter().find(|edit| !string(&edit["type"]).starts_with("clear_")) {
        return Err(format!(
            "the edit {:.64} is not served, since the provider would call a model and leave that out of the usage; \
             have the program compact by itself",
            edit["type"].to_string()
        ));
    }
    CONVERSATION_FIELDS.iter().try_for_each(|name| {
        check_added_tools(&body[name])?;
        check_content(&body[name])
    })
}

fn check_tools(tools: &Value) -> Result<(), String> {
    if !tools.is_null() && !tools.is_array() {
        return Err("`tools` must be a list".to_owned());
    }
    list(tools).iter().try_for_each(check_tool)
}

fn check_tool(tool: &Value) -> Result<(), String> {
    let is_only_a_function = || {
        let mut fields = tool.as_object().into_iter().flatten();
        fields.all(|(name, value)| !value.is_object() || FUNCTION_PARTS.contains(&name.as_str()))
    };
    let runs_in_the_program = match string(&tool["type"]) {
        "" => tool["input_schema"].is_object() && is_only_a_function(),
        "function" | "custom" => is_only_a_function(),
        "local_shell" | "apply_patch" | "computer" => true,
        "namespace" => return check_tools(&tool["tools"]),
        "shell" => tool["environment"]["type"] == "local",
        "tool_search" => tool["execution"] == "client",
        other => CLAUDE_CLIENT_TOOLS.iter().any(|prefix| other.starts_with(prefix)),
    };
    if runs_in_the_program { Ok(()) } else { Err(refusal_of(tool)) }
}

fn refusal_of(tool: &Value) -> String {
    let name = tool.get("type").filter(|kind| *kind != "function").unwrap_or(tool).to_string();
    format!("the tool {name:.96} is not served, since it may run at the provider; turn it off in the program")
}

/// A conversation can add tools as it goes, in blocks of many kinds. So all of it is searched, but for calls' arguments.
fn check_added_tools(value: &Value) -> Result<(), String> {
    match value {
        Value::Array(items) => items.iter().try_for_each(check_added_tools),
        Value::Object(fields) => fields.iter().try_for_each(|(name, inner)| match name.as_str() {
            "input" | "arguments" => Ok(()),
            "tools" => check_tools(inner),
            "definition" => check_tool(inner),
            _ => check_added_tools(inner),
        }),
        _ => Ok(()),
    }
}

/// Refuses a message that has the provider fetch an address, which would get round the sandbox's network, or read
/// what the account has stored.
fn check_content(content: &Value) -> Result<(), String> {
    let fields = match content {
        Value::Array(parts) => return parts.iter().try_for_each(check_content),
        Value::Object(fields) => fields,
        _ => return Ok(()),
    };
    let is_bare_id = content["id"].is_string() && content["type"].is_null() && content["role"].is_null();
    let is_stored = is_bare_id || content["type"] == "item_reference" || content["file_id"].is_string();
    let is_address = |(name, value): (&String, &Value)| {
        (name.ends_with("url") || name.ends_with("uri") || name == "file_data")
            && value.as_str().is_some_and(|text| !text.starts_with("data:") && text.contains(':'))
    };
    if is_stored || fields.iter().any(is_address) {
        let message = "a message names an address or something that the provider has stored, which is not served; \
                       have the program send the content itself";
        return Err(message.to_owned());
    }
    let holds_content = |name: &str| {
        ["audio", "content", "file", "file_data", "output", "source"].contains(&name)
            || name.ends_with("_url")
    };
    fields.iter().filter(|(name, _)| holds_content(name)).try_for_each(|(_, inner)| check_content(inner))
}
