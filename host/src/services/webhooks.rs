//! When a host sends webhooks, and what it can say of them.

use std::sync::Arc;

use turnhost_checkpoints::Store;
use turnhost_contracts::{
    Error, RunId,
    record::{Millis, Setup},
};

use super::Services;
use crate::webhook::{Endpoint, Outbox, Sender};

impl Services {
    /// For a run that this host is about to write to. From now on the host also sends.
    pub(crate) fn outbox(&self, store: &Arc<dyn Store>, run: RunId, setup: &Setup) -> Option<Outbox> {
        Outbox::new(&self.settings.webhooks, run, setup).inspect(|_| self.start_webhooks(store))
    }

    /// A host that lacks a webhook's secret still queues its deliveries, for one that has it.
    pub(crate) fn start_webhooks(&self, store: &Arc<dyn Store>) {
        let warn =
            |error: &Error| tracing::warn!("deliveries are queued, and this host cannot send them: {error}");
        let endpoints = self.endpoints().filter_map(|endpoint| endpoint.inspect_err(warn).ok());
        self.webhook_sender.get_or_init(|| Sender::start(store, endpoints));
    }

    pub(crate) async fn flush_webhooks(&self) {
        if let Some(sender) = self.webhook_sender.get() {
            sender.flush().await;
        }
    }

    /// Fails if this host could not send one of them.
    pub(crate) fn check_webhooks(&self) -> Result<(), Error> {
        self.endpoints().try_for_each(|endpoint| endpoint.map(drop))
    }

    /// How many deliveries wait for each webhook, for `doctor`. There is nothing to say if neither exists.
    pub(crate) async fn describe_webhooks(&self) -> Option<Result<String, Error>> {
        let waiting = async { self.store().await?.count_deliveries().await }.await;
        if self.settings.webhooks.is_empty() && waiting.as_ref().ok().is_none_or(Vec::is_empty) {
            return None;
        }
        Some(self.check_webhooks().and(waiting).map(|waiting| describe_queue(&waiting)))
    }

    /// Gives up the deliveries from before `cutoff` whose webhook the settings no longer have.
    pub(super) async fn drop_orphaned_deliveries(&self, cutoff: Millis, dry_run: bool) -> Result<(), Error> {
        let store = self.store().await?;
        for (webhook, count) in store.count_deliveries().await? {
            if self.settings.webhooks.contains_key(&webhook) {
                continue;
            }
            tracing::warn!(
                "the settings have no webhook {webhook}, so gc drops its deliveries once they are old: {count} wait"
            );
            if !dry_run {
                store.drop_deliveries(&webhook, cutoff).await?;
            }
        }
        Ok(())
    }

    fn endpoints(&self) -> impl Iterator<Item = Result<Endpoint, Error>> {
        let settings = &self.settings;
        settings.webhooks.iter().map(|(name, webhook)| Endpoint::open(name, webhook, &settings.variables))
    }
}

fn describe_queue(waiting: &[(String, u64)]) -> String {
    let counts: Vec<_> = waiting.iter().map(|(webhook, count)| format!("{count} for {webhook}")).collect();
    format!("deliveries that wait: {}", if counts.is_empty() { "none".to_owned() } else { counts.join(", ") })
}
