//! Writes changes as a patch in git's format, which `git apply` takes.

use std::{fmt::Write as _, io::Write as _, os::unix::ffi::OsStrExt};

use flate2::{Compression, write::ZlibEncoder};
use serde::Serialize;
use sha1::{Digest, Sha1};
use turnhost_checkpoints::{Hash, Store};
use turnhost_contracts::{Change, Error, ErrorCode};
use turnhost_executor::{item::Item, tree::TreePath};

use super::{
    Changes, blobs,
    changes::{as_file, shown},
    note, work_on,
};
use crate::{line_diff, secret::Mask};

/// The old and the new contents of a patch's files, together.
const CONTENT_BYTES_MAX: u64 = 256 * 1024 * 1024;
const LINK_MODE: &str = "120000";

/// What a run has changed.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Patch {
    /// A patch that `git apply` takes. A file that is not UTF-8 text is in git's binary form.
    pub text: String,
    /// Its files, in order.
    pub files: Vec<FileStat>,
    /// What its reader should know, such as that some changes were not captured.
    pub notes: Vec<String>,
}

/// One file of a [`Patch`].
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct FileStat {
    /// Its path in the workspace.
    pub path: String,
    /// What became of it.
    pub change: Change,
    /// The lines that it has gained.
    pub insertions: u64,
    /// The lines that it has lost.
    pub deletions: u64,
    /// Whether it is in the binary form, which counts no lines.
    pub binary: bool,
}

/// A file as git knows it, which of a mode is only whether the owner may execute.
#[derive(PartialEq)]
struct Version {
    mode: &'static str,
    content: Vec<u8>,
}

/// It leaves out each file that holds a secret, as one may that was stored before its value became one.
pub(crate) async fn patch(store: &dyn Store, changes: &Changes, mask: Mask) -> Result<Patch, Error> {
    let items = changes.0.values().filter(|edit| edit.is_known()).flat_map(|edit| [&edit.old, &edit.new]);
    let bytes: u64 = items.flatten().map(Item::size).sum();
    if bytes > CONTENT_BYTES_MAX {
        let message = format!(
            "the changed files hold {} MiB, over the limit of {} for a patch; ask for one `step`, or fork with `files`",
            bytes >> 20,
            CONTENT_BYTES_MAX >> 20
        );
        return Err(Error::new(ErrorCode::LimitExceeded, message).option("step").option("files"));
    }
    let mut files = Vec::new();
    for (path, edit) in &changes.0 {
        if let Some(change) = edit.change() {
            let (old, new) = (load(store, &edit.old).await?, load(store, &edit.new).await?);
            files.push((path.clone(), change, old, new));
        }
    }
    work_on(usize::MAX, move || {
        let (mut patch, mut same, mut withheld) = (Patch::default(), Vec::new(), Vec::new());
        for (path, change, old, new) in files {
            let contents = old.iter().chain(&new).map(|version| &version.content[..]);
            if contents.chain([path.as_path().as_os_str().as_bytes()]).any(|bytes| mask.count(bytes) > 0) {
                withheld.push(mask.text(&shown(&path)).into_owned());
                continue;
            }
            let mut stat =
                FileStat { path: shown(&path), change, insertions: 0, deletions: 0, binary: false };
            let mut section = |old, new| write_section(&mut patch.text, &mut stat, &path, old, new);
            match (&old, &new) {
                (Some(was), Some(is)) if (was.mode == LINK_MODE) != (is.mode == LINK_MODE) => {
                    section(Some(was), None);
                    section(None, Some(is));
                }
                _ if old == new => {
                    same.push(stat.path);
                    continue;
                }
                _ => section(old.as_ref(), new.as_ref()),
            }
            patch.files.push(stat);
        }
        patch.notes.extend(note("a patch cannot carry the permissions that changed on these", &same));
        patch.notes.extend(note("these are left out, since they hold a secret", &withheld));
        patch
    })
    .await
}

async fn load(store: &dyn Store, item: &Option<Item>) -> Result<Option<Version>, Error> {
    Ok(match as_file(item) {
        Some(Item::File { mode, size, hash }) => Some(Version {
            mode: if mode & 0o100 == 0 { "100644" } else { "100755" },
            content: blobs::read(store, Hash(*hash), *size).await?,
        }),
        Some(Item::Link { target }) => Some(Version { mode: LINK_MODE, content: target.clone() }),
        _ => None,
    })
}

fn write_section(
    text: &mut String,
    stat: &mut FileStat,
    path: &TreePath,
    old: Option<&Version>,
    new: Option<&Version>,
) {
    let (a, b) = (quote("a/", path), quote("b/", path));
    _ = writeln!(text, "diff --git {a} {b}");
    let mut kept_mode = String::new();
    match (old.map(|old| old.mode), new.map(|new| new.mode)) {
        (None, Some(mode)) => _ = writeln!(text, "new file mode {mode}"),
        (Some(mode), None) => _ = writeln!(text, "deleted file mode {mode}"),
        (Some(old), Some(new)) if old != new => _ = writeln!(text, "old mode {old}\nnew mode {new}"),
        (mode, _) => kept_mode = format!(" {}", mode.unwrap_or_default()),
    }
    let (old_id, new_id) = (object_id(old), object_id(new));
    if old_id == new_id {
        return;
    }
    _ = writeln!(text, "index {old_id}..{new_id}{kept_mode}");
    let [before, after] = [old, new].map(|version| version.map_or(&[][..], |version| &version.content));
    let as_text = |bytes| str::from_utf8(bytes).ok().filter(|text| !text.contains('\0'));
    match as_text(before).zip(as_text(after)) {
        Some(("", "")) => {}
        Some((before, after)) => {
            let [a, b] = [old.map(|_| &*a), new.map(|_| &*b)].map(|name| name.unwrap_or("/dev/null"));
            _ = writeln!(text, "--- {a}\n+++ {b}");
            write_hunks(text, stat, before, after);
        }
        None => {
            stat.binary = true;
            text.push_str("GIT binary patch\n");
            write_literal(text, after);
            write_literal(text, before);
        }
    }
}

/// Git checks a binary patch against these, and a three-way merge starts from them.
fn object_id(version: Option<&Version>) -> String {
    let Some(Version { content, .. }) = version else { return "0".repeat(40) };
    hex::encode(
        Sha1::new().chain_update(format!("blob {}\0", content.len())).chain_update(content).finalize(),
    )
}

fn quote(prefix: &str, path: &TreePath) -> String {
    let bytes = path.as_path().as_os_str().as_bytes();
    let is_plain = |byte: &u8| byte.is_ascii_graphic() && !matches!(byte, b'"' | b'\\');
    if bytes.iter().all(is_plain) {
        return format!("{prefix}{}", shown(path));
    }
    let escape = |byte: &u8| match byte {
        b'"' | b'\\' => format!("\\{}", char::from(*byte)),
        b' '..=b'~' => char::from(*byte).to_string(),
        _ => format!("\\{byte:03o}"),
    };
    format!("\"{prefix}{}\"", bytes.iter().map(escape).collect::<String>())
}

fn write_hunks(text: &mut String, stat: &mut FileStat, before: &str, after: &str) {
    for hunk in line_diff::hunks(before, after) {
        stat.deletions += hunk.count('-') as u64;
        stat.insertions += hunk.count('+') as u64;
        let [old, new] = hunk.ranges.map(|(start, length)| format!("{start},{length}"));
        _ = writeln!(text, "@@ -{old} +{new} @@");
        hunk.write_lines(text);
    }
}

/// Deflated, and in git's base 85. Each line starts with a letter for the number of its bytes.
fn write_literal(text: &mut String, content: &[u8]) {
    const DIGITS: &[u8; 85] =
        b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~";
    const LINE_BYTES: usize = 52;
    let mut encoder = ZlibEncoder::new(Vec::new(), Compression::fast());
    let deflated =
        encoder.write_all(content).and_then(|()| encoder.finish()).expect("a vector takes any write");
    _ = writeln!(text, "literal {}", content.len());
    for line in deflated.chunks(LINE_BYTES) {
        text.push(DIGITS[9 + line.len()].into());
        for group in line.chunks(4) {
            let word =
                u32::from_be_bytes(std::array::from_fn(|index| group.get(index).copied().unwrap_or(0)));
            text.extend(
                (0..5).rev().map(|power| char::from(DIGITS[(word / 85u32.pow(power) % 85) as usize])),
            );
        }
        text.push('\n');
    }
    text.push('\n');
}
