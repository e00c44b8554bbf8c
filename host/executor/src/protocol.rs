//! What a host asks of an executor. `docs/drivers.md` describes it.
//!
//! The executor first writes [`GREETING`]. All else is [`Frame`](crate::Frame)s, which carry streams of bytes. Only
//! the host opens streams, with a [`Request`]. The answer is a message on the request's first stream.

use std::{io, path::PathBuf};

use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use turnhost_contracts::{SandboxLevel, limits::RESULT_KEPT_BYTES_MAX};

use crate::{FileRequest, Invocation, Stream};

/// It ends with the protocol's version.
pub const GREETING: &str = "turnhost-executor 1\n";

/// Room for an error that quotes the longest pattern that a model would write.
const MESSAGE_BYTES_MAX: u32 = 1024 * 1024;

/// The most that a file request or its answer carries.
pub(crate) const CONTENT_BYTES_MAX: usize = 2 * RESULT_KEPT_BYTES_MAX;

#[derive(Deserialize, Serialize)]
pub(crate) enum Request {
    /// Comes first. The answer is a `Result<Ready, String>`.
    Start(Start),
    /// The answer is a `Result<Ending, String>`, and the end of the host's side of that stream kills the command.
    /// The second stream carries stdin and stdout, and the third stderr.
    Execute { invocation: Invocation, has_stdin: bool, has_stderr: bool },
    /// The host sends the content. The answer is a `Result<FileReply, FileError>`, which its bytes follow.
    File(FileRequest),
    /// The answer, `null`, comes when a command connects to the proxy. The stream is then that connection.
    Accept,
    /// The answer is a `Result<(), String>`, once no process is left.
    Stop,
}

impl Request {
    pub(crate) fn streams(&self) -> u8 {
        if matches!(self, Self::Execute { .. }) { 3 } else { 1 }
    }
}

/// How an executor is to set itself up.
#[derive(Clone, Deserialize, Serialize)]
pub struct Start {
    pub workspace: Workspace,
    /// Whether to become the user who owns the executor's own folder, and so the mounted workspace.
    pub as_owner: bool,
    /// Whether to listen for connections to the proxy.
    pub listen: bool,
    pub max_processes: Option<u32>,
    pub max_memory_mib: Option<u64>,
    pub max_file_mib: Option<u64>,
    /// Whether background jobs outlive the session, for as long as the place runs.
    #[serde(default)]
    pub keeps_jobs: bool,
}

/// Where commands work.
#[derive(Clone, Deserialize, Serialize)]
pub enum Workspace {
    /// In a folder that is mounted, or is the image's own.
    Existing(PathBuf),
    /// In a copy, which the executor keeps beneath `folder`. That path may start with `~`.
    Copy {
        folder: PathBuf,
        /// Where the place is no confinement: the level at which the executor confines commands.
        level: Option<SandboxLevel>,
        /// Whether the host has no other session, so that what still runs there was left by a lost one.
        is_alone: bool,
    },
}

/// A workspace's copy in a place.
#[derive(Clone, Deserialize, Serialize)]
pub struct CopyInfo {
    /// Random, and new whenever the copy had to be made afresh.
    pub id: u64,
    /// Where scans of it may keep their cache.
    pub scan_cache: PathBuf,
}

/// What an executor has set up.
#[derive(Deserialize, Serialize)]
pub struct Ready {
    /// The proxy's port on the sandbox's loopback.
    pub port: Option<u16>,
    pub copy: Option<CopyInfo>,
}

/// Sends a length, and then JSON.
pub(crate) async fn send(stream: &mut Stream, message: &impl Serialize) -> io::Result<()> {
    let json = serde_json::to_vec(message)?;
    stream.write_all(&[&(json.len() as u32).to_be_bytes(), &json[..]].concat()).await
}

pub(crate) async fn receive<T: DeserializeOwned>(stream: &mut (impl AsyncReadExt + Unpin)) -> io::Result<T> {
    let length = stream.read_u32().await?;
    if length > MESSAGE_BYTES_MAX {
        return Err(io::Error::other("a message is too long"));
    }
    let mut json = vec![0; length as usize];
    stream.read_exact(&mut json).await?;
    // The parser's own error would quote the other side.
    serde_json::from_slice(&json).map_err(|_| io::Error::other("a message is malformed"))
}

/// The rest of a stream.
pub(crate) async fn receive_content(stream: &mut Stream, bytes_max: usize) -> io::Result<Vec<u8>> {
    let mut content = Vec::new();
    stream.take(bytes_max as u64 + 1).read_to_end(&mut content).await?;
    if content.len() > bytes_max {
        return Err(io::Error::other("the other end sent more than it was asked for"));
    }
    Ok(content)
}
