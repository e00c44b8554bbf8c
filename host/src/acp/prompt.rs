//! Answers one prompt: starts a run, relays its events and questions, and says why it stopped.

use std::sync::Arc;

use serde_json::{Value, json};
use turnhost::{Error, ErrorCode, Outcome, ParkReason, Run, RunStatus, Turn};
use turnhost_protocols::acp::schema::{PromptResponse, StopReason};

use super::{
    SessionClient,
    permission::{PermissionChoice, Permissions},
    session::{Session, SessionClaim},
    updates::{Updates, host_notice},
    usage::{self, UsageMeter},
};

pub(super) struct Prompt {
    pub(super) session: Arc<Session>,
    pub(super) claim: SessionClaim,
    pub(super) client: SessionClient,
    pub(super) turn: Turn,
}

impl Prompt {
    /// The session is free again when this returns, so the client may prompt as soon as it has the answer.
    pub(super) async fn answer(mut self) -> Result<Value, Error> {
        let turn = std::mem::take(&mut self.turn);
        let outcome = self.run(turn).await;
        let usage = outcome.as_ref().ok().and_then(|outcome| usage::of_turn(outcome.usage));
        let mut response = json!(PromptResponse::new(self.stop_reason(outcome)?));
        if let Some(usage) = usage {
            response["usage"] = usage;
        }
        Ok(response)
    }

    fn stop_reason(&self, outcome: Result<Outcome, Error>) -> Result<StopReason, Error> {
        // The protocol wants this reason after a cancel, whatever else happened meanwhile.
        if self.claim.cancel.is_cancelled() {
            return Ok(StopReason::Cancelled);
        }
        let Outcome { status, reason, error, .. } = outcome?;
        let cause = match (status, reason) {
            (RunStatus::Completed, _) => return Ok(StopReason::EndTurn),
            (RunStatus::Cancelled, _) => return Ok(StopReason::Cancelled),
            (_, Some(ParkReason::Budget)) => "its budget is spent",
            (_, Some(ParkReason::NoProgress)) => "the model's calls were getting nowhere",
            _ => {
                return Err(
                    error.unwrap_or_else(|| Error::new(ErrorCode::Internal, format!("the run is {status}")))
                );
            }
        };
        self.client.send_updates([host_notice(&format!(
            "This turn was ended because {cause}. Send a message to go on."
        ))]);
        Ok(StopReason::MaxTurnRequests)
    }

    async fn run(&self, turn: Turn) -> Result<Outcome, Error> {
        let meter = UsageMeter::new(self.session.cost_usd().await?);
        let run = self.session.start(turn).await?;
        let id = run.id();
        let outcome = match self.relay(&run, meter).await {
            Ok(()) => run.wait().await,
            Err(error) => Err(error),
        };
        // A client cannot resume a run, and an unfinished one would refuse its next prompt.
        if !outcome.as_ref().is_ok_and(|outcome| outcome.status.is_finished())
            && let Err(error) = self.session.host.cancel(id).await
        {
            tracing::warn!("run {id} is left unfinished: {error}");
        }
        outcome
    }

    async fn relay(&self, run: &Run, mut meter: UsageMeter) -> Result<(), Error> {
        let host = &self.session.host;
        let mut events = run.events();
        let mut updates = Updates::new(&self.session.workspace);
        let mut permissions = Permissions::new(host, run.id(), &self.client);
        let mut is_cancelled = false;
        loop {
            tokio::select! {
                biased;
                () = self.claim.cancel.cancelled(), if !is_cancelled => {
                    is_cancelled = true;
                    host.cancel(run.id()).await?;
                }
                event = events.next() => {
                    let Some(event) = event.transpose()? else { return Ok(()) };
                    self.client.send_updates(updates.live(&event.kind));
                    self.client.send_updates(meter.observe(host, &event.kind));
                    permissions.observe(&event.kind);
                }
                choice = permissions.choice(), if !is_cancelled => match choice {
                    PermissionChoice::CancelTurn => self.claim.cancel.cancel(),
                    choice => permissions.decide(choice).await?,
                },
            }
        }
    }
}
