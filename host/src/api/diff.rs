//! The route that gives what a run has changed in its workspace.

use axum::{
    Json,
    extract::{Path, Query},
};
use serde::{Deserialize, Serialize};
use turnhost::{FileStat, Patch, PatchQuery};
use utoipa::{IntoParams, ToSchema};

use super::{ApiState, problem::Problem, schema};
use crate::set_if::SetIf;

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct DiffQuery {
    /// Only what this step changed.
    #[param(format = "uint32")]
    step: Option<u32>,
}

/// What a run has changed so far.
#[derive(Serialize, ToSchema)]
pub struct Diff {
    /// What `turnhost diff` prints, and `git apply` takes.
    patch: String,
    /// The patch's files, in its order.
    #[schema(value_type = Vec<schema::FileStat>)]
    files: Vec<FileStat>,
    /// What its reader should know, such as that some changes were not captured.
    notes: Vec<String>,
}

/// Read what a run has changed in its workspace
#[utoipa::path(
    get, path = "/v1/runs/{run}/diff", tag = "runs", params(DiffQuery),
    responses(
        (status = 200, description = "The changes", body = Diff),
        (status = 400, description = "The run has no such step, or no snapshots"),
        (status = 413, description = "The changed files are too large for a patch"),
    ),
)]
pub async fn diff_run(
    api: ApiState,
    Path(run): Path<String>,
    Query(params): Query<DiffQuery>,
) -> Result<Json<Diff>, Problem> {
    let run = api.host.find_run(&run).await?;
    let (host, query) = (api.host.clone(), PatchQuery::default().set_if(params.step, PatchQuery::step));
    // Spawned, since a long run takes a while and must not hold up other requests.
    let patching = tokio::spawn(async move { host.patch(run, query).await });
    let Patch { text, files, notes, .. } = patching.await.map_err(Problem::fault)??;
    Ok(Json(Diff { patch: text, files, notes }))
}
