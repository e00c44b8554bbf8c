//! `share_machine`, for a container that exists only for the agent's task.

use std::{fs, net::TcpStream};

use serde_json::json;

use crate::support::*;

const KEY: &str = "sk-test-0123456789";

fn shared_world() -> World {
    let world = World::new().env("TURNHOST_PROFILE", "contained").env("TURNHOST_SHARE_MACHINE", "true");
    let home = world.path("user");
    fs::create_dir(&home).unwrap();
    world
        .env("HOME", home)
        .env("FROM_IMAGE", "kept")
        .env("OPENAI_API_KEY", KEY)
        .env("COPY", format!("Bearer {KEY}"))
}

#[test]
fn tools_have_the_machines_variables_home_and_files_but_not_turnhosts() {
    let world = shared_world();
    let (far, top) = (world.path("far/file"), world.path(""));
    let read = |path: &str| call("read", json!({ "path": path }));
    let world = world.config("# a-marker");
    let settings = world.home().join("config.toml");
    let script = [
        shell("echo $FROM_IMAGE ${OPENAI_API_KEY:-none} ${COPY:-none} ${TURNHOST_HOME:-none} | tee ~/seen"),
        read("~/seen"),
        write(far.to_str().unwrap(), "a-marker"),
        read(settings.to_str().unwrap()),
        read("/proc/self/environ"),
        call("search", json!({ "pattern": "^(# )?a-marker", "path": top })),
    ];
    let world = world.script(script.map(|one| calls([one])).into_iter().chain([say("Done.")]));
    let outputs = world.run(&[]).exits(0).outputs();
    assert_eq!(fs::read_to_string(world.path("user/seen")).unwrap(), "kept none none none\n");
    assert_has(&outputs[1], "kept none");
    assert_eq!(fs::read_to_string(far).unwrap(), "a-marker");
    outputs[3..5].iter().for_each(|output| assert_has(output, "outside"));
    assert!(outputs[5].contains("far/file") && !outputs[5].contains("config.toml"), "{}", outputs[5]);

    let world = world.without("TURNHOST_SHARE_MACHINE");
    let outputs = world.run(&[]).exits(0).outputs();
    assert_eq!(outputs[0], "none none none\n");
    assert_has(&outputs[2], "outside");
}

#[test]
fn a_server_outlives_the_host_until_its_sandbox_is_stopped() {
    let world =
        shared_world().commands(&[&format!("{LOGGING_SERVER} until test -s port; do sleep 0.05; done")]);
    let sandbox = world.create_sandbox(&[]);
    world.run_in(&sandbox, &[]).exits(0);
    let port = world.read("port");
    assert_serves(&port);

    let world = world.commands(&["true"]);
    assert!(!world.run_in(&sandbox, &[]).exits(0).outputs()[0].contains("ended"));
    assert_serves(&port);
    world.cli(&["sandbox", "stop", &sandbox]).exits(0);
    assert!(TcpStream::connect(format!("127.0.0.1:{}", port.trim())).is_err());
    wait_until("no process is left", || world.processes().is_empty());
}

#[test]
fn a_command_in_flight_dies_with_the_host_and_the_supervisor_goes_with_the_last_job() {
    let job = "(until test -e done; do sleep 0.05; done; touch ended) &";
    let world = shared_world().commands(&[job, "echo $$ > draft; mv draft command; sleep 600"]);
    let host = world.start(&[]);
    world.wait_for_file("command");
    host.crash();
    let command = world.read("command").trim().parse().unwrap();
    wait_until("the command is dead", || !world.processes().contains(&command));
    fs::write(world.workspace().join("done"), "").unwrap();
    world.wait_for_file("ended");
    wait_until("no process is left", || world.processes().is_empty());
}

#[test]
fn a_profile_that_sandboxes_commands_refuses_it() {
    let world = World::new().config("share_machine = true").commands(&["true"]);
    world.run(&[]).refused(&["share_machine", "the profile contained"]);
    world.env("TURNHOST_SHARE_MACHINE", "maybe").run(&[]).refused(&["true or false"]);
}
