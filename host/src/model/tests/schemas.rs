//! Tools' schemas, as providers are sent them.

use proptest::{prelude::*, test_runner::RngSeed};

use super::*;
use crate::model::{dialect::Dialect, schema};

fn fit(original: &Value) -> Value {
    schema::fit(original, Dialect::default())
}

fn basic(original: &Value) -> Value {
    schema::fit(original, Dialect { has_basic_schemas: true, ..Dialect::default() })
}

#[test]
fn a_plain_schema_is_sent_byte_for_byte() {
    let odd =
        json!({ "type": { "type": "string", "default": null }, "items": { "enum": [{ "type": "array" }] } });
    let schema =
        json!({ "required": ["type"], "properties": odd, "type": "object", "additionalProperties": false });
    assert_eq!(fit(&schema).to_string(), schema.to_string());
}

#[test]
fn branches_at_the_top_become_one_object_that_has_every_argument() {
    let kind = |name| json!({ "const": name });
    let schema = json!({
        "allOf": [{ "$ref": "#/$defs/base" }],
        "oneOf": [
            { "properties": { "kind": kind("a"), "x": {} }, "required": ["kind", "x"] },
            { "properties": { "kind": kind("b"), "y": {} }, "required": ["kind", "y"] },
        ],
        "if": {},
        "then": { "properties": { "z": {} }, "required": ["z"] },
        "$defs": { "base": { "properties": { "id": {} }, "required": ["id"] } },
    });
    let fitted = fit(&schema);
    let properties =
        json!({ "id": {}, "kind": { "anyOf": [kind("a"), kind("b")] }, "x": {}, "y": {}, "z": {} });
    assert_eq!((&fitted["properties"], &fitted["required"]), (&properties, &json!(["id", "kind"])));
    assert_eq!(fitted["description"], "Give kind and x, or kind and y.");
}

#[test]
fn loose_and_older_keywords_are_rewritten_at_any_depth() {
    for (given, sent) in [
        (json!({ "type": ["array", "null"] }), json!({ "type": ["array", "null"], "items": {} })),
        (
            json!({ "anyOf": [{ "type": "array", "items": true }] }),
            json!({ "anyOf": [{ "type": "array", "items": {} }] }),
        ),
        (
            json!({ "items": [{ "type": "array" }] }),
            json!({ "items": { "anyOf": [{ "type": "array", "items": {} }] } }),
        ),
        (
            json!({ "minimum": 0, "exclusiveMinimum": true, "required": true }),
            json!({ "exclusiveMinimum": 0 }),
        ),
    ] {
        assert_eq!(fit(&json!({ "properties": { "a": given } }))["properties"]["a"], sent);
    }
}

#[test]
fn the_basic_form_keeps_each_argument_and_describes_what_it_cannot_say() {
    let children = json!({ "type": "array", "items": { "$ref": "#/$defs/node" } });
    let node = json!({ "type": "object", "title": "Node", "properties": { "children": children } });
    let children = json!({ "type": "array", "items": { "type": "object" } });
    for (given, sent) in [
        (json!({ "const": "a" }), json!({ "type": "string", "enum": ["a"] })),
        (
            json!({ "type": ["integer", "null"], "description": "Size.", "enum": [1, 2] }),
            json!({ "type": "integer", "description": "Size. It must also match {\"enum\":[1,2]}." }),
        ),
        (
            json!({ "description": "Id.", "oneOf": [{ "type": "string" }, { "type": "number" }] }),
            json!({ "anyOf": [{ "type": "string", "description": "Id." }, { "type": "number", "description": "Id." }] }),
        ),
        (
            json!({ "anyOf": [{ "$ref": "#/$defs/node" }, { "type": "null" }] }),
            json!({ "type": "object", "properties": { "children": children } }),
        ),
    ] {
        let schema = json!({ "properties": { "a": given }, "required": ["a"], "$defs": { "node": node } });
        assert_eq!(
            basic(&schema),
            json!({ "type": "object", "properties": { "a": sent }, "required": ["a"] })
        );
    }
}

#[test]
fn branches_that_multiply_stay_bounded() {
    let mut schema = json!({ "type": "string" });
    for _ in 0..40 {
        schema = json!({ "anyOf": [{}, {}, {}, {}], "properties": { "a": schema } });
    }
    assert!(basic(&json!({ "properties": { "a": schema } })).to_string().len() < 1 << 20);
}

fn any_schema() -> impl Strategy<Value = Value> {
    const KEYS: &[&str] =
        &["$ref", "$defs", "anyOf", "allOf", "properties", "items", "required", "type", "then", "a"];
    const WORDS: &[&str] = &["#", "#/anyOf/0", "#/$defs/a", "#/properties/a", "#/then", "array", "a"];
    let leaf =
        prop_oneof![prop::sample::select(WORDS).prop_map(Value::from), Just(Value::Null), Just(json!(true))];
    leaf.prop_recursive(5, 120, 6, |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
            prop::collection::vec((prop::sample::select(KEYS), inner), 0..6).prop_map(Value::from_iter),
        ]
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 512, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn any_json_becomes_a_plain_object_with_its_own_arguments(schema in any_schema()) {
        for fitted in [fit(&schema), basic(&schema)] {
            prop_assert!(fitted["type"] == "object" && ["$ref", "anyOf", "allOf"].iter().all(|key| fitted.get(key).is_none()));
            let names = schema["properties"].as_object().into_iter().flatten().map(|(name, _)| name);
            prop_assert!(names.into_iter().all(|name| fitted["properties"].get(name).is_some()));
        }
    }
}

#[test]
fn references_cannot_make_a_schema_much_larger_or_its_fitting_much_deeper() {
    use crate::model::{dialect::Dialect, schema::fit};

    let spelling = |bits: u32| {
        let letter = |(at, c): (usize, char)| {
            if bits >> at & 1 == 1 { format!("%{:x}", c as u8) } else { c.to_string() }
        };
        json!({ "$ref": format!("#/not/{}", "properties".char_indices().map(letter).collect::<String>()) })
    };
    let many: Vec<_> = (0..1024).map(spelling).collect();
    let wide = json!({ "not": { "properties": { "title": "x".repeat(50_000) } }, "properties": { "a": { "anyOf": many } } });
    let deep = (0..99).fold(json!({ "$ref": "#" }), |inner, _| json!({ "then": inner }));
    for schema in [wide, deep] {
        assert!(fit(&schema, Dialect::default()).to_string().len() <= 2 * schema.to_string().len());
    }
}
