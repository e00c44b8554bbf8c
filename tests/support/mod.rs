//! What the suites share.

mod checkers;
pub mod postgres;
mod process;
mod program;
pub mod provider;
mod puppet;
pub mod relay;
mod sandboxing;
mod server;
mod service;
mod stand_in;
mod terminal;
mod world;

pub use process::{Live, Ran, processes_with, wait_until};
pub use sandboxing::{LOGGING_SERVER, assert_serves, python};
use serde_json::{Value, json};
pub use server::{Client, Server, TOKEN};
pub use service::Service;
pub use stand_in::StandIn;
pub use terminal::Terminal;
pub use world::{World, cache, repository};

pub const LEVELS: [&str; 2] = ["full", "reduced"];

/// One tool call of a scripted reply.
pub fn call(tool: &str, arguments: Value) -> Value {
    json!({ "tool": tool, "arguments": arguments })
}

pub fn shell(command: &str) -> Value {
    call("shell", json!({ "command": command }))
}

pub fn write(path: &str, content: &str) -> Value {
    call("write", json!({ "path": path, "content": content }))
}

/// A scripted reply that proposes these calls.
pub fn calls(calls: impl IntoIterator<Item = Value>) -> Value {
    json!({ "calls": calls.into_iter().collect::<Vec<_>>() })
}

/// A scripted reply with only text.
pub fn say(text: &str) -> Value {
    json!({ "text": text })
}

pub fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_else(|| panic!("{value} is not text"))
}

pub fn json_lines(text: &str) -> Vec<Value> {
    text.lines()
        .map(|line| serde_json::from_str(line).unwrap_or_else(|error| panic!("{error}: {line}")))
        .collect()
}

/// Asserts that `haystack` contains `needle`, and shows both if not.
#[track_caller]
pub fn assert_has(haystack: &str, needle: &str) {
    assert!(haystack.contains(needle), "{needle:?} is not in:\n{haystack}");
}
