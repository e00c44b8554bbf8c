//! A result's structured content, which many servers also repeat in its text.

use serde_json::Value;

/// Shorter data could be part of any other value.
const BINARY_BYTES_MIN: usize = 64;

/// The structured content of `result` as JSON, unless its content blocks say the same.
pub(super) fn unless_repeated(result: &Value) -> Option<String> {
    let structure = result.get("structuredContent").filter(|structure| !structure.is_null())?;
    let blocks = result["content"].as_array().map_or(&[][..], Vec::as_slice);
    if is_repeated(structure, blocks) {
        return None;
    }
    let binaries =
        blocks.iter().filter_map(|block| block["data"].as_str().or(block["resource"]["blob"].as_str()));
    let binaries = binaries.filter(|data| data.len() >= BINARY_BYTES_MIN).take(super::tool::IMAGES_MAX);
    Some(binaries.fold(structure.to_string(), |json, data| json.replace(data, "…")))
}

fn is_repeated(value: &Value, blocks: &[Value]) -> bool {
    let compact = value.to_string();
    let is_quoted = |block: &Value| block["text"].as_str().is_some_and(|text| text.contains(&compact));
    blocks.iter().any(|block| says(block, value) || value.is_object() && is_quoted(block))
        || match value {
            // The SDKs wrap a value that is no object in one field, and give a list a block for each item.
            Value::Object(fields) if fields.len() == 1 => {
                fields.values().all(|inner| is_repeated(inner, blocks))
            }
            Value::Array(items) if !items.is_empty() && items.len() == blocks.len() => {
                items.iter().zip(blocks).all(|(item, block)| says(block, item))
            }
            _ => false,
        }
}

fn says(block: &Value, value: &Value) -> bool {
    let spells =
        |text: &str| value == text || serde_json::from_str::<Value>(text).is_ok_and(|json| json == *value);
    block == value || block["text"].as_str().is_some_and(spells)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_structure_is_left_out_only_if_the_text_has_all_of_it() {
        for (texts, structure, is_shown) in [
            (&["{\"b\": 2,\n \"a\": 1}"][..], json!({"a": 1, "b": 2}), false),
            (&["Found {\"a\":1,\"b\":2}."], json!({"a": 1, "b": 2}), false),
            (&["plain"], json!({"result": "plain"}), false),
            (&["x", "{\"a\": 1}"], json!({"result": ["x", {"a": 1}]}), false),
            (&["2 rows"], json!({"rows": [1, 2]}), true),
            (&["12 rows"], json!({"next_page": 2}), true),
            (&["{\"a\": 1}"], json!({"a": 1, "b": 2}), true),
            (&[], json!({"rows": []}), true),
        ] {
            let content: Value = texts.iter().map(|text| json!({"type": "text", "text": text})).collect();
            let result = json!({"content": content, "structuredContent": structure});
            assert_eq!(unless_repeated(&result), is_shown.then(|| structure.to_string()), "{texts:?}");
        }
    }
}
