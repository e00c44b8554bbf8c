//! The statements on webhooks' deliveries.

use std::time::Duration;

use async_trait::async_trait;
use tokio_postgres::Row;
use turnhost_contracts::{Error, record::Millis};

use super::{
    PostgresStore,
    fault::Result,
    sql::{execute, get, query, signed, unsigned},
};
use crate::{ClaimedDelivery, Delivery, DeliveryQueue, delivery::millis};

/// A statement that adds the deliveries whose [`columns`] are the parameters from `first` on.
pub(super) fn insert(first: usize) -> String {
    format!(
        "INSERT INTO deliveries (webhook, id, body) SELECT * FROM unnest(${first}::text[], ${}::text[], ${}::text[])",
        first + 1,
        first + 2
    )
}

pub(super) fn columns(deliveries: &[Delivery]) -> (Vec<&str>, Vec<&str>, Vec<&str>) {
    deliveries.iter().map(|Delivery { webhook, id, body }| (&**webhook, &**id, &**body)).collect()
}

#[async_trait]
impl DeliveryQueue for PostgresStore {
    /// If an answer is lost, what it held is only late by `hold`.
    async fn claim_deliveries(
        &self,
        webhook: &str,
        limit: u32,
        hold: Duration,
    ) -> Result<Vec<ClaimedDelivery>, Error> {
        let claim = "UPDATE deliveries SET due = now_ms() + $3, attempts = attempts + 1
                     WHERE number = ANY (ARRAY(SELECT number FROM deliveries WHERE webhook = $1 AND due <= now_ms()
                                               ORDER BY due, number LIMIT $2 FOR UPDATE SKIP LOCKED))
                     RETURNING number, attempts, id, body";
        let read = |row: &Row| {
            let delivery =
                Delivery { webhook: webhook.to_owned(), id: get(row, "id")?, body: get(row, "body")? };
            Ok(ClaimedDelivery {
                number: get(row, "number")?,
                attempts: unsigned(row, "attempts")?,
                delivery,
            })
        };
        let job = |db| async move {
            query(&db, claim, &[&webhook, &i64::from(limit), &millis(hold)]).await?.iter().map(read).collect()
        };
        self.database.run(job).await
    }

    async fn remove_delivery(&self, number: i64) -> Result<(), Error> {
        let remove = "DELETE FROM deliveries WHERE number = $1";
        self.database.run(|db| async move { execute(&db, remove, &[&number]).await }).await.map(drop)
    }

    async fn postpone_delivery(&self, number: i64, wait: Duration) -> Result<(), Error> {
        let postpone = "UPDATE deliveries SET due = now_ms() + $2 WHERE number = $1";
        self.database
            .run(|db| async move { execute(&db, postpone, &[&number, &millis(wait)]).await })
            .await
            .map(drop)
    }

    async fn count_deliveries(&self) -> Result<Vec<(String, u64)>, Error> {
        let count = "SELECT webhook, count(*) FROM deliveries GROUP BY webhook ORDER BY webhook";
        let read = |row: &Row| Ok((get(row, "webhook")?, unsigned(row, "count")?));
        self.database.run(|db| async move { query(&db, count, &[]).await?.iter().map(read).collect() }).await
    }

    async fn drop_deliveries(&self, webhook: &str, before: Millis) -> Result<(), Error> {
        let remove = "DELETE FROM deliveries WHERE webhook = $1 AND created < $2";
        self.database
            .run(|db| async move { execute(&db, remove, &[&webhook, &signed(before)]).await })
            .await
            .map(drop)
    }
}
