//! Decodes Chat Completions chunks.

use serde::de::IgnoredAny;
use serde_json::Value;

use super::Extensions;
use crate::model::{
    ProposedCall,
    draft::{Decoder, Draft, StreamStage, arguments, list, string, update, update_cost, update_output},
    failure::AttemptError,
    report::ProviderError,
};

#[derive(Default)]
pub(in crate::model) struct ChatDecoder {
    calls: Vec<PartialCall>,
    extensions: Extensions,
}

#[derive(Default)]
struct PartialCall {
    /// The provider's id and index, which serve only to match a call's pieces.
    id: String,
    index: Option<u64>,
    tool: String,
    arguments: String,
}

impl PartialCall {
    fn has_valid_arguments(&self) -> bool {
        serde_json::from_str::<IgnoredAny>(&self.arguments).is_ok()
    }
}

impl Decoder for ChatDecoder {
    fn event(&mut self, event: &Value, draft: &mut Draft<'_>) -> Result<(), AttemptError> {
        // Only one is asked for, but a server's own settings can add more.
        let is_first = |choice: &&Value| choice["index"].as_u64().unwrap_or(0) == 0;
        let choice = list(&event["choices"]).iter().find(is_first).unwrap_or(&Value::Null);
        for usage in [&event["x_groq"]["usage"], &choice["usage"], &event["usage"]] {
            take_usage(usage, draft);
        }
        if choice["delta"].is_object() {
            self.take_delta(&choice["delta"], draft);
        } else if draft.bytes == 0 {
            self.take_delta(&choice["message"], draft);
        }
        if choice["error"].is_object() {
            return Err(AttemptError::Reported(ProviderError::from_json(choice)));
        }
        if !string(&event["x_groq"]["error"]).is_empty() {
            return Err(AttemptError::Reported(ProviderError::from_json(&event["x_groq"])));
        }
        match string(&choice["finish_reason"]) {
            "" | "null" => Ok(()),
            reason => draft.end_routed(reason, string(&choice["native_finish_reason"])),
        }
    }

    fn document(&mut self, response: &Value, draft: &mut Draft<'_>) -> Result<(), AttemptError> {
        if response["choices"].is_array() {
            draft.reach(StreamStage::Closed);
        }
        self.event(response, draft)
    }

    fn finish(&mut self, draft: &mut Draft<'_>) -> Option<String> {
        let calls =
            self.calls.drain(..).map(|call| ProposedCall { tool: call.tool, arguments: call.arguments });
        draft.reply.calls = calls.collect();
        if self.extensions == Extensions::default() {
            None
        } else {
            serde_json::to_string(&self.extensions).ok()
        }
    }
}

impl ChatDecoder {
    fn take_delta(&mut self, delta: &Value, draft: &mut Draft<'_>) {
        // Some servers send the same reasoning under two names.
        let fields = ["reasoning_content", "reasoning", "reasoning_text"];
        if let Some(field) = fields.into_iter().find(|field| !string(&delta[field]).is_empty()) {
            self.extensions.reasoning_field.get_or_insert_with(|| field.to_owned());
            draft.reasoning(string(&delta[field]));
        }
        for detail in list(&delta["reasoning_details"]) {
            self.take_detail(detail, draft);
        }
        draft.text(string(&delta["content"]));
        for part in list(&delta["content"]) {
            if part["thinking"].is_array() {
                let signature = self.extensions.thinking_signature.get_or_insert_default();
                draft.append(signature, string(&part["signature"]));
            }
            draft.reasoning(string(&part["thinking"]));
            list(&part["thinking"]).iter().for_each(|thought| draft.reasoning(string(&thought["text"])));
            match string(&part["type"]) {
                "thinking" | "reasoning" => draft.reasoning(string(&part["text"])),
                "refusal" => draft.text(string(&part["refusal"])),
                _ => draft.text(string(part.get("text").unwrap_or(part))),
            }
        }
        draft.text(string(&delta["refusal"]));
        if delta["extra_content"].is_object() {
            self.extensions.extra_content = Some(delta["extra_content"].clone());
        }
        for piece in list(&delta["tool_calls"]) {
            self.take_call(piece, draft);
        }
    }

    fn take_call(&mut self, piece: &Value, draft: &mut Draft<'_>) {
        let id = string(&piece["id"]);
        let index = piece["index"].as_u64();
        let tool = string(&piece["function"]["name"]);
        let text = arguments(&piece["function"]["arguments"]);
        let position = match self.find_call(id, index, tool, &text) {
            Some(position) => position,
            None if id.is_empty() && tool.is_empty() && text.is_empty() => return,
            None => {
                draft.count_part(&piece["id"]);
                self.calls.push(PartialCall { id: id.to_owned(), index, ..PartialCall::default() });
                self.calls.len() - 1
            }
        };
        let call = &mut self.calls[position];
        if call.tool.is_empty() {
            draft.append(&mut call.tool, tool);
        }
        // Some servers open with `{}` as a placeholder, or close with it.
        if call.arguments == "{}" && text.starts_with('{') {
            call.arguments.clear();
        }
        if text != "{}" || !call.has_valid_arguments() {
            draft.append(&mut call.arguments, &text);
        }
        if piece["extra_content"].is_object() {
            draft.count_part(&piece["extra_content"]);
            self.extensions.calls.insert(position, piece["extra_content"].clone());
        }
    }

    /// The call that a piece belongs to. Servers repeat, omit and reuse both ids and indexes.
    fn find_call(&self, id: &str, index: Option<u64>, tool: &str, text: &str) -> Option<usize> {
        let at_index = |call: &PartialCall| index.is_none() || call.index.is_none() || call.index == index;
        let has_id = |call: &PartialCall| id.is_empty() || call.id == id;
        let position = self.calls.iter().rposition(|call| at_index(call) && has_id(call));
        if tool.is_empty() {
            // More arguments, under a fresh id or index, for a call that is still open.
            let open = |position: &usize| !text.is_empty() && !self.calls[*position].has_valid_arguments();
            let by_id = || self.calls.iter().rposition(|call| !id.is_empty() && call.id == id);
            let by_index = || self.calls.iter().rposition(at_index).filter(open);
            return position.or_else(by_id).or_else(by_index);
        }
        position.filter(|&position| {
            let call = &self.calls[position];
            let starts_again =
                text.trim_start().starts_with('{') && call.arguments != "{}" && call.has_valid_arguments();
            call.tool.is_empty() || (call.tool == tool && !starts_again)
        })
    }

    /// OpenRouter streams a block of reasoning in pieces, and wants it back whole.
    fn take_detail(&mut self, detail: &Value, draft: &mut Draft<'_>) {
        let Some(fields) = detail.as_object() else { return };
        let continues = |last: &&mut Value| {
            let same = last["type"] == detail["type"] && last["index"] == detail["index"];
            same && detail["type"] != "reasoning.encrypted" && string(&last["signature"]).is_empty()
        };
        let Some(last) = self.extensions.reasoning_details.last_mut().filter(continues) else {
            draft.count_part(detail);
            return self.extensions.reasoning_details.push(detail.clone());
        };
        for (name, value) in fields.iter().filter(|(_, value)| !value.is_null()) {
            match (name.as_str(), &mut last[name]) {
                ("text" | "summary" | "signature", Value::String(held)) => draft.append(held, string(value)),
                (_, held @ Value::Null) => {
                    draft.bytes += name.len() + value.to_string().len();
                    *held = value.clone();
                }
                _ => {}
            }
        }
    }
}

fn take_usage(reported: &Value, draft: &mut Draft<'_>) {
    if !reported.is_object() {
        return;
    }
    let usage = &mut draft.reply.usage;
    let details = &reported["prompt_tokens_details"];
    update(&mut usage.input_tokens, &reported["prompt_tokens"]);
    update_output(usage, &reported["completion_tokens"], &reported["total_tokens"]);
    for cached in
        [&reported["cached_tokens"], &reported["prompt_cache_hit_tokens"], &details["cached_tokens"]]
    {
        update(&mut usage.cached_tokens, cached);
    }
    draft.cache_written = details["cache_write_tokens"].as_u64().unwrap_or(draft.cache_written);
    update_cost(usage, reported);
}
