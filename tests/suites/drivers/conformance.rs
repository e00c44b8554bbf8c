//! Sound drivers pass `driver check`, and broken ones fail it.

use super::*;

#[test]
fn the_local_driver_conforms_at_both_levels() {
    for level in LEVELS {
        conforms(&World::new().env("TURNHOST_SANDBOX_LEVEL", level), &["local"]);
    }
}

#[test]
#[ignore = "needs rootless Podman"]
fn podman_conforms_with_busybox() {
    conforms(&Engine::new(World::new()), &["podman", "--image", BUSYBOX]);
}

#[test]
#[ignore = "needs rootless Podman"]
fn podman_conforms_with_debian() {
    conforms(&Engine::new(World::new()), &["podman", "--image", DEBIAN]);
}

#[test]
#[ignore = "needs rootless Podman, whose service stands in for dockerd"]
fn the_docker_client_conforms() {
    let world = World::new();
    let socket = world.path("api.sock");
    let address = format!("unix://{}", socket.display());
    let world = Engine::new(world.env("DOCKER_HOST", &address));
    let mut service = world.program("podman");
    service.args(["system", "service", "--time=60", &address]);
    let _service = Live::start(service);
    wait_until("the service listens", || socket.exists());
    conforms(&world, &["docker", "--image", BUSYBOX]);
}

#[test]
#[ignore = "needs ip, which is installed with Podman"]
fn a_short_script_is_a_driver() {
    assert!(
        fs::read_to_string(repository().join("host/examples/drivers/unshare")).unwrap().lines().count() < 60
    );
    conforms(&with_own_driver(""), &["own"]);
}

#[test]
#[ignore = "needs ip, which is installed with Podman"]
fn a_script_conforms_with_the_workspace_copied() {
    conforms(&with_copying_driver(r#"[ -z "${TURNHOST_WORKSPACE:-}" ] || exit 9"#), &["own"]);
}

#[test]
#[ignore = "needs sshd, and the user that has Podman"]
fn ssh_conforms() {
    conforms(&with_ssh(World::new()), &["box"]);
}

#[test]
#[ignore = "needs ip, which is installed with Podman"]
fn broken_drivers_fail_the_suite() {
    for (fault, scenario) in [
        ("[ $1 != attach ] || echo Welcome", "commands"),
        ("[ $1 != destroy ] || exit 0", "removal"),
        ("[ $1 != attach ] || rm -f $PLACES/$2/root/kept", "parking"),
        (
            "[ $1 != attach ] || { cd $TURNHOST_EXECUTOR; export HOME=$PLACES/$2/root TMPDIR=$PLACES/$2/tmp; shift 2; exec \"$@\"; }",
            "confinement",
        ),
    ] {
        let failed = failures(&with_own_driver(fault), &["own"]);
        assert!(failed.iter().any(|result| result["scenario"] == scenario), "{fault}: {failed:?}");
    }
}
