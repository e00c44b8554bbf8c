//! Reads what flags and arguments point at. The host judges it.

use std::{
    fs::File,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    io::{self, IsTerminal, Read},
    path::Path,
};

use serde::Deserialize;
use serde_json::Value;
use turnhost::{CallId, Error, ErrorCode, Image, Message};

use super::invalid;

/// More than the host takes of anything, so that it is the host which names the limit.
const READ_BYTES_MAX: u64 = 16 * 1024 * 1024;
const HISTORY_BYTES_MAX: u64 = 256 * 1024 * 1024;

/// The text itself, or stdin for `-` and for no text at all.
pub fn text(argument: Option<String>) -> Result<String, Error> {
    match argument {
        Some(text) if text != "-" => Ok(text),
        None if io::stdin().is_terminal() => {
            Err(invalid("give the task as an argument, or - to read it from stdin"))
        }
        _ => {
            let bytes = read(Ok(io::stdin()), "stdin", READ_BYTES_MAX)?;
            let is_cut = bytes.len() as u64 > READ_BYTES_MAX;
            if is_cut { Ok(String::from_utf8_lossy(&bytes).into_owned()) } else { utf8(bytes, "stdin") }
        }
    }
}

pub fn image(path: &Path) -> Result<Image, Error> {
    let name = path.display().to_string();
    Image::from_bytes(&read(File::open(path), &name, READ_BYTES_MAX)?)
        .map_err(|error| invalid(format!("{name}: {error}")))
}

/// The messages in a JSON array, or in a file with one a line.
pub fn history(path: &Path) -> Result<Vec<Message>, Error> {
    let name = path.display().to_string();
    let bytes = read(File::open(path), &name, HISTORY_BYTES_MAX)?;
    if bytes.len() as u64 > HISTORY_BYTES_MAX {
        return Err(Error::new(
            ErrorCode::LimitExceeded,
            format!("{name} is over the limit of 256 MiB for a history"),
        ));
    }
    let text = utf8(bytes, &name)?;
    if text.trim().is_empty() {
        return Err(invalid(format!("{name} is empty; put messages in it, or leave --history out")));
    }
    let values: Result<Vec<Value>, _> = if text.trim_start().starts_with('[') {
        serde_json::from_str(&text)
    } else {
        serde_json::Deserializer::from_str(&text).into_iter().collect()
    };
    let wrong = |problem| {
        invalid(format!(r#"{name}: {problem}. A message looks like {{"role": "user", "text": "Hello"}}"#))
    };
    let values = values.map_err(|error| wrong(error.to_string()))?.into_iter().zip(1..);
    let messages = values.map(|(mut value, number)| {
        adopt_call_id(&mut value);
        value.get_mut("calls").and_then(Value::as_array_mut).into_iter().flatten().for_each(adopt_call_id);
        serde_json::from_value(value).map_err(|error| wrong(format!("message {number}: {error}")))
    });
    messages.collect()
}

/// Turns another program's id for a call into one that suits every provider.
fn adopt_call_id(holder: &mut Value) {
    if let Some(Value::String(id)) = holder.get_mut("call").filter(|id| CallId::deserialize(&**id).is_err()) {
        *id = CallId::from_random(BuildHasherDefault::<DefaultHasher>::new().hash_one(&id)).into();
    }
}

/// The bytes of a file, or of stdin for `-`.
pub fn receipt(path: &Path) -> Result<Vec<u8>, Error> {
    let limit = u64::MAX - 1;
    if path == "-" {
        read(Ok(io::stdin()), "stdin", limit)
    } else {
        read(File::open(path), &path.display().to_string(), limit)
    }
}

/// Splits each `K=V`.
pub fn pairs(arguments: &[String]) -> Result<Vec<(&str, &str)>, Error> {
    let unsplit =
        |argument: &str| invalid(format!("--env {argument:.64} has no value; write it as NAME=VALUE"));
    arguments.iter().map(|argument| argument.split_once('=').ok_or_else(|| unsplit(argument))).collect()
}

/// Reads one byte more than `limit` at most.
fn read(source: io::Result<impl Read>, name: &str, limit: u64) -> Result<Vec<u8>, Error> {
    let mut bytes = Vec::new();
    let read = source.and_then(|source| source.take(limit + 1).read_to_end(&mut bytes));
    read.map(|_| bytes).map_err(|error| invalid(format!("cannot read {name}: {error}")))
}

fn utf8(bytes: Vec<u8>, name: &str) -> Result<String, Error> {
    let text =
        String::from_utf8(bytes).map_err(|_| invalid(format!("{name} is not UTF-8 text; convert it")))?;
    Ok(text.trim_start_matches('\u{feff}').to_owned())
}
