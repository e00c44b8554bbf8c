//! The proxy, as curl and git use it.

use std::{
    io::{Seek, Write},
    path::Path,
    process::Command,
};

use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;
use futures_util::stream;
use hyper::Request;
use tokio::{
    io::{AsyncReadExt, AsyncWriteExt},
    net::{TcpListener, TcpStream},
};
use turnhost_contracts::{SandboxLevel, ToolStatus};

use super::*;
use crate::{
    http_client::test_server::{Answer, TestServer, answer, streamed},
    sandbox::{Egress, Listener, tests::Scene},
};

/// Runs `command` in a sandbox that has this gateway. Its own mask does not know the token.
async fn run(gateway: &Arc<Gateway>, command: &str) -> String {
    let scene = Scene::with(SandboxLevel::Full, |spec, _| spec.egress = Some(gateway.clone()));
    let output = scene.shell(&format!("set -e; API=$TURNHOST_CREDENTIAL_MY_API_URL; {command}")).await;
    assert_eq!(output.status, ToolStatus::Ok, "{}", output.text);
    output.text
}

async fn greeter() -> TestServer {
    TestServer::start(|_| answer(200, &[], "hello\n")).await
}

#[tokio::test]
async fn only_allowed_hosts_are_reached_and_each_decision_is_journalled() {
    let (allowed, other) = (greeter().await, greeter().await);
    let (yes, no) = (allowed.address.to_string(), other.address.to_string());
    let (gateway, decisions) = gateway(&[&yes], &[]);
    assert_eq!(
        run(&gateway, &format!("curl -sS {yes}; curl -sS --proxytunnel {yes}")).await,
        "hello\nhello\n"
    );
    let refusals = run(&gateway, &format!("curl -sS {no}; ! curl -si --proxytunnel {no}")).await;
    assert_eq!(refusals.matches(&format!("`allow_host` {no}")).count(), 2, "{refusals}");
    assert_eq!(other.connections(), 0);
    let decisions: Vec<_> =
        decisions.lock().unwrap().iter().map(|made| (made.port, made.refused.is_none())).collect();
    let (yes, no) = ((allowed.address.port(), true), (other.address.port(), false));
    assert_eq!(decisions, [yes, yes, no, no]);
}

#[tokio::test]
async fn a_name_for_loopback_needs_its_address_allowed_too() {
    let server = greeter().await;
    let (name, address) = (format!("localhost:{}", server.address.port()), server.address.to_string());
    let refusal = run(&gateway(&[&name], &[]).0, &format!("curl -sS {name}")).await;
    assert!(refusal.contains("resolves to the loopback address") && server.connections() == 0, "{refusal}");
    assert_eq!(run(&gateway(&[&name, &address], &[]).0, &format!("curl -sS {name}")).await, "hello\n");
}

#[tokio::test]
async fn the_sandboxs_own_servers_bypass_the_proxy() {
    let server = greeter().await;
    for (host, own) in [("a.example".to_owned(), "127.0.0.1"), (server.address.to_string(), "localhost")] {
        let (gateway, decisions) = gateway(&[&host], &[]);
        let command = format!(
            "echo mine > file; python3 -m http.server -b 127.0.0.1 8000 >/dev/null 2>&1 &
             until curl -fs {own}:8000/file; do sleep 0.05; done"
        );
        assert_eq!(run(&gateway, &command).await, "mine\n");
        assert_eq!(*decisions.lock().unwrap(), []);
    }
}

#[tokio::test]
async fn a_credential_is_added_only_within_its_binding() {
    let server = greeter().await;
    let bound = CredentialSettings {
        methods: Some(vec!["get".into(), "PUT".into()]),
        ..settings(&server.url("/acme/"))
    };
    let requests = "curl -sS $API/a?b; curl -sS -X PUT -H 'X-HTTP-Method-Override: DELETE' -d body $API/put
        curl -sS -X DELETE $API/a; curl -sS $API-corp; curl -sS --path-as-is $API/../a; curl -sS $API/..%2Fa";

    let (alone, decisions) = gateway(&[], std::slice::from_ref(&bound));
    assert_eq!(run(&alone, requests).await.matches("The credential my-api covers only").count(), 4);
    assert_eq!(seen(&server), [("/acme/a?b".to_owned(), true), ("/acme/put".to_owned(), true)]);
    let put = server.requests().remove(1);
    assert!(put.body() == "body" && !put.headers().contains_key("x-http-method-override"));
    assert_eq!(decisions.lock().unwrap().iter().filter(|made| made.credential.is_some()).count(), 2);

    run(&gateway(&[&server.address.to_string()], &[bound]).0, requests).await;
    let tokens: Vec<_> = seen(&server).into_iter().skip(2).map(|(_, token)| token).collect();
    assert_eq!(tokens, [true, true, false, false, false, false]);
}

#[tokio::test]
async fn a_credentials_address_cannot_be_guessed() {
    let server = greeter().await;
    let text =
        run(&gateway(&[], &[settings(&server.url("/"))]).0, "curl -sS $HTTP_PROXY/guess/my-api/a").await;
    assert!(text.contains("neither") && server.connections() == 0, "{text}");
}

#[tokio::test]
async fn a_credential_follows_a_redirect_only_within_its_binding() {
    let server = TestServer::start(|request| match request.uri().path() {
        "/acme/first" => answer(302, &[("location", "/acme/second")], ""),
        "/acme/second" => answer(307, &[("location", "../elsewhere")], ""),
        _ => answer(200, &[], "arrived"),
    })
    .await;
    let (gateway, _) = gateway(&[&server.address.to_string()], &[settings(&server.url("/acme"))]);
    assert_eq!(run(&gateway, "curl -sSL $API/first").await, "arrived");
    assert_eq!(seen(&server).into_iter().map(|(_, token)| token).collect::<Vec<_>>(), [true, true, false]);
}

#[tokio::test]
async fn an_echoed_token_never_enters_the_sandbox() {
    let echo = format!("<{TOKEN}> <{}> <{}>", STANDARD.encode(TOKEN), TOKEN.replace('/', "\\/"));
    let server = TestServer::start(move |request| match request.uri().path() {
        "/whole" => answer(200, &[("x-echo", &format!("Bearer {TOKEN}"))], echo.clone()),
        "/split" => streamed(stream::iter(echo.chars().map(String::from).collect::<Vec<_>>())),
        _ => answer(200, &[("content-encoding", "gzip")], "packed"),
    })
    .await;
    let (gateway, _) = gateway(&[], &[settings(&server.url("/"))]);
    let text = run(&gateway, "env; curl -sSi --compressed $API/whole $API/split $API/packed").await;
    assert_eq!(text.matches("<[secret]> <[secret]> <[secret]>").count(), 2, "{text}");
    assert!(
        text.contains("x-echo: [secret]") && text.contains("502") && !text.contains(&TOKEN[7..]),
        "{text}"
    );
    assert!(server.requests().iter().all(|request| request.headers()["accept-encoding"] == "identity"));
}

/// Serves the repositories in `root` through git's own CGI program, to those who have the token.
fn git_backend(root: &Path, request: &Request<Bytes>) -> Answer {
    let header = |name| request.headers().get(name).map_or("", |value| value.to_str().unwrap());
    if header("authorization") != format!("Bearer {TOKEN}") {
        return answer(401, &[], "");
    }
    let mut body = tempfile::tempfile().unwrap();
    body.write_all(request.body()).and_then(|()| body.rewind()).unwrap();
    let variables = [
        ("GIT_PROJECT_ROOT", root.to_str().unwrap()),
        ("GIT_HTTP_EXPORT_ALL", "1"),
        ("REMOTE_USER", "agent"),
        ("REQUEST_METHOD", request.method().as_str()),
        ("PATH_INFO", request.uri().path()),
        ("QUERY_STRING", request.uri().query().unwrap_or_default()),
        ("CONTENT_TYPE", header("content-type")),
        ("HTTP_GIT_PROTOCOL", header("git-protocol")),
    ];
    let output = Command::new("git").arg("http-backend").envs(variables).stdin(body).output().unwrap().stdout;
    let end = memchr::memmem::find(&output, b"\r\n\r\n").unwrap();
    let headers: Vec<_> =
        str::from_utf8(&output[..end]).unwrap().lines().filter_map(|line| line.split_once(": ")).collect();
    answer(200, &headers, output[end + 4..].to_vec())
}

#[tokio::test]
async fn git_pushes_and_clones_with_the_real_url_and_no_token() {
    let root = tempfile::tempdir().unwrap();
    let created = Command::new("git")
        .args(["init", "-q", "--bare", "-b", "main", "repo.git"])
        .current_dir(&root)
        .status();
    assert!(created.unwrap().success());
    let server = TestServer::start(move |request| git_backend(root.path(), request)).await;
    let url = server.url("/repo.git");
    // Above a megabyte, git streams its request in chunks.
    let command = format!(
        "git init -q -b main one; head -c 3000000 /dev/urandom > one/big; git -C one add big; git -C one commit -qm big
         git -C one push -q {url} main; git clone -q {url} two; cmp one/big two/big; git -C two config remote.origin.url"
    );
    assert_eq!(run(&gateway(&[], &[settings(&url)]).0, &command).await.trim(), url);
}

/// Serves `gateway` on this machine's loopback, sends it `request`, and reads the start of the answer.
async fn ask(gateway: &Arc<Gateway>, request: &str) -> (TcpStream, String) {
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let mut client = TcpStream::connect(listener.local_addr().unwrap()).await.unwrap();
    gateway.clone().serve(Listener::Socket(listener));
    _ = client.write_all(request.as_bytes()).await;
    let mut start = Vec::with_capacity(1024);
    _ = client.read_buf(&mut start).await;
    (client, String::from_utf8(start).unwrap())
}

#[tokio::test]
async fn closing_ends_open_tunnels() {
    let server = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let address = server.local_addr().unwrap().to_string();
    let (gateway, _) = gateway(&[&address], &[]);
    let (mut client, start) = ask(&gateway, &format!("CONNECT {address} HTTP/1.1\r\n\r\nearly")).await;
    assert!(start.starts_with("HTTP/1.1 200"), "{start}");
    let (mut far_end, mut early) = (server.accept().await.unwrap().0, [0; 5]);
    far_end.read_exact(&mut early).await.unwrap();
    drop(gateway.close_on_drop());
    assert_eq!(
        (&early, client.read(&mut [0]).await.unwrap(), far_end.read(&mut [0]).await.unwrap()),
        (b"early", 0, 0)
    );
}

#[tokio::test]
async fn nothing_connects_without_a_journal_entry_or_from_a_bad_request() {
    let server = greeter().await;
    let address = server.address.to_string();
    let refusing: Journal = Arc::new(|_| Box::pin(async { false }));
    let unrecorded = Gateway::new(
        vec![address.parse().unwrap()],
        Vec::new(),
        None,
        Mask::default(),
        refusing,
        str::to_owned,
    );
    assert!(
        ask(&unrecorded, &format!("CONNECT {address} HTTP/1.1\r\n\r\n")).await.1.starts_with("HTTP/1.1 403")
    );

    let (gateway, decisions) = gateway(&[&address], &[]);
    let giant = format!("GET http://{address}/ HTTP/1.1\r\nx: {}\r\n\r\n", "y".repeat(200_000));
    for request in [&giant, "CONNECT 127.0.0.1 HTTP/1.1\r\n\r\n", "GET / HTTP/1.1\r\n\r\n", "\0\r\n\r\n"] {
        assert!(!ask(&gateway, request).await.1.contains("200"));
    }
    assert_eq!((server.connections(), decisions.lock().unwrap().len()), (0, 0));
}
