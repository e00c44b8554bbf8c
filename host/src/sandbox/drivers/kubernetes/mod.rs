//! The `kubernetes` driver, on kubectl. A place is a pod, which only waits, and each executor is an `exec` in it.

mod manifests;
mod status;

use std::{
    io::{self, Seek},
    path::PathBuf,
    process::Command,
    time::Duration,
};

use async_trait::async_trait;
use serde_json::Value;
use tokio::time::{Instant, sleep};
use turnhost_contracts::{Error, ErrorCode, SandboxId};

pub(crate) use self::manifests::PodSettings;
use self::{
    manifests::{CONTAINER, POLICY},
    status::PodState,
};
use super::{
    AttachRequest, Attacher, Driver, EXECUTOR_FOLDER, OWNER_LABEL, PlaceName, program::DriverProgram, upload,
};
use crate::sandbox::errors::unavailable;

/// For a node to confirm that a pod's processes have ended.
const DELETION_WAIT_MAX: Duration = Duration::from_secs(60);
const POLL_PAUSE_MIN: Duration = Duration::from_millis(100);
const POLL_PAUSE_MAX: Duration = Duration::from_secs(2);

pub(super) struct KubernetesDriver {
    pub program: DriverProgram,
    pub args: Vec<String>,
    pub settings: PodSettings,
}

impl KubernetesDriver {
    fn kubectl(&self, words: &[&str]) -> Command {
        let mut command = self.program.command(&[]);
        command.args(self.settings.namespace.iter().map(|name| format!("--namespace={name}")));
        command.args(&self.args).args(words);
        command
    }

    fn shell(&self, pod: &str, script: &str) -> Command {
        let script = format!("set -e; cd {EXECUTOR_FOLDER}; {script}");
        self.kubectl(&[
            "exec",
            "--stdin",
            "--quiet",
            "--container",
            CONTAINER,
            pod,
            "--",
            "sh",
            "-c",
            &script,
        ])
    }

    async fn get(&self, kind: &str, name: &str) -> Result<Option<Value>, Error> {
        let get = self.kubectl(&["get", kind, name, "--ignore-not-found", "--output=json"]);
        let json = self.program.output(&format!("look for the {kind} {name}"), get).await?;
        let object = Some(json.trim()).filter(|json| !json.is_empty()).map(serde_json::from_str);
        object.transpose().map_err(|error| unavailable("kubectl has printed no JSON", error.into()))
    }

    async fn submit(&self, purpose: &str, object: &Value, flags: &[&str]) -> Result<(), Error> {
        let write = || {
            let mut file = tempfile::tempfile()?;
            serde_json::to_writer(&mut file, object)?;
            file.rewind()?;
            io::Result::Ok(file)
        };
        let file = write().map_err(|error| unavailable("cannot write a temporary file", error))?;
        let create = self.kubectl(&[&["create", "--filename=-"], flags].concat());
        self.program.output_for(purpose, create, file.into()).await.map(drop)
    }

    /// Makes the object, unless another host is first.
    async fn create(&self, kind: &str, name: &str, object: &Value) -> Result<(), Error> {
        match self.submit(&format!("make the {kind} {name}"), object, &[]).await {
            Err(error) if !matches!(self.get(kind, name).await, Ok(Some(_))) => Err(error),
            _ => Ok(()),
        }
    }

    /// No pod is made before the policy that denies its network.
    async fn ensure_policy(&self) -> Result<(), Error> {
        match self.get("networkpolicy", POLICY).await? {
            None => self.create("networkpolicy", POLICY, &manifests::policy()).await,
            Some(found) if manifests::denies_all(&found) => Ok(()),
            Some(_) => Err(failure(format!(
                "the networkpolicy {POLICY} no longer denies sandboxes all traffic; restore it, and allow \
                 traffic in a policy of another name"
            ))),
        }
    }

    /// Waits until the sandbox has a pod that runs. One that has ended is replaced.
    async fn ensure_running(&self, request: &AttachRequest<'_>) -> Result<(), Error> {
        let AttachRequest { spec, place, .. } = request;
        let (name, owner) = (place.name().to_string(), &place.record.owner);
        let (mut poll, mut has_created) = (Poll::new(self.settings.start_wait()), false);
        loop {
            let Some(pod) = self.get("pod", &name).await? else {
                if has_created {
                    return Err(failure(format!("the pod {name} was deleted before it ran")));
                }
                self.ensure_policy().await?;
                let image = place.record.image.as_deref().unwrap_or_default();
                self.create("pod", &name, &self.settings.pod(&name, owner, image)).await?;
                (poll, has_created) = (Poll::new(self.settings.start_wait()), true);
                continue;
            };
            if pod["metadata"]["labels"][OWNER_LABEL] != **owner {
                return Err(failure(format!("the pod {name} lacks this store's label, so it is not used")));
            }
            // By its age, so that each further attempt does not wait again.
            let is_overdue = !has_created && status::age(&pod) > self.settings.start_wait();
            match PodState::of(&pod) {
                PodState::Running => return Ok(()),
                PodState::Ended(reason) if has_created => {
                    return Err(failure(format!("the pod {name} ended as soon as it was made: {reason}")));
                }
                PodState::Ended(reason) => {
                    spec.warn(format!("the pod {name} has ended, so a new one is made: {reason}"));
                    self.destroy(&place.name()).await?;
                }
                PodState::Waiting(_) if !is_overdue && poll.pause().await => {}
                PodState::Waiting(reason) | PodState::Stuck(reason) => {
                    return Err(failure(format!("the pod {name} does not start: {reason}")));
                }
            }
        }
    }
}

#[async_trait]
impl Driver for KubernetesDriver {
    /// The cluster says whether it would take the pod, from this user.
    async fn check(&self, image: Option<&str>) -> Result<Option<PathBuf>, Error> {
        let pod = self.settings.pod("turnhost-trial", "none", image.unwrap_or_default());
        match self.submit("make pods", &pod, &["--dry-run=server"]).await {
            // A namespace that is full now must not keep a server from starting.
            Err(error) if !error.message.contains("exceeded quota") => Err(error),
            _ => Ok(None),
        }
    }

    async fn attach(&self, request: &AttachRequest<'_>) -> Result<Attacher, Error> {
        let AttachRequest { place, bundle, .. } = request;
        self.ensure_running(request).await?;
        let name = place.name().to_string();
        let shell = |script: &str| self.shell(&name, script);
        let executor = upload::provide(&self.program, bundle, &format!("the pod {name}"), shell).await?;
        let command = shell(&format!("cd {executor}; exec {}", bundle.command.join(" ")));
        Ok(Attacher { command, ends_place: false, own_folder: Some("~/sandbox".into()) })
    }

    /// Never by force, so a pod is gone only once its node has confirmed that.
    async fn destroy(&self, name: &PlaceName) -> Result<(), Error> {
        let name = name.to_string();
        let delete = self.kubectl(&["delete", "pod", &name, "--ignore-not-found", "--wait=false"]);
        self.program.output("delete its pod", delete).await?;
        let mut poll = Poll::new(DELETION_WAIT_MAX.min(self.settings.start_wait()));
        while let Some(pod) = self.get("pod", &name).await? {
            // Another host may have made the next one already.
            if pod["metadata"]["deletionTimestamp"].is_null() {
                break;
            }
            if !poll.pause().await {
                return Err(failure(format!(
                    "the cluster has not confirmed the end of the pod {name}; check its node and its finalizers"
                )));
            }
        }
        Ok(())
    }

    async fn list(&self, owner: &str) -> Result<Vec<SandboxId>, Error> {
        let list =
            self.kubectl(&["get", "pods", &format!("--selector={OWNER_LABEL}={owner}"), "--output=name"]);
        let names = self.program.output("list its pods", list).await?;
        Ok(names
            .lines()
            .filter_map(|line| PlaceName::sandbox_in(line.strip_prefix("pod/")?, owner))
            .collect())
    }
}

/// Pauses that grow, until a deadline.
struct Poll {
    deadline: Instant,
    pause: Duration,
}

impl Poll {
    fn new(wait_max: Duration) -> Self {
        Self { deadline: Instant::now() + wait_max, pause: POLL_PAUSE_MIN }
    }

    /// Says whether there was time left for another look.
    async fn pause(&mut self) -> bool {
        if Instant::now() >= self.deadline {
            return false;
        }
        sleep(self.pause).await;
        self.pause = POLL_PAUSE_MAX.min(self.pause * 2);
        true
    }
}

fn failure(message: String) -> Error {
    Error::new(ErrorCode::SandboxUnavailable, message)
}
