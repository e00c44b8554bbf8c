//! Sends one request on behalf of a command or the `http` tool, and masks what comes back.

use std::io;

use bytes::Bytes;
use futures_util::{StreamExt, TryStreamExt, stream, stream::BoxStream};
use hyper::{
    HeaderMap, Method, Response, StatusCode,
    header::{self, HeaderValue},
};
use url::Url;

use super::{Credential, Gateway, GatewayError, gateway::Route, pattern::Target, upstream};
use crate::{http_client, secret::Mask};

/// Headers that concern one connection, and not the message.
const HOP_HEADERS: [&str; 11] = [
    "connection",
    "expect",
    "host",
    "keep-alive",
    "proxy-authenticate",
    "proxy-authorization",
    "proxy-connection",
    "te",
    "trailer",
    "transfer-encoding",
    "upgrade",
];
/// Headers that would change the method or address that was judged.
const OVERRIDE_HEADERS: [&str; 6] = [
    "x-http-method",
    "x-http-method-override",
    "x-method-override",
    "x-forwarded-host",
    "x-original-url",
    "x-rewrite-url",
];

pub(crate) type Chunks = BoxStream<'static, io::Result<Bytes>>;

pub(crate) struct Outgoing<'a> {
    pub method: Method,
    pub url: Url,
    pub headers: HeaderMap,
    pub body: Option<reqwest::Body>,
    /// Added only if the request lies within its binding.
    pub credential: Option<&'a Credential>,
}

impl Gateway {
    /// Follows no redirect: the next request is a new decision.
    pub(crate) async fn send(&self, request: Outgoing<'_>) -> Result<Response<Chunks>, GatewayError> {
        let Outgoing { method, url, mut headers, body, credential } = request;
        let target = Target::of(&url)
            .ok_or_else(|| GatewayError::Refused("the URL names no valid host".to_owned()))?;
        let credential =
            credential.filter(|credential| credential.covers(&url) && credential.allows(&method));
        let route = self.admit(&target, credential).await?;
        let failed = |cause: String| route.failure("the request", &target, cause);
        let is_proxied = matches!(route, Route::Through(_));
        if is_proxied && method == Method::TRACE {
            return Err(failed("TRACE is not sent, since it would echo the proxy's login".to_owned()));
        }

        remove_hop_headers(&mut headers);
        if let Some(Credential { header: (name, value), .. }) = credential {
            for name in OVERRIDE_HEADERS {
                headers.remove(name);
            }
            headers.insert(name, value.clone());
        }
        // A server's or a proxy's page may quote any secret that the request carries.
        let mut masks: Vec<&Mask> = self.masks.iter().filter(|_| credential.is_some()).collect();
        if let Route::Through(proxy) = &route {
            masks.extend(proxy.login_mask(&url));
        }
        if !masks.is_empty() {
            // These would fetch it in pieces, or compressed.
            headers.remove(header::RANGE);
            headers.remove(header::IF_RANGE);
            headers.insert(header::ACCEPT_ENCODING, HeaderValue::from_static("identity"));
        }
        // A client for each request, so that no connection outlives the decision that allowed it.
        let client = http_client::builder(&url).map_err(failed)?.no_proxy();
        let client = match &route {
            Route::Direct(addresses) => {
                client.resolve_to_addrs(url.host_str().unwrap_or_default(), addresses).build()
            }
            Route::Through(proxy) => proxy.for_client().and_then(|proxy| client.proxy(proxy).build()),
        };
        let mut request = client
            .map_err(|error| failed(http_client::cause(error)))?
            .request(method.clone(), url)
            .headers(headers);
        if let Some(body) = body {
            request = request.body(body);
        }
        let mut answer = request.send().await.map_err(|error| failed(http_client::cause(error)))?;

        let status = answer.status();
        if is_proxied && status == StatusCode::PROXY_AUTHENTICATION_REQUIRED {
            return Err(failed(upstream::refusal(status)));
        }
        let mut headers = std::mem::take(answer.headers_mut());
        let mut chunks =
            answer.bytes_stream().map_err(|error| io::Error::other(http_client::cause(error))).boxed();
        if !masks.is_empty() {
            if is_compressed(&headers) {
                let reason = format!(
                    "{target} answered {status} with a compressed body, which cannot be checked for secrets"
                );
                return Err(GatewayError::Failed(reason));
            }
            // Masking changes the length.
            if method != Method::HEAD {
                headers.remove(header::CONTENT_LENGTH);
            }
            for mask in masks {
                headers = mask_headers(&headers, mask);
                chunks = mask_chunks(chunks, mask);
            }
        }
        remove_hop_headers(&mut headers);
        let mut response = Response::new(chunks);
        *response.status_mut() = status;
        *response.headers_mut() = headers;
        Ok(response)
    }
}

fn header_items(headers: &HeaderMap, name: header::HeaderName) -> Vec<String> {
    let values = headers.get_all(name).iter().flat_map(|value| value.as_bytes().split(|&byte| byte == b','));
    values.map(|item| String::from_utf8_lossy(item).trim().to_ascii_lowercase()).collect()
}

fn remove_hop_headers(headers: &mut HeaderMap) {
    if headers.contains_key(header::TRANSFER_ENCODING) {
        headers.remove(header::CONTENT_LENGTH);
    }
    for name in header_items(headers, header::CONNECTION).iter().map(String::as_str).chain(HOP_HEADERS) {
        headers.remove(name);
    }
}

fn is_compressed(headers: &HeaderMap) -> bool {
    let codings =
        [header::CONTENT_ENCODING, header::TRANSFER_ENCODING].map(|name| header_items(headers, name));
    codings.iter().flatten().any(|coding| !matches!(coding.as_str(), "" | "identity" | "chunked"))
}

fn mask_headers(headers: &HeaderMap, mask: &Mask) -> HeaderMap {
    let masked = headers.iter().filter(|(name, _)| mask.text(name.as_str()) == name.as_str()).filter_map(
        |(name, value)| {
            let mut stream = mask.stream();
            let value = [&*stream.push(value.as_bytes()), &stream.finish()].concat();
            Some((name.clone(), HeaderValue::from_bytes(&value).ok()?))
        },
    );
    masked.collect()
}

/// After an error, what is held back is dropped: it may be the start of a secret.
fn mask_chunks(chunks: Chunks, mask: &Mask) -> Chunks {
    let masked = stream::try_unfold(Some((chunks, mask.stream())), |state| async {
        let Some((mut chunks, mut mask)) = state else { return Ok(None) };
        Ok(Some(match chunks.try_next().await? {
            Some(chunk) => (mask.push(&chunk).into_owned().into(), Some((chunks, mask))),
            None => (mask.finish().into(), None),
        }))
    });
    masked.boxed()
}
