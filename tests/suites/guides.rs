//! The commands of the three guides, as a reader would paste them. The models are scripts.

use std::{env, fs, path::Path};

use pulldown_cmark::{CodeBlockKind, Event, Parser, Tag, TagEnd};

use crate::support::*;

/// The sections whose commands build the binary, or need a key.
const NOT_RUN: [&str; 2] = ["Install", "With a real model"];

/// The guide's shell blocks, in order.
fn commands(guide: &str) -> String {
    let page = fs::read_to_string(repository().join(format!("docs/guides/{guide}.md"))).unwrap();
    let (mut script, mut heading, mut within) = (String::new(), String::new(), None);
    for event in Parser::new(&page) {
        match (event, &within) {
            (Event::Start(tag @ (Tag::Heading { .. } | Tag::CodeBlock(_))), _) => within = Some(tag),
            (Event::End(TagEnd::Heading(_) | TagEnd::CodeBlock), _) => within = None,
            (Event::Text(text), Some(Tag::Heading { .. })) => heading = text.to_string(),
            (Event::Text(text), Some(Tag::CodeBlock(CodeBlockKind::Fenced(language))))
                if &**language == "sh" && !NOT_RUN.contains(&&*heading) =>
            {
                script += &text;
            }
            _ => {}
        }
    }
    script
}

fn follow(world: &World, guide: &str) -> Ran {
    let python = env::var("TEST_SDK_PYTHON").expect("tests/run sets TEST_SDK_PYTHON");
    let folders =
        [env!("CARGO_BIN_EXE_turnhost"), &python].map(|program| Path::new(program).parent().unwrap());
    let path = format!("{}:{}:{}", folders[0].display(), folders[1].display(), env::var("PATH").unwrap());
    let mut shell = world.program("bash");
    shell.args(["-euo", "pipefail", "-c", &commands(guide)]).env("PATH", path).env_remove("TURNHOST_WORKER");
    Live::start(shell).finish().exits(0)
}

#[test]
#[ignore = "needs npm and its registry, and TEST_SDK_PYTHON, which tests/run sets"]
fn an_operator_approves_a_run_verifies_it_and_undoes_it() {
    let world = World::new();
    assert_has(&follow(&world, "operate").stdout, "project matches its root");
    assert_eq!(world.as_user("ls -A project"), "");
}

#[test]
#[ignore = "needs npm and its registry, and TEST_SDK_PYTHON, which tests/run sets"]
fn a_program_gets_a_typed_answer_through_its_own_function() {
    assert_has(&follow(&World::new(), "embed").stdout, "looking up kettle\ncompleted can_ship=True\n");
}

#[test]
#[ignore = "needs npm and its registry, and TEST_SDK_PYTHON, which tests/run sets"]
fn a_new_task_passes_on_two_loops() {
    let world = World::new();
    follow(&world, "compare");
    let trials = json_lines(&world.read("check/trials.jsonl"));
    assert_eq!(trials.iter().map(|trial| &trial["score"]).collect::<Vec<_>>(), [1.0; 2]);
    assert_has(&world.read("check/report.html"), "total");
}
