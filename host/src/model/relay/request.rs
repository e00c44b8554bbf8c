//! What of a program's request may reach the provider.
//!
//! The host's key can do more than have the run's model write a reply: it can choose another model, run the provider's
//! tools, and read what the account has stored. So only fields and tools that are known to be harmless pass.

use std::sync::Arc;

use hyper::HeaderMap;
use serde_json::{Map, Value, json};

use super::hosted;
use crate::{
    model::{
        access::{VERTEX_VERSION, is_claude_on_vertex},
        chat,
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
const REFUSED_FIELDS: &str = "background compaction container conversation data_sources mcp_servers plugins \
    previous_response_id prompt search_parameters thread web_search_options";
const CAP_FIELDS: [&str; 3] = ["max_tokens", "max_completion_tokens", "max_output_tokens"];
pub(super) const BETA_HEADER: &str = "anthropic-beta";
/// Claude's betas that change only the form of a request or of its reply. A date follows each name.
const BETAS: &str = "advanced-tool-use claude-code computer-use context-management effort \
    fine-grained-tool-streaming inline-tools interleaved-thinking mid-conversation-output-config \
    mid-conversation-system mid-conversation-system-clear-at mid-conversation-tool-changes \
    model-context-window-exceeded output-128k pdfs prompt-caching structured-outputs task-budgets \
    thinking-binding-controls thinking-display-updates thinking-token-count token-efficient-tools";
/// Parsed, a value takes up to 500 bytes, however short its text is.
const VALUES_MAX: usize = 1 << 18;
const LEFT_OUT_NAMED_MAX: usize = 16;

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
    /// The first of the fields and betas that the host does not know, and has left out.
    pub(crate) left_out: Vec<String>,
    pub(super) is_stream: bool,
    /// Whether the host asked for a stream's usage, and the program did not.
    pub(super) hides_usage: bool,
    /// The value of [`BETA_HEADER`], or nothing.
    pub(super) betas: String,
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
        let not_json =
            || "the request is not a JSON object; send one, in UTF-8 and with no compression".to_owned();
        str::from_utf8(body).map_err(|_| not_json())?;
        if has_too_many_values(body) {
            return Err(format!("the request is over its limit of {VALUES_MAX} JSON values; send less"));
        }
        let Ok(Value::Object(mut fields)) = reader::parse(body) else { return Err(not_json()) };
        let unknown_fields = keep_known_fields(api, &mut fields)?;
        let mut body = Value::Object(fields);
        check_fields(&body)?;
        let is_stream = body["stream"] == true;
        let hides_usage = endpoint.is_some_and(|endpoint| fit(api, endpoint, &mut body));
        let (betas, unknown_betas) =
            if api == Api::Messages { known_betas(headers) } else { Default::default() };
        let unknown_fields = unknown_fields.iter().map(|name| ("field", name.as_str()));
        let left_out = unknown_fields.chain(unknown_betas.into_iter().map(|name| ("beta", name)));
        let describe =
            |(kind, name): (&str, &str)| format!("the {kind} {:?}", format!("{:.64}", mask.text(name)));
        Ok(Self {
            route,
            body: mask.text(&body.to_string()).into(),
            left_out: left_out.take(LEFT_OUT_NAMED_MAX).map(describe).collect(),
            is_stream,
            hides_usage,
            betas: betas.join(","),
        })
    }
}

/// Returns the names of the others.
fn keep_known_fields(api: Api, fields: &mut Map<String, Value>) -> Result<Vec<String>, String> {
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
    hosted::check(body)
}

/// Splits the betas that `headers` ask for into those that pass and the others.
fn known_betas(headers: &HeaderMap) -> (Vec<&str>, Vec<&str>) {
    let values = headers.get_all(BETA_HEADER).into_iter().filter_map(|value| value.to_str().ok());
    let betas = values.flat_map(|value| value.split(',')).map(str::trim).filter(|beta| !beta.is_empty());
    betas.partition(|beta| has(BETAS, beta.trim_end_matches(|end: char| end == '-' || end.is_ascii_digit())))
}

/// Counts the commas and opening brackets outside strings, which is about the number of values.
fn has_too_many_values(json: &[u8]) -> bool {
    let (mut values, mut rest) = (0, json);
    while let Some((&byte, after)) = rest.split_first().filter(|_| values <= VALUES_MAX) {
        rest = after;
        values += usize::from(matches!(byte, b',' | b'[' | b'{'));
        let mut is_in_string = byte == b'"';
        while is_in_string && let Some(at) = memchr::memchr2(b'"', b'\\', rest) {
            is_in_string = rest[at] == b'\\';
            rest = rest.get(at + 1 + usize::from(is_in_string)..).unwrap_or_default();
        }
    }
    values > VALUES_MAX
}

fn has(names: &str, name: &str) -> bool {
    names.split(' ').any(|known| known == name)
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
    if let Some(cap) = endpoint.configured_cap {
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
