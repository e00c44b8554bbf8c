//! An agent program runs wherever a driver puts its sandbox.

use super::*;
use crate::support::provider::{Api, Provider, Reply};

/// It needs only busybox.
const PROGRAM: &str = r#"
body='{"stream": true, "messages": [{"role": "user", "content": "'$1'"}]}'
busybox wget -Y off -q -O answer --post-data "$body" "$OPENAI_BASE_URL/chat/completions"
grep -c '^data: ' answer"#;

#[test]
#[ignore = "needs rootless Podman"]
fn a_program_reaches_its_model_from_a_container_over_ssh_and_through_a_driver_of_ones_own() {
    let provider = Provider::answering(|_| Reply::say("Hi").usage(100, 7));
    let prepared = |world: World| world.provider(&provider, Api::Chat).shell_program(PROGRAM);
    let (container, remote) = (Engine::new(prepared(World::new())), with_ssh(prepared(World::new())));
    let own = prepared(with_copying_driver(""));
    for (world, flags) in
        [(&*container, ["--image", BUSYBOX]), (&remote, ["--driver", "box"]), (&own, ["--driver", "own"])]
    {
        reaches_its_model(world, &flags, &provider);
    }
}

fn reaches_its_model(world: &World, flags: &[&str], provider: &Provider) {
    let stopped = world.run(flags).exits(0).stopped();
    assert_eq!(
        (text(&stopped["reply"]), &stopped["usage"]["input_tokens"]),
        (
            "5
",
            &json!(100)
        )
    );
    assert_has(&world.read("answer"), "[DONE]");
    assert_eq!(provider.last().user_texts(), ["Do the task."]);
}

/// For the suites of other drivers, which `flags` choose.
pub(in crate::suites) fn has_snapshots_and_runs_a_program(world: World, flags: &[&str]) {
    let world = super::snapshots::scripted(world);
    super::snapshots::has_a_history(&world, flags);
    let provider = Provider::answering(|_| Reply::say("Hi").usage(100, 7));
    let world = world.provider(&provider, Api::Chat).shell_program(PROGRAM);
    reaches_its_model(&world, flags, &provider);
    world.cli(&["gc", "--older-than", "0s"]).exits(0);
}

#[test]
#[ignore = "needs rootless Podman"]
fn a_budget_stops_a_program_in_a_container_which_never_has_the_key() {
    const KEY: &str = "sk-planted-0123456789abcdefghij";
    let provider = Provider::answering(|_| Reply::say("Hi").usage(100, 7));
    let program = format!("env > seen; while :; do {PROGRAM}; done");
    let world = World::new().provider(&provider, Api::Chat).env("TURNHOST_API_KEY", KEY);
    let world = Engine::new(world.shell_program(&program));
    let ran = world.run(&["--image", BUSYBOX, "--max-tokens", "200"]).exits(3);
    assert_eq!((text(&ran.stopped()["reason"]), provider.count()), ("budget", 2));
    assert_eq!(ran.statuses(), ["interrupted"]);
    assert_has(&world.container(&sandbox_of(&ran)).unwrap().1, "Exited");
    assert_has(&format!("{:?}", provider.last().headers), KEY);
    assert!(world.read("seen").contains("OPENAI_API_KEY=") && !world.read("seen").contains(KEY));
}
