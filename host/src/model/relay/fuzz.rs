//! Fuzzes what passes between an agent program and its provider.

use std::sync::LazyLock;

use hyper::HeaderMap;
use serde_json::Value;

use super::{
    RelayRequest, Route,
    filter::{Filter, ends_a_line},
};
use crate::{
    fuzz::Parser,
    secret::{Mask, Secret},
};

pub(crate) const RELAYED_REQUESTS: Parser = Parser {
    seeds: &[
        br#"{"messages": [{"role": "user", "content": [{"image_url": {"url": "data:,"}}, "\ud800\""]}], "n": 1, "own": 1}"#,
        br#"{"tools": [{"name": "a", "input_schema": {}}, {"type": "bash_1"}], "tool_choice": {"type": "any"}, "mcp_servers": []}"#,
        br#"{"input": [{"type": "message", "tools": [{"type": "namespace", "tools": [{"type": "function"}]}]}], "stream": true}"#,
        br#"{"tools": [{"type": "web_search"}], "previous_response_id": null, "context_management": {"edits": []}}"#,
    ],
    check: requests,
};

/// What is sent has nothing that makes the provider act on its own, and would pass again as it is.
fn requests(bytes: &[u8]) {
    for path in ["chat/completions", "messages", "responses"] {
        let route = Route::of(path).unwrap();
        let admit = |body: &[u8]| RelayRequest::new(route, None, &HeaderMap::new(), body, &Mask::default());
        let Ok(request) = admit(bytes) else { continue };
        let sent: Value = serde_json::from_str(&request.body).unwrap();
        assert!(sent.get("mcp_servers").or(sent.get("previous_response_id")).is_none(), "{sent}");
        assert!(
            sent["tools"].as_array().into_iter().flatten().all(|tool| tool["type"] != "web_search"),
            "{sent}"
        );
        assert!(admit(request.body.as_bytes()).is_ok_and(|again| again.left_out.is_empty()), "{sent}");
    }
}

pub(crate) const RELAYED_RESPONSES: Parser = Parser {
    seeds: &[
        b"data: {\"choices\": [{\"delta\": {\"content\": \"sk-planted-0123456789\"}}]}\r\n\r\ndata: {\"usage\": {}}\n",
        b"event: a\ndata: {\"delta\": \"sk-planted-\"}\ndata: {\"delta\": {\"type\": \"a\", \"text\": [\"0123456789\"]}}\n",
        b"{\"error\": \"sk-planted-0123456789 is wrong\"}",
    ],
    check: responses,
};

/// The host's key never reaches the program.
fn responses(bytes: &[u8]) {
    const KEY: &str = "sk-planted-0123456789";
    static MASK: LazyLock<Mask> = LazyLock::new(|| Mask::new([&Secret::new(KEY)]));
    let (mut filter, mut passed) = (Filter::new(Mask::clone(&MASK), true), Vec::new());
    let mut pieces = bytes.split_inclusive(ends_a_line).flat_map(|line| line.chunks(7));
    if pieces.all(|piece| filter.push(piece, &mut passed).is_ok()) {
        _ = filter.end_line(&mut passed);
    }
    assert!(!str::from_utf8(&passed).unwrap().contains(KEY));
}
