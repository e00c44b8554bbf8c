//! Opens the database file, making or upgrading it if need be.

use std::{fs, io, path::Path};

use rusqlite::{Connection, OpenFlags, TransactionBehavior};
use turnhost_contracts::Error;

use super::{
    error::{BUSY_TIMEOUT, explain, may_be_full_disk, unavailable},
    reserve::Reserve,
    terms,
};
use crate::{damaged, file::create_once, too_new};

/// A released migration never changes. The store's version is how many it has had.
pub(super) const MIGRATIONS: &[&str] = &[include_str!("migrations/1.sql"), include_str!("migrations/2.sql")];
const APPLICATION_ID: u32 = u32::from_be_bytes(*b"turn");

pub(super) fn open(path: &Path, migrations: &[&str], reserve: &Reserve) -> Result<Connection, Error> {
    let size = match fs::metadata(path) {
        Err(error) if error.kind() == io::ErrorKind::NotFound => {
            create_once(path, |draft| create(draft, migrations).map_err(io::Error::other))
                .and_then(|()| fs::metadata(path))
        }
        found => found,
    };
    // SQLite would take an empty file for a new database, and discard the log beside it.
    if size.map_err(|error| unavailable(path, error))?.len() == 0 {
        return Err(damaged(format!("the store {} is an empty file", path.display())));
    }
    // Even reading takes room, for the log's index.
    let (mut connection, application, mut version) = loop {
        match connect(path) {
            Err(error) if may_be_full_disk(&error) && reserve.give_step() => {}
            connected => break connected.map_err(|error| explain(path, &error))?,
        }
    };
    if application != APPLICATION_ID || version == 0 {
        return Err(damaged(format!("{} is damaged, or is not a turnhost store", path.display())));
    }
    let latest = migrations.len() as u32;
    if version < latest {
        version = migrate(&mut connection, migrations).map_err(|error| {
            let Error { code, message, .. } = explain(path, &error);
            Error::new(
                code,
                format!(
                    "the store stays at format {version}, since its upgrade to {latest} failed: {message}"
                ),
            )
        })?;
    }
    if version > latest {
        return Err(too_new(format!("the store {}", path.display()), version, latest));
    }
    Ok(connection)
}

/// Gives the connection, with the file's application id and format version.
fn connect(path: &Path) -> rusqlite::Result<(Connection, u32, u32)> {
    let flags = OpenFlags::SQLITE_OPEN_READ_WRITE | OpenFlags::SQLITE_OPEN_NO_MUTEX;
    let connection = Connection::open_with_flags(path, flags)?;
    connection.busy_timeout(BUSY_TIMEOUT)?;
    connection.set_prepared_statement_cache_capacity(64);
    // On macOS, a plain sync leaves the data in the disk's own cache.
    connection.pragma_update(None, "fullfsync", true)?;
    let application = connection.pragma_query_value(None, "application_id", |row| row.get(0))?;
    let version = version(&connection)?;
    Ok((connection, application, version))
}

fn version(db: &Connection) -> rusqlite::Result<u32> {
    db.pragma_query_value(None, "user_version", |row| row.get(0))
}

fn create(draft: &Path, migrations: &[&str]) -> rusqlite::Result<()> {
    let mut connection = Connection::open(draft)?;
    // Only a new file can be set to give the room of removed threads back to the disk.
    connection.execute_batch(
        "PRAGMA journal_mode = OFF; PRAGMA synchronous = OFF; PRAGMA auto_vacuum = INCREMENTAL",
    )?;
    write_application_id(&connection)?;
    migrate(&mut connection, migrations)?;
    connection.execute_batch("PRAGMA journal_mode = WAL")?;
    connection.close().map_err(|(_, error)| error)
}

/// Applies the missing migrations in one transaction, and gives the version that the store then has.
fn migrate(connection: &mut Connection, migrations: &[&str]) -> rusqlite::Result<u32> {
    let transaction = connection.transaction_with_behavior(TransactionBehavior::Immediate)?;
    // Read again under the write lock, since another process may have upgraded it.
    let found = version(&transaction)?;
    let latest = migrations.len() as u32;
    if found >= latest {
        return Ok(found);
    }
    tracing::debug!(from = found, to = latest, "migrating the store");
    for migration in &migrations[found as usize..] {
        transaction.execute_batch(migration)?;
    }
    if found == 1 {
        terms::backfill(&transaction)?;
    }
    transaction.pragma_update(None, "user_version", latest)?;
    transaction.commit().map(|()| latest)
}

/// On an open store this is the smallest real write, and changes nothing.
pub(super) fn write_application_id(db: &Connection) -> rusqlite::Result<()> {
    db.pragma_update(None, "application_id", APPLICATION_ID)
}

#[cfg(test)]
mod tests {
    use turnhost_contracts::ErrorCode;

    use super::*;

    const ADD_NOTES: &str = "CREATE TABLE notes (note TEXT); INSERT INTO notes SELECT kind FROM sandboxes;";

    /// Opens the store as a turnhost would that has `more` migrations than this one.
    fn open_with(folder: &Path, more: &[&str]) -> Result<Connection, Error> {
        open(&folder.join("store.db"), &[MIGRATIONS, more].concat(), &Reserve::in_folder(folder))
    }

    fn store_with_a_sandbox() -> tempfile::TempDir {
        let folder = tempfile::tempdir().unwrap();
        let add = "INSERT INTO sandboxes VALUES ('id', 'linux', 0, 1, 1, '{}')";
        open_with(folder.path(), &[]).unwrap().execute_batch(add).unwrap();
        folder
    }

    #[test]
    fn hosts_that_open_an_older_store_together_upgrade_it_once_and_an_older_host_then_refuses_it() {
        let folder = store_with_a_sandbox();
        let more = [ADD_NOTES, "UPDATE notes SET note = note || '!';"];
        std::thread::scope(|scope| {
            for _ in 0..8 {
                scope.spawn(|| {
                    let db = open_with(folder.path(), &more).unwrap();
                    let notes = db.query_one("SELECT note FROM notes", [], |row| row.get::<_, String>(0));
                    assert_eq!(notes.unwrap(), "linux!");
                    assert_eq!(version(&db).unwrap() as usize, MIGRATIONS.len() + 2);
                });
            }
        });
        // The last of several connections to close may leave the log unfolded.
        drop(open_with(folder.path(), &more).unwrap());
        let upgraded = fs::read(folder.path().join("store.db")).unwrap();
        let refusal = open_with(folder.path(), &more[..1]).unwrap_err();
        assert_eq!(refusal.code, ErrorCode::FormatTooNew);
        assert!(refusal.message.contains("store.db has format version"), "{refusal}");
        assert!(fs::read(folder.path().join("store.db")).unwrap() == upgraded);
    }

    #[test]
    fn an_upgrade_that_fails_half_way_leaves_the_store_as_it_was() {
        let folder = store_with_a_sandbox();
        let before = fs::read(folder.path().join("store.db")).unwrap();
        let failing = "DELETE FROM sandboxes; INSERT INTO missing VALUES (1);";
        let refusal = open_with(folder.path(), &[ADD_NOTES, failing]).unwrap_err();
        assert!(
            refusal.message.contains("stays at format") && refusal.message.contains("missing"),
            "{refusal}"
        );
        assert!(fs::read(folder.path().join("store.db")).unwrap() == before);
        open_with(folder.path(), &[ADD_NOTES]).unwrap();
    }
}
