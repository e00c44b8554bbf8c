//! Real models' facts, habits and failures, through the binary and against the mock provider.

mod addresses;
mod catalogue;
mod claude;
mod failures;
mod habits;
mod images;
mod schemas;
mod windows;

pub use schemas::run_with_tool;
use serde_json::{Value, json};

use crate::support::{provider::*, *};

/// A stream of these Chat Completions chunks.
fn chunks(events: impl IntoIterator<Item = Value>) -> Reply {
    let body: String = events.into_iter().map(|event| format!("data: {event}\n\n")).collect();
    Reply::raw(200, &(body + "data: [DONE]\n\n"))
}

fn ending(text: &str, reason: &str) -> Reply {
    chunks([json!({ "choices": [{ "delta": { "content": text }, "finish_reason": reason }] })])
}

fn warnings(ran: &Ran) -> String {
    ran.warnings().join("\n")
}

/// The code and the message of a run that failed.
#[track_caller]
fn failure(ran: Ran) -> [String; 2] {
    let error = ran.exits(1).stopped()["error"].take();
    ["code", "message"].map(|field| text(&error[field]).to_owned())
}
