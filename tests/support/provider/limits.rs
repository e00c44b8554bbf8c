//! What providers refuse in a request's settings, schemas and images.
//!
//! It is written from the sources in docs/models.md, and does not read the host's catalogue.

use std::io::Cursor;

use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::Value;

use super::{Api, Request};

const ALWAYS_THINKING: [&str; 4] = ["claude-fable", "claude-mythos", "claude-opus-5-", "claude-sonnet-5-"];
const WITH_BUDGET_ONLY: [&str; 3] = ["claude-haiku-4-5", "claude-opus-4-5", "claude-sonnet-4-5"];
const WITH_BOTH: [&str; 2] = ["claude-opus-4-6", "claude-sonnet-4-6"];
/// Above this many, Claude takes only smaller images.
const FEW_IMAGES: usize = 20;

pub(super) fn check(holds: bool, problem: &str) -> Result<(), String> {
    if holds { Ok(()) } else { Err(problem.to_owned()) }
}

pub(super) fn check_limits(request: &Request) -> Result<(), String> {
    let body = &request.settings;
    for tool in body["tools"].as_array().into_iter().flatten() {
        let tool = tool.get("function").unwrap_or(tool);
        let schema = tool.get("input_schema").unwrap_or(&tool["parameters"]);
        let is_plain = ["oneOf", "anyOf", "allOf", "enum", "not"].iter().all(|key| schema.get(key).is_none());
        check(schema["type"] == "object" && is_plain, "a schema is not a plain object at the top level")?;
        check_schema(schema, schema)?;
        let mut names = schema["properties"].as_object().into_iter().flat_map(|properties| properties.keys());
        let is_usual = |name: &String| {
            name.len() <= 64 && name.chars().all(|c| c.is_ascii_alphanumeric() || "_.-".contains(c))
        };
        check(
            !request.model.contains("claude-") || names.all(is_usual),
            "property keys should match a pattern",
        )?;
    }
    check_platform(request)?;
    if request.api == Api::Messages {
        check_thinking(&request.model, body)?;
    }
    let reasons = !body["reasoning"].is_null() || !body["reasoning_effort"].is_null();
    check(!(request.model.starts_with("gpt-4") && reasons), "reasoning.effort is not supported")?;
    let is_always_reasoning = ["o3", "gpt-5", "gpt-5-mini"].contains(&&*request.model);
    check(!is_always_reasoning || body["temperature"].is_null(), "temperature is not supported")?;
    check(!is_always_reasoning || body["reasoning"]["effort"] != "none", "the effort none is not supported")?;

    let images = request.images();
    let side_max = if images.len() > FEW_IMAGES { 2000 } else { 8000 };
    for image in images.into_iter().filter(|_| request.api == Api::Messages) {
        check(image.len() <= 5 << 20, "an image exceeds 5 MB")?;
        let (width, height) = image_size(image).unwrap_or_default();
        check(width.max(height) <= side_max, "an image's dimensions exceed the allowed size")?;
    }
    Ok(())
}

pub(super) fn check_platform(request: &Request) -> Result<(), String> {
    let body = &request.settings;
    if request.path.ends_with(":streamRawPredict") {
        check(body["model"].is_null(), "model: extra inputs are not permitted")?;
        check(body["anthropic_version"] == "vertex-2023-10-16", "anthropic_version is required")?;
    } else if request.api == Api::Messages {
        check(request.headers.contains_key("anthropic-version"), "anthropic-version is required")?;
    }
    let has_extras = !body["stream_options"].is_null() || request.body.contains(r#""reasoning_content":"#);
    check(!(request.is_for_mistral() && has_extras), "extra inputs are not permitted")
}

/// The width and the height of the image in a data URL.
pub fn image_size(url: &str) -> Option<(u32, u32)> {
    // Decoding more would only slow the tests with large images down.
    let base64 = url.split_once(',')?.1;
    let start = STANDARD.decode(&base64[..base64.len().min(4096)]).ok()?;
    image::ImageReader::new(Cursor::new(start)).with_guessed_format().ok()?.into_dimensions().ok()
}

fn check_schema(schema: &Value, root: &Value) -> Result<(), String> {
    check(schema["type"] != "array" || schema["items"].is_object(), "an array schema is missing items")?;
    let reference = schema["$ref"].as_str().and_then(|reference| reference.strip_prefix('#'));
    check(reference.is_none_or(|pointer| root.pointer(pointer).is_some()), "a reference leads nowhere")?;
    let fields = schema.as_object().into_iter().flat_map(|fields| fields.values());
    fields.chain(schema.as_array().into_iter().flatten()).try_for_each(|inner| check_schema(inner, root))
}

fn check_thinking(model: &str, body: &Value) -> Result<(), String> {
    if !model.contains("claude-") {
        return Ok(());
    }
    let is = |family: &[&str]| family.iter().any(|name| model.contains(name));
    let takes_budget = is(&WITH_BUDGET_ONLY) || is(&WITH_BOTH);
    let kind = body["thinking"]["type"].as_str();
    let is_supported = match kind {
        Some("disabled") => !is(&ALWAYS_THINKING) && body["thinking"]["display"].is_null(),
        Some("adaptive") => !is(&WITH_BUDGET_ONLY),
        Some(_) => takes_budget,
        None => true,
    };
    check(is_supported, "this thinking.type is not supported for this model")?;
    let budget = body["thinking"]["budget_tokens"].as_u64();
    let cap = body["max_tokens"].as_u64().unwrap_or(0);
    check(budget.is_none_or(|budget| (1024..cap).contains(&budget)), "budget_tokens is out of range")?;
    let effort = body["output_config"]["effort"].as_str();
    let is_effort =
        |effort| ["low", "medium", "high", "max"].contains(&effort) || (effort == "xhigh" && !takes_budget);
    check(effort.is_none_or(is_effort), "this effort is not supported")?;
    let samples = takes_budget && kind.is_none_or(|kind| kind == "disabled");
    check(samples || body["temperature"].is_null(), "temperature is not supported")
}
