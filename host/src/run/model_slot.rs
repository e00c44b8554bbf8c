//! Makes the model calls that the machine asks for, one at a time.

use std::{collections::BTreeMap, panic::AssertUnwindSafe, sync::Arc};

use futures_util::{FutureExt, future::BoxFuture};
use tracing::Instrument;
use turnhost_contracts::{Event, RunId, ThreadId, record::Preamble};

use super::{
    EventBus,
    backoff::{Backoff, Backoffs, Ticket},
    machine::{CallKind, Input, ModelCall},
};
use crate::{
    model::{Delta, FailureKind, Model, ModelError, ModelReply, ModelRequest, RequestCache, RequestSettings},
    secret::Mask,
};

type ModelResult = Result<ModelReply, ModelError>;

/// Holds the one model call that a run may have in flight.
pub(crate) struct ModelSlot {
    caller: Arc<ModelCaller>,
    /// Lent to the call that is in flight.
    cache: RequestCache,
    in_flight: Option<BoxFuture<'static, (Input, RequestCache)>>,
}

/// What every call of a run needs.
struct ModelCaller {
    model: Provider,
    /// By the names that the loop's manifest gives them.
    other_models: BTreeMap<String, Provider>,
    run: RunId,
    thread: ThreadId,
    system: String,
    preamble: Arc<Preamble>,
    mask: Mask,
    events: Arc<EventBus>,
}

/// A model, with the pause that all of this host's runs keep after its failures.
struct Provider {
    model: Arc<dyn Model>,
    backoff: Arc<Backoff>,
}

impl ModelSlot {
    pub(crate) fn new(
        model: Arc<dyn Model>,
        other_models: BTreeMap<String, Arc<dyn Model>>,
        backoffs: &Backoffs,
        (run, thread): (RunId, ThreadId),
        preamble: Arc<Preamble>,
        mask: Mask,
        events: Arc<EventBus>,
    ) -> Self {
        let provider = |model: Arc<dyn Model>| {
            let info = model.info();
            // A script's failures are its own run's.
            Provider { model, backoff: if info.scripted { Arc::default() } else { backoffs.of(&info.name) } }
        };
        let other_models = other_models.into_iter().map(|(name, model)| (name, provider(model))).collect();
        let (model, system) = (provider(model), briefed(&preamble.system, &preamble));
        Self {
            caller: Arc::new(ModelCaller {
                model,
                other_models,
                run,
                thread,
                system,
                preamble,
                mask,
                events,
            }),
            cache: None,
            in_flight: None,
        }
    }

    pub(super) fn begin(&mut self, call: ModelCall) {
        let (caller, mut cache) = (self.caller.clone(), self.cache.take());
        let span = tracing::info_span!("model_call", step = call.step + 1, summary = call.is_summary());
        self.in_flight =
            Some(Box::pin(async move { (caller.call(&call, &mut cache).await, cache) }.instrument(span)));
    }

    /// Drops the call, and its connection with it.
    pub(super) fn abandon(&mut self) {
        self.in_flight = None;
    }

    /// Waits for the call that is in flight, or for ever if there is none. Cancel-safe.
    pub(super) async fn finished(&mut self) -> Input {
        let Some(call) = &mut self.in_flight else { return std::future::pending().await };
        let (result, cache) = call.await;
        self.in_flight = None;
        self.cache = cache;
        result
    }
}

impl ModelCaller {
    async fn call(&self, call: &ModelCall, cache: &mut RequestCache) -> Input {
        let provider = match call.other_model().map(|name| self.other_models.get(name)) {
            None => &self.model,
            Some(Some(other)) => other,
            Some(None) => return Input::Model(Err(ModelError::fatal("the loop's other model is not open"))),
        };
        let ticket = match provider.backoff.admit(self.run).await {
            Ok(ticket) => ticket,
            Err(paused) => return Input::ProviderPaused(paused),
        };
        let result = AssertUnwindSafe(self.complete(provider, call, ticket, cache)).catch_unwind().await;
        let result = result.unwrap_or_else(|_| Err(ModelError::fatal("the model's implementation panicked")));
        match &result {
            Err(ModelError { kind: FailureKind::Transient { retry_after }, message, .. }) => {
                provider.backoff.failed(ticket, message, *retry_after)
            }
            _ => provider.backoff.answered(ticket),
        }
        Input::Model(result)
    }

    async fn complete(
        &self,
        provider: &Provider,
        call: &ModelCall,
        ticket: Ticket,
        cache: &mut RequestCache,
    ) -> ModelResult {
        let summary = call.is_summary();
        let own_system;
        let (system, tools, settings) = match &call.kind {
            CallKind::Step => (&*self.system, &*self.preamble.tools, RequestSettings::NONE),
            CallKind::Summary(system) => (*system, &[][..], RequestSettings::NONE),
            CallKind::Loop(header) => {
                own_system = header.system.as_deref().map(|text| {
                    if header.briefing { briefed(text, &self.preamble) } else { text.to_owned() }
                });
                (own_system.as_deref().unwrap_or(&self.system), &*header.tools, &header.settings)
            }
        };
        let request = ModelRequest {
            system,
            tools,
            settings,
            is_from_loop: matches!(call.kind, CallKind::Loop(_)),
            messages: &call.messages,
            thread: self.thread,
            step: call.step,
            summary,
            rebased: call.rebased.clone(),
            last_masked: call.last_masked,
            window: call.window,
            cache,
        };
        // A provider has seen its key, and could say it back, in pieces too.
        let mut streams = [self.mask.stream(), self.mask.stream()];
        let publish = |bytes: &[u8], reasoning| {
            if !summary && !bytes.is_empty() {
                self.events.push(Event::delta(
                    self.run,
                    String::from_utf8_lossy(bytes).into_owned(),
                    reasoning,
                ));
            }
        };
        let mut unanswered = Some(ticket);
        let mut on_delta = |delta: Delta<'_>| {
            // Other runs need not wait for the end of a probe's reply.
            if let Some(ticket) = unanswered.take() {
                provider.backoff.answered(ticket);
            }
            match delta {
                Delta::Text(text) => publish(&streams[0].push(text.as_bytes()), false),
                Delta::Reasoning(text) => publish(&streams[1].push(text.as_bytes()), true),
            }
        };
        let mut result = provider.model.complete(request, &mut on_delta).await;
        publish(&streams[1].finish(), true);
        publish(&streams[0].finish(), false);
        match &mut result {
            Ok(reply) => reply.mask(&self.mask),
            Err(error) => self.mask.apply(&mut error.message),
        }
        result
    }
}

/// `system`, followed by the project's instructions and the host's briefing.
fn briefed(system: &str, preamble: &Preamble) -> String {
    let parts = [system, &preamble.instructions, &preamble.briefing];
    parts.into_iter().filter(|part| !part.trim().is_empty()).collect::<Vec<_>>().join("\n\n")
}
