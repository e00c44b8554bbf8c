//! Lists and installs workers.

use serde::Serialize;
use turnhost_contracts::{Error, ErrorCode, Grant, Isolation, Visibility};

use super::Host;
use crate::{
    launch::{Lane, Launcher, lane_digest},
    thread_pool,
};

/// A worker with an isolation.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct LaneInfo {
    /// Its name, such as `pi:wasm`.
    pub lane: String,
    /// `pi`, `rust`, `lean`, or the path of a manifest.
    pub worker: String,
    /// Where the worker runs.
    pub isolation: Isolation,
    /// What the worker may learn.
    pub visibility: Visibility,
    /// The release of a built-in loop, or a digest of an outside one's code. A command's is not known.
    pub version: Option<String>,
    /// Whether it can start with no download.
    pub installed: bool,
    /// Whether the settings choose it for new runs.
    pub selected: bool,
    /// What its manifest lets the loop do.
    pub grants: Vec<Grant>,
    /// The models that it may call beside the run's.
    pub other_models: Vec<String>,
}

impl Host {
    /// The built-in lanes, and the one that the settings choose if that is another. Lanes in containers are among
    /// them if the settings name that isolation or a `worker_driver`.
    pub fn lanes(&self) -> Vec<LaneInfo> {
        self.0.settings.lanes().into_iter().map(|lane| self.describe_lane(lane)).collect()
    }

    /// Installs and compiles what a lane or a manifest needs, so that its first run does not have to.
    pub async fn install_worker(&self, lane: &str) -> Result<LaneInfo, Error> {
        let lane = Lane::resolve(lane, None)?;
        self.0.prepare_worker(&lane).await?;
        Ok(self.describe_lane(lane))
    }

    /// A digest of a loop as it is now. That of an outside one covers its manifest, the files that the manifest names,
    /// and the versions of the packages in its Python environment.
    pub async fn worker_digest(&self, lane: &str) -> Result<String, Error> {
        let lane = Lane::resolve(lane, None)?;
        let digest = thread_pool::spawn(move || lane_digest(&lane)).await;
        let digest = digest.unwrap_or_else(|error| Err(error.to_string()));
        digest.map_err(|cause| Error::new(ErrorCode::WorkerUnavailable, cause))
    }

    fn describe_lane(&self, lane: Lane) -> LaneInfo {
        let granted = Launcher::granted(&lane);
        LaneInfo {
            grants: granted.grants,
            other_models: granted.models,
            lane: lane.to_string(),
            version: Launcher::version(&lane),
            installed: self.0.launcher.is_installed(&lane),
            selected: self.0.settings.lane.as_ref() == Ok(&lane),
            worker: lane.worker,
            isolation: lane.isolation,
            visibility: lane.visibility,
        }
    }
}
