//! A model that plays back replies from a file.

mod format;

use std::{
    collections::HashMap,
    fs::File,
    io::Read,
    sync::{Arc, Mutex},
    time::Duration,
};

use async_trait::async_trait;
use serde_json::Value;
use turnhost_contracts::{Error, Message, ThreadId, ToolStatus, Usage, limits::check_bytes};

use self::format::{Fault, FaultKind, ScriptedReply};
use super::{
    Delta, Model, ModelError, ModelInfo, ModelReply, ModelRequest, ProposedCall, invalid,
    relay::{Relay, Source},
};

const SCRIPT_BYTES_MAX: usize = 64 * 1024 * 1024;
const SUMMARY: &str = "This summary is scripted: it stands for the earlier steps and says nothing of them.";

const DEMO: &str = include_str!("demo.jsonl");
/// What the demo's program prints once it is mended.
const DEMO_PROOF: &str = "ok: the sum of 1 to 10 is 55";
const DEMO_FAILED: &str = "This is a scripted demo, and it did not go as scripted: \
    the last result does not show sum.sh passing its check. The results above say why.";

pub(super) struct Script {
    info: ModelInfo,
    /// Each reply, after the number of the first step that it does not answer.
    replies: Vec<(u64, ScriptedReply)>,
    /// The failed attempts at each step that has an error with `times`.
    failures: Mutex<HashMap<(ThreadId, u32), u32>>,
    is_demo: bool,
}

impl Script {
    pub(super) fn open(path: &str) -> Result<Self, Error> {
        if path == "demo" {
            return Ok(Self { is_demo: true, ..Self::parse("script/demo", DEMO.as_bytes())? });
        }
        let unreadable = |error| {
            invalid(format!(
                "cannot read the script {path}: {error}; name a file of replies, or use script/demo"
            ))
        };
        let absolute = std::path::absolute(path).map_err(unreadable)?;
        let mut bytes = Vec::new();
        let file = File::open(&absolute).map_err(unreadable)?;
        file.take(SCRIPT_BYTES_MAX as u64 + 1).read_to_end(&mut bytes).map_err(unreadable)?;
        check_bytes("the script", bytes.len(), SCRIPT_BYTES_MAX)?;
        Self::parse(&format!("script/{}", absolute.display()), &bytes)
    }

    pub(super) fn parse(name: &str, bytes: &[u8]) -> Result<Self, Error> {
        let replies =
            format::parse(bytes).map_err(|problem| invalid(format!("{name} is not a script: {problem}")))?;
        let mut end = 0;
        let numbered = replies.into_iter().map(|reply| {
            end += reply.repeat.map_or(1, |count| u64::from(count.get()));
            (end, reply)
        });
        let info = ModelInfo { scripted: true, ..ModelInfo::new(name) };
        Ok(Self { info, replies: numbered.collect(), failures: Mutex::default(), is_demo: false })
    }

    pub(super) fn with_window(mut self, context_tokens: Option<u64>) -> Self {
        self.info.context_tokens = context_tokens.unwrap_or(self.info.context_tokens);
        self
    }

    pub(super) async fn play(&self, request: &ModelRequest<'_>) -> Result<ModelReply, ModelError> {
        if request.summary {
            return Ok(ModelReply::new(SUMMARY));
        }
        let step = request.step;
        let position = self.replies.partition_point(|(end, _)| *end <= u64::from(step));
        let Some((_, reply)) = self.replies.get(position) else {
            let (name, wanted) = (&self.info.name, u64::from(step) + 1);
            let message = format!(
                "{name} has run out: it has no reply number {wanted}; end it with one that has no calls"
            );
            return Err(ModelError::fatal(message));
        };
        if reply.delay_ms > 0 {
            tokio::time::sleep(Duration::from_millis(reply.delay_ms)).await;
        }
        let fill = |text: &str| text.replace("{step}", &step.to_string());
        if let Some(fault) = reply.error.as_ref().filter(|fault| self.is_due(fault, request)) {
            let message = fill(fault.message.as_deref().unwrap_or("a scripted failure"));
            return Err(match fault.kind {
                FaultKind::Transient => {
                    ModelError::transient(message, fault.retry_after_ms.map(Duration::from_millis))
                }
                FaultKind::Overflow => ModelError::overflow(message),
                FaultKind::Fatal => ModelError::fatal(message),
            });
        }
        if self.is_demo && reply.calls.is_empty() && !proves_demo(request) {
            return Ok(ModelReply::new(DEMO_FAILED));
        }
        let calls = reply.calls.iter().map(|call| ProposedCall {
            tool: fill(&call.tool),
            arguments: match &call.arguments {
                Value::Null => String::new(),
                Value::String(raw) => fill(raw),
                other => fill(&other.to_string()),
            },
        });
        Ok(ModelReply {
            text: fill(&reply.text),
            reasoning: fill(&reply.reasoning),
            usage: reply.usage.map_or_else(Usage::default, Usage::from),
            truncated: reply.truncated,
            calls: calls.collect(),
            ..ModelReply::default()
        })
    }

    fn is_due(&self, fault: &Fault, request: &ModelRequest<'_>) -> bool {
        let Some(times) = fault.times else { return true };
        let mut failures = self.failures.lock().unwrap_or_else(std::sync::PoisonError::into_inner);
        let failed = failures.entry((request.thread, request.step)).or_default();
        *failed = failed.saturating_add(1);
        *failed <= times
    }
}

fn proves_demo(request: &ModelRequest<'_>) -> bool {
    let last = request.messages.iter().rev().find_map(|message| match &**message {
        Message::Tool(result) => Some(result),
        _ => None,
    });
    last.is_some_and(|result| result.status == ToolStatus::Ok && result.output.contains(DEMO_PROOF))
}

#[async_trait]
impl Model for Script {
    fn info(&self) -> ModelInfo {
        self.info.clone()
    }

    fn relay(self: Arc<Self>) -> Option<Relay> {
        Some(Relay(Source::Script(self)))
    }

    async fn complete(
        &self,
        request: ModelRequest<'_>,
        on_delta: &mut (dyn for<'a> FnMut(Delta<'a>) + Send),
    ) -> Result<ModelReply, ModelError> {
        let reply = self.play(&request).await?;
        if !reply.reasoning.is_empty() {
            on_delta(Delta::Reasoning(&reply.reasoning));
        }
        if !reply.text.is_empty() {
            on_delta(Delta::Text(&reply.text));
        }
        Ok(reply)
    }
}
