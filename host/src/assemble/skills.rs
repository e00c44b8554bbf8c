//! The workspace's Agent Skills. The model is given the name and description of each, and reads the rest on demand.

use std::collections::{BTreeMap, VecDeque};

use serde_json::Value;

use crate::{
    sandbox::{Access, Sandbox},
    text,
};

const FILE: &str = "SKILL.md";
const INTRODUCTION: &str = "The workspace has these skills. Before a task that one describes, read its file and \
    follow it. Paths in that file start from its folder.";

/// The limits of the Agent Skills specification.
const NAME_CHARS_MAX: usize = 64;
const DESCRIPTION_CHARS_MAX: usize = 1024;
const FRONT_MATTER_BYTES_MAX: u32 = 32 * 1024;
const LIST_BYTES_MAX: usize = 32 * 1024;
/// How far beneath a `skills` folder a skill may lie.
const DEPTH_MAX: usize = 3;
const FOLDERS_MAX: usize = 1024;
const WARNINGS_MAX: usize = 10;

/// The paragraph that lists them, if there are any. It takes no more than about an eighth of the window.
pub(super) async fn skills(
    workspace: &Sandbox,
    context_tokens: u64,
    warnings: &mut Vec<String>,
) -> Option<String> {
    let mut lines = BTreeMap::new();
    let mut faults = Vec::new();
    for path in find(workspace, warnings).await {
        let read = workspace.read(&path, Access::Read, 0, FRONT_MATTER_BYTES_MAX).await;
        match read.map_err(|cause| cause.to_string()).and_then(|(_, bytes)| describe(&path, &bytes)) {
            // Projects keep a copy of a skill, or a link to it, in each client's folder.
            Ok(Some((name, about))) => {
                _ = lines.entry(name.clone()).or_insert(format!("\n- {name} ({path}): {about}"))
            }
            Ok(None) => {}
            Err(cause) => faults.push(format!("the skill {path} was left out: {cause}")),
        }
    }
    warnings.extend(faults.into_iter().take(WARNINGS_MAX));
    let room = LIST_BYTES_MAX.min((context_tokens / 8).saturating_mul(3) as usize);
    let (mut list, mut left_out) = (String::new(), 0);
    for line in lines.values() {
        if list.len() + line.len() <= room {
            list += line;
        } else {
            left_out += 1;
        }
    }
    if left_out > 0 {
        warnings.push(format!(
            "{left_out} of {} skills were left out, to keep their list to {room} bytes",
            lines.len()
        ));
    }
    (!list.is_empty()).then(|| format!("{INTRODUCTION}{list}"))
}

/// The files beneath `skills` and beneath each client's own, such as `.agents/skills` or `.claude/skills`.
async fn find(workspace: &Sandbox, warnings: &mut Vec<String>) -> Vec<String> {
    let top = workspace.list(".").await.unwrap_or_default();
    let roots = top.into_iter().filter_map(|name| match name.as_str() {
        "skills/" => Some(name),
        ".git/" => None,
        _ => (name.starts_with('.') && name.ends_with('/')).then(|| name + "skills/"),
    });
    let mut folders: VecDeque<_> = roots.map(|root| (root, 0)).collect();
    let mut files = Vec::new();
    for _ in 0..FOLDERS_MAX {
        let Some((folder, depth)) = folders.pop_front() else { return files };
        let names = workspace.list(&folder).await.unwrap_or_default();
        if let Some(name) = names.iter().find(|name| name.eq_ignore_ascii_case(FILE)) {
            files.push(format!("{folder}{name}"));
        } else if depth < DEPTH_MAX {
            let inner = names.iter().filter(|name| name.ends_with('/') && !name.contains(char::is_control));
            folders.extend(inner.take(FOLDERS_MAX).map(|name| (format!("{folder}{name}"), depth + 1)));
            folders.truncate(FOLDERS_MAX);
        }
    }
    warnings.push(format!("only the first {FOLDERS_MAX} folders were searched for skills"));
    files
}

/// A skill's name and description, each on one line, unless only a person may invoke it.
pub(super) fn describe(path: &str, bytes: &[u8]) -> Result<Option<(String, String)>, String> {
    const LACKING: &str = "it needs a `description` in front matter, between two lines of ---";
    let text = text::decode(bytes).0;
    let mut lines = text.trim_start().lines();
    let is_fence = |line: &&str| line.trim_end() == "---";
    lines.next().filter(is_fence).ok_or(LACKING)?;
    let head: Vec<_> = lines.clone().take(lines.position(|line| is_fence(&line)).ok_or(LACKING)?).collect();
    let yaml: Option<Value> = serde_saphyr::from_str(&head.join("\n")).ok();
    let field = |key: &str, chars_max: usize| {
        let value = match &yaml {
            Some(yaml) => yaml
                .get(key)
                .filter(|value| !value.is_null())
                .map(|value| value.as_str().map_or(value.to_string(), str::to_owned))?,
            // Other clients take a colon in an unquoted description, which YAML does not.
            None => plain_field(&head, key)?,
        };
        let line: String =
            value.split_whitespace().collect::<Vec<_>>().join(" ").chars().take(chars_max).collect();
        (!line.is_empty()).then_some(line)
    };
    if field("disable-model-invocation", usize::MAX).is_some_and(|value| value == "true") {
        return Ok(None);
    }
    let folder = path.rsplit('/').nth(1).unwrap_or_default();
    let name = field("name", NAME_CHARS_MAX).unwrap_or_else(|| folder.to_owned());
    Ok(Some((name, field("description", DESCRIPTION_CHARS_MAX).ok_or(LACKING)?)))
}

/// What follows `key:`, with the indented lines after it.
fn plain_field(head: &[&str], key: &str) -> Option<String> {
    let mut lines = head.iter();
    let first = lines.find_map(|line| line.strip_prefix(key)?.strip_prefix(':'))?;
    let rest = lines.take_while(|line| line.starts_with([' ', '\t']));
    Some(rest.fold(first.trim_matches([' ', '>', '|', '-', '"']).to_owned(), |value, line| value + line))
}
