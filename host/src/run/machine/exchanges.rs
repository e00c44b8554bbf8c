//! Lets an agent program's model requests through within the run's budget, and records each with what it cost.
//!
//! A loop passes its budget by at most one reply, and so does a program. A request's cost is known only afterwards,
//! so one that is in flight counts as the most that it could cost. Others wait unless there is room beside that.

use std::{
    collections::{BTreeMap, BTreeSet, VecDeque},
    sync::Arc,
};

use turnhost_contracts::{
    Error, ErrorCode, Usage,
    limits::CONTEXT_BYTES_MAX,
    record::{Content, Millis, Record, Spend, Stretch},
};

use super::{
    Action, Durability, Machine,
    reply::{priced, spend_of},
};
use crate::{
    model::{FailureKind, ModelError, ModelReply, Relayed},
    run::{ledger::BYTES_PER_TOKEN, program::DeltaEncoder},
};

/// Failed requests cost nothing, so no budget would end them.
const FAILURES_IN_A_ROW_MAX: u32 = 64;
/// Nor would one bound the journal, since a request can be large and cost little. It takes one full request of new
/// text, and this much more for each step.
const STORED_BYTES_PER_STEP: u64 = 4 << 20;
const LEFT_OUT_WARNINGS_MAX: usize = 16;

#[derive(Debug)]
pub(crate) enum ProgramInput {
    Request(ProgramRequest),
    /// The host refused a request for its form, for this reason.
    Refused(String),
    /// Follows [`ProgramAction::Relay`].
    Relayed {
        id: u64,
        relayed: Box<Relayed>,
    },
}

#[derive(Debug)]
pub(crate) struct ProgramRequest {
    /// The driver's name for it.
    pub(crate) id: u64,
    pub(crate) api: &'static str,
    pub(crate) body: Arc<str>,
    /// What the host has taken out of it, each as in `the field "x"`.
    pub(crate) left_out: Vec<String>,
}

#[derive(Debug)]
pub(crate) enum ProgramAction {
    /// Send the request to the model, as the run's step after `step`.
    Relay { id: u64, step: u32 },
    /// Turn away the requests that wait, and wind up those in flight. Each of those still gives its result.
    Close,
}

/// What this process knows of the program's requests, beyond the journal.
#[derive(Default)]
pub(super) struct Exchanges {
    waiting: VecDeque<ProgramRequest>,
    in_flight: BTreeMap<u64, InFlight>,
    /// Whether any request has come since the last [`ProgramAction::Close`].
    is_open: bool,
    encoder: DeltaEncoder,
    failures: u32,
    last_failure: Option<Error>,
    warned_of: BTreeSet<String>,
    /// The new text of all requests.
    stored_bytes: u64,
}

struct InFlight {
    number: u32,
    since: Millis,
    /// The most that it could consume.
    ceiling: Usage,
}

impl Exchanges {
    pub(super) fn any_in_flight(&self) -> bool {
        !self.in_flight.is_empty()
    }

    /// Why the latest request failed, if it did.
    pub(super) fn last_failure(&self) -> Option<&Error> {
        self.last_failure.as_ref()
    }
}

impl Machine {
    pub(super) fn on_program_input(&mut self, input: ProgramInput) {
        match input {
            ProgramInput::Request(request) => {
                self.exchanges.is_open = true;
                self.exchanges.waiting.push_back(request);
            }
            ProgramInput::Refused(_) if self.halt.is_some() => {}
            ProgramInput::Refused(reason) => {
                self.record_failure(None, Error::new(ErrorCode::WorkerFailed, reason))
            }
            ProgramInput::Relayed { id, relayed } => self.on_relayed(id, *relayed),
        }
    }

    /// A request that the budget stops gets no answer, so that the program is killed and does not fail by itself.
    pub(super) fn advance_requests(&mut self) {
        if !self.calls.any_running() && std::mem::take(&mut self.exchanges.is_open) {
            self.exchanges.waiting.clear();
            self.act(Action::Program(ProgramAction::Close));
        }
        while self.halt.is_none() && !self.exchanges.waiting.is_empty() {
            if self.exchanges.in_flight.is_empty() && self.park_if_budget_is_spent() {
                return;
            }
            let run = &self.ledger.run;
            let ceilings = self.exchanges.in_flight.values().map(|request| request.ceiling);
            if self.exchanges.any_in_flight() && !run.meter.has_room_beside(&run.setup.budget, ceilings) {
                return;
            }
            let allowed = CONTEXT_BYTES_MAX as u64 + u64::from(run.meter.steps) * STORED_BYTES_PER_STEP;
            if self.exchanges.stored_bytes > allowed {
                let message = format!(
                    "the program's requests have had more new text than the journal takes, which is {} MiB and {} MiB \
                     for each reply; have it send less",
                    CONTEXT_BYTES_MAX >> 20,
                    STORED_BYTES_PER_STEP >> 20
                );
                return self.fail(Error::new(ErrorCode::LimitExceeded, message));
            }
            if let Some(request) = self.exchanges.waiting.pop_front() {
                self.relay(request);
            }
        }
    }

    fn relay(&mut self, ProgramRequest { id, api, body, left_out }: ProgramRequest) {
        for what in left_out {
            let warned = &mut self.exchanges.warned_of;
            if warned.len() < LEFT_OUT_WARNINGS_MAX && warned.insert(what.clone()) {
                let message = format!(
                    "{what} is left out of the program's requests, since the host does not know it to be harmless"
                );
                self.record(Record::Warning { message }, None);
            }
        }
        let run = &self.ledger.run;
        let (number, bytes) = (run.program.requests + 1, body.len() as u64);
        let step = run.meter.steps + self.exchanges.in_flight.len() as u32;
        // The real window may be larger than the run's, but no token is shorter than a byte.
        let ceiling = priced(Usage::tokens(run.window.max(bytes), run.window), self.config.prices);
        let delta = self.exchanges.encoder.encode(number, &body);
        for stretch in &delta.stretches {
            self.exchanges.stored_bytes += match stretch {
                Stretch::Text(text) => text.len(),
                Stretch::Copy(offsets) => size_of_val(offsets),
            } as u64;
        }
        let record = Record::ProgramRequested {
            request: number,
            api: api.to_owned(),
            tokens: bytes / BYTES_PER_TOKEN,
        };
        self.record(record, Some(Content::Request(delta)));
        // Written first, so that a crash cannot hide what it costs.
        self.act(Action::Persist(Durability::Written));
        self.exchanges.in_flight.insert(id, InFlight { number, since: self.now, ceiling });
        self.act(Action::Program(ProgramAction::Relay { id, step }));
    }

    fn on_relayed(&mut self, id: u64, relayed: Relayed) {
        let Some(InFlight { number, since, .. }) = self.exchanges.in_flight.remove(&id) else { return };
        let duration_ms = self.now.saturating_sub(since);
        match relayed {
            Relayed::Reply(reply) => {
                let spend = spend_of(&reply, self.config.prices, self.estimated_input(number), duration_ms);
                self.record_answer(number, spend, false, reply);
                self.exchanges.last_failure = None;
            }
            Relayed::CutShort { reply, output_bytes, cause } => {
                self.record_cut(number, reply, output_bytes, duration_ms, &cause.message);
                self.exchanges.last_failure = Some(as_error(cause));
            }
            Relayed::Failed(error) => self.record_failure(Some(number), as_error(error)),
        }
        self.act(Action::Persist(Durability::Soon));
    }

    /// Charges for the requests that were in flight when an earlier host stopped.
    pub(super) fn charge_lost_requests(&mut self) {
        let is_lost =
            |number: &u32| self.exchanges.in_flight.values().all(|request| request.number != *number);
        let lost: Vec<_> = self.ledger.run.program.open.keys().copied().filter(is_lost).collect();
        for number in lost {
            self.record_cut(number, ModelReply::default(), 0, 0, "the host stopped");
        }
    }

    /// The provider may bill for it and has not said how much, so the host's estimate stands in.
    fn record_cut(
        &mut self,
        number: u32,
        reply: ModelReply,
        output_bytes: usize,
        duration_ms: u64,
        cause: &str,
    ) {
        let input =
            reply.usage.input_tokens.filter(|tokens| *tokens > 0).unwrap_or(self.estimated_input(number));
        let output = reply.usage.output_tokens.unwrap_or(0).max(output_bytes as u64 / BYTES_PER_TOKEN);
        let mut usage = Usage::tokens(input, output);
        usage.cached_tokens = reply.usage.cached_tokens;
        let usage = priced(usage, self.config.prices);
        self.record_answer(number, Spend { usage, estimate: Some(usage), duration_ms }, true, reply);
        let message =
            format!("the program's request {number} was cut short, so its tokens are an estimate: {cause}");
        self.record(Record::Warning { message }, None);
    }

    fn estimated_input(&self, number: u32) -> u64 {
        self.ledger.run.program.open.get(&number).copied().unwrap_or_default()
    }

    fn record_answer(&mut self, request: u32, spend: Spend, is_cut: bool, reply: ModelReply) {
        self.exchanges.failures = 0;
        let seed = self.ledger.run.location.seq.to_be_bytes();
        let message = self.message_of(ModelReply { provider_data: None, ..reply }, &seed);
        self.record(
            Record::ProgramAnswered { request, spend, is_cut },
            Some(Content::Reply(Box::new(message))),
        );
    }

    fn record_failure(&mut self, request: Option<u32>, error: Error) {
        self.record(Record::ProgramRefused { request }, Some(Content::Reason(error.message.clone())));
        self.exchanges.failures += 1;
        if self.exchanges.failures >= FAILURES_IN_A_ROW_MAX {
            let message =
                format!("{FAILURES_IN_A_ROW_MAX} requests of the program failed in a row. The last: {error}");
            self.fail(Error::new(error.code, message));
        }
        self.exchanges.last_failure = Some(error);
    }
}

fn as_error(ModelError { kind, message, .. }: ModelError) -> Error {
    let code = match kind {
        FailureKind::Fatal(code) => code,
        FailureKind::Transient { .. } => ErrorCode::ProviderUnavailable,
        FailureKind::Overflow { .. } | FailureKind::SmallerWindow { .. } => ErrorCode::ContextOverflow,
        FailureKind::Image | FailureKind::Reasoning => ErrorCode::ProviderRefused,
    };
    Error::new(code, message)
}
