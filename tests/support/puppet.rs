//! Outside workers that do what a test tells them.

use std::fs;

use super::{World, repository};

/// What a puppet has beside the functions of the Python worker.
const PRELUDE: &str = r#"
import os, time

def greet():
    send("hello", name="puppet", version="1", checkpoint_schema=SCHEMA, features=[])
    return receive()["start"]

def request(kind, **fields):
    send(kind, id=1, **fields)
    while "reply" not in (frame := receive()):
        pass
    return frame["reply"]["answer"]

def raw(data):
    sys.stdout.buffer.write(data)
    sys.stdout.buffer.flush()

def behave(start):
    """Goes on as the honest worker would after its greeting."""
    global send, receive
    honest = send, receive
    def replay():
        global send, receive
        send, receive = honest
        return {"start": {**start, "checkpoint": None}}
    send, receive = lambda *_, **__: None, replay
    main()
"#;

impl World {
    /// Writes an outside worker of one file, and gives its manifest's path.
    pub fn outside_worker(&self, manifest: &str, file: &str, code: impl AsRef<[u8]>) -> String {
        fs::write(self.path(file), code).unwrap();
        fs::write(self.path("worker.toml"), manifest).unwrap();
        self.path("worker.toml").display().to_string()
    }

    /// Has the worker be these lines of Python.
    pub fn puppet(self, visibility: &str, lines: &[&str]) -> Self {
        let read = |name| fs::read_to_string(repository().join("worker/python").join(name)).unwrap();
        let (honest, manifest) = (read("worker.py"), read("worker.toml").replace("blind", visibility));
        let code = [honest.split_once("if __name__").unwrap().0, PRELUDE, &lines.join("\n")].concat();
        let manifest = self.outside_worker(&manifest, "worker.py", code);
        self.env("TURNHOST_WORKER", manifest)
    }
}
