//! Compares loops fairly: the same tasks, model, tools, prompts and token counting on each lane.

mod attempt;
mod compare;
mod grader;
mod judge;
mod markdown;
mod plan;
mod report;
mod results;
mod rig;
mod setup;
mod spending;
mod stats;
mod suite;
mod summary;
mod task;
mod trajectory;
mod trial;
pub mod unit;

use std::{borrow::Cow, collections::HashSet, path::PathBuf, time::Duration};

use futures_util::StreamExt;
use tokio_util::sync::CancellationToken;
use turnhost::{Error, ErrorCode, Host};

use self::{
    attempt::Attempt,
    grader::Python,
    plan::Slot,
    results::Results,
    rig::Rig,
    spending::{Spending, Spent},
    suite::{Entry, Suite},
    summary::Head,
};
pub use self::{
    compare::{Comparison, compare},
    results::REPORT,
    spending::Cap,
    stats::Estimate,
    summary::{Pair, Summary, Verdict},
    trial::{Status, Trial},
};

pub struct Options {
    /// Without one, the suite is the built-in one.
    pub suite: Option<PathBuf>,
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
    pub grader_timeout: Duration,
    /// Whether the trials' sandboxes stay.
    pub keep: bool,
}

pub enum Progress<'a> {
    /// Of `total` trials, `done` stand from earlier invocations.
    Planned {
        done: usize,
        total: usize,
    },
    Finished(&'a Trial),
}

pub struct Finished {
    pub summary: Summary,
    /// Why the cap left trials to run, if it did.
    pub capped: Option<String>,
}

/// Runs the trials that `options.out` does not have yet, until they are done or `stop` fires.
pub async fn run(
    host: &Host,
    options: &Options,
    stop: &CancellationToken,
    mut on_progress: impl FnMut(Progress<'_>),
) -> Result<Finished, Error> {
    let suite = options.suite.as_deref().map_or_else(|| Ok(Suite::built_in()), Suite::load)?;
    let tasks = suite.select(&options.tasks)?;
    let mut setup = plan::prepare(host, options, &suite).await?;
    let lanes = setup.versions.lanes.clone();
    let mut slots = plan::interleave(&tasks, &lanes, options.repeat);

    let results = Results::open(&options.out)?;
    let (spent, earlier) = match results.earlier()? {
        Some((head, trials)) => {
            plan::go_on(&mut setup, head.setup, &trials).map(|()| (head.spent, trials))?
        }
        None => (Spent::default(), Vec::new()),
    };
    let rig = Rig {
        host,
        results: &results,
        spending: Spending::new(options.cap, spent),
        stop: stop.child_token(),
    };
    rig.clear_leftovers().await?;
    let python = try_sandbox(&rig, &suite, &tasks).await?;
    setup.versions.python = python.as_ref().map(|python| python.version.clone()).or(setup.versions.python);

    let (total, mut trials) = (slots.len(), carry_over(earlier, &slots, &setup, &results));
    let done: HashSet<_> = trials.iter().map(plan::key).collect();
    slots.retain(|slot| !done.contains(&slot.key()));
    let mut remaining = slots.len();
    let summarise = |trials: &[Trial], remaining| {
        let summary =
            Summary::new(Head { setup: setup.clone(), spent: rig.spending.spent(), remaining }, trials);
        results.keep_summary(&summary).map(|()| summary)
    };
    summarise(&trials, remaining).and_then(|_| results.rewrite(&trials))?;
    on_progress(Progress::Planned { done: total - remaining, total });

    let attempts = slots.iter().map(|&Slot { entry, lane, repeat }| {
        let (task, lane, task_digest) = (entry.id().to_owned(), lane.to_owned(), entry.digest());
        let trial = Trial { task, lane, repeat, task_digest, ..Trial::default() };
        Attempt { rig: &rig, options, python: python.as_ref(), trial }.run(entry)
    });
    let (mut attempts, mut kept) =
        (futures_util::stream::iter(attempts).buffer_unordered(options.jobs), Ok(()));
    while let Some(attempt) = attempts.next().await {
        let Some(trial) = attempt.filter(|_| kept.is_ok()) else { continue };
        remaining -= 1;
        let appended = results.append(&trial).inspect(|()| on_progress(Progress::Finished(&trial)));
        trials.push(trial);
        // Results that cannot be kept are not worth paying for. The other trials still end in order.
        kept = appended
            .and_then(|()| summarise(&trials, remaining).map(drop))
            .inspect_err(|_| rig.stop.cancel());
    }
    let summary = kept.and_then(|()| summarise(&trials, remaining))?;
    results.keep_report(&report::render(&summary, &trials, &results))?;
    Ok(Finished { summary, capped: rig.spending.exhausted().filter(|_| remaining > 0) })
}

/// Proves that a sandbox works and hides the suite, and finds its Python if a grader needs that.
async fn try_sandbox(rig: &Rig<'_>, suite: &Suite, tasks: &[&Entry]) -> Result<Option<Python>, Error> {
    let has_grader = tasks.iter().any(|entry| entry.task.as_ref().is_ok_and(|task| task.grader.is_some()));
    let tried = rig.in_sandbox(None, false, async |room| {
        if let Some(file) = &suite.sample {
            grader::check_out_of_reach(rig.host, room.id, file).await?;
        }
        if has_grader { Python::find(rig.host, room.id).await.map(Some) } else { Ok(None) }
    });
    tried.await
}

/// The earlier trials that stand. An error gives way to another try, and goes with its task or lane.
fn carry_over(
    mut earlier: Vec<Trial>,
    slots: &[Slot<'_>],
    setup: &setup::Setup,
    results: &Results,
) -> Vec<Trial> {
    let planned: HashSet<_> = slots.iter().map(Slot::key).collect();
    let is_void = |trial: &mut Trial| {
        let is_listed = setup.suite.tasks.iter().any(|task| task.id == trial.task)
            && setup.versions.lanes.iter().any(|lane| lane.lane == trial.lane);
        trial.status == Status::Error && (planned.contains(&plan::key(trial)) || !is_listed)
    };
    earlier.extract_if(.., is_void).for_each(|trial| results.discard_trajectory(&trial));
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
