//! Looks at runs, and changes nothing: their handles, events and summaries.

mod events;
mod handle;
mod query;
mod summary;

pub use self::{
    events::Events,
    handle::Run,
    query::RunQuery,
    summary::{DecidedCall, RunSummary},
};
pub(crate) use self::{
    events::Until,
    query::{find, latest_thread, list},
    summary::{entries, show},
};
