//! The real Harbor, on Podman's service. `tests/harbor/run` runs these, and `tests/run` does not.

use std::{fs, os::unix::fs::symlink};

use serde_json::{Value, json};

use super::drivers::Engine;
use crate::support::{
    provider::{Api, Provider, Reply},
    *,
};

/// A world in which Harbor's engine is a service of Podman's, for as long as the process lives.
fn with_harbor(world: World) -> (Live, Engine) {
    let prefix = std::env::var("TEST_HARBOR_PREFIX").expect("tests/harbor/install prints TEST_HARBOR_PREFIX");
    fs::create_dir_all(world.path("docker/cli-plugins")).unwrap();
    fs::write(world.path("docker/config.json"), "{}").unwrap();
    symlink(format!("{prefix}/bin/docker-compose"), world.path("docker/cli-plugins/docker-compose")).unwrap();
    symlink(format!("{prefix}/bin/harbor"), world.path("harbor")).unwrap();
    let (socket, settings) = (world.path("engine.sock"), world.path("docker"));
    let address = format!("unix://{}", socket.display());
    let world = world.env("DOCKER_HOST", &address).env("DOCKER_CONFIG", settings).env("DOCKER_BUILDKIT", "0");
    let world = Engine::new(world.env("HARBOR_TELEMETRY", "0").env("LITELLM_LOCAL_MODEL_COST_MAP", "True"));
    let mut service = world.program("podman");
    service.args(["system", "service", "--time=0", &address]);
    let service = Live::start(service);
    wait_until("the engine listens", || socket.exists());
    (service, world)
}

/// Runs one task, and gives its trial's result.
fn harbor_run(world: &World, task: &str, words: &[&str]) -> Value {
    let jobs = world.workspace().join("jobs");
    _ = fs::remove_dir_all(&jobs);
    let mut harbor = world.program(world.path("harbor"));
    harbor.args(["run", "--path", &format!("../suite/{task}"), "--job-name", "one"]).args(words);
    let ran = harbor.output().unwrap();
    assert!(ran.status.success(), "{ran:?}");
    let trial = jobs.join("one").read_dir().unwrap().flatten().find(|entry| entry.path().is_dir()).unwrap();
    let result: Value = serde_json::from_slice(&fs::read(trial.path().join("result.json")).unwrap()).unwrap();
    assert_eq!(result["exception_info"], Value::Null);
    result
}

fn numbers(rewards: &Value) -> Vec<(&String, Option<f64>)> {
    let mut numbers: Vec<_> =
        rewards.as_object().unwrap().iter().map(|(name, it)| (name, it.as_f64())).collect();
    numbers.sort_by_key(|(name, _)| *name);
    numbers
}

#[test]
#[ignore = "needs Harbor: tests/harbor/run"]
fn tasks_get_the_same_rewards_as_from_harbor() {
    let (_service, world) = with_harbor(World::new().script([say("Done.")]).with_harbor_tasks());
    for (flags, agent, score) in [(&["--reference"][..], "oracle", 1.0), (&[], "nop", 0.0)] {
        _ = fs::remove_dir_all(world.workspace().join("out"));
        world.bench(flags).exits(0);
        assert_eq!(world.trials().len(), 3);
        for trial in world.trials() {
            let theirs = harbor_run(&world, text(&trial["task"]), &["--agent", agent, "--yes"]);
            assert_eq!(
                numbers(&trial["criteria"]),
                numbers(&theirs["verifier_result"]["rewards"]),
                "{trial}"
            );
            assert_eq!(trial["score"], score);
        }
    }
}

#[test]
#[ignore = "needs Harbor: tests/harbor/run"]
fn harbor_drives_turnhost_as_the_manual_says_and_records_its_tokens() {
    let solution =
        fs::read_to_string(repository().join("tests/harbor/tasks/start-greeter/solution/solve.sh"));
    let replies =
        [Reply::calls([shell(&solution.unwrap())]).usage(1000, 30), Reply::say("It runs.").usage(1200, 5)];
    let provider = Provider::replying(replies);
    let manual = fs::read_to_string(repository().join("docs/acp.md")).unwrap();
    let block = |words: &str| {
        let block = manual.split("```").skip(1).step_by(2).find(|block| block.contains(words)).unwrap();
        block.split_once('\n').unwrap().1
    };
    // The mock provider is on this machine's loopback.
    let compose = "services: {main: {build: {network: none}, network_mode: host, pull_policy: never}}";
    let dockerfile = format!(
        "FROM localhost/turnhost-test-harbor\nCOPY greeter /usr/local/bin/\n{}",
        block("COPY turnhost")
    );
    let world = World::new()
        .with_harbor_tasks()
        .suite_file("start-greeter/environment/Dockerfile", dockerfile)
        .suite_file("start-greeter/environment/docker-compose.yaml", compose);
    let test = world.path("suite/start-greeter/tests/test.sh");
    fs::write(&test, fs::read_to_string(&test).unwrap().replace("$PWD == /", "$PWD == /app")).unwrap();
    fs::copy(env!("CARGO_BIN_EXE_turnhost"), world.path("suite/start-greeter/environment/turnhost")).unwrap();
    fs::write(world.workspace().join("turnhost.json"), block("\"distribution\"")).unwrap();
    let (_service, world) = with_harbor(world);

    let command = block("harbor run").replace("\\\n", "").replace("$ANTHROPIC_API_KEY", "a-key-for-the-mock");
    let mut words = shlex::split(&command).unwrap().split_off(4);
    words.extend(["--ae".to_owned(), format!("ANTHROPIC_BASE_URL=http://{}", provider.address())]);
    let result = harbor_run(&world, "start-greeter", &words.iter().map(String::as_str).collect::<Vec<_>>());
    assert_eq!(result["verifier_result"]["rewards"]["reward"], 1.0);
    let agent = &result["agent_result"];
    assert_eq!([&agent["n_input_tokens"], &agent["n_output_tokens"]], [&json!(2200), &json!(35)], "{agent}");
    assert!(agent["cost_usd"].as_f64() > Some(0.0), "{agent}");
    assert!(provider.last().api == Api::Messages);
}
