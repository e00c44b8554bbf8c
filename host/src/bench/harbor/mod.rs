//! A task in the format of Harbor 0.26: a folder with an instruction, an environment, tests and a solution.

mod compose;
mod config;
mod container;
#[cfg(test)]
pub(super) mod fuzz;
mod healthcheck;
mod image;
mod reward;

use std::{
    path::{Path, PathBuf},
    time::Duration,
};

use serde::Serialize;
use serde_json::json;

use self::{
    compose::Compose,
    config::{Config, Variables},
    healthcheck::Healthcheck,
    image::ImageSource,
};
pub(super) use self::{container::Container, image::Images};
use super::{
    files::{self, FileContent, Files},
    task::{BrokenTask, TIMEOUT_MAX, Task, TaskTurn, time_limit},
};

pub(super) const CONFIG: &str = "task.toml";
const INSTRUCTION: &str = "instruction.md";
const IGNORE_FILE: &str = ".harborignore";
const TEST: &str = "tests/test.sh";
const SOLVE: &str = "solution/solve.sh";

/// What such a task has beyond its instruction.
#[derive(Serialize)]
pub(super) struct HarborTask {
    image: ImageSource,
    workdir: Option<PathBuf>,
    /// For everything in the container.
    env: Variables,
    /// For the entry point and the health check.
    hosts: Vec<String>,
    healthcheck: Option<Healthcheck>,
    agent: Phase,
    verifier: Phase,
    verifier_timeout: Duration,
    verifier_env: Variables,
    tests: Files,
    /// It does not affect a model's score.
    #[serde(skip)]
    solution: Files,
    #[serde(skip)]
    solution_env: Variables,
}

/// The agent's time in the container, or the verifier's.
#[derive(Serialize)]
struct Phase {
    /// Without one, it is the image's.
    user: Option<String>,
    hosts: Vec<String>,
}

pub(super) fn is_task(folder: &Path) -> bool {
    [CONFIG, INSTRUCTION].iter().any(|name| folder.join(name).is_file())
}

/// Reads the task in `folder`, whose name is its id.
pub(super) fn read(folder: &Path, id: &str) -> Result<Task, BrokenTask> {
    let real = folder.canonicalize().map_err(|error| error.to_string());
    real.and_then(|folder| assemble(&folder, id))
        .map_err(|problem| BrokenTask { id: id.to_owned(), problem: format!("{id}: {problem}") })
}

fn assemble(folder: &Path, id: &str) -> Result<Task, String> {
    let config = Config::parse(&read_text(folder, CONFIG)?).map_err(|cause| format!("{CONFIG}: {cause}"))?;
    let warnings = config.check()?;
    let compose = Compose::read(folder)?;
    let prompt = without_canary(&read_text(folder, INSTRUCTION)?).to_owned();
    if prompt.trim().is_empty() {
        return Err(format!("{INSTRUCTION} is empty; write the task there"));
    }
    let [hosts, agent_hosts, verifier_hosts] =
        if compose.is_offline { Default::default() } else { config.hosts()? };
    let Config { task, metadata, agent, verifier, environment, solution, .. } = config;
    if environment.workdir.as_ref().is_some_and(|workdir| workdir.is_relative()) {
        return Err("environment.workdir is not an absolute path; give one".into());
    }
    let harbor = HarborTask {
        image: ImageSource::of(folder, &environment, &compose)?,
        workdir: environment.workdir,
        env: environment.env,
        hosts,
        healthcheck: environment.healthcheck.map(Healthcheck::check).transpose()?,
        agent: Phase { user: agent.user.map(String::from), hosts: agent_hosts },
        verifier: Phase { user: verifier.user.map(String::from), hosts: verifier_hosts },
        verifier_timeout: time_limit("verifier.timeout_sec", verifier.timeout_sec.unwrap_or(600.0))?,
        verifier_env: verifier.env,
        tests: with_script(folder, TEST)?,
        solution: if folder.join(SOLVE).exists() { with_script(folder, SOLVE)? } else { Files::new() },
        solution_env: solution.env,
    };
    let timeout = agent.timeout_sec.map(|seconds| time_limit("agent.timeout_sec", seconds)).transpose()?;
    let solve = json!({ "command": format!("/{SOLVE}"), "timeout": TIMEOUT_MAX.as_secs() });
    let reference = format!(
        "{}\n{}\n",
        json!({ "calls": [{ "tool": "shell", "arguments": solve }] }),
        json!({ "text": "Done." })
    );
    let text = |table: &toml::Table, key| table.get(key).and_then(toml::Value::as_str).map(str::to_owned);
    Ok(Task {
        id: id.to_owned(),
        name: text(&task, "name").unwrap_or_else(|| id.to_owned()),
        category: text(&metadata, "category").unwrap_or_default(),
        timeout: timeout.unwrap_or(TIMEOUT_MAX),
        sessions: vec![TaskTurn { prompt, new_session: false }],
        reference: Vec::from_iter((!harbor.solution.is_empty()).then_some(reference)),
        warnings,
        harbor: Some(harbor),
        ..Task::default()
    })
}

fn read_text(folder: &Path, name: &str) -> Result<String, String> {
    files::read_text(&files::inside(&folder.join(name), folder)?).map_err(|cause| format!("{name}: {cause}"))
}

/// The folder that has `script`, as it lies at the container's root. Its shell scripts get Unix line endings.
fn with_script(task: &Path, script: &str) -> Result<Files, String> {
    let name = Path::new(script).parent().unwrap_or(Path::new(""));
    let text = read_text(task, script)?;
    let mut files = files::list(&task.join(name), name, task, Some(IGNORE_FILE))?;
    files.retain(|(path, _)| path != Path::new(script));
    for (_, content) in files.iter_mut().filter(|(path, _)| path.extension().is_some_and(|it| it == "sh")) {
        if let FileContent::Asset { path, .. } = content
            && let Ok(text) = files::read_text(path)
        {
            *content = FileContent::Script(text);
        }
    }
    files.push((script.into(), FileContent::Script(text)));
    Ok(files)
}

/// Benchmarks begin a file with comments that keep it out of training data. The agent is not shown those.
fn without_canary(mut text: &str) -> &str {
    let is_canary = |line: &str| {
        let is_comment = line.starts_with('#') || line.starts_with("<!--") && line.ends_with("-->");
        is_comment && line.to_lowercase().contains("canary")
    };
    for is_skipped in [&is_canary as &dyn Fn(&str) -> bool, &str::is_empty] {
        while let Some((_, rest)) = text.split_once('\n').filter(|(line, _)| is_skipped(line.trim())) {
            text = rest;
        }
    }
    text
}
