//! The queue of webhooks' deliveries. One is added in the write that stores its event, so none can be lost.

use std::time::Duration;

use async_trait::async_trait;
use turnhost_contracts::{Error, record::Millis};

/// The longest that a delivery is held or put off. One that is due later shows that the clock was set back.
pub(crate) const DELIVERY_WAIT_MAX: Duration = Duration::from_secs(300);

/// A message for one webhook.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Delivery {
    /// The webhook's name in the settings.
    pub webhook: String,
    /// The message's id, by which a receiver knows a repeat.
    pub id: String,
    /// The JSON to send.
    pub body: String,
}

/// A delivery that a host has taken to attempt.
#[derive(Debug)]
pub struct ClaimedDelivery {
    /// Its key in the queue.
    pub number: i64,
    /// How often it has been claimed, with this time.
    pub attempts: u32,
    /// The message.
    pub delivery: Delivery,
}

/// A store's queue of deliveries. None of these writes need be synced: if one is lost, a message is only sent again.
#[async_trait]
pub trait DeliveryQueue {
    /// Takes up to `limit` due deliveries of `webhook`, the longest due first. No host gets them again for `hold`.
    async fn claim_deliveries(
        &self,
        webhook: &str,
        limit: u32,
        hold: Duration,
    ) -> Result<Vec<ClaimedDelivery>, Error>;

    /// Removes a delivery that its receiver has accepted.
    async fn remove_delivery(&self, number: i64) -> Result<(), Error>;

    /// Makes a delivery due after `wait`.
    async fn postpone_delivery(&self, number: i64, wait: Duration) -> Result<(), Error>;

    /// Each webhook that has deliveries, with their count.
    async fn count_deliveries(&self) -> Result<Vec<(String, u64)>, Error>;

    /// Gives up the deliveries of `webhook` that were added before `before`.
    async fn drop_deliveries(&self, webhook: &str, before: Millis) -> Result<(), Error>;
}

/// A wait, as a store's statement takes it.
pub(crate) fn millis(wait: Duration) -> i64 {
    wait.min(DELIVERY_WAIT_MAX).as_millis() as i64
}
