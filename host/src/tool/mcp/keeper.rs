//! The keeper: a helper process between the host and a stdio server. It ends all of the server's processes when the
//! server exits or the kill pipe closes, so that works even if the host is killed.

use std::{
    ffi::OsString,
    fs::File,
    io::{self, PipeWriter, Read, Write},
    os::{
        fd::{AsRawFd, FromRawFd, RawFd},
        unix::process::CommandExt,
    },
    process::Command,
    sync::mpsc,
    thread,
    time::Duration,
};

use rustix::{
    io::FdFlags,
    process::{self, Pid, WaitOptions},
};
use serde::{Deserialize, Serialize};

use crate::{
    confine::{
        checked,
        helper::{Helper, PLAN_VARIABLE},
        step,
    },
    process::tree,
};

const KEEPER: Helper = Helper { name: c"turnhost/mcp-keeper/" };
const KILL_PIPE_DESCRIPTOR: RawFd = 3;

/// How long the server's processes have to heed `SIGTERM`.
const GRACE: Duration = Duration::from_millis(200);

#[used]
#[expect(unsafe_code)]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = before_main;

extern "C" fn before_main() {
    KEEPER.take_over_unconfined(keep);
}

#[derive(Deserialize, Serialize)]
struct KeeperPlan {
    program: OsString,
    arguments: Vec<OsString>,
    variables: Vec<(OsString, OsString)>,
}

/// The command that runs `server` beneath a keeper, and the kill pipe. `None` if this program cannot start helpers.
#[expect(unsafe_code)]
pub(super) fn wrap(server: &Command) -> io::Result<Option<(Command, PipeWriter)>> {
    let Ok(mut keeper) = KEEPER.command() else { return Ok(None) };
    let plan = KeeperPlan {
        program: server.get_program().into(),
        arguments: server.get_args().map(OsString::from).collect(),
        variables: server.get_envs().filter_map(|(name, value)| Some((name.into(), value?.into()))).collect(),
    };
    keeper.env(PLAN_VARIABLE, serde_json::to_string(&plan)?);
    let (watched, kill_pipe) = io::pipe()?;
    // Duplicating a descriptor onto itself would leave it to be closed by `exec`.
    let watched = rustix::io::fcntl_dupfd_cloexec(watched, KILL_PIPE_DESCRIPTOR + 1)?;
    // SAFETY: between fork and exec this makes one system call, on a descriptor that the closure owns.
    unsafe {
        keeper.pre_exec(move || checked(libc::dup2(watched.as_raw_fd(), KILL_PIPE_DESCRIPTOR)).map(drop))
    };
    Ok(Some((keeper, kill_pipe)))
}

#[expect(unsafe_code)]
fn keep(plan: &str) -> io::Result<()> {
    let KeeperPlan { program, arguments, variables } = serde_json::from_str(plan)?;
    // SAFETY: `wrap` has put the pipe there, and nothing else owns it. Ignoring a signal has no preconditions.
    let mut kill_pipe = unsafe {
        libc::signal(libc::SIGPIPE, libc::SIG_IGN);
        File::from_raw_fd(KILL_PIPE_DESCRIPTOR)
    };
    rustix::io::fcntl_setfd(&kill_pipe, FdFlags::CLOEXEC)?;
    // Whatever leaves the server's process group or session becomes a child of this process once it is orphaned.
    process::set_child_subreaper(Some(process::getpid()))?;
    // In a group of its own, a server that signals its whole group does not end its keeper.
    let server = Command::new(&program).args(arguments).env_clear().envs(variables).process_group(0).spawn();
    let server = Pid::from_child(&step(format_args!("run {}", program.display()), server)?);
    // The host must see it when the server closes its streams.
    let null = File::open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;

    let (tell_exited, ended) = mpsc::channel();
    let tell_closed = tell_exited.clone();
    thread::Builder::new().spawn(move || {
        _ = kill_pipe.read_exact(&mut [0]);
        _ = tell_closed.send(());
    })?;
    thread::Builder::new().spawn(move || {
        while let Ok(Some((child, status))) = process::wait(WaitOptions::empty()) {
            if child == server {
                let code = status.exit_status().or(status.terminating_signal().map(|signal| 128 + signal));
                _ = writeln!(io::stderr(), "(it exited with status {})", code.unwrap_or_default());
                _ = tell_exited.send(());
            }
        }
    })?;
    _ = ended.recv();
    tree::terminate_descendants(process::getpid(), GRACE);
    Ok(())
}
