//! The operator's own proxy, through which the gateway connects where that is the only way out.

use std::io;

use base64::{Engine, engine::general_purpose::STANDARD};
use bytes::Bytes;
use http_body_util::Empty;
use hyper::{
    Request, StatusCode,
    client::conn::http1,
    header::{HOST, HeaderValue, PROXY_AUTHORIZATION},
    upgrade::Upgraded,
};
use hyper_util::{client::proxy::matcher::Matcher, rt::TokioIo};
use percent_encoding::percent_decode_str;
use tokio::net::TcpStream;
use url::Url;

use super::{credential::encodings, pattern::Target};
use crate::{
    http_client::{self, CONNECT_TIMEOUT},
    secret::{Mask, Secret, Variables},
};

pub(crate) struct UpstreamProxy {
    /// With no login.
    url: Url,
    login: Option<HeaderValue>,
    secrets: Vec<Secret>,
    /// Masks the login, in each form that a page might quote it in.
    mask: Mask,
    /// Passes over what the host's `NO_PROXY` names.
    matcher: Matcher,
}

impl UpstreamProxy {
    /// The error does not repeat `text`, which may hold a password.
    pub(crate) fn new(text: &str, variables: &Variables) -> Result<Self, String> {
        let is_proxy = |url: &Url| url.scheme() == "http" && url.path() == "/" && url.query().is_none();
        let given = http_client::parse_url(text).ok().filter(is_proxy).ok_or(
            "give the proxy as http://[USER:PASSWORD@]HOST:PORT, with any / ? # or % in the login percent-encoded",
        )?;
        let url = http_client::parse_url(&given.origin().ascii_serialization())?;
        let pair = format!("{}:{}", given.username(), given.password().unwrap_or_default());
        let token = (pair != ":").then(|| STANDARD.encode(Vec::from_iter(percent_decode_str(&pair))));
        let mut login = token.as_ref().and_then(|token| HeaderValue::try_from(format!("Basic {token}")).ok());
        login.iter_mut().for_each(|value| value.set_sensitive(true));
        let encoded = token.as_deref().into_iter().chain(given.password()).map(Secret::new);
        let exempt = variables.get("no_proxy").or(variables.get("NO_PROXY")).unwrap_or_default();
        let secrets: Vec<_> = encoded.chain(http_client::password(text)).collect();
        let forms: Vec<_> = secrets.iter().flat_map(|secret| encodings(secret.expose())).collect();
        Ok(Self {
            login,
            secrets,
            mask: Mask::new(&forms),
            matcher: Matcher::builder().all(url.to_string()).no(exempt).build(),
            url,
        })
    }

    pub(crate) fn secrets(&self) -> &[Secret] {
        &self.secrets
    }

    /// The mask for the answer to a request for `url`, if that request carries a login. Inside TLS it carries none.
    pub(super) fn login_mask(&self, url: &Url) -> Option<&Mask> {
        (self.login.is_some() && url.scheme() == "http").then_some(&self.mask)
    }

    /// Whether connections to `target` go through it. A proxy on another machine has another loopback.
    pub(super) fn carries(&self, target: &Target) -> bool {
        let url = format!("https://{target}");
        let is_local = http_client::parse_url(&url).is_ok_and(|url| http_client::is_local(&url));
        (!is_local || http_client::is_local(&self.url))
            && url.parse().is_ok_and(|uri| self.matcher.intercept(&uri).is_some())
    }

    pub(super) fn for_client(&self) -> reqwest::Result<reqwest::Proxy> {
        Ok(self
            .login
            .iter()
            .cloned()
            .fold(reqwest::Proxy::all(self.url.clone())?, reqwest::Proxy::custom_http_auth))
    }

    pub(super) async fn tunnel(&self, target: &Target) -> io::Result<TokioIo<Upgraded>> {
        let open = async {
            let stream = TcpStream::connect(self.to_string()).await?;
            stream.set_nodelay(true)?;
            let (mut sender, connection) =
                http1::handshake(TokioIo::new(stream)).await.map_err(io::Error::other)?;
            let authority = format!("{}:{}", target.host, target.port);
            let mut request = Request::connect(&authority).header(HOST, &authority);
            if let Some(login) = &self.login {
                request = request.header(PROXY_AUTHORIZATION, login);
            }
            let request = request.body(Empty::<Bytes>::new()).map_err(io::Error::other)?;
            let ask = async {
                let response = sender.send_request(request).await.map_err(io::Error::other)?;
                if !response.status().is_success() {
                    return Err(io::Error::other(refusal(response.status())));
                }
                hyper::upgrade::on(response).await.map_err(io::Error::other)
            };
            // The connection's own failure reaches the request too.
            let drive = async { Ok(connection.with_upgrades().await) };
            tokio::try_join!(ask, drive).map(|(tunnel, _)| TokioIo::new(tunnel))
        };
        tokio::time::timeout(CONNECT_TIMEOUT, open).await?
    }
}

/// Its host and port.
impl std::fmt::Display for UpstreamProxy {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let port = self.url.port_or_known_default().unwrap_or_default();
        write!(f, "{}:{port}", self.url.host_str().unwrap_or_default())
    }
}

/// Words a proxy's answer, whose own text is not passed on, since it may quote the login.
pub(super) fn refusal(status: StatusCode) -> String {
    match status {
        StatusCode::PROXY_AUTHENTICATION_REQUIRED => {
            format!("it answered {status}; the user must give a valid user and password in that setting")
        }
        _ => format!("it answered {status}"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn it_carries_all_but_this_machine_and_what_no_proxy_names() {
        let variables = [("NO_PROXY", ".corp.example, 10.0.0.0/8")].into_iter().collect();
        let proxy = UpstreamProxy::new("http://proxy.example:3128", &variables).unwrap();
        let carries = |host: &&str| proxy.carries(&Target::new(host, 8443).unwrap());
        assert!(["pypi.example", "notcorp.example", "192.0.2.1", "[2001:db8::1]"].iter().all(carries));
        assert!(!["git.corp.example", "10.1.2.3", "localhost", "127.0.0.2", "[::1]"].iter().any(carries));
    }
}
