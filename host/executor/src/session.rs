//! The one interface to a sandbox, wherever it is.

use std::{collections::BTreeMap, io, time::Duration};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};
use tokio::io::{AsyncRead, AsyncWrite};
use tokio_util::sync::CancellationToken;
use turnhost_contracts::Error;

/// One stretch of using a sandbox. Its processes end with it, and its files last.
#[async_trait]
pub trait Session: Send + Sync {
    /// Gets ready to execute commands. Later calls do nothing.
    async fn start(&self) -> Result<(), Error>;

    /// Runs a program in the workspace until it exits. Its whole tree is ended at `kill`, at `timeout` after it
    /// starts, when its output cannot be written, and when the future is dropped.
    ///
    /// An error names a shortage only if the program has not started.
    async fn execute(
        &self,
        invocation: &Invocation,
        streams: Streams<'_>,
        timeout: Duration,
        kill: &CancellationToken,
    ) -> Result<Ending, Error>;

    /// Does one thing to files. `content` is for a write. It needs no call of [`Session::start`].
    async fn file(&self, request: FileRequest, content: Vec<u8>) -> Result<(FileReply, Vec<u8>), FileError>;

    /// Names the setting that would help, if confinement seems to be the cause of this output.
    fn explain(&self, _output: &str) -> Option<String> {
        None
    }

    /// Ends every process, and confirms that. No command starts afterwards.
    async fn stop(&self) -> Result<(), Error>;
}

/// What to run.
#[derive(Clone, Deserialize, Serialize)]
pub struct Invocation {
    pub program: Program,
    /// These win over the session's own.
    pub variables: BTreeMap<String, String>,
}

#[derive(Clone, Deserialize, Serialize)]
pub enum Program {
    /// A program and its arguments.
    Words(Vec<String>),
    /// A script for the sandbox's best shell.
    Script(String),
}

/// Where a command's input comes from, and where its output goes.
pub struct Streams<'a> {
    /// Without one, the command reads an empty input.
    pub stdin: Option<&'a mut (dyn AsyncRead + Send + Unpin)>,
    pub stdout: &'a mut (dyn AsyncWrite + Send + Unpin),
    /// Without one, the command's errors go to `stdout`.
    pub stderr: Option<&'a mut (dyn AsyncWrite + Send + Unpin)>,
}

impl Streams<'_> {
    /// The error for output that could not be written to `stream`. It overrides the command's exit code.
    pub fn undelivered(stream: &str, error: io::Error) -> Error {
        let message = format!("cannot write the command's output to {stream}: {error}");
        Error::new(turnhost_contracts::ErrorCode::OutputFailed, message)
    }
}

/// How a command ended.
#[derive(Debug, Deserialize, Serialize)]
pub struct Ending {
    pub exit: Exit,
    /// What the sandbox did while the command ran because a limit was passed, with the limit's setting.
    pub limit: Option<String>,
    /// Whether the sandbox still had other processes then.
    pub leaves_jobs: bool,
}

impl From<Exit> for Ending {
    fn from(exit: Exit) -> Self {
        Self { exit, limit: None, leaves_jobs: false }
    }
}

/// What became of a command's first process.
#[derive(Debug, PartialEq, Deserialize, Serialize)]
pub enum Exit {
    /// It exited. A signal is 128 plus its number, as in a shell.
    Code(i32),
    /// It could not be started. The code is the one that a shell would give.
    NotStarted { code: i32, reason: String },
    /// It was killed on request. `confirmed` says that its whole tree was seen dead.
    Killed { confirmed: bool },
    /// The way to the sandbox broke, which proves neither a success nor a stop.
    Lost { reason: String },
}

impl Exit {
    pub fn from_status(code: Option<i32>, signal: Option<i32>) -> Self {
        Self::Code(code.unwrap_or(128 + signal.unwrap_or_default()))
    }

    pub fn not_started(error: &io::Error) -> Self {
        let code = if error.kind() == io::ErrorKind::NotFound { 127 } else { 126 };
        Self::NotStarted { code, reason: error.to_string() }
    }
}

/// What a tool wants to do with a path.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
pub enum Access {
    Read,
    Write,
}

/// Each path is absolute, starts with `~`, `$HOME` or `$TMPDIR`, or is relative to the workspace.
#[derive(Debug, Deserialize, Serialize)]
pub enum FileRequest {
    /// Says where a path leads.
    Locate { path: String, access: Access },
    /// Gives up to `length` bytes of a regular file.
    Read { path: String, access: Access, offset: u64, length: u32 },
    /// Makes a file and its folders, or replaces it in one step.
    Write { path: String },
    /// Gives the names in a folder in order, each followed by a NUL. A folder's name ends with a slash.
    List { path: String },
    /// Gives the [`lines`](crate::lines) that match.
    Search(Query),
    /// A step of a copy, a snapshot, an upload or a download, beneath the folder `root`.
    Tree { root: String, step: crate::tree::TreeRequest },
}

#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Query {
    pub path: String,
    /// Without one, files are listed.
    pub pattern: Option<String>,
    pub glob: Option<String>,
    /// The lines to give on each side of a match.
    pub context: u32,
    /// Whether to give the names of the files that match, in place of their lines.
    pub files_only: bool,
    /// The most matching lines, or names, to give.
    pub limit: u32,
}

/// What a search has to say beside its results.
#[derive(Debug, Deserialize, Serialize)]
pub struct SearchSummary {
    /// Whether there are more results than were given.
    pub is_cut: bool,
    /// Whether there was any file to look at.
    pub has_selected: bool,
    /// The files and folders that could not be searched.
    pub unread: u64,
    /// Those that were passed over as ignored, as binary or as links to folders, and the names of a few.
    pub skipped: u64,
    pub skipped_names: Vec<String>,
    /// A few files that the glob nearly selects, if it selects none.
    pub near_names: Vec<String>,
}

/// The answer to the [`FileRequest`] of the same name.
#[derive(Debug, Deserialize, Serialize)]
pub enum FileReply {
    Locate {
        real: String,
        /// Whether anything is at the path as it was given, if only a link that leads nowhere.
        exists: bool,
    },
    Read(Excerpt),
    Write,
    Tree,
    List,
    Search(SearchSummary),
}

/// A regular file's size and time of modification.
#[derive(Debug, PartialEq, Deserialize, Serialize)]
pub struct Excerpt {
    pub size: u64,
    /// Seconds and nanoseconds since the Unix epoch.
    pub modified: (i64, i64),
}

impl Excerpt {
    pub(crate) fn of(stat: &rustix::fs::Stat) -> Self {
        Self { size: stat.st_size as u64, modified: (stat.st_mtime as _, stat.st_mtime_nsec as _) }
    }
}

/// Why a file cannot be used, in words for the model.
#[derive(Debug, thiserror::Error, Deserialize, Serialize)]
pub enum FileError {
    #[error("it is outside the workspace. The user can allow it with the setting `sandbox.readable`")]
    NotReadable,
    #[error("it is outside the workspace. The user can allow it with the setting `sandbox.writable`")]
    NotWritable,
    #[error("it is git's own data, which only git commands may change")]
    Git,
    #[error("it is a folder")]
    Folder,
    #[error("it is not a regular file")]
    Special,
    #[error("it is read-only")]
    ReadOnly,
    /// Only of a scan that has limits.
    #[error("it holds too much")]
    TooLarge,
    #[error("{0}")]
    Failed(String),
    /// The way to the sandbox broke, so a write may or may not have happened.
    #[error("{0}")]
    Lost(String),
}

impl From<io::Error> for FileError {
    fn from(error: io::Error) -> Self {
        Self::Failed(error.to_string())
    }
}

impl From<rustix::io::Errno> for FileError {
    fn from(errno: rustix::io::Errno) -> Self {
        io::Error::from(errno).into()
    }
}
