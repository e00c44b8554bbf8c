//! A workspace that turnhost made follows its run from one host to the next.

use super::*;
use crate::support::postgres::Postgres;

/// Machines that share a database and a key, and no disk. Each has its own folder mounted at the same home.
pub(super) struct Machines(pub(super) World);

impl Machines {
    pub(super) fn new(world: World, store: &str) -> Self {
        let key = world.path("signing.key");
        fs::write(&key, "07".repeat(32)).unwrap();
        Self(world.env("TURNHOST_STORE", store).env("TURNHOST_SIGNING_KEY", key))
    }

    pub(super) fn start(&self, machine: &str, arguments: &[&str]) -> Live {
        fs::create_dir_all(self.0.path(machine)).unwrap();
        let mut command = self.0.program("unshare");
        command.args([
            "--map-root-user",
            "--mount",
            "sh",
            "-c",
            r#"mount --bind "$0" "$TURNHOST_HOME" && exec "$@""#,
        ]);
        command.arg(self.0.path(machine)).arg(env!("CARGO_BIN_EXE_turnhost")).args(arguments);
        command.env("TURNHOST_TOKEN", TOKEN);
        Live::start(command)
    }

    pub(super) fn serve(&self, machine: &str) -> Server {
        Server::await_address(
            self.start(machine, &["serve", "--json", "--listen", "127.0.0.1:0", "--max-runs", "4"]),
        )
    }

    fn cli(&self, machine: &str, arguments: &[&str]) -> Ran {
        self.start(machine, arguments).finish()
    }

    /// Where the disk of `machine` has what a run knows as `workspace`.
    pub(super) fn folder(&self, machine: &str, workspace: &Path) -> PathBuf {
        self.0.path(machine).join(workspace.strip_prefix(self.0.home()).unwrap())
    }
}

pub(super) fn notes(events: &[Value]) -> String {
    let notes = events.iter().filter(|event| event["type"] == "message.added" && event["source"] == "host");
    notes.map(|note| text(&note["text"])).collect()
}

#[test]
fn a_missing_workspace_is_restored_and_the_model_is_told_what_was_lost_and_never_captured() {
    let world = World::new().script(steps(&[
        "echo '*.log' > .gitignore; echo kept > a; touch x.log",
        "touch lost; sleep 600",
        "ls -A; cat a",
    ]));
    let mut live = Live::start(world.command(&["run", "--json", "Go"]));
    let workspace = PathBuf::from(text(&live.until("run.started")["workspace"]));
    wait_until("the second command runs", || workspace.join("lost").exists());
    let run = live.crash().id();
    fs::remove_dir_all(&workspace).unwrap();

    let resumed = world.resume(&run, &[]).exits(0);
    assert_eq!(resumed.outputs()[1].lines().take(3).collect::<Vec<_>>(), [".gitignore", "a", "kept"]);
    let lost = &resumed.all("tool.completed")[0]["call"];
    assert_eq!(resumed.all("files.restored")[0]["lost"], json!([lost]));
    let note = notes(&resumed.events());
    assert_has(&note, &format!("may be lost, even if they succeeded: {} (shell).", text(lost)));
    assert_has(&note, r#"never captured, so they are missing or old: "x.log""#);
    world.cli(&["replay", &run]).exits(0);

    fs::remove_dir_all(&workspace).unwrap();
    let world = world.script(steps(&["cat a"]));
    let next = world.cli(&["run", "--json", "--thread", &resumed.thread(), "Again"]).exits(0);
    assert_has(&notes(&next.events()), "No call's changes were lost");
    assert!(next.outputs()[0].starts_with("kept\n"));
    world.cli(&["replay", &next.id()]).exits(0);
    world.cli(&["gc", "--older-than", "0s"]).exits(0);
    assert_eq!(tree(&world.home().join("workspaces")), BTreeMap::new());
}

#[test]
fn a_folder_that_the_user_brought_is_never_restored() {
    let world = World::new().script([calls([write("a", "1")]), calls([shell("true")]), say("Done.")]);
    world.as_user("mkdir own");
    let run = world.cli(&["run", "--json", "--workspace", "own", "--ask", "shell", "Go"]).exits(3).id();
    world.as_user("rm -r own");
    world.resume(&run, &[]).refused(&["is gone"]);
    assert_eq!(world.as_user("ls"), "");
}

#[test]
#[ignore = "needs unshare and user namespaces, and TEST_POSTGRES_BIN, which tests/run sets"]
fn a_stale_copy_is_brought_up_to_date_keeps_what_was_never_captured_and_goes_with_gc() {
    let database = Postgres::shared();
    let world = World::new().script(steps(&[
        "echo '*.log' > .gitignore; echo a > log; touch old only-on-a.log",
        "echo b >> log; rm old",
        "echo a again >> log",
    ]));
    let machines = Machines::new(world, &database.url(&database.database()));
    let sandbox = machines.cli("c", &["sandbox", "create"]).exits(0).stdout;
    machines.cli("c", &["sandbox", "exec", sandbox.trim(), "--", "touch", "uploaded"]).exits(0);
    let first =
        machines.cli("a", &["run", "--json", "--sandbox", sandbox.trim(), "--max-steps", "1", "Go"]).exits(3);
    let (run, workspace) = (first.id(), workspace_of(&first));
    let resume = |machine, steps| machines.cli(machine, &["resume", "--json", &run, "--max-steps", steps]);
    assert_has(&notes(&resume("b", "2").exits(3).events()), "only-on-a.log");
    assert_eq!(resume("a", "3").exits(3).all("files.restored").len(), 1);
    assert_eq!(resume("a", "4").exits(0).all("files.restored").len(), 0);
    let on_a = machines.folder("a", &workspace);
    let names: Vec<_> = tree(&on_a).into_keys().collect();
    assert_eq!(names, [".gitignore", "log", "only-on-a.log", "uploaded"].map(PathBuf::from));
    assert_eq!(fs::read_to_string(on_a.join("log")).unwrap(), "a\nb\na again\n");

    machines.cli("b", &["undo", &run, "--to", "1"]).exits(0);
    assert_eq!(
        machines.cli("c", &["sandbox", "exec", sandbox.trim(), "--", "cat", "log"]).exits(0).stdout,
        "a\n"
    );

    machines.cli("b", &["gc", "--older-than", "1h"]).exits(0);
    assert!(machines.folder("b", &workspace).exists());
    for machine in ["a", "b", "c"] {
        machines.cli(machine, &["gc", "--older-than", "0s"]).exits(0);
        assert_eq!(tree(&machines.0.path(machine).join("workspaces")), BTreeMap::new());
    }
}

#[test]
#[ignore = "needs unshare and user namespaces, and TEST_POSTGRES_BIN, which tests/run sets"]
fn a_workspace_that_outgrew_its_snapshots_stays_on_its_host() {
    let database = Postgres::shared();
    let world = World::new().script(steps(&["touch a", "touch $(seq 9)", "ls"]));
    let machines = Machines::new(world, &database.url(&database.database()));
    fs::create_dir(machines.0.path("a")).unwrap();
    fs::write(machines.0.path("a/config.toml"), "sandbox.max_snapshot_files = 5").unwrap();
    let run = machines.cli("a", &["run", "--json", "--max-steps", "2", "Go"]).exits(3).id();
    machines.cli("b", &["resume", &run, "--max-steps", "9"]).refused(&["is gone"]);
    assert_has(
        &machines.cli("a", &["resume", "--json", &run, "--max-steps", "9"]).exits(0).outputs()[0],
        "9\na\n",
    );
}

#[test]
#[ignore = "needs unshare and user namespaces, and TEST_POSTGRES_BIN, which tests/run sets"]
fn any_host_takes_uploads_and_serves_downloads_and_reading_moves_nothing() {
    let database = Postgres::shared();
    let world = World::new().script(steps(&["cp in out", "echo more >> out"]));
    let machines = Machines::new(world, &database.url(&database.database()));
    let sandbox = machines.cli("a", &["sandbox", "create"]).exits(0).stdout;
    let (server, files) = (machines.serve("b"), format!("/v1/sandboxes/{}/files", sandbox.trim()));
    server.put(&format!("{files}/in"), b"given\n").json(200);
    let run = machines
        .cli("a", &["run", "--json", "--sandbox", sandbox.trim(), "--max-steps", "1", "Go"])
        .exits(3)
        .id();
    assert_eq!(server.get(&format!("{files}/out")).text(200), "given\n");
    let resumed = machines.cli("a", &["resume", "--json", &run, "--max-steps", "9"]).exits(0);
    assert_eq!(resumed.all("files.restored").len(), 0);
    assert_eq!(server.get(&format!("{files}/out")).text(200), "given\nmore\n");
}

#[test]
#[ignore = "needs unshare and user namespaces, and TEST_POSTGRES_BIN, which tests/run sets"]
fn a_fork_after_a_failover_works_on_the_latest_files_on_every_host() {
    let database = Postgres::shared();
    let world = World::new().script(steps(&["echo a >> log", "echo b >> log", "echo more >> log"]));
    let machines = Machines::new(world, &database.url(&database.database()));
    let first = machines.cli("a", &["run", "--json", "--max-steps", "1", "Go"]).exits(3);
    let (run, sandbox) = (first.id(), first.each("run.started", "sandbox").remove(0));
    machines.cli("b", &["resume", &run, "--max-steps", "2"]).exits(3);
    machines.cli("b", &["cancel", &run]).exits(0);
    let mut log = "a\nb\n".to_owned();
    for (forker, reader) in [("b", "a"), ("b", "c"), ("d", "a")] {
        machines.cli(forker, &["fork", &run, "--at", "2", "--max-steps", "9"]).exits(0);
        // The script begins again in each run.
        log += "a\nb\nmore\n";
        assert_eq!(
            machines.cli(reader, &["sandbox", "exec", &sandbox, "--", "cat", "log"]).exits(0).stdout,
            log
        );
    }
}

#[test]
fn what_an_earlier_turn_never_captured_is_still_named_as_lost() {
    let world = World::new().script(steps(&["touch a", "touch lost; sleep 600"]));
    let mut live = Live::start(world.command(&["run", "--json", "Go"]));
    let workspace = PathBuf::from(text(&live.until("run.started")["workspace"]));
    wait_until("the second command runs", || workspace.join("lost").exists());
    let crashed = live.crash();
    world.cli(&["cancel", &crashed.id()]).exits(0);
    let world = world.script([say("Hello.")]);
    let thread = world.show(&crashed.id())["thread"].clone();
    let talk = || world.cli(&["run", "--json", "--thread", text(&thread), "Talk"]).exits(0);
    talk();
    fs::remove_dir_all(&workspace).unwrap();
    let lost = &world.journal(&crashed.id()).all("tool.started")[1]["call"];
    assert_eq!(talk().all("files.restored")[0]["lost"], json!([lost]));
}
