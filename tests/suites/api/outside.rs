//! The server as other people's programs find it: Schemathesis, and the official parsers of metrics and traces.

use std::{fs, process::Command};

use serde_json::{Value, json};

use crate::support::{provider::*, *};

const PRICES: &str = "[providers.compat]\nprices = { input = 2.0, output = 8.0 }";

fn python(world: &World) -> Command {
    world.program(std::env::var("TEST_API_PYTHON").expect("tests/run sets TEST_API_PYTHON"))
}

/// What `tests/api/decode.py` makes of `bytes`.
fn decode(world: &World, kind: &str, bytes: &[u8]) -> Vec<Value> {
    fs::write(world.path("encoded"), bytes).unwrap();
    let mut decoder = python(world);
    decoder.arg(repository().join("tests/api/decode.py")).arg(kind).arg(world.path("encoded"));
    Live::start(decoder).finish().exits(0).events()
}

#[test]
#[ignore = "needs TEST_API_PYTHON, which tests/run sets"]
fn schemathesis_finds_no_server_error_and_no_answer_outside_the_document() {
    let world = World::new().script([calls([write("a", "b")]), say("Done.")]);
    let server = world.serve(&[]);
    // Real ids to draw on, so that requests get past the look-up.
    let runs = [json!({ "ask": ["write"] }), json!({ "max_steps": 1 }), json!({})]
        .map(|run| server.settle(&server.start(run)));
    let ids = json!({
        "run": runs.iter().map(|run| &run["run"]).collect::<Vec<_>>(),
        "path": ["a", ".", "new/file"],
        "call": [runs[0]["pending"][0]["call"]],
        "sandbox": [runs[0]["sandbox"], runs[2]["sandbox"], server.post("/v1/sandboxes", json!({})).json(201)["sandbox"]],
    });
    let settings = ids.as_object().unwrap().iter().map(|(name, values)| {
        format!("dictionaries.{name}.values = {values}\nparameters.\"path.{name}\" = {{ dictionary = \"{name}\", probability = 0.7 }}\n")
    });
    fs::write(world.workspace().join("schemathesis.toml"), settings.collect::<String>()).unwrap();

    let checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_headers_conformance,\
        response_schema_conformance,negative_data_rejection,unsupported_method,ignored_auth";
    let mut fuzzer = python(&world);
    fuzzer.args([
        "-m",
        "schemathesis.cli",
        "run",
        &format!("{}/openapi.json", server.url()),
        "--checks",
        checks,
    ]);
    fuzzer.args([
        "--header",
        &format!("Authorization: Bearer {TOKEN}"),
        "--max-examples",
        "15",
        "--seed",
        "1",
    ]);
    fuzzer.args(["--request-timeout", "120", "--suppress-health-check", "all", "--no-color"]);
    let report = Live::start(fuzzer).finish().exits(0).stdout;
    println!("{report}");
    assert_has(&report, "Tested: 22");
    server.stop();
}

#[test]
#[ignore = "needs TEST_API_PYTHON, which tests/run sets"]
fn metrics_count_each_event_once_and_take_no_label_from_outside() {
    let provider = Provider::replying([
        Reply::calls([write("a", "b"), call("made-up", json!({})), shell("exit 1")]).usage(1000, 100),
        Reply::say("Done.").usage(2000, 50),
    ]);
    let world = World::new().provider(&provider, Api::Chat).config(PRICES);
    let server = world.serve(&["--max-runs", "3"]);
    let path = server.start(json!({ "ask": ["shell"] }));
    let call = server.settle(&path)["pending"][0]["call"].clone();
    server.post(&format!("{path}/approvals/{}", text(&call)), json!({ "decision": "approve" })).json(200);
    server.get("/made-up").problem(404, "not_found");
    let metrics = || server.get("/metrics").text(200);
    wait_until("it is counted", || {
        ["status=\"completed\"", "runs_live 0"].iter().all(|part| metrics().contains(part))
    });

    let samples = decode(&world, "metrics", metrics().as_bytes()).remove(0);
    for (name, value) in [
        ("runs_max", 3.0),
        ("runs_started_total", 1.0),
        ("runs_resumed_total", 1.0),
        ("runs_stopped_total parked approval", 1.0),
        ("model_duration_seconds_count", 2.0),
        ("model_tokens_total input", 3000.0),
        ("model_tokens_total output", 150.0),
        ("model_cost_usd_total", 0.0072),
        ("tool_calls_total write ok", 1.0),
        ("tool_calls_total shell error", 1.0),
        ("tool_calls_total invalid", 1.0),
        ("tool_duration_seconds_count shell", 1.0),
        ("approvals_decided_total approve", 1.0),
        ("http_requests_total /v1/runs 201", 1.0),
        ("http_requests_total 404", 1.0),
    ] {
        let found = samples[format!("turnhost_{name}")].as_f64();
        assert!(found.is_some_and(|found| (found - value).abs() < 1e-9), "{name} in {samples:#}");
    }
    assert!(!samples.to_string().contains("made-up"));
}

/// The spans of one run, as a collector gets them from a server that is then stopped.
fn spans(variables: &[(&str, &str)]) -> Vec<Value> {
    let collector = Service::answering(200, "");
    let mut step = calls([shell("echo private-output; exit 1"), call("private-tool", json!({}))]);
    step["usage"] = json!({ "input_tokens": 70, "cached_tokens": 20, "output_tokens": 9 });
    let world = World::new().script([step, say("private-reply")]).env("NO_PROXY", "127.0.0.1");
    let world = world
        .env("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url(""))
        .env("OTEL_EXPORTER_OTLP_HEADERS", "team=a");
    let world = variables.iter().fold(world, |world, (name, value)| world.env(name, value));
    let server = world.serve(&[]);
    server.settle(server.post("/v1/runs", json!({ "prompt": "private-prompt" })).header("location"));
    server.stop();
    let sent = collector.requests().into_iter().flat_map(|request| {
        assert_eq!((request.uri().path(), request.headers()["team"].as_bytes()), ("/v1/traces", &b"a"[..]));
        decode(&world, "traces", request.body())
    });
    sent.collect()
}

#[test]
#[ignore = "needs TEST_API_PYTHON, which tests/run sets"]
fn traces_follow_the_conventions_and_hold_content_only_when_asked() {
    let plain = spans(&[]);
    let [chat, _, shell, _, agent] = &plain[..] else { panic!("{plain:#?}") };
    assert_eq!((&agent["name"], &agent["service"]), (&json!("invoke_agent turnhost"), &json!("turnhost")));
    assert_eq!((&agent["parent"], &agent["turnhost.run.status"]), (&json!(""), &json!("completed")));
    for child in &plain[..4] {
        assert_eq!((&child["trace"], &child["parent"]), (&agent["trace"], &agent["id"]));
        assert!(
            [&agent["start"], &child["start"], &child["end"], &agent["end"]].map(Value::as_u64).is_sorted()
        );
    }
    let counts = ["input_tokens", "cache_read.input_tokens", "output_tokens"]
        .map(|name| &chat[format!("gen_ai.usage.{name}")]);
    assert_eq!((&chat["gen_ai.operation.name"], json!(counts)), (&json!("chat"), json!([70, 20, 9])));
    assert_eq!((&shell["name"], &shell["error.type"]), (&json!("execute_tool shell"), &json!("error")));
    assert!(!json!(plain).to_string().contains("private"));

    let full = spans(&[
        ("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "true"),
        ("OTEL_SERVICE_NAME", "ours"),
    ]);
    assert_has(text(&full[2]["gen_ai.tool.call.result"]), "private-output");
    assert_has(text(&full[3]["gen_ai.output.messages"]), "private-reply");
    assert_has(text(&full[4]["gen_ai.input.messages"]), "private-prompt");
    assert_eq!(full[4]["service"], "ours");
    assert!(spans(&[("OTEL_SDK_DISABLED", "true")]).is_empty());
}

#[test]
fn a_collector_that_cannot_be_used_is_reported_and_stops_no_run() {
    let collector = Service::answering(401, "");
    let world = World::new().script([say("Done.")]).env("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url(""));
    let world = world.env("NO_PROXY", "127.0.0.1");
    let server = world.serve(&[]);
    assert_eq!(server.settle(&server.start(json!({})))["status"], "completed");
    assert_has(&server.stop().stderr, "the collector takes no spans");
    let world = world.env("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc");
    world.cli(&["serve", "--listen", "127.0.0.1:0"]).refused(&["http/protobuf"]);
}
