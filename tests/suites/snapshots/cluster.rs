//! Three hosts with no shared disk finish runs that build on their own files, while hosts are killed.
//! `SNAPSHOT_CLUSTER_RUNS` says how many runs.

use std::time::Duration;

use super::{
    failover::{Machines, notes},
    *,
};
use crate::{suites::cluster::count, support::postgres::Postgres};

const MACHINES: [&str; 3] = ["a", "b", "c"];
const STEPS: usize = 5;
/// So many runs start together. In their midst a host is killed, and it comes back once they have completed.
const RUNS_PER_KILL: usize = 10;

/// Checks a run's last log against its events. Gives the number of restores, and of the lines that were lost.
fn check(events: &[Value], log: &str) -> (usize, usize) {
    let of_type = |kind: &'static str| events.iter().filter(move |event| event["type"] == kind);
    let (told, mut lines, mut lost) = (notes(events), log.lines().peekable(), 0);
    for (step, result) in of_type("tool.completed").enumerate().take(STEPS) {
        if lines.next_if_eq(&format!("{} {step}", text(&result["run"]))).is_none() {
            let was_told = result["status"] == "unknown" || told.contains(text(&result["call"]));
            assert!(
                was_told,
                "step {step} is missing from {log:?}, and the model does not know: {events:#?}"
            );
            lost += 1;
        }
    }
    assert_eq!(lines.next(), None, "{events:#?}");
    (of_type("files.restored").count(), lost)
}

#[test]
#[ignore = "needs unshare and user namespaces, and TEST_POSTGRES_BIN, which tests/run sets"]
fn every_final_workspace_is_right_or_its_model_was_told_what_was_lost() {
    let runs: usize = std::env::var("SNAPSHOT_CLUSTER_RUNS").map_or(30, |text| text.parse().unwrap());
    let step = json!({"calls": [shell("echo $TURNHOST_RUN_ID {step} >> log; cp log copy-{step}; sleep 0.1")], "repeat": STEPS});
    let read = calls([call("read", json!({"path": "log"}))]);
    let world = World::new().script([step, read, say("Done.")]).env("TURNHOST_ISOLATION", "none");
    let database = Postgres::new();
    let machines = Machines::new(world.env("TURNHOST_LEASE", "6s"), &database.url("postgres"));
    let mut hosts = MACHINES.map(|machine| machines.serve(machine));
    let reach = |what: &str, goal| {
        wait_until(what, || {
            std::thread::sleep(Duration::from_millis(20));
            count(&database, what) >= goal
        })
    };
    let (mut paths, kills) = (Vec::new(), runs.div_ceil(RUNS_PER_KILL));
    for kill in 0..kills {
        let snapshots = count(&database, "snapshots");
        paths.extend(std::thread::scope(|scope| {
            let starts: Vec<_> = (hosts.iter().map(|host| &host.client).cycle().take(RUNS_PER_KILL))
                .map(|host| scope.spawn(|| host.start(json!({}))))
                .collect();
            starts.into_iter().map(|start| start.join().unwrap()).collect::<Vec<_>>()
        }));
        reach("snapshots", snapshots + RUNS_PER_KILL * (2 + kill % 2));
        hosts[kill % 3].process.signal(rustix::process::Signal::KILL);
        reach("runs WHERE status = 'completed'", paths.len());
        hosts[kill % 3] = machines.serve(MACHINES[kill % 3]);
    }

    let (mut restores, mut lost) = (0, 0);
    for path in &paths {
        let events: Vec<_> = hosts[0].get(&format!("{path}/events")).events().collect();
        let sandbox = text(&events[0]["sandbox"]);
        let copy = database.sql(
            "postgres",
            &format!("SELECT copy FROM snapshots WHERE workspace = '{sandbox}' ORDER BY number DESC LIMIT 1"),
        );
        let folders =
            MACHINES.map(|machine| machines.folder(machine, Path::new(text(&events[0]["workspace"]))));
        let is_current = |folder: &&PathBuf| {
            let label = fs::read_to_string(folder.with_extension("copy")).unwrap_or("0".into());
            folder.exists() && label.split(' ').next() == Some(&copy)
        };
        let folder = folders.iter().find(is_current).unwrap();
        let log = fs::read_to_string(folder.join("log")).unwrap_or_default();
        let seen = events.iter().rfind(|event| event["type"] == "tool.completed").unwrap();
        let (own_restores, own_lost) = check(&events, &log);
        assert!(text(&seen["output"]).starts_with(&log), "the workspace has a line that the model never saw");
        for line in log.lines() {
            let step = line.rsplit(' ').next().unwrap();
            let copy = fs::read_to_string(folder.join(format!("copy-{step}"))).unwrap();
            assert!(
                log.starts_with(&copy)
                    && copy.ends_with(&format!(
                        "{line}
"
                    )),
                "{copy:?} of {log:?}"
            );
        }
        (restores, lost) = (restores + own_restores, lost + own_lost);
    }
    println!(
        "{} runs, {kills} kills, {restores} restores; {lost} calls' changes were lost, and each model was told",
        paths.len()
    );
    assert!(restores > 0, "the kills must hit runs that have files");
}
