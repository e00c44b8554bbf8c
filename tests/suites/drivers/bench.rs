//! Benchmarks whose tasks have images of their own.

use super::*;
use crate::{
    suites::bench::fields,
    support::provider::{Api, Provider, Reply},
};

/// A verifier that gives a full reward if this command succeeds.
fn passes_if(command: &str) -> String {
    format!("if {command}; then echo 1; else echo 0; fi > /logs/verifier/reward.txt")
}

/// A `task.toml` for busybox. `more` begins in the table `environment`.
fn on_busybox(more: &str) -> String {
    format!("[environment]\ndocker_image = '{BUSYBOX}'\nworkdir = '/tmp'\n{more}")
}

#[test]
#[ignore = "needs rootless Podman"]
fn harbors_tasks_pass_with_their_own_solutions_and_not_without() {
    let world = Engine::new(World::new().script([say("Done.")]).with_harbor_tasks());
    world.bench(&["--reference"]).exits(0);
    for task in ["tally-orders", "start-greeter", "ask-vault"] {
        assert_eq!(world.trial(task)["score"], 1.0, "{}", world.trial(task));
    }
    assert_eq!(world.trial("ask-vault")["criteria"], json!({ "reward": 1.0, "private": 0.0 }));
    assert_has(&world.read(&format!("out/{}", text(&world.trial("tally-orders")["diff"]))), "+42 EUR");
    assert_has(text(&world.trial("start-greeter")["diff_notes"][0]), "works in /");
    assert!(!world.read("out/report.html").contains("canary"));

    fs::remove_dir_all(world.workspace().join("out")).unwrap();
    world.bench(&[]).exits(0);
    assert_eq!(world.trials().iter().map(|trial| &trial["score"]).collect::<Vec<_>>(), [0.0; 3]);
    assert!(world.sandboxes().is_empty());
}

#[test]
#[ignore = "needs rootless Podman"]
fn an_agent_sees_neither_tests_nor_solution_and_its_own_reward_does_not_count() {
    let look = "grep -rl 'hidden wor[d]' /tests /solution /logs /tmp /root /.turnhost/stamp 2>/dev/null; echo $GIVEN $KEPT $ONLY_LATER.
        echo '{\"reward\": 1}' > /logs/verifier/reward.json; sleep 600 > /dev/null 2>&1 &";
    let world =
        World::new().script([calls([shell(look)]), say("Done.")]).env("MINE", "mine").env("OTHER", "no");
    let config = on_busybox(
        "env = { GIVEN = '${MINE}', KEPT = '${OTHER:-default}' }\nnetwork_mode = 'no-network'\n\
         [verifier]\nenv = { ONLY_LATER = 'later' }\nuser = 'app'\nnetwork_mode = 'public'",
    );
    let verifier = "# hidden word\r\n. /tests/more.sh\r\n\
        echo $(id -un) $GIVEN $ONLY_LATER ${HTTPS_PROXY:+proxy} $(ls -A /tests) $(cat note) $(pidof sleep | wc -w)\r\n";
    let world = world
        .harbor_task("a", &config, verifier)
        .suite_file("a/tests/more.sh", "\u{feff}echo 0.25 > /logs/verifier/reward.txt\r\n")
        .suite_file("a/tests/.harborignore", "*.log")
        .suite_file("a/tests/old.log", "")
        .suite_file("a/environment/note", "uploaded")
        .suite_file("a/solution/solve.sh", "# hidden word");
    let world = Engine::new(world);

    world.bench(&[]).exits(1);
    world.has_error("a", "add --pass-env MINE");
    world.bench(&["--pass-env", "MINE"]).exits(0);
    let trial = world.trial("a");
    let verified = "app mine later proxy more.sh test.sh uploaded 1\n";
    assert_eq!(fields(&trial, &["score", "verifier_output"]), json!([0.25, verified]));
    let journal = world.journal(text(&trial["run"]));
    assert_eq!(journal.outputs(), ["mine default .\n"]);
    assert_eq!(journal.all("run.started")[0]["hosts"], json!([]));
}

#[test]
#[ignore = "needs rootless Podman"]
fn time_limits_and_hosts_are_the_tasks_own_and_a_bad_verifier_is_an_error() {
    let allowed = "network_mode = 'allowlist'\nallowed_hosts = ['*.a.test', 'localhost', '127.1', '::1']\n[agent]\ntimeout_sec = 6";
    let world = World::new().script([calls([shell("[ -z $SLOW ] || sleep 600")]), say("Done.")]);
    let world = world
        .harbor_task("slow", &on_busybox(&format!("env = {{ SLOW = '1' }}\n{allowed}")), &passes_if("true"))
        .harbor_task("hung", &on_busybox("[verifier]\ntimeout_sec = 8"), "echo began; sleep 600")
        .harbor_task("nobody", &on_busybox("[verifier]\nenv = { TURNHOST_RUN_ID = '1' }"), "true")
        .harbor_task("silent", &on_busybox(""), "echo oops")
        .harbor_task("generous", &on_busybox(""), "echo 2 > /logs/verifier/reward.txt")
        .harbor_task("sick", &on_busybox("healthcheck = { command = 'exit 7', retries = 1 }"), "true")
        .harbor_task("absent", "[environment]\ndocker_image = 'localhost/turnhost-test-absent'", "true");
    let world = Engine::new(world);
    assert_has(&world.bench(&[]).exits(0).stderr, r#""127.1" is ignored"#);
    let slow = world.trial("slow");
    assert_eq!(fields(&slow, &["score", "cut_short"]), json!([1.0, "budget_spent"]), "{slow}");
    let hosts = |trial: Value| world.journal(text(&trial["run"])).all("run.started")[0]["hosts"].to_string();
    let hosts_of_slow = hosts(slow);
    assert_has(&hosts_of_slow, "\"*.a.test:80\"");
    assert_eq!(hosts_of_slow.matches(',').count(), 1, "{hosts_of_slow}");
    assert_has(&hosts(world.trial("hung")), "\"*.*\"");
    world.has_error("hung", "the verifier ran for over 8s");
    assert_eq!(world.trial("hung")["verifier_output"], "began\n");
    world.has_error("nobody", "TURNHOST_RUN_ID");
    assert_eq!(world.trial("nobody")["run"], Value::Null);
    world.has_error("silent", "wrote neither reward.txt nor reward.json");
    assert_eq!(world.trial("silent")["verifier_output"], "oops\n");
    world.has_error("generous", "the reward 2, which is not from 0 to 1");
    world.has_error("sick", "the health check exited with 7");
    world.has_error("absent", "pull the image first");
    assert!(world.sandboxes().is_empty());
}

#[test]
#[ignore = "needs rootless Podman"]
fn an_image_is_built_once_and_its_own_health_check_is_awaited() {
    let world = World::new().script([say("Done.")]);
    let log = world.path("verbs");
    let program = json!(["sh", "-c", format!("echo $1 >> '{}'; exec podman \"$@\"", log.display()), "sh"]);
    // The path makes the image this test's own.
    let dockerfile = format!(
        "FROM {BUSYBOX}\nLABEL test={log:?}\nWORKDIR /tmp\nHEALTHCHECK --interval=1s --retries=100 CMD test -e ready\n\
         ENTRYPOINT [\"sh\", \"-c\", \"(sleep 2; touch ready) & exec \\\"$@\\\"\", \"sh\"]"
    );
    let world = world
        .config(&format!("[drivers.podman]\nkind = 'container'\nprogram = {program}"))
        .harbor_task("good", "[environment]\nworkdir = '/root'", &passes_if("test -e /tmp/ready"))
        .suite_file("good/environment/Dockerfile", dockerfile)
        .harbor_task("bad", "", "true")
        .suite_file("bad/environment/Dockerfile", format!("FROM {BUSYBOX}\nCOPY gone /"));
    let world = Engine::new(world);
    world.bench(&["--repeat", "2"]).exits(0);
    world.has_error("bad", "cannot build the image");
    world.bench(&["--repeat", "3", "--task", "good"]).exits(0);
    world.podman(&["rmi", text(&world.trial("good")["image"])]);
    assert_eq!(world.trials().iter().filter(|trial| trial["score"] == 1.0).count(), 3);
    assert_eq!(fs::read_to_string(log).unwrap().matches("build").count(), 2);
}

#[test]
#[ignore = "needs rootless Podman"]
fn a_killed_benchmark_leaves_no_container_running() {
    let replies = [Reply::calls([shell("sleep 600 > /dev/null 2>&1 &")]), Reply::say("Hm").then_stall()];
    let provider = Provider::replying(replies.into_iter().chain([Reply::say("Done.")]));
    let world =
        World::new().provider(&provider, Api::Chat).harbor_task("a", &on_busybox(""), &passes_if("true"));
    let world = Engine::new(world);
    let live = world.start_bench(&[]);
    provider.wait_for_stalls(1);
    let sandbox = text(&world.sandboxes()[0]["sandbox"]).to_owned();
    live.crash();
    wait_until("the container has stopped", || !world.container(&sandbox).unwrap().1.starts_with("Up"));
    world.bench(&[]).exits(0);
    assert_eq!((world.container(&sandbox), world.trial("a")["score"].as_f64()), (None, Some(1.0)));
}

#[test]
#[ignore = "needs rootless Podman"]
fn a_pinchbench_task_is_set_up_and_done_in_its_image_and_graded_outside() {
    let front_matter =
        format!("image: {APP}\nsetup: echo $FROM_IMAGE > setup\nworkspace_files: [{{path: a, content: b}}]");
    let grader = "return {'all': open(workspace + '/seen').read() == 'yes\\nbyes\\n'}";
    let world =
        World::new().script([calls([shell("echo $FROM_IMAGE | cat setup a - > seen")]), say("Done.")]);
    let world = Engine::new(world.task("a", &front_matter, grader));
    world.bench(&[]).exits(0);
    assert_eq!(world.trial("a")["score"], 1.0);
}

#[test]
#[ignore = "needs rootless Podman"]
fn an_agent_program_that_the_image_lacks_is_an_error_and_no_score() {
    let world = World::new().script([say("Done.")]).harbor_task("a", &on_busybox(""), &passes_if("false"));
    fs::write(world.workspace().join("absent.toml"), "agent = ['sh', '-c', 'absent {prompt}']").unwrap();
    let world = Engine::new(world);
    assert_has(&world.bench(&["--lane", "./absent.toml"]).exits(0).stderr, "exited with the code 127");
    let trial = world.trials().into_iter().find(|trial| text(&trial["lane"]).contains("absent.toml"));
    assert_eq!(fields(&trial.unwrap(), &["status", "score"]), json!(["error", null]));
}
