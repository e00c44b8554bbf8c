//! Files go in and out over HTTP wherever the workspace is: mounted, copied, or only in an image.

use super::*;

#[test]
#[ignore = "needs rootless Podman and sshd"]
fn files_move_before_during_and_after_a_run_in_containers_and_over_ssh() {
    for flags in [&["--image", BUSYBOX][..], &["--image", APP], &["--driver", "box"]] {
        let world = with_ssh(World::new().script([
            calls([write("asked", "")]),
            calls([shell(
                "cp in/large out; echo more >> note; ln -s /etc/passwd link; touch ready; sleep 600",
            )]),
        ]));
        let sandbox = world.create_sandbox(flags);
        let (server, files) = (world.serve(&[]), format!("/v1/sandboxes/{sandbox}/files"));
        let large: Vec<_> = (0..(1 << 20) + 9).map(|index| (index % 251) as u8).collect();
        server.put(&format!("{files}/in/large"), &large).json(200);

        let path = server.start(json!({ "sandbox": sandbox, "ask": ["write"] }));
        let parked = server.settle(&path);
        server.put(&format!("{files}/note"), b"given\n").json(200);
        server.put(&format!("{files}/.git/config"), b"").problem(403, "forbidden");
        let call = text(&parked["pending"][0]["call"]);
        server.post(&format!("{path}/approvals/{call}"), json!({ "decision": "approve" })).json(200);

        // The command never ends by itself, so its files have not been copied back.
        let mut events = server.get(&format!("{path}/events"));
        (0..2).for_each(|_| drop(events.until("tool.started")));
        wait_until("the command has written", || server.get(&format!("{files}/ready")).status == 200);
        assert!(server.get(&format!("{files}/out")).bytes(200) == large, "{flags:?}");
        server.get(&format!("{files}/link")).problem(403, "forbidden");
        server.put(&format!("{files}/note"), b"").problem(409, "sandbox_busy");
        assert_eq!(server.get(&path).json(200)["status"], "running");
        world.cli(&["cancel", text(&parked["run"])]).exits(0);

        assert_eq!(server.get(&format!("{files}/note")).text(200), "given\nmore\n", "{flags:?}");
        assert_eq!(server.get(&format!("{files}/in")).json(200)["entries"][0]["bytes"], large.len());
        server.get(&format!("{files}/none")).problem(404, "not_found");
        let is_stopped = || world.container(&sandbox).is_none_or(|(_, status)| status.starts_with("Exited"));
        wait_until("no container is left running", is_stopped);
        server.stop();
    }
}

#[test]
#[ignore = "needs ip, which is installed with Podman"]
fn a_call_is_listed_for_approval_although_its_place_does_not_answer() {
    let world = with_own_driver(r#"[ ! -e "$PLACES.silent" ] || exec sh -c 'cat >/dev/null; :'"#)
        .script([calls([write("/only/in/the/place", "")])]);
    let server = world.serve(&[]);
    let path = server.start(json!({ "driver": "own", "ask": ["write"] }));
    server.settle(&path);
    fs::write(world.path("places.silent"), "").unwrap();
    let listed = &server.get(&format!("{path}/approvals")).json(200)["approvals"][0];
    assert_eq!((text(&listed["tool"]), &listed["diff"]), ("write", &Value::Null));
}
