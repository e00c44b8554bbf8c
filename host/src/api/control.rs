//! The routes that reach a run: approvals, input, resuming and cancelling.

use std::time::Duration;

use axum::{Json, extract::Path, http::StatusCode};
use serde::{Deserialize, Serialize};
use tokio::time::{Instant, timeout_at};
use turnhost::{
    Answer, ApprovalKind, Decision, ParkReason, PendingCall, Resume, RunId, RunStatus, RunSummary,
};
use utoipa::ToSchema;

use super::{
    Api, ApiState,
    body::JsonBody,
    problem::Problem,
    requests::Resumption,
    runs::one_of,
    schema::{self, names},
};
use crate::set_if::SetIf;

const CANCEL_WAIT_MAX: Duration = Duration::from_secs(10);
/// For all of a run's diffs together.
const DIFFS_WAIT_MAX: Duration = Duration::from_secs(10);

#[derive(Serialize, ToSchema)]
pub struct Approvals {
    /// In the model's order.
    approvals: Vec<Approval>,
}

#[derive(Serialize, ToSchema)]
pub struct Approval {
    #[serde(flatten)]
    #[schema(value_type = schema::PendingCall)]
    call: PendingCall,
    /// The change that a `write` or an `edit` would make now, unless its sandbox is out of reach.
    #[schema(required)]
    diff: Option<String>,
}

/// List the calls that wait for a decision, with their diffs
#[utoipa::path(
    get, path = "/v1/runs/{run}/approvals", tag = "runs",
    responses((status = 200, description = "The calls", body = Approvals)),
)]
pub async fn list_approvals(api: ApiState, Path(run): Path<String>) -> Result<Json<Approvals>, Problem> {
    let run = api.host.find_run(&run).await?;
    let mut approvals = Vec::new();
    let pending = api.host.show(run).await?.outcome.pending;
    let deadline = Instant::now() + DIFFS_WAIT_MAX;
    for call in pending.into_iter().filter(|call| call.kind != ApprovalKind::Result) {
        // A call can be decided by its arguments, so a sandbox that is out of reach must not hide it.
        let diff = timeout_at(deadline, api.host.diff(run, &call)).await.ok().and_then(Result::ok).flatten();
        approvals.push(Approval { diff, call });
    }
    Ok(Json(Approvals { approvals }))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = Verdict)]
pub struct DecisionBody {
    #[schema(schema_with = decisions)]
    decision: Decision,
    #[schema(schema_with = answered_kinds)]
    kind: Option<ApprovalKind>,
    /// The model is told the reason for a denial.
    reason: Option<String>,
    /// Who decided. The journal has it as `http:NAME`, since the server cannot check it.
    by: Option<String>,
}

names!(pub decisions, Decision, "Whether the call runs.");
names!(
    answered_kinds,
    ApprovalKind,
    "The `kind` of the question that this answers. Without it, a repeat after a crash may approve a second run of the call.",
    or Null
);

/// Approve or deny a call
///
/// The run goes on once no call is pending. Repeating a decision succeeds and changes nothing.
#[utoipa::path(
    post, path = "/v1/runs/{run}/approvals/{call}", tag = "runs", request_body = DecisionBody,
    responses(
        (status = 200, description = "The run, with the decision stored", body = schema::Run),
        (status = 409, description = "The call has been decided otherwise or has another question, or the run is over"),
    ),
)]
pub async fn decide_call(
    api: ApiState,
    Path((run, call)): Path<(String, String)>,
    JsonBody(body): JsonBody<DecisionBody>,
) -> Result<Json<RunSummary>, Problem> {
    let by = body.by.map_or("http".to_owned(), |name| format!("http:{name}"));
    let kind = one_of("kind", body.kind, ApprovalKind::ALL)?;
    let answer = Answer::new(body.decision).call(call).by(by).set_if(kind, Answer::kind);
    let run = api.host.find_run(&run).await?;
    api.host.decide(run, answer.set_if(body.reason, Answer::reason)).await?;
    resume_if_answered(&api, run).await.map(Json)
}

/// Resumes `run` if nothing is pending any more, and describes it.
pub(super) async fn resume_if_answered(api: &Api, run: RunId) -> Result<RunSummary, Problem> {
    // Resumed before the response, so that a client which polls never finds it parked with nothing to answer.
    // The scheduler finds such runs by itself too, so a failure here only delays this one.
    if is_answered(&api.host.show(run).await?) {
        _ = api.scheduler.resume(run, Resume::default()).await;
    }
    Ok(api.host.show(run).await?)
}

/// Whether a run is parked for decisions and results that have all come.
pub fn is_answered(RunSummary { outcome, .. }: &RunSummary) -> bool {
    outcome.status == RunStatus::Parked
        && matches!(
            outcome.reason,
            Some(ParkReason::Approval | ParkReason::UnknownOutcome | ParkReason::ToolResult)
        )
        && outcome.pending.is_empty()
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Input {
    #[schema(min_length = 1)]
    text: String,
}

/// Add to what the user has said
///
/// The model gets it with its next call. A parked run stays parked.
#[utoipa::path(
    post, path = "/v1/runs/{run}/input", tag = "runs", request_body = Input,
    responses(
        (status = 202, description = "The run, with the input stored", body = schema::Run),
        (status = 409, description = "The run is over"),
    ),
)]
pub async fn steer_run(
    api: ApiState,
    Path(run): Path<String>,
    JsonBody(input): JsonBody<Input>,
) -> Result<(StatusCode, Json<RunSummary>), Problem> {
    let run = api.host.find_run(&run).await?;
    api.host.steer(run, input.text).await?;
    Ok((StatusCode::ACCEPTED, Json(api.host.show(run).await?)))
}

/// Go on with a parked run
///
/// A run that has finished keeps its outcome.
#[utoipa::path(
    post, path = "/v1/runs/{run}/resume", tag = "runs", request_body = Option<Resumption>,
    responses(
        (status = 202, description = "The run", body = schema::Run),
        (status = 409, description = "A host is driving the run, so it cannot be changed"),
        (status = 422, description = "The host lacks the model, worker, tool or sandbox"),
    ),
)]
pub async fn resume_run(
    api: ApiState,
    Path(run): Path<String>,
    JsonBody(body): JsonBody<Resumption>,
) -> Result<(StatusCode, Json<RunSummary>), Problem> {
    let options = body.into_resume(&api)?;
    let run = api.host.find_run(&run).await?;
    api.scheduler.resume(run, options).await?;
    Ok((StatusCode::ACCEPTED, Json(api.host.show(run).await?)))
}

/// End a run and its tools
///
/// The thread stays usable. A run that has finished keeps its outcome.
#[utoipa::path(
    post, path = "/v1/runs/{run}/cancel", tag = "runs",
    responses(
        (status = 200, description = "The run, which is over", body = schema::Run),
        (status = 202, description = "The run, whose host has yet to act on the cancellation", body = schema::Run),
    ),
)]
pub async fn cancel_run(
    api: ApiState,
    Path(run): Path<String>,
) -> Result<(StatusCode, Json<RunSummary>), Problem> {
    let run = api.host.find_run(&run).await?;
    let host = api.host.clone();
    // Spawned, so that cancelling continues after the timeout.
    let cancelling = tokio::spawn(async move { host.cancel(run).await });
    let status = match tokio::time::timeout(CANCEL_WAIT_MAX, cancelling).await {
        Ok(Ok(cancelled)) => cancelled.map(|_| StatusCode::OK)?,
        _ => StatusCode::ACCEPTED,
    };
    Ok((status, Json(api.host.show(run).await?)))
}
