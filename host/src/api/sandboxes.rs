//! The routes that create, list and stop sandboxes.

use std::{collections::BTreeMap, path::PathBuf};

use axum::{
    Json,
    extract::{Path, Query},
    http::{StatusCode, header},
    response::IntoResponse,
};
use serde::{Deserialize, Serialize};
use turnhost::SandboxInfo;
use utoipa::{IntoParams, ToSchema};

use super::{ApiState, body::JsonBody, problem::Problem, runs::page_size, schema};
use crate::set_if::SetIf;

#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct NewSandbox {
    /// A folder directly in the server's workspace root. Without one, the profile chooses.
    #[schema(value_type = Option<String>)]
    workspace: Option<PathBuf>,
    /// A driver that the operator lists.
    driver: Option<String>,
    /// The image of such a driver.
    image: Option<String>,
    /// Variables for every use.
    #[serde(default)]
    env: BTreeMap<String, String>,
}

/// Make a sandbox, whose files and variables last between uses
#[utoipa::path(
    post, path = "/v1/sandboxes", tag = "sandboxes", request_body = Option<NewSandbox>,
    responses(
        (status = 201, description = "The sandbox", body = schema::Sandbox, headers(("Location" = String))),
        (status = 422, description = "The host cannot set a sandbox up"),
    ),
)]
pub async fn create_sandbox(
    api: ApiState,
    JsonBody(body): JsonBody<NewSandbox>,
) -> Result<impl IntoResponse, Problem> {
    let workspace = body.workspace.map(|path| api.limits.workspace(&path)).transpose()?;
    api.limits.variables(&body.env)?;
    let mut new = turnhost::NewSandbox::default().set_if(workspace, turnhost::NewSandbox::workspace);
    new = body.env.into_iter().fold(new, |new, (name, value)| new.env(name, value));
    if let Some(info) = api.limits.driver(body.driver.as_deref(), body.image.as_deref())? {
        new = new.driver(&info.driver).set_if(info.image.as_ref(), turnhost::NewSandbox::image);
    }
    let id = api.host.create_sandbox_with(new).await?;
    Ok((
        StatusCode::CREATED,
        [(header::LOCATION, format!("/v1/sandboxes/{id}"))],
        Json(api.host.sandbox(id).await?),
    ))
}

#[derive(Deserialize, IntoParams)]
#[serde(deny_unknown_fields)]
#[into_params(parameter_in = Query)]
pub struct SandboxListQuery {
    /// The `next` of the previous page.
    before: Option<String>,
    #[param(minimum = 1, maximum = 200, default = 50)]
    limit: Option<u32>,
}

#[derive(Serialize, ToSchema)]
pub struct SandboxPage {
    #[schema(value_type = Vec<schema::Sandbox>)]
    sandboxes: Vec<SandboxInfo>,
    /// The `before` of the next page, if there is one.
    #[schema(required)]
    next: Option<String>,
}

/// List sandboxes, newest first
#[utoipa::path(
    get, path = "/v1/sandboxes", tag = "sandboxes", params(SandboxListQuery),
    responses(
        (status = 200, description = "A page of sandboxes", body = SandboxPage),
        (status = 404, description = "`before` names no sandbox"),
    ),
)]
pub async fn list_sandboxes(
    api: ApiState,
    Query(params): Query<SandboxListQuery>,
) -> Result<Json<SandboxPage>, Problem> {
    let limit = page_size(params.limit)? as usize;
    let mut rest = api.host.sandboxes().await?.into_iter();
    if let Some(id) = &params.before {
        let id = api.host.find_sandbox(id).await?;
        rest.find(|info| info.sandbox == id);
    }
    let sandboxes: Vec<_> = rest.by_ref().take(limit).collect();
    let next = rest.next().and(sandboxes.last()).map(|last| last.sandbox.to_string());
    Ok(Json(SandboxPage { sandboxes, next }))
}

/// Describe a sandbox
#[utoipa::path(
    get, path = "/v1/sandboxes/{sandbox}", tag = "sandboxes",
    responses((status = 200, description = "The sandbox", body = schema::Sandbox)),
)]
pub async fn show_sandbox(api: ApiState, Path(sandbox): Path<String>) -> Result<Json<SandboxInfo>, Problem> {
    Ok(Json(api.host.sandbox(api.host.find_sandbox(&sandbox).await?).await?))
}

/// End a sandbox's processes and remove it
///
/// Only a workspace that turnhost made is deleted.
#[utoipa::path(
    delete, path = "/v1/sandboxes/{sandbox}", tag = "sandboxes",
    responses(
        (status = 204, description = "The sandbox is gone"),
        (status = 409, description = "An unfinished run holds the sandbox"),
        (status = 422, description = "Its processes or files could not be removed"),
    ),
)]
pub async fn stop_sandbox(api: ApiState, Path(sandbox): Path<String>) -> Result<StatusCode, Problem> {
    api.host.stop_sandbox(api.host.find_sandbox(&sandbox).await?).await?;
    Ok(StatusCode::NO_CONTENT)
}
