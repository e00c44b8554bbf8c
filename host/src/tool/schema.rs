//! Checks JSON values against JSON Schemas, in words that a model can act on.

use serde_json::Value;
use turnhost_protocols::json_schema::Validator;

const COMPLAINTS_MAX: usize = 5;
/// How many pairs of a subschema and a part of the value the search for complaints may meet.
const VISITS_MAX: usize = 100_000;

/// Says what is wrong with `value`, if anything is. `validator` is that of `schema`, and `subject` is what to call the
/// value as a whole.
pub(crate) fn check(
    validator: &Validator,
    schema: &Value,
    value: &Value,
    subject: &str,
) -> Result<(), String> {
    if validator.is_valid(value) {
        return Ok(());
    }
    if !is_cheap_to_explain(schema, value) {
        return Err(format!("some part of {subject} does not fit the schema"));
    }
    let complaints =
        validator.errors(value, subject, COMPLAINTS_MAX).into_iter().map(|error| format!("{error:.300}"));
    Err(complaints.collect::<Vec<_>>().join("; "))
}

/// The validator finds every error in every branch of a union. If the branches refer to the union again, as in a tree
/// of expressions, that takes time and memory which are exponential in the value's depth. This overestimates it.
fn is_cheap_to_explain(root: &Value, value: &Value) -> bool {
    let mut visits = vec![(root, value)];
    let mut next = 0;
    while let Some(&(schema, value)) = visits.get(next) {
        if visits.len() > VISITS_MAX {
            return false;
        }
        next += 1;
        for (keyword, held) in schema.as_object().into_iter().flatten() {
            let (schemas, values) = match keyword.as_str() {
                "$ref" => match super::ref_target(held, root) {
                    Some(target) => (vec![target], vec![value]),
                    None => return false,
                },
                "$dynamicRef" | "$recursiveRef" => return false,
                "properties" => {
                    let fields = value.as_object().into_iter().flatten();
                    visits.extend(fields.filter_map(|(name, field)| Some((held.get(name)?, field))));
                    continue;
                }
                "then" | "else" => (vec![held], vec![value]),
                "allOf" | "anyOf" | "oneOf" | "dependentSchemas" | "dependencies" => {
                    (parts(held), vec![value])
                }
                "items" | "additionalItems" | "additionalProperties" if !held.is_array() => {
                    (vec![held], parts(value))
                }
                "items" | "prefixItems" | "patternProperties" => (parts(held), parts(value)),
                _ => continue,
            };
            if visits.len() + schemas.len() * values.len() > VISITS_MAX {
                return false;
            }
            visits.extend(schemas.iter().flat_map(|schema| values.iter().map(|value| (*schema, *value))));
        }
    }
    true
}

fn parts(value: &Value) -> Vec<&Value> {
    match value {
        Value::Array(items) => items.iter().collect(),
        Value::Object(fields) => fields.values().collect(),
        _ => Vec::new(),
    }
}

/// How deep arrays and objects nest in `value`. For parsed JSON, the parser's limit of 128 bounds this recursion.
pub(crate) fn depth(value: &Value) -> usize {
    match value {
        Value::Array(items) => 1 + items.iter().map(depth).max().unwrap_or(0),
        Value::Object(fields) => 1 + fields.values().map(depth).max().unwrap_or(0),
        _ => 0,
    }
}
