//! Validates JSON against a schema.

use serde_json::Value;

/// A compiled schema.
pub struct Validator(jsonschema::Validator);

impl Validator {
    /// Fails if `schema` is not valid, or refers to another document.
    pub fn new(schema: &Value) -> Result<Self, String> {
        jsonschema::validator_for(schema).map(Self).map_err(|error| error.to_string())
    }

    /// The same, but `format` is checked too, whatever the schema's draft says.
    pub fn with_formats(schema: &Value) -> Result<Self, String> {
        let options = jsonschema::options().should_validate_formats(true);
        options.build(schema).map(Self).map_err(|error| error.to_string())
    }

    /// This is cheaper than [`Validator::errors`].
    pub fn is_valid(&self, value: &Value) -> bool {
        self.0.is_valid(value)
    }

    /// Describes up to `count_max` errors. Each names its part of `value` by its path, or all of it as `subject`, and
    /// quotes none of it.
    pub fn errors(&self, value: &Value, subject: &str, count_max: usize) -> Vec<String> {
        let errors = self.0.iter_errors(value).take(count_max).map(|error| {
            let path = error.instance_path().to_string();
            let subject = path.strip_prefix('/').map_or(subject.to_owned(), |name| format!("{name:?}"));
            error.masked_with(subject).to_string()
        });
        errors.collect()
    }
}
