//! What is kept of one trial: a line of `trials.jsonl`.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use turnhost::{Error, ErrorCode, RunId, Usage};

/// Sums of weights can miss a full score by a rounding error.
pub(super) const ROUNDING: f64 = 1e-9;

/// Scores from 0 to 1, by the name of their criterion.
pub(super) type Criteria = BTreeMap<String, f64>;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Status {
    Graded,
    /// It needs a judge, and there was none.
    Ungraded,
    /// Something other than the agent went wrong, so it has no score.
    #[default]
    Error,
}

/// One task, on one lane, once.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
pub struct Trial {
    pub task: String,
    pub lane: String,
    /// Counted from 1.
    pub repeat: u32,
    /// The last of its runs.
    pub run: Option<RunId>,
    pub status: Status,
    pub score: Option<f64>,
    pub automated_score: Option<f64>,
    pub judge_score: Option<f64>,
    pub criteria: Criteria,
    pub judge_notes: Option<String>,
    /// Why the agent stopped before it had answered every turn.
    pub cut_short: Option<ErrorCode>,
    pub error: Option<Error>,
    pub steps: u32,
    /// The agent's usage. The judge's is separate, so that it does not affect the comparison of lanes.
    pub usage: Usage,
    pub judge_usage: Option<Usage>,
    pub wall_ms: Option<u64>,
    #[serde(flatten)]
    pub timing: TrialTiming,
    /// One for each turn.
    pub runs: Vec<RunId>,
    /// Its path, from the results' folder.
    pub trajectory: Option<String>,
    pub task_digest: Option<String>,
    /// The path of a patch of what the agent changed in its workspace, if it changed anything.
    #[serde(default)]
    pub diff: Option<String>,
    /// What that patch lacks.
    #[serde(default)]
    pub diff_notes: Vec<String>,
    /// For a task of Harbor's: the engine's id of its image, and what its tests printed.
    #[serde(default)]
    pub image: Option<String>,
    #[serde(default)]
    pub verifier_output: Option<String>,
}

/// Where the running time went.
#[derive(Clone, Copy, Debug, Default, Deserialize, Serialize)]
pub struct TrialTiming {
    /// Before each turn's first model request.
    pub startup_ms: Option<u64>,
    /// In the host and the loop, after that.
    pub host_ms: Option<u64>,
    pub model_ms: Option<u64>,
    pub tool_ms: Option<u64>,
}

impl Trial {
    /// 1 for a full score, and 0 for any other.
    pub(super) fn passed(&self) -> Option<f64> {
        self.score.map(|score| f64::from(score >= 1.0 - ROUNDING))
    }

    pub(super) fn tokens(&self) -> Option<f64> {
        tokens(self.usage).map(|count| count as f64)
    }

    pub(super) fn trajectory_path(&self) -> Option<String> {
        Some(format!("trajectories/{}.json", self.file_stem()?))
    }

    pub(super) fn diff_path(&self) -> Option<String> {
        Some(format!("diffs/{}.patch", self.file_stem()?))
    }

    /// A task's id is not trusted to be a file's name.
    fn file_stem(&self) -> Option<String> {
        let safe = |c: char| if c.is_ascii_alphanumeric() { c } else { '_' };
        let task: String = self.task.chars().take(64).map(safe).collect();
        Some(format!("{task}-{}", self.run?))
    }

    /// The score, or why there is none, in a word.
    pub fn label(&self) -> String {
        match (self.score, self.status) {
            (Some(score), _) => super::unit::score(score),
            (_, Status::Ungraded) => "ungraded".to_owned(),
            _ => "error".to_owned(),
        }
    }
}

pub(super) fn tokens(usage: Usage) -> Option<u64> {
    Some(usage.input_tokens?.saturating_add(usage.output_tokens?))
}

/// `score` if it is from 0 to 1, give or take rounding.
pub(super) fn in_range(score: f64) -> Option<f64> {
    (-ROUNDING..=1.0 + ROUNDING).contains(&score).then(|| score.clamp(0.0, 1.0))
}
