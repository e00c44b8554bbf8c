//! What the journal says of a run's agent program.

use std::collections::BTreeMap;

use turnhost_contracts::record::Record;

#[derive(Default)]
pub(crate) struct ProgramState {
    /// Whether it has ever been started. It then starts again only if a person says so.
    pub(crate) has_begun: bool,
    /// How many of its requests were sent to the model. They are numbered from 1.
    pub(crate) requests: u32,
    /// The estimated input tokens of each request whose end is not recorded.
    pub(crate) open: BTreeMap<u32, u64>,
}

impl ProgramState {
    pub(super) fn observe(&mut self, record: &Record) {
        match *record {
            Record::ToolStarted { .. } => self.has_begun = true,
            Record::ProgramRequested { request, tokens, .. } => {
                self.requests = request;
                self.open.insert(request, tokens);
            }
            Record::ProgramAnswered { request, .. } | Record::ProgramRefused { request: Some(request) } => {
                self.open.remove(&request);
            }
            _ => {}
        }
    }
}
