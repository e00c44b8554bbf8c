//! A confined supervisor at work: it starts commands, reports their ends, and leaves nothing behind.

use std::{
    io::{self, Read, Write},
    mem,
    os::{
        fd::{AsFd, BorrowedFd, FromRawFd, OwnedFd},
        unix::{net::UnixStream, process::CommandExt},
    },
    path::PathBuf,
    process::{Command, Stdio},
    ptr, thread,
    time::{Duration, Instant},
};

use rustix::{
    event::{PollFd, PollFlags, Timespec},
    process::{self, Pid, Resource, Rlimit, WaitOptions},
};
use turnhost_executor::{Ending, Exit};

use super::{
    cgroup::Membership,
    kept_jobs::JobOutputs,
    protocol::{self, Request},
    watchdog::{WATCH_INTERVAL, Watchdog},
};
use crate::{confine::checked, process::tree};

pub(super) struct Supervisor {
    workspace: PathBuf,
    /// For commands. This process's own may be higher.
    descriptor_limit: Rlimit,
    watchdog: Watchdog,
    commands: Vec<RunningCommand>,
    /// When to check the limits next. `None` while there are no processes to check.
    next_watch: Option<Instant>,
    /// A limit that background jobs passed between commands, for the next command to report.
    unreported: Option<String>,
    /// Set if background jobs are to outlive the session.
    job_outputs: Option<JobOutputs>,
}

struct RunningCommand {
    id: Pid,
    channel: UnixStream,
    /// Set once it has been killed: whether its tree was seen dead.
    killed: Option<bool>,
    limit: Option<String>,
}

impl Supervisor {
    pub(super) fn new(
        workspace: PathBuf,
        descriptor_limit: Rlimit,
        watchdog: Watchdog,
        keeps_jobs: bool,
    ) -> Self {
        let job_outputs = keeps_jobs.then(JobOutputs::default);
        Self {
            workspace,
            descriptor_limit,
            watchdog,
            commands: Vec::new(),
            next_watch: None,
            unreported: None,
            job_outputs,
        }
    }

    /// Serves until the host goes or one of `stops` is readable. Returns only when no process is left.
    pub(super) fn serve(mut self, control: &UnixStream, stops: &[OwnedFd], child_exits: &OwnedFd) {
        let mut goes_on = Ok(true);
        while let Ok(true) = goes_on {
            goes_on = self.handle_events(control, stops, child_exits);
        }
        if let (Err(_), Some(outputs), [stop_requests, ..]) = (goes_on, self.job_outputs.take(), stops) {
            _ = self.keep_jobs(outputs, control, stop_requests, child_exits);
        }
        // Their callers learn of the stop when their sockets close, after the last process has died.
        let _interrupted = mem::take(&mut self.commands);
        while self.reap() {
            if !tree::kill_descendants(process::getpid()) {
                thread::sleep(WATCH_INTERVAL);
            }
        }
    }

    /// Kills the commands in flight, and stays with the background jobs until they end or the sandbox is stopped.
    fn keep_jobs(
        &mut self,
        mut outputs: JobOutputs,
        control: &UnixStream,
        stop_requests: &OwnedFd,
        child_exits: &OwnedFd,
    ) -> io::Result<()> {
        if !self.commands.iter().all(|command| tree::kill_tree(command.id)) {
            return Ok(());
        }
        self.commands.clear();
        if self.reap() {
            // The host may have died.
            _ = rustix::net::send(control, &[0], rustix::net::SendFlags::NOSIGNAL);
        }
        while self.reap() {
            let sources = [stop_requests.as_fd(), child_exits.as_fd()].into_iter().chain(outputs.readers());
            let ready = wait_for(sources, self.until_next_watch())?;
            match ready[..] {
                [true, ..] => break,
                [_, true, ..] => {
                    _ = rustix::io::read(child_exits, &mut [0; size_of::<libc::signalfd_siginfo>()])?
                }
                _ => outputs.discard(),
            }
            self.watch_if_due();
        }
        Ok(())
    }

    /// Waits for something to happen and deals with it. Says whether to go on.
    fn handle_events(
        &mut self,
        control: &UnixStream,
        stops: &[OwnedFd],
        child_exits: &OwnedFd,
    ) -> io::Result<bool> {
        let channels = self.commands.iter().filter(|command| command.killed.is_none());
        let sources = stops.iter().map(AsFd::as_fd).chain([control.as_fd(), child_exits.as_fd()]);
        let sources = sources.chain(channels.map(|command| command.channel.as_fd()));
        let ready = wait_for(sources, self.until_next_watch())?;
        let (stopped, ready) = ready.split_at(stops.len());
        if stopped.contains(&true) {
            return Ok(false);
        }
        let [has_request, has_exit, abandoned @ ..] = ready else { return Ok(false) };

        let channels = self.commands.iter_mut().filter(|command| command.killed.is_none());
        for (command, _) in channels.zip(abandoned).filter(|(_, abandoned)| **abandoned) {
            command.killed = Some(tree::kill_tree(command.id));
        }
        if *has_exit {
            rustix::io::read(child_exits, &mut [0; size_of::<libc::signalfd_siginfo>()])?;
            self.reap();
        }
        if *has_request {
            self.start(protocol::receive_descriptors(control)?, stops);
        }
        self.watch_if_due();
        Ok(true)
    }

    fn start(&mut self, descriptors: Vec<OwnedFd>, stops: &[OwnedFd]) {
        let mut descriptors = descriptors.into_iter();
        let Some(channel) = descriptors.next().map(UnixStream::from) else { return };
        // The host may have given the command up already.
        let Ok(Request { argv, variables }) = protocol::read(UnlessStopped { channel: &channel, stops })
        else {
            return;
        };
        let Some((program, arguments)) = argv.split_first() else { return };
        if let Some(outputs) = &mut self.job_outputs {
            descriptors.as_slice().iter().take(2).for_each(|writer| outputs.hold(writer));
        }
        let mut stream = || descriptors.next().map_or_else(Stdio::null, Stdio::from);
        let mut command = Command::new(program);
        command.args(arguments).envs(variables).current_dir(&self.workspace);
        command.stdout(stream()).stderr(stream()).stdin(stream());
        match spawn(command, self.descriptor_limit, self.watchdog.cgroup.as_ref()) {
            Ok(id) => {
                self.commands.push(RunningCommand {
                    id,
                    channel,
                    killed: None,
                    limit: self.unreported.take(),
                });
                if self.watchdog.is_needed() {
                    self.watchdog.note_new_command();
                    self.next_watch.get_or_insert_with(|| Instant::now() + WATCH_INTERVAL);
                }
            }
            Err(error) => report(&channel, &Exit::not_started(&error).into()),
        }
    }

    /// Collects the children that have died, and says whether any are left.
    fn reap(&mut self) -> bool {
        let mut ended = Vec::new();
        let any_left = loop {
            match process::wait(WaitOptions::NOHANG) {
                Ok(Some((id, status))) => {
                    ended.extend(
                        self.commands
                            .extract_if(.., |command| command.id == id)
                            .map(|command| (command, status)),
                    );
                }
                other => break other.is_ok(),
            }
        };
        let kernel_kill = self.watchdog.kernel_kill();
        if let Some(note) = kernel_kill.clone().filter(|_| ended.is_empty()) {
            self.tell_commands(note);
        }
        for (RunningCommand { channel, killed, limit, .. }, status) in ended {
            let limit = kernel_kill.clone().or(limit);
            let exit = match killed {
                Some(confirmed) => Exit::Killed { confirmed },
                None => Exit::from_status(status.exit_status(), status.terminating_signal()),
            };
            let limit = match exit {
                Exit::Code(code) => limit.or_else(|| self.watchdog.limits.explain_exit(code)),
                _ => limit,
            };
            report(&channel, &Ending { exit, limit, leaves_jobs: any_left });
        }
        any_left
    }

    fn until_next_watch(&self) -> Option<Duration> {
        self.next_watch.map(|at| at.saturating_duration_since(Instant::now()))
    }

    fn watch_if_due(&mut self) {
        if self.next_watch.is_none_or(|at| Instant::now() < at) {
            return;
        }
        let Some(note) = self.watchdog.enforce() else {
            self.next_watch = self.reap().then(|| Instant::now() + WATCH_INTERVAL);
            return;
        };
        // After a kill it looks again soon, since one kill may not have been enough.
        self.next_watch = Some(Instant::now() + WATCH_INTERVAL / 10);
        self.tell_commands(note);
    }

    fn tell_commands(&mut self, note: String) {
        for command in &mut self.commands {
            command.limit = Some(note.clone());
        }
        self.unreported = self.commands.is_empty().then_some(note);
    }
}

/// Reads a request, and gives up at a stop: a host that hangs in mid-request must not delay it.
struct UnlessStopped<'a> {
    channel: &'a UnixStream,
    stops: &'a [OwnedFd],
}

impl Read for UnlessStopped<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let sources = self.stops.iter().map(AsFd::as_fd).chain([self.channel.as_fd()]);
        match wait_for(sources, None)?.iter().position(|ready| *ready) {
            Some(first) if first == self.stops.len() => self.channel.read(buffer),
            _ => Ok(0),
        }
    }
}

/// Says which of `sources` are readable, once any is or `limit` is over.
fn wait_for<'a>(
    sources: impl Iterator<Item = BorrowedFd<'a>>,
    limit: Option<Duration>,
) -> io::Result<Vec<bool>> {
    let mut polled: Vec<_> = sources.map(|source| PollFd::from_borrowed_fd(source, PollFlags::IN)).collect();
    let limit = limit.and_then(|limit| Timespec::try_from(limit).ok());
    rustix::io::retry_on_intr(|| rustix::event::poll(&mut polled, limit.as_ref()))?;
    Ok(polled.iter().map(|source| !source.revents().is_empty()).collect())
}

fn report(mut channel: &UnixStream, ending: &Ending) {
    // A host that no longer listens needs no answer.
    _ = protocol::encode(ending).and_then(|message| channel.write_all(&message));
}

#[expect(unsafe_code)]
fn spawn(mut command: Command, descriptor_limit: Rlimit, cgroup: Option<&Membership>) -> io::Result<Pid> {
    let members = cgroup.map(Membership::members_file).transpose()?;
    let prepare = move || {
        members.as_ref().map_or(Ok(()), |mut members| members.write_all(b"0"))?;
        process::setsid()?;
        process::setrlimit(Resource::Nofile, descriptor_limit)?;
        // This lasts through `exec`, so the command's orphans stay beneath it while it runs.
        process::set_child_subreaper(Some(process::getpid()))?;
        block_signals(libc::sigemptyset).map(drop)
    };
    // SAFETY: `prepare` makes only system calls, which are safe between `fork` and `exec`.
    unsafe { command.pre_exec(prepare) };
    command.spawn().map(|child| Pid::from_child(&child))
}

/// Blocks every signal that can be blocked, and returns a descriptor that is readable after a child's exit.
#[expect(unsafe_code)]
pub(super) fn catch_signals() -> io::Result<OwnedFd> {
    let mut set = block_signals(libc::sigfillset)?;
    // SAFETY: `set` is a valid signal set, and `signalfd` returns a new descriptor.
    unsafe {
        // If the host ignores this signal, the kernel would reap children and lose their exit codes.
        libc::signal(libc::SIGCHLD, libc::SIG_DFL);
        libc::sigemptyset(&mut set);
        libc::sigaddset(&mut set, libc::SIGCHLD);
        Ok(OwnedFd::from_raw_fd(checked(libc::signalfd(-1, &set, libc::SFD_CLOEXEC))?))
    }
}

#[expect(unsafe_code)]
fn block_signals(fill: unsafe extern "C" fn(*mut libc::sigset_t) -> i32) -> io::Result<libc::sigset_t> {
    // SAFETY: zeroes are a valid signal set, and `fill` is one of the C library's functions that set one up.
    unsafe {
        let mut set = mem::zeroed();
        fill(&mut set);
        checked(libc::sigprocmask(libc::SIG_SETMASK, &set, ptr::null_mut())).map(|_| set)
    }
}
