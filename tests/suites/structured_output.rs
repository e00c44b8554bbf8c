//! A run that must end in JSON of a given schema.

use std::fs;

use serde_json::{Value, json};

use crate::support::{
    provider::{Api, Provider, Reply},
    *,
};

fn schema() -> Value {
    json!({ "type": "object", "properties": { "fixed": { "const": true } }, "required": ["fixed"] })
}

/// Saves `schema` in the workspace, and gives the flag that names it.
fn flag(world: &World, schema: &Value) -> &'static str {
    fs::write(world.workspace().join("schema.json"), schema.to_string()).unwrap();
    "--output-schema=schema.json"
}

fn corrections(ran: &Ran) -> Vec<String> {
    let added = ran.all("message.added").into_iter();
    added
        .filter(|event| event["source"] == "output_check")
        .map(|event| text(&event["text"]).to_owned())
        .collect()
}

fn is_corrected(lane: &str, api: Api) {
    let provider = Provider::replying([
        Reply::calls([write("a", "b")]),
        Reply::say("It is fixed."),
        Reply::say(r#"{"fixed": "yes"}"#),
        Reply::say(r#"{"fixed": true}"#),
    ]);
    let world = World::new().env("TURNHOST_WORKER", lane).provider(&provider, api);
    let ran = world.run(&[flag(&world, &schema())]).exits(0);
    assert_eq!(ran.stopped()["output"], json!({ "fixed": true }), "{lane} {api:?}");
    assert_eq!(world.show(&ran.id())["output"], json!({ "fixed": true }));
    assert!(ran.all("worker.faulted").is_empty());

    let requests = provider.requests();
    assert_has(&requests[0].system, &schema().to_string());
    assert_has(requests[2].user_texts().last().unwrap(), "not valid JSON");
    assert_has(requests[3].user_texts().last().unwrap(), "true was expected");
    assert!(requests.windows(2).all(|pair| pair[1].extends(&pair[0])));
    world.cli(&["replay", &ran.id()]).exits(0);
}

#[test]
fn the_model_is_told_what_is_wrong_on_every_api() {
    Api::ALL.into_iter().for_each(|api| is_corrected("rust:process", api));
    is_corrected("rust:none", Api::Chat);
    is_corrected("lean:process", Api::Chat);
}

#[test]
#[ignore = "needs npm and its registry, and python3"]
fn released_workers_deliver_corrections_unchanged() {
    is_corrected("pi:wasm", Api::Messages);
    is_corrected("pi:process", Api::Responses);
    is_corrected(repository().join("worker/python/worker.toml").to_str().unwrap(), Api::Chat);
}

#[test]
fn giving_up_fails_the_run_after_three_corrections_that_outlast_a_park() {
    let world = World::new().script([json!({ "text": r#"{"fixed": false}"#, "repeat": 9 })]);
    let run = world.run(&[flag(&world, &schema()), "--max-steps", "2"]).exits(3).id();
    world.cli(&["steer", &run, "Try harder."]).exits(0);
    let stopped = world.resume(&run, &["--max-steps", "50"]).exits(1).stopped();
    assert_eq!((text(&stopped["error"]["code"]), &stopped["steps"]), ("invalid_output", &json!(4)));
    assert_eq!((stopped.get("output"), &stopped["reply"]), (None, &Value::Null));
    assert_eq!(corrections(&world.journal(&run)).len(), 3);
    world.cli(&["replay", &run]).exits(0);

    let next = world.run(&["--continue"]).exits(0).stopped();
    assert_eq!((next.get("output"), text(&next["reply"])), (None, r#"{"fixed": false}"#));
    assert_eq!(world.cli(&["fork", &run, "--at", "0"]).exits(1).stdout, "");
}

#[test]
fn stdout_has_only_the_checked_value() {
    let deep = format!("{}{}", "[".repeat(125), "]".repeat(125));
    for (replies, output) in [
        (&[" {\"a\": \"```\"}\n"][..], r#"{"a":"```"}"#),
        (&["Here it is:\r\n\r\n```json\r\n{\"a\": \"```\"}\r\n```\r\nThat is all."], r#"{"a":"```"}"#),
        (&["```\n1\n```\nor\n```\n2\n```", "null"], "null"),
        (&[&deep, "{} {}", "\"text\""], "\"text\""),
    ] {
        let world = World::new().script(replies.iter().map(|reply| say(reply)));
        let run = |flags: &[&str]| {
            world.cli(&[&["run", "Answer.", "--key", "k", flag(&world, &json!({}))], flags].concat()).exits(0)
        };
        assert_eq!(run(&[]).stdout, format!("{output}\n"));
        let stored = run(&["--json"]).stopped();
        assert_eq!(stored.get("output").map(Value::to_string).as_deref(), Some(output));
        assert_eq!(stored["steps"], replies.len());
    }
}

#[test]
fn a_known_format_is_checked_and_another_is_not() {
    let world = World::new().script([say(r#"["tomorrow", "x"]"#), say(r#"["2027-01-02", "x"]"#)]);
    let schema = json!({ "prefixItems": [{ "format": "date" }, { "format": "path" }] });
    let ran = world.run(&[flag(&world, &schema)]).exits(0);
    assert_eq!(ran.stopped()["output"], json!(["2027-01-02", "x"]));
    assert_has(&corrections(&ran)[0], r#"is not a "date""#);
}

#[test]
fn a_deep_value_that_misses_a_recursive_union_is_refused_without_trying_every_way() {
    let node = json!({ "$ref": "#/$defs/node" });
    let operation =
        |name: &str| json!({ "type": "object", "properties": { "op": { "const": name }, "of": node } });
    let union = json!({ "anyOf": [operation("neg"), operation("abs"), { "type": "integer" }] });
    let schema = json!({ "$defs": { "node": union }, "properties": { "of": node } });
    let tree = |depth, leaf: Value| (0..depth).fold(leaf, |of, _| json!({ "op": "neg", "of": of }));
    let (deep, shallow, right) = (tree(60, "x".into()), tree(3, "x".into()), tree(60, 1.into()));
    let answers = [&deep, &shallow, &right].map(|answer| say(&answer.to_string()));
    let world = World::new().script([calls([call("evaluate", deep)])].into_iter().chain(answers));
    let server = world.serve(&[]);
    let body = json!({ "tools": [{ "name": "evaluate", "schema": schema }], "output_schema": schema });
    let run = server.settle(&server.start(body));
    assert_eq!(run["output"], right);
    let journal = world.journal(text(&run["run"]));
    assert_has(&journal.outputs()[0], "some part of the arguments does not fit");
    assert_has(&corrections(&journal)[0], "some part of the answer does not fit");
    assert_has(&corrections(&journal)[1], r#""of" is not valid under any"#);
}

#[test]
fn a_schema_file_is_read_as_users_save_it_or_refused_with_the_cause() {
    let world = World::new().script([say(r#"{"fixed": true}"#)]);
    let run = |bytes: &[u8]| {
        fs::write(world.workspace().join("schema.json"), bytes).unwrap();
        world.run(&["--output-schema", "schema.json"])
    };
    let saved = format!("\u{feff}{:#}", schema()).replace('\n', "\r\n");
    run(saved.as_bytes()).exits(0);
    run(&saved.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()).exits(0);
    run(b"").refused(&["schema.json is not JSON"]);
    run(b"[]").refused(&["not a JSON object"]);
    run(br#"{"type": "objet"}"#).refused(&["not a valid JSON Schema", "objet"]);
    run(br#"{"$ref": "other.json"}"#).refused(&["refer to nothing outside it"]);
    world.run(&["--output-schema", "nonesuch"]).refused(&["cannot read nonesuch"]);
    // A schema that refers only to itself must not take the host down.
    for cyclic in [json!({ "$ref": "#" }), json!({ "allOf": [{ "$ref": "#" }], "not": { "$ref": "#" } })] {
        assert!(matches!(run(cyclic.to_string().as_bytes()).code, Some(0..=2)));
    }
}

#[test]
fn the_api_gives_the_output_and_a_key_covers_the_schema() {
    let world = World::new().script([say("{}"), say(r#"{"fixed": true}"#)]);
    let server = world.serve(&[]);
    let start = |schema: Value| {
        let body = json!({ "prompt": "Fix it.", "output_schema": schema }).to_string();
        server.send("POST /v1/runs", &[("idempotency-key", "k")], body.as_bytes())
    };
    assert_eq!(server.settle(start(schema()).header("location"))["output"], json!({ "fixed": true }));
    start(json!({})).problem(409, "conflict");
    start(json!(true)).problem(400, "invalid_input");
}
