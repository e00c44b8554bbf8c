//! Claims on deferred calls, and their results.

use std::time::Duration;

use turnhost_checkpoints::{CallClaim, CallClaimed, Mail, Posted};
use turnhost_contracts::{
    CallId, Error, ErrorCode, Remedy, RunId, ToolStatus,
    limits::{DEFERRED_RESULT_BYTES_MAX, check_bytes},
};

use super::inbox::{NAME_BYTES_MAX, post, run_is_over};
use crate::{
    run::{RunState, read_latest_step, read_run},
    services::{Services, invalid},
    tool::ToolOutput,
};

const CLAIM_MAX: Duration = Duration::from_secs(24 * 3600);

/// Claims the call whose id starts with `prefix`, or renews the claim of this `name`.
pub(crate) async fn claim_call(
    services: &Services,
    run: RunId,
    prefix: &str,
    name: String,
    duration: Duration,
) -> Result<(), Error> {
    check_bytes("the claim's name", name.len(), NAME_BYTES_MAX)?;
    if name.is_empty() || name.contains(char::is_control) {
        return Err(invalid("the claim's name is empty or has a control character; use a UUID, for example"));
    }
    if duration.is_zero() || duration > CLAIM_MAX {
        return Err(invalid("a claim lasts for more than no time and at most 24 hours; renew it for longer"));
    }
    let (state, call) = find(services, run, prefix).await?;
    // A call that no longer waits has its result or a finished run, and the store says which.
    let tool = state.batch.deferred().find(|waiting| waiting.call == call).map(|waiting| &waiting.tool);
    let replay_safe = state.preamble.deferred.iter().any(|own| Some(&own.name) == tool && own.replay_safe);
    let claim = CallClaim { call, name, duration_ms: duration.as_millis() as u32, replay_safe };
    let problem = match services.store().await?.claim_call(run, claim).await? {
        CallClaimed::Yes => return Ok(()),
        CallClaimed::Finished => return Err(run_is_over(&services.row(run).await?)),
        CallClaimed::Taken => "is claimed by another client",
        CallClaimed::Answered => "has its result already",
    };
    Err(Error::new(ErrorCode::Conflict, format!("the call {call} {problem}; do not run it")))
}

/// Stores the result of the call whose id starts with `prefix`.
pub(crate) async fn complete_call(
    services: &Services,
    run: RunId,
    prefix: &str,
    result: ToolOutput,
) -> Result<(), Error> {
    let ToolOutput { status, text: mut output, images, .. } = result;
    if !images.is_empty() {
        return Err(invalid("the result of a deferred call is text; put an image in the workspace instead"));
    }
    check_bytes("the result", output.len(), DEFERRED_RESULT_BYTES_MAX)?;
    services.mask().apply(&mut output);
    let (_, call) = find(services, run, prefix).await?;
    let mail = Mail::Result { call, status, output };
    let problem = match post(services, run, mail.clone()).await? {
        Posted::Preceded(Mail::Result { status: ToolStatus::Unknown, .. }) => {
            "was left unknown when its claim expired; steer the run to tell the model what happened"
        }
        Posted::Preceded(first) if first != mail => "has another result already, and the first one stands",
        _ => return Ok(()),
    };
    Err(Error::new(ErrorCode::Conflict, format!("the call {call} {problem}")))
}

/// The one deferred call of `run` whose id starts with `prefix`, and the state that it was found in.
async fn find(services: &Services, run: RunId, prefix: &str) -> Result<(RunState, CallId), Error> {
    let (store, row) = (&**services.store().await?, services.row(run).await?);
    let matching = |state: &RunState| -> Vec<CallId> {
        let matches = |call: &CallId| !prefix.is_empty() && call.as_str().starts_with(prefix);
        state.deferred_calls.iter().copied().filter(matches).collect()
    };
    let mut state = read_latest_step(store, &row).await?;
    // It may repeat the result of an earlier step.
    if matching(&state).is_empty() {
        state = read_run(store, &row).await?;
    }
    match matching(&state)[..] {
        [call] => Ok((state, call)),
        [] => {
            let message = format!("no call {prefix:?} of run {run} has asked for a result");
            Err(Error::new(ErrorCode::NotFound, message).remedy(Remedy::Show { run }))
        }
        _ => {
            Err(Error::new(ErrorCode::AmbiguousId, format!("several calls start with {prefix:?}; give more")))
        }
    }
}
