//! The outside of a worker's jail: a thread of the host that starts the process, watches it and ends it.
//!
//! The signal that kills a worker when its parent dies follows the *thread* that started it. Tokio retires
//! its threads, so each worker gets one that lives exactly as long as it does.

use std::{
    io::{self, PipeReader, Read},
    os::unix::process::ExitStatusExt,
    path::PathBuf,
    process::{Child, Command, ExitStatus},
    thread,
    time::{Duration, Instant},
};

use rustix::{
    event::{PollFd, PollFlags, Timespec},
    process::Pid,
};
use tokio::{net::unix::pipe, sync::oneshot};
use turnhost_contracts::limits::{WORKER_FILES_BYTES_MAX, WORKER_MEMORY_BYTES_MAX};

use super::{
    Jailed, JailedProcess,
    child::{CPU_SECONDS_MAX, JailPlan},
    home::{Home, WRITTEN_BYTES_MAX, written_bytes},
};
use crate::{
    confine::{helper::PLAN_VARIABLE, step},
    process::{StderrTail, shortage, tree},
};

const WATCH_INTERVAL: Duration = Duration::from_millis(50);

/// With `homes`, the worker gets a private folder in there.
pub(super) async fn start(
    mut command: Command,
    plan: JailPlan,
    homes: Option<PathBuf>,
) -> io::Result<Jailed> {
    let (its_stdin, stdin) = io::pipe()?;
    let (stdout, its_stdout) = io::pipe()?;
    let (stderr, its_stderr) = io::pipe()?;
    let (kill_request, kill_pipe) = io::pipe()?;
    let stdin = pipe::Sender::from_owned_fd(stdin.into())?;
    let stdout = pipe::Receiver::from_owned_fd(stdout.into())?;
    let (tell_started, started) = oneshot::channel();
    let (tell_end, report) = oneshot::channel();
    command.stdin(its_stdin).stdout(its_stdout).stderr(its_stderr);
    thread::Builder::new().name("turnhost-jail".into()).spawn(move || match spawn(command, plan, homes) {
        Ok((child, home)) => {
            _ = tell_started.send(Ok(()));
            _ = tell_end.send(watch(child, home, stderr, &kill_request));
        }
        Err(error) => _ = tell_started.send(Err(error)),
    })?;
    started.await.map_err(io::Error::other)??;
    Ok(Jailed { stdin, stdout, process: JailedProcess { kill_pipe, report } })
}

/// Takes `command`, which holds the worker's ends of the pipes and would hide the worker's exit.
fn spawn(
    mut command: Command,
    mut plan: JailPlan,
    homes: Option<PathBuf>,
) -> io::Result<(Child, Option<Home>)> {
    let create =
        |homes: PathBuf| step(format_args!("make a folder in {}", homes.display()), Home::create(&homes));
    let home = homes.map(create).transpose()?;
    plan.home = home.as_ref().map(|home| home.path().into());
    Ok((command.env(PLAN_VARIABLE, serde_json::to_string(&plan)?).spawn()?, home))
}

/// Drains stderr and checks the limits until the worker must end. Returns how it ended, and its stderr's tail.
fn watch(
    mut child: Child,
    home: Option<Home>,
    stderr: PipeReader,
    kill_request: &PipeReader,
) -> (String, String) {
    let id = Pid::from_child(&child);
    let mut measured_at_cpu_time = None;
    let mut stderr = Some(stderr);
    let mut tail = StderrTail::default();
    let interval = Timespec::try_from(WATCH_INTERVAL).ok();
    let mut checked_at = Instant::now();
    let reason = loop {
        let sources = [kill_request].into_iter().chain(&stderr);
        let mut polled: Vec<_> = sources.map(|source| PollFd::new(source, PollFlags::IN)).collect();
        _ = rustix::event::poll(&mut polled, interval.as_ref());
        match polled.iter().position(|source| !source.revents().is_empty()) {
            Some(0) => break String::new(),
            Some(_) => read_stderr(&mut stderr, &mut tail),
            None => {}
        }
        if checked_at.elapsed() >= WATCH_INTERVAL {
            checked_at = Instant::now();
            if let Some(reason) = check_memory(id) {
                break reason;
            }
            // The files of a worker that has not run since have not changed.
            if let Some(home) = &home
                && let cpu_time = tree::cpu_time(id)
                && cpu_time != measured_at_cpu_time
            {
                if written_bytes(id).is_some_and(|bytes| bytes > WRITTEN_BYTES_MAX) {
                    break format!(
                        "was killed for writing more than {} MiB to disk",
                        WRITTEN_BYTES_MAX >> 20
                    );
                }
                match home.is_within_limit(id) {
                    Ok(true) => measured_at_cpu_time = cpu_time,
                    Ok(false) => break too_many_files(),
                    Err(error) if shortage::is_shortage(&error) => {}
                    // A process that is exiting closes its folder in `/proc`.
                    Err(error) => {
                        break check_memory(id).unwrap_or_else(|| {
                            format!("was killed, since its files could not be measured ({})", error.kind())
                        });
                    }
                }
            }
        }
    };
    _ = child.kill();
    let ended =
        child.wait().map_or_else(|error| format!("was lost: {error}"), |status| describe(status, reason));
    while stderr.is_some() {
        read_stderr(&mut stderr, &mut tail);
    }
    (ended, tail.text())
}

/// Gives the reason to end the worker, if there is one.
fn check_memory(id: Pid) -> Option<String> {
    match tree::memory_bytes(id, "status", &["RssAnon", "RssShmem", "VmSwap"]) {
        Ok(Some(bytes)) if bytes <= WORKER_MEMORY_BYTES_MAX as u64 => None,
        // The host has no descriptor to look with, which is not the worker's fault.
        Err(_) => None,
        Ok(Some(_)) => Some(format!("was killed for using more than {} MiB", WORKER_MEMORY_BYTES_MAX >> 20)),
        // Its first thread has exited. Any others could no longer be measured, so they go too.
        Ok(None) => Some(format!("was killed, perhaps for using more than {CPU_SECONDS_MAX} s of CPU time")),
    }
}

fn too_many_files() -> String {
    format!("was killed for keeping more than {} MiB of files", WORKER_FILES_BYTES_MAX >> 20)
}

fn describe(status: ExitStatus, reason_for_kill: String) -> String {
    match (status.code(), status.signal()) {
        (Some(code), _) => format!("exited with code {code}"),
        (_, Some(libc::SIGXFSZ)) => too_many_files(),
        (_, Some(signal)) if signal != libc::SIGKILL => format!("was killed by signal {signal}"),
        _ => reason_for_kill,
    }
}

/// Reads once, and drops the pipe if the worker has closed it.
fn read_stderr(pipe: &mut Option<PipeReader>, tail: &mut StderrTail) {
    let mut chunk = [0; 16 * 1024];
    match pipe.as_mut().map(|pipe| pipe.read(&mut chunk)) {
        Some(Ok(count @ 1..)) => tail.push(&chunk[..count]),
        _ => *pipe = None,
    }
}
