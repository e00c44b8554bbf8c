//! Reads the files and the stdin that arguments name. The host validates what they hold.

use std::{
    fs::File,
    io::{self, IsTerminal, Read},
    path::{Path, PathBuf},
};

use serde_json::Value;
use turnhost::{Error, ErrorCode, Image, Message, Turn};
use turnhost_contracts::limits::PROMPT_BYTES_MAX;

use super::{invalid, output::Console};
use crate::{parse, text::decode};

/// The argument that stands for stdin.
pub const STDIN: &str = "-";

/// More than the host accepts of a prompt or an image, even from UTF-16.
const READ_BYTES_MAX: u64 = 16 * 1024 * 1024;
const HISTORY_BYTES_MAX: u64 = 256 * 1024 * 1024;
const RECEIPT_BYTES_MAX: u64 = 2 * 1024 * 1024 * 1024;

/// A file with one of these extensions is meant as an image, so it is never attached as text.
const IMAGE_EXTENSIONS: [&str; 5] = ["png", "jpg", "jpeg", "gif", "webp"];

/// The text itself, or stdin for `-` and for no text at all.
pub fn text(argument: Option<String>) -> Result<String, Error> {
    match argument {
        Some(text) if text != STDIN => Ok(text),
        None if io::stdin().is_terminal() => {
            Err(invalid("give the task as an argument, or - to read it from stdin"))
        }
        _ => {
            let too_large = "is over the limit of 4 MiB for a prompt; make it shorter";
            valid_text(&read(io::stdin(), "stdin", READ_BYTES_MAX, too_large)?, "stdin")
        }
    }
}

/// Whether the prompt or an attachment is to come from stdin. Only one of them can.
pub fn uses_stdin(prompt: Option<&str>, attachments: &[PathBuf]) -> Result<bool, Error> {
    let attached = attachments.iter().filter(|path| *path == Path::new(STDIN)).count();
    match attached + usize::from(prompt.is_none_or(|prompt| prompt == STDIN)) {
        0 => Ok(false),
        1 => Ok(true),
        _ => Err(invalid("stdin can be read only once; give the task as an argument, and --attach - once")),
    }
}

/// A turn with this prompt. Attached text is appended to the prompt, and attached images follow it.
pub fn turn(mut prompt: String, attachments: &[PathBuf], console: &Console) -> Result<Turn, Error> {
    let too_large = "is too large: a prompt holds 4 MiB with its attached text, and 8 MiB with its images. \
        Attach less, or put the file in the workspace for the agent to read";
    let mut turn = Turn::default();
    for path in attachments {
        let (name, bytes) = read_file_or_stdin(path, READ_BYTES_MAX, too_large)?;
        let extension = path.extension().unwrap_or_default();
        match Image::from_bytes(&bytes) {
            Ok(image) => turn = turn.image(image),
            Err(error) if IMAGE_EXTENSIONS.iter().any(|known| extension.eq_ignore_ascii_case(known)) => {
                return Err(invalid(format!("{name}: {error}")));
            }
            Err(_) => {
                let (text, is_valid) = decode(&bytes);
                if !is_valid || text.contains('\0') {
                    return Err(invalid(format!(
                        "{name} is binary, or text in an unknown encoding; attach UTF-8 text, or a PNG, JPEG, GIF or WebP image"
                    )));
                }
                if text.is_empty() {
                    console.note(&format!("warning: {name} is attached, but it is empty"));
                }
                prompt += &parse::attachment(&name, &text);
                if prompt.len() > PROMPT_BYTES_MAX {
                    return Err(over_limit(&name, too_large));
                }
            }
        }
    }
    Ok(turn.prompt(prompt))
}

/// The messages in a JSON array, or in a file with one a line.
pub fn history(path: &Path) -> Result<Vec<Message>, Error> {
    let name = path.display().to_string();
    let too_large = "is over the limit of 256 MiB for a history";
    let text = valid_text(&read(open(path)?, &name, HISTORY_BYTES_MAX, too_large)?, &name)?;
    if text.trim().is_empty() {
        return Err(invalid(format!("{name} is empty; put messages in it, or leave --history out")));
    }
    let values: Result<Vec<Value>, _> = if text.trim_start().starts_with('[') {
        serde_json::from_str(&text)
    } else {
        serde_json::Deserializer::from_str(&text).into_iter().collect()
    };
    let not_json = |error| format!(r#"{error}. A message looks like {{"role": "user", "text": "Hello"}}"#);
    values.map_err(not_json).and_then(parse::history).map_err(|problem| invalid(format!("{name}: {problem}")))
}

/// The JSON in a file that is meant to be a JSON Schema.
pub fn schema(path: &Path) -> Result<Value, Error> {
    let name = path.display().to_string();
    let too_large = "is over the limit of 64 KiB for a schema; make it smaller";
    let text = valid_text(&read(open(path)?, &name, READ_BYTES_MAX, too_large)?, &name)?;
    serde_json::from_str(&text).map_err(|error| {
        invalid(format!(r#"{name} is not JSON: {error}. A JSON Schema looks like {{"type": "object"}}"#))
    })
}

/// The bytes of a file, or of stdin for `-`.
pub fn receipt(path: &Path) -> Result<Vec<u8>, Error> {
    let too_large = "is over the limit of 2 GiB for a receipt; export it without content";
    read_file_or_stdin(path, RECEIPT_BYTES_MAX, too_large).map(|(_, bytes)| bytes)
}

/// Splits each `K=V`.
pub fn pairs(arguments: &[String]) -> Result<Vec<(&str, &str)>, Error> {
    let no_value =
        |argument: &str| invalid(format!("--env {argument:.64} has no value; write it as NAME=VALUE"));
    arguments.iter().map(|argument| argument.split_once('=').ok_or_else(|| no_value(argument))).collect()
}

/// Returns the source's name for messages, and its bytes.
fn read_file_or_stdin(path: &Path, limit: u64, too_large: &str) -> Result<(String, Vec<u8>), Error> {
    if path == STDIN {
        return Ok(("stdin".to_owned(), read(io::stdin(), "stdin", limit, too_large)?));
    }
    let name = path.display().to_string();
    let bytes = read(open(path)?, &name, limit, too_large)?;
    Ok((name, bytes))
}

fn open(path: &Path) -> Result<File, Error> {
    File::open(path).map_err(|error| invalid(format!("cannot read {}: {error}", path.display())))
}

/// Reads all of `source`. Past `limit` bytes it stops, and the error is `name` followed by `too_large`.
fn read(source: impl Read, name: &str, limit: u64, too_large: &str) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    match source.take(limit + 1).read_to_end(&mut bytes) {
        Ok(count) if count as u64 > limit => Err(over_limit(name, too_large)),
        Ok(_) => Ok(bytes),
        Err(error) => Err(invalid(format!("cannot read {name}: {error}"))),
    }
}

fn over_limit(name: &str, too_large: &str) -> Error {
    Error::new(ErrorCode::LimitExceeded, format!("{name} {too_large}"))
}

fn valid_text(bytes: &[u8], name: &str) -> Result<String, Error> {
    match decode(bytes) {
        (text, true) => Ok(text.into_owned()),
        _ => Err(invalid(format!("{name} is not UTF-8 text; convert it"))),
    }
}
