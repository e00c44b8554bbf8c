//! Stdout and stderr. A result that cannot be delivered is a failure; progress is best effort.

use std::{
    fs::File,
    io::{self, IsTerminal},
};

use serde::Serialize;
use turnhost::{Error, ErrorCode};

use super::{
    remedies::worded,
    stdio::{descriptor, write_all},
};
use crate::printable::escape;
pub use crate::printable::{excerpt, printable};

pub struct Console {
    pub json: bool,
    /// What a suggested command needs to find the same store as this one.
    pub profile_flag: String,
    stdout: io::Result<File>,
    stderr: io::Result<File>,
}

impl Console {
    pub fn new(json: bool) -> Self {
        Self {
            json,
            profile_flag: String::new(),
            stdout: descriptor(io::stdout()),
            stderr: descriptor(io::stderr()),
        }
    }

    /// Writes bytes to stdout unchanged.
    pub fn write(&self, bytes: &[u8]) -> Result<(), Error> {
        let failed = |error: &io::Error| {
            Error::new(ErrorCode::OutputFailed, format!("cannot write to stdout: {error}"))
        };
        write_all(self.stdout.as_ref().map_err(failed)?, bytes).map_err(|error| failed(&error))
    }

    /// Writes `value` to stdout as a line of JSON.
    pub fn object(&self, value: &impl Serialize) -> Result<(), Error> {
        let json = serde_json::to_string(value)
            .map_err(|error| Error::new(ErrorCode::Internal, error.to_string()))?;
        self.document(&json)
    }

    /// Writes a line of JSON to stdout. Control characters that JSON allows are escaped too.
    pub fn document(&self, json: &str) -> Result<(), Error> {
        let units =
            |c: char| c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect();
        self.write((escape(json, units) + "\n").as_bytes())
    }

    /// Writes text for a person to stdout.
    pub fn line(&self, text: &str) -> Result<(), Error> {
        self.write((printable(text) + "\n").as_bytes())
    }

    /// Writes `value` with `--json`, and otherwise the text for it.
    pub fn report(&self, value: &impl Serialize, text: impl FnOnce() -> String) -> Result<(), Error> {
        if self.json { self.object(value) } else { self.line(&text()) }
    }

    /// Writes a line to stderr, if it can.
    pub fn note(&self, text: &str) {
        self.draw(&(printable(text) + "\n"));
    }

    /// Writes our own text and terminal controls to stderr, if it can.
    pub fn draw(&self, text: &str) {
        if let Ok(stderr) = &self.stderr {
            let _ = write_all(stderr, text.as_bytes());
        }
    }

    pub fn print_error(&self, error: &Error) {
        let error = worded(error, &self.profile_flag);
        self.note(&if self.json {
            serde_json::json!({ "error": error }).to_string()
        } else {
            format!("error: {error}")
        });
    }

    pub fn stdout_is_terminal(&self) -> bool {
        self.stdout.as_ref().is_ok_and(File::is_terminal)
    }

    pub fn stderr_is_terminal(&self) -> bool {
        self.stderr.as_ref().is_ok_and(File::is_terminal)
    }
}

/// Such as `1 file` or `2 files`.
pub fn counted(count: u64, noun: &str) -> String {
    format!("{count} {noun}{}", if count == 1 { "" } else { "s" })
}

pub fn yes_or_no(value: bool) -> String {
    String::from(if value { "yes" } else { "no" })
}

/// Lines with their columns aligned.
pub fn table(rows: &[Vec<String>]) -> String {
    let width = |column: usize| {
        rows.iter().filter_map(|row| Some(row.get(column)?.chars().count())).max().unwrap_or(0)
    };
    let widths: Vec<_> = (0..rows.first().map_or(0, Vec::len)).map(width).collect();
    let line = |row: &Vec<String>| {
        let cells = row
            .iter()
            .zip(&widths)
            .map(|(cell, width)| cell.clone() + &" ".repeat(width + 2 - cell.chars().count()));
        cells.collect::<String>().trim_end().to_owned()
    };
    rows.iter().map(line).collect::<Vec<_>>().join("\n")
}
