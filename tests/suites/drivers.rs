//! Tools in real containers, and in places that other drivers make.

mod bench;
mod conformance;
mod containers;
mod copies;
mod files;
mod hostile;
mod kills;
mod programs;
mod snapshots;
mod ssh;
mod uses;
mod workers;

use std::{fs, os::unix::fs::MetadataExt, path::Path};

use serde_json::{Value, json};

pub(super) use self::programs::has_snapshots_and_runs_a_program;
use crate::support::*;

const BUSYBOX: &str = "localhost/turnhost-test-busybox";
/// Busybox, with the user `app`, the working folder `/app`, the variable `FROM_IMAGE` and an entry point.
const APP: &str = "localhost/turnhost-test-app";
const DEBIAN: &str = "localhost/turnhost-test-debian";

/// A world of an ordinary user who has rootless Podman. Dropping it removes its sandboxes.
pub(super) struct Engine(World);

impl Engine {
    pub(super) fn new(world: World) -> Self {
        let home = std::env::var("TEST_PODMAN_HOME").expect("tests/containers/setup prints TEST_PODMAN_HOME");
        Self(world.of_user(Path::new(&home)).env("XDG_RUNTIME_DIR", format!("{home}/run")))
    }

    fn podman(&self, words: &[&str]) -> String {
        let mut podman = self.program("podman");
        podman.args(words);
        Live::start(podman).finish().exits(0).stdout
    }

    /// The name and the status of the sandbox's container, if it has one.
    fn container(&self, sandbox: &str) -> Option<(String, String)> {
        let line = self.podman(&[
            "ps",
            "-a",
            "--filter",
            &format!("name={sandbox}"),
            "--format={{.Names}} {{.Status}}",
        ]);
        line.split_once(' ').map(|(name, status)| (name.to_owned(), status.to_owned()))
    }
}

impl std::ops::Deref for Engine {
    type Target = World;

    fn deref(&self) -> &World {
        &self.0
    }
}

impl Drop for Engine {
    fn drop(&mut self) {
        _ = self.command(&["gc", "--older-than", "0s"]).output();
    }
}

pub(super) fn sandbox_of(ran: &Ran) -> String {
    ran.each("run.started", "sandbox").remove(0)
}

/// Runs the suite, and gives the scenarios that failed.
fn failures(world: &World, words: &[&str]) -> Vec<Value> {
    let ran = world.cli(&[&["driver", "check", "--json"], words].concat());
    let failed: Vec<_> = ran.events().into_iter().filter(|result| result["passed"] == false).collect();
    let ran = ran.exits(i32::from(!failed.is_empty()));
    assert!(!failed.is_empty() || ran.events().len() >= 12, "{}", ran.stdout);
    failed
}

#[track_caller]
pub(super) fn conforms(world: &World, words: &[&str]) {
    assert_eq!(failures(world, words), [Value::Null; 0]);
    assert_eq!(world.sandboxes(), [Value::Null; 0]);
}

/// For [`reuses_its_place`].
pub(super) const REPORT: &str =
    "echo >> ~/uses; echo $(wc -l < ~/uses) $KEPT $ONCE $TURNHOST_SANDBOX_ID $TURNHOST_RUN_ID";

/// Makes a sandbox with these flags, and gives it to two runs of [`REPORT`]. Each variable's value holds `of-the-`.
pub(super) fn reuses_its_place(world: &World, flags: &[&str]) -> String {
    let sandbox = world.create_sandbox(&[flags, &["--env", "KEPT=of-the-sandbox"]].concat());
    for turn in 1..=2 {
        let ran = world.run_in(&sandbox, &["--env", &format!("ONCE=of-the-run-{turn}")]).exits(0);
        assert_eq!(
            ran.outputs(),
            [format!("{turn} of-the-sandbox of-the-run-{turn} {sandbox} {}\n", ran.id())]
        );
    }
    sandbox
}

/// A world whose driver `own` is the example, behind a script that starts with `fault` and has it as `$EXAMPLE`.
fn with_own_driver(fault: &str) -> World {
    let (world, example) = (World::new(), repository().join("host/examples/drivers/unshare"));
    let script = format!("EXAMPLE='{}'\n{fault}\nexec \"$EXAMPLE\" \"$@\"", example.display());
    let program = json!(["sh", "-c", script, "driver"]);
    let places = world.path("places");
    world
        .env("PLACES", places)
        .config(&format!("[drivers.own]\nkind = 'command'\nprogram = {program}\npass_env = ['PLACES']"))
}

/// A world whose driver `box` reaches an sshd of its own, which ssh starts for each connection.
fn with_ssh(world: World) -> Engine {
    let [key, settings, places] =
        ["key", "sshd_config", "places"].map(|name| world.path(name).display().to_string());
    let server = format!(
        "HostKey {key}\nAuthorizedKeysFile {key}.pub\nUsePAM no\nStrictModes no\nSetEnv XDG_DATA_HOME={places}\n"
    );
    fs::write(&settings, server).unwrap();
    let proxy = format!("-oProxyCommand=/usr/sbin/sshd -i -f {settings}");
    let program = json!([
        "ssh",
        "-F/dev/null",
        // The defaults are several times slower.
        "-oKexAlgorithms=curve25519-sha256",
        "-caes128-gcm@openssh.com",
        "-i",
        key,
        proxy,
        "-oStrictHostKeyChecking=no",
        "-oUserKnownHostsFile=/dev/null"
    ]);
    let world = Engine::new(
        world.config(&format!("[drivers.box]\nkind = 'ssh'\nhost = 'localhost'\nprogram = {program}")),
    );
    world.as_user(&format!("ssh-keygen -q -t ed25519 -N '' -f {key}"));
    world
}

/// As [`with_own_driver`], and the workspace is copied.
fn with_copying_driver(fault: &str) -> World {
    with_settings(with_own_driver(fault), "workspace = 'copy'")
}

/// Adds lines to the world's settings.
fn with_settings(world: World, lines: &str) -> World {
    let settings = fs::read_to_string(world.home().join("config.toml")).unwrap();
    world.config(&format!("{settings}\n{lines}"))
}

#[test]
fn local_tools_share_the_home_and_tmp_and_those_outlast_a_park() {
    let read = |path| call("read", json!({"path": path}));
    let world = World::new().env("TURNHOST_SANDBOX_LEVEL", "full").script([
        calls([shell("echo logged > /tmp/x.log; ln -s /etc/shadow /tmp/link; sleep 600 > /dev/null 2>&1 &")]),
        calls([write("~/notes.txt", "noted\n")]),
        calls([
            read("/tmp/x.log"),
            read("/etc/passwd"),
            read("/tmp/link"),
            read("/proc/self/environ"),
            read("~/../uses"),
        ]),
        calls([shell("cat /tmp/x.log ~/notes.txt")]),
        say("Done."),
    ]);
    let run = world.run(&["--ask", "write"]).exits(3).id();
    world.cli(&["approve", &run]).exits(0);
    let ran = world.resume(&run, &[]).exits(0);
    let mut statuses = ran.statuses();
    statuses.sort();
    assert_eq!(statuses, ["error", "error", "error", "ok", "ok", "ok", "ok"], "{:?}", ran.outputs());
    assert!(ran.outputs().iter().any(|output| output == "logged\n"));
    assert_has(
        &ran.outputs().pop().unwrap(),
        "logged\nnoted\n[The background jobs of earlier commands ended",
    );
    assert!(!world.workspace().join("~").exists());
}

#[test]
#[ignore = "needs rootless Podman"]
fn http_callers_can_name_only_the_drivers_and_images_that_the_operator_lists() {
    let world = World::new().config(&format!("[drivers.ci]\nkind = 'container'\nimage = '{BUSYBOX}'"));
    let world = Engine::new(world.script([calls([shell("true")]), say("Done.")]));
    let server = world.serve(&[]);
    for body in
        [json!({"driver": "podman"}), json!({"image": DEBIAN}), json!({"driver": "ci", "image": DEBIAN})]
    {
        server.post("/v1/sandboxes", body.clone()).problem(403, "forbidden");
        server.try_start(body).problem(403, "forbidden");
    }
    assert_eq!(server.post("/v1/sandboxes", json!({"image": BUSYBOX})).json(201)["driver"], "ci");
    let run = server.settle(&server.start(json!({"driver": "ci"})));
    assert_eq!(["status", "driver", "image"].map(|field| text(&run[field])), ["completed", "ci", BUSYBOX]);
    assert_has(
        &world.cli(&["doctor", "--driver", "ci"]).exits(0).stdout,
        "the driver ci attached an executor",
    );
}

/// Copies a file with a command, and reports the copy, its thread and the command's home.
struct Copy;

#[turnhost::async_trait]
impl turnhost::Tool for Copy {
    type Arguments = Value;

    fn definition(&self) -> turnhost::ToolDefinition {
        turnhost::ToolDefinition::new("copy", "Copy.", json!({"type": "object"}))
            .effect(turnhost::Effect::Sandbox)
    }

    async fn call(&self, _: Value, context: &turnhost::CallContext) -> turnhost::ToolOutput {
        let sandbox = context.sandbox();
        sandbox.write("first", context.thread().to_string()).await.unwrap();
        assert!(sandbox.write(".git/config", "").await.is_err());
        let ran = sandbox.shell("cp first second; echo $HOME", std::time::Duration::MAX).await.unwrap();
        turnhost::ToolOutput::ok(
            String::from_utf8([sandbox.read("second").await.unwrap(), ran.output].concat()).unwrap(),
        )
    }
}

#[tokio::test(flavor = "multi_thread")]
#[ignore = "needs ip, which is installed with Podman"]
async fn an_embedders_tool_works_in_the_runs_place_and_in_a_test_with_no_host() {
    use turnhost::Tool;

    let world = with_own_driver("").script([calls([call("copy", json!({}))]), say("Done.")]);
    let settings = fs::read_to_string(world.home().join("config.toml")).unwrap();
    let host = world.host().config(settings).tool(Copy).build().unwrap();
    let run = host.start(turnhost::Turn::new("Go").driver("own")).await.unwrap();
    let id = run.id().to_string();
    run.wait().await.unwrap();
    let journal = world.journal(&id);
    assert_eq!(journal.outputs(), [format!("{}/home\n", journal.thread())]);

    let context = turnhost::CallContext::for_test(&world.workspace()).unwrap();
    assert!(Copy.call(Value::Null, &context).await.text().starts_with(&world.read("second")));
    assert_eq!(world.read("second"), context.thread().to_string());
}

#[test]
#[ignore = "needs strace in TEST_STRACE"]
fn a_local_run_with_no_shell_starts_no_process_once_the_sandbox_has_been_probed() {
    let cache = tempfile::tempdir().unwrap();
    let programs = |steps: &[Value]| {
        let script = steps.iter().map(|step| calls([step.clone()])).chain([say("Done.")]);
        let world = World::new()
            .script(script)
            .env("TURNHOST_WORKER", "rust:none")
            .env("TURNHOST_CACHE", cache.path());
        let mut strace = world.program(std::env::var("TEST_STRACE").expect("set TEST_STRACE"));
        strace.args(["-f", "-e", "trace=execve", "-o"]).arg(world.path("trace"));
        strace.args([env!("CARGO_BIN_EXE_turnhost"), "run", "--json", "--workspace", ".", "Go."]);
        assert_eq!(Live::start(strace).finish().exits(0).statuses(), vec!["ok"; steps.len()]);
        fs::read_to_string(world.path("trace")).unwrap().matches("execve(").count()
    };
    let files =
        [write("a", "x"), call("read", json!({"path": "a"})), call("search", json!({"pattern": "x"}))];
    // The host, and the probe's supervisor and command.
    assert_eq!(programs(&files), 3);
    assert_eq!(programs(&files), 1);
    assert!(programs(&[shell("true")]) > 1);
}
