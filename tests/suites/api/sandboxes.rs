//! Sandboxes over HTTP.

use serde_json::json;

use crate::support::*;

#[test]
fn a_sandbox_keeps_its_files_between_commands_and_runs_until_it_is_removed() {
    let world = World::new().script([calls([shell("echo $NAME > by-run")]), say("Done.")]);
    let server = world.serve(&[]);
    let made = server.post("/v1/sandboxes", json!({ "env": { "NAME": "one" } }));
    let (path, sandbox) = (made.header("location").to_owned(), made.json(201));
    server.settle(&server.start(json!({ "sandbox": sandbox["sandbox"] })));

    let command = json!({ "command": ["sh", "-c", "cat by-run -; echo $MORE >&2; exit 7"], "stdin": "two", "env": { "MORE": "3" } });
    assert_eq!(
        server.post(&format!("{path}/exec"), command).json(200),
        json!({ "exit_code": 7, "stdout": "one\ntwo", "stderr": "3\n", "truncated": false })
    );
    let newer = server.send("POST /v1/sandboxes", &[], b"").json(201);
    let page = server.get("/v1/sandboxes?limit=1").json(200);
    assert_eq!(page, json!({ "sandboxes": [newer], "next": newer["sandbox"] }));
    let page = server.get(&format!("/v1/sandboxes?before={}", text(&page["next"]))).json(200);
    assert_eq!(page, json!({ "sandboxes": [server.get(&path).json(200)], "next": null }));

    server.send(&format!("DELETE {path}"), &[], b"").text(204);
    server.get(&path).problem(404, "not_found");
    assert!(!std::path::Path::new(text(&sandbox["workspace"])).exists());
}

#[test]
fn a_command_is_bounded_in_output_and_in_time() {
    let world = World::new();
    let server = world.serve(&[]);
    let exec = format!("{}/exec", server.post("/v1/sandboxes", json!({})).header("location"));
    let loud = server.post(&exec, json!({ "command": ["sh", "-c", "yes | head -c 3000000"] })).json(200);
    assert_eq!(
        (text(&loud["stdout"]).len(), &loud["truncated"], &loud["exit_code"]),
        (1 << 20, &json!(true), &json!(0))
    );

    let marker = format!("9{}.5", server.process.pid());
    let endless =
        json!({ "command": ["sh", "-c", format!("setsid sleep {marker} & sleep {marker}")], "timeout": 1 });
    assert!(server.post(&exec, endless).json(200)["exit_code"].is_null());
    wait_until("its processes are dead", || processes_with(&marker).is_empty());
}
