//! One session. Its lasting state is all in the store, so any later process can load it.

use std::{
    path::PathBuf,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use tokio::sync::OwnedMutexGuard;
use tokio_util::sync::CancellationToken;
use turnhost::{Error, ErrorCode, Host, Run, RunQuery, RunStatus, RunSummary, SandboxId, Turn};
use turnhost_protocols::acp::schema::{
    SessionConfigOption, SessionConfigOptionCategory, SessionConfigSelectOption,
};

use crate::set_if::SetIf;

pub(super) const MODEL_OPTION: &str = "model";

pub(super) struct Session {
    pub(super) host: Host,
    /// Its id is the session's id. There is no thread to name it by before the first prompt.
    sandbox: SandboxId,
    pub(super) workspace: PathBuf,
    /// Held while a prompt is being answered.
    busy: Arc<tokio::sync::Mutex<()>>,
    state: Mutex<SessionState>,
}

#[derive(Default)]
struct SessionState {
    /// The client's choice, which beats the settings.
    model: Option<String>,
    /// Cancels the latest prompt.
    cancel: CancellationToken,
}

/// The right to answer a prompt in a session.
pub(super) struct SessionClaim {
    pub(super) cancel: CancellationToken,
    _busy: OwnedMutexGuard<()>,
}

impl Session {
    pub(super) fn new(host: Host, sandbox: SandboxId, workspace: PathBuf) -> Self {
        Self { host, sandbox, workspace, busy: Arc::default(), state: Mutex::default() }
    }

    /// The claim is cancelled by [`Session::cancel`], or by `stop`.
    pub(super) fn claim(&self, stop: &CancellationToken) -> Result<SessionClaim, Error> {
        let busy = self.busy.clone().try_lock_owned().map_err(|_| {
            Error::new(
                ErrorCode::ThreadBusy,
                "the session is answering a prompt; wait for that, or cancel it",
            )
        })?;
        let cancel = stop.child_token();
        self.state().cancel = cancel.clone();
        Ok(SessionClaim { cancel, _busy: busy })
    }

    pub(super) fn cancel(&self) {
        self.state().cancel.cancel();
    }

    pub(super) async fn wait_until_idle(&self) {
        drop(self.busy.lock().await);
    }

    /// Its thread's latest runs, newest first.
    pub(super) async fn runs(&self, limit: u32) -> Result<Vec<RunSummary>, Error> {
        match self.host.runs(RunQuery::default().key(self.key())).await?.first() {
            Some(first) => self.host.runs(RunQuery::default().thread(first.info.thread).limit(limit)).await,
            None => Ok(Vec::new()),
        }
    }

    /// What its prompts have cost so far, if that is known.
    pub(super) async fn cost_usd(&self) -> Result<Option<f64>, Error> {
        let runs = self.runs(u32::MAX).await?;
        Ok(runs.iter().filter(|run| run.outcome.steps > 0).map(|run| run.outcome.usage.cost_usd).sum())
    }

    pub(super) async fn start(&self, mut turn: Turn) -> Result<Run, Error> {
        turn = turn.set_if(self.state().model.clone(), Turn::model);
        let Some(last) = self.runs(1).await?.pop() else {
            return self.host.start(turn.sandbox(self.sandbox).key(self.key())).await;
        };
        // The client was killed, and took its agent with it. The protocol has no way to resume that turn.
        if last.interrupted || matches!(last.outcome.status, RunStatus::Parked | RunStatus::Queued) {
            self.host.cancel(last.run).await?;
        }
        self.host.start(turn.thread(last.info.thread).workspace(&self.workspace)).await
    }

    /// The idempotency key of the first run, by which the thread is found again.
    fn key(&self) -> String {
        format!("acp/{}", self.sandbox)
    }

    pub(super) fn choose_model(&self, name: &str) -> Result<(), Error> {
        self.state().model = Some(self.host.model_info(Some(name))?.name);
        Ok(())
    }

    /// Lists only the model in force, though any may be chosen. With none, Harbor takes that to mean its own.
    pub(super) fn options(&self) -> Vec<SessionConfigOption> {
        let model = self.host.model_info(self.state().model.as_deref()).ok();
        let choices = model.iter().map(|model| {
            let label = format!("{}{}", model.name, if model.scripted { " (scripted)" } else { "" });
            SessionConfigSelectOption::new(model.name.clone(), label)
        });
        let choices: Vec<_> = choices.collect();
        let current = model.map_or("none".to_owned(), |model| model.name);
        vec![
            SessionConfigOption::select(MODEL_OPTION, "Model", current, choices)
                .category(SessionConfigOptionCategory::Model),
        ]
    }

    fn state(&self) -> MutexGuard<'_, SessionState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
