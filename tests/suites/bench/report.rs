//! `report.html` in a real browser.

use super::*;

/// Markup that would show itself in the page's title or its elements, were it obeyed.
const MARKUP: &str =
    r#""'></pre></title></style><script>document.title='obeyed'</script><img src=x onerror=alert(1)>"#;

#[test]
#[ignore = "needs TEST_CHROMIUM and TEST_BROWSER_MODULES, which tests/run sets"]
fn markup_from_a_suite_or_a_transcript_stays_text() {
    let from = |source: &str| format!("{source}:{MARKUP}");
    let mut step = calls([write("page", &from("argument")), call(&from("tool"), json!({}))]);
    (step["text"], step["reasoning"]) = (from("reply").into(), from("reasoning").into());
    let world = World::new().script([step, calls([shell("sed s/argument/result/ page")]), say("Done.")]);
    let front_matter = format!("id: {:?}\nsessions: [{{prompt: {:?}}}]", from("id"), from("prompt"));
    let world = world.task("a", &front_matter, &format!("return {{{:?}: 1}}", from("criterion")));
    let world =
        world.task("b", &format!("workspace_files: [{{source: {:?}, dest: a}}]", from("error")), MADE_DONE);
    world.bench(&["--lane", "rust:process"]).exits(0);

    let mut node = world.program("node");
    node.arg(repository().join("tests/browser/report.mjs")).arg(world.workspace().join("out/report.html"));
    let page = Live::start(node).finish().exits(0).events().remove(0);
    assert_eq!(fields(&page, &["foreignElements", "requests"]), json!([0, 1]));
    assert!(text(&page["title"]).ends_with("turnhost bench"));
    for source in ["prompt", "reply", "reasoning", "argument", "tool", "result", "criterion"] {
        assert!(!text(&page["textAtFirst"]).contains(&from(source)), "{source}");
        assert_has(text(&page["textOnceOpened"]), &from(source));
    }
    for words in [&from("id"), &from("error"), "measures no quality", "Pass rate", "Paired differences"] {
        assert_has(text(&page["textAtFirst"]), words);
    }
    assert_ne!(page["backgrounds"]["light"], page["backgrounds"]["dark"]);
}
