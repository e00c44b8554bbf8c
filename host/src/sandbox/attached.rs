//! A session in a place, through an executor that a driver attaches.
//!
//! The first use attaches. If the pipe breaks, what was in flight is lost, and the next use attaches again.

use std::{fs::DirBuilder, io, mem, os::unix::fs::DirBuilderExt, process::Stdio, sync::Arc, time::Duration};

use async_trait::async_trait;
use tokio::{
    process::Child,
    sync::Mutex,
    task::JoinSet,
    time::{sleep, timeout},
};
use tokio_util::sync::CancellationToken;
use turnhost_contracts::{Error, ErrorCode, SandboxLevel};
use turnhost_executor::{
    Client, CopyInfo, Ending, Exit, FileError, FileReply, FileRequest, Invocation, Session, Start, Streams,
    Workspace,
};

use super::{
    Listener, Spec,
    baseline::CommandVariables,
    copy::{self, Allowance, CopiedWorkspace},
    drivers::{AttachRequest, Attacher, Bundle, Place, tidy_stderr},
    errors::{NO_NETWORK, seems_offline, stopped, unavailable},
    git_settings::{self, GitSettings},
    occupancy::{AttachLock, SessionLock},
    spec::blocking,
};
use crate::{
    paths,
    process::{StderrTail, shortage},
};

/// Until the executor answers, for which a machine may have to boot. The copy in has a bound of its own.
const ATTACH_WAIT_MAX: Duration = Duration::from_secs(600);
/// For the driver's program to end, once its pipe is closed.
const EXIT_WAIT_MAX: Duration = Duration::from_secs(10);
/// An engine may still be clearing up after the executor that was lost.
const REATTACH_PAUSES: [Duration; 2] = [Duration::from_millis(250), Duration::from_secs(1)];

pub(super) struct AttachedSession {
    spec: Arc<Spec>,
    place: Place,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    attachment: Option<Attachment>,
    /// Whether something of this session's may be running in the place.
    has_touched_place: bool,
    is_stopped: bool,
}

struct Attachment {
    executor: Arc<Executor>,
    process: Child,
    ends_place: bool,
    /// Set if the workspace is copied, and this session keeps the copy in step.
    copy: Option<CopyInfo>,
    /// Reads the program's stderr, until this is dropped.
    _stderr: JoinSet<String>,
    _session_lock: SessionLock,
}

struct Executor {
    client: Client,
    /// All layers above the image's own.
    variables: CommandVariables,
}

impl AttachedSession {
    pub(super) fn new(spec: Arc<Spec>, place: Place) -> Self {
        Self { spec, place, state: Mutex::default() }
    }

    async fn executor(&self) -> Result<Arc<Executor>, Error> {
        let mut state = self.state.lock().await;
        if state.is_stopped {
            return Err(stopped());
        }
        self.ensure_attached(&mut state).await
    }

    async fn ensure_attached(&self, state: &mut State) -> Result<Arc<Executor>, Error> {
        let mut pauses = [].iter();
        if let Some(lost) = state.attachment.take_if(|attachment| attachment.executor.client.is_lost()) {
            // An executor that keeps a copy also ends the commands that an earlier one has left.
            if let Err(error) = self.detach(Some(lost)).await
                && !self.place.record.is_copied
            {
                self.spec.warn(format!(
                    "the sandbox was lost, and its driver cannot confirm that its commands have ended: {error}"
                ));
            }
            pauses = REATTACH_PAUSES.iter();
        }
        loop {
            if let Some(attachment) = &state.attachment {
                return Ok(attachment.executor.clone());
            }
            state.has_touched_place = true;
            let connected = timeout(ATTACH_WAIT_MAX, self.connect()).await;
            let attached = match connected.map_err(|_| self.cannot_attach("it took too long"))? {
                Ok((attachment, _attach_lock)) => self.copy_in(attachment).await,
                Err(error) => Err(error),
            };
            match attached {
                Ok(attachment) => state.attachment = Some(attachment),
                Err(error) => sleep(*pauses.next().ok_or(error)?).await,
            }
        }
    }

    /// Starts an executor. The caller keeps the attach lock until the workspace has been copied in.
    async fn connect(&self) -> Result<(Attachment, AttachLock), Error> {
        let Self { spec, place, .. } = self;
        let failed = |error: io::Error| self.cannot_attach(&error.to_string());
        let driver = place.driver()?;
        DirBuilder::new().recursive(true).mode(0o700).create(spec.git_folder()).map_err(failed)?;
        let attach_lock = AttachLock::wait(&spec.private).await.map_err(failed)?;
        let is_alone = !attach_lock.is_occupied();
        let session_lock = SessionLock::new(&spec.private).map_err(failed)?;

        let (is_mounted, is_remote) = (place.record.mounts_workspace(), place.record.kind.is_remote());
        let (cache, named) =
            (place.drivers.cache.clone(), place.drivers.settings(&place.record.driver)?.executor);
        let prepare = move |spec: &Spec| {
            let bundle = match is_remote {
                true => Bundle::shared(&cache, named.as_deref())?,
                false => Bundle::prepare(&paths::real(&spec.private), &cache, named.as_deref())?,
            };
            let has_users_git = is_mounted && spec.preexisting;
            Ok((bundle, if has_users_git { git_settings::copy(spec)? } else { GitSettings::default() }))
        };
        let (bundle, git) = blocking(spec, prepare).await.map_err(failed)?;
        let Attacher { command, ends_place, own_folder } =
            driver.attach(&AttachRequest { spec, place, bundle: &bundle, is_alone }).await?;

        let mut command = tokio::process::Command::from(command);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
        let mut process = command.spawn().map_err(failed)?;
        let (Some(input), Some(output), Some(errors)) =
            (process.stdout.take(), process.stdin.take(), process.stderr.take())
        else {
            return Err(self.cannot_attach("its program has no pipe"));
        };
        let mut stderr = JoinSet::new();
        stderr.spawn(async move { tidy_stderr(&<StderrTail>::read(errors).await) });
        let is_copied = own_folder.is_some();
        let start = Start {
            workspace: match own_folder {
                // An executor that is alone kills what earlier sessions left. A session that only reads must not,
                // since it cannot see another host's sessions.
                Some(folder) => Workspace::Copy {
                    folder,
                    level: place.record.executor_level,
                    is_alone: is_alone && !spec.is_read_only,
                },
                None => Workspace::Existing(place.record.workdir.as_ref().unwrap_or(&spec.workspace).clone()),
            },
            as_owner: is_mounted,
            listen: spec.egress.is_some(),
            max_processes: spec.allowances.max_processes,
            max_memory_mib: spec.allowances.max_memory_mib,
            max_file_mib: spec.allowances.max_file_mib,
            keeps_jobs: spec.keeps_jobs,
        };
        let deadline = spec.deadline.clone();
        let lease_left = move || deadline.as_ref().map_or(Duration::MAX, |deadline| deadline.left());
        let (client, ready) = match Client::connect(input, output, start, lease_left).await {
            Ok(connected) => connected,
            Err(reason) => {
                let said = timeout(EXIT_WAIT_MAX, stderr.join_next()).await.ok().flatten();
                let said = said.and_then(Result::ok).unwrap_or_default();
                return Err(
                    self.cannot_attach(format!("{reason}. {}", said.trim()).trim_end_matches([' ', '.']))
                );
            }
        };
        if ready.copy.is_some() != is_copied {
            return Err(self.cannot_attach("the executor has set up another kind of workspace"));
        }
        let copy = ready.copy.filter(|info| !(spec.is_read_only && self.copied(&client, info).was_sent()));
        let listener = ready.port.map(|port| Listener::Relayed { port, accept: Box::new(client.accept()) });
        let executor = Arc::new(Executor { client, variables: spec.variables_in_place(git, listener) });
        tracing::debug!(place = %place.name(), ends_place, "attached an executor");
        Ok((
            Attachment { executor, process, ends_place, copy, _stderr: stderr, _session_lock: session_lock },
            attach_lock,
        ))
    }

    async fn copy_in(&self, attachment: Attachment) -> Result<Attachment, Error> {
        if let Some(info) = &attachment.copy {
            let copied = self.copied(&attachment.executor.client, info);
            let mut sent = copied.send().await;
            if let (Ok(()), Some(snapshots)) = (&sent, &self.place.snapshots) {
                sent = copied.recover(&**snapshots).await;
            }
            sent.map_err(|error| self.cannot_attach(&format!("the workspace cannot be copied in: {error}")))?;
        }
        Ok(attachment)
    }

    /// Ends what this session runs, confirms that, and brings a copy's changes back. The last session to leave also
    /// halts the place.
    async fn detach(&self, attachment: Option<Attachment>) -> Result<(), Error> {
        let private = &self.spec.private;
        let client = attachment.as_ref().map(|attachment| &attachment.executor.client);
        let info = attachment.as_ref().and_then(|attachment| attachment.copy.as_ref());
        let live = client.filter(|client| !client.is_lost());
        let copied = live.zip(info).map(|(client, info)| self.copied(client, info));
        let stop = async || match client {
            Some(client) => client.stop().await,
            None => Ok(()),
        };
        // With a copy the stop comes later: git must first bundle the commits, with the lock held.
        let mut confirmed = if copied.is_none() { stop().await } else { Ok(()) };
        let attach_lock =
            match timeout(ATTACH_WAIT_MAX, AttachLock::wait(private)).await.map_err(io::Error::from) {
                // The sandbox has been removed, with its place.
                Ok(Err(error)) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
                waited => waited
                    .flatten()
                    .map_err(|error| unavailable("cannot lock the sandbox's folder", error))?,
            };
        let mut has_fetched = false;
        if let Some(copied) = copied {
            let mut allowance = Allowance::new(&self.spec);
            let commits = copied.fetch_commits(&mut allowance).await;
            confirmed = stop().await;
            match copied.fetch(allowance).await.and(commits) {
                Ok(()) => has_fetched = true,
                Err(error) => confirmed = Err(self.not_copied_back(error)),
            }
        }
        if let Some(client) = client {
            client.close();
        }
        let mut program = None;
        if let Some(Attachment {
            process, ends_place, _stderr: stderr, _session_lock: session_lock, ..
        }) = attachment
        {
            drop(session_lock);
            program = Some((process, ends_place, stderr));
        }
        if attach_lock.is_occupied() {
            return confirmed;
        }
        if has_fetched {
            copy::clear_pending(private);
        }
        if let Some((mut process, ends_place, _stderr)) = program {
            let exited = timeout(EXIT_WAIT_MAX, process.wait()).await;
            if ends_place && confirmed.is_ok() && matches!(exited, Ok(Ok(status)) if status.success()) {
                return Ok(());
            }
        }
        if self.place.driver()?.halt(&self.place.name()).await? { Ok(()) } else { confirmed }
    }

    async fn try_stop(&self, state: &mut State) -> Result<(), Error> {
        // A crash or a broken pipe may have left changes in the place, and only an executor can hand them over.
        let mut reached = Ok(());
        if !self.spec.is_read_only && copy::is_pending(&self.spec.private) {
            reached =
                self.ensure_attached(state).await.map(drop).map_err(|error| self.not_copied_back(error));
        }
        if !mem::take(&mut state.has_touched_place) {
            return reached;
        }
        reached.and(self.detach(state.attachment.take()).await)
    }

    fn copied<'a>(&'a self, client: &'a Client, info: &'a CopyInfo) -> CopiedWorkspace<'a> {
        CopiedWorkspace { spec: &self.spec, client, info, rescue_folder: &self.place.rescue_folder }
    }

    fn not_copied_back(&self, cause: impl std::fmt::Display) -> Error {
        let message = format!(
            "some of the workspace's changes were not copied back: {cause}. They stay in the sandbox, which is kept \
             until a later use or stop gets them. To give them up, delete {} and stop it, which still needs its \
             driver to be in reach",
            copy::pending_marker(&self.spec.private).display()
        );
        Error::new(ErrorCode::SandboxUnavailable, message)
    }

    fn cannot_attach(&self, cause: &str) -> Error {
        let Place { record, sandbox, .. } = &self.place;
        let message = format!("the driver {} cannot attach to sandbox {sandbox}: {cause}", record.driver);
        Error::new(ErrorCode::SandboxUnavailable, message)
    }
}

#[async_trait]
impl Session for AttachedSession {
    async fn start(&self) -> Result<(), Error> {
        shortage::retry("a sandbox", || self.executor()).await.map(drop)
    }

    async fn execute(
        &self,
        invocation: &Invocation,
        streams: Streams<'_>,
        timeout: Duration,
        kill: &CancellationToken,
    ) -> Result<Ending, Error> {
        let attached = shortage::retry("a sandbox", || self.executor());
        let Some(executor) = kill.run_until_cancelled(attached).await.transpose()? else {
            return Ok(Exit::Killed { confirmed: true }.into());
        };
        let mut variables = executor.variables.clone();
        variables.extend(invocation.variables.clone());
        let invocation = Invocation { program: invocation.program.clone(), variables };
        executor.client.execute(invocation, streams, timeout, kill).await
    }

    async fn file(&self, request: FileRequest, content: Vec<u8>) -> Result<(FileReply, Vec<u8>), FileError> {
        let executor = self.executor().await.map_err(|error| FileError::Failed(error.message))?;
        executor.client.file(request, content).await
    }

    fn explain(&self, output: &str) -> Option<String> {
        let has_no_network = !matches!(self.spec.level, SandboxLevel::None | SandboxLevel::External);
        (has_no_network && seems_offline(&output.to_lowercase())).then(|| NO_NETWORK.to_owned())
    }

    async fn stop(&self) -> Result<(), Error> {
        let mut state = self.state.lock().await;
        if mem::replace(&mut state.is_stopped, true) {
            return Ok(());
        }
        let executor = state.attachment.as_ref().map(|attachment| attachment.executor.clone());
        let live = executor.filter(|executor| !executor.client.is_lost());
        let left = self.try_stop(&mut state).await;
        // The pipe may have broken during the copy back.
        if live.is_some_and(|executor| executor.client.has_failed()) && copy::is_pending(&self.spec.private) {
            return self.try_stop(&mut state).await;
        }
        left
    }
}
