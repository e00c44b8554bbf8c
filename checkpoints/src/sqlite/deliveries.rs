//! The statements on webhooks' deliveries.

use std::time::Duration;

use async_trait::async_trait;
use rusqlite::{Connection, params};
use turnhost_contracts::{Error, record::Millis};

use super::{
    SqliteStore,
    sql::{NOW, unsigned},
    thread::{
        JobKind::{Read, Write},
        OnFullDisk::{Fail, UseReserve},
    },
};
use crate::{
    ClaimedDelivery, Delivery, DeliveryQueue,
    delivery::{DELIVERY_WAIT_MAX, millis},
};

pub(super) fn add(db: &Connection, deliveries: &[Delivery]) -> rusqlite::Result<()> {
    for Delivery { webhook, id, body } in deliveries {
        db.prepare_cached(&format!(
            "INSERT INTO deliveries (webhook, id, created, due, body) VALUES (?, ?, {NOW}, {NOW}, ?)"
        ))?
        .execute([webhook, id, body])?;
    }
    Ok(())
}

/// Selects the numbers of the due deliveries of the webhook `?1`, up to `?2` from each end of its index.
fn due() -> String {
    let clock_set_back = format!("due > {NOW} + {}", millis(DELIVERY_WAIT_MAX));
    let select = |is_due| {
        format!(
            "SELECT * FROM (SELECT number FROM deliveries WHERE webhook = ?1 AND {is_due} ORDER BY due LIMIT ?2)"
        )
    };
    format!("{} UNION ALL {} LIMIT ?2", select(format!("due <= {NOW}")), select(clock_set_back))
}

#[async_trait]
impl DeliveryQueue for SqliteStore {
    async fn claim_deliveries(
        &self,
        webhook: &str,
        limit: u32,
        hold: Duration,
    ) -> Result<Vec<ClaimedDelivery>, Error> {
        // A look comes first, since it needs no lock.
        let name = webhook.to_owned();
        if !self.database.run(Read, move |db| db.prepare_cached(&due())?.exists(params![name, 1])).await? {
            return Ok(Vec::new());
        }
        let webhook = webhook.to_owned();
        let claim = move |db: &Connection| {
            db.prepare_cached(&format!(
                "UPDATE deliveries SET due = {NOW} + ?3, attempts = attempts + 1 WHERE number IN ({})
                 RETURNING number, attempts, id, body",
                due()
            ))?
            .query_map(params![webhook, limit, millis(hold)], |row| {
                let delivery = Delivery { webhook: webhook.clone(), id: row.get(2)?, body: row.get(3)? };
                Ok(ClaimedDelivery { number: row.get(0)?, attempts: row.get(1)?, delivery })
            })?
            .collect()
        };
        self.database.run(Write(Fail), claim).await
    }

    async fn remove_delivery(&self, number: i64) -> Result<(), Error> {
        let remove = "DELETE FROM deliveries WHERE number = ?";
        self.database.run(Write(Fail), move |db| db.prepare_cached(remove)?.execute([number]).map(drop)).await
    }

    async fn postpone_delivery(&self, number: i64, wait: Duration) -> Result<(), Error> {
        let postpone = format!("UPDATE deliveries SET due = {NOW} + ? WHERE number = ?");
        let job =
            move |db: &Connection| db.prepare_cached(&postpone)?.execute([millis(wait), number]).map(drop);
        self.database.run(Write(Fail), job).await
    }

    async fn count_deliveries(&self) -> Result<Vec<(String, u64)>, Error> {
        let count = |db: &Connection| {
            db.prepare("SELECT webhook, count(*) FROM deliveries GROUP BY webhook")?
                .query_map([], |row| Ok((row.get(0)?, unsigned(row, 1)?)))?
                .collect()
        };
        self.database.run(Read, count).await
    }

    async fn drop_deliveries(&self, webhook: &str, before: Millis) -> Result<(), Error> {
        let webhook = webhook.to_owned();
        let remove = "DELETE FROM deliveries WHERE webhook = ? AND created < ?";
        let job = move |db: &Connection| db.execute(remove, params![webhook, before as i64]).map(drop);
        self.database.run(Write(UseReserve), job).await
    }
}
