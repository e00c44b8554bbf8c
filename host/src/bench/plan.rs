//! Checks all that can be checked before a token is spent, and decides which trials are still to run.

use std::collections::HashSet;

use turnhost::{Error, ErrorCode, Host, ModelInfo};

use super::{
    Options, invalid,
    lanes::LaneVersion,
    setup::{BenchSetup, SuiteInfo, Versions, settings},
    suite::{Suite, SuiteEntry},
    trial::{Status, Trial},
};

/// The first two differ only in isolation, and the last two in their loop.
const DEFAULT_LANES: [&str; 3] = ["rust:none", "rust:process", "pi:wasm"];
const REFERENCE_MODEL: &str = "script/reference";

/// One trial to run.
pub(super) struct PlannedTrial<'a> {
    pub(super) entry: &'a SuiteEntry,
    pub(super) lane: &'a LaneVersion,
    pub(super) repeat: u32,
}

impl PlannedTrial<'_> {
    pub(super) fn key(&self) -> (&str, &str, u32) {
        (self.entry.id(), &self.lane.lane, self.repeat)
    }
}

pub(super) fn key(trial: &Trial) -> (&str, &str, u32) {
    (&trial.task, &trial.lane, trial.repeat)
}

/// Every trial, in the order to start them.
///
/// The lanes take turns, and none always goes first. So a provider's slow hour or warm cache favours none of
/// them, and a benchmark that stops early still has pairs.
pub(super) fn interleave<'a>(
    tasks: &[&'a SuiteEntry],
    lanes: &'a [LaneVersion],
    repeats: u32,
) -> Vec<PlannedTrial<'a>> {
    let mut planned = Vec::new();
    for repeat in 1..=repeats {
        for (index, entry) in tasks.iter().enumerate() {
            let rotated =
                lanes.iter().cycle().skip((index + repeat as usize - 1) % lanes.len()).take(lanes.len());
            planned.extend(rotated.map(|lane| PlannedTrial { entry, lane, repeat }));
        }
    }
    planned
}

/// Opens the models and installs the lanes, so that neither fails or takes time within a trial.
pub(super) async fn prepare(host: &Host, options: &Options, suite: &Suite) -> Result<BenchSetup, Error> {
    let open = |name: Option<&str>| host.model_info(name).and_then(|model| check_price(model, options));
    let model = (!options.reference).then(|| open(None)).transpose()?;
    let judge = options.judge.as_deref().map(|name| open(Some(name))).transpose()?;

    let given: Vec<_> = options.lanes.iter().map(String::as_str).collect();
    let mut lanes = Vec::<LaneVersion>::new();
    for name in if given.is_empty() { &DEFAULT_LANES[..] } else { &given } {
        let lane = LaneVersion::install(host, name).await?;
        if options.reference && lane.is_program() {
            let cause = "a reference solution calls the host's tools";
            return Err(invalid(format!("{name} is an agent program, and {cause}; leave it out of --lane")));
        }
        if lanes.iter().all(|known| known.lane != lane.lane) {
            lanes.push(lane);
        }
    }
    let mut settings = settings(host);
    settings.extend(options.max_steps.map(|steps| ("max_steps".to_owned(), steps.to_string())));
    if options.timeout_multiplier != 1.0 {
        settings.insert("timeout_multiplier".to_owned(), options.timeout_multiplier.to_string());
    }
    Ok(BenchSetup {
        scripted: model.as_ref().is_none_or(|model| model.scripted),
        model: model.map_or(REFERENCE_MODEL.to_owned(), |model| model.name),
        judge_scripted: judge.as_ref().is_some_and(|judge| judge.scripted),
        judge: judge.map(|judge| judge.name),
        suite: SuiteInfo::of(suite),
        versions: Versions { turnhost: env!("CARGO_PKG_VERSION").to_owned(), python: None, lanes },
        settings,
    })
}

fn check_price(model: ModelInfo, options: &Options) -> Result<ModelInfo, Error> {
    if options.cap.cost_usd.is_none() || model.prices.is_some() {
        return Ok(model);
    }
    Err(invalid(format!(
        "--max-cost needs the price of {}, which is not known; set `prices` for its provider in config.toml, \
         or use --max-tokens",
        model.name
    )))
}

/// Merges `earlier` into `setup`. It refuses if finished trials would be mixed with ones that are not comparable.
pub(super) fn continue_from(
    setup: &mut BenchSetup,
    earlier: BenchSetup,
    trials: &[Trial],
) -> Result<(), Error> {
    let finished = || trials.iter().filter(|trial| trial.status != Status::Error);
    // With nothing but errors so far, the user is still getting the command right.
    if finished().next().is_some() {
        let mut obstacles = [earlier.model_differences(setup), earlier.version_differences(setup)].concat();
        let tasks: HashSet<_> = setup.suite.tasks.iter().map(|task| (&task.id, &task.digest)).collect();
        let changed = finished().find(|trial| !tasks.contains(&(&trial.task, &trial.task_digest)));
        obstacles.extend(changed.map(|trial| format!("the task {} has changed or is gone", trial.task)));
        if !obstacles.is_empty() {
            let message =
                format!("--out holds another benchmark: {}. Choose another folder", obstacles.join("; "));
            return Err(Error::new(ErrorCode::Conflict, message));
        }
        // Only a warning: an address or a timeout may have to change for the benchmark to continue at all.
        for change in earlier.setting_differences(setup) {
            tracing::warn!("since the earlier trials, {change}");
        }
    }
    let Versions { python, mut lanes, .. } = earlier.versions;
    lanes.retain(|known| finished().any(|trial| trial.lane == known.lane));
    // Results of older versions have no digests.
    for known in lanes.iter_mut().filter(|known| known.digest.is_none()) {
        known.digest = setup
            .versions
            .lanes
            .iter()
            .find(|lane| lane.lane == known.lane)
            .and_then(|lane| lane.digest.clone());
    }
    let is_new = |lane: &LaneVersion| lanes.iter().all(|known| known.lane != lane.lane);
    let added: Vec<_> = setup.versions.lanes.drain(..).filter(is_new).collect();
    setup.versions.lanes = [lanes, added].concat();
    setup.versions.python = python;
    Ok(())
}
