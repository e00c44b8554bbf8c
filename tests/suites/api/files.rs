//! Files in and out over HTTP. `drivers::files` has the same for other drivers.

use std::{
    fs,
    io::Write,
    net::TcpStream,
    os::unix::fs::{PermissionsExt, symlink},
};

use serde_json::json;

use super::{hold, release};
use crate::support::{postgres::Postgres, *};

/// A server, and the path of the files of a sandbox on the world's workspace.
fn serve(world: &World) -> (Server, String) {
    let sandbox = world.create_sandbox(&["--workspace", "."]);
    (world.serve(&[]), format!("/v1/sandboxes/{sandbox}/files"))
}

/// Sends the head of an upload of `bytes` bytes.
fn begin_upload(server: &Server, path: &str, bytes: usize) -> TcpStream {
    let mut stream = TcpStream::connect(&server.address).unwrap();
    let head = format!("host: localhost\r\nauthorization: Bearer {TOKEN}\r\ncontent-length: {bytes}");
    write!(stream, "PUT {path} HTTP/1.1\r\n{head}\r\n\r\n").unwrap();
    stream
}

fn names(world: &World) -> Vec<String> {
    fs::read_dir(world.workspace())
        .unwrap()
        .map(|entry| entry.unwrap().file_name().into_string().unwrap())
        .collect()
}

#[test]
fn any_bytes_go_in_and_come_out_and_a_folder_lists() {
    let world = World::new();
    let (server, files) = serve(&world);
    for size in [0, 5, 1 << 20, (2 << 20) + 1] {
        let content: Vec<_> = (0..size).map(|index| (index % 251) as u8).collect();
        let written = server.put(&format!("{files}/in/a%20%C3%A9.bin"), &content).json(200);
        assert_eq!(written, json!({ "path": "in/a é.bin", "bytes": size }));
        assert!(fs::read(world.workspace().join("in/a é.bin")).unwrap() == content);
        assert!(server.get(&format!("{files}/in%2Fa%20%C3%A9.bin")).bytes(200) == content);
    }
    world.as_user("printf old > run.sh; chmod 750 run.sh; ln -s run.sh link; mkfifo pipe");
    server.put(&format!("{files}/link"), b"new!").json(200);
    let mode = fs::metadata(world.workspace().join("run.sh")).unwrap().permissions().mode();
    assert_eq!((world.read("run.sh"), mode & 0o777), ("new!".to_owned(), 0o750));
    let entries = [
        ("in", "folder", None),
        ("link", "link", None),
        ("pipe", "other", None),
        ("run.sh", "file", Some(4)),
    ]
    .map(|(name, kind, bytes)| json!({ "name": name, "kind": kind, "bytes": bytes }));
    for top in ["", "/", "/.", "/in/.."] {
        assert_eq!(server.get(&format!("{files}{top}")).json(200), json!({ "entries": entries }));
    }

    for missing in ["none", "none/none", "run.sh/none"] {
        server.get(&format!("{files}/{missing}")).problem(404, "not_found");
    }
    server.get(&format!("{files}/pipe")).problem(409, "conflict");
    for taken in ["in", "pipe", "run.sh/below"] {
        server.put(&format!("{files}/{taken}"), b"x").problem(409, "conflict");
    }
    for malformed in ["", "new/", "a%00b", "%FF"] {
        server.put(&format!("{files}/{malformed}"), b"x").problem(400, "invalid_input");
    }
}

#[test]
fn a_path_cannot_leave_the_workspace_or_write_beneath_dot_git() {
    let world = World::new();
    let outside = world.path("outside");
    fs::create_dir(&outside).and_then(|()| fs::write(outside.join("file"), "kept")).unwrap();
    // What tools may reach beyond the workspace is not for callers.
    let world = world.config(&format!("[sandbox]\nwritable = ['{}']", outside.display()));
    symlink(&outside, world.workspace().join("absolute")).unwrap();
    world.as_user(
        "ln -s ../outside/file up; ln -s ../outside/new dangling; git init -q .; ln -s .git/hooks hooks",
    );
    let (server, files) = serve(&world);
    let absolute = outside.join("file").display().to_string();
    for path in [
        "../outside/file",
        "%2E%2E%2Foutside%2Ffile",
        "a/../../outside/file",
        &absolute,
        "absolute/file",
        "up",
        "dangling",
    ] {
        assert_has(&server.get(&format!("{files}/{path}")).problem(403, "forbidden"), "leads out");
        server.put(&format!("{files}/{path}"), b"lost").problem(403, "forbidden");
    }
    server.get(&format!("{files}/absolute")).problem(403, "forbidden");
    for path in [".git/config", "sub/.GIT/config", "hooks/pre-commit", "sub/.git"] {
        assert_has(&server.put(&format!("{files}/{path}"), b"x").problem(403, "forbidden"), "git");
    }
    assert_has(&server.get(&format!("{files}/.git/HEAD")).text(200), "ref: ");
    assert_eq!((fs::read_dir(&outside).unwrap().count(), world.read("up")), (1, "kept".to_owned()));
    server.put(&format!("{files}/~/note"), b"here").json(200);
    assert_eq!(world.read("~/note"), "here");
}

#[test]
fn the_operators_rules_hold_under_any_name_and_the_hosts_secrets_stay_in() {
    let rules =
        "rules = [{ tool = 'read', action = 'deny', pattern = 'keys/*' }, { tool = 'write', action = 'ask' },
        { tool = 'write', action = 'allow', pattern = 'in/*' }]";
    let world = World::new().config(rules).env("TURNHOST_API_KEY", "key-0123456789");
    world.as_user(
        "mkdir keys in; echo x > keys/a; ln -s keys alias; ln -s .. in/up; echo K=key-0123456789 > .env",
    );
    // The secret lies across two chunks.
    fs::write(world.workspace().join("large"), " ".repeat((1 << 20) - 5) + "key-0123456789").unwrap();
    let (server, files) = serve(&world);
    for path in ["keys/a", "keys/none", "in/../keys/a", "alias/a"] {
        assert_has(&server.get(&format!("{files}/{path}")).problem(403, "forbidden"), "`read`");
    }
    assert_eq!(server.get(&format!("{files}/alias")).json(200), json!({ "entries": [] }));
    for path in ["new", "in/up/new"] {
        assert_has(&server.put(&format!("{files}/{path}"), b"x").problem(403, "forbidden"), "`write`");
    }
    server.put(&format!("{files}/in/new"), b"x").json(200);
    assert_has(&server.get(&format!("{files}/.env")).problem(403, "forbidden"), "secrets");
    let cut = server.get(&format!("{files}/large"));
    assert_eq!(cut.header("content-length"), "1048585");
    assert_eq!(cut.text(200).trim(), "");

    let world =
        world.config("rules = [{ tool = '*', action = 'deny', argument = 'content', pattern = '*DROP*' }]");
    world.serve(&[]).put(&format!("{files}/in/new"), b"DROP").problem(403, "forbidden");
}

fn files_move_around_a_run(world: World) {
    let world = world.script([
        calls([hold()]),
        calls([write("later", "")]),
        calls([shell("cat given")]),
        say("Done."),
    ]);
    let server = world.serve(&[]);
    let path = server.start(json!({ "ask": ["write"] }));
    let sandbox = text(&server.get(&path).json(200)["sandbox"]).to_owned();
    let files = format!("/v1/sandboxes/{sandbox}/files");
    server.get(&files).json(200);
    assert_has(&server.put(&format!("{files}/given"), b"early").problem(409, "sandbox_busy"), "parked");
    release(&server, &path);
    let parked = server.settle(&path);

    assert_eq!(server.get(&format!("{files}/log")).text(200), "once\n");
    server.put(&format!("{files}/first"), b"in time").json(200);
    world.cli(&["sandbox", "cp", &format!("{sandbox}:first"), "copy"]).exits(0);
    world.cli(&["sandbox", "cp", "copy", &format!("{sandbox}:given")]).exits(0);
    let call = text(&parked["pending"][0]["call"]);
    server.post(&format!("{path}/approvals/{call}"), json!({ "decision": "approve" })).json(200);
    server.settle(&path);
    assert_eq!(world.journal(text(&parked["run"])).outputs()[2], "in time");
}

#[test]
fn files_are_read_while_a_run_works_and_written_while_it_is_parked() {
    files_move_around_a_run(World::new());
}

#[test]
#[ignore = "needs TEST_POSTGRES_BIN, which tests/run sets"]
fn files_move_around_a_run_on_postgres() {
    let server = Postgres::shared();
    files_move_around_a_run(World::new().env("TURNHOST_STORE", server.url(&server.database())));
}

#[test]
fn an_upload_is_streamed_and_one_that_is_cut_off_or_too_large_leaves_the_old_file() {
    let world = World::new().config("[sandbox]\nmax_file_mib = 3");
    let (server, files) = serve(&world);
    let path = format!("{files}/file");
    server.put(&path, b"old").json(200);
    let mut upload = begin_upload(&server, &path, 3 << 20);
    upload.write_all(&vec![0; 2 << 20]).unwrap();
    wait_until("the first chunks are on disk", || names(&world).len() == 2);
    assert_eq!(
        server.get(&files).json(200)["entries"],
        json!([{ "name": "file", "kind": "file", "bytes": 3 }])
    );
    drop(upload);
    wait_until("the draft is gone", || names(&world) == ["file"]);

    let announced = [("content-length", "4000000"), ("expect", "100-continue")];
    assert_has(
        &server.send(&format!("PUT {path}"), &announced, b"").problem(413, "limit_exceeded"),
        "max_file_mib",
    );
    assert_eq!(world.read("file"), "old");
}

#[test]
fn a_transfer_past_the_limit_is_refused_until_another_ends() {
    let world = World::new();
    let (server, files) = serve(&world);
    let mut uploads = Vec::new();
    wait_until("the limit is reached", || {
        uploads.push(begin_upload(&server, &format!("{files}/file"), 1));
        server.get(&files).status == 429
    });
    server.get(&files).problem(429, "queue_full");
    drop(uploads);
    wait_until("there is room again", || server.get(&files).status == 200);
}

#[test]
fn the_draft_that_a_killed_server_left_goes_with_a_later_upload() {
    let world = World::new();
    let (server, files) = serve(&world);
    let path = format!("{files}/file");
    let mut upload = begin_upload(&server, &path, 3 << 20);
    upload.write_all(&vec![0; 3 << 19]).unwrap();
    let size = |name: &String| fs::metadata(world.workspace().join(name)).unwrap().len();
    wait_until("the first chunk is on disk", || names(&world).iter().any(|name| size(name) == 1 << 20));
    server.process.crash();

    let server = world.serve(&[]);
    server.put(&path, b"new").json(200);
    assert_eq!(names(&world).len(), 2, "a draft that may be in use was removed");
    world.as_user("touch -d '11 minutes ago' .turnhost-draft-* old");
    server.put(&path, b"new").json(200);
    assert_eq!((names(&world).len(), world.workspace().join("old").exists()), (2, true));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_library_bounds_content_of_unknown_size_and_never_mixes_two_versions() {
    let world = World::new();
    let host = world.host().config("[sandbox]\nmax_file_mib = 3").build().unwrap();
    let sandbox = host.create_sandbox(Some(&world.workspace()), &[]).await.unwrap();
    let endless = host.write_file(sandbox, "file", tokio::io::repeat(0), None).await;
    assert_eq!(endless.unwrap_err().code, turnhost::ErrorCode::LimitExceeded);

    let [ones, twos] = [1, 2].map(|byte| vec![byte; (2 << 20) + usize::from(byte)]);
    let rivals = [&ones, &twos].map(|content| host.write_file(sandbox, "file", &content[..], None));
    futures_util::future::try_join_all(rivals).await.unwrap();
    assert!([&ones, &twos].contains(&&fs::read(world.workspace().join("file")).unwrap()));

    let turnhost::SandboxFile::File(mut download) = host.read_file(sandbox, "file").await.unwrap() else {
        panic!()
    };
    assert_eq!(download.next().await.unwrap().unwrap().len(), 1 << 20);
    host.write_file(sandbox, "file", &vec![3; download.bytes() as usize][..], None).await.unwrap();
    download.next().await.unwrap().unwrap();
    assert_has(&download.next().await.unwrap().unwrap_err().message, "changed");
    assert!(download.next().await.is_none());
}

#[test]
#[ignore = "needs TEST_CHROMIUM and TEST_BROWSER_MODULES, which tests/run sets"]
fn a_downloaded_file_cannot_run_as_a_page_or_a_script_of_the_console() {
    let world = World::new();
    let (server, files) = serve(&world);
    let mut node = world.program("node");
    node.env(
        "NODE_PATH",
        std::env::var("TEST_BROWSER_MODULES").expect("tests/run sets TEST_BROWSER_MODULES"),
    );
    node.arg(repository().join("tests/browser/download.cjs")).args([&server.url(), TOKEN, &files]);
    Live::start(node).finish().exits(0);
}
