//! The tools that work in a run's sandbox.

mod content;
mod edit;
mod file_hash;
mod near_path;
mod near_text;
mod preview;
mod read;
mod search;
mod secrets;
mod shell;
#[cfg(all(test, target_os = "linux"))]
mod tests;
mod write;

use std::sync::Arc;

use serde_json::{Value, json};
use turnhost_contracts::ToolStatus;

pub(crate) use self::{
    file_hash::hash_file,
    preview::{changed_path, preview},
};
use super::{AnyTool, CallContext, Capture, ToolOutput, Typed, contract::parse};
use crate::{process::shortage, sandbox::FileError, thread_pool};

pub(crate) const NAMES: [&str; 6] = ["read", "write", "edit", "search", "shell", "http"];

/// The built-in tools that every run has. `http` comes with a gateway.
pub(crate) fn all() -> Vec<Arc<dyn AnyTool>> {
    vec![
        Arc::new(Typed(read::Read)),
        Arc::new(write::Write),
        Arc::new(edit::Edit),
        Arc::new(Typed(search::Search)),
        Arc::new(shell::Shell),
    ]
}

/// Does `work` on content of this size. A small one takes less time than a hop to another thread.
async fn file_work<T: Send + 'static>(
    bytes: u64,
    work: impl FnOnce() -> Result<T, FileToolError> + Send + 'static,
) -> Result<T, FileToolError> {
    const IN_PLACE_BYTES_MAX: u64 = 256 * 1024;
    if bytes <= IN_PLACE_BYTES_MAX { work() } else { thread_pool::spawn(work).await? }
}

pub(super) fn schema(properties: Value, required: &[&str]) -> Value {
    json!({"type": "object", "properties": properties, "required": required, "additionalProperties": false})
}

/// Why a file tool failed, as the end of a sentence that starts with what it was asked to do.
type FileToolError = Box<dyn std::error::Error + Send + Sync>;

/// Does what a file tool was asked to `verb`. While the host is short of descriptors or memory it waits and
/// tries again, since that is no result of the call's.
async fn attempt<F: Future<Output = Result<ToolOutput, FileToolError>>>(
    verb: &str,
    path: &str,
    context: &CallContext,
    work: impl FnMut() -> F,
) -> ToolOutput {
    match shortage::retry_until(&context.cancel, "a file tool", work).await {
        Ok(output) => output,
        Err(error) if shortage::is_shortage(&error) => ToolOutput::interrupted(),
        Err(error) => {
            // The path is the model's, and may be of any length.
            let path = &path[..path.floor_char_boundary(libc::PATH_MAX as usize)];
            let near = match error.downcast_ref() {
                Some(FileError::Lost(reason)) => return lost(reason),
                Some(FileError::Failed(_)) if verb != "write" => {
                    near_path::suggest(&context.sandbox, path).await
                }
                _ => None,
            };
            let mut text = format!("Cannot {verb} {path}: {error}");
            // A stop after lines of a file would read as part of them.
            if !text.ends_with('\n') {
                text.push('.');
            }
            text.extend(near.map(|near| format!(" {near}")));
            ToolOutput::error(text)
        }
    }
}

/// The result of a call that was in flight when the way to the sandbox broke.
fn lost(reason: &str) -> ToolOutput {
    ToolOutput::new(ToolStatus::Unknown, lost_note(reason))
}

fn lost_note(reason: &str) -> String {
    format!(
        "The sandbox was lost during this call ({reason}), so its outcome is unknown. Background jobs have ended. \
         Check what it did before you repeat it."
    )
}

/// UTF-16 text looks binary, so it is recognised by its byte order mark and refused by name.
fn refuse_utf16(start: &[u8]) -> Result<(), FileToolError> {
    match encoding_rs::Encoding::for_bom(start) {
        Some((encoding, _)) if encoding != encoding_rs::UTF_8 => {
            Err("it is UTF-16 text. Convert it with `iconv` first".into())
        }
        _ => Ok(()),
    }
}
