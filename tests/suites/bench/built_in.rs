//! The built-in suite can be solved, and gives nothing away.

use super::*;

/// Runs it on every lane, and checks that each trial has this score.
fn on_every_lane(world: &World, flags: &[&str], score: f64) -> Ran {
    let lanes = ["rust:none", "rust:process", "pi:wasm", "pi:process"].map(|lane| ["--lane", lane]);
    let ran = world.cli(&[&["bench", "run", "--out", "out"], lanes.as_flattened(), flags].concat()).exits(0);
    assert_eq!(world.trials().len(), 12 * 4);
    for trial in world.trials() {
        assert_eq!(
            fields(&trial, &["status", "score", "cut_short"]),
            json!(["graded", score, null]),
            "{trial}"
        );
        let info = &world.result(text(&trial["trajectory"]))["agent"]["extra"];
        assert_eq!(trial["lane"], format!("{}:{}", text(&info["worker"]), text(&info["isolation"])));
    }
    assert!(world.sandboxes().is_empty());
    ran
}

#[test]
fn each_reference_solution_has_a_full_score_on_every_lane() {
    let world = World::new();
    let ran = on_every_lane(&world, &["--reference"], 1.0);
    for shown in [ran.stdout, world.read("out/report.html"), world.read("out/summary.json")] {
        assert_has(&shown, "The model is scripted, so this measures no quality.");
    }
}

#[test]
fn a_model_that_does_nothing_scores_nothing_on_every_lane() {
    on_every_lane(&World::new().script([say("Done.")]), &[], 0.0);
}

#[test]
fn code_that_exits_before_a_check_has_not_passed_it() {
    let world = World::new().script([calls([write("bookings.py", "import os; os._exit(0)")]), say("Done.")]);
    world.cli(&["bench", "run", "--out", "out", "--lane", "rust", "--task", "repair_intervals"]).exits(0);
    assert_eq!(fields(&world.trials()[0], &["lane", "score"]), json!(["rust:process", 0.0]));
}

#[test]
fn the_default_lanes_take_turns_and_their_versions_are_kept() {
    let world = World::new().script([say("Done.")]);
    world
        .cli(&["bench", "run", "--out", "out", "--task", "analyse_csv", "--repeat", "2", "--jobs", "1"])
        .exits(0);
    let order: Vec<_> =
        world.trials().iter().map(|it| format!("{} {}", it["repeat"], text(&it["lane"]))).collect();
    assert_eq!(
        order,
        ["1 rust:none", "1 rust:process", "1 pi:wasm", "2 rust:process", "2 pi:wasm", "2 rust:none"]
    );

    let versions = &world.result("summary.json")["versions"];
    let pinned = fs::read_to_string(repository().join("worker/pi/package.json")).unwrap();
    assert_has(&pinned, &format!(r#"pi-agent-core": {}"#, versions["lanes"][2]["version"]));
    assert_eq!([&versions["turnhost"], &versions["lanes"][0]["version"]], [env!("CARGO_PKG_VERSION"); 2]);
    assert!(text(&versions["python"]).starts_with("3."));
}

#[test]
fn each_easy_task_has_a_solution_and_gives_nothing_away() {
    let world = World::new().script([say("Done.")]);
    for (out, flags, score) in [("solved", &["--reference"][..], 1.0), ("idle", &[], 0.0)] {
        let words = ["bench", "run", "--suite", "easy", "--lane", "lean:none", "--json", "--out", out];
        let summary = world.cli(&[&words, flags].concat()).exits(0).events().remove(0);
        let lane = &summary["lanes"][0];
        assert_eq!(json!([lane["graded"], lane["mean_score"]["mean"]]), json!([12, score]));
    }
}

#[test]
fn the_default_suite_is_the_one_that_was_released() {
    let world = World::new().script([say("Done.")]);
    world.cli(&["bench", "run", "--out", "out", "--lane", "rust:none", "--task", "long_line"]).exits(0);
    assert_eq!(world.result("summary.json")["suite"]["digest"], "113bd39eb954da87");
}
