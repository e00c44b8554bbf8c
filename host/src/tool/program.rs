//! The one tool of a run that has an agent program: it runs that program to its end. No model is offered it.

use std::sync::Arc;

use async_trait::async_trait;
use serde::Deserialize;
use serde_json::{Value, json};
use turnhost_contracts::ToolStatus;

use super::{
    AnyTool, CallContext, Effect, ToolDefinition, ToolOutput, contract::parse, live_output::LiveOutput,
    terminal::EscapeFilter,
};
use crate::{
    sandbox::{Exit, Sandbox},
    secret::{Mask, MaskStream},
};

pub(crate) const NAME: &str = "agent";
/// In a word of the command, this stands for the prompt.
pub(crate) const PROMPT: &str = "{prompt}";
pub(crate) const ARGUMENT_BYTES_MAX: usize = Sandbox::SCRIPT_BYTES_MAX;

/// With every byte escaped, it still fits a message.
const REPLY_BYTES_MAX: usize = 1024 * 1024;
const STDERR_BYTES_MAX: usize = 4096;

pub(crate) fn tool() -> Arc<dyn AnyTool> {
    Arc::new(Program)
}

struct Program;

#[derive(Deserialize)]
struct Arguments {
    command: Vec<String>,
    prompt: String,
}

#[async_trait]
impl AnyTool for Program {
    fn definition(&self) -> ToolDefinition {
        let properties = json!({
            "command": { "type": "array", "items": { "type": "string" }, "minItems": 1 },
            "prompt": { "type": "string" },
        });
        let description = "Runs an agent program to its end. Its own calls need no approval, and it cannot be \
                           recovered in mid-turn.";
        ToolDefinition::new(NAME, description, json!({ "type": "object", "properties": properties }))
            .effect(Effect::Sandbox)
    }

    async fn call(&self, arguments: Value, context: &CallContext) -> ToolOutput {
        match parse(arguments) {
            Ok(arguments) => run(arguments, context).await,
            Err(refusal) => refusal,
        }
    }
}

async fn run(Arguments { command, prompt }: Arguments, context: &CallContext) -> ToolOutput {
    let words: Vec<_> = command.iter().map(|word| word.replace(PROMPT, &prompt)).collect();
    let stdin = (!command.iter().any(|word| word.contains(PROMPT))).then_some(prompt.as_bytes());
    let mut stdout = Tail::new(&context.mask, REPLY_BYTES_MAX);
    let mut stderr = Tail::new(&context.mask, STDERR_BYTES_MAX);
    let (live, mut escapes) = (LiveOutput::new(context), EscapeFilter::default());
    let take_errors = |chunk: &[u8]| {
        let plain = escapes.push(chunk);
        live.push(&plain);
        stderr.push(&plain);
    };
    let running =
        context.sandbox.program(words, stdin, &context.cancel, |chunk| stdout.push(chunk), take_errors);
    let ending = live.during(running).await;
    let (stdout, stderr) = (stdout.finish(), stderr.finish());

    let (exit, limit) =
        ending.map_or_else(|error| (Err(error), None), |ending| (Ok(ending.exit), ending.limit));
    let (status, verdict) = match exit {
        Ok(Exit::Code(0)) => (ToolStatus::Ok, "The program finished.".to_owned()),
        Ok(Exit::Code(code)) => (ToolStatus::Error, format!("The program exited with the code {code}.")),
        Ok(Exit::NotStarted { reason, .. }) => {
            let remedy = "Install it where the sandbox has it: on PATH, in the image, or under `readable`";
            (ToolStatus::Error, format!("The program {} did not start: {reason}. {remedy}.", command[0]))
        }
        Ok(Exit::Killed { confirmed }) => {
            let caveat = if confirmed { "" } else { " Some of its processes may still be running." };
            (ToolStatus::Interrupted, format!("The program was killed. It may have had effects.{caveat}"))
        }
        Ok(Exit::Lost { reason }) => (
            ToolStatus::Unknown,
            format!("The sandbox was lost, so the program's outcome is unknown: {reason}."),
        ),
        Err(_) if context.cancel.is_cancelled() => return ToolOutput::interrupted(),
        Err(error) => (ToolStatus::Error, format!("The program did not finish: {error}.")),
    };
    let is_ok = status == ToolStatus::Ok;
    let hint = limit.or_else(|| context.sandbox.explain(&stderr).filter(|_| !is_ok));
    let mut lines = Vec::from_iter([verdict].into_iter().chain(hint));
    let stdout_end = &stdout[stdout.ceil_char_boundary(stdout.len().saturating_sub(STDERR_BYTES_MAX))..];
    for (name, text) in [("stdout", if is_ok { "" } else { stdout_end }), ("stderr", &stderr)] {
        if !text.trim().is_empty() {
            lines.push(format!("Its {name} ends:\n{}", text.trim_end()));
        }
    }
    ToolOutput { stdout: is_ok.then_some(stdout), ..ToolOutput::new(status, lines.join("\n")) }
}

/// The end of a stream. It is masked before it is cut, which could split a secret.
struct Tail {
    mask: MaskStream,
    bytes: Vec<u8>,
    bytes_max: usize,
    left_out: usize,
}

impl Tail {
    fn new(mask: &Mask, bytes_max: usize) -> Self {
        Self { mask: mask.stream(), bytes: Vec::new(), bytes_max, left_out: 0 }
    }

    fn push(&mut self, chunk: &[u8]) {
        self.bytes.extend_from_slice(&self.mask.push(chunk));
        if self.bytes.len() > 2 * self.bytes_max {
            self.cut();
        }
    }

    fn cut(&mut self) {
        self.left_out += self.bytes.drain(..self.bytes.len().saturating_sub(self.bytes_max)).len();
    }

    fn finish(mut self) -> String {
        self.bytes.extend(self.mask.finish());
        self.cut();
        let text = String::from_utf8_lossy(&self.bytes);
        match self.left_out {
            0 => text.into_owned(),
            bytes => format!("[The first {bytes} bytes are left out.]\n{text}"),
        }
    }
}
