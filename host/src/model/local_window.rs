//! Asks a local server how large a window it gives a model. Some cut a longer prompt without a word.

use std::time::Duration;

use reqwest::{Client, RequestBuilder};
use serde_json::{Value, json};

use super::{draft::list, endpoint::Endpoint, presets::Vendor, remote::read_start};
use crate::http_client;

const ANSWER_TIMEOUT: Duration = Duration::from_secs(5);
/// llama.cpp's answer includes a chat template.
const ANSWER_BYTES_MAX: usize = 1024 * 1024;
/// A request of fewer bytes fits the 4,096 tokens that such servers begin with.
const LARGE_REQUEST_BYTES: usize = 10 * 1024;

/// Whether to ask before a request of `bytes`. Ollama is always asked, since no setting of ours changes its window.
pub(super) fn is_worth_asking(endpoint: &Endpoint, bytes: usize) -> bool {
    endpoint.vendor == Vendor::Ollama
        || (!endpoint.has_known_window
            && bytes >= LARGE_REQUEST_BYTES
            && http_client::is_local(&endpoint.url))
}

/// The window, if the server says.
pub(super) async fn ask(client: &Client, endpoint: &Endpoint) -> Option<u64> {
    let server = Server { client, endpoint };
    let window = match server.get("api/ps").await.filter(|loaded| loaded["models"].is_array()) {
        Some(loaded) => server.ollama(&loaded).await,
        None if endpoint.vendor == Vendor::Ollama => None,
        None => server.other().await,
    };
    window.filter(|tokens| *tokens > 0)
}

struct Server<'a> {
    client: &'a Client,
    endpoint: &'a Endpoint,
}

impl Server<'_> {
    /// Ollama settles the window when it loads the model.
    async fn ollama(&self, loaded: &Value) -> Option<u64> {
        let name = &self.endpoint.model;
        let is_ours = |model: &&Value| {
            let mut names = ["name", "model"].into_iter().filter_map(|key| model[key].as_str());
            names.any(|own| {
                [own, own.trim_end_matches(":latest")].iter().any(|it| it.eq_ignore_ascii_case(name))
            })
        };
        let window =
            |loaded: &Value| list(&loaded["models"]).iter().find(is_ours)?["context_length"].as_u64();
        if let Some(tokens) = window(loaded) {
            return Some(tokens);
        }
        // With no prompt, this only loads it.
        let load = self.client.post(self.url("api/generate"));
        let load = load.body(json!({ "model": name, "stream": false }).to_string());
        self.send(load, self.endpoint.first_token_timeout).await?;
        window(&self.get("api/ps").await?)
    }

    /// llama.cpp, or else LM Studio.
    async fn other(&self) -> Option<u64> {
        let properties = self.get("props").await.unwrap_or_default();
        if let Some(tokens) = properties["default_generation_settings"]["n_ctx"].as_u64() {
            return Some(tokens);
        }
        let models = self.get("api/v0/models").await?;
        list(&models["data"]).iter().find(|it| it["id"] == *self.endpoint.model)?["loaded_context_length"]
            .as_u64()
    }

    fn url(&self, path: &str) -> url::Url {
        let mut url = self.endpoint.base.clone();
        url.set_path(&format!(
            "{}/{path}",
            self.endpoint.base.path().trim_end_matches("/v1").trim_end_matches('/')
        ));
        url
    }

    async fn get(&self, path: &str) -> Option<Value> {
        self.send(self.client.get(self.url(path)), ANSWER_TIMEOUT).await
    }

    async fn send(&self, request: RequestBuilder, timeout: Duration) -> Option<Value> {
        let sent = request.headers(self.endpoint.headers.clone()).timeout(timeout).send().await;
        let mut response = sent.ok().filter(|response| response.status().is_success())?;
        serde_json::from_slice(&read_start(&mut response, ANSWER_BYTES_MAX).await).ok()
    }
}

/// The window that `counted` input tokens would fill exactly. A server that cuts a prompt counts what it kept.
pub(crate) fn filled_by(counted: u64) -> Option<u64> {
    const WINDOW_TOKENS_MIN: u64 = 2048;
    const SLACK_TOKENS: u64 = 8;
    let window = counted.saturating_sub(SLACK_TOKENS).checked_next_power_of_two()?;
    (window >= WINDOW_TOKENS_MIN && window.abs_diff(counted) <= SLACK_TOKENS).then_some(window)
}
