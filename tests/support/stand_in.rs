//! A program of `tests/remote` that stands in for a remote service, on a network of its own.

use std::{
    fs,
    io::{BufRead, BufReader},
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
};

use tempfile::TempDir;

use super::{World, repository};

/// Dropping it ends all of its processes.
pub struct StandIn {
    process: Child,
    folder: TempDir,
}

impl StandIn {
    pub fn start(python: &Path, script: &str, arguments: &[&str]) -> Self {
        let folder = tempfile::Builder::new().prefix("turnhost-stand-in").tempdir().unwrap();
        let mut command = Command::new("unshare");
        command.args(["--map-root-user", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"]);
        command.arg(python).arg("-B").arg(repository().join("tests/remote").join(script)).args(arguments);
        command.current_dir(&folder).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut stand_in = Self { process: command.spawn().unwrap(), folder };
        let mut line = String::new();
        BufReader::new(stand_in.process.stdout.take().unwrap()).read_line(&mut line).unwrap();
        assert_eq!(line, "ready\n", "{script} did not start");
        stand_in
    }

    /// Puts `program` on the world's `PATH`, so that it runs on this network and can reach nothing else.
    pub fn offer(&self, world: World, program: &Path) -> World {
        let (bin, pid) = (world.path("bin"), self.process.id());
        let enter = format!("nsenter --target {pid} --user --net --preserve-credentials");
        fs::write(world.path("draft"), format!("#!/bin/sh\nexec {enter} '{}' \"$@\"", program.display()))
            .unwrap();
        // Another test's fork could hold a file of this process open for writing, and so keep it from running.
        world.as_user(&format!("install -D ../draft ../bin/{}", program.file_name().unwrap().display()));
        world.env("PATH", format!("{}:{}", bin.display(), std::env::var("PATH").unwrap()))
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.folder.path().join(name)
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap_or_default()
    }

    /// The names of the places that run.
    pub fn places(&self) -> Vec<String> {
        let entries = fs::read_dir(self.path("places")).into_iter().flatten().flatten();
        entries.map(|entry| entry.file_name().into_string().unwrap()).collect()
    }

    pub fn set_fault(&self, name: &str, is_on: bool) {
        let file = self.path(&format!("fault-{name}"));
        if is_on { fs::write(file, "") } else { fs::remove_file(file) }.unwrap();
    }
}

impl Drop for StandIn {
    fn drop(&mut self) {
        // It ends with its stdin, which this closes.
        _ = self.process.wait();
    }
}
