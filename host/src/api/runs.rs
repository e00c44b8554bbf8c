//! The routes that start runs and describe them.

use axum::{
    Json,
    extract::{Path, Query, RawQuery},
    http::{HeaderMap, StatusCode, header},
    response::IntoResponse,
};
use serde::{Deserialize, Serialize};
use turnhost::{ExportFormat, ParkReason, RunQuery, RunStatus, RunSummary};
use url::form_urlencoded;
use utoipa::{IntoParams, ToSchema};

use super::{
    ApiState,
    body::JsonBody,
    problem::Problem,
    requests::NewRun,
    schema::{self, park_reasons, statuses},
};
use crate::set_if::SetIf;

const PAGE_ITEMS_DEFAULT: u32 = 50;
const PAGE_ITEMS_MAX: u32 = 200;

/// Start a run
///
/// When this answers, the run is stored. It is `running`, or `queued` until a host has room for it.
#[utoipa::path(
    post, path = "/v1/runs", tag = "runs", request_body = NewRun,
    params(("Idempotency-Key" = Option<String>, Header, nullable = false,
        description = "Repeating the request with this key gives the same run")),
    responses(
        (status = 201, description = "The run", body = schema::Run, headers(("Location" = String))),
        (status = 404, description = "There is no such thread or sandbox"),
        (status = 409, description = "The thread or the sandbox is in use, or the key was used for another request"),
        (status = 422, description = "The host lacks the model, worker, tool or sandbox"),
        (status = 429, description = "The queue is full"),
    ),
)]
pub async fn start_run(
    api: ApiState,
    headers: HeaderMap,
    JsonBody(body): JsonBody<NewRun>,
) -> Result<impl IntoResponse, Problem> {
    let mut turn = body.into_turn(&api).await?;
    if let Some(key) = headers.get("idempotency-key") {
        let not_text = |_| Problem::invalid("the idempotency key is not ASCII text; use a UUID, for example");
        turn = turn.key(key.to_str().map_err(not_text)?);
    }
    let run = api.scheduler.submit(turn).await?.id();
    Ok((
        StatusCode::CREATED,
        [(header::LOCATION, format!("/v1/runs/{run}"))],
        Json(api.host.show(run).await?),
    ))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct RunListQuery {
    /// Only runs whose prompt has all of these words, in any order and letter case.
    q: Option<String>,
    /// Only runs with this status.
    #[param(schema_with = statuses)]
    status: Option<RunStatus>,
    /// Only runs that are parked for this reason.
    #[param(schema_with = park_reasons)]
    reason: Option<ParkReason>,
    /// Only the runs of this thread.
    thread: Option<String>,
    /// Only the run that was started with this `Idempotency-Key`.
    key: Option<String>,
    /// Only runs with this label, written as `KEY=VALUE`. It repeats.
    #[serde(default)]
    label: Vec<String>,
    /// The `next` of the previous page.
    before: Option<String>,
    #[param(minimum = 1, maximum = 200, default = 50)]
    limit: Option<u32>,
}

impl RunListQuery {
    /// [`Query`] takes no parameter that repeats, so the labels are set aside first.
    fn parse(query: &str) -> Result<Self, Problem> {
        let (labels, others): (Vec<_>, Vec<_>) =
            form_urlencoded::parse(query.as_bytes()).partition(|(name, _)| name == "label");
        let others = form_urlencoded::Serializer::new(String::new()).extend_pairs(others).finish();
        let uri = format!("/?{others}").parse().map_err(|_| Problem::invalid("the query is too long"))?;
        let Query(params) = Query::try_from_uri(&uri).map_err(|error| Problem::invalid(error.body_text()))?;
        Ok(Self { label: labels.into_iter().map(|(_, label)| label.into_owned()).collect(), ..params })
    }
}

#[derive(Serialize, ToSchema)]
pub struct RunPage {
    #[schema(value_type = Vec<schema::Run>)]
    runs: Vec<RunSummary>,
    /// The `before` of the next page, if there may be one.
    #[schema(required)]
    next: Option<String>,
}

/// List runs, newest first
#[utoipa::path(
    get, path = "/v1/runs", tag = "runs", params(RunListQuery),
    responses(
        (status = 200, description = "A page of runs", body = RunPage),
        (status = 404, description = "`before` names no run, or `thread` no thread"),
    ),
)]
pub async fn list_runs(api: ApiState, RawQuery(query): RawQuery) -> Result<Json<RunPage>, Problem> {
    let params = RunListQuery::parse(&query.unwrap_or_default())?;
    let limit = page_size(params.limit)?;
    let mut query = RunQuery::default()
        .limit(limit)
        .set_if(params.q, RunQuery::words)
        .set_if(params.key, RunQuery::key)
        .set_if(one_of("status", params.status, RunStatus::ALL)?, RunQuery::status)
        .set_if(one_of("reason", params.reason, ParkReason::ALL)?, RunQuery::reason);
    for label in &params.label {
        let no_value = || Problem::invalid(format!("`label` is {label:.64?}; write it as KEY=VALUE"));
        let (key, value) = label.split_once('=').ok_or_else(no_value)?;
        query = query.label(key, value);
    }
    if let Some(thread) = &params.thread {
        query = query.thread(api.host.find_thread(thread).await?);
    }
    if let Some(run) = &params.before {
        query = query.before(api.host.find_run(run).await?);
    }
    let runs = api.host.runs(query).await?;
    let next = runs.last().filter(|_| runs.len() == limit as usize).map(|last| last.run.to_string());
    Ok(Json(RunPage { runs, next }))
}

/// The library's enums take a name that they do not know, since it may come from a newer host.
pub fn one_of<T: PartialEq + ToString>(
    name: &str,
    value: Option<T>,
    known: &[T],
) -> Result<Option<T>, Problem> {
    if value.as_ref().is_none_or(|value| known.contains(value)) {
        return Ok(value);
    }
    let names: Vec<_> = known.iter().map(T::to_string).collect();
    Err(Problem::invalid(format!("`{name}` must be one of {}", names.join(", "))))
}

pub fn page_size(limit: Option<u32>) -> Result<u32, Problem> {
    match limit.unwrap_or(PAGE_ITEMS_DEFAULT) {
        limit @ 1..=PAGE_ITEMS_MAX => Ok(limit),
        _ => Err(Problem::invalid(format!("`limit` must be from 1 to {PAGE_ITEMS_MAX}"))),
    }
}

/// Describe a run
#[utoipa::path(
    get, path = "/v1/runs/{run}", tag = "runs",
    responses((status = 200, description = "The run", body = schema::Run)),
)]
pub async fn show_run(api: ApiState, Path(run): Path<String>) -> Result<Json<RunSummary>, Problem> {
    Ok(Json(api.host.show(api.host.find_run(&run).await?).await?))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct ExportQuery {
    #[param(
        pattern = "^(atif|pinchbench|receipt|receipt-without-content)$",
        example = "atif",
        required = true
    )]
    #[serde(default)]
    format: String,
}

/// Export a run
///
/// It is the document that `turnhost export` prints.
#[utoipa::path(
    get, path = "/v1/runs/{run}/export", tag = "runs", params(ExportQuery),
    responses((status = 200, description = "A JSON document, or a signed receipt as JSON lines",
        content((serde_json::Value = "application/json"), (String = "application/x-ndjson")))),
)]
pub async fn export_run(
    api: ApiState,
    Path(run): Path<String>,
    Query(export): Query<ExportQuery>,
) -> Result<impl IntoResponse, Problem> {
    let format = export.format.parse()?;
    let media_type = match format {
        ExportFormat::Receipt | ExportFormat::ReceiptWithoutContent => "application/x-ndjson",
        _ => "application/json",
    };
    let run = api.host.find_run(&run).await?;
    let host = api.host.clone();
    // Spawned, since a long thread takes a while and must not hold up other requests.
    let exporting = tokio::spawn(async move { host.export(run, format).await });
    Ok(([(header::CONTENT_TYPE, media_type)], exporting.await.map_err(Problem::fault)??))
}
