//! Fuzzes workers' manifests.

use std::path::Path;

use turnhost_contracts::Visibility;

use super::manifest::Manifest;
use crate::fuzz::Parser;

pub(crate) const MANIFESTS: Parser = Parser {
    seeds: &[
        b"command = ['a', 'b']\nreadable = ['..']\nimage = 'a.example/b:1'\nenv = { A = 'b' }\n",
        b"javascript = 'a.js'\nvisibility = 'resolved'\ngrants = ['prompts']\nmodels = ['a/b']\n",
        b"wasm = 'a.wasm'\ngrants = ['prompts']\nmodels = ['a/b']\n",
        b"agent = ['a', '{prompt}']\n[check]\naction = '{command}'\ngives_up = true\n",
        b"\xef\xbb\xbfwasm = 'a.wasm'\r\n",
    ],
    check: manifests,
};

/// A blind worker is granted nothing.
fn manifests(bytes: &[u8]) {
    if let Ok(Manifest { granted, .. }) = Manifest::parse(Path::new("/"), bytes) {
        assert!(
            granted.visibility != Visibility::Blind || granted.grants.is_empty() && granted.models.is_empty()
        );
    }
}
