//! The `write` tool.

use std::path::Path;

use async_trait::async_trait;
use serde::Deserialize;
use serde_json::json;

use super::{failed, schema};
use crate::{
    sandbox::Access,
    tool::{CallContext, Effect, Tool, ToolDefinition, ToolOutput},
};

pub(super) struct Write;

#[derive(Deserialize)]
pub(super) struct Arguments {
    path: String,
    pub content: String,
}

#[async_trait]
impl Tool for Write {
    type Arguments = Arguments;

    fn definition(&self) -> ToolDefinition {
        let properties = json!({"path": {"type": "string"}, "content": {"type": "string"}});
        let description = "Create or replace a file. Makes missing folders.";
        let definition = ToolDefinition::new("write", description, schema(properties, &["path", "content"]));
        definition.effect(Effect::Sandbox).replay_safe()
    }

    /// Works in place: a write to the page cache takes less time than a hop to another thread.
    async fn call(&self, Arguments { path, content }: Arguments, context: &CallContext) -> ToolOutput {
        let files = context.sandbox.files();
        match files
            .locate(Path::new(&path), Access::Write)
            .and_then(|place| place.replace(content.as_bytes()))
        {
            Ok(()) => ToolOutput::ok(format!("Wrote {} bytes.", content.len())),
            Err(error) => failed("write", &path, &error.into()),
        }
    }
}
