//! Decides, a line at a time, what of a provider's response reaches a program.

use serde_json::Value;

use crate::secret::Mask;

/// How much of what the model has said is searched for a secret that it says in pieces.
const RECENT_BYTES_MAX: usize = 4096;
/// The fields of a delta that are not part of what the model says.
const LABELS: [&str; 5] = ["type", "id", "role", "name", "format"];

pub(super) struct Filter {
    mask: Mask,
    hides_usage: bool,
    /// The line that has not ended.
    line: Vec<u8>,
    /// The end of what the deltas add up to.
    recent: String,
    /// The size of all deltas.
    pub(super) output_bytes: usize,
}

/// The deltas would add up to one of the host's secrets, which no line holds whole.
pub(super) struct SecretInPieces;

/// Server-sent events may end their lines with either.
pub(super) fn ends_a_line(byte: &u8) -> bool {
    matches!(byte, b'\n' | b'\r')
}

impl Filter {
    pub(super) fn new(mask: Mask, hides_usage: bool) -> Self {
        Self { mask, hides_usage, line: Vec::new(), recent: String::new(), output_bytes: 0 }
    }

    pub(super) fn held_bytes(&self) -> usize {
        self.line.len()
    }

    /// Takes bytes with no line break before their end, and adds to `passed` what may go on.
    pub(super) fn push(&mut self, bytes: &[u8], passed: &mut Vec<u8>) -> Result<(), SecretInPieces> {
        self.line.extend_from_slice(bytes);
        if bytes.last().is_some_and(ends_a_line) { self.end_line(passed) } else { Ok(()) }
    }

    pub(super) fn end_line(&mut self, passed: &mut Vec<u8>) -> Result<(), SecretInPieces> {
        let line = std::mem::take(&mut self.line);
        let line = String::from_utf8_lossy(&line);
        let line = self.mask.text(&line);
        if let Some(event) =
            line.strip_prefix("data:").and_then(|data| serde_json::from_str::<Value>(data).ok())
        {
            // A client that did not ask for it may take every chunk to have a choice.
            if self.hides_usage && event["usage"].is_object() && event["choices"][0].is_null() {
                return Ok(());
            }
            self.take_delta(event.get("delta").unwrap_or(&event["choices"][0]["delta"]));
            if self.mask.count(self.recent.as_bytes()) > 0 {
                return Err(SecretInPieces);
            }
            let excess = self.recent.len().saturating_sub(RECENT_BYTES_MAX);
            self.recent.drain(..self.recent.floor_char_boundary(excess));
        }
        passed.extend_from_slice(line.as_bytes());
        Ok(())
    }

    fn take_delta(&mut self, delta: &Value) {
        match delta {
            Value::String(text) => {
                self.recent.push_str(text);
                self.output_bytes += text.len();
            }
            Value::Array(items) => items.iter().for_each(|item| self.take_delta(item)),
            Value::Object(fields) => {
                let said = fields.iter().filter(|(name, _)| !LABELS.contains(&name.as_str()));
                said.for_each(|(_, field)| self.take_delta(field));
            }
            _ => {}
        }
    }
}
