//! The parts of a Messages request.

use serde_json::{Value, json};
use turnhost_contracts::{Assistant, Image, Message, ToolSpec, ToolStatus};

use super::CallIds;
use crate::model::{
    ModelRequest, ToolChoice,
    access::{VERTEX_VERSION, is_claude_on_vertex},
    dialect::Dialect,
    encoding::{content, is_blank, non_empty, tool_name, without_nulls},
    endpoint::Endpoint,
    layout::{self, Part},
    reasoning::{BUDGET_TOKENS_MIN, Thinking},
    schema,
};

pub(in crate::model) fn fields(endpoint: &Endpoint, dialect: Dialect, request: &ModelRequest<'_>) -> Value {
    // Tools come before the system prompt in the cache, so this one marker covers both.
    let system = (!is_blank(request.system)).then(|| [marked(text(request.system))]);
    let cap = request.output_tokens(&endpoint.info);
    let is_on_vertex = is_claude_on_vertex(&endpoint.base);
    let (temperature, top_p) = endpoint.reasoning.sampling(request.settings);
    let (effort, format) = (&endpoint.reasoning.effort, &request.settings.output_schema);
    let output_config = (effort.is_some() || format.is_some()).then(|| {
        let format = format
            .as_ref()
            .map(|format| json!({ "type": "json_schema", "schema": schema::closed(&format.schema) }));
        without_nulls(json!({ "effort": effort, "format": format }))
    });
    json!({
        "model": (!is_on_vertex).then_some(&endpoint.model),
        "anthropic_version": is_on_vertex.then_some(VERTEX_VERSION),
        "stream": true,
        "max_tokens": cap,
        "temperature": temperature.map(|degrees| if request.settings.temperature.is_some() { degrees.min(1.0) } else { degrees }),
        // Newer models refuse the two together.
        "top_p": top_p.filter(|_| temperature.is_none()),
        "stop_sequences": non_empty(request.stops().filter(|stop| !is_blank(stop)).map(Value::from)),
        "tool_choice": tool_choice(endpoint, request),
        "thinking": thinking(endpoint, dialect, cap.unwrap_or(u64::MAX)),
        "output_config": output_config,
        "tools": non_empty(request.tools.iter().map(|spec| tool(dialect, spec))),
        "system": system,
        "messages": [],
    })
}

fn tool_choice(endpoint: &Endpoint, request: &ModelRequest<'_>) -> Option<Value> {
    let (choice, parallel) = request.tool_use();
    let (kind, name) = match choice {
        None if parallel != Some(false) => return None,
        Some(ToolChoice::None) => return Some(json!({ "type": "none" })),
        // A model that thinks refuses to be forced.
        Some(ToolChoice::Required) if !endpoint.reasoning.thinks => ("any", None),
        Some(ToolChoice::Tool(name)) if !endpoint.reasoning.thinks => ("tool", Some(name)),
        _ => ("auto", None),
    };
    let serial = (parallel == Some(false)).then_some(true);
    Some(without_nulls(json!({ "type": kind, "name": name, "disable_parallel_tool_use": serial })))
}

fn thinking(endpoint: &Endpoint, dialect: Dialect, cap: u64) -> Option<Value> {
    // Newer models hide their thinking unless asked, and with it what they say between calls.
    let display = dialect.has_claude_options.then_some("summarized");
    Some(without_nulls(match endpoint.reasoning.thinking {
        Thinking::Unset => return None,
        Thinking::Disabled => json!({ "type": "disabled" }),
        Thinking::Adaptive => json!({ "type": "adaptive", "display": display }),
        // The cap counts thinking too, and must be above the budget.
        Thinking::Budget(_) if cap <= BUDGET_TOKENS_MIN => return None,
        Thinking::Budget(tokens) => {
            let tokens = if tokens < cap { tokens } else { cap / 4 * 3 };
            json!({ "type": "enabled", "budget_tokens": tokens.max(BUDGET_TOKENS_MIN), "display": display })
        }
    }))
}

fn tool(dialect: Dialect, tool: &ToolSpec) -> Value {
    without_nulls(json!({
        "name": tool.name,
        "description": tool.description,
        "input_schema": schema::fit(&tool.schema, dialect),
        // Otherwise a long argument is held back until it is complete, which looks like a stall.
        "eager_input_streaming": dialect.has_claude_options.then_some(true),
    }))
}

pub(in crate::model) fn reply(endpoint: &Endpoint, reply: &Assistant, rebased: bool, ids: &CallIds) -> Value {
    let blocks = layout::parts(endpoint, reply, rebased).into_iter().map(|part| match part {
        Part::Reasoning(block) => block,
        Part::Text { text: body, .. } => text(body),
        Part::Call(call) => {
            json!({ "type": "tool_use", "id": ids.of(&call.call), "name": tool_name(&call.tool), "input": call.arguments })
        }
    });
    json!({ "role": "assistant", "content": blocks.collect::<Value>() })
}

pub(in crate::model) fn input<'a>(
    endpoint: &Endpoint,
    turn: impl Iterator<Item = &'a Message>,
    mark: bool,
    ids: &CallIds,
) -> Vec<Value> {
    let mut blocks = Vec::new();
    for message in turn {
        let (body, images) = content(endpoint, message);
        let parts = [text(&body)].into_iter().chain(images.iter().map(image));
        let Message::Tool(result) = message else {
            blocks.extend(parts);
            continue;
        };
        let failed = result.status != ToolStatus::Ok;
        blocks.push(without_nulls(json!({
            "type": "tool_result",
            "tool_use_id": ids.of(&result.call),
            // An error may hold only text.
            "is_error": (failed && images.is_empty()).then_some(true),
            "content": if images.is_empty() { Value::from(&*body) } else { parts.collect() },
        })));
    }
    let Some(last) = blocks.pop() else { return Vec::new() };
    blocks.push(if mark { marked(last) } else { last });
    vec![json!({ "role": "user", "content": blocks })]
}

fn text(text: &str) -> Value {
    json!({ "type": "text", "text": text })
}

fn image(image: &Image) -> Value {
    json!({ "type": "image", "source": { "type": "base64", "media_type": image.media_type, "data": image.base64 } })
}

fn marked(mut block: Value) -> Value {
    block["cache_control"] = json!({ "type": "ephemeral" });
    block
}
