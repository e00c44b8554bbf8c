//! Steers and cancels a run through its inbox.

use std::time::Duration;

use tokio::time::Instant;
use turnhost_checkpoints::{Mail, Posted, RunRow};
use turnhost_contracts::{
    Error, ErrorCode, Message, Remedy, RunId,
    limits::{MESSAGE_BYTES_MAX, PROMPT_BYTES_MAX, check_bytes},
};

use crate::{
    run::{
        JournalWriter, Machine, MachineConfig, finish_cancelled, json_bytes, read_latest_step, recover,
        tokens_of,
    },
    services::{Services, invalid},
};

pub(super) const NAME_BYTES_MAX: usize = 256;
const CANCEL_WARNING_AFTER: Duration = Duration::from_secs(5);
const CANCEL_POLL: Duration = Duration::from_millis(10);

pub(crate) async fn steer(services: &Services, run: RunId, mut text: String) -> Result<(), Error> {
    if text.trim().is_empty() {
        return Err(invalid("the input is empty; say what the agent should know"));
    }
    check_bytes("the input", text.len(), PROMPT_BYTES_MAX)?;
    services.mask().apply(&mut text);
    check_bytes("the input as a message", json_bytes(&Message::user(&text)), MESSAGE_BYTES_MAX)?;
    let _one_at_a_time = services.steering.lock().await;
    check_input_fits(services, run, &text).await?;
    post(services, run, Mail::Input { text }).await?;
    Ok(())
}

/// Every request of a run holds its task and all its input word for word, so input that cannot fit beside those
/// would fail the run. An agent program has room for none.
async fn check_input_fits(services: &Services, run: RunId, text: &str) -> Result<(), Error> {
    let store = &**services.store().await?;
    let unread = store.unread(run).await?;
    let row = services.row(run).await?;
    if row.status.is_finished() {
        return Ok(());
    }
    let state = read_latest_step(store, &row).await?;
    if state.setup.runs_a_program() {
        let message = format!(
            "run {run} has an agent program, which takes no input once it has its prompt; let it finish or cancel it, \
             and start another turn"
        );
        return Err(Error::new(ErrorCode::Conflict, message).remedy(Remedy::Cancel { run }));
    }
    let mut free = state.input_room;
    for (_, mail) in unread {
        if let Mail::Input { text } = mail {
            free = free.saturating_sub(tokens_of(&Message::user(text)));
        }
    }
    let tokens = tokens_of(&Message::user(text));
    if tokens > free {
        let message = format!(
            "the input has about {tokens} tokens, and the model's window has room for {free} beside the run's task; \
             make it shorter, or put it in a file for the agent to read"
        );
        return Err(Error::new(ErrorCode::LimitExceeded, message));
    }
    Ok(())
}

/// Asks for `run` to be cancelled, and waits until it has finished. If no host drives it, this one ends it.
pub(crate) async fn cancel(services: &Services, run: RunId) -> Result<(), Error> {
    let store = services.store().await?;
    services.row(run).await?;
    store.post(run, Mail::Cancel { by: user(services) }).await?;
    services.live_runs.notify_of_mail(run);
    let mut warn_at = Some(Instant::now() + CANCEL_WARNING_AFTER);
    while !services.row(run).await?.status.is_finished() {
        if warn_at.take_if(|at| *at < Instant::now()).is_some() {
            tracing::warn!(
                "the cancellation is stored, and the host that drives the run has yet to act on it"
            );
        }
        if store.is_held(run).await? {
            tokio::time::sleep(CANCEL_POLL).await;
        } else if let Some(lease) = store.claim(run).await? {
            let row = services.row(run).await?;
            if !row.status.is_finished() {
                let (ledger, chain) = recover(&**store, &row, row.head).await?;
                let outbox = services.outbox(store, run, &ledger.run.setup);
                let machine = Machine::new(run, row.secret, ledger, MachineConfig::default());
                finish_cancelled(machine, JournalWriter::new(store.clone(), lease, chain, outbox)).await?;
            }
        }
    }
    Ok(())
}

/// Puts mail in the inbox of an unfinished run.
pub(super) async fn post(services: &Services, run: RunId, mail: Mail) -> Result<Posted, Error> {
    let posted = services.store().await?.post(run, mail).await?;
    if posted == Posted::Finished {
        return Err(run_is_over(&services.row(run).await?));
    }
    services.live_runs.notify_of_mail(run);
    Ok(posted)
}

pub(super) fn run_is_over(&RunRow { id, thread, .. }: &RunRow) -> Error {
    let message = format!("run {id} is over; start another turn in its thread, {thread}");
    Error::new(ErrorCode::RunFinished, message).remedy(Remedy::NextTurn { thread })
}

/// The user that this process runs as.
pub(super) fn user(services: &Services) -> String {
    let named = ["USER", "LOGNAME", "USERNAME"].iter().find_map(|name| services.settings.variables.get(name));
    let numbered = || format!("uid {}", rustix::process::getuid().as_raw());
    named.map_or_else(numbered, |name| name.chars().take(NAME_BYTES_MAX / 4).collect())
}
