//! Follows each program on the user's `PATH` to what it runs: through links, interpreters and wrapper scripts.

use std::{
    collections::{BTreeMap, BTreeSet},
    fs, io,
    path::{Path, PathBuf},
};

use super::{
    installation, lists, managers, name_of, project, search_path,
    secrets::{Inspector, has_secret_name},
    user_home, variables,
};
use crate::{paths, process::search, sandbox::Spec};

/// A wrapper is short, and a longer script names its own places first.
const SCRIPT_BYTES_MAX: u64 = 8 * 1024;

/// Programs that need no right to execute.
const CODE_EXTENSIONS: &str = "cjs dll jar js mjs phar pl py rb";

#[derive(Default)]
pub(super) struct Programs {
    pub readable: BTreeSet<PathBuf>,
    /// Those on `PATH`, but none that a command could have made.
    pub names: BTreeSet<String>,
    /// What programs look for beneath `$HOME`: each path in a home, with the user's own.
    pub in_home: BTreeMap<PathBuf, PathBuf>,
}

impl Programs {
    pub(super) fn find(spec: &Spec, inspector: &mut Inspector) -> io::Result<Self> {
        let mut finder = Finder::new(spec, inspector);
        for (manager, root) in managers::installed(&spec.host) {
            finder.found.readable.extend(manager.parts(&root));
        }
        finder.found.readable.extend(variables::whole_folders(&spec.host));
        for interpreter in project::managed_interpreters(spec)? {
            finder.follow(&interpreter)?;
        }
        finder.search(true)?;
        Ok(finder.found)
    }

    /// Only [`Programs::in_home`], which is quicker.
    pub(super) fn find_in_home(
        spec: &Spec,
        inspector: &mut Inspector,
    ) -> io::Result<BTreeMap<PathBuf, PathBuf>> {
        let mut finder = Finder::new(spec, inspector);
        finder.search(false)?;
        Ok(finder.found.in_home)
    }
}

struct Finder<'a> {
    spec: &'a Spec,
    inspector: &'a mut Inspector,
    changeable: Vec<PathBuf>,
    /// The user's, as a real path.
    home: PathBuf,
    /// The real installations that variables name.
    named: Vec<PathBuf>,
    /// The real roots of the known version managers.
    managers: Vec<PathBuf>,
    /// The paths in scripts that have been looked at.
    words: BTreeSet<String>,
    /// The real programs and folders that have been looked at.
    seen: BTreeSet<PathBuf>,
    found: Programs,
}

impl<'a> Finder<'a> {
    fn new(spec: &'a Spec, inspector: &'a mut Inspector) -> Self {
        Self {
            spec,
            inspector,
            changeable: spec.changeable(),
            home: paths::real(user_home(&spec.host).unwrap_or(Path::new("/"))),
            named: variables::installations(&spec.host).map(|(_, top)| paths::real(top.as_ref())).collect(),
            managers: managers::installed(&spec.host).map(|(_, root)| paths::real(&root)).collect(),
            words: BTreeSet::new(),
            seen: BTreeSet::new(),
            found: Programs::default(),
        }
    }

    fn search(&mut self, with_system: bool) -> io::Result<()> {
        // The trial of a level has no user, and is kept short.
        if self.spec.host.get("PATH").or(self.spec.host.get("HOME")).is_none() {
            return Ok(());
        }
        let mut listed = BTreeSet::new();
        for entry in search::folders(search_path(&self.spec.host).as_ref()) {
            let Some(folder) = self.fixed(&entry) else { continue };
            self.found.readable.insert(entry);
            let is_system = folder == Path::new("/usr/bin") || folder == Path::new("/usr/sbin");
            if is_system && !with_system || !listed.insert(folder.clone()) {
                continue;
            }
            self.add_installation(&folder)?;
            // A manager's own programs are many, and lead only to what it has installed.
            let is_managers = self.managers.iter().any(|root| folder.parent() == Some(root));
            for program in paths::entries(&folder)? {
                self.found.names.insert(program.file_name().to_string_lossy().into_owned());
                let is_link = program.file_type().is_ok_and(|kind| kind.is_symlink());
                // It is another name for a program of this folder.
                if is_link
                    && !is_system
                    && fs::read_link(program.path()).is_ok_and(|to| to.parent() == Some("".as_ref()))
                {
                    continue;
                }
                let program = program.path();
                if is_link && (!is_system || leaves_the_system(&program)) {
                    self.follow(&program)?;
                } else if !is_system
                    && !is_managers
                    && is_program(&program)
                    && self.seen.insert(program.clone())
                {
                    for named in self.read_script(&program)? {
                        self.follow(&named)?;
                    }
                }
            }
        }
        Ok(())
    }

    /// Where `path` leads, if no command can have had a say in that.
    fn fixed(&self, path: &Path) -> Option<PathBuf> {
        let real = paths::resolve_grant(path, &self.changeable)?.real;
        (!paths::within(&real, &self.changeable)).then_some(real)
    }

    /// Adds a program, its installation, and whatever it starts.
    fn follow(&mut self, program: &Path) -> io::Result<()> {
        let mut pending = vec![program.to_owned()];
        while let Some(program) = pending.pop() {
            let Some(real) = self.fixed(&program).filter(|real| is_program(real)) else { continue };
            // A virtual environment is found by the link to its interpreter, and not by where that leads.
            let beside_link = program.parent().and_then(|folder| self.fixed(folder));
            for folder in beside_link.as_deref().into_iter().chain(real.parent()) {
                self.add_installation(folder)?;
            }
            if program != real || !real.parent().is_some_and(|folder| self.found.readable.contains(folder)) {
                self.found.readable.insert(program);
            }
            let is_packaged = real.starts_with("/usr") && !real.starts_with("/usr/local");
            if !is_packaged && self.seen.insert(real.clone()) {
                pending.extend(self.read_script(&real)?);
            }
        }
        Ok(())
    }

    fn add_installation(&mut self, folder: &Path) -> io::Result<()> {
        if !self.seen.insert(folder.into()) {
            return Ok(());
        }
        let is_named = self.named.iter().any(|top| folder == top || folder.parent() == Some(top));
        let parts = installation::parts(folder, &self.home, is_named, self.inspector)?;
        // A manager that no variable is known for looks for its root in the home.
        if folder.ends_with("shims") && !self.managers.iter().any(|root| folder.starts_with(root)) {
            parts.iter().filter(|part| part.exists()).for_each(|part| self.link_in_home(part));
        }
        self.found.readable.extend(parts);
        Ok(())
    }

    fn link_in_home(&mut self, path: &Path) {
        if let Ok(inner) = path.strip_prefix(&self.home) {
            self.found.in_home.insert(inner.into(), path.into());
        }
    }

    /// Adds the installations that a script names, and returns the programs that it names.
    fn read_script(&mut self, script: &Path) -> io::Result<Vec<PathBuf>> {
        if paths::read_start(script, 2)? != b"#!" {
            return Ok(Vec::new());
        }
        let start = paths::read_start(script, SCRIPT_BYTES_MAX)?;
        let text = String::from_utf8_lossy(&start[2..]);
        let (interpreter, body) = text.split_once('\n').unwrap_or((&text, ""));
        let is_shell = interpreter.split_whitespace().any(|word| word.ends_with("sh"));
        // What a script reads as settings may hold secrets.
        let is_command =
            |line: &&str| !["#", ". ", "source "].iter().any(|start| line.trim_start().starts_with(start));
        let lines = body.lines().filter(|line| is_shell && line.contains('/')).filter(is_command);
        let mut programs = Vec::new();
        for line in lines.chain([interpreter]) {
            let line = line
                .replace(['"', '\''], "")
                .replace("${HOME}", "~")
                .replace("$HOME", "~")
                .replace(":-", " ");
            for word in line.split([' ', '\t', '=', ':', ';', '(', '`']) {
                programs.extend(self.read_word(script, word.trim_end_matches([')', '}', '/']))?);
            }
        }
        Ok(programs)
    }

    /// The same for one word.
    fn read_word(&mut self, script: &Path, word: &str) -> io::Result<Option<PathBuf>> {
        if let Some((_, sibling)) = word.split_once("/../") {
            let top = script.ancestors().nth(2).filter(|top| !installation::is_shared(top, &self.home));
            if let Some(top) = top.filter(|top| !top.ends_with(".local")) {
                let name = sibling.split('/').next().unwrap_or(sibling);
                self.found.readable.extend(installation::part(&top.join(name), self.inspector)?);
            }
            return Ok(None);
        }
        let path = match word.strip_prefix("~/") {
            Some(inner) => self.home.join(inner),
            None if word.starts_with('/') => word.into(),
            None => return Ok(None),
        };
        let is_own = ["/usr", "/bin", "/dev", "/proc", "/etc"].iter().any(|folder| path.starts_with(folder));
        let is_plain = !path.components().any(|part| part == std::path::Component::ParentDir);
        if is_own || !is_plain || !self.words.insert(word.into()) {
            return Ok(None);
        }
        let Some(real) = self.fixed(&path) else { return Ok(None) };
        let is_installation = real.join("bin").is_dir() && !installation::is_shared(&real, &self.home);
        if !is_installation && !is_program(&real) || real.ancestors().take(2).any(has_secret_name) {
            return Ok(None);
        }
        // Commands install programs of their own in `~/.local` and `~/.cargo`, so a hidden folder is never linked.
        if word.starts_with('~') && !(is_installation && name_of(&path).starts_with('.')) {
            let top = path.parent().filter(|folder| folder.ends_with("bin")).and_then(Path::parent);
            let top = top.filter(|top| *top != self.home && !name_of(top).starts_with('.'));
            self.link_in_home(top.unwrap_or(&path));
        }
        if !is_installation {
            return Ok(Some(path));
        }
        self.found.readable.insert(path.join("bin"));
        self.add_installation(&real.join("bin")).map(|()| None)
    }
}

fn is_program(path: &Path) -> bool {
    let extension = path.extension().and_then(|extension| extension.to_str());
    search::is_executable(path) || extension.is_some_and(|own| lists(CODE_EXTENSIONS, own)) && path.is_file()
}

/// Whether a link in `/usr/bin` leads elsewhere, as an alternative or a vendor's package in `/opt` does.
fn leaves_the_system(link: &Path) -> bool {
    let Ok(target) = fs::read_link(link) else { return false };
    let target = if target.starts_with("/etc") { fs::read_link(&target).unwrap_or(target) } else { target };
    let is_own = |folder: &&str| target.starts_with(folder);
    if target.is_absolute() {
        !["/usr", "/bin", "/sbin", "/lib"].iter().any(is_own)
    } else {
        target.starts_with("../..")
    }
}
