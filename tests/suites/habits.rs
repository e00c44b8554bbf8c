//! What models habitually do in a shell works, or the result says what to do instead.

use serde_json::{Value, json};

use crate::support::*;

fn read(path: &str) -> Value {
    call("read", json!({ "path": path }))
}

#[test]
fn every_tool_sees_a_temporary_file_under_each_of_its_names() {
    for level in LEVELS {
        let world = World::new().env("TURNHOST_SANDBOX_LEVEL", level);
        let sandbox = world.create_sandbox(&[]);
        let made =
            world.exec(&sandbox, "file=$(mktemp); echo first > $file; printf %s $file").exits(0).stdout;
        assert!(made.len() < 48, "{made} leaves no room for a socket");
        let name = made.rsplit('/').next().unwrap();
        let world = world.script([
            calls([
                read(&made),
                read(&format!("$TMPDIR/{name}")),
                call("edit", json!({ "path": made, "old": "first", "new": "second" })),
                write("${TMPDIR}/a/b", "third\n"),
                write("$HOME/c", "fourth\n"),
                shell(&format!("cat {made} $TMPDIR/a/b ~/c; ls")),
            ]),
            say("Done."),
        ]);
        let outputs = world.run_in(&sandbox, &[]).exits(0).outputs();
        assert!(outputs[0].contains("first") && outputs[1].contains("first"), "{level}: {outputs:?}");
        assert_eq!(outputs[5], "second\nthird\nfourth\n");
        world.cli(&["sandbox", "stop", &sandbox]).exits(0);
        assert!(std::path::Path::new(&made).parent().unwrap().symlink_metadata().is_err());
    }
}

#[test]
fn the_link_in_the_machines_tmp_goes_with_the_last_session() {
    let world = World::new().env("TURNHOST_SANDBOX_LEVEL", "reduced");
    let sandbox = world.create_sandbox(&["--workspace", "."]);
    let wait =
        "printf %s $TMPDIR > draft; mv draft link; until [ -e done ]; do sleep 0.05; done; ls $TMPDIR/";
    let first = Live::start(world.exec_command(&sandbox, &[], wait));
    world.wait_for_file("link");
    let link = world.read("link");
    assert!(link.starts_with("/tmp/turnhost-") && std::fs::read_link(&link).is_ok(), "{link}");
    world.exec(&sandbox, "touch $TMPDIR/kept").exits(0);
    std::fs::write(world.workspace().join("done"), "").unwrap();
    assert_eq!(first.finish().exits(0).stdout.trim(), "kept");
    assert!(std::fs::symlink_metadata(&link).is_err());
    world.exec(&sandbox, &format!("test -e {link}/kept")).exits(0);
}

#[test]
fn where_tmp_is_closed_every_tool_names_the_folder_to_use() {
    let world = World::new().env("TURNHOST_SANDBOX_LEVEL", "reduced");
    let log = format!("/tmp/turnhost-test-{}.log", std::process::id());
    let sandbox = world.create_sandbox(&[]);
    let folder = world.exec(&sandbox, "printf %s $TMPDIR").exits(0).stdout;
    let world = world.script([
        calls([
            shell(&format!("echo x > {log}")),
            shell(&format!("echo x > {log}; echo done")),
            shell(&format!("cat {log}")),
            shell("mktemp /tmp/build.XXXXXX"),
            read(&log),
            write(&log, "x"),
            call("search", json!({ "pattern": "x", "path": "/tmp" })),
        ]),
        say("Done."),
    ]);
    for output in world.run_in(&sandbox, &[]).exits(0).outputs() {
        assert_has(&output, &format!("Use $TMPDIR, which is {folder},"));
    }
}

#[test]
fn a_search_of_the_processes_finds_neither_its_own_shell_nor_the_host() {
    let name = format!("dev-server-{}", std::process::id());
    for (variable, value) in LEVELS
        .map(|level| ("TURNHOST_SANDBOX_LEVEL", level))
        .into_iter()
        .chain([("TURNHOST_PROFILE", "contained")])
    {
        let world = World::new().env(variable, value).script([
            calls([
                shell(&format!("pgrep -f {name} || echo none")),
                shell(&format!(
                    "(exec -a {name} sleep 999) &\nuntil pgrep -f {name} > /dev/null; do sleep 0.05; done"
                )),
                shell(&format!(
                    "pgrep -cf {name}; pkill -f {name}; echo survived; env | grep -c {name}; true"
                )),
            ]),
            say("Done."),
        ]);
        let ran = world.cli(&["run", "--json", &format!("Restart {name}.")]).exits(0);
        assert_eq!(ran.outputs(), ["none\n", "[No output.]", "1\nsurvived\n0\n"], "{value}");
    }
}
