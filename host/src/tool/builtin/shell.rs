//! The `shell` tool.

use std::time::Duration;

use async_trait::async_trait;
use serde::Deserialize;
use serde_json::{Value, json};
use turnhost_contracts::{ToolStatus, limits::RESULT_SHOWN_BYTES_MAX};

use super::{Capture, lost_note, parse, schema, secrets};
use crate::{
    process::shortage,
    sandbox::{Exit, Sandbox},
    tool::{
        AnyTool, CallContext, Effect, ToolDefinition, ToolOutput,
        live_output::LiveOutput,
        terminal::{EscapeFilter, RedrawFilter},
    },
};

const TIMEOUT_SECONDS_DEFAULT: f64 = 120.0;
const TIMEOUT_SECONDS_MAX: f64 = 24.0 * 60.0 * 60.0;

/// Room for the lines that follow the output.
const NOTES_BYTES_MAX: usize = 1024;

const ENDED_JOBS: &str = "The background jobs of earlier commands ended when the run paused or its turn ended. \
                          Files are as they were.";
const REPLACED: &str = "The sandbox was lost, and this is a new one. Check the workspace: it may lack the latest \
                        changes, and new commits and ignored files. Files outside it, and background jobs, are gone.";

/// It handles a cancel itself, so that it can confirm the kill and report the output so far.
pub(super) struct Shell;

#[derive(Deserialize)]
struct Arguments {
    command: String,
    timeout: Option<f64>,
}

#[async_trait]
impl AnyTool for Shell {
    fn definition(&self) -> ToolDefinition {
        let properties = json!({
            "command": {"type": "string"},
            "timeout": {"type": "number", "description": "Seconds; default 120"},
        });
        let description = "Run a command in a new shell in the workspace, with no stdin or terminal. Returns stdout \
                           and stderr. Redirect a background job's output to a file.";
        ToolDefinition::new("shell", description, schema(properties, &["command"])).effect(Effect::Sandbox)
    }

    async fn call(&self, arguments: Value, context: &CallContext) -> ToolOutput {
        match parse(arguments).and_then(check) {
            Ok((command, seconds)) => run(&command, seconds, context).await,
            Err(refusal) => refusal,
        }
    }
}

fn check(Arguments { command, timeout }: Arguments) -> Result<(String, f64), ToolOutput> {
    let seconds = timeout.unwrap_or(TIMEOUT_SECONDS_DEFAULT);
    let fault = if command.len() > Sandbox::SCRIPT_BYTES_MAX {
        let kib = Sandbox::SCRIPT_BYTES_MAX / 1024;
        format!("The command is over the limit of {kib} KiB. Put it in a file with `write`, and run that.")
    } else if command.contains('\0') {
        "A command cannot hold a NUL character.".into()
    } else if seconds <= 0.0 {
        "`timeout` must be more than 0 seconds.".into()
    } else {
        return Ok((command, seconds.min(TIMEOUT_SECONDS_MAX)));
    };
    Err(ToolOutput::new(ToolStatus::Invalid, fault))
}

async fn run(command: &str, seconds: f64, context: &CallContext) -> ToolOutput {
    if let Some(file) = secrets::endangered_file(command, context).await {
        return ToolOutput::error(format!(
            "The command did not run, since it names {file}: {}.",
            secrets::holds_a_secret()
        ));
    }
    let ended_jobs = context.sandbox.take_news_of_ended_jobs().then_some(ENDED_JOBS);
    let news = context.sandbox.take_news_of_replacement().then_some(REPLACED).or(ended_jobs);
    let mut output = Capture::new(context);
    let timeout = Duration::from_secs_f64(seconds);
    let (live, mut escapes, mut redraws) =
        (LiveOutput::new(context), EscapeFilter::default(), RedrawFilter::default());
    // Masking comes last, since colour codes may have split a secret.
    let take = |chunk: &[u8]| {
        let plain = escapes.push(chunk);
        live.push(&plain);
        output.push(&redraws.push(&plain));
    };
    let ending = live.during(context.sandbox.shell(command, timeout, &context.cancel, take)).await;
    output.push(&redraws.push(&escapes.finish()));
    output.push(&redraws.finish());
    let mut text = output.finish_within(RESULT_SHOWN_BYTES_MAX - NOTES_BYTES_MAX);
    let (exit, limit) = match ending {
        Ok(ending) => (Ok(ending.exit), ending.limit),
        Err(error) => (Err(error), None),
    };
    let (status, verdict) = match exit {
        Ok(Exit::Code(0)) => (ToolStatus::Ok, text.is_empty().then(|| "No output.".into())),
        Ok(Exit::Code(code)) => (ToolStatus::Error, Some(format!("Exit code {code}."))),
        Ok(Exit::NotStarted { reason, .. }) => {
            (ToolStatus::Error, Some(format!("The shell did not start: {reason}.")))
        }
        Ok(Exit::Killed { confirmed }) => {
            let (status, cause) = if context.cancel.is_cancelled() {
                (ToolStatus::Interrupted, "was interrupted".into())
            } else {
                (ToolStatus::TimedOut, format!("passed its timeout of {seconds} s"))
            };
            let caveat = if confirmed { "" } else { " Some of its processes may still be running." };
            (status, Some(format!("The command {cause} and was killed. It may have had an effect.{caveat}")))
        }
        Ok(Exit::Lost { reason }) => (ToolStatus::Unknown, Some(lost_note(&reason))),
        Err(error) if shortage::is_shortage(&error) => {
            (ToolStatus::Interrupted, Some("The command was interrupted before it started.".into()))
        }
        Err(error) => (ToolStatus::Error, Some(format!("The command did not finish: {error}."))),
    };
    let hint = match limit {
        None if status != ToolStatus::Ok => context.sandbox.explain(&text),
        // The exit code is only the last command's, so an earlier one may have been refused.
        None => text.lines().rfind(|line| is_refusal(line)).and_then(|line| context.sandbox.explain(line)),
        limit => limit,
    };
    for note in verdict.into_iter().chain(hint).chain(news.map(str::to_owned)) {
        if !text.is_empty() && !text.ends_with('\n') {
            text.push('\n');
        }
        text.push_str(&format!("[{note}]"));
    }
    ToolOutput::new(status, text)
}

/// Whether a line ends as a program's own complaint about a file does.
fn is_refusal(line: &str) -> bool {
    line.ends_with(": Permission denied") || line.ends_with(": Read-only file system")
}
