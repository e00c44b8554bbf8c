//! The routes that move a file into a sandbox's workspace or out of it, streamed.

use std::io;

use axum::{
    Json,
    body::{Body, HttpBody},
    extract::Path,
    http::{HeaderMap, header},
    response::{IntoResponse, Response},
};
use futures_util::{StreamExt, stream};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use serde::{Deserialize, Serialize};
use tokio::sync::OwnedSemaphorePermit;
use tokio_util::io::StreamReader;
use turnhost::{Download, Error, ErrorCode, FolderEntry, SandboxFile};
use utoipa::ToSchema;

use super::{
    Api, ApiState,
    body::{BODY_WAIT_MAX, discard},
    problem::Problem,
    schema,
};

pub const TRANSFERS_MAX: usize = 64;

/// Should a browser show a download after all, it gets an origin of its own, and can run and load nothing.
const POLICY: &str = "sandbox; default-src 'none'; frame-ancestors 'none'";
const ESCAPED_IN_NAMES: &AsciiSet = &NON_ALPHANUMERIC.remove(b'.').remove(b'-').remove(b'_');

#[derive(Deserialize)]
pub struct FilePath {
    sandbox: String,
    /// Empty for the workspace itself.
    #[serde(default)]
    path: String,
}

#[derive(Serialize, ToSchema)]
pub struct Folder {
    /// In the order of their names. Those that may not be read are left out.
    #[schema(value_type = Vec<schema::FolderEntry>)]
    entries: Vec<FolderEntry>,
}

#[derive(Serialize, ToSchema)]
pub struct Written {
    /// As it was given.
    path: String,
    /// The size of the file.
    bytes: u64,
}

/// Read a file of a sandbox's workspace, or list a folder
///
/// It works while a run holds the sandbox. A file is always an `application/octet-stream`, so JSON means a folder.
#[utoipa::path(
    get, path = "/v1/sandboxes/{sandbox}/files/{*path}", tag = "sandboxes",
    responses(
        (status = 200, description = "The file's bytes, or the folder's entries",
            content((schema::Binary = "application/octet-stream"), (Folder = "application/json"))),
        (status = 403, description = "The path leaves the workspace, a rule on `read` forbids it, or the file holds a secret of the host's"),
        (status = 409, description = "It is neither a file nor a folder, or it changed while it was read"),
        (status = 413, description = "The path is too long"),
        (status = 422, description = "The sandbox cannot be reached, or the file cannot be read"),
        (status = 429, description = "Too many files are being moved"),
    ),
)]
pub async fn read_file(
    api: ApiState,
    Path(FilePath { sandbox, path }): Path<FilePath>,
) -> Result<Response, Problem> {
    let sandbox = api.host.find_sandbox(&sandbox).await?;
    let permit = permit(&api)?;
    match api.host.read_file(sandbox, &path).await? {
        SandboxFile::File(download) => Ok(attachment(&path, download, permit)),
        SandboxFile::Folder(entries) => Ok(Json(Folder { entries }).into_response()),
        _ => Err(Problem::fault("a path holds something of an unknown kind")),
    }
}

/// The file is the agent's, and the console's origin has the token. So it is never given a type that a browser runs.
fn attachment(path: &str, download: Download, permit: OwnedSemaphorePermit) -> Response {
    let name = path.trim_end_matches('/').rsplit('/').next().unwrap_or_default();
    let name = utf8_percent_encode(name, ESCAPED_IN_NAMES);
    let headers = [
        (header::CONTENT_TYPE, "application/octet-stream".to_owned()),
        (header::CONTENT_DISPOSITION, format!("attachment; filename*=UTF-8''{name}")),
        (header::CONTENT_SECURITY_POLICY, POLICY.to_owned()),
        (header::CONTENT_LENGTH, download.bytes().to_string()),
    ];
    // An error closes the connection short of the length, which every client reports.
    let chunks = download.inspect(move |chunk| {
        let _held_to_the_end = &permit;
        if let Err(error) = chunk {
            tracing::warn!("a download was cut off: {error}");
        }
    });
    (headers, Body::from_stream(chunks)).into_response()
}

/// Write a file of a sandbox's workspace
///
/// Missing folders are made. The file is replaced in one step, once all of the body is there. A run that holds the
/// sandbox must be parked.
#[utoipa::path(
    put, path = "/v1/sandboxes/{sandbox}/files/{*path}", tag = "sandboxes",
    request_body(content = schema::Binary, content_type = "application/octet-stream"),
    responses(
        (status = 200, description = "The file is written", body = Written),
        (status = 403, description = "The path leaves the workspace or lies beneath `.git`, or a rule on `write` forbids it"),
        (status = 409, description = "A run that is not parked holds the sandbox, or the path cannot be a regular file"),
        (status = 422, description = "The sandbox cannot be reached, or the file cannot be written"),
        (status = 429, description = "Too many files are being moved"),
    ),
)]
pub async fn write_file(
    api: ApiState,
    Path(FilePath { sandbox, path }): Path<FilePath>,
    headers: HeaderMap,
    body: Body,
) -> Result<Json<Written>, Problem> {
    let length = body.size_hint().exact();
    // A client that waits for `100 Continue` sends nothing until the body is first asked for.
    let mut is_sending = !headers.contains_key(header::EXPECT);
    let mut chunks = body.into_data_stream();
    let content = stream::unfold((&mut chunks, &mut is_sending), |(chunks, is_sending)| async {
        *is_sending = true;
        let chunk = match tokio::time::timeout(BODY_WAIT_MAX, chunks.next()).await {
            Ok(chunk) => chunk?.map_err(io::Error::other),
            Err(_) => Err(io::Error::other(format!("nothing came for {} s", BODY_WAIT_MAX.as_secs()))),
        };
        Some((chunk, (chunks, is_sending)))
    });
    let content = StreamReader::new(Box::pin(content.fuse()));
    let written = async {
        let sandbox = api.host.find_sandbox(&sandbox).await?;
        let _permit = permit(&api)?;
        api.host.write_file(sandbox, &path, content, length).await
    }
    .await;
    if written.is_err() && is_sending {
        discard(chunks).await;
    }
    Ok(Json(Written { bytes: written?, path }))
}

fn permit(api: &Api) -> Result<OwnedSemaphorePermit, Error> {
    api.transfers.clone().try_acquire_owned().map_err(|_| {
        Error::new(ErrorCode::QueueFull, format!("{TRANSFERS_MAX} files are being moved; try again shortly"))
    })
}
