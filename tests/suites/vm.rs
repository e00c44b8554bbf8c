//! The driver `qemu`, with a real guest on an emulated processor. The model is a script.

use std::fs;

use serde_json::json;

use super::drivers::{REPORT, conforms, has_snapshots_and_runs_a_program, reuses_its_place};
use crate::support::*;

/// A world whose default driver is `qemu`. Dropping it ends its machines, since their folders go.
fn with_machines(world: World, flags: &[&str]) -> World {
    let [guest, drivers] = ["TEST_VM_GUEST", "TEST_DRIVERS_BIN"].map(|name| std::env::var(name).expect(name));
    let [kernel, initrd] = ["kernel", "initrd"].map(|file| format!("--{file}={guest}/{file}"));
    let args = json!([&[&kernel, &initrd, "--accel=tcg", "--cpus=1", "--memory-mib=1024"], flags].concat());
    let table = format!("[drivers.qemu]\nkind = 'command'\nimage = '{guest}/root.ext4'\nargs = {args}");
    let (path, data) = (format!("{guest}/bin:{drivers}:/usr/bin:/bin"), world.path("data"));
    world.config(&format!("driver = 'qemu'\n{table}")).env("PATH", path).env("XDG_DATA_HOME", data)
}

fn machines(world: &World) -> usize {
    fs::read_dir(world.path("data/turnhost-qemu")).map_or(0, Iterator::count)
}

#[test]
#[ignore = "needs TEST_VM_GUEST and TEST_DRIVERS_BIN, which tests/run sets"]
fn a_real_guest_conforms() {
    let world = with_machines(World::new(), &[]);
    conforms(&world, &["qemu"]);
    assert_eq!(machines(&world), 0);
    wait_until("no process is left", || world.processes().is_empty());
}

#[test]
#[ignore = "needs TEST_VM_GUEST and TEST_DRIVERS_BIN, which tests/run sets"]
fn a_machine_has_its_own_kernel_and_no_network_and_keeps_its_files_while_it_is_off() {
    let world = with_machines(World::new().commands(&[REPORT]), &["--idle-seconds=5"]);
    let sandbox = reuses_its_place(&world, &[]);
    wait_until("the idle machine is off", || world.processes().is_empty());
    let ran = world.exec(&sandbox, "uname -r | cut -c-4; ls /sys/class/net; wc -l < ~/uses").exits(0);
    assert_eq!(ran.stdout, "6.1.\nlo\n2\n");

    let lost = world.exec(&sandbox, "reboot -f; sleep 600");
    assert_ne!(lost.code, Some(0));
    assert_has(&lost.stderr, "outcome is unknown");
    world.cli(&["sandbox", "stop", &sandbox]).exits(0);
    assert_eq!(machines(&world), 0);
}

#[test]
#[ignore = "needs TEST_VM_GUEST and TEST_DRIVERS_BIN, which tests/run sets"]
fn a_machine_that_cannot_boot_says_why() {
    for (flag, cause) in [
        ("--kernel=/absent", "/absent is not the absolute path of a file"),
        ("--cpus=0", "is not a whole number above 0"),
        ("--kernel=/etc/passwd", "qemu: "),
        ("--initrd=/etc/passwd", "Unable to mount root fs"),
    ] {
        let world = with_machines(World::new(), &[flag]);
        let sandbox = world.create_sandbox(&[]);
        assert_has(&world.exec(&sandbox, "true").stderr, cause);
        world.cli(&["sandbox", "stop", &sandbox]).exits(0);
        assert_eq!(machines(&world), 0);
    }
}

#[test]
#[ignore = "needs TEST_VM_GUEST and TEST_DRIVERS_BIN, which tests/run sets"]
fn snapshots_and_agent_programs_work_there() {
    has_snapshots_and_runs_a_program(with_machines(World::new(), &[]), &[]);
}
