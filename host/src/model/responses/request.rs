//! The parts of a Responses request.

use serde_json::{Value, json};
use turnhost_contracts::{Assistant, Message};

use crate::model::{
    ModelRequest, ToolChoice,
    dialect::Dialect,
    encoding::{content, data_url, is_blank, non_empty, tool_name, without_nulls},
    endpoint::Endpoint,
    layout::{self, Part},
    presets::Vendor,
    schema,
};

pub(in crate::model) fn fields(endpoint: &Endpoint, dialect: Dialect, request: &ModelRequest<'_>) -> Value {
    let tools = request.tools.iter().map(|tool| {
        json!({
            "type": "function",
            "name": tool.name,
            "description": tool.description,
            "parameters": schema::fit(&tool.schema, dialect),
            // Strict is the default here, and makes every optional argument required.
            "strict": false,
        })
    });
    // Models that do not reason refuse to be asked for their reasoning.
    let is_older = ["gpt-3", "gpt-4", "chatgpt-"].iter().any(|family| endpoint.model.starts_with(family));
    let reasons = !is_older && !endpoint.reasoning.is_absent;
    let mut instructions = (!is_blank(request.system)).then_some(request.system);
    // xAI's clients give it as a message.
    let system = instructions.take_if(|_| endpoint.vendor == Vendor::XAi);
    let (temperature, top_p) = endpoint.reasoning.sampling(request.settings);
    let (choice, parallel) = request.tool_use();
    let choice = choice.map(|choice| match choice {
        ToolChoice::Tool(name) => json!({ "type": "function", "name": name }),
        other => json!(other),
    });
    let text = request.settings.output_schema.as_ref().map(|it| {
        json!({ "format": { "type": "json_schema", "name": it.name, "schema": it.schema, "strict": it.strict } })
    });
    json!({
        "model": endpoint.model,
        "stream": true,
        "store": false,
        "include": reasons.then_some(["reasoning.encrypted_content"]),
        "prompt_cache_key": request.thread,
        "max_output_tokens": request.output_tokens(&endpoint.info),
        "temperature": temperature,
        "top_p": top_p,
        "text": text,
        "tool_choice": choice,
        "parallel_tool_calls": parallel,
        "reasoning": endpoint.reasoning.effort.as_ref().map(|effort| json!({ "effort": effort, "summary": "auto" })),
        "tools": non_empty(tools),
        "instructions": instructions,
        "input": Vec::from_iter(system.map(|text| json!({ "role": "system", "content": text }))),
    })
}

pub(in crate::model) fn reply(endpoint: &Endpoint, reply: &Assistant, rebased: bool) -> Vec<Value> {
    let items = layout::parts(endpoint, reply, rebased).into_iter().map(|part| match part {
        Part::Reasoning(item) => item,
        Part::Text { text, phase } => without_nulls(json!({
            "type": "message",
            "role": "assistant",
            "phase": phase,
            "content": [{ "type": "output_text", "text": text }],
        })),
        Part::Call(call) => json!({
            "type": "function_call",
            "call_id": call.call,
            "name": tool_name(&call.tool),
            "arguments": call.arguments.to_string(),
        }),
    });
    items.collect()
}

pub(in crate::model) fn input<'a>(
    endpoint: &Endpoint,
    turn: impl Iterator<Item = &'a Message>,
) -> Vec<Value> {
    let items = turn.map(|message| {
        let (text, images) = content(endpoint, message);
        let parts = || {
            let image =
                |image| json!({ "type": "input_image", "image_url": data_url(image), "detail": "auto" });
            [json!({ "type": "input_text", "text": text })]
                .into_iter()
                .chain(images.iter().map(image))
                .collect::<Value>()
        };
        match message {
            Message::Tool(result) => {
                let output = if images.is_empty() { Value::from(&*text) } else { parts() };
                json!({ "type": "function_call_output", "call_id": result.call, "output": output })
            }
            _ => json!({ "type": "message", "role": "user", "content": parts() }),
        }
    });
    items.collect()
}
