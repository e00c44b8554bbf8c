//! What went wrong in an attempt, and the error that the run gets for it.

use turnhost_contracts::{ErrorCode, limits::MESSAGE_BYTES_MAX};

use super::{FailureKind, ModelError, endpoint::Endpoint, report::ProviderError};
use crate::http_client;

/// How much of a provider's message an error quotes.
const QUOTE_BYTES_MAX: usize = 600;

/// What went wrong in an attempt.
#[derive(Debug)]
pub(super) enum AttemptError {
    /// The provider returned an error.
    Reported(ProviderError),
    Transport(reqwest::Error),
    /// No client could be made.
    Setup(String),
    /// The response ended before the reply was complete.
    CutOff,
    NoFirstToken,
    NoProgress,
    /// An event is not JSON.
    InvalidJson(String),
    /// The response is not in this API's format.
    WrongFormat(Vec<u8>),
    Filtered(String),
    TooLarge,
}

impl AttemptError {
    pub(super) fn classify(self, endpoint: &Endpoint) -> ModelError {
        let transient = FailureKind::Transient { retry_after: None };
        let refused = FailureKind::Fatal(ErrorCode::ProviderRefused);
        let quote = |text: &str| quote(text, endpoint);
        let timed_out = |what: &str, limit, key: &str| {
            let limit = humantime::format_duration(limit);
            format!("{what} for {limit}; if it needs longer, raise {key} in {}", endpoint.heading)
        };
        let (cause, status) = match &self {
            Self::Reported(report) => ("reported", report.status),
            Self::Transport(_) | Self::Setup(_) => ("connection", None),
            Self::NoFirstToken | Self::NoProgress => ("timeout", None),
            Self::CutOff | Self::InvalidJson(_) | Self::WrongFormat(_) => ("bad response", None),
            Self::Filtered(_) => ("filtered", None),
            Self::TooLarge => ("too large", None),
        };
        let (kind, what) = match self {
            Self::Reported(report) => {
                let kind = report.kind();
                let status = report.status.map_or("an error".to_owned(), |status| status.to_string());
                let labels =
                    if report.labels.is_empty() { String::new() } else { format!(" ({})", report.labels) };
                let quoted = quote(&format!("{status}{labels}: {}", report.message));
                let remedy = report.remedy(kind, endpoint);
                (kind, format!("answered {}{remedy}", quoted.trim_end_matches([':', '.'])))
            }
            Self::Transport(error) if http_client::is_tls_failure(&error) => {
                let remedy = "check the address, or name its authority's certificate in SSL_CERT_FILE";
                let cause = quote(&http_client::cause(error));
                (refused, format!("failed the TLS handshake: {cause}; {remedy}"))
            }
            Self::Transport(error) => {
                let what = if error.is_connect() { "cannot be reached" } else { "broke the connection" };
                (transient, format!("{what}: {}", quote(&http_client::cause(error))))
            }
            Self::Setup(problem) => (refused, format!("cannot be called: {}", quote(&problem))),
            Self::CutOff => (transient, "ended its answer before the reply was whole".to_owned()),
            Self::NoFirstToken => {
                (transient, timed_out("sent no token", endpoint.first_token_timeout, "first_token_timeout"))
            }
            Self::NoProgress => {
                (transient, timed_out("stalled", endpoint.progress_timeout, "progress_timeout"))
            }
            Self::InvalidJson(problem) => (transient, format!("sent an event that is not JSON: {problem}")),
            Self::WrongFormat(body) => {
                let body = quote(&String::from_utf8_lossy(&body));
                (
                    refused,
                    format!("did not answer with a model's reply: {body}; check the address with its /v1"),
                )
            }
            Self::Filtered(reason) => {
                (refused, format!("declined to answer ({}); reword the request", quote(&reason)))
            }
            Self::TooLarge => (
                FailureKind::Fatal(ErrorCode::LimitExceeded),
                format!(
                    "sent a reply that is over a message's limit of {} MiB; set max_output_tokens in {}",
                    MESSAGE_BYTES_MAX >> 20,
                    endpoint.heading
                ),
            ),
        };
        // Without the message, in which a provider may quote the request.
        tracing::debug!(model = endpoint.info.name, cause, status, class = ?kind, "a model request failed");
        ModelError::new(
            kind,
            format!("{} at {} {what}", endpoint.info.name, http_client::shown(&endpoint.url)),
        )
    }
}

/// A provider's text on one short line. It is masked before it is truncated, which could split a key.
pub(super) fn quote(text: &str, endpoint: &Endpoint) -> String {
    let masked = endpoint.mask.text(text);
    let kept = &masked[..masked.floor_char_boundary(QUOTE_BYTES_MAX)];
    let words = kept.split(|c: char| c.is_whitespace() || c.is_control()).filter(|word| !word.is_empty());
    words.collect::<Vec<_>>().join(" ") + if kept.len() < masked.len() { "…" } else { "" }
}
