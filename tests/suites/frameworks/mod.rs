//! The Python kit and its adapters, on the real frameworks, in the real jail. The provider is a mock.

mod adapters;
mod examples;
mod kit;

use std::{fs, os::unix::fs::symlink, path::Path};

use serde_json::Value;

use crate::support::{provider::*, *};

/// A world whose worker is a copy of this example. Only a command that begins with `echo asked` needs approval.
fn example(name: &str, provider: &Provider, api: Api) -> World {
    let world = World::new().config("rules = [{ tool = 'shell', pattern = 'echo asked*', action = 'ask' }]");
    let python = std::env::var("TEST_SDK_PYTHON").expect("run tests/python/setup, and set TEST_SDK_PYTHON");
    symlink(Path::new(&python).ancestors().nth(2).unwrap(), world.path(".venv")).unwrap();
    let (source, copy) = (repository().join("sdk/python/examples").join(name), world.path("agent"));
    fs::create_dir(&copy).unwrap();
    for file in ["agent.py", "worker.toml"] {
        fs::copy(source.join(file), copy.join(file)).unwrap();
    }
    world.provider(provider, api).env("TURNHOST_WORKER", copy)
}

/// The same with another program, and every grant.
fn program(code: &str, provider: &Provider) -> World {
    let world = example("mini-swe-agent", provider, Api::Chat);
    fs::write(world.path("agent/agent.py"), code).unwrap();
    world
}

/// The flags that attach an image.
fn with_picture(world: &World) -> [&'static str; 2] {
    fs::copy(repository().join("docs/console.png"), world.path("picture.png")).unwrap();
    ["--attach", "../picture.png"]
}

const ASKED: &str = "echo asked >> log";
const ENDLESS: &str = "echo killed >> log; touch began; sleep 999";

fn calling(tool: &str, arguments: Value) -> Reply {
    Reply::calls([call(tool, arguments)])
}

/// Runs a turn whose model proposes [`ASKED`] and then [`ENDLESS`]: it parks at one, and its host is killed in the
/// other. Returns the end of the run.
#[track_caller]
fn across_a_park_and_a_kill(world: &World) -> Ran {
    let run = world.run(&[]).exits(3).id();
    assert_eq!(world.read("log"), "");
    world.cli(&["approve", &run]).exits(0);
    let live = Live::start(world.command(&["resume", "--json", &run]));
    world.wait_for_file("began");
    live.crash();
    let ran = world.resume(&run, &[]).exits(0);
    assert_eq!(world.read("log"), "asked\nkilled\n");
    let journal = world.journal(&run);
    assert_eq!(journal.statuses()[..2], ["ok", "unknown"]);
    assert_eq!(journal.all("worker.faulted"), [Value::Null; 0]);
    ran
}

/// The reply of the thread's next turn.
#[track_caller]
fn follow_up(world: &World, prompt: &str) -> String {
    world.cli(&["run", "--continue", prompt]).exits(0).stdout.trim_end().to_owned()
}

#[test]
#[ignore = "needs TEST_SDK_PYTHON"]
fn the_check_fails_a_crash_at_a_bad_call_and_an_aside_that_is_asked_again() {
    let code = r#"
import time
from turnhost.worker import Tool, User, connect
host = connect()
def loop(history):
    while True:
        reply = host.generate(history, tools=host.tools)
        if len(history) == 1: host.generate([User("Aside.")], tools=[Tool(f"at_{time.time_ns()}")], main=False)
        assert all(call.tool != "nonesuch" for call in reply.calls)
        history += [reply, *map(host.run, reply.calls)]
        if not reply.calls: return reply.text
host.serve(loop)"#;
    let provider = Provider::replying([]);
    let world = example("langgraph", &provider, Api::Chat);
    fs::write(world.path("agent/agent.py"), code).unwrap();
    let check = |scenario| world.cli(&["worker", "check", "../agent", "--only", scenario]);
    assert_has(&check("running_again").exits(1).stdout, "when the loop ran only once");
    assert_has(&check("invalid_calls").exits(1).stdout, "gives_up = true");
    let manifest = fs::read_to_string(world.path("agent/worker.toml")).unwrap();
    fs::write(world.path("agent/worker.toml"), manifest + "[check]\ngives_up = true").unwrap();
    assert_has(&check("invalid_calls").exits(0).stdout, "invalid_calls is left out");
}

#[test]
#[ignore = "needs TEST_SDK_PYTHON"]
fn the_kit_the_agents_sdk_and_langgraph_pass_the_checks_that_bear_on_adapters() {
    let heavy = ["invalid_calls"].as_slice();
    let all = ["invalid_calls", "steering", "running_again", "no_progress"].as_slice();
    for (name, scenarios) in [("kit", all), ("openai-agents", heavy), ("langgraph", heavy)] {
        let provider = Provider::replying([]);
        let mut words = vec!["worker", "check", "../agent"];
        words.extend(scenarios.iter().flat_map(|scenario| ["--only", scenario]));
        let report = example(name, &provider, Api::Chat).cli(&words).exits(0).stdout;
        assert!(
            report.ends_with(&format!("{0} of {0} scenarios passed.\n", scenarios.len())),
            "{name}: {report}"
        );
    }
}

#[test]
#[ignore = "needs TEST_SDK_PYTHON"]
fn the_check_allows_for_an_output_tool_and_for_commands_in_text() {
    for name in ["pydantic-ai", "mini-swe-agent"] {
        let provider = Provider::replying([]);
        let world = example(name, &provider, Api::Chat);
        let report = world.cli(&["worker", "check", "../agent", "--only", "batch"]).exits(0).stdout;
        assert_eq!(report, "ok    batch\n1 of 1 scenarios passed.\n");
    }
}
