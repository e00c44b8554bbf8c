//! The drivers `wandb` and `islo`, through their official SDKs, against stand-ins that really run the commands. The
//! models are scripts.

use std::{
    fs,
    path::{Path, PathBuf},
};

use serde_json::{Value, json};

use super::drivers::{REPORT, conforms, has_snapshots_and_runs_a_program, reuses_its_place, sandbox_of};
use crate::support::*;

const KEY: &str = "0123456789abcdef0123456789abcdef01234567";
/// On the stand-in's own network.
const ADDRESS: &str = "http://127.0.0.1:8000";

fn program(name: &str) -> PathBuf {
    Path::new(&std::env::var("TEST_DRIVERS_BIN").expect("tests/remote/setup prints it")).join(name)
}

struct Provider {
    driver: &'static str,
    key_variable: &'static str,
    service: StandIn,
}

impl Provider {
    fn new(driver: &'static str) -> Self {
        let key_variable = if driver == "islo" { "ISLO_API_KEY" } else { "CWSANDBOX_API_KEY" };
        Self {
            driver,
            key_variable,
            service: StandIn::start(&program("python"), &format!("{driver}_service.py"), &[]),
        }
    }

    fn world(&self) -> World {
        let world = self.service.offer(World::new(), &program(&format!("turnhost-driver-{}", self.driver)));
        let addresses = ["ISLO_BASE_URL", "ISLO_COMPUTE_URL", "CWSANDBOX_BASE_URL", "WANDB_BASE_URL"];
        let home = world.path("user");
        addresses
            .iter()
            .fold(world, |world, name| world.env(name, ADDRESS))
            .env(self.key_variable, KEY)
            .env("HOME", home)
    }

    /// What each sandbox was made with.
    fn created(&self) -> Vec<Value> {
        self.service
            .read("log")
            .lines()
            .filter_map(|line| line.strip_prefix("created "))
            .flat_map(json_lines)
            .collect()
    }
}

macro_rules! for_each_provider {
    ($($test:ident,)+) => {
        for_each_provider!(wandb: $($test)+);
        for_each_provider!(islo: $($test)+);
    };
    ($driver:ident: $($test:ident)+) => {
        mod $driver {
            $(
                #[test]
                #[ignore = "needs TEST_DRIVERS_BIN, which tests/run sets"]
                fn $test() {
                    super::$test(&super::Provider::new(stringify!($driver)));
                }
            )+
        }
    };
}

for_each_provider! {
    conforms_through_rate_limits_pages_and_tokens_that_expire,
    a_sandbox_is_reused_has_no_key_and_is_stopped_only_once_that_is_confirmed,
    a_refusal_opens_no_connection,
    snapshots_and_agent_programs_work_there,
    a_cut_stream_is_unknown_and_a_lost_sandbox_comes_back_from_its_snapshot,
    an_exit_code_needs_an_exit_and_all_output,
    gc_finds_a_sandbox_that_is_made_after_its_host_has_crashed,
}

fn conforms_through_rate_limits_pages_and_tokens_that_expire(provider: &Provider) {
    conforms(&provider.world(), &[provider.driver]);
    let log = provider.service.read("log");
    assert_has(&log, "rate limit: ");
    assert_has(&log, "a later page");
    if provider.driver == "islo" {
        assert_has(&log, "an expired token");
    }
    assert_eq!((provider.created().len(), provider.service.places().len()), (1, 0));
}

fn a_sandbox_is_reused_has_no_key_and_is_stopped_only_once_that_is_confirmed(provider: &Provider) {
    let Provider { driver, service, key_variable } = provider;
    let table =
        format!("[drivers.{driver}]\nkind = 'command'\nargs = ['--cpus', '3', '--max-life-seconds', '600']");
    let world = provider.world().config(&table).commands(&[REPORT]);
    let sandbox = reuses_its_place(&world, &["--driver", driver, "--image", "debian:12"]);
    let [created] = &provider.created()[..] else { panic!("{:?}", provider.created()) };
    let (spec, container) = (&created["spec"], &created["spec"]["containers"][0]);
    let found = match *driver {
        "islo" => json!([
            created["image"],
            created["vcpus"].to_string(),
            created["lifecycle"]["delete_after"],
            created["internet_enabled"] == false
        ]),
        _ => json!([
            container["image"],
            container["resourceRequirements"]["limits"]["cpu"],
            spec["maxLifetimeSeconds"],
            spec["network"]["denyEgress"]
        ]),
    };
    assert_eq!(found, json!(["debian:12", "3", 600, true]), "{created}");
    assert!(!service.read("log").contains("of-the-") && !service.read("log").contains(KEY));
    assert_eq!(world.files_with(KEY), Vec::<PathBuf>::new());

    // While it runs, as it exits, and with no end of a line.
    for script in ["while echo more; do :; done", "echo line", "printf end"] {
        let mut exec = world.exec_command(&sandbox, &[], script);
        let ran = exec.stdout(fs::File::create("/dev/full").unwrap()).output().unwrap();
        assert!(!ran.status.success(), "{script}");
        assert_has(&String::from_utf8_lossy(&ran.stderr), "No space left");
    }

    for (fault, cause) in [("revoked", *key_variable), ("no-delete", "the sandbox is locked")] {
        service.set_fault(fault, true);
        world.cli(&["sandbox", "stop", &sandbox]).refused(&[cause]);
        service.set_fault(fault, false);
        assert_eq!((world.sandboxes().len(), service.places().len()), (1, 1));
    }
    world.cli(&["sandbox", "stop", &sandbox]).exits(0);
    assert_eq!((world.sandboxes().len(), service.places().len()), (0, 0));
}

fn snapshots_and_agent_programs_work_there(provider: &Provider) {
    has_snapshots_and_runs_a_program(provider.world(), &["--driver", provider.driver]);
}

fn a_refusal_opens_no_connection(provider: &Provider) {
    let (world, driver) = (provider.world().commands(&["true"]), provider.driver);
    let with_key = format!("MINE={KEY}");
    for (flags, cause) in [
        (["--env", "TURNHOST_RUN_ID=1"], "TURNHOST_RUN_ID"),
        (["--env", &with_key], "one of the host's own secrets"),
        (["--image", "two words"], "is not an image's name"),
        (["--workspace", "absent"], "absent"),
    ] {
        for command in [&["run", "Go"][..], &["sandbox", "create"]] {
            world.cli(&[command, &["--driver", driver], &flags].concat()).refused(&[cause]);
        }
    }
    let create = |world: &World| world.cli(&["sandbox", "create", "--driver", driver]);
    let world = world.without(provider.key_variable);
    create(&world).refused(&[&format!("set {}_API_KEY", driver.to_uppercase())]);
    create(&world.env("PATH", "/nowhere")).refused(&[&format!("turnhost[{driver}]")]);
    assert_eq!(provider.service.read("log"), "");
}

fn a_cut_stream_is_unknown_and_a_lost_sandbox_comes_back_from_its_snapshot(provider: &Provider) {
    let steps = [
        "echo once >> effects; echo $$ > ~/pid; echo no-exit > /tmp/fault; echo lost; sleep 600",
        "cat effects; kill -0 $(cat ~/pid) 2> /dev/null || echo ended",
        "touch uncaptured /tmp/end; sleep 600",
        "echo *; cat effects",
    ];
    let world =
        provider.world().script(steps.map(|step| calls([shell(step)])).into_iter().chain([say("Done.")]));
    let ran = world.run(&["--driver", provider.driver]).exits(0);
    assert_eq!(ran.statuses(), ["unknown", "ok", "unknown", "ok"], "{}", ran.stdout);
    assert_eq!(ran.outputs()[1], "once\nended\n");
    assert_has(&ran.outputs()[3], "effects\nonce\n[The sandbox was lost");
    assert_eq!((world.read("effects"), provider.created().len()), ("once\n".to_owned(), 2));
    assert!(provider.service.places()[0].ends_with(&sandbox_of(&ran)));
}

/// The driver alone, with a script in the executor's place.
fn an_exit_code_needs_an_exit_and_all_output(provider: &Provider) {
    let world = provider.world().env("TURNHOST_EXECUTOR", ".");
    let driver = format!("turnhost-driver-{}", provider.driver);
    world.as_user(&format!("printf 1 > stamp; {driver} create turnhost-a-b"));
    let attach = |script: &str, redirection: &str| {
        let mut command = world.program("sh");
        command.args([
            "-c",
            &format!("echo input | {driver} attach turnhost-a-b sh -c '{script}' {redirection}"),
        ]);
        Live::start(command).finish()
    };
    let ran = attach("echo ready; cat; echo note >&2; exit 7", "").exits(7);
    assert_eq!((&*ran.stdout, &*ran.stderr), ("ready\ninput\n", "note\n"));
    for script in ["echo before; sleep 600", "printf last"] {
        assert_has(&attach(script, "> /dev/full").exits(1).stderr, "cannot be delivered");
    }
    // Input comes only once the first output has arrived.
    let faulty = |fault: &str| format!("echo ready; read line; echo {fault} > /tmp/fault; echo output");
    let with_fault = |fault: &str| attach(&faulty(fault), "");
    assert_has(&with_fault("no-exit").exits(1).stderr, "no exit code");
    assert_has(&with_fault("lose-output").exits(1).stderr, "output was lost");
    if provider.driver == "islo" {
        assert_eq!(with_fault("late-output").exits(0).stdout, "ready\noutput\n");
        // The output comes after the exit.
        assert_has(
            &attach("echo late-output > /tmp/fault; echo output", "> /dev/full").exits(1).stderr,
            "cannot be delivered",
        );
        assert_has(&with_fault("lose-the-end").exits(1).stderr, "output was lost");
    }
}

fn gc_finds_a_sandbox_that_is_made_after_its_host_has_crashed(provider: &Provider) {
    let (world, service) = (provider.world(), &provider.service);
    let sandbox = world.create_sandbox(&["--driver", provider.driver]);
    service.set_fault("slow-create", true);
    let exec = Live::start(world.exec_command(&sandbox, &[], "true"));
    wait_until("the request has arrived", || service.read("log").contains("holding for slow-create"));
    exec.crash();
    world.cli(&["gc", "--older-than", "0s"]).exits(0);
    assert_eq!(world.sandboxes().len(), 0);

    service.set_fault("slow-create", false);
    wait_until("the sandbox has been made", || provider.created().len() == 1);
    assert_has(&provider.created()[0].to_string(), "86400");
    assert_has(&world.cli(&["gc", "--json"]).exits(0).stdout, &sandbox);
    assert_eq!(service.places(), [""; 0]);
}

#[test]
#[ignore = "needs TEST_DRIVERS_BIN, which tests/run sets"]
fn a_key_of_wandb_and_its_entity_reach_the_service() {
    let provider = Provider { key_variable: "WANDB_API_KEY", ..Provider::new("wandb") };
    provider.world().env("WANDB_ENTITY", "blue-team").create_sandbox(&["--driver", "wandb"]);
    assert_has(&provider.service.read("log"), "list for blue-team");
}

#[test]
#[ignore = "needs TEST_DRIVERS_BIN, which tests/run sets"]
fn a_providers_key_still_reaches_a_local_sandbox_under_its_own_name() {
    let provider = Provider { key_variable: "WANDB_API_KEY", ..Provider::new("wandb") };
    let world = provider.world().commands(&["echo ${#WANDB_API_KEY}"]);
    assert_eq!(
        world.run(&["--env", &format!("WANDB_API_KEY={KEY}")]).exits(0).outputs(),
        [format!("{}\n", KEY.len())]
    );
}
