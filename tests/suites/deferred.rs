//! A caller's own tools, over HTTP and in the library.

use std::{collections::BTreeMap, time::Duration};

use serde_json::{Value, json};
use turnhost::{ApprovalKind, ErrorCode, ParkReason, RunStatus, ToolDefinition, ToolOutput, Turn};

use super::kills::{Dice, setting};
use crate::support::{
    postgres::Postgres,
    provider::{Api, Provider, Reply},
    *,
};

fn schema() -> Value {
    json!({ "type": "object", "properties": { "order": { "type": "integer" } }, "required": ["order"] })
}

fn tool(name: &str) -> Value {
    json!({ "name": name, "description": "Refunds an order.", "schema": schema() })
}

fn refund(order: impl Into<Value>) -> Value {
    call("refund", json!({ "order": order.into() }))
}

/// The paths for the results of the calls that the run at `path` is parked for.
#[track_caller]
fn waiting(server: &Server, path: &str) -> Vec<String> {
    let run = server.settle(path);
    assert_eq!((text(&run["status"]), text(&run["reason"])), ("parked", "tool_result"));
    let path_of = |call: &Value| format!("{path}/results/{}", text(&call["call"]));
    run["pending"].as_array().unwrap().iter().map(path_of).collect()
}

fn journal(world: &World, path: &str) -> Ran {
    world.journal(path.rsplit('/').next().unwrap())
}

fn calls_are_answered_from_outside(world: World) {
    let provider = Provider::replying([
        Reply::calls([refund("42"), refund("many"), refund(7), write("after", "x")]),
        Reply::say("Done."),
    ]);
    let world = world.provider(&provider, Api::Chat);
    let server = world.serve(&[]);
    let path = server.start(json!({ "tools": [tool("refund")] }));
    let [first, second] = &waiting(&server, &path)[..] else { panic!() };
    assert!(provider.last().tools.contains(&"refund".to_owned()));
    let pending = &server.get(&path).json(200)["pending"][0];
    assert_eq!((&pending["kind"], &pending["arguments"]), (&json!("result"), &json!({ "order": 42 })));
    assert_eq!(server.get(&format!("{path}/approvals")).json(200), json!({ "approvals": [] }));
    server
        .post(&first.replace("results", "approvals"), json!({ "decision": "approve" }))
        .problem(404, "not_found");
    server.post(&format!("{path}/results/nonesuch"), json!({ "output": "" })).problem(404, "not_found");
    assert_eq!(world.processes(), [server.process.pid()], "a run that waits holds a process");

    let claim = server.post(&format!("{first}/claim"), json!({ "timeout": "1h" })).json(200)["claim"].clone();
    assert_eq!(server.post(second, json!({ "error": "No such order." })).json(200)["status"], "parked");
    server.process.crash();

    let server = world.serve(&[]);
    assert_eq!(waiting(&server, &path), [first.as_str()]);
    server.post(&format!("{first}/claim"), json!({})).problem(409, "conflict");
    server.post(&format!("{first}/claim"), json!({ "claim": claim })).json(200);
    server.post(&format!("{second}/claim"), json!({})).problem(409, "conflict");
    server.post(first, json!({ "output": { "cents": 500 } })).json(200);
    assert_eq!(server.settle(&path)["reply"], "Done.");
    let results = provider.last().results().join("\n");
    for part in [r#"{"cents":500}"#, "The arguments are not valid", "No such order."] {
        assert_has(&results, part);
    }

    server.post(first, json!({ "output": { "cents": 500 } })).json(200);
    server.post(first, json!({ "output": { "cents": 501 } })).problem(409, "conflict");
    server.post(second, json!({ "output": "No such order." })).problem(409, "conflict");
    let journal = journal(&world, &path);
    assert_eq!(journal.statuses(), ["invalid", "error", "ok", "ok"]);
    assert_eq!(journal.each("tool.deferred", "tool"), ["refund"; 2]);
    assert_eq!(journal.each("tool.started", "tool"), ["write"]);
    world.cli(&["replay", &journal.id()]).exits(0);
    assert_has(&world.cli(&["export", &journal.id(), "--format", "atif"]).exits(0).stdout, "tool.deferred");
}

#[test]
fn a_deferred_call_parks_its_run_outlasts_its_server_and_takes_the_first_result() {
    calls_are_answered_from_outside(World::new());
}

#[test]
#[ignore = "needs TEST_POSTGRES_BIN, which tests/run sets"]
fn a_deferred_call_is_the_same_on_postgres() {
    let server = Postgres::shared();
    calls_are_answered_from_outside(World::new().env("TURNHOST_STORE", server.url(&server.database())));
}

#[test]
fn an_expired_claim_leaves_the_call_unknown_and_only_a_safe_one_can_be_claimed_again() {
    let world = World::new().script([calls([call("quote", json!({ "order": 1 })), refund(1)]), say("Done.")]);
    let server = world.serve(&[]);
    let mut quote = tool("quote");
    quote["replay_safe"] = true.into();
    let path = server.start(json!({ "tools": [tool("refund"), quote] }));
    let [safe, unsafe_] = &waiting(&server, &path)[..] else { panic!() };
    for call in [safe, unsafe_] {
        server.post(&format!("{call}/claim"), json!({ "timeout": "1ms" })).json(200);
    }
    wait_until("the claim expires", || waiting(&server, &path) == [safe.as_str()]);
    server.post(&format!("{unsafe_}/claim"), json!({})).problem(409, "conflict");
    assert_has(&server.post(unsafe_, json!({ "output": "Late." })).problem(409, "conflict"), "claim expired");

    server.post(&format!("{safe}/claim"), json!({})).json(200);
    server.post(safe, json!({ "output": "5" })).json(200);
    assert_eq!(server.settle(&path)["status"], "completed");
    let journal = journal(&world, &path);
    assert_eq!(journal.statuses(), ["unknown", "ok"]);
    assert_has(&journal.outputs()[0], "may have had its effect");
}

#[test]
fn rules_judge_a_deferred_call_before_anyone_can_claim_it() {
    let rule = r#"rules = [{ tool = "refund", argument = "order", pattern = "13", action = "deny" }]"#;
    let world = World::new().config(rule).script([calls([refund(13), refund(1), refund(2)]), say("Done.")]);
    let server = world.serve(&[]);
    let path = server.start(json!({ "tools": [tool("refund")], "ask": ["refund"] }));
    let asked = server.settle(&path);
    assert_eq!(asked["reason"], "approval");
    for (index, decision) in ["approve", "deny"].into_iter().enumerate() {
        let call = text(&asked["pending"][index]["call"]);
        server.post(&format!("{path}/results/{call}/claim"), json!({})).problem(404, "not_found");
        server.post(&format!("{path}/results/{call}"), json!({ "output": "" })).problem(404, "not_found");
        server.post(&format!("{path}/approvals/{call}"), json!({ "decision": decision })).json(200);
    }
    let [approved] = &waiting(&server, &path)[..] else { panic!() };
    assert_has(&world.cli(&["show", text(&asked["run"])]).exits(0).stdout, "waits for its result");

    server.post(&format!("{path}/cancel"), json!({})).json(200);
    server.post(&format!("{approved}/claim"), json!({})).problem(409, "run_finished");
    server.post(approved, json!({ "output": "Late." })).problem(409, "run_finished");
    assert_eq!(journal(&world, &path).statuses(), ["denied", "denied", "unknown"]);
}

#[test]
fn a_result_is_masked_and_capped_like_any_other() {
    let read = call("read", json!({ "path": "output://1", "offset": 9000, "limit": 1 }));
    let world = World::new().script([calls([refund(1)]), calls([read]), say("Done.")]);
    let server = world.serve(&[]);
    let mut leaky = tool("refund");
    leaky["description"] = TOKEN.into();
    leaky["schema"]["title"] = TOKEN.into();
    let path = server.start(json!({ "tools": [leaky] }));
    let result = waiting(&server, &path).remove(0);
    server.post(&result, json!({ "output": "x".repeat((1 << 20) + 1) })).problem(413, "limit_exceeded");
    let lines: String = (1..=20_000).map(|number| format!("line {number}\n")).collect();
    server.post(&result, json!({ "output": lines + TOKEN })).json(200);
    server.settle(&path);
    let outputs = journal(&world, &path).outputs();
    assert!(outputs[0].len() <= 32 * 1024 && !outputs[0].contains("line 9000\n"));
    assert_has(&outputs[1], "line 9000");
    assert!(!server.get(&format!("{path}/export?format=receipt")).text(200).contains(TOKEN));
}

#[test]
fn a_bad_tool_or_claim_is_refused_with_its_cause() {
    let world = World::new().config("[mcp.files]\ncommand = \"/nonesuch\"").script([say("Done.")]);
    let server = world.serve(&[]);
    let with_schema = |schema: Value| json!([{ "name": "refund", "schema": schema }]);
    let deep = (0..70).fold(json!({}), |inner, _| json!({ "not": inner }));
    for (tools, status, cause) in [
        (json!([tool("shell")]), 400, "belongs to the host"),
        (json!([tool("http")]), 400, "belongs to the host"),
        (json!([tool("files__read")]), 400, "belongs to the host"),
        (json!([tool("refund"), tool("refund")]), 400, "name of another tool"),
        (json!([tool("re fund")]), 400, "letters, digits"),
        (with_schema(json!([])), 400, "not a JSON object"),
        (with_schema(json!({ "type": "string" })), 400, "must have the type"),
        (with_schema(json!({ "required": 1 })), 400, "not a valid JSON Schema"),
        (with_schema(json!({ "$ref": "#/$defs/missing" })), 400, "not a valid JSON Schema"),
        (with_schema(deep), 413, "nests more than 64"),
        (with_schema(json!({ "title": "x".repeat(70_000) })), 413, "64 KiB"),
        (json!(vec![tool("refund"); 129]), 413, "128 tools"),
    ] {
        assert_has(text(&server.try_start(json!({ "tools": tools })).json(status)["detail"]), cause);
    }
    let misspelt = server.try_start(json!({ "tools": [tool("refund")], "ask": ["refnud"] }));
    assert_has(&misspelt.problem(400, "invalid_input"), "refund");
    assert_eq!(server.get("/v1/runs").json(200)["runs"], json!([]));

    let world = World::new().script([calls([refund(1)])]);
    let server = world.serve(&[]);
    let claim = format!("{}/claim", waiting(&server, &server.start(json!({ "tools": [tool("refund")] })))[0]);
    for body in [json!({ "timeout": 0 }), json!({ "timeout": "2days" }), json!({ "claim": "a\0" })] {
        server.post(&claim, body).problem(400, "invalid_input");
    }
}

#[tokio::test]
async fn the_library_defers_calls_with_no_server_and_a_fork_keeps_the_tools() {
    let world = World::new().script([calls([refund(1), refund(2)]), say("Done.")]);
    let host = world.host().build().unwrap();
    let tool = ToolDefinition::new("refund", "Refunds an order.", schema());
    let turn = Turn::new("Refund.").key("k").attended();
    let run = host.start(turn.clone().deferred_tool(tool.clone())).await.unwrap();
    let (id, parked) = (run.id(), run.wait().await.unwrap());
    assert_eq!((parked.reason, parked.pending[0].kind), (Some(ParkReason::ToolResult), ApprovalKind::Result));
    let other = host.start(turn.deferred_tool(tool.replay_safe())).await;
    assert_eq!(other.err().unwrap().code, ErrorCode::Conflict);

    let (answered, abandoned) = (parked.pending[0].call, parked.pending[1].call);
    host.claim_call(id, abandoned, "mine", Duration::from_nanos(1)).await.unwrap();
    host.claim_call(id, answered, "mine", Duration::from_secs(3600)).await.unwrap();
    host.complete_call(id, answered, ToolOutput::ok("Refunded.")).await.unwrap();
    assert_eq!(host.resume(id).await.unwrap().wait().await.unwrap().status, RunStatus::Completed);
    assert_eq!(world.journal(&id.to_string()).statuses(), ["ok", "unknown"]);

    let fork = host.fork(id, 0, Turn::default()).await.unwrap().wait().await.unwrap();
    assert_eq!((fork.reason, fork.pending.len()), (Some(ParkReason::ToolResult), 2));
}

#[test]
#[ignore = "needs npm and its registry"]
fn pi_parks_for_a_deferred_call_and_goes_on() {
    let world = World::new().env("TURNHOST_WORKER", "pi").script([calls([refund(1)]), say("Done.")]);
    let server = world.serve(&[]);
    let path = server.start(json!({ "tools": [tool("refund")] }));
    server.post(&waiting(&server, &path)[0], json!({ "output": "Refunded." })).json(200);
    assert_eq!(server.settle(&path)["reply"], "Done.");
    assert_eq!(journal(&world, &path).outputs(), ["Refunded."]);
}

/// The server is killed at random moments, and a second client then tries for the same calls. `KILLS` says how often.
#[test]
fn no_deferred_call_is_claimed_twice_or_loses_its_result_across_kills() {
    let (kills, mut dice) = (setting("KILLS", 12), Dice(setting("KILLS_SEED", 1)));
    let step = json!({ "calls": [refund("{step}"), refund("1{step}")], "repeat": 400 });
    let world = World::new().script([step]);
    let mut server = world.serve(&[]);
    let mut path = server.start(json!({ "tools": [tool("refund")] }));
    let (mut paths, mut acknowledged) = (vec![path.clone()], BTreeMap::new());
    for kill in 1..=kills {
        let calls = waiting(&server, &path);
        for call in &calls {
            server.post(&format!("{call}/claim"), json!({ "claim": "first", "timeout": "1h" })).json(200);
        }
        // With every result stored, the kill falls in the resume, the next step or the next deferral.
        let (answered, open) = calls.split_at(calls.len() - usize::from(dice.below(4) == 0));
        for call in answered {
            let output = format!("result {}", acknowledged.len());
            server.post(call, json!({ "output": output })).json(200);
            acknowledged.insert(call.rsplit('/').next().unwrap().to_owned(), output);
        }
        std::thread::sleep(Duration::from_micros(dice.below(15_000)));
        server.process.crash();
        server = world.serve(&[]);
        for call in answered.iter().chain(open) {
            server.post(&format!("{call}/claim"), json!({ "claim": "second" })).problem(409, "conflict");
        }
        // A run that is killed again and again is taken up ever later, unless someone asks.
        server.post(&format!("{path}/resume"), json!({})).json(202);
        if kill % 300 == 0 {
            waiting(&server, &path);
            path = server.start(json!({ "tools": [tool("refund")] }));
            paths.push(path.clone());
        }
    }
    waiting(&server, &path);
    let (mut stored, mut deferred) = (Vec::new(), Vec::new());
    for journal in paths.iter().map(|path| journal(&world, path)) {
        stored.extend(journal.each("tool.completed", "call").into_iter().zip(journal.outputs()));
        deferred.extend(journal.each("tool.deferred", "call"));
    }
    stored.sort();
    assert_eq!(stored, Vec::from_iter(acknowledged));
    deferred.sort();
    assert!(deferred.windows(2).all(|pair| pair[0] != pair[1]), "a call is deferred twice");
}
