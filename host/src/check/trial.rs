//! Drives one run at a time through the facade, and judges what comes of it.

use std::{sync::Arc, time::Duration};

use super::stage::{Scene, Stage};
use crate::{
    Answer, Decision, Error, EventKind, Events, Host, Outcome, ParkReason, Resume, Run, RunId, RunStatus,
    ThreadId, Turn,
};

/// The host ends a silent worker well before this. It bounds one that talks and causes no event.
const PATIENCE: Duration = Duration::from_secs(180);

/// The error says what happened instead.
pub(super) type Verdict<T = ()> = Result<T, String>;

pub(super) fn require(holds: bool, failure: impl FnOnce() -> String) -> Verdict {
    if holds { Ok(()) } else { Err(failure()) }
}

pub(super) struct Trial {
    host: Host,
    pub stage: Arc<Stage>,
    ids: Option<(RunId, ThreadId)>,
    /// The run, while it is being driven.
    live: Option<(Run, Events)>,
}

impl Trial {
    pub(super) fn new(host: Host, stage: Arc<Stage>) -> Self {
        Self { host, stage, ids: None, live: None }
    }

    pub(super) async fn start(&mut self, scene: Scene, turn: impl Into<Turn>) -> Verdict {
        self.stage.set(scene);
        let run = self.host.start(turn).await.map_err(refused)?;
        self.watch(run);
        Ok(())
    }

    /// Starts another turn in the last run's thread.
    pub(super) async fn follow_up(&mut self, scene: Scene, prompt: &str) -> Verdict {
        self.start(scene, Turn::new(prompt).thread(self.ids().1)).await
    }

    pub(super) async fn resume(&mut self) -> Verdict {
        self.resume_with(Resume::default()).await
    }

    pub(super) async fn resume_with(&mut self, options: Resume) -> Verdict {
        let run = self.host.resume_with(self.ids().0, options).await.map_err(refused)?;
        self.watch(run);
        Ok(())
    }

    pub(super) async fn approve(&mut self) -> Verdict {
        self.host.decide(self.ids().0, Answer::new(Decision::Approve)).await.map(drop).map_err(refused)
    }

    pub(super) async fn deny(&mut self, reason: &str) -> Verdict {
        self.host
            .decide(self.ids().0, Answer::new(Decision::Deny).reason(reason))
            .await
            .map(drop)
            .map_err(refused)
    }

    pub(super) async fn cancel(&mut self) -> Verdict {
        self.host.cancel(self.ids().0).await.map(drop).map_err(refused)
    }

    pub(super) async fn steer(&mut self, text: &str) -> Verdict {
        self.host.steer(self.ids().0, text).await.map_err(refused)
    }

    /// Has `text` arrive while the model or a tool holds, and then lets that go on.
    pub(super) async fn steer_while_held(&mut self, text: &str) -> Verdict {
        self.holds().await?;
        self.steer(text).await?;
        loop {
            match self.next_event().await? {
                EventKind::InputReceived { text: received, .. } if received == text => break,
                EventKind::RunStopped { outcome, .. } => return Err(too_early(&outcome)),
                _ => {}
            }
        }
        self.stage.release.add_permits(1);
        Ok(())
    }

    /// Waits until the model or a tool holds.
    pub(super) async fn holds(&mut self) -> Verdict {
        let stage = self.stage.clone();
        loop {
            tokio::select! {
                Ok(permit) = stage.holding.acquire() => {
                    permit.forget();
                    return Ok(());
                }
                event = self.next_event() => if let EventKind::RunStopped { outcome, .. } = event? {
                    return Err(too_early(&outcome));
                },
            }
        }
    }

    pub(super) async fn stops(&mut self, status: RunStatus) -> Verdict<Outcome> {
        while !matches!(self.next_event().await?, EventKind::RunStopped { .. }) {}
        let (run, _) = self.live.take().expect("its events were just read");
        let outcome = run.wait().await.map_err(refused)?;
        require(outcome.status == status, || {
            format!("the run should be {status}, but {}", describe(&outcome))
        })?;
        Ok(outcome)
    }

    pub(super) async fn parks(&mut self, reason: ParkReason) -> Verdict {
        let outcome = self.stops(RunStatus::Parked).await?;
        require(outcome.reason == Some(reason), || {
            format!("the run should park for {reason}, but {}", describe(&outcome))
        })
    }

    pub(super) async fn completes(&mut self) -> Verdict {
        self.stops(RunStatus::Completed).await?;
        require(self.stage.scene().cues.is_empty(), || {
            "the run completed before the model had said all it had to".into()
        })
    }

    pub(super) fn had_effects(&self, expected: &[&str]) -> Verdict {
        let effects = &self.stage.scene().effects;
        require(effects == expected, || format!("the effects should be {expected:?}, but were {effects:?}"))
    }

    /// Requires the model's latest request to hold each of `texts`.
    pub(super) fn model_saw(&self, texts: &[&str]) -> Verdict {
        let conversation = &self.stage.scene().conversation;
        let missing =
            texts.iter().find(|text| !conversation.iter().any(|message| message.text().contains(**text)));
        missing.map_or(Ok(()), |text| Err(format!("the model's last request lacks {text:?}")))
    }

    /// Ends a run that a failure left going.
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
    async fn next_event(&mut self) -> Verdict<EventKind> {
        let (_, events) = self.live.as_mut().expect("each scenario starts or resumes before it waits");
        let event = tokio::time::timeout(PATIENCE, events.next()).await;
        let event = event.map_err(|_| format!("nothing happened for {} s", PATIENCE.as_secs()))?;
        match event.ok_or("the host lost the run")?.map_err(refused)?.kind {
            EventKind::WorkerFaulted { cause, stderr, .. }
                if !std::mem::take(&mut self.stage.scene().owes_fault) =>
            {
                Err(if stderr.trim().is_empty() {
                    cause
                } else {
                    format!("{cause}; its stderr ends:\n{}", stderr.trim_end())
                })
            }
            kind => Ok(kind),
        }
    }
}

fn refused(error: Error) -> String {
    format!("the host could not go on: {error}")
}

fn too_early(outcome: &Outcome) -> String {
    format!("the run should still be going, but {}", describe(outcome))
}

fn describe(outcome: &Outcome) -> String {
    let reason = outcome.reason.map(|reason| format!(" for {reason}")).unwrap_or_default();
    let error = outcome.error.as_ref().map(|error| format!(": {error}")).unwrap_or_default();
    format!("it is {}{reason}{error}", outcome.status)
}
