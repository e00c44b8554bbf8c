//! Containers that run one program and keep nothing. Workers run in them.
//!
//! The executor is the first process here too, so the program ends when the host dies or hangs, and the engine then
//! removes the container. That is why none needs a claim in the store. One is left only if the engine's own program
//! dies before it has started the container.

use std::{
    collections::{BTreeMap, BTreeSet},
    io::{self, Write},
    path::{Path, PathBuf},
    process::Stdio,
    time::Duration,
};

use tokio::{process::Child, task::JoinHandle, time::timeout};
use tokio_util::sync::CancellationToken;
use turnhost_contracts::{Error, ErrorCode};
use turnhost_executor::{Client, Ending, Invocation, Program, Start, Streams, Workspace};

use super::{
    Bundle, Driver, DriverKind, DriverSettings, Drivers, EXECUTOR_FOLDER,
    container::{AS_OWNER, ContainerDriver},
    mounts::Mount,
};
use crate::{
    process::{StderrTail, shortage},
    sandbox::{Allowances, errors::unavailable},
    thread_pool,
};

/// An image with no files, for a program that the host brings in whole.
const EMPTY_IMAGE: &str = "localhost/turnhost-empty:1";
/// An archive with no entries is two blocks of zeroes.
const EMPTY_TAR: [u8; 1024] = [0; 1024];

/// Podman puts unbounded memory file systems at these paths of a read-only container.
const WRITABLE: [&str; 3] = ["/tmp:size=32m", "/var/tmp:size=1m", "/run:size=1m"];
/// Engines copy these from the host.
const BLANKED: [&str; 2] = ["/etc/hosts", "/etc/resolv.conf"];

const START_WAIT_MAX: Duration = Duration::from_secs(120);
/// For the engine to remove the container, once its pipe is closed.
const EXIT_WAIT_MAX: Duration = Duration::from_secs(10);

/// An engine, and an image that it has.
pub(crate) struct Engine {
    driver: ContainerDriver,
    image: String,
    executor: Option<PathBuf>,
    cache: PathBuf,
}

/// What a container runs, and what it may use.
pub(crate) struct Job {
    /// The container's name, which must be new.
    pub name: String,
    pub program: JobProgram,
    /// On top of the image's. They go over the pipe, so the engine never has them.
    pub variables: BTreeMap<String, String>,
    /// Read-only mounts: each path in the container, with the host's file or folder.
    pub files: BTreeMap<PathBuf, PathBuf>,
    pub max_memory_mib: u64,
    pub max_processes: u32,
}

pub(crate) enum JobProgram {
    /// This executable, under one of its names in the bundle.
    Own(&'static str),
    Words(Vec<String>),
}

/// A container whose executor is ready. If this is dropped, the container goes by itself.
pub(crate) struct Container<'a> {
    engine: &'a Engine,
    name: String,
    words: Vec<String>,
    variables: BTreeMap<String, String>,
    client: Client,
    process: Child,
    _stderr: JoinHandle<String>,
}

impl Engine {
    /// The engine of the driver `name`, or the first that is installed. The image is `image`, else the driver's, else
    /// an empty one, which is made if the engine lacks it.
    pub(crate) async fn open(
        drivers: &Drivers,
        name: Option<&str>,
        image: Option<&str>,
    ) -> Result<Self, Error> {
        let (driver, settings) = engine_of(drivers, name)?;
        let named = image.map(str::to_owned).or(settings.image);
        let found = driver.check(Some(named.as_deref().unwrap_or(EMPTY_IMAGE))).await;
        if named.is_none() && found.is_err() {
            import_empty_image(&driver).await?;
        } else {
            found?;
        }
        let image = named.unwrap_or_else(|| EMPTY_IMAGE.to_owned());
        Ok(Self { driver, image, executor: settings.executor, cache: drivers.cache.clone() })
    }

    /// Whether the engine's program is there.
    pub(crate) fn is_installed(drivers: &Drivers, name: Option<&str>) -> bool {
        engine_of(drivers, name).is_ok()
    }

    /// The containers whose name has `prefix` and that do not run.
    pub(crate) async fn idle(
        drivers: &Drivers,
        name: Option<&str>,
        prefix: &str,
    ) -> Result<Vec<String>, Error> {
        let listed = engine_of(drivers, name)?.0.listed(&format!("name={prefix}")).await?;
        Ok(listed.into_iter().filter(|(_, runs)| !runs).map(|(container, _)| container).collect())
    }

    pub(crate) async fn remove(drivers: &Drivers, name: Option<&str>, container: &str) -> Result<(), Error> {
        engine_of(drivers, name)?.0.remove(container).await
    }

    /// Fails unless `name` is a driver that has an engine.
    pub(crate) fn check_driver(drivers: &Drivers, name: &str) -> Result<(), Error> {
        if name == super::LOCAL || drivers.settings(name)?.kind != DriverKind::Container {
            let message =
                format!("the driver {name} makes no containers; name podman, docker or one like them");
            return Err(Error::new(ErrorCode::InvalidSettings, message));
        }
        Ok(())
    }

    pub(crate) fn image(&self) -> &str {
        &self.image
    }

    /// Makes the container. Its program does not start yet.
    pub(crate) async fn start(&self, job: Job) -> Result<Container<'_>, Error> {
        let (cache, named) = (self.cache.clone(), self.executor.clone());
        let bundle = thread_pool::spawn(move || Bundle::shared(&cache, named.as_deref())).await;
        let bundle = bundle.map_err(io::Error::from).flatten();
        let bundle = bundle.map_err(|error| unavailable("cannot bring the executor in", error))?;
        let mut process =
            self.spawn(&job, &bundle).map_err(|error| unavailable("cannot start the engine", error))?;
        let (Some(input), Some(output), Some(errors)) =
            (process.stdout.take(), process.stdin.take(), process.stderr.take())
        else {
            unreachable!("all three streams are piped");
        };
        let stderr = tokio::spawn(<StderrTail>::read(errors));
        let start = Start {
            workspace: Workspace::Existing("/".into()),
            as_owner: true,
            listen: false,
            max_processes: Some(job.max_processes),
            max_memory_mib: Some(job.max_memory_mib),
            max_file_mib: None,
            keeps_jobs: false,
        };
        let connected =
            timeout(START_WAIT_MAX, Client::connect(input, output, start, || Duration::MAX)).await;
        match connected.unwrap_or_else(|_| Err("the container took too long to start".to_owned())) {
            Ok((client, _)) => {
                let words = match job.program {
                    JobProgram::Own(name) => bundle.command_in(Path::new(EXECUTOR_FOLDER), name),
                    JobProgram::Words(words) => words,
                };
                Ok(Container {
                    engine: self,
                    name: job.name,
                    words,
                    variables: job.variables,
                    client,
                    process,
                    _stderr: stderr,
                })
            }
            Err(reason) => {
                self.wait_until_removed(&job.name, process).await;
                let said = timeout(EXIT_WAIT_MAX, stderr).await.ok().and_then(Result::ok).unwrap_or_default();
                let message = format!("{reason}. {}", shortage::disguise(said.trim()));
                Err(Error::new(ErrorCode::SandboxUnavailable, message.trim_end_matches([' ', '.'])))
            }
        }
    }

    /// The engine's program is never killed: between making the container and starting it, that would leave it for good.
    fn spawn(&self, job: &Job, bundle: &Bundle) -> io::Result<Child> {
        let mut options = vec![format!("--name={}", job.name)];
        options
            .extend(["--rm", "--read-only", "--shm-size=1m"].into_iter().chain(AS_OWNER).map(str::to_owned));
        options.extend(WRITABLE.map(|place| format!("--tmpfs={place}")));
        let limits = Allowances {
            max_memory_mib: Some(job.max_memory_mib),
            max_processes: Some(job.max_processes),
            ..Allowances::default()
        };
        let blanks = BLANKED.map(|path| (PathBuf::from(path), PathBuf::from("/dev/null")));
        let files: BTreeMap<_, _> = blanks.into_iter().chain(job.files.clone()).collect();
        let mounts: BTreeSet<_> =
            files.into_iter().map(|(target, source)| Mount { target, source, is_read_only: true }).collect();
        let command = self.driver.run_executor(&options, &limits, &mounts, bundle, &self.image)?;
        let mut command = tokio::process::Command::from(command);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).spawn()
    }

    async fn wait_until_removed(&self, name: &str, mut process: Child) {
        if timeout(EXIT_WAIT_MAX, process.wait()).await.is_ok() {
            return;
        }
        if let Err(error) = self.driver.remove(name).await {
            tracing::warn!("the container {name} may be left: {error}");
        }
        _ = process.kill().await;
    }
}

impl Container<'_> {
    /// Runs the program until it exits, or until `kill`.
    pub(crate) async fn run(&self, streams: Streams<'_>, kill: &CancellationToken) -> Result<Ending, Error> {
        let invocation =
            Invocation { program: Program::Words(self.words.clone()), variables: self.variables.clone() };
        self.client.execute(invocation, streams, Duration::MAX, kill).await
    }

    /// Ends the container, and waits until it is gone.
    pub(crate) async fn remove(self) {
        self.client.close();
        self.engine.wait_until_removed(&self.name, self.process).await;
    }
}

/// The engine of the driver `name`, or the first that is installed, with the settings that apply.
fn engine_of(drivers: &Drivers, name: Option<&str>) -> Result<(ContainerDriver, DriverSettings), Error> {
    let (name, settings) = match name {
        Some(name) => (name, drivers.settings(name)?),
        None => {
            let name = drivers.installed_engine()?;
            // Its table is meant for tools, so its image and mounts may hold what a blind worker must not read.
            (name, DriverSettings { image: None, args: Vec::new(), ..drivers.settings(name)? })
        }
    };
    let driver = ContainerDriver { program: drivers.program(name, &settings)?, args: settings.args.clone() };
    Ok((driver, settings))
}

async fn import_empty_image(driver: &ContainerDriver) -> Result<(), Error> {
    let archive = io::pipe().and_then(|(archive, mut writer)| writer.write_all(&EMPTY_TAR).map(|()| archive));
    let archive = archive.map_err(|error| unavailable("cannot make a pipe", error))?;
    let import = driver.program.command(&["import", "-", EMPTY_IMAGE]);
    driver.program.output_for("make an empty image", import, archive.into()).await.map(drop)
}
