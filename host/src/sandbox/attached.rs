//! A session in a place, through an executor that a driver attaches.
//!
//! The first use attaches. If the pipe breaks, what was in flight is lost, and the next use attaches again.

use std::{fs::DirBuilder, io, mem, os::unix::fs::DirBuilderExt, process::Stdio, sync::Arc, time::Duration};

use async_trait::async_trait;
use tokio::{
    process::{Child, ChildStderr},
    sync::Mutex,
    time::timeout,
};
use tokio_util::sync::CancellationToken;
use turnhost_contracts::{Error, ErrorCode};
use turnhost_executor::{
    Access, Client, Ending, Exit, FileError, FileReply, FileRequest, Invocation, Session, Start, Streams,
};

use super::{
    Listener, Spec,
    baseline::CommandVariables,
    copy,
    drivers::{AttachRequest, Attacher, Bundle, DriverKind, Place},
    errors::{NO_NETWORK, seems_offline, stopped, unavailable},
    git_settings::{self, GitSettings},
    occupancy::{Occupant, Turnstile, is_occupied},
    spec::blocking,
};
use crate::{
    paths,
    process::{StderrTail, shortage},
};

/// A machine may have to boot.
const ATTACH_WAIT_MAX: Duration = Duration::from_secs(600);
/// For the driver's program to end, once its pipe is closed.
const EXIT_WAIT_MAX: Duration = Duration::from_secs(10);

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
    _occupant: Occupant,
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
        match &state.attachment {
            _ if state.is_stopped => return Err(stopped()),
            Some(attachment) if !attachment.executor.client.is_lost() => {
                return Ok(attachment.executor.clone());
            }
            _ => {}
        }
        if let Some(lost) = state.attachment.take()
            && let Err(error) = self.detach(Some(lost)).await
        {
            tracing::warn!("attaching again, although an earlier command may still be running: {error}");
        }
        state.has_touched_place = true;
        let attached = timeout(ATTACH_WAIT_MAX, self.attach()).await;
        let attachment = attached.unwrap_or_else(|_| Err(self.cannot_attach("it took too long")))?;
        Ok(state.attachment.insert(attachment).executor.clone())
    }

    async fn attach(&self) -> Result<Attachment, Error> {
        let Self { spec, place, .. } = self;
        let failed = |error: io::Error| self.cannot_attach(&error.to_string());
        let driver = place.driver()?;
        DirBuilder::new().recursive(true).mode(0o700).create(spec.git_folder()).map_err(failed)?;
        let _turnstile = Turnstile::wait(&spec.private).await.map_err(failed)?;
        let is_alone = !is_occupied(&spec.private);
        let occupant = Occupant::new(&spec.private).map_err(failed)?;

        let is_mounted = place.record.kind == DriverKind::Container && place.record.workdir.is_none();
        let (cache, named) =
            (place.drivers.cache.clone(), place.drivers.settings(&place.record.driver)?.executor);
        let prepare = move |spec: &Spec| {
            let bundle = Bundle::prepare(&paths::real(&spec.private), &cache, named.as_deref())?;
            let has_users_git = is_mounted && spec.preexisting;
            Ok((bundle, if has_users_git { git_settings::copy(spec)? } else { GitSettings::default() }))
        };
        let (bundle, git) = blocking(spec, prepare).await.map_err(failed)?;
        let Attacher { command, ends_place, own_folder } =
            driver.attach(&AttachRequest { spec, place, bundle: &bundle, is_alone }).await?;

        let mut command = tokio::process::Command::from(command);
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
        let mut process = command.spawn().map_err(failed)?;
        let (Some(input), Some(output)) = (process.stdout.take(), process.stdin.take()) else {
            return Err(self.cannot_attach("its program has no pipe"));
        };
        let stderr = tokio::spawn(read_tail(process.stderr.take()));
        let start = Start {
            workspace: match &own_folder {
                Some(folder) => folder.join("workspace"),
                None => place.record.workdir.clone().unwrap_or_else(|| spec.workspace.clone()),
            },
            confine_in: own_folder.as_ref().map(|folder| folder.join("private")),
            as_owner: is_mounted,
            listen: spec.egress.is_some(),
            max_processes: spec.allowances.max_processes,
            max_memory_mib: spec.allowances.max_memory_mib,
            max_file_mib: spec.allowances.max_file_mib,
        };
        let deadline = spec.deadline.clone();
        let lease_left = move || deadline.as_ref().map_or(Duration::MAX, |deadline| deadline.left());
        let (client, ready) = match Client::connect(input, output, start, lease_left).await {
            Ok(connected) => connected,
            Err(reason) => {
                let said = timeout(EXIT_WAIT_MAX, stderr).await.ok().and_then(Result::ok).unwrap_or_default();
                return Err(
                    self.cannot_attach(format!("{reason}. {}", said.trim()).trim_end_matches([' ', '.']))
                );
            }
        };
        if self.is_copied() {
            let sent = copy::send(spec, &client).await;
            sent.map_err(|error| self.cannot_attach(&format!("the workspace cannot be copied in: {error}")))?;
        }
        if spec.egress.is_some() && ready.port.is_none() {
            tracing::warn!(
                "commands have no network, since the driver's machine has only the level `reduced`"
            );
        }
        if ends_place {
            self.warn_of_soft_limits(&client).await;
        }
        let listener = ready.port.map(|port| Listener::Relayed { port, accept: Box::new(client.accept()) });
        let executor = Arc::new(Executor { client, variables: spec.variables_in_place(git, listener) });
        tracing::debug!(place = %place.name(), ends_place, "attached an executor");
        Ok(Attachment { executor, process, ends_place, _occupant: occupant })
    }

    /// An engine may accept a limit that it cannot enforce, as rootless Podman does without cgroup v2.
    async fn warn_of_soft_limits(&self, client: &Client) {
        let allowances = &self.spec.allowances;
        let limits = [
            ("max_memory_mib", "memory.max", allowances.max_memory_mib.is_some()),
            ("max_processes", "pids.max", allowances.max_processes.is_some()),
        ];
        for (setting, file, _) in limits.into_iter().filter(|(.., is_set)| *is_set) {
            let path = format!("/sys/fs/cgroup/{file}");
            let read = FileRequest::Read { path, access: Access::Read, offset: 0, length: 1 };
            if !client
                .file(read, Vec::new())
                .await
                .is_ok_and(|(_, start)| start.iter().any(u8::is_ascii_digit))
            {
                tracing::warn!(
                    "the engine does not seem to enforce sandbox.{setting}, so only the executor's watchdog does"
                );
            }
        }
    }

    /// Ends what this session runs, and confirms that. The last session to leave also halts the place.
    async fn detach(&self, attachment: Option<Attachment>) -> Result<(), Error> {
        let mut confirmed = Ok(());
        let live = attachment.as_ref().map(|attachment| &attachment.executor.client);
        let copied = live.filter(|client| self.is_copied() && !client.is_lost());
        // Git cannot run once the session has stopped.
        if let Some(client) = copied
            && let Err(error) = copy::fetch_commits(&self.spec, client).await
        {
            tracing::warn!("the sandbox's commits did not come back: {error}");
        }
        if let Some(client) = live {
            confirmed = client.stop().await;
        }
        let private = &self.spec.private;
        let _turnstile =
            match timeout(ATTACH_WAIT_MAX, Turnstile::wait(private)).await.map_err(io::Error::from) {
                // The sandbox has been removed, with its place.
                Ok(Err(error)) if error.kind() == io::ErrorKind::NotFound => return Ok(()),
                waited => waited
                    .flatten()
                    .map_err(|error| unavailable("cannot lock the sandbox's folder", error))?,
            };
        let mut has_fetched = false;
        if let Some(client) = copied {
            match copy::fetch(&self.spec, client).await {
                Ok(()) => has_fetched = true,
                Err(error) => {
                    let message = format!(
                        "the workspace's changes were not copied back, and stay in the sandbox: {error}"
                    );
                    confirmed = Err(Error::new(ErrorCode::SandboxUnavailable, message));
                }
            }
        }
        if let Some(client) = live {
            client.close();
        }
        let program = attachment.map(|attachment| (attachment.process, attachment.ends_place));
        if is_occupied(private) {
            return confirmed;
        }
        if has_fetched {
            copy::clear_pending(private);
        }
        if let Some((mut process, ends_place)) = program {
            let exited = timeout(EXIT_WAIT_MAX, process.wait()).await;
            if ends_place && confirmed.is_ok() && matches!(exited, Ok(Ok(status)) if status.success()) {
                return Ok(());
            }
        }
        if self.place.driver()?.halt(&self.place.name()).await? { Ok(()) } else { confirmed }
    }

    fn is_copied(&self) -> bool {
        self.place.record.kind == DriverKind::Ssh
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
        let has_no_network = self.place.record.kind != DriverKind::Command;
        (has_no_network && seems_offline(&output.to_lowercase())).then(|| NO_NETWORK.to_owned())
    }

    async fn stop(&self) -> Result<(), Error> {
        // A crash or a broken pipe may have left changes in the place, and only an executor can hand them over.
        let mut reached = Ok(());
        if copy::is_pending(&self.spec.private) && !self.state.lock().await.is_stopped {
            reached = self.executor().await.map(drop);
        }
        let mut state = self.state.lock().await;
        state.is_stopped = true;
        if !mem::take(&mut state.has_touched_place) {
            return reached;
        }
        reached.and(self.detach(state.attachment.take()).await)
    }
}

async fn read_tail(stderr: Option<ChildStderr>) -> String {
    let Some(stderr) = stderr else { return String::new() };
    // The executor can write here too.
    shortage::disguise(&<StderrTail>::read(stderr).await)
}
