//! MCP servers through a whole turn.

mod file;
mod remote;
mod sdk;

use serde_json::json;

use crate::support::*;

/// The tests' own server. The workspace is in its arguments, so that its process can be found.
fn with_server(world: World) -> World {
    let server = repository().join("host/src/tool/mcp/test_server.py");
    let config = format!(
        "[mcp.test]\ncommand = 'python3'\nargs = ['{}', '{{workspace}}']\nenv_from = ['PASSED']",
        server.display()
    );
    world.env("PASSED", "passed-0123456789").env("WITHHELD", "yes").config(&config)
}

fn servers(world: &World) -> Vec<u32> {
    processes_with(world.workspace().to_str().unwrap())
}

#[test]
#[ignore = "needs the folder of mcp-server-everything and mcp-server-filesystem in TEST_MCP_BIN"]
fn the_official_servers_work_through_a_turn_with_an_approval() {
    let folder = std::env::var("TEST_MCP_BIN").expect("set TEST_MCP_BIN");
    let world = World::new();
    let note = world.workspace().join("note");
    let config = format!(
        "[mcp.all]\ncommand = '{folder}/mcp-server-everything'\nargs = ['stdio', '{{workspace}}']\n\
         [mcp.files]\ncommand = '{folder}/mcp-server-filesystem'\nargs = ['{{workspace}}']"
    );
    let world = world.config(&config).script([
        calls([call("all__echo", json!({ "message": "hi" })), call("all__get-tiny-image", json!({}))]),
        calls([call("files__write_file", json!({ "path": note, "content": "approved" }))]),
        calls([
            call("files__read_text_file", json!({ "path": note })),
            call("all__echo", json!({ "message": 1 })),
        ]),
        say("Done."),
    ]);
    let parked = world.run(&["--allow", "all__*", "--allow", "files__read_text_file"]).exits(3);
    assert_eq!(parked.statuses(), ["ok", "ok"]);
    assert_eq!(parked.outputs()[0], "Echo: hi");
    assert_eq!(parked.stopped()["pending"][0]["tool"], "files__write_file");
    assert!(!note.exists() && servers(&world).is_empty());

    world.cli(&["approve", &parked.id()]).exits(0);
    let mut statuses = world.resume(&parked.id(), &[]).exits(0).statuses();
    statuses.sort();
    assert_eq!(statuses, ["invalid", "ok", "ok"]);
    assert!(world.journal(&parked.id()).outputs().contains(&"approved".to_owned()));
    assert!(world.read("note") == "approved" && servers(&world).is_empty());
}

#[test]
fn a_servers_tools_ask_by_default_and_it_gets_only_its_variables() {
    let world = with_server(World::new()).script([calls([call("test__where", json!({}))]), say("Done.")]);
    let run = world.run(&[]).exits(3).id();
    assert!(servers(&world).is_empty());
    world.cli(&["approve", &run]).exits(0);
    let output = world.resume(&run, &[]).exits(0).outputs().remove(0);
    assert_has(&output, r#""PASSED": "[secret]""#);
    assert!(!output.contains("WITHHELD") && !output.contains("TURNHOST_"), "{output}");
    assert!(servers(&world).is_empty() && world.files_with("passed-0123456789").is_empty());
}

#[test]
fn a_server_that_dies_fails_its_calls_and_the_turn_goes_on() {
    let proposed = [call("test__die", json!({})), call("test__where", json!({})), shell("true")];
    let world = with_server(World::new()).script([calls(proposed), say("Done.")]);
    let ran = world.run(&["--allow", "test__*"]).exits(0);
    assert!(ran.statuses()[..2].iter().all(|status| status != "ok") && ran.statuses()[2] == "ok");
    assert_has(&ran.outputs()[0], "dying with [secret]");
}

#[test]
fn a_server_that_does_not_start_refuses_the_run() {
    let config = "[mcp.broken]\ncommand = 'sh'\nargs = ['-c', 'echo no licence >&2']";
    let world = World::new().config(config).script([say("Done.")]);
    world.cli(&["run", "Go"]).refused(&["broken", "no licence"]);
    assert!(world.cli(&["runs", "--json"]).stdout.is_empty() && world.sandboxes().is_empty());
}

#[test]
fn no_server_outlives_a_cancel_or_a_killed_host() {
    let world = with_server(World::new()).script([calls([call("test__hang", json!({}))]), say("Done.")]);
    let hanging = || {
        let mut live = world.start(&["--allow", "test__hang"]);
        live.until("tool.started");
        assert!(!servers(&world).is_empty());
        live
    };
    let mut live = hanging();
    world.cli(&["cancel", &live.id()]).exits(0);
    assert_eq!(live.finish().exits(4).statuses(), ["interrupted"]);
    assert!(servers(&world).is_empty());

    hanging().crash();
    wait_until("the server died", || servers(&world).is_empty());
}

#[test]
fn a_server_may_be_a_bare_script_with_long_arguments_and_ends_with_its_keeper() {
    let world = World::new().script([calls([call("test__hang", json!({}))]), say("Done.")]);
    let (server, script) = (repository().join("host/src/tool/mcp/test_server.py"), world.path("server"));
    let keeper_file = world.path("keeper");
    // Its child outlives it, unless the keeper ends that too.
    let lines = format!(
        "echo $PPID > '{}'\nsh -c 'sleep 600; :' \"$1\" >/dev/null 2>&1 &\nexec python3 '{}' \"$1\"",
        keeper_file.display(),
        server.display()
    );
    std::fs::write(&script, lines).unwrap();
    std::fs::set_permissions(&script, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    let arguments = json!(["{workspace}", "x".repeat(100_000)]);
    let world = world.config(&format!("[mcp.test]\ncommand = {}\nargs = {arguments}", json!(script)));
    let mut live = world.start(&["--allow", "test__hang"]);
    live.until("tool.started");
    assert!(servers(&world).len() >= 2);

    let keeper = std::fs::read_to_string(keeper_file).unwrap();
    let keeper = rustix::process::Pid::from_raw(keeper.trim().parse().unwrap()).unwrap();
    rustix::process::kill_process(keeper, rustix::process::Signal::TERM).unwrap();
    assert_ne!(live.finish().exits(0).statuses(), ["ok"]);
    assert!(servers(&world).is_empty());
}
