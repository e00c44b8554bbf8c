//! Compares loops fairly: the same tasks, model, tools, prompts and token counting on each lane.

mod attempt;
mod compare;
mod files;
#[cfg(test)]
mod fuzz;
mod grader;
mod harbor;
mod harness;
mod judge;
mod lanes;
mod markdown;
mod plan;
mod report;
mod results;
mod script;
mod setup;
mod spending;
mod stats;
mod suite;
mod summary;
mod task;
mod trajectory;
mod trial;
pub mod unit;

use std::{
    borrow::Cow,
    collections::{BTreeMap, HashSet},
    path::PathBuf,
    time::Duration,
};

use futures_util::StreamExt;
use tokio_util::sync::CancellationToken;
use turnhost::{Error, ErrorCode, Host, NewSandbox};

use self::{
    attempt::TrialRunner,
    grader::Python,
    harbor::Images,
    harness::{Harness, LOCAL},
    plan::PlannedTrial,
    results::{Results, TRIALS},
    spending::Spending,
    suite::{Suite, SuiteEntry},
    summary::SummaryHead,
};
pub use self::{
    compare::{Comparison, compare},
    results::REPORT,
    spending::Cap,
    stats::Estimate,
    suite::BuiltIn,
    summary::{Pair, Summary, Verdict},
    trial::{Status, Trial},
};

pub struct Options {
    /// Without one, the suite is `built_in`.
    pub suite: Option<PathBuf>,
    pub built_in: BuiltIn,
    pub out: PathBuf,
    pub lanes: Vec<String>,
    pub tasks: Vec<String>,
    pub repeat: u32,
    pub jobs: usize,
    pub judge: Option<String>,
    /// Whether each task's own solution is played, in place of a model.
    pub reference: bool,
    pub cap: Cap,
    pub max_steps: Option<u32>,
    /// What the tasks' own time limits are multiplied by.
    pub timeout_multiplier: f64,
    pub grader_timeout: Duration,
    /// The user's variables that tasks may ask for.
    pub passed_env: BTreeMap<String, String>,
    /// Whether to keep the trials' sandboxes.
    pub keep: bool,
}

pub enum Progress<'a> {
    /// Of `total` trials, `done` are kept from earlier invocations.
    Planned {
        done: usize,
        total: usize,
    },
    Finished(&'a Trial),
}

pub struct Finished {
    pub summary: Summary,
    /// Why the spending cap stopped the benchmark early, if it did.
    pub capped: Option<String>,
    /// The tasks whose reference solution was played, and did not pass their checks.
    pub failed_references: Vec<String>,
}

/// Runs the trials that `options.out` does not have yet, until they are done or `stop` fires.
pub async fn run(
    host: &Host,
    options: &Options,
    stop: &CancellationToken,
    mut on_progress: impl FnMut(Progress<'_>),
) -> Result<Finished, Error> {
    let suite =
        options.suite.as_deref().map_or_else(|| Ok(Suite::built_in(options.built_in)), Suite::load)?;
    let tasks = suite.select(&options.tasks)?;
    for task in tasks.iter().filter_map(|entry| entry.task.as_ref().ok()) {
        task.warnings.iter().for_each(|warning| tracing::warn!("the task {:.80?}: {warning}", task.id));
    }
    let mut setup = plan::prepare(host, options, &suite).await?;
    let lanes = setup.versions.lanes.clone();
    let mut planned = plan::interleave(&tasks, &lanes, options.repeat);

    let results = Results::open(&options.out)?;
    let (spent, earlier) = match results.earlier()? {
        Some((head, trials)) => {
            plan::continue_from(&mut setup, head.setup, &trials)?;
            (Some(head.spent), trials)
        }
        None => (None, Vec::new()),
    };
    let harness = Harness {
        host,
        results: &results,
        spending: Spending::open(&results, options.cap, spent)?,
        images: Images::default(),
        signal: stop,
        stop: stop.child_token(),
    };
    harness.clear_leftovers().await?;
    let python = check_sandbox(&harness, &suite, &tasks).await?;
    setup.versions.python = python.as_ref().map(|python| python.version.clone()).or(setup.versions.python);

    let total = planned.len();
    let mut trials = carry_over(earlier, &planned, &setup, &results);
    let done: HashSet<_> = trials.iter().map(plan::key).collect();
    planned.retain(|trial| !done.contains(&trial.key()));
    let mut remaining = planned.len();
    let summarise = |trials: &[Trial], remaining| {
        let summary = Summary::new(
            SummaryHead { setup: setup.clone(), spent: harness.spending.spent(), remaining },
            trials,
        );
        results.save_summary(&summary).map(|()| summary)
    };
    summarise(&trials, remaining)?;
    results.rewrite(TRIALS, &trials)?;
    on_progress(Progress::Planned { done: total - remaining, total });

    let attempts = planned.iter().map(|&PlannedTrial { entry, lane, repeat }| {
        let task = entry.id().to_owned();
        let trial =
            Trial { task, lane: lane.lane.clone(), repeat, task_digest: entry.digest(), ..Trial::default() };
        TrialRunner { harness: &harness, options, python: python.as_ref(), lane, trial }.run(entry)
    });
    let mut attempts = futures_util::stream::iter(attempts).buffer_unordered(options.jobs);
    let mut saved = Ok(());
    while let Some(attempt) = attempts.next().await {
        let Some(trial) = attempt.filter(|_| saved.is_ok()) else { continue };
        remaining -= 1;
        saved = results.append(TRIALS, &trial).and_then(|()| {
            on_progress(Progress::Finished(&trial));
            trials.push(trial);
            summarise(&trials, remaining).map(drop)
        });
        // Stop paying for results that cannot be saved. The loop goes on, so that running trials are cleaned up.
        if saved.is_err() {
            harness.stop.cancel();
        }
    }
    saved?;
    let summary = summarise(&trials, remaining)?;
    results.save_report(&report::render(&summary, &trials, &results))?;
    for task in tasks.iter().map(|entry| entry.id()) {
        let graded = trials.iter().filter(|trial| trial.task == task && trial.status != Status::Error);
        if graded.filter_map(|trial| trial.image.as_ref()).collect::<HashSet<_>>().len() > 1 {
            tracing::warn!("the trials of {task} ran on different images, so they may not be comparable");
        }
    }
    let has_failed = |task: &&str| {
        let is_failure = |trial: &Trial| match trial.automated_score {
            Some(score) => score < 1.0 - trial::ROUNDING,
            None => trial.status == Status::Error && trial.run.is_some(),
        };
        options.reference && trials.iter().filter(|trial| trial.task == *task).any(is_failure)
    };
    let failed_references =
        tasks.iter().map(|entry| entry.id()).filter(has_failed).map(str::to_owned).collect();
    Ok(Finished {
        summary,
        capped: harness.spending.exhausted().filter(|_| remaining > 0),
        failed_references,
    })
}

/// Checks that a local sandbox works and hides the suite, and finds its Python if a grader needs that. It does nothing if
/// all tasks are Harbor's.
async fn check_sandbox(
    harness: &Harness<'_>,
    suite: &Suite,
    tasks: &[&SuiteEntry],
) -> Result<Option<Python>, Error> {
    let has_grader = tasks.iter().any(|entry| entry.task.as_ref().is_ok_and(|task| task.grader.is_some()));
    if tasks.iter().all(|entry| entry.task.as_ref().ok().is_none_or(|task| task.harbor.is_some())) {
        return Ok(None);
    }
    let tried = harness.in_sandbox(NewSandbox::default().driver(LOCAL), false, async |sandbox| {
        // Only a profile that confines commands makes workspaces of its own.
        if !sandbox.owns_workspace {
            let message = "this profile does not sandbox commands, and a suite's graders are untrusted code; \
                pass --profile sandboxed, or a profile that extends it";
            return Err(invalid(message));
        }
        if let Some(file) = &suite.sample {
            grader::check_unreadable(harness.host, sandbox.sandbox, file).await?;
        }
        if has_grader { Python::find(harness.host, sandbox.sandbox).await.map(Some) } else { Ok(None) }
    });
    tried.await
}

/// The earlier trials to keep. An error is dropped if it is to be retried, or if its task or lane is gone.
fn carry_over(
    mut earlier: Vec<Trial>,
    planned: &[PlannedTrial<'_>],
    setup: &setup::BenchSetup,
    results: &Results,
) -> Vec<Trial> {
    let planned: HashSet<_> = planned.iter().map(PlannedTrial::key).collect();
    let is_dropped = |trial: &mut Trial| {
        let is_listed = setup.suite.tasks.iter().any(|task| task.id == trial.task)
            && setup.versions.lanes.iter().any(|lane| lane.lane == trial.lane);
        trial.status == Status::Error && (planned.contains(&plan::key(trial)) || !is_listed)
    };
    earlier.extract_if(.., is_dropped).for_each(|trial| results.discard_files(&trial));
    earlier
}

/// The start and the end of `text`, if it has more than `chars_max` characters.
fn abridge(text: &str, chars_max: usize) -> Cow<'_, str> {
    let left_out = text.chars().count().saturating_sub(chars_max);
    if left_out == 0 {
        return text.into();
    }
    let head: String = text.chars().take(chars_max / 2).collect();
    let tail: String = text.chars().skip(chars_max / 2 + left_out).collect();
    format!("{head}\n[{left_out} characters are left out]\n{tail}").into()
}

fn invalid(message: impl Into<String>) -> Error {
    Error::new(ErrorCode::InvalidInput, message)
}
