//! One tool of an MCP server.

use async_trait::async_trait;
use base64::{Engine, engine::general_purpose::STANDARD};
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use turnhost_contracts::{Image, ToolStatus};
use turnhost_protocols::mcp::{CallError, Tool};

use super::{connection::ServerHandle, structured};
use crate::{
    secret::Mask,
    tool::{
        AnyTool, CallContext, Capture, TOOL_NAME_BYTES_MAX, ToolDefinition, ToolOutput,
        terminal::EscapeFilter,
    },
};

const DESCRIPTION_BYTES_MAX: usize = 8 * 1024;
/// A result's images together, in base64. Providers refuse a larger image.
const IMAGES_BYTES_MAX: usize = 5_000_000;
pub(super) const IMAGES_MAX: usize = 16;

pub(super) struct McpTool {
    handle: ServerHandle,
    /// The server's own name for the tool.
    remote_name: String,
    definition: ToolDefinition,
}

impl McpTool {
    /// A server's claim that a tool only reads is ignored: the operator's rules say what may run unasked.
    pub(super) fn new(handle: ServerHandle, listed: Tool) -> Self {
        let description = listed.description.as_deref().filter(|text| !text.trim().is_empty());
        let description = handle.redactor.mask.text(description.unwrap_or(&listed.name));
        let mut definition = ToolDefinition::new(
            offered_name(&handle.server, &listed.name),
            &description[..description.floor_char_boundary(DESCRIPTION_BYTES_MAX)],
            listed.schema,
        );
        definition.server = Some(handle.server.clone());
        Self { remote_name: listed.name, handle, definition }
    }

    pub(super) fn name(&self) -> &str {
        &self.definition.spec.name
    }

    async fn failure(&self, error: CallError, mask: &Mask) -> ToolOutput {
        let ServerHandle { server, stderr, redactor, .. } = &self.handle;
        let text = match (error, stderr) {
            (CallError::NotAnObject, _) => {
                return ToolOutput::new(ToolStatus::Invalid, "The arguments must be an object.");
            }
            (CallError::Incomplete, _) => {
                "The tool wants more input or a background task; neither is supported.".to_owned()
            }
            (CallError::Refused(cause), _) => redactor.cause(&cause),
            (CallError::Closed(_) | CallError::NotSent(_), Some(stderr)) => {
                let quote = stderr.clone().quote().await;
                format!("The MCP server {server} has stopped. The call may have had an effect.{quote}")
            }
            (CallError::Closed(cause) | CallError::NotSent(cause) | CallError::Other(cause), _) => {
                format!("The call to the MCP server {server} failed: {}", redactor.cause(&cause))
            }
        };
        ToolOutput::error(mask.text(&text))
    }
}

#[async_trait]
impl AnyTool for McpTool {
    fn definition(&self) -> ToolDefinition {
        self.definition.clone()
    }

    async fn call(&self, arguments: Value, context: &CallContext) -> ToolOutput {
        let meta = json!({
            "turnhost/call": context.id(),
            "turnhost/run": context.run(),
            "turnhost/thread": context.thread(),
            "turnhost/labels": context.labels(),
        });
        let call = self.handle.peer.call(&self.remote_name, arguments, meta);
        let call = tokio::time::timeout(self.handle.timeout, call);
        match context.cancel.run_until_cancelled(call).await {
            None => ToolOutput::interrupted(),
            Some(Err(_)) => {
                let limit = humantime::format_duration(self.handle.timeout);
                let text = format!("The call timed out after {limit}. It may have had an effect.");
                ToolOutput::new(ToolStatus::TimedOut, text)
            }
            Some(Ok(Ok(result))) => output(&result, context),
            Some(Ok(Err(error))) => self.failure(error, &context.mask).await,
        }
    }
}

/// A name that had to change ends in a digest of the real one, so it depends on no other tool's.
fn offered_name(server: &str, tool: &str) -> String {
    let real = format!("{server}__{tool}");
    let mut name = real.replace(|c: char| !c.is_ascii_alphanumeric() && c != '-', "_");
    if name == real && name.len() <= TOOL_NAME_BYTES_MAX {
        return name;
    }
    let suffix = format!("_{}", hex::encode(&Sha256::digest(&real)[..4]));
    name.truncate(TOOL_NAME_BYTES_MAX - suffix.len());
    name + &suffix
}

fn output(result: &Value, context: &CallContext) -> ToolOutput {
    let mut lines = Vec::new();
    let mut images = Vec::new();
    for block in result["content"].as_array().into_iter().flatten() {
        let block = block.get("resource").unwrap_or(block);
        let field = |name: &str| block[name].as_str();
        if let Some(text) = field("text") {
            lines.push(text.to_owned());
        } else if let Some(data) = field("data").or(field("blob")) {
            match image(data, &images, context) {
                Ok(image) => images.push(image),
                Err(reason) => {
                    lines.push(format!("[Left out {}: {reason}.]", field("mimeType").unwrap_or("data")))
                }
            }
        } else {
            lines.push(block.to_string());
        }
    }
    lines.extend(structured::unless_repeated(result));
    let (mut text, joined) = (Capture::new(context), lines.join("\n"));
    let status = if result["isError"] == true { ToolStatus::Error } else { ToolStatus::Ok };
    if status == ToolStatus::Ok {
        text.push(joined.as_bytes());
    } else {
        // An error often quotes a program's coloured complaint, while a success may be a file's exact content.
        let mut escapes = EscapeFilter::default();
        text.push(&escapes.push(joined.as_bytes()));
        text.push(&escapes.finish());
    }
    ToolOutput { status, text: text.finish(), images, stdout: None }
}

/// The bytes decide the type, because a provider refuses a mislabelled image in every later request.
fn image(data: &str, earlier: &[Image], context: &CallContext) -> Result<Image, &'static str> {
    let image = STANDARD.decode(data).ok().and_then(|bytes| Image::from_bytes(&bytes).ok());
    let image = image.ok_or("it is not text, nor a PNG, JPEG, GIF or WebP image")?;
    let bytes: usize = earlier.iter().chain([&image]).map(|image| image.base64.len()).sum();
    if !context.images {
        Err("this model does not take images")
    } else if bytes > IMAGES_BYTES_MAX || earlier.len() == IMAGES_MAX {
        Err("the images are too large or too many")
    } else {
        Ok(image)
    }
}
