//! The file in which an operator describes an outside worker, and grants it what it gets.

use std::{
    collections::BTreeMap,
    fs,
    path::{Path, PathBuf},
};

use serde::Deserialize;
use turnhost_contracts::{Grant, Isolation, Visibility};

use super::AgentProgram;
use crate::{
    nearest::nearest,
    sandbox::{Environment, check_image},
    text,
};

/// The manifest of a worker that is named by its folder.
const DEFAULT_NAME: &str = "worker.toml";

const ONE_FORM: &str = "give exactly one of `command`, `wasm`, `javascript` and `agent`";

const MANIFEST_BYTES_MAX: u64 = 64 * 1024;

#[derive(Debug)]
pub(super) struct Manifest {
    /// The file's absolute path, which is the worker's name in the journal.
    pub path: String,
    /// What relative paths start from.
    pub folder: PathBuf,
    pub code: Code,
    /// For the isolation `container`.
    pub image: Option<String>,
    pub granted: Granted,
    pub env: Environment,
    pub check: CheckHints,
}

/// What the operator lets a worker learn and do.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Granted {
    pub visibility: Visibility,
    pub grants: Vec<Grant>,
    /// The models that it may call beside the run's.
    pub models: Vec<String>,
}

impl Granted {
    pub(super) fn only(visibility: Visibility) -> Self {
        Self { visibility, grants: Vec::new(), models: Vec::new() }
    }

    fn read(visibility: Option<Visibility>, names: &[String], models: Vec<String>) -> Result<Self, String> {
        if let Some(name) = names.iter().find(|name| Grant::from_name(name).is_none()) {
            let hint = nearest(name, Grant::ALL.iter().map(|grant| grant.as_str()));
            return Err(format!("{name:.64?} is not a grant; {hint}"));
        }
        let is_named = |grant: &Grant| names.iter().any(|name| Grant::from_name(name) == Some(*grant));
        let grants: Vec<_> = Grant::ALL.iter().copied().filter(is_named).collect();
        let visibility = visibility.unwrap_or(Visibility::Blind);
        if !grants.is_empty() && visibility != Visibility::Resolved {
            return Err("`grants` let a loop read and write text; add `visibility = \"resolved\"`".into());
        }
        if !models.is_empty() && !grants.contains(&Grant::Prompts) {
            return Err("only a loop with the grant \"prompts\" can call `models`; add it to `grants`".into());
        }
        Ok(Self { visibility, grants, models })
    }
}

/// What `worker check` must be told of a loop, because only the loop's prompt says it.
#[derive(Debug, Default, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct CheckHints {
    /// The text of a reply that has the loop run a command.
    pub action: Option<String>,
    /// The command that the loop ends on.
    pub last_command: Option<String>,
    /// Whether it fails on purpose at a bad call, or at a limit of its own.
    #[serde(default)]
    pub gives_up: bool,
}

impl CheckHints {
    /// Stands for the command in `action`.
    pub(crate) const COMMAND: &str = "{command}";
}

/// The forms that a worker comes in.
#[derive(Debug, PartialEq)]
pub(super) enum Code {
    Command { program: String, arguments: Vec<String>, readable: Vec<PathBuf> },
    Wasm(PathBuf),
    JavaScript(PathBuf),
    Agent(AgentProgram),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct ManifestFile {
    command: Option<Vec<String>>,
    wasm: Option<PathBuf>,
    javascript: Option<PathBuf>,
    agent: Option<Vec<String>>,
    image: Option<String>,
    visibility: Option<Visibility>,
    #[serde(default)]
    grants: Vec<String>,
    #[serde(default)]
    models: Vec<String>,
    #[serde(default)]
    readable: Vec<PathBuf>,
    #[serde(default)]
    env: BTreeMap<String, String>,
    #[serde(default)]
    check: CheckHints,
}

impl Manifest {
    /// Reads the manifest at `path`, or in that folder. The error names the file and the cause.
    pub(super) fn read(path: &Path) -> Result<Self, String> {
        let path = if path.is_dir() { path.join(DEFAULT_NAME) } else { path.to_owned() };
        let bytes = read_file(&path, MANIFEST_BYTES_MAX).map_err(|cause| {
            format!("the worker's manifest {cause}; restore it, or choose another worker")
        })?;
        Self::parse(&path, &bytes)
            .map_err(|cause| format!("the worker's manifest {} is wrong: {cause}", path.display()))
    }

    pub(super) fn parse(path: &Path, bytes: &[u8]) -> Result<Self, String> {
        let (text, true) = text::decode(bytes) else { return Err("it is not UTF-8".into()) };
        let keys: ManifestFile = toml::from_str(&text).map_err(|error| {
            let before = error.span().map_or(0, |span| span.start);
            let line = 1 + text.bytes().take(before).filter(|&byte| byte == b'\n').count();
            format!("line {line}: {}", error.message())
        })?;
        let path = path.canonicalize().map_err(|error| error.to_string())?;
        let folder = path.parent().unwrap_or(&path).to_owned();
        let code = match (keys.command.as_deref(), keys.wasm, keys.javascript) {
            (None, None, None) if let Some(words) = keys.agent => {
                if keys.image.is_some() {
                    return Err(
                        "an `agent` runs in the run's sandbox; remove `image`, and give it to the run".into(),
                    );
                }
                if keys.visibility == Some(Visibility::Blind) {
                    return Err(
                        "an `agent` reads all that it is sent, so it cannot be blind; remove `visibility`"
                            .into(),
                    );
                }
                if !keys.grants.is_empty() || !keys.models.is_empty() {
                    return Err("an `agent` does not speak the wire, and has only the run's model; remove `grants` and `models`".into());
                }
                Code::Agent(AgentProgram::new(words, &keys.readable, &folder)?)
            }
            _ if keys.agent.is_some() => return Err(ONE_FORM.into()),
            (Some([program, arguments @ ..]), None, None) => Code::Command {
                program: program.clone(),
                arguments: arguments.to_vec(),
                readable: keys.readable.iter().map(|path| folder.join(path)).collect(),
            },
            (Some([]), None, None) => {
                return Err("`command` is empty; give the program and its arguments".into());
            }
            (None, ..) if !keys.readable.is_empty() => {
                return Err("only a `command` can read files; remove `readable`".into());
            }
            (None, Some(_), None) if keys.image.is_some() => {
                return Err("a `wasm` module runs in no container; remove `image`".into());
            }
            (None, Some(_), None) if !keys.env.is_empty() => {
                return Err("a `wasm` module has no variables; remove `env`".into());
            }
            (None, Some(module), None) => Code::Wasm(folder.join(module)),
            (None, None, Some(bundle)) => Code::JavaScript(folder.join(bundle)),
            _ => return Err(ONE_FORM.into()),
        };
        keys.image.as_deref().map(check_image).transpose().map_err(|error| error.message)?;
        if keys.check.action.as_ref().is_some_and(|action| !action.contains(CheckHints::COMMAND)) {
            return Err(format!(
                "`check.action` has no place for the command; put {} in it",
                CheckHints::COMMAND
            ));
        }
        let path = path.into_os_string().into_string().map_err(|_| "its path is not UTF-8; move it")?;
        let implied = matches!(code, Code::Agent(_)).then_some(Visibility::Resolved);
        Ok(Self {
            path,
            folder,
            code,
            check: keys.check,
            image: keys.image,
            granted: Granted::read(keys.visibility.or(implied), &keys.grants, keys.models)?,
            env: Environment::new(keys.env).map_err(|error| error.message)?,
        })
    }

    /// Where this worker can run. The first is its default.
    pub(super) fn isolations(&self) -> &'static [Isolation] {
        match (&self.code, &self.image) {
            (Code::Command { .. } | Code::JavaScript(_), Some(_)) => &[Isolation::Container],
            (Code::Command { .. }, None) => &[Isolation::Process, Isolation::Container],
            // A bundle has no variables in wasm.
            (Code::JavaScript(_), None) if self.env != Environment::default() => {
                &[Isolation::Process, Isolation::Container]
            }
            (Code::JavaScript(_), None) => &[Isolation::Wasm, Isolation::Process, Isolation::Container],
            (Code::Wasm(_), _) => &[Isolation::Wasm],
            (Code::Agent(_), _) => &[Isolation::Sandbox],
        }
    }
}

/// Reads a regular file of bounded size, so that a FIFO or a device cannot hold the host up.
pub(super) fn read_file(path: &Path, bytes_max: u64) -> Result<Vec<u8>, String> {
    let failed = |cause: &dyn std::fmt::Display| format!("{} cannot be read: {cause}", path.display());
    match fs::metadata(path).map_err(|error| failed(&error))? {
        found if !found.is_file() => Err(failed(&"it is not a regular file")),
        found if found.len() > bytes_max => {
            Err(failed(&format!("it is over its limit of {bytes_max} bytes")))
        }
        _ => fs::read(path).map_err(|error| failed(&error)),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn read(text: &str) -> Result<Manifest, String> {
        let folder = tempfile::tempdir().unwrap();
        fs::write(folder.path().join(DEFAULT_NAME), text).unwrap();
        Manifest::read(folder.path())
    }

    #[test]
    fn paths_start_from_the_manifest() {
        let manifest = read("\u{feff}# A loop\r\nwasm = 'a.wasm'\r\nvisibility = 'resolved'\r\n").unwrap();
        assert_eq!(manifest.code, Code::Wasm(manifest.folder.join("a.wasm")));
        assert_eq!(manifest.granted.visibility, Visibility::Resolved);
    }

    #[test]
    fn a_wrong_manifest_is_refused_with_its_cause() {
        for (text, cause) in [
            ("", "exactly one of"),
            ("wasm = 'a'\njavascript = 'b'", "exactly one of"),
            ("command = []", "`command` is empty"),
            ("wasm = 'a'\nreadable = ['b']", "remove `readable`"),
            ("wasm = 'a'\nimage = 'b'", "remove `image`"),
            ("wasm = 'a'\nenv = { A = 'b' }", "remove `env`"),
            ("command = ['a']\nimage = '--privileged'", "is not an image's name"),
            ("wasm = 'a'\ngrants = ['tools']", "add `visibility = \"resolved\"`"),
            ("wasm = 'a'\ngrants = ['prompt']", "\"prompt\" is not a grant"),
            ("wasm = 'a'\nmodels = ['a/b']", "add it to `grants`"),
            ("wasm = 'a'\nvisibility = 'all'", "line 2: unknown variant `all`"),
            ("wasm = 'a'\n\nisolation = 'none'", "line 3: unknown field `isolation`"),
        ] {
            let error = read(text).unwrap_err();
            assert!(error.contains(cause), "{text:?} gave {error}");
        }
        assert!(Manifest::read(Path::new("/dev/null")).unwrap_err().contains("not a regular file"));
    }
}
