//! An error as a provider reports it, in an HTTP status or inside a stream, sorted by what can mend it.
//!
//! What it says counts before its status, which providers choose freely: a bad key may be a 400, and a
//! request that can never succeed a 429 or a 500.

use std::time::{Duration, SystemTime};

use reqwest::header::HeaderMap;
use serde_json::Value;
use turnhost_contracts::ErrorCode;

use super::{FailureKind, endpoint::Endpoint, images::takes_no_images};
use crate::http_client;

const RETRY_AFTER_MAX: Duration = Duration::from_secs(24 * 3600);

const OVERFLOW_MARKERS: &[&str] = &[
    "context_length_exceeded",
    "exceed_context_size",
    "request_too_large",
    "prompt is too long",
    "prompt exceeds max",
    "prompt too long",
    "input is too long",
    "maximum context length",
    "maximum prompt length",
    "exceed context limit",
    "context length exceeded",
    "context window exceed",
    "context_window_exceeded",
    "configured context size",
    "maximum allowed input length",
    "range of input length",
    "prompt token count of",
    "context size has been exceeded",
    "exceeds the available context size",
    "exceeds the context",
    "than the context length",
    "longer than the model's context length",
    "exceeds the maximum number of tokens",
    "exceeded model token limit",
    "reduce the length of the messages",
];
/// What directly precedes the window's size in an overflow's message.
const WINDOW_PREFIXES: &[&str] =
    &["maximum context length is ", "maximum prompt length is ", "context size (", "tokens allowed (", " > "];
/// Not the word "quota" alone: Gemini uses it for limits that pass within a minute.
const QUOTA_MARKERS: &[&str] = &[
    "insufficient_quota",
    "billing_error",
    "billing_hard_limit",
    "credit balance",
    "insufficient balance",
    "api usage limits",
    "any credits",
    "available credits",
    "spending limit",
    "limit: 0,",
];
/// What directly precedes a wait in a message. Gemini sends no header for it, and no stream can.
const WAIT_PREFIXES: &[&str] = &["retry in ", "try again in "];
const AUTH_MARKERS: &[&str] =
    &["authentication_error", "invalid_api_key", "api_key_invalid", "valid api key"];
/// With one of [`KEY_FAULTS`], these mean a bad key too.
const KEY_WORDS: &[&str] =
    &["api key", "api-key", "apikey", "access token", "security token", "bearer token"];
const KEY_FAULTS: &[&str] = &["incorrect", "invalid", "not valid", "expired", "missing", "revoked"];
/// The provider's parser refused what the model wrote: Groq's codes, and Ollama's and llama.cpp's words.
const MALFORMED_CALL_MARKERS: &[&str] = &[
    "tool_use_failed",
    "output_parse_failed",
    "tool call validation failed",
    "failed to call a function",
    "error parsing tool call",
    "failed to parse tool call",
    "failed to parse input at pos",
    "malformed_function_call",
    "invalid sequence as part of tooluse",
];
/// With one of [`REASONING_FAULTS`], these mean that reasoning which was sent back is refused.
const REASONING_WORDS: &[&str] = &[
    "thinking` block",
    "thinking block",
    "encrypted_content",
    "encrypted content",
    "thought signature",
    "thought_signature",
];
const REASONING_FAULTS: &[&str] =
    &["signature", "be modified", "be verified", "be decrypted", "invalid_encrypted", "bound to"];
/// A server that says this of a request will say it again.
const INCAPABLE_MARKERS: &[&str] = &[
    "not support",
    "unsupported",
    "requires --",
    "jinja",
    "chat template",
    "must alternate",
    "support tool",
];
/// With the word "image", these put the fault in the request, whatever the status.
const IMAGE_FAULTS: &[&str] = &[
    "support",
    "invalid",
    "parse",
    "decode",
    "load image",
    "process image",
    "process input",
    "too large",
    "missing data",
];
/// The status that a kind of error has when it does not come inside a stream.
const IMPLIED_STATUSES: &[(&str, u16)] = &[
    ("rate_limit", 429),
    ("overloaded", 529),
    ("permission", 403),
    ("not_found", 404),
    ("invalid_", 400),
    ("bad_request", 400),
    ("badrequest", 400),
    ("content_filter", 400),
    ("policy", 400),
];

/// An error as a provider reported it.
#[derive(Debug, Default)]
pub(super) struct ProviderError {
    pub(super) status: Option<u16>,
    /// The error's type and code, in lower case.
    pub(super) labels: String,
    pub(super) message: String,
    /// Whether it came in place of a reply, and not in the middle of one.
    is_http: bool,
    window: Option<u64>,
    should_retry: Option<bool>,
    retry_after: Option<Duration>,
}

impl ProviderError {
    pub(super) fn from_http(status: u16, headers: &HeaderMap, body: &[u8]) -> Self {
        let header = |name: &str| Some(headers.get(name)?.to_str().ok()?.trim());
        let wait = |name, unit: f64| {
            let seconds = header(name)?.parse::<f64>().ok().filter(|count| *count >= 0.0)? * unit;
            Duration::try_from_secs_f64(seconds.min(RETRY_AFTER_MAX.as_secs_f64())).ok()
        };
        let date = || {
            let date = httpdate::parse_http_date(header("retry-after")?).ok()?;
            Some(date.duration_since(SystemTime::now()).unwrap_or_default().min(RETRY_AFTER_MAX))
        };
        let mut report = Self::from_body(body);
        if let Some(target) = header("location").and_then(|target| http_client::parse_url(target).ok()) {
            report.message = format!("it redirects to {}", http_client::shown(&target));
        }
        Self {
            status: Some(status),
            is_http: true,
            should_retry: header("x-should-retry").and_then(|value| value.parse().ok()),
            retry_after: wait("retry-after-ms", 0.001).or_else(|| wait("retry-after", 1.0)).or_else(date),
            ..report
        }
    }

    pub(super) fn from_body(body: &[u8]) -> Self {
        match serde_json::from_slice(body) {
            Ok(value) => Self::from_json(&value),
            Err(_) => Self { message: String::from_utf8_lossy(body).into_owned(), ..Self::default() },
        }
    }

    pub(super) fn from_json(value: &Value) -> Self {
        let outer = value.get(0).unwrap_or(value);
        let error = outer.get("error").filter(|error| !error.is_null()).unwrap_or(outer);
        let fields =
            [&error["type"], &error["code"], &error["status"], &error["status_code"], &outer["status"]];
        let status = |field: &&Value| {
            let number = field.as_u64().or_else(|| field.as_str()?.parse().ok())?;
            u16::try_from(number).ok().filter(|number| (400..600).contains(number))
        };
        let words = [&error["message"], &error["detail"], error].into_iter().find_map(Value::as_str);
        let mut message = words.map_or_else(|| error.to_string(), str::to_owned);
        // A router puts the real provider's error here, or a server its explanation beside a bare label.
        let beside = outer["message"].as_str().filter(|_| error.is_string());
        if let Some(more) = error["metadata"]["raw"].as_str().or(beside) {
            message = format!("{message}: {more}");
        }
        let labels: Vec<_> =
            fields.iter().filter_map(|field| field.as_str()).filter(|l| *l != "error").collect();
        Self {
            status: fields.iter().find_map(status),
            labels: labels.join(", ").to_lowercase(),
            message,
            window: error["n_ctx"].as_u64(),
            ..Self::default()
        }
    }

    pub(super) fn has_http_status(&self, statuses: &[u16]) -> bool {
        self.is_http && self.status.is_some_and(|status| statuses.contains(&status))
    }

    /// All that it says, in lower case.
    pub(super) fn text(&self) -> String {
        format!("{} {}", self.labels, self.message.to_lowercase())
    }

    /// Whether the fault is in what the model wrote, so that the model can mend it.
    pub(super) fn is_malformed_call(&self) -> bool {
        let text = self.text();
        MALFORMED_CALL_MARKERS.iter().any(|marker| text.contains(marker))
    }

    pub(super) fn kind(&self) -> FailureKind {
        let text = self.text();
        let mentions = |markers: &[&str]| markers.iter().any(|marker| text.contains(marker));
        let implied =
            || IMPLIED_STATUSES.iter().find(|(label, _)| self.labels.contains(label)).map(|(_, s)| *s);
        // An error that breaks a stream and says nothing of its kind is most often the server's own.
        let status = self.status.or_else(implied).unwrap_or(500);
        let rate_limit = exceeded_rate_limit(&text);
        if status == 413 || rate_limit.is_some() || (status != 429 && mentions(OVERFLOW_MARKERS)) {
            let window = self.window.or(rate_limit).or_else(|| named_window(&text));
            return FailureKind::Overflow { window: window.filter(|tokens| *tokens > 0) };
        }
        let is_bad_key =
            mentions(AUTH_MARKERS) || (status == 400 && mentions(KEY_WORDS) && mentions(KEY_FAULTS));
        // These statuses are also given for requests that can never succeed.
        let is_vague = matches!(status, 404 | 500 | 501);
        let is_image = text.contains("image") && (!is_vague || mentions(IMAGE_FAULTS));
        let code = match status {
            _ if status == 402 || mentions(QUOTA_MARKERS) => ErrorCode::ProviderQuota,
            403 if mentions(&["moderation", "flagged"]) => ErrorCode::ProviderRefused,
            _ if matches!(status, 401 | 403) || is_bad_key => ErrorCode::ProviderAuth,
            _ if is_vague && (is_image || mentions(INCAPABLE_MARKERS)) => ErrorCode::ProviderRefused,
            408 | 409 | 429 | 500.. => ErrorCode::ProviderUnavailable,
            _ => ErrorCode::ProviderRefused,
        };
        if mentions(REASONING_WORDS) && mentions(REASONING_FAULTS) {
            FailureKind::Reasoning
        } else if self.should_retry.unwrap_or(code == ErrorCode::ProviderUnavailable) {
            FailureKind::Transient { retry_after: self.retry_after.or_else(|| named_wait(&text)) }
        } else if code != ErrorCode::ProviderRefused || matches!(status, 300..400 | 403 | 405) {
            FailureKind::Fatal(code)
        } else if is_image && !mentions(&["tool use", "schema"]) {
            FailureKind::Image
        } else {
            FailureKind::Fatal(code)
        }
    }

    pub(super) fn remedy(&self, kind: FailureKind, endpoint: &Endpoint) -> String {
        let (text, heading) = (self.text(), &endpoint.heading);
        let lacks_tools = text.contains("tool") && INCAPABLE_MARKERS.iter().any(|it| text.contains(it));
        match (kind, &endpoint.key_source) {
            (FailureKind::Fatal(ErrorCode::ProviderAuth), Some(source)) => {
                format!("; check the key in {source}")
            }
            (FailureKind::Fatal(ErrorCode::ProviderAuth), None) => {
                "; no key was sent, so set TURNHOST_API_KEY".to_owned()
            }
            (FailureKind::Fatal(ErrorCode::ProviderQuota), Some(source)) => {
                format!("; add credit to the account of the key in {source}, or raise its limit")
            }
            (FailureKind::Fatal(_), _) if lacks_tools => {
                "; use a model that can call tools, and start llama.cpp's server with --jinja".to_owned()
            }
            (FailureKind::Fatal(_), _) if matches!(self.status, Some(300..400 | 404 | 405)) => {
                "; check the model's name, and the address with its /v1".to_owned()
            }
            (FailureKind::Image, _) if takes_no_images(&text) => format!("; set images = false in {heading}"),
            (FailureKind::Image, _) => {
                format!("; if this model takes no images, set images = false in {heading}")
            }
            (FailureKind::Overflow { .. }, _) if exceeded_rate_limit(&text).is_some() => {
                "; requests must stay under the account's rate limit until that is raised".to_owned()
            }
            _ => String::new(),
        }
    }
}

/// The number that directly follows `prefix`, which may have commas in it.
pub(super) fn number_after(text: &str, prefix: &str) -> Option<u64> {
    text.match_indices(prefix).find_map(|(start, _)| {
        let digits = text[start + prefix.len()..].chars().filter(|c| *c != ',');
        digits.take_while(char::is_ascii_digit).collect::<String>().parse().ok()
    })
}

/// The limit on tokens in a span of time, if this one request is over it. No wait helps then.
fn exceeded_rate_limit(text: &str) -> Option<u64> {
    let [limit, requested] = ["limit", "requested"].map(|word| {
        number_after(text, &format!("{word} ")).or_else(|| number_after(text, &format!("{word}: ")))
    });
    limit.filter(|limit| *limit > 0 && requested > Some(*limit) && text.contains("tokens per"))
}

fn named_window(text: &str) -> Option<u64> {
    WINDOW_PREFIXES.iter().find_map(|prefix| number_after(text, prefix))
}

fn named_wait(text: &str) -> Option<Duration> {
    WAIT_PREFIXES.iter().find_map(|prefix| {
        let word = text.split_once(prefix)?.1.split_whitespace().next()?;
        let wait = humantime::parse_duration(word.trim_end_matches(|c: char| !c.is_ascii_alphabetic()));
        Some(wait.ok()?.min(RETRY_AFTER_MAX))
    })
}
