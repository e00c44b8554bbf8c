//! The level at which commands are confined on another machine.

use std::{io, os::unix::process::CommandExt};

use super::*;

/// Runs turnhost, and with it the world's sshd, as on a kernel with no Landlock.
#[expect(unsafe_code)]
fn without_landlock(world: &World, arguments: &[&str]) -> Ran {
    use libc::*;

    let step = |code: u32, jf, k| sock_filter { code: code as u16, jt: 0, jf, k };
    let mut filter = [
        step(BPF_LD | BPF_W | BPF_ABS, 0, 0),
        step(BPF_JMP | BPF_JEQ | BPF_K, 1, SYS_landlock_create_ruleset as u32),
        step(BPF_RET | BPF_K, 0, SECCOMP_RET_ERRNO | ENOSYS as u32),
        step(BPF_RET | BPF_K, 0, SECCOMP_RET_ALLOW),
    ];
    let mut command = world.command(arguments);
    command.env("TURNHOST_WORKER", "rust:none");
    // SAFETY: between fork and exec, this makes two system calls and allocates nothing.
    unsafe {
        command.pre_exec(move || {
            let program = sock_fprog { len: filter.len() as u16, filter: filter.as_mut_ptr() };
            let failed = prctl(PR_SET_NO_NEW_PRIVS, 1_usize, 0_usize, 0_usize, 0_usize) != 0
                || prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER as usize, &raw const program) != 0;
            if failed { Err(io::Error::last_os_error()) } else { Ok(()) }
        })
    };
    Live::start(command).finish()
}

#[test]
fn without_landlock_a_worker_process_fails_and_every_other_isolation_is_named() {
    let world = World::new().script([say("Done.")]);
    let ran = without_landlock(&world, &["run", "--profile", "contained", "--worker", "rust:process", "Go"]);
    assert_has(&ran.exits(1).stderr, "set TURNHOST_ISOLATION to wasm, container or none");
}

#[test]
#[ignore = "needs sshd, and the user that has Podman"]
fn a_machine_that_cannot_confine_commands_has_the_level_none_and_shell_asks() {
    let read_key = call("read", json!({"path": "../../../../key"}));
    let script = [calls([write("file", "written\n"), read_key, shell("cat file > copy")]), say("Done.")];
    let world = with_ssh(World::new().script(script));
    let cli = |arguments: &[&str]| without_landlock(&world, arguments);
    let parked = cli(&["run", "--json", "--driver", "box", "--workspace", ".", "Do the task."]).exits(3);
    let started = &parked.all("run.started")[0];
    assert_eq!((&started["sandbox_level"], &started["network_confined"]), (&json!("none"), &json!(false)));
    assert_has(&parked.warnings()[0], "cannot confine commands");
    assert_eq!(parked.statuses(), ["ok", "error"]);
    assert_has(&parked.outputs()[1], "outside the workspace");
    assert_eq!(parked.stopped()["pending"][0]["tool"], "shell");

    cli(&["approve", &parked.id()]).exits(0);
    cli(&["resume", &parked.id()]).exits(0);
    assert_eq!(world.read("copy"), "written\n");
    assert_has(
        &cli(&["doctor", "--driver", "box"]).stdout,
        "commands are not confined and have the machine's network",
    );
}

#[test]
#[ignore = "needs sshd, and the user that has Podman"]
fn a_level_that_is_demanded_is_the_level_on_the_machine() {
    for level in LEVELS {
        let look = shell("printf %s $TMPDIR > tmpdir; cat ../../../../key || echo $SSH_AUTH_SOCK closed");
        let script = [calls([look]), say("Done.")];
        let world = with_ssh(World::new().env("TURNHOST_SANDBOX_LEVEL", level).script(script));
        let ran = world.run(&["--driver", "box"]).exits(0);
        let started = &ran.all("run.started")[0];
        assert_eq!((&started["sandbox_level"], &started["network_confined"]), (&json!(level), &json!(true)));
        assert!(ran.outputs()[0].ends_with("\nclosed\n"), "{:?}", ran.outputs());
        world.cli(&["sandbox", "stop", &sandbox_of(&ran)]).exits(0);
        let tmpdir = world.read("tmpdir");
        assert!(tmpdir.starts_with('/') && fs::symlink_metadata(&tmpdir).is_err(), "{tmpdir} is left");
        without_landlock(&world, &["sandbox", "create", "--driver", "box"])
            .refused(&["localhost", "Landlock"]);
    }
}

#[test]
#[ignore = "needs sshd, and the user that has Podman"]
fn an_address_is_a_driver_and_a_machine_that_is_down_stops_the_start() {
    let world = World::new().script([calls([shell("echo made > made")]), say("Done.")]);
    let bin = world.path("bin");
    let world = with_ssh(world);
    // The `ssh` on PATH has the options of the driver `box`, as it would from the user's own settings.
    let settings: toml::Table =
        fs::read_to_string(world.home().join("config.toml")).unwrap().parse().unwrap();
    let options = settings["drivers"]["box"]["program"].as_array().unwrap()[1..].iter();
    let options: String = options.map(|word| format!(" '{}'", word.as_str().unwrap())).collect();
    world.as_user("mkdir ../bin; install /dev/null ../bin/ssh");
    fs::write(bin.join("ssh"), format!("#!/bin/sh\nexec /usr/bin/ssh{options} \"$@\"")).unwrap();
    let run = || {
        let mut command = world.program("sh");
        command.args(["-c", "PATH=$0:$PATH exec ../turnhost run --json --driver $1 --workspace . Go."]);
        command.arg(&bin).arg("ssh://turnhost-test@localhost:2222");
        Live::start(command).finish()
    };
    let ran = run().exits(0);
    assert_eq!(ran.each("run.started", "driver"), ["ssh://turnhost-test@localhost:2222"]);
    assert_eq!(world.read("made"), "made\n");

    fs::write(bin.join("ssh"), "#!/bin/sh\nprintf 'No route\\r\\nClosed\\r\\n' >&2; exit 255").unwrap();
    run().refused(&["cannot reach ssh://", r"No route\nClosed"]);
    assert_eq!(world.sandboxes().len(), 1);
}
