//! The `read` tool.

use std::{fs::File, io::Read as _};

use async_trait::async_trait;
use serde::Deserialize;
use serde_json::json;
use turnhost_contracts::{Image, limits::RESULT_SHOWN_BYTES_MAX};

use super::{FileToolError, attempt, refuse_utf16, schema};
use crate::{
    sandbox::{Access, FIRST_READ_BYTES, FileError},
    text,
    tool::{CallContext, Effect, Tool, ToolDefinition, ToolOutput},
};

/// In base64 this is the 5 MB that the strictest provider takes.
const IMAGE_BYTES_MAX: u64 = 3_750_000;

/// Leaves room for the note that says how to go on.
const PAGE_BYTES_MAX: usize = RESULT_SHOWN_BYTES_MAX - 256;

/// Fits a page even if every byte is invalid, and so grows to three.
const PIECE_BYTES_MAX: usize = 8 * 1024;

/// How much of a file is looked at to tell whether it is binary.
const SNIFFED_BYTES: usize = 8 * 1024;

pub(super) struct Read;

#[derive(Deserialize)]
pub(super) struct Arguments {
    path: String,
    offset: Option<u64>,
    limit: Option<u64>,
}

#[async_trait]
impl Tool for Read {
    type Arguments = Arguments;

    fn definition(&self) -> ToolDefinition {
        let properties = json!({
            "path": {"type": "string"},
            "offset": {"type": "integer", "minimum": 0, "description": "First line, from 1"},
            "limit": {"type": "integer", "minimum": 1, "description": "Number of lines"},
        });
        let description =
            "Read a text file or an image, or list a folder. Paths are relative to the workspace.";
        ToolDefinition::new("read", description, schema(properties, &["path"])).effect(Effect::Read)
    }

    async fn call(&self, arguments: Arguments, context: &CallContext) -> ToolOutput {
        attempt("read", &arguments.path, context, || read(&arguments, context)).await
    }
}

async fn read(arguments: &Arguments, context: &CallContext) -> Result<ToolOutput, FileToolError> {
    let Arguments { path, .. } = arguments;
    let kept = context.sandbox.saved_outputs().open(path).transpose()?;
    let mut page = Page::new(arguments, kept.is_some());
    let mut mask = context.mask.stream();
    let mut offset = 0;
    while page.note.is_none() {
        let chunk = match &kept {
            Some(file) => next_chunk(file)?,
            None => {
                let (file, chunk) =
                    match context.sandbox.read(path, Access::Read, offset, FIRST_READ_BYTES).await {
                        Err(FileError::Folder) => return list(arguments, context).await,
                        read => read?,
                    };
                if offset == 0 && is_image(&chunk, file.size, context.images)? {
                    let (_, bytes) =
                        context.sandbox.read_start(path, Access::Read, IMAGE_BYTES_MAX as u32).await?;
                    let image = Image::from_bytes(&bytes)?;
                    return Ok(ToolOutput::ok(format!("An image of type {}.", image.media_type)).image(image));
                }
                chunk
            }
        };
        page.push(&mask.push(&chunk));
        if chunk.len() < FIRST_READ_BYTES as usize {
            page.push(&mask.finish());
            page.end_line();
            break;
        }
        offset += chunk.len() as u64;
        // A far offset in a large file must hold up neither other runs nor a cancel.
        tokio::task::yield_now().await;
    }
    page.finish().map(ToolOutput::ok)
}

/// A folder reads as a file with a line for each entry.
async fn list(arguments: &Arguments, context: &CallContext) -> Result<ToolOutput, FileToolError> {
    let names = context.sandbox.list(&arguments.path).await?;
    if names.is_empty() {
        return Ok(ToolOutput::ok("[The folder is empty.]"));
    }
    let mut page = Page::new(arguments, false);
    names.iter().for_each(|name| page.push(format!("{}\n", name.replace('\n', "\\n")).as_bytes()));
    page.finish().map(ToolOutput::ok)
}

fn next_chunk(file: &File) -> std::io::Result<Vec<u8>> {
    let mut chunk = Vec::new();
    file.take(FIRST_READ_BYTES.into()).read_to_end(&mut chunk)?;
    Ok(chunk)
}

/// Says whether the file that begins with `start` is an image or text, or else gives the reason not to show it.
fn is_image(start: &[u8], size: u64, images: bool) -> Result<bool, FileToolError> {
    const SIGNATURE_BYTES: usize = 12;
    refuse_utf16(start)?;
    if Image::from_bytes(&start[..start.len().min(SIGNATURE_BYTES)]).is_err() {
        return match memchr::memchr(0, &start[..start.len().min(SNIFFED_BYTES)]) {
            Some(_) => Err(format!("it is a binary file of {size} bytes").into()),
            None => Ok(false),
        };
    }
    if !images {
        return Err("it is an image, and this model takes none".into());
    }
    if size > IMAGE_BYTES_MAX {
        return Err(format!("an image is limited to {IMAGE_BYTES_MAX} bytes. Make a smaller copy").into());
    }
    Ok(true)
}

/// The lines that one call shows.
struct Page {
    first: u64,
    /// The first line that is not wanted.
    end: u64,
    /// No other tool can reach kept output, so there a long line counts as several and is not cut.
    is_kept_output: bool,
    text: String,
    /// The current line's number, and its bytes so far.
    number: u64,
    line: Vec<u8>,
    /// What to tell the model, once the page is full.
    note: Option<String>,
}

impl Page {
    fn new(arguments: &Arguments, is_kept_output: bool) -> Self {
        let first = arguments.offset.unwrap_or(1).max(1);
        let end = first.saturating_add(arguments.limit.unwrap_or(u64::MAX));
        Self { first, end, is_kept_output, text: String::new(), number: 1, line: Vec::new(), note: None }
    }

    fn finish(self) -> Result<String, FileToolError> {
        match self.note {
            Some(note) if self.text.ends_with('\n') => Ok(format!("{}[{note}]", self.text)),
            Some(note) => Ok(format!("{}\n[{note}]", self.text)),
            None if self.number == 1 => Ok("[The file is empty.]".into()),
            None if self.number <= self.first => Err(format!("it has only {} lines", self.number - 1).into()),
            None => Ok(self.text),
        }
    }

    fn push(&mut self, mut bytes: &[u8]) {
        while !bytes.is_empty() && self.note.is_none() {
            let mut count = memchr::memchr(b'\n', bytes).map_or(bytes.len(), |at| at + 1);
            let mut ends = bytes[count - 1] == b'\n';
            let room = PIECE_BYTES_MAX.saturating_sub(self.line.len());
            if self.is_kept_output && count > room {
                // A piece ends before a character, which is at most three bytes on.
                let starts_character =
                    |at: &usize| bytes[*at] & 0xc0 != 0x80 || self.line.len() + at >= PIECE_BYTES_MAX + 3;
                if let Some(at) = (room..count).find(starts_character) {
                    (count, ends) = (at, true);
                }
            }
            self.line.extend_from_slice(&bytes[..count]);
            bytes = &bytes[count..];
            if ends || self.number >= self.first && self.line.len() > PAGE_BYTES_MAX {
                self.end_line();
            }
            self.line.truncate(PAGE_BYTES_MAX);
        }
    }

    fn end_line(&mut self) {
        if self.line.is_empty() || self.note.is_some() {
            return;
        }
        let number = self.number;
        if number >= self.first {
            let line =
                &*if number == 1 { text::decode(&self.line).0 } else { String::from_utf8_lossy(&self.line) };
            if number < self.end && self.text.len() + self.line.len().max(line.len()) <= PAGE_BYTES_MAX {
                self.text.push_str(line);
            } else if number == self.first {
                self.text.push_str(&line[..line.floor_char_boundary(PAGE_BYTES_MAX - 4)]);
                let next = number + 1;
                self.note = Some(format!(
                    "Line {number} is cut; `shell` can show the rest. The next is at offset {next}."
                ));
            } else {
                self.note = Some(format!("There is more from offset {number}."));
            }
        }
        self.number += 1;
        self.line.clear();
    }
}
