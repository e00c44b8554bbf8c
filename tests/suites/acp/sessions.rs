//! Opening and loading sessions, with their models and MCP servers.

use super::*;
use crate::support::provider::{Api, Provider, Reply};

#[test]
fn a_later_process_replays_a_session_and_goes_on_even_after_a_crash() {
    let replies = [Reply::calls([shell("echo hi")]), Reply::say("One."), Reply::calls([shell("sleep 600")])];
    let provider = Provider::replying(replies.into_iter().chain([Reply::say("Three."), Reply::say("New.")]));
    let world = World::new().provider(&provider, Api::Chat);
    let (mut editor, session) = Editor::in_session(&world, &[]);
    let unused = editor.open(&world, json!([]));
    editor.prompt(&session, "First.");
    editor.stops("end_turn");
    editor.prompt(&session, "Second.");
    editor.until_a_tool_runs();
    editor.agent.crash();

    let mut editor = Editor::start(&world, &[]);
    assert!(editor.load(&world, &session)["result"].is_object());
    assert_eq!([editor.chunks("user_message"), editor.chunks("agent_message")], ["First.Second.", "One."]);
    assert_eq!(editor.results("output"), ["hi\n"]);
    editor.prompt(&session, "Third.");
    editor.stops("end_turn");
    assert_eq!(provider.last().user_texts(), ["First.", "Second.", "Third."]);

    editor.load(&world, &unused);
    editor.prompt(&unused, "Alone.");
    editor.stops("end_turn");
    assert_eq!(provider.last().user_texts(), ["Alone."]);
}

#[test]
fn a_session_is_refused_what_a_run_would_be() {
    let world = World::new();
    let mut editor = Editor::start(&world, &[]);
    let mut open =
        |cwd: Value, servers| editor.call("session/new", json!({ "cwd": cwd, "mcpServers": servers }));
    assert_refused(&open(".".into(), json!([])), "invalid_input", "absolute");
    assert_refused(&open(json!(world.path("")), json!([])), "invalid_input", "forge approvals");
    let relative = json!([{ "name": "local", "command": "./server", "args": [], "env": [] }]);
    assert_refused(&open(json!(world.workspace()), relative), "invalid_settings", "absolute path");

    for stranger in ["", "nonsense", "00000000-0000-4000-8000-000000000000"] {
        assert_refused(&editor.load(&world, stranger), "not_found", "has no session");
        editor.cancel(stranger);
        editor.prompt(stranger, "Go.");
        assert_refused(&editor.next(), "not_found", "is not open");
    }
}

#[test]
fn the_client_can_choose_the_model_and_is_told_of_a_scripted_one() {
    let world = World::new();
    let (mut editor, session) = Editor::in_session(&world, &[]);
    editor.prompt(&session, "Go.");
    assert_refused(&editor.next(), "invalid_settings", "no model is set");
    let mut choose = |name| {
        editor.call(
            "session/set_config_option",
            json!({ "sessionId": session, "configId": "model", "value": name }),
        )
    };
    assert_refused(&choose("opnai/x"), "invalid_settings", "did you mean");
    assert_eq!(
        choose("script/demo")["result"]["configOptions"][0]["options"][0]["name"],
        "script/demo (scripted)"
    );
    editor.prompt(&session, "Go.");
    editor.stops("end_turn");
    assert_has(&world.read("sum.sh"), "-le 10");
}

#[test]
fn the_clients_mcp_servers_serve_its_session_alone_and_ask_first() {
    let world = World::new().script([calls([call("My-Tools__where", json!({}))]), say("Done.")]);
    let server = json!({
        "name": "My Tools",
        "command": "python3",
        "args": [repository().join("host/src/tool/mcp/test_server.py"), "from-${the_client}"],
        "env": [{ "name": "COLOUR", "value": "teal" }, { "name": "API_TOKEN", "value": "token-0123456789" }],
    });
    let (mut editor, plain) = Editor::in_session(&world, &[]);
    let session = editor.open(&world, json!([server]));
    editor.prompt(&session, "Go.");
    assert_eq!(editor.choose("allow_once")["title"], "My-Tools__where");
    editor.stops("end_turn");
    ["from-${the_client}", "teal", "API_TOKEN"]
        .iter()
        .for_each(|words| assert_has(editor.results("output")[0], words));
    assert!(world.files_with("token-0123456789").is_empty());

    editor.prompt(&plain, "Go.");
    editor.stops("end_turn");
    assert_eq!(editor.results("status"), ["ok", "invalid"]);
}

#[test]
fn an_http_server_of_the_clients_gets_its_headers() {
    let (listener, world) =
        (std::net::TcpListener::bind("127.0.0.1:0").unwrap(), World::new().script([say("Done.")]));
    let url = format!("http://{}/mcp", listener.local_addr().unwrap());
    let server = json!({ "type": "http", "name": "web", "url": url, "headers": [{ "name": "X-Team", "value": "blue" }] });
    let mut editor = Editor::start(&world, &[]);
    let session = editor.open(&world, json!([server]));
    editor.prompt(&session, "Go.");
    let lines = std::io::BufRead::lines(std::io::BufReader::new(listener.accept().unwrap().0));
    assert!(lines.map(Result::unwrap).take_while(|line| !line.is_empty()).any(|line| line == "x-team: blue"));
    drop(listener);
    assert_refused(&editor.next(), "tool_unavailable", "web");
}
