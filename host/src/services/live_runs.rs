//! The runs that this host is driving, and the watch for mail that other processes send them.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
};

use tokio::task::JoinHandle;
use turnhost_checkpoints::{News, Store};
use turnhost_contracts::RunId;

use crate::run::{EventBus, RunSignals};

#[derive(Default)]
pub(crate) struct LiveRuns(Mutex<LiveState>);

/// The ways to reach a run's driver. They die with it.
#[derive(Clone, Default)]
pub(crate) struct LiveRun {
    pub(crate) events: Weak<EventBus>,
    pub(crate) signals: Weak<RunSignals>,
}

#[derive(Default)]
struct LiveState {
    runs: HashMap<RunId, LiveRun>,
    /// One task and one query serve all live runs, however many there are.
    mail_watch: Option<JoinHandle<()>>,
}

impl LiveRuns {
    pub(crate) fn register(self: &Arc<Self>, id: RunId, run: LiveRun, store: &Arc<dyn Store>) {
        let mut state = self.state();
        state.runs.insert(id, run);
        // The task also ends with the runtime that it was on, which a host may outlive.
        if state.mail_watch.as_ref().is_none_or(JoinHandle::is_finished) {
            state.mail_watch = Some(tokio::spawn(self.clone().watch_for_mail(Arc::downgrade(store))));
        }
    }

    pub(crate) fn events(&self, run: RunId) -> Option<Arc<EventBus>> {
        self.state().runs.get(&run)?.events.upgrade()
    }

    pub(crate) fn signals(&self, run: RunId) -> Option<Arc<RunSignals>> {
        self.state().runs.get(&run)?.signals.upgrade()
    }

    /// Has the driver of `run` read its mail now, if it is on this host.
    pub(crate) fn notify_of_mail(&self, run: RunId) {
        if let Some(signals) = self.signals(run) {
            signals.mail.notify_one();
        }
    }

    async fn watch_for_mail(self: Arc<Self>, store: Weak<dyn Store>) {
        while self.forget_stopped() {
            let Some(news) = store.upgrade().map(|store| store.news(News::Mail)) else { return };
            news.await;
            let Some(store) = store.upgrade() else { return };
            // A store that fails here fails the runs' own writes too, and they report it.
            for run in store.held_with_mail().await.unwrap_or_default() {
                self.notify_of_mail(run);
            }
        }
    }

    /// Says whether any runs are left to watch.
    fn forget_stopped(&self) -> bool {
        let mut state = self.state();
        state.runs.retain(|_, run| run.signals.strong_count() > 0);
        if state.runs.is_empty() {
            state.mail_watch = None;
        }
        state.mail_watch.is_some()
    }

    fn state(&self) -> MutexGuard<'_, LiveState> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
