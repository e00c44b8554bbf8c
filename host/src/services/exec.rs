//! Runs one command, or makes one copy, in a kept sandbox, outside any run.

use std::{path::Path, sync::Arc};

use futures_util::FutureExt;
use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt},
    sync::mpsc,
};
use turnhost_contracts::{Error, SandboxId, SandboxLevel};

use super::Services;
use crate::{
    network::Journal,
    run::now,
    sandbox::{self, Access, Direction, Environment, Sandbox, Spec},
};

/// Gives the command's exit code.
pub(crate) async fn exec(
    services: &Services,
    id: SandboxId,
    command: &[String],
    env: &Environment,
    stdin: impl AsyncRead + Send + Unpin + 'static,
    stdout: impl AsyncWrite + Send + Unpin,
    mut stderr: impl AsyncWrite + Send + Unpin,
) -> Result<i32, Error> {
    let (settings, sandboxes) = (&services.settings, services.sandboxes());
    let record = sandboxes.load(id, None).await?;
    let env = Environment::merge(&[&settings.env, &record.env, env])?;
    // There is no run, and so no journal.
    let log: Journal = Arc::new(|access| {
        tracing::info!(?access, "a command asked for the network");
        async { true }.boxed()
    });
    let gateway = services.gateway(&settings.hosts, &settings.grants, log)?;
    let level = match sandboxes.level(&record, None).await? {
        // A host with no `shell` gets by without the kernel's help, and a command must not.
        SandboxLevel::None if settings.base.confined && record.place.is_none() => {
            sandbox::probe(None).await?
        }
        level => level,
    };
    let store = services.store().await?;

    let (sender, mut warnings) = mpsc::unbounded_channel();
    let sandbox =
        Sandbox::new(Spec { warnings: Some(sender), ..sandboxes.spec(&record, level, env, gateway.clone()) });
    let run = async {
        // A stop that comes after the start ends this use, and the second check sees one that came before.
        sandbox.start().await?;
        sandboxes.check_free(id, store.touch_sandbox(id, now(), false).await?, None)?;
        sandbox.check_limits().await?;
        print_warnings(services, &mut warnings, &mut stderr).await;
        sandbox.exec(command, stdin, stdout, &mut stderr).await
    };
    let network = gateway.map(|gateway| gateway.close_on_drop());
    let code = run.await;
    drop(network);
    let shared = sandboxes.share_changes(&record, &sandbox).await;
    // A clean-up failure never replaces an outcome.
    if let Err(error) = sandbox.stop().await.and(store.touch_sandbox(id, now(), false).await) {
        tracing::warn!("cleaning up after the command failed: {error}");
    }
    print_warnings(services, &mut warnings, &mut stderr).await;
    code.and_then(|code| shared.map(|()| code))
}

/// They are not the command's output, so losing them does not change the outcome.
async fn print_warnings(
    services: &Services,
    warnings: &mut mpsc::UnboundedReceiver<String>,
    stderr: &mut (impl AsyncWrite + Unpin),
) {
    while let Ok(warning) = warnings.try_recv() {
        let line = format!("turnhost: warning: {}\n", services.mask().text(&warning));
        if stderr.write_all(line.as_bytes()).await.and(stderr.flush().await).is_err() {
            tracing::warn!("{}", line.trim_end());
        }
    }
}

/// Copies between `outside` on the host and `inside` in the sandbox.
pub(crate) async fn transfer(
    services: &Services,
    id: SandboxId,
    direction: Direction,
    outside: &Path,
    inside: &str,
) -> Result<(), Error> {
    let sandboxes = services.sandboxes();
    let absolute = std::env::current_dir().unwrap_or_default().join(outside);
    super::sandbox_record::check_utf8(&absolute)?;
    let outside = &*absolute.to_string_lossy();
    let access = if direction == Direction::In { Access::Write } else { Access::Read };
    let record = sandboxes.load_for_files(id, access).await?;
    let spec = sandboxes.spec(&record, sandboxes.level(&record, None).await?, Environment::default(), None);
    // A copy that has changes of its own may be in use by a run, which brings them back itself.
    let only_looks = access == Access::Read && !sandboxes.is_on_host(&record);
    let sandbox = Sandbox::new(Spec { only_looks, ..spec });
    let (source, destination) =
        if direction == Direction::In { (outside, inside) } else { (inside, outside) };
    let copied = sandbox.transfer(direction, source, destination).await;
    let shared = match direction {
        Direction::In => sandboxes.share_changes(&record, &sandbox).await,
        Direction::Out => Ok(()),
    };
    let failed = |error| super::invalid(format!("cannot copy {source} to {destination}: {error}"));
    copied.map_err(failed).and(shared).and(sandbox.stop().await)
}
