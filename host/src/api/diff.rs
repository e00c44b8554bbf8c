//! The route that gives what a run has changed in its workspace.

use axum::{
    Json,
    extract::{Path, Query},
    response::{IntoResponse, Response},
};
use serde::{Deserialize, Serialize};
use turnhost::{FileStat, Patch, PatchQuery};
use utoipa::{IntoParams, ToSchema};

use super::{ApiState, problem::Problem, schema};
use crate::set_if::SetIf;

/// Each may hold hundreds of MiB. Further requests wait.
pub const PATCHES_MAX: usize = 2;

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
) -> Result<Response, Problem> {
    let run = api.host.find_run(&run).await?;
    let (host, query) = (api.host.clone(), PatchQuery::default().set_if(params.step, PatchQuery::step));
    let permit = api.patches.clone().acquire_owned().await.map_err(Problem::fault)?;
    // Spawned, since a large patch and its JSON take a while and must not hold up other requests.
    let patching = tokio::spawn(async move {
        let _held_to_the_end = permit;
        let Patch { text, files, notes, .. } = host.patch(run, query).await?;
        Ok::<_, Problem>(Json(Diff { patch: text, files, notes }).into_response())
    });
    patching.await.map_err(Problem::fault)?
}
