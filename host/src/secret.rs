//! Secrets, and keeping them out of text.

use std::{
    borrow::Cow,
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
};

use aho_corasick::{AhoCorasick, MatchKind};

/// A key or token. It cannot be serialised, and prints as a placeholder.
#[derive(Clone, PartialEq, Eq)]
pub(crate) struct Secret {
    value: Arc<str>,
    /// Whether it came from a variable that the operator marked as plain.
    is_plain: bool,
}

impl Secret {
    pub(crate) fn new(value: &str) -> Self {
        Self { value: value.trim().into(), is_plain: false }
    }

    /// The value, for the header that it belongs in.
    pub(crate) fn expose(&self) -> &str {
        &self.value
    }

    /// Masking a value that is no secret would only corrupt ordinary text that happens to contain it.
    fn needs_masking(&self) -> bool {
        let key = self.value.strip_prefix("Bearer ").unwrap_or(&self.value);
        !self.is_plain && self.value.len() >= MASKED_BYTES_MIN && !PLACEHOLDER_KEYS.contains(&key)
    }
}

impl fmt::Debug for Secret {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(REPLACEMENT)
    }
}

/// Whether `name` is well formed for a variable.
pub(crate) fn is_variable(name: &str) -> bool {
    name.starts_with(|first: char| !first.is_ascii_digit())
        && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || byte == b'_')
}

/// Whether a setting holds a variable's name. A common mistake is to write the secret itself there, which
/// messages would then print. A name is made of words, while a key has a long run of characters with digits.
pub(crate) fn names_a_secret(setting: &str) -> bool {
    let is_key = |word: &str| word.len() >= 20 && word.contains(|c: char| c.is_ascii_digit());
    is_variable(setting) && !setting.split('_').any(is_key)
}

/// The environment variables that a host was given. They may hold secrets, so they do not print.
#[derive(Clone, Default)]
pub(crate) struct Variables {
    values: Arc<BTreeMap<String, String>>,
    /// The names that the operator marked as holding no secret.
    plain: Arc<BTreeSet<String>>,
}

impl Variables {
    pub(crate) fn with_plain(self, names: BTreeSet<String>) -> Self {
        Self { plain: Arc::new(names), ..self }
    }

    pub(crate) fn with(&self, name: &str, value: String) -> Self {
        let mut changed = self.clone();
        Arc::make_mut(&mut changed.values).insert(name.to_owned(), value);
        changed
    }

    pub(crate) fn plain_names(&self) -> &BTreeSet<String> {
        &self.plain
    }

    /// The value of `name`. An empty variable is unset.
    pub(crate) fn get(&self, name: &str) -> Option<&str> {
        self.values.get(name).map(String::as_str).filter(|value| !value.trim().is_empty())
    }

    /// The value of `name` as a secret. A [`Mask`] ignores it if the variable is plain.
    pub(crate) fn secret(&self, name: &str) -> Option<Secret> {
        Some(Secret { is_plain: self.plain.contains(name), ..Secret::new(self.get(name)?) })
    }

    /// Every variable, also an empty one.
    pub(crate) fn pairs(&self) -> impl Iterator<Item = (&str, &str)> {
        self.values.iter().map(|(name, value)| (name.as_str(), value.as_str()))
    }

    pub(crate) fn names(&self) -> impl Iterator<Item = &str> {
        self.values.keys().map(String::as_str)
    }
}

impl<K: Into<String>, V: Into<String>> FromIterator<(K, V)> for Variables {
    fn from_iter<I: IntoIterator<Item = (K, V)>>(pairs: I) -> Self {
        let values = pairs.into_iter().map(|(name, value)| (name.into(), value.into())).collect();
        Self { values: Arc::new(values), plain: Arc::default() }
    }
}

pub(crate) const REPLACEMENT: &str = "[secret]";

/// Shorter values are placeholders such as `none` or `ollama`, and masking them would mangle plain text.
const MASKED_BYTES_MIN: usize = 8;

/// Longer keys that local servers' manuals give for clients that insist on one. The servers do not check them.
const PLACEHOLDER_KEYS: [&str; 6] = [
    // LM Studio
    "lm-studio",
    "lmstudio",
    // llama.cpp and llamafile
    "sk-no-key-required",
    // Docker Model Runner
    "not-needed",
    // NVIDIA NIM
    "not-used",
    // text-generation-webui
    "sk-111111111111111111111111111111111111111111111111",
];

/// Replaces known secrets in text.
#[derive(Clone, Default)]
pub(crate) struct Mask(Option<Arc<Matcher>>);

struct Matcher {
    secrets: Vec<Secret>,
    finder: AhoCorasick,
}

impl Mask {
    pub(crate) fn new<'a>(secrets: impl IntoIterator<Item = &'a Secret>) -> Self {
        let secrets: Vec<_> = secrets.into_iter().filter(|secret| secret.needs_masking()).cloned().collect();
        Self((!secrets.is_empty()).then(|| {
            let finder = AhoCorasick::builder()
                .match_kind(MatchKind::LeftmostLongest)
                .build(secrets.iter().map(Secret::expose));
            Arc::new(Matcher { secrets, finder: finder.expect("variables are far too small to fail") })
        }))
    }

    pub(crate) fn text<'a>(&self, text: &'a str) -> Cow<'a, str> {
        match self.0.as_deref() {
            Some(Matcher { secrets, finder }) if finder.is_match(text) => {
                finder.replace_all(text, &vec![REPLACEMENT; secrets.len()]).into()
            }
            _ => text.into(),
        }
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.0.is_none()
    }

    /// The length of the longest secret, in bytes.
    pub(crate) fn longest(&self) -> usize {
        self.0.as_ref().map_or(0, |known| known.finder.max_pattern_len())
    }

    /// How many secrets `bytes` hold.
    pub(crate) fn count(&self, bytes: &[u8]) -> usize {
        self.0.as_ref().map_or(0, |known| known.finder.find_iter(bytes).count())
    }

    pub(crate) fn apply(&self, text: &mut String) {
        if let Cow::Owned(masked) = self.text(text) {
            *text = masked;
        }
    }

    /// A masker for bytes that arrive in chunks.
    pub(crate) fn stream(&self) -> MaskStream {
        MaskStream { matcher: self.0.clone(), held: Vec::new(), has_masked: false }
    }
}

/// Masks a stream, holding back only a suffix that could be the start of a secret.
pub(crate) struct MaskStream {
    matcher: Option<Arc<Matcher>>,
    held: Vec<u8>,
    has_masked: bool,
}

impl MaskStream {
    /// Takes a chunk, and returns what is now safe to pass on.
    pub(crate) fn push<'a>(&mut self, chunk: &'a [u8]) -> Cow<'a, [u8]> {
        let Some(matcher) = &self.matcher else { return chunk.into() };
        self.held.extend_from_slice(chunk);
        let may_start_secret = |start: &usize| {
            matcher.secrets.iter().any(|secret| secret.value.as_bytes().starts_with(&self.held[*start..]))
        };
        let length = self.held.len();
        let safe_end = (length.saturating_sub(matcher.finder.max_pattern_len() - 1)..length)
            .find(may_start_secret)
            .unwrap_or(length);
        self.release(safe_end).into()
    }

    /// Returns the rest.
    pub(crate) fn finish(&mut self) -> Vec<u8> {
        self.release(self.held.len())
    }

    /// Whether what was returned so far had a secret in it.
    pub(crate) fn has_masked(&self) -> bool {
        self.has_masked
    }

    /// Releases every byte, and every secret, that starts before `safe_end`.
    fn release(&mut self, safe_end: usize) -> Vec<u8> {
        let mut masked = Vec::with_capacity(safe_end);
        let mut done = 0;
        let matches = self.matcher.iter().flat_map(|matcher| matcher.finder.find_iter(&self.held));
        for found in matches.take_while(|found| found.start() < safe_end) {
            masked.extend_from_slice(&self.held[done..found.start()]);
            masked.extend_from_slice(REPLACEMENT.as_bytes());
            done = found.end();
            self.has_masked = true;
        }
        let end = done.max(safe_end);
        masked.extend_from_slice(&self.held[done..end]);
        self.held.drain(..end);
        masked
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_are_masked_wherever_chunks_split() {
        let mask = Mask::new(&["sk-12345678", "sk-12345678-longer", "tiny"].map(Secret::new));
        let text = "a sk-12345678 b sk-12345678-longer tiny sk-1234567 sk-12345678";
        let expected = "a [secret] b [secret] tiny sk-1234567 [secret]";
        assert_eq!(mask.text(text), expected);
        for size in 1..=text.len() {
            let mut stream = mask.stream();
            let mut masked: Vec<u8> =
                text.as_bytes().chunks(size).flat_map(|c| stream.push(c).into_owned()).collect();
            masked.extend(stream.finish());
            assert_eq!(String::from_utf8(masked).unwrap(), expected, "in chunks of {size}");
        }
    }
}
