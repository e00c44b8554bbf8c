//! One trial, from a fresh sandbox to a score.

use std::{
    io::Write,
    time::{Duration, Instant},
};

use serde_json::Value;
use tempfile::NamedTempFile;
use tokio_util::sync::CancellationToken;
use turnhost::{
    Error, ErrorCode, ExportFormat, NewSandbox, PatchQuery, RunStatus, SandboxInfo, SessionOptions, Turn,
};

use super::{
    Options, files,
    grader::Python,
    harbor::{Container, HarborTask},
    harness::{FinishedRun, Harness, TrialError},
    invalid,
    judge::{self, Judgement},
    lanes::LaneVersion,
    script::Script,
    stats::mean,
    suite::SuiteEntry,
    task::Task,
    trajectory,
    trial::{Criteria, Status, Trial, TrialTiming},
};
use crate::set_if::SetIf;

/// The errors that the model or the loop causes. The work is then graded as it stands, since
/// leaving it out would flatter a loop that gives up on hard tasks.
const AGENT_ERRORS: [ErrorCode; 6] = [
    ErrorCode::BudgetSpent,
    ErrorCode::NoProgress,
    ErrorCode::ContextOverflow,
    ErrorCode::EmptyReply,
    ErrorCode::WorkerFailed,
    ErrorCode::FalseClaim,
];

const SETUP_MAX: Duration = Duration::from_secs(600);

/// Runs one trial, and fills in its record.
pub(super) struct TrialRunner<'a> {
    pub(super) harness: &'a Harness<'a>,
    pub(super) options: &'a Options,
    pub(super) python: Option<&'a Python>,
    pub(super) lane: &'a LaneVersion,
    pub(super) trial: Trial,
}

impl TrialRunner<'_> {
    /// The trial, unless the benchmark stopped before it was over.
    pub(super) async fn run(mut self, entry: &SuiteEntry) -> Option<Trial> {
        let harness = self.harness;
        let done = match &entry.task {
            _ if harness.is_stopping() => Err(TrialError::Stopped),
            Ok(task) if self.options.reference && task.reference.len() < task.sessions.len() => {
                let remedy = match task.harbor {
                    Some(_) => "add solution/solve.sh",
                    None => "put a JSON block for each turn under `## Reference Solution`",
                };
                Err(invalid(format!("the task has no solution to play; {remedy}")).into())
            }
            Ok(task @ Task { harbor: Some(harbor), .. }) => self.in_container(task, harbor).await,
            Ok(task) => self.in_workspace(task).await,
            Err(broken) => Err(invalid(&broken.problem).into()),
        };
        match done {
            Ok(()) => Some(self.trial),
            Err(TrialError::Failed(error)) => Some(Trial { error: Some(error), ..self.trial }),
            Err(TrialError::Stopped) => {
                harness.results.discard_files(&self.trial);
                None
            }
        }
    }

    /// A task of PinchBench's has a folder on the host, in which its grader works too.
    async fn in_workspace(&mut self, task: &Task) -> Result<(), TrialError> {
        let (harness, options) = (self.harness, self.options);
        let new = NewSandbox::default().new_workspace().set_if(task.image.as_ref(), NewSandbox::image);
        let done = harness.in_sandbox(new, options.keep, async |sandbox| {
            files::write(&task.files, &sandbox.workspace).map_err(invalid)?;
            if let Some(text) = &task.setup {
                let limit = SETUP_MAX.mul_f64(options.timeout_multiplier);
                let script = Script { name: "the task's setup", text, limit };
                let session = harness.host.open_sandbox(sandbox.sandbox, SessionOptions::default()).await?;
                let ran = unless_stopped(&harness.stop, script.check(&session)).await;
                let closed = session.close().await;
                ran?;
                closed?;
            }
            let turns = self.work(task, sandbox, &Turn::default()).await?;
            self.grade(task, sandbox, &self.transcript(&turns).await?).await
        });
        done.await
    }

    /// A task of Harbor's lies in its image, and is verified where the agent has worked.
    async fn in_container(&mut self, task: &Task, harbor: &HarborTask) -> Result<(), TrialError> {
        let (harness, options) = (self.harness, self.options);
        let host = harness.host;
        let image =
            unless_stopped(&harness.stop, harness.images.get(host, harbor, options.timeout_multiplier))
                .await?;
        self.trial.image = Some(image.id.clone());
        let container = Container { host, options, task: harbor, image };
        let turn = container.turn()?;
        let done = harness.in_sandbox(container.sandbox()?, options.keep, async |sandbox| {
            if sandbox.workspace.parent().is_none() {
                self.trial.diff_notes.push("The task works in /, of which no snapshot is taken.".to_owned());
            }
            let running = unless_stopped(&harness.stop, container.start(sandbox.sandbox)).await?;
            let verified = match self.work(task, sandbox, &turn).await {
                // The agent's work is paid for, so a spent cap does not stop this.
                Ok(_) => unless_stopped(harness.signal, container.verify(&running, &mut self.trial)).await,
                Err(error) => Err(error),
            };
            running.stop().await;
            verified
        });
        done.await?;
        self.trial.score = self.trial.automated_score;
        self.trial.status = Status::Graded;
        Ok(())
    }

    /// Lets the agent work, in turns that begin as `template`, and records what it did.
    async fn work(
        &mut self,
        task: &Task,
        sandbox: &SandboxInfo,
        template: &Turn,
    ) -> Result<Vec<FinishedRun>, TrialError> {
        self.check_lane().await?;
        let started = Instant::now();
        let mut turns = Vec::new();
        let played = self.play(task, &template.clone().sandbox(sandbox.sandbox), &mut turns).await;
        self.trial.wall_ms = started.elapsed().as_millis().try_into().ok();
        // A trial that went wrong keeps its trajectory too, which shows how.
        let recorded = self.record_usage(&turns).await;
        played?;
        recorded?;
        self.check_lane().await?;
        Ok(turns)
    }

    /// Gives the agent each of the task's prompts, for as long as it answers them.
    async fn play(
        &mut self,
        task: &Task,
        template: &Turn,
        turns: &mut Vec<FinishedRun>,
    ) -> Result<(), TrialError> {
        let deadline = Instant::now() + task.timeout.mul_f64(self.options.timeout_multiplier);
        for (index, session) in task.sessions.iter().enumerate() {
            let left = deadline.saturating_duration_since(Instant::now()).max(Duration::from_millis(1));
            let mut turn = template.clone().prompt(&session.prompt).worker(&self.trial.lane).timeout(left);
            turn = turn.set_if(self.options.max_steps, Turn::max_steps);
            if let Some(last) = turns.last().filter(|_| !session.new_session) {
                turn = turn.thread(last.thread);
            }
            let script = task.reference.get(index).filter(|_| self.options.reference);
            let script = script.map(|script| script_file(script)).transpose()?;
            if let Some(script) = &script {
                turn = turn.model(format!("script/{}", script.path().display()));
            }
            let outcome = &turns.push_mut(self.harness.drive(turn, index == 0).await?).outcome;
            match outcome.error.clone() {
                _ if outcome.status == RunStatus::Completed => {}
                // A program that fails before it has asked the model anything has not begun, as when an image lacks it.
                Some(error)
                    if error.code == ErrorCode::WorkerFailed
                        && self.lane.is_program()
                        && outcome.steps == 0 =>
                {
                    return Err(error.into());
                }
                Some(error) if AGENT_ERRORS.contains(&error.code) => {
                    self.trial.cut_short = Some(error.code);
                    break;
                }
                Some(error) => return Err(error.into()),
                None => {
                    return Err(Error::new(ErrorCode::Conflict, "someone cancelled the trial's run").into());
                }
            }
        }
        Ok(())
    }

    /// A manifest and its code are read at each start, so an edit would mix two programs under one name.
    async fn check_lane(&self) -> Result<(), Error> {
        let LaneVersion { lane, digest, .. } = self.lane;
        let now = self.harness.host.worker_digest(lane).await?;
        if digest.as_ref().is_none_or(|digest| *digest == now) {
            return Ok(());
        }
        let message = format!(
            "the code of {lane} has changed; put it back, or choose another --out, outside the lane's folders"
        );
        Err(Error::new(ErrorCode::Conflict, message))
    }

    /// Records the turns' usage and timing, and saves their trajectory and their diff.
    async fn record_usage(&mut self, turns: &[FinishedRun]) -> Result<(), Error> {
        self.trial.runs = turns.iter().map(|turn| turn.run).collect();
        self.trial.run = self.trial.runs.last().copied();
        self.trial.steps = turns.iter().map(|turn| turn.outcome.steps).sum();
        // A turn with no reply has no counts, and must not make the others' unknown.
        let usages = turns.iter().filter(|turn| turn.outcome.steps > 0).map(|turn| turn.outcome.usage);
        self.trial.usage = usages.reduce(|total, usage| total.plus(usage)).unwrap_or_default();

        let mut parts = Vec::new();
        for turn in turns {
            parts.push(self.export(turn, ExportFormat::Atif).await?);
        }
        if let Some(joined) = trajectory::join(parts) {
            let timing: TrialTiming =
                serde_json::from_value(joined["final_metrics"]["extra"].clone()).unwrap_or_default();
            let starting_ms = turns.iter().map(|turn| turn.starting.as_millis() as u64).sum::<u64>();
            self.trial.timing = TrialTiming {
                startup_ms: timing.startup_ms.map(|ms| ms + starting_ms),
                host_ms: timing.host_ms.map(|ms| ms.saturating_sub(timing.startup_ms.unwrap_or(0))),
                ..timing
            };
            self.trial.trajectory =
                self.harness.results.save_file(self.trial.trajectory_path(), &format!("{joined}\n"))?;
        }
        self.record_diff(turns).await
    }

    /// One turn's patch after the other, as `git apply` takes them. A diff that cannot be made costs no score.
    async fn record_diff(&mut self, turns: &[FinishedRun]) -> Result<(), Error> {
        let mut text = String::new();
        for turn in turns {
            match self.harness.host.patch(turn.run, PatchQuery::default()).await {
                Ok(patch) => {
                    text.push_str(&patch.text);
                    self.trial.diff_notes.extend(patch.notes);
                }
                Err(error) => self.trial.diff_notes.push(error.message),
            }
        }
        self.trial.diff_notes.dedup();
        let path = self.trial.diff_path().filter(|_| !text.is_empty());
        self.trial.diff = self.harness.results.save_file(path, &text)?;
        Ok(())
    }

    /// All threads, one after the other. The export of a thread's last run holds its earlier ones.
    async fn transcript(&self, turns: &[FinishedRun]) -> Result<Vec<Value>, Error> {
        let mut lines = Vec::new();
        for last in turns.chunk_by(|a, b| a.thread == b.thread).filter_map(<[FinishedRun]>::last) {
            if let Value::Array(thread) = self.export(last, ExportFormat::Pinchbench).await? {
                lines.extend(thread);
            }
        }
        Ok(lines)
    }

    async fn export(&self, turn: &FinishedRun, format: ExportFormat) -> Result<Value, Error> {
        serde_json::from_str(&self.harness.host.export(turn.run, format).await?).map_err(|error| {
            Error::new(ErrorCode::LimitExceeded, format!("the export cannot be read back: {error}"))
        })
    }

    async fn grade(
        &mut self,
        task: &Task,
        sandbox: &SandboxInfo,
        transcript: &[Value],
    ) -> Result<(), TrialError> {
        let trial = &mut self.trial;
        // A hybrid task's criteria are prefixed with their source, as in PinchBench.
        let is_hybrid = task.grader.is_some() && task.rubric.is_some();
        let label = |part: &'static str, criteria: Criteria| {
            let labelled =
                move |(name, score)| (if is_hybrid { format!("{part}.{name}") } else { name }, score);
            criteria.into_iter().map(labelled)
        };
        if let Some((source, python)) = task.grader.as_ref().zip(self.python) {
            let limit = self.options.grader_timeout;
            let criteria = python.grade(self.harness, source, transcript, &sandbox.workspace, limit).await?;
            trial.automated_score = mean(criteria.values().copied());
            trial.criteria.extend(label("automated", criteria));
        }
        trial.score = match (&task.rubric, &self.options.judge) {
            (None, _) => trial.automated_score,
            (Some(_), None) => None,
            (Some(rubric), Some(model)) => {
                let outcome = judge::ask(self.harness, model, rubric, transcript).await?;
                trial.judge_usage = Some(outcome.usage);
                let Judgement { total, criteria, notes } = Judgement::of(outcome)?;
                trial.judge_score = Some(total);
                trial.judge_notes = notes;
                trial.criteria.extend(label("llm_judge", criteria));
                Some(total * rubric.weight + trial.automated_score.unwrap_or(0.0) * (1.0 - rubric.weight))
            }
        };
        trial.status = if trial.score.is_some() { Status::Graded } else { Status::Ungraded };
        Ok(())
    }
}

/// Drops `work` when `stop` fires.
async fn unless_stopped<T>(
    stop: &CancellationToken,
    work: impl Future<Output = Result<T, Error>>,
) -> Result<T, TrialError> {
    Ok(stop.run_until_cancelled(work).await.ok_or(TrialError::Stopped)??)
}

/// A task's own solution for one turn, as a file that a scripted model can play.
fn script_file(script: &str) -> Result<NamedTempFile, Error> {
    let file = NamedTempFile::with_prefix("turnhost-reference");
    file.and_then(|mut file| file.write_all(script.as_bytes()).map(|()| file)).map_err(|error| {
        invalid(format!("cannot write the solution to a temporary file: {error}; check TMPDIR"))
    })
}
