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
fn the_check_allows_for_an_output_tool_and_for_commands_in_text() {
    for name in ["pydantic-ai", "mini-swe-agent"] {
        let provider = Provider::replying([]);
        let world = example(name, &provider, Api::Chat);
        let report = world.cli(&["worker", "check", "../agent", "--only", "batch"]).exits(0).stdout;
        assert_eq!(report, "ok    batch\n1 of 1 scenarios passed.\n");
    }
}
