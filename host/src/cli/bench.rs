//! `bench run` and `bench compare`.

use std::{path::PathBuf, time::Duration};

use clap::{Args, Subcommand, value_parser};
use indicatif::{ProgressBar, ProgressStyle};
use turnhost::{Error, Host};

use super::{
    CANCELLED, FAILED, PARKED, REFUSED,
    args::time_limit,
    output::{Console, excerpt, table},
    signals::stop_at_signal,
};
use crate::bench::{
    self, BuiltIn, Cap, Comparison, Estimate, Options, Pair, Progress, Status, Summary, Trial, Verdict,
    unit::{self, signed},
};

const BAR: &str = "{bar:30} {pos}/{len} trials, {elapsed} so far, about {eta} to go";

#[derive(Subcommand)]
pub enum BenchCommand {
    /// Run each task on each lane, going on from what --out has. Exits with 1 if every trial is an error or a reference solution fails, 3 if the cap is spent, and 4 if it is interrupted
    Run(Box<BenchArgs>),
    /// Compare two folders of results. Exits with 1 for a regression, and 2 if they are not comparable
    Compare {
        /// The results to compare with
        #[arg(value_name = "DIR")]
        before: PathBuf,
        /// The results in question
        #[arg(value_name = "DIR")]
        after: PathBuf,
    },
}

#[derive(Args)]
pub struct BenchArgs {
    /// A task of Harbor's, a folder of those, or a PinchBench suite with tasks/ and assets/ [default: a built-in suite]
    #[arg(value_name = "SUITE_DIR")]
    suite: Option<PathBuf>,
    /// A built-in suite
    #[arg(long = "suite", value_name = "NAME", value_enum, default_value_t = BuiltIn::Default, conflicts_with = "suite")]
    built_in: BuiltIn,
    /// Keep the results in this folder
    #[arg(long, value_name = "DIR")]
    out: PathBuf,
    /// Such as pi:wasm, or the path of a manifest [default: rust:none, rust:process and pi:wasm]
    #[arg(long, value_name = "L")]
    lane: Vec<String>,
    /// Only this task [default: all]
    #[arg(long, value_name = "ID")]
    task: Vec<String>,
    /// Try each task this often on each lane
    #[arg(long, value_name = "N", default_value_t = 1, value_parser = value_parser!(u32).range(1..=1000))]
    repeat: u32,
    /// Run this many trials at once
    #[arg(long, value_name = "N", default_value_t = 4, value_parser = value_parser!(u16).range(1..=1024))]
    jobs: u16,
    /// PROVIDER/MODEL or script/PATH
    #[arg(long)]
    pub model: Option<String>,
    /// Play each task's reference solution in place of a model
    #[arg(long, conflicts_with_all = ["model", "max_cost", "max_tokens"])]
    reference: bool,
    /// The model that grades judged and hybrid tasks [default: none, so they are ungraded]
    #[arg(long, value_name = "PROVIDER/MODEL")]
    judge: Option<String>,
    /// Stop once all trials and judges together have cost this much
    #[arg(long, value_name = "USD", value_parser = dollars)]
    max_cost: Option<f64>,
    /// Stop once all trials and judges together have used this many tokens
    #[arg(long, value_name = "N", value_parser = value_parser!(u64).range(1..))]
    max_tokens: Option<u64>,
    /// End a turn after this many model replies [default: 500]
    #[arg(long, value_name = "N", value_parser = value_parser!(u32).range(1..))]
    max_steps: Option<u32>,
    /// Multiply the tasks' own time limits by this
    #[arg(long, value_name = "X", default_value_t = 1.0, value_parser = multiplier)]
    timeout_multiplier: f64,
    /// End a grader after this long
    #[arg(long, value_name = "TIME", default_value = "30s", value_parser = time_limit)]
    grader_timeout: Duration,
    /// Let Harbor's tasks read this variable of yours, as ${NAME} in task.toml
    #[arg(long, value_name = "NAME", value_parser = variable)]
    pass_env: Vec<(String, String)>,
    /// Keep each trial's sandbox and workspace
    #[arg(long)]
    keep: bool,
}

fn dollars(text: &str) -> Result<f64, &'static str> {
    text.trim()
        .parse()
        .ok()
        .filter(|cost: &f64| cost.is_finite() && *cost > 0.0)
        .ok_or("give a number above 0")
}

fn multiplier(text: &str) -> Result<f64, &'static str> {
    let number = text.trim().parse().ok();
    number.filter(|number| (0.001..=1000.0).contains(number)).ok_or("give a number from 0.001 to 1000")
}

fn variable(name: &str) -> Result<(String, String), &'static str> {
    let value = std::env::var(name).map_err(|_| "no variable of that name is set; export it")?;
    Ok((name.to_owned(), value))
}

pub async fn dispatch(host: &Host, command: BenchCommand, console: &Console) -> Result<u8, Error> {
    match command {
        BenchCommand::Run(args) => run(host, *args, console).await,
        BenchCommand::Compare { before, after } => {
            let comparison = bench::compare(&before, &after)?;
            console.report(&comparison, || describe_comparison(&comparison))?;
            let has_regressed = comparison.pairs.iter().any(|pair| pair.verdict == Verdict::Regression);
            Ok(if !comparison.comparable {
                REFUSED
            } else if has_regressed {
                FAILED
            } else {
                0
            })
        }
    }
}

async fn run(host: &Host, args: BenchArgs, console: &Console) -> Result<u8, Error> {
    let options = Options {
        suite: args.suite,
        built_in: args.built_in,
        out: args.out,
        lanes: args.lane,
        tasks: args.task,
        repeat: args.repeat,
        jobs: args.jobs.into(),
        judge: args.judge,
        reference: args.reference,
        cap: Cap { tokens: args.max_tokens, cost_usd: args.max_cost },
        max_steps: args.max_steps,
        timeout_multiplier: args.timeout_multiplier,
        grader_timeout: args.grader_timeout,
        passed_env: args.pass_env.into_iter().collect(),
        keep: args.keep,
    };

    let stop = stop_at_signal()?;
    let mut bar = ProgressBar::hidden();
    let finished = bench::run(host, &options, &stop, |progress| match progress {
        Progress::Planned { done, total } => {
            if done > 0 && !console.json {
                console.note(&format!("{done} of {total} trials are done already"));
            }
            bar = open_bar(done, total, console);
        }
        Progress::Finished(trial) => {
            bar.inc(1);
            if !console.json {
                let count = format!("[{}/{}]", bar.position(), bar.length().unwrap_or(0));
                bar.suspend(|| console.note(&format!("{count} {}", describe_trial(trial))));
            }
        }
    });
    let finished = finished.await;
    bar.finish_and_clear();
    let bench::Finished { summary, capped, failed_references } = finished?;

    let report = options.out.join(bench::REPORT);
    console.report(&summary, || {
        format!("{}\n\nThe report is {}", describe_summary(&summary), report.display())
    })?;
    let is_complete = summary.head.remaining == 0;
    if is_complete && !failed_references.is_empty() {
        let tasks = excerpt(&failed_references.join(", "), 2000);
        console.note(&format!("the reference solution does not pass its own task: {tasks}"));
        return Ok(FAILED);
    }
    if is_complete && summary.lanes.iter().any(|lane| lane.graded + lane.ungraded > 0) {
        return Ok(0);
    }
    let (code, reason) = match capped {
        _ if is_complete => (FAILED, "every trial is an error; trials.jsonl has the causes".to_owned()),
        Some(reason) => (PARKED, reason),
        None => (CANCELLED, "interrupted; run this again to go on".to_owned()),
    };
    console.note(&reason);
    Ok(code)
}

/// The bar counts the trials even where it is not drawn.
fn open_bar(done: usize, total: usize, console: &Console) -> ProgressBar {
    let bar = if console.json { ProgressBar::hidden() } else { ProgressBar::no_length() };
    bar.set_style(ProgressStyle::with_template(BAR).unwrap_or_else(|_| ProgressStyle::default_bar()));
    bar.set_length(total as u64);
    bar.set_position(done as u64);
    bar.reset_eta();
    bar.enable_steady_tick(Duration::from_millis(500));
    bar
}

fn describe_trial(trial: &Trial) -> String {
    let remark = match (&trial.error, trial.cut_short, trial.automated_score) {
        (Some(error), ..) => format!(": {}", excerpt(&error.message, 300)),
        (_, Some(code), _) => format!(" (cut short: {code})"),
        (.., Some(score)) if trial.status == Status::Ungraded => {
            format!(" (automated part {})", unit::score(score))
        }
        _ => String::new(),
    };
    format!("{} on {}: {}{remark}", excerpt(&trial.task, 80), trial.lane, trial.label())
}

fn describe_summary(summary: &Summary) -> String {
    let headings = [
        "LANE",
        "GRADED",
        "UNGRADED",
        "ERRORS",
        "PASS RATE",
        "MEAN SCORE",
        "TOKENS",
        "COST",
        "START-UP",
        "HOST TIME",
    ];
    let mean = |estimate: Option<Estimate>, unit: fn(f64) -> String| {
        estimate.map_or("unknown".into(), |it| unit(it.mean))
    };
    let label = |lane: &str| summary.head.setup.label(lane);
    let mut rows = vec![headings.map(String::from).to_vec()];
    rows.extend(summary.lanes.iter().map(|lane| {
        vec![
            label(&lane.lane),
            lane.graded.to_string(),
            lane.ungraded.to_string(),
            lane.errors.to_string(),
            Estimate::show(lane.pass_rate, unit::percent),
            Estimate::show(lane.mean_score, unit::score),
            mean(lane.tokens, unit::count),
            mean(lane.cost_usd, unit::dollars),
            mean(lane.startup_ms, unit::time),
            mean(lane.host_ms, unit::time),
        ]
    }));
    let is_ungraded = summary.lanes.iter().any(|lane| lane.ungraded > 0);
    let hint =
        is_ungraded.then(|| "The ungraded trials need a judge: pass --judge, with a new --out.".to_owned());
    let pairs =
        (!summary.pairs.is_empty()).then(|| describe_pairs(&summary.pairs, ["higher", "lower"], label));
    let free = summary.head.setup.versions.lanes.iter().filter(|lane| !lane.not_fixed.is_empty());
    let free =
        free.map(|lane| format!("Not held fixed on {}: {}.", label(&lane.lane), lane.not_fixed.join(", ")));
    [summary.notice.clone(), Some(table(&rows)), pairs, free.reduce(|a, b| format!("{a}\n{b}")), hint]
        .into_iter()
        .flatten()
        .collect::<Vec<_>>()
        .join("\n\n")
}

fn describe_pairs(pairs: &[Pair], [higher, lower]: [&str; 2], label: impl Fn(&str) -> String) -> String {
    let mut rows =
        vec![["LANE", "AGAINST", "TASKS", "SCORE", "TOKENS", "VERDICT"].map(String::from).to_vec()];
    rows.extend(pairs.iter().map(|pair| {
        let verdict = match pair.verdict {
            Verdict::Improvement => higher,
            Verdict::Regression => lower,
            Verdict::NoClearDifference => "no clear difference",
            Verdict::NotComparable => "not comparable",
        };
        vec![
            label(&pair.lane),
            label(&pair.baseline),
            pair.tasks.len().to_string(),
            Estimate::show(pair.score, signed(unit::score)),
            Estimate::show(pair.tokens, signed(unit::count)),
            verdict.to_owned(),
        ]
    }));
    table(&rows)
}

fn describe_comparison(comparison: &Comparison) -> String {
    let obstacles = comparison.obstacles.iter().map(|obstacle| format!("Not comparable: {obstacle}"));
    let changes = comparison.changes.iter().map(|change| format!("Note: {change}"));
    let remarks: Vec<_> = comparison.notice.iter().cloned().chain(obstacles).chain(changes).collect();

    let mut tasks = vec![["TASK", "LANE", "BEFORE", "AFTER"].map(String::from).to_vec()];
    for pair in &comparison.pairs {
        tasks.extend(pair.tasks.iter().filter(|task| task.score != task.baseline).map(|task| {
            vec![
                excerpt(&task.task, 80),
                pair.lane.clone(),
                unit::score(task.baseline),
                unit::score(task.score),
            ]
        }));
    }
    let tasks = if tasks.len() > 1 { table(&tasks) } else { String::new() };
    let parts = [
        remarks.join("\n"),
        describe_pairs(&comparison.pairs, ["improvement", "regression"], str::to_owned),
        tasks,
    ];
    parts.into_iter().filter(|part| !part.is_empty()).collect::<Vec<_>>().join("\n\n")
}
