//! What a session of a sandbox is made from, and where its own folders are.

use std::{io, net::TcpListener, path::PathBuf, sync::Arc};

use futures_util::future::BoxFuture;
use serde::{Deserialize, Serialize};
use tokio::sync::mpsc::UnboundedSender;
use turnhost_checkpoints::Deadline;
use turnhost_contracts::SandboxLevel;
use turnhost_executor::Stream;

use super::{Place, baseline::CommandVariables, environment::Environment};
use crate::{paths, secret::Variables, thread_pool};

/// For `sandbox.max_file_mib`, which limits both commands and copies.
pub(super) const FILE_MIB_DEFAULT: u64 = 8 * 1024;

/// Words a hint, which names options as the library does, for one front end's users.
pub(crate) type WordHint = fn(&str) -> String;

/// The `[sandbox]` table of the settings. A limit that is not set has a default.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct Allowances {
    pub readable: Vec<PathBuf>,
    pub writable: Vec<PathBuf>,
    pub max_processes: Option<u32>,
    pub max_memory_mib: Option<u64>,
    pub max_file_mib: Option<u64>,
    pub max_output_mib: Option<u64>,
    pub max_copy_mib: Option<u64>,
    pub max_copy_files: Option<u64>,
    pub max_snapshot_file_mib: Option<u64>,
    pub max_snapshot_mib: Option<u64>,
    pub max_snapshot_files: Option<u64>,
}

/// Where a session's commands run and its files are.
#[derive(Clone)]
pub(crate) enum Location {
    Host,
    /// In a place that a driver makes.
    Place(Place),
    /// Here, since this process is the executor in such a place. Commands start with these variables.
    #[cfg_attr(not(target_os = "linux"), expect(dead_code))]
    Inside(CommandVariables),
}

/// Everything that one session of a sandbox is made from.
#[derive(Clone)]
pub(crate) struct Spec {
    pub location: Location,
    pub level: SandboxLevel,
    /// Whether the profile wants commands confined, although no level could be had. Only files can then be used.
    pub refuses_commands: bool,
    /// Exists, and is canonical. It may lie inside a protected folder.
    pub workspace: PathBuf,
    /// The sandbox's own persistent folder, made on first need. Commands reach only its `home` and `tmp`.
    pub private: PathBuf,
    /// What stays out of reach even when another grant covers it.
    pub protected: Vec<PathBuf>,
    /// The host's variables, read only to find the user's toolchains and language.
    pub host: Variables,
    /// Set if commands share the machine with the host: the variables that they inherit from it.
    pub shared_machine: Option<CommandVariables>,
    /// Whether background jobs outlive the session.
    pub keeps_jobs: bool,
    /// Where the host may keep what it has found out about the machine.
    pub cache: Option<PathBuf>,
    /// The user's layers, merged.
    pub env: Environment,
    /// The host's own variables, which win over all others.
    pub metadata: Vec<(&'static str, String)>,
    pub allowances: Allowances,
    pub egress: Option<Arc<dyn Egress>>,
    /// Whether the workspace is the user's own folder, and not one that turnhost made.
    pub preexisting: bool,
    /// Whether this session only reads. It then leaves a copy of the workspace as it finds it.
    pub is_read_only: bool,
    /// When every process of this session must die, even if the host hangs.
    pub deadline: Option<Arc<Deadline>>,
    pub word_hint: WordHint,
    /// Takes what the user must know. Without it, that is logged.
    pub warnings: Option<UnboundedSender<String>>,
}

/// The way out to the network.
pub(crate) trait Egress: Send + Sync {
    /// Serves a listener that commands can reach, and returns the variables that point them at it.
    fn serve(self: Arc<Self>, listener: Listener) -> Vec<(String, String)>;
}

/// Where commands' connections to the proxy arrive.
pub(crate) enum Listener {
    Socket(TcpListener),
    /// An executor listens on this port of its loopback. `accept` gives `None` once it has gone.
    Relayed {
        port: u16,
        accept: Box<dyn Fn() -> BoxFuture<'static, Option<Stream>> + Send + Sync>,
    },
}

impl Spec {
    /// A local session that is given nothing but its folders.
    pub(super) fn bare(level: SandboxLevel, workspace: PathBuf, private: PathBuf) -> Self {
        Self {
            location: Location::Host,
            level,
            refuses_commands: false,
            workspace,
            private,
            protected: Vec::new(),
            host: Variables::default(),
            shared_machine: None,
            keeps_jobs: false,
            cache: None,
            env: Environment::default(),
            metadata: Vec::new(),
            allowances: Allowances::default(),
            egress: None,
            preexisting: false,
            is_read_only: false,
            deadline: None,
            word_hint: str::to_owned,
            warnings: None,
        }
    }

    pub(super) fn warn(&self, message: impl Into<String>) {
        let message = message.into();
        if self.warnings.as_ref().is_none_or(|warnings| warnings.send(message.clone()).is_err()) {
            tracing::warn!("{message}");
        }
    }

    pub(super) fn home(&self) -> PathBuf {
        paths::real(&self.private).join("home")
    }

    pub(super) fn tmp(&self) -> PathBuf {
        paths::real(&self.private).join("tmp")
    }

    /// Holds the copies of the user's git settings, which commands can only read.
    pub(super) fn git_folder(&self) -> PathBuf {
        paths::real(&self.private).join("git")
    }

    /// The real folders whose content a command may have chosen.
    pub(super) fn changeable(&self) -> Vec<PathBuf> {
        let extra = self.allowances.writable.iter().map(|path| paths::real(path));
        extra.chain([self.workspace.clone(), self.home(), self.tmp()]).collect()
    }
}

/// Runs a part of a set-up that blocks, off the runtime's threads.
pub(super) async fn blocking<T: Send + 'static>(
    spec: &Arc<Spec>,
    work: impl FnOnce(&Spec) -> io::Result<T> + Send + 'static,
) -> io::Result<T> {
    let spec = spec.clone();
    thread_pool::spawn(move || work(&spec)).await?
}
