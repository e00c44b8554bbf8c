//! The back-off that all of a host's runs share for one provider.
//!
//! When a provider asks for a pause, or fails three times in a row, no run calls it until the pause is over. Then one
//! run probes it. If that fails too, the next pause is twice as long.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
    time::{Duration, Instant},
};

use tokio::sync::Notify;
use turnhost_contracts::RunId;

/// Fewer failures may be one request's own fault, and must not hold up the others.
const FAILURES_BEFORE_PAUSE: u32 = 3;
/// How often in a row a provider that names its own pause is taken at its word, before pauses grow all the same.
const ASKED_PAUSES_TRUSTED: u32 = 5;
const PAUSE_FIRST: Duration = Duration::from_millis(500);
/// A longer wait that the provider asks for binds only the run that it asked, since it may be one model's quota.
const PAUSE_MAX: Duration = Duration::from_secs(300);
/// A probe that has shown nothing for this long is followed by another. A shorter wait is not worth a record.
const SHORT_WAIT: Duration = Duration::from_secs(5);

/// A host's back-offs, by provider.
#[derive(Default)]
pub(crate) struct Backoffs(Mutex<HashMap<String, Arc<Backoff>>>);

impl Backoffs {
    /// The one for the provider of `model`, which is named `PROVIDER/MODEL`.
    pub(crate) fn of(&self, model: &str) -> Arc<Backoff> {
        let provider = model.split('/').next().unwrap_or_default().to_owned();
        self.0.lock().unwrap_or_else(PoisonError::into_inner).entry(provider).or_default().clone()
    }
}

#[derive(Default)]
pub(crate) struct Backoff {
    state: Mutex<BackoffState>,
    changed: Notify,
}

#[derive(Default)]
struct BackoffState {
    /// Rises with each pause. Only a request that began since the last one says how the provider is now.
    round: u64,
    failures: u32,
    /// The pauses since the provider last answered.
    pauses: u32,
    /// When the next probe may go, and the failure that caused the pause.
    paused: Option<(Instant, String)>,
    /// The run that the provider asked for this very pause. It waits that out by itself, and so may probe whenever
    /// it is resumed.
    asked_run: Option<RunId>,
}

/// The right to make one request.
#[derive(Clone, Copy)]
pub(super) struct Ticket {
    round: u64,
    run: RunId,
}

/// A call that was not made, because its provider is not to be called for a while.
#[derive(Debug)]
pub(crate) struct ProviderPaused {
    pub(crate) cause: String,
    pub(crate) wait: Duration,
}

impl Backoff {
    /// Waits until a request may go, unless that would take long.
    pub(super) async fn admit(&self, run: RunId) -> Result<Ticket, ProviderPaused> {
        loop {
            let changed = self.changed.notified();
            let admitted = self.state().admit(Instant::now(), run);
            match admitted {
                Err(ProviderPaused { wait, .. }) if wait <= SHORT_WAIT => {
                    let _ = tokio::time::timeout(wait, changed).await;
                }
                admitted => return admitted,
            }
        }
    }

    /// The provider has begun to answer, or has refused the request for a reason of the request's own.
    pub(super) fn answered(&self, ticket: Ticket) {
        let mut state = self.state();
        if ticket.round == state.round {
            *state = BackoffState { round: state.round, ..BackoffState::default() };
            self.changed.notify_waiters();
        }
    }

    /// The request failed in a way that may pass, and the provider may have `asked` for a pause.
    pub(super) fn failed(&self, ticket: Ticket, cause: &str, asked: Option<Duration>) {
        self.state().fail(Instant::now(), ticket, cause, asked);
        self.changed.notify_waiters();
    }

    fn state(&self) -> MutexGuard<'_, BackoffState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl BackoffState {
    fn fail(&mut self, now: Instant, ticket: Ticket, cause: &str, asked: Option<Duration>) {
        let mut pause = asked.unwrap_or_default().min(PAUSE_MAX);
        if ticket.round == self.round {
            self.failures += 1;
            if pause.is_zero() && self.failures < FAILURES_BEFORE_PAUSE && self.paused.is_none() {
                return;
            }
            let trusted = if asked.is_some() { ASKED_PAUSES_TRUSTED } else { 0 };
            if let Some(doublings) = self.pauses.checked_sub(trusted) {
                pause = pause.max((PAUSE_FIRST * 2u32.pow(doublings.min(16))).min(PAUSE_MAX));
            }
            self.round += 1;
            self.pauses += 1;
        } else if self.paused.as_ref().is_none_or(|(until, _)| *until >= now + pause) {
            return;
        }
        tracing::debug!(?pause, "no run calls the provider for a while");
        self.asked_run = (asked >= Some(pause)).then_some(ticket.run);
        self.paused = Some((now + pause, cause.to_owned()));
    }

    fn admit(&mut self, now: Instant, run: RunId) -> Result<Ticket, ProviderPaused> {
        if let Some((until, cause)) = &mut self.paused {
            if now < *until && self.asked_run != Some(run) {
                return Err(ProviderPaused { cause: cause.clone(), wait: *until - now });
            }
            tracing::debug!("this run probes the provider");
            *until = now + SHORT_WAIT;
            self.asked_run = None;
        }
        Ok(Ticket { round: self.round, run })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn run(number: u8) -> RunId {
        RunId::from_random([number; 16])
    }

    #[test]
    fn pauses_double_up_to_a_limit_and_only_one_run_probes() {
        let (mut state, mut now, mut waits) = (BackoffState::default(), Instant::now(), Vec::new());
        for _ in 0..15 {
            let ticket = state.admit(now, run(1)).unwrap_or_else(|paused| {
                waits.push(paused.wait.as_millis() / 500);
                now += paused.wait;
                let probe = state.admit(now, run(1)).unwrap();
                assert!(state.admit(now, run(1)).is_err());
                probe
            });
            state.fail(now, ticket, "overloaded", None);
        }
        assert_eq!(waits, [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 600, 600]);
    }

    #[test]
    fn requests_that_were_in_flight_neither_end_a_pause_nor_double_it() {
        let (backoff, now, asked) = (Backoff::default(), Instant::now(), Duration::from_secs(7));
        let ticket = backoff.state().admit(now, run(1)).unwrap();
        (0..8).for_each(|_| backoff.state().fail(now, ticket, "slow down", Some(asked)));
        backoff.answered(ticket);
        assert_eq!(backoff.state().admit(now, run(2)).err().map(|paused| paused.wait), Some(asked));

        let probe = backoff.state().admit(now + asked, run(2)).unwrap();
        backoff.answered(probe);
        assert!(backoff.state().admit(now + asked, run(2)).is_ok());
    }
}
