//! Turns events into spans, by OpenTelemetry's conventions for generative AI.

use std::{
    collections::HashMap,
    time::{Duration, SystemTime},
};

use opentelemetry::{
    Context, KeyValue,
    trace::{Span, SpanBuilder, SpanKind, Status, TraceContextExt},
};
use serde_json::{Value, json};
use turnhost::{CallId, EventKind, Outcome, RunId, RunInfo, RunStatus, ToolCall, ToolStatus, Usage};

use super::otlp::Tracing;

/// The spans of a run from a start or a resume to the next stop. Dropping it, as at a hand-back, ends the root span.
pub struct Trace<'a> {
    tracing: &'a Tracing,
    agent: Context,
    model: String,
    conversation: KeyValue,
    /// The open calls' arguments, only if content is wanted.
    arguments: HashMap<CallId, Value>,
}

impl<'a> Trace<'a> {
    pub fn begin(tracing: &'a Tracing, run: RunId, info: &RunInfo, at_ms: u64) -> Self {
        let (_, named) = name_model(&info.model);
        let conversation = KeyValue::new("gen_ai.conversation.id", info.thread.to_string());
        let own = [
            KeyValue::new("gen_ai.operation.name", "invoke_agent"),
            KeyValue::new("gen_ai.agent.name", "turnhost"),
            KeyValue::new("turnhost.run.id", run.to_string()),
            KeyValue::new("turnhost.lane", format!("{}:{}", info.worker, info.isolation)),
            KeyValue::new("turnhost.model.scripted", info.scripted),
        ];
        let agent = SpanBuilder::from_name("invoke_agent turnhost")
            .with_start_time(time(at_ms))
            .with_attributes(own.into_iter().chain(named).chain([conversation.clone()]))
            .start_with_context(&tracing.tracer, &Context::new());
        let agent = Context::new().with_span(agent);
        Self { tracing, agent, model: info.model.clone(), conversation, arguments: HashMap::new() }
    }

    /// `call_time` is that of the call which the event completes, if it began in this trace.
    pub fn record(&mut self, event: EventKind, at_ms: u64, call_time: Option<Duration>) {
        let at = time(at_ms);
        let with_content = self.tracing.with_content;
        if !self.agent.span().is_recording() {
            return;
        }
        let add_event =
            |name: &'static str, attributes| self.agent.span().add_event_with_timestamp(name, at, attributes);
        let call_id = |call: CallId| KeyValue::new("gen_ai.tool.call.id", call.to_string());
        match event {
            EventKind::MessageAdded { source, text, .. } if with_content && source == "prompt" => {
                let messages = json!([{ "role": "user", "parts": [{ "type": "text", "content": text }] }]);
                self.agent.span().set_attribute(KeyValue::new("gen_ai.input.messages", messages.to_string()));
            }
            EventKind::ModelCompleted { text, calls, usage, duration_ms, model, .. } => {
                self.chat(
                    model.as_deref(),
                    &text,
                    calls,
                    &usage,
                    (time(at_ms.saturating_sub(duration_ms)), at),
                );
            }
            EventKind::MessageAdded { calls, .. } if with_content => {
                self.arguments.extend(calls.into_iter().map(|call| (call.call, call.arguments)));
            }
            EventKind::ToolCompleted { call, tool, status, output, .. } => {
                let arguments = self.arguments.remove(&call);
                let mut attributes =
                    vec![call_id(call), KeyValue::new("gen_ai.operation.name", "execute_tool")];
                // The name of a tool that does not exist is the model's own text.
                let tool =
                    if status == ToolStatus::Invalid && !with_content { "_OTHER".to_owned() } else { tool };
                let name = format!("execute_tool {tool}");
                attributes.push(KeyValue::new("gen_ai.tool.name", tool));
                attributes
                    .extend(arguments.map(|it| KeyValue::new("gen_ai.tool.call.arguments", it.to_string())));
                attributes.extend(with_content.then(|| KeyValue::new("gen_ai.tool.call.result", output)));
                let began = call_time.and_then(|time| at.checked_sub(time)).unwrap_or(at);
                let failure = (status != ToolStatus::Ok).then_some(status.as_str());
                self.child(SpanBuilder::from_name(name).with_attributes(attributes), (began, at), failure);
            }
            EventKind::ModelRetry { .. } => add_event("model.retry", Vec::new()),
            EventKind::ContextCompacted { usage, .. } => {
                add_event("context.compacted", tokens(&usage).collect())
            }
            EventKind::WorkerFaulted { .. } => add_event("worker.faulted", Vec::new()),
            EventKind::ApprovalRequested { call, .. } => add_event("approval.requested", vec![call_id(call)]),
            EventKind::ApprovalDecided { call, decision, .. } => {
                add_event(
                    "approval.decided",
                    vec![call_id(call), KeyValue::new("turnhost.decision", decision.as_str())],
                );
            }
            EventKind::ToolDeferred { call, .. } => add_event("tool.deferred", vec![call_id(call)]),
            EventKind::RunStopped { outcome, .. } => self.end(&outcome, at),
            _ => {}
        }
    }

    fn chat(
        &mut self,
        other_model: Option<&str>,
        text: &str,
        calls: Vec<ToolCall>,
        usage: &Usage,
        times: (SystemTime, SystemTime),
    ) {
        let mut attributes = vec![KeyValue::new("gen_ai.operation.name", "chat")];
        let (model, named) = name_model(other_model.unwrap_or(&self.model));
        attributes.extend(named.into_iter().chain([self.conversation.clone()]).chain(tokens(usage)));
        let name = format!("chat {model}");
        if self.tracing.with_content {
            let text_part = (!text.is_empty()).then(|| json!({ "type": "text", "content": text }));
            let call_parts = calls.iter().map(|ToolCall { call, tool, arguments, .. }| {
                json!({ "type": "tool_call", "id": call, "name": tool, "arguments": arguments })
            });
            let parts: Vec<_> = text_part.into_iter().chain(call_parts).collect();
            let reason = if calls.is_empty() { "stop" } else { "tool_call" };
            let messages = json!([{ "role": "assistant", "parts": parts, "finish_reason": reason }]);
            attributes.push(KeyValue::new("gen_ai.output.messages", messages.to_string()));
            self.arguments.extend(calls.into_iter().map(|call| (call.call, call.arguments)));
        }
        let span = SpanBuilder::from_name(name).with_kind(SpanKind::Client);
        self.child(span.with_attributes(attributes), times, None);
    }

    fn child(
        &self,
        span: SpanBuilder,
        (began, ended): (SystemTime, SystemTime),
        failure: Option<&'static str>,
    ) {
        let mut span = span.with_start_time(began).start_with_context(&self.tracing.tracer, &self.agent);
        if let Some(failure) = failure {
            span.set_attribute(KeyValue::new("error.type", failure));
            span.set_status(Status::error(failure));
        }
        span.end_with_timestamp(ended);
    }

    /// An error's message can quote content, so only its code is given.
    fn end(&self, outcome: &Outcome, at: SystemTime) {
        let span = self.agent.span();
        span.set_attribute(KeyValue::new("turnhost.run.status", outcome.status.as_str()));
        span.set_attributes(
            outcome.reason.map(|reason| KeyValue::new("turnhost.run.reason", reason.as_str())),
        );
        if let Some(error) = outcome.error.as_ref().filter(|_| outcome.status == RunStatus::Failed) {
            span.set_attribute(KeyValue::new("error.type", error.code.as_str()));
            span.set_status(Status::error(error.code.as_str()));
        }
        span.end_with_timestamp(at);
    }
}

/// What is not known is left out.
fn tokens(usage: &Usage) -> impl Iterator<Item = KeyValue> {
    let counts = [
        ("gen_ai.usage.input_tokens", usage.input_tokens),
        ("gen_ai.usage.cache_read.input_tokens", usage.cached_tokens),
        ("gen_ai.usage.output_tokens", usage.output_tokens),
    ];
    let counts =
        counts.into_iter().filter_map(|(name, count)| Some(KeyValue::new(name, i64::try_from(count?).ok()?)));
    counts.chain(usage.cost_usd.map(|cost| KeyValue::new("turnhost.cost_usd", cost)))
}

fn time(at_ms: u64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_millis(at_ms)
}

/// The model's own part of `PROVIDER/MODEL`, and the attributes that name both parts.
fn name_model(name: &str) -> (&str, [KeyValue; 2]) {
    let (provider, model) = name.split_once('/').unwrap_or(("", name));
    let provider = match provider {
        "gemini" => "gcp.gemini",
        "mistral" => "mistral_ai",
        same => same,
    };
    let provider = KeyValue::new("gen_ai.provider.name", provider.to_owned());
    (model, [provider, KeyValue::new("gen_ai.request.model", model.to_owned())])
}
