//! Checks JSON values against JSON Schemas, in words that a model can act on.

use jsonschema::Validator;
use serde_json::Value;

const COMPLAINTS_MAX: usize = 5;

/// Says what is wrong with `value`, if anything is. `subject` is what to call the value as a whole.
pub(crate) fn check(validator: &Validator, value: &Value, subject: &str) -> Result<(), String> {
    if validator.is_valid(value) {
        return Ok(());
    }
    let complaints = validator.iter_errors(value).take(COMPLAINTS_MAX).map(|error| {
        let path = error.instance_path().to_string();
        let subject = path.strip_prefix('/').map_or(subject.to_owned(), |name| format!("{name:?}"));
        format!("{:.300}", error.masked_with(subject).to_string())
    });
    Err(complaints.collect::<Vec<_>>().join("; "))
}

/// How deep arrays and objects nest in `value`. For parsed JSON, the parser's limit of 128 bounds this recursion.
pub(crate) fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(fields) => 1 + fields.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}
