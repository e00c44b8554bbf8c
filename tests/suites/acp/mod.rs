//! `turnhost acp`: driven by the protocol's own messages, and by the official client and Harbor's.

mod clients;
mod permissions;
mod sessions;
mod turns;

use std::io::{PipeWriter, Write};

use serde_json::{Value, json};

use crate::support::*;

/// A client that speaks JSON-RPC to the binary, and keeps the updates that it is sent.
struct Editor {
    agent: Live,
    input: PipeWriter,
    requests: u64,
    updates: Vec<Value>,
}

impl Editor {
    fn start(world: &World, flags: &[&str]) -> Self {
        let ((stdin, input), mut command) =
            (std::io::pipe().unwrap(), world.command(&[&["acp"], flags].concat()));
        command.stdin(stdin);
        let mut editor = Self { agent: Live::start(command), input, requests: 0, updates: Vec::new() };
        assert_eq!(
            editor.call("initialize", json!({ "protocolVersion": 1 }))["result"]["protocolVersion"],
            1
        );
        editor
    }

    /// Starts one with a session in the world's workspace.
    fn in_session(world: &World, flags: &[&str]) -> (Self, String) {
        let mut editor = Self::start(world, flags);
        let session = editor.open(world, json!([]));
        (editor, session)
    }

    fn send(&mut self, mut message: Value) {
        message["jsonrpc"] = "2.0".into();
        writeln!(self.input, "{message}").unwrap();
    }

    fn request(&mut self, method: &str, params: Value) {
        self.requests += 1;
        self.send(json!({ "id": self.requests, "method": method, "params": params }));
    }

    /// Reads up to the next message that is wanted.
    fn until(&mut self, is_wanted: impl Fn(&Value) -> bool) -> Value {
        loop {
            let message = json_lines(&self.agent.line().expect("the agent has gone")).remove(0);
            if message["method"] == "session/update" {
                self.updates.push(message["params"]["update"].clone());
            }
            if is_wanted(&message) {
                return message;
            }
        }
    }

    /// The next response, or request of the agent's.
    fn next(&mut self) -> Value {
        self.until(|message| message.get("id").is_some())
    }

    fn until_a_tool_runs(&mut self) {
        self.until(|message| message["params"]["update"]["status"] == "in_progress");
    }

    fn call(&mut self, method: &str, params: Value) -> Value {
        self.request(method, params);
        self.next()
    }

    #[track_caller]
    fn open(&mut self, world: &World, servers: Value) -> String {
        let response = self.call("session/new", json!({ "cwd": world.workspace(), "mcpServers": servers }));
        response["result"]["sessionId"].as_str().unwrap_or_else(|| panic!("{response}")).to_owned()
    }

    fn load(&mut self, world: &World, session: &str) -> Value {
        self.call("session/load", json!({ "sessionId": session, "cwd": world.workspace(), "mcpServers": [] }))
    }

    fn prompt(&mut self, session: &str, words: &str) {
        self.request(
            "session/prompt",
            json!({ "sessionId": session, "prompt": [{ "type": "text", "text": words }] }),
        );
    }

    fn cancel(&mut self, session: &str) {
        self.send(json!({ "method": "session/cancel", "params": { "sessionId": session } }));
    }

    #[track_caller]
    fn stops(&mut self, reason: &str) {
        let response = self.next();
        assert_eq!(response["result"]["stopReason"], reason, "{response}");
    }

    /// Waits for a permission request, chooses this option, and gives the call that it was about.
    #[track_caller]
    fn choose(&mut self, option: &str) -> Value {
        let mut request = self.next();
        assert_eq!(request["method"], "session/request_permission", "{request}");
        self.send(json!({ "id": request["id"], "result": { "outcome": { "outcome": "selected", "optionId": option } } }));
        request["params"]["toolCall"].take()
    }

    /// The text of all chunks of this kind, such as `agent_message`.
    fn chunks(&self, kind: &str) -> String {
        let chunks = self.updates.iter().filter(|update| update["sessionUpdate"] == format!("{kind}_chunk"));
        chunks.map(|chunk| text(&chunk["content"]["text"])).collect()
    }

    /// One field of each call's result.
    fn results(&self, field: &str) -> Vec<&str> {
        self.updates.iter().filter_map(|update| update["rawOutput"][field].as_str()).collect()
    }

    fn hang_up(self) -> Ran {
        drop(self.input);
        self.agent.finish()
    }
}

#[track_caller]
fn assert_refused(response: &Value, code: &str, words: &str) {
    assert_eq!(response["error"]["data"]["code"], code, "{response}");
    assert_has(text(&response["error"]["message"]), words);
}

/// The status of each run, oldest first.
fn statuses(world: &World) -> Vec<String> {
    world.cli(&["runs", "--json"]).events().iter().rev().map(|run| text(&run["status"]).to_owned()).collect()
}
