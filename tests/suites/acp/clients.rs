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
    let world =
        World::new().env("TURNHOST_PROFILE", "contained").env("ACP_RUNNER_REQUESTED_MODEL", "script/demo");
    let launcher = world.path("launcher");
    fs::write(&launcher, format!("#!/bin/sh\nexec '{}' acp\n", env!("CARGO_BIN_EXE_turnhost"))).unwrap();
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
    assert_has(&world.read("logs/acp-events.jsonl"), "ok: the sum of 1 to 10 is 55");
}
