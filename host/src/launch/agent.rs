//! An agent program, as its manifest names it. It is no worker: it runs whole in the run's sandbox.

use std::path::{Path, PathBuf, is_separator};

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct AgentProgram {
    /// The program and its arguments, with their placeholders. The sandbox searches for a bare name.
    pub(crate) command: Vec<String>,
    /// What a local sandbox may read for it, beyond what any command may.
    pub(crate) readable: Vec<PathBuf>,
}

impl AgentProgram {
    /// A word that names a file in the manifest's `folder` becomes that file's path, and is readable.
    pub(super) fn new(words: Vec<String>, readable: &[PathBuf], folder: &Path) -> Result<Self, String> {
        if words.first().is_none_or(String::is_empty) {
            return Err("`agent` is empty; give the program and its arguments".into());
        }
        if words.iter().any(|word| word.contains('\0')) {
            return Err("`agent` holds a NUL character; remove it".into());
        }
        let mut readable: Vec<_> = readable.iter().map(|path| folder.join(path)).collect();
        if let Some(missing) = readable.iter().find(|path| !path.exists()) {
            return Err(format!("{} does not exist; correct `readable`", missing.display()));
        }
        let mut command = words;
        for (index, word) in command.iter_mut().enumerate() {
            // Not canonical, since a virtual environment's Python finds its packages by the path of its link.
            let file: PathBuf = folder.join(&*word).components().collect();
            if Path::new(word).is_relative() && (index > 0 || word.contains(is_separator)) && file.is_file() {
                *word = file.to_string_lossy().into_owned();
                readable.push(file);
            }
        }
        Ok(Self { command, readable })
    }
}
