//! Workers in containers of their own.

use std::{io::ErrorKind, net::TcpListener, process::Command};

use super::*;

/// Hands the world to the engine's user, with a copy of Pi's installation.
fn with_pi(world: World) -> Engine {
    world.cli(&["worker", "install", "pi:process"]).exits(0);
    fs::create_dir(world.path("cache")).unwrap();
    let entries = fs::read_dir(cache()).unwrap().flatten().filter(|entry| {
        let name = entry.file_name().into_string().unwrap();
        (name.starts_with("pi-") || name.starts_with("bun-")) && !name.contains('.')
    });
    let mut copy = Command::new("cp");
    copy.arg("-r").args(entries.map(|entry| entry.path())).arg(world.path("cache"));
    assert!(copy.status().unwrap().success());
    Engine::new(world)
}

fn gated_turn() -> World {
    World::new().script([calls([write("a", "1")]), calls([shell("cat a")]), say("Done.")])
}

/// The run parks and goes on, and has no container while it is parked or once it has ended.
#[track_caller]
fn parks_and_completes(world: &Engine, flags: &[&str], worker: &str) {
    let parked = world.run(&[&["--ask", "write"], flags].concat()).exits(3);
    let (run, started) = (parked.id(), &parked.all("run.started")[0]);
    assert_eq!([text(&started["worker"]), text(&started["isolation"])], [worker, "container"]);
    assert_eq!(world.container(&run), None);
    world.cli(&["approve", &run]).exits(0);
    assert_eq!(world.resume(&run, &[]).exits(0).outputs().pop().unwrap(), "1");
    assert_eq!(world.container(&run), None);
    assert_eq!(world.journal(&run).all("worker.faulted"), [Value::Null; 0]);
}

#[test]
#[ignore = "needs rootless Podman, and npm"]
fn the_loops_run_with_no_image_named_and_in_any_image() {
    let config = format!(
        "[drivers.small]\nkind = 'container'\nimage = '{APP}'\n[drivers.large]\nkind = 'container'\nimage = '{DEBIAN}'\n\
         [profiles.small]\nworker_driver = 'small'\n[profiles.large]\nworker_driver = 'large'"
    );
    let world =
        gated_turn().without("TURNHOST_WORKER").config(&config).env("TURNHOST_ISOLATION", "container");
    let world = with_pi(world);
    parks_and_completes(&world, &[], "pi");
    parks_and_completes(&world, &["--worker", "rust", "--image", BUSYBOX], "rust");
    parks_and_completes(&world, &["--worker", "lean"], "lean");
    for profile in ["small", "large"] {
        for worker in ["pi", "rust"] {
            world.run(&["--profile", profile, "--worker", worker]).exits(0);
        }
    }
    let lanes = world.cli(&["worker", "list", "--json"]).exits(0).events();
    let lanes: Vec<_> = lanes.iter().map(|lane| text(&lane["lane"])).collect();
    assert!(lanes.ends_with(&["pi:container", "rust:container", "lean:container"]), "{lanes:?}");
}

const PROBE: &str = r#"
    const fs = process.getBuiltinModule("fs");
    const attempts = {
        own_bundle: () => fs.readFileSync(process.argv[2]),
        change_bundle: () => fs.appendFileSync(process.argv[2], "x"),
        image: () => fs.readFileSync("/etc/passwd"),
        change_image: () => fs.writeFileSync("/planted", "x"),
        workspace: () => fs.readFileSync(`${PLACES.workspace}/notes`),
        home: () => fs.readFileSync(`${PLACES.home}/config.toml`),
        hosts: () => fs.readFileSync("/etc/hosts", "utf8").match(/./).length,
        server: () => Bun.connect({ hostname: "127.0.0.1", port: PLACES.port, socket: { data() {} } }),
        variable: () => process.env.PLANTED.length,
    };
    turnhost.listen(async () => {
        const worked = [];
        for (const [name, attempt] of Object.entries(attempts)) {
            try { await attempt(); worked.push(name); } catch {}
        }
        turnhost.send({ finish: { claim: "failed", reason: `worked: [${worked}]` } });
    });
    turnhost.send({ hello: { name: "probe", version: "1", checkpoint_schema: "", features: [] } });"#;

#[test]
#[ignore = "needs rootless Podman, and npm"]
fn a_worker_reads_its_image_and_its_own_files_and_nothing_of_the_hosts() {
    let world = World::new().config("# Private.").env("PLANTED", "x").script([say("Done.")]);
    fs::write(world.workspace().join("notes"), "private").unwrap();
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    server.set_nonblocking(true).unwrap();
    let port = server.local_addr().unwrap().port();
    let places = json!({ "workspace": world.workspace(), "home": world.home(), "port": port });
    let manifest = format!("javascript = 'probe.js'\nimage = '{BUSYBOX}'");
    let manifest = world.outside_worker(&manifest, "probe.js", format!("const PLACES = {places};{PROBE}"));

    let ran = with_pi(world).run(&["--worker", &manifest]).exits(1);
    assert_has(text(&ran.stopped()["error"]["message"]), "worked: [own_bundle,image]");
    assert_eq!(server.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
}

/// A world whose worker is this shell script, run by the image's own shell.
fn with_script(script: &str, keys: &str) -> Engine {
    let world = World::new().config("# Private.").script([say("Done.")]);
    let manifest = format!("command = ['sh', './loop.sh']\nimage = '{BUSYBOX}'\n{keys}");
    let manifest = world.outside_worker(&manifest, "loop.sh", script);
    Engine::new(world.env("TURNHOST_WORKER", manifest))
}

#[test]
#[ignore = "needs rootless Podman"]
fn a_command_is_the_images_own_and_a_readable_folder_leaves_out_the_hosts_files() {
    let world = with_script("cd ${0%/*}; busybox ls -d loop.sh home/* work >&2; exit 7", "readable = ['.']");
    let ran = world.run(&[]).exits(1);
    let message = ran.stopped()["error"]["message"].to_string();
    for part in ["exited with code 7", "home/*: No such file", "loop.sh"] {
        assert_has(&message, part);
    }
    assert_eq!(world.container(&ran.id()), None);
}

#[test]
#[ignore = "needs rootless Podman"]
fn a_command_has_its_manifests_variables_and_a_home_in_a_container_too() {
    let script = r#"echo kept > ~/note && echo "$(cat ~/note) $USER $GREETING" >&2; exit 7"#;
    let ran = with_script(script, "env = { GREETING = 'two  words' }").run(&[]).exits(1);
    assert_has(text(&ran.stopped()["error"]["message"]), "kept worker two  words");
}

#[test]
#[ignore = "needs rootless Podman"]
fn a_worker_that_takes_too_much_memory_is_killed() {
    let world = with_script("exec dd if=/dev/zero of=/dev/null bs=400M", "");
    let ran = world.run(&[]).exits(1);
    assert_has(text(&ran.stopped()["error"]["message"]), "more than 256 MiB");
}

#[test]
#[ignore = "needs rootless Podman"]
fn a_killed_container_is_replaced_and_a_killed_host_leaves_none() {
    let effect = |name| {
        shell(&format!("echo {name} >> effects; touch {name}; until rm {name}.go; do sleep 0.1; done"))
    };
    let world = World::new().script([calls([effect("first")]), calls([effect("second")]), say("Done.")]);
    let world = Engine::new(world.env("TURNHOST_ISOLATION", "container"));
    let mut live = world.start(&[]);
    let run = text(&live.until("run.started")["run"]).to_owned();
    world.wait_for_file("first");
    world.podman(&["kill", &world.container(&run).unwrap().0]);
    fs::write(world.workspace().join("first.go"), "").unwrap();
    world.wait_for_file("second");
    live.crash();
    wait_until("the worker's container is gone", || world.container(&run).is_none());

    world.resume(&run, &[]).exits(0);
    assert_eq!(world.journal(&run).statuses(), ["ok", "unknown"]);
    assert_eq!(world.read("effects"), "first\nsecond\n");
}

#[test]
#[ignore = "needs rootless Podman"]
fn a_missing_engine_image_or_program_is_named() {
    let world = World::new().script([say("Done.")]).env("TURNHOST_ISOLATION", "container");
    let world = world.env("TURNHOST_WORKER_DRIVER", "ssh://box");
    world.run(&[]).refused(&["TURNHOST_WORKER_DRIVER", "makes no containers"]);
    let world = world.without("TURNHOST_WORKER_DRIVER").env("PATH", "/nowhere");
    world.run(&[]).refused(&["podman", "install"]);
    let lanes = world.cli(&["worker", "list", "--json"]).exits(0).events();
    assert_eq!(lanes.last().unwrap()["installed"], false);

    let world = with_script("", "");
    let manifest = |text: String| fs::write(world.path("worker.toml"), text).unwrap();
    manifest("command = ['sh']\nimage = 'localhost/nonesuch'".into());
    world.run(&[]).refused(&["localhost/nonesuch", "pull or build"]);
    manifest(format!("command = ['python3']\nimage = '{BUSYBOX}'"));
    let ran = world.run(&[]).exits(1);
    assert_has(text(&ran.stopped()["error"]["message"]), "name an `image` that has its program");
}

#[test]
#[ignore = "needs rootless Podman"]
fn a_readable_link_is_there_under_its_own_name() {
    let world = with_script("cat ${0%/*}/linked/note >&2; exit 7", "readable = ['linked']");
    fs::create_dir(world.path("real")).unwrap();
    fs::write(world.path("real/note"), "found it").unwrap();
    std::os::unix::fs::symlink("real", world.path("linked")).unwrap();
    assert_has(text(&world.run(&[]).exits(1).stopped()["error"]["message"]), "found it");
}

#[test]
#[ignore = "needs rootless Podman"]
fn the_tools_engine_table_does_not_reach_a_worker_unless_it_is_named() {
    let table = "[drivers.podman]\nkind = 'container'\nimage = 'localhost/nonesuch'\nargs = ['--nonesuch']";
    let world = || World::new().config(table).script([say("Done.")]).env("TURNHOST_ISOLATION", "container");
    Engine::new(world()).run(&[]).exits(0);
    Engine::new(world().env("TURNHOST_WORKER_DRIVER", "podman")).run(&[]).refused(&["localhost/nonesuch"]);
}

#[test]
#[ignore = "needs rootless Podman"]
fn gc_removes_a_workers_container_that_never_started_but_not_another_stores() {
    let world = || Engine::new(World::new().script([say("Done.")]).env("TURNHOST_ISOLATION", "container"));
    let (own, other) = (world(), world());
    let run = own.run(&[]).exits(0).id();
    own.podman(&["create", "--name", &format!("turnhost-worker-{run}-00000000"), BUSYBOX, "true"]);
    other.cli(&["gc"]).exits(0);
    assert!(own.container(&run).is_some());
    own.cli(&["gc"]).exits(0);
    assert_eq!(own.container(&run), None);
}

#[test]
#[ignore = "needs rootless Podman"]
fn the_rust_loop_conforms_in_a_container() {
    let checked = Engine::new(World::new()).cli(&["worker", "check", "rust:container", "--json"]).exits(0);
    assert!(checked.events().iter().all(|result| result["passed"] == true), "{}", checked.stdout);
}
