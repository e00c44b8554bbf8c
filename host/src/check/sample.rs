//! Makes up a value that fits a JSON Schema, for a loop that wants its answers in one.

use serde_json::{Value, json};

use crate::tool::ref_target;

/// A schema may refer to itself, or ask for any size.
const DEPTH_MAX: usize = 8;
const SIZE_MAX: u64 = 1000;

/// The smallest value that `schema` is likely to accept, in which every boolean is `flag`. Patterns and formats are
/// not followed.
pub(super) fn sample(schema: &Value, flag: bool) -> Value {
    let mut sampler = Sampler { root: schema, flag, values_left: SIZE_MAX };
    sampler.value(schema, 0)
}

struct Sampler<'a> {
    root: &'a Value,
    flag: bool,
    values_left: u64,
}

impl Sampler<'_> {
    fn value(&mut self, schema: &Value, depth: usize) -> Value {
        if depth > DEPTH_MAX || self.values_left == 0 {
            return Value::Null;
        }
        self.values_left -= 1;
        if let Some(given) = schema.get("const").or(schema["enum"].get(0)).or(schema["examples"].get(0)) {
            return given.clone();
        }
        let referred = ref_target(&schema["$ref"], self.root);
        let chosen = ["anyOf", "oneOf", "allOf"].iter().find_map(|key| schema[key].get(0));
        if let Some(inner) = referred.or(chosen) {
            return self.value(inner, depth + 1);
        }
        let size = |key: &str| schema[key].as_u64().unwrap_or(0).min(SIZE_MAX) as usize;
        match schema["type"].get(0).unwrap_or(&schema["type"]).as_str() {
            Some("null") => Value::Null,
            Some("boolean") => self.flag.into(),
            Some("string") => "x".repeat(size("minLength").max(1)).into(),
            Some("integer" | "number") => {
                let above = schema["exclusiveMinimum"].as_f64().map(|bound| json!((bound + 1.0) as i64));
                schema
                    .get("minimum")
                    .or(above.as_ref())
                    .or(schema.get("maximum"))
                    .cloned()
                    .unwrap_or(json!(1))
            }
            Some("array") => (0..size("minItems")).map(|_| self.value(&schema["items"], depth + 1)).collect(),
            _ => {
                let names = schema["required"].as_array().into_iter().flatten().filter_map(Value::as_str);
                names.map(|name| (name, self.value(&schema["properties"][name], depth + 1))).collect()
            }
        }
    }
}
