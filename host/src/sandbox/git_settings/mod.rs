//! Makes git decide inside a sandbox as it does for the user, whose home is out of reach there.
//!
//! Each of the user's settings files is copied without what may hold a credential, and the copies become the
//! system settings inside. Includes keep their conditions, so they hold for any repository and branch.

mod query;
mod rules;

use std::{
    collections::{BTreeMap, BTreeSet},
    ffi::OsStr,
    fs,
    io::{self, Write},
    os::unix::ffi::OsStrExt,
    path::{Path, PathBuf},
};

use sha2::{Digest, Sha256};

use self::query::{SettingLine, UserGit};
use super::Spec;
use crate::paths;

/// Ends a circle of includes, which git refuses too.
const INCLUDE_DEPTH_MAX: usize = 10;

/// Git stops at this line, which is not a setting, and names the file.
const UNREADABLE: &str = "! The user's git settings cannot be read. `git config --list` shows them why.\n";

/// Stands in for a filter or merge driver that was left out.
const WITHHELD: &str = "echo 'turnhost: this git driver seems to hold a credential, so it cannot run in the \
                        sandbox' >&2; false";

/// Stands in for a filter whose settings are in a file that the sandbox cannot read.
const OUT_OF_REACH: &str =
    "echo 'turnhost: the settings of this git filter are outside the sandbox' >&2; false";

/// The keys that name a file of patterns, each with its default name in git's XDG folder.
const PATTERN_FILES: [(&str, &str); 2] =
    [("core.excludesfile", "ignore"), ("core.attributesfile", "attributes")];

/// What points git at the user's settings.
#[derive(Default)]
pub(super) struct GitSettings {
    /// The system settings file for commands. `None` if the user has no git.
    pub system_file: Option<PathBuf>,
    /// For `GIT_CONFIG_PARAMETERS`, which wins over a repository's own settings.
    pub overrides: Vec<String>,
}

/// Copies the settings into [`Spec::git_folder`], which must exist. This blocks.
pub(super) fn copy(spec: &Spec) -> io::Result<GitSettings> {
    let changeable = spec.changeable();
    let Some(git) = UserGit::find(&spec.host, &changeable) else { return Ok(GitSettings::default()) };
    let own = git.list_own()?;
    let in_repository =
        if may_have_filters(&spec.workspace)? { Some(git.list_filters(&spec.workspace)?) } else { None };

    let mut copier = Copier { spec, git, changeable, filters: BTreeSet::new() };
    let default_files = copier.translate(Some(default_pattern_files(spec)), 0)?;
    let settings = copier.translate(own.entries(), 0)?;
    // By key, the last value of each, which is the one that git uses.
    let mut in_force = BTreeMap::new();
    for entry in in_repository.and_then(|query| query.entries()).unwrap_or_default() {
        copier.note_filter(&entry);
        in_force.insert(entry.key, entry.value.unwrap_or_default());
    }

    // Git stores a file unfiltered if a filter fails, unless that is required. A required filter needs a command
    // for each direction, so each gets a default, which the user's own replaces if that is visible inside.
    let mut text = Vec::new();
    let mut overrides = Vec::new();
    for name in &copier.filters {
        let is_set =
            |variable| in_force.get(&format!("filter.{name}.{variable}")).map(|command| !command.is_empty());
        let mut is_turned_off = false;
        for direction in ["clean", "smudge"] {
            let has_command = is_set(direction) == Some(true) || is_set("process") == Some(true);
            is_turned_off |= !has_command && is_set(direction).is_some();
            let default = if has_command { OUT_OF_REACH } else { "cat" };
            write_setting(&mut text, &format!("filter.{name}.{direction}"), Some(default.as_bytes()));
        }
        if !is_turned_off {
            overrides.push(format!("'filter.{}.required'='true'", name.replace('\'', r"'\''")));
        }
    }
    text.extend(default_files);
    text.extend(settings);
    // A worktree outside the sandbox may look deleted.
    write_setting(&mut text, "gc.worktreepruneexpire", Some(b"never"));
    Ok(GitSettings { system_file: Some(copier.store(&text)?), overrides })
}

/// Whether the workspace's repository could define a filter of its own. Few do, which spares a process.
fn may_have_filters(workspace: &Path) -> io::Result<bool> {
    const SETTINGS_BYTES_MAX: u64 = 256 * 1024;
    let mut candidates = workspace.ancestors().map(|folder| folder.join(".git"));
    let Some(dot_git) = candidates.find(|path| path.exists()) else { return Ok(false) };
    let settings = paths::read_start(&dot_git.join("config"), SETTINGS_BYTES_MAX)?;
    let is_complete = dot_git.is_dir() && (settings.len() as u64) < SETTINGS_BYTES_MAX;
    let text = String::from_utf8_lossy(&settings).to_lowercase();
    Ok(!is_complete || ["filter", "include", "worktreeconfig"].iter().any(|word| text.contains(word)))
}

/// Entries that name the files which git reads when no setting names another.
fn default_pattern_files(spec: &Spec) -> Vec<SettingLine> {
    let in_home = spec.host.get("HOME").map(|home| Path::new(home).join(".config"));
    let Some(folder) = spec.host.get("XDG_CONFIG_HOME").map(PathBuf::from).or(in_home) else {
        return Vec::new();
    };
    let files = PATTERN_FILES.into_iter().map(|(key, name)| (key, folder.join("git").join(name)));
    let entry = |(key, file): (&str, PathBuf)| SettingLine {
        origin: None,
        key: key.to_owned(),
        value: Some(file.into_os_string().into_encoded_bytes()),
    };
    files.filter(|(_, file)| file.is_file()).map(entry).collect()
}

struct Copier<'a> {
    spec: &'a Spec,
    git: UserGit<'a>,
    changeable: Vec<PathBuf>,
    /// The names of the filters seen so far.
    filters: BTreeSet<String>,
}

impl Copier<'_> {
    /// The text of a settings file that does inside what `entries` do outside.
    fn translate(&mut self, entries: Option<Vec<SettingLine>>, depth: usize) -> io::Result<Vec<u8>> {
        let Some(entries) = entries else { return Ok(UNREADABLE.into()) };
        let mut text = Vec::new();
        for entry in entries {
            let key = entry.key.as_str();
            let value = entry.value.as_deref().unwrap_or_default();
            self.note_filter(&entry);
            if key == "include.path" || (key.starts_with("includeif.") && key.ends_with(".path")) {
                let file = self.include(&entry, depth)?;
                if file.exists() && !rules::has_login(key) {
                    write_setting(&mut text, &self.include_key(&entry), Some(file.as_os_str().as_bytes()));
                }
            } else if PATTERN_FILES.iter().any(|(named, _)| *named == key) {
                let mut file = self.expand_home(value);
                if self.may_copy(&entry, &file) {
                    file = self.store(&paths::read_start(&file, u64::MAX)?)?;
                } else if file.is_absolute() {
                    // It may be a link into the workspace, of which only the target is visible inside.
                    file = paths::real(&file);
                }
                write_setting(&mut text, key, Some(file.as_os_str().as_bytes()));
            } else if key == "lfs.storage" {
                write_setting(&mut text, key, Some(self.expand_home(value).as_os_str().as_bytes()));
            } else if !rules::is_listed(key) {
                continue;
            } else if !rules::seems_secret(key, &String::from_utf8_lossy(value)) {
                write_setting(&mut text, key, entry.value.as_deref());
            } else if let Some(name) = subsection(key, "filter.") {
                write_setting(&mut text, &format!("filter.{name}.process"), Some(WITHHELD.as_bytes()));
            } else if let Some(name) = subsection(key, "merge.") {
                write_setting(&mut text, &format!("merge.{name}.driver"), Some(WITHHELD.as_bytes()));
            }
        }
        Ok(text)
    }

    fn note_filter(&mut self, entry: &SettingLine) {
        let is_command = [".clean", ".smudge", ".process"].iter().any(|end| entry.key.ends_with(end));
        if is_command && entry.value.as_ref().is_some_and(|command| !command.is_empty()) {
            self.filters.extend(subsection(&entry.key, "filter.").map(str::to_owned));
        }
    }

    /// Copies the file that an include names, and returns the path to include inside.
    fn include(&mut self, entry: &SettingLine, depth: usize) -> io::Result<PathBuf> {
        let file = folder_of(entry).join(self.expand_home(entry.value.as_deref().unwrap_or_default()));
        if !self.may_copy(entry, &file) {
            return Ok(paths::real(&file));
        }
        let entries = if depth < INCLUDE_DEPTH_MAX { self.git.list_file(&file)?.entries() } else { None };
        let text = self.translate(entries, depth + 1)?;
        self.store(&text)
    }

    /// An include's key, with a `gitdir` pattern that no longer depends on the home or the including file.
    fn include_key(&self, entry: &SettingLine) -> String {
        let condition = subsection(&entry.key, "includeif.").and_then(|condition| condition.split_once(':'));
        let Some((kind @ ("gitdir" | "gitdir/i"), pattern)) = condition else { return entry.key.clone() };
        let path = match pattern.strip_prefix("./") {
            Some(rest) => paths::real(entry.origin.as_deref().unwrap_or(Path::new("/"))).with_file_name(rest),
            None => self.expand_home(pattern.as_bytes()),
        };
        if path.is_relative() {
            return entry.key.clone();
        }
        // Inside, a repository is known only by its real path.
        let real = paths::real(&path).to_string_lossy().into_owned();
        let slash = if pattern.ends_with('/') && !real.ends_with('/') { "/" } else { "" };
        format!("includeif.{kind}:{real}{slash}.path")
    }

    fn expand_home(&self, path: &[u8]) -> PathBuf {
        let path = Path::new(OsStr::from_bytes(path));
        match (path.strip_prefix("~"), self.spec.host.get("HOME")) {
            (Ok(rest), Some(home)) => Path::new(home).join(rest),
            _ => path.to_owned(),
        }
    }

    /// Whether `file` is the user's own choice. A command that can change it, or the settings file that names
    /// it, could otherwise have any file copied in.
    fn may_copy(&self, entry: &SettingLine, file: &Path) -> bool {
        let is_fixed = |path: &Path| paths::is_fixed(path, &self.changeable);
        file.is_absolute() && file.is_file() && is_fixed(file) && entry.origin.as_deref().is_none_or(is_fixed)
    }

    /// Stores a file under its hash, so that it never changes beneath another session of the sandbox.
    fn store(&self, content: &[u8]) -> io::Result<PathBuf> {
        let folder = self.spec.git_folder();
        let path = folder.join(hex::encode(&Sha256::digest(content)[..8]));
        if !fs::read(&path).is_ok_and(|stored| stored == content) {
            let mut draft = tempfile::NamedTempFile::new_in(folder)?;
            draft.write_all(content)?;
            draft.persist(&path)?;
        }
        Ok(path)
    }
}

/// What an entry's relative include starts from.
fn folder_of(entry: &SettingLine) -> &Path {
    entry.origin.as_deref().and_then(Path::parent).unwrap_or(Path::new("/"))
}

/// The middle of `SECTION.SUBSECTION.VARIABLE`, if the key starts with `prefix`.
fn subsection<'a>(key: &'a str, prefix: &str) -> Option<&'a str> {
    Some(key.strip_prefix(prefix)?.rsplit_once('.')?.0)
}

fn write_setting(text: &mut Vec<u8>, key: &str, value: Option<&[u8]>) {
    let Some((head, variable)) = key.rsplit_once('.') else { return };
    text.push(b'[');
    match head.split_once('.') {
        Some((section, subsection)) => {
            text.extend(format!("{section} ").bytes());
            write_quoted(text, subsection.as_bytes());
        }
        None => text.extend(head.bytes()),
    }
    text.extend(format!("]\n\t{variable}").bytes());
    if let Some(value) = value {
        text.extend(b" = ");
        write_quoted(text, value);
    }
    text.push(b'\n');
}

fn write_quoted(text: &mut Vec<u8>, word: &[u8]) {
    text.push(b'"');
    for &byte in word {
        match byte {
            b'"' | b'\\' => text.extend([b'\\', byte]),
            b'\n' => text.extend(br"\n"),
            _ => text.push(byte),
        }
    }
    text.push(b'"');
}
