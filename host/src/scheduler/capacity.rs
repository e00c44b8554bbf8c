//! How many live runs fit the process's limit on open files.

use std::path::Path;

use turnhost_contracts::Isolation;

use crate::{
    launch::{self, Lane},
    policy::Policy,
    services::Services,
    tool::builtin,
};

/// The store, the runtime and the listener.
const HOST_DESCRIPTORS: u64 = 64;
/// A connection to the model, and the workspace.
const RUN_DESCRIPTORS: u64 = 2;
/// The sandbox's supervisor, and one command.
const SHELL_DESCRIPTORS: u64 = 6;
/// A worker's process, or an MCP server's.
const PROCESS_DESCRIPTORS: u64 = 5;
/// The lock on an outside worker's private folder.
const HOME_DESCRIPTORS: u64 = 1;

/// As many of `max_runs` runs on `lane` as fit. It warns if that is not all of them.
pub(super) fn runs_that_fit(services: &Services, lane: &Lane, max_runs: u32) -> u32 {
    let Some(limit) = rustix::process::getrlimit(rustix::process::Resource::Nofile).current else {
        return max_runs;
    };
    let has_process = matches!(lane.isolation, Isolation::Process | Isolation::Container);
    let processes = services.settings.mcp.len() as u64 + u64::from(has_process);
    let shell = if holds_a_sandbox(services, lane) { SHELL_DESCRIPTORS } else { 0 };
    let home = if has_process && launch::is_path(&lane.worker) { HOME_DESCRIPTORS } else { 0 };
    let each = RUN_DESCRIPTORS + shell + processes * PROCESS_DESCRIPTORS + home;
    // A sixteenth is left for clients, and for what is open only for a moment.
    let fitting = ((limit - limit / 16).saturating_sub(HOST_DESCRIPTORS) / each).max(1);
    if fitting >= max_runs.into() {
        return max_runs;
    }
    let needed = (u64::from(max_runs) * each + HOST_DESCRIPTORS).div_ceil(15) * 16;
    tracing::warn!(
        "the limit of {limit} open files has room for {fitting} live runs, and not for {max_runs}, so the rest are \
         queued; raise it to {needed} with `ulimit -n` or LimitNOFILE"
    );
    fitting as u32
}

/// Whether a run may hold a process for its sandbox. No run can allow what the settings deny.
fn holds_a_sandbox(services: &Services, lane: &Lane) -> bool {
    let settings = &services.settings;
    let is_local = matches!(settings.drivers.choose(&settings.driver_choice), Ok(None));
    let policy = Policy::of_operator(&settings.rules, Path::new(""));
    // An embedder's tool may run commands too.
    let runs_commands = |name: &str| name == "shell" || !builtin::NAMES.contains(&name);
    !is_local
        || lane.isolation == Isolation::Sandbox
        || services.tools.specs().any(|tool| runs_commands(&tool.name) && policy.offers(&tool.name))
}
