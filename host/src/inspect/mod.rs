//! Looks at runs, and changes nothing: their handles, events and summaries.

mod events;
mod files;
mod handle;
mod query;
mod summary;

pub use self::{
    events::Events,
    files::PatchQuery,
    handle::Run,
    query::RunQuery,
    summary::{DecidedCall, RunSummary},
};
pub(crate) use self::{
    events::Until,
    files::{INCOMPLETE, changed_files, crash_note, patch, read_history},
    query::{find, latest_thread, list},
    summary::{entries, show},
};
