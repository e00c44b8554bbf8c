//! Linux's own sandbox, with no daemon and no root. This file is the host's side of it.
//!
//! Each session of a sandbox has one supervisor process. It confines itself once, so a command is a plain spawn
//! from it, and it kills everything beneath it as soon as its socket to the host closes, or the host's
//! lease runs out.

mod cgroup;
mod explain;
mod grants;
mod kept_jobs;
mod memory;
mod passwd;
mod protocol;
mod resource_limits;
mod sessions;
mod setup;
mod supervisor;
mod view;
mod watchdog;

use std::{
    io,
    net::{Ipv4Addr, TcpListener},
    os::{
        fd::{AsFd, OwnedFd},
        unix::net::UnixDatagram,
    },
    process::{Command, Stdio},
    sync::Arc,
};

use async_trait::async_trait;
use tokio::{
    io::{AsyncWriteExt, Interest},
    net::UnixStream,
    process::Child,
    sync::{Mutex, OnceCell},
};
use tokio_util::sync::CancellationToken;
use turnhost_contracts::{Error, SandboxLevel};
use turnhost_executor::{Ending, Exit, Files};

pub(super) use self::sessions::{is_in_use, stop_all};
use self::{
    cgroup::Cgroup,
    protocol::{Plan, Ready, Request},
    resource_limits::ResourceLimits,
    sessions::{DEATH_WAIT_MAX, Registration},
    view::ConfinedView,
};
use super::{
    Listener, Location, Spec,
    baseline::{CommandVariables, overlay},
    errors::{level_unavailable, stopped, unavailable, unconfirmed},
    probe_cache,
    reach::Allowed,
    short_tmp::TmpLink,
    spawner::{Descriptors, Spawner},
    spec::blocking,
};
use crate::confine::{helper, layout::Layout};

pub(super) fn spawner(spec: Arc<Spec>) -> Box<dyn Spawner> {
    Box::new(Supervised { spec, supervisor: OnceCell::new() })
}

pub(super) fn files(spec: Arc<Spec>) -> Arc<Files> {
    match spec.level {
        SandboxLevel::None => Files::new(spec.workspace.clone(), Allowed(spec)),
        _ => Files::new(spec.workspace.clone(), ConfinedView::new(spec)),
    }
}

struct Supervised {
    spec: Arc<Spec>,
    /// Holds `None` if the sandbox was stopped before it started.
    supervisor: OnceCell<Option<SupervisorHandle>>,
}

/// The host's side of a running supervisor.
struct SupervisorHandle {
    control: UnixStream,
    process: Mutex<Child>,
    variables: CommandVariables,
    layout: Layout,
    /// Held until the session stops.
    tmp_link: Mutex<Option<TmpLink>>,
    /// Inside a place that keeps no copy there is none: stopping the sandbox destroys the place.
    _registration: Option<Registration>,
    _cgroup: Option<Cgroup>,
}

impl Supervised {
    fn running(&self) -> Option<&SupervisorHandle> {
        self.supervisor.get()?.as_ref()
    }
}

#[async_trait]
impl Spawner for Supervised {
    async fn start(&self) -> Result<(), Error> {
        let start = || async {
            let command = setup::SUPERVISOR.command()?;
            let started = SupervisorHandle::start(command, &self.spec).await;
            if let (Err(_), Some(cache)) = (&started, &self.spec.cache) {
                probe_cache::set_full_works(cache, false);
            }
            started.map(Some).map_err(|error| match error.to_string().as_str() {
                helper::SECOND_THREAD => unavailable("the sandbox cannot start", error),
                cause => level_unavailable(self.spec.level, cause),
            })
        };
        self.supervisor.get_or_try_init(start).await.map(drop)
    }

    async fn execute(
        &self,
        argv: &[String],
        variables: &CommandVariables,
        streams: &Descriptors,
        kill: &CancellationToken,
    ) -> Result<Ending, Error> {
        let ending = self.running().ok_or_else(stopped)?.execute(argv, variables, streams, kill).await;
        ending.map_err(|error| match error.kind() {
            io::ErrorKind::UnexpectedEof | io::ErrorKind::BrokenPipe | io::ErrorKind::ConnectionReset => {
                stopped()
            }
            _ => unavailable("cannot pass the command to the sandbox", error),
        })
    }

    fn explain(&self, output: &str) -> Option<String> {
        explain::explain(&self.spec, &self.running()?.layout, output)
    }

    async fn stop(&self) -> Result<(), Error> {
        let Some(supervisor) = self.supervisor.get_or_init(|| async { None }).await else { return Ok(()) };
        _ = rustix::net::shutdown(&supervisor.control, rustix::net::Shutdown::Write);
        let ended = async {
            // The supervisor exits with success only once it has no descendant left.
            supervisor.keeps_jobs().await
                || supervisor.process.lock().await.wait().await.is_ok_and(|status| status.success())
        };
        let confirmed = tokio::time::timeout(DEATH_WAIT_MAX, ended).await == Ok(true);
        *supervisor.tmp_link.lock().await = None;
        tracing::debug!(confirmed, folder = %self.spec.private.display(), "stopped a sandbox");
        if confirmed { Ok(()) } else { Err(unconfirmed()) }
    }
}

impl SupervisorHandle {
    async fn start(command: Command, spec: &Arc<Spec>) -> io::Result<Self> {
        if let Location::Inside(variables) = &spec.location {
            let (supervisor, listener) = Self::confine(command, spec).await?;
            let mut variables = variables.clone();
            variables.extend(spec.variables_in_place(Default::default(), listener.map(Listener::Socket)));
            return Ok(Self { variables, ..supervisor });
        }
        let tmp_link =
            blocking(spec, |spec| spec.make_private_folders().map(|()| TmpLink::new(spec))).await?;
        // Git is asked for its settings while the supervisor confines itself, so neither waits for the other.
        let (baseline, confined) = tokio::join!(blocking(spec, Spec::baseline), Self::confine(command, spec));
        let (mut supervisor, listener) = confined?;
        supervisor.tmp_link = tmp_link.into();
        supervisor.variables = spec.variables(baseline?, listener);
        tracing::debug!(level = %spec.level, folder = %spec.private.display(), "started a sandbox");
        Ok(supervisor)
    }

    /// Starts the process and waits until it is confined. Also returns the proxy's listener.
    async fn confine(command: Command, spec: &Arc<Spec>) -> io::Result<(Self, Option<TcpListener>)> {
        let (mut supervisor, plan) = blocking(spec, |spec| Self::spawn(command, spec)).await?;
        let control = &mut supervisor.control;
        control.write_all(&plan).await?;
        let timer: Vec<_> = spec.deadline.iter().map(|deadline| deadline.descriptor()).collect();
        control.async_io(Interest::WRITABLE, || protocol::send_descriptors(&*control, &timer)).await?;
        let mut passed =
            control.async_io(Interest::READABLE, || protocol::receive_descriptors(&*control)).await?;
        protocol::read_async::<Ready>(control).await?.map_err(io::Error::other)?;
        let listener = match spec.level {
            SandboxLevel::None if spec.egress.is_some() => Some(TcpListener::bind((Ipv4Addr::LOCALHOST, 0))?),
            // The kernel silently drops a descriptor for which the receiver has no room.
            _ if spec.egress.is_some() => Some(passed.pop().ok_or(rustix::io::Errno::MFILE)?.into()),
            _ => None,
        };
        Ok((supervisor, listener))
    }

    /// Starts the process, and returns it with the encoded plan that it waits for. This blocks.
    fn spawn(mut command: Command, spec: &Spec) -> io::Result<(Self, Vec<u8>)> {
        let (control, theirs) = socket_pair()?;
        let (registration, stop_requests) = match spec.location {
            // It has no private folder. Nothing can make this socket readable.
            Location::Inside(_) if spec.private.parent().is_none() => {
                (None, OwnedFd::from(UnixDatagram::unbound()?))
            }
            _ => Registration::new(&spec.private, spec.shared_machine.is_some())
                .map(|(registration, fifo)| (Some(registration), fifo.into()))?,
        };
        let limits = ResourceLimits::new(spec);
        // In a place, the engine has set the limit. On a shared machine, jobs would outlive the cgroup.
        let is_own = !matches!(spec.location, Location::Inside(_)) && spec.shared_machine.is_none();
        let cgroup = limits.memory_mib.filter(|_| is_own).and_then(Cgroup::new);
        command.stdin(theirs).stdout(stop_requests).stderr(Stdio::null());
        let process = tokio::process::Command::from(command).spawn()?;
        let plan = Plan {
            level: spec.level,
            workspace: spec.workspace.clone(),
            scratch: registration.as_ref().map(|own| own.folder().to_owned()).unwrap_or_default(),
            layout: grants::layout(spec)?,
            limits,
            cgroup: cgroup.as_ref().map(|cgroup| cgroup.folder().to_owned()),
            listen: spec.egress.is_some(),
            keeps_jobs: spec.keeps_jobs,
            host: std::process::id(),
        };
        let encoded = protocol::encode(&plan)?;
        let supervisor = Self {
            control,
            process: process.into(),
            variables: CommandVariables::new(),
            layout: plan.layout,
            tmp_link: Mutex::default(),
            _registration: registration,
            _cgroup: cgroup,
        };
        Ok((supervisor, encoded))
    }

    /// Waits until it has gone, or has said that only background jobs are left and that it stays with them.
    async fn keeps_jobs(&self) -> bool {
        let receive = || Ok(rustix::io::read(&self.control, &mut [0])?);
        matches!(self.control.async_io(Interest::READABLE, receive).await, Ok(1))
    }

    async fn execute(
        &self,
        argv: &[String],
        variables: &CommandVariables,
        streams: &Descriptors,
        kill: &CancellationToken,
    ) -> io::Result<Ending> {
        let (mut channel, theirs) = socket_pair()?;
        let mut passed = vec![theirs.as_fd(), streams.stdout.as_fd(), streams.stderr().as_fd()];
        passed.extend(streams.stdin.as_ref().map(AsFd::as_fd));
        self.control
            .async_io(Interest::WRITABLE, || protocol::send_descriptors(&self.control, &passed))
            .await?;
        drop(theirs);
        let mut request = Request { argv: argv.to_vec(), variables: self.variables.clone() };
        overlay(&mut request.variables, variables.clone());
        channel.write_all(&protocol::encode(&request)?).await?;
        let (mut endings, mut kill_switch) = channel.split();
        let kill_unconfirmed = async {
            kill.cancelled().await;
            _ = kill_switch.shutdown().await;
            tokio::time::sleep(DEATH_WAIT_MAX).await;
        };
        tokio::select! {
            // The command may have run, so the error must not look like a shortage.
            ending = protocol::read_async(&mut endings) => ending.map_err(|error| error.kind().into()),
            () = kill_unconfirmed => Ok(Exit::Killed { confirmed: false }.into()),
        }
    }
}

/// The host's end, and a blocking end for the supervisor.
fn socket_pair() -> io::Result<(UnixStream, OwnedFd)> {
    let (ours, theirs) = std::os::unix::net::UnixStream::pair()?;
    ours.set_nonblocking(true)?;
    Ok((UnixStream::from_std(ours)?, theirs.into()))
}
