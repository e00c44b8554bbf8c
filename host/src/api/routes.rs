//! The router and its middleware.

use std::sync::Arc;

use axum::{
    Extension, Json, Router,
    body::Bytes,
    extract::{MatchedPath, Request},
    http::{HeaderValue, StatusCode, header},
    middleware::{Next, from_fn, from_fn_with_state, map_response},
    response::{IntoResponse, Response},
    routing::get,
};
use serde::Serialize;
use turnhost::{Error, ErrorCode};
use utoipa::ToSchema;
use utoipa_axum::{router::OpenApiRouter, routes};

use super::{
    Api, ApiState, console, control, diff, events, exec, files, guard, openapi,
    problem::{self, Problem},
    results, runs, sandboxes,
};

pub(super) fn all(api: &Arc<Api>) -> Router {
    // One list gives both the router and the document, so neither can lack a route.
    let (guarded, guarded_paths) = OpenApiRouter::new()
        .routes(routes!(runs::start_run, runs::list_runs))
        .routes(routes!(runs::show_run))
        .routes(routes!(runs::export_run))
        .routes(routes!(diff::diff_run))
        .routes(routes!(events::stream_events))
        .routes(routes!(control::list_approvals))
        .routes(routes!(control::decide_call))
        .routes(routes!(results::claim_call))
        .routes(routes!(results::complete_call))
        .routes(routes!(control::steer_run))
        .routes(routes!(control::resume_run))
        .routes(routes!(control::cancel_run))
        .routes(routes!(sandboxes::create_sandbox, sandboxes::list_sandboxes))
        .routes(routes!(sandboxes::show_sandbox, sandboxes::stop_sandbox))
        .routes(routes!(exec::run_command))
        .routes(routes!(files::read_file, files::write_file))
        // A wildcard matches no empty path.
        .route("/v1/sandboxes/{sandbox}/files/", get(files::read_file).put(files::write_file))
        .route("/v1/sandboxes/{sandbox}/files", get(files::read_file).put(files::write_file))
        .routes(routes!(read_document))
        .routes(routes!(read_metrics))
        .split_for_parts();
    let (open, open_paths) = OpenApiRouter::new().routes(routes!(check_health)).split_for_parts();
    let document = Bytes::from(openapi::document(guarded_paths, open_paths));

    guarded
        .fallback(async || {
            Problem::from(Error::new(ErrorCode::NotFound, "there is no such route; see /openapi.json"))
        })
        .method_not_allowed_fallback(wrong_method)
        .layer(Extension(document))
        .layer(from_fn(run_to_completion))
        .layer(map_response(problem::convert_rejection))
        .layer(from_fn_with_state(api.clone(), guard::check_token))
        .merge(open.merge(console::files()).method_not_allowed_fallback(wrong_method))
        .layer(from_fn_with_state(api.clone(), guard::check_site))
        .layer(from_fn_with_state(api.clone(), finish_response))
        .with_state(api.clone())
}

async fn wrong_method() -> Problem {
    Problem::invalid("this route does not take that method; the Allow header lists those that it does")
        .with_status(StatusCode::METHOD_NOT_ALLOWED)
}

/// Spawns requests that change something: a disconnect drops a request's future, which would stop it halfway.
async fn run_to_completion(request: Request, next: Next) -> Result<Response, Problem> {
    if request.method().is_safe() {
        return Ok(next.run(request).await);
    }
    tokio::task::spawn_local(next.run(request)).await.map_err(Problem::fault)
}

/// Logs and counts a response, and forbids caching it or sniffing its type.
async fn finish_response(
    api: ApiState,
    route: Option<MatchedPath>,
    request: Request,
    next: Next,
) -> Response {
    let method = request.method().clone();
    let mut response = next.run(request).await;
    // The router's pattern, since a path or a query is the caller's own text.
    let route = route.as_ref().map_or("", MatchedPath::as_str);
    tracing::debug!(%method, route, status = response.status().as_u16(), "answered a request");
    api.telemetry.metrics.count_request(route, response.status());
    let headers = response.headers_mut();
    headers.insert(header::CACHE_CONTROL, HeaderValue::from_static("no-store"));
    headers.insert(header::X_CONTENT_TYPE_OPTIONS, HeaderValue::from_static("nosniff"));
    response
}

/// Read this document
#[utoipa::path(
    get, path = "/openapi.json", tag = "server",
    responses((status = 200, description = "The OpenAPI document", body = Object)),
)]
async fn read_document(Extension(document): Extension<Bytes>) -> impl IntoResponse {
    ([(header::CONTENT_TYPE, "application/json")], document)
}

/// Read this host's Prometheus metrics
#[utoipa::path(
    get, path = "/metrics", tag = "server",
    responses((status = 200, description = "The metrics", body = String, content_type = "application/openmetrics-text")),
)]
async fn read_metrics(api: ApiState) -> impl IntoResponse {
    let media_type = "application/openmetrics-text; version=1.0.0; charset=utf-8";
    ([(header::CONTENT_TYPE, media_type)], api.telemetry.metrics.text(api.scheduler.live()))
}

#[derive(Serialize, ToSchema)]
struct Health {
    /// `ok`, `draining` or `store_unavailable`.
    status: &'static str,
}

/// Ask whether this host takes runs
#[utoipa::path(
    get, path = "/healthz", tag = "server",
    responses(
        (status = 200, description = "It does", body = Health),
        (status = 503, description = "Its store takes no writes, or it is handing its runs back and will then exit", body = Health),
    ),
)]
async fn check_health(api: ApiState) -> (StatusCode, Json<Health>) {
    if api.draining.is_cancelled() {
        return (StatusCode::SERVICE_UNAVAILABLE, Json(Health { status: "draining" }));
    }
    if api.host.health().await.is_err() {
        return (StatusCode::SERVICE_UNAVAILABLE, Json(Health { status: "store_unavailable" }));
    }
    (StatusCode::OK, Json(Health { status: "ok" }))
}
