//! The `http` tool.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use async_trait::async_trait;
use encoding_rs::Encoding;
use futures_util::TryStreamExt;
use hyper::{
    HeaderMap, Method, StatusCode,
    header::{self, HeaderName, HeaderValue},
};
use serde::Deserialize;
use serde_json::json;
use turnhost_contracts::{ToolStatus, limits::RESULT_KEPT_BYTES_MAX};
use url::Url;

use super::{AnyTool, CallContext, Capture, Tool, ToolDefinition, ToolOutput, Typed, page_text::page_text};
use crate::{
    http_client,
    network::{Gateway, GatewayError, Outgoing},
    thread_pool,
};

const TIMEOUT: Duration = Duration::from_secs(120);
const REDIRECTS_MAX: usize = 5;
/// The rest are mostly dates, ids and cookies, which cost tokens and make equal answers differ.
const SHOWN_HEADERS: [&str; 7] =
    ["content-type", "content-encoding", "location", "link", "etag", "retry-after", "www-authenticate"];

pub(crate) fn tool(gateway: Arc<Gateway>) -> Arc<dyn AnyTool> {
    Arc::new(Typed(HttpTool(gateway)))
}

struct HttpTool(Arc<Gateway>);

#[derive(Deserialize)]
struct Arguments {
    url: String,
    method: Option<String>,
    headers: Option<BTreeMap<String, String>>,
    body: Option<String>,
    #[serde(default)]
    raw: bool,
}

struct HttpRequest {
    method: Method,
    url: Url,
    headers: HeaderMap,
    body: Option<String>,
    raw: bool,
}

#[async_trait]
impl Tool for HttpTool {
    type Arguments = Arguments;

    fn definition(&self) -> ToolDefinition {
        let properties = json!({
            "url": { "type": "string" },
            "method": { "type": "string", "description": "Default GET" },
            "headers": { "type": "object", "additionalProperties": { "type": "string" } },
            "body": { "type": "string" },
            "raw": { "type": "boolean", "description": "Give a web page as HTML, not as text" },
        });
        let schema = super::builtin::schema(properties, &["url"]);
        ToolDefinition::new(
            "http",
            "Make an HTTP request to an allowed host. Returns the status and body.",
            schema,
        )
        .changes_no_files()
    }

    async fn call(&self, arguments: Arguments, context: &CallContext) -> ToolOutput {
        let request = match HttpRequest::new(arguments, context) {
            Ok(request) => request,
            Err(problem) => return ToolOutput::new(ToolStatus::Invalid, problem),
        };
        let mut output = Capture::new(context);
        let (status, note) = match tokio::time::timeout(TIMEOUT, self.fetch(request, &mut output)).await {
            Ok(Ok(status)) if status.as_u16() < 400 => (ToolStatus::Ok, String::new()),
            Ok(Ok(_)) => (ToolStatus::Error, String::new()),
            Ok(Err(failure @ GatewayError::Refused(_))) => {
                (ToolStatus::Denied, format!("[Refused: {failure}.]"))
            }
            Ok(Err(failure)) => (ToolStatus::Error, format!("[Failed: {failure}.]")),
            Err(_) => {
                (ToolStatus::TimedOut, format!("[The request timed out after {} s.]", TIMEOUT.as_secs()))
            }
        };
        output.push(note.as_bytes());
        ToolOutput::new(status, output.finish())
    }
}

impl HttpTool {
    async fn fetch(
        &self,
        mut request: HttpRequest,
        output: &mut Capture,
    ) -> Result<StatusCode, GatewayError> {
        // Chosen once, so that a redirect cannot win a credential that the approved URL did not have.
        let credential = self.0.credential_for(&request.method, &request.url);
        let mut redirects = 0;
        let response = loop {
            let outgoing = Outgoing {
                method: request.method.clone(),
                url: request.url.clone(),
                headers: request.headers.clone(),
                body: request.body.take().map(Into::into),
                credential,
            };
            let response = match self.0.send(outgoing).await {
                // The first request did run, so the call as a whole was not denied.
                Err(GatewayError::Refused(reason)) if redirects > 0 => {
                    return Err(GatewayError::Failed(reason));
                }
                response => response?,
            };
            if redirects == REDIRECTS_MAX || !request.follow(response.status(), response.headers()) {
                break response;
            }
            output.push(format!("HTTP {} to {}\n", response.status(), request.url).as_bytes());
            redirects += 1;
        };

        let (head, mut chunks) = response.into_parts();
        output.push(format!("HTTP {}\n", head.status).as_bytes());
        for name in SHOWN_HEADERS {
            for value in head.headers.get_all(name) {
                output.push(&[name.as_bytes(), b": ", value.as_bytes(), b"\n"].concat());
            }
        }
        output.push(b"\n");
        let kind =
            head.headers.get(header::CONTENT_TYPE).and_then(|kind| kind.to_str().ok()).unwrap_or_default();
        let kind = kind.to_ascii_lowercase();
        let is_page = ["text/html", "application/xhtml"].iter().any(|html| kind.starts_with(html));
        let mut page = (is_page && !request.raw).then(Vec::new);
        let mut total = 0;
        let ending = loop {
            let chunk = match chunks.try_next().await {
                Ok(Some(chunk)) => chunk,
                Ok(None) => break Ok(String::new()),
                Err(error) => break Err(GatewayError::Failed(format!("the body was cut off: {error}"))),
            };
            match &mut page {
                Some(page) if !head.headers.contains_key(header::CONTENT_ENCODING) => {
                    page.extend_from_slice(&chunk)
                }
                _ if total == 0 && chunk.contains(&0) => {
                    break Ok("[The body is not text. Download it with a shell command.]".to_owned());
                }
                _ => output.push(&chunk),
            }
            total += chunk.len();
            if total > RESULT_KEPT_BYTES_MAX {
                break Ok(format!(
                    "\n[Reading stopped at the limit of {} MiB.]",
                    RESULT_KEPT_BYTES_MAX >> 20
                ));
            }
        };
        if let Some(page) = page.filter(|page| !page.is_empty()) {
            let converting = thread_pool::spawn(move || page_text(&decode(&page, &kind), &request.url));
            output
                .push(converting.await.map_err(|error| GatewayError::Failed(error.to_string()))?.as_bytes());
            output.push(b"\n[This is the page's text. Set `raw` for its HTML.]");
        }
        output.push(ending?.as_bytes());
        Ok(head.status)
    }
}

/// A page is in the encoding that its byte order mark, its `content_type` or its own head names, or else in UTF-8.
fn decode(page: &[u8], content_type: &str) -> String {
    const HEAD_BYTES: usize = 1024;
    let named = |text: &str| {
        let label = text.split_once("charset=")?.1.trim_start_matches(['"', '\'']);
        Encoding::for_label_no_replacement(label.split(['"', '\'', ';', ' ', '/', '>']).next()?.as_bytes())
    };
    let head = String::from_utf8_lossy(&page[..page.len().min(HEAD_BYTES)]).to_ascii_lowercase();
    let encoding = named(content_type).or(named(&head).map(Encoding::output_encoding));
    encoding.unwrap_or(encoding_rs::UTF_8).decode(page).0.into_owned()
}

impl HttpRequest {
    fn new(arguments: Arguments, context: &CallContext) -> Result<Self, String> {
        let url =
            http_client::parse_url(&arguments.url).map_err(|why| format!("`url` is not valid: {why}."))?;
        let method = arguments.method.as_deref().unwrap_or("GET").trim().to_ascii_uppercase().parse().ok();
        let method: Method =
            method.filter(|method| method != Method::CONNECT).ok_or("`method` is not valid.")?;
        let mut headers = HeaderMap::new();
        for (name, value) in arguments.headers.unwrap_or_default() {
            let header = HeaderName::try_from(&name).ok().zip(HeaderValue::try_from(value).ok());
            let added = header.and_then(|(name, value)| headers.try_append(name, value).ok());
            added.ok_or_else(|| format!("The header {name:?} is not valid."))?;
        }
        // The length is the body's own, and nothing here decompresses.
        headers.remove(header::CONTENT_LENGTH);
        headers.remove(header::ACCEPT_ENCODING);
        if !method.is_safe()
            && let Ok(id) = context.id().as_str().parse()
        {
            headers.entry("idempotency-key").or_insert(id);
        }
        Ok(Self { method, url, headers, body: arguments.body, raw: arguments.raw })
    }

    /// Turns this into the request that a response redirects to, and returns whether it did. A write is never repeated
    /// at another URL.
    fn follow(&mut self, status: StatusCode, headers: &HeaderMap) -> bool {
        let location = headers.get(header::LOCATION).and_then(|to| self.url.join(to.to_str().ok()?).ok());
        let Some(url) = location.filter(|url| matches!(url.scheme(), "http" | "https")) else { return false };
        match status.as_u16() {
            301 | 302 | 303 | 307 | 308 if self.method.is_safe() => {}
            303 => self.method = Method::GET,
            _ => return false,
        }
        if url.origin() != self.url.origin() {
            self.headers.clear();
        }
        self.url = url;
        true
    }
}
