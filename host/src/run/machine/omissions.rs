//! Images and reasoning that a provider refuses. Once stored, they would otherwise spoil their thread for good.
//!
//! What is left out is recorded, so every later request leaves out the same, whichever host makes it.

use std::{collections::HashMap, sync::Arc, time::Duration};

use turnhost_contracts::{
    Error, ErrorCode, Message,
    record::{Ordinal, Record},
};

use super::{
    Machine,
    model::{Attempt, ModelCall, Purpose},
};
use crate::{
    model::{FailureKind, ModelError},
    run::ledger::{Context, placeholder},
};

const PLACEHOLDER: &str = "\n[An image was left out: the provider refused it.]";
/// After so many refusals of one request, all images go.
const GUESSES_MAX: u32 = 3;

/// What is sent in place of each message that is masked or has a part left out. Keeping it lets its encoding be reused.
pub(super) type Substitutes = HashMap<Ordinal, Arc<Message>>;

impl Machine {
    /// Leaves out the images or the reasoning that `error` is about and tries again, or fails if there are none.
    pub(super) fn on_part_refused(&mut self, mut attempt: Attempt, error: ModelError) {
        let list = match &attempt.purpose {
            Purpose::Step(step) => self.list_of(step),
            Purpose::Summary(_) => Vec::new(),
            Purpose::Loop { .. } => return self.on_part_of_loops_request_refused(attempt, error),
        };
        let sent: Vec<_> = list.iter().copied().zip(attempt.call.messages.iter()).collect();
        let mut images = Vec::new();
        let mut changed_from = Some(0);
        if error.kind == FailureKind::Image {
            // The images of the task stay, since an answer without them would mislead.
            let is_task = |index: &usize| self.ledger.run.task.iter().any(|(task, _)| *task == list[*index]);
            let with_images = (0..sent.len()).filter(|index| !sent[*index].1.images().is_empty());
            let is_suspect =
                |index: &usize| attempt.refusals >= GUESSES_MAX || error.suspects.contains(index);
            let mut droppable = with_images.filter(|index| !is_task(index));
            let mut refused: Vec<_> = droppable.clone().filter(is_suspect).collect();
            // Suspicion is a guess, and the fault may be in how many there are.
            if refused.is_empty() {
                refused.extend(droppable.next_back());
            }
            changed_from = refused.first().copied();
            images.extend(refused.into_iter().map(|index| list[index]));
        }
        // Reasoning is bound to what precedes it, so it goes wherever that has changed.
        let later = changed_from.map_or(&[][..], |index| &sent[index..]).iter();
        let is_signed =
            |message: &Message| matches!(message, Message::Assistant(it) if it.provider_data.is_some());
        let reasoning: Vec<_> = later.filter(|(_, it)| is_signed(it)).map(|(ordinal, _)| *ordinal).collect();

        let message = match (images.len(), reasoning.len()) {
            (0, 0) => return self.fail(Error::new(ErrorCode::ProviderRefused, error.message)),
            (0, _) => "the provider refused the reasoning of earlier replies, so that is left out".to_owned(),
            (1, _) => "the provider refused an image, so one message's images are left out".to_owned(),
            (count, _) => {
                format!("the provider refused an image, so the images of {count} messages are left out")
            }
        };
        self.record(Record::Omitted { images, reasoning }, None);
        self.record(Record::Warning { message }, None);
        self.use_substitutes(&list, &mut attempt.call);
        attempt.refusals += 1;
        self.retry(attempt, error.message, Some(Duration::ZERO));
    }

    /// The loop sends its messages afresh each time, so nothing is recorded. Only this request goes without all
    /// reasoning and, if an image was refused, without the images of results.
    fn on_part_of_loops_request_refused(&mut self, mut attempt: Attempt, error: ModelError) {
        let is_suspect = |message: &Message| match message {
            Message::Assistant(reply) => reply.provider_data.is_some(),
            Message::Tool(result) => error.kind == FailureKind::Image && !result.images.is_empty(),
            _ => false,
        };
        if !attempt.call.messages.iter().any(|message| is_suspect(message)) {
            return self.fail(Error::new(ErrorCode::ProviderRefused, error.message));
        }
        for message in Arc::make_mut(&mut attempt.call.messages).iter_mut().filter(|it| is_suspect(it)) {
            *message = Arc::new(stripped(message));
        }
        self.retry(attempt, error.message, Some(Duration::ZERO));
    }

    /// Takes out of `call`, whose messages are those of `list`, all that the journal says is left out or masked.
    pub(super) fn use_substitutes(&mut self, list: &[Ordinal], call: &mut ModelCall) {
        let Context { omitted, masked, .. } = &self.ledger.context;
        if omitted.is_empty() && masked.is_empty() {
            return;
        }
        call.last_masked = list.iter().rposition(|message| masked.contains(message));
        let mut earlier = std::mem::take(&mut self.substitutes);
        let messages = list.iter().zip(Arc::make_mut(&mut call.messages));
        for (ordinal, message) in messages.filter(|(it, _)| omitted.contains(it) || masked.contains(it)) {
            *message = earlier.remove(ordinal).unwrap_or_else(|| match &**message {
                Message::Tool(result) if masked.contains(ordinal) => {
                    let mut masked = result.clone();
                    masked.output = placeholder(result.call, &self.ledger.run.preamble);
                    masked.images.clear();
                    Arc::new(Message::Tool(masked))
                }
                _ => Arc::new(stripped(message)),
            });
            self.substitutes.insert(*ordinal, message.clone());
        }
    }
}

/// A reply without what its provider wanted back, or another message without its images.
fn stripped(message: &Message) -> Message {
    let mut message = message.clone();
    if let Message::Assistant(reply) = &mut message {
        reply.provider_data = None;
    } else if let Some((text, images)) = message.parts_mut() {
        text.push_str(PLACEHOLDER);
        images.clear();
    }
    message
}
