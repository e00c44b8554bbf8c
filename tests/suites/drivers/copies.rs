//! Workspaces and files that are copied: over SSH, for a `command` driver, and with `sandbox cp`.

use super::*;

#[test]
#[ignore = "needs sshd, and the user that has Podman"]
fn a_copied_workspace_comes_back_without_git_data_and_spares_the_users_changes() {
    let work = r#"set -e; test "$(cat ignored)" = here; echo agent | tee both mine > "$(printf 'odd\377')"; rm -r gone kind; mkdir kind
        echo inner > kind/file; head -c 3000000 /dev/zero > large; chmod 750 large; ln -s mine link; echo x > sub/planted
        git add mine; git commit -qm second; echo x > .git/hooks/pre-commit; mkdir -p deep/.git; echo x > deep/.git/config"#;
    let world = with_ssh(World::new());
    world.as_user("mkdir gone sub ../elsewhere; touch both mine kind gone/a; echo here > ignored; echo ignored > .gitignore
        git init -q -b main; git add .; git -c user.name=a -c user.email=a@b commit -qm first");
    let sandbox = world.create_sandbox(&["--driver", "box", "--workspace", "."]);
    world.exec(&sandbox, "true").exits(0);
    // The user's changes come after the copy in, and before the copy back.
    let mut waiting = Live::start(world.exec_command(
        &sandbox,
        &[],
        &format!("{work}; echo done; until test -e go; do sleep 0.05; done"),
    ));
    assert_eq!(waiting.line().as_deref(), Some("done\n"));
    world.as_user("echo user > both; rmdir sub; ln -s ../elsewhere sub; touch $(echo ../places/*/turnhost-*/workspace)/go",
    );
    let said = waiting.finish().exits(0).stderr;
    assert_has(
        &said,
        r#"not copied back, since the host has changed them too, or cannot take them: "both", "sub/planted""#,
    );
    let found = world.as_user(
        r#"cat both link kind/file "$(printf 'odd\377')"; stat -c '%a %s' large; git log --format=%s
        ls -d gone .git/hooks/pre-commit deep/.git ../elsewhere/* .turnhost-* 2> /dev/null || true"#,
    );
    assert_eq!(found, "user\nagent\ninner\nagent\n750 3000000\nfirst\n");

    // A place that has been wiped is filled again, and is not taken for deletions.
    world.as_user("chmod -R u+w ../places; rm -r ../places/*/turnhost-*");
    assert_eq!(world.exec(&sandbox, "cat mine both").exits(0).stdout, "agent\nuser\n");
    assert_eq!(world.read("mine"), "agent\n");

    // What the workspace could not take outlasts the sandbox.
    world.cli(&["gc", "--older-than", "0s"]).exits(0);
    let rescued = "r=$(echo ../home/profiles/*/rescued/*); cat $r/files-*/both $r/files-*/sub/planted
        git fetch -q $r/commits.bundle main; git log -1 --format=%s FETCH_HEAD";
    assert_eq!((&world.as_user(rescued)[..], world.sandboxes().len()), ("agent\nx\nsecond\n", 0));
}

#[test]
#[ignore = "needs sshd, and the user that has Podman"]
fn over_ssh_a_cut_pipe_or_a_killed_host_repeats_no_effect_and_loses_no_file() {
    let effect = |name| shell(&format!("echo {name} >> effects; sleep 600"));
    let world =
        with_ssh(World::new().script([calls([effect("first")]), calls([effect("second")]), say("Done.")]));
    let await_effect = |name: &str| {
        wait_until("the effect", || {
            world.as_user("cat ../places/*/turnhost-*/workspace/effects || true").contains(name)
        });
    };
    let mut live = world.start(&["--driver", "box"]);
    let run = live.id();
    await_effect("first");
    let is_client =
        |pid: &u32| fs::read_to_string(format!("/proc/{pid}/comm")).is_ok_and(|name| name == "ssh\n");
    let client = world.processes().into_iter().find(is_client).unwrap();
    world.as_user(&format!("kill -9 {client}"));
    await_effect("second");
    live.crash();
    wait_until("every process ends", || world.processes().is_empty());

    world.resume(&run, &[]).exits(0);
    assert_eq!(world.journal(&run).statuses(), ["unknown", "unknown"]);
    assert_eq!(world.read("effects"), "first\nsecond\n");
    world.cli(&["gc", "--older-than", "0s"]).exits(0);
    assert_eq!((world.as_user("ls ../places/*"), world.sandboxes().len()), ("executors\n".to_owned(), 0));
}

#[test]
#[ignore = "needs sshd, and the user that has Podman"]
fn stopping_an_ssh_sandbox_under_a_live_command_brings_its_work_back_and_deletes_nothing() {
    let world = with_ssh(World::new());
    world.as_user("mkdir many; cd many; seq 2000 | xargs touch");
    let sandbox = world.create_sandbox(&["--driver", "box", "--workspace", "."]);
    let mut live = Live::start(world.exec_command(&sandbox, &[], "echo work > made; echo ready; sleep 600"));
    assert_eq!(live.line().as_deref(), Some("ready\n"));
    world.cli(&["sandbox", "stop", &sandbox]).exits(0);
    live.finish();
    assert_eq!(world.as_user("cat made; ls many | wc -l; ls ../places/*"), "work\n2000\nexecutors\n");
}

#[test]
#[ignore = "needs rootless Podman and sshd"]
fn files_and_folders_are_copied_in_and_out_with_every_driver() {
    let world = with_ssh(World::new());
    world.as_user(
        "mkdir -p tree/sub; echo one > tree/sub/file; chmod 750 tree/sub/file; ln -s /etc/passwd tree/link",
    );
    for flags in [["--driver", "local"], ["--image", BUSYBOX], ["--driver", "box"]] {
        let id = world.create_sandbox(&flags);
        let copy = |source: &str, destination: &str| {
            world.cli(&["sandbox", "cp", &source.replace("ID", &id), &destination.replace("ID", &id)])
        };
        copy("tree", "ID:renamed").exits(0);
        copy("tree/sub/file", "ID:~").exits(0);
        world
            .exec(&id, "cat ~/file >> renamed/sub/file; mkdir renamed/.git; touch renamed/.git/config")
            .exits(0);
        world.as_user("rm -rf out; mkdir out");
        copy("ID:renamed", "out").exits(0);
        let found = world.as_user("cd out/renamed; ls -A; cat sub/file; stat -c %a sub/file; readlink link");
        assert_eq!(found, "link\nsub\none\none\n750\n/etc/passwd\n", "{flags:?}");
        copy("ID:missing", "out").refused(&["No such file"]);
        copy("tree", "out").refused(&["ID:PATH"]);
        world.as_user("echo mine > notes.txt");
        copy("ID:renamed", "notes.txt").refused(&["Not a directory"]);
        assert_eq!(world.read("notes.txt"), "mine\n");
    }
}

const COMMIT: &str = "git -c user.name=a -c user.email=a@b commit -q";

#[test]
#[ignore = "needs ip, which is installed with Podman"]
fn git_in_a_copy_follows_the_users_commits_and_each_of_its_own_is_kept() {
    let world = with_copying_driver("");
    world.as_user(&format!(
        "git init -q -b main ../library; (cd ../library; {COMMIT} --allow-empty -m library)
            git init -q -b main; git -c protocol.file.allow=always submodule -q add ../library
            echo 1 | tee users > agents; git add .; {COMMIT} -m first"
    ));
    let sandbox = world.create_sandbox(&["--driver", "own", "--workspace", "."]);
    let inside = |script: &str| world.exec(&sandbox, script).exits(0);
    // Git rewrites its index here, since no file has the inode that it remembers.
    assert_eq!(inside("git status --short").stderr, "");
    world.as_user(&format!("echo 2 > users; {COMMIT} -am second"));
    assert_eq!(inside("git status --short; git log --format=%s").stdout, "second\nfirst\n");

    let said =
        inside("git -C library commit -q --allow-empty -m deep; echo 2 > agents; git commit -qam third")
            .stderr;
    assert_has(&said, r#"commits in ".git/modules/library"; git can fetch them from"#);
    world.as_user("touch users; git status");
    assert_eq!(inside("git status --short; git log -1 --format=%s").stdout, "third\n");

    // The user goes another way, and the sandbox follows.
    world.as_user(&format!("echo 3 > users; {COMMIT} -m other users"));
    assert_eq!(inside("git log -1 --format=%s; git commit -qam fourth").stdout, "other\n");
    world.cli(&["sandbox", "stop", &sandbox]).exits(0);
    let tips = "for bundle in ../home/profiles/*/rescued/*/*.bundle; do
        git fetch -q --no-recurse-submodules $bundle main 2> /dev/null; git log -1 --format=%s FETCH_HEAD; done | sort";
    assert_eq!(world.as_user(tips), "deep\nfourth\nthird\n");
}

#[test]
#[ignore = "needs ip, which is installed with Podman"]
fn a_second_copy_sends_only_changes_and_what_comes_back_is_bounded() {
    let count = r#"[ $1 != attach ] || { tee $PLACES/sent | "$EXAMPLE" "$@"; exit; }"#;
    let world = with_settings(with_copying_driver(count), "[sandbox]\nmax_copy_mib = 1")
        .script([calls([shell("cat small > again; head -c 2000000 large > excess")]), say("Done.")]);
    world.as_user("head -c 4000000 /dev/urandom > large");
    let sandbox = world.create_sandbox(&["--driver", "own", "--workspace", "."]);
    let sent = || world.path("places/sent").metadata().unwrap().len();
    world.exec(&sandbox, "true").exits(0);
    assert!(sent() > 4_000_000);

    world.as_user("echo small > small");
    let warnings = world.run_in(&sandbox, &[]).exits(0).warnings();
    assert!(sent() < 100_000, "{}", sent());
    assert_eq!(world.as_user("ls -A; cat again"), "again\nlarge\nsmall\nsmall\n");
    assert!(
        matches!(&warnings[..], [only] if only.contains("\"excess\"") && only.contains("max_copy_mib")),
        "{warnings:?}"
    );
    world.cli(&["sandbox", "cp", &format!("{sandbox}:excess"), ".."]).refused(&["max_copy_mib"]);

    world.cli(&["sandbox", "stop", &sandbox]).refused(&["\"excess\"", "max_copy_mib"]);
    assert_eq!(world.exec(&sandbox, "wc -c < excess").exits(0).stdout, "2000000\n");

    let settings = fs::read_to_string(world.home().join("config.toml")).unwrap();
    let world = world.config(&settings.replace("max_copy_mib = 1", ""));
    world.cli(&["sandbox", "stop", &sandbox]).exits(0);
    assert_eq!(world.as_user("wc -c < excess"), "2000000\n");
}

#[test]
#[ignore = "needs ip, which is installed with Podman"]
fn a_rule_on_a_path_covers_that_path_in_the_copy() {
    let world = with_settings(
        with_copying_driver(""),
        "[[rules]]\naction = 'deny'\ntool = 'write'\npattern = '.env'",
    );
    let sandbox = world.create_sandbox(&["--driver", "own", "--workspace", "."]);
    let copy = world.exec(&sandbox, "printf %s $PWD").exits(0).stdout;
    let writes = [format!("{copy}/.env"), "../workspace/.env".into(), format!("{copy}/other")];
    let world = world.script([calls(writes.map(|path| write(&path, "x"))), say("Done.")]);
    assert_eq!(world.run_in(&sandbox, &[]).exits(0).statuses(), ["denied", "denied", "ok"]);
    assert_eq!(world.as_user("ls -A"), "other\n");
}

#[test]
#[ignore = "needs ip, which is installed with Podman"]
fn showing_a_diff_copies_nothing_either_way() {
    // With room for one file a copy, the others stay in the place.
    let world = with_settings(with_copying_driver(""), "[sandbox]\nmax_copy_files = 1").script([
        calls([shell("echo > a; echo second > b; echo the third > c")]),
        calls([write("c", "after\n")]),
    ]);
    let run = world.run(&["--driver", "own", "--ask", "write"]).exits(3).id();
    world.as_user("touch users");
    let shown = world.cli(&["show", &run]).exits(0).stdout;
    assert!(shown.contains("-the third") && shown.contains("+after"), "{shown}");
    assert_eq!(world.as_user("ls; find ../places -name users"), "a\nusers\n");
}
