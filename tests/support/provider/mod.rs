//! A model provider on loopback, which speaks all three APIs and refuses what a real one would.
//!
//! Dropping it fails the test if it has had to refuse a malformed request.

mod http;
mod limits;
mod reply;
mod request;
mod rules;
mod stream;

use std::{
    net::{SocketAddr, TcpListener, TcpStream},
    sync::{Arc, Mutex, MutexGuard},
    thread,
};

pub use limits::image_size;
pub use reply::{Gate, Reply};
pub use request::{Item, Request};

use serde_json::Value;

use super::{World, wait_until};

/// What a list of replies answers to any request for a summary.
pub const SUMMARY: &str = "The work is under way.";

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Api {
    Chat,
    Messages,
    Responses,
}

impl Api {
    pub const ALL: [Self; 3] = [Self::Chat, Self::Messages, Self::Responses];

    /// The preset that speaks this API.
    pub fn preset(self) -> &'static str {
        match self {
            Self::Chat => "compat",
            Self::Messages => "anthropic",
            Self::Responses => "openai",
        }
    }

    pub fn model(self) -> String {
        format!("{}/mock", self.preset())
    }
}

pub struct Provider {
    address: SocketAddr,
    state: Arc<Mutex<State>>,
}

type Documents = Box<dyn Fn(&str) -> Option<Value> + Send>;

struct State {
    documents: Documents,
    answer: Box<dyn FnMut(&Request) -> Reply + Send>,
    rules: rules::Rules,
    requests: Vec<Arc<Request>>,
    connections: usize,
    stalls: usize,
    hang_ups: usize,
    closed: bool,
}

impl Provider {
    /// Answers each valid request with what `answer` returns. It must not block: use [`Reply::after`].
    pub fn answering(answer: impl FnMut(&Request) -> Reply + Send + 'static) -> Self {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let state = State {
            documents: Box::new(|_| None),
            answer: Box::new(answer),
            rules: rules::Rules::default(),
            requests: Vec::new(),
            connections: 0,
            stalls: 0,
            hang_ups: 0,
            closed: false,
        };
        let provider = Self { address: listener.local_addr().unwrap(), state: Arc::new(Mutex::new(state)) };
        let state = provider.state.clone();
        thread::spawn(move || {
            for socket in listener.incoming().flatten().take_while(|_| !lock(&state).closed) {
                lock(&state).connections += 1;
                let state = state.clone();
                thread::spawn(move || http::serve(&socket, &state));
            }
        });
        provider
    }

    /// Gives one reply to each attempt, in order. A request for a summary gets [`SUMMARY`] and uses none.
    pub fn replying(replies: impl IntoIterator<Item = Reply>) -> Self {
        let mut replies = Vec::from_iter(replies).into_iter();
        Self::answering(move |request| {
            let next = if request.is_summary() { Some(Reply::say(SUMMARY)) } else { replies.next() };
            next.unwrap_or_else(|| Reply::error(400, "invalid_request_error", "the mock has no reply left"))
        })
    }

    /// Refuses requests of more than `tokens`, in each API's own words.
    pub fn window(self, tokens: u64) -> Self {
        lock(&self.state).rules.window = Some(tokens);
        self
    }

    /// Takes what other programs send: it leaves out the rules that only some providers have, about ids and schemas.
    pub fn lenient(self) -> Self {
        lock(&self.state).rules.is_lenient = true;
        self
    }

    /// Answers a path that is no API's with what `documents` returns, as a local server describes itself.
    pub fn serving(self, documents: impl Fn(&str) -> Option<Value> + Send + 'static) -> Self {
        lock(&self.state).documents = Box::new(documents);
        self
    }

    /// Refuses all reasoning that it has signed so far, as for another account's key.
    pub fn void_signatures(&self) {
        lock(&self.state).rules.void_signatures();
    }

    pub fn address(&self) -> SocketAddr {
        self.address
    }

    /// The base URL, which serves all three APIs.
    pub fn url(&self) -> String {
        format!("http://{}/v1", self.address)
    }

    /// Every request so far, including those that were refused.
    pub fn requests(&self) -> Vec<Arc<Request>> {
        lock(&self.state).requests.clone()
    }

    #[track_caller]
    pub fn last(&self) -> Arc<Request> {
        lock(&self.state).requests.last().cloned().expect("no request has come")
    }

    pub fn count(&self) -> usize {
        lock(&self.state).requests.len()
    }

    /// How many requests were over the window.
    pub fn overflows(&self) -> usize {
        lock(&self.state).rules.overflows
    }

    pub fn connections(&self) -> usize {
        lock(&self.state).connections
    }

    /// Why requests were refused as malformed. A test that takes them does not fail for them.
    pub fn take_refusals(&self) -> Vec<String> {
        std::mem::take(&mut lock(&self.state).rules.refusals)
    }

    #[track_caller]
    pub fn wait_for_requests(&self, count: usize) {
        wait_until(&format!("{count} requests came"), || self.count() >= count);
    }

    /// Waits until `count` replies have sent all that they will before they stall.
    #[track_caller]
    pub fn wait_for_stalls(&self, count: usize) {
        wait_until(&format!("{count} replies stalled"), || lock(&self.state).stalls >= count);
    }

    /// Waits until clients have hung up on `count` replies that were stalled or held back.
    #[track_caller]
    pub fn wait_for_hang_ups(&self, count: usize) {
        wait_until(&format!("{count} clients hung up"), || lock(&self.state).hang_ups >= count);
    }
}

impl Drop for Provider {
    fn drop(&mut self) {
        lock(&self.state).closed = true;
        // This wakes the listener.
        let _ = TcpStream::connect(self.address);
        let refusals = self.take_refusals();
        assert!(refusals.is_empty() || thread::panicking(), "the provider refused: {refusals:#?}");
    }
}

/// A closure that panics has reported its own failure.
fn lock(state: &Mutex<State>) -> MutexGuard<'_, State> {
    state.lock().unwrap_or_else(std::sync::PoisonError::into_inner)
}

impl World {
    /// Has `provider` be the model, over `api`.
    pub fn provider(self, provider: &Provider, api: Api) -> Self {
        self.env("TURNHOST_BASE_URL", provider.url()).env("TURNHOST_MODEL", api.model())
    }
}
