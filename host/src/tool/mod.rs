//! Tools: the trait that embedders implement, and the built-in ones.

pub(crate) mod builtin;
mod capture;
mod contract;
pub(crate) mod http;
pub(crate) mod mcp;
mod toolbox;

pub(crate) use capture::Capture;
pub(crate) use contract::{AnyTool, Typed};
pub use contract::{CallContext, Effect, Tool, ToolDefinition, ToolOutput};
pub(crate) use toolbox::{Registered, Toolbox};
