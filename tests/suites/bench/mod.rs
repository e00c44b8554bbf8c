//! `bench run` and `bench compare`, on suites that the tests write and on the built-in one.

mod built_in;
mod comparing;
mod going_on;
mod grading;
mod harbor_format;
mod lanes;
mod report;
mod tasks;

use std::{fs, path::PathBuf};

use serde_json::{Value, json};

use crate::support::*;

/// A grader's body that gives a full score if the agent has made the file `done`.
const MADE_DONE: &str = "return {'done': os.path.exists(workspace + '/done')}";

/// A task with these lines of front matter, whose grader has this body.
fn task(front_matter: &str, grader: &str) -> String {
    let body = grader.replace('\n', "\n    ");
    format!(
        "---\nname: A task\n{front_matter}\n---\n\n## Prompt\n\nDo the task.\nDo it well.\n\n\
         ## Expected Behavior\n\nIt is done.\n\n## Automated Checks\n\n\
         ```python\nimport os\n## Prompt\ndef grade(transcript, workspace):\n    {body}\n```\n\n\
         ## LLM Judge Rubric\n\nPrize brevity.\n"
    )
}

fn makes_done() -> [Value; 2] {
    [calls([write("done", "")]), say("Done.")]
}

impl World {
    pub(super) fn suite_file(self, path: &str, content: impl AsRef<[u8]>) -> Self {
        let path = self.path("suite").join(path);
        fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(path, content)).unwrap();
        self
    }

    /// Adds a task whose id is its file's name.
    pub(super) fn task(self, id: &str, front_matter: &str, grader: &str) -> Self {
        self.suite_file(&format!("tasks/{id}.md"), task(front_matter, grader))
    }

    /// Adds a task of Harbor's, with this `task.toml` and this verifier.
    pub(super) fn harbor_task(self, id: &str, config: &str, verifier: &str) -> Self {
        self.suite_file(&format!("{id}/task.toml"), config)
            .suite_file(&format!("{id}/instruction.md"), "Do the task.")
            .suite_file(&format!("{id}/tests/test.sh"), verifier)
    }

    /// Makes the tasks in `tests/harbor` the world's suite.
    pub(super) fn with_harbor_tasks(self) -> Self {
        let mut copy = self.program("cp");
        copy.arg("-R").arg(repository().join("tests/harbor/tasks")).arg(self.path("suite"));
        Live::start(copy).finish().exits(0);
        self
    }

    /// Starts the world's suite on one cheap lane, with its results in `out` of the workspace.
    pub(super) fn start_bench(&self, flags: &[&str]) -> Live {
        let usual = ["bench", "run", "../suite", "--out", "out", "--lane", "rust:none"];
        Live::start(self.command(&[&usual, flags].concat()))
    }

    pub(super) fn bench(&self, flags: &[&str]) -> Ran {
        self.start_bench(flags).finish()
    }

    /// In the order that they finished.
    pub(super) fn trials(&self) -> Vec<Value> {
        json_lines(&self.read("out/trials.jsonl"))
    }

    #[track_caller]
    pub(super) fn trial(&self, task: &str) -> Value {
        self.trials().into_iter().find(|trial| trial["task"] == task).expect(task)
    }

    /// Asserts that a task's trial is an error, with no score and with `words` in its message.
    #[track_caller]
    pub(super) fn has_error(&self, task: &str, words: &str) {
        let trial = self.trial(task);
        assert_eq!(fields(&trial, &["status", "score"]), json!(["error", null]), "{trial}");
        assert_has(text(&trial["error"]["message"]), words);
    }

    pub(super) fn result(&self, path: &str) -> Value {
        serde_json::from_str(&self.read(&format!("out/{path}"))).unwrap()
    }
}

pub(super) fn fields(object: &Value, names: &[&str]) -> Value {
    names.iter().map(|name| object.get(name).cloned().expect(name)).collect()
}
