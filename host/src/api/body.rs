//! Reads a request's body within its bounds, as a JSON object.

use std::time::Duration;

use axum::{
    body::{Body, BodyDataStream, HttpBody},
    extract::{FromRequest, Request},
    http::header,
};
use futures_util::StreamExt;
use serde::de::DeserializeOwned;
use turnhost::{Error, ErrorCode};

use super::{problem::Problem, request_limits::OPERATOR_ONLY_FIELDS};

const BODY_BYTES_MAX: usize = 16 * 1024 * 1024;
pub const BODY_WAIT_MAX: Duration = Duration::from_secs(60);
/// Most clients read no response until they have sent everything, so some of what is refused is read and dropped.
const DISCARD_WAIT_MAX: Duration = Duration::from_secs(2);

/// No body, or `null`, counts as `{}`. The media type is not checked: the token already stops cross-site forms.
pub struct JsonBody<T>(pub T);

impl<T: DeserializeOwned, S: Sync> FromRequest<S> for JsonBody<T> {
    type Rejection = Problem;

    async fn from_request(request: Request, _: &S) -> Result<Self, Problem> {
        let expects_continue = request.headers().contains_key(header::EXPECT);
        let timed_out = |_| Problem::invalid("the body did not arrive within 60 s; send it again");
        let bytes = tokio::time::timeout(BODY_WAIT_MAX, read(request.into_body(), expects_continue)).await;
        parse(&bytes.map_err(timed_out)??).map(Self)
    }
}

async fn read(body: Body, expects_continue: bool) -> Result<Vec<u8>, Problem> {
    let mut is_over = body.size_hint().lower() > BODY_BYTES_MAX as u64;
    // A client that waits for `100 Continue` has sent nothing, so there is nothing to discard.
    let is_sending = !(is_over && expects_continue);
    let mut chunks = body.into_data_stream();
    let mut bytes = Vec::new();
    while !is_over {
        let Some(chunk) = chunks.next().await else { return Ok(bytes) };
        let chunk = chunk.map_err(|error| Problem::invalid(format!("the body is cut off: {error}")))?;
        is_over = bytes.len() + chunk.len() > BODY_BYTES_MAX;
        if !is_over {
            bytes.extend_from_slice(&chunk);
        }
    }
    drop(bytes);
    if is_sending {
        discard(chunks).await;
    }
    let message = format!("the body is over its limit of 16 MiB ({BODY_BYTES_MAX} bytes); make it smaller");
    Err(Error::new(ErrorCode::LimitExceeded, message).into())
}

/// Reads the rest of a body that is refused, for a moment.
pub async fn discard(mut chunks: BodyDataStream) {
    _ = tokio::time::timeout(DISCARD_WAIT_MAX, async { while let Some(Ok(_)) = chunks.next().await {} })
        .await;
}

fn parse<T: DeserializeOwned>(bytes: &[u8]) -> Result<T, Problem> {
    let json = match bytes.trim_ascii() {
        [] | b"null" => b"{}",
        json @ [b'{', ..] => json,
        _ => return Err(Problem::invalid("the body is not a JSON object; /openapi.json describes it")),
    };
    let mut reader = serde_json::Deserializer::from_slice(json);
    let object = serde_path_to_error::deserialize(&mut reader).map_err(|error| {
        let field = error.path().to_string();
        if OPERATOR_ONLY_FIELDS.contains(&field.as_str()) {
            Problem::forbidden(format!("only the server's operator chooses `{field}`; leave it out"))
        } else {
            Problem::invalid(format!("the body is wrong: {error}"))
        }
    })?;
    reader.end().map_err(|error| Problem::invalid(format!("the body is wrong: {error}")))?;
    Ok(object)
}
