//! What every part of the host that starts a process needs.

mod group;
pub(crate) mod own_program;
pub(crate) mod search;
pub(crate) mod shortage;
mod stderr_tail;
#[cfg(target_os = "linux")]
pub(crate) mod tree;

pub(crate) use group::ProcessGroup;
pub(crate) use stderr_tail::StderrTail;
