//! Replies that cannot be used. The model is told what was wrong, and tries again a few times.

use std::{sync::Arc, time::Duration};

use turnhost_contracts::{
    Error, ErrorCode,
    record::{Record, Source, Spend},
};

use super::{
    Machine,
    model::{Attempt, Purpose},
};
use crate::model::{DEFECT_HEADING, Defect, ModelReply};

/// Such replies are paid for, so they are asked for less often than a failed request is repeated.
const EMPTY_REPLIES_MAX: u32 = 3;
const DEFECTIVE_REPLIES_MAX: u32 = 5;

impl Machine {
    /// Takes a reply that has a defect, or neither text nor calls.
    pub(super) fn on_unusable_reply(&mut self, mut attempt: Attempt, reply: ModelReply, spend: Spend) {
        // A provider that refuses the model's call with an error reports no usage, and charges none.
        if reply.defect.is_none() || reply.usage.input_tokens.is_some() || !reply.text.is_empty() {
            self.record(Record::ModelDiscarded { spend }, None);
        }
        attempt.unusable_replies += 1;
        let failure = match &reply.defect {
            Some(defect) if attempt.unusable_replies >= DEFECTIVE_REPLIES_MAX => Some(format!(
                "none of {DEFECTIVE_REPLIES_MAX} replies in a row could be used: {}; rephrase the task, or use another model",
                defect.cause
            )),
            None if reply.truncated => Some(
                "the model reached its output cap before it said anything; \
                 raise the provider's max_output_tokens, or lower its reasoning_effort"
                    .to_owned(),
            ),
            None if attempt.unusable_replies >= EMPTY_REPLIES_MAX => Some(
                "the model keeps answering with neither text nor calls; rephrase the task, or use another model"
                    .to_owned(),
            ),
            _ => None,
        };
        if let Some(message) = failure {
            return self.fail(Error::new(ErrorCode::EmptyReply, message));
        }
        if self.park_if_budget_is_spent() {
            return;
        }
        let has_reasoning = !reply.reasoning.trim().is_empty();
        let reason = match reply.defect.or_else(|| has_reasoning.then(Defect::only_reasoning)) {
            Some(Defect { cause, advice }) => {
                self.advise(&mut attempt, &advice);
                cause
            }
            None => "the model's reply was empty".to_owned(),
        };
        self.retry(attempt, reason, Some(Duration::ZERO));
    }

    /// Adds a note to a step's request. It stays in the conversation, so later requests extend this one.
    fn advise(&mut self, attempt: &mut Attempt, advice: &str) {
        let Purpose::Step(step) = &mut attempt.purpose else { return };
        self.record_note(Source::Host, [DEFECT_HEADING, advice].concat());
        let (note, catalog) = (self.newest(), &self.ledger.catalog);
        step.append.push(note);
        step.delivered.push(note);
        attempt.tokens += catalog.tokens(&[note]);
        let added = catalog.contents(&[note]).unwrap_or_default();
        attempt.call.messages = attempt.call.messages.iter().map(Arc::clone).chain(added).collect();
    }
}
