//! The `http` tool.

use futures_util::stream;
use serde_json::{Value, json};
use turnhost_contracts::{SandboxLevel, ToolStatus, limits::RESULT_SHOWN_BYTES_MAX};

use super::*;
use crate::{
    http_client::test_server::{TestServer, answer, streamed},
    sandbox::tests::Scene,
    tool::{ToolOutput, http},
};

async fn call(gateway: &Arc<Gateway>, arguments: Value) -> ToolOutput {
    http::tool(gateway.clone()).call(arguments, &Scene::new(SandboxLevel::Reduced).context).await
}

#[tokio::test]
async fn a_request_gets_its_credential_and_an_idempotency_key() {
    let server = TestServer::start(|_| answer(201, &[("content-type", "text/plain")], TOKEN)).await;
    let (gateway, _) = gateway(&[], &[settings(&server.url("/acme"))]);
    let headers = json!({ "Authorization": "mine", "Host": "b.example", "Content-Length": "1" });
    let output = call(
        &gateway,
        json!({ "url": server.url("/acme/a"), "method": "post", "headers": headers, "body": "hi" }),
    )
    .await;
    assert_eq!(output, ToolOutput::ok("HTTP 201 Created\ncontent-type: text/plain\n\n[secret]"));
    let request = server.requests().remove(0);
    let all = |name| {
        request.headers().get_all(name).iter().map(|value| value.to_str().unwrap()).collect::<String>()
    };
    assert_eq!((all("authorization"), all("host")), (format!("Bearer {TOKEN}"), server.address.to_string()));
    assert_eq!((&*all("idempotency-key"), &request.body()[..]), ("100000000", &b"hi"[..]));
    assert!(gateway.briefing().contains("$TURNHOST_CREDENTIAL_MY_API_URL"));
}

#[tokio::test]
async fn each_redirect_is_a_new_decision_and_never_wins_a_credential() {
    let other = TestServer::start(|_| answer(200, &[], "")).await;
    let away = other.url("/");
    let server = TestServer::start(move |request| match request.uri().path() {
        "/open" => answer(302, &[("location", "/acme/in")], ""),
        "/loop" => answer(307, &[("location", "/loop")], ""),
        _ => answer(302, &[("location", &away)], ""),
    })
    .await;
    let (gateway, _) = gateway(&[&server.address.to_string()], &[settings(&server.url("/acme"))]);
    let output = call(&gateway, json!({ "url": server.url("/open") })).await;
    assert!(output.status == ToolStatus::Error && output.text.contains("`allow_host`"), "{output:?}");
    assert_eq!(
        (seen(&server), other.connections()),
        (vec![("/open".into(), false), ("/acme/in".into(), false)], 0)
    );

    let (wider, _) = super::gateway(&[&other.address.to_string()], &[settings(&server.url("/acme"))]);
    assert_eq!(call(&wider, json!({ "url": server.url("/acme/in") })).await.status, ToolStatus::Ok);
    assert_eq!(seen(&other), [("/".into(), false)]);

    for (method, requests) in [("GET", 6), ("POST", 1)] {
        let output = call(&gateway, json!({ "url": server.url("/loop"), "method": method })).await;
        assert_eq!(output.text.matches("HTTP 307").count(), requests);
    }
}

#[tokio::test]
async fn an_https_credential_never_goes_over_plain_http() {
    let server = TestServer::start(|_| answer(200, &[], "")).await;
    let (gateway, _) = gateway(&[], &[settings(&format!("https://{}", server.address))]);
    assert_eq!(call(&gateway, json!({ "url": server.url("/") })).await.status, ToolStatus::Denied);
    assert_eq!(server.connections(), 0);
}

#[tokio::test]
async fn bad_arguments_and_bodies_are_explained() {
    let server = TestServer::start(|request| match request.uri().path() {
        "/binary" => answer(200, &[], "\0\x01"),
        _ => streamed(stream::repeat("x".repeat(1 << 20))),
    })
    .await;
    let (gateway, _) = gateway(&[&server.address.to_string()], &[]);
    let url = server.url("/");
    for bad in [
        json!({ "url": "file:///a" }),
        json!({ "url": url, "method": "a b" }),
        json!({ "url": url, "headers": { "a": "\n" } }),
    ] {
        assert_eq!(call(&gateway, bad).await.status, ToolStatus::Invalid);
    }
    assert!(call(&gateway, json!({ "url": server.url("/binary") })).await.text.contains("not text"));
    let endless = call(&gateway, json!({ "url": url })).await.text;
    assert!(endless.len() <= RESULT_SHOWN_BYTES_MAX && endless.ends_with("limit of 16 MiB.]"));
}
