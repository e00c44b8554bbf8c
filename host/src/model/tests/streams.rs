//! What real servers send, and the reply that it must give.

use proptest::{prelude::*, test_runner::RngSeed};
use turnhost_contracts::{ErrorCode, Usage};

use super::*;
use crate::model::FailureKind;

const TRANSIENT: FailureKind = FailureKind::Transient { retry_after: None };

fn delta(delta: Value) -> Value {
    json!({ "choices": [{ "delta": delta }] })
}

fn finish(reason: &str) -> Value {
    json!({ "choices": [{ "finish_reason": reason }] })
}

fn piece(id: &str, index: Option<u64>, name: &str, arguments: &str) -> Value {
    delta(
        json!({ "tool_calls": [{ "id": id, "index": index, "function": { "name": name, "arguments": arguments } }] }),
    )
}

#[test]
fn pieces_find_their_call_whatever_the_ids_and_indexes() {
    let (a, b) = (r#"{"a":1}"#, r#"{"b":2}"#);
    let (zero, one) = (Some(0), Some(1));
    for pieces in [
        vec![piece("x", zero, "f", a), piece("y", zero, "f", b)],
        vec![piece("x", None, "f", a), piece("y", None, "f", b)],
        vec![piece("", zero, "f", a), piece("", zero, "f", b)],
        vec![piece("x", zero, "f", a), piece("x", one, "f", b), piece("", Some(2), "", "")],
        vec![piece("x", zero, "f", "{"), piece("y", one, "f", b), piece("", zero, "", &a[1..])],
        vec![piece("x", zero, "f", "{"), piece("x", zero, "f", &a[1..]), piece("y", zero, "f", b)],
        vec![piece("x", zero, "f", "{"), piece("z", zero, "", &a[1..]), piece("y", one, "f", b)],
        vec![
            piece("x", zero, "f", "{}"),
            piece("", zero, "", a),
            piece("y", one, "f", b),
            piece("", one, "", "{}"),
        ],
    ] {
        let body = sse(&pieces) + &sse(&[finish("stop"), finish("stop")]);
        assert_eq!(calls(&read("compat", &body).unwrap()), [("f", a), ("f", b)], "{body}");
    }
}

#[test]
fn arguments_are_never_repaired() {
    let reply = read("compat", &sse(&[piece("x", None, "f", r#"{"a":"cu"#), finish("length")])).unwrap();
    assert_eq!((calls(&reply), reply.truncated), (vec![("f", r#"{"a":"cu"#)], true));
    let reply = read("compat", &sse(&[piece("x", None, "f", ""), finish("tool_calls")])).unwrap();
    assert_eq!((calls(&reply), reply.truncated), (vec![("f", "")], false));
}

#[test]
fn a_reply_is_whole_with_either_ending_and_cut_off_with_neither() {
    let text = sse(&[json!({}), json!({ "choices": [] }), delta(json!({ "content": "hi" }))]);
    for ending in [&sse(&[finish("stop")]), "data: [DONE]\n\n", "data: [DONE]"] {
        assert_eq!(read("compat", &(text.clone() + ending)).unwrap().text, "hi");
    }
    for ending in ["", "data: {\"choices\":[{\"fin", "data: {broken\n\ndata: [DONE]\n\n"] {
        assert_eq!(read("compat", &(text.clone() + ending)).unwrap_err().kind, TRANSIENT);
    }
    PROVIDERS.iter().for_each(|provider| assert_eq!(read(provider, "").unwrap_err().kind, TRANSIENT));
}

#[test]
fn usage_may_follow_the_finish_reason_and_is_unknown_if_it_never_comes() {
    let start = sse(&[delta(json!({ "content": "hi" })), finish("stop")]);
    let usage = |usage| read("compat", &(start.clone() + &sse(&[json!({ "usage": usage })]))).unwrap().usage;
    let counted = usage(
        json!({ "prompt_tokens": 9, "completion_tokens": 2, "prompt_cache_hit_tokens": 4, "cost": 0.5 }),
    );
    assert_eq!(
        json!(counted),
        json!({ "input_tokens": 9, "cached_tokens": 4, "output_tokens": 2, "cost_usd": 0.5 })
    );
    assert_eq!(usage(json!(null)), Usage::default());
    assert_eq!(usage(json!({ "prompt_tokens": 0, "completion_tokens": 0 })), Usage::default());
}

#[test]
fn an_error_inside_a_success_is_an_error() {
    let text = sse(&[delta(json!({ "content": "hi", "error": null }))]);
    for (error, kind) in [
        ("data: {\"error\":\"boom\"}\n\ndata: [DONE]\n\n", TRANSIENT),
        ("event: error\ndata: boom\n\n", TRANSIENT),
        ("data: {\"type\":\"error\",\"error\":{\"type\":\"overloaded_error\"}}\n\n", TRANSIENT),
        ("{\"error\":{\"code\":401,\"message\":\"no\"}}", FailureKind::Fatal(ErrorCode::ProviderAuth)),
        ("error: {\"code\":\"context_length_exceeded\"}\n\n", FailureKind::Overflow { window: None }),
    ] {
        for provider in PROVIDERS {
            assert_eq!(read(provider, error).unwrap_err().kind, kind, "{error}");
            assert_eq!(read(provider, &(text.clone() + error)).unwrap_err().kind, kind, "{error}");
        }
    }
    let failed =
        json!({ "type": "response.failed", "response": { "error": { "code": "insufficient_quota" } } });
    assert_eq!(
        read("openai", &sse(&[failed])).unwrap_err().kind,
        FailureKind::Fatal(ErrorCode::ProviderQuota)
    );
}

#[test]
fn reasoning_text_and_refusals_are_taken_once_in_any_form() {
    let body = sse(&[
        delta(json!({ "reasoning": "a", "reasoning_content": "a" })),
        delta(
            json!({ "content": [{ "type": "thinking", "thinking": [{ "text": "b" }] }, { "type": "text", "text": "c" }] }),
        ),
        delta(json!({ "content": null, "refusal": "d" })),
        finish("stop"),
    ]);
    let reply = read("compat", &body).unwrap();
    assert_eq!((&*reply.reasoning, &*reply.text), ("ab", "cd"));
    let filtered = read("compat", &sse(&[finish("content_filter")])).unwrap_err();
    assert_eq!(filtered.kind, FailureKind::Fatal(ErrorCode::ProviderRefused));
}

#[test]
fn every_form_of_framing_is_read() {
    let body = "\u{feff}data:{\"choices\":\r\ndata: [{\"delta\":{\"content\":\"日本🎉\"}}]}\r\n\r\n: comment\r\r\
        data: ping\n\nid: 1\ndata: {\"choices\":[{\"delta\":{\"content\":\"\\ud83d\\\\ud83d\\ud83c\\udf89\"}}]}\ndata: [DONE]\n";
    assert_eq!(read("compat", body).unwrap().text, "日本🎉\u{fffd}\\ud83d🎉");
}

#[test]
fn answers_that_are_not_streamed_are_read() {
    let call = json!({ "id": "x", "function": { "name": "f", "arguments": { "a": 1 } } });
    let answers = [
        json!({ "choices": [{ "message": { "content": "hi", "tool_calls": [call] } }] }),
        json!({ "content": [{ "type": "text", "text": "hi" }, { "type": "tool_use", "name": "f", "input": { "a": 1 } }] }),
        json!({ "error": null, "output": [
            { "type": "message", "content": [{ "text": "hi" }] },
            { "type": "function_call", "name": "f", "arguments": "{\"a\":1}" },
        ] }),
    ];
    for (provider, answer) in PROVIDERS.into_iter().zip(answers) {
        let reply = read(provider, &format!("\n {answer:#}")).unwrap();
        assert_eq!((&*reply.text, calls(&reply)), ("hi", vec![("f", r#"{"a":1}"#)]));
        for foreign in ["<html>Welcome</html>", "{\"ok\":true}"] {
            assert!(read(provider, foreign).unwrap_err().message.contains("check the address"));
        }
    }
}

#[test]
fn messages_usage_is_the_latest_and_prices_cache_writes() {
    let usage = json!({ "input_tokens": 5, "cache_read_input_tokens": 100, "cache_creation_input_tokens": 20, "output_tokens": 1 });
    let body = sse(&[
        json!({ "type": "message_start", "message": { "usage": usage } }),
        json!({ "type": "content_block_start", "index": 0, "content_block": { "type": "tool_use", "name": "f" } }),
        json!({ "type": "message_delta", "delta": { "stop_reason": "tool_use" }, "usage": { "input_tokens": 10, "output_tokens": 7 } }),
    ]);
    let endpoint =
        endpoint("anthropic", "m", "prices = { input = 2, output = 10, cached = 1, cache_write = 3 }");
    let reply = decode(&endpoint, [body.as_bytes()]).unwrap();
    assert_eq!(calls(&reply), [("f", "")]);
    let expected =
        json!({ "input_tokens": 130, "cached_tokens": 100, "output_tokens": 7, "cost_usd": 0.00025 });
    assert_eq!(json!(reply.usage), expected);
}

#[test]
fn responses_come_from_finished_items_and_a_cut_keeps_what_began() {
    let done = |item| json!({ "type": "response.output_item.done", "item": item });
    let start = sse(&[
        json!({ "type": "response.output_text.delta", "item_id": "1", "delta": "h" }),
        done(json!({ "type": "message", "id": "2", "content": [{ "text": "hi" }] })),
        json!({ "type": "response.output_item.added", "item": { "type": "function_call", "name": "f" } }),
        json!({ "type": "response.function_call_arguments.delta", "delta": "{\"a" }),
    ]);
    let end = [
        done(json!({ "type": "function_call", "name": "f", "arguments": "{\"a\":1}" })),
        json!({ "type": "response.completed", "response": { "output": [] } }),
    ];
    let reply = read("openai", &(start.clone() + &sse(&end))).unwrap();
    assert_eq!((&*reply.text, calls(&reply), reply.truncated), ("hi", vec![("f", "{\"a\":1}")], false));
    let reply = read("openai", &(start.clone() + &sse(&[json!({ "type": "response.incomplete" })]))).unwrap();
    assert_eq!((calls(&reply), reply.truncated), (vec![("f", "{\"a")], true));
    assert_eq!(read("openai", &start).unwrap_err().kind, TRANSIENT);
}

/// JSON made of the words that the decoders look for, in any arrangement.
fn any_event() -> impl Strategy<Value = Value> {
    const WORDS: &str = "type choices delta tool_calls function name arguments index id usage content text item \
        reasoning_details signature message content_block content_block_start content_block_delta tool_use \
        response response.completed response.output_item.done function_call output error input_tokens é";
    let word = || prop::sample::select(WORDS.split(' ').collect::<Vec<_>>());
    let leaf =
        prop_oneof![word().prop_map(Value::from), any::<u64>().prop_map(Value::from), Just(Value::Null)];
    leaf.prop_recursive(5, 200, 16, move |inner| {
        prop_oneof![
            prop::collection::vec(inner.clone(), 0..3).prop_map(Value::from),
            prop::collection::vec((word(), inner), 0..16).prop_map(Value::from_iter),
        ]
    })
}

proptest! {
    #![proptest_config(ProptestConfig { cases: 64, rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn any_events_give_one_result_wherever_they_split(events in prop::collection::vec(any_event(), 0..4)) {
        // `read` compares the splits.
        PROVIDERS.iter().for_each(|provider| drop(read(provider, &(sse(&events) + "data: [DONE]\n\n"))));
    }
}
