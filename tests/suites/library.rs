//! A program that embeds the host. This test executable is one: it has no `turnhost` binary's `main`.

use std::sync::{Arc, Mutex};

use serde_json::{Value, json};
use tokio::sync::Notify;
use turnhost::{
    CallContext, CallId, Delta, Effect, ErrorCode, EventKind, Host, HostBuilder, Image, Model, ModelError,
    ModelInfo, ModelReply, ModelRequest, RunStatus, Tool, ToolDefinition, ToolOutput, ToolStatus, Turn,
    async_trait,
};

use super::grants::granted;
use crate::support::*;

/// Notes each call's id. Its first call never ends if it is told to hang.
#[derive(Clone, Default)]
struct Ledger {
    replay_safe: bool,
    calls: Arc<Mutex<Vec<CallId>>>,
    began: Arc<Notify>,
}

#[derive(serde::Deserialize)]
struct Arguments {
    then: String,
}

#[async_trait]
impl Tool for Ledger {
    type Arguments = Arguments;

    fn definition(&self) -> ToolDefinition {
        let definition =
            ToolDefinition::new("post", "Posts.", json!({ "type": "object" })).effect(Effect::Sandbox);
        if self.replay_safe { definition.replay_safe() } else { definition }
    }

    async fn call(&self, arguments: Arguments, context: &CallContext) -> ToolOutput {
        self.calls.lock().unwrap().push(context.id());
        self.began.notify_one();
        let is_first = self.calls.lock().unwrap().len() == 1;
        match arguments.then.as_str() {
            "hang" if is_first => std::future::pending().await,
            "panic" => std::panic::resume_unwind(Box::new(())),
            "refuse" => ToolOutput::error("Refused.").image(Image::from_bytes(b"GIF89a").unwrap()),
            _ => ToolOutput::ok("Posted."),
        }
    }
}

fn post(then: impl Into<Value>) -> Value {
    call("post", json!({ "then": then.into() }))
}

fn builder(world: &World) -> HostBuilder {
    let model = format!("script/{}", world.path("script.jsonl").display());
    Host::builder().set("home", world.home()).set("worker", "rust").set("model", model)
}

async fn statuses(host: &Host, run: turnhost::RunId) -> Vec<ToolStatus> {
    let (mut events, mut statuses) = (host.events(run, 0), Vec::new());
    while let Some(event) = events.next().await {
        if let EventKind::ToolCompleted { status, .. } = event.unwrap().kind {
            statuses.push(status);
        }
    }
    statuses
}

#[tokio::test]
async fn own_tools_work_beside_the_sandbox_and_cannot_break_the_host() {
    let replies = [write("a", "1"), post("return"), post(4), post("panic"), shell("echo x > log")];
    let (world, tool) = (World::new().script([calls(replies), say("Done.")]), Ledger::default());
    let host = builder(&world).tool(tool.clone()).without_tool("write").build().unwrap();
    let run = host.start(Turn::new("Go").workspace(world.workspace())).await.unwrap();
    let id = run.id();
    assert_eq!(run.wait().await.unwrap().reply.as_deref(), Some("Done."));
    let expected =
        [ToolStatus::Invalid, ToolStatus::Ok, ToolStatus::Invalid, ToolStatus::Error, ToolStatus::Ok];
    assert_eq!(statuses(&host, id).await, expected);
    assert_eq!((tool.calls.lock().unwrap().len(), world.read("log")), (2, "x\n".into()));
}

#[tokio::test]
async fn a_tool_is_tested_with_no_host() {
    let (world, tool) = (World::new(), Ledger::default());
    let context = CallContext::for_test(&world.workspace()).unwrap();
    let posted = tool.call(Arguments { then: "return".into() }, &context).await;
    assert_eq!((posted.status(), posted.text(), posted.images().len()), (ToolStatus::Ok, "Posted.", 0));
    let refused = tool.call(Arguments { then: "refuse".into() }, &context).await;
    assert_eq!((refused.status(), refused.text()), (ToolStatus::Error, "Refused."));
    assert_eq!(refused.images(), [Image::from_bytes(b"GIF89a").unwrap()]);
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs python3"]
async fn an_own_model_is_given_the_settings_that_a_loop_asks_for() {
    struct SaysSettings;

    #[async_trait]
    impl Model for SaysSettings {
        fn info(&self) -> ModelInfo {
            ModelInfo::new("test/settings")
        }

        async fn complete(
            &self,
            request: ModelRequest<'_>,
            _: &mut (dyn for<'a> FnMut(Delta<'a>) + Send),
        ) -> Result<ModelReply, ModelError> {
            Ok(ModelReply::new(request.settings().to_string()))
        }
    }

    let asked = r#"{"top_p":0.5,"stop":["END"]}"#;
    let line = format!("conclude(generate('a', [task], settings='{asked}')['text'])");
    let worlds =
        [(World::new(), "{}"), (granted(World::new(), &["prompts", "tools"], &[line.as_str()]), asked)];
    for (world, expected) in worlds {
        let host = world.host().model(SaysSettings).build().unwrap();
        let outcome = host.start("Go").await.unwrap().wait().await.unwrap();
        assert_eq!(outcome.reply.as_deref(), Some(expected), "{:?}", outcome.error);
    }
}

#[test]
fn after_a_crash_only_a_tool_that_says_so_runs_again_and_with_the_same_key() {
    for (replay_safe, status, times) in [(true, ToolStatus::Ok, 2), (false, ToolStatus::Unknown, 1)] {
        let world = World::new().script([calls([post("hang")]), say("Done.")]);
        let tool = Ledger { replay_safe, ..Ledger::default() };
        let runtime = || tokio::runtime::Runtime::new().unwrap();
        // Dropping the runtime ends the run's task wherever it is.
        let run = runtime().block_on(async {
            let run = builder(&world).tool(tool.clone()).build().unwrap().start("Go").await.unwrap();
            tool.began.notified().await;
            run.id()
        });
        runtime().block_on(async {
            let lacking = builder(&world).build().unwrap().resume(run).await;
            assert_eq!(lacking.err().unwrap().code, ErrorCode::ToolUnavailable);
            let host = builder(&world).tool(tool.clone()).build().unwrap();
            assert_eq!(host.resume(run).await.unwrap().wait().await.unwrap().status, RunStatus::Completed);
            assert_eq!(statuses(&host, run).await, [status]);
        });
        let calls = tool.calls.lock().unwrap();
        assert_eq!(*calls, vec![calls[0]; times]);
    }
}

#[tokio::test]
async fn cancel_drops_an_own_tool_and_events_go_on_from_a_cursor() {
    let (world, tool) = (World::new().script([calls([post("hang")]), say("Done.")]), Ledger::default());
    let host = builder(&world).tool(tool.clone()).build().unwrap();
    let run = host.start("Go").await.unwrap().id();
    tool.began.notified().await;
    let mut events = host.follow(run, 3);
    assert_eq!(host.cancel(run).await.unwrap().status, RunStatus::Cancelled);
    let mut seen = Vec::new();
    while let Some(event) = events.next().await {
        seen.push(json!(event.unwrap()));
    }
    assert_eq!(seen, world.journal(&run.to_string()).events()[3..]);
    assert_eq!(statuses(&host, run).await, [ToolStatus::Interrupted]);
}

#[test]
#[ignore = "needs TEST_EMBEDDER, which tests/run sets"]
fn the_refund_example_pays_once_on_whichever_lane_and_profile_the_variables_choose() {
    let example = repository().join("host/examples");
    assert!(std::fs::read_to_string(example.join("refund.rs")).unwrap().lines().count() < 60);
    let cases = [
        ("TURNHOST_PROFILE", "", "sandboxed", "pi:wasm"),
        ("TURNHOST_WORKER", "rust", "sandboxed", "rust:process"),
        ("TURNHOST_ISOLATION", "process", "sandboxed", "pi:process"),
        ("TURNHOST_PROFILE", "local-dev", "local-dev", "rust:none"),
    ];
    for (name, value, profile, lane) in cases {
        let model = format!("script/{}", example.join("refund.jsonl").display());
        let world = World::new().without("TURNHOST_WORKER").env(name, value).env("TURNHOST_MODEL", model);
        let start =
            || Live::start(world.program(std::env::var("TEST_EMBEDDER").unwrap())).finish().exits(0).stdout;
        let (first, second) = (start(), start());
        assert!(first.starts_with("parked") && second.contains("completed"), "{first}{second}");
        assert_eq!((first + &second).matches("paid 1999 cents").count(), 1);
        let run = &world.cli(&["runs", "--json"]).events()[0];
        assert_eq!(format!("{}:{}", text(&run["worker"]), text(&run["isolation"])), lane);
        assert_eq!(run["profile"], profile);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_start_that_is_dropped_at_any_point_leaves_a_working_run_or_none() {
    use std::task::Poll;

    let world = World::new().script([calls([write("a", "1")]), say("Done.")]);
    let host = world.host().build().unwrap();
    host.start("Open the store.").await.unwrap().wait().await.unwrap();
    // Each start is dropped one wait later than the last, until one gets through. Its last wait is for the store.
    let (mut waits_max, mut completed) = (1, 1);
    while completed < 6 {
        let (mut start, mut waits) = (Box::pin(host.start("Go.")), 0);
        let is_dropped = std::future::poll_fn(|context| {
            waits += 1;
            match start.as_mut().poll(context) {
                Poll::Pending if waits < waits_max => Poll::Pending,
                polled => Poll::Ready(polled.is_pending()),
            }
        });
        if is_dropped.await {
            waits_max += 1;
        } else {
            (waits_max, completed) = (1, completed + 1);
        }
    }
    let runs = || world.cli(&["runs", "--json"]).events();
    wait_until("some run that was dropped is stored", || runs().len() > completed);
    wait_until("every stored run completes", || runs().iter().all(|run| run["status"] == "completed"));
    assert!(runs().iter().all(|run| std::path::Path::new(text(&run["workspace"])).join("a").exists()));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_call_whose_task_dies_outside_the_tool_is_settled() {
    struct Brittle;
    struct Bomb;

    impl Drop for Bomb {
        fn drop(&mut self) {
            panic!("as planned");
        }
    }

    #[turnhost::async_trait]
    impl turnhost::Tool for Brittle {
        type Arguments = serde_json::Value;

        fn definition(&self) -> turnhost::ToolDefinition {
            turnhost::ToolDefinition::new("brittle", "", serde_json::json!({})).effect(turnhost::Effect::Read)
        }

        async fn call(&self, _: serde_json::Value, _: &turnhost::CallContext) -> turnhost::ToolOutput {
            // The first panic is caught with its payload, and dropping that payload is the second.
            std::panic::panic_any(Bomb)
        }
    }

    let world = World::new().script([calls([call("brittle", serde_json::json!({}))]), say("Done.")]);
    let run = world.host().tool(Brittle).build().unwrap().start("Go.").await.unwrap();
    let id = run.id().to_string();
    let outcome =
        tokio::time::timeout(std::time::Duration::from_secs(120), run.wait()).await.unwrap().unwrap();
    assert_eq!(
        (outcome.reply.as_deref(), world.journal(&id).statuses()),
        (Some("Done."), vec!["error".into()])
    );
}
