//! Reads runs and threads back from the store, verifying every record on the way.

use std::sync::Arc;

use turnhost_checkpoints::{Chain, RunFilter, RunRow, Store, read_journal};
use turnhost_contracts::{
    Error, ErrorCode, Message, ThreadId,
    record::{Content, Ordinal, Record, Source},
};

use super::ledger::{ContentLocation, Ledger, RunState};

/// The ledger of `run`'s thread up to its record `until`, and the run's chain at that point.
pub(crate) async fn recover(store: &dyn Store, run: &RunRow, until: u64) -> Result<(Ledger, Chain), Error> {
    catch_up(store, None, run, until).await
}

/// The same, going on from a `ledger` of the thread that ends earlier.
pub(super) async fn catch_up(
    store: &dyn Store,
    mut ledger: Option<Ledger>,
    run: &RunRow,
    until: u64,
) -> Result<(Ledger, Chain), Error> {
    let ContentLocation { turn: first_turn, seq: mut after } =
        ledger.as_ref().map_or(ContentLocation { turn: 0, seq: 0 }, |ledger| ledger.run.location);
    if first_turn < run.turn {
        let runs = store.runs(RunFilter::Thread(run.thread)).await?;
        for turn in first_turn..run.turn {
            let earlier = run_of_turn(&runs, run.thread, turn)?;
            read_journal(store, earlier, after, earlier.head, |entry, _| Ledger::fold(&mut ledger, &entry))
                .await?;
            after = 0;
        }
    }
    let chain = read_journal(store, run, after, until, |entry, _| Ledger::fold(&mut ledger, &entry)).await?;
    Ok((ledger.ok_or_else(|| no_start(run))?, chain))
}

/// The state of `run` alone. Earlier turns are not read, so its ordinals are not those of the thread.
pub(crate) async fn read_run(store: &dyn Store, run: &RunRow) -> Result<RunState, Error> {
    read_ranges(store, run, &[(0, run.head)]).await
}

/// The same from the run's first record and its latest step, however long it is. That is enough for its steps,
/// its usage, its room for input, its batch and the questions about that.
pub(crate) async fn read_latest_step(store: &dyn Store, run: &RunRow) -> Result<RunState, Error> {
    let (mut until, mut records) = (run.head, 4);
    while until > records {
        let (mut latest, mut has_no_total) = (None, false);
        read_journal(store, run, until - records, until, |entry, _| match entry.record {
            Record::ModelCompleted { total, .. } => {
                latest = Some(entry.seq);
                has_no_total = total.is_none();
            }
            Record::ModelAnswered { total: Some(_), .. } => (latest, has_no_total) = (Some(entry.seq), false),
            // No step precedes the messages that a run begins with.
            Record::MessageAdded { source: Source::Prompt | Source::History } => latest = Some(entry.seq),
            _ => {}
        })
        .await?;
        match latest {
            // The first release recorded no totals.
            Some(_) if has_no_total => break,
            Some(seq) => return read_ranges(store, run, &[(0, 1), (seq - 1, run.head)]).await,
            None => {
                until -= records;
                records *= 2;
            }
        }
    }
    read_run(store, run).await
}

/// Each range is the sequence number before its first record, and that of its last.
async fn read_ranges(store: &dyn Store, run: &RunRow, ranges: &[(u64, u64)]) -> Result<RunState, Error> {
    let mut state: Option<RunState> = None;
    for &(after, until) in ranges {
        read_journal(store, run, after, until, |entry, _| match &mut state {
            Some(state) => state.apply(&entry),
            None => state = RunState::start(&entry, run.turn, 0),
        })
        .await?;
    }
    state.ok_or_else(|| no_start(run))
}

/// The content of `ordinals`, whether or not it is in memory.
pub(crate) async fn load_contents(
    store: &dyn Store,
    ledger: &mut Ledger,
    ordinals: &[Ordinal],
) -> Result<Vec<Arc<Message>>, Error> {
    loop {
        match ledger.catalog.contents(ordinals) {
            Ok(messages) => return Ok(messages),
            Err(missing) => {
                ledger.catalog.restore(load_messages(store, ledger.run.setup.thread, &missing).await?)
            }
        }
    }
}

/// Fetches messages that are no longer in memory.
pub(super) async fn load_messages(
    store: &dyn Store,
    thread: ThreadId,
    locations: &[(Ordinal, ContentLocation)],
) -> Result<Vec<(Ordinal, Arc<Message>)>, Error> {
    let runs = store.runs(RunFilter::Thread(thread)).await?;
    let mut messages = Vec::new();
    for &(ordinal, ContentLocation { turn, seq }) in locations {
        let mut content = None;
        read_journal(store, run_of_turn(&runs, thread, turn)?, seq - 1, seq, |entry, _| {
            content = entry.content
        })
        .await?;
        let Some(Content::Message(message)) = content else { return Err(incomplete(thread)) };
        messages.push((ordinal, message));
    }
    Ok(messages)
}

/// `runs` are those of `thread`, newest first.
fn run_of_turn(runs: &[RunRow], thread: ThreadId, turn: u32) -> Result<&RunRow, Error> {
    let found = runs.binary_search_by(|run| turn.cmp(&run.turn));
    found.map(|index| &runs[index]).map_err(|_| incomplete(thread))
}

fn no_start(run: &RunRow) -> Error {
    Error::new(ErrorCode::StoreDamaged, format!("the journal of run {} has no start", run.id))
}

fn incomplete(thread: ThreadId) -> Error {
    let message = format!("part of thread {thread} is missing from the store; restore a backup");
    Error::new(ErrorCode::StoreDamaged, message)
}
