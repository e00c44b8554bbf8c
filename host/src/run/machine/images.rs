//! Images that would make a step's results too large.

use turnhost_contracts::{
    ToolResult,
    limits::{MESSAGE_BYTES_MAX, STEP_RESULTS_BYTES_MAX},
};

use super::Machine;
use crate::run::ledger::json_bytes;

impl Machine {
    /// Takes the images out of a result that would be too large, alone or with the others of its step.
    pub(super) fn limit_images(&self, result: &mut ToolResult) {
        if result.images.is_empty() {
            return;
        }
        let batch = &self.ledger.run.batch;
        let others: Vec<_> = (0..batch.calls().len()).filter_map(|index| batch.result(index)).collect();
        let bytes = json_bytes(result);
        let reason = if bytes > MESSAGE_BYTES_MAX - 64 {
            format!("they are over the limit of {} MiB for a message", MESSAGE_BYTES_MAX >> 20)
        } else if bytes + self.ledger.catalog.bytes(&others) > STEP_RESULTS_BYTES_MAX {
            format!(
                "the results of one step may have {} MiB. Ask for fewer at a time",
                STEP_RESULTS_BYTES_MAX >> 20
            )
        } else {
            return;
        };
        result.images.clear();
        result.output += &format!("\n[The images were left out: {reason}.]");
    }
}
