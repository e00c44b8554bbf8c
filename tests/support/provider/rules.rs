//! What providers demand of a request, and what they remember from one to the next.

use std::{
    collections::{HashMap, HashSet},
    hash::{DefaultHasher, Hash, Hasher},
};

use serde_json::{Value, json};

use super::{
    Api, Item, Reply, Request,
    limits::{check, check_limits, check_platform},
    reply::Ending,
};

const CACHE_MARKERS_MAX: usize = 4;
const UNBOUND_THINKING: &str = "messages.1.content.0: Invalid `signature` in `thinking` block. \
    The block is bound to a different conversation.";

#[derive(Default)]
pub(super) struct Rules {
    pub(super) window: Option<u64>,
    pub(super) is_lenient: bool,
    pub(super) overflows: usize,
    pub(super) refusals: Vec<String>,
    /// The size of each request that was answered, by its digest.
    cache: HashMap<u64, u64>,
    /// The requests whose latest whole reply began with reasoning, and that reasoning.
    thoughts: HashMap<u64, String>,
    /// The signatures that it no longer takes.
    void: HashSet<String>,
}

/// What the provider adds to a reply.
pub(super) struct Receipt {
    pub(super) signature: String,
    pub(super) cached_tokens: u64,
}

impl Rules {
    /// The error for `request`, if it is malformed or too large.
    pub(super) fn refuse(&mut self, request: &Request) -> Option<Reply> {
        if request
            .items
            .iter()
            .any(|it| matches!(it, Item::Thought { signature, .. } if self.void.contains(signature)))
        {
            return Some(match request.api {
                Api::Messages => Reply::error(400, "invalid_request_error", UNBOUND_THINKING),
                _ => Reply::error(
                    400,
                    "invalid_encrypted_content",
                    "The encrypted content could not be verified.",
                ),
            });
        }
        let strict = || check_shape(request).and_then(|()| check_limits(request));
        let checked = if self.is_lenient { check_platform(request) } else { strict() };
        if let Err(problem) = checked.and_then(|()| self.check_thoughts(request)) {
            self.refusals.push(format!("{problem}: {:.4000}", request.body));
            return Some(Reply::error(400, "invalid_request_error", &problem));
        }
        let tokens = request.tokens();
        let window = self.window.filter(|window| tokens > *window)?;
        self.overflows += 1;
        let (code, message) = match request.api {
            Api::Chat => (json!(400), format!("This model's maximum context length is {window} tokens.")),
            Api::Messages => (Value::Null, format!("prompt is too long: {tokens} tokens > {window} maximum")),
            Api::Responses => (json!("context_length_exceeded"), "Your input is too large.".to_owned()),
        };
        let error = json!({ "error": { "type": "invalid_request_error", "code": code, "message": message } });
        Some(Reply::raw(400, &error.to_string()))
    }

    pub(super) fn void_signatures(&mut self) {
        self.void.extend(self.thoughts.drain().map(|(prefix, thought)| sign(prefix, &thought)));
    }

    pub(super) fn remember(&mut self, request: &Request, reply: &Reply) -> Receipt {
        let digests = digests(request);
        let whole = digests[request.items.len()];
        let cached_tokens = digests.iter().rev().find_map(|digest| self.cache.get(digest).copied());
        if reply.raw.is_none() && reply.ending == Ending::Proper {
            if request.api != Api::Messages || request.body.contains("cache_control") {
                self.cache.insert(whole, request.tokens());
            }
            match reply.thought.as_str() {
                "" => self.thoughts.remove(&whole),
                thought => self.thoughts.insert(whole, thought.to_owned()),
            };
        }
        Receipt { signature: sign(whole, &reply.thought), cached_tokens: cached_tokens.unwrap_or(0) }
    }

    fn check_thoughts(&self, request: &Request) -> Result<(), String> {
        // Only over Chat must the reasoning of finished turns come back too.
        let last_said = request.items.iter().rposition(|item| matches!(item, Item::User(_)));
        let demanded_from = last_said.filter(|_| request.api != Api::Chat).unwrap_or(0);
        for (index, (item, prefix)) in request.items.iter().zip(digests(request)).enumerate() {
            let is_genuine = match item {
                // Chat's reasoning is not signed, so it holds under any prefix.
                Item::Thought { text, .. } if request.api == Api::Chat => {
                    self.thoughts.values().any(|thought| thought == text)
                }
                Item::Thought { text, signature } => *signature == sign(prefix, text),
                _ if index >= demanded_from && item.is_models() && self.thoughts.contains_key(&prefix) => {
                    return Err("a reply has lost its reasoning".to_owned());
                }
                _ => true,
            };
            if !is_genuine {
                return Err(format!("the reasoning {:?}, or what precedes it, has changed", item.text()));
            }
        }
        Ok(())
    }
}

fn check_shape(request: &Request) -> Result<(), String> {
    let is_name = |name: &str| {
        (1..=64).contains(&name.len()) && name.chars().all(|c| c.is_ascii_alphanumeric() || "_-".contains(c))
    };
    check(matches!(request.items.first(), Some(Item::User(_))), "the user must speak first")?;
    check(request.items.last().is_some_and(|last| !last.is_models()), "the model must not speak last")?;
    check(request.tools.iter().all(|tool| is_name(tool)), "a tool has a bad name")?;
    check(
        HashSet::<&String>::from_iter(&request.tools).len() == request.tools.len(),
        "two tools have one name",
    )?;
    check(
        request.body.matches(r#""cache_control":"#).count() <= CACHE_MARKERS_MAX,
        "too many cache markers",
    )?;

    let (mut seen, mut open, mut is_answering) = (HashSet::new(), HashSet::new(), false);
    for item in &request.items {
        check(!item.text().trim().is_empty(), "a block is blank")?;
        let may_interpose = match item {
            Item::Result { .. } => true,
            // Only Chat cannot hold an image inside a result.
            Item::Image(_) => is_answering && request.api != Api::Chat,
            _ => item.is_models() && !is_answering,
        };
        check(open.is_empty() || may_interpose, "a call is not directly followed by its result")?;
        match item {
            Item::Call { id, tool, arguments } => {
                check(is_name(tool), "a call has a bad tool name")?;
                // Mistral's rule is the strictest.
                let is_short = id.len() == 9 && id.bytes().all(|c| c.is_ascii_alphanumeric());
                check(is_short || (request.api == Api::Messages && is_name(id)), "a call has a bad id")?;
                let parsed = serde_json::from_str::<Value>(arguments);
                check(parsed.is_ok_and(|value| value.is_object()), "arguments are not a JSON object")?;
                check(seen.insert(id) && open.insert(id), "two calls have one id")?;
            }
            Item::Result { id, .. } => check(open.remove(id), "a result has no call, or is repeated")?,
            _ => {}
        }
        is_answering = !item.is_models();
    }
    check(open.is_empty(), "a call has no result")
}

/// A digest of everything before each item, and then one of the whole request.
fn digests(request: &Request) -> Vec<u64> {
    let mut hasher = DefaultHasher::new();
    (request.api, &request.model, &request.system, &request.definitions).hash(&mut hasher);
    let mut digests = vec![hasher.finish()];
    for item in &request.items {
        item.hash(&mut hasher);
        digests.push(hasher.finish());
    }
    digests
}

fn sign(prefix: u64, thought: &str) -> String {
    let mut hasher = DefaultHasher::new();
    (prefix, thought).hash(&mut hasher);
    format!("signed-{:016x}", hasher.finish())
}
