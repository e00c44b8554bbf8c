//! What the model address serves, and what it keeps from the program and from the provider.

use serde_json::json;

use super::*;
use crate::support::provider::Reply;

const EACH_FORM: &str = "
for url in CHAT, MESSAGES, RESPONSES:
    for stream in False, True:
        print(ask(url, stream=stream))
";

#[test]
fn each_api_is_served_streaming_or_not_with_the_hosts_key_and_the_runs_model() {
    for api in Api::ALL {
        let provider = Provider::answering(|_| Reply::calls([shell("ls")]).saying("Hm").usage(100, 7));
        let world = served_by(&provider, api).python_program(&format!("{EACH_FORM}\nprint(os.environ)"));
        let ran = world.run(&[]).exits(0);
        assert_eq!(used(&ran.stopped()), [600, 42, 6]);
        for (line, index) in reply(&ran).lines().zip(0..6) {
            assert!(line.starts_with("200 ") && line.contains("shell"), "{line}");
            assert_eq!(line.contains("data: "), index % 2 == 1, "{line}");
        }
        for completed in ran.all("model.completed") {
            assert_eq!(
                (text(&completed["text"]), &completed["calls"][0]["arguments"]),
                ("Hm", &json!({"command": "ls"}))
            );
        }
        let requests = provider.requests();
        assert_eq!(Vec::from_iter(requests.iter().step_by(2).map(|request| request.api)), Api::ALL);
        for request in requests {
            let headers = format!("{:?}", request.headers);
            assert!(
                headers.contains(KEY)
                    && !headers.contains("placeholder")
                    && !headers.contains("the-programs")
            );
            assert_eq!(request.model, "mock");
        }
        assert_eq!(bodies(&world.journal(&ran.id())), received(&provider));
        assert_has(&reply(&ran), "'ANTHROPIC_API_KEY': 'turnhost-placeholder'");
        assert!(!ran.stdout.contains("[secret]") && world.files_with(KEY).is_empty());
    }
}

#[test]
fn a_script_answers_in_each_api() {
    let replies = [
        json!({"text": "Reply {step}", "calls": [shell("ls")], "repeat": 6, "usage": {"input_tokens": 9, "output_tokens": 2}}),
    ];
    let world = World::new().script(replies).python_program(&format!("{EACH_FORM}\nprint(ask())"));
    let ran = world.run(&[]).exits(0);
    assert_eq!(used(&ran.stopped()), [54, 12, 6]);
    let reply = reply(&ran);
    reply.lines().zip(0..6).for_each(|(line, step)| assert_has(line, &format!("Reply {step}")));
    assert!(reply.lines().last().is_some_and(|line| line.starts_with("400") && line.contains("has run out")));
}

#[test]
fn a_streams_usage_is_counted_and_shown_only_to_a_program_that_asked_for_it() {
    let provider = Provider::answering(|_| Reply::say("Hi").usage(100, 7));
    let program =
        "for wanted in False, True: print(ask(stream=True, stream_options={'include_usage': wanted}))";
    let ran = served_by(&provider, Api::Chat).python_program(program).run(&[]).exits(0);
    assert!(
        provider.requests().iter().all(|request| request.json()["stream_options"]["include_usage"] == true)
    );
    assert_eq!(Vec::from_iter(reply(&ran).lines().map(|line| line.contains("prompt_tokens"))), [false, true]);
    assert_eq!(used(&ran.stopped()), [200, 14, 2]);
}

#[test]
fn what_would_run_or_be_fetched_at_the_provider_is_refused_before_it_is_sent() {
    let provider = Provider::answering(|_| Reply::say("Hi"));
    let part = |part| json!([{"role": "user", "content": [part]}]);
    let address = format!("{}/picture.png", provider.url());
    let added =
        |tool| json!({"type": "tool_addition", "tool": {"type": "tool_definition", "definition": tool}});
    let cases = [
        ("MESSAGES", json!({"messages": part(added(json!({"type": "web_fetch_20250910"})))}), "web_fetch"),
        (
            "MESSAGES",
            json!({"messages": part(json!({"type": "compaction", "tool_changes": [added(json!({"type": "advisor_20260301"}))]}))}),
            "advisor",
        ),
        (
            "MESSAGES",
            json!({"context_management": {"edits": [{"type": "compact_20260112"}]}}),
            "compact_2026",
        ),
        ("MESSAGES", json!({"thread": {"type": "continue"}}), "`thread`"),
        ("RESPONSES", json!({"tool_choice": {"type": "image_generation"}}), "image_generation"),
        ("CHAT", json!({"tools": [{"type": "function", "google_search": {}}]}), "google_search"),
        ("CHAT", json!({"tools": [{"input_schema": {}, "url_context": {}}]}), "url_context"),
        ("CHAT", json!({"messages": [{"role": "assistant", "audio": {"id": "audio_1"}}]}), "has stored"),
        ("CHAT", json!({"messages": part(json!({"file_data": {"file_uri": address}}))}), "an address"),
        ("RESPONSES", json!({"tools": [{"type": "web_search"}]}), "web_search"),
        ("RESPONSES", json!({"tools": [{"type": "namespace", "tools": [{"type": "mcp"}]}]}), "mcp"),
        (
            "RESPONSES",
            json!({"tools": [{"type": "shell", "environment": {"type": "container_auto"}}]}),
            "shell",
        ),
        (
            "RESPONSES",
            json!({"input": [{"type": "additional_tools", "tools": [{"type": "file_search"}]}]}),
            "file_search",
        ),
        ("RESPONSES", json!({"previous_response_id": "resp_1"}), "previous_response_id"),
        ("RESPONSES", json!({"input": [{"id": "msg_1"}]}), "has stored"),
        (
            "RESPONSES",
            json!({"input": part(json!({"type": "input_file", "file_id": "file-1"}))}),
            "has stored",
        ),
        ("MESSAGES", json!({"tools": [{"type": "code_execution_20250825", "name": "x"}]}), "code_execution"),
        ("MESSAGES", json!({"mcp_servers": [{"url": address}]}), "mcp_servers"),
        (
            "MESSAGES",
            json!({"messages": part(json!({"source": {"type": "url", "url": address}}))}),
            "an address",
        ),
        ("CHAT", json!({"messages": part(json!({"image_url": {"url": address}}))}), "an address"),
        ("CHAT", json!({"tools": [{"google_search": {}}]}), "google_search"),
        ("CHAT", json!({"web_search_options": {}}), "web_search_options"),
        ("CHAT", json!({"n": 8}), "one choice"),
    ];
    let lines = cases
        .iter()
        .map(|(url, fields, _)| format!("print(ask({url}, **json.loads({:?})))\n", fields.to_string()));
    let rest = "
for body in b'', b'[]', b'{', b'[' * 100000: print(send(CHAT, body).status)
for path in '/models', '/files', '/responses/resp_1', '/responses/../files', '/messages/batches':
    print(send(os.environ['OPENAI_BASE_URL'] + path, b'{}').status)
";
    let world = served_by(&provider, Api::Chat).python_program(&(lines.collect::<String>() + rest));
    let ran = world.run(&[]).exits(0);
    let (reply, reasons) = (reply(&ran), ran.each("program.refused", "reason"));
    for (((_, _, cause), line), reason) in cases.iter().zip(reply.lines()).zip(&reasons) {
        assert!(
            line.starts_with("400 ") && line.contains(cause) && reason.contains(cause),
            "{cause}: {line}"
        );
    }
    assert_eq!(
        Vec::from_iter(reply.lines().skip(cases.len())),
        [["400"; 4].as_slice(), &["404"; 5]].concat()
    );
    assert_eq!((reasons.len(), provider.connections()), (cases.len() + 4, 0));
}

#[test]
fn the_host_decides_the_cap_and_leaves_out_fields_that_it_does_not_know() {
    let provider = Provider::answering(|_| Reply::say("Hi")).lenient();
    let program = "
ask(models=['another'], max_tokens=9000, seed=1, store=True)
ask(models=['another'], max_tokens=50)
ask(RESPONSES, tools=[{'type': 'custom', 'name': 'patch'}, {'type': 'local_shell'}])
ask(MESSAGES, max_tokens=9000, thinking={'type': 'enabled', 'budget_tokens': 8000}, tools=[{'type': 'bash_20250124'}])
";
    let world = served_by(&provider, Api::Chat).config("[providers.compat]\nmax_output_tokens = 2000");
    let ran = world.python_program(program).run(&[]).exits(0);
    let sent: Vec<_> = provider.requests().iter().map(|request| request.json()).collect();
    let messages = json!([{"role": "user", "content": "Hello"}]);
    assert_eq!(
        sent[0],
        json!({"model": "mock", "messages": messages, "max_tokens": 2000, "seed": 1, "store": false})
    );
    assert_eq!((&sent[1]["max_tokens"], &sent[2]["max_output_tokens"]), (&json!(50), &json!(2000)));
    assert_eq!((&sent[3]["max_tokens"], &sent[3]["thinking"]["budget_tokens"]), (&json!(2000), &json!(1500)));
    assert_eq!(ran.warnings().iter().filter(|warning| warning.contains("\"models\" is left out")).count(), 1);
}

#[test]
fn a_key_that_the_provider_says_back_reaches_no_program() {
    let provider = Provider::replying([
        Reply::error(400, "invalid_request_error", &format!("Bad: {KEY}"))
            .header("retry-after", "7")
            .header("openai-organization", "acme"),
        Reply::say(KEY),
        // The mock streams everything in two halves.
        Reply::say(KEY),
        Reply::calls([shell(KEY)]),
    ]);
    let program = "
with open('seen', 'wb') as seen:
    for stream in False, False, True, True:
        response = begin(stream=stream)
        seen.write(bytes(response.headers))
        try: seen.writelines(response)
        except Exception: pass
";
    let world = served_by(&provider, Api::Chat).python_program(program);
    let ran = world.run(&[]).exits(0);
    let seen = world.read("seen");
    assert_eq!(seen.matches("[secret]").count(), 2, "{seen}");
    assert!(
        seen.contains("retry-after: 7") && !seen.contains("acme") && !seen.contains(&KEY[KEY.len() - 6..]),
        "{seen}"
    );
    assert_eq!(ran.warnings().iter().filter(|warning| warning.contains("host's secrets")).count(), 2);
    assert!(!ran.stdout.contains(KEY) && world.files_with(KEY).is_empty());
}

#[test]
fn a_program_that_gives_up_on_its_provider_fails_the_run_with_the_providers_error() {
    let provider = Provider::answering(|_| Reply::error(401, "invalid_api_key", "Wrong key"));
    let ran = served_by(&provider, Api::Chat).python_program("exit(ask())").run(&[]).exits(1);
    assert_eq!(ran.stopped()["error"]["code"], "provider_auth");
    assert_has(&error(&ran), "401 {");

    let endless = served_by(&provider, Api::Chat).python_program("while True: ask()").run(&[]).exits(1);
    assert_has(&error(&endless), "64 requests of the program failed in a row");
    assert!(provider.count() < 70 && endless.stopped()["steps"] == 0);
}

/// Three conversations at once: one that grows and moves its cache marker, one that drops its oldest messages, and one
/// that is a single string.
#[test]
fn the_journal_has_every_request_and_grows_in_proportion_to_what_is_new() {
    const PROGRAM: &str = "
import random, sys
said = [[], [], []]
for step in range(int(sys.stdin.read())):
    for texts in said: texts.append('é' + random.randbytes(500).hex())
    marked = [{'role': 'user', 'content': text} for text in said[0]]
    marked[-1]['cache_control'] = {'type': 'ephemeral'}
    for messages in marked, [{'role': 'user', 'content': text} for text in said[1][-20:]], [{'role': 'user', 'content': ' '.join(said[2])}]:
        ask(messages=messages)
";
    let receipt_bytes = |steps: usize| {
        let provider = Provider::answering(|_| Reply::say("Hi"));
        let world = served_by(&provider, Api::Chat).python_program(PROGRAM);
        let ran = world.cli(&["run", "--json", &steps.to_string()]).exits(0);
        assert!(provider.count() == 3 * steps && bodies(&world.journal(&ran.id())) == received(&provider));
        world.cli(&["export", &ran.id(), "--format", "receipt"]).exits(0).stdout.len()
    };
    let (short, long) = (receipt_bytes(10), receipt_bytes(40));
    assert!(long < short * 9 / 2 && long < 4 * 120 * 1000, "{short} bytes, and then {long}");
}

#[test]
fn a_call_to_a_custom_tool_is_recorded_with_its_text() {
    let item = json!({"type": "custom_tool_call", "call_id": "a", "name": "apply_patch", "input": "*** Begin Patch"});
    let provider =
        Provider::replying([Reply::raw(200, &json!({"status": "completed", "output": [item]}).to_string())]);
    let ran = served_by(&provider, Api::Responses).python_program("ask(RESPONSES)").run(&[]).exits(0);
    let call = &ran.all("model.completed")[0]["calls"][0];
    assert_eq!(
        (text(&call["tool"]), &call["arguments"]),
        ("apply_patch", &json!({"input": "*** Begin Patch"}))
    );
}

#[test]
fn a_request_over_the_limit_is_refused_and_the_program_is_told() {
    let provider = Provider::replying([]);
    let world = served_by(&provider, Api::Chat).python_program("print(ask(user='x' * (40 << 20)))");
    let reply = reply(&world.run(&[]).exits(0));
    assert!(reply.starts_with("413 ") && reply.contains("30 MiB") && provider.connections() == 0, "{reply}");
}

#[test]
fn a_conversation_can_add_the_programs_own_tools_and_only_known_betas_pass() {
    let provider = Provider::answering(|_| Reply::say("Hi")).lenient();
    let program = "
own = {'name': 'find', 'input_schema': {'properties': {'tools': {}, 'definition': {}}}}
added = {'type': 'tool_addition', 'tool': {'type': 'tool_definition', 'definition': own}}
called = {'type': 'tool_use', 'id': 'a', 'name': 'find', 'input': {'tools': 'any', 'definition': 1}}
body = {
    'messages': [{'role': 'user', 'content': [added]}, {'role': 'assistant', 'content': [called]}],
    'tool_choice': {'type': 'auto'},
    'context_management': {'edits': [{'type': 'clear_thinking_20251015'}]},
}
betas = 'inline-tools-2026-09-15, code-execution-2025-05-22,interleaved-thinking-2025-05-14,context-1m-2025-08-07'
urllib.request.urlopen(urllib.request.Request(MESSAGES, json.dumps(body).encode(), {'anthropic-beta': betas})).read()
";
    let ran = served_by(&provider, Api::Messages).python_program(program).run(&[]).exits(0);
    assert_eq!(
        provider.last().headers["anthropic-beta"],
        "inline-tools-2026-09-15,interleaved-thinking-2025-05-14"
    );
    assert_has(&ran.warnings().join("\n"), "the beta \"code-execution-2025-05-22\" is left out");
}

#[test]
fn a_request_that_would_be_far_larger_once_parsed_is_refused() {
    let provider = Provider::answering(|_| Reply::say("Hi"));
    let program = r#"print(ask(metadata=[0] * 300000))
print(ask(user='\\",[{' * 300000))"#;
    let reply = reply(&served_by(&provider, Api::Chat).python_program(program).run(&[]).exits(0));
    let (refused, served) = reply.split_once('\n').unwrap();
    assert!(refused.starts_with("400 ") && refused.contains("262144 JSON values"), "{reply}");
    assert!(served.starts_with("200 ") && provider.count() == 1, "{reply}");
}

/// The host asks for a body with `100 Continue` only when it has room for it.
#[test]
fn large_requests_wait_unread_until_the_host_has_room() {
    let program = r"
import select, socket, urllib.parse
url = urllib.parse.urlsplit(CHAT)
def announce():
    connection = socket.create_connection((url.hostname, url.port))
    connection.sendall(f'POST {url.path} HTTP/1.1\r\ncontent-length: {30 << 20}\r\nexpect: 100-continue\r\n\r\n'.encode())
    return connection
held = [announce(), announce()]
for connection in held: connection.recv(100)
third = announce()
# The host has been round its connections by the time that it answers these.
for _ in range(5): send(CHAT + '/none', b'').read()
print(len(select.select([third], [], [], 0)[0]))
held[0].close()
print(third.recv(12).decode())
";
    let ran = World::new().script([say("Unused.")]).python_program(program).run(&[]).exits(0);
    assert_eq!(reply(&ran), "0\nHTTP/1.1 100\n");
}

#[test]
fn requests_that_cost_nothing_cannot_fill_the_journal() {
    let refusal = json!({"error": {"kind": "fatal", "message": "Too long."}});
    let program = "while True: ask(user=os.urandom(8 << 20).hex())";
    let ran = World::new().script([refusal]).python_program(program).cli(&["run", "Go."]).exits(1);
    assert_has(&ran.stderr, "more new text than the journal takes");
}

#[test]
fn a_stream_with_carriage_returns_for_line_ends_is_read_a_line_at_a_time() {
    let event = |text: &str| format!("data: {}\r\r", json!({"choices": [{"delta": {"content": text}}]}));
    let provider = Provider::replying([Reply::raw(200, &(event(&KEY[..9]) + &event(&KEY[9..])))]);
    let program = "try: print(begin(stream=True).read())\nexcept Exception: pass";
    let ran = served_by(&provider, Api::Chat).python_program(program).run(&[]).exits(0);
    assert_has(&ran.warnings().join("\n"), "host's secrets");
    assert!(!reply(&ran).contains(&KEY[9..]));
}
