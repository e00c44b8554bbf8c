//! Puts a run's approvals to the client as permission requests, one at a time and in the model's order.

use agent_client_protocol::v1::schema::{
    PermissionOption, PermissionOptionKind, RequestPermissionOutcome, RequestPermissionRequest,
    ToolCallUpdate,
};
use futures_util::{FutureExt, future::BoxFuture};
use turnhost::{Answer, Decision, Error, ErrorCode, EventKind, Host, PendingCall, RunId};

use super::{
    Peer,
    updates::{describe, fenced},
};
use crate::{
    printable::printable,
    questions::{Questions, arguments},
};

const ONCE: &str = "allow_once";
const ALWAYS: &str = "allow_always";

#[derive(Clone, Copy)]
pub(super) enum Choice {
    Once,
    Always,
    Deny,
    CancelTurn,
}

pub(super) struct Permissions<'a> {
    host: &'a Host,
    run: RunId,
    peer: &'a Peer,
    waiting: Questions,
    /// The request about the first of those. Dropping it withdraws it.
    asking: Option<BoxFuture<'a, Choice>>,
}

impl<'a> Permissions<'a> {
    pub(super) fn new(host: &'a Host, run: RunId, peer: &'a Peer) -> Self {
        Self { host, run, peer, waiting: Questions::default(), asking: None }
    }

    pub(super) fn observe(&mut self, event: &EventKind) {
        if self.waiting.observe(event) {
            self.asking = None;
        }
    }

    /// Waits for the person's answer, or for ever if nothing waits for one. Cancel-safe.
    pub(super) async fn choice(&mut self) -> Choice {
        let Some(call) = self.waiting.first() else { return std::future::pending().await };
        let choice = self
            .asking
            .get_or_insert_with(|| ask(self.host, self.run, self.peer, call.clone()).boxed())
            .await;
        self.asking = None;
        choice
    }

    pub(super) async fn decide(&mut self, choice: Choice) -> Result<(), Error> {
        let Some(asked) = self.waiting.first() else { return Ok(()) };
        let answer = match choice {
            Choice::Once => Answer::new(Decision::Approve).call(asked.call),
            Choice::Always => self.waiting.always(asked),
            Choice::Deny | Choice::CancelTurn => Answer::new(Decision::Deny).call(asked.call),
        };
        let asked = asked.call;
        match self.host.decide(self.run, answer).await {
            Ok(decided) => self.waiting.forget(&[&decided[..], &[asked]].concat()),
            // Someone else was first. If that was about another of the calls, this one is asked about again.
            Err(error) if matches!(error.code, ErrorCode::Conflict | ErrorCode::RunFinished) => {
                self.waiting = Questions::new(self.host.show(self.run).await?.outcome.pending);
            }
            Err(error) => return Err(error),
        }
        Ok(())
    }
}

async fn ask(host: &Host, run: RunId, peer: &Peer, call: PendingCall) -> Choice {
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
        peer.session.clone(),
        ToolCallUpdate::new(call.call.to_string(), fields),
        options,
    );
    match peer.connection.send_request(request).block_task().await.map(|response| response.outcome) {
        Ok(RequestPermissionOutcome::Selected(chosen)) if &*chosen.option_id.0 == ONCE => Choice::Once,
        Ok(RequestPermissionOutcome::Selected(chosen)) if &*chosen.option_id.0 == ALWAYS => Choice::Always,
        Ok(RequestPermissionOutcome::Cancelled) => Choice::CancelTurn,
        // A client that is gone has denied nothing, and the model must not be called again for it.
        Err(error) if agent_client_protocol::is_incoming_transport_closed(&error) => Choice::CancelTurn,
        // Nothing but a clear yes lets a call run.
        _ => Choice::Deny,
    }
}
