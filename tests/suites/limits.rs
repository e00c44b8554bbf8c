//! A sandbox's limits hold however memory and disk are taken, and watching them costs little.

use std::{fs, os::unix::fs::MetadataExt, path::Path, thread, time::Duration};

use crate::support::*;

fn limited(level: &str) -> World {
    World::new()
        .env("TURNHOST_SANDBOX_LEVEL", level)
        .config("[sandbox]\nmax_memory_mib = 64\nmax_file_mib = 32")
}

/// Fills this many segments of 16 MiB, and lets go of each.
fn fill_segments(count: usize) -> String {
    format!(
        "import ctypes, time
libc = ctypes.CDLL(None); libc.shmat.restype = ctypes.c_void_p
for _ in range({count}):
    address = ctypes.c_void_p(libc.shmat(libc.shmget(0, 16 << 20, 0o600), None, 0))
    ctypes.memset(address, 1, 16 << 20); libc.shmdt(address)"
    )
}

#[test]
fn memory_that_no_process_has_mapped_counts() {
    let files = python(
        "import ctypes, os, time
ctypes.CDLL(None).prctl(4, 0)
for _ in range(128): os.write(os.memfd_create('held'), bytes(1 << 20))
time.sleep(999)",
    );
    // Mapped and held, it counts once.
    let fitting = python(
        "import mmap, os, time
file = os.memfd_create('mapped'); os.ftruncate(file, 32 << 20)
view = mmap.mmap(file, 32 << 20)
for _ in range(32): view.write(bytes(1 << 20))
time.sleep(0.5)",
    );
    for level in LEVELS {
        let ran = limited(level).commands(&[&files, &fitting]).run(&[]).exits(0);
        assert_eq!(ran.statuses(), ["error", "ok"], "{:?}", ran.outputs());
        assert_has(&ran.outputs()[0], "sandbox.max_memory_mib");
    }
    let gone = "until test $(wc -l < /proc/sysvipc/shm) -le 5; do sleep 0.1; done";
    let held = python(&format!("{}\ntime.sleep(999)", fill_segments(8)));
    let left = format!("for _ in 1 2 3 4 5 6; do\n{}\ndone; {gone}", python(&fill_segments(1)));
    for command in [held, left] {
        let ran = limited("full").commands(&[&command, gone]).run(&[]).exits(0);
        assert_has(&ran.outputs().concat(), "sandbox.max_memory_mib");
        assert_eq!(ran.statuses()[1], "ok");
    }
}

#[test]
fn space_cannot_be_reserved_past_the_limit_on_a_file() {
    let refused = ["-l 64M", "-n -l 64M", "-n -l 4G", "-n -o 64M -l 1M"]
        .map(|flags| format!("touch a; fallocate {flags} a"));
    for level in LEVELS {
        let mut commands: Vec<_> = refused.iter().map(String::as_str).collect();
        commands.push("fallocate -l 20M b && fallocate -n -l 1M b && fallocate -p -l 20M b");
        let world = limited(level).commands(&commands);
        let ran = world.run(&[]).exits(0);
        ran.outputs()[..4].iter().for_each(|output| assert_has(output, "sandbox.max_file_mib"));
        assert_eq!(ran.statuses()[4], "ok");
        assert_eq!(world.workspace().join("a").metadata().unwrap().blocks(), 0);
    }
}

#[test]
fn an_idle_sandbox_reads_nothing_and_is_watched_again_when_it_wakes() {
    let wakes = "mkfifo wake; touch began; read line < wake; for _ in $(seq 30); do sleep 999 & done; wait";
    let world = World::new().env("TURNHOST_SANDBOX_LEVEL", "reduced").config("sandbox.max_processes = 20");
    let world = world.commands(&[wakes]);
    let live = world.start(&[]);
    world.wait_for_file("began");
    let supervisors = processes_with("turnhost/supervisor/");
    let supervisor = world.processes().into_iter().find(|id| supervisors.contains(id)).unwrap();
    // The kernel's count of its reads. Only root may see that, so others go by the time that it has been on a CPU.
    let activity = || match fs::read_to_string(format!("/proc/{supervisor}/io")) {
        Ok(counts) => counts,
        Err(_) => fs::read_to_string(format!("/proc/{supervisor}/stat"))
            .unwrap()
            .split(' ')
            .skip(13)
            .take(2)
            .collect(),
    };
    wait_until("the supervisor rests", || {
        let before = activity();
        thread::sleep(Duration::from_secs(1));
        activity() == before
    });
    fs::write(world.workspace().join("wake"), "\n").unwrap();
    assert_has(&live.finish().exits(0).outputs()[0], "sandbox.max_processes");
}

#[test]
#[ignore = "needs root and a cgroup of version 2 with its memory, as in the VM of tests/kernel/run"]
fn a_delegated_cgroup_holds_memory_that_nothing_else_can_see() {
    // The files are in flight on a socket, so no process holds them.
    let hides = python(
        "import os, socket
ours, theirs = socket.socketpair()
for _ in range(16):
    file = os.memfd_create('hidden')
    for _ in range(16): os.write(file, bytes(1 << 20))
    socket.send_fds(ours, [b'x'], [file]); os.close(file)
print('unlimited')",
    );
    for level in LEVELS {
        let cgroup = Path::new("/sys/fs/cgroup").join(format!("test-{}-{level}", std::process::id()));
        fs::create_dir(&cgroup).unwrap();
        let world = limited(level).commands(&[&hides, "cat /proc/self/cgroup"]);
        let mut host = world.program("sh");
        host.args(["-c", "echo 0 > $0/cgroup.procs && exec \"$@\""]).arg(&cgroup);
        host.args([env!("CARGO_BIN_EXE_turnhost"), "run", "--json", "Go."]);
        let outputs = Live::start(host).finish().exits(0).outputs();
        assert!(
            outputs[0].contains("sandbox.max_memory_mib") && !outputs[0].contains("unlimited"),
            "{outputs:?}"
        );
        assert_has(&outputs[1], &format!("{level}/turnhost-"));
        // This fails if a session's cgroup is left.
        fs::remove_dir(cgroup.join("turnhost-host")).and_then(|()| fs::remove_dir(&cgroup)).unwrap();
    }
}
