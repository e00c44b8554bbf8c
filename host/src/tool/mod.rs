//! Tools: the trait that embedders implement, and the built-in ones.

pub(crate) mod builtin;
mod capture;
mod coerce;
mod contract;
mod deferred;
#[cfg(test)]
pub(crate) mod fuzz;
mod handle;
pub(crate) mod http;
mod live_output;
pub(crate) mod mcp;
mod page_text;
pub(crate) mod program;
pub(crate) mod schema;
mod schema_ref;
mod terminal;
mod toolbox;

pub(crate) use capture::Capture;
pub(crate) use contract::{AnyTool, Caller, Typed};
pub use contract::{CallContext, Effect, Tool, ToolDefinition, ToolOutput};
pub(crate) use deferred::deferred;
pub use handle::{CommandOutput, SandboxHandle};
pub(crate) use schema_ref::ref_target;
pub(crate) use toolbox::{Registered, TOOL_NAME_BYTES_MAX, Toolbox, is_tool_name};
