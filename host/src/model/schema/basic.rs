//! Rewrites a schema with only the keywords that every server knows. What the others said goes into descriptions.

use serde_json::{Map, Value, json};

use super::{REFERENCES_FOLLOWED_MAX, add_to_description};
use crate::{model::draft::list, tool::ref_target};

/// These say nothing that a model needs.
const DROPPED: [&str; 7] = ["$schema", "$id", "$comment", "$defs", "definitions", "title", "nullable"];
/// What stands for a value of any type, since some servers demand one.
const ANY_TYPES: [&str; 4] = ["string", "number", "boolean", "object"];
/// References can chain to make a schema deeper than any parser takes.
const DEPTH_MAX: usize = 16;
/// Each branch gets a copy of what they share, so nested branches multiply.
const PARTS_MAX: usize = 4096;

type Keywords = Map<String, Value>;

pub(super) fn rewrite(schema: &Value) -> Value {
    Rewriter { root: schema, open: Vec::new(), parts: 0 }.rewrite(schema, 0)
}

struct Rewriter<'a> {
    root: &'a Value,
    /// The references that are being expanded. One that comes up again is a cycle.
    open: Vec<Value>,
    parts: usize,
}

impl Rewriter<'_> {
    fn rewrite(&mut self, schema: &Value, depth: usize) -> Value {
        self.parts += 1;
        if depth >= DEPTH_MAX || self.parts > PARTS_MAX {
            return any_value();
        }
        let open = self.open.len();
        let mut keywords = Keywords::new();
        self.merge(schema, &mut keywords);
        let branches = branches(&mut keywords);
        let rewritten = if branches.is_empty() {
            self.single(keywords, depth)
        } else {
            // Vertex allows nothing beside `anyOf`, so each branch gets what they share.
            let room = PARTS_MAX.saturating_sub(self.parts).max(1);
            let branches = branches.iter().take(room).map(|branch| json!({ "allOf": [&keywords, branch] }));
            let mut branches: Vec<_> = branches.map(|branch| self.rewrite(&branch, depth + 1)).collect();
            if branches.len() == 1 { branches.remove(0) } else { json!({ "anyOf": branches }) }
        };
        self.open.truncate(open);
        rewritten
    }

    /// Adds the keywords of `schema`, and of all that it includes with `$ref` and `allOf`.
    fn merge(&mut self, schema: &Value, keywords: &mut Keywords) {
        for (key, value) in schema.as_object().into_iter().flatten() {
            match (key.as_str(), keywords.get_mut(key)) {
                ("$ref" | "allOf", _) => {}
                ("properties", Some(Value::Object(known))) => {
                    known.extend(value.as_object().cloned().unwrap_or_default())
                }
                ("required", Some(Value::Array(known))) => {
                    let new = Vec::from_iter(list(value).iter().filter(|it| !known.contains(it)).cloned());
                    known.extend(new);
                }
                (_, Some(_)) => {}
                (_, None) => drop(keywords.insert(key.clone(), value.clone())),
            }
        }
        let reference = &schema["$ref"];
        if let Some(referred) = ref_target(reference, self.root) {
            self.parts += 1;
            let is_too_much = self.open.len() >= REFERENCES_FOLLOWED_MAX || self.parts > PARTS_MAX;
            if is_too_much || self.open.contains(reference) {
                self.merge(&json!({ "type": referred["type"] }), keywords);
            } else {
                self.open.push(reference.clone());
                self.merge(referred, keywords);
            }
        }
        list(&schema["allOf"]).iter().for_each(|part| self.merge(part, keywords));
    }

    /// A schema that has no branches.
    fn single(&mut self, mut keywords: Keywords, depth: usize) -> Value {
        if let Some(only) = keywords.shift_remove("const") {
            keywords.insert("enum".to_owned(), json!([only]));
        }
        let words = keywords.get("enum").map(list).filter(|values| values.iter().all(Value::is_string));
        let kind = match keywords.get("type").and_then(Value::as_str) {
            Some(kind) => Some(kind.to_owned()),
            None if keywords.contains_key("properties") => Some("object".to_owned()),
            None if keywords.contains_key("items") => Some("array".to_owned()),
            None => words.map(|_| "string".to_owned()),
        };
        let has_words = words.is_some();
        let (mut basic, mut rest) = (Keywords::new(), Keywords::new());
        for (key, value) in keywords {
            let kept = match (key.as_str(), kind.as_deref()) {
                ("description", _) | ("required", Some("object")) => value,
                ("enum", Some("string")) if has_words => value,
                ("items", Some("array")) => self.rewrite(&value, depth + 1),
                ("properties", Some("object")) => (value.as_object().into_iter().flatten())
                    .map(|(name, form)| (name.clone(), self.rewrite(form, depth + 1)))
                    .collect(),
                ("type" | "items" | "properties" | "required", _) => continue,
                ("additionalProperties", _) if value.is_boolean() => continue,
                (key, _) if DROPPED.contains(&key) => continue,
                _ => {
                    rest.insert(key, value);
                    continue;
                }
            };
            basic.insert(key, kept);
        }
        if !rest.is_empty() {
            add_to_description(&mut basic, &format!("It must also match {}.", Value::Object(rest)));
        }
        let Some(kind) = kind else {
            let mut any = any_value();
            basic.into_iter().for_each(|(key, value)| any["anyOf"][0][key] = value);
            return any;
        };
        if kind == "array" {
            basic.entry("items").or_insert_with(any_value);
        }
        basic.insert("type".to_owned(), kind.into());
        Value::Object(basic)
    }
}

fn any_value() -> Value {
    json!({ "anyOf": ANY_TYPES.map(|kind| json!({ "type": kind })) })
}

/// Takes out the forms that a value can have, if there is a choice. `null` is none: the model can leave the value out.
fn branches(keywords: &mut Keywords) -> Vec<Value> {
    let mut branches = match ["anyOf", "oneOf"].into_iter().find_map(|key| keywords.shift_remove(key)) {
        Some(branches) => list(&branches).to_vec(),
        None if keywords.get("type").is_some_and(Value::is_array) => {
            let kinds = keywords.shift_remove("type").unwrap_or_default();
            list(&kinds).iter().filter(|kind| kind.is_string()).map(|kind| json!({ "type": kind })).collect()
        }
        None => Vec::new(),
    };
    branches.retain(|branch| branch["type"] != "null");
    branches
}
