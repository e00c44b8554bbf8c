//! What a worker may learn of messages, and add to them: `history`, `resolve` and `author`.

use std::sync::Arc;

use turnhost_contracts::{
    Message, Visibility,
    limits::{
        CONTEXT_BYTES_MAX, MESSAGE_BYTES_MAX, NOTE_BYTES_MAX, RESOLVE_REFERENCES_MAX, STEP_RESULTS_BYTES_MAX,
        UNSENT_NOTES_BYTES_MAX,
    },
    record::{Ordinal, Record, Source},
};
use turnhost_wire::{
    self as wire, Answer, Handle, List, Meta, Note, Notice, RefusalCode, Scope, WorkerFrame,
};

use super::{
    Action, Durability, Machine,
    worker::{Handled, Worker},
};

/// Messages and their calls in one page of metadata.
const PAGE_ITEMS_MAX: usize = 2048;

impl Machine {
    /// The last list of the worker's session.
    pub(super) fn last_list(&self) -> &[Ordinal] {
        match &self.worker {
            Worker::Active(session) => &self.ledger.context.messages()[..session.listed],
            _ => &[],
        }
    }

    pub(super) fn history(&self, scope: Scope, from: u32) -> Answer {
        let (messages, total) = self.page(scope, from as usize);
        Answer::History { messages, total: total as u32 }
    }

    /// A page of a list, and the list's length.
    pub(super) fn page(&self, scope: Scope, from: usize) -> (List<Meta>, usize) {
        let list = (scope == Scope::Context).then(|| self.last_list());
        let total = list.map_or(self.ledger.catalog.len(), <[_]>::len);
        let mut items = 0;
        let page = (from..total).map(|index| list.map_or(index as Ordinal, |list| list[index])).take_while(
            |ordinal| {
                items += 1 + self.ledger.catalog.info(*ordinal).calls.len();
                items <= PAGE_ITEMS_MAX
            },
        );
        (self.metas(page), total)
    }

    pub(super) fn resolve(&mut self, handles: &[Handle]) -> Result<Handled, RefusalCode> {
        self.check_resolved()?;
        let ordinals = self.look_up(handles)?;
        let bytes = self.ledger.catalog.bytes(&ordinals);
        if ordinals.len() > RESOLVE_REFERENCES_MAX || bytes > MESSAGE_BYTES_MAX {
            return Err(RefusalCode::TooLarge);
        }
        let messages = match self.ledger.catalog.contents(&ordinals) {
            Ok(messages) => {
                let with_images = messages.iter().all(|message| message.images().is_empty())
                    || !self.context_is_oversized();
                messages.iter().map(|message| disclose(message, with_images)).collect()
            }
            Err(locations) => return Ok(Handled::NeedsMessages(locations)),
        };
        if !ordinals.is_empty() {
            self.record(Record::Disclosed { messages: ordinals }, None);
            // Write first, so that a crash can never hide a disclosure that was made.
            self.act(Action::Persist(Durability::Written));
        }
        Ok(Handled::Answered(Answer::Resolve { messages }))
    }

    pub(super) fn on_messages_loaded(&mut self, messages: Vec<(Ordinal, Arc<Message>)>, frame: WorkerFrame) {
        let loaded: Vec<_> = messages.iter().map(|(ordinal, _)| *ordinal).collect();
        let only_reads = matches!(frame, WorkerFrame::Resolve { .. });
        self.ledger.catalog.restore(messages);
        self.on_request(frame);
        if only_reads {
            self.ledger.catalog.release(loaded);
        }
    }

    pub(super) fn author(&mut self, note: &Note) -> Result<Handled, RefusalCode> {
        let text = match note {
            Note::Notice(Notice::Repeating) => "You are repeating yourself. Try something else.",
            Note::Notice(Notice::Verify) => "Check your work before you answer.",
            Note::Notice(Notice::WrapUp) => "Give your final answer now.",
            Note::Text(text) => self.check_resolved().map(|()| &**text)?,
            _ => "Go on with the task.",
        };
        if text.len() > NOTE_BYTES_MAX || self.ledger.unsent_note_bytes >= UNSENT_NOTES_BYTES_MAX {
            return Err(RefusalCode::TooLarge);
        }
        // Every line is quoted, so that a note cannot close its own marking and go on as the user.
        let quoted = text.replace(['\r', '\u{85}', '\u{2028}', '\u{2029}'], "\n").replace('\n', "\n> ");
        self.record_note(
            Source::Worker,
            format!("[A note from the agent loop, not from the user]\n> {quoted}"),
        );
        Ok(Handled::Answered(Answer::Author { message: self.meta(self.newest()) }))
    }

    /// Whether the context is larger than any step can make it, as a caller's history may be. A worker that read
    /// its images could run out of memory before it got to compact. One with grants need not read the context.
    fn context_is_oversized(&self) -> bool {
        self.ledger.run.setup.grants.is_empty()
            && self.ledger.catalog.bytes(self.ledger.context.messages())
                > CONTEXT_BYTES_MAX + STEP_RESULTS_BYTES_MAX
    }

    fn check_resolved(&self) -> Result<(), RefusalCode> {
        match self.ledger.run.setup.visibility {
            Visibility::Resolved => Ok(()),
            _ => Err(RefusalCode::NotPermitted),
        }
    }
}

/// The one place where content is put into a frame.
fn disclose(message: &Message, with_images: bool) -> wire::Content {
    let images = message.images().iter().filter(|_| with_images).map(|image| wire::Image {
        media_type: image.media_type.as_str().into(),
        base64: image.base64.as_str().into(),
    });
    let calls = message.calls().iter().map(|call| wire::Call {
        call: call.call.as_str().into(),
        tool: call.tool.as_str().into(),
        arguments: call.arguments.to_string().into(),
    });
    let reasoning = match message {
        Message::Assistant(reply) => reply.reasoning.as_str(),
        _ => "",
    };
    wire::Content {
        text: message.text().into(),
        reasoning: reasoning.into(),
        images: images.collect(),
        calls: calls.collect(),
    }
}
