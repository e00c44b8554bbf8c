//! Decodes Messages events.

use serde_json::{Value, json};

use crate::model::{
    ProposedCall,
    draft::{Decoder, Draft, StreamStage, arguments, list, string, update},
    failure::AttemptError,
    layout::{self, StoredPart},
};

#[derive(Default)]
pub(in crate::model) struct MessagesDecoder {
    blocks: Vec<(Option<u64>, Block)>,
    /// This API counts these three kinds of input apart.
    plain_tokens: Option<u64>,
    read_tokens: Option<u64>,
    written_tokens: Option<u64>,
}

enum Block {
    Text {
        bytes: usize,
    },
    Thinking {
        thinking: String,
        signature: String,
    },
    Redacted(Value),
    /// `initial` counts only if no arguments are streamed.
    Call {
        id: String,
        tool: String,
        initial: String,
        streamed: String,
    },
    /// Something that the provider handles by itself.
    Other,
}

impl Decoder for MessagesDecoder {
    fn event(&mut self, event: &Value, draft: &mut Draft<'_>) -> Result<(), AttemptError> {
        match string(&event["type"]) {
            // A gateway that starts over would otherwise splice two replies together.
            "message_start" if !self.blocks.is_empty() => return Err(AttemptError::CutOff),
            "message_start" => self.take_message(&event["message"], draft),
            "content_block_start" => self.start(event["index"].as_u64(), &event["content_block"], draft),
            "content_block_delta" => self.extend(event["index"].as_u64(), &event["delta"], draft),
            "message_delta" => {
                self.take_usage(&event["usage"], draft);
                stop(&event["delta"], draft)?;
            }
            "message_stop" => draft.reach(StreamStage::Closed),
            _ => {}
        }
        Ok(())
    }

    fn document(&mut self, response: &Value, draft: &mut Draft<'_>) -> Result<(), AttemptError> {
        if response["content"].is_array() {
            draft.reach(StreamStage::Closed);
        }
        self.take_message(response, draft);
        stop(response, draft)
    }

    fn finish(&mut self, draft: &mut Draft<'_>) -> Option<String> {
        let stored_parts = self.blocks.drain(..).filter_map(|(_, block)| match block {
            Block::Text { bytes } => Some(StoredPart::Text { bytes, phase: None }),
            // Unsigned thinking was cut off, or comes from a server that does not want it back.
            Block::Thinking { thinking, signature } => (!signature.is_empty()).then(|| {
                StoredPart::Reasoning(
                    json!({ "type": "thinking", "thinking": thinking, "signature": signature }),
                )
            }),
            Block::Redacted(block) => Some(StoredPart::Reasoning(block)),
            Block::Call { id, tool, initial, streamed } => {
                let arguments = if streamed.is_empty() { initial } else { streamed };
                draft.reply.calls.push(ProposedCall { tool, arguments });
                Some(StoredPart::CallWithId(id))
            }
            Block::Other => None,
        });
        layout::store(&stored_parts.collect::<Vec<_>>())
    }
}

impl MessagesDecoder {
    fn take_message(&mut self, message: &Value, draft: &mut Draft<'_>) {
        self.take_usage(&message["usage"], draft);
        for block in list(&message["content"]) {
            self.start(None, block, draft);
        }
    }

    fn start(&mut self, index: Option<u64>, start: &Value, draft: &mut Draft<'_>) {
        match string(&start["type"]) {
            "text" | "thinking" => draft.announce_part(&start["signature"]),
            _ => draft.count_part(start),
        }
        let owned = |field: &str| string(&start[field]).to_owned();
        let block = match string(&start["type"]) {
            "text" => {
                draft.text(string(&start["text"]));
                Block::Text { bytes: string(&start["text"]).len() }
            }
            "thinking" => {
                draft.reasoning(string(&start["thinking"]));
                Block::Thinking { thinking: owned("thinking"), signature: owned("signature") }
            }
            "redacted_thinking" => Block::Redacted(start.clone()),
            "tool_use" => {
                let initial = arguments(&start["input"]).into_owned();
                Block::Call { id: owned("id"), tool: owned("name"), initial, streamed: String::new() }
            }
            _ => Block::Other,
        };
        self.blocks.push((index, block));
    }

    fn extend(&mut self, index: Option<u64>, delta: &Value, draft: &mut Draft<'_>) {
        let block = self.blocks.iter_mut().rev().find(|(at, _)| index.is_none() || *at == index);
        let (text, thought) = (string(&delta["text"]), string(&delta["thinking"]));
        draft.text(text);
        draft.reasoning(thought);
        match block.map(|(_, block)| block) {
            Some(Block::Text { bytes }) => *bytes += text.len(),
            Some(Block::Thinking { thinking, signature }) => {
                draft.append(thinking, thought);
                draft.append(signature, string(&delta["signature"]));
            }
            Some(Block::Call { streamed, .. }) => draft.append(streamed, string(&delta["partial_json"])),
            _ => {}
        }
    }

    fn take_usage(&mut self, reported: &Value, draft: &mut Draft<'_>) {
        let cached = reported["cache_read_input_tokens"].as_u64().is_some_and(|count| count > 0);
        // Here a later zero is real: the whole input turned out to be in the cache.
        if cached && reported["input_tokens"] == 0 {
            self.plain_tokens = None;
        }
        update(&mut self.plain_tokens, &reported["input_tokens"]);
        update(&mut self.read_tokens, &reported["cache_read_input_tokens"]);
        update(&mut self.written_tokens, &reported["cache_creation_input_tokens"]);
        draft.cache_written = self.written_tokens.unwrap_or(0);
        let cache_tokens = self.read_tokens.unwrap_or(0).saturating_add(draft.cache_written);
        let usage = &mut draft.reply.usage;
        usage.input_tokens = self.plain_tokens.map(|plain| plain.saturating_add(cache_tokens));
        usage.cached_tokens = self.read_tokens;
        update(&mut usage.output_tokens, &reported["output_tokens"]);
    }
}

fn stop(message: &Value, draft: &mut Draft<'_>) -> Result<(), AttemptError> {
    match string(&message["stop_reason"]) {
        "" => return Ok(()),
        "model_context_window_exceeded" if !draft.reply.text.trim().is_empty() => {
            draft.reply.truncated = true
        }
        "refusal" => draft.filtered(message["stop_details"]["explanation"].as_str().unwrap_or("refusal"))?,
        reason => draft.end(reason)?,
    }
    draft.reach(StreamStage::Complete);
    Ok(())
}
