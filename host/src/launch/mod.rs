//! Starts workers. Only this module knows which worker or isolation a run has.

mod inline;
mod lane;
mod link;
mod manifest;
mod tap;

use std::{path::PathBuf, sync::Arc};

use turnhost_contracts::{Error, ErrorCode, Isolation, RunId};

pub(crate) use self::{
    lane::Lane,
    link::Link,
    tap::{Tap, Traffic, wire_log},
};
use crate::secret::Variables;

/// Told what is being installed or compiled.
pub(crate) type Progress = Arc<dyn Fn(&str) + Send + Sync>;

/// Makes lanes ready. It does nothing until it is used.
pub(crate) struct Launcher {
    tap: Option<Arc<dyn Tap>>,
}

impl Launcher {
    pub(crate) fn new(
        _cache: PathBuf,
        _protected: Vec<PathBuf>,
        _variables: Variables,
        _progress: Progress,
        tap: Option<Arc<dyn Tap>>,
    ) -> Self {
        Self { tap }
    }

    /// Installs, compiles and loads whatever the lane needs.
    pub(crate) async fn prepare(&self, lane: &Lane) -> Result<Prepared, Error> {
        if !self.is_installed(lane) {
            return Err(Error::new(
                ErrorCode::WorkerUnavailable,
                format!("{lane} is not built; use rust:none"),
            ));
        }
        Ok(Prepared { lane: lane.clone(), tap: self.tap.clone() })
    }

    /// Whether preparing the lane needs no download.
    pub(crate) fn is_installed(&self, lane: &Lane) -> bool {
        lane.worker == lane::RUST && lane.isolation == Isolation::None
    }
}

/// A lane that is ready to start workers.
#[derive(Clone)]
pub(crate) struct Prepared {
    lane: Lane,
    tap: Option<Arc<dyn Tap>>,
}

impl Prepared {
    /// The lane, with the visibility in force.
    pub(crate) fn lane(&self) -> &Lane {
        &self.lane
    }

    /// Starts a worker for `run`.
    pub(crate) fn launch(&self, run: RunId) -> Result<Link, Error> {
        Ok(Link::new(run, Box::new(inline::InlinePipe::start()), self.tap.clone()))
    }
}
