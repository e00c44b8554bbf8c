//! The processes of a stdio server. Where it can, a keeper ends them, even if the host dies.

use std::{
    env,
    io::{self, PipeWriter},
    path::Path,
    process::Stdio,
    time::Duration,
};

use tokio::{
    io::AsyncReadExt,
    process::{Child, ChildStderr, ChildStdin, ChildStdout, Command},
    sync::watch,
    time::timeout,
};

#[cfg(target_os = "linux")]
use super::keeper;
use super::settings::{McpSettings, WORKSPACE, basic_variables, proxy_variables};
use crate::{
    process::{
        ProcessGroup, StderrTail,
        search::{self, PATH_DEFAULT},
    },
    secret::{Mask, Variables},
};

/// For a server to exit by itself once its input has closed.
const EXIT_TIMEOUT: Duration = Duration::from_millis(500);
const KILL_TIMEOUT: Duration = Duration::from_secs(10);
const STDERR_TIMEOUT: Duration = Duration::from_secs(2);

pub(super) struct ServerProcess {
    /// The keeper, or else the server itself.
    child: Child,
    /// Closing this, as the host's death also does, has the keeper end everything.
    kill_pipe: Option<PipeWriter>,
    /// What is killed if there is no keeper.
    group: Option<ProcessGroup>,
    pub(super) stderr: ServerStderr,
}

impl ServerProcess {
    pub(super) fn spawn(
        program: &str,
        settings: &McpSettings,
        variables: &Variables,
        workspace: &Path,
        mask: &Mask,
    ) -> io::Result<(Self, (ChildStdout, ChildStdin))> {
        let fill = |text: &str| text.replace(WORKSPACE, &workspace.to_string_lossy());
        // Launchers such as npx and uvx obey files in their working folder, which the agent could have written.
        let folder = settings.cwd.as_deref().map_or("/".to_owned(), fill);
        if !Path::new(&folder).is_dir() {
            return Err(io::Error::other(format!("its cwd, {folder}, is not a folder")));
        }
        let inherited =
            basic_variables().chain(proxy_variables()).chain(settings.env_from.iter().map(String::as_str));
        let mut server = std::process::Command::new(program);
        server
            .args(settings.args.iter().map(|argument| fill(&argument.0)))
            .env_clear()
            .envs(inherited.filter_map(|name| Some((name, variables.get(name)?))))
            .env("PATH", variables.get("PATH").unwrap_or(PATH_DEFAULT))
            .envs(settings.env.iter().map(|(name, value)| (name, fill(&value.0))));
        #[cfg(target_os = "linux")]
        let (keeper, kill_pipe) = keeper::wrap(&server)?.unzip();
        #[cfg(not(target_os = "linux"))]
        let (keeper, kill_pipe) = (None, None);

        let mut child = Command::from(keeper.unwrap_or(server))
            .current_dir(folder)
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()?;
        let group = if kill_pipe.is_none() { ProcessGroup::led_by(&child) } else { None };
        let (Some(stdin), Some(stdout), Some(stderr)) =
            (child.stdin.take(), child.stdout.take(), child.stderr.take())
        else {
            unreachable!("all three streams are piped");
        };
        Ok((Self { child, kill_pipe, group, stderr: ServerStderr::follow(stderr, mask) }, (stdout, stdin)))
    }

    /// Call this once the server's input has closed.
    pub(super) async fn stop(mut self) {
        _ = timeout(EXIT_TIMEOUT, self.child.wait()).await;
        drop(self.kill_pipe);
        drop(self.group);
        if timeout(KILL_TIMEOUT, self.child.wait()).await.is_err() {
            tracing::warn!(process = self.child.id(), "an MCP server's processes have not ended");
        }
    }
}

/// The host's `PATH`, without folders that the agent can write to, such as an activated virtual environment.
pub(super) fn search_path(variables: &Variables, workspace: &Path) -> String {
    let workspace = workspace.canonicalize().unwrap_or_else(|_| workspace.to_owned());
    let passes_through = |part: &Path| part.canonicalize().is_ok_and(|real| real.starts_with(&workspace));
    let folders = search::folders(variables.get("PATH").unwrap_or(PATH_DEFAULT).as_ref());
    let safe = folders.filter(|folder| !folder.ancestors().any(passes_through));
    let joined = env::join_paths(safe).ok().and_then(|path| path.into_string().ok());
    joined.filter(|path| !path.is_empty()).unwrap_or_else(|| PATH_DEFAULT.into())
}

/// The end of what a server has written to stderr, masked.
#[derive(Clone)]
pub(super) struct ServerStderr(watch::Receiver<StderrTail>);

impl ServerStderr {
    fn follow(mut stderr: ChildStderr, mask: &Mask) -> Self {
        let (tail, receiver) = watch::channel(StderrTail::default());
        let mut mask = mask.stream();
        tokio::spawn(async move {
            let keep = |bytes: &[u8]| tail.send_modify(|tail| tail.push(bytes));
            let mut chunk = vec![0; 2048];
            while let Ok(count @ 1..) = stderr.read(&mut chunk).await {
                keep(&mask.push(&chunk[..count]));
            }
            keep(&mask.finish());
        });
        Self(receiver)
    }

    /// A sentence that quotes the stderr of a server that has ended, if it wrote any.
    pub(super) async fn quote(mut self) -> String {
        _ = timeout(STDERR_TIMEOUT, async { while self.0.changed().await.is_ok() {} }).await;
        match self.0.borrow().text().trim() {
            "" => String::new(),
            tail => format!(" Its stderr ends:\n{tail}"),
        }
    }
}
