//! `turnhost serve`.

mod console;
mod diff;
mod events;
mod files;
mod guards;
mod outside;
mod request_limits;
mod runs;
mod sandboxes;

use serde_json::Value;

use crate::support::*;

/// A command that waits until [`release`] is called for its run.
fn hold() -> Value {
    shell("until [ -e go ]; do sleep 0.02; done; echo once >> log")
}

fn release(server: &Server, run: &str) {
    std::fs::write(format!("{}/go", text(&server.get(run).json(200)["workspace"])), "").unwrap();
}

/// A file of a run's or a sandbox's workspace, or nothing if there is none.
fn file(owner: &Value, name: &str) -> String {
    std::fs::read_to_string(format!("{}/{name}", text(&owner["workspace"]))).unwrap_or_default()
}
