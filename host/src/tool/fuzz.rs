//! Fuzzes the reading of arguments, of commands' output, of web pages and of globs.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use serde_json::json;
use turnhost_executor::{Access, FileRequest, Files, Query, Reach, lines};
use url::Url;

use super::{
    coerce::coerce,
    page_text::page_text,
    terminal::{EscapeFilter, RedrawFilter},
};
use crate::fuzz::Parser;

/// An input is a text that a model has given for arguments of every type.
pub(crate) const ARGUMENTS: Parser = Parser {
    seeds: &[b" -12.0e1 ", b"TRUE", br#"[1, "2", 0.1234567890123456789]"#, br#"{"a": "1"}"#],
    check: arguments,
};

/// A text stays as it is, and a whole number is the one that was written.
fn arguments(bytes: &[u8]) {
    let text = String::from_utf8_lossy(bytes).into_owned();
    let schema = json!({ "type": "object", "properties": {
        "text": { "type": "string" },
        "count": { "type": "integer" },
        "list": { "type": "array", "items": { "anyOf": [{ "type": "number" }, { "type": "boolean" }] } },
        "table": { "type": "object", "properties": { "a": { "type": "integer" } } },
    } });
    let mut given = json!({ "text": text, "count": text, "list": text, "table": text });
    coerce(&schema, &mut given);
    assert_eq!(given["text"], text);
    if let Some(count) = given["count"].as_i64() {
        assert_eq!(text.trim().parse::<f64>().ok(), Some(count as f64));
    }
}

pub(crate) const TERMINAL_OUTPUT: Parser = Parser {
    seeds: &[
        b"\x1b[1;31mred\x1b[0m \x1b]8;;https://a.example\x1b\\link\x1b]0;title\x07\x1b(B\x1b7\x1b\x1b[",
        b"1%\r2%\r3%\r4%\r\r5%\r100%\r\ndone\r\n",
    ],
    check: terminal_output,
};

/// What is kept is the same wherever the output is split.
fn terminal_output(bytes: &[u8]) {
    let [whole, split] = [bytes.len().max(1), 1 + bytes.len() % 7].map(|size| {
        let (mut escapes, mut redraws) = (EscapeFilter::default(), RedrawFilter::default());
        let (mut plain, mut kept) = (Vec::new(), Vec::new());
        for chunk in bytes.chunks(size) {
            plain.extend_from_slice(&escapes.push(chunk));
            kept.extend_from_slice(&redraws.push(chunk));
        }
        plain.extend(escapes.finish());
        kept.extend(redraws.finish());
        (plain, kept)
    });
    assert_eq!(whole, split);
}

pub(crate) const PAGES: Parser = Parser {
    seeds: &[
        "<base href=/b/><h2>é &amp; <a href=x> one <p>two </a></h2><ul><li><p>item<img alt=a></ul>"
            .as_bytes(),
        b"<script>a<b</script><svg><svg/></svg><table><tr><td><code>c</code><td><pre> d<br></pre></table>",
    ],
    check: pages,
};

/// Any page gives text, and one that quotes a text gives all of its words.
fn pages(bytes: &[u8]) {
    let (text, url) = (String::from_utf8_lossy(bytes), Url::parse("https://a.example/a/").unwrap());
    page_text(&text, &url);
    let text = text.replace('\0', "");
    let quoted = page_text(&format!("<p>{}</p>", text.replace('&', "&amp;").replace('<', "&lt;")), &url);
    assert!(quoted.split_whitespace().eq(text.split_whitespace()), "{quoted}");
}

pub(crate) const GLOBS: Parser = Parser {
    seeds: &[b"*.{rs,md} !b/**", b"./a/[id]/c.rs;/b/", br"**/@(a|b)\*.rs,../*", b"A.MD"],
    check: globs,
};

struct OnlyWorkspace;

impl Reach for OnlyWorkspace {
    fn home(&self) -> Option<PathBuf> {
        None
    }

    fn tmp(&self) -> Option<PathBuf> {
        None
    }

    fn root(&self, _: &Path, _: Access) -> io::Result<Option<PathBuf>> {
        Ok(None)
    }
}

/// A glob selects only files of the folder that is searched.
fn globs(bytes: &[u8]) {
    const NAMES: [&str; 3] = ["a.md", "a/[id]/c.rs", "b/é d.rs"];
    let folder = tempfile::tempdir().unwrap();
    let workspace = folder.path().canonicalize().unwrap().join("work");
    for path in NAMES.into_iter().chain(["../outside.rs"]).map(|name| workspace.join(name)) {
        fs::create_dir_all(path.parent().unwrap()).unwrap();
        fs::write(path, "text").unwrap();
    }
    let glob = Some(String::from_utf8_lossy(bytes).into_owned());
    let search = FileRequest::Search(Query { path: ".".into(), glob, limit: 9, ..Query::default() });
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    if let Ok((_, found)) = runtime.block_on(Files::new(workspace, OnlyWorkspace).serve(search, Vec::new())) {
        assert!(lines(&found).all(|line| NAMES.map(str::as_bytes).contains(&line.prefix)));
    }
}
