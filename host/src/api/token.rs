//! The bearer token: the operator's, or else one that is made once and kept in the home folder.

use std::{
    fs,
    io::{self, Write},
    os::unix::fs::DirBuilderExt,
    path::{Path, PathBuf},
};

use turnhost::{Error, ErrorCode, Host};

use crate::setting::setting;

const VARIABLE: &str = "TURNHOST_TOKEN";
const STRONG_BYTES_MIN: usize = 16;

/// It cannot be printed or serialised by accident.
pub struct Token(String);

pub enum TokenSource {
    Variable,
    File(PathBuf),
    /// It was made just now, and is in this file.
    Created(PathBuf),
}

impl Token {
    pub fn find(host: &Host) -> Result<(Self, TokenSource), Error> {
        if let Some(given) = std::env::var(VARIABLE).ok().filter(|given| !given.trim().is_empty()) {
            return Ok((
                Self::parse(&given).map_err(|cause| unusable(VARIABLE, cause))?,
                TokenSource::Variable,
            ));
        }
        let home = PathBuf::from(setting(host, "home").unwrap_or_default());
        let path = home.join("token");
        let read = || -> io::Result<_> {
            let is_new = !path.exists() && create(&home, &path)?;
            Ok((Self::parse(&fs::read_to_string(&path)?).map_err(io::Error::other)?, is_new))
        };
        let (token, is_new) = read().map_err(|cause| unusable(path.display(), cause))?;
        Ok((token, if is_new { TokenSource::Created(path) } else { TokenSource::File(path) }))
    }

    fn parse(text: &str) -> Result<Self, &'static str> {
        let text = text.trim();
        if text.is_empty() || !text.bytes().all(|byte| byte.is_ascii_graphic()) {
            return Err("a header can carry only visible ASCII characters, with no space");
        }
        if text.len() < STRONG_BYTES_MIN {
            tracing::warn!("the token is short enough to guess; use {STRONG_BYTES_MIN} characters or more");
        }
        Ok(Self(text.to_owned()))
    }

    pub fn expose(&self) -> &str {
        &self.0
    }
}

/// Atomically writes a new token that only its owner can read. Returns false if another process was first.
fn create(home: &Path, path: &Path) -> io::Result<bool> {
    let mut bytes = [0; 32];
    getrandom::fill(&mut bytes).map_err(io::Error::other)?;
    fs::DirBuilder::new().mode(0o700).recursive(true).create(home)?;
    let mut temporary = tempfile::NamedTempFile::new_in(home)?;
    writeln!(temporary, "{}", hex::encode(bytes))?;
    temporary.as_file().sync_all()?;
    match temporary.persist_noclobber(path) {
        Err(failure) if failure.error.kind() != io::ErrorKind::AlreadyExists => Err(failure.error),
        persisted => Ok(persisted.is_ok()),
    }
}

fn unusable(source: impl std::fmt::Display, cause: impl std::fmt::Display) -> Error {
    let message = format!("cannot use the token in {source}: {cause}. Set {VARIABLE} to a long random word");
    Error::new(ErrorCode::InvalidSettings, message)
}
