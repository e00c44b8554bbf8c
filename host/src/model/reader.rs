//! Turns the bytes of a successful response into a reply. It does no I/O.

use serde_json::Value;
use turnhost_contracts::{ProviderData, limits::MESSAGE_BYTES_MAX};

use super::{
    ModelReply, chat,
    draft::{Decoder, Draft, OnDelta, StreamStage},
    endpoint::Endpoint,
    failure::AttemptError,
    messages,
    presets::Api,
    report::ProviderError,
    responses,
    sse::{SseEvent, SseParser},
    think_tags,
};

/// One event may repeat a whole reply, with escapes.
pub(super) const EVENT_BYTES_MAX: usize = 2 * MESSAGE_BYTES_MAX;

/// Whether the body is a stream or one document. Servers send wrong content types, so the first byte decides.
enum Framing {
    Unknown,
    Stream(SseParser),
    Document(Vec<u8>),
}

pub(super) struct ResponseReader<'a> {
    framing: Framing,
    decoder: Box<dyn Decoder>,
    pub(super) draft: Draft<'a>,
}

impl<'a> ResponseReader<'a> {
    pub(super) fn new(api: Api, on_delta: OnDelta<'a>) -> Self {
        let decoder: Box<dyn Decoder> = match api {
            Api::Chat => Box::<chat::ChatDecoder>::default(),
            Api::Messages => Box::<messages::MessagesDecoder>::default(),
            Api::Responses => Box::<responses::ResponsesDecoder>::default(),
        };
        Self { framing: Framing::Unknown, decoder, draft: Draft::new(on_delta) }
    }

    pub(super) fn push(&mut self, chunk: &[u8]) -> Result<(), AttemptError> {
        let held = match &mut self.framing {
            Framing::Unknown => {
                let chunk = chunk.trim_ascii_start();
                self.framing = match chunk.first() {
                    None => return Ok(()),
                    Some(b'{' | b'[' | b'<') => Framing::Document(Vec::new()),
                    Some(_) => Framing::Stream(SseParser::default()),
                };
                return self.push(chunk);
            }
            Framing::Stream(events) => {
                events.push(chunk, |event| decode_event(&event, &mut *self.decoder, &mut self.draft))?;
                events.held_bytes()
            }
            Framing::Document(bytes) => {
                bytes.extend_from_slice(chunk);
                bytes.len()
            }
        };
        if held > EVENT_BYTES_MAX || self.draft.is_too_large() { Err(AttemptError::TooLarge) } else { Ok(()) }
    }

    /// Ends the response. `if_incomplete` is the error to return if the reply is not complete.
    pub(super) fn finish(
        mut self,
        endpoint: &Endpoint,
        if_incomplete: AttemptError,
    ) -> Result<ModelReply, AttemptError> {
        let last = match &self.framing {
            Framing::Unknown => Ok(()),
            Framing::Stream(_) => self.push(b"\n\n"),
            Framing::Document(bytes) if bytes.starts_with(b"<") => {
                Err(AttemptError::WrongFormat(bytes.clone()))
            }
            Framing::Document(bytes) => parse(bytes).and_then(|response| {
                check_for_error(&response)?;
                self.decoder.document(&response, &mut self.draft)?;
                if self.draft.stage == StreamStage::Open {
                    Err(AttemptError::WrongFormat(bytes.clone()))
                } else {
                    Ok(())
                }
            }),
        };
        match last {
            Ok(()) | Err(AttemptError::InvalidJson(_)) if self.draft.stage == StreamStage::Open => {
                return Err(if_incomplete);
            }
            Ok(()) | Err(AttemptError::InvalidJson(_)) => {}
            Err(failure) => return Err(failure),
        }
        let data = self.decoder.finish(&mut self.draft);
        if self.draft.is_too_large() {
            return Err(AttemptError::TooLarge);
        }
        let cache_written = self.draft.cache_written;
        let mut reply = self.draft.into_reply(think_tags::may_start_thinking(endpoint));
        reply.provider_data = data.map(|data| ProviderData::new(&endpoint.origin, data));
        // Some servers fill in zeros when they have not counted. No request has no input.
        if reply.usage.input_tokens == Some(0) {
            reply.usage.input_tokens = None;
            reply.usage.cached_tokens = None;
            reply.usage.output_tokens = reply.usage.output_tokens.filter(|count| *count > 0);
        }
        let priced = endpoint.info.prices.and_then(|prices| prices.cost(&reply.usage, cache_written));
        reply.usage.cost_usd = reply.usage.cost_usd.or(priced);
        Ok(reply)
    }
}

fn decode_event(
    event: &SseEvent<'_>,
    decoder: &mut dyn Decoder,
    draft: &mut Draft<'_>,
) -> Result<(), AttemptError> {
    if draft.stage == StreamStage::Closed {
        return Ok(());
    }
    if event.is_error {
        return Err(AttemptError::Reported(ProviderError::from_body(event.data)));
    }
    if event.data == b"[DONE]" {
        draft.reach(StreamStage::Closed);
        return Ok(());
    }
    match parse(event.data) {
        Ok(value) => check_for_error(&value).and_then(|()| decoder.event(&value, draft)),
        // Some servers leave out the blank line between events.
        Err(_) if event.data.contains(&b'\n') => {
            (event.data.split(|&byte| byte == b'\n')).try_for_each(|line| {
                decode_event(&SseEvent { is_error: false, data: line.trim_ascii() }, decoder, draft)
            })
        }
        // A keep-alive such as `ping`. Broken JSON is another matter: it may have held part of the reply.
        Err(_) if !event.data.starts_with(b"{") => Ok(()),
        Err(failure) => Err(failure),
    }
}

/// Fails if `value` is an error in any provider's form.
fn check_for_error(value: &Value) -> Result<(), AttemptError> {
    let value = value.get(0).unwrap_or(value);
    let has_error = match &value["error"] {
        Value::Object(fields) => fields.values().any(|field| !field.is_null() && field != ""),
        Value::String(text) => !text.is_empty(),
        _ => false,
    };
    if has_error || value["type"] == "error" || value["object"] == "error" {
        return Err(AttemptError::Reported(ProviderError::from_json(value)));
    }
    Ok(())
}

pub(super) fn parse(bytes: &[u8]) -> Result<Value, AttemptError> {
    serde_json::from_slice(bytes)
        .or_else(|_| serde_json::from_str(&without_lone_surrogates(&String::from_utf8_lossy(bytes))))
        .map_err(|error| AttemptError::InvalidJson(error.to_string()))
}

/// JSON allows half of a surrogate pair, and a model can emit one. Rust's strings do not.
fn without_lone_surrogates(mut json: &str) -> String {
    let unit = |text: &str| u16::from_str_radix(text.strip_prefix("\\u")?.get(..4)?, 16).ok();
    let mut repaired = String::with_capacity(json.len());
    while let Some(start) = json.find('\\') {
        let (before, escape) = json.split_at(start);
        let (length, replacement) = match (unit(escape), escape.get(6..).and_then(unit)) {
            (Some(0xd800..=0xdbff), Some(0xdc00..=0xdfff)) => (12, None),
            (Some(0xd800..=0xdfff), _) => (6, Some("\u{fffd}")),
            _ => (escape.ceil_char_boundary(2), None),
        };
        repaired.extend([before, replacement.unwrap_or(&escape[..length])]);
        json = &escape[length..];
    }
    repaired + json
}
