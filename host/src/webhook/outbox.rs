//! Turns a run's events into deliveries.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, SystemTime},
};

use serde_json::json;
use turnhost_checkpoints::{Delivery, Entry};
use turnhost_contracts::{Event, RunId, ThreadId, record::Setup};

use super::Webhooks;

/// The webhooks, and what each message says of one run.
pub(crate) struct Outbox {
    webhooks: Arc<Webhooks>,
    run: RunId,
    thread: ThreadId,
    labels: BTreeMap<String, String>,
}

impl Outbox {
    /// There is none if no webhook is set.
    pub(crate) fn new(webhooks: &Arc<Webhooks>, run: RunId, setup: &Setup) -> Option<Self> {
        let Setup { thread, labels, .. } = setup;
        (!webhooks.is_empty()).then(|| Self {
            webhooks: webhooks.clone(),
            run,
            thread: *thread,
            labels: labels.clone(),
        })
    }

    /// One for each webhook that wants the event of `entry`. Each holds all that it sends, and so outlasts its run.
    pub(crate) fn deliveries(&self, entry: &Entry) -> Vec<Delivery> {
        let event =
            Event::stored(self.run, entry.seq, entry.at, entry.record.clone(), entry.content.as_ref());
        let mut data = json!(event);
        let kind = data["type"].as_str().unwrap_or_default().to_owned();
        let names: Vec<_> = self.webhooks.iter().filter(|(_, webhook)| webhook.wants(&kind)).collect();
        if names.is_empty() {
            return Vec::new();
        }
        data["thread"] = json!(self.thread);
        data["labels"] = json!(self.labels);
        let timestamp =
            humantime::format_rfc3339_millis(SystemTime::UNIX_EPOCH + Duration::from_millis(entry.at));
        let body = json!({ "type": kind, "timestamp": timestamp.to_string(), "data": data }).to_string();
        let deliver = |(name, _): (&String, _)| Delivery {
            webhook: name.clone(),
            // Two webhooks may share a receiver.
            id: format!("msg_{}_{}_{name}", self.run, entry.seq),
            body: body.clone(),
        };
        names.into_iter().map(deliver).collect()
    }
}
