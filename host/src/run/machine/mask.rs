//! Old results that a loop has replaced with placeholders, and that the model can read again.

use turnhost_contracts::{Message, Role, ToolCall, ToolResult, ToolStatus, record::Record};
use turnhost_wire::{Answer, Handle, Refusal, RefusalCode, feature};

use super::{Machine, session::refusal, worker::Handled};
use crate::run::ledger::{READ_TOOL, RESULT_SCHEME};

impl Machine {
    pub(super) fn mask(&mut self, handles: &[Handle]) -> Result<Handled, Refusal> {
        self.require(&[feature::MASK])?;
        let named = self.look_up(handles).map_err(refusal)?;
        self.check_context_may_change()?;
        let (catalog, context) = (&self.ledger.catalog, &self.ledger.context);
        if !named.iter().all(|result| catalog.is_live(*result) && catalog.info(*result).role == Role::Tool) {
            return Err(refusal(RefusalCode::InvalidContext));
        }
        let mut messages: Vec<_> = named.iter().filter(|it| !context.masked.contains(it)).copied().collect();
        messages.sort_unstable();
        messages.dedup();
        if !messages.is_empty() {
            for result in &messages {
                self.substitutes.remove(result);
            }
            self.record(Record::Masked { messages }, None);
        }
        Ok(Handled::Answered(Answer::Mask { messages: self.metas(named) }))
    }

    /// The result of `call`, if that reads a masked result of the live context.
    pub(super) fn read_masked(&self, call: &ToolCall) -> Option<ToolResult> {
        let path = call.arguments.get("path").filter(|_| call.tool == READ_TOOL)?.as_str()?;
        let wanted = path.trim().strip_prefix(RESULT_SCHEME)?.parse().ok()?;
        let (catalog, context) = (&self.ledger.catalog, &self.ledger.context);
        let is_wanted = |result: &&_| catalog.info(**result).result.is_some_and(|(call, _)| call == wanted);
        let masked = context.messages().iter().filter(|it| context.masked.contains(it)).rfind(is_wanted)?;
        let Message::Tool(original) = &*catalog.contents(&[*masked]).ok()?[0].clone() else { return None };
        let mut result = ToolResult::new(call, ToolStatus::Ok, &original.output);
        result.images.clone_from(&original.images);
        self.limit_images(&mut result);
        Some(result)
    }
}
