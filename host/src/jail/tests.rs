//! Workers in their jail.

use std::net::TcpListener;

use tokio::io::{AsyncReadExt, AsyncWriteExt};
use turnhost_contracts::SandboxLevel;

use super::*;
use crate::sandbox::tests::{Scene, put_program};

pub(crate) async fn python(code: &str, arguments: &[&str], readable: &[PathBuf]) -> Jailed {
    let argv = [&["/usr/bin/python3", "-c", code], arguments].concat().into_iter().map(Into::into).collect();
    let protected: Vec<_> = readable.iter().map(|folder| folder.join("home")).collect();
    start(&WorkerProgram::Command { argv, readable: readable.to_vec() }, &bare(&protected)).await.unwrap()
}

/// What the host's own runtimes get.
fn bare(protected: &[PathBuf]) -> Provisions<'_> {
    static NONE: BTreeMap<String, String> = BTreeMap::new();
    Provisions { protected, variables: &NONE, homes: None }
}

/// Its stdout, how it ended, and its stderr's tail.
async fn finish(mut worker: Jailed) -> (String, String, String) {
    let mut output = Vec::new();
    worker.stdout.read_to_end(&mut output).await.unwrap();
    let (ended, stderr) = worker.process.end().await;
    (String::from_utf8_lossy(&output).into(), ended, stderr)
}

#[tokio::test]
async fn a_worker_has_only_its_pipes_threads_and_readable_files() {
    let scene = Scene::new(SandboxLevel::None);
    let other = Scene::new(SandboxLevel::None);
    let server = TcpListener::bind("127.0.0.1:0").unwrap();
    let code = r#"
import os, socket, sys, threading
top, other, port = sys.argv[1:]
for attempt in [
    "open(other + '/outside/file')", "open(top + '/home/key')", "open(top + '/outside/file', 'a')",
    "os.listdir('.')", "open(f'/proc/{os.getppid()}/environ')",
    "socket.create_connection(('127.0.0.1', int(port)))", "socket.socket(socket.AF_UNIX)", "os.fork()",
    "os.posix_spawn(sys.executable, ['python3', '-V'], {})", "os.execv('/bin/true', ['true'])",
    "os.kill(os.getppid(), 0)",
]:
    try: eval(attempt); print('allowed', attempt)
    except OSError: pass
before = os.stat(top + '/outside/file')
os.chmod(top + '/outside/file', 0o777)
assert os.stat(top + '/outside/file') == before
thread = threading.Thread(target=lambda: print(input(), open(top + '/outside/file').read()))
thread.start(); thread.join()
print(repr(open('/proc/self/environ').read()))
"#;
    let port = server.local_addr().unwrap().port().to_string();
    let top = &scene.at(".");
    let other_top = other.at(".");
    let arguments = [top.to_str().unwrap(), other_top.to_str().unwrap(), &port];
    let mut worker = python(code, &arguments, &[top.into()]).await;
    worker.stdin.write_all(b"hello\n").await.unwrap();
    assert_eq!(
        finish(worker).await,
        ("hello outside\n''\n".into(), "exited with code 0".into(), String::new())
    );
}

#[tokio::test]
async fn the_end_of_a_worker_is_described() {
    let (_, ended, stderr) =
        finish(python("import sys; sys.stderr.write('x' * 999999 + 'end'); exit(3)", &[], &[]).await).await;
    assert_eq!((ended.as_str(), stderr.len(), stderr.ends_with("xend")), ("exited with code 3", 2048, true));
    let (_, ended, _) = finish(python("x = b'x' * (300 << 20); input()", &[], &[]).await).await;
    assert_eq!(ended, "was killed for using more than 256 MiB");
    assert_eq!(python("while True: pass", &[], &[]).await.process.end().await.0, "");

    let Jailed { mut stdout, process, stdin: _stdin } = python("input()", &[], &[]).await;
    drop(process);
    assert_eq!(stdout.read(&mut [0]).await.unwrap(), 0);

    let missing = WorkerProgram::Command { argv: vec!["no-such-program".into()], readable: Vec::new() };
    assert_eq!(start(&missing, &bare(&[])).await.err().unwrap().code, ErrorCode::WorkerUnavailable);
}

#[tokio::test]
async fn a_script_runs_on_its_interpreter() {
    let folder = tempfile::tempdir().unwrap();
    let script = folder.path().join("worker.py");
    put_program(&script, "#!/usr/bin/env python3\nimport json; print(json.dumps(1))");
    let program = WorkerProgram::Command { argv: vec![script.into()], readable: Vec::new() };
    let ending = finish(start(&program, &bare(&[])).await.unwrap()).await;
    assert_eq!(ending, ("1\n".into(), "exited with code 0".into(), String::new()));
}

#[tokio::test]
async fn the_rust_loop_says_hello_and_outlives_the_thread_that_started_it() {
    let runtime = tokio::runtime::Handle::current();
    let start_there =
        move || runtime.block_on(start(&WorkerProgram::RustLoop(RustLoop::Plain), &bare(&[]))).unwrap();
    let mut worker = std::thread::spawn(start_there).join().unwrap();
    assert!(worker.stdout.read_u32().await.unwrap() > 0);
    assert_eq!(worker.stdout.read_u8().await.unwrap(), 2, "the wire's version");
    worker.stdin.write_all(b"this is not a frame").await.unwrap();
    let (_, ended, stderr) = finish(worker).await;
    assert_eq!((ended.as_str(), stderr.is_empty()), ("exited with code 125", false));
}

/// It is here, and not in a suite, so that an ordinary user runs it too: no mode keeps root out.
#[tokio::test]
async fn a_private_folder_goes_with_its_worker_whatever_its_modes_and_depth() {
    let homes = tempfile::tempdir().unwrap();
    let provisions = Provisions { homes: Some(homes.path()), ..bare(&[]) };
    for code in [
        "os.mkdir('closed', 0o300); open('closed/file', 'w').truncate(32 << 20)",
        "for _ in range(3000): os.mkdir('deep'); os.chdir('deep')",
    ] {
        let code = format!("import os\n{code}\ninput()");
        let argv = ["/usr/bin/python3", "-c", &code].map(Into::into).into();
        let worker =
            start(&WorkerProgram::Command { argv, readable: Vec::new() }, &provisions).await.unwrap();
        let Jailed { mut stdout, process, stdin: _stdin } = worker;
        assert_eq!(stdout.read(&mut [0]).await.unwrap(), 0);
        let (ended, _) = process.end().await;
        assert!(ended.starts_with("was killed") && ended.contains("files"), "{ended}");
        assert_eq!(std::fs::read_dir(homes.path()).unwrap().count(), 0);
    }
}
