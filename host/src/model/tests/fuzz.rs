//! Any bytes give a reply or an error, and the same one wherever they are split.

use std::sync::LazyLock;

use super::*;

#[test]
fn fuzz_streams() {
    static ENDPOINTS: LazyLock<[Endpoint; 3]> =
        LazyLock::new(|| PROVIDERS.map(|name| endpoint(name, "m", "")));
    let usage =
        json!({ "prompt_tokens": 9, "input_tokens": 9, "output_tokens": 2, "cache_read_input_tokens": 1 });
    let call =
        json!({ "index": 0, "id": "a", "function": { "name": "f", "arguments": "{\"a\":\"\\u00e9\"}" } });
    let said = json!({ "content": "é", "reasoning_content": "r", "refusal": null, "tool_calls": [call] });
    let thought = json!({ "type": "thinking", "thinking": "t", "signature": "s" });
    let used = json!({ "type": "tool_use", "id": "a", "name": "f", "input": {} });
    let item = json!({ "type": "function_call", "call_id": "a", "name": "f", "arguments": "{}" });
    let response =
        json!({ "status": "completed", "output": [item, { "type": "reasoning" }], "usage": usage });
    let seeds = [
        sse(&[
            json!({ "choices": [{ "delta": said }] }),
            json!({ "choices": [{ "finish_reason": "length" }], "usage": usage }),
        ]) + "data: [DONE]\r\n\r\n",
        sse(&[
            json!({ "type": "message_start", "message": { "usage": usage } }),
            json!({ "type": "content_block_start", "index": 0, "content_block": thought }),
            json!({ "type": "content_block_start", "index": 1, "content_block": used }),
            json!({ "type": "content_block_delta", "index": 1, "delta": { "type": "input_json_delta", "partial_json": "{}" } }),
            json!({ "type": "message_delta", "delta": { "stop_reason": "tool_use" }, "usage": usage }),
            json!({ "type": "message_stop" }),
        ]),
        sse(&[
            json!({ "type": "response.output_text.delta", "delta": "é" }),
            json!({ "type": "response.output_item.done", "item": item }),
            json!({ "type": "response.completed", "response": response }),
        ]),
        json!({ "choices": [{ "message": said, "finish_reason": "stop" }], "content": [thought, used] }).to_string(),
        ": hi\nevent: error\ndata: {\"error\":{\"code\":400,\"message\":\"maximum context length is 9 \\ud800\"}}\n\n".into(),
    ];
    crate::fuzz::fuzz(seeds.map(Vec::from).into(), |bytes| {
        for endpoint in ENDPOINTS.iter() {
            let [whole, split] = [bytes.len().max(1), 1 + bytes.len() % 7]
                .map(|size| format!("{:?}", decode(endpoint, bytes.chunks(size))));
            assert_eq!(whole, split);
        }
    });
}
