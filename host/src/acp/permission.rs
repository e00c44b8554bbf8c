//! Puts a run's approvals to the client as permission requests, one at a time and in the model's order.

use std::collections::VecDeque;

use agent_client_protocol::v1::schema::{
    PermissionOption, PermissionOptionKind, RequestPermissionOutcome, RequestPermissionRequest,
    ToolCallUpdate,
};
use futures_util::{FutureExt, future::BoxFuture};
use serde_json::Value;
use turnhost::{Answer, Decision, Error, ErrorCode, EventKind, Host, PendingCall, RunId, ToolCall};

use super::{
    Peer,
    updates::{describe, fenced},
};
use crate::printable::printable;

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
    waiting: VecDeque<PendingCall>,
    /// The request about the first of those. Dropping it withdraws it.
    asking: Option<BoxFuture<'a, Choice>>,
}

impl<'a> Permissions<'a> {
    pub(super) fn new(host: &'a Host, run: RunId, peer: &'a Peer) -> Self {
        Self { host, run, peer, waiting: VecDeque::new(), asking: None }
    }

    pub(super) fn observe(&mut self, event: &EventKind) {
        match event {
            EventKind::ApprovalRequested { call, tool, arguments, kind, .. } => self
                .waiting
                .push_back(PendingCall::new(&ToolCall::new(*call, tool, arguments.clone()), *kind)),
            // It can be settled from elsewhere too, as by `turnhost approve`.
            EventKind::ApprovalDecided { call, .. } | EventKind::ToolCompleted { call, .. } => {
                self.asking.take_if(|_| self.waiting.front().is_some_and(|asked| asked.call == *call));
                self.waiting.retain(|waiting| waiting.call != *call);
            }
            _ => {}
        }
    }

    /// Waits for the person's answer, or for ever if nothing waits for one. Cancel-safe.
    pub(super) async fn choice(&mut self) -> Choice {
        let Some(call) = self.waiting.front() else { return std::future::pending().await };
        let choice = self
            .asking
            .get_or_insert_with(|| ask(self.host, self.run, self.peer, call.clone()).boxed())
            .await;
        self.asking = None;
        choice
    }

    pub(super) async fn decide(&mut self, choice: Choice) -> Result<(), Error> {
        let Some(asked) = self.waiting.pop_front() else { return Ok(()) };
        let answer = match choice {
            Choice::Once => Answer::new(Decision::Approve),
            Choice::Always => {
                let alike = self.waiting.iter().filter(|call| call.tool == asked.tool);
                alike.fold(Answer::new(Decision::Approve).always(), |answer, call| answer.call(call.call))
            }
            Choice::Deny | Choice::CancelTurn => Answer::new(Decision::Deny),
        };
        match self.host.decide(self.run, answer.call(asked.call)).await {
            Ok(decided) => self.waiting.retain(|call| !decided.contains(&call.call)),
            // Someone else was first. If that was about another of the calls, this one is asked about again.
            Err(error) if matches!(error.code, ErrorCode::Conflict | ErrorCode::RunFinished) => {
                let pending = self.host.show(self.run).await?.outcome.pending;
                self.waiting.push_front(asked);
                self.waiting.retain(|call| pending.contains(call));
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
        None => fenced("", &printable(&arguments(&call.arguments))),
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

fn arguments(arguments: &Value) -> String {
    let line = |(name, value): (&String, &Value)| {
        format!("{name}: {}", value.as_str().map_or_else(|| value.to_string(), str::to_owned))
    };
    arguments.as_object().into_iter().flatten().map(line).collect::<Vec<_>>().join("\n")
}
