//! The conformance suites for workers and drivers.

mod driver;
mod fixtures;
mod runner;
mod scenarios;

use serde::Serialize;

use self::{
    fixtures::{Fixture, FixtureModel, FixtureTool, FixtureToolKind},
    runner::Runner,
    scenarios::SCENARIOS,
};
use crate::{Error, Host, launch::Lane};

/// How a worker or a driver did in one scenario.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CheckResult {
    /// The scenario's name, such as `park_and_resume`.
    pub scenario: String,
    /// Whether it passed.
    pub passed: bool,
    /// What the scenario requires. After a failure, also what happened instead, and a worker's last frames.
    pub explanation: String,
}

impl Host {
    /// Runs the conformance suite on a lane or a manifest, in a temporary home with a scripted model.
    ///
    /// If the first scenario fails, the rest would only repeat that, and are left out. An error means that
    /// the worker could not be tried.
    pub async fn check_worker(
        &self,
        lane: &str,
        mut on_result: impl FnMut(&CheckResult),
    ) -> Result<Vec<CheckResult>, Error> {
        let lane = Lane::resolve(lane, None)?;
        // PreparedLane by this host, so that its progress is reported and a missing worker is an error.
        self.0
            .prepare_worker(&lane)
            .await?
            .check_is_worker("the checks are of the wire; to try it, give it a small task")?;
        let fixture = Fixture::new();
        let (builder, _home) = self.scratch(&lane)?;
        let builder = FixtureToolKind::ALL
            .into_iter()
            .fold(builder, |builder, kind| builder.tool(FixtureTool(kind, fixture.clone())));
        let mut runner =
            Runner::new(builder.model(FixtureModel(fixture.clone())).tap(fixture.clone()).build()?, fixture);

        let mut results: Vec<CheckResult> = Vec::new();
        for scenario in SCENARIOS {
            let checked = (scenario.play)(&mut runner).await;
            let explanation = match &checked {
                Ok(()) => scenario.rule.to_owned(),
                Err(failure) => {
                    let frames = Vec::from(runner.fixture.state().recent_frames.clone());
                    let frames = if frames.is_empty() { "none".to_owned() } else { frames.join("; ") };
                    format!("{}\nWhat happened: {failure}\nThe last frames: {frames}", scenario.rule)
                }
            };
            runner.clear().await;
            let result =
                CheckResult { scenario: scenario.name.to_owned(), passed: checked.is_ok(), explanation };
            on_result(&result);
            results.push(result);
            if !results[0].passed {
                break;
            }
        }
        Ok(results)
    }
}
