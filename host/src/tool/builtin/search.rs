//! The `search` tool.

use async_trait::async_trait;
use serde::Deserialize;
use serde_json::json;
use turnhost_executor::{LINE_SHOWN_BYTES_MAX, Line, Query, SearchSummary, lines};

use super::{Capture, FileToolError, attempt, file_work, near_path::with_escapes, schema};
use crate::{
    secret::Mask,
    tool::{CallContext, Effect, Tool, ToolDefinition, ToolOutput},
};

const LINES_DEFAULT: u32 = 100;
const FILES_DEFAULT: u32 = 300;
const CONTEXT_LINES_MAX: u32 = 100;

pub(super) struct Search;

#[derive(Deserialize)]
pub(super) struct Arguments {
    pattern: Option<String>,
    glob: Option<String>,
    path: Option<String>,
    #[serde(default)]
    context: u64,
    #[serde(default)]
    files_only: bool,
    limit: Option<u64>,
}

#[async_trait]
impl Tool for Search {
    type Arguments = Arguments;

    fn definition(&self) -> ToolDefinition {
        let properties = json!({
            "pattern": {"type": "string", "description": "Regular expression"},
            "glob": {"type": "string", "description": "Only these files, such as *.rs or src/**,!*.md"},
            "path": {"type": "string", "description": "Folder or file; default: the workspace"},
            "context": {"type": "integer", "minimum": 0, "description": "Lines around each match"},
            "files_only": {"type": "boolean", "description": "Only name the files that match"},
            "limit": {"type": "integer", "minimum": 1, "description": "Default: 100 lines or 300 files"},
        });
        let description =
            "Find the lines that match `pattern`, or list files without one. Respects .gitignore.";
        ToolDefinition::new("search", description, schema(properties, &[])).effect(Effect::Read)
    }

    async fn call(&self, arguments: Arguments, context: &CallContext) -> ToolOutput {
        let given = |text: Option<String>| text.filter(|text| !text.is_empty());
        let pattern = given(arguments.pattern);
        let usual = if pattern.is_none() || arguments.files_only { FILES_DEFAULT } else { LINES_DEFAULT };
        let query = Query {
            path: given(arguments.path).unwrap_or_else(|| ".".into()),
            pattern,
            glob: given(arguments.glob),
            context: arguments.context.min(CONTEXT_LINES_MAX.into()) as u32,
            files_only: arguments.files_only,
            limit: arguments.limit.map_or(usual, |limit| limit.try_into().unwrap_or(u32::MAX)),
        };
        attempt("search", &query.path, context, || search(&query, context)).await
    }
}

async fn search(query: &Query, context: &CallContext) -> Result<ToolOutput, FileToolError> {
    let (summary, bytes) = context.sandbox.search(query.clone()).await?;
    let mut notes = if bytes.is_empty() { explain_nothing(query, &summary) } else { Vec::new() };
    if summary.unread > 0 {
        notes.push(format!("[{} files or folders could not be read.]", summary.unread));
    }
    if summary.is_cut {
        let shorter = if query.pattern.is_some() && !query.files_only { ", set `files_only`," } else { "" };
        notes.push(format!("[There are more results. Narrow the search{shorter} or raise `limit`.]"));
    }
    let (mut output, mask) = (Capture::new(context), context.mask.clone());
    let has_groups = query.pattern.is_some() && query.context > 0 && !query.files_only;
    file_work(bytes.len() as u64, move || {
        // A separator comes before each group of lines.
        for line in lines(&bytes).skip(has_groups.into()) {
            output.push(shown(&line, &mask).as_bytes());
        }
        output.push(notes.join("\n").as_bytes());
        Ok(ToolOutput::ok(output.finish()))
    })
    .await
}

/// Says that nothing was found, and where the search did not look.
fn explain_nothing(query: &Query, summary: &SearchSummary) -> Vec<String> {
    let SearchSummary { has_selected, skipped, skipped_names, near_names, .. } = summary;
    let list = |names: &[String]| names.iter().map(|name| with_escapes(name)).collect::<Vec<_>>().join(", ");
    let glob = query.glob.as_deref().filter(|_| !has_selected);
    let mut notes = vec![match (glob, &query.pattern) {
        (Some(_), _) if !near_names.is_empty() => {
            format!("The glob matches no file. These are near it: {}", list(near_names))
        }
        (Some(glob), _) if glob.starts_with(['/', '~']) || glob.starts_with("../") => {
            format!("The glob matches no file under {:?}. To look elsewhere, set `path`.", query.path)
        }
        (Some(_), Some(_)) => "The glob matches no file, so nothing was searched.".to_owned(),
        (_, Some(_)) => "No matches.".to_owned(),
        (_, None) => "No files.".to_owned(),
    }];
    if *skipped > 0 {
        let others = skipped.saturating_sub(skipped_names.len() as u64);
        let others = if others > 0 { format!(" and {others} more") } else { String::new() };
        notes.push(format!(
            "[Left out as ignored, binary or linked: {}{others}. `path` can name an ignored or linked one.]",
            list(skipped_names)
        ));
    }
    notes
}

/// Masking comes before the cut, which could otherwise leave part of a secret.
fn shown(line: &Line, mask: &Mask) -> String {
    let mut stream = mask.stream();
    let mut masked = stream.push(line.text).into_owned();
    // What the stream holds back of a line that goes on may be the start of a secret.
    if !line.is_cut {
        masked.extend(stream.finish());
    }
    let text = String::from_utf8_lossy(&masked);
    let cut = text.floor_char_boundary(LINE_SHOWN_BYTES_MAX);
    let more = if line.is_cut || cut < text.len() { "…" } else { "" };
    format!("{}{}{more}\n", String::from_utf8_lossy(line.prefix), &text[..cut])
}
