//! What of a program's request may reach the provider.
//!
//! The host's key can do more than have the run's model write a reply: it can choose another model, run the provider's
//! tools, and read what the account has stored. So only fields and tools that are known to be harmless pass.

use std::sync::Arc;

use hyper::{HeaderMap, header::HeaderValue};
use serde_json::{Map, Value, json};

use crate::{
    model::{
        access::{VERTEX_VERSION, is_claude_on_vertex},
        chat,
        draft::{list, string},
        endpoint::{Endpoint, path},
        presets::{Api, Vendor},
        reader,
        reasoning::BUDGET_TOKENS_MIN,
    },
    secret::Mask,
};

const CHAT_FIELDS: &str = "cache_control chat_template_kwargs enable_thinking frequency_penalty function_call \
    functions logit_bias logprobs max_completion_tokens max_tokens messages metadata min_p model n \
    parallel_tool_calls presence_penalty prompt_cache_key prompt_cache_retention reasoning reasoning_effort \
    repetition_penalty response_format safety_identifier seed stop store stream stream_options temperature thinking \
    tool_choice tools top_k top_logprobs top_p user verbosity";
const MESSAGES_FIELDS: &str = "cache_control context_management max_tokens messages metadata model output_config \
    output_format stop_sequences stream system temperature thinking tool_choice tools top_k top_p";
const RESPONSES_FIELDS: &str = "client_metadata include input instructions max_output_tokens metadata model \
    parallel_tool_calls prompt_cache_key prompt_cache_retention reasoning safety_identifier store stream \
    stream_options temperature text tool_choice tools top_logprobs top_p truncation user";

/// Fields that have the provider act on its own, or use what it has stored. Without one, a request would mean
/// something else, so it is refused. Other unknown fields are only left out.
const REFUSED_FIELDS: &str = "background container conversation data_sources mcp_servers plugins \
    previous_response_id prompt search_parameters web_search_options";
const CAP_FIELDS: [&str; 3] = ["max_tokens", "max_completion_tokens", "max_output_tokens"];
/// Claude's tools that its caller runs. A date follows each name.
const CLAUDE_CLIENT_TOOLS: [&str; 4] = ["bash_", "computer_", "memory_", "text_editor_"];
pub(super) const BETA_HEADER: &str = "anthropic-beta";

/// One of the three APIs, as a program names it.
#[derive(Clone, Copy)]
pub(crate) struct Route(pub(super) Api);

impl Route {
    /// Clients differ in whether they add `/v1` to a base URL.
    pub(crate) fn of(requested: &str) -> Option<Self> {
        let requested = requested.trim_start_matches("/v1").trim_matches('/');
        [Api::Chat, Api::Messages, Api::Responses].into_iter().find(|api| path(*api) == requested).map(Self)
    }

    pub(crate) fn path(self) -> &'static str {
        path(self.0)
    }
}

/// A request that may be sent.
pub(crate) struct RelayRequest {
    pub(crate) route: Route,
    /// Exactly what the provider gets.
    pub(crate) body: Arc<str>,
    /// The fields that the host does not know, and has left out.
    pub(crate) unknown_fields: Vec<String>,
    pub(super) is_stream: bool,
    /// Whether the host asked for a stream's usage, and the program did not.
    pub(super) hides_usage: bool,
    pub(super) betas: Vec<HeaderValue>,
}

impl RelayRequest {
    /// A script has no `endpoint`.
    pub(super) fn new(
        route: Route,
        endpoint: Option<&Endpoint>,
        headers: &HeaderMap,
        body: &[u8],
        mask: &Mask,
    ) -> Result<Self, String> {
        let Route(api) = route;
        let Ok(Value::Object(mut fields)) = reader::parse(body) else {
            return Err("the request is not a JSON object; send one, with no compression".to_owned());
        };
        let unknown_fields = keep_known_fields(api, &mut fields)?;
        let mut body = Value::Object(fields);
        check_fields(&body)?;
        let is_stream = body["stream"] == true;
        let hides_usage = endpoint.is_some_and(|endpoint| fit(api, endpoint, &mut body));
        Ok(Self {
            route,
            body: mask.text(&body.to_string()).into(),
            unknown_fields: unknown_fields.iter().map(|name| format!("{:.64}", mask.text(name))).collect(),
            is_stream,
            hides_usage,
            betas: headers.get_all(BETA_HEADER).iter().cloned().collect(),
        })
    }
}

/// Returns the names of the others.
fn keep_known_fields(api: Api, fields: &mut Map<String, Value>) -> Result<Vec<String>, String> {
    let has = |names: &str, name: &str| names.split(' ').any(|known| known == name);
    let known = match api {
        Api::Chat => CHAT_FIELDS,
        Api::Messages => MESSAGES_FIELDS,
        Api::Responses => RESPONSES_FIELDS,
    };
    let is_set = |value: &Value| !(value.is_null() || *value == false || *value == json!([]));
    let others = fields.iter().filter(|(name, value)| !has(known, name) && is_set(value));
    let others: Vec<_> = others.map(|(name, _)| name.clone()).collect();
    if let Some(name) = others.iter().find(|name| has(REFUSED_FIELDS, name)) {
        return Err(format!(
            "`{name}` is not served, since the provider would act on its own or use what it has stored; \
             turn that feature off in the program"
        ));
    }
    fields.retain(|name, _| has(known, name));
    Ok(others)
}

fn check_fields(body: &Value) -> Result<(), String> {
    if !body["n"].is_null() && body["n"] != 1 {
        return Err("only one choice is served; leave `n` out".to_owned());
    }
    if !body["stream"].is_null() && !body["stream"].is_boolean() {
        return Err("`stream` must be true or false".to_owned());
    }
    check_tools(&body["tools"])?;
    ["system", "instructions", "messages", "input"].iter().try_for_each(|name| check_content(&body[name]))
}

fn check_tools(tools: &Value) -> Result<(), String> {
    if !tools.is_null() && !tools.is_array() {
        return Err("`tools` must be a list".to_owned());
    }
    list(tools).iter().try_for_each(|tool| {
        let runs_in_the_program = match string(&tool["type"]) {
            "" => tool["input_schema"].is_object(),
            "function" | "custom" | "local_shell" | "apply_patch" | "computer" => true,
            "namespace" => return check_tools(&tool["tools"]),
            "shell" => tool["environment"]["type"] == "local",
            "tool_search" => tool["execution"] == "client",
            other => CLAUDE_CLIENT_TOOLS.iter().any(|prefix| other.starts_with(prefix)),
        };
        if runs_in_the_program {
            return Ok(());
        }
        let name = tool.get("type").unwrap_or(tool).to_string();
        Err(format!(
            "the tool {name:.64} is not served, since it may run at the provider; turn it off in the program"
        ))
    })
}

/// Refuses a message that has the provider fetch an address, which would get round the sandbox's network, or read
/// what the account has stored. The parser's limit on nesting bounds this recursion.
fn check_content(content: &Value) -> Result<(), String> {
    let fields = match content {
        Value::Array(parts) => return parts.iter().try_for_each(check_content),
        Value::Object(fields) => fields,
        _ => return Ok(()),
    };
    let is_bare_id = content["id"].is_string() && content["type"].is_null() && content["role"].is_null();
    let is_stored = is_bare_id || content["type"] == "item_reference" || content["file_id"].is_string();
    let is_address = |(name, value): (&String, &Value)| {
        (name.ends_with("url") || name == "file_data")
            && value.as_str().is_some_and(|text| !text.starts_with("data:") && text.contains(':'))
    };
    if is_stored || fields.iter().any(is_address) {
        return Err(
            "a message names an address or something that the provider has stored, which is not served; \
                    have the program send the content itself"
                .to_owned(),
        );
    }
    check_tools(&content["tools"])?;
    let holds_content =
        |name: &str| ["content", "output", "source", "file"].contains(&name) || name.ends_with("_url");
    fields.iter().filter(|(name, _)| holds_content(name)).try_for_each(|(_, inner)| check_content(inner))
}

/// Sets what the host decides. Says whether that took asking for usage which the program did not ask for.
fn fit(api: Api, endpoint: &Endpoint, body: &mut Value) -> bool {
    body["model"] = endpoint.model.as_str().into();
    if api == Api::Messages && is_claude_on_vertex(&endpoint.base) {
        body["anthropic_version"] = VERTEX_VERSION.into();
        body.as_object_mut().map(|fields| fields.shift_remove("model"));
    }
    if api == Api::Responses || !body["store"].is_null() {
        body["store"] = false.into();
    }
    if let Some(cap) = endpoint.operators_cap {
        lower_cap(api, endpoint, cap, body);
    }
    let lacks_usage = api == Api::Chat
        && endpoint.vendor != Vendor::Mistral
        && body["stream"] == true
        && body["stream_options"]["include_usage"] != true;
    if lacks_usage {
        body["stream_options"] = json!({ "include_usage": true });
    }
    lacks_usage
}

fn lower_cap(api: Api, endpoint: &Endpoint, cap: u64, body: &mut Value) {
    let mut given: Vec<_> = CAP_FIELDS.into_iter().filter(|name| !body[name].is_null()).collect();
    if given.is_empty() {
        given.push(match api {
            Api::Chat => chat::cap_field(endpoint),
            Api::Messages => "max_tokens",
            Api::Responses => "max_output_tokens",
        });
    }
    for name in given {
        body[name] = body[name].as_u64().filter(|own| (1..cap).contains(own)).unwrap_or(cap).into();
    }
    // The cap counts thinking too, and must be above its budget.
    if body["thinking"]["budget_tokens"].as_u64().is_some_and(|budget| budget >= cap) {
        body["thinking"] = match cap > BUDGET_TOKENS_MIN {
            true => json!({ "type": "enabled", "budget_tokens": (cap / 4 * 3).max(BUDGET_TOKENS_MIN) }),
            false => json!({ "type": "disabled" }),
        };
    }
}
