//! What a scan finds at a path, and its bytes. Snapshots store those, as `docs/snapshots.md` describes.

use std::os::unix::ffi::OsStrExt;

use crate::tree::{Entry, TreePath};

#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Item {
    Folder {
        mode: u16,
    },
    /// `hash` is SHA-256.
    File {
        mode: u16,
        size: u64,
        hash: [u8; 32],
    },
    Link {
        target: Vec<u8>,
    },
    /// Something is there. Nothing is known of it, or of what lies beneath it.
    LeftOut(Reason),
}

/// Why a path is left out.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(u8)]
pub enum Reason {
    Git = b'g',
    Ignored = b'i',
    TooLarge = b'l',
    /// Only the host can tell.
    Secret = b's',
    /// It cannot be read, or is a socket, a FIFO or a device.
    Unreadable = b'u',
}

/// A path with what is there now, if anything is.
pub type Update = (TreePath, Option<Item>);

impl Item {
    /// The bytes of a file's content. Anything else has none.
    pub fn size(&self) -> u64 {
        if let Self::File { size, .. } = self { *size } else { 0 }
    }

    pub fn entry(&self) -> Entry {
        match self {
            Self::Folder { .. } => Entry::Folder,
            Self::File { mode, size, hash } => {
                Entry::File { mode: (*mode).into(), size: *size, hash: hex::encode(hash) }
            }
            Self::Link { target } => Entry::Link { target: target.clone() },
            Self::LeftOut(_) => Entry::Unknown,
        }
    }
}

pub fn encode(path: &TreePath, item: Option<&Item>, bytes: &mut Vec<u8>) {
    bytes.extend(path.as_path().as_os_str().as_bytes());
    bytes.push(0);
    match item {
        None => bytes.push(b'-'),
        Some(Item::Folder { mode }) => {
            bytes.push(b'd');
            bytes.extend(mode.to_be_bytes());
        }
        Some(Item::File { mode, size, hash }) => {
            bytes.push(b'f');
            bytes.extend(mode.to_be_bytes());
            bytes.extend(size.to_be_bytes());
            bytes.extend(hash);
        }
        Some(Item::Link { target }) => {
            bytes.push(b'l');
            bytes.extend(target);
            bytes.push(0);
        }
        Some(Item::LeftOut(reason)) => bytes.extend([b'x', *reason as u8]),
    }
}

/// Reads what [`encode`] wrote any number of times, unless that is malformed or more than `count_max`.
pub fn decode(bytes: &[u8], count_max: usize) -> Option<Vec<Update>> {
    let (mut reader, mut updates) = (Reader(bytes), Vec::new());
    while !reader.0.is_empty() {
        if updates.len() == count_max {
            return None;
        }
        updates.push(reader.update()?);
    }
    Some(updates)
}

struct Reader<'a>(&'a [u8]);

impl Reader<'_> {
    fn update(&mut self) -> Option<Update> {
        let path = TreePath::try_from(self.text()?).ok()?;
        let item = match &self.bytes()? {
            b"-" => return Some((path, None)),
            b"d" => Item::Folder { mode: self.mode()? },
            b"f" => Item::File {
                mode: self.mode()?,
                size: u64::from_be_bytes(self.bytes()?),
                hash: self.bytes()?,
            },
            b"l" => Item::Link { target: self.text()? },
            b"x" => {
                let [code] = self.bytes()?;
                let all =
                    [Reason::Git, Reason::Ignored, Reason::TooLarge, Reason::Secret, Reason::Unreadable];
                Item::LeftOut(all.into_iter().find(|reason| *reason as u8 == code)?)
            }
            _ => return None,
        };
        Some((path, Some(item)))
    }

    fn mode(&mut self) -> Option<u16> {
        self.bytes().map(u16::from_be_bytes).filter(|mode| *mode <= 0o777)
    }

    fn bytes<const COUNT: usize>(&mut self) -> Option<[u8; COUNT]> {
        let (bytes, rest) = self.0.split_first_chunk()?;
        self.0 = rest;
        Some(*bytes)
    }

    /// A path or a link's target, which ends with a NUL.
    fn text(&mut self) -> Option<Vec<u8>> {
        let end = self.0.iter().take(crate::tree::PATH_BYTES_MAX + 1).position(|byte| *byte == 0)?;
        let text = self.0[..end].to_vec();
        self.0 = &self.0[end + 1..];
        Some(text)
    }
}
