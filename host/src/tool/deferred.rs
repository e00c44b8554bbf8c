//! A caller's own tool. The host checks its calls like any others, and their results come from outside.

use std::sync::Arc;

use async_trait::async_trait;
use serde_json::Value;

use super::{AnyTool, CallContext, Effect, ToolDefinition, ToolOutput};

struct Deferred(ToolDefinition);

/// The tool of this definition, with its calls deferred.
pub(crate) fn deferred(definition: ToolDefinition) -> Arc<dyn AnyTool> {
    let replay_safe = definition.may_repeat();
    Arc::new(Deferred(ToolDefinition {
        is_deferred: true,
        replay_safe,
        ..definition.effect(Effect::Outside).changes_no_files()
    }))
}

#[async_trait]
impl AnyTool for Deferred {
    fn definition(&self) -> ToolDefinition {
        self.0.clone()
    }

    /// The machine gives no permit for a deferred call, so nothing calls this.
    async fn call(&self, _: Value, _: &CallContext) -> ToolOutput {
        ToolOutput::error("Only the run's caller can run this tool.")
    }
}
