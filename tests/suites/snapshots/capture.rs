//! What snapshots take, when, and what they leave out.

use std::io::Read;

use super::*;

#[test]
fn a_run_says_what_it_changed_and_diff_shows_it() {
    let edit = call("edit", json!({"path": "link", "old": "old", "new": "new"}));
    let world = World::new().script([
        calls([call("read", json!({"path": "README.md"}))]),
        calls([edit, write("new/deep/file", "made\n")]),
        calls([shell("rm -r docs; touch passing")]),
        calls([shell("rm passing")]),
        say("Done."),
    ]);
    world.as_user("mkdir docs; echo guide > docs/guide; echo old > README.md; ln -s README.md link");
    let ran = world.run(&[]).exits(0);
    assert_eq!(
        changes(&ran),
        [
            "2: modified README.md, added new/deep/file",
            "3: deleted docs/guide, added passing",
            "4: deleted passing"
        ]
    );
    let (run, net) = (ran.id(), ["modified README.md", "deleted docs/guide", "added new/deep/file"]);
    assert_eq!(
        (&ran.stopped()["files_changed"], listed(&world.show(&run)["files"])),
        (&json!(3), net.map(String::from).into())
    );
    assert_has(
        &world.cli(&["show", &run]).stdout,
        "3 files changed\n  modified  README.md\n  deleted   docs/guide",
    );
    assert_has(&world.diff(&run, &[]), "--- a/README.md\n+++ b/README.md\n@@ -1,1 +1,1 @@\n-old\n+new\n");
    assert_has(&world.diff(&run, &["--stat"]), " 3 files changed, 2 insertions(+), 2 deletions(-)");
    assert_eq!(world.diff(&run, &["--step", "1"]), "");
    world.cli(&["diff", &run, "--step", "6"]).refused(&["has 5 steps"]);
    assert_has(&world.cli(&["replay", &run]).exits(0).stdout, "all 5 model requests");
}

#[test]
fn the_first_snapshot_of_a_users_folder_says_what_it_copies_and_a_run_with_no_effect_takes_none() {
    let reading = World::new().script([calls([call("read", json!({"path": "a"}))]), say("Done.")]);
    reading.as_user("head -c 5000 /dev/zero > a");
    let ran = reading.run(&[]).exits(0);
    assert!(!ran.stdout.contains("files.") && reading.blob_bytes() == 0, "{}", ran.stdout);
    assert_eq!(reading.diff(&ran.id(), &[]), "");

    let world = reading.script([calls([write("b", "{step}")]), say("Done.")]);
    let run = || world.cli(&["run", "--workspace", ".", "Go"]).exits(0).stderr;
    let first = run();
    for words in [
        "copied into turnhost's store",
        "1 file, 5 KiB",
        "TURNHOST_SNAPSHOTS=off",
        "; 1 file changed",
        "turnhost diff",
    ] {
        assert_has(&first, words);
    }
    assert!(!run().contains("copied into"));
    assert!(!world.cli(&["run", "Go"]).exits(0).stderr.contains("copied into"));
}

#[test]
fn with_snapshots_off_nothing_is_stored_and_diff_and_undo_say_why() {
    let world = World::new().script(steps(&["echo x > a"])).env("TURNHOST_SNAPSHOTS", "off");
    let ran = world.run(&[]).exits(0);
    assert!(!ran.stdout.contains("files.") && world.blob_bytes() == 0);
    for command in ["diff", "undo"] {
        world.cli(&[command, &ran.id()]).refused(&["no snapshots", "TURNHOST_SNAPSHOTS"]);
    }
    world.env("TURNHOST_SNAPSHOTS", "maybe").run(&[]).refused(&["TURNHOST_SNAPSHOTS", "on or off"]);
}

#[test]
fn the_hosts_secrets_are_in_no_blob() {
    const KEY: &str = "sk-planted-0123456789abcdef";
    let world =
        World::new().env("OPENAI_API_KEY", KEY).script(steps(&["cp .env copy; rm .env; seq 500 > plain"]));
    let at = |name: &str| world.workspace().join(name);
    fs::write(at(".env"), format!("{}KEY={KEY}\n", "# padding\n".repeat(100))).unwrap();
    // Across the end of the first chunk.
    fs::write(at("large"), ["x".repeat((1 << 20) - 10), KEY.to_owned(), "y".repeat(99)].concat()).unwrap();
    fs::write(at(&format!("named-{KEY}")), "x").unwrap();
    std::os::unix::fs::symlink(KEY, at("link")).unwrap();
    let ran = world.run(&[]).exits(0);
    assert_eq!(changes(&ran), ["1: added plain"]);
    assert_eq!(ran.all("files.changed")[0]["left_out"], json!(["copy", "large", "link", "named-[secret]"]));

    assert_has(&world.cli(&["diff", &ran.id()]).exits(0).stderr, r#"missing: "copy", "large", "link""#);

    // An undo needs no key, and so may not know what it is.
    fs::remove_file(at(&format!("named-{KEY}"))).unwrap();
    let world = world.without("OPENAI_API_KEY");
    let undone = world.undo(&ran.id(), &[]);
    assert_has(&undone["left_out"].to_string(), r#"".env","copy""#);
    assert!(world.read("copy").contains(KEY) && !world.workspace().join("plain").exists());

    let store = rusqlite::Connection::open(world.store()).unwrap();
    let mut blobs = store.prepare("SELECT data FROM blobs").unwrap();
    let mut all = Vec::new();
    for data in blobs.query_map([], |row| row.get::<_, Vec<u8>>(0)).unwrap().map(Result::unwrap) {
        match data[0] {
            1 => _ = flate2::read::ZlibDecoder::new(&data[1..]).read_to_end(&mut all).unwrap(),
            _ => all.extend(data),
        }
    }
    let all = String::from_utf8_lossy(&all);
    assert!(all.contains("499\n500\n") && !all.contains(&KEY[..10]) && !all.contains(&KEY[10..]));
}

#[test]
fn a_patch_leaves_out_a_file_whose_content_has_become_a_secret() {
    const KEY: &str = "sk-planted-0123456789abcdef";
    let world = World::new().script(steps(&["cp key copy; touch plain"]));
    world.as_user(&format!("printf '\\0{KEY}' > key"));
    let run = world.run(&[]).exits(0).id();
    let patch = world.env("OPENAI_API_KEY", KEY).cli(&["diff", &run]).exits(0);
    assert!(patch.stdout.contains("b/plain") && !patch.stdout.contains("copy"), "{}", patch.stdout);
    assert_has(&patch.stderr, r#"they hold a secret: "copy""#);
}

#[test]
fn a_file_over_its_limit_is_left_out_and_a_workspace_over_its_own_gets_a_warning_and_no_snapshots() {
    let world = World::new().script(steps(&["echo more >> large; echo more >> small"]));
    world.as_user("truncate -s 1025K large; echo 1 > small");
    let world = world.config("sandbox.max_snapshot_file_mib = 1");
    let ran = world.run(&[]).exits(0);
    assert_eq!(changes(&ran), ["1: modified small"]);
    assert_eq!(world.undo(&ran.id(), &[])["left_out"], json!(["large"]));
    assert!(world.read("large").ends_with("more\n") && world.read("small") == "1\n");

    let mut world = world;
    for setting in ["max_snapshot_files", "max_snapshot_mib"] {
        world = world.config(&format!("sandbox.{setting} = 1"));
        let ran = world.run(&[]).exits(0);
        assert_eq!((ran.statuses(), ran.all("files.skipped").len()), (vec!["ok".to_owned()], 1));
        assert_has(&ran.warnings().concat(), setting);
        world.cli(&["undo", &ran.id()]).refused(&["no snapshots", "warnings"]);
    }

    let world =
        World::new().config("sandbox.max_snapshot_files = 5").script(steps(&["touch a", "touch $(seq 9)"]));
    let run = world.run(&[]).exits(0).id();
    let patch = world.cli(&["diff", &run]).exits(0);
    assert_has(&patch.stdout, "b/a\n");
    assert_has(&patch.stderr, "may be missing");
    fs::write(world.path("receipt"), world.cli(&["export", &run, "--format", "receipt"]).stdout).unwrap();
    let key = world.cli(&["key"]).stdout;
    world.as_user("rm $(seq 9)");
    let verify = ["verify", "../receipt", "--public-key", key.trim(), "--folder", "."];
    world.cli(&verify).refused(&["no snapshot", "up to 1"]);
    world.cli(&[&verify[..], &["--step", "1"]].concat()).exits(0);
}

#[test]
fn ignore_files_above_the_workspace_and_the_users_own_count_unless_they_ignore_the_workspace_itself() {
    let world =
        World::new().script(steps(&["touch kept.rs x.log notes.mine; mkdir -p built; touch built/x"]));
    let home = world.path("user");
    let world = world.env("HOME", home).without("XDG_CONFIG_HOME");
    world.as_user(
        "git init -q .; mkdir -p app scratch ../user/.config/git; echo '*.mine' > ../user/.config/git/ignore
         printf '\\357\\273\\277*.log\\r\\n/app/built/\\r\\nscratch\\r\\n' > .gitignore",
    );
    let run = |folder| changes(&world.cli(&["run", "--json", "--workspace", folder, "Go"]).exits(0));
    assert_eq!(run("app"), ["1: added kept.rs"]);
    assert_eq!(run("scratch"), ["1: added built/x, added kept.rs, added notes.mine, added x.log"]);
}

#[test]
fn what_a_background_job_writes_before_the_run_stops_is_the_runs() {
    let job = shell("(until [ -e go ]; do sleep 0.02; done; echo late > late) > /dev/null 2>&1 &");
    let gate = provider::Gate::default();
    let replies = [
        provider::Reply::calls([job]),
        provider::Reply::calls([write("go", "")]),
        provider::Reply::say("Done.").after(&gate),
    ];
    let model = provider::Provider::replying(replies);
    let world = World::new().provider(&model, provider::Api::Chat);
    let live = world.start(&[]);
    wait_until("the job has written", || world.read("late") == "late\n");
    gate.open();
    assert_eq!(listed(&world.show(&live.finish().exits(0).id())["files"]), ["added go", "added late"]);
}

#[test]
fn what_a_crash_interrupted_is_captured_at_the_resume() {
    let world = World::new().script(steps(&["rm precious; touch began; sleep 600"]));
    world.as_user("echo precious > precious");
    let mut live = world.start(&[]);
    let run = live.id();
    world.wait_for_file("began");
    live.crash();
    assert_eq!(changes(&world.resume(&run, &[]).exits(0)), ["1: added began, deleted precious"]);
    assert_has(&world.undo(&run, &[])["notes"].to_string(), "the run was interrupted");
    assert_eq!(world.as_user("ls; cat precious"), "precious\nprecious\n");
}

#[test]
fn a_cancelled_run_has_its_changes_captured() {
    let world = World::new().script(steps(&["touch began; sleep 600"]));
    let mut live = world.start(&[]);
    let run = live.id();
    world.wait_for_file("began");
    world.cli(&["undo", &run]).refused(&["has not finished", "turnhost cancel"]);
    world.cli(&["cancel", &run]).exits(0);
    assert_eq!(changes(&live.finish().exits(4)), ["1: added began"]);
}

#[test]
fn a_folder_is_checked_against_a_receipt_with_or_without_content() {
    let world = World::new()
        .script(steps(&["echo 2 > a; mkdir d; ln -s a d/l; touch x.log", "seq 80 | xargs touch"]));
    world.as_user("echo 1 > a; echo '*.log' > .gitignore; cp -a . ../before");
    let run = world.run(&[]).exits(0).id();
    let key = world.cli(&["key"]).stdout;
    world.as_user("cp -a . ../after; rm ../after/x.log; cp -a ../after ../changed; echo 3 > ../changed/a");
    world.as_user(
        "cp -a . ../hiding; cd ../hiding; touch evil .turnhost-draft-x; printf '.ignore\\nevil' > .ignore",
    );
    let reader = World::new();
    for format in ["receipt", "receipt-without-content"] {
        let receipt = world.cli(&["export", &run, "--format", format]).stdout;
        assert_eq!(receipt.contains("d/l"), format == "receipt");
        fs::write(reader.workspace().join("receipt"), receipt).unwrap();
        let verify = |folder: &str, flags: &[&str]| {
            let folder = world.path(folder).display().to_string();
            reader.cli(
                &[&["verify", "receipt", "--public-key", key.trim(), "--folder", &folder], flags].concat(),
            )
        };
        assert_has(&verify("after", &[]).exits(0).stdout, "matches its root");
        assert!(verify("work", &[]).exits(0).stdout.ends_with("not compared: x.log\n"));
        assert_has(
            &verify("hiding", &[]).exits(0).stdout,
            "not compared: .ignore, .turnhost-draft-x, evil, x.log\nthe run left out other paths",
        );
        verify("after", &["--step", "9"]).refused(&["has 3 steps"]);
        assert_has(&verify("changed", &[]).exits(1).stderr, "does not match");
        assert_has(&verify("before", &[]).exits(1).stderr, "before the run");
        verify("before", &["--step", "0"]).exits(0);
        verify("after", &["--step", "1"]).exits(1);
        verify("missing", &[]).refused(&["not a folder"]);
    }
    let script = repository().join("tests/receipt/root.py");
    let root = world.as_user(&format!("python3 '{}' ../after", script.display()));
    assert_eq!(
        root.trim(),
        world.journal(&run).each("files.changed", "root")[1],
        "as the manual describes it"
    );
}
