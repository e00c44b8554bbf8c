//! Reaches a server at a URL, and finds out why one cannot be reached.

use reqwest::{Client, StatusCode, header, redirect};
use url::Url;

use super::settings::McpSettings;
use crate::{http_client, secret::Variables};

pub(super) const REDIRECTS_MAX: usize = 5;

/// What a server's answer to a plain request says about a handshake that failed.
pub(super) enum Diagnosis {
    /// It is at another URL of the same origin.
    Moved(Url),
    /// It takes no messages at this URL, as a server with the older transport does not.
    NoEndpoint(String),
    /// No other way will help. This is the cause, with its remedy.
    Refused(String),
    /// HTTP is not the trouble.
    Reachable,
}

/// A client with the server's headers, which never takes them to another origin.
pub(super) fn client(url: &Url, settings: &McpSettings, variables: &Variables) -> Result<Client, String> {
    let origin = url.origin();
    let policy = redirect::Policy::custom(move |attempt| {
        // After any other status, the message would be sent on without its body.
        let keeps_request = matches!(attempt.status().as_u16(), 307 | 308);
        if keeps_request && attempt.url().origin() == origin && attempt.previous().len() <= REDIRECTS_MAX {
            attempt.follow()
        } else {
            attempt.stop()
        }
    });
    let builder = http_client::builder(url)?.default_headers(settings.http_headers(variables)?);
    builder.redirect(policy).build().map_err(http_client::cause)
}

/// Sends a ping, since the protocol's client keeps neither a failure's status nor its headers.
pub(super) async fn diagnose(client: &Client, url: &Url, has_headers: bool) -> Diagnosis {
    let request = client.post(url.clone()).header(header::ACCEPT, "application/json, text/event-stream");
    let ping = serde_json::json!({"jsonrpc": "2.0", "id": 0, "method": "ping"});
    let shown = http_client::shown(url);
    let mut response = match request.json(&ping).send().await {
        Ok(response) => response,
        Err(error) => {
            let remedy = match http_client::is_tls_failure(&error) {
                true => "; for a private authority, name its certificate in SSL_CERT_FILE",
                false => "",
            };
            return Diagnosis::Refused(format!(
                "cannot reach {shown}: {}{remedy}",
                http_client::cause(error)
            ));
        }
    };
    // A server with the older transport may guard only its stream.
    if matches!(response.status(), StatusCode::NOT_FOUND | StatusCode::METHOD_NOT_ALLOWED)
        && let Ok(stream) = client.get(url.clone()).header(header::ACCEPT, "text/event-stream").send().await
        && matches!(stream.status(), StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN)
    {
        response = stream;
    }
    let status = response.status();
    let location = response.headers().get(header::LOCATION).filter(|_| status.is_redirection());
    match (status, location.and_then(|to| response.url().join(to.to_str().ok()?).ok())) {
        (_, Some(to)) if to.origin() == url.origin() => Diagnosis::Moved(to),
        (_, Some(to)) => Diagnosis::Refused(format!(
            "{shown} redirects to {}, and headers are never taken to another origin; if the server is there, \
             set url to that",
            http_client::shown(&to)
        )),
        (StatusCode::UNAUTHORIZED | StatusCode::FORBIDDEN, _) => {
            let remedy = match has_headers {
                true => {
                    "it refused the headers that it was given, so check that the token is current and has access"
                }
                false => "put a token in a variable, and name that in bearer_from or as ${NAME} in headers",
            };
            Diagnosis::Refused(format!(
                "{shown} answered {status}; {remedy}. Signing in by OAuth is not supported"
            ))
        }
        (StatusCode::NOT_FOUND | StatusCode::METHOD_NOT_ALLOWED, _) => Diagnosis::NoEndpoint(format!(
            "{shown} answered {status}; check the path in url, which usually ends in /mcp or /sse"
        )),
        _ => Diagnosis::Reachable,
    }
}
