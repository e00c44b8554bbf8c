//! Recorded answers, which come from outside the repository.

use std::{fs, path::PathBuf};

use super::*;

/// The folder has `expected.json`, and the bodies of answers under `chat`, `messages` and `responses`.
#[test]
#[ignore = "needs a folder of recordings in TEST_STREAMS_DIR"]
fn recorded_streams() {
    let folder = PathBuf::from(std::env::var_os("TEST_STREAMS_DIR").expect("set TEST_STREAMS_DIR"));
    let expected: BTreeMap<String, Value> =
        serde_json::from_slice(&fs::read(folder.join("expected.json")).unwrap()).unwrap();
    let mut checked = 0;
    for (api, provider) in ["chat", "messages", "responses"].into_iter().zip(PROVIDERS) {
        let endpoint = endpoint(provider, "m", "");
        for file in fs::read_dir(folder.join(api)).into_iter().flatten().map(Result::unwrap) {
            let name = format!("{api}/{}", file.file_name().display());
            let expected = expected.get(&name).unwrap_or_else(|| panic!("expected.json lacks {name}"));
            let body = fs::read(file.path()).unwrap();
            let expected = &with_billed_reasoning(&name, expected);
            for size in (1..=17).chain([61, 127, 509, 1400, 4096, body.len()]) {
                let reply =
                    decode(&endpoint, body.chunks(size)).unwrap_or_else(|error| panic!("{name}: {error}"));
                assert_eq!(&outline(&reply), expected, "{name} in chunks of {size}");
            }
            checked += 1;
        }
    }
    assert!(checked > 0 && checked == expected.len(), "found {checked} of {} recordings", expected.len());
}

/// `expected.json` has `completion_tokens`, from which xAI leaves reasoning out. The cost in that recording is of all 222.
fn with_billed_reasoning(name: &str, expected: &Value) -> Value {
    let mut expected = expected.clone();
    if name == "chat/xai-tool-call.sse" {
        expected["usage"]["output_tokens"] = 222.into();
    }
    expected
}

fn outline(reply: &ModelReply) -> Value {
    let calls = calls(reply).into_iter().map(|(tool, arguments)| {
        let arguments = if arguments.trim().is_empty() { "{}" } else { arguments };
        json!({ "tool": tool, "arguments": serde_json::from_str::<Value>(arguments).unwrap() })
    });
    let usage =
        json!({ "input_tokens": reply.usage.input_tokens, "output_tokens": reply.usage.output_tokens });
    json!({ "text": reply.text, "calls": calls.collect::<Value>(), "usage": usage })
}
