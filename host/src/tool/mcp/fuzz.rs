//! Fuzzes `.mcp.json`, and the references to variables in a server's settings.

use super::{McpFile, expand::Expander};
use crate::{fuzz::Parser, secret::Variables};

pub(crate) const REFERENCES: Parser = Parser {
    seeds: &[b"Bearer ${A} ${env:B} ${C:-none} $${A} ${input:key} ${userHome} ${PWD} ${"],
    check: references,
};

/// A script never gets a value that a shell would take for code, and any text can be escaped.
fn references(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes).into_owned();
    let variables: Variables = [("A", "plain"), ("B", "one; ${A}")].into_iter().collect();
    let mut expander = Expander::new(&variables);
    expander.text(&mut text.clone());

    let mut script = text.clone();
    expander.script(&mut script, |_| false);
    assert!(script.matches(';').count() <= text.matches(';').count(), "{script}");

    let mut escaped = text.replace("${", "$${");
    expander.text(&mut escaped);
    assert_eq!(escaped, text);
}

pub(crate) const FILES: Parser = Parser {
    seeds: &[
        br#"{"mcpServers": {"My files": {"command": "./a b", "args": ["--in=../c", 1], "env": {"A": "${B}"}}}}"#,
        br#"{"servers": {"3": {"type": "sse", "url": "http://a.example", "headers": {"A": "b"}, "timeout": 5e3}}}"#,
        br#"{"mcpServers": {"a": {"command": "${workspaceFolder}/a", "cwd": ".", "odd": 1}, "b": {"disabled": true}}}"#,
        br#"{"mcpServers": {"a": {"command": "a"}, "b": 1}}"#,
    ],
    check: files,
};

/// A file that is refused gives no server, and a server's name can be part of a tool's.
fn files(bytes: &[u8]) {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, bytes).unwrap();
    let loaded = McpFile::load(file.path().to_owned(), None);
    assert!(loaded.check().is_ok() || loaded.servers.is_empty());
    for name in loaded.servers.keys() {
        assert!(
            !name.is_empty()
                && name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"-_".contains(&byte))
        );
    }
}
