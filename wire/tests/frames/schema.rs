//! The JSON Schema is generated from the frames' types, and shows which choices need a golden frame.

use std::collections::BTreeSet;

use schemars::{JsonSchema, schema_for};
use serde_json::Value;
use turnhost_wire::{HostFrame, WorkerFrame};

use crate::{assert_fresh, golden};

/// A frame of turnhost's wire v2 in the JSON codec. docs/wire.md is normative.
#[derive(JsonSchema)]
#[serde(untagged)]
#[expect(dead_code, reason = "only its schema is used")]
enum Frame {
    Worker(WorkerFrame),
    Host(HostFrame),
}

#[test]
fn the_published_schema_is_fresh() {
    let mut schema = schema_for!(Frame).to_value();
    // The order would otherwise depend on which features of serde_json the build has.
    schema.sort_all_objects();
    assert_fresh("schema.json", &format!("{schema:#}\n"));
}

#[test]
fn every_choice_has_a_golden_frame() {
    for (schema, file) in [(schema_for!(WorkerFrame), golden::WORKER), (schema_for!(HostFrame), golden::HOST)]
    {
        let (mut choices, mut used) = (BTreeSet::new(), BTreeSet::new());
        walk(schema.as_value(), &mut |value| {
            for choice in value["oneOf"].as_array().into_iter().flatten() {
                choices.insert(match &choice["const"] {
                    Value::Null => format!("{}:", choice["required"][0]),
                    name => name.to_string(),
                });
            }
        });
        for golden in golden::read::<Value>(file) {
            walk(&golden.frame, &mut |value| match value {
                Value::Object(only) if only.len() == 1 => {
                    used.extend(only.keys().map(|key| format!("{key:?}:")))
                }
                other => used.extend([other.to_string()]),
            });
        }
        assert!(choices.len() > 20, "the schema has another shape now: {choices:?}");
        assert_eq!(choices.difference(&used).collect::<Vec<_>>(), Vec::<&String>::new());
    }
}

fn walk(value: &Value, visit: &mut impl FnMut(&Value)) {
    visit(value);
    match value {
        Value::Array(items) => items.iter().for_each(|item| walk(item, visit)),
        Value::Object(fields) => fields.values().for_each(|field| walk(field, visit)),
        _ => {}
    }
}
