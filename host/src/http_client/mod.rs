//! How the host makes HTTP requests.

mod setting;
#[cfg(test)]
pub(crate) mod test_server;

use std::{
    error::Error,
    sync::{Arc, OnceLock},
    time::Duration,
};

use reqwest::{ClientBuilder, redirect};
use rustls::{ClientConfig, RootCertStore, crypto::CryptoProvider};
use rustls_platform_verifier::BuilderVerifierExt;
pub(crate) use setting::{Address, Hidden, Timeout, headers};
use url::{Host, Url};

use crate::secret::Secret;

pub(crate) const CONNECT_TIMEOUT: Duration = Duration::from_secs(30);

/// A client for `url`. It follows no redirect, so a key goes only where it was sent.
///
/// It honours the process's proxy variables, unless `url` is on this machine.
pub(crate) fn builder(url: &Url) -> Result<ClientBuilder, String> {
    let builder = reqwest::Client::builder()
        .tls_backend_preconfigured(tls(url.scheme() == "https")?)
        .user_agent(concat!("turnhost/", env!("CARGO_PKG_VERSION")))
        .redirect(redirect::Policy::none())
        .retry(reqwest::retry::never())
        .connect_timeout(CONNECT_TIMEOUT);
    Ok(if is_local(url) { builder.no_proxy() } else { builder })
}

/// Reading the system's roots takes longer than a whole step, so it happens once, and never for plain HTTP.
fn tls(with_roots: bool) -> Result<ClientConfig, String> {
    static WITH_ROOTS: OnceLock<ClientConfig> = OnceLock::new();
    if let Some(config) = WITH_ROOTS.get() {
        return Ok(config.clone());
    }
    let builder = ClientConfig::builder_with_provider(cryptography())
        .with_safe_default_protocol_versions()
        .map_err(|error| error.to_string())?;
    if !with_roots {
        return Ok(builder.with_root_certificates(RootCertStore::empty()).with_no_client_auth());
    }
    let builder = builder.with_platform_verifier().map_err(|error| {
        format!("cannot load root certificates ({error}); install ca-certificates or set SSL_CERT_FILE")
    })?;
    Ok(WITH_ROOTS.get_or_init(|| builder.with_no_client_auth()).clone())
}

#[expect(deprecated, reason = "ring lacks post-quantum key exchange, but builds far faster than aws-lc")]
pub(crate) fn cryptography() -> Arc<CryptoProvider> {
    Arc::new(rustls::crypto::ring::default_provider())
}

pub(crate) fn is_local(url: &Url) -> bool {
    match url.host() {
        Some(Host::Domain(name)) => name == "localhost" || name.ends_with(".localhost"),
        Some(Host::Ipv4(address)) => address.is_loopback() || address.is_unspecified(),
        Some(Host::Ipv6(address)) => address.to_canonical().is_loopback(),
        None => false,
    }
}

/// Parses an `http` or `https` URL. The error does not repeat `text`, which may hold a password.
pub(crate) fn parse_url(text: &str) -> Result<Url, String> {
    match Url::parse(text.trim()) {
        Ok(url) if matches!(url.scheme(), "http" | "https") => Ok(url),
        Ok(_) | Err(url::ParseError::RelativeUrlWithoutBase) => {
            Err("it must start with http:// or https://".to_owned())
        }
        Err(error) => Err(error.to_string()),
    }
}

pub(crate) fn password(url: &str) -> Option<Secret> {
    let url = parse_url(url).ok()?;
    Some(Secret::new(&percent_encoding::percent_decode_str(url.password()?).decode_utf8_lossy()))
}

/// `url` without the parts that may hold a secret.
pub(crate) fn shown(url: &Url) -> String {
    format!("{}{}", url.origin().ascii_serialization(), url.path())
}

/// The root cause of `error`. The layers above it say only that a request failed, and give its URL.
pub(crate) fn cause(error: reqwest::Error) -> String {
    let error = error.without_url();
    causes(&error).last().map(ToString::to_string).unwrap_or_default()
}

/// Whether the server could not be trusted, or does not speak TLS.
pub(crate) fn is_tls_failure(error: &reqwest::Error) -> bool {
    error.is_connect() && causes(error).any(|cause| cause.is::<rustls::Error>())
}

fn causes<'a>(error: &'a (dyn Error + 'static)) -> impl Iterator<Item = &'a (dyn Error + 'static)> {
    std::iter::successors(Some(error), |&error| match error.downcast_ref::<std::io::Error>() {
        // An I/O error's `source` skips the error that it wraps.
        Some(error) => error.get_ref().map(|inner| inner as _),
        None => error.source(),
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_this_machine_bypasses_the_proxy() {
        for (url, local) in [
            ("http://localhost:1", true),
            ("http://127.9.0.1", true),
            ("http://[::1]", true),
            ("http://localhost.example", false),
            ("http://10.0.0.1", false),
        ] {
            assert_eq!(is_local(&parse_url(url).unwrap()), local, "{url}");
        }
    }

    #[test]
    fn a_shown_url_has_no_password_or_query() {
        let url = parse_url("https://me:pass@example.com:8443/v1?key=k#f").unwrap();
        assert_eq!(shown(&url), "https://example.com:8443/v1");
    }
}
