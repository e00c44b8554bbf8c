//! The figures for each lane and each pair of lanes: `summary.json`.

use serde::{Deserialize, Serialize};

use super::{
    setup::BenchSetup,
    spending::Spent,
    stats::{Estimate, Measure, by_task},
    trial::{ROUNDING, Status, Trial},
};

const SCORE: Measure = |trial| trial.score;
const COST: Measure = |trial| trial.usage.cost_usd;
/// A trial of an older version has no start-up time, and its `host_ms` includes that. It is left out.
const HOST_MS: Measure = |trial| Some(trial.timing.startup_ms.and(trial.timing.host_ms)? as f64);
const STARTUP_MS: Measure = |trial| Some(trial.timing.startup_ms? as f64);
/// Of two equal loops, one wins five tasks out of five more often than one time in twenty.
const DIFFERING_TASKS_MIN: usize = 6;

/// The part of a summary that cannot be recomputed from its trials.
#[derive(Clone, Deserialize, Serialize)]
pub struct SummaryHead {
    #[serde(flatten)]
    pub setup: BenchSetup,
    pub spent: Spent,
    /// How many of the trials that were last asked for have yet to run.
    pub remaining: usize,
}

#[derive(Serialize)]
pub struct Summary {
    pub notice: Option<String>,
    #[serde(flatten)]
    pub head: SummaryHead,
    pub lanes: Vec<LaneSummary>,
    pub pairs: Vec<Pair>,
}

/// Each estimate is for one trial. Errors count in none of them.
#[derive(Serialize)]
pub struct LaneSummary {
    pub lane: String,
    pub graded: usize,
    pub ungraded: usize,
    pub errors: usize,
    pub pass_rate: Option<Estimate>,
    pub mean_score: Option<Estimate>,
    pub tokens: Option<Estimate>,
    pub cost_usd: Option<Estimate>,
    pub wall_ms: Option<Estimate>,
    pub host_ms: Option<Estimate>,
    pub startup_ms: Option<Estimate>,
}

/// Each estimate is of `lane` minus `baseline`, over the tasks that both have a figure for.
#[derive(Serialize)]
pub struct Pair {
    pub baseline: String,
    pub lane: String,
    pub verdict: Verdict,
    pub score: Option<Estimate>,
    pub tokens: Option<Estimate>,
    pub cost_usd: Option<Estimate>,
    pub host_ms: Option<Estimate>,
    pub startup_ms: Option<Estimate>,
    pub tasks: Vec<TaskScores>,
}

#[derive(Serialize)]
pub struct TaskScores {
    pub task: String,
    pub baseline: f64,
    pub score: f64,
}

/// What a difference in scores shows.
#[derive(Clone, Copy, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Verdict {
    /// Its whole interval is above zero.
    Improvement,
    /// Its whole interval is below zero.
    Regression,
    NoClearDifference,
    /// More than the loop differs, or no task was graded in both.
    NotComparable,
}

impl Summary {
    pub(super) fn new(head: SummaryHead, trials: &[Trial]) -> Self {
        let names = head.setup.versions.lanes.iter().map(|lane| lane.lane.as_str());
        let samples: Vec<_> = names.map(|lane| Sample::of(lane, trials)).collect();
        let pairs = (samples.iter().enumerate()).flat_map(|(index, baseline)| {
            samples[index + 1..].iter().map(|other| Pair::new(baseline, other))
        });
        let pairs = pairs.collect();
        Self {
            notice: head.setup.notice(),
            lanes: samples.iter().map(LaneSummary::new).collect(),
            pairs,
            head,
        }
    }
}

/// One lane's trials, with the errors set apart.
pub(super) struct Sample<'a> {
    lane: &'a str,
    valid: Vec<&'a Trial>,
    errors: usize,
}

impl<'a> Sample<'a> {
    pub(super) fn of(lane: &'a str, trials: &'a [Trial]) -> Self {
        let own = trials.iter().filter(|trial| trial.lane == lane);
        let (errors, valid): (Vec<_>, _) = own.partition(|trial| trial.status == Status::Error);
        Self { lane, valid, errors: errors.len() }
    }
}

impl LaneSummary {
    fn new(sample: &Sample<'_>) -> Self {
        let values = |measure| by_task(&sample.valid, measure).into_values().collect::<Vec<_>>();
        let amount = |measure| Estimate::of(&values(measure), 0.0);
        let count = |status| sample.valid.iter().filter(|trial| trial.status == status).count();
        Self {
            lane: sample.lane.to_owned(),
            graded: count(Status::Graded),
            ungraded: count(Status::Ungraded),
            errors: sample.errors,
            pass_rate: Estimate::of_rates(&values(Trial::passed)),
            mean_score: Estimate::of_scores(&values(SCORE), [0.0, 1.0]),
            tokens: amount(Trial::tokens),
            cost_usd: amount(COST),
            wall_ms: amount(|trial| Some(trial.wall_ms? as f64)),
            host_ms: amount(HOST_MS),
            startup_ms: amount(STARTUP_MS),
        }
    }
}

impl Pair {
    pub(super) fn new(baseline: &Sample<'_>, other: &Sample<'_>) -> Self {
        let paired = |measure| -> Vec<_> {
            let theirs = by_task(&other.valid, measure);
            let ours = by_task(&baseline.valid, measure).into_iter();
            ours.filter_map(|(task, before)| Some((task, before, *theirs.get(task)?))).collect()
        };
        let differences =
            |measure| paired(measure).iter().map(|(_, before, after)| after - before).collect::<Vec<_>>();
        let difference = |measure| Estimate::of(&differences(measure), f64::NEG_INFINITY);
        let scores = differences(SCORE);
        let differing = scores.iter().filter(|difference| difference.abs() > ROUNDING).count();
        // Enough tasks show how large a difference gets. Padding with whole points would hide an even, small drop.
        let largest = scores.iter().map(|difference| difference.abs()).fold(0.0, f64::max);
        let reach = if differing < DIFFERING_TASKS_MIN { 1.0 } else { largest };
        let score = Estimate::padded(&scores, [-reach, reach], [-1.0, 1.0]);
        let task =
            |(task, baseline, score): (&str, _, _)| TaskScores { task: task.to_owned(), baseline, score };
        Self {
            baseline: baseline.lane.to_owned(),
            lane: other.lane.to_owned(),
            verdict: match score.map(|score| score.interval) {
                None => Verdict::NotComparable,
                Some(_) if differing < DIFFERING_TASKS_MIN => Verdict::NoClearDifference,
                Some(Some([low, _])) if low > ROUNDING => Verdict::Improvement,
                Some(Some([_, high])) if high < -ROUNDING => Verdict::Regression,
                Some(_) => Verdict::NoClearDifference,
            },
            score,
            tokens: difference(Trial::tokens),
            cost_usd: difference(COST),
            host_ms: difference(HOST_MS),
            startup_ms: difference(STARTUP_MS),
            tasks: paired(SCORE).into_iter().map(task).collect(),
        }
    }
}
