//! Judges whether a file or a value that belongs to a toolchain may hold a secret. When in doubt, it does.

use std::{
    collections::BTreeMap,
    fs::{self, Metadata},
    io::{self, Write},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    sync::LazyLock,
};

use md5::{Digest as _, Md5};
use regex::bytes::{Regex, RegexBuilder};
use sha2::Sha256;

use super::name_of;
use crate::{paths, sandbox::Spec};

/// A larger file is not read, and stays closed.
const FILE_BYTES_MAX: u64 = 4 * 1024 * 1024;
const DEPTH_MAX: usize = 8;

/// In the cache. The number is the version of the format and of the rules below.
const VERDICTS_FILE: &str = "file-verdicts-1";
const VERDICTS_MAX: usize = 8 * 1024;

const DPKG_STATUS: &str = "/var/lib/dpkg/status";

/// Letters and digits in a row that are taken for a key.
const RANDOM_RUN_MIN: usize = 20;
/// The same in the path of a URL, where hosted indexes put short tokens.
const RANDOM_SEGMENT_MIN: usize = 12;

const SECRET_NAMES: &str = "auth credential credentials htpasswd jks key keyring keys keystore keytab netrc npmrc p12 passwd \
                            password passwords pem pfx private secret secrets token tokens";

static LABELLED_SECRET: LazyLock<Regex> = LazyLock::new(|| {
    pattern(concat!(
        r#"(passw(or)?d|pass(phrase)?|pwd?|secret|token|credential|(\b|_)auth(orization)?|key|master)s?["']?[ \t]*[=:>]\s*\S"#,
        r#"|(password|secret|token|bearer)[ \t]+\S+[ \t\r]*$|\buser[ \t=]+\S+:\S|://[^/\s]+@|private key-"#,
    ))
});

static COMMENT: LazyLock<Regex> = LazyLock::new(|| pattern(r"^[ \t]*(#|;|// ).*|<!--(?s:.*?)-->"));

fn pattern(text: &str) -> Regex {
    let built = RegexBuilder::new(text).unicode(false).case_insensitive(true).multi_line(true).build();
    built.expect("the pattern is valid")
}

/// How closely a file is looked at, beyond its mode.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Check {
    /// Not at all.
    Mode,
    /// Its name and its text, but not its comments, where a toolchain shows made-up passwords.
    Settings,
    /// Its name and all of its text, unless it is exactly as its package has it, and so public.
    Everything,
}

/// Reads each file only once, as long as it stays the same: verdicts are kept in the cache.
pub(super) struct Inspector {
    file: Option<PathBuf>,
    /// By the hash of a file's identity and time of change.
    verdicts: Option<BTreeMap<[u8; 15], bool>>,
    has_new_verdicts: bool,
    dpkg_status: Option<Vec<u8>>,
}

impl Inspector {
    pub(super) fn new(spec: &Spec) -> Self {
        let file = spec.cache.as_ref().map(|cache| cache.join(VERDICTS_FILE));
        Self { file, verdicts: None, has_new_verdicts: false, dpkg_status: None }
    }

    /// Covers the harmless files at or beneath `path`, with as few paths as it can.
    ///
    /// A link in a folder that is open as a whole gives nothing, since its target is not granted with it.
    pub(super) fn harmless_parts(&mut self, path: &Path, check: Check) -> io::Result<Vec<PathBuf>> {
        let mut parts = Vec::new();
        let is_public = path.parent().and_then(|parent| parent.metadata().ok()).is_none_or(|m| is_public(&m));
        self.collect(path, check, is_public, DEPTH_MAX, &mut parts)?;
        Ok(parts)
    }

    pub(super) fn is_harmless(&mut self, file: &Path, check: Check) -> io::Result<bool> {
        Ok(self.harmless_parts(file, check)? == [file])
    }

    /// Says whether nothing was withheld.
    fn collect(
        &mut self,
        path: &Path,
        check: Check,
        is_parent_public: bool,
        depth: usize,
        parts: &mut Vec<PathBuf>,
    ) -> io::Result<bool> {
        let Ok(found) = path.symlink_metadata() else { return Ok(true) };
        if found.is_symlink() {
            let target = paths::real(path);
            let is_in_etc = target.starts_with("/etc") && target.is_file() && is_public_path(&target);
            if target.starts_with("/usr") || is_in_etc && self.is_harmless(&target, check)? {
                parts.push(path.into());
            }
            return Ok(true);
        }
        // Someone closed it on purpose.
        if is_parent_public && !is_public(&found) || depth == 0 {
            return Ok(false);
        }
        if !found.is_dir() {
            let is_open = found.is_file() && (check == Check::Mode || self.verdict(path, &found, check)?);
            parts.extend(is_open.then(|| path.into()));
            return Ok(is_open);
        }
        if check != Check::Mode && has_secret_name(path) {
            return Ok(false);
        }
        let (first, mut is_whole) = (parts.len(), true);
        for entry in paths::entries(path)? {
            is_whole &= self.collect(&entry.path(), check, is_public(&found), depth - 1, parts)?;
        }
        if is_whole {
            parts.truncate(first);
            parts.push(path.into());
        }
        Ok(is_whole)
    }

    fn verdict(&mut self, file: &Path, found: &Metadata, check: Check) -> io::Result<bool> {
        let identity = (file, found.ino(), found.size(), found.ctime(), found.ctime_nsec(), check as u8);
        let hash = <Sha256 as sha2::Digest>::digest(format!("{identity:?}"));
        let key = std::array::from_fn(|index| hash[index]);
        if let Some(verdict) = self.verdicts().get(&key) {
            return Ok(*verdict);
        }
        let content = paths::read_start(file, FILE_BYTES_MAX)?;
        let is_suspect = has_secret_name(file)
            || match check {
                Check::Settings => holds_secret(&COMMENT.replace_all(&content, b"")),
                _ => holds_secret(&content),
            };
        let verdict = content.len() as u64 == found.size()
            && (!is_suspect || check == Check::Everything && self.is_as_packaged(file, &content)?);
        self.verdicts().insert(key, verdict);
        self.has_new_verdicts = true;
        Ok(verdict)
    }

    fn verdicts(&mut self) -> &mut BTreeMap<[u8; 15], bool> {
        self.verdicts.get_or_insert_with(|| {
            let stored = self.file.as_ref().and_then(|file| fs::read(file).ok()).unwrap_or_default();
            let records = stored.as_chunks::<16>().0;
            // Those of files that have changed since go when there are too many.
            let kept = if records.len() < VERDICTS_MAX { records } else { &[] };
            kept.iter().map(|[key @ .., verdict]| (*key, *verdict == 1)).collect()
        })
    }

    /// dpkg records the hash that each file of `/etc` has in its package.
    fn is_as_packaged(&mut self, file: &Path, content: &[u8]) -> io::Result<bool> {
        let status = match &mut self.dpkg_status {
            Some(status) => status,
            unread => unread.insert(paths::read_start(Path::new(DPKG_STATUS), u64::MAX)?),
        };
        let line = format!("\n {} {}", file.display(), hex::encode(Md5::digest(content)));
        Ok(memchr::memmem::find(status, line.as_bytes()).is_some())
    }

    fn store(&self) -> io::Result<()> {
        let (Some(file), Some(verdicts)) = (&self.file, &self.verdicts) else { return Ok(()) };
        let records = verdicts.iter().flat_map(|(key, verdict)| key.iter().copied().chain([*verdict as u8]));
        let folder = file.parent().unwrap_or(file);
        fs::create_dir_all(folder)?;
        let mut draft = tempfile::NamedTempFile::new_in(folder)?;
        draft.write_all(&records.collect::<Vec<_>>())?;
        Ok(draft.persist(file).map(drop)?)
    }
}

impl Drop for Inspector {
    fn drop(&mut self) {
        if self.has_new_verdicts {
            // Without them the next start only takes longer.
            _ = self.store();
        }
    }
}

fn is_public(found: &Metadata) -> bool {
    found.mode() & 0o004 != 0
}

/// Whether others may read the folder that has `path`, but not `path` itself.
pub(super) fn is_closed_on_purpose(path: &Path, found: &Metadata) -> bool {
    !is_public(found)
        && path.parent().and_then(|parent| parent.metadata().ok()).is_none_or(|parent| is_public(&parent))
}

fn is_public_path(path: &Path) -> bool {
    path.ancestors().all(|part| part.metadata().is_ok_and(|found| is_public(&found)))
}

/// As in `credentials.toml`, `server.key` or `api-tokens`.
pub(super) fn has_secret_name(path: &Path) -> bool {
    let name = name_of(path).to_lowercase();
    name.split(|character: char| !character.is_ascii_alphanumeric())
        .any(|word| super::lists(SECRET_NAMES, word))
}

fn holds_secret(text: &[u8]) -> bool {
    LABELLED_SECRET.is_match(text) || has_random_run(text, RANDOM_RUN_MIN)
}

fn has_random_run(text: &[u8], length_min: usize) -> bool {
    let mut runs = text.split(|byte| !byte.is_ascii_alphanumeric());
    runs.any(|run| {
        // A long name has at most a version in it.
        let changes = || run.windows(2).filter(|pair| pair[0].is_ascii_digit() != pair[1].is_ascii_digit());
        run.len() >= length_min && changes().count() > 2
    })
}

/// A setting's value without the logins of its URLs, or nothing if it may hold a secret all the same.
pub(super) fn without_login(name: &str, value: &str) -> Option<String> {
    let mut pieces = value.split("://");
    let mut kept = pieces.next().unwrap_or_default().to_owned();
    for rest in pieces {
        let authority = rest.split(['/', ' ', '\n', ',']).next().unwrap_or_default();
        let host = &rest[authority.rfind('@').map_or(0, |at| at + 1)..];
        // A query may be a signature, and a password may have had a slash.
        let url = host.split([' ', '\n', ',']).next().unwrap_or_default();
        let path = url.split_once('/').unwrap_or_default().1;
        let names_token = path.split('/').any(|segment| ["auth", "token"].contains(&segment));
        if url.contains(['?', '@']) || names_token || has_random_run(path.as_bytes(), RANDOM_SEGMENT_MIN) {
            return None;
        }
        kept.extend(["://", host]);
    }
    let is_plain =
        |text: &str| text.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"._-".contains(&byte));
    let is_suspect = has_secret_name(Path::new(&name.replace('/', " ")))
        || has_random_run(kept.as_bytes(), RANDOM_RUN_MIN)
        || !is_plain(&kept) && LABELLED_SECRET.is_match(kept.as_bytes());
    (!is_suspect).then_some(kept)
}

/// Whether `file` holds certificates, and no key.
pub(super) fn is_certificates(file: &Path) -> io::Result<bool> {
    let content = paths::read_start(file, FILE_BYTES_MAX)?;
    let has = |words: &[u8]| memchr::memmem::find(&content, words).is_some();
    Ok((content.len() as u64) < FILE_BYTES_MAX && has(b"-BEGIN CERTIFICATE-") && !has(b"PRIVATE KEY"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_secret_is_known_by_its_label_or_its_form() {
        let secrets = [
            "//registry.test/:_authToken=abc",
            "<password>\n  abc</password>",
            "export CORP_API_KEY='abc'",
            "{\"auth\": \"abc\"}",
            "machine a login b password c",
            "user = me:abc",
            "url = https://me:abc@host.test/",
            "-----BEGIN RSA PRIVATE KEY-----",
            "ghp_a1B2c3D4e5F6g7H8i9J0k1",
        ];
        for text in secrets {
            assert!(holds_secret(text.as_bytes()), "{text}");
        }
        for text in
            ["keystore.type=pkcs12", "main is org.apache.maven.cli.MavenCli", "SunPKCS11ProviderFactoryImpl"]
        {
            assert!(!holds_secret(text.as_bytes()), "{text}");
        }
    }

    #[test]
    fn a_value_loses_its_logins_or_is_left_out() {
        let kept = without_login("index", "https://me:p@ss@a.test/simple,http://b.test:8/x");
        assert_eq!(kept.unwrap(), "https://a.test/simple,http://b.test:8/x");
        let refused = [
            "https://a.test/?sig=1",
            "https://me:a/b@a.test/",
            "https://a.test/a1B2c3D4e5F6g7H8i9J0k1/",
            "https://a.test/aB3dE5fG7hJ9kL1m/org/simple/",
            "https://a.test/F/feed/auth/3f2b8c1e-9a4d/npm/",
            "-Dtoken=a",
        ];
        for value in refused {
            assert_eq!(without_login("index", value), None, "{value}");
        }
        assert_eq!(without_login("deploy.password", "a"), None);
    }
}
