//! The route that runs one command in a sandbox, within bounds on its time and its output.

use std::{
    collections::BTreeMap,
    io,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use axum::{Json, extract::Path};
use serde::{Deserialize, Serialize};
use tokio::io::AsyncWrite;
use turnhost::{Error, ErrorCode};
use utoipa::ToSchema;

use super::{ApiState, body::JsonBody, problem::Problem, requests::Time};

pub const COMMANDS_MAX: usize = 64;
const OUTPUT_BYTES_MAX: usize = 1024 * 1024;
const TIMEOUT_DEFAULT: Duration = Duration::from_secs(120);
const TIMEOUT_MAX: Duration = Duration::from_secs(3600);

/// A program to run. Its `timeout` is two minutes unless set, and an hour at most.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Command {
    /// The program and its arguments. No shell reads them.
    #[schema(min_items = 1, examples(json!(["ls", "-l"])))]
    command: Vec<String>,
    /// Variables for this command.
    #[serde(default)]
    env: BTreeMap<String, String>,
    #[serde(default)]
    stdin: String,
    timeout: Option<Time>,
}

#[derive(Serialize, ToSchema)]
pub struct Executed {
    /// Null if the command ran out of time and was ended.
    #[schema(required)]
    exit_code: Option<i32>,
    /// Its first MiB, with U+FFFD for bytes that are not UTF-8.
    stdout: String,
    stderr: String,
    /// Whether either stream had more.
    truncated: bool,
}

/// Run a command in a sandbox
///
/// It is refused if the operator has a rule that asks about or denies `shell`.
#[utoipa::path(
    post, path = "/v1/sandboxes/{sandbox}/exec", tag = "sandboxes", request_body = Command,
    responses(
        (status = 200, description = "How the command ended", body = Executed),
        (status = 409, description = "An unfinished run holds the sandbox"),
        (status = 422, description = "The sandbox cannot be set up, or was stopped"),
        (status = 429, description = "Too many commands are running"),
    ),
)]
pub async fn run_command(
    api: ApiState,
    Path(sandbox): Path<String>,
    JsonBody(body): JsonBody<Command>,
) -> Result<Json<Executed>, Problem> {
    api.limits.command()?;
    let time = body.timeout.map_or(Ok(TIMEOUT_DEFAULT), Time::duration)?;
    if time > TIMEOUT_MAX {
        return Err(Problem::invalid("`timeout` is over its limit of an hour; give a shorter one"));
    }
    let sandbox = api.host.find_sandbox(&sandbox).await?;
    let _permit = api.commands.try_acquire().map_err(|_| {
        Error::new(ErrorCode::QueueFull, format!("{COMMANDS_MAX} commands are running; try again shortly"))
    })?;
    let (mut stdout, mut stderr) = (TruncatingWriter::default(), TruncatingWriter::default());
    let env: Vec<_> = body.env.iter().map(|(name, value)| (name.as_str(), value.as_str())).collect();
    let stdin = io::Cursor::new(body.stdin);
    let running = api.host.exec(sandbox, &body.command, &env, stdin, &mut stdout, &mut stderr);
    // Dropping the future ends the command and all that it started.
    let exit_code = tokio::time::timeout(time, running).await.ok().transpose()?;
    let truncated = stdout.is_truncated || stderr.is_truncated;
    Ok(Json(Executed { exit_code, stdout: stdout.text(), stderr: stderr.text(), truncated }))
}

/// Keeps the first [`OUTPUT_BYTES_MAX`] bytes, and discards the rest.
#[derive(Default)]
struct TruncatingWriter {
    bytes: Vec<u8>,
    is_truncated: bool,
}

impl TruncatingWriter {
    fn text(&self) -> String {
        String::from_utf8_lossy(&self.bytes).into_owned()
    }
}

impl AsyncWrite for TruncatingWriter {
    fn poll_write(mut self: Pin<&mut Self>, _: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let kept = bytes.len().min(OUTPUT_BYTES_MAX - self.bytes.len());
        self.bytes.extend_from_slice(&bytes[..kept]);
        self.is_truncated |= kept < bytes.len();
        Poll::Ready(Ok(bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.poll_flush(context)
    }
}
