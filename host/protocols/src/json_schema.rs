//! Validates JSON against a schema.

use serde_json::Value;

/// A compiled schema.
pub struct Validator(jsonschema::Validator);

impl Validator {
    /// Fails if `schema` is not valid, or refers to another document.
    pub fn new(schema: &Value) -> Result<Self, String> {
        // A schema is first checked against its draft's own, and the latest of those takes milliseconds to compile.
        let built = if is_plain(schema) {
            jsonschema::draft7::new(schema)
        } else {
            jsonschema::validator_for(schema)
        };
        built.map(Self).map_err(|error| error.to_string())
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

/// Whether it has only keywords that mean the same in draft 7 as in later ones, as the built-in tools' schemas do.
fn is_plain(schema: &Value) -> bool {
    let is_plain_keyword = |(keyword, value): (&String, &Value)| match keyword.as_str() {
        "type" | "description" | "required" | "minimum" | "maximum" | "minItems" | "maxItems" => true,
        "items" | "additionalProperties" => is_plain(value),
        "properties" => value.as_object().is_some_and(|properties| properties.values().all(is_plain)),
        _ => false,
    };
    schema.is_boolean() || schema.as_object().is_some_and(|keywords| keywords.iter().all(is_plain_keyword))
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_keyword_of_a_later_draft_counts_at_any_depth() {
        let later = json!({ "prefixItems": [{ "type": "string" }] });
        let schema = json!({ "type": "object", "properties": { "list": { "items": later } } });
        let validator = Validator::new(&schema).unwrap();
        assert!(
            validator.is_valid(&json!({ "list": [["a"]] })) && !validator.is_valid(&json!({ "list": [[1]] }))
        );
        assert!(Validator::new(&json!({ "items": [{ "type": "string" }] })).is_err());
    }
}
