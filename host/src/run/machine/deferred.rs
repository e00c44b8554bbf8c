//! Calls to a caller's own tools. The run records one, parks, and finds its result in the inbox.
//!
//! A call is deferred at most once, so its id is enough to match a result to it.

use turnhost_contracts::{
    CallId, ToolCall, ToolResult, ToolStatus,
    limits::RESULT_SHOWN_BYTES_MAX,
    record::{Content, Record},
};

use super::{Action, Durability, Machine};

const CLAIM_EXPIRED: &str = "The program that began this call gave no result, so its outcome is unknown. \
    It may have had its effect. Check before you repeat it.";
pub(super) const RUN_ENDED: &str = "The run ended while this call waited for its result, so its outcome is \
    unknown. It may have had its effect. Check before you repeat it.";

impl Machine {
    pub(super) fn defer(&mut self, call: &ToolCall) {
        let record = Record::ToolDeferred { call: call.call, tool: call.tool.clone() };
        self.record(record, Some(Content::Arguments(call.arguments.clone())));
        // Whoever hears of the call may run it, so no crash may forget it.
        self.act(Action::Persist(Durability::Synced));
    }

    /// Only the first result counts.
    pub(super) fn on_deferred_result(&mut self, id: CallId, status: ToolStatus, mut output: String) {
        let Some(call) = self.ledger.run.batch.deferred().find(|call| call.call == id) else { return };
        if status == ToolStatus::Unknown {
            CLAIM_EXPIRED.clone_into(&mut output);
        }
        // A driver has capped it already, except the one that only ends a cancelled run and has no sandbox.
        output.truncate(output.floor_char_boundary(RESULT_SHOWN_BYTES_MAX));
        self.settle(ToolResult::new(call, status, output));
    }
}
