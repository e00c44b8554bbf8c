//! What every loop on the kit gets, whatever its framework.

use serde_json::json;

use super::*;

#[test]
#[ignore = "needs TEST_SDK_PYTHON"]
fn the_kit_needs_only_the_standard_library_and_goes_through_a_park_a_kill_and_a_follow_up() {
    for api in Api::ALL {
        let provider = Provider::replying([
            Reply::calls([shell(ASKED), shell(ENDLESS)]).thinking("Both."),
            Reply::say("Fixed.").thinking("All is well."),
            Reply::say("Two lines."),
        ]);
        let world = example("kit", &provider, api);
        let sources = repository().join("sdk/python/src").display().to_string();
        let manifest = format!(
            "command = ['/usr/bin/python3', '-S', './agent.py']\nvisibility = 'resolved'\ngrants = ['prompts']\n\
             readable = ['{sources}']\nenv = {{ PYTHONPATH = '{sources}' }}"
        );
        fs::write(world.path("agent/worker.toml"), manifest).unwrap();
        assert_eq!(across_a_park_and_a_kill(&world).stopped()["reply"], "Fixed.");
        assert_eq!(follow_up(&world, "What is in it?"), "Two lines.");
        assert_eq!(
            (provider.count(), provider.last().user_texts()),
            (3, vec!["Do the task.", "What is in it?"])
        );
    }
}

#[test]
#[ignore = "needs TEST_SDK_PYTHON"]
fn steering_stays_where_it_came_and_input_during_the_last_reply_gets_an_answer() {
    let gate = Gate::default();
    let provider = Provider::replying([
        Reply::calls([shell("true")]),
        Reply::calls([shell(ASKED)]),
        Reply::calls([shell(ASKED)]),
        Reply::say("Done.").after(&gate),
        Reply::say("Thanks."),
    ]);
    let world = example("kit", &provider, Api::Messages);
    let run = world.run(&[]).exits(3).id();
    let steer = |input| world.cli(&["steer", &run, input]).exits(0);
    steer("Use tabs.");
    world.cli(&["approve", &run]).exits(0);
    world.resume(&run, &[]).exits(3);
    steer("Be brief.");
    world.cli(&["deny", &run]).exits(0);
    let mut live = Live::start(world.command(&["resume", "--json", &run]));
    provider.wait_for_requests(4);
    steer("Well done.");
    while live.until("input.received")["text"] != "Well done." {}
    gate.open();
    assert_eq!(live.finish().exits(0).stopped()["reply"], "Thanks.");

    let requests = provider.requests();
    assert_eq!(requests[2].items.last().unwrap().text(), "Use tabs.");
    assert_eq!(requests[4].user_texts(), ["Do the task.", "Use tabs.", "Be brief.", "Well done."]);
    assert!(requests.windows(2).all(|pair| pair[1].items.starts_with(&pair[0].items)));
    assert_eq!((requests.len(), world.read("log")), (5, "asked\n".into()));
}

#[test]
#[ignore = "needs TEST_SDK_PYTHON"]
fn a_cancel_ends_the_loop_and_leaves_its_thread_usable() {
    let provider =
        Provider::replying([Reply::calls([shell(ENDLESS), shell("touch never")]), Reply::say("Hello.")]);
    let world = example("kit", &provider, Api::Chat).log_wire();
    let mut live = world.start(&[]);
    world.wait_for_file("began");
    live.until("run.started");
    world.cli(&["cancel", &live.id()]).exits(0);
    assert_eq!(live.finish().exits(4).statuses(), ["interrupted"]);
    assert!(!world.workspace().join("never").exists());
    assert_eq!(follow_up(&world, "Again."), "Hello.");
}

/// Tries again after any error, as frameworks do.
const STUBBORN: &str = r#"
import time
from turnhost.worker import connect
host = connect()
def loop(history):
    print("This must not reach the pipe.", flush=True)
    while True:
        try: reply = host.generate(history, system=f"The time is {time.time()}.", tools=host.tools)
        except BaseException: continue
        history += [reply, *map(host.run, reply.calls)]
        if not reply.calls: return reply.text
host.serve(loop)"#;

#[test]
#[ignore = "needs TEST_SDK_PYTHON"]
fn a_spent_budget_parks_even_a_loop_that_catches_everything_and_a_long_run_goes_on() {
    let step = |number| Reply::calls([write(&format!("file-{number}"), "x")]);
    let provider = Provider::replying((0..150).map(step).chain([Reply::say("Done.")]));
    let world = program(STUBBORN, &provider);
    let parked = world.run(&["--max-steps", "149"]).exits(3);
    assert_eq!((&parked.stopped()["reason"], provider.count()), (&json!("budget"), 149));
    assert_eq!(world.resume(&parked.id(), &["--max-steps", "200"]).exits(0).stopped()["reply"], "Done.");
    let journal = world.journal(&parked.id());
    assert_eq!(
        (provider.count(), journal.statuses().len(), journal.all("worker.faulted").len()),
        (151, 150, 0)
    );
}

#[test]
#[ignore = "needs TEST_SDK_PYTHON"]
fn side_conversations_get_their_own_replies_in_any_order_and_whatever_else_has_changed() {
    let code = format!(
        r#"
import time
from concurrent.futures import ThreadPoolExecutor
from turnhost.worker import User, connect
host = connect()
is_rerun = bool(host.connection.start["open_calls"])
def ask(word): return host.generate([User(word)]).text
def loop(_):
    words = ["one", "two", "three"]
    with ThreadPoolExecutor(1 if is_rerun else 3) as pool:
        echoes = dict(pool.map(lambda word: (word, ask(word)), reversed(words) if is_rerun else words))
    def append(word):
        time.sleep(0.2 * (is_rerun == (word == "a")))
        host.call("shell", {{"command": f"echo {{word}} >> parallel"}})
    list(ThreadPoolExecutor(2).map(append, "ab"))
    time_of_day = ask(f"at {{time.time()}}")
    host.call("shell", {{"command": "{ASKED}"}})
    return [echoes[word] for word in words] + [time_of_day, ask("four")]
host.serve(loop)"#
    );
    let provider = Provider::answering(|request| Reply::say(&request.user_texts()[0].to_uppercase()));
    let world = program(&code, &provider);
    let run = world.run(&[]).exits(3).id();
    let time = provider.last().user_texts()[0].to_uppercase();
    world.cli(&["approve", &run]).exits(0);
    let reply = json_lines(text(&world.resume(&run, &[]).exits(0).stopped()["reply"]));
    assert_eq!(reply, [json!(["ONE", "TWO", "THREE", time, "FOUR"])]);
    assert_eq!((provider.count(), world.read("log")), (5, "asked\n".into()));
    assert_eq!(world.read("parallel").lines().count(), 2);
}

#[test]
#[ignore = "needs TEST_SDK_PYTHON"]
fn a_loop_that_runs_again_meets_the_same_overflow_and_cannot_change_a_call() {
    let code = r#"
import time
from turnhost.worker import ContextOverflow, User, connect
host = connect()
def loop(_):
    try: said = "whole: " + host.generate([User("long " * 9000), User("a"), User("b")]).text
    except ContextOverflow: said = "shortened: " + host.generate([User("a"), User("b")]).text
    host.call("shell", {"command": "echo asked >> log" + SUFFIX})
    return said
SUFFIX = ''
host.serve(loop)"#;
    let provider = Provider::answering(|_| Reply::say("Fine.")).window(5000);
    let world = program(code, &provider);
    let approved = || {
        let run = world.cli(&["run", "--json", "Go."]).exits(3).id();
        world.cli(&["approve", &run]).exits(0);
        world.resume(&run, &[])
    };
    assert_eq!(approved().exits(0).stopped()["reply"], "shortened: Fine.");
    assert_eq!((provider.overflows(), provider.count()), (1, 2));

    fs::write(world.path("agent/agent.py"), code.replace("''", "f' # {time.time()}'")).unwrap();
    assert_has(text(&approved().exits(1).stopped()["error"]["message"]), "other arguments");
}

#[test]
#[ignore = "needs TEST_SDK_PYTHON"]
fn calls_run_in_the_models_order_and_one_that_the_loop_turns_down_never_runs() {
    let code = r#"
import time
from concurrent.futures import ThreadPoolExecutor
from turnhost.worker import Tool, ToolResult, connect
host = connect()
tools = [tool for tool in host.tools if tool.name != "search"] + [Tool("search", "Searches the wiki.")]
def answer(call):
    if call.tool == "search" or "vetoed" in call.arguments["command"]: return ToolResult(call.id, "By the loop.")
    return host.run(call)
def loop(history):
    reply = host.generate(history, tools=tools)
    results = ThreadPoolExecutor(8).map(answer, reversed(reply.calls))
    return host.generate([*history, reply, *results], tools=tools).text
host.serve(loop)"#;
    let append = |word| shell(&format!("echo {word} >> log"));
    let proposed =
        [append("1"), append("2"), append("3"), call("own_search", json!({})), append("vetoed"), append("4")];
    let provider = Provider::replying([Reply::calls(proposed), Reply::say("Done.")]);
    let world = program(code, &provider);
    world.run(&[]).exits(0);
    assert_eq!(world.read("log"), "1\n2\n3\n4\n");
    assert_eq!(provider.last().results()[3..5], ["By the loop."; 2]);
    assert!(!provider.last().tools.contains(&"search".into()));
}

#[test]
#[ignore = "needs TEST_SDK_PYTHON"]
fn a_missing_grant_and_a_loops_own_error_are_named() {
    let provider = Provider::replying([]);
    let world = program("", &provider);
    for (grants, work, cause) in [
        ("[]", "None", r#"`grants = ["prompts", "tools"]`"#),
        ("['prompts']", "connect().call('shell', {})", "calls"),
        ("['prompts']", "''", "finished with no text"),
        ("['prompts']", "exec('raise ExceptionGroup(\"all\", [KeyError(7)])')", "KeyError: 7"),
        ("['prompts']", "{}['missing']", "agent.py:2: 'missing'"),
    ] {
        let code = format!("from turnhost.worker import connect\nconnect().serve(lambda _: {work})");
        let manifest = format!(
            "command = ['../.venv/bin/python', './agent.py']\nvisibility = 'resolved'\ngrants = {grants}"
        );
        fs::write(world.path("agent/agent.py"), code).unwrap();
        fs::write(world.path("agent/worker.toml"), manifest).unwrap();
        assert_has(text(&world.run(&[]).exits(1).stopped()["error"]["message"]), cause);
    }
}

#[test]
#[ignore = "needs TEST_SDK_PYTHON"]
fn branches_that_differ_only_in_their_system_text_keep_their_own_replies() {
    let code = format!(
        r#"
from turnhost.worker import User, connect
host = connect()
def loop(_):
    systems = sorted(["French", "German", "Spanish"], reverse=bool(host.connection.start["open_calls"]))
    replies = {{system: host.generate([User("Hello")], system=system).text for system in systems}}
    host.call("shell", {{"command": "{ASKED}"}})
    return replies
host.serve(loop)"#
    );
    let provider = Provider::answering(|request| Reply::say(&request.system[..2]));
    let world = program(&code, &provider);
    let run = world.run(&[]).exits(3).id();
    world.cli(&["approve", &run]).exits(0);
    let reply = json_lines(text(&world.resume(&run, &[]).exits(0).stopped()["reply"]));
    assert_eq!(
        (reply, provider.count()),
        (vec![json!({ "French": "Fr", "German": "Ge", "Spanish": "Sp" })], 3)
    );
}

#[test]
#[ignore = "needs TEST_SDK_PYTHON"]
fn a_loop_never_gets_a_malformed_call_to_its_tool_which_may_have_a_denied_tools_name() {
    let code = r#"
from turnhost.worker import Tool, connect
host = connect()
host.serve(lambda history: [call.arguments for call in host.generate(history, tools=[Tool("search")]).calls])"#;
    let search = |arguments| calls([call("own_search", arguments)]);
    let mut cut_off = search(json!({ "word": "cut" }));
    cut_off["truncated"] = true.into();
    let provider = Provider::replying([]);
    let world = program(code, &provider).without("TURNHOST_BASE_URL");
    let world = world.script([cut_off, search(json!("{word")), search(json!({ "word": "whole" }))]);
    let ran = world.run(&["--deny", "search"]).exits(0);
    assert_eq!(ran.stopped()["reply"], r#"[{"word": "whole"}]"#);
    world.cli(&["replay", &ran.id()]).exits(0);
}

#[test]
#[ignore = "needs TEST_SDK_PYTHON"]
fn steering_that_a_sub_agent_takes_comes_after_its_result_in_the_main_conversation() {
    let code = r#"
from turnhost.worker import Tool, ToolResult, User, connect
host = connect()
def answer(call): return ToolResult(call.id, loop([User("Help.")])) if call.tool == "delegate" else host.run(call)
def loop(history):
    while (reply := host.generate(history, tools=[*host.tools, Tool("delegate")])).calls:
        history += [reply, *map(answer, reply.calls)]
    return reply.text
host.serve(loop)"#;
    let provider = Provider::replying([
        calling("delegate", json!({})),
        Reply::calls([shell(ASKED)]),
        Reply::say("Helped."),
        Reply::calls([shell("true")]),
        Reply::say("Done."),
    ]);
    let world = program(code, &provider);
    let run = world.run(&[]).exits(3).id();
    world.cli(&["steer", &run, "Use tabs."]).exits(0);
    world.cli(&["approve", &run]).exits(0);
    world.resume(&run, &[]).exits(0);
    let requests = provider.requests();
    assert!(requests[2..4].iter().all(|request| request.items.last().unwrap().text() == "Use tabs."));
    assert!(requests[4].extends(&requests[3]));
}
