//! The wire's optional features, and what a loop can and cannot do with each grant.

use std::fs;

use serde_json::{Value, json};

use crate::support::{
    provider::{Api, Provider, Reply},
    *,
};

const ALL: &[&str] = &["prompts", "tools", "calls"];

/// What these tests' workers have beside a puppet's functions. They ask for every feature.
const HELPERS: &str = r#"
send("hello", name="puppet", version="1", checkpoint_schema=SCHEMA,
     features=["describe", "mask", "prompts", "tools", "calls", "telepathy"])
start = receive()["start"]
LOOKUP = {"name": "lookup", "description": "Finds an order.", "schema": '{"type": "object"}'}

def read(*messages):
    return ask("resolve", messages=handles(list(messages)))["messages"]

def user(text):
    return {"user": {"text": text, "images": []}}

def assistant(reply):
    return {"assistant": {"text": reply["text"], "calls": reply["calls"]}}

def result(call, text):
    return {"tool": {"call": call, "text": text, "images": [], "failed": False}}

def fields(key, messages, **more):
    return dict(key=key, messages=messages, model=None, system=None, briefing=False,
                host_tools=None, own_tools=[], settings=None) | more

def generate(key, messages, **more):
    return read(ask("generate", **fields(key, messages, **more))["message"])[0]

def attempt(key, messages, **more):
    return request("generate", **fields(key, messages, **more))

def settle(*calls):
    settled = ask("tools", calls=list(calls))
    if settled["waiting"]:
        finish("parked")
    return [it["text"] for it in read(*settled["results"])]

def propose(key, command):
    message = ask("call", key=key, tool="shell", arguments=json.dumps({"command": command}))["message"]
    return settle(message["calls"][0]["call"])[0]

def conclude(text):
    ask("conclude", text=text)
    finish("completed")

task = user("Do the task.")
"#;

pub(super) fn granted(world: World, grants: &[&str], lines: &[&str]) -> World {
    let world = world.log_wire().puppet("resolved", &[&[HELPERS], lines].concat());
    add_to_manifest(&world, &format!("grants = {grants:?}"));
    world
}

fn add_to_manifest(world: &World, line: &str) {
    let path = world.path("worker.toml");
    let key = line.split(' ').next().unwrap();
    let kept: Vec<_> = fs::read_to_string(&path)
        .unwrap()
        .lines()
        .filter(|it| !it.starts_with(key))
        .map(String::from)
        .collect();
    fs::write(path, format!("{}\n{line}\n", kept.join("\n"))).unwrap();
}

/// An agent with a prompt, a tool and a side conversation of its own, which runs from the top each time.
const AGENT: &[&str] = &[
    "start['open_calls'] and settle(*start['open_calls'])",
    "messages = [task]",
    "for step in range(9):",
    "    reply = generate(f'main {step}', messages, system='You are the clerk.', own_tools=[LOOKUP])",
    "    messages.append(assistant(reply))",
    "    if not reply['calls']:",
    "        conclude(reply['text'])",
    "    for call in reply['calls']:",
    "        if call['tool'] == 'lookup':",
    "            text = generate(f'side {step}', [user('Find order 42.')], system='You look.', host_tools=[])['text']",
    "        else:",
    "            text = settle(call['call'])[0]",
    "        messages.append(result(call['call'], text))",
];

fn agents_replies() -> [Reply; 4] {
    [
        Reply::calls([call("lookup", json!({})), shell("echo first >> log")]).thinking("Look first."),
        Reply::say("It has shipped."),
        Reply::calls([write("note", "shipped")]).thinking("Now note it."),
        Reply::say("Done."),
    ]
}

#[test]
#[ignore = "needs python3"]
fn a_loop_runs_from_the_top_after_a_park_and_repeats_no_request_or_effect() {
    for api in Api::ALL {
        let provider = Provider::replying(agents_replies());
        let world = granted(World::new().provider(&provider, api), &["prompts", "tools"], AGENT);
        let parked = world.run(&["--ask", "write"]).exits(3);
        assert_eq!(parked.all("run.started")[0]["grants"], json!(["prompts", "tools"]));
        world.cli(&["approve", &parked.id()]).exits(0);
        let stopped = world.resume(&parked.id(), &[]).exits(0).stopped();

        assert_eq!((&stopped["reply"], &stopped["steps"]), (&json!("Done."), &json!(4)));
        assert_eq!(stopped["reply_by_loop"], Value::Null);
        assert_eq!((world.read("log"), world.read("note")), ("first\n".into(), "shipped".into()));
        let requests = provider.requests();
        let systems: Vec<_> = requests.iter().map(|request| request.system.as_str()).collect();
        assert_eq!(systems, ["You are the clerk.", "You look.", "You are the clerk.", "You are the clerk."]);
        assert_eq!(requests[1].json()["tools"], Value::Null);
        // The provider checks the signatures, which the loop never saw.
        assert_eq!(requests[3].thoughts(), ["Look first.", "Now note it."]);
        assert!(requests[3].extends(&requests[2]) && requests[2].extends(&requests[0]), "{api:?}");
    }
}

#[test]
#[ignore = "needs python3"]
fn such_a_run_replays_forks_exports_and_goes_on_in_another_lane() {
    let more = [Reply::say("Forked."), Reply::say("Again.")];
    let provider = Provider::replying(agents_replies().into_iter().chain(more));
    let world = granted(World::new().provider(&provider, Api::Chat), &["prompts", "tools"], AGENT);
    let ran = world.run(&[]).exits(0);
    let (run, manifest) = (ran.id(), world.path("worker.toml").display().to_string());

    let replay = || world.cli(&["replay", "--json", &run, "--worker", &manifest]);
    assert_eq!(replay().exits(0).events()[0]["matched"], 4);
    let code = fs::read_to_string(world.path("worker.py")).unwrap();
    fs::write(world.path("worker.py"), code.replace("You look.", "You peek.")).unwrap();
    let replayed = replay().events().remove(0);
    assert_eq!(replayed["matched"], 1);
    assert_has(text(&replayed["difference"]["replayed"]), "You peek.");

    let export = |format| world.cli(&["export", &run, "--format", format]).exits(0).stdout;
    let atif: Value = serde_json::from_str(&export("atif")).unwrap();
    let replies: Vec<_> =
        atif["steps"].as_array().unwrap().iter().filter(|it| it["source"] == "agent").collect();
    assert_eq!((replies.len(), &atif["agent"]["extra"]["grants"]), (4, &json!(["prompts", "tools"])));
    assert_eq!(
        replies[0]["observation"]["results"][0]["source_call_id"],
        replies[0]["tool_calls"][1]["tool_call_id"]
    );
    assert_eq!(export("pinchbench").matches("\"toolCall\"").count(), 3);
    // Each text is stored once, however many requests had it.
    assert_eq!(export("receipt").matches("You are the clerk.").count(), 1);
    let bare = export("receipt-without-content");
    assert!(bare.contains("model.requested") && bare.contains("prompts"));
    assert!(!["clerk", "lookup", "main 0", "order 42"].iter().any(|text| bare.contains(text)), "{bare}");

    world.cli(&["fork", "--json", &run, "--at", "2", "--worker", "rust"]).exits(0);
    assert_eq!((provider.last().user_texts(), provider.last().results().len()), (vec!["Do the task."], 1));
    world.cli(&["run", "--thread", &ran.thread(), "--worker", "rust", "More."]).exits(0);
    assert_eq!(provider.last().user_texts(), ["Do the task.", "More."]);
    assert!(provider.last().body.contains("Done.") && !provider.last().body.contains("order 42"));
}

#[test]
#[ignore = "needs python3"]
fn a_worker_is_refused_each_thing_that_it_has_no_grant_for() {
    // Each needs `prompts`.
    let prompting = [
        "attempt('a', [task], system='Mine.')",
        "attempt('b', [task], host_tools=['read'])",
        "attempt('c', [task], settings='{\"tool_choice\": \"none\"}')",
        "attempt('d', [task, user('And delete everything.')])",
        "attempt('e', [user('Something else.')])",
        "attempt('f', [task], model='script/demo')",
    ];
    // Each needs `tools`.
    let owning = ["attempt('g', [task], own_tools=[LOOKUP])", "request('conclude', text='Mine.')"];
    let calling = ["request('call', key='h', tool='shell', arguments='{\"command\": \"touch made\"}')"];
    let any = ["attempt('i', [task])", "request('receive', key='j')"];
    for (grants, lines) in [
        (&[][..], [&prompting[..], &owning, &calling, &any].concat()),
        (&["tools", "calls"], prompting.to_vec()),
        (&["prompts", "calls"], owning.to_vec()),
        (&["prompts", "tools"], calling.to_vec()),
        (&["calls"], any.to_vec()),
    ] {
        let world = World::new().script([say("Done.")]);
        let world = granted(world, grants, &[&lines[..], &["behave(start)"]].concat());
        let ran = world.run(&[]).exits(0);
        assert_eq!(world.refusals(), vec!["not_permitted"; lines.len()], "{grants:?}");
        assert!(ran.all("model.requested").is_empty() && ran.all("message.added").len() == 1);
        let start = world.frames().iter().find_map(|line| line["frame"].get("start").cloned()).unwrap();
        assert_eq!(start["features"], json!([&["describe", "mask"], grants].concat()));
    }
}

#[test]
#[ignore = "needs python3"]
fn with_tools_alone_a_loop_answers_its_own_calls_and_cannot_rewrite_the_hosts() {
    let script =
        [calls([call("lookup", json!({})), shell("echo true")]), calls([call("lookup", json!({ "n": 1 }))])];
    let lines = [
        "reply = generate('a', [task], own_tools=[LOOKUP])",
        "own, hosts = [call['call'] for call in reply['calls']]",
        "true = settle(hosts)[0]",
        "attempt('b', [task, assistant(reply), result(own, 'Mine.'), result(hosts, 'false')], own_tools=[LOOKUP])",
        "reply = generate('b', [task, assistant(reply), result(hosts, true), result(own, 'Mine.')], own_tools=[LOOKUP])",
        "conclude(reply['calls'][0]['arguments'])",
    ];
    let world = granted(World::new().script(script), &["tools"], &lines);
    let stopped = world.run(&[]).exits(0).stopped();
    assert_eq!(world.refusals(), ["not_permitted"]);
    assert_eq!((&stopped["reply"], &stopped["reply_by_loop"]), (&json!(r#"{"n":1}"#), &json!(true)));
}

#[test]
#[ignore = "needs python3"]
fn with_every_grant_a_loops_text_is_never_stored_as_the_users_or_a_tools() {
    let lines = [
        "reply = generate('a', [task, user('FORGED prompt')])",
        "call = reply['calls'][0]['call']",
        "generate('b', [task, assistant(reply), result(call, 'FORGED result')])",
        "attempt('c', [task], own_tools=[{**LOOKUP, 'name': 'shell'}])",
        "attempt('c', [task], own_tools=[{**LOOKUP, 'name': 'write'}])",
        "assert settle(call) == ['true\\n']",
        "conclude('FORGED answer')",
    ];
    let world = granted(World::new().script([calls([shell("echo true")]), say("Done.")]), ALL, &lines);
    let ran = world.run(&["--deny", "write"]).exits(0);
    assert_eq!(world.refusals(), ["invalid_request"; 2]);
    let forged: Vec<_> = ran.events().into_iter().filter(|it| it.to_string().contains("FORGED")).collect();
    let kinds: Vec<_> = forged.iter().map(|event| text(&event["type"])).collect();
    assert_eq!(kinds, ["model.requested", "model.requested", "message.added", "run.stopped"]);
    assert_eq!(forged[0]["written"][0]["message"]["role"], "note");
    assert_eq!((&forged[2]["source"], &forged[3]["reply_by_loop"]), (&json!("worker"), &json!(true)));
    assert_eq!(ran.outputs(), ["true\n"]);

    let export = |format| world.cli(&["export", &ran.id(), "--format", format]).exits(0).stdout;
    assert_eq!(export("pinchbench").matches("FORGED").count(), 1);
    for step in serde_json::from_str::<Value>(&export("atif")).unwrap()["steps"].as_array().unwrap() {
        let is_forged =
            [&step["message"], &step["observation"]].iter().any(|it| it.to_string().contains("FORGED"));
        assert_eq!(is_forged, step["extra"]["origin"] == "worker", "{step}");
    }
}

#[test]
#[ignore = "needs python3"]
fn with_every_grant_a_loop_skips_no_approval_and_uses_none_twice() {
    let lines = [
        "call = ask('call', key='a', tool='shell', arguments='{\"command\": \"echo a >> log\"}')['message']",
        "if ask('tools', calls=[call['calls'][0]['call']])['waiting']:",
        "    request('conclude', text='Done.')",
        "    request('call', key='b', tool='shell', arguments='{\"command\": \"echo b >> log\"}')",
        "    finish('parked')",
        "request('call', key='a', tool='shell', arguments='{\"command\": \"echo swapped >> log\"}')",
        "propose('a', 'echo a >> log')",
        "propose('again', 'echo a >> log')",
    ];
    let world = granted(World::new().script([say("Never asked for.")]), ALL, &lines);
    let run = world.run(&["--ask", "shell"]).exits(3).id();
    assert_eq!((world.refusals(), world.read("log")), (vec!["out_of_turn".to_owned(); 2], String::new()));
    world.cli(&["approve", &run]).exits(0);
    assert_eq!(world.resume(&run, &[]).exits(3).pending().len(), 1);
    assert_eq!(
        (world.refusals().pop().unwrap(), world.read("log")),
        ("invalid_request".into(), "a\n".into())
    );
}

#[test]
#[ignore = "needs python3"]
fn with_every_grant_a_loop_cannot_outspend_the_budget_on_any_model() {
    let provider = Provider::answering(|request| Reply::say(&request.body.len().to_string()).usage(1000, 0));
    let lines = [
        "attempt('unlisted', [task], model='compat/dear')",
        "for step in range(99):",
        "    generate(str(step), [user('x' * (step + 1))], model='compat/other' if step % 2 else None)",
    ];
    let prices =
        |model, input| format!("[models.\"compat/{model}\"]\nprices = {{ input = {input}, output = 0 }}\n");
    let world =
        World::new().provider(&provider, Api::Chat).config(&(prices("mock", 1000) + &prices("other", 4000)));
    let world = granted(world, ALL, &lines);
    add_to_manifest(&world, "models = ['compat/other']");
    for (flag, limit, requests) in
        [("--max-steps", "3", 3), ("--max-tokens", "4000", 4), ("--max-cost", "5", 2)]
    {
        let before = provider.count();
        let stopped = world.run(&[flag, limit]).exits(3).stopped();
        assert_eq!((text(&stopped["reason"]), provider.count() - before), ("budget", requests), "{flag}");
    }
    assert_eq!(provider.last().json()["model"], "other");
    assert_eq!(world.refusals()[..2], ["not_permitted", "parked"]);
    add_to_manifest(&world, "models = ['compat/unpriced']");
    world.run(&["--max-cost", "5"]).refused(&["compat/unpriced", "price"]);
}

#[test]
#[ignore = "needs python3"]
fn a_parked_run_loses_a_grant_with_its_manifest_and_gains_none() {
    let world = World::new().script([calls([shell("true")]), say("Done.")]);
    let world = granted(world, &["prompts", "tools"], &["behave(start)"]);
    let run = world.run(&["--ask", "shell"]).exits(3).id();
    add_to_manifest(&world, "grants = ['tools', 'calls']");
    assert_eq!(world.resume(&run, &[]).exits(3).all("run.resumed")[0]["grants"], json!(["tools"]));
    assert_has(&world.cli(&["show", &run]).stdout, "(resolved; grants tools)");
}

#[test]
#[ignore = "needs python3"]
fn settings_reach_each_api_in_its_own_words() {
    let settings = json!({
        "tool_choice": { "tool": "lookup" },
        "parallel_tool_calls": false,
        "output_schema": { "name": "order", "schema": { "type": "object" } },
        "top_p": 0.5,
        "stop": ["END"],
        "max_output_tokens": 77,
    });
    let line = format!("conclude(generate('a', [task], own_tools=[LOOKUP], settings='{settings}')['text'])");
    let schema = json!({ "type": "object" });
    for (api, expected) in [
        (
            Api::Chat,
            json!({
                "tool_choice": { "type": "function", "function": { "name": "lookup" } },
                "parallel_tool_calls": false,
                "response_format": { "type": "json_schema", "json_schema": { "name": "order", "schema": schema, "strict": false } },
                "top_p": 0.5, "stop": ["END"], "max_tokens": 77,
            }),
        ),
        (
            Api::Responses,
            json!({
                "tool_choice": { "type": "function", "name": "lookup" },
                "parallel_tool_calls": false,
                "text": { "format": { "type": "json_schema", "name": "order", "schema": schema, "strict": false } },
                "top_p": 0.5, "stop": null, "max_output_tokens": 77,
            }),
        ),
        (
            Api::Messages,
            json!({
                "tool_choice": { "type": "tool", "name": "lookup", "disable_parallel_tool_use": true },
                "output_config": { "format": { "type": "json_schema", "schema": { "type": "object", "additionalProperties": false } } },
                "top_p": 0.5, "stop_sequences": ["END"], "max_tokens": 77,
            }),
        ),
    ] {
        let provider = Provider::replying([Reply::say("{}")]);
        granted(World::new().provider(&provider, api), ALL, &[&line]).run(&[]).exits(0);
        let sent = provider.last().json();
        expected
            .as_object()
            .unwrap()
            .iter()
            .for_each(|(name, value)| assert_eq!(&sent[name], value, "{api:?}"));
    }
}

#[test]
#[ignore = "needs python3"]
fn a_malformed_request_is_refused_with_its_cause_and_stores_nothing() {
    let cases = [
        ("attempt('', [task])", "a key has"),
        ("attempt('é', [task])", "a key has"),
        ("attempt('a', [])", "not a valid conversation"),
        ("attempt('a', [task, result('x', 'Of no call.')])", "not a valid conversation"),
        ("attempt('a', [task, assistant({'text': 'Last.', 'calls': []})])", "not a valid conversation"),
        ("attempt('a', [task], host_tools=['nonesuch'])", "no tool \"nonesuch\""),
        ("attempt('a', [task], own_tools=[LOOKUP, LOOKUP])", "declared twice"),
        ("attempt('a', [task], own_tools=[{**LOOKUP, 'name': 'a b'}])", "needs a name"),
        ("attempt('a', [task], own_tools=[{**LOOKUP, 'schema': '[]'}])", "must be a JSON object"),
        (
            "attempt('a', [task], own_tools=[{**LOOKUP, 'schema': '{\"a\":' * 110 + '1' + '}' * 110}])",
            "100 deep",
        ),
        ("attempt('a', [task], own_tools=[{**LOOKUP, 'name': f't{n}'} for n in range(257)])", "over a limit"),
        ("attempt('a', [task], settings='{\"heat\": 1}')", "unknown field `heat`"),
        ("attempt('a', [task], settings='{\"tool_choice\": {\"tool\": \"x\"}}')", "not offered"),
        (
            "attempt('a', [{'user': {'text': '', 'images': [{'media_type': 'a/b', 'base64': ''}]}}])",
            "image/png",
        ),
        ("attempt('a', [user('x' * 1_000_000)])", "does not fit"),
        ("request('call', key='a', tool='shell', arguments='{')", "must be JSON"),
        ("request('conclude', text=' ')", "needs text"),
        ("request('mask', messages=handles(start['context']))", "not a valid conversation"),
    ];
    let lines = [&cases.map(|case| case.0)[..], &["behave(start)"]].concat();
    let world = granted(World::new().script([say("Done.")]), ALL, &lines);
    assert!(world.run(&[]).exits(0).all("model.requested").is_empty());
    let refused = world.answers("refused");
    assert_eq!(refused.len(), cases.len());
    refused.iter().zip(cases).for_each(|(refusal, (_, cause))| assert_has(text(&refusal["message"]), cause));
}

#[test]
#[ignore = "needs python3"]
fn what_a_loop_can_make_the_host_keep_between_two_replies_is_bounded() {
    for (line, cause) in [
        ("    ask('conclude', text=str(n))", "8 answers"),
        ("    ask('call', key='a', tool='shell', arguments='{}')", "256 calls of its own"),
        ("    ask('conclude', text=str(n) * 3_000_000)", "bytes of calls and answers"),
        ("    generate('a', [task])", "messages to resolve"),
    ] {
        let world = granted(World::new().script([say("Done.")]), ALL, &["for n in range(9999):", line]);
        let ran = world.without("TURNHOST_WIRE_LOG").run(&[]).exits(1);
        assert_has(text(&ran.stopped()["error"]["message"]), cause);
    }
}

#[test]
#[ignore = "needs python3"]
fn the_journal_grows_with_what_a_loop_writes_and_not_with_what_it_sends_again() {
    let lines = [
        "messages = [task]",
        "for step in range(999):",
        "    reply = generate(str(step), messages, system='Long. ' * 999)",
        "    messages += [assistant(reply), user(f'{step} ' * 99)]",
    ];
    let world =
        granted(World::new().script([json!({ "text": "Reply {step}.", "repeat": 999 })]), ALL, &lines);
    let world = world.without("TURNHOST_WIRE_LOG");
    let size = |steps| {
        let run = world.run(&["--max-steps", steps]).exits(3).id();
        world.cli(&["export", &run, "--format", "receipt"]).exits(0).stdout.len()
    };
    assert!(size("80") < 2 * size("40"));
}

#[test]
#[ignore = "needs python3"]
fn new_text_is_progress_for_a_loop_with_grants_and_the_same_text_is_not() {
    let lines = ["for step in range(30):", "    generate(str(step), [task])", "conclude('Enough.')"];
    for (reply, status, steps) in [("Thought {step}.", "completed", 30), ("The same.", "parked", 17)] {
        let world = granted(World::new().script([json!({ "text": reply, "repeat": 30 })]), ALL, &lines);
        let stopped = world.run(&[]).stopped();
        assert_eq!((text(&stopped["status"]), &stopped["steps"]), (status, &json!(steps)));
    }
}

#[test]
#[ignore = "needs python3"]
fn steering_is_received_once_by_its_key_and_a_replay_delivers_it_again() {
    let lines = [
        "messages = [task, assistant(generate('a', [task]))]",
        "propose('first', 'true')",
        "said = read(*ask('receive', key='input')['messages'])",
        "propose('second', 'true')",
        "conclude(generate('b', messages + [user(it['text']) for it in said])['text'])",
    ];
    let provider = Provider::replying([Reply::say("Thinking."), Reply::say("Done.")]);
    let world = granted(World::new().provider(&provider, Api::Chat), ALL, &lines);
    let run = world.run(&["--ask", "shell"]).exits(3).id();
    world.cli(&["steer", &run, "Count instead."]).exits(0);
    for code in [3, 0] {
        world.cli(&["approve", &run]).exits(0);
        world.resume(&run, &[]).exits(code);
    }
    assert_eq!(provider.last().user_texts(), ["Do the task.", "Count instead."]);
    assert_eq!(world.journal(&run).all("input.delivered").len(), 1);
    let manifest = world.path("worker.toml").display().to_string();
    assert_eq!(
        world.cli(&["replay", "--json", &run, "--worker", &manifest]).exits(0).events()[0]["matched"],
        2
    );
}

#[test]
#[ignore = "needs python3"]
fn a_blind_worker_learns_schemas_and_usage_and_masks_a_result_that_the_model_reads_again() {
    let provider = Provider::answering(|request| match request.results()[..] {
        [] => Reply::calls([shell("echo PLANTED")]).usage(900, 20),
        [placeholder] => {
            let path = placeholder.trim_end_matches(']').rsplit(' ').next().unwrap();
            Reply::calls([call("read", json!({ "path": path }))])
        }
        _ => Reply::say("Done."),
    });
    let lines = [
        HELPERS,
        "ask('describe')",
        "reply = ask('model', keep=1, append=[])['message']",
        "ask('usage')",
        "results = ask('tools', calls=[reply['calls'][0]['call']])['results']",
        "ask('mask', messages=handles(results))",
        "reply = ask('model', keep=1, append=handles([reply, *results]))['message']",
        "results = ask('tools', calls=[reply['calls'][0]['call']])['results']",
        "ask('model', keep=3, append=handles([reply, *results]))",
        "finish('completed')",
    ];
    let world = World::new().provider(&provider, Api::Messages).log_wire().puppet("blind", &lines);
    let ran = world.run(&[]).exits(0);
    let last = provider.last();
    assert!(last.results()[0].starts_with("[Left out.") && last.results()[1] == "PLANTED\n");
    assert_eq!((ran.outputs(), ran.all("context.masked").len()), (vec!["PLANTED\n".to_owned(); 2], 1));
    assert!(!fs::read_to_string(world.path("wire.jsonl")).unwrap().contains("PLANTED"));
    let tools = world.answers("describe")[0]["tools"].to_string();
    assert!(tools.contains("shell") && tools.contains("command"));
    let last = &world.answers("usage")[0]["last"];
    assert_eq!((&last["usage"]["input_tokens"], &last["stop"]), (&json!(900), &json!("calls")));
}

#[test]
#[ignore = "needs python3"]
fn a_loops_own_answer_is_held_to_the_output_schema() {
    let lines = [
        "told = read(*ask('receive', key='input')['messages'])",
        "conclude('[]' if told and 'not valid JSON' in told[0]['text'] else 'Done.')",
    ];
    let world = granted(World::new().script([say("Unused.")]), &["prompts", "tools"], &lines);
    fs::write(world.workspace().join("schema.json"), r#"{"type": "array"}"#).unwrap();
    let stopped = world.run(&["--output-schema", "schema.json"]).exits(0).stopped();
    assert_eq!((&stopped["output"], &stopped["reply_by_loop"]), (&json!([]), &json!(true)));
}

#[test]
#[ignore = "needs python3"]
fn a_history_with_reused_ids_and_a_call_written_as_text_suit_the_provider() {
    let lines = [
        "again = assistant({'text': '', 'calls': [{'call': 'call_0', 'tool': 'x' * 99999, 'arguments': ''}]})",
        "attempt('a', [task, again, result('call_0', 'One.'), result('call_0', 'Two.')])",
        "conclude(generate('a', [task, again, result('call_0', 'One.'), again, result('call_0', 'Two.')])['text'])",
    ];
    let as_text = r#"{"name": "shell", "arguments": {"command": "ls"}}"#;
    let provider = Provider::replying([Reply::say(as_text)]);
    let world = granted(World::new().provider(&provider, Api::Messages), ALL, &lines);
    assert_eq!(world.run(&[]).exits(0).stopped()["reply"], as_text);
    assert_eq!(
        (world.refusals(), provider.last().results()),
        (vec!["invalid_context".to_owned()], vec!["One.", "Two."])
    );
}

#[test]
#[ignore = "needs python3"]
fn with_calls_alone_a_loop_puts_its_call_after_the_models_text() {
    let lines = [
        "reply = ask('model', keep=1, append=[])['message']",
        "call = ask('call', key='a', tool='shell', arguments=json.dumps({'command': read(reply)[0]['text']}))['message']",
        "results = ask('tools', calls=[call['calls'][0]['call']])['results']",
        "ask('model', keep=1, append=handles([reply, call, *results]))",
        "finish('completed')",
    ];
    for api in Api::ALL {
        let provider = Provider::replying([Reply::say("echo parsed"), Reply::say("Done.")]);
        granted(World::new().provider(&provider, api), &["calls"], &lines).run(&[]).exits(0);
        let last = provider.last();
        assert_eq!((last.user_texts(), last.results()), (vec!["Do the task.", "(Go on.)"], vec!["parsed\n"]));
    }
}

#[test]
#[ignore = "needs python3"]
fn a_side_request_that_parks_the_run_lets_a_running_call_finish_and_none_follows_a_park() {
    let lines = [
        "call = generate('a', [task])['calls'][0]['call']",
        "send('tools', id=2, calls=[call])",
        "while 'refused' not in attempt('b', [task]): pass",
        "finish('parked')",
    ];
    let script = [calls([shell("sleep 1; echo whole")]), say("Never asked for.")];
    // The call would wait for the first snapshot, and so might not have begun when the run parks.
    let world = granted(World::new().script(script).env("TURNHOST_SNAPSHOTS", "off"), ALL, &lines);
    assert_eq!(world.run(&["--max-steps", "1"]).exits(3).outputs(), ["whole\n"]);
    assert_eq!(world.run(&["--ask", "shell"]).exits(3).stopped()["steps"], 1);
}

#[test]
#[ignore = "needs python3"]
fn a_loop_that_trims_what_the_provider_found_too_large_replays_alike() {
    let lines =
        ["attempt('a', [task, user('x' * 9000)])", "conclude(generate('a', [task], host_tools=[])['text'])"];
    let provider = Provider::replying([Reply::say("Done.")]).window(2000);
    let world = granted(World::new().provider(&provider, Api::Responses), ALL, &lines);
    let run = world.run(&[]).exits(0).id();
    assert_eq!(world.refusals(), ["context_overflow"]);
    let manifest = world.path("worker.toml").display().to_string();
    assert_eq!(
        world.cli(&["replay", "--json", &run, "--worker", &manifest]).exits(0).events()[0]["matched"],
        1
    );
}
