//! Carries a live run's events to the readers in this process.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use tokio::sync::broadcast;
use turnhost_contracts::Event;

/// A reader that falls further behind loses deltas, and reads the rest from the store.
const READER_BACKLOG_MAX: usize = 1024;

/// An event, and the sequence number of the record that it is or follows.
#[derive(Clone)]
pub(crate) struct Published {
    pub(crate) seq: u64,
    pub(crate) event: Arc<Event>,
}

/// Nobody hears of a record before it is stored, nor of a delta before the records that precede it.
#[derive(Default)]
pub(crate) struct EventBus(Mutex<BusState>);

#[derive(Default)]
struct BusState {
    /// Events that wait for their record to be stored.
    held: VecDeque<Published>,
    recorded: u64,
    stored: u64,
    readers: Option<broadcast::Sender<Published>>,
}

impl EventBus {
    /// Also gives the sequence number of the last record that the receiver has missed. It closes with the bus.
    pub(crate) fn subscribe(&self) -> (broadcast::Receiver<Published>, u64) {
        let mut state = self.state();
        let readers = state.readers.get_or_insert_with(|| broadcast::Sender::new(READER_BACKLOG_MAX));
        (readers.subscribe(), state.stored)
    }

    pub(super) fn push(&self, event: Event) {
        let mut state = self.state();
        state.recorded = event.seq.unwrap_or(state.recorded);
        let published = Published { seq: state.recorded, event: Arc::new(event) };
        state.held.push_back(published);
        state.release();
    }

    /// Publishes everything up to the record `seq`, which is now stored.
    pub(super) fn stored(&self, seq: u64) {
        let mut state = self.state();
        state.stored = seq;
        state.recorded = state.recorded.max(seq);
        state.release();
    }

    fn state(&self) -> MutexGuard<'_, BusState> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl BusState {
    fn release(&mut self) {
        while let Some(published) = self.held.pop_front_if(|published| published.seq <= self.stored) {
            if let Some(readers) = &self.readers {
                let _ = readers.send(published);
            }
        }
    }
}
