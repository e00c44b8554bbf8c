//! `bench compare`.

use super::*;

const TASKS: [&str; 6] = ["a", "b", "c", "d", "e", "f"];

/// Runs the suite into `out`, with a model of one name that solves these tasks.
fn solving(world: World, out: &str, solved: &str) -> World {
    let world = world.script([calls([shell(&format!("touch done{{,{solved}}}"))]), say("Done.")]);
    world.bench(&["--out", out]).exits(0);
    world
}

fn compare(world: &World, before: &str, after: &str, code: i32) -> Value {
    world.cli(&["bench", "compare", "--json", before, after]).exits(code).events().remove(0)
}

#[test]
fn only_a_clear_drop_with_the_same_model_and_suite_is_a_regression() {
    let mut world = TASKS.iter().fold(World::new(), |world, id| {
        world.task(id, "", &MADE_DONE.replace("/done", &format!("/done{id}")))
    });
    for (out, solved) in [("all", "a,b,c,d,e,f"), ("most", "a,b,c,e,f"), ("none", "")] {
        world = solving(world, out, solved);
    }
    assert_eq!(compare(&world, "all", "none", 1)["pairs"][0]["verdict"], "regression");
    assert_eq!(compare(&world, "none", "all", 0)["pairs"][0]["verdict"], "improvement");
    // Five tasks out of five can fall one way by chance.
    assert_eq!(compare(&world, "most", "none", 0)["pairs"][0]["verdict"], "no_clear_difference");
    let pair = &compare(&world, "all", "most", 0)["pairs"][0];
    assert_eq!(pair["verdict"], "no_clear_difference");
    assert_eq!(pair["tasks"][3], json!({ "task": "d", "baseline": 1.0, "score": 0.0 }));
    let shown = world.cli(&["bench", "compare", "all", "most"]).exits(0).stdout;
    ["−0.17 (−0.66 to +0.41)", "measures no quality"].iter().for_each(|words| assert_has(&shown, words));

    world.bench(&["--out", "other_model", "--model", "script/demo"]).exits(0);
    let world = solving(world.task("g", "", MADE_DONE), "other_suite", "");
    for (out, obstacle) in [("other_model", "the model differs"), ("other_suite", "the suite differs")] {
        assert_eq!(compare(&world, "all", out, 2)["pairs"][0]["verdict"], "not_comparable");
        let shown = world.cli(&["bench", "compare", "all", out]).exits(2).stdout;
        assert!(shown.contains(obstacle) && !shown.contains("regression"), "{shown}");
    }
    world.cli(&["bench", "compare", "all", "nowhere"]).refused(&["nowhere/summary.json"]);
}

#[test]
fn an_even_drop_in_partial_scores_is_a_regression() {
    let grader = "import os; return {'all': 1 if os.path.exists(workspace + '/donea') else 0.75}";
    let world = TASKS.iter().fold(World::new(), |world, id| world.task(id, "", grader));
    let world = solving(solving(world, "before", "a"), "after", "");
    assert_eq!(compare(&world, "before", "after", 1)["pairs"][0]["verdict"], "regression");
}

#[test]
fn two_tasks_bear_no_verdict_and_only_a_full_score_looks_like_one() {
    let nearly = "return {'nearly': 0.997 * os.path.exists(workspace + '/doneyes')}";
    let world = World::new().task("a", "", nearly).task("b", "", nearly);
    let world = solving(solving(world, "none", ""), "out", "yes");
    let shown = world.cli(&["bench", "compare", "none", "out"]).exits(0).stdout;
    ["+0.99 (−1.00 to +1.00)", "no clear difference"].iter().for_each(|words| assert_has(&shown, words));
    assert_has(&world.bench(&[]).exits(0).stdout, "0% (0% to 66%)  0.99 (0.00 to 1.00)");
    assert_has(&world.read("out/report.html"), r#"<span class="badge part">0.99"#);
}
