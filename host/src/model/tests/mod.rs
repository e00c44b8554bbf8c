//! What the tests of models share.

mod failures;
mod fuzz;
mod habits;
mod opening;
mod outside;
mod requests;
mod schemas;
mod scripts;
mod streams;

use std::{collections::BTreeMap, sync::Arc};

use serde_json::{Value, json};
use turnhost_contracts::{
    Assistant, CallId, Error, Message, ThreadId, ToolCall, ToolResult, ToolSpec, ToolStatus,
};

use super::{
    Model, ModelError, ModelReply, ModelRequest, ModelSettings, RequestCache, VendorVariables,
    endpoint::Endpoint, failure::AttemptError, reader::ResponseReader,
};
use crate::secret::{Secret, Variables};

const KEY: &str = "sk-test-0123456789";
/// One provider for each API.
const PROVIDERS: [&str; 3] = ["compat", "anthropic", "openai"];

/// Calls `use_settings` with the `[providers]` tables in `config` and with these variables.
fn with_settings<T>(
    config: &str,
    variables: &[(&str, &str)],
    use_settings: impl FnOnce(&ModelSettings<'_>) -> T,
) -> T {
    let variables: Variables = variables.iter().copied().collect();
    let providers: BTreeMap<_, _> = toml::from_str(config).unwrap();
    let api_key: Option<Secret> = variables.secret("TURNHOST_API_KEY");
    use_settings(&ModelSettings {
        providers: &providers,
        models: &BTreeMap::new(),
        vendor_variables: VendorVariables::Honoured,
        base_url: variables.get("TURNHOST_BASE_URL"),
        api_key: api_key.as_ref(),
        context_tokens: None,
        variables: &variables,
    })
}

fn open(name: &str, config: &str, variables: &[(&str, &str)]) -> Result<Arc<dyn Model>, Error> {
    with_settings(config, variables, |settings| super::open(name, settings, &Arc::default()))
}

fn model_at(provider: &str, url: &str, table: &str) -> Arc<dyn Model> {
    let variables = [("TURNHOST_BASE_URL", url), ("TURNHOST_API_KEY", KEY)];
    open(&format!("{provider}/m"), &format!("[{provider}]\n{table}"), &variables).unwrap()
}

fn endpoint(provider: &str, model: &str, table: &str) -> Endpoint {
    let (config, variables) =
        (format!("[{provider}]\n{table}"), [("TURNHOST_BASE_URL", "http://localhost/v1")]);
    with_settings(&config, &variables, |settings| Endpoint::resolve(provider, model, settings)).unwrap()
}

fn sse(events: &[Value]) -> String {
    events.iter().map(|event| format!("data: {event}\n\n")).collect()
}

fn decode<'a>(
    endpoint: &Endpoint,
    chunks: impl IntoIterator<Item = &'a [u8]>,
) -> Result<ModelReply, ModelError> {
    let mut ignore = |_: super::Delta<'_>| {};
    let mut reader = ResponseReader::new(endpoint.api, &mut ignore);
    let pushed = chunks.into_iter().try_for_each(|chunk| reader.push(chunk));
    pushed
        .and_then(|()| reader.finish(endpoint, AttemptError::CutOff))
        .map_err(|failure| failure.classify(endpoint))
}

/// Decodes `body` whole and in chunks of several sizes, which must all agree.
fn read(provider: &str, body: &str) -> Result<ModelReply, ModelError> {
    let endpoint = endpoint(provider, "m", "");
    let whole = decode(&endpoint, [body.as_bytes()]);
    for size in [1, 2, 3, 7, 64] {
        let split = decode(&endpoint, body.as_bytes().chunks(size));
        assert_eq!(format!("{split:?}"), format!("{whole:?}"), "in chunks of {size}");
    }
    whole
}

fn calls(reply: &ModelReply) -> Vec<(&str, &str)> {
    reply.calls.iter().map(|call| (call.tool.as_str(), call.arguments.as_str())).collect()
}

/// Plays the run's part: keeps the messages and the cache between requests.
struct Conversation {
    system: String,
    tools: Vec<ToolSpec>,
    messages: Vec<Arc<Message>>,
    step: u32,
    rebased: std::ops::Range<usize>,
    last_masked: Option<usize>,
    cache: RequestCache,
}

impl Conversation {
    fn new(prompt: &str) -> Self {
        let schema = json!({ "type": "object", "properties": { "command": { "type": "string" } }, "required": ["command"] });
        Self {
            system: "You are a helpful assistant.".to_owned(),
            tools: vec![ToolSpec::new("shell", "Run a shell command", schema)],
            messages: vec![Arc::new(Message::user(prompt))],
            step: 0,
            rebased: 0..0,
            last_masked: None,
            cache: None,
        }
    }

    fn request(&mut self) -> ModelRequest<'_> {
        ModelRequest {
            system: &self.system,
            tools: &self.tools,
            messages: &self.messages,
            thread: ThreadId::from_random([7; 16]),
            step: self.step,
            summary: false,
            rebased: self.rebased.clone(),
            last_masked: self.last_masked,
            window: u64::MAX,
            is_from_loop: false,
            settings: crate::model::RequestSettings::NONE,
            cache: &mut self.cache,
        }
    }

    async fn ask(&mut self, model: &dyn Model) -> Result<ModelReply, ModelError> {
        model.complete(self.request(), &mut |_| {}).await
    }

    /// Stores `reply`, and gives each of its calls this result.
    fn settle(&mut self, reply: ModelReply, status: ToolStatus, output: &str) {
        let mut stored = Assistant::default();
        (stored.text, stored.reasoning, stored.provider_data) =
            (reply.text, reply.reasoning, reply.provider_data);
        for (number, call) in (self.messages.len() as u64..).zip(reply.calls) {
            let arguments = serde_json::from_str(&call.arguments).unwrap_or(json!({}));
            stored.calls.push(ToolCall::new(CallId::from_random(number), call.tool, arguments));
        }
        let results: Vec<_> = stored.calls.iter().map(|call| ToolResult::new(call, status, output)).collect();
        self.messages.push(Arc::new(Message::Assistant(stored)));
        self.messages.extend(results.into_iter().map(|result| Arc::new(Message::Tool(result))));
        self.step += 1;
    }
}
