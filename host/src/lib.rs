//! turnhost runs an agent loop as untrusted code.

mod check;
mod config;
mod export;
mod facade;
#[cfg(test)]
mod fuzz;
mod http_client;
mod launch;
mod model;
mod network;
mod policy;
mod run;
mod sandbox;
mod secret;
mod tool;

pub use async_trait::async_trait;
pub use check::CheckResult;
pub use config::Setting;
pub use export::ExportFormat;
pub use facade::{
    Answer, Collected, Events, Finding, Host, HostBuilder, LaneInfo, Resume, Run, RunQuery, RunSummary,
    SandboxInfo, Scheduler, Turn, verify_receipt,
};
pub use model::{Delta, Model, ModelError, ModelInfo, ModelReply, ModelRequest, Prices};
pub use run::{Difference, Replayed};
pub use tool::{CallContext, Effect, Tool, ToolDefinition, ToolOutput};
pub use turnhost_checkpoints::Verified;
pub use turnhost_contracts::{
    ApprovalKind, Assistant, CallId, Decision, Error, ErrorCode, Event, EventKind, Image, Isolation, Message,
    Outcome, ParkReason, Passage, PendingCall, Permission, ProviderData, Role, Rule, RunId, RunInfo,
    RunStatus, SandboxId, SandboxLevel, ThreadId, ToolCall, ToolResult, ToolSpec, ToolStatus, Usage,
    Visibility,
};
