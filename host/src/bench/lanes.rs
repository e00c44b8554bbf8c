//! A benchmark's lanes: their versions, their names, and what each may choose for itself.

use std::path::Path;

use serde::{Deserialize, Serialize};
use turnhost::{Error, Grant, Host, Isolation};

#[derive(Clone, Deserialize, Serialize)]
pub struct LaneVersion {
    pub lane: String,
    pub version: Option<String>,
    /// Of its code and its manifest. The results of older versions of turnhost have none.
    #[serde(default)]
    pub digest: Option<String>,
    #[serde(default)]
    pub grants: Vec<String>,
    /// What this lane chooses for itself, so that a difference in scores may come from it.
    #[serde(default)]
    pub not_fixed: Vec<String>,
}

impl LaneVersion {
    pub(super) fn is_program(&self) -> bool {
        self.lane.rsplit(':').next() == Some(Isolation::Sandbox.as_str())
    }

    /// Installs the lane, so that this neither fails nor takes time within a trial.
    pub(super) async fn install(host: &Host, name: &str) -> Result<Self, Error> {
        let info = host.install_worker(name).await?;
        let is_program = info.isolation == Isolation::Sandbox;
        let has = |grant| is_program || info.grants.contains(&grant);
        let freedoms = [
            (has(Grant::Prompts), "prompts"),
            (has(Grant::Prompts), "sampling settings"),
            (has(Grant::Prompts) || has(Grant::Tools), "the tools on offer"),
            (has(Grant::Calls), "how replies become calls"),
            (is_program, "how tools work"),
        ];
        let chosen = freedoms.into_iter().filter(|(is_free, _)| *is_free).map(|(_, what)| what.to_owned());
        let models = info.other_models.iter().map(|model| format!("the model ({model})"));
        Ok(Self {
            digest: Some(host.worker_digest(&info.lane).await?),
            grants: info.grants.iter().map(|grant| grant.as_str().to_owned()).collect(),
            not_fixed: chosen.chain(models).collect(),
            lane: info.lane,
            version: info.version,
        })
    }
}

/// A lane's name for people: a manifest's path is cut to its name, unless another of `lanes` would share that.
pub fn label(lane: &str, lanes: &[LaneVersion]) -> String {
    let name = short(lane);
    let is_shared = lanes.iter().any(|other| other.lane != lane && short(&other.lane) == name);
    if is_shared { lane.to_owned() } else { name }
}

fn short(lane: &str) -> String {
    let Some((worker, isolation)) = lane.rsplit_once(':') else { return lane.to_owned() };
    let path = Path::new(worker);
    let name = if path.ends_with("worker.toml") { path.parent().and_then(Path::file_name) } else { None };
    format!("{}:{isolation}", name.or(path.file_stem()).unwrap_or_default().display())
}
