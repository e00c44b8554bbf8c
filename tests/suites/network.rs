//! Allowed hosts and credentials, against loopback servers that the tests start.

use std::fs;

use base64::{Engine, engine::general_purpose::STANDARD};
use hyper::Response;
use serde_json::{Value, json};

use crate::support::*;

const TOKEN: &str = "ghp_0123456789abcdefTOKEN";

fn with_credential(world: World, url: &str, header: &str) -> World {
    let config = format!(
        "[credentials.api]\nfrom_env = 'API_TOKEN'\nurl = '{url}'\nheader = 'Authorization: {header}'"
    );
    world.env("API_TOKEN", TOKEN).config(&config)
}

/// The port of each decision in the journal, whether it was allowed, and its credential.
fn decisions(world: &World, run: &str) -> Vec<Value> {
    let brief = |event: &Value| json!([event["port"], event["allowed"], event["credential"]]);
    world.journal(run).all("network.decided").iter().map(brief).collect()
}

#[test]
#[ignore = "needs npm and its registry, to install Pi"]
fn a_turn_fixes_a_repository_and_pushes_with_a_token_that_it_never_holds() {
    let world = World::new().without("TURNHOST_WORKER").log_wire();
    let basic = STANDARD.encode(format!("x-access-token:{TOKEN}"));
    let server = Service::git(world.path("remote"), format!("Basic {basic}"));
    let outside = |world: &World, script: &str| {
        let mut command = world.program("sh");
        command.args(["-ec", script]).env("GIT_CONFIG_GLOBAL", "/dev/null");
        Live::start(command).finish().exits(0).stdout
    };
    fs::write(world.workspace().join("calc.py"), "def add(a, b):\n    return a - b\n").unwrap();
    fs::write(world.workspace().join("test.py"), "from calc import add\nassert add(2, 2) == 4\n").unwrap();
    let set_up = format!(
        "git init -q --bare -b main ../remote/acme/app.git; git init -q -b main; git add .
         git -c user.name=user -c user.email=user@localhost commit -qm Begin; git remote add origin {}",
        server.url("/acme/app.git")
    );
    outside(&world, &set_up);
    let world = with_credential(world, &server.url("/acme/"), "Basic x-access-token:{}").script([
        calls([shell("python3 -B test.py")]),
        calls([call("edit", json!({ "path": "calc.py", "old": "a - b", "new": "a + b" }))]),
        calls([shell("python3 -B test.py && git commit -qam 'Fix add'")]),
        // Into a file, where no mask can hide what a command sees.
        calls([shell(
            "(env; git config -l; GIT_TRACE_CURL=1 GIT_TRACE_REDACT=0 git push origin main) > ~/seen 2>&1",
        )]),
        say("Pushed."),
    ]);

    let ungranted = world.run(&[]).exits(0);
    assert_eq!((ungranted.statuses()[3].as_str(), server.connections()), ("error", 0));
    outside(&world, "git reset -q --hard HEAD~");

    let ran = world.run(&["--credential", "api"]).exits(0);
    let started = &ran.all("run.started")[0];
    assert_eq!(
        ["worker", "isolation", "sandbox_level"].map(|field| text(&started[field])),
        ["pi", "wasm", "full"]
    );
    assert_eq!(ran.statuses(), ["error", "ok", "ok", "ok"], "{:?}", ran.outputs());
    assert_has(&ran.outputs()[0], "AssertionError");
    assert_has(&outside(&world, "git -C ../remote/acme/app.git show main"), "+    return a + b");
    assert_eq!(
        decisions(&world, &ran.id()),
        vec![json!([server.address.port(), true, "api"]); server.requests().len()]
    );

    // The search does reach the frames, the store and the sandbox's home.
    assert!(world.files_with("AssertionError").contains(&world.path("wire.jsonl")));
    assert!(world.files_with("AssertionError").iter().any(|file| file.parent() == world.store().parent()));
    assert_eq!(world.files_with("Send header: POST").len(), 1);
    for secret in [TOKEN, &basic] {
        assert!(world.files_with(secret).is_empty(), "{:?}", world.files_with(secret));
        assert!(!ran.stdout.contains(secret) && !ran.stderr.contains(secret));
    }
}

#[test]
fn there_is_no_network_and_no_http_tool_by_default() {
    let server = Service::answering(200, "hello");
    let fetch =
        [shell(&format!("curl -sS {}", server.url("/"))), call("http", json!({ "url": server.url("/") }))];
    let world = World::new().script(fetch.map(|one| calls([one])).into_iter().chain([say("Done.")]));
    let ran = world.run(&["--allow", "http"]).exits(0);
    assert_eq!((ran.statuses(), server.connections()), (vec!["error".into(), "invalid".into()], 0));
    assert_has(&ran.outputs()[0], "--allow-host");
}

#[test]
fn commands_reach_only_allowed_hosts_and_each_decision_is_in_the_journal() {
    let (open, closed) = (Service::answering(200, "hello"), Service::answering(200, "hello"));
    let (yes, no) = (open.address.port(), closed.address.port());
    let urls = [open.url("/"), closed.url("/"), format!("http://localhost:{no}/")];
    let world = World::new().script([calls(urls.map(|url| shell(&format!("curl -sS {url}")))), say("Done.")]);
    let ran = world
        .run(&["--allow-host", &open.address.to_string(), "--allow-host", &format!("localhost:{no}")])
        .exits(0);
    assert_eq!(ran.outputs()[0], "hello");
    assert_has(&ran.outputs()[1], &format!("--allow-host {}", closed.address));
    assert_has(&ran.outputs()[2], "resolves to the loopback address");
    assert_eq!(closed.connections(), 0);
    assert_eq!(
        decisions(&world, &ran.id()),
        [json!([yes, true, null]), json!([no, false, null]), json!([no, false, null])]
    );
    world.run(&["--allow-host", "https://example.invalid"]).refused(&["not a host"]);

    let world = world.config(&format!("allow_hosts = ['{}']", open.address));
    assert_eq!(
        world.exec(&world.create_sandbox(&[]), &format!("curl -sS {}", open.url("/"))).stdout,
        "hello"
    );
    let world = world.env("TURNHOST_SANDBOX_LEVEL", "reduced");
    let fetch = format!("curl -sS {}; curl -sS {}", open.url("/"), closed.url("/"));
    let fetched = world.exec(&world.create_sandbox(&[]), &fetch).stdout;
    assert!(fetched.starts_with("hello") && fetched.contains("not an allowed host"), "{fetched}");
}

#[test]
#[ignore = "needs pip, npm and cargo on PATH"]
fn package_managers_use_the_proxy_unchanged() {
    let index = Service::answering(404, "");
    let url = index.url("");
    let commands = [
        format!("python3 -m pip download --disable-pip-version-check --index-url {url}/pip/ sample"),
        format!("npm view --no-update-notifier --registry {url}/npm/ sample"),
        format!("cargo install --index sparse+{url}/cargo/ sample"),
    ];
    let world = World::new().script([calls(commands.map(|command| shell(&command))), say("Done.")]);
    let ran = world.run(&["--allow-host", &index.address.to_string()]).exits(0);
    for client in ["/pip/", "/npm/", "/cargo/"] {
        let asked = index.requests().iter().any(|request| request.uri().path().starts_with(client));
        assert!(asked, "{client}: {:?}", ran.outputs());
    }
}

#[test]
#[ignore = "needs Python with venv"]
fn pip_installs_through_the_gateway_at_the_reduced_level() {
    let world = World::new().env("TURNHOST_SANDBOX_LEVEL", "reduced");
    let pack = python(
        "import zipfile
with zipfile.ZipFile('../wheel', 'w') as wheel:
    wheel.writestr('sample.py', 'print(\"installed\")')
    wheel.writestr('sample-1.dist-info/METADATA', 'Metadata-Version: 2.1\\nName: sample\\nVersion: 1')
    wheel.writestr('sample-1.dist-info/WHEEL', 'Wheel-Version: 1.0\\nRoot-Is-Purelib: true')
    wheel.writestr('sample-1.dist-info/RECORD', '')",
    );
    assert!(
        world.program("sh").args(["-c", &pack]).env("TMPDIR", world.path("")).status().unwrap().success()
    );
    let wheel = fs::read(world.path("wheel")).unwrap();
    let index = Service::start(move |request| match request.uri().path() {
        "/simple/sample/" => {
            let page = "<a href='/sample-1-py3-none-any.whl'>sample</a>";
            Response::builder().header("content-type", "text/html").body(page.into()).unwrap()
        }
        _ => Response::new(wheel.clone().into()),
    });
    let install = format!(
        "test -d env || python3 -m venv env
         env/bin/pip install -q --retries 0 --disable-pip-version-check -i {} sample && env/bin/python -m sample",
        index.url("/simple")
    );
    let world = world.commands(&[&install]);
    assert_has(&world.run(&[]).exits(0).outputs()[0], "No matching distribution");
    assert_eq!(index.connections(), 0);
    let ran = world.run(&["--allow-host", &index.address.to_string()]).exits(0);
    assert_eq!(ran.outputs(), ["installed\n"]);
    assert_eq!(decisions(&world, &ran.id()), vec![json!([index.address.port(), true, null]); 2]);
}

#[test]
fn the_http_tool_waits_for_approval_and_gets_its_credential_afresh_at_both_levels() {
    for level in ["full", "reduced"] {
        let server = Service::start(|request| Response::new(format!("{:?}", request.headers()).into()));
        let post = |path| call("http", json!({ "url": server.url(path), "method": "POST", "body": "sent" }));
        let world = with_credential(World::new(), &server.url("/acme/"), "Bearer {}")
            .env("TURNHOST_SANDBOX_LEVEL", level);
        let world = world.script([calls([post("/acme/issues"), post("/acme-corp")]), say("Done.")]);
        let run = world.run(&["--credential", "api", "--deny", "shell"]).exits(3).id();
        world.cli(&["approve", &run]).exits(0);
        assert_eq!(server.connections(), 0);

        let world = world.env("API_TOKEN", "rotated-0123456789");
        let ran = world.resume(&run, &[]).exits(0);
        assert_eq!(ran.statuses(), ["ok", "denied"]);
        assert_has(&ran.outputs()[0], "[secret]");
        let [request] = &server.requests()[..] else { panic!("{:?}", server.requests()) };
        assert!(
            request.headers()["authorization"] == "Bearer rotated-0123456789" && request.body() == "sent"
        );
        let port = server.address.port();
        assert_eq!(decisions(&world, &run), [json!([port, true, "api"]), json!([port, false, null])]);
        assert!(world.files_with("rotated").is_empty());
    }
}

#[test]
fn a_credential_must_be_declared_set_and_granted() {
    let server = Service::answering(200, "hello");
    let curl = shell("curl -sS ${TURNHOST_CREDENTIAL_API_URL:?}/issues");
    let world = with_credential(World::new(), &server.url("/acme/"), "Bearer {}")
        .script([calls([curl]), say("Done.")]);
    assert_eq!(world.run(&[]).exits(0).statuses(), ["error"]);
    world.run(&["--credential", "apj"]).refused(&["did you mean api"]);
    assert_eq!(server.connections(), 0);
    assert_eq!(world.run(&["--credential", "api"]).exits(0).outputs(), ["hello"]);
    assert_eq!(server.requests()[0].headers()["authorization"], format!("Bearer {TOKEN}"));
    world.without("API_TOKEN").run(&["--credential", "api"]).refused(&["API_TOKEN is not set"]);
}

#[test]
fn over_http_a_hint_names_no_flag() {
    let (open, closed) = (Service::answering(200, "hello"), Service::answering(200, "hello"));
    let fetch = calls([shell(&format!("curl -sS {}", closed.url("/")))]);
    for config in [String::new(), format!("allow_hosts = ['{}']", open.address)] {
        let world = World::new().script([fetch.clone(), say("Done.")]).config(&config);
        let server = world.serve(&[]);
        let path = server.start(json!({}));
        server.settle(&path);
        let completed = server.get(&format!("{path}/events")).until("tool.completed");
        let output = completed["output"].as_str().unwrap();
        assert!(output.contains("the setting allow_hosts") && !output.contains("--"), "{output}");
    }
}
