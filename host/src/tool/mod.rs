//! Tools: the trait that embedders implement, and the built-in ones.

mod contract;

pub(crate) use contract::{AnyTool, Typed};
pub use contract::{CallContext, Effect, Tool, ToolDefinition, ToolOutput};
