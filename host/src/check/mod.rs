//! The conformance suite for workers.

mod scenarios;
mod stage;
mod trial;

use serde::Serialize;

use self::{
    scenarios::SCENARIOS,
    stage::{Prop, Stage, StageModel, StageTool},
    trial::Trial,
};
use crate::{Error, Host, launch::Lane};

/// How a worker did in one scenario.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct CheckResult {
    /// The scenario's name, such as `park_and_resume`.
    pub scenario: String,
    /// Whether the worker passed.
    pub passed: bool,
    /// What the scenario requires. After a failure, also what happened instead, and the last frames.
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
        // Here, so that progress is reported and a worker that is missing is an error.
        self.0.launcher.prepare(&lane).await?;
        let stage = Stage::new();
        let (builder, _home) = self.scratch(&lane)?;
        let builder =
            Prop::ALL.into_iter().fold(builder, |builder, prop| builder.tool(StageTool(prop, stage.clone())));
        let mut trial =
            Trial::new(builder.model(StageModel(stage.clone())).tap(stage.clone()).build()?, stage);

        let mut results: Vec<CheckResult> = Vec::new();
        for scenario in SCENARIOS {
            let verdict = (scenario.play)(&mut trial).await;
            let explanation = match &verdict {
                Ok(()) => scenario.rule.to_owned(),
                Err(failure) => {
                    let frames = Vec::from(trial.stage.scene().recent_frames.clone());
                    let frames = if frames.is_empty() { "none".to_owned() } else { frames.join("; ") };
                    format!("{}\nWhat happened: {failure}\nThe last frames: {frames}", scenario.rule)
                }
            };
            trial.clear().await;
            let result =
                CheckResult { scenario: scenario.name.to_owned(), passed: verdict.is_ok(), explanation };
            on_result(&result);
            results.push(result);
            if !results[0].passed {
                break;
            }
        }
        Ok(results)
    }
}
