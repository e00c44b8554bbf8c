//! Reads a thread back from the store, verifying every record on the way.

use std::sync::Arc;

use turnhost_checkpoints::{Chain, RunFilter, RunRow, RunSecret, Store, read_journal};
use turnhost_contracts::{
    Error, ErrorCode, Message, ThreadId,
    record::{Content, Ordinal},
};

use super::ledger::{Ledger, Place};

/// The ledger of `run`'s thread up to its record `until`, and the run's chain at that point.
pub(crate) async fn recover(store: &dyn Store, run: &RunRow, until: u64) -> Result<(Ledger, Chain), Error> {
    let mut ledger = recover_before(store, run.thread, run.turn, &run.secret).await?;
    let chain =
        read_journal(store, run, 0, until, |entry, _| Ledger::fold(&mut ledger, &entry, &run.secret)).await?;
    let damaged =
        || Error::new(ErrorCode::StoreDamaged, format!("the journal of run {} has no start", run.id));
    Ok((ledger.ok_or_else(damaged)?, chain))
}

/// The ledger of the runs before `turn` in `thread`, keyed with the `secret` of the run that follows them.
pub(crate) async fn recover_before(
    store: &dyn Store,
    thread: ThreadId,
    turn: u32,
    secret: &RunSecret,
) -> Result<Option<Ledger>, Error> {
    let mut ledger = None;
    if turn > 0 {
        let runs = store.runs(RunFilter::Thread(thread)).await?;
        for expected in 0..turn {
            let run = runs.iter().rfind(|run| run.turn == expected).ok_or_else(|| missing(thread))?;
            read_journal(store, run, 0, run.head, |entry, _| Ledger::fold(&mut ledger, &entry, secret))
                .await?;
        }
    }
    Ok(ledger)
}

/// The content of `ordinals`, whether or not it is in memory.
pub(crate) async fn recall_all(
    store: &dyn Store,
    ledger: &mut Ledger,
    ordinals: &[Ordinal],
) -> Result<Vec<Arc<Message>>, Error> {
    loop {
        let places = match ledger.catalog.contents(ordinals) {
            Ok(messages) => return Ok(messages),
            Err(places) => places,
        };
        for (ordinal, message) in recall(store, ledger.run.setup.thread, &places).await? {
            ledger.catalog.restore(ordinal, message);
        }
    }
}

/// Fetches messages that are no longer in memory.
pub(super) async fn recall(
    store: &dyn Store,
    thread: ThreadId,
    places: &[(Ordinal, Place)],
) -> Result<Vec<(Ordinal, Arc<Message>)>, Error> {
    let runs = store.runs(RunFilter::Thread(thread)).await?;
    let mut messages = Vec::new();
    for (ordinal, place) in places {
        let run = runs.iter().find(|run| run.turn == place.turn).ok_or_else(|| missing(thread))?;
        let mut content = None;
        read_journal(store, run, place.seq - 1, place.seq, |entry, _| content = entry.content).await?;
        let Some(Content::Message(message)) = content else { return Err(missing(thread)) };
        messages.push((*ordinal, message));
    }
    Ok(messages)
}

fn missing(thread: ThreadId) -> Error {
    Error::new(
        ErrorCode::StoreDamaged,
        format!("part of thread {thread} is missing from the store; restore a backup"),
    )
}
