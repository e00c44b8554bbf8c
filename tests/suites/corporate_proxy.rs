//! The gateway behind the operator's proxy: Tinyproxy on loopback, or a stand-in where it must misbehave.

use std::{fs, net::TcpStream, process::Command, sync::Arc};

use base64::{Engine, engine::general_purpose::STANDARD};
use hyper::Response;
use serde_json::json;

use crate::support::*;

const SETTING: &str = "TURNHOST_GATEWAY_PROXY";
const PASSWORD: &str = "open-sesame-42";

struct Tinyproxy {
    port: u16,
    folder: tempfile::TempDir,
    _process: Live,
}

impl Tinyproxy {
    fn start() -> Self {
        let (port, folder) = (postgres::free_port(), tempfile::tempdir().unwrap());
        let settings = format!("Listen 127.0.0.1\nPort {port}\nBasicAuth me {PASSWORD}\nLogFile \"log\"\n");
        fs::write(folder.path().join("settings"), settings).unwrap();
        let mut command =
            Command::new(std::env::var("TEST_TINYPROXY").expect("tests/run sets TEST_TINYPROXY"));
        command.args(["-d", "-c", "settings"]).current_dir(&folder);
        let process = Live::start(command);
        wait_until("Tinyproxy is up", || TcpStream::connect(("127.0.0.1", port)).is_ok());
        Self { port, folder, _process: process }
    }

    fn url(&self, password: &str) -> String {
        format!("http://me:{password}@127.0.0.1:{}", self.port)
    }

    /// The method and target of each request so far.
    fn requests(&self) -> Vec<String> {
        let log = fs::read_to_string(self.folder.path().join("log")).unwrap();
        let request = |line: &str| {
            let request = line.split_once("Request (file descriptor")?.1.split_once("): ")?.1;
            Some(request.split_once(" HTTP/")?.0.to_owned())
        };
        log.lines().filter_map(request).collect()
    }
}

/// A server that answers one request over TLS, as `localhost`. Gives its port and certificate.
fn serve_tls() -> (u16, String) {
    use std::io::{BufRead, BufReader, Write};
    let identity = rcgen::generate_simple_self_signed(["localhost".to_owned()]).unwrap();
    let key = rustls::pki_types::PrivateKeyDer::Pkcs8(identity.signing_key.serialize_der().into());
    #[expect(deprecated, reason = "the features leave only one provider")]
    let config = rustls::ServerConfig::builder().with_no_client_auth();
    let config = Arc::new(config.with_single_cert(vec![identity.cert.der().clone()], key).unwrap());
    let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    std::thread::spawn(move || {
        let connection = rustls::ServerConnection::new(config).unwrap();
        let mut stream = rustls::StreamOwned::new(connection, listener.accept().unwrap().0);
        let head =
            BufReader::new(&mut stream).lines().map(Result::unwrap).take_while(|line| !line.is_empty());
        let body = head.collect::<String>().to_lowercase();
        write!(stream, "HTTP/1.1 200 OK\r\nContent-Length: {}\r\n\r\n{body}", body.len()).unwrap();
        stream.flush().unwrap();
    });
    (port, identity.cert.pem())
}

#[test]
#[ignore = "needs Tinyproxy"]
fn allowed_connections_and_no_others_go_through_the_proxy_that_the_operator_names() {
    let (open, closed) = (Service::answering(200, "hello"), Service::answering(200, "hello"));
    let (address, url) = (open.address.to_string(), open.url("/"));
    let by_name = format!("localhost:{}", closed.address.port());
    for level in LEVELS {
        let proxy = Tinyproxy::start();
        let world = World::new().env("TURNHOST_SANDBOX_LEVEL", level).script([
            calls([
                shell(&format!("curl -sS {url}")),
                shell(&format!("curl -sS --proxytunnel {url}")),
                call("http", json!({ "url": url })),
                shell(&format!("curl -sS --proxytunnel {0}; curl -sS {0}", closed.url("/"))),
                shell(&format!("env > seen; curl -sS http://{by_name}/")),
            ]),
            say("Done."),
        ]);
        let run = |world: &World| {
            let flags = ["--allow-host", &address, "--allow-host", &by_name, "--allow", "http"];
            let outputs = world.run(&flags).exits(0).outputs();
            assert!(outputs[..3].iter().all(|output| output.ends_with("hello")), "{outputs:?}");
            assert_has(&outputs[3], "not an allowed host");
            assert_has(&outputs[4], "resolves to the loopback address");
        };
        let world = world.env("HTTP_PROXY", proxy.url(PASSWORD)).env("HTTPS_PROXY", proxy.url(PASSWORD));
        run(&world);
        let world = world.env(SETTING, proxy.url(PASSWORD)).env("no_proxy", "127.0.0.0/8");
        run(&world);
        assert_eq!(proxy.requests(), [""; 0]);

        let world = world.without("no_proxy").without("NO_PROXY");
        run(&world);
        assert_eq!(
            proxy.requests(),
            [format!("GET {url}"), format!("CONNECT {address}"), format!("GET {url}")]
        );
        assert!(world.read("seen").contains("HTTPS_PROXY") && world.files_with(PASSWORD).is_empty());
    }
    assert_eq!(closed.connections(), 0);
    assert!(open.requests().iter().all(|request| !request.headers().contains_key("proxy-authorization")));
}

#[test]
#[ignore = "needs Tinyproxy"]
fn a_credential_travels_inside_tls_and_the_proxys_login_outside_it() {
    let (proxy, (port, certificate)) = (Tinyproxy::start(), serve_tls());
    let world = behind(&proxy.url(PASSWORD)).env("API_TOKEN", "token-0123456789").config(&format!(
        "[credentials.api]\nfrom_env = 'API_TOKEN'\nurl = 'https://localhost:{port}/'\nheader = 'X-Key: {{}}'"
    ));
    let roots = world.path("roots.pem");
    fs::write(&roots, certificate).unwrap();
    let world = world.env("SSL_CERT_FILE", roots).commands(&["curl -sS $TURNHOST_CREDENTIAL_API_URL/"]);
    let echo = world.run(&["--credential", "api"]).exits(0).outputs().remove(0);
    assert!(echo.contains("x-key: [secret]") && !echo.contains("proxy-authorization"), "{echo}");
    assert_eq!(proxy.requests(), [format!("CONNECT localhost:{port}")]);
}

fn behind(proxy: &str) -> World {
    World::new().env(SETTING, proxy).without("no_proxy").without("NO_PROXY")
}

#[test]
fn a_name_that_only_the_proxy_knows_is_reached_and_the_login_is_never_echoed() {
    // No query can hold so long a label, so the host's lookup fails without asking anyone.
    let name = format!("{}.test", "a".repeat(64));
    let stand_in = Service::start(|request| {
        let status = if request.uri().path() == "/" { 200 } else { 407 };
        Response::builder().status(status).body(format!("{:?}", request.headers()).into()).unwrap()
    });
    let login = STANDARD.encode("me@corp:p@ss/word!");
    let world = behind(&format!("http://me%40corp:p%40ss%2Fword!@{}", stand_in.address)).commands(&[
        &format!("curl -sS http://{name}/"),
        &format!("curl -sS http://{name}/private"),
        &format!("curl -sv --proxytunnel http://{name}/"),
        &format!("curl -sS -X TRACE http://{name}/"),
    ]);
    let flags = ["--allow-host", &format!("{name}:80")];
    let ran = world.run(&flags).exits(0);
    let outputs = ran.outputs();
    assert_has(&outputs[0], "Basic [secret]");
    outputs[1..3].iter().for_each(|output| assert_has(output, "a valid user and password"));
    assert_has(&outputs[3], "TRACE is not sent");
    let asked: Vec<_> = stand_in.requests().iter().map(|request| request.uri().to_string()).collect();
    assert_eq!(asked, [format!("http://{name}/"), format!("http://{name}/private"), format!("{name}:80")]);
    for request in stand_in.requests() {
        assert_eq!(request.headers()["proxy-authorization"], format!("Basic {login}"));
    }
    assert!(!world.cli(&["config"]).exits(0).stdout.contains("word!"));
    assert_has(&world.without(SETTING).run(&flags).exits(0).outputs()[0], "the setting gateway_proxy");
}

#[test]
fn a_page_that_quotes_the_request_brings_no_login_into_the_sandbox() {
    let stand_in = Service::start(|request| {
        let login = request.headers()["proxy-authorization"].to_str().unwrap();
        let page = Response::builder().header("x-request", login);
        let page = match request.uri().path()[1..].parse::<u16>() {
            Ok(status) => page.status(status),
            Err(_) => page.header("content-encoding", "gzip"),
        };
        // As a link that reports the error by mail has it.
        let escaped = login.replace('=', "%3D");
        page.body(format!("{login}, {escaped}, {PASSWORD}.").into()).unwrap()
    });
    let server = Service::answering(200, "hello");
    let fetch = format!(
        "for page in 200 403 503 packed; do curl -si --compressed --raw -r 0-9 {}$page > $page; done",
        server.url("/")
    );
    let world = behind(&format!("http://me:{PASSWORD}@{}", stand_in.address));
    let world = world.commands(&[&fetch]);
    world.run(&["--allow-host", &server.address.to_string()]).exits(0);
    for page in ["200", "403", "503"] {
        assert_has(&world.read(page), "Basic [secret], Basic [secret], [secret].");
    }
    assert_has(&world.read("packed"), "a compressed body");
    let login = STANDARD.encode(format!("me:{PASSWORD}"));
    assert!(
        world.files_with(login.trim_end_matches('=')).is_empty() && world.files_with(PASSWORD).is_empty()
    );
    for request in stand_in.requests() {
        assert!(
            request.headers()["accept-encoding"] == "identity" && !request.headers().contains_key("range")
        );
    }
}

#[test]
fn a_proxy_that_is_misspelt_or_hangs_up_is_named_and_never_gone_around() {
    for bad in
        ["socks5://me:hidden@127.0.0.1:1", "https://me:hidden@127.0.0.1:1", "http://me:1/hidden@127.0.0.1:1"]
    {
        let refused = behind(bad).cli(&["config"]).exits(2).stderr;
        assert!(
            refused.contains(SETTING) && refused.contains("HOST:PORT") && !refused.contains("hidden"),
            "{refused}"
        );
    }
    let rude = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    let (address, server) = (rude.local_addr().unwrap(), Service::answering(200, "hello"));
    std::thread::spawn(move || rude.incoming().take(2).for_each(drop));
    let commands = ["", "-v --proxytunnel"].map(|flag| format!("curl -sS {flag} {}", server.url("/")));
    let world = behind(&format!("http://{address}")).commands(&[&commands[0], &commands[1]]);
    let ran = world.run(&["--allow-host", &server.address.to_string()]).exits(0);
    assert_has(&ran.stderr, "gateway_proxy");
    for output in ran.outputs() {
        assert_has(&output, &format!("through {address} (the setting gateway_proxy) failed"));
    }
    assert_eq!(server.connections(), 0);
}
