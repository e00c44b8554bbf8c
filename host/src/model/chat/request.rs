//! The parts of a Chat Completions request.

use serde_json::{Value, json};
use turnhost_contracts::{Assistant, Image, Message};

use super::Extensions;
use crate::model::{
    ModelRequest, ToolChoice,
    dialect::Dialect,
    draft::string,
    encoding::{content, data_url, is_blank, non_empty, tool_name, without_nulls},
    endpoint::Endpoint,
    layout::own_data,
    presets::Vendor,
    profile::is_openai_reasoner,
    schema,
};

/// OpenAI refuses more.
const STOPS_MAX: usize = 4;
/// What Gemini takes in place of its signature, on a call that another model made.
const GEMINI_UNSIGNED: &str = "skip_thought_signature_validator";

pub(in crate::model) fn fields(endpoint: &Endpoint, dialect: Dialect, request: &ModelRequest<'_>) -> Value {
    let tools = request.tools.iter().map(|tool| {
        let function =
            json!({ "name": tool.name, "description": tool.description, "parameters": schema::fit(&tool.schema, dialect) });
        json!({ "type": "function", "function": function })
    });
    let system = (!is_blank(request.system)).then(|| json!({ "role": "system", "content": request.system }));
    let vendor = endpoint.vendor;
    let marks_cache = vendor == Vendor::OpenRouter && endpoint.model.contains("anthropic/");
    let (temperature, top_p) = endpoint.reasoning.sampling(request.settings);
    let (choice, parallel) = request.tool_use();
    let choice = choice.map(|choice| match choice {
        ToolChoice::Tool(name) => json!({ "type": "function", "function": { "name": name } }),
        other => json!(other),
    });
    let reasons = is_openai_reasoner(&endpoint.model);
    let format = request.settings.output_schema.as_ref();
    json!({
        "model": endpoint.model,
        "stream": true,
        // Mistral refuses the option, and reports usage anyway.
        "stream_options": (vendor != Vendor::Mistral).then(|| json!({ "include_usage": true })),
        cap_field(endpoint): request.output_tokens(&endpoint.info),
        "temperature": temperature,
        "top_p": top_p,
        "stop": non_empty(request.stops().take(STOPS_MAX).map(Value::from)).filter(|_| !reasons),
        "response_format": format.map(|format| json!({ "type": "json_schema", "json_schema": format })),
        "tool_choice": choice,
        "parallel_tool_calls": parallel.filter(|_| !(reasons && endpoint.model.starts_with('o'))),
        "reasoning_effort": endpoint.reasoning.effort,
        "prompt_cache_key": (vendor == Vendor::OpenAi).then_some(request.thread),
        "cache_control": marks_cache.then(|| json!({ "type": "ephemeral" })),
        "tools": non_empty(tools),
        "messages": Vec::from_iter(system),
    })
}

/// OpenAI's reasoning models refuse the older name wherever they are served, and most servers know no other.
pub(in crate::model) fn cap_field(endpoint: &Endpoint) -> &'static str {
    let reasons = is_openai_reasoner(&endpoint.model);
    if reasons || endpoint.vendor == Vendor::OpenAi { "max_completion_tokens" } else { "max_tokens" }
}

pub(in crate::model) fn reply(endpoint: &Endpoint, reply: &Assistant, rebased: bool) -> Value {
    let mut own: Extensions = own_data(endpoint, reply).unwrap_or_default();
    if endpoint.vendor == Vendor::Gemini && own.calls.is_empty() {
        own.calls.insert(0, json!({ "google": { "thought_signature": GEMINI_UNSIGNED } }));
    }
    let calls = reply.calls.iter().enumerate().map(|(position, call)| {
        without_nulls(json!({
            "id": call.call,
            "type": "function",
            "function": { "name": tool_name(&call.tool), "arguments": call.arguments.to_string() },
            "extra_content": own.calls.get(&position),
        }))
    });
    let mut message = without_nulls(json!({
        "role": "assistant",
        "tool_calls": non_empty(calls),
        "extra_content": own.extra_content,
    }));
    message["content"] = if is_blank(&reply.text) { Value::Null } else { reply.text.as_str().into() };

    // DeepSeek and Gemini refuse a call that comes without their reasoning.
    if !own.reasoning_details.is_empty() {
        own.reasoning_details.retain(|detail| is_replayable(detail, rebased));
        if !own.reasoning_details.is_empty() {
            message["reasoning_details"] = own.reasoning_details.into();
        }
    } else if let Some(signature) = own.thinking_signature.filter(|_| !is_blank(&reply.reasoning)) {
        let text = |text: &str| json!({ "type": "text", "text": text });
        let signature = Some(signature).filter(|signature| !signature.is_empty());
        let thinking =
            json!({ "type": "thinking", "thinking": [text(&reply.reasoning)], "signature": signature });
        let said = (!is_blank(&reply.text)).then(|| text(&reply.text));
        message["content"] = [without_nulls(thinking)].into_iter().chain(said).collect();
    } else if let Some(field) = own.reasoning_field {
        message[field] = reply.reasoning.as_str().into();
    } else if endpoint.vendor == Vendor::DeepSeek {
        message["reasoning_content"] = "".into();
    }
    message
}

/// Claude and Gemini refuse reasoning that has no signature, and Claude binds its own to the prefix.
fn is_replayable(detail: &Value, rebased: bool) -> bool {
    let is_from = |maker| string(&detail["format"]).starts_with(maker);
    let is_unsigned = detail["type"] == "reasoning.text" && string(&detail["signature"]).is_empty();
    if is_from("anthropic") { !is_unsigned && !rebased } else { !(is_unsigned && is_from("google")) }
}

pub(in crate::model) fn input<'a>(
    endpoint: &Endpoint,
    turn: impl Iterator<Item = &'a Message>,
) -> Vec<Value> {
    // A result holds only text, and nothing may come between results, so their images follow them all.
    let mut results = Vec::new();
    let mut user_messages = Vec::new();
    for message in turn {
        let (text, images) = content(endpoint, message);
        let Message::Tool(result) = message else {
            user_messages.push(user(&text, images));
            continue;
        };
        results.push(json!({ "role": "tool", "tool_call_id": result.call, "content": text }));
        if !images.is_empty() {
            user_messages.push(user(&format!("The images in the result of call {}:", result.call), images));
        }
    }
    for message in user_messages {
        if !results.is_empty() && must_alternate(endpoint) {
            results.push(json!({ "role": "assistant", "content": "(noted)" }));
        }
        results.push(message);
    }
    results
}

/// Whether a user's message may follow only the model's. The rule is in these models' chat templates, so it
/// holds wherever they are served.
fn must_alternate(endpoint: &Endpoint) -> bool {
    let model = endpoint.model.to_lowercase();
    endpoint.vendor == Vendor::Mistral
        || ["stral", "mixtral", "pixtral"].iter().any(|name| model.contains(name))
}

fn user(text: &str, images: &[Image]) -> Value {
    if images.is_empty() {
        return json!({ "role": "user", "content": text });
    }
    let images =
        images.iter().map(|image| json!({ "type": "image_url", "image_url": { "url": data_url(image) } }));
    let parts: Vec<_> = [json!({ "type": "text", "text": text })].into_iter().chain(images).collect();
    json!({ "role": "user", "content": parts })
}
