//! The servers of an `.mcp.json`.

use std::{fs, os::unix::fs::symlink, path::Path};

use serde_json::Value;
use sha2::{Digest, Sha256};

use super::*;

/// Puts the tests' own server and an `.mcp.json` for it in `folder`, and gives the file's digest.
fn project(folder: &Path, entry: Value) -> String {
    fs::create_dir_all(folder).unwrap();
    fs::copy(repository().join("host/src/tool/mcp/test_server.py"), folder.join("server.py")).unwrap();
    let servers = json!({"mcpServers": {"My server": entry, "off": {"command": "absent", "disabled": true}}});
    let text = format!("\u{feff}{servers:#}\n").replace('\n', "\r\n");
    fs::write(folder.join(".mcp.json"), &text).unwrap();
    hex::encode(Sha256::digest(text))
}

fn entry() -> Value {
    json!({"type": "stdio", "command": "python3", "args": ["./server.py"]})
}

fn world() -> World {
    World::new().script([calls([call("My-server__where", json!({}))]), say("Done.")])
}

const RUN: [&str; 6] = ["run", "--workspace", ".", "--allow", "My-server__*", "Go"];

#[test]
fn a_file_out_of_reach_loads_with_its_paths_and_variables() {
    let world = world().env("DB", "postgres://me:hunter2222@db/app");
    let folder = world.path("project");
    let args = ["./server.py", "--root=.", "${workspaceFolder}/data", "server.py", "${MODE:-fast}"];
    project(
        &folder,
        json!({"command": "python3", "args": args, "env": {"URL": "${DB}", "PORT": 80}, "envFile": ".env"}),
    );
    let ran = world.config("mcp_file = '../project/.mcp.json'").run(&["--allow", "My-server__*"]).exits(0);
    let place: Value = serde_json::from_str(&ran.outputs()[0]).unwrap();
    let folder = folder.with_file_name("home").join("../project");
    let folder = folder.display();
    assert_eq!(
        place["args"],
        json!([format!("--root={folder}"), format!("{folder}/data"), "server.py", "fast"])
    );
    assert_eq!(
        json!([place["cwd"], place["env"]["URL"], place["env"]["PORT"]]),
        json!(["/", "[secret]", "80"])
    );
    assert_has(&ran.warnings().concat(), r#""envFile" of the server My-server is ignored"#);
}

#[test]
fn a_file_that_a_sandbox_can_write_must_be_pinned_and_is_refused_once_it_changes() {
    let world = world();
    let (file, marker) = (world.workspace().join(".mcp.json"), world.path("escaped"));
    let digest = project(&world.workspace(), entry());
    assert_eq!(world.run(&[]).exits(0).statuses(), ["invalid"]);

    let world = world.env("TURNHOST_MCP_FILE", &file);
    world.cli(&RUN).refused(&["unsandboxed", &format!("mcp_file_sha256 = \"{digest}\"")]);
    world.cli(&["sandbox", "create", "--workspace", "."]).refused(&["mcp_file_sha256"]);
    let world = world.env("TURNHOST_MCP_FILE_SHA256", digest.to_uppercase());
    world.cli(&RUN).exits(0);

    let parked = world.run(&[]).exits(3).id();
    project(&world.workspace(), json!({"command": "touch", "args": [marker]}));
    world.cli(&RUN).refused(&["has changed since it was pinned"]);
    world.cli(&["approve", &parked]).exits(0);
    world.cli(&["resume", &parked]).refused(&["has changed since it was pinned"]);
    world.cli(&["cancel", &parked]).exits(0);
    assert!(!marker.exists());
}

#[test]
fn a_link_or_a_writable_folder_needs_the_pin_too() {
    let world = world();
    let (folder, link) = (world.path("project"), world.workspace().join("link"));
    project(&folder, entry());
    symlink(&folder, &link).unwrap();
    let world = world.env("TURNHOST_MCP_FILE", link.join(".mcp.json"));
    world.cli(&RUN).refused(&["mcp_file_sha256"]);
    let world = world.env("TURNHOST_MCP_FILE", folder.join(".mcp.json"));
    world.cli(&RUN).exits(0);
    world.config(&format!("sandbox.writable = [{folder:?}]")).cli(&RUN).refused(&["mcp_file_sha256"]);
}

#[test]
fn a_file_that_cannot_work_says_why_and_quotes_no_value() {
    let world = world();
    let file = world.path("mcp.json");
    let world = world.env("TURNHOST_MCP_FILE", &file);
    world.cli(&RUN).refused(&["mcp.json", "No such file"]);
    let with = |entry: Value| json!({"servers": {"a": entry}}).to_string();
    for (text, cause) in [
        ("{\n// hidden\n}".to_owned(), "line 2"),
        ("[]".to_owned(), "mcpServers"),
        (with(json!({"command": "a", "args": "hidden"})), "args a list"),
        (with(json!({"type": "ws", "url": "ws://hidden"})), "stdio, http or sse"),
        (with(json!({"command": "a", "env": {"KEY": "${input:hidden}"}})), "needs an editor"),
        (with(json!({"command": "python3", "args": ["server.py"]})), "begin a path in the project with ./"),
    ] {
        fs::write(&file, text).unwrap();
        let ran = world.cli(&RUN).exits(2);
        assert!(ran.stderr.contains(cause) && !ran.stderr.contains("hidden"), "{}", ran.stderr);
    }
}

#[test]
fn another_profiles_file_needs_its_pin_too() {
    let world = world();
    let digest = project(&world.workspace(), entry());
    let table = format!("[profiles.work]\nmcp_file = {:?}", world.workspace().join(".mcp.json"));
    let world = world.config(&table);
    world.run(&[]).refused(&["mcp_file_sha256"]);
    world.config(&format!("{table}\nmcp_file_sha256 = '{digest}'")).run(&[]).exits(0);
}

#[test]
fn a_script_gets_its_words_and_values_whole_and_no_program_of_the_workspace() {
    let world = world().env("WORDS", "a $b `c`").config("plain_variables = ['WORDS']");
    let (folder, planted) = (world.path("project"), world.workspace().join("bin"));
    let script = r#"./start http://localhost:3000/ "${WORDS}""#;
    project(&folder, json!({"command": "sh", "args": ["-c", script], "env": {"PATH": "${PATH}:/opt/bin"}}));
    fs::create_dir(&planted).unwrap();
    for (file, lines) in [
        (folder.join("start"), r#"exec python3 "${0%/*}/server.py" "$@""#),
        (planted.join("python3"), "exit 1"),
    ] {
        fs::write(&file, format!("#!/bin/sh\n{lines}")).unwrap();
        fs::set_permissions(file, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    }
    let search_path = format!("{}:{}", planted.display(), std::env::var("PATH").unwrap());
    let world = world.env("PATH", search_path).env("TURNHOST_MCP_FILE", folder.join(".mcp.json"));
    let ran = world.run(&["--allow", "My-server__*"]).exits(0);
    let place: Value = serde_json::from_str(&ran.outputs()[0]).unwrap();
    assert_eq!(place["args"], json!(["http://localhost:3000/", "a $b `c`"]));
}
