//! Asks for approvals in place, on a terminal.

use std::io::{self, IsTerminal};

use turnhost::{Answer, ApprovalKind, Decision, Event, Host, PendingCall, Run, RunId};

use super::{keyboard, output::Console};
use crate::questions::{Questions, arguments};

const CHOICES: &str = "[y]es, [n]o and any reason, [a]lways in this thread, or [p]ark: ";

/// The terminal's prompts for a run's pending calls, one call at a time.
pub struct ApprovalPrompt<'a> {
    host: &'a Host,
    run: &'a Run,
    console: &'a Console,
    is_enabled: bool,
    waiting: Questions,
    /// Whether the next line is the answer about the first waiting call.
    is_asking: bool,
}

impl<'a> ApprovalPrompt<'a> {
    pub fn can_ask(console: &Console) -> bool {
        !console.json && console.stderr_is_terminal() && io::stdin().is_terminal()
    }

    pub async fn open(host: &'a Host, run: &'a Run, console: &'a Console) -> Self {
        let is_enabled = Self::can_ask(console);
        // A resumed run does not repeat its questions.
        let summary = if is_enabled { host.show(run.id()).await.ok() } else { None };
        let waiting = Questions::new(summary.map(|summary| summary.outcome.pending).unwrap_or_default());
        Self { host, run, console, is_enabled, waiting, is_asking: false }
    }

    pub fn observe(&mut self, event: &Event) {
        if !self.is_enabled {
            return;
        }
        let is_first_decided = self.waiting.observe(&event.kind);
        if is_first_decided && self.is_asking {
            self.is_asking = false;
            self.console.draw("\n");
        }
    }

    pub fn has_question(&self) -> bool {
        !self.is_asking && self.waiting.first().is_some()
    }

    pub fn is_asking(&self) -> bool {
        self.is_asking
    }

    pub async fn show_question(&self) {
        if let Some(call) = self.waiting.first() {
            self.console.note(&format!("\n{}", describe(self.host, self.run.id(), call).await));
        }
    }

    /// Asks about the call that has been shown. What was typed before is no answer.
    pub fn ask(&mut self) {
        keyboard::by_line();
        keyboard::discard();
        self.console.draw(CHOICES);
        self.is_asking = true;
    }

    pub async fn answer(&mut self, line: Option<String>) {
        let line = line.unwrap_or_else(|| "park".to_owned());
        let (word, reason) = line.trim().split_once(' ').unwrap_or((line.trim(), ""));
        let Some(asked) = self.waiting.first().cloned() else { return };
        let answer = match word.trim_end_matches([',', ':']).to_lowercase().as_str() {
            "y" | "yes" if reason.is_empty() => Answer::new(Decision::Approve).call(asked.call),
            "a" | "always" if reason.is_empty() => self.waiting.always(&asked),
            "n" | "no" if reason.is_empty() => Answer::new(Decision::Deny).call(asked.call),
            "n" | "no" => Answer::new(Decision::Deny).call(asked.call).reason(reason.trim()),
            "p" | "park" => {
                self.is_enabled = false;
                self.is_asking = false;
                self.waiting = Questions::default();
                return self.run.leave();
            }
            // The rest of a paste is no answer either.
            _ => return self.ask(),
        };
        self.is_asking = false;
        match self.host.decide(self.run.id(), answer).await {
            Ok(decided) => self.waiting.forget(&decided),
            Err(error) => self.console.print_error(&error),
        }
    }
}

/// All of what would run: the diff if there is one, and otherwise every argument in full.
pub async fn describe(host: &Host, run: RunId, call: &PendingCall) -> String {
    let PendingCall { tool, call: id, .. } = call;
    let heading = match call.kind {
        ApprovalKind::UnknownOutcome => {
            format!("{tool} ({id}) began and was cut short, and may have had its effect. Run it again?")
        }
        ApprovalKind::Result => {
            format!("{tool} ({id}) waits for its result from the program that has this tool:")
        }
        _ => format!("{tool} ({id}) needs approval:"),
    };
    let diff = host.diff(run, call).await.ok().flatten().filter(|diff| !diff.trim().is_empty());
    // The margin shows which lines are the model's, whatever they say.
    format!(
        "{heading}\n  │ {}",
        diff.unwrap_or_else(|| arguments(call)).trim_end_matches('\n').replace('\n', "\n  │ ")
    )
}
