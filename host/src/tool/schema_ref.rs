//! Follows a JSON Schema's `$ref` within its own document.

use percent_encoding::percent_decode_str;
use serde_json::Value;

/// What `reference`, the value of a `$ref`, points to in `root`. It is a URI's fragment, so it may have percent escapes.
pub(crate) fn ref_target<'a>(reference: &Value, root: &'a Value) -> Option<&'a Value> {
    let pointer = reference.as_str()?.strip_prefix('#')?;
    root.pointer(&percent_decode_str(pointer).decode_utf8_lossy())
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn a_local_reference_is_followed_in_any_spelling() {
        let root = json!({ "$defs": { "List<a b>": 1, "a/b": 2, "é": 3 } });
        let target = |reference: &str| ref_target(&json!(reference), &root).cloned();
        assert_eq!(target("#/$defs/List%3Ca%20b%3E"), Some(json!(1)));
        assert_eq!(target("#/$defs/a~1b"), Some(json!(2)));
        assert_eq!(target("#/%24defs/%C3%A9"), Some(json!(3)));
        assert_eq!(target("#").as_ref(), Some(&root));
        assert_eq!([target("#/$defs/missing"), target("other.json#/$defs/é")], [None, None]);
    }
}
