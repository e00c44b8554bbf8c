//! A project's instructions for agents: a file in each folder from its repository's root down to the workspace.

use std::path::{Path, PathBuf};

use crate::{
    sandbox::{Access, Sandbox},
    text,
};

/// In each folder, the first of these that says anything counts.
const NAMES: [&str; 3] = ["AGENTS.md", "CLAUDE.md", ".claude/CLAUDE.md"];
/// For all files together.
const BYTES_MAX: usize = 32 * 1024;

/// A paragraph for each file, the outermost first. They take no more than about a quarter of a window of
/// `context_tokens`, and the nearest files have the first claim on that.
///
/// `repository` is a session for reading the one around the workspace, and the workspace's path in it.
pub(super) async fn instructions(
    workspace: &Sandbox,
    repository: Option<&(Sandbox, PathBuf)>,
    context_tokens: u64,
    warnings: &mut Vec<String>,
) -> Vec<String> {
    let mut room = BYTES_MAX.min((context_tokens / 4).saturating_mul(3) as usize);
    let above = repository
        .iter()
        .flat_map(|(files, inner)| inner.ancestors().skip(1).map(move |folder| (files, folder)));
    let (mut paragraphs, mut seen) = (Vec::new(), Vec::new());
    let folders: Vec<_> = [(workspace, Path::new(""))].into_iter().chain(above).collect();
    for (depth, (files, folder)) in folders.into_iter().enumerate() {
        for name in NAMES {
            let shown = format!("{}{name}", "../".repeat(depth));
            let text = match read(files, &folder.join(name).to_string_lossy(), depth > 0).await {
                Ok(text) if text.trim().is_empty() => continue,
                Ok(text) if seen.contains(&text) => break,
                Ok(text) => text,
                Err(cause) => {
                    warnings.push(format!("{shown} was left out: {cause}"));
                    continue;
                }
            };
            let kept = text[..text.floor_char_boundary(room)].trim();
            let owner = if depth == 0 { "workspace" } else { "repository" };
            let rest = if text.len() > room { "\n[The rest was left out.]" } else { "" };
            if kept.is_empty() {
                warnings.push(format!("{shown} was left out, since nearer instructions take all the room"));
            } else {
                paragraphs.insert(0, format!("The {owner}'s {shown} says:\n\n{kept}{rest}"));
                warnings.extend(
                    (text.len() > room).then(|| format!("only the first {room} bytes of {shown} are used")),
                );
            }
            room = room.saturating_sub(text.len());
            seen.push(text);
            break;
        }
    }
    paragraphs
}

/// The start of a file, long enough to tell whether it is over [`BYTES_MAX`]. A missing file is empty.
async fn read(files: &Sandbox, path: &str, is_above: bool) -> Result<String, String> {
    match files.locate(path, Access::Read).await {
        Ok((_, false)) => return Ok(String::new()),
        // The link may pass through the workspace, where an agent could aim it at a file that is closed to it.
        Ok((real, _)) if is_above && !real.ends_with(".md") => {
            return Err("it is a link to no .md file".into());
        }
        _ => {}
    }
    // UTF-16 with CRLF can take four bytes for one.
    let read = files.read(path, Access::Read, 0, 4 * BYTES_MAX as u32 + 8).await;
    Ok(text::decode(&read.map_err(|cause| cause.to_string())?.1).0.replace("\r\n", "\n"))
}
