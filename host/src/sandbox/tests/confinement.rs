//! What commands cannot reach.

use std::{
    net::UdpSocket,
    os::{
        linux::net::SocketAddrExt,
        unix::{
            fs::{MetadataExt, symlink},
            net::{SocketAddr, UnixDatagram, UnixListener},
        },
    },
};

use super::*;

/// Fails with `OSError` only if the kernel refuses what `code` does.
async fn is_refused(scene: &Scene, code: &str) {
    let script = format!(
        "import ctypes, fcntl, os, resource, termios\nfrom socket import *\n\
         def call(*arguments):\n if ctypes.CDLL(None).syscall(*map(ctypes.c_long, arguments)) < 0: raise OSError\n\
         try: {code}\nexcept OSError: print('refused')"
    );
    assert_eq!(scene.succeeds(&format!("python3 - <<'END'\n{script}\nEND")).await, "refused\n", "{code}");
}

#[tokio::test]
async fn outside_files_cannot_be_read() {
    for level in CONFINED {
        let scene = Scene::new(level);
        let text = scene.fails("cat $SCENE/outside/file").await;
        assert!(text.contains("sandbox.readable"), "{text}");
        assert!(!scene.fails("cat missing").await.contains("sandbox"));
        scene.fails("cat $SCENE/home/key").await;
        scene.fails("ls $SCENE/outside").await;
        scene.fails("ln -s $SCENE/outside/file link && cat link").await;
        scene.fails("true < /etc/shadow").await;
        scene.fails("for fifo in $SCENE/home/sandboxes/one/uses/*; do echo > $fifo; done").await;
        scene.succeeds("id -un && echo a > ~/a && echo b > $TMPDIR/b && mv ~/a $TMPDIR/b .").await;
    }
}

#[tokio::test]
async fn outside_files_stay_unchanged() {
    for level in CONFINED {
        let scene = Scene::with(level, |spec, top| spec.allowances.readable = vec![top.join("outside")]);
        symlink(scene.at("outside/file"), scene.inside("link")).unwrap();
        let changed_at = || scene.at("outside/file").metadata().map(|m| (m.ctime(), m.ctime_nsec())).unwrap();
        let before = changed_at();
        assert_eq!(scene.succeeds("cat link").await, "outside");
        let text = scene.fails("echo x >> $SCENE/outside/file").await;
        assert!(text.contains("sandbox.writable"), "{text}");
        for change in ["chmod 777", "touch -d 2001-01-01", "chown $(id -u)", "truncate -s 0"] {
            scene.fails(&format!("{change} $SCENE/outside/file")).await;
            scene.fails(&format!("{change} link")).await;
        }
        for command in ["rm $SCENE/outside/file", "ln $SCENE/outside/file hard", "mkdir $SCENE/outside/new"] {
            scene.fails(command).await;
        }
        for code in [
            "os.fchmod(os.open('link', os.O_RDONLY), 0o777)",
            "os.chmod(f'/proc/self/fd/{os.open(\"link\", os.O_PATH)}', 0o777)",
            "os.utime(os.open('link', os.O_RDONLY))",
            "os.setxattr('link', 'user.a', b'b')",
            "os.open('link', os.O_RDONLY | os.O_TRUNC)",
        ] {
            is_refused(&scene, code).await;
        }
        assert_eq!(changed_at(), before);
    }
}

#[tokio::test]
async fn no_grant_uncovers_what_is_protected() {
    for level in CONFINED {
        let scene = Scene::with(level, |spec, top| {
            let path = format!("/usr/bin:/bin:{0}:{0}/home:{1}/bin", top.display(), spec.workspace.display());
            spec.host = [("PATH", path)].into_iter().collect();
            spec.allowances.readable = vec![top.into(), top.join("home/key")];
            spec.allowances.writable = vec![top.join("outside")];
        });
        scene.succeeds("echo more >> $SCENE/outside/file && chmod 600 $SCENE/outside/file").await;
        assert!(scene.fails("cat $SCENE/home/key").await.contains("turnhost's own files"));
        scene.fails("echo x > $SCENE/home/key").await;
    }
}

#[tokio::test]
async fn what_an_earlier_command_planted_grants_nothing() {
    for level in CONFINED {
        let scene = Scene::with(level, |spec, top| {
            symlink(top.join("outside"), spec.workspace.join("bin")).unwrap();
            put(&top.join("outside/worktrees/other/gitdir"), "/elsewhere/.git\n");
            put(&spec.workspace.join(".git"), format!("gitdir: {}/outside/worktrees/other\n", top.display()));
            spec.host =
                [("PATH", format!("/usr/bin:/bin:{}/bin", spec.workspace.display()))].into_iter().collect();
            spec.preexisting = true;
        });
        scene.fails("cat $SCENE/outside/file").await;
    }
}

#[tokio::test]
async fn no_socket_leads_outside() {
    for level in CONFINED {
        let scene = Scene::new(level);
        let tcp = TcpListener::bind("127.0.0.1:0").unwrap();
        let udp = UdpSocket::bind("127.0.0.1:0").unwrap();
        let name = scene.top.path().to_str().unwrap();
        let _abstract = UnixListener::bind_addr(&SocketAddr::from_abstract_name(name).unwrap()).unwrap();
        let _named = UnixListener::bind(scene.inside("stream")).unwrap();
        let _datagrams = UnixDatagram::bind(scene.inside("datagram")).unwrap();
        let [tcp_port, udp_port] =
            [tcp.local_addr(), udp.local_addr()].map(|address| address.unwrap().port());
        for code in [
            &format!("create_connection(('127.0.0.1', {tcp_port}))"),
            &format!(
                "s = socket(type=SOCK_DGRAM); s.connect(('127.0.0.1', {udp_port})); s.send(b'x'); s.recv(1)"
            ),
            &format!("socket(AF_UNIX).connect('\\0{name}')"),
            "socket(AF_UNIX).connect('stream')",
            "socketpair(AF_UNIX, SOCK_DGRAM)[0].sendto(b'x', 'datagram')",
        ] {
            is_refused(&scene, code).await;
        }
        scene.succeeds("python3 -c 'import asyncio; asyncio.run(asyncio.sleep(0))'").await;
    }
}

#[tokio::test]
async fn the_host_and_the_supervisor_are_out_of_reach() {
    for level in CONFINED {
        let scene = Scene::new(level);
        // At `full` the host's id may happen to name a command, but only one far into a run.
        for process in [&std::process::id().to_string(), "$PPID"] {
            scene.fails(&format!("cat /proc/{process}/environ")).await;
            scene.fails(&format!("true < /proc/{process}/mem")).await;
            scene.fails(&format!("readlink /proc/{process}/fd/0")).await;
            scene.fails(&format!("prlimit --pid {process} --core=0")).await;
        }
        scene.fails(&format!("kill -0 {}", std::process::id())).await;
        let signals = "for id in $(ls /proc/$PPID/task); do kill -STOP $id; kill -KILL $id; done; true";
        scene.succeeds(signals).await;
        assert_eq!(scene.succeeds("grep CapEff /proc/self/status").await, "CapEff:\t0000000000000000\n");
        assert_eq!(scene.succeeds("ls /proc/self/fd").await, "0\n1\n2\n3\n");
    }
}

#[tokio::test]
async fn ways_around_the_rules_are_closed() {
    for level in CONFINED {
        let scene = Scene::new(level);
        let buffer = "b = ctypes.create_string_buffer(256)";
        for code in [
            format!("{buffer}; call({}, 1, ctypes.addressof(b))", libc::SYS_io_uring_setup),
            format!("call({}, 0, -2, 1)", libc::SYS_keyctl),
            format!("call({}, {})", libc::SYS_unshare, libc::CLONE_NEWUSER),
            format!("call({}, {}, 0)", libc::SYS_prctl, libc::PR_SET_CHILD_SUBREAPER),
        ] {
            is_refused(&scene, &code).await;
        }
        // Without the filter, this would be refused for not being a terminal.
        let typing =
            scene.fails("python3 -c 'import fcntl, termios; fcntl.ioctl(0, termios.TIOCSTI, b\"x\")'").await;
        assert!(typing.contains("Operation not permitted"), "{typing}");
    }
}

#[tokio::test]
async fn the_environment_is_only_its_layers() {
    for level in &LOCAL_LEVELS {
        let scene = Scene::with(*level, |spec, _| {
            spec.host = [("PATH", "/usr/bin:/bin"), ("API_KEY", "hidden"), ("GIT_CONFIG_NOSYSTEM", "1")]
                .into_iter()
                .collect();
            let pairs = [("TERM", "mine"), ("QUOTED", "a=\"b\" $(c)")];
            spec.env = Environment::new(pairs.map(|(name, value)| (name.into(), value.into()))).unwrap();
            spec.metadata = vec![("TURNHOST_RUN_ID", "run".into())];
        });
        // Only a machine with Java has its options.
        let text = scene
            .succeeds("echo $TERM $QUOTED $TURNHOST_RUN_ID; env -u JAVA_TOOL_OPTIONS | cut -d= -f1 | LC_ALL=C sort | xargs")
            .await;
        let names = "EDITOR GIT_CONFIG_SYSTEM GIT_EDITOR GIT_PAGER GIT_TERMINAL_PROMPT HOME LANG PAGER PATH PWD \
                     QUOTED SHLVL TERM TMPDIR TURNHOST_RUN_ID _";
        assert_eq!(text, format!("mine a=\"b\" $(c) run\n{names}\n"));
    }
}
