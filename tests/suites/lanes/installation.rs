//! Installing Pi: without an installer, twice at once, after an interruption, and from a copy.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    path::{Path, PathBuf},
    process::Command,
};

use serde_json::json;

use crate::support::*;

/// A world whose cache is its own, and empty.
fn bare_world() -> World {
    let world = World::new().without("TURNHOST_WORKER").script([say("Done.")]);
    let cache = world.path("cache");
    world.env("TURNHOST_CACHE", cache)
}

/// Puts an `npm` first on the path that runs `script`, and then the real one.
fn with_npm_wrapper(world: World, script: &str) -> World {
    let (bin, path) = (world.path("bin"), std::env::var("PATH").unwrap());
    fs::create_dir_all(&bin).unwrap();
    // Written by another process, since a descriptor that a parallel test's child inherits would keep it busy.
    let text = format!("#!/bin/sh\nPATH=${{PATH#*:}}\n{script}\nexec npm \"$@\"\n");
    let mut write = Command::new("sh");
    assert!(
        write
            .args(["-c", "printf %s \"$1\" > npm", "sh", &text])
            .current_dir(&bin)
            .status()
            .unwrap()
            .success()
    );
    fs::set_permissions(bin.join("npm"), fs::Permissions::from_mode(0o755)).unwrap();
    world.env("PATH", format!("{}:{path}", bin.display()))
}

fn entries(cache: &Path, is_wanted: impl Fn(&str) -> bool) -> Vec<PathBuf> {
    let all = fs::read_dir(cache).unwrap().map(|entry| entry.unwrap());
    all.filter(|entry| is_wanted(&entry.file_name().to_string_lossy())).map(|entry| entry.path()).collect()
}

#[test]
fn without_npm_or_bun_the_default_lane_names_both_remedies() {
    let world = bare_world().env("PATH", "/nonexistent");
    world.run(&[]).refused(&["pi:wasm", "neither npm nor Bun", "install one", "TURNHOST_WORKER=rust"]);
    assert_eq!(world.cli(&["runs", "--json"]).exits(0).stdout, "");
    world.env("TURNHOST_WORKER", "rust").run(&[]).exits(0);
}

#[test]
fn an_installer_that_fails_is_quoted_and_leaves_nothing() {
    let world = with_npm_wrapper(bare_world(), "echo 'registry unreachable' >&2; exit 1");
    world.cli(&["worker", "install", "pi"]).refused(&["registry unreachable", "TURNHOST_WORKER=rust"]);
    assert_eq!(entries(&world.path("cache"), |name| !name.ends_with(".lock")), [] as [PathBuf; 0]);
}

#[test]
#[ignore = "needs npm and its registry"]
fn an_interrupted_installation_is_redone_once_by_two_that_race() {
    let world = bare_world();
    let (stall, calls) = (world.path("stall"), world.path("calls"));
    let script = format!(
        "echo call >> '{calls}'\nif [ -e '{stall}' ]; then\n  mkdir node_modules\n  \
         while [ -e '{stall}' ]; do sleep 0.1; done\n  exit 1\nfi",
        calls = calls.display(),
        stall = stall.display()
    );
    let world = with_npm_wrapper(world, &script);
    let install = || Live::start(world.command(&["worker", "install", "pi:process"]));
    let partials = || entries(&world.path("cache"), |name| name.contains("partial"));

    fs::write(&stall, "").unwrap();
    let interrupted = install();
    wait_until("npm began", || calls.exists() && partials()[0].join("build/node_modules").exists());
    assert_has(&interrupted.crash().stderr, "Installing Pi");
    fs::remove_file(&stall).unwrap();
    assert_eq!(world.cli(&["worker", "list", "--json"]).events()[1]["installed"], false);

    for racer in [install(), install()] {
        racer.finish().exits(0);
    }
    let count = || fs::read_to_string(&calls).unwrap().lines().count();
    assert_eq!((count(), partials()), (3, vec![]), "the interrupted call, then one for Pi and one for Bun");
    world.run(&["--worker", "pi:process"]).exits(0);

    let installed = entries(&world.path("cache"), |name| name.starts_with("pi-") && !name.contains('.'));
    fs::write(installed[0].join("pi.js"), "damaged").unwrap();
    world.run(&["--worker", "pi:process"]).exits(0);
    assert_eq!(count(), 4);
}

#[test]
#[ignore = "needs npm and its registry"]
fn a_copied_cache_needs_no_installer_and_bun_can_be_one() {
    let lanes = ["pi:wasm", "pi:process"];
    lanes.iter().for_each(|lane| drop(World::new().cli(&["worker", "install", lane]).exits(0)));
    let world = bare_world().env("PATH", "/nonexistent");
    let copy = world.path("cache");
    fs::create_dir(&copy).unwrap();
    // Other tests may be adding to the shared cache.
    let whole = entries(&cache(), |name| !name.contains("partial"));
    assert!(Command::new("cp").arg("-R").args(whole).arg(&copy).status().unwrap().success());
    for lane in lanes {
        assert_eq!(world.run(&["--worker", lane]).exits(0).stderr, "");
    }

    let is_folder_of =
        |package: &'static str| move |name: &str| name.starts_with(package) && !name.contains('.');
    entries(&copy, is_folder_of("pi-")).iter().for_each(|folder| fs::remove_dir_all(folder).unwrap());
    let world = world.env("PATH", &entries(&copy, is_folder_of("bun-"))[0]);
    assert_has(&world.run(&["--worker", "pi:process"]).exits(0).stderr, "Installing Pi");
}

#[test]
#[ignore = "needs npm and its registry"]
fn a_pi_that_came_with_the_program_needs_no_installer_unless_it_is_damaged() {
    World::new().cli(&["worker", "install", "pi:wasm"]).exits(0);
    let world = bare_world().env("PATH", "/nonexistent");
    let (library, program) = (world.path("lib/turnhost"), world.path("bin/turnhost"));
    [&library, &world.path("bin"), &world.path("cache")]
        .iter()
        .for_each(|it| fs::create_dir_all(it).unwrap());
    let copy = |sources: Vec<PathBuf>, to: &Path| {
        assert!(Command::new("cp").arg("-R").args(sources).arg(to).status().unwrap().success());
    };
    copy(vec![env!("CARGO_BIN_EXE_turnhost").into()], &program);
    copy(entries(&cache(), |name| name.starts_with("pi-") && !name.contains('.')), &library);
    // Only so that nothing is compiled again.
    copy(entries(&cache(), |name| name.ends_with(".cwasm")), &world.path("cache"));
    // As pipx and npm install it.
    std::os::unix::fs::symlink(&program, world.path("link")).unwrap();
    let run = || {
        let mut command = world.program(world.path("link"));
        command.args(["run", "Go."]);
        Live::start(command).finish()
    };
    run().exits(0);

    for folder in [&library, &world.path("cache")] {
        let installed = entries(folder, |name| name.starts_with("pi-") && !name.contains('.'));
        installed.iter().for_each(|pi| fs::write(pi.join("pi.js"), "damaged").unwrap());
    }
    assert_has(&run().exits(2).stderr, "neither npm nor Bun");
}

#[test]
#[ignore = "needs npm and its registry"]
fn a_cache_that_is_cleared_under_a_server_is_installed_again() {
    let world = bare_world().env("TURNHOST_WORKER", "pi:process");
    let server = world.serve(&[]);
    let status = || server.settle(&server.start(json!({})))["status"].clone();
    assert_eq!(status(), "completed");
    // A cleaner may take one file, and leave its folder.
    let pi = entries(&world.path("cache"), |name| name.starts_with("pi-") && !name.contains('.'));
    fs::remove_file(pi[0].join("bun.js")).unwrap();
    assert_eq!(status(), "completed");
    fs::remove_dir_all(world.path("cache")).unwrap();
    assert_eq!(status(), "completed");
}
