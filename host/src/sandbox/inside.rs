//! The executor's process: this same executable, started inside a place and taken over before `main`.
//!
//! It opens a local session there, and serves it over its stdin and stdout.

use std::{
    fs,
    io::{self, Write},
    os::{
        fd::{AsFd, OwnedFd},
        unix::fs::{DirBuilderExt, MetadataExt},
    },
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
    thread,
    time::Duration,
};

use rustix::process::{self, DumpableBehavior, WaitOptions};
use tokio::net::{TcpListener, unix::pipe};
use turnhost_contracts::{Error, SandboxLevel};
use turnhost_executor::{CopyInfo, Opened, Session, Start, Workspace};

use super::{
    COPY_FOLDER, Egress, Listener, Location, Spec,
    baseline::{CommandVariables, GIT_IDENTITY},
    drivers::PROBE_VARIABLE,
    errors::unavailable,
    local::LocalSession,
    probe, stop_all,
};
use crate::{
    confine::{checked, helper, step},
    process::{own_program, search::PATH_DEFAULT, tree},
};

const LINGER_PAUSE: Duration = Duration::from_millis(20);

#[used]
#[expect(unsafe_code)]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = before_main;

extern "C" fn before_main() {
    helper::take_over_as(own_program::EXECUTOR, run);
}

#[expect(unsafe_code)]
fn run() -> io::Result<()> {
    // SAFETY: ignoring a signal has no preconditions. Rust does this only just before `main`.
    unsafe { libc::signal(libc::SIGPIPE, libc::SIG_IGN) };
    // No command can now reach the pipe through `/proc`.
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    // It starts its supervisor by a path in its own folder, and a container may start it in the image's.
    if let Some(folder) = std::env::current_exe()?.parent() {
        std::env::set_current_dir(folder)?;
    }
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    let served = runtime.block_on(async {
        if let Ok(wanted) = std::env::var(PROBE_VARIABLE) {
            return print_level(SandboxLevel::from_name(&wanted)).await;
        }
        let input = pipe::Receiver::from_owned_fd_unchecked(nonblocking(io::stdin())?)?;
        let output = pipe::Sender::from_owned_fd_unchecked(nonblocking(io::stdout())?)?;
        turnhost_executor::serve(input, output, open).await
    });
    runtime.shutdown_background();
    // A container ends with its first process, and other sessions may have joined this one.
    while process::getpid().is_init() && tree::has_joined_processes() {
        _ = process::wait(WaitOptions::NOHANG);
        thread::sleep(LINGER_PAUSE);
    }
    served
}

/// Prints the level at which this machine confines commands. Only a level that is `wanted` can fail.
async fn print_level(wanted: Option<SandboxLevel>) -> io::Result<()> {
    let level = match probe(wanted).await {
        Err(_) if wanted.is_none() => SandboxLevel::None,
        probed => probed.map_err(io::Error::other)?,
    };
    writeln!(io::stdout(), "{level}")
}

fn nonblocking(stream: impl AsFd) -> io::Result<OwnedFd> {
    rustix::io::ioctl_fionbio(&stream, true)?;
    stream.as_fd().try_clone_to_owned()
}

async fn open(start: Start) -> Result<Opened, Error> {
    let failed = |error| unavailable("the executor cannot start", error);
    if start.as_owner {
        step("become the workspace's owner", become_owner()).map_err(failed)?;
    }
    let unconfined = |workspace| Spec {
        location: Location::Inside(baseline()),
        ..Spec::bare(SandboxLevel::None, workspace, "/".into())
    };
    let (mut spec, copy) = match start.workspace {
        Workspace::Existing(folder) => {
            let folder = step(format_args!("open {}", folder.display()), folder.canonicalize());
            (unconfined(folder.map_err(failed)?), None)
        }
        Workspace::Copy { folder, level, is_alone } => {
            let (folder, copy) = step("make the workspace's copy", prepare_copy(&folder)).map_err(failed)?;
            let (workspace, private) = (folder.join(COPY_FOLDER), folder.join("private"));
            if is_alone {
                // A network that fails may close the host's end of the pipe long before the other.
                stop_all(&private).await?;
            }
            let spec = match level {
                Some(level) => {
                    Spec { host: own_variables().collect(), ..Spec::bare(level, workspace, private) }
                }
                None => Spec { private, ..unconfined(workspace) },
            };
            (spec, Some(copy))
        }
    };
    let listener = Arc::new(KeptListener::default());
    spec.allowances.max_processes = start.max_processes;
    spec.allowances.max_memory_mib = start.max_memory_mib;
    spec.allowances.max_file_mib = start.max_file_mib;
    spec.keeps_jobs = start.keeps_jobs;
    if start.listen {
        spec.egress = Some(listener.clone());
    }
    let session = LocalSession::new(Arc::new(spec));
    session.start().await?;
    let into_async = |socket: std::net::TcpListener| {
        socket.set_nonblocking(true).and_then(|()| TcpListener::from_std(socket))
    };
    let listener =
        listener.0.get().map(|socket| socket.try_clone().and_then(into_async)).transpose().map_err(failed)?;
    Ok(Opened { session: Box::new(session), listener, copy })
}

/// Makes the copy's folders unless they exist. Gives the real path of the one that holds the others.
fn prepare_copy(folder: &Path) -> io::Result<(PathBuf, CopyInfo)> {
    let folder = match folder.strip_prefix("~") {
        Ok(rest) => Path::new(&baseline()["HOME"]).join(rest),
        Err(_) => folder.to_owned(),
    };
    fs::DirBuilder::new().recursive(true).mode(0o700).create(folder.join("private"))?;
    let folder = folder.canonicalize()?;
    let (workspace, id_file) = (folder.join(COPY_FOLDER), folder.join("id"));
    let known = fs::read_to_string(&id_file).ok().and_then(|id| id.parse().ok());
    let id = match known.filter(|_| workspace.exists()) {
        Some(id) => id,
        None => {
            // The id comes first, so that an empty folder never passes for the earlier copy with its files deleted.
            let id = getrandom::u64().map_err(io::Error::other)?;
            fs::write(id_file, id.to_string())?;
            fs::create_dir_all(workspace)?;
            id
        }
    };
    Ok((folder.clone(), CopyInfo { id, scan_cache: folder.join("hashes") }))
}

/// Keeps the session's listener, whose connections go to the host's proxy.
#[derive(Default)]
struct KeptListener(OnceLock<std::net::TcpListener>);

impl Egress for KeptListener {
    fn serve(self: Arc<Self>, listener: Listener) -> Vec<(String, String)> {
        if let Listener::Socket(socket) = listener {
            _ = self.0.set(socket);
        }
        Vec::new()
    }
}

fn own_variables() -> impl Iterator<Item = (String, String)> {
    std::env::vars_os()
        .filter_map(|(name, value)| Some((name.into_string().ok()?, value.into_string().ok()?)))
}

/// The executor's folder is the host user's, so its owner is that user under whatever id the engine gives them.
#[expect(unsafe_code)]
fn become_owner() -> io::Result<()> {
    let folder = fs::metadata(".")?;
    if folder.uid() != process::geteuid().as_raw() {
        // SAFETY: the list of groups is empty, so its pointer is not read.
        unsafe {
            checked(libc::setgroups(0, std::ptr::null()))?;
            checked(libc::setgid(folder.gid()))?;
            checked(libc::setuid(folder.uid()))?;
        }
    }
    Ok(())
}

/// The image's own variables, with a home that this user can write in.
fn baseline() -> CommandVariables {
    let mut variables: CommandVariables = own_variables()
        .filter(|(name, _)| !name.starts_with("TURNHOST_") && !["PWD", "OLDPWD"].contains(&name.as_str()))
        .collect();
    variables.entry("PATH".into()).or_insert_with(|| PATH_DEFAULT.into());
    variables.entry("LANG".into()).or_insert_with(|| "C.UTF-8".into());
    let is_writable = |home: &String| rustix::fs::access(home, rustix::fs::Access::WRITE_OK).is_ok();
    let home = variables.remove("HOME").filter(is_writable).unwrap_or_else(|| {
        let home = format!("/tmp/home-{}", process::geteuid().as_raw());
        _ = fs::create_dir_all(&home);
        home
    });
    // Settings that are there already stay.
    if let Ok(mut file) = fs::File::create_new(Path::new(&home).join(".gitconfig")) {
        _ = file.write_all(GIT_IDENTITY.as_bytes());
    }
    variables.insert("HOME".into(), home);
    variables
}
