//! What a run and an `exec` can do locally, they can do in a place. Where a place falls short, they say so.

use super::*;

#[test]
#[ignore = "needs ip, which is installed with Podman"]
fn a_run_whose_place_is_out_of_reach_parks_and_goes_on_with_its_approval_and_its_files() {
    let outage = "[ ! -e $PLACES/down ] || { echo the machine is down >&2; exit 1; }
        [ $1 != attach ] || echo $$ > $PLACES/pipe";
    let world = with_copying_driver(outage).script([
        calls([shell("echo first >> log; touch ~/began; sleep 600"), write("file", "written")]),
        say("Done."),
    ]);
    let world = with_settings(world, "[[rules]]\naction = 'ask'\ntool = 'write'");
    let mut live = world.start(&["--driver", "own"]);
    let run = live.id();
    live.until("approval.requested");
    world.cli(&["approve", &run]).exits(0);
    wait_until("the command begins", || !world.as_user("find ../places -name began || true").is_empty());
    world.as_user("touch ../places/down; kill -9 $(cat ../places/pipe)");

    let parked = live.finish().exits(3);
    assert_eq!(parked.all("run.started")[0]["network_confined"], false);
    assert_eq!(parked.statuses(), ["unknown"]);
    assert_has(&parked.warnings().concat(), "were not copied back");
    for stopped in [parked.stopped(), world.resume(&run, &[]).exits(3).stopped()] {
        assert_eq!([&stopped["reason"], &stopped["error"]["code"]], ["sandbox", "sandbox_unavailable"]);
        assert_has(text(&stopped["error"]["message"]), "the machine is down");
    }

    fs::remove_file(world.path("places/down")).unwrap();
    assert_eq!(world.resume(&run, &[]).exits(0).statuses(), ["ok"]);
    assert_eq!([world.read("log"), world.read("file")], ["first\n", "written"]);
    assert_has(&world.cli(&["doctor", "--driver", "own"]).exits(0).stdout, "does not cut its network");
}

#[test]
#[ignore = "needs rootless Podman"]
fn a_limit_that_the_engine_does_not_enforce_is_named_by_the_first_event_and_by_doctor() {
    // The engine is not told of the limits. A folder stands in for a cgroup that limits only processes.
    let ignoring = r#"for word; do shift; case $word in --memory=* | --pids-limit=*) ;; *) set -- "$@" "$word"; esac; done
        exec podman "$@""#;
    let world = World::new().script([calls([shell("true")]), say("Done.")]);
    let settings = format!(
        "[sandbox]\nmax_memory_mib = 64\nmax_processes = 50\n\
         [drivers.ci]\nkind = 'container'\nimage = '{BUSYBOX}'\nprogram = {}\nargs = ['--volume={}:/sys/fs/cgroup']",
        json!(["sh", "-c", ignoring, "engine"]),
        world.path("cgroup").display()
    );
    let world = Engine::new(world.config(&settings));
    world.as_user("mkdir ../cgroup; echo max > ../cgroup/memory.max; echo 500 > ../cgroup/pids.max");
    let ran = world.run(&["--driver", "ci"]).exits(0);
    assert_eq!(ran.events()[0]["soft_limits"], json!(["max_memory_mib"]));
    let (warning, warnings) = ("does not enforce `sandbox.max_memory_mib`", ran.warnings());
    assert!(matches!(&warnings[..], [only] if only.contains(warning)), "{warnings:?}");
    assert_has(&world.exec(&sandbox_of(&ran), "true").exits(0).stderr, warning);
    assert_has(&world.cli(&["doctor", "--driver", "ci"]).exits(0).stdout, warning);
}

#[test]
#[ignore = "needs rootless Podman and sshd"]
fn claims_variables_diffs_timeouts_and_cancels_work_in_a_container_and_over_ssh() {
    for flags in [["--image", BUSYBOX], ["--driver", "box"]] {
        let world = with_ssh(World::new().script([
            calls([shell("echo $KEPT $BOTH $TURNHOST_RUN_ID; echo before > ~/note")]),
            calls([call("edit", json!({"path": "~/note", "old": "before", "new": "after"}))]),
            calls([call("shell", json!({"command": "sleep 600", "timeout": 1}))]),
            calls([shell("sleep 600")]),
        ]));
        let sandbox = world.create_sandbox(&[&flags[..], &["--env", "KEPT=a", "--env", "BOTH=a"]].concat());
        let parked = world.run_in(&sandbox, &["--env", "BOTH=b", "--ask", "edit"]).exits(3);
        let run = parked.id();
        assert_eq!(parked.outputs(), [format!("a b {run}\n")]);
        let shown = world.cli(&["show", &run]).exits(0).stdout;
        assert!(shown.contains("-before") && shown.contains("+after"), "{shown}");
        assert_has(&world.exec(&sandbox, "true").exits(125).stderr, "is held by");

        world.cli(&["approve", &run]).exits(0);
        let mut live = Live::start(world.command(&["resume", "--json", &run]));
        (0..3).for_each(|_| drop(live.until("tool.started")));
        world.cli(&["cancel", &run]).exits(0);
        let cancelled = live.finish();
        assert_eq!(cancelled.statuses(), ["ok", "timed_out", "interrupted"]);
        assert_eq!(cancelled.all("run.warning"), [Value::Null; 0]);
        wait_until("no process is left", || world.processes().is_empty());
        assert_eq!(world.exec(&sandbox, "cat ~/note; echo $BOTH; exit 7").exits(7).stdout, "after\na\n");
    }
}
