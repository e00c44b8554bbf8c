//! Reading Harbor's tasks. The suite `drivers` runs them.

use super::*;

#[test]
fn what_is_not_supported_is_an_error_for_that_task_by_name() {
    let environment = |lines: &str| format!("[environment]\n{lines}");
    let configs = [
        ("[[steps]]\nname = 'one'".to_owned(), "several steps"),
        ("[verifier]\nenvironment_mode = 'separate'".to_owned(), "a container of the verifier's own"),
        ("[agent]\ntimeout_sec = -1".to_owned(), "agent.timeout_sec must be above 0"),
        ("[agent]\nuser = []".to_owned(), "a user's name or number"),
        ("\nagent = ".to_owned(), "task.toml: line 2"),
        (environment("gpus = 1"), "GPUs (environment.gpus)"),
        (environment("os = 'windows'"), "another system than Linux"),
        (environment("mcp_servers = [{name = 'a', url = 'b'}]"), "MCP servers"),
        (environment("network_mode = 'open'"), "unknown variant `open`"),
        (environment("network_mode = 'allowlist'\nallowed_hosts = ['192.0.2.0/24']"), "a range of addresses"),
        (environment("network_mode = 'allowlist'\nallowed_hosts = ['localhost:5432']"), "has a port"),
        (environment("allowed_hosts = ['a.test']"), "needs network_mode"),
        (environment("workdir = 'app'"), "not an absolute path"),
        (environment("healthcheck = { command = 'true', interval_sec = nan }"), "times from 0 to a week"),
        // Harbor's own defaults pass, so these get as far as the engine.
        (environment("gpus = 0\nos = 'linux'\nmcp_servers = []\ncpus = 1\nwrokdir = '/'"), "needs an engine"),
    ];
    let files = [
        ("environment/docker-compose.yaml", "services: {main: {}, db: {}}", "several services"),
        ("environment/docker-compose.yaml", "services: {main: {privileged: true}}", "`privileged`"),
        ("instruction.md", "# canary\n\n", "instruction.md is empty"),
    ];
    let whole = |world: World, id: &str, config: &str| {
        world
            .harbor_task(id, config, "true")
            .suite_file(&format!("{id}/environment/Dockerfile"), "FROM scratch")
    };
    let mut world = World::new().script([say("Done.")]).env("PATH", "/nowhere");
    let mut expected = Vec::new();
    for (config, words) in &configs {
        let id = format!("t{}", expected.len());
        world = whole(world, &id, config);
        expected.push((id, *words));
    }
    for (file, content, words) in files {
        let id = format!("t{}", expected.len());
        world = whole(world, &id, "").suite_file(&format!("{id}/{file}"), content);
        expected.push((id, words));
    }
    world = whole(whole(world.harbor_task("bare", "", "true"), "linked", ""), "untested", "");
    std::os::unix::fs::symlink(world.path("script.jsonl"), world.path("suite/linked/tests/more")).unwrap();
    fs::remove_file(world.path("suite/untested/tests/test.sh")).unwrap();

    assert_has(&world.bench(&[]).exits(1).stderr, "the key \"environment.wrokdir\" is not known");
    expected.iter().for_each(|(id, words)| world.has_error(id, words));
    world.has_error("bare", "it has no image");
    world.has_error("linked", "tests/more leads out of");
    world.has_error("untested", "tests/test.sh cannot be read");

    let alone = ["bench", "run", "../suite/t0", "--out", "alone", "--lane", "rust:none"];
    assert_has(
        &world.cli(&alone).exits(1).stderr,
        "[1/1] t0 on rust:none: error: t0: it needs several steps",
    );
    world.bench(&["--pass-env", "UNSET"]).refused(&["no variable of that name"]);
}
