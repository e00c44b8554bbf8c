//! Decodes Responses events.
//!
//! Ids and indexes cannot be relied on to match deltas to items. So deltas are only shown, and the reply
//! is made from the finished items.

use serde_json::{Value, json};

use crate::model::{
    ProposedCall,
    draft::{Decoder, Draft, StreamStage, arguments, list, string, update, update_cost, update_output},
    failure::AttemptError,
    layout::{self, StoredPart},
    report::ProviderError,
};

#[derive(Default)]
pub(in crate::model) struct ResponsesDecoder {
    stored_parts: Vec<StoredPart>,
    /// The text of the finished items.
    text: String,
    /// A call that has begun and not finished.
    open_call: Option<ProposedCall>,
    /// How much reasoning there was when the last item finished.
    reasoning_bytes: usize,
}

impl Decoder for ResponsesDecoder {
    fn event(&mut self, event: &Value, draft: &mut Draft<'_>) -> Result<(), AttemptError> {
        let (delta, item) = (string(&event["delta"]), &event["item"]);
        match string(&event["type"]).trim_start_matches("response.") {
            "output_text.delta" | "refusal.delta" => draft.text(delta),
            "reasoning_summary_text.delta" | "reasoning_text.delta" => draft.reasoning(delta),
            "reasoning_summary_part.added" if !draft.reply.reasoning.is_empty() => draft.reasoning("\n\n"),
            "output_item.added" if item["type"] == "function_call" => self.open_call = Some(call(item)),
            "function_call_arguments.delta" => match &mut self.open_call {
                Some(call) => draft.append(&mut call.arguments, delta),
                None => draft.bytes += delta.len(),
            },
            "output_item.done" => self.take_item(item, draft),
            "completed" | "done" => self.end(&event["response"], draft)?,
            "incomplete" => {
                draft.reply.truncated = true;
                self.end(&event["response"], draft)?;
            }
            "failed" | "cancelled" => return Err(failure(&event["response"])),
            _ => {}
        }
        Ok(())
    }

    fn document(&mut self, response: &Value, draft: &mut Draft<'_>) -> Result<(), AttemptError> {
        if response["output"].is_array() { self.end(response, draft) } else { Ok(()) }
    }

    fn finish(&mut self, draft: &mut Draft<'_>) -> Option<String> {
        // The deltas hold more than the items only when the last item never finished.
        if !draft.reply.text.starts_with(&self.text) {
            draft.reply.text = std::mem::take(&mut self.text);
        }
        draft.reply.calls.extend(self.open_call.take());
        // Nothing is stored at the provider, so an item without its content could not be looked up.
        self.stored_parts.retain(|part| !matches!(part, StoredPart::Reasoning(item) if !is_encrypted(item)));
        layout::store(&self.stored_parts)
    }
}

impl ResponsesDecoder {
    fn take_item(&mut self, item: &Value, draft: &mut Draft<'_>) {
        match string(&item["type"]) {
            "message" => {
                let parts = list(&item["content"]).iter().flat_map(|part| [&part["text"], &part["refusal"]]);
                let text: String = parts.chain([&item["content"]]).map(string).collect();
                self.text.push_str(&text);
                match self.text.strip_prefix(&draft.reply.text) {
                    Some(unseen) => draft.text(unseen),
                    None => draft.bytes += text.len(),
                }
                draft.count_part(&item["phase"]);
                self.stored_parts.push(StoredPart::Text {
                    bytes: text.len(),
                    phase: item["phase"].as_str().map(str::to_owned),
                });
            }
            "function_call" | "custom_tool_call" => {
                let streamed = self.open_call.take().map_or(0, |call| call.arguments.len());
                let call = call(item);
                draft.count_part(&item["name"]);
                draft.bytes += call.arguments.len().saturating_sub(streamed);
                draft.reply.truncated |= item["status"] == "incomplete";
                draft.reply.calls.push(call);
                self.stored_parts.push(StoredPart::Call);
            }
            "reasoning" => {
                if draft.reply.reasoning.len() == self.reasoning_bytes {
                    let parts = list(&item["summary"]).iter().chain(list(&item["content"]));
                    parts.for_each(|part| draft.reasoning(string(&part["text"])));
                }
                self.reasoning_bytes = draft.reply.reasoning.len();
                draft.count_part(item);
                self.stored_parts.push(StoredPart::Reasoning(item.clone()));
            }
            _ => {}
        }
    }

    /// Takes from the last event what no earlier one had. Azure gives encrypted reasoning only there.
    fn take_last_items(&mut self, items: &[Value], draft: &mut Draft<'_>) {
        let has_only_reasoning =
            self.stored_parts.iter().all(|part| matches!(part, StoredPart::Reasoning(_)));
        let mut last_reasoning = items.iter().filter(|item| item["type"] == "reasoning");
        let mut known = 0;
        for part in &mut self.stored_parts {
            let StoredPart::Reasoning(item) = part else { continue };
            known += 1;
            if let Some(last) = last_reasoning.next().filter(|last| is_encrypted(last) && !is_encrypted(item))
            {
                draft.count_part(last);
                *item = last.clone();
            }
        }
        if has_only_reasoning {
            let taken = items.iter().take(known).take_while(|item| item["type"] == "reasoning").count();
            items[taken..].iter().for_each(|item| self.take_item(item, draft));
        }
    }

    fn end(&mut self, response: &Value, draft: &mut Draft<'_>) -> Result<(), AttemptError> {
        if matches!(string(&response["status"]), "failed" | "cancelled") {
            return Err(failure(response));
        }
        self.take_last_items(list(&response["output"]), draft);
        let usage = &mut draft.reply.usage;
        let reported = &response["usage"];
        let details = &reported["input_tokens_details"];
        update(&mut usage.input_tokens, &reported["input_tokens"]);
        update(&mut usage.cached_tokens, &details["cached_tokens"]);
        update_output(usage, &reported["output_tokens"], &reported["total_tokens"]);
        update_cost(usage, reported);
        draft.cache_written = details["cache_write_tokens"].as_u64().unwrap_or(0);
        draft.reply.truncated |= response["status"] == "incomplete";
        draft.reach(StreamStage::Closed);
        match [&response["incomplete_details"]["reason"], &response["status"]].map(string) {
            ["", "" | "incomplete"] => Ok(()),
            ["", reason] | [reason, _] => draft.end(reason),
        }
    }
}

fn is_encrypted(item: &Value) -> bool {
    !string(&item["encrypted_content"]).is_empty()
}

/// A custom tool, which only an agent program offers, takes free text in place of arguments.
fn call(item: &Value) -> ProposedCall {
    let arguments = match item["input"].as_str() {
        Some(input) => json!({ "input": input }).to_string(),
        None => arguments(&item["arguments"]).into_owned(),
    };
    ProposedCall { tool: string(&item["name"]).to_owned(), arguments }
}

fn failure(response: &Value) -> AttemptError {
    AttemptError::Reported(match &response["error"] {
        Value::Null => ProviderError::from_body(b"the response failed, and no reason was given"),
        error => ProviderError::from_json(error),
    })
}
