//! The keeper: a helper process between the host and a stdio server. It ends all of the server's processes when the
//! server exits, the kill pipe closes or the keeper is told to end, so that works even if the host is killed.

use std::{
    ffi::OsString,
    fs::File,
    io::{self, BufReader, PipeWriter, Read, Write},
    os::{
        fd::{AsRawFd, FromRawFd, RawFd},
        unix::{fs::FileExt, process::CommandExt},
    },
    process::Command,
    sync::mpsc,
    thread,
    time::Duration,
};

use rustix::{
    fs::{MemfdFlags, memfd_create},
    io::{FdFlags, fcntl_dupfd_cloexec},
    process::{self, Pid, Signal, WaitOptions},
};
use serde::{Deserialize, Serialize};

use crate::{
    confine::{checked, helper::Helper, step},
    process::tree,
};

const KEEPER: Helper = Helper { name: c"turnhost/mcp-keeper/" };
const KILL_PIPE_DESCRIPTOR: RawFd = 3;
/// A file, since a server's arguments and variables together may be more than one variable can hold.
const PLAN_DESCRIPTOR: RawFd = 4;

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
    let plan_file = File::from(memfd_create("plan", MemfdFlags::CLOEXEC)?);
    plan_file.write_all_at(&serde_json::to_vec(&plan)?, 0)?;
    let (watched, kill_pipe) = io::pipe()?;
    // Duplicating a descriptor onto itself would leave it to be closed by `exec`.
    let watched = fcntl_dupfd_cloexec(watched, PLAN_DESCRIPTOR + 1)?;
    let plan_file = fcntl_dupfd_cloexec(plan_file, PLAN_DESCRIPTOR + 1)?;
    // SAFETY: between fork and exec this only makes system calls, on descriptors that the closure owns.
    unsafe {
        keeper.pre_exec(move || {
            checked(libc::dup2(watched.as_raw_fd(), KILL_PIPE_DESCRIPTOR))?;
            checked(libc::dup2(plan_file.as_raw_fd(), PLAN_DESCRIPTOR)).map(drop)
        })
    };
    Ok(Some((keeper, kill_pipe)))
}

#[expect(unsafe_code)]
fn keep() -> io::Result<()> {
    // SAFETY: `wrap` has put both there, and nothing else owns them. Ignoring a signal has no preconditions.
    let (mut kill_pipe, plan_file) = unsafe {
        libc::signal(libc::SIGPIPE, libc::SIG_IGN);
        (File::from_raw_fd(KILL_PIPE_DESCRIPTOR), File::from_raw_fd(PLAN_DESCRIPTOR))
    };
    let KeeperPlan { program, arguments, variables } = serde_json::from_reader(BufReader::new(plan_file))?;
    rustix::io::fcntl_setfd(&kill_pipe, FdFlags::CLOEXEC)?;
    // Whatever leaves the server's process group or session becomes a child of this process once it is orphaned.
    process::set_child_subreaper(Some(process::getpid()))?;
    // In a group of its own, a server that signals its whole group does not end its keeper.
    let mut server = Command::new(&program);
    server.args(arguments).env_clear().envs(variables).process_group(0);
    // With this hook the server is started by `execvp`, which also runs a script that has no `#!`.
    // SAFETY: between fork and exec this makes one system call.
    unsafe { server.pre_exec(|| Ok(process::set_parent_process_death_signal(Some(Signal::KILL))?)) };
    let server = Pid::from_child(&step(format_args!("run {}", program.display()), server.spawn())?);
    let wait_for_signal = block_ending_signals();
    // The host must see it when the server closes its streams.
    let null = File::open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;

    let (tell_exited, ended) = mpsc::channel();
    let (tell_closed, tell_signalled) = (tell_exited.clone(), tell_exited.clone());
    thread::Builder::new().spawn(move || {
        wait_for_signal();
        _ = tell_signalled.send(());
    })?;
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

/// Blocks the signals that ask a process to end, here and in later threads, and gives a function that waits for one.
#[expect(unsafe_code)]
fn block_ending_signals() -> impl FnOnce() + Send {
    // SAFETY: zeroes are a valid set, and these calls only read and write it.
    let signals = unsafe {
        let mut signals: libc::sigset_t = std::mem::zeroed();
        for signal in [libc::SIGHUP, libc::SIGINT, libc::SIGTERM] {
            libc::sigaddset(&mut signals, signal);
        }
        libc::pthread_sigmask(libc::SIG_BLOCK, &signals, std::ptr::null_mut());
        signals
    };
    // SAFETY: both pointers are valid for the call.
    move || _ = unsafe { libc::sigwait(&signals, &mut 0) }
}
