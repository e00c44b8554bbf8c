//! Whether a rule applies to a call.
//!
//! In doubt, the safe side wins: a rule that allows matches narrowly, and one that asks or denies
//! matches widely.

use std::path::{Path, PathBuf};

use serde_json::Value;
use turnhost_contracts::{Permission, Rule, ToolCall};

use crate::{paths, sandbox::COPY_FOLDER};

/// Characters with which one shell command can carry another, or write to a file.
const SHELL_OPERATORS: &[char] = &[';', '&', '|', '<', '>', '(', ')', '{', '}', '`', '$', '\n', '\r'];

/// Characters that end a command. The first five always do, and the rest may also occur inside one.
const SEPARATORS: &[char] = &[';', '&', '|', '\n', '\r', '(', ')', '`'];

/// Wrappers and keywords, which precede the real command.
const PREFIX_WORDS: [&str; 20] = [
    "!", "{", "bash", "command", "do", "elif", "else", "env", "eval", "exec", "if", "nohup", "sh", "sudo",
    "then", "time", "timeout", "until", "while", "xargs",
];

/// A command with more counts as a match, which keeps the work linear.
const PREFIX_WORDS_MAX: usize = 256;

/// The folder that relative paths start from.
pub(super) struct Workspace {
    pub path: PathBuf,
    /// Whether tools may work in a copy of it, whose path the host does not know.
    pub may_be_copied: bool,
}

impl Workspace {
    /// The paths in the workspace of which `path` could be the copy.
    fn originals(&self, path: &Path) -> impl Iterator<Item = PathBuf> {
        // No real path is longer, and the work would grow with the square of its length.
        let is_valid = path.as_os_str().len() <= 2 * libc::PATH_MAX as usize;
        let may_be_in_a_copy = self.may_be_copied && is_valid && !path.starts_with(&self.path);
        let copies = path.ancestors().filter(move |folder| may_be_in_a_copy && folder.ends_with(COPY_FOLDER));
        copies.filter_map(|copy| Some(self.path.join(path.strip_prefix(copy).ok()?)))
    }
}

/// The argument that a pattern applies to when its rule names none.
pub(super) fn default_argument(tool: &str) -> Option<&'static str> {
    match tool {
        "shell" => Some("command"),
        "read" | "write" | "edit" | "search" => Some("path"),
        "http" => Some("url"),
        _ => None,
    }
}

pub(super) fn matches_tool(rule: &Rule, tool: &str) -> bool {
    wildcard(&rule.tool, tool, &[])
}

pub(super) fn applies(rule: &Rule, call: &ToolCall, workspace: &Workspace) -> bool {
    if !matches_tool(rule, &call.tool) {
        return false;
    }
    let Some(pattern) = &rule.pattern else { return true };
    let Some(argument) = rule.argument.as_deref().or(default_argument(&call.tool)) else { return false };
    let edits = call.arguments["edits"].as_array().filter(|_| call.tool == "edit");
    if let (Some(edits), "old" | "new" | "all") = (edits, argument) {
        // A rule on a replacement is on each of them.
        let values = edits.iter().chain([&call.arguments]).filter_map(|edit| edit.get(argument));
        let verdicts: Vec<_> = values
            .map(|value| {
                wildcard(pattern, &value.as_str().map_or_else(|| value.to_string(), str::to_owned), &[])
            })
            .collect();
        return verdicts.contains(&true) && (rule.action != Permission::Allow || !verdicts.contains(&false));
    }
    let value = match (call.arguments.get(argument), (call.tool.as_str(), argument)) {
        (Some(Value::String(text)), _) => text.clone(),
        (Some(other), _) => other.to_string(),
        (None, ("http", "method")) => "GET".to_owned(),
        (None, ("search", "path")) => ".".to_owned(),
        (None, _) => return false,
    };
    match argument {
        "command" if rule.action == Permission::Allow => wildcard(pattern, value.trim(), SHELL_OPERATORS),
        "command" => {
            // Split finely to find a command inside another, and coarsely to keep its variables and redirections.
            let line = value.replace("\\\n", "");
            let mut parts =
                [SHELL_OPERATORS, SEPARATORS, &SEPARATORS[..5]].into_iter().flat_map(|at| line.split(at));
            // The trimmed line is what a grant matches.
            [value.as_str(), value.trim()].into_iter().any(|text| wildcard(pattern, text, &[]))
                || parts.any(|part| may_run(pattern, part))
        }
        "path" => {
            let matches = |absolute: &Path| {
                let relative =
                    absolute.strip_prefix(&workspace.path).ok().filter(|_| !pattern.starts_with('/'));
                wildcard(
                    pattern.trim_start_matches("./"),
                    &relative.unwrap_or(absolute).to_string_lossy(),
                    &[],
                )
            };
            let absolute = paths::normalise(&workspace.path.join(value));
            matches(&absolute)
                || rule.action != Permission::Allow
                    && workspace.originals(&absolute).any(|path| matches(&path))
        }
        "url" if call.tool == "http" => wildcard(pattern, &canonical_url(&value).unwrap_or(value), &[]),
        // To another tool, the user in a URL may or may not matter.
        "url" => {
            wildcard(pattern, url::Url::parse(&value).as_ref().map_or(&value, url::Url::as_str), &[])
                || rule.action != Permission::Allow
                    && canonical_url(&value).is_some_and(|url| wildcard(pattern, &url, &[]))
        }
        "method" if call.tool == "http" => {
            wildcard(&pattern.to_ascii_uppercase(), &value.trim().to_ascii_uppercase(), &[])
        }
        _ => wildcard(pattern, &value, &[]),
    }
}

/// Whether one simple command matches, whatever its quotes, its program's folder and the words that lead up to it.
fn may_run(pattern: &str, command: &str) -> bool {
    let plain = command.replace(['\'', '"', '\\'], "").split_whitespace().collect::<Vec<_>>().join(" ");
    // A pattern with quotes of its own can match only the command as it is written.
    matches_past_prefix(pattern, &plain) || matches_past_prefix(pattern, command.trim())
}

/// Whether `command` matches from its start, or from after any of the words that lead up to its program.
fn matches_past_prefix(pattern: &str, command: &str) -> bool {
    let mut rest = command;
    for _ in 0..PREFIX_WORDS_MAX {
        let (word, after) = rest.split_once(char::is_whitespace).unwrap_or((rest, ""));
        let folder = word.rfind('/').map_or(0, |slash| slash + 1);
        if wildcard(pattern, rest, &[]) || wildcard(pattern, &rest[folder..], &[]) {
            return true;
        }
        let is_option = word.starts_with(|first: char| first == '-' || first.is_ascii_digit());
        if !(is_option || word.contains('=') || PREFIX_WORDS.contains(&&word[folder..])) {
            return false;
        }
        rest = after.trim_start();
    }
    true
}

/// The canonical form of a URL, with no user and no dot after its host.
fn canonical_url(text: &str) -> Option<String> {
    let mut url = url::Url::parse(text.trim()).ok()?;
    if let Some(host) = url.host_str().map(|host| host.trim_end_matches('.').to_owned()) {
        _ = url.set_host(Some(&host));
        _ = url.set_username("");
        _ = url.set_password(None);
    }
    Some(url.into())
}

/// Whether all of `text` matches `pattern`, in which `*` stands for any characters but the `excluded` ones.
fn wildcard(pattern: &str, text: &str, excluded: &[char]) -> bool {
    let Some((first, rest)) = pattern.split_once('*') else { return pattern == text };
    let (middle, last) = rest.rsplit_once('*').unwrap_or(("", rest));
    let Some(mut text) = text.strip_prefix(first).and_then(|text| text.strip_suffix(last)) else {
        return false;
    };
    for literal in middle.split('*') {
        match text.split_once(literal) {
            Some((skipped, rest)) if !skipped.contains(excluded) => text = rest,
            _ => return false,
        }
    }
    !text.contains(excluded)
}
