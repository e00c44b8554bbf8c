//! Fuzzes task files, and what judges and verifiers say of a trial.

use std::path::{Component, Path};

use super::{harbor, judge::Judgement, task::Task};
use crate::fuzz::{Parser, check_one_of, fuzz, seeds_of};

#[test]
fn fuzz_tasks() {
    const PARSERS: &[Parser] = &[PINCHBENCH_TASKS, JUDGEMENTS, harbor::fuzz::TASKS, harbor::fuzz::REWARDS];
    fuzz(seeds_of(PARSERS), |bytes| check_one_of(PARSERS, bytes));
}

const PINCHBENCH_TASKS: Parser = Parser {
    seeds: &[
        include_bytes!("tasks/easy/copy_file.md"),
        include_bytes!("tasks/easy/recall_word.md"),
        b"---\ngrading_type: hybrid\ngrading_weights: {automated: 1}\nworkspace_files: [{path: ../b, content: a}]\n---\n\
          ## Prompt\nGo\n## Grading Criteria\n- a\n## Automated Checks\n```py\npass\n```\n",
    ],
    check: pinchbench_tasks,
};

/// A task's files lie inside the workspace.
fn pinchbench_tasks(bytes: &[u8]) {
    if let Ok(task) = Task::parse("own", &String::from_utf8_lossy(bytes), Path::new("/nonexistent")) {
        let mut parts = task.files.iter().flat_map(|(path, _)| path.components());
        assert!(parts.all(|part| matches!(part, Component::Normal(_) | Component::CurDir)));
    }
}

const JUDGEMENTS: Parser = Parser {
    seeds: &[br#"So {it} goes: {"scores": {"a": {"score": 1}, "b": 0.5}, "notes": "}"} {"total": 1e-1}"#],
    check: judgements,
};

fn judgements(bytes: &[u8]) {
    if let Some(Judgement { total, criteria, .. }) = Judgement::find(&String::from_utf8_lossy(bytes)) {
        assert!(criteria.into_values().chain([total]).all(|score| (0.0..=1.0).contains(&score)));
    }
}
