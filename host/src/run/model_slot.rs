//! Makes the model calls that the machine asks for, one at a time.

use std::{panic::AssertUnwindSafe, sync::Arc};

use futures_util::{FutureExt, future::BoxFuture};
use turnhost_contracts::{Event, RunId, ThreadId, record::Preamble};

use super::{Feed, machine::ModelCall};
use crate::{
    model::{Delta, Model, ModelError, ModelReply, ModelRequest, RequestCache},
    secret::Mask,
};

type Answered = Result<ModelReply, ModelError>;

pub(crate) struct ModelSlot {
    shared: Arc<Shared>,
    /// Lent to the call that is under way.
    cache: RequestCache,
    under_way: Option<BoxFuture<'static, (Answered, RequestCache)>>,
}

struct Shared {
    model: Arc<dyn Model>,
    run: RunId,
    thread: ThreadId,
    system: String,
    preamble: Arc<Preamble>,
    mask: Mask,
    feed: Arc<Feed>,
}

impl ModelSlot {
    pub(crate) fn new(
        model: Arc<dyn Model>,
        (run, thread): (RunId, ThreadId),
        preamble: Arc<Preamble>,
        mask: Mask,
        feed: Arc<Feed>,
    ) -> Self {
        let parts = [&preamble.system, &preamble.instructions, &preamble.briefing].map(String::as_str);
        let system =
            parts.into_iter().filter(|part| !part.trim().is_empty()).collect::<Vec<_>>().join("\n\n");
        Self {
            shared: Arc::new(Shared { model, run, thread, system, preamble, mask, feed }),
            cache: None,
            under_way: None,
        }
    }

    pub(super) fn begin(&mut self, call: ModelCall) {
        let (shared, mut cache) = (self.shared.clone(), self.cache.take());
        self.under_way = Some(Box::pin(async move {
            let answered = AssertUnwindSafe(shared.complete(&call, &mut cache)).catch_unwind().await;
            (
                answered.unwrap_or_else(|_| Err(ModelError::fatal("the model's implementation panicked"))),
                cache,
            )
        }));
    }

    /// Drops the call, and its connection with it.
    pub(super) fn abandon(&mut self) {
        self.under_way = None;
    }

    /// Waits for the call that is under way, or for ever if there is none. Cancel-safe.
    pub(super) async fn answered(&mut self) -> Answered {
        let Some(call) = &mut self.under_way else { return std::future::pending().await };
        let (answered, cache) = call.await;
        (self.under_way, self.cache) = (None, cache);
        answered
    }
}

impl Shared {
    async fn complete(&self, call: &ModelCall, cache: &mut RequestCache) -> Answered {
        let summary = call.summary_system.is_some();
        let request = ModelRequest {
            system: call.summary_system.unwrap_or(&self.system),
            tools: if summary { &[] } else { &self.preamble.tools },
            messages: &call.messages,
            thread: self.thread,
            step: call.step,
            summary,
            rebased: call.rebased,
            window: call.window,
            cache,
        };
        // A provider has seen its key, and could say it back, in pieces too.
        let mut streams = [self.mask.stream(), self.mask.stream()];
        let publish = |bytes: &[u8], reasoning| {
            if !summary && !bytes.is_empty() {
                self.feed.push(Event::delta(
                    self.run,
                    String::from_utf8_lossy(bytes).into_owned(),
                    reasoning,
                ));
            }
        };
        let mut on_delta = |delta: Delta<'_>| match delta {
            Delta::Text(text) => publish(&streams[0].push(text.as_bytes()), false),
            Delta::Reasoning(text) => publish(&streams[1].push(text.as_bytes()), true),
        };
        let mut answered = self.model.complete(request, &mut on_delta).await;
        publish(&streams[1].finish(), true);
        publish(&streams[0].finish(), false);
        match &mut answered {
            Ok(reply) => {
                let calls = reply.calls.iter_mut().flat_map(|call| [&mut call.tool, &mut call.arguments]);
                let data = reply.provider_data.iter_mut().map(|data| &mut data.data);
                calls
                    .chain(data)
                    .chain([&mut reply.text, &mut reply.reasoning])
                    .for_each(|text| self.mask.apply(text));
            }
            Err(error) => self.mask.apply(&mut error.message),
        }
        answered
    }
}
