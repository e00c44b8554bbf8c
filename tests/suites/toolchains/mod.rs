//! The user's own toolchains work in the local sandbox, and what lies beside them stays closed.

mod installations;
mod projects;
mod settings;

use std::{fs, path::PathBuf};

use crate::support::*;

/// Stands for a credential, wherever a test plants one.
const PLANTED: &str = "planted";

/// A world whose workspace lies in its user's home, with these folders at the start of `PATH`.
///
/// Scripts that run outside have `put FILE LINE...` and `program FILE LINE...`.
fn user_world(level: &str, path: &str) -> World {
    let world = World::new().env("TURNHOST_SANDBOX_LEVEL", level).script([say("Done.")]);
    let is_the_testers = |name: &String| {
        ["XDG_", "CARGO", "PIP_", "UV_", "npm_", "NPM_", "GO", "MISE_", "PYENV", "JAVA"]
            .iter()
            .any(|start| name.starts_with(start))
    };
    let names = std::env::vars().map(|(name, _)| name).filter(is_the_testers);
    let home = world.path("");
    let home = home.to_str().unwrap().trim_end_matches('/');
    let path = format!("{}:/usr/local/bin:/usr/bin:/bin", path.replace('~', home));
    names.fold(world, |world, name| world.without(&name)).env("HOME", home).env("PATH", path)
}

/// Runs a script as the user, in the workspace.
#[track_caller]
fn outside(world: &World, script: &str) -> String {
    const HELPERS: &str = r#"put() { file=$1; shift; mkdir -p "$(dirname "$file")"; printf '%s\n' "$@" > "$file"; }
        program() { file=$1; shift; put "$file" '#!/bin/sh' "$@"; chmod +x "$file"; }"#;
    world.as_user(&format!("umask 022; {HELPERS}\n{script}"))
}

/// Runs a script in a new sandbox.
fn inside(world: &World, script: &str) -> Ran {
    world.exec(&world.create_sandbox(&["--workspace", "."]), &format!("set -e; {script}"))
}

/// Asserts that each of these files in the user's home exists, and that commands cannot read it.
#[track_caller]
fn assert_closed(world: &World, files: &str) {
    let files: Vec<_> = files.split_whitespace().map(|file| world.path(file)).collect();
    files.iter().for_each(|file| assert!(fs::metadata(file).is_ok(), "{}", file.display()));
    let files: Vec<_> = files.iter().map(|file| file.to_str().unwrap()).collect();
    let script = format!("for file in {}; do if cat $file; then echo $file; fi; done", files.join(" "));
    assert_eq!(inside(world, &script).exits(0).stdout, "");
}

/// The folder with conda-forge's `go`, `uv`, `mise` and `python`.
fn installed() -> PathBuf {
    std::env::var_os("TEST_TOOLCHAINS").expect("tests/toolchains/setup prints this").into()
}

/// The warnings of a run that does nothing.
fn warnings(world: &World) -> String {
    world.run(&[]).exits(0).warnings().join("\n")
}
