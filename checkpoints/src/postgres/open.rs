//! Makes or upgrades the schema, and checks that this host belongs to it.

use deadpool_postgres::Object;
use tokio_postgres::error::SqlState;
use turnhost_contracts::{Error, ErrorCode};

use super::{
    database::{ANSWER_TIMEOUT_BULK, Database},
    fault::{Fault, Result},
    sql::{execute, first, get, unsigned},
    target::Target,
    terms,
};
use crate::{PublicKey, too_new};

/// A released migration never changes. The store's version is how many it has had.
const MIGRATIONS: [&str; 2] = [include_str!("migrations/1.sql"), include_str!("migrations/2.sql")];
const STORE_VERSION: u32 = MIGRATIONS.len() as u32;

/// The one table that every version has.
struct Identity {
    version: u32,
    public_key: String,
}

pub(super) async fn open(database: &Database, key: &PublicKey) -> Result<(), Error> {
    let target = &database.target;
    let key = &key.to_string();
    // Only one attempt to connect, so that a wrong address is reported at once.
    let found = database.run_once(target.connect_timeout, |db| async move {
        let encoding = first(&db, "SHOW server_encoding", &[]).await?.ok_or(Fault::Malformed)?;
        Ok((get::<String>(&encoding, "server_encoding")?, identity(&db).await?))
    });
    let identity = match found.await? {
        (encoding, _) if !["UTF8", "SQL_ASCII"].contains(&encoding.as_str()) => {
            let message = format!(
                "the store {} has the encoding {encoding}, which cannot hold all text; use a database \
                 that was created with ENCODING 'UTF8'",
                target.name
            );
            return Err(Error::new(ErrorCode::InvalidSettings, message));
        }
        (_, Some(found)) if found.version >= STORE_VERSION || found.public_key != *key => found,
        _ => database.run_once(ANSWER_TIMEOUT_BULK, |db| migrate(db, target, key)).await?,
    };
    if identity.version > STORE_VERSION {
        return Err(too_new(format!("the store {}", target.name), identity.version, STORE_VERSION));
    }
    if identity.public_key != *key {
        let message = format!(
            "the store {} belongs to the signing key {}, and this host's is {key}. All hosts of a store must \
             share one key; set TURNHOST_SIGNING_KEY to a copy of the first host's key file",
            target.name, identity.public_key
        );
        return Err(Error::new(ErrorCode::InvalidSettings, message));
    }
    Ok(())
}

async fn identity(db: &Object) -> Result<Option<Identity>> {
    match first(db, "SELECT version, public_key FROM identity", &[]).await {
        Ok(Some(row)) => {
            Ok(Some(Identity { version: unsigned(&row, "version")?, public_key: get(&row, "public_key")? }))
        }
        Ok(None) => Err(Fault::Malformed),
        // Another host may be migrating, which `migrate` waits for.
        Err(fault) if fault.is(&SqlState::UNDEFINED_TABLE) || fault.is(&SqlState::LOCK_NOT_AVAILABLE) => {
            Ok(None)
        }
        Err(fault) => Err(fault),
    }
}

/// Hosts that start together take turns, and all of a host's migrations are one transaction.
async fn migrate(db: Object, target: &Target, key: &str) -> Result<Identity> {
    db.batch_execute("SET lock_timeout = 0").await?;
    let lock = "SELECT pg_advisory_lock(hashtext($1))";
    execute(&db, lock, &[&target.schema]).await?;
    let migrated = migrate_alone(&db, target, key).await;
    // Closing the connection drops the lock, and rolls back whatever has failed.
    drop(Object::take(db));
    migrated
}

async fn migrate_alone(db: &Object, target: &Target, key: &str) -> Result<Identity> {
    let found = identity(db).await?;
    let version = match found {
        Some(found) if found.version >= STORE_VERSION || found.public_key != key => return Ok(found),
        Some(found) => found.version,
        None => 0,
    };
    tracing::debug!(from = version, to = STORE_VERSION, "migrating the store");
    // An administrator may have made the schema, for a role that cannot.
    let has_schema = execute(db, "SELECT WHERE current_schema() IS NOT NULL", &[]).await?;
    let create = if has_schema { String::new() } else { format!("CREATE SCHEMA {};", target.schema) };
    db.batch_execute(&format!(
        "BEGIN; {create}
         CREATE TABLE IF NOT EXISTS identity (version bigint NOT NULL, public_key text NOT NULL);
         {}",
        MIGRATIONS[version as usize..].concat()
    ))
    .await?;
    if version == 1 {
        terms::backfill(db).await?;
    }
    db.batch_execute(&format!(
        "DELETE FROM identity; INSERT INTO identity VALUES ({STORE_VERSION}, '{key}'); COMMIT"
    ))
    .await?;
    Ok(Identity { version: STORE_VERSION, public_key: key.to_owned() })
}
