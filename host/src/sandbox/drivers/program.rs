//! Runs a driver's program: an engine's command line, ssh, or a driver of the operator's own.

use std::{
    ffi::OsString,
    os::unix::process::CommandExt,
    path::PathBuf,
    process::{Command, Stdio},
    time::Duration,
};

use tokio::io::{AsyncRead, AsyncReadExt};
use turnhost_contracts::{Error, ErrorCode};

use super::{DriverKind, DriverSettings, packaged};
use crate::{
    process::{StderrTail, shortage},
    secret::Variables,
};

const WAIT_MAX: Duration = Duration::from_secs(300);
const OUTPUT_BYTES_MAX: u64 = 16 * 1024 * 1024;

/// The variables that every driver's program gets. Others may hold a key, or a proxy's password that an engine
/// would pass on to the container.
const PASSED: [&str; 7] = ["PATH", "HOME", "USER", "LOGNAME", "LANG", "TMPDIR", "DBUS_SESSION_BUS_ADDRESS"];
const ENGINE_PREFIXES: [&str; 5] = ["DOCKER_", "CONTAINER_", "CONTAINERS_", "PODMAN_", "SSH_AUTH_SOCK"];
const KUBECTL_PREFIXES: [&str; 3] = ["KUBECONFIG", "KUBECTL_", "KUBERNETES_SERVICE_"];
/// For a program that calls a service, and passes nothing on to the place.
const FOR_SERVICES: [&str; 6] =
    ["HTTPS_PROXY", "https_proxy", "NO_PROXY", "no_proxy", "SSL_CERT_FILE", "SSL_CERT_DIR"];

impl DriverSettings {
    /// Whether the driver's program gets this variable.
    fn passes(&self, name: &str) -> bool {
        let has_prefix = |prefixes: &[&str]| prefixes.iter().any(|prefix| name.starts_with(prefix));
        let is_for_kind = match self.kind {
            DriverKind::Container | DriverKind::Ssh => has_prefix(&ENGINE_PREFIXES),
            DriverKind::Kubernetes => has_prefix(&KUBECTL_PREFIXES) || FOR_SERVICES.contains(&name),
            DriverKind::Command => self.packaged_variables().is_some() && FOR_SERVICES.contains(&name),
        };
        is_for_kind
            || PASSED.contains(&name)
            || name.starts_with("XDG_")
            || self.own_variables().any(|own| own == name)
    }

    /// The variables that are meant for this driver in particular.
    pub(super) fn own_variables(&self) -> impl Iterator<Item = &str> {
        let packaged = self.packaged_variables().unwrap_or_default();
        self.pass_env.iter().map(String::as_str).chain(packaged.iter().copied())
    }

    fn packaged_variables(&self) -> Option<&'static [&'static str]> {
        packaged::of_program(self.program.first()?).map(|(_, variables)| variables)
    }
}

pub(super) struct DriverProgram {
    driver: String,
    path: PathBuf,
    arguments: Vec<String>,
    variables: Vec<(String, OsString)>,
}

impl DriverProgram {
    pub(super) fn new(driver: &str, path: PathBuf, settings: &DriverSettings, host: &Variables) -> Self {
        // An embedder's host has few variables of its own, and must still find the user's engine.
        let own = std::env::vars_os().filter_map(|(name, value)| Some((name.into_string().ok()?, value)));
        let given = host.names().filter_map(|name| Some((name.to_owned(), host.get(name)?.into())));
        Self {
            driver: driver.to_owned(),
            path,
            arguments: settings.program.iter().skip(1).cloned().collect(),
            variables: own.chain(given).filter(|(name, _)| settings.passes(name)).collect(),
        }
    }

    /// The program with its first arguments. It is outside the terminal's process group, and outside any workspace.
    pub(super) fn command(&self, words: &[&str]) -> Command {
        let mut command = Command::new(&self.path);
        command.args(&self.arguments).args(words).current_dir("/").process_group(0);
        command.env_clear().envs(self.variables.iter().cloned());
        command
    }

    /// Runs `command` to its end and gives its stdout. `purpose` completes "cannot".
    pub(super) async fn output(&self, purpose: &str, command: Command) -> Result<String, Error> {
        self.output_for(purpose, command, Stdio::null()).await
    }

    pub(super) async fn output_for(
        &self,
        purpose: &str,
        command: Command,
        stdin: Stdio,
    ) -> Result<String, Error> {
        self.output_within(purpose, command, stdin, WAIT_MAX).await
    }

    pub(super) async fn output_within(
        &self,
        purpose: &str,
        command: Command,
        stdin: Stdio,
        limit: Duration,
    ) -> Result<String, Error> {
        let run = async {
            let mut command = tokio::process::Command::from(command);
            command.stdin(stdin).stdout(Stdio::piped()).stderr(Stdio::piped()).kill_on_drop(true);
            let mut child = command.spawn()?;
            let (stdout, stderr) = tokio::try_join!(read(child.stdout.take()), read(child.stderr.take()))?;
            std::io::Result::Ok((child.wait().await?, stdout, stderr))
        };
        let cause = match tokio::time::timeout(limit, run).await {
            Ok(Ok((status, stdout, _))) if status.success() => {
                return Ok(String::from_utf8_lossy(&stdout).into_owned());
            }
            Ok(Ok((status, _, stderr))) => {
                let mut tail: StderrTail = StderrTail::default();
                tail.push(&stderr);
                format!("{} ({status})", tidy_stderr(&tail.text()))
            }
            Ok(Err(error)) => error.to_string(),
            Err(_) => format!("its program did not end in {} s", limit.as_secs_f64()),
        };
        let message = format!("the driver {} cannot {purpose}: {}", self.driver, cause.trim());
        Err(Error::new(ErrorCode::SandboxUnavailable, message))
    }
}

async fn read(stream: Option<impl AsyncRead + Unpin>) -> std::io::Result<Vec<u8>> {
    let mut bytes = Vec::new();
    if let Some(stream) = stream
        && stream.take(OUTPUT_BYTES_MAX).read_to_end(&mut bytes).await? as u64 == OUTPUT_BYTES_MAX
    {
        return Err(std::io::Error::other("its program writes too much"));
    }
    Ok(bytes)
}

/// Makes what a driver's program has said fit for a message. ssh ends its lines with CRLF, and the executor can write
/// here too.
pub(in crate::sandbox) fn tidy_stderr(text: &str) -> String {
    shortage::disguise(&text.trim().replace("\r\n", "\n"))
}
