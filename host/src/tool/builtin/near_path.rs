//! Names the file that a path which leads nowhere may have meant.
//!
//! That file is never used in its place, since rules and approvals have judged the path as it was given.

use std::path::{Path, PathBuf};

use turnhost_executor::{Query, fold, lines};

use crate::sandbox::{Access, Sandbox};

const NAMES_MAX: usize = 3;
/// The most folders of a path that are looked into.
const DEPTH_MAX: usize = 32;

/// A sentence for the model, if nothing is at `path` and something is near it.
pub(super) async fn suggest(sandbox: &Sandbox, path: &str) -> Option<String> {
    if !matches!(sandbox.locate(path, Access::Read).await, Ok((_, false))) {
        return None;
    }
    if path.contains('*') {
        return Some("A path takes no wildcards, but the `glob` of `search` does.".to_owned());
    }
    let near = match respell(sandbox, Path::new(&path.replace("\\ ", " ").replace('\\', "/"))).await {
        Some(near) => vec![near.to_string_lossy().into_owned()],
        None => namesakes(sandbox, Path::new(path).file_name()?.to_str()?).await?,
    };
    let names: Vec<_> = near.iter().map(|name| with_escapes(name)).collect();
    (!names.is_empty()).then(|| format!("Did you mean {}?", names.join(" or ")))
}

/// `name`, and how to write it if it has characters that could be mistaken for others.
pub(super) fn with_escapes(name: &str) -> String {
    let is_deceptive = |c: char| !c.is_ascii() && !c.is_alphanumeric() || c.is_control();
    if !name.contains(is_deceptive) && name.trim() == name {
        return name.to_owned();
    }
    let escape = |c: char| match c {
        _ if is_deceptive(c) => {
            c.encode_utf16(&mut [0; 2]).iter().map(|unit| format!("\\u{unit:04x}")).collect()
        }
        '"' | '\\' => format!("\\{c}"),
        _ => c.to_string(),
    };
    format!("{name} (in JSON, \"{}\")", name.chars().map(escape).collect::<String>())
}

/// `path` with each name that is missing replaced by the most similar one in its folder.
async fn respell(sandbox: &Sandbox, path: &Path) -> Option<PathBuf> {
    let exists = async |path: &Path| {
        matches!(sandbox.locate(&path.to_string_lossy(), Access::Read).await, Ok((_, true)))
    };
    let mut known = None;
    for folder in path.ancestors().take(DEPTH_MAX) {
        if exists(folder).await {
            known = Some(folder);
            break;
        }
    }
    let mut near = known?.to_owned();
    for wanted in path.strip_prefix(known?).ok()? {
        let entries = sandbox.list(&near.to_string_lossy()).await.ok()?;
        let names = entries.iter().map(|name| name.trim_end_matches('/'));
        near.push(most_similar(&wanted.to_string_lossy(), names)?);
    }
    Some(near)
}

/// The name that looks the same as `wanted`, is a slip or two away, or has another extension.
fn most_similar<'a>(wanted: &str, names: impl Iterator<Item = &'a str>) -> Option<&'a str> {
    let folded = fold(wanted);
    let slips_max = (folded.len() / 4).min(2);
    let distance = |name: &str| {
        let other = fold(name);
        let slips = (other.len().abs_diff(folded.len()) <= slips_max)
            .then(|| strsim::osa_distance(&other, &folded))
            .filter(|slips| *slips <= slips_max);
        slips.or((Path::new(&other).file_stem() == Path::new(&folded).file_stem()).then_some(slips_max + 1))
    };
    let measured = names.filter_map(|name| Some((distance(name)?, name != wanted, name)));
    measured.min().map(|(.., name)| name)
}

/// The files of this name, or nearly, anywhere in the workspace.
async fn namesakes(sandbox: &Sandbox, name: &str) -> Option<Vec<String>> {
    let query =
        Query { path: ".".into(), glob: Some(name.into()), limit: NAMES_MAX as u32, ..Query::default() };
    let (summary, bytes) = sandbox.search(query).await.ok()?;
    let found = lines(&bytes).map(|line| String::from_utf8_lossy(line.prefix).into_owned());
    let is_namesake = |path: &String| path.rsplit('/').next().is_some_and(|own| fold(own) == fold(name));
    Some(found.chain(summary.near_names).filter(is_namesake).take(NAMES_MAX).collect())
}
