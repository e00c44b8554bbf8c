//! Finding files and lines: globs, names that nearly match, folders, and results of a useful size.

use std::os::unix::fs::symlink;

use super::*;

const SHOT: &str = "shots/Shot at 9.41\u{202f}AM.txt";

fn project() -> World {
    let world = World::new();
    for path in
        ["README.md", "app/[id]/page.tsx", "src/a.ts", "src/deep/b.ts", "dist/c.js", "cafe\u{301}.txt", SHOT]
    {
        put(&world, path, "word\n");
    }
    put(&world, ".ignore", "dist\n");
    world
}

#[test]
fn a_glob_is_taken_as_shells_ripgrep_and_editors_take_it() {
    let world = project();
    let (scripts, absolute) =
        ("app/[id]/page.tsx\nsrc/a.ts\nsrc/deep/b.ts\n", world.workspace().join("src/*.ts"));
    let cases = [
        (absolute.to_str().unwrap(), "src/a.ts\n"),
        ("/src/*.ts", "src/a.ts\n"),
        ("./src/*", "src/a.ts\n"),
        ("*.ts,*.tsx", scripts),
        ("*.ts *.tsx", scripts),
        ("*.{ts,tsx}", scripts),
        ("*.ts|*.tsx", scripts),
        ("!*.md, !*.txt, !.*", scripts),
        ("src/,!deep", "src/a.ts\n"),
        ("app/[id]/*.tsx", "app/[id]/page.tsx\n"),
    ];
    assert_told(world, "search", cases.map(|(glob, found)| (json!({"glob": glob}), found)));
}

#[test]
fn an_empty_result_says_what_was_near_and_what_was_left_out() {
    let cases = [
        (json!({"glob": "readme.MD"}), "near it: README.md\n"),
        (json!({"glob": "deep/*.ts", "pattern": "word"}), "src/deep/b.ts"),
        (json!({"glob": "*.(tsx|jsx)"}), "near it: app/[id]/page.tsx\n"),
        (json!({"glob": "*9.41 AM*"}), SHOT),
        (json!({"glob": "/tmp/*.log"}), "To look elsewhere, set `path`."),
        (json!({"glob": "*.go", "pattern": "word"}), "nothing was searched"),
        (json!({"glob": "dist/*.js"}), "No files.\n[Left out as ignored, binary or linked: dist/."),
        (json!({"pattern": "absent"}), "No matches.\n[Left out"),
        (json!({"path": "src/*.ts"}), "takes no wildcards"),
    ];
    let (_, outputs) = told(project(), cases.iter().map(|(arguments, _)| call("search", arguments.clone())));
    cases.iter().zip(outputs).for_each(|((_, wanted), output)| assert_has(&output, wanted));
}

#[test]
fn a_path_that_nearly_exists_is_named_and_never_used() {
    let cases = [
        ("shots/Shot at 9.41 AM.txt", r#"AM.txt (in JSON, "shots/Shot at 9.41\u202fAM.txt")?"#),
        ("caf\u{e9}.txt", "Did you mean cafe\u{301}.txt"),
        ("SRC/Deep/b.ts", "Did you mean src/deep/b.ts?"),
        ("src\\a.ts", "Did you mean src/a.ts?"),
        ("src/a.js", "Did you mean src/a.ts?"),
        ("REDME.md", "Did you mean README.md?"),
        ("lib/page.tsx", "Did you mean app/[id]/page.tsx?"),
        ("other.rs", "(os error 2)."),
    ];
    let reads = cases.map(|(path, _)| call("read", json!({"path": path})));
    let edit = call("edit", json!({"path": "readme.md", "old": "word", "new": "x"}));
    let (world, outputs) = told(project(), reads.into_iter().chain([edit]));
    cases.iter().zip(&outputs).for_each(|((_, wanted), output)| assert_has(output, wanted));
    assert!(outputs[7].ends_with("2).") && outputs[8].ends_with("Did you mean README.md?"), "{outputs:?}");
    assert_eq!(world.read("README.md"), "word\n");
}

#[test]
fn read_lists_a_folder_in_pages() {
    let world = project();
    fs::create_dir(world.workspace().join("empty")).unwrap();
    symlink("deep", world.workspace().join("src/link")).unwrap();
    assert_told(
        world,
        "read",
        [
            (json!({"path": "src/"}), "a.ts\ndeep/\nlink/\n"),
            (
                json!({"path": ".", "offset": 2, "limit": 2}),
                "README.md\napp/\n[There is more from offset 4.]",
            ),
            (json!({"path": "empty"}), "[The folder is empty.]"),
        ],
    );
}

#[test]
fn search_gives_context_or_names_alone_up_to_a_limit() {
    let world = World::new();
    put(&world, "a", "1\nhit\n3\n4\n5\n6\nhit\n");
    put(&world, "b", "hit\n2\n");
    let more = "[There are more results. Narrow the search, set `files_only`, or raise `limit`.]";
    assert_told(
        world,
        "search",
        [
            (
                json!({"pattern": "hit", "context": 1}),
                "a-1-1\na:2:hit\na-3-3\n--\na-6-6\na:7:hit\n--\nb:1:hit\nb-2-2\n",
            ),
            (json!({"pattern": "hit", "context": 1, "limit": 1}), &format!("a-1-1\na:2:hit\na-3-3\n{more}")),
            (json!({"pattern": "hit", "limit": 3}), "a:2:hit\na:7:hit\nb:1:hit\n"),
            (json!({"pattern": "hit", "files_only": true, "context": 1}), "a\nb\n"),
        ],
    );
}

#[test]
fn a_broad_search_is_short_and_in_order_however_many_threads_make_it() {
    let world = World::new();
    let paths: Vec<_> = (0..900).map(|number| format!("{:02}/{number:03}", number / 10)).collect();
    paths.iter().for_each(|path| put(&world, path, "hit\n"));
    let first =
        |count: usize| paths[..count].iter().map(|path| format!("{path}:1:hit\n")).collect::<String>();
    let limits = [Value::Null, json!(555), json!(900)];
    let (_, outputs) =
        told(world, limits.map(|limit| call("search", json!({"pattern": "hit", "limit": limit}))));
    for (output, count) in outputs.iter().zip([100, 555]) {
        assert!(output.strip_prefix(&first(count)).unwrap().starts_with("[There are more"), "{output}");
    }
    assert_eq!(outputs[2], first(900));
}
