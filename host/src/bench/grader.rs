//! Runs a task's Python grader, which is untrusted code, on what an agent left behind.

use std::{collections::BTreeMap, io::Cursor, path::Path, time::Duration};

use serde::Deserialize;
use serde_json::{Value, json};
use turnhost::{Error, ErrorCode, Host, NewSandbox, SandboxId};

use super::{
    harness::{Harness, LOCAL},
    invalid,
    trial::{Criteria, in_range},
};

const RUNNER: &str = include_str!("grader.py");
const OUTPUT_BYTES_MAX: usize = 1024 * 1024;
const FIND_PYTHON: &str = "import platform, sys; print(platform.python_version(), sys.executable)";

/// The interpreter that sandboxes have.
pub(super) struct Python {
    pub(super) version: String,
    /// Found before any agent runs: a version manager's shim would obey files in the workspace.
    executable: String,
}

#[derive(Deserialize)]
#[serde(rename_all = "lowercase")]
enum GraderOutput {
    Scores(BTreeMap<String, String>),
    Failure(String),
}

impl Python {
    pub(super) async fn find(host: &Host, sandbox: SandboxId) -> Result<Self, Error> {
        let ran = capture(host, sandbox, &["python3", "-I", "-c", FIND_PYTHON], Vec::new()).await?;
        let (version, executable) = ran.stdout.trim().split_once(' ').ok_or_else(|| {
            let message = format!(
                "graders need python3, and it does not run in the sandbox ({}); install it, and put it on PATH",
                ran.stderr.trim()
            );
            Error::new(ErrorCode::ToolUnavailable, message)
        })?;
        Ok(Self { version: version.to_owned(), executable: executable.to_owned() })
    }

    /// Calls the `grade` in `source`, once the agent's processes are gone.
    ///
    /// It has a sandbox of its own and its source comes through a pipe, so the agent can neither read it nor
    /// prepare its home. `-I` keeps the workspace's files from being imported in place of a library's.
    pub(super) async fn grade(
        &self,
        harness: &Harness<'_>,
        source: &str,
        transcript: &[Value],
        workspace: &Path,
        limit: Duration,
    ) -> Result<Criteria, Error> {
        let request = json!({ "source": source, "transcript": transcript, "workspace": workspace });
        let command = [&self.executable, "-I", "-B", "-X", "utf8", "-c", RUNNER];
        let ran = harness.in_sandbox(
            NewSandbox::default().driver(LOCAL).workspace(workspace),
            false,
            async |sandbox| {
                let running = capture(harness.host, sandbox.sandbox, &command, request.to_string().into());
                tokio::time::timeout(limit, running).await.map_err(|_| {
                    let limit = humantime::format_duration(limit);
                    let message =
                        format!("the grader ran for over {limit}; mend it, or raise --grader-timeout");
                    Error::new(ErrorCode::LimitExceeded, message)
                })?
            },
        );
        let ran = ran.await?;
        match serde_json::from_str(&ran.stdout) {
            Ok(GraderOutput::Scores(scores)) if scores.is_empty() => {
                Err(invalid("the grader returned no scores"))
            }
            Ok(GraderOutput::Scores(scores)) => scores.into_iter().map(check_score).collect(),
            Ok(GraderOutput::Failure(cause)) => Err(invalid(format!("the grader failed: {cause}"))),
            Err(_) => {
                let message =
                    format!("the grader exited with {} and no scores. {:.2000}", ran.code, ran.stderr);
                Err(invalid(message.trim()))
            }
        }
    }
}

fn check_score((name, text): (String, String)) -> Result<(String, f64), Error> {
    match text.parse().ok().and_then(in_range) {
        Some(score) => Ok((name, score)),
        None => Err(invalid(format!("the grader gave {name:?} the score {text}, which is not from 0 to 1"))),
    }
}

/// Refuses a suite whose graders an agent could read.
pub(super) async fn check_unreadable(host: &Host, sandbox: SandboxId, task_file: &Path) -> Result<(), Error> {
    let path = task_file.to_string_lossy();
    if capture(host, sandbox, &["sh", "-c", r#"exec < "$0""#, &path], Vec::new()).await?.code != 0 {
        return Ok(());
    }
    Err(invalid(format!(
        "an agent could read {path}, and with it the grader; move the suite to a folder that sandboxes cannot \
         read, or take it out of `sandbox.readable`"
    )))
}

struct Captured {
    code: i32,
    stdout: String,
    stderr: String,
}

async fn capture(
    host: &Host,
    sandbox: SandboxId,
    command: &[&str],
    stdin: Vec<u8>,
) -> Result<Captured, Error> {
    let command: Vec<_> = command.iter().map(|part| (*part).to_owned()).collect();
    // The buffers have a fixed size, and a command that overflows one is killed.
    let [mut stdout, mut stderr] =
        [(); 2].map(|()| Cursor::new(vec![0; OUTPUT_BYTES_MAX].into_boxed_slice()));
    let code = host.exec(sandbox, &command, &[], Cursor::new(stdin), &mut stdout, &mut stderr).await;
    let code = code.map_err(|error| match error.code {
        ErrorCode::OutputFailed => Error::new(ErrorCode::LimitExceeded, "the grader's answer is over 1 MiB"),
        _ => error,
    })?;
    let text = |buffer: Cursor<Box<[u8]>>| {
        String::from_utf8_lossy(&buffer.get_ref()[..buffer.position() as usize]).into_owned()
    };
    Ok(Captured { code, stdout: text(stdout), stderr: text(stderr) })
}
