//! The diff that a `write` or an `edit` would make, for the person who approves it.

use serde::Deserialize;
use turnhost_contracts::ToolCall;

use super::{content, edit, secrets::check_secrets_survive, write};
use crate::{
    line_diff,
    sandbox::{Access, Sandbox},
    secret::Mask,
    thread_pool,
};

/// The unified diff that `call` would make once the `earlier` calls, which may change files, have run. A line
/// before it says what it cannot foresee.
///
/// `None` for other tools, and for a call that would fail.
pub(crate) async fn preview(
    sandbox: &Sandbox,
    earlier: &[ToolCall],
    call: &ToolCall,
    mask: &Mask,
) -> Option<String> {
    let path = changed_path(call)?;
    let (real, exists) = sandbox.locate(path, Access::Write).await.ok()?;
    let mut old = if exists { Some(content::load(sandbox, path).await.ok()?) } else { None };
    let mut note = String::new();
    let mut unforeseeable = None;
    for other in earlier {
        if !is_file_call(other) {
            unforeseeable = Some(other.tool.as_str());
        } else if let Some(its_path) = changed_path(other)
            && sandbox.locate(its_path, Access::Write).await.is_ok_and(|(its, _)| its == real)
            && let Some(changed) = apply(other, old.as_deref(), mask)
        {
            old = Some(changed);
            note = "This is the change after the earlier calls to this file, if they run.\n".to_owned();
        }
    }
    if let Some(tool) = unforeseeable {
        let what =
            if tool == "shell" { "A shell command".to_owned() } else { format!("A call to {tool:.64}") };
        note += &format!("{what} runs first and may change this file, so the change may differ.\n");
    }
    let (old, new) = match apply(call, old.as_deref(), mask) {
        Some(new) => (old.unwrap_or_default(), new),
        // What runs first may yet put the text there.
        None => {
            let edit =
                edit::Arguments::deserialize(&call.arguments).ok().filter(|_| unforeseeable.is_some())?;
            let (old, new): (Vec<_>, Vec<_>) =
                edit.replacements.into_iter().map(|one| (one.old, one.new)).unzip();
            (old.join("\n…\n").into_bytes(), new.join("\n…\n").into_bytes())
        }
    };
    let path = path.to_owned();
    let compare = move || unified_diff(&path, &String::from_utf8_lossy(&old), &String::from_utf8_lossy(&new));
    let diff = thread_pool::spawn(compare).await.ok()?;
    // With no change to show, a front end shows the call's arguments.
    Some(if diff.is_empty() { diff } else { note + &diff })
}

/// It is empty if the texts are equal.
fn unified_diff(path: &str, old: &str, new: &str) -> String {
    let mut text = String::new();
    for hunk in line_diff::hunks(old, new) {
        if text.is_empty() {
            text = format!("--- a/{path}\n+++ b/{path}\n");
        }
        let [old, new] = hunk
            .ranges
            .map(|(start, length)| if length == 1 { start.to_string() } else { format!("{start},{length}") });
        text += &format!("@@ -{old} +{new} @@\n");
        hunk.write_lines(&mut text);
    }
    text
}

fn is_file_call(call: &ToolCall) -> bool {
    matches!(call.tool.as_str(), "write" | "edit")
}

/// The file that a `write` or an `edit` changes, as the call names it.
pub(crate) fn changed_path(call: &ToolCall) -> Option<&str> {
    call.arguments.get("path").filter(|_| is_file_call(call))?.as_str()
}

/// What `call` makes of a file's `content`, unless it would fail.
fn apply(call: &ToolCall, content: Option<&[u8]>, mask: &Mask) -> Option<Vec<u8>> {
    if call.tool == "edit" {
        return Some(
            edit::apply(content?, &edit::Arguments::deserialize(&call.arguments).ok()?, mask).ok()?.0,
        );
    }
    let new = write::Arguments::deserialize(&call.arguments).ok()?.content.into_bytes();
    check_secrets_survive(mask, content.unwrap_or_default(), &new).ok()?;
    Some(new)
}
