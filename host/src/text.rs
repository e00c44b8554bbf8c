//! Decodes users' text files. Both the library and the binary compile this file.

use std::borrow::Cow;

/// Decodes `bytes` as UTF-8, or as UTF-16 if a byte order mark says so, and drops the mark.
///
/// Returns the text, and whether all of it was valid. Invalid sequences become U+FFFD.
pub(crate) fn decode(bytes: &[u8]) -> (Cow<'_, str>, bool) {
    let (text, _, had_errors) = encoding_rs::UTF_8.decode(bytes);
    (text, !had_errors)
}
