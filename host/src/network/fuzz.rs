//! Fuzzes the patterns of allowed hosts.

use super::HostPattern;
use crate::fuzz::Parser;

pub(crate) const HOST_PATTERNS: Parser = Parser {
    seeds: &[
        b"Example.com.",
        b"*.example.com:8443",
        b"*.*:80",
        b"0x7f.1:8080",
        b"::ffff:10.0.0.1",
        b"[::1]:443",
        "bücher.example".as_bytes(),
    ],
    check: host_patterns,
};

/// A run stores its patterns as text, so that text must mean the same when the run is resumed.
fn host_patterns(bytes: &[u8]) {
    let Ok(pattern) = String::from_utf8_lossy(bytes).parse::<HostPattern>() else { return };
    let shown = pattern.to_string();
    assert_eq!(pattern.matches(&pattern.target), !shown.starts_with("*."), "{shown}");
    assert_eq!(shown.parse::<HostPattern>().ok(), Some(pattern));
}
