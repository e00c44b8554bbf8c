//! Which files a `glob` selects. It takes what shells, ripgrep and editors each take.

use std::path::Path;

use globset::{Error, GlobBuilder, GlobSet, GlobSetBuilder};

use crate::fold;

const WILDCARDS: [char; 4] = ['*', '?', '[', '{'];

/// The paths of one file.
#[derive(Clone, Copy)]
pub(super) struct FilePaths<'a> {
    pub(super) shown: &'a Path,
    /// From the folder that is searched.
    pub(super) inner: &'a Path,
    pub(super) absolute: &'a Path,
}

pub(super) enum Selection {
    /// If nothing is included, everything is.
    Exact { included: Globs, excluded: Globs },
    /// For a path that is folded.
    Loose(GlobSet),
}

impl Selection {
    /// `text` is a list of globs, in which a `!` excludes.
    pub(super) fn new(text: &str) -> Result<Self, Error> {
        let (excluded, mut included): (Vec<_>, Vec<_>) =
            split(text).into_iter().partition(|piece| piece.starts_with('!'));
        // The separators may be part of one file's name.
        if included.len() > 1 && excluded.is_empty() && !text.contains(WILDCARDS) {
            included.push(text);
        }
        let excluded: Vec<_> = excluded.iter().map(|piece| &piece[1..]).collect();
        Ok(Self::Exact { included: Globs::new(&included)?, excluded: Globs::new(&excluded)? })
    }

    /// The files that `text` may have meant: those with its last name anywhere in their path, however it is spelt.
    pub(super) fn loose(text: &str) -> Option<Self> {
        let mut included = GlobSetBuilder::new();
        for piece in split(text).into_iter().filter(|piece| !piece.starts_with('!')) {
            let mut names = piece.rsplit(['/', '\\']).map(|name| name.trim_matches('*'));
            if let Some(name) = names.find(|name| !name.is_empty()) {
                // Alternatives as a regular expression or an extended glob has them.
                let name =
                    fold(name).replace("@(", "(").replace('(', "{").replace(')', "}").replace('|', ",");
                included.add(GlobBuilder::new(&format!("*{}*", name.trim_matches('\''))).build().ok()?);
            }
        }
        included.build().ok().filter(|set| !set.is_empty()).map(Self::Loose)
    }

    pub(super) fn selects(&self, file: FilePaths) -> bool {
        match self {
            Self::Exact { included, excluded } => {
                (included.relative.is_empty() || included.matches(file)) && !excluded.matches(file)
            }
            Self::Loose(set) => set.is_match(fold(&file.shown.to_string_lossy())),
        }
    }
}

pub(super) struct Globs {
    relative: GlobSet,
    absolute: GlobSet,
}

impl Globs {
    fn new(globs: &[&str]) -> Result<Self, Error> {
        let (mut relative, mut absolute) = (GlobSetBuilder::new(), GlobSetBuilder::new());
        let build =
            |glob: &str| GlobBuilder::new(glob).literal_separator(true).empty_alternates(true).build();
        for glob in globs.iter().flat_map(|glob| readings(glob)) {
            // As in an ignore file, a slash at the start may also stand for the top of the search.
            relative.add(build(glob.trim_start_matches('/'))?);
            if glob.starts_with('/') {
                absolute.add(build(&glob)?);
            }
        }
        Ok(Self { relative: relative.build()?, absolute: absolute.build()? })
    }

    fn matches(&self, file: FilePaths) -> bool {
        let matches = |set: &GlobSet, path| !set.is_empty() && set.is_match(path);
        matches(&self.relative, file.shown)
            || file.inner != file.shown && matches(&self.relative, file.inner)
            || matches(&self.absolute, file.absolute)
    }
}

/// The globs that one may stand for.
fn readings(glob: &str) -> Vec<String> {
    let bare = glob.trim_end_matches('/');
    // As in an ignore file, a glob without a slash matches a name at any depth.
    let anchored =
        if bare.contains('/') { bare.trim_start_matches("./").into() } else { format!("**/{bare}") };
    let mut readings = Vec::new();
    // It may name a folder.
    if bare != glob || bare.rsplit('/').next().is_some_and(|name| !name.contains('*')) {
        readings.push(format!("{anchored}/**"));
    }
    readings.push(anchored);
    // Brackets may be part of a name, as in `app/[id]/page.tsx`.
    if glob.contains('[') && !glob.contains('\\') {
        readings.extend(readings.clone().iter().map(|glob| glob.replace('[', "\\[").replace(']', "\\]")));
    }
    readings
}

/// Splits a list at each `,`, `;` or `|` that no bracket encloses, and at blanks if every word is a glob.
fn split(text: &str) -> Vec<&str> {
    let by_blanks = text.split_whitespace().all(|word| word.contains(WILDCARDS) || word.starts_with('!'));
    let (mut depth, mut is_escaped) = (0u32, false);
    let is_separator = |character: char| {
        match character {
            _ if std::mem::take(&mut is_escaped) => return false,
            '\\' => is_escaped = true,
            '{' | '[' | '(' => depth += 1,
            '}' | ']' | ')' => depth = depth.saturating_sub(1),
            _ => {}
        }
        depth == 0 && (matches!(character, ',' | ';' | '|') || by_blanks && character.is_whitespace())
    };
    text.split(is_separator).map(str::trim).filter(|piece| !piece.is_empty()).collect()
}
