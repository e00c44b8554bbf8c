//! Gives arguments the types that their schema asks for, where that has one meaning and loses nothing.
//!
//! Many models quote numbers, send `null` for what they leave out, or send a list as its JSON text. A value is changed
//! only if no reading of the schema allows its type.

use serde_json::{Map, Value};

use super::ref_target;

/// A schema that branches or nests beyond these allows anything, as far as this goes.
const READINGS_MAX: usize = 64;
const SCHEMA_DEPTH_MAX: usize = 16;
const EXPANSIONS_MAX: usize = 1024;
/// Well within what a call may nest, even for a list around each value.
const DEPTH_MAX: usize = 12;

/// A float keeps any decimal number of this many digits.
const DIGITS_MAX: usize = 15;
/// Up to here, a float holds every whole number.
const EXACT_FLOAT_MAX: f64 = 9e15;

/// One way to satisfy a schema: parts that must all hold. With no parts, it allows anything.
type Reading<'a> = Vec<&'a Value>;

pub(super) fn coerce(schema: &Value, arguments: &mut Value) {
    if let Value::Object(fields) = arguments {
        let root = Root(schema);
        root.fit_fields(&root.readings(&[schema]), fields, 0);
    }
}

/// The schema that references start from.
struct Root<'a>(&'a Value);

impl<'a> Root<'a> {
    /// The ways to satisfy all of `parts`.
    fn readings(&self, parts: &[&'a Value]) -> Vec<Reading<'a>> {
        let mut budget = EXPANSIONS_MAX;
        let all = parts
            .iter()
            .try_fold(vec![Vec::new()], |all, part| both(all, self.expand(part, 0, &mut budget)?));
        all.unwrap_or_else(|| vec![Vec::new()])
    }

    fn expand(&self, schema: &'a Value, depth: usize, budget: &mut usize) -> Option<Vec<Reading<'a>>> {
        *budget = budget.checked_sub(1).filter(|_| depth < SCHEMA_DEPTH_MAX)?;
        if schema == false {
            return Some(Vec::new());
        }
        let mut readings = vec![vec![schema]];
        let target = ref_target(&schema["$ref"], self.0);
        for part in target.into_iter().chain(schema["allOf"].as_array().into_iter().flatten()) {
            readings = both(readings, self.expand(part, depth + 1, budget)?)?;
        }
        for choices in ["anyOf", "oneOf"].into_iter().filter_map(|key| schema[key].as_array()) {
            let each: Option<Vec<_>> =
                choices.iter().map(|one| self.expand(one, depth + 1, budget)).collect();
            readings = both(readings, each?.concat())?;
        }
        Some(readings)
    }

    fn fit(&self, readings: &[Reading<'a>], value: &mut Value, depth: usize) {
        let is_allowed = |value: &Value| readings.iter().any(|reading| allows(reading, value));
        if !is_allowed(value) {
            match conversions(value).into_iter().find(is_allowed) {
                Some(converted) => *value = converted,
                None => return,
            }
        }
        let readings: Vec<_> = readings.iter().filter(|reading| allows(reading, value)).cloned().collect();
        match value {
            _ if depth >= DEPTH_MAX => {}
            Value::Object(fields) => self.fit_fields(&readings, fields, depth + 1),
            Value::Array(items) => {
                for (index, item) in items.iter_mut().enumerate() {
                    self.fit(&self.children(&readings, |part| item_schema(part, index)), item, depth + 1);
                }
            }
            _ => {}
        }
    }

    fn fit_fields(&self, readings: &[Reading<'a>], fields: &mut Map<String, Value>, depth: usize) {
        let mut meant: Vec<_> =
            readings.iter().filter(|reading| could_mean(reading, fields)).cloned().collect();
        if meant.is_empty() {
            meant = readings.to_vec();
        }
        fields.retain(|name, value| {
            let readings = self.children(&meant, |part| field_schema(part, name));
            self.fit(&readings, value, depth);
            let is_refused_null = (value.is_null() || value == "null")
                && !readings.iter().any(|reading| allows(reading, value));
            !is_refused_null || meant.iter().all(|reading| required(reading).any(|own| own == name))
        });
    }

    /// The ways to satisfy what `child` selects from each part of any of `readings`.
    fn children(
        &self,
        readings: &[Reading<'a>],
        child: impl Fn(&'a Value) -> Option<&'a Value>,
    ) -> Vec<Reading<'a>> {
        let of = |reading: &Reading<'a>| {
            self.readings(&Vec::from_iter(reading.iter().copied().filter_map(&child)))
        };
        let all: Vec<_> = readings.iter().flat_map(of).collect();
        if all.len() > READINGS_MAX { vec![Vec::new()] } else { all }
    }
}

fn both<'a>(first: Vec<Reading<'a>>, second: Vec<Reading<'a>>) -> Option<Vec<Reading<'a>>> {
    let pairs = first.iter().flat_map(|a| second.iter().map(move |b| [&a[..], b].concat()));
    (first.len() * second.len() <= READINGS_MAX).then(|| pairs.collect())
}

fn field_schema<'a>(part: &'a Value, name: &str) -> Option<&'a Value> {
    let others = part.get("additionalProperties").filter(|_| part.get("patternProperties").is_none());
    part["properties"].get(name).or(others)
}

fn item_schema(part: &Value, index: usize) -> Option<&Value> {
    match &part["items"] {
        Value::Array(tuple) => tuple.get(index),
        _ => part["prefixItems"].get(index).or(part.get("items")),
    }
}

fn required<'a>(reading: &Reading<'a>) -> impl Iterator<Item = &'a Value> {
    reading.iter().filter_map(|part| part["required"].as_array()).flatten()
}

/// Whether `fields` have all that `reading` requires, and none has a text that selects another reading.
fn could_mean(reading: &Reading, fields: &Map<String, Value>) -> bool {
    let is_other_choice = |part: &&Value| {
        fields.iter().any(|(name, value)| {
            let listed = choices(&part["properties"][name]);
            value.is_string()
                && listed.is_some_and(|all| all.iter().all(|one| one.is_string() && one != value))
        })
    };
    required(reading).filter_map(Value::as_str).all(|name| fields.contains_key(name))
        && !reading.iter().any(is_other_choice)
}

fn choices(part: &Value) -> Option<&[Value]> {
    part.get("const").map(std::slice::from_ref).or(part["enum"].as_array().map(Vec::as_slice))
}

/// Whether `reading` allows a value of this type. A float is never taken for an integer, as a tool would not.
fn allows(reading: &Reading, value: &Value) -> bool {
    let is_of = |kind: &Value| match (kind.as_str(), value) {
        (Some("integer"), Value::Number(number)) => !number.is_f64(),
        (Some("number"), Value::Number(_)) | (Some("string"), Value::String(_)) => true,
        (Some("boolean"), Value::Bool(_)) | (Some("null"), Value::Null) => true,
        (Some("array"), Value::Array(_)) | (Some("object"), Value::Object(_)) => true,
        _ => false,
    };
    let is_alike = |other: &Value| std::mem::discriminant(other) == std::mem::discriminant(value);
    reading.iter().all(|part| {
        let has_type = match part.get("type") {
            Some(Value::Array(kinds)) => kinds.iter().any(is_of),
            kind => kind.is_none_or(is_of),
        };
        // OpenAPI's way to allow null, which then means something.
        let is_nullable = value.is_null() && part["nullable"] == true;
        is_nullable || has_type && choices(part).is_none_or(|all| all.iter().any(is_alike))
    })
}

/// The values of other types that say the same as `value`, the closest first.
fn conversions(value: &Value) -> Vec<Value> {
    let mut all = Vec::new();
    let mut may_be_item = !value.is_null() && !value.is_array();
    match value {
        Value::String(text) => {
            let parsed = parse(text.trim());
            all.extend(parsed.iter().cloned().chain(parsed.as_ref().and_then(whole)));
            // Such a text may be a list in some other notation, or stand for none.
            may_be_item = !text.contains([',', '\n'])
                && !text.trim_start().starts_with('[')
                && !matches!(text.trim(), "" | "null");
            may_be_item |= parsed.is_some_and(|parsed| parsed.is_object());
        }
        // A number never becomes a text: a server's parser may have made 7 of 007, or 1.1 of 1.10.
        Value::Number(_) => all.extend(whole(value)),
        _ => {}
    }
    all.extend(may_be_item.then(|| Value::Array(vec![value.clone()])));
    all
}

/// The JSON value that `text` spells, unless digits of a number would be lost.
fn parse(text: &str) -> Option<Value> {
    if let Some(truth) = [true, false].into_iter().find(|truth| text.eq_ignore_ascii_case(&truth.to_string()))
    {
        return Some(truth.into());
    }
    let value: Value = serde_json::from_str(text).ok()?;
    if value.is_array() || value.is_object() {
        let mut numbers = text.split(|next: char| !next.is_ascii_digit() && next != '.');
        let may_be_rounded = has_float(&value) && numbers.any(|number| number.len() > DIGITS_MAX);
        return (!may_be_rounded).then_some(value);
    }
    let digits = text.split(['e', 'E']).next()?.trim_matches(['-', '0', '.']).replace('.', "").len();
    let is_exact =
        |float: f64| digits == 0 || float.is_normal() && (digits <= DIGITS_MAX || float.to_string() == text);
    (!value.is_f64() || value.as_f64().is_some_and(is_exact)).then_some(value)
}

fn has_float(value: &Value) -> bool {
    match value {
        Value::Array(items) => items.iter().any(has_float),
        Value::Object(fields) => fields.values().any(has_float),
        other => other.is_f64(),
    }
}

/// A float such as 2.0, as an integer.
fn whole(value: &Value) -> Option<Value> {
    let float = value.as_f64().filter(|float| value.is_f64() && float.fract() == 0.0)?;
    (float.abs() < EXACT_FLOAT_MAX).then(|| (float as i64).into())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn coerced(schema: &Value, given: &Value) -> Value {
        let schema = json!({"properties": {"a": schema}, "$defs": {"n": {"type": "integer"}, "loop": {"$ref": "#/$defs/loop"}}});
        let mut arguments = json!({"a": given});
        coerce(&schema, &mut arguments);
        arguments.get("a").cloned().unwrap_or("left out".into())
    }

    #[test]
    fn a_value_with_one_meaning_gets_its_type() {
        let of = |kind: &str| json!({"type": kind});
        let list = |items: Value| json!({"type": "array", "items": items});
        let pair = json!({"type": "object", "properties": {"n": of("integer"), "b": of("boolean")}});
        for (schema, given, wanted) in [
            (of("integer"), json!(" 2 "), json!(2)),
            (of("integer"), json!(2.0), json!(2)),
            (of("integer"), json!("-3.0"), json!(-3)),
            (of("integer"), json!("18446744073709551615"), json!(u64::MAX)),
            (of("number"), json!("0.10"), json!(0.1)),
            (of("boolean"), json!("False"), json!(false)),
            (of("string"), json!(null), json!("left out")),
            (of("integer"), json!("null"), json!("left out")),
            (json!({"enum": [1, 2]}), json!("2"), json!(2)),
            (json!({"anyOf": [{"$ref": "#/$defs/n"}, of("null")]}), json!("7"), json!(7)),
            (json!({"$ref": "#/%24defs/n"}), json!("7"), json!(7)),
            (json!({"allOf": [{"minimum": 1}, of("integer")]}), json!("7"), json!(7)),
            (list(of("string")), json!("one"), json!(["one"])),
            (list(of("integer")), json!("[1, \"2\"]"), json!([1, 2])),
            (list(pair.clone()), json!({"n": "1", "b": null}), json!([{"n": 1}])),
            (list(pair.clone()), json!("{\"n\": 1, \"b\": \"true\"}"), json!([{"n": 1, "b": true}])),
            (
                json!({"type": "object", "additionalProperties": of("integer")}),
                json!({"x": "1"}),
                json!({"x": 1}),
            ),
        ] {
            assert_eq!(coerced(&schema, &given), wanted, "{given} for {schema}");
            assert_eq!(coerced(&schema, &wanted), wanted);
        }
    }

    #[test]
    fn what_is_allowed_ambiguous_or_lossy_stays() {
        for (schema, given) in [
            (json!({"type": ["string", "integer"]}), json!("2")),
            (json!({"type": ["string", "null"]}), json!(null)),
            (json!({"type": "string", "nullable": true}), json!(null)),
            (json!({"type": "array"}), json!("[123456789012345678901234567890]")),
            (json!({"type": "string"}), json!("null")),
            (json!({"type": "string"}), json!(7)),
            (json!({"type": "string"}), json!({"a": 1})),
            (json!({"type": "integer"}), json!("007")),
            (json!({"type": "integer"}), json!("2.5")),
            (json!({"type": "integer"}), json!("1,000")),
            (json!({"type": "number"}), json!("123456789012345678901234567890")),
            (json!({"type": "number"}), json!("1e-999")),
            (json!({"type": "boolean"}), json!("yes")),
            (json!({"type": "boolean"}), json!(1)),
            (json!({"type": "array"}), json!("a, b")),
            (json!({"type": "array"}), json!("[1")),
            (json!({"$ref": "#/$defs/loop"}), json!("2")),
            (json!({}), json!("2")),
        ] {
            assert_eq!(coerced(&schema, &given), given, "for {schema}");
        }
    }

    #[test]
    fn the_branch_that_the_call_chooses_decides() {
        let branch = |kind: &str| json!({"properties": {"kind": {"const": kind}, "v": {"type": kind}}, "required": ["v"]});
        let schema = json!({"oneOf": [branch("integer"), branch("string")]});
        for (kind, given, wanted) in [
            ("integer", json!("2"), json!(2)),
            ("string", json!("2"), json!("2")),
            ("string", json!(null), json!(null)),
        ] {
            assert_eq!(coerced(&schema, &json!({"kind": kind, "v": given}))["v"], wanted);
        }
    }
}
