//! Real work that must succeed inside: toolchains, git, archives and servers.

use std::{io::Write, os::unix::fs::symlink};

use super::*;

fn git(folder: &Path, commands: &str) {
    let mut shell = Command::new("sh");
    shell.args(["-ec", commands]).current_dir(folder).env_clear().env("PATH", "/usr/bin:/bin");
    for role in ["AUTHOR", "COMMITTER"] {
        shell.env(format!("GIT_{role}_NAME"), "test").env(format!("GIT_{role}_EMAIL"), "test@localhost");
    }
    let output = shell.output().unwrap();
    assert!(output.status.success(), "{output:?}");
}

#[tokio::test]
async fn modes_owners_and_times_can_be_set_inside() {
    for level in CONFINED {
        let script =
            "set -e; mkdir -p a/b out; echo 'echo ran' > a/b/run; chmod +x a/b/run; ln -s b/run a/link
            touch -d @1000000000 a/b/run; touch -h -d @1100000000 a/link; chown $(id -u) a/b/run
            cp -p a/b/run copy; cp -a a tree; tar cf a.tar a; tar xpf a.tar -C out; out/a/link
            stat -c '%a %Y' copy tree/b/run out/a/b/run | uniq; stat -c %Y out/a/link";
        let text = Scene::new(level).succeeds(&format!("umask 022; {script}")).await;
        assert_eq!(text, "ran\n755 1000000000\n1100000000\n");
    }
}

#[tokio::test]
async fn the_users_own_toolchains_run() {
    for level in CONFINED {
        let scene = Scene::with(level, |spec, _| spec.host = std::env::vars().collect());
        scene
            .succeeds("python3 -c 'import json, ssl, subprocess; subprocess.run([\"true\"], check=True)'")
            .await;
        scene.succeeds("node -e 'require(\"child_process\").execSync(\"true\")'").await;
        let built =
            scene.succeeds("cargo new -q hello && cd hello && cargo run -q && git add . && git commit -qm a");
        assert_eq!(built.await, "Hello, world!\n");
    }
}

#[tokio::test]
async fn toolchains_in_the_home_run_and_what_is_beside_them_stays_closed() {
    let secrets = ".cargo/credentials.toml .nvm/v1/etc/npmrc .pyenv/token .local/share/keyring .ssh/id notes";
    for level in CONFINED {
        let scene = Scene::with(level, |spec, top| {
            let home = top.join("user");
            secrets.split(' ').for_each(|secret| put(&home.join(secret), "secret"));
            put(&home.join(".rustup/toolchains/stable/name"), "rust\n");
            put_program(&home.join(".cargo/bin/one"), "#!/bin/sh\ncat $RUSTUP_HOME/toolchains/stable/name");
            put(&home.join(".nvm/v1/lib/name"), "node\n");
            put_program(&home.join(".nvm/v1/bin/two"), "#!/bin/sh\ncat ${0%/*}/../lib/name");
            put(&home.join(".pyenv/versions/3/name"), "python\n");
            put_program(&home.join(".pyenv/shims/three"), "#!/bin/sh\ncat ${0%/*}/../versions/3/name");
            put_program(&home.join(".local/share/tools/bin/four"), "#!/bin/sh\necho linked");
            fs::create_dir(home.join(".local/bin")).unwrap();
            symlink("../share/tools/bin/four", home.join(".local/bin/four")).unwrap();
            let home = home.to_str().unwrap();
            let path =
                "~/.cargo/bin:~/.nvm/v1/bin:~/.pyenv/shims:~/.local/bin:~:/usr/bin:/bin".replace('~', home);
            spec.host = [("HOME", home), ("PATH", &path)].into_iter().collect();
        });
        assert_eq!(scene.succeeds("one; two; three; four").await, "rust\nnode\npython\nlinked\n");
        for secret in secrets.split(' ') {
            scene.fails(&format!("cat $SCENE/user/{secret}")).await;
        }
    }
}

#[tokio::test]
async fn commits_work_in_the_users_repository_and_its_hooks_are_guarded() {
    for (level, folder) in CONFINED.into_iter().flat_map(|level| [(level, "main"), (level, "linked")]) {
        let scene = Scene::with(level, |spec, top| {
            git(
                top,
                "git init -q main; cd main; git commit -qm first --allow-empty; git worktree add -q ../linked",
            );
            spec.workspace = top.join(folder);
            spec.preexisting = true;
        });
        scene.succeeds("echo a > a && git add a").await;
        scene.fails("git commit").await;
        scene.succeeds("git commit -qm second && git switch -qc other").await;
        git(&scene.inside(""), "git log -1 --format=%s | grep -x second");
        if level == SandboxLevel::Full || folder == "linked" {
            scene.fails("echo x > $SCENE/main/.git/hooks/pre-commit").await;
            scene.fails("echo '#' >> $SCENE/main/.git/config").await;
            scene.fails("git config core.pager x").await;
            scene.fails("mv $SCENE/main/.git/hooks $SCENE/main/.git/old").await;
        }
        if level == SandboxLevel::Full {
            assert!(scene.fails("mv .git old").await.contains("keeps `.git` in place"));
            scene.fails("echo x > $SCENE/main/.git/worktrees/linked/commondir").await;
        }
    }
}

#[tokio::test]
async fn a_submodules_hooks_are_guarded_whatever_its_path() {
    let scene = Scene::with(SandboxLevel::Full, |spec, top| {
        git(
            top,
            "git init -q main; cd main/.git; git init -q --bare modules/vendor/lib; touch modules/vendor/config",
        );
        git(top, r"git init -q --bare main/.git/modules/$(printf 'not-text-\377')");
        git(
            top,
            "cd main/.git/modules; touch vendor/lib/hooks/config; git init -q --bare logs/lib; git init -q --bare vendor/lfs",
        );
        git(top, "cd main/.git; for _ in $(seq 40); do mkdir -p modules/a; cd modules/a; touch config; done");
        git(top, "printf '%040d' 0 > main/.git/modules/vendor/lib/refs/heads/config");
        spec.workspace = top.join("main");
        spec.preexisting = true;
    });
    scene.succeeds("rm .git/modules/vendor/lib/refs/heads/config").await;
    scene.fails("touch .git/modules/vendor/lfs/hooks/post-checkout").await;
    scene.fails("touch .git/modules/logs/lib/hooks/post-checkout").await;
    scene.succeeds("touch .git/modules/vendor/lib/index").await;
    scene.fails("touch .git/modules/vendor/lib/hooks/post-checkout").await;
    scene.fails("echo '#' >> .git/modules/vendor/lib/config").await;
    scene.fails("mv .git/modules/vendor .git/modules/old").await;
    scene.fails("cd .git/modules/not-text-*; echo '#' >> config").await;
}

#[tokio::test]
async fn the_full_level_has_its_own_tmp_terminals_and_loopback() {
    let shared = tempfile::tempdir_in("/tmp").unwrap();
    let scene = Scene::with(SandboxLevel::Full, |spec, _| {
        spec.workspace = shared.path().join("workspace");
        fs::create_dir(&spec.workspace).unwrap();
    });
    scene
        .succeeds(
            "echo own > ../file && python3 -c 'import os, multiprocessing as m; os.openpty(); m.Lock()'",
        )
        .await;
    assert!(!shared.path().join("file").exists());
    scene.succeeds("echo served > page; python3 -m http.server -b 127.0.0.1 8000 &").await;
    let fetch = "until curl -sf http://127.0.0.1:8000/page; do sleep 0.02; done; cat ../file";
    assert_eq!(scene.succeeds(fetch).await, "served\nown\n");
}

#[tokio::test]
async fn commands_reach_the_proxy() {
    struct Greeter;
    impl Egress for Greeter {
        fn serve(self: Arc<Self>, listener: Listener) -> Vec<(String, String)> {
            let Listener::Socket(listener) = listener else { panic!("a local sandbox has a socket") };
            let port = listener.local_addr().unwrap().port();
            std::thread::spawn(move || listener.accept().unwrap().0.write_all(b"hello").unwrap());
            vec![("PROXY_PORT".into(), port.to_string())]
        }
    }
    for level in LOCAL_LEVELS {
        let scene = Scene::with(level, |spec, _| spec.egress = Some(Arc::new(Greeter)));
        assert_eq!(scene.succeeds("cat < /dev/tcp/127.0.0.1/$PROXY_PORT").await, "hello");
    }
}

#[tokio::test]
async fn a_write_uses_a_draft_that_snapshots_omit() {
    use rustix::fs::inotify::{self, CreateFlags, WatchFlags};

    let scene = Scene::new(SandboxLevel::None);
    scene.succeeds("echo longer > file").await;
    let watch = inotify::init(CreateFlags::CLOEXEC | CreateFlags::NONBLOCK).unwrap();
    inotify::add_watch(&watch, scene.inside(""), WatchFlags::CREATE).unwrap();

    // Shorter content cannot be written in place.
    let written = scene.call("write", json!({ "path": "file", "content": "x" })).await;
    assert_eq!(written.status, ToolStatus::Ok, "{}", written.text);
    let mut events = [0_u8; 4096];
    let length = rustix::io::read(&watch, &mut events[..]).unwrap();
    let created = String::from_utf8_lossy(&events[..length]);
    assert!(created.contains(".turnhost-draft-"), "{created:?}");
    assert_eq!(scene.succeeds("ls -A").await, "file\n");
    assert_eq!(fs::read(scene.inside("file")).unwrap(), b"x");
}
