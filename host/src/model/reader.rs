//! Turns the bytes of a successful answer into a reply. It does no I/O.

use serde_json::Value;
use turnhost_contracts::{ProviderData, limits::MESSAGE_BYTES_MAX};

use super::{
    ModelReply, chat,
    draft::{Decoder, Draft, OnDelta, Stage},
    endpoint::Endpoint,
    failure::{Failure, Report},
    messages, responses,
    settings::Api,
    sse::{Event, Events},
};

/// One event may repeat a whole reply, with escapes.
const EVENT_BYTES_MAX: usize = 2 * MESSAGE_BYTES_MAX;

/// Servers mislabel their answers, so the first byte decides.
enum Framing {
    Unknown,
    Events(Events),
    Whole(Vec<u8>),
}

pub(super) struct Reader<'a> {
    framing: Framing,
    decoder: Box<dyn Decoder>,
    pub(super) draft: Draft<'a>,
}

impl<'a> Reader<'a> {
    pub(super) fn new(api: Api, on_delta: OnDelta<'a>) -> Self {
        let decoder: Box<dyn Decoder> = match api {
            Api::Chat => Box::<chat::Stream>::default(),
            Api::Messages => Box::<messages::Stream>::default(),
            Api::Responses => Box::<responses::Stream>::default(),
        };
        Self { framing: Framing::Unknown, decoder, draft: Draft::new(on_delta) }
    }

    pub(super) fn push(&mut self, chunk: &[u8]) -> Result<(), Failure> {
        let held = match &mut self.framing {
            Framing::Unknown => {
                let chunk = chunk.trim_ascii_start();
                self.framing = match chunk.first() {
                    None => return Ok(()),
                    Some(b'{' | b'[' | b'<') => Framing::Whole(Vec::new()),
                    Some(_) => Framing::Events(Events::default()),
                };
                return self.push(chunk);
            }
            Framing::Events(events) => {
                events.push(chunk, |event| take(&event, &mut *self.decoder, &mut self.draft))?;
                events.held_bytes()
            }
            Framing::Whole(bytes) => {
                bytes.extend_from_slice(chunk);
                bytes.len()
            }
        };
        if held > EVENT_BYTES_MAX || self.draft.is_too_large() { Err(Failure::TooLarge) } else { Ok(()) }
    }

    /// Ends the answer. `cut` is the failure to report if the reply is not whole.
    pub(super) fn finish(mut self, endpoint: &Endpoint, cut: Failure) -> Result<ModelReply, Failure> {
        let last = match &self.framing {
            Framing::Unknown => Ok(()),
            Framing::Events(_) => self.push(b"\n\n"),
            Framing::Whole(bytes) if bytes.starts_with(b"<") => Err(Failure::Foreign(bytes.clone())),
            Framing::Whole(bytes) => parse(bytes).and_then(|answer| {
                check(&answer)?;
                self.decoder.whole(&answer, &mut self.draft)?;
                if self.draft.stage == Stage::Open { Err(Failure::Foreign(bytes.clone())) } else { Ok(()) }
            }),
        };
        match last {
            Ok(()) | Err(Failure::Garbled(_)) if self.draft.stage == Stage::Open => return Err(cut),
            Ok(()) | Err(Failure::Garbled(_)) => {}
            Err(failure) => return Err(failure),
        }
        let data = self.decoder.finish(&mut self.draft);
        if self.draft.is_too_large() {
            return Err(Failure::TooLarge);
        }
        let Draft { mut reply, cache_written, .. } = self.draft;
        reply.provider_data = data.map(|data| ProviderData::new(&endpoint.origin, data));
        // Some servers fill in zeros when they have not counted. No request has no input.
        if reply.usage.input_tokens == Some(0) {
            (reply.usage.input_tokens, reply.usage.cached_tokens) = (None, None);
            reply.usage.output_tokens = reply.usage.output_tokens.filter(|count| *count > 0);
        }
        let priced = endpoint.info.prices.and_then(|prices| prices.cost(&reply.usage, cache_written));
        reply.usage.cost_usd = reply.usage.cost_usd.or(priced);
        Ok(reply)
    }
}

fn take(event: &Event<'_>, decoder: &mut dyn Decoder, draft: &mut Draft<'_>) -> Result<(), Failure> {
    if draft.stage == Stage::Closed {
        return Ok(());
    }
    if event.is_error {
        return Err(Failure::Reported(Report::from_body(event.data)));
    }
    if event.data == b"[DONE]" {
        draft.reach(Stage::Closed);
        return Ok(());
    }
    match parse(event.data) {
        Ok(value) => check(&value).and_then(|()| decoder.event(&value, draft)),
        // Some servers leave out the blank line between events.
        Err(_) if event.data.contains(&b'\n') => (event.data.split(|&byte| byte == b'\n'))
            .try_for_each(|line| take(&Event { is_error: false, data: line.trim_ascii() }, decoder, draft)),
        // A keep-alive such as `ping`. Broken JSON is another matter: it may have held part of the reply.
        Err(_) if !event.data.starts_with(b"{") => Ok(()),
        Err(failure) => Err(failure),
    }
}

/// Fails if `value` is an error in any provider's form.
fn check(value: &Value) -> Result<(), Failure> {
    let value = value.get(0).unwrap_or(value);
    let has_error = match &value["error"] {
        Value::Object(fields) => fields.values().any(|field| !field.is_null() && field != ""),
        Value::String(text) => !text.is_empty(),
        _ => false,
    };
    if has_error || value["type"] == "error" || value["object"] == "error" {
        return Err(Failure::Reported(Report::from_json(value)));
    }
    Ok(())
}

fn parse(bytes: &[u8]) -> Result<Value, Failure> {
    serde_json::from_slice(bytes)
        .or_else(|_| serde_json::from_str(&without_lone_surrogates(&String::from_utf8_lossy(bytes))))
        .map_err(|error| Failure::Garbled(error.to_string()))
}

/// JSON allows half of a surrogate pair, and a model can emit one. Rust's strings do not.
fn without_lone_surrogates(mut json: &str) -> String {
    let unit = |text: &str| u16::from_str_radix(text.strip_prefix("\\u")?.get(..4)?, 16).ok();
    let mut mended = String::with_capacity(json.len());
    while let Some(start) = json.find('\\') {
        let (before, escape) = json.split_at(start);
        let (length, replacement) = match (unit(escape), escape.get(6..).and_then(unit)) {
            (Some(0xd800..=0xdbff), Some(0xdc00..=0xdfff)) => (12, None),
            (Some(0xd800..=0xdfff), _) => (6, Some("\u{fffd}")),
            _ => (escape.ceil_char_boundary(2), None),
        };
        mended.extend([before, replacement.unwrap_or(&escape[..length])]);
        json = &escape[length..];
    }
    mended + json
}
