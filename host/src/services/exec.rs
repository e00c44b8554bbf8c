//! Runs one command, or makes one copy, in a kept sandbox, outside any run.

use std::{path::Path, sync::Arc};

use tokio::{
    io::{AsyncRead, AsyncWrite, AsyncWriteExt},
    sync::mpsc,
};
use turnhost_contracts::{Error, SandboxId};

use super::{SandboxSession, Services, SessionOptions};
use crate::sandbox::{Access, Direction, Sandbox, Spec};

/// Gives the command's exit code.
pub(crate) async fn exec(
    services: &Arc<Services>,
    id: SandboxId,
    command: &[String],
    options: SessionOptions,
    stdin: impl AsyncRead + Send + Unpin + 'static,
    stdout: impl AsyncWrite + Send + Unpin,
    mut stderr: impl AsyncWrite + Send + Unpin,
) -> Result<i32, Error> {
    let (sender, mut warnings) = mpsc::unbounded_channel();
    let session = SandboxSession::new(services, id, options, Some(sender)).await?;
    let run = async {
        session.start().await?;
        session.sandbox.check_limits().await?;
        print_warnings(services, &mut warnings, &mut stderr).await;
        session.exec(command, stdin, stdout, &mut stderr).await
    };
    let code = run.await;
    let (shared, stopped) = session.end().await;
    // A clean-up failure never replaces an outcome.
    if let Err(error) = stopped {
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
    let access = if direction == Direction::In { Access::Write } else { Access::Read };
    let record = sandboxes.load_for_files(id, access).await?;
    let spec = sandboxes.bare_spec(&record, sandboxes.level(&record, None).await?);
    // A copy that has changes of its own may be in use by a run, which brings them back itself.
    let is_read_only = access == Access::Read && !sandboxes.is_on_host(&record);
    let sandbox = Sandbox::new(Spec { is_read_only, ..spec });
    let copied = copy(&sandbox, direction, outside, inside).await;
    let shared = match direction {
        Direction::In => sandboxes.share_changes(&record, &sandbox).await,
        Direction::Out => Ok(()),
    };
    copied.and(shared).and(sandbox.stop().await)
}

pub(super) async fn copy(
    sandbox: &Sandbox,
    direction: Direction,
    outside: &Path,
    inside: &str,
) -> Result<(), Error> {
    let absolute = std::env::current_dir().unwrap_or_default().join(outside);
    super::sandbox_record::check_utf8(&absolute)?;
    let outside = &*absolute.to_string_lossy();
    let (source, destination) =
        if direction == Direction::In { (outside, inside) } else { (inside, outside) };
    let failed = |error| super::invalid(format!("cannot copy {source} to {destination}: {error}"));
    sandbox.transfer(direction, source, destination).await.map_err(failed)
}
