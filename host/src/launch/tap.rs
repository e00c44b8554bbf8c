//! Watching the frames of every run.

use std::{fs::File, io::Write, path::Path, sync::Arc};

use serde::Serialize;
use turnhost_contracts::{Error, ErrorCode, RunId};
use turnhost_wire::{HostFrame, WorkerFrame};

/// Sees every frame.
pub(crate) trait Tap: Send + Sync {
    /// Returning false loses the frame, and ends the worker there as if it had crashed.
    fn frame(&self, run: RunId, frame: Traffic<'_>) -> bool;
}

/// A frame on its way.
#[derive(Clone, Copy, Debug, Serialize)]
#[serde(tag = "from", content = "frame")]
pub(crate) enum Traffic<'a> {
    #[serde(rename = "worker")]
    FromWorker(&'a WorkerFrame),
    #[serde(rename = "host")]
    ToWorker(&'a HostFrame),
}

/// A tap that appends each frame to the file at `path` as a line of JSON.
pub(crate) fn wire_log(path: &Path) -> Result<Arc<dyn Tap>, Error> {
    let mut options = File::options();
    // Frames to a resolved worker hold the conversation.
    std::os::unix::fs::OpenOptionsExt::mode(&mut options, 0o600);
    let file = options.create(true).append(true).open(path).map_err(|error| {
        let message = format!(
            "the wire log {} cannot be opened: {error}; change or unset TURNHOST_WIRE_LOG",
            path.display()
        );
        Error::new(ErrorCode::InvalidSettings, message)
    })?;
    Ok(Arc::new(WireLog(file)))
}

struct WireLog(File);

#[derive(Serialize)]
struct LogLine<'a> {
    run: RunId,
    #[serde(flatten)]
    frame: Traffic<'a>,
}

impl Tap for WireLog {
    fn frame(&self, run: RunId, frame: Traffic<'_>) -> bool {
        let mut line = serde_json::to_vec(&LogLine { run, frame }).expect("frames have a JSON form");
        line.push(b'\n');
        // One write for each line keeps those of concurrent runs and hosts apart.
        if let Err(error) = (&self.0).write_all(&line) {
            tracing::warn!("a frame is missing from the wire log: {error}");
        }
        true
    }
}
