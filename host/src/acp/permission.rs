//! Sends a run's approvals to the client as permission requests, one at a time and in the model's order.

use futures_util::{FutureExt, future::BoxFuture};
use turnhost::{Answer, Decision, Error, ErrorCode, EventKind, Host, PendingCall, RunId};
use turnhost_protocols::acp::schema::{
    PermissionOption, PermissionOptionKind, RequestPermissionOutcome, RequestPermissionRequest,
    ToolCallUpdate,
};

use super::{
    SessionClient,
    updates::{describe, fenced},
};
use crate::{
    printable::printable,
    questions::{Questions, arguments},
};

const ONCE: &str = "allow_once";
const ALWAYS: &str = "allow_always";

#[derive(Clone, Copy)]
pub(super) enum PermissionChoice {
    Once,
    Always,
    Deny,
    CancelTurn,
}

pub(super) struct Permissions<'a> {
    host: &'a Host,
    run: RunId,
    client: &'a SessionClient,
    waiting: Questions,
    /// The request in flight, about the first waiting call. Dropping it withdraws it.
    asking: Option<BoxFuture<'a, PermissionChoice>>,
}

impl<'a> Permissions<'a> {
    pub(super) fn new(host: &'a Host, run: RunId, client: &'a SessionClient) -> Self {
        Self { host, run, client, waiting: Questions::default(), asking: None }
    }

    pub(super) fn observe(&mut self, event: &EventKind) {
        if self.waiting.observe(event) {
            self.asking = None;
        }
    }

    /// Waits for the person's answer, or for ever if nothing waits for one. Cancel-safe.
    pub(super) async fn choice(&mut self) -> PermissionChoice {
        let Some(call) = self.waiting.first() else { return std::future::pending().await };
        let choice = self
            .asking
            .get_or_insert_with(|| ask(self.host, self.run, self.client, call.clone()).boxed())
            .await;
        self.asking = None;
        choice
    }

    pub(super) async fn decide(&mut self, choice: PermissionChoice) -> Result<(), Error> {
        let Some(asked) = self.waiting.first() else { return Ok(()) };
        let answer = match choice {
            PermissionChoice::Once => Answer::new(Decision::Approve).call(asked.call),
            PermissionChoice::Always => self.waiting.always(asked),
            PermissionChoice::Deny | PermissionChoice::CancelTurn => {
                Answer::new(Decision::Deny).call(asked.call)
            }
        };
        let asked = asked.call;
        match self.host.decide(self.run, answer).await {
            Ok(decided) => self.waiting.forget(&[&decided[..], &[asked]].concat()),
            // Someone else decided first. If that was another call, this one is asked about again.
            Err(error) if matches!(error.code, ErrorCode::Conflict | ErrorCode::RunFinished) => {
                self.waiting = Questions::new(self.host.show(self.run).await?.outcome.pending);
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

async fn ask(host: &Host, run: RunId, client: &SessionClient, call: PendingCall) -> PermissionChoice {
    // All of what would run: the diff if there is one, and otherwise every argument in full.
    let diff = host.diff(run, &call).await.ok().flatten().filter(|diff| !diff.trim().is_empty());
    let shown = match diff {
        Some(diff) => fenced("diff", &printable(&diff)),
        None => fenced("", &printable(&arguments(&call))),
    };
    let fields = describe(&call.tool, &call.arguments).content(vec![shown]);
    let always = format!("Always allow {} in this session", call.tool);
    let options = vec![
        PermissionOption::new(ONCE, "Allow", PermissionOptionKind::AllowOnce),
        PermissionOption::new(ALWAYS, always, PermissionOptionKind::AllowAlways),
        PermissionOption::new("reject_once", "Deny", PermissionOptionKind::RejectOnce),
    ];
    let request = RequestPermissionRequest::new(
        client.session.clone(),
        ToolCallUpdate::new(call.call.to_string(), fields),
        options,
    );
    match client.connection.request_permission(request).await.map(|response| response.outcome) {
        Ok(RequestPermissionOutcome::Selected(chosen)) if &*chosen.option_id.0 == ONCE => {
            PermissionChoice::Once
        }
        Ok(RequestPermissionOutcome::Selected(chosen)) if &*chosen.option_id.0 == ALWAYS => {
            PermissionChoice::Always
        }
        Ok(RequestPermissionOutcome::Cancelled) => PermissionChoice::CancelTurn,
        // A client that is gone has denied nothing, and the model must not be called again for it.
        Err(error) if turnhost_protocols::acp::is_incoming_transport_closed(&error) => {
            PermissionChoice::CancelTurn
        }
        // Only an explicit approval lets a call run.
        _ => PermissionChoice::Deny,
    }
}
