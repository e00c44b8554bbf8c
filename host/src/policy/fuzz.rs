//! Fuzzes rules' patterns, and the splitting of shell commands.

use serde_json::json;
use turnhost_contracts::{CallId, Permission, Rule, ToolCall};

use super::pattern::{Workspace, applies};
use crate::fuzz::Parser;

/// An input is a pattern, a NUL and an argument.
pub(crate) const RULES: Parser = Parser {
    seeds: &[
        b"git status*\0git status --short",
        b"git * | head*\0git log | head; A=1 /usr/bin/env 'git' push $(id) \\\n > x",
        b"rm *\0timeout 5 rm x",
        b"echo 'a' | wc*\0 echo 'a' | wc -l\n",
        b"./src/*.rs\0/place/workspace/a/../src/main.rs",
        b"https://example.com/*\0HTTPS://user:word@Example.com.:443/a/../b",
    ],
    check: rules,
};

fn rules(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes);
    let Some((pattern, value)) = text.split_once('\0') else { return };
    let workspace = Workspace { path: "/w".into(), may_be_copied: true };
    let matches = |action: Permission, tool: &str, argument: &str, value: &str| {
        let call = ToolCall::new(CallId::from_random(1), tool, json!({ argument: value }));
        applies(&Rule::new(action, tool).when(argument, pattern), &call, &workspace)
    };
    for (tool, argument) in [("shell", "command"), ("write", "path"), ("http", "url"), ("other", "url")] {
        if matches(Permission::Allow, tool, argument, value) {
            assert!(matches(Permission::Deny, tool, argument, value), "a denial is narrower than a grant");
        }
    }
    if matches(Permission::Allow, "shell", "command", value) {
        let operators = |text: &str| text.matches([';', '&', '|', '<', '>', '(', '`', '$', '\n']).count();
        assert_eq!(operators(value.trim()), operators(pattern), "a `*` has allowed a second command");
    }
    let words = value.split(|next: char| !next.is_ascii_alphanumeric()).filter(|word| !word.is_empty());
    let plain = words.collect::<Vec<_>>().join(" ");
    if matches(Permission::Deny, "shell", "command", &plain) {
        for form in ["true && @", "echo $(@)", "A=1 sudo @", "sh -c '@'"] {
            assert!(matches(Permission::Deny, "shell", "command", &form.replace('@', &plain)), "{form}");
        }
    }
}
