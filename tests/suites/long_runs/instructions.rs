//! A project's `AGENTS.md` and `CLAUDE.md`.

use std::{fs, os::unix::fs::symlink, path::Path};

use crate::support::{provider::*, *};

/// The system prompt and the warnings of a run, once `prepare` has been given the path of `AGENTS.md`.
fn load(window: &str, prepare: impl FnOnce(&World, &Path)) -> (String, String) {
    let provider = Provider::replying([Reply::say("Done.")]);
    let world = World::new().provider(&provider, Api::Chat).env("TURNHOST_CONTEXT_TOKENS", window);
    prepare(&world, &world.workspace().join("AGENTS.md"));
    let ran = world.run(&[]).exits(0);
    (provider.last().system.clone(), ran.warnings().concat())
}

#[test]
fn it_is_frozen_for_the_thread() {
    let provider = Provider::replying([
        Reply::calls([write("AGENTS.md", "Use spaces."), shell("true")]),
        Reply::say("One."),
        Reply::say("Two."),
        Reply::say("Three."),
    ]);
    let world = World::new().provider(&provider, Api::Responses);
    fs::write(world.workspace().join("AGENTS.md"), "Use tabs.").unwrap();
    let parked = world.run(&["--ask", "shell"]).exits(3);
    world.cli(&["approve", &parked.id()]).exits(0);
    world.resume(&parked.id(), &[]).exits(0);
    world.run(&["--thread", &parked.thread()]).exits(0);
    assert_has(&provider.last().system, "Use tabs.");
    assert!(provider.last().extends(&provider.requests()[0]));

    world.run(&[]).exits(0);
    assert_has(&provider.last().system, "Use spaces.");
}

#[test]
fn it_is_bounded_by_size_and_by_the_window() {
    for (window, limit) in [("128000", 32 * 1024), ("8000", 6000)] {
        let (system, warning) = load(window, |_, path| fs::write(path, "語".repeat(1 << 20)).unwrap());
        assert_eq!(system.matches('語').count(), limit / 3);
        assert_has(&warning, &format!("first {limit} bytes"));
    }
}

#[test]
fn a_link_is_followed_only_inside_the_workspace() {
    for (target, is_inside) in [("RULES.md", true), ("../RULES.md", false)] {
        let (system, warning) = load("128000", |world, path| {
            fs::write(world.workspace().join(target), "Use tabs.").unwrap();
            symlink(target, path).unwrap();
        });
        assert_eq!((system.contains("Use tabs."), warning.contains("left out")), (is_inside, !is_inside));
    }
}

#[test]
fn what_is_not_a_file_is_left_out_without_blocking() {
    for program in ["mkfifo", "mkdir"] {
        let (system, warning) = load("128000", |world, path| {
            assert!(world.program(program).arg(path).status().unwrap().success())
        });
        assert_has(&warning, "AGENTS.md was left out");
        assert!(!system.contains("AGENTS.md"));
    }
}

#[test]
fn a_parent_folders_file_is_not_read_outside_a_repository() {
    let (system, warning) =
        load("128000", |world, _| fs::write(world.path("AGENTS.md"), "Use tabs.").unwrap());
    assert!(!system.contains("Use tabs.") && warning.is_empty());
}

/// The same as [`load`], for the workspace `packages/app` of a repository that `script` has been run in.
fn load_in_repository(window: &str, script: &str) -> (String, String) {
    let provider = Provider::replying([Reply::say("Done.")]);
    let world = World::new().provider(&provider, Api::Chat).env("TURNHOST_CONTEXT_TOKENS", window);
    let script = format!("git init -q; mkdir -p packages/app; echo Beyond. > ../AGENTS.md; {script}");
    assert!(world.program("sh").args(["-ec", &script]).status().unwrap().success());
    let ran = world.cli(&["run", "--json", "--workspace", "packages/app", "Go"]).exits(0);
    (provider.last().system.clone(), ran.warnings().concat())
}

#[test]
fn each_folder_from_the_repositorys_root_down_gives_agents_md_or_else_claude_md() {
    let (system, warning) = load_in_repository(
        "128000",
        "echo Root. > AGENTS.md; echo Unused. > CLAUDE.md; ln -s ../AGENTS.md packages/AGENTS.md
         printf '\\357\\273\\277App.\\r\\n' > packages/app/CLAUDE.md",
    );
    assert_has(&system, "AGENTS.md says:\n\nRoot.\n\nThe workspace's CLAUDE.md says:\n\nApp.\n\n");
    assert!(
        !system.contains("Unused.") && !system.contains("Beyond.") && system.matches("Root.").count() == 1
    );
    assert!(!warning.contains(".md"), "{warning}");
}

#[test]
fn the_nearest_instructions_have_the_first_claim_on_the_room() {
    let script =
        "seq 9000 > AGENTS.md; seq 9000 | tr 1 x > packages/CLAUDE.md; echo App. > packages/app/AGENTS.md";
    let (system, warning) = load_in_repository("8000", script);
    assert_has(&system, "[The rest was left out.]\n\nThe workspace's AGENTS.md says:\n\nApp.");
    assert_has(&warning, "only the first 5995 bytes of ../CLAUDE.md are used../../AGENTS.md was left out");
}

#[test]
fn a_link_that_an_agent_could_aim_reads_no_other_file_of_the_repository() {
    let script =
        "echo Private. > .env; ln -s ../../.env packages/app/AGENTS.md; ln -s packages/app/AGENTS.md .";
    let (system, warning) = load_in_repository("128000", script);
    assert!(!system.contains("Private.") && warning.matches("was left out").count() == 2, "{warning}");
}
