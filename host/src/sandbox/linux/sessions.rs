//! Lets any process stop the live sessions of a sandbox.
//!
//! Each supervisor is the only reader of a FIFO in the sandbox's private folder. A byte asks it to stop, and
//! the kernel tells the writer when it has gone. Unlike a process id, that cannot go stale.

use std::{
    fs::{self, DirBuilder, File},
    io,
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
    time::Duration,
};

use rustix::fs::{CWD, Mode};
use tokio::{
    io::{AsyncWriteExt, Interest},
    net::unix::pipe,
};
use turnhost_contracts::Error;

use crate::{
    paths,
    sandbox::errors::{unavailable, unconfirmed},
};

/// How long processes get to die. Only one that is stuck in the kernel, or is another user's, needs longer.
pub(super) const DEATH_WAIT_MAX: Duration = Duration::from_secs(10);

/// In the private folder. Hosts of every version look for sessions under this name.
const FOLDER: &str = "uses";

/// The FIFO of one session, which is removed with it.
pub(super) struct Registration {
    folder: PathBuf,
    name: String,
    /// Whether it stays, for a supervisor that may outlive its session.
    lasts: bool,
}

impl Registration {
    /// Also returns the end for the supervisor.
    pub(super) fn new(private: &Path, lasts: bool) -> io::Result<(Self, File)> {
        let folder = paths::real(private).join(FOLDER);
        DirBuilder::new().recursive(true).mode(0o700).create(&folder)?;
        let name = format!("{:016x}", getrandom::u64().map_err(io::Error::other)?);
        rustix::fs::mkfifoat(CWD, folder.join(&name), Mode::RUSR | Mode::WUSR)?;
        // Opening it for writing too means that neither this open nor a poll depends on another writer.
        let fifo = File::options().read(true).write(true).open(folder.join(&name))?;
        Ok((Self { folder, name, lasts }, fifo))
    }

    pub(super) fn folder(&self) -> &Path {
        &self.folder
    }
}

impl Drop for Registration {
    fn drop(&mut self) {
        if !self.lasts {
            _ = fs::remove_file(self.folder.join(&self.name));
        }
    }
}

pub(in crate::sandbox) async fn stop_all(private: &Path) -> Result<(), Error> {
    match tokio::time::timeout(DEATH_WAIT_MAX, stop_each(&private.join(FOLDER))).await {
        Ok(stopped) => stopped.map_err(|error| unavailable("cannot reach the sandbox's processes", error)),
        Err(_) => Err(unconfirmed()),
    }
}

/// Whether a live supervisor reads any of the FIFOs.
pub(in crate::sandbox) fn is_in_use(private: &Path) -> bool {
    let mut fifos = fs::read_dir(private.join(FOLDER)).into_iter().flatten().flatten();
    fifos.any(|fifo| pipe::OpenOptions::new().open_sender(fifo.path()).is_ok())
}

async fn stop_each(folder: &Path) -> io::Result<()> {
    let is_gone =
        |error: &io::Error| matches!(error.raw_os_error(), Some(libc::ENOENT | libc::ENXIO | libc::EPIPE));
    let entries = match fs::read_dir(folder) {
        Err(error) if is_gone(&error) => return Ok(()),
        entries => entries?,
    };
    let mut stopping = Vec::new();
    for entry in entries {
        let ask = async {
            let mut fifo = pipe::OpenOptions::new().open_sender(entry?.path())?;
            fifo.write_all(&[0]).await.map(|()| fifo)
        };
        match ask.await {
            Err(error) if is_gone(&error) => {}
            fifo => stopping.push(fifo?),
        }
    }
    for fifo in stopping {
        fifo.ready(Interest::ERROR).await?;
    }
    Ok(())
}
