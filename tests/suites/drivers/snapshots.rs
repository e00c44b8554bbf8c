//! Snapshots of workspaces in every kind of place.

use super::*;

/// Runs a turn that changes files with a command and with a file tool, and then diffs, forks and undoes it.
pub(super) fn has_a_history(world: &World, flags: &[&str]) {
    let cli = |words: &[&str]| world.cli(words).exits(0);
    let sandbox = world.create_sandbox(flags);
    world.exec(&sandbox, "echo 0 > a; mkdir d; echo 0 > d/x; echo '*.log' > .gitignore").exits(0);
    let ran = world.run_in(&sandbox, &[]).exits(0);
    let run = ran.id();
    assert_eq!(ran.all("files.changed").iter().map(|event| &event["step"]).collect::<Vec<_>>(), [1, 2]);
    assert_has(&cli(&["diff", &run, "--stat"]).stdout, "3 files changed, 2 insertions(+), 2 deletions(-)");

    let fork = cli(&["fork", "--json", &run, "--at", "1", "--files", "--deny", "shell", "--deny", "write"]);
    assert_eq!(fork.each("run.started", "driver"), ran.each("run.started", "driver"));
    assert_eq!(world.exec(&sandbox_of(&fork), "echo [a-z]*; cat a").exits(0).stdout, "a\n1\n");

    cli(&["undo", &run]);
    assert_eq!(world.exec(&sandbox, "echo [a-z]*; cat a d/x").exits(0).stdout, "a d x.log\n0\n0\n");
}

pub(super) fn scripted(world: World) -> World {
    world.script([
        calls([shell("echo 1 > a; rm -r d; touch x.log")]),
        calls([write("b", "2\n")]),
        say("Done."),
    ])
}

#[test]
#[ignore = "needs rootless Podman"]
fn in_a_container_with_a_mounted_folder_or_the_images_own() {
    let world = Engine::new(scripted(World::new()));
    has_a_history(&world, &["--image", BUSYBOX, "--workspace", "."]);
    has_a_history(&world, &["--image", APP]);
}

#[test]
#[ignore = "needs sshd, and the user that has Podman"]
fn over_ssh() {
    has_a_history(&with_ssh(scripted(World::new())), &["--driver", "box", "--workspace", "."]);
}

#[test]
#[ignore = "needs ip, which is installed with Podman"]
fn with_a_driver_of_ones_own() {
    has_a_history(&scripted(with_own_driver("")), &["--driver", "own"]);
}
