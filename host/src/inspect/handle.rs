//! The handle on a run that has been started or resumed.

use std::sync::Arc;

use tokio::task::JoinHandle;
use turnhost_checkpoints::RunRow;
use turnhost_contracts::{Error, ErrorCode, EventKind, Outcome, Remedy, RunId, ThreadId};

use super::events::{Events, Until};
use crate::services::{Services, internal};

type DriverTask = JoinHandle<Result<Outcome, Error>>;

/// A run that has been started or resumed. It goes on if the handle is dropped.
pub struct Run {
    services: Arc<Services>,
    id: RunId,
    thread: ThreadId,
    /// The sequence number of the last event before this start or resume.
    after: u64,
    until: Until,
    /// There is none if the run had stopped already, or if another host drives it.
    driver: Option<DriverTask>,
}

impl Run {
    /// A run that `driver` drives from its record `after`.
    pub(crate) fn driven(services: &Arc<Services>, row: &RunRow, after: u64, driver: DriverTask) -> Self {
        Self { until: Until::EndOfDrive, driver: Some(driver), ..Self::watched(services, row, after) }
    }

    /// A run that any host may drive, from its record `after` to its next stop.
    pub(crate) fn watched(services: &Arc<Services>, row: &RunRow, after: u64) -> Self {
        let services = services.clone();
        Self { services, id: row.id, thread: row.thread, after, until: Until::NextStop, driver: None }
    }

    /// A run that has stopped, and only repeats its last event.
    pub(crate) fn stopped(services: &Arc<Services>, row: &RunRow) -> Self {
        Self::watched(services, row, row.head.saturating_sub(1))
    }

    /// Another handle on the same drive, which learns of the stop from the events.
    pub(crate) fn observer(&self) -> Self {
        Self { services: self.services.clone(), driver: None, ..*self }
    }

    /// An observer that follows the run through the queue and to other hosts.
    pub(crate) fn follower(&self) -> Self {
        Self { until: Until::NextStop, ..self.observer() }
    }

    pub(crate) fn is_driven_here(&self) -> bool {
        self.driver.is_some()
    }

    /// The run's id.
    pub fn id(&self) -> RunId {
        self.id
    }

    /// The run's thread.
    pub fn thread(&self) -> ThreadId {
        self.thread
    }

    /// The events from this start or resume up to and including `run.stopped`, with deltas from now on.
    ///
    /// They end sooner if the host that drives the run cannot go on.
    pub fn events(&self) -> Events {
        Events::open(&self.services, self.id, self.after, self.until)
    }

    /// The same as [`Run::events`], with the output of running commands as `tool.output` events.
    pub fn events_with_output(&self) -> Events {
        Events::open_with_output(&self.services, self.id, self.after, self.until)
    }

    /// Says that nobody attends the run any more, so that it parks for approvals after all.
    pub fn leave(&self) {
        if let Some(signals) = self.services.live_runs.signals(self.id) {
            signals.unattended.notify_one();
        }
    }

    /// Waits until the run parks or finishes.
    ///
    /// A failed run is an `Ok` with that status. An `Err` means that the host could not go on, as when the
    /// disk is full. The run has not stopped then, and can be resumed.
    pub async fn wait(self) -> Result<Outcome, Error> {
        if let Some(driver) = self.driver {
            return driver.await.map_err(internal)?;
        }
        let mut events = self.events();
        while let Some(event) = events.next().await {
            if let EventKind::RunStopped { outcome, .. } = event?.kind {
                return Ok(*outcome);
            }
        }
        let message = format!("the host that drove run {} is gone; resume the run", self.id);
        Err(Error::new(ErrorCode::LeaseLost, message).remedy(Remedy::Resume { run: self.id }))
    }
}
