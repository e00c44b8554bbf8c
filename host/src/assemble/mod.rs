//! The one path from a start, a fork or a resume to a running run.
//!
//! 1. [`start()`], [`fork()`] and [`resume()`] each work out the run's `Setup`, from a request or from the journal.
//! 2. `RunResources::gather` gets the worker, the tools and the sandbox level that the setup calls for, and
//!    refuses what this host cannot provide. Nothing has been written yet.
//! 3. The run's first records, or its `run.resumed`, are committed.
//! 4. `RunResources::drive` gives the run a task of its own.

mod briefing;
mod definitions;
mod failover;
mod follow_up;
mod fork;
#[cfg(test)]
pub(crate) mod fuzz;
mod idempotency;
mod instructions;
mod labels;
mod preamble;
mod program;
mod request;
mod resources;
mod resume;
mod skills;
mod start;
mod tools;
mod undo;
mod validate;

pub(crate) use self::{
    fork::fork,
    request::{Admission, PrivateData},
    resume::{resume, resume_claimed, run_held},
    start::start,
    tools::RunTools,
    undo::undo,
    validate::{UnknownTools, check_fork, check_price, check_rule_target, check_turn},
};
pub use self::{
    request::{Resume, Turn},
    undo::{Undo, Undone},
};
