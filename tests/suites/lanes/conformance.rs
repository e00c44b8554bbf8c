//! Six lanes pass the one suite and tell the model the same, and broken workers fail it.

use std::sync::{Arc, LazyLock, Mutex};

use serde_json::{Value, json};
use turnhost::{
    Delta, Host, Model, ModelError, ModelInfo, ModelReply, ModelRequest, RunStatus, Turn, async_trait,
};

use super::{edited_python, python_folder};
use crate::support::*;

/// The manifest of the Rust loop as a wasm guest. `TEST_WASM_GUEST` names one that is built already.
static WASM_GUEST: LazyLock<String> = LazyLock::new(|| {
    std::env::var("TEST_WASM_GUEST").unwrap_or_else(|_| {
        let mut build = std::process::Command::new(repository().join("tests/wasm-guest"));
        build.arg(env!("CARGO_TARGET_TMPDIR"));
        Live::start(build).finish().exits(0).stdout.trim().to_owned()
    })
});

/// Works for thirty steps of uneven size in a small window, and notes each request.
#[derive(Clone, Default)]
struct Recorder(Arc<Mutex<Vec<Value>>>);

#[async_trait]
impl Model for Recorder {
    fn info(&self) -> ModelInfo {
        let mut info = ModelInfo::new("test/recorder");
        info.context_tokens = 8000;
        info
    }

    async fn complete(
        &self,
        request: ModelRequest<'_>,
        _: &mut (dyn for<'a> FnMut(Delta<'a>) + Send),
    ) -> Result<ModelReply, ModelError> {
        let mut messages = json!(request.messages);
        remove_call_ids(&mut messages);
        let mut requests = self.0.lock().unwrap();
        let attempts = requests
            .iter()
            .filter(|earlier| earlier["step"] == request.step && earlier["summary"] == false)
            .count();
        let ModelRequest { system, tools, step, summary, .. } = request;
        requests.push(json!({ "system": system, "tools": tools, "step": step, "summary": summary, "messages": messages }));
        let file =
            json!({ "path": format!("{step}.txt"), "content": "word ".repeat(step as usize * 37 % 500) });
        match step {
            _ if summary => Ok(ModelReply::new("Files were written.")),
            20 if attempts < 2 => Err(ModelError::overflow("the prompt is too long")),
            30 => Ok(ModelReply::new("Done.")),
            _ if step % 3 == 0 => {
                Ok(ModelReply::new("Next.").call("write", &file).call("nonesuch", &json!({})))
            }
            _ => {
                Ok(ModelReply::default().call("write", &file).call("read", &json!({ "path": file["path"] })))
            }
        }
    }
}

fn remove_call_ids(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(remove_call_ids),
        Value::Object(fields) => {
            fields.remove("call");
            fields.values_mut().for_each(remove_call_ids);
        }
        _ => {}
    }
}

#[tokio::main]
async fn requests(lane: &str) -> Vec<Value> {
    let (world, model) = (World::new(), Recorder::default());
    let host =
        Host::builder().set("home", world.home()).set("cache", cache()).model(model.clone()).build().unwrap();
    let outcome = host.start(Turn::new("Write files.").worker(lane)).await.unwrap().wait().await.unwrap();
    assert_eq!(outcome.status, RunStatus::Completed, "{outcome:?}");
    model.0.lock().unwrap().clone()
}

fn conforms(lane: &str) {
    let results = World::new().cli(&["worker", "check", "--json", lane]).exits(0).events();
    assert_eq!(results.iter().filter(|result| result["passed"] == true).count(), 17);

    static REFERENCE: LazyLock<Vec<Value>> = LazyLock::new(|| requests("rust:none"));
    assert!(
        REFERENCE.iter().filter(|request| request["summary"] == true).count() >= 3,
        "it should compact often"
    );
    let sent = requests(lane);
    for (index, (sent, reference)) in sent.iter().zip(&*REFERENCE).enumerate() {
        assert_eq!(sent, reference, "request {index} differs from that of rust:none");
    }
    assert_eq!(sent.len(), REFERENCE.len());
}

#[test]
#[ignore = "needs npm and its registry"]
fn pi_in_wasm_conforms() {
    conforms("pi:wasm");
}

#[test]
#[ignore = "needs npm and its registry"]
fn pi_in_a_process_conforms() {
    conforms("pi:process");
}

#[test]
fn rust_in_a_process_conforms() {
    conforms("rust:process");
}

#[test]
fn rust_in_the_host_conforms() {
    conforms("rust:none");
}

#[test]
#[ignore = "needs the wasm32 target, or micromamba"]
fn rust_in_wasm_conforms() {
    conforms(&WASM_GUEST);
}

#[test]
#[ignore = "needs python3"]
fn python_conforms_in_under_100_lines() {
    assert!(std::fs::read_to_string(python_folder().join("worker.py")).unwrap().lines().count() < 100);
    conforms(python_folder().to_str().unwrap());
}

#[test]
fn a_worker_that_crashes_fails_with_its_last_words() {
    let module = r#"(module (import "turnhost" "log" (func $log (param i32 i32))) (memory (export "memory") 1)
        (data (i32.const 0) "oops") (func (export "run") (call $log (i32.const 0) (i32.const 4)) unreachable))"#;
    let world = World::new();
    let manifest = world.outside_worker("wasm = 'a.wasm'", "a.wasm", wat::parse_str(module).unwrap());
    let report = world.cli(&["worker", "check", &manifest]).exits(1).stdout;
    for words in ["FAIL  plain_reply", "Say `hello`", "trapped", "oops"] {
        assert_has(&report, words);
    }
    world.cli(&["worker", "check", "./missing.toml"]).refused(&["missing.toml"]);
}

#[test]
#[ignore = "needs python3"]
fn each_broken_worker_fails_the_scenario_that_it_breaks() {
    let faults = [
        ("if \"cancel\" in frame", "if False", "cancel_in_model_call", "ignored cancel"),
        ("start[\"open_calls\"]", "[]", "park_and_resume", "claimed that the run was completed"),
        ("*answer[\"delivered\"], ", "", "steering", "not a valid conversation"),
        (
            "while len(context) < start[\"context_total\"]",
            "while False",
            "long_history",
            "should be completed",
        ),
        (
            "answer[\"message\"][\"calls\"]]",
            "answer[\"message\"][\"calls\"] if call[\"tool\"]]",
            "invalid_calls",
            "invalid_call",
        ),
        (
            "compact(context, keep_tail=not squeezed)",
            "finish(\"parked\")",
            "compaction",
            "claimed that the run was parked",
        ),
    ];
    for (from, to, scenario, words) in faults {
        let world = World::new();
        let results =
            world.cli(&["worker", "check", "--json", &edited_python(&world, from, to)]).exits(1).events();
        let result = results.iter().find(|result| result["scenario"] == scenario).unwrap();
        assert_eq!((&results[0]["passed"], &result["passed"]), (&json!(true), &json!(false)), "{scenario}");
        assert_has(text(&result["explanation"]), words);
    }
}

#[test]
fn only_the_named_scenarios_are_reported_and_one_that_cannot_apply_is_left_out() {
    let check = |flags: &[&str]| World::new().cli(&[&["worker", "check", "rust:none"], flags].concat());
    assert_eq!(
        check(&["--only", "masking", "--only", "denial"]).exits(0).stdout,
        "ok    denial\n-     masking is left out\n      The loop does not ask for `mask`.\n\
         1 of 1 scenarios passed. Left out: 1.\n"
    );
    let result = check(&["--only", "masking", "--json"]).exits(0).events().remove(0);
    assert_eq!((&result["passed"], &result["left_out"]), (&json!(false), &json!(true)));
    check(&["--only", "denail"]).refused(&["did you mean denial?"]);
}

#[test]
#[ignore = "needs python3"]
fn a_slow_scenario_says_that_it_is_running() {
    let world = World::new();
    let slow = edited_python(
        &world,
        "    sent = len(context)\n",
        "    sent = len(context)\n    __import__('time').sleep(3)\n",
    );
    let checked = world.cli(&["worker", "check", &slow, "--only", "plain_reply"]).exits(0);
    assert_has(&checked.stderr, "plain_reply is running after");
}
