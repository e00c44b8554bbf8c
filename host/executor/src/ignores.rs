//! What ignore files name. Searches and snapshots pass over the same paths.

use std::{fs::File, io::Read, path::Path, sync::Arc};

use ignore::gitignore::{Gitignore, GitignoreBuilder};

use crate::{FileError, shortage::optional};

/// Later ones win.
pub const IGNORE_FILES: [&str; 3] = [".git/info/exclude", ".gitignore", ".ignore"];
pub const IGNORE_FILE_BYTES_MAX: u64 = 1024 * 1024;

/// The names in a folder that may give it rules of its own.
pub(crate) const RULE_HOLDERS: [&str; 3] = [".git", ".gitignore", ".ignore"];

/// The rules of a folder and of those above it.
#[derive(Clone, Default)]
pub(crate) struct Rules(Option<Arc<Layer>>);

struct Layer {
    own: Gitignore,
    outer: Rules,
}

impl Rules {
    /// These rules, beneath those that `folder` has in `text`.
    pub(crate) fn with(&self, folder: &Path, text: &str) -> Self {
        let mut rules = GitignoreBuilder::new(folder);
        for line in text.lines() {
            _ = rules.add_line(None, line);
        }
        match rules.build() {
            Ok(own) if !own.is_empty() => Self(Some(Arc::new(Layer { own, outer: self.clone() }))),
            _ => self.clone(),
        }
    }

    pub(crate) fn ignores(&self, path: &Path, is_folder: bool) -> bool {
        let layers = std::iter::successors(self.0.as_deref(), |layer| layer.outer.0.as_deref());
        let mut verdicts = layers.map(|layer| layer.own.matched(path, is_folder));
        verdicts.find(|verdict| !verdict.is_none()).is_some_and(|verdict| verdict.is_ignore())
    }
}

/// The text of one folder's ignore files, which `open` finds by their names. It fails only of a shortage.
pub(crate) fn read_ignore_files(open: impl Fn(&str) -> Result<File, FileError>) -> Result<String, FileError> {
    let mut text = String::new();
    for name in IGNORE_FILES {
        let Some(file) = optional(open(name))? else { continue };
        let mut bytes = Vec::new();
        _ = file.take(IGNORE_FILE_BYTES_MAX).read_to_end(&mut bytes);
        text.extend([&*encoding_rs::UTF_8.decode(&bytes).0, "\n"]);
    }
    Ok(text)
}
