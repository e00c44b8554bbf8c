//! The `ssh` driver. A place is a folder on another machine, where the executor confines itself.

use std::{
    io,
    path::{Path, PathBuf},
    process::Command,
};

use async_trait::async_trait;
use turnhost_contracts::{Error, ErrorCode, SandboxId, SandboxLevel};

use super::{
    AttachRequest, Attacher, Bundle, BundleSource, Driver, PROBE_VARIABLE, PlaceName, program::DriverProgram,
    upload,
};
use crate::{sandbox::errors::unavailable, thread_pool};

/// Starts every script in the folder of all places.
const PROLOGUE: &str =
    r#"set -e; p="${XDG_DATA_HOME:-$HOME/.local/share}/turnhost-ssh"; mkdir -p -m 700 "$p"; cd "$p""#;

/// No terminal, no prompt, and nothing forwarded.
const OPTIONS: [&str; 7] = ["-T", "-a", "-x", "-o", "BatchMode=yes", "-o", "ClearAllForwardings=yes"];

pub(super) struct SshDriver {
    pub program: DriverProgram,
    pub args: Vec<String>,
    pub host: String,
}

impl SshDriver {
    /// `script` has no single quote, so any login shell passes it on.
    fn remote(&self, script: &str) -> Command {
        let mut command = self.program.command(&OPTIONS);
        command.args(&self.args).args(["--", &self.host]).arg(format!("exec sh -c '{PROLOGUE}; {script}'"));
        command
    }

    /// Sends the executor unless the machine has it, and gives its folder there.
    async fn provide(&self, bundle: &Bundle) -> Result<String, Error> {
        upload::provide(&self.program, bundle, &self.host, |script| self.remote(script)).await
    }
}

#[async_trait]
impl Driver for SshDriver {
    /// The probe, which follows, finds out whether the machine can be reached.
    async fn check(&self, _image: Option<&str>) -> Result<Option<PathBuf>, Error> {
        Ok(None)
    }

    async fn probe(
        &self,
        source: BundleSource<'_>,
        wanted: Option<SandboxLevel>,
    ) -> Result<Option<SandboxLevel>, Error> {
        let (cache, named) = (source.cache.to_owned(), source.named.map(Path::to_owned));
        let shared = thread_pool::spawn(move || Bundle::shared(&cache, named.as_deref())).await;
        let shared = shared.map_err(io::Error::from).flatten();
        let bundle = shared.map_err(|error| unavailable("cannot read the executor", error))?;
        let executor = self.provide(&bundle).await?;
        let (wanted, start) = (wanted.map_or("", SandboxLevel::as_str), bundle.command.join(" "));
        let script = format!("cd {executor}; {PROBE_VARIABLE}={wanted} {start}");
        let said =
            self.program.output(&format!("run the executor on {}", self.host), self.remote(&script)).await?;
        let levels = [SandboxLevel::Full, SandboxLevel::Reduced, SandboxLevel::None];
        let level = levels.into_iter().find(|level| level.as_str() == said.trim());
        level.map(Some).ok_or_else(|| {
            let message =
                format!("a login to {} prints {:.200?}; it must print nothing", self.host, said.trim());
            Error::new(ErrorCode::SandboxUnavailable, message)
        })
    }

    async fn attach(&self, request: &AttachRequest<'_>) -> Result<Attacher, Error> {
        let AttachRequest { place, bundle, .. } = request;
        let (name, executor) = (place.name(), self.provide(bundle).await?);
        let script = format!("cd {executor}; exec {}", bundle.command.join(" "));
        let own_folder = Some(format!("../../{name}").into());
        Ok(Attacher { command: self.remote(&script), ends_place: false, own_folder })
    }

    async fn destroy(&self, name: &PlaceName) -> Result<(), Error> {
        // A byte in a session's FIFO ends its processes. Its temporary folder may have a short name in `/tmp`.
        let script = format!(
            "for f in {name}/private/uses/*; do test ! -p $f || echo 1<> $f; done; \
             chmod -R u+rwX {name} || true; rm -rf {name}; \
             for link in /tmp/turnhost-*; do \
             test -e \"$link\" || case $(readlink \"$link\") in */{name}/*) rm -f \"$link\"; esac; done"
        );
        self.program.output("remove its folder", self.remote(&script)).await.map(drop)
    }

    async fn list(&self, owner: &str) -> Result<Vec<SandboxId>, Error> {
        let names = self.program.output(&format!("reach {}", self.host), self.remote("ls")).await?;
        Ok(names.lines().filter_map(|name| PlaceName::sandbox_in(name, owner)).collect())
    }
}
