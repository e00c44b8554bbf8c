//! Model calls: the checks before one, and the one retry layer for all providers.

use std::{ops::Range, sync::Arc, time::Duration};

use turnhost_contracts::{
    Error, ErrorCode, Message, ParkReason,
    limits::CONTEXT_BYTES_MAX,
    record::{Millis, Ordinal, Record, Source},
};
use turnhost_wire::{Handle, RefusalCode};

use super::{
    Action, Durability, HOST_NOTE_HEADING, Machine, generate::LoopHeader, halt::Halt, window::PromptCut,
    worker::Handled,
};
use crate::{
    model::{FailureKind, ModelError, ModelReply},
    run::backoff::ProviderPaused,
};

pub(super) const ATTEMPTS_MAX: u32 = 6;
const BACKOFF_FIRST_MS: u64 = 500;
/// A longer wait parks the run.
const WAIT_MAX: Duration = Duration::from_secs(120);
/// When to try a provider again that did not say.
const PARKED_WAIT: Duration = Duration::from_secs(60);

const STALL_NOTICE: &str = "Your recent calls have failed or have \
    repeated themselves. Try another approach, or stop and say what is in the way. The run will be paused otherwise.";

/// One attempt for the driver to make.
#[derive(Clone, Debug)]
pub(crate) struct ModelCall {
    pub(crate) messages: Arc<[Arc<Message>]>,
    pub(crate) kind: CallKind,
    /// How many replies the run has had.
    pub(crate) step: u32,
    /// The messages that were produced after a different prefix than they have now.
    pub(crate) rebased: Range<usize>,
    /// The index of the last placeholder.
    pub(crate) last_masked: Option<usize>,
    /// The model's window, in tokens.
    pub(crate) window: u64,
}

/// What precedes the messages of a call.
#[derive(Clone, Debug)]
pub(crate) enum CallKind {
    /// The run's preamble.
    Step,
    /// This system prompt, and no tools.
    Summary(&'static str),
    Loop(Arc<LoopHeader>),
}

impl ModelCall {
    pub(crate) fn is_summary(&self) -> bool {
        matches!(self.kind, CallKind::Summary(_))
    }

    /// The model to call, unless it is the run's.
    pub(crate) fn other_model(&self) -> Option<&String> {
        if let CallKind::Loop(header) = &self.kind { header.model.as_ref() } else { None }
    }
}

/// The model call that is in flight, or that has yet to be made or retried.
pub(super) struct Attempt {
    pub(super) purpose: Purpose,
    pub(super) call: ModelCall,
    /// Our estimate of the request.
    pub(super) tokens: u64,
    pub(super) number: u32,
    pub(super) unusable_replies: u32,
    /// How often the provider has refused an image or reasoning in it.
    pub(super) refusals: u32,
    state: AttemptState,
}

/// A summary that is being written.
pub(super) struct Summary {
    pub(super) replaced: Vec<Ordinal>,
    /// Those messages as plain text, which any provider accepts without a list of tools.
    pub(super) transcript: Vec<String>,
}

enum AttemptState {
    Calling {
        since: Millis,
    },
    Waiting {
        until: Millis,
    },
    /// It is left to the next host.
    Withheld,
}

pub(super) enum Purpose {
    Step(ContextChange),
    Summary(Summary),
    /// A request of the loop's own.
    Loop {
        key: String,
    },
}

/// A step's messages: the first `keep` of the live context, and then `append`.
pub(super) struct ContextChange {
    pub(super) keep: usize,
    pub(super) append: Vec<Ordinal>,
    /// The unread messages at the end of `append`.
    pub(super) delivered: Vec<Ordinal>,
}

impl Attempt {
    pub(super) fn retry_at(&self) -> Option<Millis> {
        match self.state {
            AttemptState::Waiting { until } => Some(until),
            AttemptState::Calling { .. } | AttemptState::Withheld => None,
        }
    }

    pub(super) fn is_in_flight(&self) -> bool {
        matches!(self.state, AttemptState::Calling { .. })
    }
}

impl Machine {
    /// Checks the list of messages that the worker has chosen, and begins the step's model call.
    pub(super) fn request_step(
        &mut self,
        id: u32,
        keep: usize,
        append: &[Handle],
    ) -> Result<Handled, RefusalCode> {
        let append = self.look_up(append)?;
        self.check_model_may_be_called()?;
        if self.ledger.stall.needs_notice() {
            self.record_note(Source::Host, [HOST_NOTE_HEADING, STALL_NOTICE].concat());
        }
        let (catalog, context) = (&self.ledger.catalog, &self.ledger.context);
        let kept = self.last_list().get(..keep).ok_or(RefusalCode::InvalidContext)?;
        let delivered: Vec<_> =
            self.ledger.unread.iter().filter(|unread| !append.contains(unread)).copied().collect();
        let list = [kept, &append, &delivered].concat();
        let keep =
            keep + list[keep..].iter().zip(&context.messages()[keep..]).take_while(|(a, b)| a == b).count();
        if !context.accepts(&list, keep, catalog) {
            return Err(RefusalCode::InvalidContext);
        }
        let tokens = catalog.tokens(&list);
        let size = context.size(tokens);
        if size > self.ledger.run.request_tokens_max() {
            return Err(self.overflow(&format!("the request would have about {size} tokens")));
        }
        // Images and reasoning are large for the tokens that they count as.
        let bytes = catalog.bytes(&list);
        if bytes > CONTEXT_BYTES_MAX {
            let detail = format!(
                "the request would have {} MiB, over the limit of {}",
                bytes >> 20,
                CONTEXT_BYTES_MAX >> 20
            );
            return Err(self.overflow(&detail));
        }
        let messages = match catalog.contents(&list) {
            Ok(messages) => messages.into(),
            Err(locations) => return Ok(Handled::NeedsMessages(locations)),
        };
        let (step, rebased) = (self.ledger.run.meter.steps, context.rebased_in(keep, list.len()));
        let mut call = ModelCall {
            messages,
            kind: CallKind::Step,
            step,
            rebased,
            last_masked: None,
            window: self.ledger.run.window,
        };
        let estimate = context.estimate(tokens);
        self.use_substitutes(&list, &mut call);
        let purpose = Purpose::Step(ContextChange { keep, append: list[keep..].to_vec(), delivered });
        Ok(self.begin_model_call(id, purpose, call, estimate))
    }

    /// Refuses a model call that is out of turn or beyond what the run may spend.
    pub(super) fn check_model_may_be_called(&mut self) -> Result<(), RefusalCode> {
        self.check_halt()?;
        if !self.ledger.run.batch.is_settled() {
            return Err(RefusalCode::OutOfTurn);
        }
        self.check_run_may_spend()
    }

    /// The same for a call that does not build on the live context, and so may be made while calls are open.
    pub(super) fn check_run_may_spend(&mut self) -> Result<(), RefusalCode> {
        self.check_halt()?;
        if self.attempt.is_some() {
            return Err(RefusalCode::OutOfTurn);
        }
        if !self.park_if_budget_is_spent() && self.ledger.stall.is_stuck() {
            let message = format!(
                "the last {} steps made no progress; steer the run, or resume it to give the model another chance",
                self.ledger.stall.stalled_steps
            );
            self.park(ParkReason::NoProgress, Error::new(ErrorCode::NoProgress, message));
        }
        self.check_halt()
    }

    /// The messages of a step whose reply has not come.
    pub(super) fn list_of(&self, step: &ContextChange) -> Vec<Ordinal> {
        [&self.ledger.context.messages()[..step.keep], &step.append].concat()
    }

    pub(super) fn begin_model_call(
        &mut self,
        id: u32,
        purpose: Purpose,
        call: ModelCall,
        tokens: u64,
    ) -> Handled {
        if let Some(session) = self.worker.session() {
            session.model_request = Some(id);
        }
        self.call_model(Attempt {
            purpose,
            call,
            tokens,
            number: 0,
            unusable_replies: 0,
            refusals: 0,
            state: AttemptState::Waiting { until: self.now },
        });
        Handled::Pending
    }

    pub(super) fn call_model(&mut self, mut attempt: Attempt) {
        // A run that stays only for its last snapshot must not begin a call, which it would then wait for too.
        if self.hand_back_by.is_some() && self.owes_a_snapshot() && !self.calls.any_running() {
            attempt.state = AttemptState::Withheld;
            self.attempt = Some(attempt);
            return;
        }
        attempt.number += 1;
        attempt.state = AttemptState::Calling { since: self.now };
        self.act(Action::CallModel(attempt.call.clone()));
        self.act(Action::Persist(Durability::Soon));
        self.attempt = Some(attempt);
    }

    pub(super) fn check_retry(&mut self) {
        if let Some(attempt) =
            self.attempt.take_if(|attempt| attempt.retry_at().is_some_and(|at| at <= self.now))
        {
            self.call_model(attempt);
        }
    }

    /// The id of the open `model`, `compact` or `generate` request, unless its worker has died since.
    pub(super) fn model_request(&mut self) -> Option<u32> {
        self.worker.session()?.model_request
    }

    pub(super) fn on_model_result(&mut self, result: Result<ModelReply, ModelError>) {
        let Some(attempt) = self.attempt.take() else { return };
        let AttemptState::Calling { since } = attempt.state else { return };
        let reply = match result {
            Ok(reply) => reply,
            Err(error) => return self.on_model_error(attempt, error),
        };
        let spend = self.spend(&attempt, &reply, self.now.saturating_sub(since));
        let cut = reply.filled_window.and_then(|window| self.judge_cut(&attempt, window));
        if let Some(PromptCut::Certain { window }) = cut {
            self.record(Record::ModelDiscarded { spend }, None);
            let message = format!("it kept {window} tokens of a prompt of about {}", attempt.tokens);
            return self.on_overflow(attempt, Some(window), message);
        }
        // A loop that sets its own cap must learn that it was reached.
        let may_be_empty = reply.truncated && matches!(attempt.purpose, Purpose::Loop { .. });
        let is_empty = reply.text.trim().is_empty() && (reply.calls.is_empty() || attempt.call.is_summary());
        if reply.defect.is_some() || (is_empty && !may_be_empty) {
            return self.on_unusable_reply(attempt, reply, spend);
        }
        if cut.is_some() {
            self.warn_of_cut_prompt(attempt.tokens, spend.usage.input_tokens.unwrap_or_default());
        }
        match attempt.purpose {
            Purpose::Step(step) => self.accept_reply(step, attempt.tokens, reply, spend),
            Purpose::Summary(summary) => self.accept_summary(&summary, &reply.text, spend),
            Purpose::Loop { ref key } => self.accept_loop_reply(key, &attempt, reply, spend),
        }
    }

    fn on_model_error(&mut self, attempt: Attempt, error: ModelError) {
        let message = error.message.clone();
        match error.kind {
            FailureKind::Fatal(code) => self.fail(Error::new(code, message)),
            FailureKind::Image | FailureKind::Reasoning => self.on_part_refused(attempt, error),
            FailureKind::Transient { retry_after }
                if attempt.number >= ATTEMPTS_MAX || retry_after > Some(WAIT_MAX) =>
            {
                let wait = retry_after.filter(|wait| *wait > PARKED_WAIT).unwrap_or(PARKED_WAIT);
                let when = match retry_after {
                    Some(asked) if asked > WAIT_MAX => {
                        format!("in {} s, as the provider asks", asked.as_secs())
                    }
                    _ => format!("when the provider is back; it failed {} attempts", attempt.number),
                };
                self.park_for_provider(format!("{message}. Resume the run {when}"), wait);
            }
            FailureKind::Transient { retry_after } => self.retry(attempt, message, retry_after),
            FailureKind::Overflow { window } => self.on_overflow(attempt, window, message),
            FailureKind::SmallerWindow { tokens } => self.on_smaller_window(attempt, tokens),
        }
    }

    /// A call that was never made is not one of the run's attempts.
    pub(super) fn on_provider_paused(&mut self, ProviderPaused { cause, wait }: ProviderPaused) {
        let Some(attempt) = self.attempt.take() else { return };
        let message =
            format!("{cause}. This host's runs leave the provider alone for {} s more", wait.as_secs());
        if wait > WAIT_MAX {
            return self.park_for_provider(message, wait);
        }
        self.retry(attempt, message, Some(wait));
        if let Some(attempt) = &mut self.attempt {
            attempt.number -= 1;
        }
    }

    fn park_for_provider(&mut self, message: String, wait: Duration) {
        let error = Error::new(ErrorCode::ProviderUnavailable, message);
        let retry_at = Some(self.now.saturating_add(wait.as_millis().min(u32::MAX.into()) as Millis));
        self.halt(Halt::Park { reason: ParkReason::Provider, error, retry_at });
    }

    pub(super) fn retry(&mut self, mut attempt: Attempt, reason: String, asked: Option<Duration>) {
        let wait_ms = asked.map(|wait| wait.as_millis() as u64).unwrap_or_else(|| {
            // The run's secret is as good a source of jitter as any, and keeps the machine deterministic.
            let noise = self.secret.derive("jitter", &[&self.ledger.run.location.seq.to_be_bytes()]);
            let ceiling = BACKOFF_FIRST_MS << (attempt.number - 1);
            ceiling - u64::from_be_bytes(noise) % (ceiling / 2)
        });
        self.record(Record::ModelRetry { attempt: attempt.number, reason, wait_ms }, None);
        attempt.state = AttemptState::Waiting { until: self.now + wait_ms };
        self.attempt = Some(attempt);
    }
}
