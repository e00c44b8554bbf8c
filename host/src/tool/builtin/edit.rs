//! The `edit` tool. It works on bytes, so that nothing outside the replaced text changes.

use std::{ops::Range, sync::Arc};

use async_trait::async_trait;
use memchr::memmem;
use serde::Deserialize;
use serde_json::{Value, json};

use super::{
    FileToolError, attempt,
    content::{check_size, load},
    file_work, near_text, parse, refuse_utf16, schema,
    secrets::{check_secrets_survive, holds_a_secret},
};
use crate::{
    process::shortage,
    secret::{Mask, REPLACEMENT},
    tool::{AnyTool, CallContext, Effect, ToolDefinition, ToolOutput},
};

const EDITS_MAX: usize = 100;

pub(super) struct Edit;

/// The arguments as a model gives them.
#[derive(Deserialize)]
struct Given {
    path: String,
    old: Option<String>,
    new: Option<String>,
    #[serde(default)]
    all: bool,
    #[serde(default)]
    edits: Vec<Replacement>,
}

#[derive(Deserialize)]
#[serde(try_from = "Given")]
pub(super) struct Arguments {
    path: String,
    pub(super) replacements: Vec<Replacement>,
}

#[derive(Deserialize)]
pub(super) struct Replacement {
    pub(super) old: String,
    pub(super) new: String,
    all: Option<bool>,
}

impl TryFrom<Given> for Arguments {
    type Error = &'static str;

    fn try_from(Given { path, old, new, all, edits: mut replacements }: Given) -> Result<Self, Self::Error> {
        // Some models fill in every argument, with an empty text or with the first of `edits`.
        let is_blank = [&old, &new].iter().all(|text| text.as_ref().is_none_or(String::is_empty));
        match old.zip(new) {
            _ if is_blank && !replacements.is_empty() => {}
            Some((old, new)) if replacements.iter().any(|edit| edit.old == old && edit.new == new) => {}
            Some((old, new)) => replacements.insert(0, Replacement { old, new, all: None }),
            None => return Err("give both `old` and `new`, or give `edits`."),
        }
        replacements.iter_mut().for_each(|edit| _ = edit.all.get_or_insert(all));
        Ok(Self { path, replacements })
    }
}

#[async_trait]
impl AnyTool for Edit {
    fn definition(&self) -> ToolDefinition {
        let (text, flag) = (json!({"type": "string"}), json!({"type": "boolean"}));
        let one = schema(json!({"old": text, "new": text, "all": flag}), &["old", "new"]);
        let edits = json!({"type": "array", "items": one, "maxItems": EDITS_MAX});
        let properties = json!({"path": text, "old": text, "new": text, "all": flag, "edits": edits});
        let description = "Replace the exact text `old` with `new` in a file. `old` must occur once, unless `all` is \
                           true. For several replacements give `edits`: they apply in order, all or none.";
        ToolDefinition::new("edit", description, schema(properties, &["path"]))
            .effect(Effect::Sandbox)
            .changes_file("path")
    }

    /// It is never abandoned half-way, so that no edit lands after its run has stopped.
    async fn call(&self, arguments: Value, context: &CallContext) -> ToolOutput {
        let arguments: Arc<Arguments> = match parse(arguments) {
            Ok(arguments) => Arc::new(arguments),
            Err(refusal) => return refusal,
        };
        attempt("edit", &arguments.path, context, || edit(&arguments, context)).await
    }
}

async fn edit(arguments: &Arc<Arguments>, context: &CallContext) -> Result<ToolOutput, FileToolError> {
    let content = load(&context.sandbox, &arguments.path).await?;
    let (its_arguments, mask) = (arguments.clone(), context.mask.clone());
    // The result can be far larger than the file.
    let may_grow = arguments.replacements.iter().any(|edit| edit.all == Some(true));
    let bytes = if may_grow { u64::MAX } else { (content.len() * arguments.replacements.len()) as u64 };
    let (edited, count) = file_work(bytes, move || apply(&content, &its_arguments, &mask)).await?;
    context.sandbox.write(&arguments.path, edited).await?;
    Ok(ToolOutput::ok(format!("Replaced {count} occurrence{}.", if count == 1 { "" } else { "s" })))
}

/// The edited content, and how many places changed. Each replacement works on the result of the one before.
pub(super) fn apply(
    content: &[u8],
    arguments: &Arguments,
    mask: &Mask,
) -> Result<(Vec<u8>, usize), FileToolError> {
    refuse_utf16(content)?;
    let (mut edited, mut places) = (None::<Vec<u8>>, 0);
    let total = arguments.replacements.len();
    for (replacement, number) in arguments.replacements.iter().zip(1..) {
        let (next, count) =
            replace(edited.as_deref().unwrap_or(content), replacement, mask).map_err(|error| {
                let earlier = if number > 1 { ", on the result of those before it" } else { "" };
                match total {
                    1 => error,
                    _ => format!(
                        "nothing was changed, since edit {number} of {total} failed{earlier}: {error}"
                    )
                    .into(),
                }
            })?;
        (edited, places) = (Some(next), places + count);
    }
    Ok((edited.unwrap_or_else(|| content.to_vec()), places))
}

/// LF and CRLF match each other.
fn replace(
    content: &[u8],
    replacement: &Replacement,
    mask: &Mask,
) -> Result<(Vec<u8>, usize), FileToolError> {
    let [old, new] = [&replacement.old, &replacement.new].map(|text| text.replace("\r\n", "\n"));
    if old.is_empty() {
        return Err("`old` is empty. Use `write` to replace a whole file".into());
    }
    let text = Normalised::new(content);
    let starts: Vec<_> = memmem::find_iter(&text.bytes, &old).collect();
    // Masked first, so that neither a cut nor a likeness gives a secret away.
    let quote = |describe: &dyn Fn(&str) -> Option<String>| {
        describe(&mask.text(&crate::text::decode(&text.bytes).0)).map(|lines| shortage::disguise(&lines))
    };
    let Some(&first) = starts.first() else {
        if old.contains(REPLACEMENT) && mask.count(content) > 0 {
            return Err(holds_a_secret());
        }
        let advice = quote(&|text| near_text::nearest(text, &old));
        let advice = advice.as_deref().unwrap_or("Read the file, and copy the text exactly");
        return Err(format!("`old` does not occur in it. {advice}").into());
    };
    // Searching from the next byte also finds an occurrence that overlaps the first.
    if replacement.all != Some(true) && memmem::find(&text.bytes[first + 1..], old.as_bytes()).is_some() {
        let places = quote(&|text| Some(near_text::occurrences(text, &old))).unwrap_or_default();
        return Err(format!(
            "`old` occurs {} times. Include more of the text around it, or set `all`. It is at these lines:\n{places}",
            starts.len().max(2)
        )
        .into());
    }
    let mut edited = Vec::with_capacity(content.len());
    let mut done = 0;
    for &start in &starts {
        let replaced = start..start + old.len();
        edited.extend_from_slice(&content[done..text.original(replaced.start)]);
        done = text.original(replaced.end);
        let mut endings = text.endings(replaced);
        for (index, line) in new.split('\n').enumerate() {
            if index > 0 {
                edited.extend_from_slice(endings());
            }
            edited.extend_from_slice(line.as_bytes());
        }
        check_size(&edited)?;
    }
    edited.extend_from_slice(&content[done..]);
    check_secrets_survive(mask, content, &edited)?;
    Ok((edited, starts.len()))
}

/// Content with each CRLF turned into LF.
struct Normalised {
    bytes: Vec<u8>,
    /// The position of every LF in `bytes`.
    newlines: Vec<usize>,
    /// The positions of those that were CRLF.
    shortened: Vec<usize>,
}

impl Normalised {
    fn new(content: &[u8]) -> Self {
        let mut text =
            Self { bytes: Vec::with_capacity(content.len()), newlines: Vec::new(), shortened: Vec::new() };
        for line in content.split_inclusive(|byte| *byte == b'\n') {
            if let Some(bare) = line.strip_suffix(b"\r\n") {
                text.bytes.extend_from_slice(bare);
                text.shortened.push(text.bytes.len());
                text.bytes.push(b'\n');
            } else {
                text.bytes.extend_from_slice(line);
            }
        }
        text.newlines = memchr::memchr_iter(b'\n', &text.bytes).collect();
        text
    }

    fn original(&self, position: usize) -> usize {
        position + self.shortened.partition_point(|at| *at < position)
    }

    /// Gives the line endings of `range` in turn, and then its last one again. A range within one line gives
    /// that line's ending, or the one before if it has none.
    fn endings(&self, range: Range<usize>) -> impl FnMut() -> &'static [u8] {
        let [first, end] =
            [range.start, range.end].map(|bound| self.newlines.partition_point(|at| *at < bound));
        let last = first.max(end.saturating_sub(1)).min(self.newlines.len().saturating_sub(1));
        let mut next = first;
        move || {
            let newline = self.newlines.get(next.min(last));
            next += 1;
            if newline.is_some_and(|at| self.shortened.binary_search(at).is_ok()) { b"\r\n" } else { b"\n" }
        }
    }
}
