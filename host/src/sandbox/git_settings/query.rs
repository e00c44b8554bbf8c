//! Asks the user's own git about settings, since only it knows where its system file is and how it parses.

use std::{
    ffi::OsStr,
    io::{self, Read},
    os::{
        fd::OwnedFd,
        unix::{ffi::OsStrExt, net::UnixStream},
    },
    path::{Path, PathBuf},
    process::{Child, Command, Stdio},
    time::Duration,
};

use crate::{paths, process::search, sandbox::toolchain, secret::Variables};

/// A repository's settings may have been written by a command, and could include a FIFO or a huge file.
const ANSWER_WAIT_MAX: Duration = Duration::from_secs(10);
const ANSWER_BYTES_MAX: u64 = 4 * 1024 * 1024;

/// One line of a settings file.
pub(super) struct SettingLine {
    /// The file. `None` for a setting that comes from the host's variables.
    pub origin: Option<PathBuf>,
    pub key: String,
    /// `None` for a key that stands alone, which means true.
    pub value: Option<Vec<u8>>,
}

/// The `git` on the user's `PATH`, with the variables that choose its settings.
pub(super) struct UserGit<'a> {
    program: PathBuf,
    host: &'a Variables,
}

impl<'a> UserGit<'a> {
    /// It runs unconfined, so one that a command could have put on `PATH` is passed over.
    pub(super) fn find(host: &'a Variables, changeable: &[PathBuf]) -> Option<Self> {
        // A host that was given no variables inherits nothing.
        host.get("HOME").or(host.get("PATH"))?;
        let mut found = search::find("git", toolchain::search_path(host).as_ref());
        let program = found.find(|path| paths::is_fixed(path, changeable))?;
        Some(Self { program, host })
    }

    /// Lists the system's, the user's and the variables' settings in order, with includes not followed.
    pub(super) fn list_own(&self) -> io::Result<ConfigQuery> {
        self.start(Path::new("/"), &["--no-includes", "--list"].map(OsStr::new))
    }

    pub(super) fn list_file(&self, file: &Path) -> io::Result<ConfigQuery> {
        self.start(Path::new("/"), &["--file".as_ref(), file.as_os_str(), "--list".as_ref()])
    }

    /// Lists the filters in force in a repository.
    pub(super) fn list_filters(&self, repository: &Path) -> io::Result<ConfigQuery> {
        self.start(repository, &["--get-regexp", r"^filter\."].map(OsStr::new))
    }

    fn start(&self, folder: &Path, arguments: &[&OsStr]) -> io::Result<ConfigQuery> {
        let chooses_settings =
            |name: &&str| ["HOME", "XDG_CONFIG_HOME"].contains(name) || name.starts_with("GIT_CONFIG_");
        let names = self.host.names().filter(chooses_settings);
        // Unlike a pipe, a socket can be read with a timeout.
        let (answer, stdout) = UnixStream::pair()?;
        answer.set_read_timeout(Some(ANSWER_WAIT_MAX))?;
        let process = Command::new(&self.program)
            .args(["config", "--null", "--show-origin"])
            .args(arguments)
            .current_dir(folder)
            .env_clear()
            .envs(names.map(|name| (name, self.host.get(name).unwrap_or_default())))
            .stdin(Stdio::null())
            .stdout(OwnedFd::from(stdout))
            .stderr(Stdio::null())
            .spawn()?;
        Ok(ConfigQuery { process, answer })
    }
}

/// A running `git config`. Dropping it ends the process.
pub(super) struct ConfigQuery {
    process: Child,
    answer: UnixStream,
}

impl ConfigQuery {
    /// The entries, or `None` if git failed or found no match. This blocks.
    pub(super) fn entries(mut self) -> Option<Vec<SettingLine>> {
        let mut answer = Vec::new();
        let length = (&self.answer).take(ANSWER_BYTES_MAX).read_to_end(&mut answer).ok()?;
        if length as u64 == ANSWER_BYTES_MAX {
            return None;
        }
        // A host that ignores SIGCHLD gets no status, and has only the answer to go by.
        if self.process.wait().is_ok_and(|status| !status.success()) {
            return None;
        }
        let fields: Vec<_> = answer.split(|byte| *byte == 0).collect();
        Some(fields.chunks_exact(2).map(|pair| parse(pair[0], pair[1])).collect())
    }
}

impl Drop for ConfigQuery {
    fn drop(&mut self) {
        _ = self.process.kill();
        _ = self.process.wait();
    }
}

fn parse(origin: &[u8], setting: &[u8]) -> SettingLine {
    let mut parts = setting.splitn(2, |byte| *byte == b'\n');
    SettingLine {
        origin: origin.strip_prefix(b"file:").map(|path| Path::new("/").join(OsStr::from_bytes(path))),
        key: String::from_utf8_lossy(parts.next().unwrap_or_default()).into_owned(),
        value: parts.next().map(<[u8]>::to_vec),
    }
}
