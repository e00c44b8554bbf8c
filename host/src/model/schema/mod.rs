//! Fits a tool's JSON Schema to what every provider takes, and loses no argument.
//!
//! The result may allow more than the original. The host checks a call against the original.

mod basic;

use std::{
    cell::LazyCell,
    collections::{BTreeMap, btree_map::Entry},
};

use serde_json::{Map, Value, json};

use super::{dialect::Dialect, draft::list};
use crate::tool::ref_target;

/// OpenAI or Anthropic refuses each of these at the top level. The first six can hold arguments.
const REFUSED_AT_TOP: [&str; 10] =
    ["$ref", "allOf", "anyOf", "oneOf", "then", "else", "if", "not", "enum", "const"];
/// The keywords whose value is a schema, or a list of them.
const SUBSCHEMAS: [&str; 13] = [
    "additionalItems",
    "additionalProperties",
    "allOf",
    "anyOf",
    "contains",
    "else",
    "if",
    "items",
    "not",
    "oneOf",
    "prefixItems",
    "propertyNames",
    "then",
];
/// The keywords whose value is a table of schemas.
const SUBSCHEMA_TABLES: [&str; 5] =
    ["$defs", "definitions", "dependentSchemas", "patternProperties", "properties"];
/// References can form a cycle, or make a small schema expand to a huge one.
const REFERENCES_FOLLOWED_MAX: usize = 64;
/// Each may be reached through many references, and lead deeper.
const BRANCHES_GATHERED_MAX: usize = 512;
/// The copies of what references point to may be this many times as large as the schema.
const COPIES_RATIO_MAX: usize = 4;
const STRICT_NAME_BYTES_MAX: usize = 64;

pub(super) fn fit(original: &Value, dialect: Dialect) -> Value {
    let mut fitted = original.as_object().cloned().unwrap_or_default();
    let mut arguments = Arguments::default();
    let required = arguments.gather(original, original);
    fitted.insert("type".to_owned(), "object".into());
    let properties = arguments.properties.into_iter().map(|(name, mut forms)| match forms.as_array_mut() {
        Some(only) if only.len() == 1 => (name, only.remove(0)),
        _ => (name, json!({ "anyOf": forms })),
    });
    fitted.insert("properties".to_owned(), properties.collect());
    if !required.is_empty() {
        fitted.insert("required".to_owned(), required.into());
    }
    arguments.choices.iter().for_each(|choice| add_to_description(&mut fitted, choice));
    fitted.retain(|key, _| !REFUSED_AT_TOP.contains(&key.as_str()));
    let mut fitted = Value::Object(fitted);
    let mut change = |schema: &mut Map<String, Value>| {
        repair(schema);
        if dialect.has_strict_names {
            describe_odd_names(schema);
        }
    };
    visit(&mut fitted, &mut change);
    keep_targets(&mut fitted, original, &mut change);
    if dialect.has_basic_schemas { basic::rewrite(&fitted) } else { fitted }
}

/// An output schema whose objects allow no further properties, as Claude demands.
pub(super) fn closed(original: &Value) -> Value {
    let mut closed = original.clone();
    visit(&mut closed, &mut |schema| {
        if schema.get("type").is_some_and(|kind| kind == "object") {
            schema.insert("additionalProperties".to_owned(), false.into());
        }
    });
    closed
}

fn add_to_description(schema: &mut Map<String, Value>, sentence: &str) {
    let described = schema.get("description").and_then(Value::as_str);
    let description = described.map_or(sentence.to_owned(), |described| format!("{described} {sentence}"));
    schema.insert("description".to_owned(), description.into());
}

/// Moves each property with a name such as `$filter` or `ids[]` into the description. The model still gives it by that name.
fn describe_odd_names(schema: &mut Map<String, Value>) {
    let is_odd = |name: &str| {
        !(1..=STRICT_NAME_BYTES_MAX).contains(&name.len())
            || !name.bytes().all(|c| c.is_ascii_alphanumeric() || b"_.-".contains(&c))
    };
    let Some(Value::Object(properties)) = schema.get_mut("properties") else { return };
    let (odd, usual): (Map<_, _>, _) =
        std::mem::take(properties).into_iter().partition(|(name, _)| is_odd(name));
    *properties = usual;
    if !odd.is_empty() {
        schema.shift_remove("additionalProperties");
        add_to_description(schema, &format!("It also has these properties: {}.", Value::Object(odd)));
    }
}

/// The arguments of all branches of a schema.
#[derive(Default)]
struct Arguments {
    /// Each argument, with the list of the forms that it can take.
    properties: Map<String, Value>,
    /// What the branches demanded, in words.
    choices: Vec<String>,
    references_followed: usize,
    branches_gathered: usize,
}

impl Arguments {
    /// Takes the arguments of `schema`, and returns those that it always requires.
    fn gather<'a>(&mut self, schema: &'a Value, root: &'a Value) -> Vec<&'a str> {
        self.branches_gathered += 1;
        if self.branches_gathered > BRANCHES_GATHERED_MAX {
            return Vec::new();
        }
        for (name, form) in schema["properties"].as_object().into_iter().flatten() {
            if let Value::Array(forms) = self.properties.entry(name).or_insert_with(|| json!([]))
                && !forms.contains(form)
            {
                forms.push(form.clone());
            }
        }
        let mut required: Vec<_> = list(&schema["required"]).iter().filter_map(Value::as_str).collect();
        let referred = ref_target(&schema["$ref"], root).filter(|_| {
            self.references_followed += 1;
            self.references_followed <= REFERENCES_FOLLOWED_MAX
        });
        for part in referred.into_iter().chain(list(&schema["allOf"])) {
            required.extend(self.gather(part, root));
        }
        for branches in [list(&schema["anyOf"]), list(&schema["oneOf"])] {
            let demands: Vec<_> = branches.iter().map(|branch| self.gather(branch, root)).collect();
            let is_shared = |name: &&&str| demands.iter().all(|demand| demand.contains(name));
            required.extend(demands.first().into_iter().flatten().filter(is_shared));
            if demands.iter().all(|demand| !demand.is_empty()) && demands.iter().any(|it| *it != demands[0]) {
                let sets: Vec<_> = demands.iter().map(|demand| demand.join(" and ")).collect();
                self.choices.push(format!("Give {}.", sets.join(", or ")));
            }
        }
        for conditional in ["then", "else"].into_iter().filter_map(|key| schema.get(key)) {
            self.gather(conditional, root);
        }
        let mut seen = std::collections::HashSet::new();
        required.retain(|name| seen.insert(*name));
        required
    }
}

/// Calls `change` on `schema` and on each schema in it. Values such as a `default` are no schemas.
fn visit(schema: &mut Value, change: &mut impl FnMut(&mut Map<String, Value>)) {
    match schema {
        Value::Array(schemas) => schemas.iter_mut().for_each(|schema| visit(schema, change)),
        Value::Object(keywords) => {
            change(keywords);
            for (key, value) in keywords {
                if SUBSCHEMAS.contains(&key.as_str()) {
                    visit(value, change);
                } else if let Some(table) =
                    value.as_object_mut().filter(|_| SUBSCHEMA_TABLES.contains(&&**key))
                {
                    table.values_mut().for_each(|schema| visit(schema, change));
                }
            }
        }
        _ => {}
    }
}

/// Rewrites what is loose or of an older draft, which one provider or another refuses.
fn repair(schema: &mut Map<String, Value>) {
    let is_array =
        schema.get("type").is_some_and(|kind| kind == "array" || list(kind).contains(&"array".into()));
    match schema.get_mut("items") {
        Some(tuple) if !list(tuple).is_empty() => *tuple = json!({ "anyOf": tuple.take() }),
        Some(Value::Object(_)) => {}
        Some(loose) => *loose = json!({}),
        None if is_array => drop(schema.insert("items".to_owned(), json!({}))),
        None => {}
    }
    for (exclusive, bound) in [("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")] {
        if schema.get(exclusive) == Some(&Value::Bool(true))
            && let Some(bound) = schema.shift_remove(bound)
        {
            schema.insert(exclusive.to_owned(), bound);
        }
    }
    schema.retain(|key, value| match key.as_str() {
        "required" => value.is_array(),
        "exclusiveMinimum" | "exclusiveMaximum" => value.is_number(),
        "const" | "default" => true,
        _ => !value.is_null(),
    });
    let required = schema.get("required").cloned().unwrap_or_default();
    if let Some(Value::Object(properties)) = schema.get_mut("properties") {
        for name in list(&required).iter().filter_map(Value::as_str) {
            properties.entry(name).or_insert_with(|| json!({}));
        }
        properties.values_mut().filter(|form| **form == true).for_each(|form| *form = json!({}));
    }
}

/// Copies to `$defs` whatever a reference points to and the fitting has moved or removed.
fn keep_targets(fitted: &mut Value, original: &Value, change: &mut impl FnMut(&mut Map<String, Value>)) {
    let mut names = BTreeMap::new();
    let mut copied_bytes = 0;
    let copied_bytes_max = LazyCell::new(|| original.to_string().len() * COPIES_RATIO_MAX);
    loop {
        let (before, mut copies) = (fitted.clone(), Vec::new());
        visit(fitted, &mut |schema| {
            let Some(reference) = schema.get_mut("$ref").filter(|it| ref_target(it, &before).is_none())
            else {
                return;
            };
            let Some(lost) = ref_target(reference, original) else { return };
            let number = names.len();
            // By address, since a pointer has many spellings.
            let name = match names.entry(std::ptr::from_ref(lost)) {
                Entry::Occupied(known) => known.into_mut(),
                Entry::Vacant(_) if number >= REFERENCES_FOLLOWED_MAX || copied_bytes > *copied_bytes_max => {
                    return drop(schema.shift_remove("$ref"));
                }
                Entry::Vacant(new) => {
                    copied_bytes += lost.to_string().len();
                    copies.push((format!("moved_{number}"), lost.clone()));
                    new.insert(format!("#/$defs/moved_{number}"))
                }
            };
            *reference = name.as_str().into();
        });
        if copies.is_empty() {
            return;
        }
        if !fitted["$defs"].is_object() {
            fitted["$defs"] = json!({});
        }
        for (name, mut copy) in copies {
            visit(&mut copy, change);
            fitted["$defs"][name] = copy;
        }
    }
}
