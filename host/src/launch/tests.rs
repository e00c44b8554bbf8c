//! Guests made by hand, driven through a link on a runtime with one thread.

use std::{fs, path::Path};

use futures_util::FutureExt;
use tempfile::TempDir;
use turnhost_contracts::Isolation;
use turnhost_wire::{Answer, Claim, Codec, HostFrame, Refusal, RefusalCode, WorkerFrame};

use super::*;

const RUN: [u8; 16] = [7; 16];

fn launcher(folder: &TempDir) -> Launcher {
    launcher_with_cache(folder.path().join("cache"))
}

fn launcher_with_cache(cache: PathBuf) -> Launcher {
    let drivers = crate::sandbox::Drivers {
        tables: [].into(),
        variables: Variables::default(),
        cache: cache.clone(),
        needs_container: false,
    };
    let driver = Arc::new(WorkerDriver::new(Arc::new(drivers), None));
    Launcher::new(
        cache.clone(),
        cache.join("workers"),
        Vec::new(),
        Variables::default(),
        driver,
        Arc::new(|_| {}),
        None,
    )
}

fn farewell() -> WorkerFrame {
    WorkerFrame::Finish { claim: Claim::Failed, reason: None }
}

fn refusal(message: &str) -> HostFrame {
    HostFrame::Reply {
        id: 1,
        answer: Answer::Refused(Refusal { code: RefusalCode::Failed, message: message.into() }),
    }
}

/// Writes a worker that runs `body`, in which `(call $say)` sends a frame.
fn guest(folder: &TempDir, imports: &str, body: &str) -> Lane {
    let mut frame = Vec::new();
    Codec::Bincode.encode(&farewell(), &mut frame).unwrap();
    let data: String = frame.iter().map(|byte| format!("\\{byte:02x}")).collect();
    let module = format!(
        r#"(module {imports}
            (import "turnhost" "read" (func $read (param i32 i32) (result i32)))
            (import "turnhost" "write" (func $write (param i32 i32) (result i32)))
            (import "turnhost" "log" (func $log (param i32 i32)))
            (memory (export "memory") 2)
            (data (i32.const 0) "{data}") (data (i32.const 100) "last words")
            (func $say (drop (call $write (i32.const 0) (i32.const {}))))
            (func $run (export "run") {body}))"#,
        frame.len()
    );
    fs::write(folder.path().join("guest.wasm"), wat::parse_str(module).unwrap()).unwrap();
    fs::write(folder.path().join("worker.toml"), "wasm = 'guest.wasm'").unwrap();
    Lane::resolve(folder.path().to_str().unwrap(), None).unwrap()
}

async fn launch(launcher: &Launcher, lane: &Lane) -> Link {
    launcher.prepare(lane).await.unwrap().launch(RunId::from_random(RUN)).unwrap()
}

/// What a guest that sends no whole frame is reported to have done, how it ended, and its stderr.
async fn fate(body: &str) -> [String; 3] {
    let folder = TempDir::new().unwrap();
    let mut link = launch(&launcher(&folder), &guest(&folder, "", body)).await;
    let cause = link.recv().await.unwrap_err();
    let (ending, stderr) = link.end().await;
    [cause, ending, stderr]
}

#[tokio::test]
async fn a_guest_that_fails_is_reported_with_its_cause() {
    assert_eq!(
        fate("(call $log (i32.const 100) (i32.const 10)) unreachable").await,
        ["closed its pipe", "trapped: wasm `unreachable` instruction executed", "last words"]
    );
    assert_eq!(
        fate("(drop (call $write (i32.const 0) (i32.const 7)))").await,
        ["sent a truncated frame", "returned from `run`", ""]
    );
    assert!(
        fate("(drop (call $write (i32.const 100) (i32.const 10)))").await[0]
            .starts_with("broke the protocol")
    );
    assert_eq!(fate("(call $run)").await[1], "trapped: call stack exhausted");
    assert_eq!(
        fate("(drop (call $read (i32.const -1) (i32.const -1)))").await[1],
        "trapped: it named bytes outside its memory"
    );
    assert_eq!(
        fate("(loop (drop (memory.grow (i32.const 64))) (br 0))").await[1],
        "trapped: it wanted more than 256 MiB of memory"
    );
}

#[tokio::test]
async fn a_spinning_guest_blocks_nobody_and_is_stopped() {
    let (spinner, other) = (TempDir::new().unwrap(), TempDir::new().unwrap());
    let launcher = launcher(&spinner);
    let mut spinning = launch(&launcher, &guest(&spinner, "", "(loop (br 0))")).await;
    let other_run = async { launch(&launcher, &guest(&other, "", "(call $say)")).await.recv().await };
    tokio::select! {
        biased;
        stopped = spinning.recv() => panic!("the other run had to wait until the spinner {stopped:?}"),
        frame = other_run => assert_eq!(frame, Ok(farewell())),
    }
    spinning.recv().await.unwrap_err();
    assert_eq!(spinning.end().await.0, "trapped: it computed for over 10 s without waiting for the host");
}

#[tokio::test]
async fn a_module_that_imports_anything_else_is_refused_by_name() {
    let folder = TempDir::new().unwrap();
    let lane = guest(&folder, r#"(import "wasi_snapshot_preview1" "path_open" (func))"#, "");
    let error = launcher(&folder).prepare(&lane).await.err().unwrap();
    assert_eq!(error.code, ErrorCode::WorkerUnavailable);
    assert!(error.message.contains("wasi_snapshot_preview1.path_open"), "{error}");
}

#[tokio::test]
async fn a_guest_that_does_not_read_is_not_heard() {
    let folder = TempDir::new().unwrap();
    let mut link = launch(&launcher(&folder), &guest(&folder, "", "(loop (call $say) (br 0))")).await;
    assert_eq!(link.recv().await, Ok(farewell()));
    let large = refusal(&"x".repeat(9 << 20));
    link.send(&large).unwrap();
    assert_eq!(link.recv().await, Ok(farewell()));
    link.send(&large).unwrap();
    assert_eq!(tokio::task::unconstrained(link.recv()).now_or_never(), None);
}

#[tokio::test]
async fn more_guests_live_at_once_than_a_pool_holds() {
    let folder = TempDir::new().unwrap();
    let lane =
        guest(&folder, "", "(call $say) (drop (call $read (i32.const 200) (i32.const 64))) (call $say)");
    let prepared = launcher(&folder).prepare(&lane).await.unwrap();
    let mut links: Vec<_> = (0..300).map(|_| prepared.launch(RunId::from_random(RUN)).unwrap()).collect();
    for round in 0..2 {
        for index in 0..links.len() {
            let frame = links[index].recv().await;
            assert_eq!(frame, Ok(farewell()), "{round}, {index}: {:?}", links.remove(index).end().await);
            links[index].send(&HostFrame::Cancel {}).unwrap();
        }
    }
}

#[tokio::test]
async fn a_damaged_cache_is_rebuilt_and_a_changed_module_is_seen() {
    let folder = TempDir::new().unwrap();
    let lane = guest(&folder, "", "(call $say)");
    launcher(&folder).prepare(&lane).await.unwrap();
    let entries = fs::read_dir(folder.path().join("cache")).unwrap().map(|entry| entry.unwrap().path());
    let compiled: Vec<_> = entries.filter(|path| path.extension() == Some("cwasm".as_ref())).collect();
    let sound = fs::read(&compiled[0]).unwrap();
    let mut flipped = sound.clone();
    flipped[sound.len() / 2] ^= 1;
    for damaged in [&flipped[..], &sound[..sound.len() / 2], &[0; 4], &[]] {
        fs::write(&compiled[0], damaged).unwrap();
        assert_eq!(launch(&launcher(&folder), &lane).await.recv().await, Ok(farewell()));
        assert_eq!(fs::read(&compiled[0]).unwrap(), sound);
    }

    let launcher = launcher(&folder);
    launcher.prepare(&lane).await.unwrap();
    guest(&folder, "", "");
    assert_eq!(launch(&launcher, &lane).await.recv().await, Err("closed its pipe".into()));
}

#[tokio::test]
async fn the_visibility_in_force_is_the_lesser_of_the_run_and_the_manifest() {
    let folder = TempDir::new().unwrap();
    let (launcher, lane) = (launcher(&folder), guest(&folder, "", ""));
    for (run, manifest) in
        Visibility::ALL.iter().flat_map(|&run| Visibility::ALL.iter().map(move |&file| (run, file)))
    {
        fs::write(Path::new(&lane.worker), format!("wasm = 'guest.wasm'\nvisibility = '{manifest}'"))
            .unwrap();
        let prepared = launcher.prepare(&Lane { visibility: run, ..lane.clone() }).await.unwrap();
        assert_eq!(prepared.lane().visibility, if run == manifest { run } else { Visibility::Blind });
    }
}

#[tokio::test]
#[ignore = "needs npm and its registry"]
async fn a_javascript_worker_has_the_same_pipe_in_both_runtimes() {
    let folder = TempDir::new().unwrap();
    let bundle = r#"
        const say = (reason) => turnhost.send({ finish: { claim: "failed", reason } });
        turnhost.listen(async (frame) => {
            await Promise.reject(new Error("caught")).catch(() => {});
            if (frame.reply) return say(frame.reply.answer.refused.message);
            console.log("last", "words");
            throw new Error("uncaught");
        });
        say(null);"#;
    fs::write(folder.path().join("loop.js"), bundle).unwrap();
    fs::write(folder.path().join("worker.toml"), "javascript = 'loop.js'").unwrap();
    // The suites' cache spares this test an installation of its own.
    let cache = std::env::var_os("TEST_CACHE").map_or(folder.path().join("cache"), Into::into);
    let launcher = launcher_with_cache(cache);
    for isolation in [Isolation::Wasm, Isolation::Process] {
        let mut link =
            launch(&launcher, &Lane::resolve(folder.path().to_str().unwrap(), Some(isolation)).unwrap())
                .await;
        assert_eq!(link.recv().await, Ok(farewell()));
        let text = "語\0\n#🦀".repeat(100_000);
        link.send(&refusal(&text)).unwrap();
        assert!(
            link.recv().await == Ok(WorkerFrame::Finish { claim: Claim::Failed, reason: Some(text.into()) })
        );
        link.send(&HostFrame::Cancel {}).unwrap();
        assert_eq!(link.recv().await, Err("closed its pipe".into()));
        let (ending, stderr) = link.end().await;
        assert!(stderr.starts_with("last words\n") && stderr.contains("uncaught"), "{ending}: {stderr}");
    }
}
