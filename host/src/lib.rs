//! turnhost runs an agent loop as untrusted code.
//!
//! A [`Host`] owns model calls, credentials, tools, approvals and all content. The loop is a sandboxed worker
//! that can only ask. Each [`Turn`] becomes a [`Run`], which survives crashes and repeats no side effect.
//!
//! ```
//! use turnhost::{Host, RunStatus, Turn};
//!
//! # #[tokio::main]
//! # async fn main() -> Result<(), turnhost::Error> {
//! # let home = tempfile::tempdir().unwrap();
//! let host = Host::builder().set("home", home.path()).set("worker", "rust").set("model", "script/demo").build()?;
//!
//! // The run parks at its first edit, and then holds no process.
//! let run = host.start(Turn::new("Write a program and make it work").ask("edit")).await?;
//! let id = run.id();
//! let parked = run.wait().await?;
//! assert_eq!(parked.status, RunStatus::Parked);
//!
//! // Any later process could do this.
//! host.approve(id, parked.pending[0].call).await?;
//! assert_eq!(host.resume(id).await?.wait().await?.status, RunStatus::Completed);
//! # Ok(())
//! # }
//! ```
//!
//! [`Host::from_env`] leaves the loop, the model and the profile to the operator's variables. Implement [`Tool`] or
//! [`Model`] to add your own.

mod assemble;
mod check;
mod config;
#[cfg(target_os = "linux")]
mod confine;
mod control;
mod export;
mod facade;
#[cfg(test)]
mod fuzz;
#[cfg(test)]
mod fuzz_targets;
mod http_client;
mod inspect;
mod jail;
mod launch;
mod line_diff;
mod model;
mod nearest;
mod network;
mod paths;
mod policy;
mod process;
mod run;
mod sandbox;
mod scheduler;
mod secret;
mod server_name;
mod services;
mod snapshot;
mod text;
mod thread_pool;
mod tool;
mod webhook;

pub use assemble::{Resume, Turn, Undo, Undone};
pub use async_trait::async_trait;
pub use check::{CheckResult, WorkerCheck};
pub use config::Setting;
pub use control::Answer;
pub use export::ExportFormat;
pub use facade::{
    DriverInfo, Finding, FolderMatch, Host, HostBuilder, LaneInfo, NewSandbox, verify_folder, verify_receipt,
};
pub use inspect::{DecidedCall, Events, PatchQuery, Run, RunQuery, RunSummary};
pub use model::{Delta, ListedModel, Model, ModelError, ModelInfo, ModelReply, ModelRequest, Prices};
pub use run::{Difference, Replayed};
pub use scheduler::Scheduler;
pub use services::{
    Collected, Download, EntryKind, FolderEntry, SandboxFile, SandboxInfo, SandboxSession, SessionOptions,
};
pub use snapshot::{FileStat, Patch};
pub use tool::{CallContext, CommandOutput, Effect, SandboxHandle, Tool, ToolDefinition, ToolOutput};
pub use turnhost_checkpoints::Verified;
pub use turnhost_contracts::{
    ApprovalKind, Assistant, CallId, Change, Decision, Error, ErrorCode, Event, EventKind, FileChange, Grant,
    Image, Isolation, Message, Outcome, ParkReason, Passage, PendingCall, Permission, ProviderData, Remedy,
    Role, Rule, RunId, RunInfo, RunStatus, SandboxId, SandboxLevel, ThreadId, ToolCall, ToolResult, ToolSpec,
    ToolStatus, Usage, Visibility,
};
