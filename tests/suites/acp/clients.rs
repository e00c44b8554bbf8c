//! Other projects' own clients.

use std::{fs, os::unix::fs::PermissionsExt};

use super::*;
use crate::support::provider::{Api, Provider, Reply};

#[test]
#[ignore = "needs TEST_CHECKERS_PYTHON, which tests/run sets"]
fn the_official_client_drives_a_permission_request_a_cancel_and_a_load() {
    let replies =
        [Reply::calls([shell("touch allowed")]), Reply::say("Done."), Reply::calls([shell("sleep 600")])];
    let provider = Provider::replying(replies);
    let world = World::new().provider(&provider, Api::Chat).without("TURNHOST_WORKER");
    let mut client = world.checkers_python();
    client.arg(repository().join("tests/checkers/acp_client.py"));
    client.args([env!("CARGO_BIN_EXE_turnhost"), "acp", "--ask", "shell"]);
    let ran = Live::start(client).finish().exits(0);
    // The client logs a message that does not fit its schema, and carries on.
    assert!(!ran.stderr.contains("Traceback"), "{}", ran.stderr);
    let expected = json!({
        "stops": ["end_turn", "cancelled"],
        "asked": ["shell touch allowed", "shell sleep 600"],
        "replayed": "First.Done.Second.",
    });
    assert_eq!(ran.events(), [expected]);
    assert!(world.workspace().join("allowed").exists());
    assert_eq!(statuses(&world), ["completed", "cancelled"]);
}

#[test]
#[ignore = "needs TEST_CHECKERS_PYTHON and TEST_HARBOR_PYTHONPATH, which tests/run sets"]
fn the_runner_that_harbor_puts_in_a_container_chooses_the_model_and_gets_the_work_done() {
    let world = World::new().env("ACP_RUNNER_REQUESTED_MODEL", "script/demo");
    assert_has(&run_harbors_runner(&world), "ok: the sum of 1 to 10 is 55");
}

#[test]
#[ignore = "needs TEST_CHECKERS_PYTHON and TEST_HARBOR_PYTHONPATH, which tests/run sets"]
fn the_manuals_set_up_for_harbor_leaves_the_verifier_its_files_and_its_server() {
    let world = World::new().env("FROM_IMAGE", "kept");
    let (home, far) = (world.path("user"), world.path("far"));
    fs::create_dir(&home).unwrap();
    let command =
        format!("echo $FROM_IMAGE > ~/seen; {LOGGING_SERVER} until test -s port; do sleep 0.05; done");
    let world = world
        .env("HOME", home)
        .script([calls([shell(&command), write(far.to_str().unwrap(), "far")]), say("Done.")]);
    run_harbors_runner(&world);
    let found = [world.path("user/seen"), far].map(|file| fs::read_to_string(file).unwrap_or_default());
    assert_serves(&world.read("port"));
    let world = world.env("TURNHOST_PROFILE", "contained");
    world.cli(&["sandbox", "stop", text(&world.sandboxes()[0]["sandbox"])]).exits(0);
    assert_eq!(found, ["kept\n", "far"]);
}

/// Starts turnhost as the manual's entry for Harbor says, and gives the events.
fn run_harbors_runner(world: &World) -> String {
    let manual = fs::read_to_string(repository().join("docs/acp.md")).unwrap();
    let entry = manual.split("```json").find(|block| block.contains("\"distribution\"")).unwrap();
    let entry: Value = serde_json::from_str(entry.split("```").next().unwrap()).unwrap();
    let local = &entry["distribution"]["local"];
    let variables = local["env"].as_object().unwrap().iter().map(|(name, value)| format!("{name}={value}"));
    let arguments = local["args"].as_array().unwrap().iter().map(Value::to_string);
    let words: Vec<_> =
        variables.chain([format!("'{}'", env!("CARGO_BIN_EXE_turnhost"))]).chain(arguments).collect();
    let launcher = world.path("launcher");
    fs::write(&launcher, format!("#!/bin/sh\nexec env {}\n", words.join(" "))).unwrap();
    fs::set_permissions(&launcher, fs::Permissions::from_mode(0o700)).unwrap();
    // By its path, since importing its package would need the rest of Harbor's dependencies.
    let run = "import runpy, sysconfig\n\
        runpy.run_path(sysconfig.get_path('purelib') + '/harbor/agents/installed/acp_runner.py', run_name='__main__')";
    let mut runner = world.checkers_python();
    runner.env(
        "PYTHONPATH",
        std::env::var("TEST_HARBOR_PYTHONPATH").expect("tests/checkers/setup prints this"),
    );
    runner.args(["-c", run, "--instruction=Go.", "--logs-dir=logs", "--launcher"]).arg(launcher);
    let ran = Live::start(runner).finish();
    let summary: Value = serde_json::from_str(&world.read("logs/acp-summary.json")).expect(&ran.stderr);
    assert_eq!(summary["prompt_response"]["stopReason"], "end_turn", "{summary}");
    world.read("logs/acp-events.jsonl")
}
