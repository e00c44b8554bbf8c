//! A caller can tighten the operator's settings, and cannot loosen them.

use std::{fs, os::unix::fs::symlink};

use serde_json::json;

use super::file;
use crate::support::{provider::*, *};

const SETTINGS: &str = r#"
max_steps = 20
max_tokens = 100000
timeout = "10m"
rules = [{ tool = "shell", action = "ask" }]

[credentials.kept]
from_env = "KEPT"
url = "https://kept.invalid/"
header = "Authorization: Bearer {}"
"#;

#[test]
fn nothing_that_would_loosen_the_settings_is_taken() {
    let provider = Provider::replying([]);
    let world = World::new().provider(&provider, Api::Chat).config(SETTINGS).env("KEPT", "a-kept-secret");
    let root = world.home().join("workspaces");
    fs::create_dir_all(root.join("one/deeper"))
        .and_then(|()| symlink(world.workspace(), root.join("link")))
        .unwrap();
    fs::write(world.path("own.jsonl"), say("Mine.").to_string()).unwrap();
    let server = world.serve(&[]);
    for loosening in [
        json!({ "allow": ["shell"] }),
        json!({ "allow_hosts": [provider.address().to_string()] }),
        json!({ "base_url": provider.url() }),
        json!({ "profile": "local-dev" }),
        json!({ "isolation": "none" }),
        json!({ "credentials": ["kept"] }),
        json!({ "max_steps": 21 }),
        json!({ "max_tokens": 100_001 }),
        json!({ "timeout": 601 }),
        json!({ "model": Api::Messages.model() }),
        json!({ "model": format!(" Script/{}", world.path("own.jsonl").display()) }),
        json!({ "worker": "rust:none" }),
        json!({ "worker": "pi" }),
        json!({ "worker": repository().join("worker/python/worker.toml") }),
        json!({ "workspace": world.workspace() }),
        json!({ "workspace": "../../work" }),
        json!({ "workspace": "link" }),
        json!({ "workspace": "" }),
        json!({ "workspace": "one/deeper" }),
    ] {
        let answer = server.try_start(loosening.clone());
        assert_eq!(answer.status, 403, "{loosening}");
        answer.problem(403, "forbidden");
    }
    server.post("/v1/sandboxes", json!({ "workspace": world.workspace() })).problem(403, "forbidden");
    let sandbox = server.post("/v1/sandboxes", json!({})).json(201);
    let exec = format!("/v1/sandboxes/{}/exec", text(&sandbox["sandbox"]));
    assert_has(&server.post(&exec, json!({ "command": ["true"] })).problem(403, "forbidden"), "`shell`");
    assert_eq!((server.get("/v1/runs").json(200)["runs"].clone(), provider.count()), (json!([]), 0));
}

#[test]
fn what_tightens_them_takes_effect_beside_the_operators_rules() {
    let provider = Provider::replying([Reply::calls([write("a", "1"), shell("true")])]);
    let world = World::new().provider(&provider, Api::Chat).config(SETTINGS);
    let folder = world.home().join("workspaces/one");
    fs::create_dir_all(&folder).unwrap();
    let server = world.serve(&[]);
    let model = format!("{}/smaller", Api::Chat.preset());
    let tighter = json!({
        "ask": ["write"], "deny": ["search"], "max_steps": 20, "timeout": "1m",
        "workspace": "one", "worker": "Rust", "model": model,
    });
    let run = server.settle(&server.start(tighter));
    assert_eq!((&run["pending"][0]["tool"], &run["pending"][1]["tool"]), (&json!("write"), &json!("shell")));
    assert_eq!((&run["workspace"], &run["model"], &*file(&run, "a")), (&json!(folder), &json!(model), ""));
    assert_eq!(provider.last().tools, ["edit", "read", "shell", "write"]);
}

#[test]
fn variables_and_models_cannot_get_around_patterns_and_prices() {
    let settings = "max_cost = 1\nrules = [{ tool = 'shell', pattern = 'touch *', action = 'deny' }]\n\
                    providers.compat.prices = { input = 0.1, output = 0.1 }";
    let provider = Provider::replying([]);
    let world = World::new().provider(&provider, Api::Chat).config(settings);
    let (server, env) = (world.serve(&[]), json!({ "env": { "BASH_ENV": "$(touch made)" } }));
    assert_has(&server.try_start(env.clone()).problem(403, "forbidden"), "`env`");
    server.post("/v1/sandboxes", env).problem(403, "forbidden");
    assert_has(&server.try_start(json!({ "model": "compat/dear" })).problem(403, "forbidden"), "prices");
}

#[test]
fn a_full_server_refuses_a_resume_that_no_host_could_take() {
    let gate = Gate::default();
    let provider = Provider::replying([Reply::calls([write("a", "1")]), Reply::say("Done.").after(&gate)]);
    let world = World::new().provider(&provider, Api::Chat);
    let parked = format!("/v1/runs/{}/resume", world.run(&["--max-steps", "1"]).exits(3).id());
    let server = world.serve(&["--max-runs", "1"]);
    server.start(json!({}));
    let answer = server.post(&parked, json!({ "max_steps": 5, "max_cost": 1 }));
    assert_has(&answer.problem(400, "invalid_input"), "price");
}

#[test]
fn a_ceiling_lets_a_caller_raise_the_default_budget_and_no_further() {
    let step = || calls([shell("true")]);
    let world = World::new().script([step(), step(), say("Done.")]);
    let world = world.config("max_steps = 1\nmax_steps_ceiling = 4\ntimeout = '1h'\ntimeout_ceiling = '2h'");
    let server = world.serve(&[]);
    let path = server.start(json!({}));
    assert_eq!(server.settle(&path)["steps"], 1);
    let resume = |limits| server.post(&format!("{path}/resume"), limits);
    assert_has(&resume(json!({ "max_steps": 5 })).problem(403, "forbidden"), "`max_steps_ceiling`");
    resume(json!({ "timeout": "3h" })).problem(403, "forbidden");
    resume(json!({ "max_steps": 4, "timeout": "2h" })).json(202);
    let run = server.settle(&path);
    assert_eq!(run["status"], "completed");

    // A follow-up keeps what was raised, and so needs no second resume.
    let next = server.settle(&server.start(json!({ "thread": run["thread"], "inherit": true })));
    assert_eq!((&next["status"], &next["steps"]), (&json!("completed"), &json!(3)), "{next}");

    for unbounded in ["max_steps_ceiling = 499", "max_cost_ceiling = 5", "timeout = 9\ntimeout_ceiling = 8"] {
        World::new().config(unbounded).cli(&["config"]).refused(&["_ceiling is how far", "line "]);
    }
}
