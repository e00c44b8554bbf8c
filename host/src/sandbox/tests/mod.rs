//! Real commands in the real sandbox, at each level, against files and servers that the tests make.

mod confinement;
pub(super) mod executor;
mod lifetime;
mod work;

use std::{
    fs, io,
    net::TcpListener,
    os::unix::{fs::PermissionsExt, process::CommandExt},
    path::PathBuf,
    process::Command,
    time::Duration,
};

use serde_json::{Value, json};
use tempfile::TempDir;
use tokio_util::sync::CancellationToken;
use turnhost_contracts::{CallId, ErrorCode, SandboxLevel, ToolStatus};

use super::*;
use crate::{
    secret::{Mask, Secret},
    tool::{CallContext, Caller, ToolOutput, builtin},
};

pub(crate) const SECRET: &str = "sk-test-0123456789";
const CONFINED: [SandboxLevel; 2] = [SandboxLevel::Full, SandboxLevel::Reduced];
const LOCAL_LEVELS: [SandboxLevel; 3] = [SandboxLevel::Full, SandboxLevel::Reduced, SandboxLevel::None];
const NOBODY: u32 = 65534;

/// A folder with turnhost's `home`, a workspace inside that, and the file `outside/file`.
pub(crate) struct Scene {
    top: TempDir,
    pub context: CallContext,
}

impl Drop for Scene {
    fn drop(&mut self) {
        short_tmp::remove(&self.context.sandbox.spec.private);
    }
}

impl Scene {
    pub(crate) fn new(level: SandboxLevel) -> Self {
        Self::with(level, |_, _| {})
    }

    /// `adjust` gets the scene's top folder.
    pub(crate) fn with(level: SandboxLevel, adjust: impl FnOnce(&mut Spec, &Path)) -> Self {
        // Not in `/tmp`, since the `full` level has its own.
        let top = tempfile::tempdir_in(Path::new("/var/tmp").canonicalize().unwrap()).unwrap();
        let mut spec = spec(level, top.path());
        fs::create_dir_all(&spec.workspace).unwrap();
        put(&top.path().join("home/key"), "the key");
        put(&top.path().join("outside/file"), "outside");
        adjust(&mut spec, top.path());
        let context = CallContext {
            id: CallId::from_random(1),
            caller: Caller::for_test(),
            sandbox: Arc::new(Sandbox::new(spec)),
            cancel: CancellationToken::new(),
            mask: Mask::new(&[Secret::new(SECRET)]),
            images: true,
            live_output: Arc::new(drop),
        };
        Self { top, context }
    }

    pub(crate) fn at(&self, path: &str) -> PathBuf {
        self.top.path().join(path)
    }

    pub(crate) fn inside(&self, path: &str) -> PathBuf {
        self.context.sandbox.spec.workspace.join(path)
    }

    pub(crate) async fn call(&self, tool: &str, arguments: Value) -> ToolOutput {
        let tool = builtin::all().into_iter().find(|known| known.definition().spec.name == tool).unwrap();
        tool.call(arguments, &self.context).await
    }

    /// Runs a command, which has the scene's top folder as `$SCENE`.
    pub(crate) async fn shell(&self, command: &str) -> ToolOutput {
        self.call("shell", json!({"command": command})).await
    }

    async fn succeeds(&self, command: &str) -> String {
        self.ends_with(ToolStatus::Ok, command).await
    }

    async fn fails(&self, command: &str) -> String {
        let text = self.ends_with(ToolStatus::Error, command).await;
        assert!(text.contains("[Exit code") && !text.contains("command not found"), "`{command}`: {text}");
        text
    }

    async fn ends_with(&self, status: ToolStatus, command: &str) -> String {
        let output = self.shell(command).await;
        assert_eq!(
            output.status, status,
            "`{command}` at {}: {}",
            self.context.sandbox.spec.level, output.text
        );
        output.text
    }

    /// How many processes, apart from the supervisor, this scene's sandboxes have.
    fn processes(&self) -> usize {
        processes_in(&self.inside(""))
    }
}

fn spec(level: SandboxLevel, top: &Path) -> Spec {
    Spec {
        protected: vec![top.join("home")],
        env: Environment::new([("SCENE".into(), top.to_str().unwrap().into())]).unwrap(),
        ..Spec::bare(level, top.join("home/workspaces/one"), top.join("home/sandboxes/one"))
    }
}

pub(crate) fn put(path: &Path, content: impl AsRef<[u8]>) {
    fs::create_dir_all(path.parent().unwrap()).unwrap();
    fs::write(path, content).unwrap();
}

pub(crate) fn put_program(path: &Path, content: impl AsRef<[u8]>) {
    // Another test's fork could hold the file open for writing, and so keep it from running.
    let draft = path.with_extension("draft");
    put(&draft, content);
    assert!(Command::new("install").arg(&draft).arg(path).status().unwrap().success());
}

fn processes_in(folder: &Path) -> usize {
    let all = fs::read_dir("/proc").unwrap().flatten();
    all.filter(|process| fs::read_link(process.path().join("cwd")).is_ok_and(|cwd| cwd == folder)).count()
}

async fn until(what: &str, condition: impl Fn() -> bool) {
    let wait = async {
        while !condition() {
            tokio::time::sleep(Duration::from_millis(5)).await;
        }
    };
    tokio::time::timeout(Duration::from_secs(120), wait)
        .await
        .unwrap_or_else(|_| panic!("waited for {what}"));
}

#[tokio::test]
async fn each_level_is_probed_by_using_it() {
    for level in LOCAL_LEVELS {
        assert_eq!(probe(Some(level)).await, Ok(level));
    }
    assert_eq!(probe(None).await, Ok(SandboxLevel::Full));
}

#[tokio::test]
async fn without_namespaces_the_probe_finds_the_reduced_level_or_names_the_remedy() {
    // A sandbox is a real place without them.
    if std::env::var_os("SCENE").is_some() {
        assert_eq!(probe(None).await, Ok(SandboxLevel::Reduced));
        let error = probe(Some(SandboxLevel::Full)).await.unwrap_err();
        assert_eq!(error.code, ErrorCode::SandboxUnavailable);
        assert!(error.message.contains("cannot create namespaces") && error.message.contains("=reduced"));
        return;
    }
    let tests = std::env::current_exe().unwrap();
    for level in CONFINED {
        let scene = Scene::with(level, |spec, _| spec.allowances.readable = vec![tests.clone()]);
        let report =
            scene.succeeds(&format!("'{}' sandbox::tests::without_namespaces", tests.display())).await;
        assert!(report.contains("1 passed"), "{report}");
    }
}

#[test]
fn the_same_holds_for_an_ordinary_user() {
    let folder = tempfile::tempdir().unwrap();
    fs::set_permissions(folder.path(), fs::Permissions::from_mode(0o755)).unwrap();
    let copy = folder.path().join("tests");
    assert!(
        Command::new("install").arg(std::env::current_exe().unwrap()).arg(&copy).status().unwrap().success()
    );
    let mut tests = Command::new(copy);
    // An ordinary user cannot reach root's toolchains.
    tests.args(["--skip", "ordinary_user", "--skip", "own_toolchains"]).current_dir(folder.path());
    if rustix::process::geteuid().is_root() {
        tests
            .args(["sandbox::", "jail::", "tool::builtin::"])
            .uid(NOBODY)
            .gid(NOBODY)
            .env_clear()
            .env("PATH", "/usr/bin:/bin");
    } else {
        // The other tests are running as this user already.
        tests.arg("sandbox::tests::each_level");
    }
    let output = tests.output().unwrap();
    let report = String::from_utf8_lossy(&output.stdout);
    assert!(
        output.status.success() && report.contains("each_level_is_probed_by_using_it ... ok"),
        "{report}"
    );
}
