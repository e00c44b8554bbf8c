//! What the provider answers, whatever the API.

use std::sync::{
    Arc,
    atomic::{AtomicBool, Ordering},
};

use serde_json::{Value, json};

/// Holds replies back until the test opens it.
#[derive(Clone, Default)]
pub struct Gate(Arc<AtomicBool>);

impl Gate {
    pub fn open(&self) {
        self.0.store(true, Ordering::SeqCst);
    }

    pub(super) fn is_open(&self) -> bool {
        self.0.load(Ordering::SeqCst)
    }
}

#[derive(Clone, Default)]
pub struct Reply {
    pub(super) thought: String,
    pub(super) text: String,
    /// Each call's tool, and its arguments as text.
    pub(super) calls: Vec<(String, String)>,
    pub(super) truncated: bool,
    pub(super) usage: Option<(u64, u64)>,
    /// A status and a body, in place of a stream.
    pub(super) raw: Option<(u16, String)>,
    pub(super) headers: Vec<(String, String)>,
    pub(super) gate: Option<Gate>,
    pub(super) ending: Ending,
}

/// What follows the reply's content.
#[derive(Clone, Default, PartialEq)]
pub(super) enum Ending {
    #[default]
    Proper,
    Stall,
    /// The body ends, with no sign that the reply is whole.
    CutOff,
    /// The connection closes in the middle of the body.
    Broken,
    Error(Value),
}

impl Reply {
    pub fn say(text: &str) -> Self {
        Self { text: text.to_owned(), ..Self::default() }
    }

    /// Takes the calls of a script. Arguments that are a string are sent unparsed.
    pub fn calls(calls: impl IntoIterator<Item = Value>) -> Self {
        let plain = |value: &Value| value.as_str().map_or_else(|| value.to_string(), str::to_owned);
        let calls = calls.into_iter().map(|call| (plain(&call["tool"]), plain(&call["arguments"])));
        Self { calls: calls.collect(), ..Self::default() }
    }

    /// An HTTP error, with `kind` as its type and code.
    pub fn error(status: u16, kind: &str, message: &str) -> Self {
        Self::raw(status, &error(kind, message).to_string())
    }

    pub fn raw(status: u16, body: &str) -> Self {
        Self { raw: Some((status, body.to_owned())), ..Self::default() }
    }

    pub fn saying(self, text: &str) -> Self {
        Self { text: text.to_owned(), ..self }
    }

    /// Begins with reasoning, which the provider then demands back unchanged.
    pub fn thinking(self, thought: &str) -> Self {
        Self { thought: thought.to_owned(), ..self }
    }

    /// Ends at the output cap.
    pub fn truncated(self) -> Self {
        Self { truncated: true, ..self }
    }

    /// Reports these counts, with nothing cached, in place of the provider's own.
    pub fn usage(self, input_tokens: u64, output_tokens: u64) -> Self {
        Self { usage: Some((input_tokens, output_tokens)), ..self }
    }

    pub fn header(mut self, name: &str, value: &str) -> Self {
        self.headers.push((name.to_owned(), value.to_owned()));
        self
    }

    /// Sends nothing until `gate` opens.
    pub fn after(self, gate: &Gate) -> Self {
        Self { gate: Some(gate.clone()), ..self }
    }

    /// Sends its content, and then only pings until the client hangs up.
    pub fn then_stall(self) -> Self {
        Self { ending: Ending::Stall, ..self }
    }

    /// Sends its content, and ends the body with no finish reason.
    pub fn then_cut_off(self) -> Self {
        Self { ending: Ending::CutOff, ..self }
    }

    /// Sends its content, and closes the connection.
    pub fn then_break(self) -> Self {
        Self { ending: Ending::Broken, ..self }
    }

    /// Sends its content, and then an error inside the stream.
    pub fn then_error(self, kind: &str, message: &str) -> Self {
        Self { ending: Ending::Error(error(kind, message)), ..self }
    }
}

fn error(kind: &str, message: &str) -> Value {
    json!({ "type": "error", "error": { "type": kind, "code": kind, "message": message } })
}
