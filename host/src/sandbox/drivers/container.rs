//! The `container` driver, on the command line of Podman or Docker.
//!
//! The executor is the container's first process. So the container stops when the pipe closes, and keeps its files.

use std::{
    collections::BTreeSet,
    fs, io,
    path::{Path, PathBuf},
    process::Command,
};

use async_trait::async_trait;
use turnhost_contracts::{Error, ErrorCode, SandboxId};

use super::{
    AttachRequest, Attacher, Bundle, Driver, EXECUTOR_FOLDER, OWNER_LABEL, PlaceName,
    limits::EngineLimit,
    mounts::{self, Mount},
    program::DriverProgram,
};
use crate::{
    process::own_program::EXECUTOR,
    sandbox::{Allowances, Spec, errors::unavailable},
};

/// The executor then becomes the owner of its own folder, and so of the mounted files. Without these it starts in the
/// image's working folder, which some engines make only then.
pub(super) const AS_OWNER: [&str; 3] = ["--user=0:0", "--workdir", EXECUTOR_FOLDER];

/// In the private folder: the mounts that the container was made with. Without it, none has been made.
const MOUNTS_FILE: &str = "mounts.json";

/// Podman would otherwise take two bytes of the pipe for a request to detach.
const ATTACHED: [&str; 2] = ["--interactive", "--detach-keys="];

pub(super) struct ContainerDriver {
    pub program: DriverProgram,
    pub args: Vec<String>,
}

impl ContainerDriver {
    /// The names of the containers that pass the engine's `filter`, and whether each runs.
    pub(super) async fn listed(&self, filter: &str) -> Result<Vec<(String, bool)>, Error> {
        let list =
            self.program.command(&["ps", "--all", "--filter", filter, "--format", "{{.Names}} {{.Status}}"]);
        let parse = |line: &str| {
            let (name, status) = line.split_once(' ')?;
            Some((name.to_owned(), status.starts_with("Up")))
        };
        Ok(self.program.output("list its containers", list).await?.lines().filter_map(parse).collect())
    }

    /// The containers that have both this owner's label and its name, and whether each runs.
    async fn containers(&self, owner: &str) -> Result<Vec<(SandboxId, bool)>, Error> {
        let listed = self.listed(&format!("label={OWNER_LABEL}={owner}")).await?.into_iter();
        Ok(listed.filter_map(|(name, runs)| Some((PlaceName::sandbox_in(&name, owner)?, runs))).collect())
    }

    /// Whether the container runs, if there is one.
    async fn is_running(&self, name: &PlaceName) -> Result<Option<bool>, Error> {
        let containers = self.containers(&name.owner).await?;
        Ok(containers.into_iter().find(|(sandbox, _)| *sandbox == name.sandbox).map(|(_, runs)| runs))
    }

    /// The command that makes a sandbox's container and starts it.
    fn run(&self, request: &AttachRequest<'_>, mounts: &BTreeSet<Mount>) -> io::Result<Command> {
        let AttachRequest { spec, place, bundle, .. } = request;
        let mut options =
            vec![format!("--name={}", place.name()), format!("--label={OWNER_LABEL}={}", place.record.owner)];
        if place.record.workdir.is_none() {
            options.extend(AS_OWNER.map(str::to_owned));
        }
        options.extend(place.record.user.iter().map(|user| format!("--user={user}")));
        let image = place.record.image.as_deref().unwrap_or_default();
        self.run_executor(&options, &spec.allowances, mounts, bundle, image)
    }

    /// The command that makes a container with no network, and attaches to the executor in it.
    pub(super) fn run_executor(
        &self,
        options: &[String],
        limits: &Allowances,
        mounts: &BTreeSet<Mount>,
        bundle: &Bundle,
        image: &str,
    ) -> io::Result<Command> {
        let mut command = self.program.command(&["run"]);
        command.args(ATTACHED).args(options);
        // A log would keep all that crosses the pipe.
        command.args(["--pull=never", "--network=none", "--log-driver=none", "--stop-timeout=0"]);
        command.args(["--security-opt=no-new-privileges", "--no-healthcheck"]);
        command.args(EngineLimit::all(limits).map(|limit| format!("{}={}", limit.flag, limit.value)));
        let executor =
            Mount { target: EXECUTOR_FOLDER.into(), source: bundle.folder.clone(), is_read_only: true };
        for mount in [&executor].into_iter().chain(mounts) {
            command.arg("--mount").arg(mount.option()?);
        }
        let words = executor_command(bundle);
        command.args(&self.args).arg(format!("--entrypoint={}", words[0]));
        command.arg(image).args(&words[1..]);
        Ok(command)
    }

    pub(super) async fn remove(&self, name: &str) -> Result<(), Error> {
        let remove = self.program.command(&["rm", "--force", "--volumes", name]);
        self.program.output("remove its container", remove).await.map(drop)
    }
}

#[async_trait]
impl Driver for ContainerDriver {
    async fn check(&self, image: Option<&str>) -> Result<Option<PathBuf>, Error> {
        let image = image.unwrap_or_default();
        let inspect =
            self.program.command(&["image", "inspect", "--format", "{{.Config.WorkingDir}}", image]);
        let output = self.program.output(&format!("find the image {image}"), inspect).await;
        let output = output.map_err(|mut error| {
            error.message += ". Check that the engine works, and pull or build the image first";
            error
        })?;
        let folder = Path::new(output.trim());
        Ok((folder.is_absolute() && folder.parent().is_some()).then(|| folder.to_owned()))
    }

    async fn attach(&self, request: &AttachRequest<'_>) -> Result<Attacher, Error> {
        let AttachRequest { spec, place, bundle, is_alone } = request;
        let name = place.name();
        let cannot_mount = |error| unavailable("cannot mount the workspace", error);
        let mounts = match place.record.workdir {
            Some(_) => BTreeSet::new(),
            None => mounts::of_workspace(spec).map_err(cannot_mount)?,
        };
        let file = spec.private.join(MOUNTS_FILE);
        let made_with: Option<BTreeSet<Mount>> =
            fs::read(&file).ok().and_then(|json| serde_json::from_slice(&json).ok());
        let is_running = if made_with.is_some() { self.is_running(&name).await? } else { None };
        if place.other_user.is_some() && (is_running != Some(true) || *is_alone) {
            let message = format!("the container {name} is not running, so no other user can join it");
            return Err(Error::new(ErrorCode::SandboxUnavailable, message));
        }
        let (Some(is_running), Some(made_with)) = (is_running, &made_with) else {
            if made_with.is_some() {
                spec.warn(format!("the container {name} is gone, so a new one is made from its image"));
            }
            let command = self.run(request, &mounts).map_err(cannot_mount)?;
            let json = serde_json::to_vec(&mounts).map_err(io::Error::from);
            json.and_then(|json| fs::write(file, json)).map_err(cannot_mount)?;
            return Ok(Attacher { command, ends_place: true, own_folder: None });
        };
        check_mounts(spec, &name, made_with, &mounts)?;

        if is_running && !is_alone {
            let mut command = self.program.command(&["exec"]);
            command.args(place.other_user.iter().map(|user| format!("--user={user}")));
            command.args(ATTACHED).arg(name.to_string()).args(executor_command(bundle));
            return Ok(Attacher { command, ends_place: false, own_folder: None });
        }
        if is_running {
            self.halt(&name).await?;
        }
        let mut command = self.program.command(&["start", "--attach"]);
        command.args(ATTACHED).arg(name.to_string());
        Ok(Attacher { command, ends_place: true, own_folder: None })
    }

    async fn halt(&self, name: &PlaceName) -> Result<bool, Error> {
        if self.is_running(name).await? == Some(true) {
            let stop = self.program.command(&["stop", "-t", "0", &name.to_string()]);
            let stopped = self.program.output("stop its container", stop).await;
            // It may have ended by itself meanwhile.
            if stopped.is_err() && self.is_running(name).await? == Some(true) {
                stopped?;
            }
        }
        Ok(true)
    }

    async fn destroy(&self, name: &PlaceName) -> Result<(), Error> {
        self.remove(&name.to_string()).await
    }

    async fn list(&self, owner: &str) -> Result<Vec<SandboxId>, Error> {
        Ok(self.containers(owner).await?.into_iter().map(|(sandbox, _)| sandbox).collect())
    }
}

fn executor_command(bundle: &Bundle) -> Vec<String> {
    bundle.command_in(Path::new(EXECUTOR_FOLDER), EXECUTOR)
}

/// A container's mounts are fixed, and the engine follows their paths anew at each start.
fn check_mounts(
    spec: &Spec,
    name: &PlaceName,
    made_with: &BTreeSet<Mount>,
    wanted: &BTreeSet<Mount>,
) -> Result<(), Error> {
    if let Some(mount) = made_with.iter().find(|mount| !mount.is_intact()) {
        let message = format!(
            "the container {name} mounts {}, which is gone or has become a link; restore it, or use another sandbox",
            mount.source.display()
        );
        return Err(Error::new(ErrorCode::SandboxUnavailable, message));
    }
    if let Some(mount) = wanted.difference(made_with).next() {
        spec.warn(format!(
            "{} is newer than the container {name}, which therefore does not guard it; a new sandbox would",
            mount.target.display()
        ));
    }
    Ok(())
}
