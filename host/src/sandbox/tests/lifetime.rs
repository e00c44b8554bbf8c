//! How commands start and end, and that nothing outlives its sandbox.

use std::process::Stdio;

use tokio::io::{AsyncWriteExt, empty, sink};

use super::*;

/// Leaves a process that ignores TERM, in a session of its own, whose parent has exited.
const STUBBORN: &str = "(setsid sh -c 'trap \"\" TERM; : > started; exec sleep 999' &); \
                        until [ -e started ]; do sleep 0.01; done";

fn words(argv: &[&str]) -> Vec<String> {
    argv.iter().map(|word| word.to_string()).collect()
}

#[tokio::test]
async fn a_command_gives_its_output_and_exit_code() {
    for level in &LOCAL_LEVELS {
        let scene = Scene::new(*level);
        assert_eq!(scene.succeeds("echo out; echo err > /dev/stderr").await, "out\nerr\n");
        assert_eq!(scene.fails("printf half; exit 7").await, "half\n[Exit code 7.]");
        assert_eq!(scene.fails("kill -9 $$").await, "[Exit code 137.]");
        assert_eq!(scene.succeeds("yes | head -1; cat").await, "y\n");
        scene.fails("read line").await;
        scene.fails("cat /dev/tty").await;
        scene.succeeds(&format!("#{}", "x".repeat(Sandbox::SCRIPT_BYTES_MAX - 1))).await;
        let too_long = scene.ends_with(ToolStatus::Invalid, &"x".repeat(200_000)).await;
        assert!(too_long.contains("127 KiB"), "{too_long}");
    }
}

#[tokio::test]
async fn a_sandbox_that_keeps_jobs_notices_them_and_never_says_that_they_ended() {
    for keeps_jobs in [false, true] {
        let scene = Scene::with(SandboxLevel::None, |spec, _| spec.keeps_jobs = keeps_jobs);
        let sandbox = &scene.context.sandbox;
        scene.succeeds("sleep 60 & echo $! > job").await;
        assert!(sandbox.has_jobs());
        let next = Sandbox::new(Spec::clone(&sandbox.spec));
        assert_eq!(next.take_news_of_ended_jobs(), !keeps_jobs);
        scene.succeeds("kill $(cat job); while kill -0 $(cat job); do sleep 0.01; done").await;
        assert!(!sandbox.has_jobs());
        sandbox.stop().await.unwrap();
    }
}

#[tokio::test]
async fn background_jobs_outlive_their_call_and_die_at_the_stop() {
    for level in &LOCAL_LEVELS {
        let scene = Scene::new(*level);
        scene.succeeds(&format!("sleep 999 & echo $! > job; {STUBBORN}")).await;
        scene.succeeds("kill $(cat job)").await;
        // This job writes far more than a pipe holds, after its call has returned.
        scene.succeeds("(until [ -e go ]; do sleep 0.01; done; seq 200000 && : > wrote) &").await;
        scene.succeeds(": > go; until [ -e wrote ]; do sleep 0.01; done").await;
        assert!(scene.processes() > 0);
        scene.context.sandbox.stop().await.unwrap();
        assert_eq!(scene.processes(), 0);
        scene.context.sandbox.stop().await.unwrap();
        assert!(scene.shell("true").await.text.contains("has been stopped"));
    }
}

#[tokio::test]
async fn a_cancel_kills_that_commands_whole_tree_and_no_other() {
    for level in &LOCAL_LEVELS {
        let scene = Scene::new(*level);
        scene.succeeds("sleep 999 &").await;
        let command = format!("echo so far; {STUBBORN}; while :; do (sleep 999 &); sleep 0.01; done");
        let cancel = async {
            until("the command", || scene.inside("started").exists()).await;
            scene.context.cancel.cancel();
        };
        let (text, ()) = tokio::join!(scene.ends_with(ToolStatus::Interrupted, &command), cancel);
        assert_eq!(text, "so far\n[The command was interrupted and was killed. It may have had an effect.]");
        assert_eq!(scene.processes(), 1);
    }
}

#[tokio::test]
async fn a_timeout_ends_endless_output() {
    for level in CONFINED {
        let scene = Scene::new(level);
        let output = scene.call("shell", json!({"command": "setsid yes & yes", "timeout": 0.3})).await;
        assert_eq!((output.status, scene.processes()), (ToolStatus::TimedOut, 0));
        assert!(output.text.len() <= 32 * 1024);
        scene.succeeds("yes &").await;
    }
}

#[tokio::test]
async fn stop_all_ends_every_use_and_a_new_one_finds_the_files() {
    for level in &LOCAL_LEVELS {
        let scene = Scene::new(*level);
        let another_use = || Sandbox::new(spec(*level, scene.top.path()));
        let private = scene.at("home/sandboxes/one");
        stop_all(&private).await.unwrap();
        scene.succeeds("echo kept > ~/note; setsid sleep 999 &").await;
        let (second, argv) = (another_use(), words(&["sh", "-c", ": > started; exec sleep 999"]));
        let stop = async {
            until("the command", || scene.inside("started").exists()).await;
            stop_all(&private).await.unwrap();
            assert_eq!(scene.processes(), 0);
        };
        let (ended, ()) = tokio::join!(second.exec(&argv, empty(), sink(), sink()), stop);
        assert_eq!(ended.unwrap_err().code, ErrorCode::SandboxUnavailable);
        stop_all(&private).await.unwrap();
        let check = words(&["sh", "-c", "grep kept ~/note"]);
        assert_eq!(another_use().exec(&check, empty(), sink(), sink()).await, Ok(0));
    }
}

#[tokio::test]
async fn exec_passes_streams_on_unchanged() {
    let input: Vec<u8> = (0..=255).cycle().take(1 << 20).collect();
    let scene = Scene::new(SandboxLevel::None);
    let mut sandboxes: Vec<_> =
        LOCAL_LEVELS.iter().map(|l| Sandbox::new(spec(*l, scene.top.path()))).collect();
    let spawner = portable::spawner(scene.context.sandbox.spec.clone());
    let session = Box::new(LocalSession { spawner, files: linux::files(scene.context.sandbox.spec.clone()) });
    sandboxes.push(Sandbox { session, ..Sandbox::new(spec(SandboxLevel::None, scene.top.path())) });
    for sandbox in sandboxes {
        let (mut stdout, mut stderr) = (Vec::new(), Vec::new());
        let argv = words(&["sh", "-c", "cat; printf %s \"$0\" >&2; exit 7", "a $b"]);
        let code = sandbox.exec(&argv, io::Cursor::new(input.clone()), &mut stdout, &mut stderr).await;
        assert_eq!((code, stdout == input, &stderr[..]), (Ok(7), true, &b"a $b"[..]));
        assert_eq!(sandbox.exec(&words(&["no-such-program"]), empty(), sink(), sink()).await, Ok(127));

        // One end never sends, and the other is closed for writing.
        let (_peer, silent) = tokio::io::duplex(1);
        let (_, mut broken) = tokio::io::duplex(1);
        assert_eq!(sandbox.exec(&words(&["true"]), silent, &mut broken, sink()).await, Ok(0));
        let argv = words(&["sh", "-c", "echo lost; exec sleep 999"]);
        let error = sandbox.exec(&argv, empty(), &mut broken, sink()).await.unwrap_err();
        assert_eq!((error.code, scene.processes()), (ErrorCode::OutputFailed, 0));
        assert!(error.message.ends_with(&broken.write_all(b"x").await.unwrap_err().to_string()));
    }
}

#[tokio::test]
async fn killing_the_host_leaves_no_process() {
    const VARIABLE: &str = "DOOMED_HOST";
    if let Ok(setting) = std::env::var(VARIABLE) {
        let (level, top) = setting.split_once(' ').unwrap();
        let spec = spec(SandboxLevel::from_name(level).unwrap(), Path::new(top));
        let spin = "import os, sys; os.chdir(sys.argv[1]); print(flush=True)\nwhile True: pass";
        let mut worker = crate::jail::tests::python(spin, &[spec.workspace.to_str().unwrap()], &[]).await;
        tokio::io::AsyncReadExt::read_u8(&mut worker.stdout).await.unwrap();
        let script = format!("{STUBBORN}; sleep 999");
        Sandbox::new(spec).shell(&script, Duration::MAX, &CancellationToken::new(), |_| {}).await.unwrap();
        panic!("the command ended before its host");
    }
    for level in &LOCAL_LEVELS {
        let scene = Scene::new(*level);
        let mut host = Command::new(std::env::current_exe().unwrap());
        host.arg("lifetime::killing_the_host").stdout(Stdio::null());
        let mut host = host.env(VARIABLE, format!("{level} {}", scene.top.path().display())).spawn().unwrap();
        until("the command", || scene.inside("started").exists()).await;
        assert!(scene.processes() >= 3);
        host.kill().unwrap();
        host.wait().unwrap();
        until("all to die", || scene.processes() == 0).await;
    }
}

#[tokio::test]
async fn a_limit_that_is_passed_names_its_setting() {
    for level in CONFINED {
        let scene = Scene::with(level, |spec, _| {
            spec.allowances.max_processes = Some(20);
            spec.allowances.max_memory_mib = Some(64);
            spec.allowances.max_file_mib = Some(1);
        });
        for (command, setting) in [
            ("python3 -c 'import time; x = b\"x\" * (128 << 20); time.sleep(999)'", "sandbox.max_memory_mib"),
            ("head -c 2000000 /dev/zero > big", "sandbox.max_file_mib"),
            ("for n in $(seq 30); do sleep 999 & done; wait", "sandbox.max_processes"),
        ] {
            let text = scene.fails(command).await;
            assert!(text.contains(setting), "{text}");
        }
        scene.succeeds("true").await;
    }
}
