//! The built-in tools on real files.

use std::{
    fs,
    os::unix::fs::{PermissionsExt, symlink},
};

use turnhost_contracts::{
    SandboxLevel, ToolStatus,
    limits::{RESULT_KEPT_BYTES_MAX, RESULT_SHOWN_BYTES_MAX},
};

use super::*;
use crate::sandbox::tests::{SECRET, Scene, put};

fn scene() -> Scene {
    Scene::new(SandboxLevel::Reduced)
}

async fn ok(scene: &Scene, tool: &str, arguments: Value) -> String {
    let output = scene.call(tool, arguments).await;
    assert_eq!(output.status, ToolStatus::Ok, "{}", output.text);
    assert!(output.text.len() <= RESULT_SHOWN_BYTES_MAX);
    output.text
}

async fn refused(scene: &Scene, tool: &str, arguments: Value, reason: &str) {
    let output = scene.call(tool, arguments.clone()).await;
    assert!(
        output.status == ToolStatus::Error && output.text.contains(reason),
        "{tool} {arguments}: {output:?}"
    );
}

async fn preview(scene: &Scene, tool: &str, arguments: &Value) -> Option<String> {
    let call = turnhost_contracts::ToolCall::new(
        turnhost_contracts::CallId::from_random(1),
        tool,
        arguments.clone(),
    );
    super::preview(&scene.context.sandbox, &[], &call, &Default::default()).await
}

fn capture(scene: &Scene, bytes: &[u8], chunk_bytes: usize) -> String {
    let mut capture = Capture::new(&scene.context);
    bytes.chunks(chunk_bytes).for_each(|chunk| capture.push(chunk));
    capture.finish()
}

#[tokio::test]
async fn what_is_written_can_be_read_in_pages() {
    let scene = scene();
    ok(&scene, "write", json!({"path": "a/b/c", "content": "old"})).await;
    ok(&scene, "write", json!({"path": scene.inside("a/b/c"), "content": "1\n2\n3"})).await;
    assert_eq!(ok(&scene, "read", json!({"path": "a/./b/../b/c"})).await, "1\n2\n3");
    let page = ok(&scene, "read", json!({"path": "a/b/c", "offset": 2, "limit": 1})).await;
    assert_eq!(page, "2\n[There is more from offset 3.]");
    refused(&scene, "read", json!({"path": "a/b/c", "offset": u64::MAX}), "only 3 lines").await;
    refused(&scene, "edit", json!({"path": "a", "old": "a", "new": ""}), "a folder").await;
    refused(&scene, "search", json!({"pattern": "files (os error 24) ["}), "unclosed").await;
    refused(&scene, "read", json!({"path": "a\0"}), "Invalid argument").await;
    refused(&scene, "write", json!({"path": "", "content": ""}), "a folder").await;

    put(&scene.inside("long"), format!("{}\nnext", "é".repeat(400_000)));
    let cut = ok(&scene, "read", json!({"path": "long"})).await;
    assert!(cut.ends_with("é\n[Line 1 is cut; `shell` can show the rest. The next is at offset 2.]"));
    assert_eq!(ok(&scene, "read", json!({"path": "long", "offset": 2})).await, "next");
}

#[tokio::test]
async fn files_that_are_not_plain_text_are_named() {
    let mut scene = scene();
    put(&scene.inside("wide"), b"\xff\xfea\0");
    put(&scene.inside("binary"), b"a\0b");
    put(&scene.inside("image"), b"\x89PNG\r\n\x1a\n\0\0\0\0 and so on");
    refused(&scene, "read", json!({"path": "wide"}), "UTF-16").await;
    refused(&scene, "edit", json!({"path": "wide", "old": "a", "new": "b"}), "UTF-16").await;
    refused(&scene, "read", json!({"path": "binary"}), "binary").await;
    assert_eq!(scene.call("read", json!({"path": "image"})).await.images[0].media_type, "image/png");
    scene.context.images = false;
    refused(&scene, "read", json!({"path": "image"}), "takes none").await;
}

#[tokio::test]
async fn paths_are_judged_by_where_they_lead() {
    let scene = scene();
    put(&scene.inside("real/file"), "inside");
    put(&scene.inside(".git/config"), "a");
    for (link, target) in [
        ("out", scene.at("outside")),
        ("dangling", scene.at("outside/new")),
        ("relative", "real/file".into()),
        ("absolute", scene.inside("real")),
        ("settings", ".git/config".into()),
        ("loop", "loop".into()),
    ] {
        symlink(target, scene.inside(link)).unwrap();
    }
    for path in [json!("../../key"), json!(scene.at("outside/file")), json!("out/file"), json!("dangling")] {
        refused(&scene, "read", json!({"path": path}), "sandbox.readable").await;
        refused(&scene, "search", json!({"path": path}), "sandbox.readable").await;
        refused(&scene, "write", json!({"path": path, "content": "x"}), "sandbox.writable").await;
    }
    for path in [".git/hooks/pre-commit", ".git", ".GIT/config", "real/.git/config", "settings"] {
        refused(&scene, "write", json!({"path": path, "content": "x"}), "git's own").await;
    }
    refused(&scene, "read", json!({"path": "loop"}), "symbolic links").await;
    ok(&scene, "write", json!({"path": "relative", "content": "through"})).await;
    assert_eq!(ok(&scene, "read", json!({"path": "absolute/file"})).await, "through");

    fs::hard_link(scene.at("outside/file"), scene.inside("hard")).unwrap();
    ok(&scene, "write", json!({"path": "hard", "content": "only inside"})).await;
    assert_eq!(fs::read_to_string(scene.at("outside/file")).unwrap(), "outside");

    scene.shell("mkfifo fifo .gitignore").await;
    refused(&scene, "read", json!({"path": "fifo"}), "not a regular file").await;
    refused(&scene, "write", json!({"path": "fifo", "content": "x"}), "not a regular file").await;
    assert_eq!(
        ok(&scene, "search", json!({"pattern": "through"})).await,
        "real/file:1:through\nrelative:1:through\n"
    );
}

#[tokio::test]
async fn the_settings_open_more_paths_but_never_protected_ones() {
    let scene = Scene::with(SandboxLevel::Full, |spec, top| {
        put(&top.join("shared/file"), "");
        spec.allowances.readable = vec![top.into()];
        spec.allowances.writable = vec![top.join("shared")];
    });
    assert_eq!(ok(&scene, "read", json!({"path": scene.at("outside/file")})).await, "outside");
    refused(&scene, "write", json!({"path": scene.at("outside/file"), "content": ""}), "sandbox.writable")
        .await;
    ok(&scene, "write", json!({"path": scene.at("shared/new"), "content": ""})).await;
    refused(&scene, "read", json!({"path": scene.at("home/key")}), "outside the workspace").await;
    let listed = ok(&scene, "search", json!({"path": "../../.."})).await;
    assert_eq!(listed, "../../../outside/file\n../../../shared/file\n../../../shared/new\n");
    assert_eq!(ok(&scene, "read", json!({"path": "../../.."})).await, "outside/\nshared/\n");
}

#[tokio::test]
async fn an_edit_changes_no_other_byte() {
    let scene = scene();
    let cases: [(&[u8], &str, &str, &[u8]); 7] = [
        (b"\xef\xbb\xbfa\r\nb\r\n", "a\nb", "x\ny\nz", b"\xef\xbb\xbfx\r\ny\r\nz\r\n"),
        (b"a\r\ncaf\xe9\n", "a\n", "x\ny\n", b"x\r\ny\r\ncaf\xe9\n"),
        (b"a\r\nb\nc\r\n", "a\nb\nc", "1\n2\n3", b"1\r\n2\n3\r\n"),
        (b"a\nb\r\nc", "b", "1\n2", b"a\n1\r\n2\r\nc"),
        (b"a\r\nb", "b", "1\n2", b"a\r\n1\r\n2"),
        (b"a\r\nb\r\n", "\nb", "", b"a\r\n"),
        (b"a\nb", "a\r\nb", "1\r\n2", b"1\n2"),
    ];
    for (before, old, new, after) in cases {
        put(&scene.inside("file"), before);
        ok(&scene, "edit", json!({"path": "file", "old": old, "new": new})).await;
        assert_eq!(fs::read(scene.inside("file")).unwrap(), after, "{old:?} in {before:?}");
    }
    put(&scene.inside("file"), "aaa b b");
    for (old, reason) in [("b", "2 times"), ("aa", "2 times"), ("c", "does not occur"), ("", "empty")] {
        refused(&scene, "edit", json!({"path": "file", "old": old, "new": "x"}), reason).await;
    }
    ok(&scene, "edit", json!({"path": "file", "old": "b", "new": "bb", "all": true})).await;
    assert_eq!(fs::read_to_string(scene.inside("file")).unwrap(), "aaa bb bb");
}

#[tokio::test]
async fn an_edit_is_previewed_and_keeps_the_files_mode() {
    let scene = scene();
    put(&scene.inside("file"), "a\nb\n");
    fs::set_permissions(scene.inside("file"), fs::Permissions::from_mode(0o600)).unwrap();
    let edit = |old, new| json!({"path": "file", "old": old, "new": new});
    let diff = preview(&scene, "edit", &edit("a", "1")).await.unwrap();
    assert_eq!(diff, "--- a/file\n+++ b/file\n@@ -1,2 +1,2 @@\n-a\n+1\n b\n");
    assert!(
        preview(&scene, "write", &json!({"path": "new", "content": "x\n"})).await.unwrap().ends_with("+x\n")
    );
    assert_eq!(preview(&scene, "read", &json!({"path": "file"})).await, None);

    ok(&scene, "edit", edit("a", "1")).await;
    ok(&scene, "edit", edit("b\n", "2")).await;
    assert_eq!(fs::read_to_string(scene.inside("file")).unwrap(), "1\n2");
    assert_eq!(scene.inside("file").metadata().unwrap().permissions().mode() & 0o777, 0o600);
    assert_eq!(ok(&scene, "search", json!({})).await, "file\n");
}

#[tokio::test]
async fn search_says_when_it_could_not_look() {
    let scene = scene();
    put(&scene.inside("one line"), "x".repeat(17 << 20));
    put(&scene.inside("a.log"), "y");
    fs::write(scene.inside(".gitignore"), b"# caf\xe9\n*.log\n").unwrap();
    let found = ok(&scene, "search", json!({"pattern": "y"})).await;
    assert!(
        found.contains("linked: a.log.") && found.ends_with("\n[1 files or folders could not be read.]"),
        "{found}"
    );
}

#[tokio::test]
async fn search_lists_greps_and_respects_ignore_files() {
    let scene = scene();
    for path in ["a.rs", "src/b.rs", "src/c.log", "src/keep.log", "target/d.rs", ".git/e.rs"] {
        put(&scene.inside(path), "one\r\ntwo\r\n");
    }
    put(&scene.inside(".gitignore"), "/target\n*.log\n");
    put(&scene.inside("src/.gitignore"), "!keep.log\n");
    put(&scene.inside("binary"), "\0two\n");
    assert_eq!(ok(&scene, "search", json!({"glob": "*.rs"})).await, "a.rs\nsrc/b.rs\n");
    assert_eq!(
        ok(&scene, "search", json!({"path": "src"})).await,
        "src/.gitignore\nsrc/b.rs\nsrc/keep.log\n"
    );
    let found = ok(&scene, "search", json!({"pattern": "tw.$"})).await;
    assert_eq!(found, "a.rs:2:two\nsrc/b.rs:2:two\nsrc/keep.log:2:two\n");
    assert_eq!(
        ok(&scene, "search", json!({"pattern": "one", "path": "src/c.log"})).await,
        "src/c.log:1:one\n"
    );
    let nothing = ok(&scene, "search", json!({"pattern": "three"})).await;
    assert!(
        nothing.starts_with("No matches.\n[") && nothing.contains(": binary, src/c.log, target/."),
        "{nothing}"
    );
    refused(&scene, "search", json!({"pattern": "("}), "unclosed group").await;
    refused(&scene, "search", json!({"path": "missing"}), "No such file").await;
}

#[tokio::test]
async fn long_output_is_cut_between_characters_and_can_be_paged() {
    let scene = scene();
    let fitting = "x".repeat(RESULT_SHOWN_BYTES_MAX);
    assert_eq!(capture(&scene, fitting.as_bytes(), 7), fitting);
    for shift in 0..4 {
        let line = format!("{}{}end", "x".repeat(shift), "🦀".repeat(30_000));
        let shown = capture(&scene, line.as_bytes(), 1 + 4099 * shift);
        assert!(
            shown.len() <= RESULT_SHOWN_BYTES_MAX && shown.ends_with("🦀end") && !shown.contains('\u{fffd}')
        );
        let name = format!("output://{}", shift + 1);
        assert!(shown.contains(&name));

        let (mut paged, mut offset) = (String::new(), Some(1));
        while let Some(next) = offset {
            let page = ok(&scene, "read", json!({"path": name, "offset": next})).await;
            let (text, more) = page.split_once("\n[There is more from offset ").unwrap_or((&page, ""));
            paged.push_str(text);
            offset = more.trim_end_matches(".]").parse::<u64>().ok();
        }
        assert!(paged == line);
    }
    assert!(capture(&scene, &[0xff; 20_000], 100).len() <= RESULT_SHOWN_BYTES_MAX);
    assert!(capture(&scene, &vec![b'x'; RESULT_KEPT_BYTES_MAX + 99], 65_536).contains("the first 16 MiB"));
    let kept = scene.context.sandbox.saved_outputs().open("output://6").unwrap().unwrap();
    assert_eq!(kept.metadata().unwrap().len(), RESULT_KEPT_BYTES_MAX as u64);
}

#[tokio::test]
async fn no_part_of_a_secret_survives_a_cut() {
    let scene = scene();
    put(&scene.inside("file"), SECRET.repeat(10_000));
    for shown in [
        ok(&scene, "shell", json!({"command": "cat file"})).await,
        ok(&scene, "read", json!({"path": "output://1"})).await,
        ok(&scene, "read", json!({"path": "file"})).await,
        ok(&scene, "search", json!({"pattern": "test"})).await,
    ] {
        assert!(shown.contains("[secret]") && !shown.contains("sk-") && !shown.contains("6789"));
    }
}
