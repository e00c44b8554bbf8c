//! Which tools have lost what they kept in memory, because their run has stopped since they were used.

use std::collections::BTreeSet;

use turnhost_checkpoints::Entry;
use turnhost_contracts::{
    Message,
    record::{Content, Record, Source},
};

#[derive(Default)]
pub(crate) struct UsedTools {
    /// Those called since the latest start or resume.
    current: BTreeSet<String>,
    /// Those called before it, until the next result, which tells the model.
    pub(crate) ended: BTreeSet<String>,
}

impl UsedTools {
    pub(super) fn observe(&mut self, entry: &Entry) {
        match (&entry.record, &entry.content) {
            (Record::Started { .. } | Record::Resumed { .. }, _) => self.ended.append(&mut self.current),
            (Record::ToolStarted { tool, .. }, _) if !self.current.contains(tool) => {
                self.current.insert(tool.clone());
            }
            (Record::ToolCompleted { .. }, _) => self.ended.clear(),
            (Record::MessageAdded { source: Source::History }, Some(Content::Message(message))) => {
                if let Message::Tool(result) = &**message {
                    self.ended.insert(result.tool.clone());
                }
            }
            _ => {}
        }
    }
}
