//! Leads a run that has an agent program in place of a worker.
//!
//! The program's whole life is one call, which the host proposes. So what holds for any effect holds for it: its intent
//! is synced first, a cancel kills it, and after a crash its outcome is unknown. A program that did not reach its end
//! can only start over, as a new call, and that always waits for a person.

use serde_json::json;
use turnhost_contracts::{
    ApprovalKind, Assistant, Decision, Error, ErrorCode, Message, Role, ToolCall, ToolStatus,
    record::{Content, Ordinal, Record, Source},
};
use turnhost_wire::Claim;

use super::{Machine, calls::Calls, worker::Worker};
use crate::{
    run::ledger::Stage,
    tool::program::{ARGUMENT_BYTES_MAX, NAME},
};

/// How much a program is told of its thread's earlier messages, in all and of each.
const HISTORY_BYTES_MAX: usize = 64 * 1024;
const HISTORY_MESSAGE_BYTES_MAX: usize = 16 * 1024;
/// Room in an argument for the headings, and for what the manifest puts around the prompt.
const FRAMING_BYTES: usize = 8 * 1024;

impl Machine {
    pub(super) fn runs_a_program(&self) -> bool {
        let setup = &self.ledger.run.setup;
        setup.runs_a_program() && setup.undoes.is_none()
    }

    pub(super) fn advance_program(&mut self) {
        if !self.runs_a_program() {
            return;
        }
        self.charge_lost_requests();
        while self.move_program_on() {
            self.advance_calls();
        }
        self.advance_requests();
        // The host makes the claim that a worker would.
        let batch = &self.ledger.run.batch;
        let parks = batch.has_question() && !self.config.attended && self.hand_back_by.is_none();
        let claim = batch.answer().map(|_| Claim::Completed).or(parks.then_some(Claim::Parked));
        self.worker = Worker::Absent { claim };
    }

    /// Says whether there is now a call to advance.
    fn move_program_on(&mut self) -> bool {
        let (run, catalog) = (&self.ledger.run, &self.ledger.catalog);
        let Some(call) = run.batch.calls().first() else {
            return run.batch.answer().is_none() && self.propose_program();
        };
        let Some(result) = run.batch.result(0) else {
            return self.halt.is_none() && self.ask_or_run_program();
        };
        let is_denied =
            run.questions.iter().any(|it| it.call == call.call && it.decision == Some(Decision::Deny));
        match (catalog.info(result).result.map(|(_, status)| status), self.program_stdout.take()) {
            _ if is_denied => {
                let message = "the program did not reach its end, and running it again was denied";
                self.fail(Error::new(ErrorCode::WorkerFailed, message));
            }
            (Some(ToolStatus::Ok), Some(stdout)) => {
                self.record_message(
                    Record::MessageAdded { source: Source::Program },
                    Message::assistant(stdout),
                );
            }
            (Some(ToolStatus::Ok | ToolStatus::Interrupted | ToolStatus::Unknown), _) => {
                return self.propose_program();
            }
            // Its last request may yet show why it failed.
            _ if self.exchanges.any_in_flight() => {}
            _ => self.fail(self.program_failure(result)),
        }
        false
    }

    fn propose_program(&mut self) -> bool {
        if self.park_if_budget_is_spent() || self.halt.is_some() {
            return false;
        }
        let id = self.mint_call_id(&[&self.ledger.run.location.seq.to_be_bytes()]);
        let arguments = json!({ "command": self.config.program, "prompt": self.program_prompt() });
        let mut proposal = Assistant::default();
        proposal.calls.push(ToolCall::new(id, NAME, arguments));
        self.record_message(Record::MessageAdded { source: Source::Program }, Message::Assistant(proposal));
        self.calls = Calls::default();
        true
    }

    /// Says whether the call is newly handed to [`Machine::advance_calls`].
    fn ask_or_run_program(&mut self) -> bool {
        let run = &self.ledger.run;
        if run.program.has_begun && *run.batch.stage(0) == Stage::Proposed {
            let ToolCall { call, tool, arguments, .. } = run.batch.calls()[0].clone();
            let record = Record::ApprovalRequested { call, tool, kind: ApprovalKind::UnknownOutcome };
            self.record(record, Some(Content::Arguments(arguments)));
        }
        self.calls.name_first()
    }

    /// A program that gives up after a failed request most likely does so for that.
    fn program_failure(&self, result: Ordinal) -> Error {
        let told = self.text_of(result).unwrap_or_else(|| "The program failed.".to_owned());
        match self.exchanges.last_failure() {
            Some(Error { code, message, .. }) => {
                Error::new(*code, format!("the program's last request failed: {message}\n{told}"))
            }
            None => Error::new(ErrorCode::WorkerFailed, told),
        }
    }

    /// The task word for word. A program has no memory of its thread, so the latest of that comes first, if it has any.
    fn program_prompt(&self) -> String {
        let run = &self.ledger.run;
        let task = run.task.iter().map(|(_, message)| message.text()).collect::<Vec<_>>().join("\n\n");
        let mut room = HISTORY_BYTES_MAX.min(ARGUMENT_BYTES_MAX.saturating_sub(task.len() + FRAMING_BYTES));
        let mut history = Vec::new();
        for &ordinal in self.ledger.context.messages().iter().chain(&self.ledger.unread).rev() {
            let speaker = match self.ledger.catalog.info(ordinal).role {
                _ if run.task.iter().any(|(own, _)| *own == ordinal) => continue,
                Role::User => "User",
                Role::Assistant => "You",
                Role::Tool => continue,
                _ => "Note",
            };
            let Some(text) = self.text_of(ordinal).filter(|text| !text.trim().is_empty()) else { continue };
            let start = text.ceil_char_boundary(text.len().saturating_sub(HISTORY_MESSAGE_BYTES_MAX));
            let gap = if start > 0 { "[…] " } else { "" };
            let entry = format!("{speaker}: {gap}{}\n\n", text[start..].trim().replace('\0', "\u{fffd}"));
            let Some(left) = room.checked_sub(entry.len()) else { break };
            room = left;
            history.push(entry);
        }
        if history.is_empty() {
            return task;
        }
        history.reverse();
        format!("Earlier in this conversation:\n\n{}The task now:\n\n{task}", history.concat())
    }

    fn text_of(&self, message: Ordinal) -> Option<String> {
        Some(self.ledger.catalog.contents(&[message]).ok()?.first()?.text().to_owned())
    }
}
