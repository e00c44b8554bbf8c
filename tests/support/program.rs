//! Agent programs of the tests' own.

use std::fs;

use super::World;

/// What [`World::python_program`] puts before a program.
const CLIENT: &str = include_str!("program.py");

impl World {
    /// Has the worker be this manifest, in a folder of its own.
    pub fn manifest(self, toml: &str) -> Self {
        fs::create_dir_all(self.path("program")).unwrap();
        let path = self.path("program/worker.toml");
        fs::write(&path, toml).unwrap();
        self.env("TURNHOST_WORKER", path)
    }

    /// Has the worker be an agent program that is this script. The prompt is `$1`.
    pub fn shell_program(self, script: &str) -> Self {
        self.manifest(&format!("agent = {}", serde_json::json!(["sh", "-ec", script, "sh", "{prompt}"])))
    }

    /// Has the worker be an agent program in Python, with the functions of program.py.
    pub fn python_program(self, code: &str) -> Self {
        let world = self.manifest("agent = ['python3', 'agent.py']");
        fs::write(world.path("program/agent.py"), format!("{CLIENT}\n{code}")).unwrap();
        world
    }
}
