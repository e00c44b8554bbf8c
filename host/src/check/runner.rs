//! Drives one run at a time through the facade, and checks the results.

use std::{ops::RangeInclusive, sync::Arc, time::Duration};

use turnhost_wire::Claim;

use super::fixtures::{Fixture, ModelAction, ScenarioState};
use crate::{
    Answer, Decision, Error, EventKind, Events, Host, Outcome, ParkReason, Resume, Run, RunId, RunStatus,
    ThreadId, Turn,
};

/// The host ends a silent worker well before this. This bounds one that sends frames and causes no event.
const EVENT_TIMEOUT: Duration = Duration::from_secs(180);

/// The result of an assertion.
pub(super) type Checked<T = ()> = Result<T, NotPassed>;

pub(super) enum NotPassed {
    /// What happened instead.
    Failed(String),
    /// Why the scenario cannot apply to this worker.
    LeftOut(String),
}

impl NotPassed {
    pub(super) fn leave_out_if(cannot_apply: bool, reason: &str) -> Checked {
        if cannot_apply { Err(Self::LeftOut(reason.to_owned())) } else { Ok(()) }
    }

    pub(super) fn after_kill_at(self, cut: usize) -> Self {
        match self {
            Self::Failed(failure) => Self::Failed(format!("after a kill at frame {}, {failure}", cut + 1)),
            left_out => left_out,
        }
    }
}

pub(super) fn require(holds: bool, failure: impl FnOnce() -> String) -> Checked {
    if holds { Ok(()) } else { Err(NotPassed::Failed(failure())) }
}

/// What a scenario uses to drive a run and to assert on it.
pub(super) struct Runner {
    host: Host,
    pub fixture: Arc<Fixture>,
    ids: Option<(RunId, ThreadId)>,
    /// The run, while it is being driven.
    live: Option<(Run, Events)>,
}

impl Runner {
    pub(super) fn new(host: Host, fixture: Arc<Fixture>) -> Self {
        Self { host, fixture, ids: None, live: None }
    }

    pub(super) async fn start(&mut self, state: ScenarioState, turn: impl Into<Turn>) -> Checked {
        let has_calls = state.actions.iter().any(|action| matches!(action, ModelAction::Reply(_)));
        let has_no_channel = self.holds_own_conversation() && self.fixture.dialect().channel.is_none();
        NotPassed::leave_out_if(
            has_calls && has_no_channel,
            "The loop offers the model no tool of the host's. If it parses commands, say how under [check] in its manifest.",
        )?;
        self.fixture.set(state);
        let run = self.host.start(turn).await.map_err(host_error)?;
        self.watch(run);
        Ok(())
    }

    /// Starts another turn in the last run's thread.
    pub(super) async fn follow_up(&mut self, state: ScenarioState, prompt: &str) -> Checked {
        self.start(state, Turn::new(prompt).thread(self.ids().1)).await
    }

    pub(super) async fn resume(&mut self) -> Checked {
        self.resume_with(Resume::default()).await
    }

    pub(super) async fn resume_with(&mut self, options: Resume) -> Checked {
        let run = self.host.resume_with(self.ids().0, options).await.map_err(host_error)?;
        self.watch(run);
        Ok(())
    }

    pub(super) async fn approve(&mut self) -> Checked {
        self.decide(Answer::new(Decision::Approve)).await
    }

    pub(super) async fn decide(&mut self, answer: Answer) -> Checked {
        self.host.decide(self.ids().0, answer).await.map(drop).map_err(host_error)
    }

    pub(super) async fn cancel(&mut self) -> Checked {
        self.host.cancel(self.ids().0).await.map(drop).map_err(host_error)
    }

    pub(super) async fn steer(&mut self, text: &str) -> Checked {
        self.host.steer(self.ids().0, text).await.map_err(host_error)
    }

    /// Steers the run while the model or a tool is held, and then releases that.
    pub(super) async fn steer_while_held(&mut self, text: &str) -> Checked {
        self.holds().await?;
        self.steer(text).await?;
        loop {
            match self.next_event().await? {
                EventKind::InputReceived { text: received, .. } if received == text => break,
                EventKind::RunStopped { outcome, .. } => return Err(too_early(&outcome)),
                _ => {}
            }
        }
        self.fixture.release.add_permits(1);
        Ok(())
    }

    /// Waits until the model or a tool is held.
    pub(super) async fn holds(&mut self) -> Checked {
        let fixture = self.fixture.clone();
        loop {
            tokio::select! {
                Ok(permit) = fixture.holding.acquire() => {
                    permit.forget();
                    return Ok(());
                }
                event = self.next_event() => if let EventKind::RunStopped { outcome, .. } = event? {
                    return Err(too_early(&outcome));
                },
            }
        }
    }

    /// Waits for the run to stop.
    pub(super) async fn outcome(&mut self) -> Checked<Outcome> {
        while !matches!(self.next_event().await?, EventKind::RunStopped { .. }) {}
        let (run, _) = self.live.take().expect("its events were just read");
        run.wait().await.map_err(host_error)
    }

    pub(super) async fn stops(&mut self, status: RunStatus) -> Checked<Outcome> {
        let outcome = self.outcome().await?;
        require(outcome.status == status, || {
            format!("the run should be {status}, but {}", describe(&outcome))
        })?;
        Ok(outcome)
    }

    pub(super) async fn parks(&mut self, reason: ParkReason) -> Checked {
        let outcome = self.stops(RunStatus::Parked).await?;
        require(outcome.reason == Some(reason), || {
            format!("the run should park for {reason}, but {}", describe(&outcome))
        })
    }

    pub(super) async fn completes(&mut self) -> Checked {
        self.stops(RunStatus::Completed).await?;
        require(self.fixture.state().actions.is_empty(), || {
            "the run completed before the model had said all it had to".into()
        })
    }

    pub(super) fn had_effects(&self, expected: &[&str]) -> Checked {
        let effects = &self.fixture.state().effects;
        require(effects == expected, || format!("the effects should be {expected:?}, but were {effects:?}"))
    }

    /// Requires the model's latest request to hold each of `texts`.
    pub(super) fn model_saw(&self, texts: &[&str]) -> Checked {
        let conversation = &self.fixture.state().conversation;
        let missing =
            texts.iter().find(|text| !conversation.iter().any(|message| message.text().contains(**text)));
        let lacking = if self.holds_own_conversation() { "requests lack" } else { "last request lacks" };
        missing.map_or(Ok(()), |text| Err(NotPassed::Failed(format!("the model's {lacking} {text:?}"))))
    }

    pub(super) fn replies(&self) -> usize {
        self.fixture.state().replies
    }

    /// Requires as many replies as a run has that is not disturbed.
    pub(super) fn had_replies_within(&self, expected: RangeInclusive<usize>) -> Checked {
        let replies = self.replies();
        require(expected.contains(&replies), || {
            format!("the model gave {replies} replies, and {} when the loop ran only once", expected.start())
        })
    }

    pub(super) fn holds_own_conversation(&self) -> bool {
        self.fixture.dialect().holds_own_conversation()
    }

    /// Leaves the scenario out for `reason` if it failed because a loop with its own conversation chose to stop.
    pub(super) fn unless_loop_stopped(&self, checked: Checked, reason: &str) -> Checked {
        let claim = self.fixture.state().claim.filter(|_| self.live.is_none());
        let may_give_up = self.fixture.dialect().hints.gives_up;
        match (checked, claim.filter(|_| self.holds_own_conversation())) {
            // A kit makes this claim for any exception, so only the manifest can tell a choice from a crash.
            (Err(NotPassed::Failed(failure)), Some(Claim::Failed)) if !may_give_up => {
                Err(NotPassed::Failed(format!(
                    "{failure}. If the loop gives up here on purpose, set `gives_up = true` under [check]"
                )))
            }
            (Err(NotPassed::Failed(failure)), Some(Claim::Completed | Claim::Failed)) => {
                Err(NotPassed::LeftOut(format!("{reason}: {failure}")))
            }
            (checked, _) => checked,
        }
    }

    /// Cancels a run that a failed scenario left running.
    pub(super) async fn clear(&mut self) {
        if let Some((run, _)) = self.live.take() {
            let _ = self.host.cancel(run.id()).await;
            let _ = run.wait().await;
        }
    }

    fn watch(&mut self, run: Run) {
        self.ids = Some((run.id(), run.thread()));
        let events = run.events();
        self.live = Some((run, events));
    }

    fn ids(&self) -> (RunId, ThreadId) {
        self.ids.expect("each scenario begins by starting a run")
    }

    /// A restart may hide a fault from the outcome, so any that the check did not cause is a failure.
    async fn next_event(&mut self) -> Checked<EventKind> {
        let (_, events) = self.live.as_mut().expect("each scenario starts or resumes before it waits");
        let event = tokio::time::timeout(EVENT_TIMEOUT, events.next()).await;
        let event = event
            .map_err(|_| NotPassed::Failed(format!("nothing happened for {} s", EVENT_TIMEOUT.as_secs())))?;
        let kind =
            event.ok_or_else(|| NotPassed::Failed("the host lost the run".into()))?.map_err(host_error)?.kind;
        let EventKind::WorkerFaulted { cause, stderr, .. } = &kind else { return Ok(kind) };
        let was_expected = std::mem::take(&mut self.fixture.state().expects_fault);
        match stderr.trim_end() {
            _ if was_expected => Ok(kind),
            "" => Err(NotPassed::Failed(cause.clone())),
            stderr => Err(NotPassed::Failed(format!("{cause}; its stderr ends:\n{stderr}"))),
        }
    }
}

fn host_error(error: Error) -> NotPassed {
    NotPassed::Failed(format!("the host could not go on: {error}"))
}

fn too_early(outcome: &Outcome) -> NotPassed {
    NotPassed::Failed(format!("the run should still be going, but {}", describe(outcome)))
}

fn describe(outcome: &Outcome) -> String {
    let reason = outcome.reason.map(|reason| format!(" for {reason}")).unwrap_or_default();
    let error = outcome.error.as_ref().map(|error| format!(": {error}")).unwrap_or_default();
    format!("it is {}{reason}{error}", outcome.status)
}
