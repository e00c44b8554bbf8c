//! What the results say of each lane and each trial.

use super::*;

/// A world with a copy of the Python worker in `loop`, which is slow to start.
fn with_own_loop(world: World, manifest: &str) -> World {
    let script = fs::read_to_string(repository().join("worker/python/worker.py")).unwrap();
    fs::create_dir_all(world.path("loop/parts")).unwrap();
    fs::write(world.path("loop/parts/real.py"), script).unwrap();
    let start = "import os, runpy, time\ntime.sleep(0.5)\n\
        runpy.run_path(os.path.dirname(__file__) + '/parts/real.py', run_name='__main__')";
    fs::write(world.path("loop/start.py"), start).unwrap();
    let command = "command = ['python3', '-I', '-S', './start.py']\nreadable = ['parts']";
    fs::write(world.path("loop/worker.toml"), format!("{command}\n{manifest}")).unwrap();
    world
}

#[test]
fn a_lane_shows_its_digest_its_grants_and_its_start_up_time() {
    let world = World::new().script(makes_done()).task("a", "", MADE_DONE);
    let world = with_own_loop(world, "visibility = 'resolved'\ngrants = ['prompts', 'calls']");
    let shown = world.bench(&["--lane", "../loop", "--lane", "lean:none", "--jobs", "1"]).exits(0).stdout;
    let free = "prompts, sampling settings, the tools on offer, how replies become calls";
    assert_has(&shown, &format!("Not held fixed on loop:process: {free}."));

    let lanes = world.result("summary.json")["versions"]["lanes"].take();
    assert_eq!(fields(&lanes[0], &["grants", "not_fixed"]), json!([[], []]));
    assert_eq!(lanes[1]["grants"], json!(["prompts", "calls"]));
    let digests = [0, 1, 2].map(|index| &text(&lanes[index]["digest"])[..12]);
    assert!(digests[0] != digests[1] && digests[0] != digests[2]);
    let report = world.read("out/report.html");
    [&digests[..], &[free, "prompts, calls", "Start-up time"]]
        .concat()
        .iter()
        .for_each(|it| assert_has(&report, it));

    let trial = &world.trials()[1];
    let ms = |value: &Value| value.as_u64().unwrap();
    assert!(ms(&trial["startup_ms"]) >= 500, "{trial}");
    let exported = world.result(text(&trial["trajectory"]))["final_metrics"]["extra"].take();
    assert_eq!(ms(&trial["host_ms"]), ms(&exported["host_ms"]) - ms(&exported["startup_ms"]));
}

#[test]
fn a_lane_whose_code_has_changed_is_never_averaged_with_its_earlier_trials() {
    let world = with_own_loop(World::new().script(makes_done()).task("a", "", MADE_DONE), "");
    world.bench(&["--lane", "../loop"]).exits(0);
    for file in ["start.py", "parts/real.py", "worker.toml"] {
        let path = world.path("loop").join(file);
        let original = fs::read_to_string(&path).unwrap();
        fs::write(&path, format!("{original}\n# Edited\n")).unwrap();
        world.bench(&["--lane", "../loop", "--repeat", "2"]).refused(&["the code of", "worker.toml:process"]);
        fs::write(&path, original).unwrap();
    }
    world.bench(&["--lane", "../loop"]).exits(0);

    let world =
        world.script([calls([shell("touch begun; until test -e go; do sleep 0.05; done")]), say("Done.")]);
    let live =
        Live::start(world.command(&["bench", "run", "../suite", "--out", "later", "--lane", "../loop"]));
    let begun = || {
        let mut folders = world.sandboxes().into_iter().map(|it| PathBuf::from(text(&it["workspace"])));
        folders.find(|folder| folder.join("begun").exists())
    };
    wait_until("the trial has begun", || begun().is_some());
    fs::write(world.path("loop/parts/new.py"), "").unwrap();
    fs::write(begun().unwrap().join("go"), "").unwrap();
    assert_has(&live.finish().exits(1).stderr, "has changed; put it back");
}

#[test]
fn a_trial_has_a_patch_of_all_its_turns_and_of_nothing_else() {
    let front_matter = "setup: echo set > up\nworkspace_files: [{path: log, content: \"start\\n\"}]\n\
        sessions: [{prompt: One}, {prompt: Two, new_session: true}]";
    let world = World::new().script([calls([shell("echo '<more>' >> log")]), say("Done.")]);
    let world = world.task("a", front_matter, MADE_DONE);
    world.bench(&[]).exits(0);
    assert_has(&world.read("out/report.html"), "+&lt;more&gt;");

    fs::write(world.workspace().join("log"), "start\n").unwrap();
    let mut git = world.program("git");
    git.args(["apply", &format!("out/{}", text(&world.trial("a")["diff"]))]);
    Live::start(git).finish().exits(0);
    assert_eq!([world.read("log"), world.read("up")], ["start\n<more>\n<more>\n", ""]);
}
