//! Real servers, as processes and over HTTP.

use std::{
    io::{BufRead, BufReader},
    process::{Command, Stdio},
    time::Duration,
};

use serde_json::{Value, json};
use turnhost_contracts::{ErrorCode, SandboxLevel, ToolStatus};

use super::*;
use crate::{
    http_client::test_server::{TestServer, answer},
    sandbox::tests::Scene,
    tool::{Effect, ToolOutput},
};

const PASSED: &str = "passed-0123456789";

struct Started {
    scene: Scene,
    servers: Servers,
}

impl Started {
    async fn new(settings: Value) -> Result<Self, Error> {
        let scene = Scene::new(SandboxLevel::Reduced);
        let workspace = scene.inside("");
        let path = format!("{}/bin:.:{}", workspace.display(), std::env::var("PATH").unwrap());
        let variables = [("PATH", &*path), ("PASSED", PASSED), ("KEPT", "kept")].into_iter().collect();
        let settings = serde_json::from_value(json!({ "s": settings })).unwrap();
        Ok(Self { servers: Servers::start(&settings, &variables, &workspace).await?, scene })
    }

    async fn call(&self, tool: &str, arguments: Value) -> ToolOutput {
        self.servers.tools[&format!("s__{tool}")].call(arguments, &self.scene.context).await
    }

    async fn json(&self, tool: &str) -> Value {
        serde_json::from_str(&self.call(tool, json!({})).await.text).unwrap()
    }
}

fn python(argument: &str) -> Value {
    let script = concat!(env!("CARGO_MANIFEST_DIR"), "/src/tool/mcp/test_server.py");
    json!({ "command": "python3", "args": [script, argument], "env_from": ["PASSED"], "env": { "GIVEN": "a b" } })
}

fn alive(pids: &Value) -> usize {
    let stat = |pid: &Value| std::fs::read_to_string(format!("/proc/{pid}/stat")).ok();
    pids.as_array().unwrap().iter().filter_map(stat).filter(|stat| !stat.contains(") Z")).count()
}

#[tokio::test]
async fn paged_tools_get_distinct_names_that_providers_take_and_always_ask() {
    for kind in ["legacy", "modern"] {
        let started = Started::new(python(kind)).await.unwrap();
        let tools: Vec<_> = started.servers.tools().iter().map(|tool| tool.definition()).collect();
        assert!(tools.len() == 9 && tools.is_sorted_by_key(|tool| &tool.spec.name));
        for tool in &tools {
            let name = &tool.spec.name;
            assert!(
                name.len() <= 64
                    && !name.contains('.')
                    && tool.effect == Effect::Outside
                    && !tool.replay_safe
            );
        }
        assert_eq!(started.json("a_b").await, "a_b");
        assert_eq!(started.json(&tools[1].spec.name["s__".len()..]).await, "a.b");
    }
}

#[tokio::test]
async fn a_server_gets_only_its_variables_and_starts_outside_the_workspace() {
    let started = Started::new(python("{workspace}")).await.unwrap();
    let (place, workspace) = (started.json("where").await, started.scene.inside("").display().to_string());
    assert_eq!((&place["cwd"], &place["args"]), (&json!("/"), &json!([workspace])));
    let env = place["env"].as_object().unwrap();
    assert_eq!((&env["PASSED"], &env["GIVEN"]), (&json!(PASSED), &json!("a b")));
    assert!(!env.contains_key("KEPT") && !env.contains_key("CARGO_MANIFEST_DIR"));
    assert!(
        env["PATH"]
            .as_str()
            .unwrap()
            .split(':')
            .all(|folder| folder != "." && !folder.starts_with(&workspace))
    );
}

#[tokio::test]
async fn results_keep_text_images_and_errors() {
    let mut started = Started::new(python("")).await.unwrap();
    let mixed = json!({ "result": { "isError": true, "content": [
        { "type": "text", "text": "\u{1b}[2mone\u{1b}[22m" },
        { "type": "image", "mimeType": "image/png", "data": "R0lGODlh" },
        { "type": "resource", "resource": { "uri": "a:b", "text": "two" } },
        { "type": "audio", "mimeType": "audio/wav", "data": "AAAA" },
    ] } });
    let output = started.call("reply", mixed.clone()).await;
    assert!(output.text.starts_with("one\ntwo\n[Left out audio/wav"), "{output:?}");
    assert_eq!((output.status, &*output.images[0].media_type), (ToolStatus::Error, "image/gif"));
    started.scene.context.images = false;
    assert_eq!(started.call("reply", mixed).await.images, []);

    let structured = json!({ "result": { "content": [], "structuredContent": { "a": 1 } } });
    assert_eq!(started.call("reply", structured).await, ToolOutput::ok(r#"{"a":1}"#));
    let output = started.call("reply", json!({ "error": { "code": -32602, "message": "bad idea" } })).await;
    assert!(output.status == ToolStatus::Error && output.text.contains("bad idea"), "{output:?}");
}

#[tokio::test]
async fn a_timeout_or_cancel_is_passed_on_to_the_server() {
    let mut settings = python("");
    settings["timeout"] = json!(0.2);
    let started = Started::new(settings).await.unwrap();
    assert_eq!(started.call("hang", json!({})).await.status, ToolStatus::TimedOut);
    while started.call("cancelled", json!({})).await.text != "1" {}

    let mut started = Started::new(python("")).await.unwrap();
    let cancel = async {
        started.json("cancelled").await;
        started.scene.context.cancel.cancel();
    };
    assert_eq!(
        tokio::join!(biased; started.call("hang", json!({})), cancel).0.status,
        ToolStatus::Interrupted
    );
    started.scene.context.cancel = Default::default();
    while started.json("cancelled").await != 1 {}
}

#[tokio::test]
async fn a_server_that_dies_is_quoted_and_leaves_nothing() {
    let started = Started::new(python("")).await.unwrap();
    let pids = started.json("spawn").await;
    for tool in ["die", "where"] {
        let output = started.call(tool, json!({})).await;
        assert!(
            output.status == ToolStatus::Error && output.text.contains("dying with [secret]"),
            "{output:?}"
        );
    }
    started.servers.stop().await;
    assert_eq!(alive(&pids), 0);
}

#[tokio::test]
async fn a_server_that_does_not_start_says_why() {
    let (unavailable, invalid) = (ErrorCode::ToolUnavailable, ErrorCode::InvalidSettings);
    for (settings, code, cause) in [
        (json!({ "command": "no-such-program" }), unavailable, "no-such-program"),
        (
            json!({ "command": "sh", "args": ["-c", "echo oops >&2; exit 3"] }),
            unavailable,
            "oops\n(it exited with status 3)",
        ),
        (json!({ "command": "sleep", "args": ["600"], "start_timeout": 0.1 }), unavailable, "start_timeout"),
        (json!({ "command": "sh", "env_from": ["UNSET"] }), invalid, "UNSET is not set"),
        (json!({ "command": "./server" }), invalid, "absolute path"),
        (json!({ "command": "sh", "url": "http://localhost" }), invalid, "either"),
    ] {
        let error = Started::new(settings).await.err().unwrap();
        assert!(error.code == code && error.message.contains(cause), "{error}");
    }
}

#[tokio::test]
async fn no_process_outlives_a_stop() {
    let started = Started::new(python("")).await.unwrap();
    let pids = started.json("spawn").await;
    assert_eq!(alive(&pids), 2);
    started.servers.stop().await;
    assert_eq!(alive(&pids), 0);
}

/// The test starts a copy of itself as the host to kill.
#[tokio::test]
async fn no_process_outlives_a_killed_host() {
    const ROLE: &str = "TEST_AS_MCP_HOST";
    if std::env::var_os(ROLE).is_some() {
        let Started { scene, servers } = Started::new(python("")).await.unwrap();
        let pids = servers.tools["s__spawn"].call(json!({}), &scene.context).await.text;
        drop(scene);
        eprintln!("{pids}");
        return std::future::pending().await;
    }
    let mut host = Command::new(std::env::current_exe().unwrap());
    host.args(["no_process_outlives_a_killed_host", "--nocapture"]).env(ROLE, "1");
    let mut host = host.stdout(Stdio::null()).stderr(Stdio::piped()).spawn().unwrap();
    let line = BufReader::new(host.stderr.take().unwrap()).lines().next().unwrap().unwrap();
    let pids: Value = serde_json::from_str(&line).unwrap();
    assert_eq!(alive(&pids), 2);
    host.kill().and_then(|()| host.wait()).unwrap();
    while alive(&pids) > 0 {
        tokio::time::sleep(Duration::from_millis(10)).await;
    }
}

#[tokio::test]
async fn an_http_server_gets_its_token_and_settings_never_show_one() {
    let server = TestServer::start(|request| {
        let message: Value = serde_json::from_slice(request.body()).unwrap_or_default();
        let result = match message["method"].as_str() {
            _ if request.headers().get("authorization").is_none() => return answer(401, &[], "who?"),
            Some("initialize") => json!({
                "protocolVersion": "2025-06-18",
                "capabilities": { "tools": {} },
                "serverInfo": { "name": "test", "version": "1" },
            }),
            Some("tools/list") => json!({ "tools": [{ "name": "id", "inputSchema": { "type": "object" } }] }),
            Some("tools/call") => json!({ "content": [{ "type": "text", "text": message["params"]["_meta"]["turnhost/call"] }] }),
            Some(_) => return answer(202, &[], ""),
            None => return answer(405, &[], ""),
        };
        let event = format!("data: {}\n\n", json!({ "jsonrpc": "2.0", "id": message["id"], "result": result }));
        answer(200, &[("content-type", "text/event-stream"), ("mcp-session-id", "one")], event)
    })
    .await;
    let url = server.url("/mcp?key=in-query");
    let settings = json!({ "url": url, "bearer_from": "PASSED", "headers": { "X-Key": "in-header" } });
    let started = Started::new(settings.clone()).await.unwrap();
    assert_eq!(started.call("id", json!({})).await, ToolOutput::ok(started.scene.context.id().as_str()));
    started.servers.stop().await;
    assert!(
        server
            .requests()
            .iter()
            .all(|request| request.headers()["authorization"] == format!("Bearer {PASSED}"))
    );

    let refused = Started::new(json!({ "url": url })).await.err().unwrap();
    assert!(refused.message.contains("401"), "{refused}");
    let settings: McpSettings = serde_json::from_value(settings).unwrap();
    assert!(!format!("{refused} {settings:?} {}", json!(settings)).contains("in-"));
}

#[tokio::test]
#[ignore = "needs the folder of mcp-server-everything and mcp-server-filesystem in TEST_MCP_BIN"]
async fn the_official_servers_work() {
    let folder = std::env::var("TEST_MCP_BIN").expect("set TEST_MCP_BIN");
    let everything =
        Started::new(json!({ "command": format!("{folder}/mcp-server-everything") })).await.unwrap();
    assert_eq!(everything.call("echo", json!({ "message": "hi" })).await, ToolOutput::ok("Echo: hi"));
    assert_eq!(everything.call("get-tiny-image", json!({})).await.images.len(), 1);
    everything.servers.stop().await;

    let files = json!({ "command": format!("{folder}/mcp-server-filesystem"), "args": ["{workspace}"] });
    let files = Started::new(files).await.unwrap();
    let path = files.scene.inside("note");
    assert_eq!(
        files.call("write_file", json!({ "path": path, "content": "hi" })).await.status,
        ToolStatus::Ok
    );
    assert_eq!(std::fs::read_to_string(path).unwrap(), "hi");
    files.servers.stop().await;
}
