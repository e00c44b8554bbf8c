//! Images that a provider refuses. One damaged file, once read, would otherwise spoil its thread for good.

use std::sync::Arc;

use turnhost_contracts::{Message, record::Record};

use super::{Machine, model::ModelCall};

const PLACEHOLDER: &str = "\n[An image was left out: the provider refused it.]";

/// Each message whose images were refused, and what is sent in its place.
pub(super) type StandIns = Vec<(Arc<Message>, Arc<Message>)>;

impl Machine {
    /// Takes the newest images out of `call` and all later ones, and says whether there were any.
    /// Those of the task stay, since an answer without them would mislead.
    pub(super) fn leave_out_images(&mut self, call: &mut ModelCall) -> bool {
        let is_task = |message| self.ledger.run.task.iter().any(|(_, said)| Arc::ptr_eq(said, message));
        let newest = call.messages.iter().rfind(|message| !message.images().is_empty() && !is_task(message));
        let Some(refused) = newest.cloned() else { return false };
        let mut stand_in = (*refused).clone();
        let (text, images) = match &mut stand_in {
            Message::Tool(result) => (&mut result.output, &mut result.images),
            Message::User(said) | Message::Note(said) | Message::Summary(said) => {
                (&mut said.text, &mut said.images)
            }
            _ => return false,
        };
        text.push_str(PLACEHOLDER);
        images.clear();
        self.stand_ins.push((refused, Arc::new(stand_in)));
        self.use_stand_ins(call);
        let message = "the provider refused an image, so the newest one is left out".to_owned();
        self.record(Record::Warning { message }, None);
        true
    }

    pub(super) fn use_stand_ins(&self, call: &mut ModelCall) {
        for (refused, stand_in) in &self.stand_ins {
            if let Some(index) = call.messages.iter().position(|message| Arc::ptr_eq(message, refused)) {
                Arc::make_mut(&mut call.messages)[index] = stand_in.clone();
            }
        }
    }
}
