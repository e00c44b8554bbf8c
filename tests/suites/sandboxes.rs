//! Sandboxes that users keep: `create`, `exec`, `list`, `stop`, `run --sandbox` and `gc`.

use std::{
    fs::{self, File},
    io::Read,
    path::PathBuf,
    process::Stdio,
};

use rustix::process::Signal;
use serde_json::{Value, json};

use crate::support::*;

fn workspace_of(world: &World, sandbox: &str) -> PathBuf {
    text(&world.sandboxes().iter().find(|info| info["sandbox"] == sandbox).unwrap()["workspace"]).into()
}

/// An `exec` that waits, with a job that ignores TERM in a session of its own. Both bear the sandbox's id.
fn busy_exec(world: &World, sandbox: &str) -> Live {
    let script =
        format!("setsid sh -c 'trap \"\" TERM; echo ready; while :; do sleep 1; done' job-{sandbox} & wait");
    let mut live = Live::start(world.exec_command(sandbox, &[], &script));
    assert_eq!(live.line().unwrap(), "ready\n");
    live
}

#[test]
fn files_and_variables_last_and_each_use_has_fresh_metadata() {
    for level in LEVELS {
        let log = "echo $KEPT $TURNHOST_SANDBOX_ID ${TURNHOST_RUN_ID:--} ${TURNHOST_THREAD_ID:--} | tee -a ~/log > last";
        let world =
            World::new().env("TURNHOST_SANDBOX_LEVEL", level).script([calls([shell(log)]), say("Done.")]);
        let id = world.create_sandbox(&["--env", "KEPT=yes"]);
        world.exec(&id, log).exits(0);
        let [first, second] = [(); 2].map(|()| world.run_in(&id[..8], &[]).exits(0));
        world.exec(&id, log).exits(0);

        let (alone, of) =
            (format!("yes {id} - -\n"), |ran: &Ran| format!("yes {id} {} {}\n", ran.id(), ran.thread()));
        let expected = [alone.clone(), of(&first), of(&second), alone.clone(), alone].concat();
        assert_eq!(world.exec(&id[..8], "cat ~/log last").exits(0).stdout, expected);
        assert_eq!(world.sandboxes().len(), 1);
    }
}

#[test]
fn another_profiles_sandbox_and_a_stopped_one_are_refused() {
    let world =
        World::new().config("[profiles.other]").script([calls([shell("touch marker")]), say("Done.")]);
    let id = world.create_sandbox(&["--workspace", "."]);
    world.run_in(&id, &["--profile", "other"]).refused(&["no sandbox", "profile other"]);
    world.cli(&["sandbox", "exec", &id, "--profile", "other", "--", "touch", "marker"]).exits(125);
    world.cli(&["sandbox", "stop", &id, "--profile", "other"]).refused(&["no sandbox"]);
    world.run_in(&id, &["--workspace", "."]).refused(&["--workspace"]);

    world.cli(&["sandbox", "stop", &id]).exits(0);
    world.run_in(&id, &[]).refused(&["no sandbox"]);
    assert_has(&world.exec(&id, "touch marker").exits(125).stderr, "no sandbox");
    assert!(!world.workspace().join("marker").exists());
}

#[test]
fn a_sandbox_that_a_run_holds_is_refused_until_that_run_ends() {
    let world = World::new().script([calls([shell("echo x >> log")]), say("Done.")]);
    let id = world.create_sandbox(&["--workspace", "."]);
    let run = world.run_in(&id, &["--ask", "shell"]).exits(3).id();
    assert_eq!(world.sandboxes()[0]["held_by"], run);
    world.run_in(&id, &[]).refused(&["held", &run]);
    assert_has(&world.exec(&id, "echo y >> log").exits(125).stderr, &run);
    world.cli(&["sandbox", "stop", &id]).refused(&["held", &run]);

    world.cli(&["approve", &run]).exits(0);
    world.resume(&run, &[]).exits(0);
    assert_eq!(world.exec(&id, "cat log").exits(0).stdout, "x\n");
    assert_eq!(world.sandboxes()[0]["held_by"], Value::Null);
}

#[test]
fn stop_deletes_only_a_workspace_that_turnhost_made() {
    let world = World::new();
    let (made, brought) = (world.create_sandbox(&[]), world.create_sandbox(&["--workspace", "."]));
    let folder = workspace_of(&world, &made);
    world.exec(&brought, "echo mine > file; echo private-$((6 * 7)) > ~/note").exits(0);
    let plant = format!("ln -s {} link; mkdir -p a/b; chmod 0 a", world.workspace().display());
    world.exec(&made, &plant).exits(0);
    assert_eq!(world.files_with("private-42").len(), 1);
    for id in [&made, &brought] {
        world.cli(&["sandbox", "stop", id]).exits(0);
    }
    assert!(!folder.exists() && world.sandboxes().is_empty() && world.files_with("private-42").is_empty());
    assert_eq!(world.read("file"), "mine\n");
}

#[test]
fn a_sandbox_whose_workspace_is_gone_says_so_and_can_be_stopped() {
    let world = World::new();
    let id = world.create_sandbox(&[]);
    fs::remove_dir(workspace_of(&world, &id)).unwrap();
    assert_has(&world.exec(&id, "true").exits(125).stderr, "is gone");
    world.cli(&["sandbox", "stop", &id]).exits(0);
}

#[test]
fn stop_ends_a_running_exec_and_all_that_it_started() {
    for level in LEVELS {
        let world = World::new().env("TURNHOST_SANDBOX_LEVEL", level);
        let id = world.create_sandbox(&[]);
        let live = busy_exec(&world, &id);
        let jobs =
            || processes_with(&format!("job-{id}")).into_iter().filter(|pid| *pid != live.pid()).count();
        assert!(jobs() > 0);
        world.cli(&["sandbox", "stop", &id]).exits(0);
        assert_eq!(jobs(), 0);
        assert_has(&live.finish().exits(125).stderr, "stopped");
    }
}

#[test]
fn an_exec_that_ends_or_is_killed_leaves_no_process_and_keeps_the_sandbox() {
    let world = World::new();
    let id = world.create_sandbox(&[]);
    let job = format!("job-{id}");
    world.exec(&id, &format!("sh -c 'sleep 999; :' {job} &")).exits(0);
    assert!(processes_with(&job).is_empty());
    for signal in [Signal::TERM, Signal::KILL] {
        let live = busy_exec(&world, &id);
        live.signal(signal);
        assert_ne!(live.finish().code, Some(0));
        wait_until("the job died", || processes_with(&job).is_empty());
    }
    world.exec(&id, "true").exits(0);
}

#[test]
fn exec_passes_bytes_and_exit_codes_on_unchanged() {
    let world = World::new();
    let id = world.create_sandbox(&[]);
    // More than a tool's result may hold, and no valid text.
    let bytes: Vec<u8> = (0..20_000_000_u32).map(|n| (n.wrapping_mul(2_654_435_761) >> 24) as u8).collect();
    fs::write(world.path("input"), &bytes).unwrap();
    let mut exec =
        world.exec_command(&id, &[], r"tee copy; printf '\033[1m\377\0' >&2; cat copy >&2; exit 7");
    let output = exec.stdin(File::open(world.path("input")).unwrap()).output().unwrap();
    assert_eq!(output.status.code(), Some(7));
    assert!(output.stdout == bytes && output.stderr == [&b"\x1b[1m\xff\0"[..], &bytes].concat());

    let words = world.cli(&["sandbox", "exec", &id, "--", "printf", "%s|", "a b", "$HOME", "", "--json"]);
    assert_eq!(words.exits(0).stdout, "a b|$HOME||--json|");
    world.exec(&id, "kill -TERM $$").exits(143);
    world.cli(&["sandbox", "exec", &id, "--", "no-such-program"]).exits(127);
    world.cli(&["sandbox", "exec", &id]).exits(125);
    // Its input is open, and never ends.
    let mut exec = world.exec_command(&id, &[], "true");
    exec.stdin(Stdio::piped());
    Live::start(exec).finish().exits(0);
}

#[test]
fn output_that_cannot_be_delivered_overrides_the_exit_code() {
    let world = World::new();
    let id = world.create_sandbox(&[]);
    let broken: [(fn() -> File, _); 2] = [
        (|| File::open("/dev/null").unwrap(), "Bad file descriptor"),
        (|| File::options().write(true).open("/dev/full").unwrap(), "No space left"),
    ];
    for (open, cause) in broken {
        for script in ["echo x", "printf x; exit 7", "echo x; exec sleep 999", "yes"] {
            let output = world.exec_command(&id, &[], script).stdout(open()).output().unwrap();
            assert_eq!(output.status.code(), Some(125), "{script}");
            assert_has(&String::from_utf8_lossy(&output.stderr), cause);
            let on_stderr =
                world.exec_command(&id, &[], &format!("exec >&2; {script}")).stderr(open()).status();
            assert_eq!(on_stderr.unwrap().code(), Some(125), "{script}");
        }
        for (script, code) in [("true", 0), ("exit 7", 7)] {
            let silent = world.exec_command(&id, &[], script).stdout(open()).stderr(open()).status();
            assert_eq!(silent.unwrap().code(), Some(code));
        }
    }
}

#[test]
fn a_reader_that_leaves_or_a_stream_that_ends_is_not_taken_for_success() {
    let world = World::new();
    let id = world.create_sandbox(&[]);
    let mut exec =
        world.exec_command(&id, &[], "yes").stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    exec.stdout.take().unwrap().read_exact(&mut [0; 2]).unwrap();
    assert_eq!(exec.wait().unwrap().code(), Some(125));
    world.exec(&id, "exec >&- 2>&-; sleep 0.1; exit 7").exits(7);
}

#[test]
fn turnhost_works_inside_its_own_sandbox() {
    let (binary, service) = (env!("CARGO_BIN_EXE_turnhost"), Service::answering(200, ""));
    let inner = format!(
        "id=$({binary} sandbox create --env A=inner) && \
         {binary} sandbox exec $id -- sh -c 'echo $A ${{TURNHOST_RUN_ID:-no run}}' && \
         {binary} run --worker rust --model script/demo Go >/dev/null 2>log || {{ cat log; false; }}"
    );
    // A credential adds variables of the host's own.
    let config = format!(
        "[sandbox]\nreadable = ['{binary}']\n[credentials.api]\nfrom_env = 'TOKEN'\nurl = '{}'\nheader = 'X-Key: {{}}'",
        service.url("/")
    );
    let world = World::new()
        .env("TOKEN", "0123456789")
        .config(&config)
        .script([calls([shell(&inner)]), say("Done.")]);
    assert_eq!(world.run(&["--credential", "api", "--label", "a=b"]).exits(0).outputs(), ["inner no run\n"]);
}

#[test]
fn gc_goes_by_age_and_spares_what_is_parked_busy_or_the_users() {
    let world = World::new().script([calls([shell("echo x >> log")]), say("Done.")]);
    let finished = world.run(&[]).exits(0);
    let parked = world.cli(&["run", "--json", "--ask", "shell", "Go"]).exits(3);
    let (idle, busy) = (world.create_sandbox(&[]), world.create_sandbox(&[]));
    let (folder, _live) = (workspace_of(&world, &idle), busy_exec(&world, &busy));
    let gc = |flags: &[&str]| {
        let report = world.cli(&[&["gc", "--json"], flags].concat()).exits(0).events().remove(0);
        (report["sandboxes"].clone(), report["threads"].clone())
    };
    assert_eq!(gc(&[]), (json!([]), json!([])));
    assert_eq!(gc(&["--older-than", "1day"]), (json!([]), json!([])));

    let old = (json!([idle, finished.all("run.started")[0]["sandbox"]]), json!([finished.thread()]));
    assert_eq!(gc(&["--older-than", "0s", "--dry-run"]), old);
    assert!(
        folder.exists()
            && world.sandboxes().len() == 4
            && world.show(&finished.id())["status"] == "completed"
    );
    assert_eq!(gc(&["--older-than", "0s"]), old);
    assert!(!folder.exists() && world.sandboxes().len() == 2);
    world.cli(&["show", &finished.id()]).refused(&["no run"]);
    assert_eq!(world.read("log"), "x\n");

    world.cli(&["approve", &parked.id()]).exits(0);
    assert_eq!(world.resume(&parked.id(), &[]).exits(0).statuses(), ["ok"]);
}

#[test]
fn saved_output_stays_within_its_total_and_the_model_learns_what_has_gone() {
    let long = |kib: u32| shell(&format!("yes line | head -c {kib}K"));
    let read = |number: u32| call("read", json!({ "path": format!("output://{number}"), "limit": 1 }));
    let world = World::new().config("[sandbox]\nmax_output_mib = 2");
    let sandbox = world.create_sandbox(&[]);
    let saved_bytes = || -> u64 {
        let folder = world.home().join(format!("profiles/sandboxed/sandboxes/{sandbox}/output"));
        fs::read_dir(folder).unwrap().map(|file| file.unwrap().metadata().unwrap().len()).sum()
    };
    let run = |steps: Vec<Value>| {
        let script = world.path("steps.jsonl");
        fs::write(&script, format!("{}\n{}", calls(steps), say("Done."))).unwrap();
        world.run_in(&sandbox, &["--model", &format!("script/{}", script.display())]).exits(0).outputs()
    };
    run(vec![long(900), long(900)]);

    // A later run counts what an earlier one saved.
    let outputs = run(vec![long(900), read(1), read(2), read(9)]);
    assert_has(&outputs[0], "To page through it, `read` the path output://3");
    let mut reads = outputs[1..].to_vec();
    reads.sort();
    assert_has(&reads[0], "deleted to make room for newer output");
    assert_has(&reads[1], "No such file");
    assert_has(&reads[2], "line");
    assert_eq!(saved_bytes(), 1800 << 10);

    assert_has(
        &run(vec![long(5000)])[0],
        "the first 2097152 bytes, all that `sandbox.max_output_mib` had room for",
    );
    assert_eq!(saved_bytes(), 2 << 20);
    fs::write(world.home().join("config.toml"), "[sandbox]\nmax_output_mib = 0").unwrap();
    assert_has(&run(vec![long(100)])[0], "It was not kept");
}
