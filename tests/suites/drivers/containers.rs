//! Runs in real containers.

use super::*;

#[test]
#[ignore = "needs rootless Podman"]
fn a_run_in_an_image_parks_with_its_container_stopped_and_goes_on_with_its_files() {
    let world = Engine::new(World::new().script([
        calls([shell(
            "echo $GIVEN $TURNHOST_RUN_ID > /etc/kept; echo made > made; sleep 600 > /dev/null 2>&1 &",
        )]),
        calls([call("edit", json!({"path": "/etc/kept", "old": "hidden-value", "new": "edited"}))]),
        calls([shell("cat /etc/kept")]),
        say("Done."),
    ]));
    let parked = world.run(&["--image", BUSYBOX, "--ask", "edit", "--env", "GIVEN=hidden-value"]).exits(3);
    let (run, sandbox, started) = (parked.id(), sandbox_of(&parked), &parked.all("run.started")[0]);
    assert_eq!(
        ["driver", "image", "sandbox_level"].map(|field| text(&started[field])),
        ["podman", BUSYBOX, "container"]
    );
    let (name, status) = world.container(&sandbox).unwrap();
    assert_has(&status, "Exited");
    assert!(!world.podman(&["inspect", &name]).contains("hidden-value"));
    let owner = |path: &Path| path.metadata().unwrap().uid();
    assert_eq!(owner(&world.workspace().join("made")), owner(&world.workspace()));

    world.cli(&["approve", &run]).exits(0);
    let last = world.resume(&run, &[]).exits(0).outputs().pop().unwrap();
    assert_has(&last, &format!("edited {run}\n[The background jobs of earlier commands ended"));
    assert_eq!(world.sandboxes()[0]["image"], BUSYBOX);
    world.cli(&["sandbox", "stop", &sandbox]).exits(0);
    assert_eq!(world.container(&sandbox), None);
}

#[test]
#[ignore = "needs rootless Podman"]
fn without_a_workspace_tools_have_the_images_user_folder_and_variables() {
    let world = Engine::new(
        World::new().log_wire().script([calls([shell("id -u; pwd; echo $FROM_IMAGE")]), say("Done.")]),
    );
    let ran = world.cli(&["run", "--json", "--image", APP, "Do the task."]).exits(0);
    assert_eq!(ran.outputs(), ["1234\n/app\nyes\n"]);
    assert_eq!(ran.each("run.started", "workspace"), ["/app"]);
    assert!(!world.files_with("Answer in Latin.").iter().all(|file| !file.starts_with(world.home())));
}

#[test]
#[ignore = "needs rootless Podman"]
fn a_killed_container_or_host_repeats_no_effect_and_gc_leaves_nothing() {
    let effect = |name| shell(&format!("echo {name} >> effects; touch {name}; sleep 600"));
    let world = Engine::new(World::new().script([
        calls([effect("first")]),
        calls([effect("second")]),
        calls([shell("ps | grep -c 'sleep 60[0]' || true")]),
        say("Done."),
    ]));
    let mut live = world.start(&["--image", BUSYBOX]);
    let sandbox = text(&live.until("run.started")["sandbox"]).to_owned();
    world.wait_for_file("first");
    world.podman(&["kill", &world.container(&sandbox).unwrap().0]);
    world.wait_for_file("second");
    let run = live.crash().id();
    wait_until("the container stops", || world.container(&sandbox).unwrap().1.contains("Exited"));

    world.resume(&run, &[]).exits(0);
    let journal = world.journal(&run);
    assert_eq!(journal.statuses(), ["unknown", "unknown", "ok"]);
    assert_eq!((&journal.outputs()[2][..], &world.read("effects")[..]), ("0\n", "first\nsecond\n"));

    // One container has lost its claim, and another has only this store's name.
    let (name, _) = world.container(&sandbox).unwrap();
    let owner = name.split('-').nth(1).unwrap();
    let [orphan, foreign] = ["1", "2"].map(|last| format!("00000000-0000-4000-8000-00000000000{last}"));
    let create = |id: &str, label: &str| {
        world.podman(&[
            "create",
            "--pull=never",
            "--label",
            label,
            &format!("--name=turnhost-{owner}-{id}"),
            BUSYBOX,
            "true",
        ])
    };
    create(&orphan, &format!("turnhost.owner={owner}"));
    create(&foreign, "turnhost.owner=another");
    world.cli(&["gc", "--older-than", "0s"]).exits(0);
    let left = world.podman(&["ps", "-a", "--filter", &format!("name={owner}"), "--format={{.Names}}"]);
    assert_eq!((left.trim(), world.sandboxes().len()), (&format!("turnhost-{owner}-{foreign}")[..], 0));
    world.podman(&["rm", left.trim()]);
}

#[test]
#[ignore = "needs rootless Podman"]
fn a_turn_in_debian_installs_fixes_and_pushes_with_a_token_that_is_not_in_the_container() {
    const TOKEN: &str = "token-0123456789abcdef";
    let (world, served) = (World::new(), tempfile::tempdir().unwrap());
    let mut prepare = world.program("sh");
    prepare.env("SERVED", served.path()).args(["-ec", r#"
        git init -q -b main; echo 'test "$(answer)" = 41' > test.sh; git add .; git -c user.name=a -c user.email=a@b commit -qm first
        cd "$SERVED"; git init -q --bare repo.git; mkdir -p package/DEBIAN package/usr/bin; chmod 755 package/DEBIAN
        printf '#!/bin/sh\necho 42\n' > package/usr/bin/answer; chmod 755 package/usr/bin/answer
        printf 'Package: answer\nVersion: 1\nArchitecture: all\nMaintainer: a <a@b>\nDescription: a\n' > package/DEBIAN/control
        dpkg-deb --build package answer.deb; cp package/DEBIAN/control Packages
        printf 'Filename: answer.deb\nSize: %s\nSHA256: %.64s\n' $(wc -c < answer.deb) "$(sha256sum answer.deb)" >> Packages"#]);
    Live::start(prepare).finish().exits(0);
    let root = served.path().to_owned();
    let index = Service::start(move |request| {
        let file = fs::read(root.join(request.uri().path().rsplit('/').next().unwrap()));
        let response = hyper::Response::builder().status(if file.is_ok() { 200 } else { 404 });
        response.body(file.unwrap_or_default().into()).unwrap()
    });
    let git = Service::git(served.path().into(), format!("Bearer {TOKEN}"));
    let (source, remote) = (index.url("/"), git.url("/repo.git"));
    let world = world.env("GIT_TOKEN", TOKEN).config(&format!(
        "[credentials.git]\nurl = '{remote}'\nfrom_env = 'GIT_TOKEN'\nheader = 'Authorization: Bearer {{}}'"
    ));
    let world = Engine::new(world.script([
        calls([shell(&format!("echo 'deb [trusted=yes] {source} ./' > /etc/apt/sources.list; apt-get update && apt-get install -y answer"))]),
        calls([shell("sh test.sh")]),
        calls([call("edit", json!({"path": "test.sh", "old": "41", "new": "42"}))]),
        calls([shell(&format!("sh test.sh && git commit -qam fixed && git push -q {remote} main"))]),
        calls([shell("touch .git/hooks/pre-commit || git config core.pager x || mv .git old")]),
        calls([shell("! grep -rls 'token-012345678[9]' /proc/*/environ /etc /root /tmp /.turnhost/stamp . | grep .")]),
        say("Done."),
    ]));
    let ran = world
        .run(&["--image", DEBIAN, "--credential", "git", "--allow-host", &index.address.to_string()])
        .exits(0);
    assert_eq!(ran.statuses(), ["ok", "error", "ok", "ok", "error", "ok"], "{:?}", ran.outputs());
    assert!(served.path().join("repo.git/refs/heads/main").exists());
    assert!(!world.podman(&["inspect", &world.container(&sandbox_of(&ran)).unwrap().0]).contains(TOKEN));
}

#[test]
#[ignore = "needs rootless Podman"]
fn a_missing_engine_image_or_driver_stops_the_start_with_the_remedy() {
    let world = Engine::new(World::new().script([say("Done.")]));
    world.run(&["--image", "localhost/missing"]).refused(&["localhost/missing", "pull or build"]);
    world.run(&["--driver", "podman"]).refused(&["needs an image", "--image"]);
    world.run(&["--driver", "local", "--image", BUSYBOX]).refused(&["runs no image"]);
    world.run(&["--driver", "podmann"]).refused(&["podman"]);
    world.run(&["--image=--privileged"]).refused(&["not an image's name"]);
    assert_eq!(world.sandboxes(), [Value::Null; 0]);
    let bare = World::new().script([say("Done.")]).env("PATH", "/nowhere");
    bare.run(&["--image", BUSYBOX]).refused(&["neither podman nor docker"]);
}

#[test]
#[ignore = "needs rootless Podman, and TEST_EMBEDDER"]
fn the_refund_example_has_its_tools_in_an_image_with_no_turnhost_executable() {
    let refund = call("refund", json!({ "order": 42, "cents": 1999 }));
    let world = World::new().script([
        calls([shell("busybox | head -1 > /tmp/seen")]),
        calls([refund]),
        calls([shell("cat /tmp/seen")]),
        say("Done."),
    ]);
    let embedder = world.path("embedder");
    fs::copy(std::env::var("TEST_EMBEDDER").unwrap(), &embedder).unwrap();
    let world = Engine::new(world.env("TURNHOST_IMAGE", BUSYBOX).env("TURNHOST_ISOLATION", "container"));
    let start = || Live::start(world.program(&embedder)).finish().exits(0).stdout;
    assert!(start().starts_with("parked"));
    assert_has(&start(), "paid 1999 cents");
    let run = world.cli(&["runs", "--json"]).events().remove(0);
    assert_has(&world.journal(text(&run["run"])).outputs().pop().unwrap(), "BusyBox");
}
