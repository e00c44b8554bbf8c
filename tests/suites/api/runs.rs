//! Starting, listing, approving, steering, resuming, cancelling and exporting.

use std::collections::BTreeSet;

use rustix::process::Signal;
use serde_json::{Value, json};

use super::{file, hold, release};
use crate::support::*;

#[test]
fn a_run_is_described_and_exported_as_the_command_line_does_it() {
    let world = World::new().script([calls([shell("echo $GREETING > said")]), say("Done.")]);
    let server = world.serve(&[]);
    let path = server.start(json!({ "env": { "GREETING": "hello" } }));
    let run = server.settle(&path);
    assert_eq!((text(&run["status"]), text(&run["reply"])), ("completed", "Done."));
    let mut shown = world.show(text(&run["run"]));
    shown.as_object_mut().unwrap().remove("files").unwrap();
    assert_eq!((file(&run, "said"), &run), ("hello\n".into(), &shown));

    for format in ["atif", "pinchbench", "receipt"] {
        let printed = world.cli(&["export", text(&run["run"]), "--format", format]).exits(0).stdout;
        assert_eq!(server.get(&format!("{path}/export?format={format}")).text(200).trim(), printed.trim());
    }
    assert_has(&server.get(&format!("{path}/export?format=atiff")).problem(400, "invalid_input"), "atif?");
    server.post(&format!("{path}/input"), json!({ "text": "More." })).problem(409, "run_finished");
    assert_eq!(server.post(&format!("{path}/resume"), json!({})).json(202), run);
    assert_eq!(server.post(&format!("{path}/cancel"), json!({})).json(200), run);
}

#[test]
fn the_document_names_every_field_that_is_sent() {
    let world = World::new().script([calls([write("a", "b")])]);
    let server = world.serve(&[]);
    let run = server.settle(&server.start(json!({ "ask": ["write"] })));
    let sandbox = server.get(&format!("/v1/sandboxes/{}", text(&run["sandbox"]))).json(200);
    let schemas = &server.get("/openapi.json").json(200)["components"]["schemas"];
    let keys = |object: &Value| object.as_object().unwrap().keys().cloned().collect::<BTreeSet<_>>();
    let sent =
        [("Run", &run), ("Usage", &run["usage"]), ("PendingCall", &run["pending"][0]), ("Sandbox", &sandbox)];
    for (name, sent) in sent {
        // An optional field is sent only for a run that uses its feature.
        let required: BTreeSet<String> = serde_json::from_value(schemas[name]["required"].clone()).unwrap();
        assert!(keys(sent).is_subset(&keys(&schemas[name]["properties"])), "{name}: {sent}");
        assert!(required.is_subset(&keys(sent)), "{name}: {sent}");
    }
}

#[test]
fn a_key_gives_one_run_however_often_and_at_once_it_is_sent() {
    let world = World::new().script([calls([shell("echo once >> log")]), say("Done.")]);
    let server = world.serve(&[]);
    let client = &*server;
    let start = |body: &[u8]| client.send("POST /v1/runs", &[("idempotency-key", "order-7")], body);
    let ids: BTreeSet<_> = std::thread::scope(|scope| {
        let starts = [(); 6]
            .map(|()| scope.spawn(|| text(&start(br#"{"prompt": "Pay."}"#).json(201)["run"]).to_owned()));
        starts.into_iter().map(|start| start.join().unwrap()).collect()
    });
    assert_eq!(ids.len(), 1);
    assert_eq!(file(&server.settle(&format!("/v1/runs/{}", ids.first().unwrap())), "log"), "once\n");
    assert_has(&start(br#"{"prompt": "Pay twice."}"#).problem(409, "conflict"), "order-7");
}

#[test]
fn the_last_decision_resumes_the_run_and_a_contradiction_is_refused() {
    let world = World::new().script([calls([write("kept", "new\n"), shell("echo x > gone")]), say("Done.")]);
    let server = world.serve(&[]);
    let path = server.start(json!({ "ask": ["write", "shell"] }));
    let parked = server.settle(&path);
    server.try_start(json!({ "thread": parked["thread"] })).problem(409, "thread_busy");
    let asked = &server.get(&format!("{path}/approvals")).json(200)["approvals"];
    assert_has(text(&asked[0]["diff"]), "+new\n");
    assert_eq!(
        (&asked[1]["diff"], &asked[1]["arguments"]),
        (&Value::Null, &parked["pending"][1]["arguments"])
    );

    let decide =
        |index: usize, body| server.post(&format!("{path}/approvals/{}", text(&asked[index]["call"])), body);
    assert_eq!(
        decide(0, json!({ "decision": "approve" })).json(200)["pending"],
        json!([parked["pending"][1]])
    );
    decide(0, json!({ "decision": "approve" })).json(200);
    decide(0, json!({ "decision": "deny" })).problem(409, "conflict");
    decide(1, json!({ "decision": "approve", "always": true })).problem(403, "forbidden");
    let decided = decide(1, json!({ "decision": "deny", "reason": "not now", "by": "ada" })).json(200);
    assert_ne!(decided["status"], "parked");

    let run = server.settle(&path);
    assert_eq!(
        (text(&run["status"]), &*file(&run, "kept"), &*file(&run, "gone")),
        ("completed", "new\n", "")
    );
    let journal = world.journal(text(&run["run"]));
    assert_eq!(journal.each("approval.decided", "by"), ["http", "http:ada"]);
    assert_has(&journal.outputs().concat(), "not now");
    server
        .post(&format!("{path}/approvals/nosuchone"), json!({ "decision": "deny" }))
        .problem(404, "not_found");
}

#[test]
fn a_history_may_have_another_programs_call_ids_and_no_false_image() {
    let world = World::new().script([say("Done.")]);
    let server = world.serve(&[]);
    let mut history = json!([
        { "role": "user", "text": "Look." },
        { "role": "assistant", "text": "", "calls": [{ "call": "call_1", "tool": "read", "arguments": {} }] },
        { "role": "tool", "call": "call_1", "tool": "read", "status": "ok", "output": "a" },
    ]);
    assert_eq!(server.settle(&server.start(json!({ "history": history })))["status"], "completed");
    history[0]["images"] = json!([{ "media_type": "image/png", "base64": "bm90IGEgUE5H" }]);
    server.try_start(json!({ "history": history })).problem(400, "invalid_input");
}

#[test]
fn a_parked_run_takes_input_and_goes_on_with_a_higher_budget() {
    let world = World::new().script([calls([write("a", "1")]), say("Done.")]);
    let server = world.serve(&[]);
    let path = server.start(json!({ "max_steps": 1 }));
    assert_eq!(server.settle(&path)["reason"], "budget");
    assert_eq!(
        server.post(&format!("{path}/input"), json!({ "text": "Be brief." })).json(202)["status"],
        "parked"
    );
    server.post(&format!("{path}/resume"), json!({ "max_steps": 501 })).problem(403, "forbidden");
    server.post(&format!("{path}/resume"), json!({ "max_steps": 5, "timeout": "10m" })).json(202);
    let run = server.settle(&path);
    assert_eq!(run["status"], "completed");
    assert_eq!(world.journal(text(&run["run"])).each("input.received", "text"), ["Be brief."]);
}

#[test]
fn the_queue_is_bounded_and_listed_in_pages_and_its_runs_can_be_cancelled() {
    let world = World::new().script([calls([hold()]), say("Done.")]);
    let server = world.serve(&["--max-runs", "1"]);
    let live = server.start(json!({}));
    let queued: Vec<_> = (0..64).map(|_| server.start(json!({}))).collect();
    let refused = server.try_start(json!({}));
    assert_eq!(refused.header("retry-after"), "1");
    refused.problem(429, "queue_full");

    let (mut listed, mut before) = (Vec::new(), Some(String::new()));
    while let Some(cursor) = before {
        let page = server.get(&format!("/v1/runs?status=queued&limit=30{cursor}")).json(200);
        listed.extend(
            page["runs"].as_array().unwrap().iter().map(|run| format!("/v1/runs/{}", text(&run["run"]))),
        );
        before = page["next"].as_str().map(|next| format!("&before={next}"));
    }
    listed.reverse();
    assert_eq!(listed, queued);

    assert_eq!(server.post(&format!("{}/cancel", queued[0]), json!({})).json(200)["status"], "cancelled");
    server.start(json!({}));
    server.get(&format!("{live}/events")).until("tool.started");
    assert_eq!(server.post(&format!("{live}/cancel"), json!({})).json(200)["status"], "cancelled");
    assert_eq!(server.get(&format!("{live}/events")).until("tool.completed")["status"], "interrupted");
}

#[test]
fn sigterm_lets_a_tool_finish_and_the_next_server_goes_on() {
    // The files make the last snapshot slow, so the worker asks for the next reply before the run is handed back.
    let held = shell("until [ -e go ]; do sleep 0.02; done; echo once >> log; touch $(seq 300)");
    let world = World::new().script([calls([held]), say("Done.")]);
    let first = world.serve(&[]);
    let path = first.start(json!({}));
    let mut events = first.get(&format!("{path}/events"));
    events.until("tool.started");
    first.process.signal(Signal::TERM);
    wait_until("it drains", || first.get("/healthz").status == 503);
    assert_eq!(first.try_start(json!({})).json(201)["status"], "queued");
    release(&first, &path);
    assert!(events.events().all(|event| event["type"] != "run.stopped"));
    first.process.finish().exits(0);

    let second = world.serve(&[]);
    let run = second.settle(&path);
    assert_eq!((text(&run["status"]), &*file(&run, "log")), ("completed", "once\n"));
    assert_eq!(world.journal(text(&run["run"])).statuses(), ["ok"]);
}

#[test]
fn an_approval_that_is_repeated_after_a_crash_does_not_run_its_call_again() {
    let world = World::new().script([calls([hold()]), say("Done.")]);
    let server = world.serve(&[]);
    let path = server.start(json!({ "ask": ["shell"] }));
    let call = format!("{path}/approvals/{}", text(&server.settle(&path)["pending"][0]["call"]));
    let approval = |kind: &str| json!({ "decision": "approve", "kind": kind });
    server.post(&call, approval("aproval")).problem(400, "invalid_input");
    server.post(&call, approval("approval")).json(200);
    server.get(&format!("{path}/events")).until("tool.started");
    server.process.crash();

    let server = world.serve(&[]);
    assert_eq!(server.settle(&path)["reason"], "unknown_outcome");
    assert_has(&server.post(&call, approval("approval")).problem(409, "conflict"), "unknown_outcome");
    release(&server, &path);
    server.post(&call, approval("unknown_outcome")).json(200);
    assert_eq!(server.settle(&path)["status"], "completed");
}
