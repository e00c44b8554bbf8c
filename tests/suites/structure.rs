//! The code keeps the shape that the manual gives it, and the manual names only what exists.

use std::{fs, path::PathBuf};

use crate::support::*;

/// The library's modules, from the top down. Each may use only those after it.
const LAYERS: &[&str] = &[
    "check",
    "export",
    "facade",
    "scheduler",
    "control",
    "assemble",
    "inspect",
    "services",
    "config",
    "run",
    "webhook",
    "snapshot",
    "policy",
    "model",
    "tool",
    "launch",
    "network",
    "sandbox",
    "jail",
    "confine",
    "paths",
    "process",
    "http_client",
    "secret",
    "nearest",
    "line_diff",
    "thread_pool",
];

/// The files with this extension beneath a path of the repository, with their text.
fn files(path: &str, extension: &str) -> Vec<(PathBuf, String)> {
    let found = ignore::Walk::new(repository().join(path)).flatten().map(ignore::DirEntry::into_path);
    let wanted = found.filter(|path| path.extension().is_some_and(|own| own == extension));
    wanted.map(|path| (path.clone(), fs::read_to_string(path).unwrap())).collect()
}

/// The first name of each path that starts at the crate's root, also inside braces.
fn used_from_root(code: &str) -> Vec<String> {
    let word =
        |text: &str| text.trim_start().chars().take_while(|c| c.is_alphanumeric() || *c == '_').collect();
    let mut names = Vec::new();
    for path in code.split("crate::").skip(1) {
        names.push(word(path));
        let mut depth = 0;
        for (index, character) in path.char_indices() {
            depth += i32::from(character == '{') - i32::from(character == '}');
            match (depth, character) {
                (..=0, _) => break,
                (1, '{' | ',') => names.push(word(&path[index + 1..])),
                _ => {}
            }
        }
    }
    names
}

#[test]
fn imports_go_one_way() {
    assert_eq!(used_from_root("use crate::{a::{b, c}, d}; crate::e::f()"), ["", "a", "d", "e"]);
    for (depth, layer) in LAYERS.iter().enumerate() {
        let code = [files(&format!("host/src/{layer}"), "rs"), files(&format!("host/src/{layer}.rs"), "rs")]
            .concat();
        assert!(!code.is_empty(), "there is no {layer}");
        for (path, code) in code.iter().filter(|(path, _)| !path.to_str().unwrap().contains("/tests")) {
            let code = code.split("#[cfg(test)]\nmod tests {").next().unwrap();
            // A link in a comment is no import.
            let code: String = code.lines().filter(|line| !line.trim_start().starts_with("//")).collect();
            for name in used_from_root(&code) {
                // What the root re-exports under a capital letter is the facade's to give.
                let used = if name.starts_with(char::is_uppercase) { "facade" } else { &name };
                assert!(!LAYERS[..depth].contains(&used), "{} uses {name}", path.display());
            }
        }
    }
}

#[test]
fn each_promise_names_tests_that_exist() {
    let code: String =
        ["tests", "host/src"].iter().flat_map(|path| files(path, "rs")).map(|file| file.1).collect();
    let promises = fs::read_to_string(repository().join("docs/promises.md")).unwrap();
    let rows = promises.lines().filter(|line| line.starts_with('|') && line.contains('`'));
    let tests: Vec<_> =
        rows.flat_map(|row| row.rsplit(" | ").next().unwrap().split('`').skip(1).step_by(2)).collect();
    assert!(tests.len() >= 18);
    tests.iter().for_each(|name| assert!(code.contains(&format!("fn {name}(")), "there is no test {name}"));
}

#[test]
fn the_manuals_links_lead_somewhere_and_it_lists_every_error_code() {
    for (page, text) in [files("docs", "md"), files("README.md", "md")].concat() {
        let links = text.split("](").skip(1).map(|rest| rest.split([')', '#']).next().unwrap());
        for link in links.filter(|link| !link.contains("://")) {
            assert!(page.parent().unwrap().join(link).exists(), "{} links to {link}", page.display());
        }
    }
    let events = fs::read_to_string(repository().join("docs/events.md")).unwrap();
    turnhost::ErrorCode::ALL.iter().for_each(|code| assert_has(&events, &format!("| `{code}` |")));
}
