//! The start of a supervisor process: it confines itself, and commands inherit that.

use std::{
    io::{self, Write},
    net::{Ipv4Addr, TcpListener},
    os::{fd::AsFd, unix::net::UnixStream},
    path::Path,
};

use rustix::{
    process::{self, DumpableBehavior, Resource, Rlimit},
    thread::CapabilitySet,
};
use turnhost_contracts::SandboxLevel;

use super::{
    cgroup::Membership,
    protocol::{self, Plan, Ready},
    supervisor::{self, Supervisor},
    watchdog::Watchdog,
};
use crate::confine::{
    bpf::Filter,
    broker::{self, Broker, Loopback, Sockets},
    helper::Helper,
    landlock::{self, Landlock, Right},
    layout::DEVICES,
    namespaces,
    seccomp::{self, Confinement},
    step,
};

pub(super) const SUPERVISOR: Helper = Helper { name: c"turnhost/supervisor/" };

#[used]
#[expect(unsafe_code)]
#[unsafe(link_section = ".init_array")]
static CONSTRUCTOR: extern "C" fn() = before_main;

extern "C" fn before_main() {
    SUPERVISOR.take_over(|isolated| run(isolated.map(drop)));
}

/// The whole life of a supervisor. Its stdin is the control socket, and its stdout the FIFO for stopping it.
///
/// An error in `isolated` is passed on to the host, like any other of the set-up.
fn run(isolated: io::Result<()>) -> io::Result<()> {
    let child_exits = supervisor::catch_signals()?;
    let commands_descriptors = raise_descriptor_limit();
    let mut control = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let stop_requests = io::stdout().as_fd().try_clone_to_owned()?;
    let plan: Plan = protocol::read(&control)?;
    let lease_timer = protocol::receive_descriptors(&control)?.pop();
    let stops: Vec<_> = [stop_requests].into_iter().chain(lease_timer).collect();
    let mut cgroup = None;
    let confined = isolated.and_then(|()| {
        cgroup = step("open the cgroup", plan.cgroup.as_deref().map(Membership::open).transpose())?;
        confine(&plan)
    });
    let listener = confined.iter().flatten().map(AsFd::as_fd);
    protocol::send_descriptors(&control, &listener.collect::<Vec<_>>())?;
    let ready: Ready = confined.map(drop).map_err(|error| error.to_string());
    control.write_all(&protocol::encode(&ready)?)?;
    ready.map_err(io::Error::other)?;
    let watchdog = Watchdog::new(plan.limits, cgroup, plan.level == SandboxLevel::Full);
    Supervisor::new(plan.workspace, commands_descriptors, watchdog, plan.keeps_jobs).serve(
        &control,
        &stops,
        &child_exits,
    );
    Ok(())
}

/// Makes room for the broker, and returns the limit as it was.
fn raise_descriptor_limit() -> Rlimit {
    let limit = process::getrlimit(Resource::Nofile);
    let wanted = limit.maximum.unwrap_or(u64::MAX).min(broker::DESCRIPTORS_WANTED);
    // The broker keeps within whatever limit it has.
    _ = process::setrlimit(
        Resource::Nofile,
        Rlimit { current: limit.current.map(|now| now.max(wanted)), ..limit },
    );
    limit
}

/// Returns the listener for the proxy, if that has to be made in here.
fn confine(plan: &Plan) -> io::Result<Option<TcpListener>> {
    if plan.level == SandboxLevel::Full {
        // Files in memory count against a cgroup, and must leave room for a command that deletes them.
        let memory_mib =
            plan.limits.memory_mib.map(|mib| if plan.cgroup.is_some() { mib.div_ceil(2) } else { mib });
        namespaces::enter(&plan.layout, &plan.scratch, memory_mib)?;
    }
    // No command can now trace this process, or reach its memory or descriptors.
    process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    let listener = match plan.level {
        SandboxLevel::None => None,
        SandboxLevel::Full => confine_full(plan)?,
        _ => confine_reduced(plan)?,
    };
    process::set_child_subreaper(Some(process::getpid()))?;
    step("set limits", plan.limits.set())?;
    Ok(listener)
}

fn confine_full(plan: &Plan) -> io::Result<Option<TcpListener>> {
    let confinement = confinement(plan)?;
    let listener = plan.listen.then(|| TcpListener::bind((Ipv4Addr::LOCALHOST, 0))).transpose()?;
    // The root holds nothing but the layout and what is the sandbox's own.
    let own = namespaces::IN_MEMORY.map(|folder| (folder, Right::Write));
    restrict_paths(
        plan,
        &[&own[..], &[(namespaces::TERMINALS, Right::Device), ("/", Right::Read)]].concat(),
    )?;
    if confinement.landlock.guards_unix_sockets() || !broker::can_copy_descriptors() {
        landlock::keep_capabilities(CapabilitySet::empty())?;
        step("apply seccomp", seccomp::full(confinement)?.install())?;
    } else {
        let mut writable = plan.layout.writable.clone();
        writable.extend(namespaces::IN_MEMORY.map(Into::into));
        // With this, which counts only inside the namespaces, the broker's thread can serve a process that hides.
        landlock::keep_capabilities(CapabilitySet::SYS_PTRACE)?;
        let broker = Broker::start(writable, Sockets::new(None)?)?;
        landlock::keep_capabilities(CapabilitySet::empty())?;
        install_brokered(broker, confinement, seccomp::full)?;
    }
    Ok(listener)
}

fn confine_reduced(plan: &Plan) -> io::Result<Option<TcpListener>> {
    let confinement = confinement(plan)?;
    restrict_paths(plan, &[("/proc", Right::Read)])?;
    landlock::keep_capabilities(CapabilitySet::empty())?;
    let mut loopback = Loopback::new()?;
    let listener =
        step("listen for the proxy", plan.listen.then(|| loopback.listen_for_proxy()).transpose())?;
    let broker = Broker::start(plan.layout.writable.clone(), Sockets::new(Some(loopback))?)?;
    let guarded = [process::getpid().as_raw_pid(), broker.thread_id, plan.host as i32];
    install_brokered(broker, confinement, |confinement| seccomp::reduced(confinement, &guarded))?;
    Ok(listener)
}

fn confinement(plan: &Plan) -> io::Result<Confinement> {
    let file_bytes_max = plan.limits.file_bytes().unwrap_or(u64::MAX);
    let watches_memory = plan.limits.memory_mib.is_some() && plan.cgroup.is_none();
    Ok(Confinement { landlock: Landlock::detect()?, has_broker: false, watches_memory, file_bytes_max })
}

fn install_brokered(
    broker: Broker,
    confinement: Confinement,
    filter: impl Fn(Confinement) -> io::Result<Filter>,
) -> io::Result<()> {
    let installed = match filter(Confinement { has_broker: true, ..confinement })?.install_listening() {
        Ok(listener) => broker.serve(listener),
        // A process can have only one listener, and a sandbox around this one has it.
        Err(error) if error.raw_os_error() == Some(libc::EBUSY) => filter(confinement)?.install(),
        Err(error) => Err(error),
    };
    step("apply seccomp", installed)
}

fn restrict_paths(plan: &Plan, more: &[(&str, Right)]) -> io::Result<()> {
    let fixed = DEVICES.iter().map(|device| (*device, Right::Device)).chain(more.iter().copied());
    let readable = plan.layout.readable.iter().map(|path| (path.as_path(), Right::Execute));
    let writable = plan.layout.writable.iter().map(|path| (path.as_path(), Right::Write));
    landlock::restrict_paths(
        fixed.map(|(path, right)| (Path::new(path), right)).chain(readable).chain(writable),
    )
}
