//! The bound on everything that a worker, model, tool or caller can make grow.

use std::time::Duration;

use crate::{Error, ErrorCode};

const KIB: usize = 1024;
const MIB: usize = 1024 * KIB;

/// A frame's payload.
pub const FRAME_BYTES_MAX: usize = 16 * MIB;
/// One stored message, serialised.
pub const MESSAGE_BYTES_MAX: usize = 8 * MIB;
/// The messages of one request, serialised. It is a little under the 32 MB that providers take.
pub const CONTEXT_BYTES_MAX: usize = 30 * MIB;
/// The results of one step, serialised, beyond which their images are left out.
pub const STEP_RESULTS_BYTES_MAX: usize = CONTEXT_BYTES_MAX / 2;
/// The text of a prompt or of steering input.
pub const PROMPT_BYTES_MAX: usize = 4 * MIB;
/// A checkpoint's payload.
pub const CHECKPOINT_BYTES_MAX: usize = MIB;
/// A note that a worker writes.
pub const NOTE_BYTES_MAX: usize = 64 * KIB;
/// The notes of one run that its worker has written and not sent to the model.
pub const UNSENT_NOTES_BYTES_MAX: usize = 4 * MIB;
/// Items in any list of a frame.
pub const LIST_ITEMS_MAX: usize = 65_536;
/// References in one `resolve`.
pub const RESOLVE_REFERENCES_MAX: usize = 1024;
/// Requests of one worker that await their reply.
pub const OPEN_REQUESTS_MAX: usize = 32;
/// Tool calls in one model reply.
pub const CALLS_PER_REPLY_MAX: usize = 256;
/// Nesting in a call's arguments. JSON may nest 128 deep, and records and events wrap the arguments.
pub const ARGUMENTS_DEPTH_MAX: usize = 120;
/// A worker's memory.
pub const WORKER_MEMORY_BYTES_MAX: usize = 256 * MIB;
/// The files in a worker's private folder.
pub const WORKER_FILES_BYTES_MAX: usize = 32 * MIB;
/// From the start of a worker to its `hello`.
pub const WORKER_START_MAX: Duration = Duration::from_secs(60);
/// A worker's silence while nothing is open at the host.
pub const WORKER_SILENCE_MAX: Duration = Duration::from_secs(30);
/// Restarts of a faulty worker before its run fails.
pub const WORKER_RESTARTS_MAX: u32 = 3;
/// The part of a tool's output that the model is shown.
pub const RESULT_SHOWN_BYTES_MAX: usize = 32 * KIB;
/// The part of a tool's output that is kept for the model to page through.
pub const RESULT_KEPT_BYTES_MAX: usize = 16 * MIB;
/// The result of a deferred call.
pub const DEFERRED_RESULT_BYTES_MAX: usize = MIB;
/// Variables in a sandbox's environment.
pub const ENV_ENTRIES_MAX: usize = 128;
/// A variable's name.
pub const ENV_NAME_BYTES_MAX: usize = 256;
/// A variable's value.
pub const ENV_VALUE_BYTES_MAX: usize = 8 * KIB;
/// All layers of an environment, merged and serialised.
pub const ENV_BYTES_MAX: usize = 256 * KIB;
/// Steps in a run, unless raised.
pub const STEPS_DEFAULT: u32 = 500;

/// Refuses `size` bytes of `what` when that is more than `limit`.
#[doc(hidden)]
pub fn check_bytes(what: &str, size: usize, limit: usize) -> Result<(), Error> {
    if size <= limit {
        return Ok(());
    }
    let readable = match limit {
        _ if limit.is_multiple_of(MIB) => format!("{} MiB", limit / MIB),
        _ if limit.is_multiple_of(KIB) => format!("{} KiB", limit / KIB),
        _ => format!("{limit} B"),
    };
    let message = format!("{what} is over its limit of {readable} ({limit} bytes); make it smaller");
    Err(Error::new(ErrorCode::LimitExceeded, message))
}
