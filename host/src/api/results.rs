//! The routes through which a client runs the calls of its own tools.

use std::time::{Duration, SystemTime};

use axum::{Json, extract::Path};
use serde::{Deserialize, Serialize};
use serde_json::Value;
use turnhost::{RunSummary, ToolOutput};
use utoipa::ToSchema;

use super::{
    ApiState, body::JsonBody, control::resume_if_answered, problem::Problem, requests::Time, schema,
};

const CLAIM_DEFAULT: Duration = Duration::from_secs(30);

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewClaim {
    /// The claim's name, which renews it. One of the client's own, new for each attempt at the call, also makes this
    /// request safe to repeat. By default the server makes one.
    #[schema(min_length = 1)]
    claim: Option<String>,
    /// How long the claim lasts from now: 30 s unless set, and at most 24 hours.
    timeout: Option<Time>,
}

#[derive(Serialize, ToSchema)]
pub struct Claim {
    /// Send this again to renew the claim.
    claim: String,
    /// When it expires, in milliseconds since the Unix epoch.
    expires_ms: u64,
}

/// Begin a call to a caller's tool, or renew the claim on it
///
/// If the claim expires with no result, the call's outcome is `unknown`. A call to a tool that is `replay_safe`
/// stays pending instead, and can be claimed again.
#[utoipa::path(
    post, path = "/v1/runs/{run}/results/{call}/claim", tag = "runs", request_body = Option<NewClaim>,
    responses(
        (status = 200, description = "The claim, which is stored", body = Claim),
        (status = 409, description = "The call has another claim or its result, or the run is over"),
    ),
)]
pub async fn claim_call(
    api: ApiState,
    Path((run, call)): Path<(String, String)>,
    JsonBody(body): JsonBody<NewClaim>,
) -> Result<Json<Claim>, Problem> {
    let duration = body.timeout.map(Time::duration).transpose()?.unwrap_or(CLAIM_DEFAULT);
    let claim = match body.claim {
        Some(name) => name,
        None => format!("{:016x}", getrandom::u64().map_err(Problem::fault)?),
    };
    let asked_at = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    api.host.claim_call(api.host.find_run(&run).await?, call, &claim, duration).await?;
    Ok(Json(Claim { claim, expires_ms: (asked_at + duration).as_millis() as u64 }))
}

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct CallResult {
    /// What the model is shown: text as it is, and any other value as JSON.
    #[schema(value_type = Value, required = false)]
    output: Option<Value>,
    error: Option<CallError>,
}

/// `true` if the call failed, or a message that says why.
#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected true, false or a message")]
pub enum CallError {
    Flag(bool),
    Message(String),
}

impl From<CallResult> for ToolOutput {
    fn from(CallResult { output, error }: CallResult) -> Self {
        let text = match output {
            None => String::new(),
            Some(Value::String(text)) => text,
            Some(value) => value.to_string(),
        };
        match error {
            None | Some(CallError::Flag(false)) => Self::ok(text),
            Some(CallError::Flag(true)) => Self::error(text),
            Some(CallError::Message(message)) => Self::error(format!("{message}\n{text}").trim()),
        }
    }
}

/// Give a call to a caller's tool its result
///
/// It needs no claim. The run goes on once no call is pending. Repeating a result succeeds and changes nothing.
#[utoipa::path(
    post, path = "/v1/runs/{run}/results/{call}", tag = "runs", request_body = CallResult,
    responses(
        (status = 200, description = "The run, with the result stored", body = schema::Run),
        (status = 409, description = "The call has another result, its claim has expired, or the run is over"),
    ),
)]
pub async fn complete_call(
    api: ApiState,
    Path((run, call)): Path<(String, String)>,
    JsonBody(result): JsonBody<CallResult>,
) -> Result<Json<RunSummary>, Problem> {
    let run = api.host.find_run(&run).await?;
    api.host.complete_call(run, call, result.into()).await?;
    resume_if_answered(&api, run).await.map(Json)
}
