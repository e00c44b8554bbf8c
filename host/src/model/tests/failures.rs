//! Attempts against real servers that refuse, stall or flood.

use std::time::{Duration, SystemTime};

use futures_util::{StreamExt, stream};
use turnhost_contracts::ErrorCode::{LimitExceeded, ProviderAuth, ProviderQuota, ProviderRefused};

use super::*;
use crate::{
    http_client::test_server::{Answer, TestServer, answer, streamed},
    model::FailureKind::{self, Fatal, Overflow},
};

const HI: &str = "data: {\"choices\":[{\"delta\":{\"content\":\"hi\"}}]}\n\n";

async fn attempt(
    table: &str,
    answer: impl Fn() -> Answer + Send + Sync + 'static,
) -> Result<ModelReply, ModelError> {
    let server = TestServer::start(move |_| answer()).await;
    Conversation::new("Go.").ask(&*model_at("compat", &server.url("/v1"), table)).await
}

fn retry(milliseconds: Option<u64>) -> FailureKind {
    FailureKind::Transient { retry_after: milliseconds.map(Duration::from_millis) }
}

#[tokio::test]
async fn errors_are_sorted_by_what_can_mend_them() {
    let window = |tokens| Overflow { window: Some(tokens) };
    for (status, error, kind) in [
        (408, json!(null), retry(None)),
        (409, json!(null), retry(None)),
        (529, json!({ "type": "overloaded_error" }), retry(None)),
        (
            429,
            json!({ "message": "You exceeded your current quota", "status": "RESOURCE_EXHAUSTED" }),
            retry(None),
        ),
        (429, json!({ "code": "insufficient_quota" }), Fatal(ProviderQuota)),
        (400, json!({ "message": "Your credit balance is too low" }), Fatal(ProviderQuota)),
        (400, json!("You have reached your specified workspace API usage limits."), Fatal(ProviderQuota)),
        (429, json!("Quota exceeded.\nPlease retry in 55.5s."), retry(Some(55_500))),
        (429, json!("Please try again in 1m2.5s. Or upgrade."), retry(Some(62_500))),
        (429, json!("Please try again in 20ms"), retry(Some(20))),
        (503, json!("Try again in a moment."), retry(None)),
        (429, json!("messages.1.content.0: Invalid `signature` in `thinking` block"), FailureKind::Reasoning),
        (
            400,
            json!("the prompt is longer than the context length currently available"),
            Overflow { window: None },
        ),
        (400, json!("invalid params, context window exceeds limit"), Overflow { window: None }),
        (400, json!("Range of input length should be [1, 30720]"), Overflow { window: None }),
        (429, json!("On tokens per minute (TPM): Limit 6000, Used 5000, Requested 1500."), retry(None)),
        (
            413,
            json!("Request too large on tokens per minute (TPM): Limit 6000, Requested 6001"),
            window(6000),
        ),
        (429, json!("Quota exceeded for metric: requests, limit: 0, model: m"), Fatal(ProviderQuota)),
        (400, json!("API key expired. Please renew the API key."), Fatal(ProviderAuth)),
        (403, json!("Your input was flagged"), Fatal(ProviderRefused)),
        (404, json!("The model gpt-image-9 does not exist"), Fatal(ProviderRefused)),
        (500, json!("Jinja Exception: roles must alternate"), Fatal(ProviderRefused)),
        (500, json!("The image service is down"), retry(None)),
        (503, json!("This is not supported while the model loads"), retry(None)),
        (400, json!("Corrupted thought signature."), FailureKind::Reasoning),
        (401, json!("no"), Fatal(ProviderAuth)),
        (404, json!({ "code": null }), Fatal(ProviderRefused)),
        (400, json!({ "code": "context_length_exceeded" }), Overflow { window: None }),
        (400, json!({ "message": "prompt is too long: 9 tokens > 8 maximum" }), window(8)),
        (400, json!({ "code": 400, "type": "exceed_context_size_error", "n_ctx": 4096 }), window(4096)),
        (500, json!({ "code": null, "message": "The maximum context length is 8,192 tokens" }), window(8192)),
    ] {
        let body = json!({ "error": error }).to_string();
        assert_eq!(
            attempt("", move || answer(status, &[], body.clone())).await.unwrap_err().kind,
            kind,
            "{error}"
        );
    }
}

#[test]
fn a_stream_may_give_its_error_in_a_vendors_own_place() {
    let groq = json!({ "choices": [{ "finish_reason": "stop" }], "x_groq": { "error": "over capacity" } });
    let full = json!({ "choices": [{ "finish_reason": "model_context_window_exceeded" }] });
    for (event, kind) in [(groq, retry(None)), (full, Overflow { window: None })] {
        assert_eq!(read("groq", &(HI.to_owned() + &sse(&[event]))).unwrap_err().kind, kind);
    }
}

#[tokio::test]
async fn the_providers_word_on_retrying_is_obeyed() {
    for (status, headers, kind) in [
        (429, &[("retry-after", "3"), ("retry-after-ms", "250")][..], retry(Some(250))),
        (429, &[("retry-after", "1.5")], retry(Some(1500))),
        (429, &[("retry-after", "1e99")], retry(Some(24 * 3_600_000))),
        (429, &[("retry-after", "-1"), ("retry-after-ms", "NaN")], retry(None)),
        (400, &[("x-should-retry", "true")], retry(None)),
        (500, &[("x-should-retry", "false")], Fatal(turnhost_contracts::ErrorCode::ProviderUnavailable)),
    ] {
        assert_eq!(
            attempt("", move || answer(status, headers, "")).await.unwrap_err().kind,
            kind,
            "{headers:?}"
        );
    }
    let date = httpdate::fmt_http_date(SystemTime::now() + Duration::from_secs(7200));
    let kind = attempt("", move || answer(503, &[("retry-after", &date)], "")).await.unwrap_err().kind;
    assert!(matches!(kind, FailureKind::Transient { retry_after: Some(wait) } if wait.as_secs() > 3600));
}

#[tokio::test]
async fn an_error_is_short_and_names_the_keys_source_but_no_secret() {
    let server = TestServer::start(|_| answer(401, &[], format!("bad {KEY}\x1b\n").repeat(9999))).await;
    let model = model_at("compat", &format!("http://me:hunter2@{}/v1?key=abc", server.address), "");
    let message = Conversation::new("Go.").ask(&*model).await.unwrap_err().message;
    assert!(
        message.len() < 1000 && message.contains("401") && message.contains("TURNHOST_API_KEY"),
        "{message}"
    );
    assert!(!["sk-", "hunter2", "abc", "\x1b"].iter().any(|part| message.contains(part)), "{message}");
}

#[tokio::test]
async fn a_redirect_is_not_followed() {
    let other = TestServer::start(|_| answer(200, &[], "")).await;
    let target = other.url("/v1");
    let error = attempt("", move || answer(307, &[("location", &target)], "")).await.unwrap_err();
    assert_eq!((error.kind, other.connections()), (Fatal(ProviderRefused), 0));
    assert!(error.message.contains(&other.url("/v1")), "{error}");
}

#[tokio::test]
async fn a_reset_is_retried_and_an_untrusted_certificate_is_not() {
    let issued = rcgen::generate_simple_self_signed(["127.0.0.1".to_owned()]).unwrap();
    let key = rustls::pki_types::PrivateKeyDer::Pkcs8(issued.signing_key.serialize_der().into());
    let config = rustls::ServerConfig::builder_with_provider(crate::http_client::cryptography());
    let config = config.with_safe_default_protocol_versions().unwrap().with_no_client_auth();
    let config = Arc::new(config.with_single_cert(vec![issued.cert.der().clone()], key).unwrap());
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let model = model_at("compat", &format!("https://{}/v1", listener.local_addr().unwrap()), "");
    std::thread::spawn(move || {
        drop(listener.accept());
        rustls::ServerConnection::new(config).unwrap().complete_io(&mut listener.accept().unwrap().0)
    });
    assert_eq!(Conversation::new("Go.").ask(&*model).await.unwrap_err().kind, retry(None));
    let error = Conversation::new("Go.").ask(&*model).await.unwrap_err();
    assert_eq!(error.kind, Fatal(ProviderRefused));
    assert!(error.message.contains("certificate") && error.message.contains("SSL_CERT_FILE"), "{error}");
}

#[tokio::test]
async fn pings_are_not_progress() {
    let pings = || stream::repeat(": ping\n\ndata: {\"choices\":[{\"delta\":{}}]}\n\n".to_owned());
    let error = attempt("first_token_timeout = 0.1", move || streamed(pings())).await.unwrap_err();
    assert!(error.kind == retry(None) && error.message.contains("first_token_timeout"), "{error}");
    let stalled = move || streamed(stream::iter([HI.to_owned()]).chain(pings()));
    let error = attempt("progress_timeout = '100ms'", stalled).await.unwrap_err();
    assert!(error.kind == retry(None) && error.message.contains("progress_timeout"), "{error}");
}

#[tokio::test]
async fn a_slow_first_token_is_no_stall_and_a_finished_reply_needs_no_close() {
    let late = || {
        let reply = tokio::time::sleep(Duration::from_millis(200));
        let reply = stream::once(reply).map(|()| format!("{HI}data: [DONE]\n\n"));
        streamed(stream::iter([": ping\n\n".to_owned()]).chain(reply).chain(stream::pending()))
    };
    assert_eq!(attempt("progress_timeout = '20ms'", late).await.unwrap().text, "hi");
}

#[tokio::test]
async fn hidden_thinking_waits_for_a_first_token() {
    let start = sse(&[json!({ "type": "content_block_start", "content_block": { "type": "thinking" } })]);
    let server =
        TestServer::start(move |_| streamed(stream::iter([start.clone()]).chain(stream::pending()))).await;
    let model =
        model_at("anthropic", &server.url("/v1"), "first_token_timeout = 0.2\nprogress_timeout = 0.01");
    assert!(Conversation::new("Go.").ask(&*model).await.unwrap_err().message.contains("first_token_timeout"));
}

#[tokio::test]
async fn endless_answers_stop_at_the_size_limit() {
    let block = "x".repeat(256 * 1024);
    for (start, repeated) in [("", HI.replace("hi", &block)), ("data: ", block.clone()), ("{", block)] {
        let endless =
            move || streamed(stream::iter([start.to_owned()]).chain(stream::repeat(repeated.clone())));
        assert_eq!(attempt("", endless).await.unwrap_err().kind, Fatal(LimitExceeded));
    }
}

#[tokio::test]
async fn steps_share_a_connection_and_deltas_are_passed_on() {
    let server = TestServer::start(|_| answer(200, &[], format!("{HI}{HI}data: [DONE]\n\n"))).await;
    let model = model_at("compat", &server.url("/v1/"), "");
    let (mut conversation, mut deltas) = (Conversation::new("Go."), 0);
    for _ in 0..3 {
        model.complete(conversation.request(), &mut |_| deltas += 1).await.unwrap();
    }
    assert_eq!((server.connections(), deltas), (1, 6));
    assert_eq!(server.requests()[0].uri(), "/v1/chat/completions");
}
