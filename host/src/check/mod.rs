//! The conformance suites for workers and drivers.

mod dialect;
mod driver;
mod feature_scenarios;
mod fixtures;
mod runner;
mod sample;
mod scenarios;

use std::time::{Duration, Instant};

use serde::Serialize;

use self::{
    dialect::Dialect,
    feature_scenarios::FEATURE_SCENARIOS,
    fixtures::{Fixture, FixtureModel, FixtureShell, FixtureTool, FixtureToolKind},
    runner::{NotPassed, Runner},
    scenarios::{SCENARIOS, Scenario},
};
use crate::{Error, ErrorCode, Host, launch::Lane, nearest::nearest};

/// How often a scenario that is still running says so.
const PROGRESS_INTERVAL: Duration = Duration::from_secs(2);

/// How a worker or a driver did in one scenario.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CheckResult {
    /// The scenario's name, such as `park_and_resume`.
    pub scenario: String,
    /// Whether it passed.
    pub passed: bool,
    /// Whether it cannot apply to this worker, and so neither passed nor failed.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub left_out: bool,
    /// What the scenario requires. After a failure, also what happened instead, and a worker's last frames. If it
    /// was left out, why.
    pub explanation: String,
}

impl CheckResult {
    /// Whether the scenario applied, and did not pass.
    pub fn failed(&self) -> bool {
        !self.passed && !self.left_out
    }
}

/// The options of [`Host::check_worker_with`].
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct WorkerCheck {
    only: Vec<String>,
}

impl WorkerCheck {
    /// Runs this scenario, and any others named so, in place of the whole suite.
    pub fn only(mut self, scenario: impl Into<String>) -> Self {
        self.only.push(scenario.into());
        self
    }
}

impl Host {
    /// Runs the conformance suite on a lane or a manifest, in a temporary home with a scripted model.
    ///
    /// If the first scenario fails, the rest would only repeat that, and are not run. An error means that
    /// the worker could not be tried. A slow scenario reports to [`on_progress`](crate::HostBuilder::on_progress).
    pub async fn check_worker(
        &self,
        lane: &str,
        on_result: impl FnMut(&CheckResult),
    ) -> Result<Vec<CheckResult>, Error> {
        self.check_worker_with(lane, WorkerCheck::default(), on_result).await
    }

    /// As [`Host::check_worker`], with options.
    pub async fn check_worker_with(
        &self,
        lane: &str,
        WorkerCheck { only }: WorkerCheck,
        mut on_result: impl FnMut(&CheckResult),
    ) -> Result<Vec<CheckResult>, Error> {
        let all: Vec<_> = SCENARIOS.iter().chain(FEATURE_SCENARIOS).collect();
        if let Some(unknown) = only.iter().find(|name| all.iter().all(|scenario| scenario.name != *name)) {
            let advice = nearest(unknown, all.iter().map(|scenario| scenario.name));
            return Err(Error::new(
                ErrorCode::InvalidInput,
                format!("{unknown:?} is not a scenario; {advice}"),
            ));
        }
        let lane = Lane::resolve(lane, None)?;
        // Prepared by this host, so that its progress is reported and a missing worker is an error.
        self.0
            .prepare_worker(&lane)
            .await?
            .check_is_worker("the checks are of the wire; to try it, give it a small task")?;
        let fixture = Fixture::new(Dialect::new(lane.check_hints()?));
        let (builder, _home) = self.scratch(&lane)?;
        let builder = FixtureToolKind::ALL
            .into_iter()
            .fold(builder, |builder, kind| builder.tool(FixtureTool(kind, fixture.clone())))
            .tool(FixtureShell(fixture.clone()))
            .config(FixtureShell::RULES);
        let mut runner =
            Runner::new(builder.model(FixtureModel(fixture.clone())).tap(fixture.clone()).build()?, fixture);

        let mut results = Vec::new();
        for (index, scenario) in all.into_iter().enumerate() {
            let is_wanted = if only.is_empty() {
                index < SCENARIOS.len() || !runner.fixture.state().features.is_empty()
            } else {
                only.iter().any(|name| name == scenario.name)
            };
            // The first always runs, since it shows how the worker talks to the model.
            let is_first = index == 0;
            if !is_wanted && !is_first {
                continue;
            }
            let result = self.play(scenario, &mut runner).await;
            let failed = result.failed();
            if is_wanted || failed {
                on_result(&result);
                results.push(result);
            }
            if is_first && failed {
                break;
            }
        }
        Ok(results)
    }

    async fn play(&self, scenario: &Scenario, runner: &mut Runner) -> CheckResult {
        let fixture = runner.fixture.clone();
        let started = Instant::now();
        let checked = {
            let mut playing = (scenario.play)(runner);
            loop {
                if let Ok(checked) = tokio::time::timeout(PROGRESS_INTERVAL, &mut playing).await {
                    break checked;
                }
                let round = fixture.state().kill_at.map(|cut| format!(", with a kill at frame {}", cut + 1));
                let seconds = started.elapsed().as_secs();
                let text =
                    format!("{} is running after {seconds} s{}", scenario.name, round.unwrap_or_default());
                self.0.launcher.report_progress(&text);
            }
        };
        let explanation = match &checked {
            Ok(()) => scenario.rule.to_owned(),
            Err(NotPassed::LeftOut(reason)) => reason.clone(),
            Err(NotPassed::Failed(failure)) => {
                let frames = Vec::from(fixture.state().recent_frames.clone());
                let frames = if frames.is_empty() { "none".to_owned() } else { frames.join("; ") };
                format!("{}\nWhat happened: {failure}\nThe last frames: {frames}", scenario.rule)
            }
        };
        runner.clear().await;
        CheckResult {
            scenario: scenario.name.to_owned(),
            passed: checked.is_ok(),
            left_out: matches!(checked, Err(NotPassed::LeftOut(_))),
            explanation,
        }
    }
}
