//! `sandbox` and `gc`.

use std::{
    fs::File,
    io::{self, Read},
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use serde_json::json;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};
use turnhost::{Error, Host};

use super::{
    args::SandboxCommand,
    input::pairs,
    output::{Console, descriptor, table, write_all},
    report::time,
};

const STDIN_CHUNK_BYTES: usize = 64 * 1024;

pub async fn dispatch(host: &Host, command: SandboxCommand, console: &Console) -> Result<u8, Error> {
    match command {
        SandboxCommand::Create { workspace, env } => {
            let id = host.create_sandbox(workspace.as_deref(), &pairs(&env)?).await?;
            let info = host.sandboxes().await?.into_iter().find(|info| info.sandbox == id);
            console.report(&info, || id.to_string())?;
        }
        SandboxCommand::Exec { id, env, command } => {
            let (env, id) = (pairs(&env)?, host.find_sandbox(&id).await?);
            let (stdout, stderr) = (Stream(descriptor(io::stdout())), Stream(descriptor(io::stderr())));
            return Ok(host.exec(id, &command, &env, stdin(), stdout, stderr).await? as u8);
        }
        SandboxCommand::List if console.json => {
            host.sandboxes().await?.iter().try_for_each(|info| console.object(info))?
        }
        SandboxCommand::List => {
            let mut rows =
                vec![["SANDBOX", "USED", "HELD BY", "WORKSPACE", "VARIABLES"].map(String::from).to_vec()];
            rows.extend(host.sandboxes().await?.into_iter().map(|info| {
                let holder = info.held_by.map_or("-".to_owned(), |run| format!("{:.8}", run.to_string()));
                let workspace = info.workspace.display().to_string();
                vec![info.sandbox.to_string(), time(info.used_ms), holder, workspace, info.env.join(", ")]
            }));
            console.line(&table(&rows))?;
        }
        SandboxCommand::Stop { id } => {
            let id = host.find_sandbox(&id).await?;
            host.stop_sandbox(id).await?;
            console.report(&json!({ "sandbox": id, "stopped": true }), || format!("stopped {id}"))?;
        }
    }
    Ok(0)
}

pub async fn gc(host: &Host, age: Duration, dry_run: bool, console: &Console) -> Result<(), Error> {
    let collected = host.gc(age, dry_run).await?;
    let report =
        json!({ "dry_run": dry_run, "sandboxes": collected.sandboxes, "threads": collected.threads });
    console.report(&report, || {
        let verb = if dry_run { "would remove" } else { "removed" };
        let sandboxes = collected.sandboxes.iter().map(|id| format!("{verb} sandbox {id}\n"));
        let threads = collected.threads.iter().map(|id| format!("{verb} thread {id}\n"));
        let total =
            format!("{verb} {} sandboxes and {} threads", collected.sandboxes.len(), collected.threads.len());
        sandboxes.chain(threads).chain([total]).collect()
    })
}

/// Stdin, read on a thread that nothing waits for, since a terminal's may never end.
pub fn stdin() -> impl AsyncRead + Send + Unpin + 'static {
    let (mut ours, theirs) = tokio::io::duplex(STDIN_CHUNK_BYTES);
    let runtime = tokio::runtime::Handle::current();
    std::thread::spawn(move || {
        let mut chunk = vec![0; STDIN_CHUNK_BYTES];
        loop {
            match io::stdin().read(&mut chunk) {
                Ok(count @ 1..) if runtime.block_on(ours.write_all(&chunk[..count])).is_ok() => {}
                Err(error)
                    if matches!(error.kind(), io::ErrorKind::WouldBlock | io::ErrorKind::Interrupted) =>
                {
                    std::thread::sleep(Duration::from_millis(1));
                }
                _ => return,
            }
        }
    });
    theirs
}

/// A standard stream that is written at once, so that no error can hide in a buffer.
pub struct Stream(pub io::Result<File>);

impl AsyncWrite for Stream {
    fn poll_write(self: Pin<&mut Self>, _: &mut Context<'_>, bytes: &[u8]) -> Poll<io::Result<usize>> {
        let file = self.0.as_ref().map_err(|error| io::Error::other(error.to_string()))?;
        Poll::Ready(write_all(file, bytes).map(|()| bytes.len()))
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context<'_>) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
