//! Pi's CLI, mini-swe-agent and Codex, unmodified, with the example manifests.

use serde_json::json;

use super::*;
use crate::support::provider::Reply;

/// Writes the answer, and the variables that the program gives its commands.
const TASK: &str = "echo 42 > answer; env > seen";

struct Program {
    manifest: &'static str,
    api: Api,
    flags: &'static [&'static str],
    /// A call of its own shell tool.
    command: fn(&str) -> Value,
    /// The reply that ends its task.
    last: Reply,
}

fn bash(command: &str) -> Value {
    call("bash", json!({ "command": command }))
}

impl Program {
    fn run(&self, provider: &Provider, flags: &[&str]) -> (World, Ran) {
        let folders =
            std::env::var("TEST_PROGRAMS_PATH").expect("tests/programs/setup prints TEST_PROGRAMS_PATH");
        let world = served_by(provider, self.api)
            .env("PATH", format!("{folders}:{}", std::env::var("PATH").unwrap()))
            .env("TURNHOST_WORKER", repository().join("worker/examples/programs").join(self.manifest));
        let ran = world.run(&[self.flags, flags].concat());
        // It has no network, and with its telemetry and update checks off it asks for none.
        assert_eq!(ran.all("run.started")[0]["network_confined"], true);
        assert_eq!(ran.all("network.decided"), [Value::Null; 0]);
        assert_eq!(ran.all("program.refused"), [Value::Null; 0]);
        assert_eq!(bodies(&ran), received(provider));
        (world, ran)
    }

    fn finishes_a_task_with_its_tokens_counted_and_no_key(&self) {
        let replies = [Reply::calls([(self.command)(TASK)]), self.last.clone()];
        let provider = Provider::replying(replies.map(|reply| reply.usage(1000, 50))).lenient();
        let (world, ran) = self.run(&provider, &[]);
        let ran = ran.exits(0);
        assert_eq!(world.read("answer"), "42\n");
        assert_has(&reply(&ran), "It is 42.");
        assert_eq!(used(&ran.stopped()), [2000, 100, 2]);
        for request in provider.requests() {
            assert_eq!((request.api, &*request.model), (self.api, "mock"));
            assert!(request.body.contains("Do the task.") && format!("{:?}", request.headers).contains(KEY));
        }
        assert_has(&world.read("seen"), "TURNHOST_RUN_ID");
        assert!(world.files_with(KEY).is_empty());
    }

    fn is_stopped_by_a_budget(&self) {
        let command = self.command;
        let provider =
            Provider::answering(move |_| Reply::calls([command("echo x >> log")]).usage(1000, 50)).lenient();
        let (world, ran) = self.run(&provider, &["--max-tokens", "2000"]);
        let stopped = ran.exits(3).stopped();
        assert_eq!(
            (text(&stopped["reason"]), used(&stopped), provider.count()),
            ("budget", [2000, 100, 2], 2)
        );
        assert_eq!(world.read("log"), "x\nx\n");
        wait_until("the program is dead", || world.processes().is_empty());
    }
}

#[test]
#[ignore = "needs tests/programs/setup"]
fn pis_cli_finishes_a_task_and_is_stopped_by_a_budget() {
    let pi = Program {
        manifest: "pi.toml",
        api: Api::Chat,
        flags: &[],
        command: bash,
        last: Reply::say("It is 42."),
    };
    pi.finishes_a_task_with_its_tokens_counted_and_no_key();
    Program { api: Api::Messages, flags: &["--env", "PI_API=anthropic-messages"], ..pi }
        .is_stopped_by_a_budget();
}

#[test]
#[ignore = "needs tests/programs/setup"]
fn mini_finishes_a_task_and_is_stopped_by_a_budget() {
    let last = Reply::calls([bash("echo COMPLETE_TASK_AND_SUBMIT_FINAL_OUTPUT")]).saying("It is 42.");
    let mini = Program { manifest: "mini.toml", api: Api::Chat, flags: &[], command: bash, last };
    mini.finishes_a_task_with_its_tokens_counted_and_no_key();
    mini.is_stopped_by_a_budget();
}

#[test]
#[ignore = "needs tests/programs/setup"]
fn codex_finishes_a_task_and_is_stopped_by_a_budget() {
    let command = |command: &str| call("exec_command", json!({ "cmd": command }));
    let codex = Program {
        manifest: "codex.toml",
        api: Api::Responses,
        flags: &[],
        command,
        last: Reply::say("It is 42."),
    };
    codex.finishes_a_task_with_its_tokens_counted_and_no_key();
    codex.is_stopped_by_a_budget();
}
