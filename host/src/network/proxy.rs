//! What commands connect to: an HTTP proxy, which also serves the addresses that stand for credentials' URLs
//! and for an agent program's model.

use std::{
    convert::Infallible,
    io,
    net::{Ipv4Addr, SocketAddr},
    sync::Arc,
    time::Duration,
};

use bytes::Bytes;
use futures_util::{FutureExt, TryStreamExt, future::BoxFuture};
use http_body_util::{BodyExt, Full, StreamBody, combinators::UnsyncBoxBody};
use hyper::{
    Method, Request, Response, StatusCode,
    body::{Body, Frame, Incoming},
    ext::ReasonPhrase,
    header::{CONTENT_TYPE, HeaderValue, LOCATION},
    server::conn::http1,
    service::service_fn,
};
use hyper_util::rt::{TokioIo, TokioTimer};
use tokio::{
    io::{AsyncRead, AsyncWrite},
    net::{TcpListener, TcpStream},
    sync::{OwnedSemaphorePermit, Semaphore},
};
use tokio_util::either::Either;
use tracing::Instrument;
use url::Url;

use super::{
    Chunks, Credential, Gateway, GatewayError, Outgoing, gateway::Route, model_address, pattern::Target,
};
use crate::{
    http_client,
    sandbox::{Egress, JAVA_OPTIONS, Listener},
};

/// Further connections wait. Each costs the host two descriptors.
const CONNECTIONS_MAX: usize = 128;
const HEAD_BYTES_MAX: usize = 64 * 1024;
const HEAD_TIMEOUT: Duration = Duration::from_secs(30);
/// For each of a name's addresses.
const CONNECT_TIMEOUT: Duration = Duration::from_secs(10);
const ACCEPT_PAUSE: Duration = Duration::from_millis(100);
const LOOPBACK_NAMES: [&str; 4] = ["localhost", "127.0.0.1", "[::1]", "0.0.0.0"];

type ProxyResponse = Response<UnsyncBoxBody<Bytes, io::Error>>;

struct Proxy {
    gateway: Arc<Gateway>,
    address: SocketAddr,
    /// A random prefix for the paths of credentials' addresses. Without a sandbox, other users can reach the listener too.
    path_token: String,
}

impl Egress for Gateway {
    fn serve(self: Arc<Self>, listener: Listener) -> Vec<(String, String)> {
        let start = || {
            let mut path_token = [0; 12];
            getrandom::fill(&mut path_token).map_err(|error| io::Error::other(error.to_string()))?;
            let address = match &listener {
                Listener::Socket(socket) => socket.local_addr()?,
                Listener::Relayed { port, .. } => (Ipv4Addr::LOCALHOST, *port).into(),
            };
            let proxy = Arc::new(Proxy { gateway: self, address, path_token: hex::encode(path_token) });
            match listener {
                Listener::Socket(socket) => {
                    socket.set_nonblocking(true)?;
                    let socket = Arc::new(TcpListener::from_std(socket)?);
                    proxy.spawn(proxy.clone().serve_each(move || accept(socket.clone()).map(Some).boxed()));
                }
                Listener::Relayed { accept, .. } => proxy.spawn(proxy.clone().serve_each(accept)),
            }
            Ok(proxy.variables())
        };
        start().unwrap_or_else(|error: io::Error| {
            tracing::warn!(%error, "the proxy cannot start, so commands have no network");
            Vec::new()
        })
    }
}

impl Proxy {
    fn variables(&self) -> Vec<(String, String)> {
        // NO_PROXY cannot except one port. So a name that is allowed on the host's loopback goes to the proxy,
        // and the other names still lead to the sandbox's own.
        let is_allowed =
            |name| self.gateway.hosts.iter().any(|pattern| pattern.target.host.to_string() == name);
        let direct = LOOPBACK_NAMES.into_iter().filter(|name| !is_allowed(*name));
        let direct = direct.map(|name| name.trim_matches(['[', ']'])).collect::<Vec<_>>().join(",");
        let proxy = format!("http://{}", self.address);

        let mut variables = vec![("NODE_USE_ENV_PROXY".to_owned(), "1".to_owned())];
        for (name, value) in [("HTTP_PROXY", &proxy), ("HTTPS_PROXY", &proxy), ("NO_PROXY", &direct)] {
            variables.extend([(name.to_owned(), value.clone()), (name.to_ascii_lowercase(), value.clone())]);
        }
        variables.push((JAVA_OPTIONS.to_owned(), self.java_options(&direct)));
        if self.gateway.model_address.get().is_some() {
            variables.extend(model_address::variables(&self.root(model_address::SEGMENT)));
        }
        let mut git_settings = Vec::new();
        for credential in &self.gateway.credentials {
            let root = self.root(&credential.name);
            variables.push((credential.variable(), format!("{root}{}", credential.prefix())));
            let setting =
                [format!("url.{root}{}.insteadOf", credential.url.path()), credential.url.to_string()];
            git_settings.push(setting.map(|word| format!("'{}'", word.replace('\'', r"'\''"))).join("="));
        }
        // Git reads this as well as GIT_CONFIG_COUNT and GIT_CONFIG_KEY_n, so the user can still set those.
        if !git_settings.is_empty() {
            variables.push(("GIT_CONFIG_PARAMETERS".to_owned(), git_settings.join(" ")));
        }
        variables
    }

    /// Java ignores the usual variables, and newer versions of Maven must be told to heed Java's settings.
    fn java_options(&self, direct: &str) -> String {
        let (host, port) = (self.address.ip(), self.address.port());
        let [http, https] = ["http", "https"]
            .map(|scheme| format!("-D{scheme}.proxyHost={host} -D{scheme}.proxyPort={port}"));
        // To any other value than none, Java adds all loopback names itself.
        let direct = if direct.split(',').count() == LOOPBACK_NAMES.len() { "localhost" } else { "" };
        format!(
            "{http} {https} -Dhttp.nonProxyHosts={direct} -Daether.connector.http.useSystemProperties=true \
             -Daether.transport.apache.useSystemProperties=true"
        )
    }

    /// The address that stands for the origin of the URL of the credential of this name, or for the model.
    fn root(&self, name: &str) -> String {
        format!("http://{}/{}/{name}", self.address, self.path_token)
    }

    fn spawn(&self, task: impl Future<Output = ()> + Send + 'static) {
        tokio::spawn(self.gateway.closed.clone().run_until_cancelled_owned(task).in_current_span());
    }

    /// Serves connections until `accept` has no more.
    async fn serve_each<C: AsyncRead + AsyncWrite + Send + Unpin + 'static>(
        self: Arc<Self>,
        accept: impl Fn() -> BoxFuture<'static, Option<C>>,
    ) {
        let permits = Arc::new(Semaphore::new(CONNECTIONS_MAX));
        while let Ok(permit) = permits.clone().acquire_owned().await {
            let Some(stream) = accept().await else { return };
            self.spawn(self.clone().serve_connection(stream, Arc::new(permit)));
        }
    }

    async fn serve_connection(
        self: Arc<Self>,
        stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
        permit: Arc<OwnedSemaphorePermit>,
    ) {
        let service = service_fn(|request: Request<Incoming>| async {
            let response = match *request.method() {
                Method::CONNECT => self.tunnel(request, permit.clone()).await,
                _ => self.forward(request).await,
            };
            Ok::<_, Infallible>(response.unwrap_or_else(error_response))
        });
        let mut server = http1::Builder::new();
        server.timer(TokioTimer::new()).header_read_timeout(HEAD_TIMEOUT).max_buf_size(HEAD_BYTES_MAX);
        if let Err(error) = server.serve_connection(TokioIo::new(stream), service).with_upgrades().await {
            tracing::debug!(%error, "a connection to the proxy broke");
        }
    }

    async fn tunnel(
        &self,
        request: Request<Incoming>,
        permit: Arc<OwnedSemaphorePermit>,
    ) -> Result<ProxyResponse, GatewayError> {
        let target = request.uri().authority().and_then(|to| Target::new(to.host(), to.port_u16()?));
        let target =
            target.ok_or_else(|| GatewayError::Refused("CONNECT needs a valid host and port".to_owned()))?;
        let route = self.gateway.admit(&target, None).await?;
        let connected = match &route {
            Route::Direct(addresses) => connect(addresses).await.map(Either::Left),
            Route::Through(proxy) => proxy.tunnel(&target).await.map(Either::Right),
        };
        let mut server = connected.map_err(|error| route.failure("the connection", &target, error))?;
        self.spawn(async move {
            if let Ok(client) = hyper::upgrade::on(request).await {
                _ = tokio::io::copy_bidirectional(&mut TokioIo::new(client), &mut server).await;
            }
            drop(permit);
        });
        Ok(ProxyResponse::default())
    }

    async fn forward(&self, request: Request<Incoming>) -> Result<ProxyResponse, GatewayError> {
        if let Some((model_address::SEGMENT, path)) = self.beneath_root(request.uri())
            && let Some(answer) = self.gateway.model_address.get()
        {
            return Ok(streamed(answer(path.to_owned(), request).await));
        }
        let (head, body) = request.into_parts();
        let (url, credential) = self.destination(&head.uri).ok_or_else(|| {
            GatewayError::Refused(
                "this is neither a proxy request nor the address of a credential".to_owned(),
            )
        })?;
        let body = (!body.is_end_stream()).then(|| reqwest::Body::wrap(body));
        let outgoing =
            Outgoing { method: head.method, url: url.clone(), headers: head.headers, body, credential };
        let mut response = self.gateway.send(outgoing).await?;
        if let Some(credential) = credential
            && let Some(location) = response.headers_mut().get_mut(LOCATION)
            && let Some(rewritten) = self.rewrite_redirect(location, &url, credential)
        {
            *location = rewritten;
        }
        Ok(streamed(response))
    }

    /// The real URL that a request is for, and the credential whose address it came to.
    fn destination(&self, uri: &hyper::Uri) -> Option<(Url, Option<&Credential>)> {
        if self.is_for_another_host(uri) {
            return Some((http_client::parse_url(&uri.to_string()).ok()?, None));
        }
        let (name, path) = self.beneath_root(uri)?;
        let credential = self.gateway.credentials.iter().find(|credential| credential.name == name)?;
        let mut url = credential.url.clone();
        url.set_path(path);
        url.set_query(uri.query());
        Some((url, Some(credential)))
    }

    fn is_for_another_host(&self, uri: &hyper::Uri) -> bool {
        uri.authority().is_some_and(|authority| *authority != *self.address.to_string())
    }

    /// The name of the [`Proxy::root`] that a request came to, and the rest of its path.
    fn beneath_root<'a>(&self, uri: &'a hyper::Uri) -> Option<(&'a str, &'a str)> {
        let (path_token, rest) = uri.path().strip_prefix('/')?.split_once('/')?;
        let is_own = path_token == self.path_token && !self.is_for_another_host(uri);
        is_own.then(|| rest.split_at(rest.find('/').unwrap_or(rest.len())))
    }

    /// A redirect within the binding leads back here. Any other leads to its real URL, with no credential.
    fn rewrite_redirect(
        &self,
        location: &HeaderValue,
        from: &Url,
        credential: &Credential,
    ) -> Option<HeaderValue> {
        let to = from.join(std::str::from_utf8(location.as_bytes()).ok()?).ok()?;
        if !credential.covers(&to) {
            return to.as_str().parse().ok();
        }
        format!("{}{}", self.root(&credential.name), &to[url::Position::BeforePath..]).parse().ok()
    }
}

fn streamed(response: Response<Chunks>) -> ProxyResponse {
    response.map(|chunks| StreamBody::new(chunks.map_ok(Frame::data)).boxed_unsync())
}

async fn accept(listener: Arc<TcpListener>) -> TcpStream {
    loop {
        match listener.accept().await {
            Ok((stream, _)) => {
                _ = stream.set_nodelay(true);
                return stream;
            }
            // The host is out of descriptors, or the client has already left.
            Err(_) => tokio::time::sleep(ACCEPT_PAUSE).await,
        }
    }
}

async fn connect(addresses: &[SocketAddr]) -> io::Result<TcpStream> {
    let mut failure = io::ErrorKind::AddrNotAvailable.into();
    for address in addresses {
        match tokio::time::timeout(CONNECT_TIMEOUT, TcpStream::connect(address)).await {
            Ok(Ok(stream)) => return stream.set_nodelay(true).map(|()| stream),
            Ok(Err(error)) => failure = error,
            Err(elapsed) => failure = elapsed.into(),
        }
    }
    Err(failure)
}

fn error_response(failure: GatewayError) -> ProxyResponse {
    let text = format!("turnhost: {failure}");
    let mut response =
        Response::new(Full::from(format!("{text}\n")).map_err(|never| match never {}).boxed_unsync());
    *response.status_mut() = match failure {
        GatewayError::Refused(_) => StatusCode::FORBIDDEN,
        GatewayError::Failed(_) => StatusCode::BAD_GATEWAY,
    };
    // Git shows a body only if it is plain text, and no client shows the body of a refused CONNECT.
    response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain"));
    if let Ok(reason) = ReasonPhrase::try_from(text) {
        response.extensions_mut().insert(reason);
    }
    response
}

#[cfg(test)]
mod tests {
    use super::*;

    /// However a request spells its target, it gets a credential or a tunnel only where that was granted.
    #[test]
    fn fuzz_proxy() {
        static PROXY: std::sync::LazyLock<Proxy> = std::sync::LazyLock::new(|| {
            let credentials = [crate::network::tests::settings("https://api.example/repos/acme/")];
            let (gateway, _) =
                crate::network::tests::gateway(&["*.docs.example", "one.example:8080"], &credentials);
            Proxy { gateway, address: ([127, 0, 0, 1], 1).into(), path_token: "pass".to_owned() }
        });
        let seeds = [
            "/pass/my-api/repos/acme/a/%2e%2e/b%252f..;?c=d",
            "http://127.0.0.1:1/pass/my-api/repos/acme/a",
            "http://user@one.example:8080/a#b",
            "A.docs.example.:443",
            "[::ffff:7f00:1]:443",
        ];
        crate::fuzz::fuzz(seeds.map(Vec::from).into(), |bytes| {
            let credential = &PROXY.gateway.credentials[0];
            let check_binding = |url: &Url| {
                let path = percent_encoding::percent_decode_str(url.path()).decode_utf8_lossy() + "/";
                let is_inside = path.starts_with("/repos/acme/") && !path.replace('\\', "/").contains("/../");
                let host = url.host_str().map(|host| host.trim_end_matches('.'));
                let is_bound = (url.scheme(), host, url.port()) == ("https", Some("api.example"), None);
                assert!(!credential.covers(url) || is_inside && is_bound, "{url}");
            };
            if let Ok(location) = HeaderValue::from_bytes(bytes)
                && let Some(rewritten) = PROXY.rewrite_redirect(&location, &credential.url, credential)
                && let Ok(uri) = hyper::Uri::try_from(rewritten.as_bytes())
            {
                PROXY.destination(&uri).iter().for_each(|(url, _)| check_binding(url));
            }
            let Ok(uri) = hyper::Uri::try_from(bytes) else { return };
            let url = PROXY.destination(&uri).map(|(url, _)| url).inspect(check_binding);
            let tunnel = uri.authority().and_then(|to| Target::new(to.host(), to.port_u16()?));
            for target in tunnel.into_iter().chain(url.as_ref().and_then(Target::of)) {
                let (name, hosts) = (target.to_string(), &PROXY.gateway.hosts);
                let is_granted = name.ends_with(".docs.example") || name == "one.example:8080";
                assert_eq!(hosts.iter().any(|pattern| pattern.matches(&target)), is_granted, "{uri}");
            }
        });
    }
}
