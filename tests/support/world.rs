//! A temporary home and workspace, and the binary run in them.

use std::{
    collections::BTreeMap,
    ffi::{OsStr, OsString},
    fs,
    hash::{BuildHasher, BuildHasherDefault, DefaultHasher},
    os::unix::{fs::MetadataExt, process::CommandExt},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use rustix::process::{Resource, Rlimit, setrlimit};
use serde_json::Value;
use tempfile::TempDir;

use super::{Live, Ran, json_lines, process::processes_by, wait_until};

/// The tests' own `TURNHOST_CACHE`, so that Pi is installed and compiled once.
pub fn cache() -> PathBuf {
    std::env::var_os("TEST_CACHE")
        .map_or_else(|| Path::new(env!("CARGO_TARGET_TMPDIR")).join("cache"), PathBuf::from)
}

pub fn repository() -> &'static Path {
    Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap()
}

pub struct World {
    root: TempDir,
    variables: BTreeMap<OsString, OsString>,
    /// The user and the group that its programs run as, if they are not the tests' own.
    user: Option<(u32, u32)>,
}

/// Removes the short links to its sandboxes' temporary folders, which last until `sandbox stop` or `gc`.
impl Drop for World {
    fn drop(&mut self) {
        for entry in fs::read_dir("/tmp").into_iter().flatten().flatten() {
            if fs::read_link(entry.path()).is_ok_and(|target| target.starts_with(self.root.path())) {
                _ = fs::remove_file(entry.path());
            }
        }
    }
}

impl World {
    /// A world whose lane is `rust:process`, which needs no installation.
    pub fn new() -> Self {
        let root = tempfile::Builder::new().prefix("turnhost-test").tempdir().unwrap();
        let is_inherited = |name: &OsStr| {
            let is_ours = |n: &str| {
                ["TURNHOST_", "ANTHROPIC_", "OPENAI_", "AZURE_OPENAI_"].iter().any(|it| n.starts_with(it))
            };
            name.to_str().is_some_and(|n| !is_ours(n) && !n.ends_with("_API_KEY"))
        };
        let world = Self {
            variables: std::env::vars_os().filter(|(name, _)| is_inherited(name)).collect(),
            root,
            user: None,
        };
        let (home, workspace) = (world.home(), world.workspace());
        fs::create_dir(&home).and_then(|()| fs::create_dir(workspace)).unwrap();
        world.env("TURNHOST_HOME", home).env("TURNHOST_CACHE", cache()).env("TURNHOST_WORKER", "rust")
    }

    /// Hands the world, as it is now, to the user who owns `home`. That user gets a copy of the binary.
    pub fn of_user(mut self, home: &Path) -> Self {
        let owner = fs::metadata(home).unwrap();
        self.user = Some((owner.uid(), owner.gid()));
        let run = |command: &mut Command| assert!(command.status().unwrap().success());
        run(Command::new("install").arg(env!("CARGO_BIN_EXE_turnhost")).arg(self.path("turnhost")));
        run(Command::new("chown")
            .arg("-R")
            .arg(format!("{}:{}", owner.uid(), owner.gid()))
            .arg(self.path("")));
        let cache = self.path("cache");
        self.env("HOME", home).env("PATH", "/usr/local/bin:/usr/bin:/bin").env("TURNHOST_CACHE", cache)
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.variables.insert(name.into(), value.as_ref().into());
        self
    }

    pub fn without(mut self, name: &str) -> Self {
        self.variables.remove(OsStr::new(name));
        self
    }

    pub fn config(self, toml: &str) -> Self {
        fs::write(self.home().join("config.toml"), toml).unwrap();
        self
    }

    /// Has a scripted model give these replies.
    pub fn script(self, replies: impl IntoIterator<Item = Value>) -> Self {
        let path = self.path("script.jsonl");
        fs::write(&path, replies.into_iter().map(|reply| format!("{reply}\n")).collect::<String>()).unwrap();
        self.env("TURNHOST_MODEL", format!("script/{}", path.display()))
    }

    /// Has every frame logged, for [`World::frames`].
    pub fn log_wire(self) -> Self {
        let path = self.path("wire.jsonl");
        self.env("TURNHOST_WIRE_LOG", path)
    }

    pub fn frames(&self) -> Vec<Value> {
        json_lines(&fs::read_to_string(self.path("wire.jsonl")).unwrap())
    }

    /// The host's answers of this kind, among those frames.
    pub fn answers(&self, kind: &str) -> Vec<Value> {
        self.frames().iter().filter_map(|line| line["frame"]["reply"]["answer"].get(kind).cloned()).collect()
    }

    /// The codes of its refusals.
    pub fn refusals(&self) -> Vec<String> {
        self.answers("refused").iter().map(|refusal| super::text(&refusal["code"]).to_owned()).collect()
    }

    /// A path in the world, outside the home and the workspace.
    pub fn path(&self, name: &str) -> PathBuf {
        self.root.path().canonicalize().unwrap().join(name)
    }

    pub fn home(&self) -> PathBuf {
        self.path("home")
    }

    pub fn workspace(&self) -> PathBuf {
        self.path("work")
    }

    /// The default profile's database.
    pub fn store(&self) -> PathBuf {
        self.home().join("profiles/sandboxed/store.db")
    }

    /// A file of the workspace, or nothing if there is none.
    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.workspace().join(name)).unwrap_or_default()
    }

    #[track_caller]
    pub fn wait_for_file(&self, name: &str) {
        wait_until(&format!("{name} exists"), || self.workspace().join(name).exists());
    }

    /// Every live process that descends from one of this world's programs, even if it is an orphan.
    pub fn processes(&self) -> Vec<u32> {
        processes_by("limits", &format!(" {} ", self.mark()))
    }

    /// A value of this world's own for the limit on file locks, which Linux passes on and never applies.
    fn mark(&self) -> u64 {
        // Not the folder's inode, which a later world can get while an engine's helper still lingers from this one.
        (1 << 50) + (BuildHasherDefault::<DefaultHasher>::new().hash_one(self.root.path()) >> 16)
    }

    /// `program` with this world's variables, in its workspace.
    #[expect(unsafe_code)]
    pub fn program(&self, program: impl AsRef<OsStr>) -> Command {
        let mut command = Command::new(program);
        command.env_clear().envs(&self.variables).current_dir(self.workspace()).stdin(Stdio::null());
        if let Some((user, group)) = self.user {
            command.uid(user).gid(group);
        }
        let mark = Rlimit { current: Some(self.mark()), maximum: None };
        // SAFETY: between fork and exec, this makes one system call and allocates nothing.
        unsafe { command.pre_exec(move || Ok(setrlimit(Resource::Locks, mark)?)) };
        command
    }

    pub fn command(&self, arguments: &[&str]) -> Command {
        let copy = self.user.map(|_| self.path("turnhost"));
        let mut command = self.program(copy.unwrap_or_else(|| env!("CARGO_BIN_EXE_turnhost").into()));
        command.args(arguments);
        command
    }

    /// Begins a host in this process, with this world's variables.
    pub fn host(&self) -> turnhost::HostBuilder {
        let texts = self.variables.iter().filter_map(|(name, value)| name.to_str().zip(value.to_str()));
        texts.fold(turnhost::Host::builder(), |host, (name, value)| host.variable(name, value))
    }

    /// Runs any command to its end.
    pub fn cli(&self, arguments: &[&str]) -> Ran {
        Live::start(self.command(arguments)).finish()
    }

    /// Starts `run --json` in the workspace, with these further flags.
    pub fn start(&self, flags: &[&str]) -> Live {
        Live::start(self.command(&[&["run", "--json", "--workspace", ".", "Do the task."], flags].concat()))
    }

    pub fn run(&self, flags: &[&str]) -> Ran {
        self.start(flags).finish()
    }

    pub fn resume(&self, run: &str, flags: &[&str]) -> Ran {
        self.cli(&[&["resume", "--json", run], flags].concat())
    }

    pub fn show(&self, run: &str) -> Value {
        self.cli(&["show", "--json", run]).exits(0).events().remove(0)
    }

    /// All stored events of a run.
    pub fn journal(&self, run: &str) -> Ran {
        self.cli(&["events", "--json", run]).exits(0)
    }
}
