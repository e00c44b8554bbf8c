//! Prompts, their updates, and the ways that they end.

use rustix::process::Signal;

use super::*;
use crate::support::provider::{Api, Provider, Reply};

/// The signature of a PNG file, in base64.
const PNG: &str = "iVBORw0KGgo=";

#[test]
fn a_turn_streams_its_text_and_its_calls() {
    let edit = call("edit", json!({ "path": "a.md", "old": "one", "new": "```" }));
    let first = Reply::calls([write("a.md", "one"), edit, shell("cat a.md; exit 1")]).saying("Writing. ");
    let provider = Provider::replying([first, Reply::say("Done.").thinking("Hm.")]);
    let world = World::new().provider(&provider, Api::Messages);
    let (mut editor, session) = Editor::in_session(&world, &[]);
    editor.prompt(&session, "Go.");
    editor.stops("end_turn");

    assert_eq!([editor.chunks("agent_message"), editor.chunks("agent_thought")], ["Writing. Done.", "Hm."]);
    let announced: Vec<_> =
        editor.updates.iter().filter(|update| update["sessionUpdate"] == "tool_call").collect();
    let about = |index: usize| -> Vec<_> {
        editor
            .updates
            .iter()
            .filter(|update| update["toolCallId"] == announced[index]["toolCallId"])
            .collect()
    };
    let (edited, ran, path) = (about(1), about(2), world.workspace().join("a.md"));
    assert_eq!(
        [&edited[0]["kind"], &edited[1]["status"], &edited[2]["status"]],
        ["edit", "in_progress", "completed"]
    );
    assert_eq!(edited[0]["locations"], json!([{ "path": path }]));
    assert_eq!(
        edited[2]["content"],
        json!([{ "type": "diff", "path": path, "oldText": "one", "newText": "```" }])
    );
    assert_eq!([&ran[0]["title"], &ran[2]["status"]], ["shell cat a.md; exit 1", "failed"]);
    assert!(text(&ran[2]["content"][0]["content"]["text"]).starts_with("````\n```\n"), "{}", ran[2]);
    editor.hang_up().exits(0);
}

#[test]
fn a_reply_that_breaks_off_is_marked_and_given_again() {
    let provider = Provider::replying([Reply::say("Hal").then_break(), Reply::say("Whole.")]);
    let world = World::new().provider(&provider, Api::Chat);
    let (mut editor, session) = Editor::in_session(&world, &[]);
    editor.prompt(&session, "Go.");
    editor.stops("end_turn");
    assert_eq!(
        editor.chunks("agent_message"),
        "Hal\n\n(turnhost: That reply broke off, and starts over.)\n\nWhole."
    );
}

#[test]
fn links_files_and_images_reach_the_model_and_the_rest_is_refused() {
    let provider = Provider::replying([Reply::say("Seen.")]);
    let world = World::new().provider(&provider, Api::Messages);
    let (mut editor, session) = Editor::in_session(&world, &[]);
    let mut prompt =
        |blocks: Value| editor.call("session/prompt", json!({ "sessionId": session, "prompt": blocks }));
    assert_refused(&prompt(json!([])), "invalid_input", "the prompt is empty");
    assert_refused(
        &prompt(json!([{ "type": "audio", "data": "", "mimeType": "audio/wav" }])),
        "invalid_input",
        "leave",
    );
    assert_refused(
        &prompt(json!([{ "type": "image", "data": "!", "mimeType": "image/png" }])),
        "invalid_input",
        "base64",
    );
    prompt(json!([
        { "type": "text", "text": "Compare " },
        { "type": "resource_link", "name": "a b", "uri": "file:///work/a%20b" },
        { "type": "text", "text": " with " },
        { "type": "resource", "resource": { "uri": "file:///work/c", "text": "unsaved" } },
        { "type": "image", "data": PNG, "mimeType": "image/png" },
    ]));
    let said = "Compare /work/a b with /work/c\n\n<attachment from=\"/work/c\">\nunsaved\n</attachment>";
    assert_eq!(provider.last().user_texts(), [said]);
    assert_eq!(provider.last().images(), [format!("data:image/png;base64,{PNG}")]);
}

/// A world whose model starts a command that does not end, and the marker of that command's process.
fn sleeping(test: u8) -> (World, String) {
    let marker = format!("600.{test}{}", std::process::id());
    (World::new().script([calls([shell(&format!("sleep {marker}"))])]), marker)
}

#[test]
fn a_cancel_ends_the_tools_however_early_it_comes_and_the_session_goes_on() {
    let (world, marker) = sleeping(1);
    let (mut editor, session) = Editor::in_session(&world, &[]);
    editor.prompt(&session, "Go.");
    editor.cancel(&session);
    editor.stops("cancelled");

    editor.prompt(&session, "Again.");
    wait_until("the command began", || !processes_with(&marker).is_empty());
    editor.prompt(&session, "Meanwhile.");
    assert_refused(&editor.next(), "thread_busy", "is answering a prompt");
    assert_refused(&editor.load(&world, &session), "thread_busy", "is answering a prompt");
    editor.cancel(&session);
    editor.stops("cancelled");
    assert_eq!(editor.results("status").last(), Some(&"interrupted"));
    assert!(processes_with(&marker).is_empty());
}

#[test]
fn a_client_that_hangs_up_or_signals_leaves_nothing_running() {
    let (world, marker) = sleeping(2);
    for signal in [None, Some(Signal::TERM)] {
        let (mut editor, session) = Editor::in_session(&world, &[]);
        editor.prompt(&session, "Go.");
        editor.until_a_tool_runs();
        match signal {
            Some(signal) => {
                editor.agent.signal(signal);
                editor.agent.finish().exits(0)
            }
            None => editor.hang_up().exits(0),
        };
        assert!(processes_with(&marker).is_empty());
    }
    assert_eq!(statuses(&world), ["cancelled"; 2]);
}

#[test]
fn a_spent_budget_or_a_failure_ends_the_turn_and_not_the_session() {
    let replies = [
        Reply::calls([shell("true")]),
        Reply::error(401, "authentication_error", "bad key"),
        Reply::say("Hi."),
    ];
    let provider = Provider::replying(replies);
    let world = World::new().provider(&provider, Api::Chat);
    let (mut editor, session) = Editor::in_session(&world, &["--max-steps", "1"]);
    editor.prompt(&session, "One.");
    editor.stops("max_turn_requests");
    assert_has(&editor.chunks("agent_message"), "its budget is spent");
    editor.prompt(&session, "Two.");
    assert_refused(&editor.next(), "provider_auth", "bad key");
    editor.prompt(&session, "Three.");
    editor.stops("end_turn");
}

#[test]
fn bad_messages_get_errors_and_an_unwritable_stdout_is_a_failure() {
    let world = World::new();
    let mut editor = Editor::start(&world, &[]);
    writeln!(editor.input, "{{not json").unwrap();
    assert_eq!(editor.next()["error"]["code"], -32700);
    assert_eq!(editor.call("session/teleport", json!({}))["error"]["code"], -32601);
    assert_eq!(editor.call("session/new", json!({ "cwd": 7 }))["error"]["code"], -32602);
    editor.hang_up().exits(0);

    let mut shell = world.program("sh");
    let script = r#"echo '{"jsonrpc":"2.0","id":1,"method":"initialize","params":{"protocolVersion":1}}' | "$0" acp 1</dev/null"#;
    shell.args(["-c", script, env!("CARGO_BIN_EXE_turnhost")]);
    assert_has(&Live::start(shell).finish().exits(1).stderr, "Bad file descriptor");
}

#[test]
fn an_agent_program_is_one_call_and_what_it_prints_is_the_message() {
    let provider = Provider::replying([Reply::calls([shell("ls")]).saying("Looking.")]);
    let world = World::new().provider(&provider, Api::Chat).python_program("ask()\nprint('Done.', end='')");
    let (mut editor, session) = Editor::in_session(&world, &[]);
    editor.prompt(&session, "Go.");
    editor.stops("end_turn");
    assert_eq!([editor.chunks("agent_thought"), editor.chunks("agent_message")], ["Looking.", "Done."]);
    assert_eq!(editor.updates.iter().filter(|update| update["sessionUpdate"] == "tool_call").count(), 1);
}

#[test]
fn a_prompt_reports_its_own_tokens_and_the_sessions_cost() {
    let replies = [Reply::calls([shell("true")]).usage(1000, 10), Reply::say("One.").usage(2000, 20)];
    let provider = Provider::replying(replies.into_iter().chain([Reply::say("Two.").usage(4000, 40)]));
    let settings = "[providers.compat]\ncontext_tokens = 50000\nprices = { input = 1000, output = 0 }";
    let world = World::new().provider(&provider, Api::Chat).config(settings);
    let (mut editor, session) = Editor::in_session(&world, &[]);
    for expected in [[3000, 30, 3030], [4000, 40, 4040]] {
        editor.prompt(&session, "Go.");
        let usage = editor.next()["result"]["usage"].take();
        assert_eq!(
            json!([usage["inputTokens"], usage["outputTokens"], usage["totalTokens"]]),
            json!(expected)
        );
    }
    let updates = editor.updates.iter().filter(|update| update["sessionUpdate"] == "usage_update");
    let seen: Value = updates.map(|it| json!([it["used"], it["size"], it["cost"]["amount"]])).collect();
    assert_eq!(seen, json!([[1010, 50000, 1.0], [2020, 50000, 3.0], [4040, 50000, 7.0]]));

    let world = World::new().script([say("Done.")]);
    let (mut editor, session) = Editor::in_session(&world, &[]);
    editor.prompt(&session, "Go.");
    assert_eq!(editor.next()["result"], json!({ "stopReason": "end_turn" }));
}
