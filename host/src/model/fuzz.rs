//! Fuzzes scripts, and what is looked for in a reply's text.

use serde_json::json;
use turnhost_contracts::ToolSpec;

pub(crate) use super::relay::fuzz::{RELAYED_REQUESTS, RELAYED_RESPONSES};
use super::{
    Delta, ModelReply,
    script::Script,
    text_calls,
    think_tags::{self, Splitter},
};
use crate::fuzz::Parser;

pub(crate) const SCRIPTS: Parser = Parser {
    seeds: &[
        br#"{"calls": [{"tool": "shell", "arguments": {"command": "ls {step}"}}], "repeat": 4294967295} {"text": "a"}"#,
        br#"[{"error": {"kind": "transient", "times": 1}, "usage": {"input_tokens": 1}, "delay_ms": 1}]"#,
    ],
    check: scripts,
};

fn scripts(bytes: &[u8]) {
    _ = Script::parse("script/own", bytes);
}

pub(crate) const THINK_TAGS: Parser = Parser {
    seeds: &[
        b" <think>a < b</think>\n[THINK]more[/THINK] The answer names <think>.",
        "◁think▷é◁/think▷ <seed:think>cut</seed:th".as_bytes(),
        b"No opening.</think>The answer has `</think>`.",
    ],
    check: thoughts,
};

/// The reasoning and the answer are the same wherever the text is split.
fn thoughts(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes).into_owned();
    think_tags::separate(&mut ModelReply::new(text.clone()), true);
    // A stream does not wait for a tag behind much more white space.
    if text.matches(char::is_whitespace).map(str::len).sum::<usize>() < 200 {
        let characters: Vec<&str> = text.split_inclusive(|_: char| true).collect();
        assert_eq!(sorted(&[text.as_str()]), sorted(&characters));
    }
}

fn sorted(pieces: &[&str]) -> (String, String) {
    let (mut reasoning, mut answer) = (String::new(), String::new());
    let mut sort = |delta: Delta<'_>| match delta {
        Delta::Reasoning(text) => reasoning.push_str(text),
        Delta::Text(text) => answer.push_str(text),
    };
    let mut splitter = Splitter::default();
    for piece in pieces {
        splitter.push(piece, &mut sort);
    }
    splitter.finish(&mut sort);
    (reasoning, answer)
}

pub(crate) const CALLS_IN_TEXT: Parser = Parser {
    seeds: &[
        br#"<tool_call>{"name": "shell", "arguments": {"command": "ls"}}</tool_call>"#,
        b"Like this:\n```json\n{\"tool_calls\": [{\"function\": {\"name\": \"shell\", \"args\": {}}}]}\n```",
        b"[shell(command=\"ls\")] or `<function=shell>`\nshell(command = 1)",
        "<｜tool▁calls▁begin｜>functions.shell [TOOL_CALLS]call:shell{".as_bytes(),
    ],
    check: calls_in_text,
};

/// Text never becomes a call, and is never changed.
fn calls_in_text(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes).into_owned();
    let tools = [ToolSpec::new("shell", "Runs a command.", json!({ "type": "object" }))];
    for is_summary in [false, true] {
        let mut reply = ModelReply::new(text.clone());
        text_calls::check(&mut reply, &tools, is_summary);
        assert!(reply.calls.is_empty() && reply.text == text);
    }
}
