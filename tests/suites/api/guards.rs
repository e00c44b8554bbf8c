//! The token, `Host` and `Origin`, and requests that are malformed or too large.

use std::os::unix::fs::PermissionsExt;

use serde_json::json;

use crate::support::*;

#[test]
fn each_route_but_the_health_check_refuses_a_missing_or_wrong_token() {
    let world = World::new().script([say("Done.")]);
    let server = world.serve(&[]);
    let (document, mut guarded) = (server.get("/openapi.json").json(200), 0);
    let wrong = ["", "Bearer", "Bearer wrong", TOKEN, &format!("Basic {TOKEN}"), &format!("Bearer {TOKEN}x")];
    for (path, operations) in
        document["paths"].as_object().unwrap().iter().filter(|(path, _)| *path != "/healthz")
    {
        for method in operations.as_object().unwrap().keys() {
            let request = format!("{} {}", method.to_uppercase(), path.replace(['{', '}'], ""));
            for authorization in wrong {
                let answer =
                    server.send(&request, &[("authorization", authorization)], br#"{"prompt": "Go."}"#);
                assert_eq!(answer.header("www-authenticate"), "Bearer", "{request}");
                answer.problem(401, "unauthorized");
            }
            guarded += 1;
        }
    }
    assert_eq!(guarded, 22);
    assert_eq!(server.get("/v1/runs").json(200)["runs"], json!([]));
    for open in ["GET /healthz", "GET /", "GET /console/main.js"] {
        server.send(open, &[("authorization", "")], b"").text(200);
    }
}

#[test]
fn a_foreign_host_or_origin_is_refused_even_with_the_token() {
    let world = World::new();
    let server = world.serve(&["--hostname", "Agents.Example"]);
    let status = |path, host, origin| {
        server.send(&format!("GET {path}"), &[("host", host), ("origin", origin)], b"").status
    };
    for (host, origin, expected) in [
        ("localhost:7717", "http://localhost:7717", 200),
        ("[::1]:7717", "", 200),
        ("agents.example", "https://agents.example", 200),
        ("127.0.0.1:7717", "https://agents.example", 200),
        ("", "", 403),
        ("other.example", "", 403),
        ("other.example", "http://other.example", 403),
        ("localhost.other.example", "", 403),
        ("localhost:7717", "http://localhost:3000", 403),
        ("localhost:7717", "http://other.example", 403),
        ("localhost:7717", "null", 403),
    ] {
        assert_eq!(
            [status("/v1/runs", host, origin), status("/", host, origin)],
            [expected; 2],
            "{host} {origin}"
        );
    }
    world
        .cli(&["serve", "--listen", "127.0.0.1:0", "--hostname", "https://agents.example"])
        .refused(&["--hostname"]);
    world.cli(&["serve", "--listen", &server.address]).refused(&["cannot listen", "--listen"]);
}

#[test]
fn a_token_is_made_and_shown_once_and_never_enters_a_run() {
    let world = World::new().script([say("Done.")]);
    let serve =
        || Server::await_address(Live::start(world.command(&["serve", "--json", "--listen", "127.0.0.1:0"])));
    let (shown, file) = (serve().stop().stderr, world.home().join("token"));
    let token = std::fs::read_to_string(&file).unwrap().trim().to_owned();
    assert_has(&shown, &format!("/#token={token}"));
    assert_eq!((token.len(), file.metadata().unwrap().permissions().mode() & 0o777), (64, 0o600));

    let mut server = serve();
    server.get("/v1/runs").problem(401, "unauthorized");
    server.client.token = token.clone();
    let run = server.post("/v1/runs", json!({ "prompt": format!("Use {token}") })).json(201);
    assert_eq!(run["title"], "Use [secret]");
    assert!(!server.stop().stderr.contains(&token));
    let world = world.env("TURNHOST_TOKEN", "two words");
    world.cli(&["serve", "--listen", "127.0.0.1:0"]).refused(&["TURNHOST_TOKEN"]);
}

#[test]
fn a_bad_request_gets_a_problem_that_names_the_cause_and_starts_nothing() {
    let world = World::new().script([say("Done.")]);
    let server = world.serve(&[]);
    let deep = format!(r#"{{"prompt": "a", "timeout": {}"#, "[".repeat(100_000));
    for (body, words) in [
        ("", "`prompt`"),
        (r#"["Go."]"#, "JSON object"),
        (r#"{"prompt": "Go."} {}"#, "trailing"),
        (r#"{"prompt": " "}"#, "empty"),
        (r#"{"prompt": 7}"#, "prompt: invalid type"),
        (r#"{"prompt": "Go.", "aks": []}"#, "unknown field `aks`"),
        (r#"{"prompt": "Go.", "ask": ["shel"]}"#, "did you mean shell"),
        (r#"{"prompt": "Go.", "env": {"turnhost_x": ""}}"#, "turnhost_x"),
        (r#"{"prompt": "Go.", "timeout": "soon"}"#, "10m"),
        (r#"{"prompt": "Go.", "images": ["aGk="]}"#, "PNG"),
        (&deep, "recursion"),
    ] {
        assert_has(&server.send("POST /v1/runs", &[], body.as_bytes()).problem(400, "invalid_input"), words);
    }
    for (size, limit) in [(5 << 20, "4 MiB"), (17 << 20, "16 MiB")] {
        let body = format!(r#"{{"prompt": "{}"}}"#, "x".repeat(size));
        assert_has(&server.send("POST /v1/runs", &[], body.as_bytes()).problem(413, "limit_exceeded"), limit);
    }
    for path in ["/v1/runs?limit=0", "/v1/runs?status=done", "/v1/runs?state=parked", "/v1/runs/%ff"] {
        server.get(path).problem(400, "invalid_input");
    }
    for path in ["/v1/walks", "/v1/runs/nothing", "/v1/runs/%00", "/v1/runs/nothing/events"] {
        server.get(path).problem(404, "not_found");
    }
    let answer = server.send("PUT /v1/runs", &[], b"");
    assert_has(answer.header("allow"), "POST");
    answer.problem(405, "invalid_input");
    assert_eq!(server.get("/v1/runs").json(200)["runs"], json!([]));
}

#[test]
fn the_debug_log_has_a_line_for_each_request_with_nothing_that_the_caller_wrote() {
    for (level, lines) in [("debug", 1), ("warn", 0)] {
        let server = World::new().env("TURNHOST_LOG", level).serve(&[]);
        server.get("/v1/runs/abcdef99").problem(404, "not_found");
        let log = server.stop().stderr;
        assert_eq!(log.matches(r#"method=GET route="/v1/runs/{run}" status=404"#).count(), lines, "{log}");
        assert!(!log.contains("abcdef99") && !log.contains(TOKEN), "{log}");
    }
}

#[test]
fn a_server_ignores_its_clients_variables_and_can_stop_with_its_stdin() {
    let world = World::new().env("TURNHOST_URL", "unused").env("TURNHOST_BINARY", "unused");
    let mut serve = world.command(&["serve", "--json", "--listen", "127.0.0.1:0", "--until-stdin-ends"]);
    let (stdin, held_open) = std::io::pipe().unwrap();
    serve.stdin(stdin);
    let server = Server::await_address(Live::start(serve));
    server.get("/healthz").json(200);
    drop(held_open);
    server.process.finish().exits(0);
}
