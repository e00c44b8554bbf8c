//! Works out what the interpreter of a Python virtual environment imports from.

use std::{
    io,
    path::{Path, PathBuf},
};

use crate::paths;

const SETTINGS: &str = "pyvenv.cfg";

/// As much as is read of the environment's settings, and of each file that describes an editable install.
const FILE_BYTES_MAX: u64 = 64 * 1024;

/// How setuptools and Hatch name the modules that map packages to their sources.
const FINDER_PREFIXES: [&str; 2] = ["__editable__", "_editable_impl_"];

/// What the interpreter needs beside its own installation.
#[derive(Default)]
pub(super) struct Imports {
    pub readable: Vec<PathBuf>,
    /// Folders in which it looks for modules. A project's top folder may hold keys too, so only names are shown.
    pub listable: Vec<PathBuf>,
    /// The installation that the environment was made from.
    pub base: Option<PathBuf>,
}

/// The environment that `program` lies in. Python knows it by that path, so a link there must not be followed.
pub(crate) fn environment_of(program: &Path) -> Option<PathBuf> {
    let environment = program.parent()?.canonicalize().ok()?.parent()?.to_owned();
    environment.join(SETTINGS).is_file().then_some(environment)
}

pub(super) fn imports(interpreter: &Path) -> io::Result<Imports> {
    let mut found = Imports::default();
    let Some(environment) = environment_of(interpreter) else { return Ok(found) };
    let settings = read(&environment.join(SETTINGS))?;
    let mut pairs = settings.lines().filter_map(|line| line.split_once('='));
    let programs = pairs.find(|(key, _)| key.trim() == "home").map(|(_, value)| Path::new(value.trim()));
    found.base = programs.filter(|folder| folder.ends_with("bin")).and_then(Path::parent).map(Path::to_owned);

    let own = [SETTINGS, "lib", "lib64"].map(|name| environment.join(name));
    found.readable.extend(own.into_iter().filter(|path| !path.is_symlink()));
    for version in paths::entries(&environment.join("lib"))? {
        for entry in paths::entries(&version.path().join("site-packages"))? {
            found.add_editable(&entry.path())?;
        }
    }
    Ok(found)
}

impl Imports {
    /// Adds what a file of `site-packages` has Python import from elsewhere.
    fn add_editable(&mut self, file: &Path) -> io::Result<()> {
        let name = file.file_name().unwrap_or_default().to_string_lossy();
        if name.ends_with(".pth") {
            for line in read(file)?.lines().filter(|line| !line.is_empty()) {
                // A comment or a line of code names no folder that exists.
                self.add_folder(file.with_file_name(line))?;
            }
        } else if name.ends_with(".py") && FINDER_PREFIXES.iter().any(|prefix| name.starts_with(prefix)) {
            for line in read(file)?.lines() {
                let quoted = line.split(['\'', '"']).skip(1).step_by(2);
                for source in quoted.filter(|text| text.len() > 1 && text.starts_with('/')) {
                    // It is a package, a module with or without its extension, or a namespace.
                    let source = PathBuf::from(source.trim_end_matches("/__init__.py"));
                    match [source.with_extension("py"), source.clone()].into_iter().find(|path| is_code(path))
                    {
                        Some(code) => self.readable.push(code),
                        None => self.add_folder(source)?,
                    }
                }
            }
        }
        Ok(())
    }

    /// Adds the packages and modules in a folder, if there is such a folder.
    fn add_folder(&mut self, folder: PathBuf) -> io::Result<()> {
        if folder.is_dir() {
            let entries = paths::entries(&folder)?.into_iter().map(|entry| entry.path());
            self.readable.extend(entries.filter(|path| is_code(path)));
            self.listable.push(folder);
        }
        Ok(())
    }
}

/// Whether `path` is a package or a module, and no link to one.
fn is_code(path: &Path) -> bool {
    let is_module = path.extension().is_some_and(|extension| extension == "py" || extension == "so");
    !path.is_symlink() && (is_module && path.is_file() || path.join("__init__.py").is_file())
}

fn read(file: &Path) -> io::Result<String> {
    Ok(String::from_utf8_lossy(&paths::read_start(file, FILE_BYTES_MAX)?).into_owned())
}
