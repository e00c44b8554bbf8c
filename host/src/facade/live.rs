//! The runs that this host is driving, and the watch for mail that other processes send them.

use std::{
    collections::HashMap,
    sync::{Arc, Mutex, MutexGuard, PoisonError, Weak},
};

use tokio::task::JoinHandle;
use turnhost_checkpoints::{News, Store};
use turnhost_contracts::RunId;

use crate::run::Feed;

#[derive(Default)]
pub(super) struct LiveRuns(Mutex<State>);

#[derive(Default)]
struct State {
    feeds: HashMap<RunId, Weak<Feed>>,
    /// One task and one query serve all live runs, however many there are.
    watch: Option<JoinHandle<()>>,
}

impl LiveRuns {
    /// The run is live for as long as its feed is.
    pub(super) fn register(self: &Arc<Self>, run: RunId, feed: &Arc<Feed>, store: &Arc<dyn Store>) {
        let mut state = self.state();
        state.feeds.insert(run, Arc::downgrade(feed));
        // The task also ends with the runtime that it was on, which a host may outlive.
        if state.watch.as_ref().is_none_or(JoinHandle::is_finished) {
            state.watch = Some(tokio::spawn(self.clone().watch(Arc::downgrade(store))));
        }
    }

    pub(super) fn feed(&self, run: RunId) -> Option<Arc<Feed>> {
        self.state().feeds.get(&run)?.upgrade()
    }

    pub(super) fn ring(&self, run: RunId) {
        self.feed(run).iter().for_each(|feed| feed.doorbell.notify_one());
    }

    async fn watch(self: Arc<Self>, store: Weak<dyn Store>) {
        while self.sweep() {
            let Some(news) = store.upgrade().map(|store| store.news(News::Mail)) else { return };
            news.await;
            let Some(store) = store.upgrade() else { return };
            // A store that fails here fails the runs' own writes too, and they report it.
            store.held_with_mail().await.unwrap_or_default().into_iter().for_each(|run| self.ring(run));
        }
    }

    /// Forgets the runs that have stopped, and says whether any are left to watch.
    fn sweep(&self) -> bool {
        let mut state = self.state();
        state.feeds.retain(|_, feed| feed.strong_count() > 0);
        if state.feeds.is_empty() {
            state.watch = None;
        }
        state.watch.is_some()
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
