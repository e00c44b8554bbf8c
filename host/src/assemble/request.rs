//! What a caller can ask for when it starts or resumes a run.

use std::{collections::BTreeMap, path::PathBuf, sync::Arc, time::Duration};

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio_util::sync::CancellationToken;
use turnhost_checkpoints::{RunRow, unguard};
use turnhost_contracts::{
    Error, ErrorCode, Image, Isolation, Message, Permission, Rule, RunInfo, SandboxId, ThreadId,
    record::{Budget, Preamble, Setup, Snapshot, Source},
};

use crate::{
    config::isolate,
    launch::Lane,
    sandbox::{DriverChoice, Environment},
    services::{SandboxRecord, invalid},
    tool::ToolDefinition,
};

/// A turn to start. A plain string converts into one.
#[must_use]
#[derive(Clone, Default)]
pub struct Turn {
    pub(super) prompt: String,
    pub(super) images: Vec<Image>,
    pub(super) thread: Option<ThreadId>,
    pub(super) inherit: Inherit,
    pub(super) history: Vec<Message>,
    pub(super) system: Option<String>,
    pub(super) model: Option<String>,
    pub(super) worker: Option<String>,
    pub(super) workspace: Option<PathBuf>,
    pub(super) sandbox: Option<SandboxId>,
    pub(super) choice: DriverChoice,
    pub(super) with_files: bool,
    pub(super) env: Vec<(String, String)>,
    pub(super) rules: Vec<Rule>,
    pub(super) tools: Vec<ToolDefinition>,
    pub(super) output_schema: Option<Value>,
    pub(super) hosts: Vec<String>,
    pub(super) credentials: Vec<String>,
    pub(super) labels: BTreeMap<String, String>,
    pub(super) limits: Limits,
    pub(super) key: Option<String>,
    pub(super) attended: bool,
    pub(super) cancel_if_interrupted: bool,
}

/// What a turn takes over from the last turn of its thread.
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub(super) enum Inherit {
    #[default]
    Nothing,
    Everything,
    /// Only what does not loosen the host's settings.
    WithinSettings,
}

/// How to resume a run. By default it goes on as it started.
#[must_use]
#[derive(Clone, Debug, Default)]
pub struct Resume {
    pub(crate) worker: Option<String>,
    pub(crate) isolation: Option<Isolation>,
    pub(crate) limits: Limits,
    pub(crate) attended: bool,
}

/// The parts of a budget that a caller has set.
#[derive(Clone, Copy, Debug, Default, PartialEq, Deserialize, Serialize)]
pub(crate) struct Limits {
    pub(super) steps: Option<u32>,
    pub(super) tokens: Option<u64>,
    pub(super) cost_usd: Option<f64>,
    pub(super) time: Option<Duration>,
}

/// A [`Resume`] as the store keeps it for a queued run.
#[derive(Deserialize, Serialize)]
struct QueuedResume {
    worker: Option<String>,
    isolation: Option<Isolation>,
    limits: Limits,
}

/// Who sees to it that a new run is driven.
pub(crate) enum Admission {
    /// This host, at once. It also resumes an interrupted run whose request is repeated.
    Direct,
    /// This host's scheduler, which has room for it now, and hands it back once `drain` is cancelled.
    Scheduled { drain: CancellationToken },
    /// Whichever scheduler first has room.
    Queued { queue_max: u32 },
}

/// What a new thread begins with: the caller's history, or what a fork takes from its parent.
#[derive(Default)]
pub(super) struct ThreadSeed {
    pub(super) messages: Vec<(Source, Message)>,
    pub(super) parent: Option<Setup>,
    pub(super) preamble: Option<Arc<Preamble>>,
    pub(super) sandbox: Option<SandboxRecord>,
    /// What that sandbox is to be filled with.
    pub(super) files: Option<Snapshot>,
    pub(super) warnings: Vec<String>,
    pub(super) labels: Vec<(String, String)>,
}

/// The part of a request that a run needs later, and that no export may hold.
#[derive(Deserialize, Serialize)]
pub(crate) struct PrivateData {
    /// The variables for its commands: all of the user's layers, merged.
    pub(super) env: Environment,
    #[serde(default)]
    pub(super) grants: Option<Grants>,
    /// For a run that was queued: the MCP servers whose tools it gets when it is first driven.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) pending_servers: Vec<String>,
    /// The vendor's variables, such as `ANTHROPIC_BASE_URL`, that its model was opened with. A resume uses no others.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub(super) vendor_variables: Vec<String>,
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub(crate) cancel_if_interrupted: bool,
}

/// What a turn was given beyond the settings, for a later turn to inherit.
#[derive(Deserialize, Serialize)]
pub(super) struct Grants {
    pub(super) env: Environment,
    pub(super) hosts: Vec<String>,
    pub(super) credentials: Vec<String>,
}

impl PrivateData {
    pub(crate) fn from_row(row: &RunRow) -> Result<Self, Error> {
        unguard(&row.private).ok_or_else(|| {
            let message =
                format!("the environment of run {} is damaged; restore a backup, or cancel the run", row.id);
            Error::new(ErrorCode::StoreDamaged, message)
        })
    }
}

impl Limits {
    /// `budget`, with these limits in place of its own.
    pub(crate) fn over(self, budget: Budget) -> Result<Budget, Error> {
        let time_ms = self.time.map(|time| time.as_millis().try_into().unwrap_or(u64::MAX));
        if [self.steps.map(u64::from), self.tokens, time_ms].contains(&Some(0))
            || self.cost_usd.is_some_and(|cost| !(cost.is_finite() && cost > 0.0))
        {
            return Err(invalid("a limit on steps, tokens, cost or time must be a number above 0"));
        }
        Ok(Budget {
            steps: self.steps.unwrap_or(budget.steps),
            tokens: self.tokens.or(budget.tokens),
            cost_usd: self.cost_usd.or(budget.cost_usd),
            time_ms: time_ms.or(budget.time_ms),
        })
    }
}

/// The options that starting and resuming share.
macro_rules! shared_options {
    () => {
        /// Uses this worker: `pi`, `rust`, `lean`, a lane such as `pi:process`, or the path of a manifest.
        pub fn worker(self, worker: impl Into<String>) -> Self {
            Self { worker: Some(worker.into()), ..self }
        }

        /// Parks the run after this many model replies in all.
        pub fn max_steps(mut self, steps: u32) -> Self {
            self.limits.steps = Some(steps);
            self
        }

        /// Parks the run once it has used this many input and output tokens in all.
        pub fn max_tokens(mut self, tokens: u64) -> Self {
            self.limits.tokens = Some(tokens);
            self
        }

        /// Parks the run once it has cost this many US dollars in all. The model needs known prices.
        pub fn max_cost(mut self, dollars: f64) -> Self {
            self.limits.cost_usd = Some(dollars);
            self
        }

        /// Interrupts and parks the run once it has run for this long in all.
        pub fn timeout(mut self, time: Duration) -> Self {
            self.limits.time = Some(time);
            self
        }

        /// Says that someone is there to answer. The run then waits for approvals and does not park for
        /// them, so its background jobs live on.
        pub fn attended(self) -> Self {
            Self { attended: true, ..self }
        }
    };
}

impl Turn {
    /// A turn with this prompt, in a new thread.
    pub fn new(prompt: impl Into<String>) -> Self {
        Self { prompt: prompt.into(), ..Self::default() }
    }

    /// Replaces the prompt, so that one turn's options can serve for many.
    pub fn prompt(self, prompt: impl Into<String>) -> Self {
        Self { prompt: prompt.into(), ..self }
    }

    pub(super) fn has_prompt(&self) -> bool {
        !self.prompt.trim().is_empty() || !self.images.is_empty()
    }

    /// Attaches an image to the prompt.
    pub fn image(mut self, image: Image) -> Self {
        self.images.push(image);
        self
    }

    /// Goes on in an existing thread, with its history and its sandbox. Rules and limits are the turn's own,
    /// unless it [inherits](Self::inherit) them. A thread that was blind stays so, unless the turn or a setting
    /// names another worker.
    pub fn thread(self, thread: ThreadId) -> Self {
        Self { thread: Some(thread), ..self }
    }

    /// Keeps the lane, rules, limits, variables, hosts, credentials and labels of the [thread](Self::thread)'s last
    /// turn. What this turn sets is added to those.
    pub fn inherit(self) -> Self {
        Self { inherit: Inherit::Everything, ..self }
    }

    /// [Inherits](Self::inherit) only what does not loosen the host's settings, for a caller who may not do so.
    /// That leaves out hosts, credentials, rules that allow, higher limits, and a lane that sees or may do more.
    pub fn inherit_within_settings(self) -> Self {
        Self { inherit: Inherit::WithinSettings, ..self }
    }

    /// Begins the new thread with these messages. Each call must be followed by its result.
    pub fn history(self, messages: impl IntoIterator<Item = Message>) -> Self {
        Self { history: messages.into_iter().collect(), ..self }
    }

    /// Replaces the system prompt, for this turn and the thread's later ones.
    pub fn system(self, text: impl Into<String>) -> Self {
        Self { system: Some(text.into()), ..self }
    }

    /// Offers the model a tool that the caller runs, for this turn. A call to it asks for approval only if a rule
    /// says so. The run then parks, with the call [pending](crate::Outcome::pending), until
    /// [`Host::complete_call`](crate::Host::complete_call) gives its result.
    pub fn deferred_tool(mut self, tool: ToolDefinition) -> Self {
        self.tools.push(tool);
        self
    }

    /// Has this turn end in JSON that fits a JSON Schema, as the outcome's [`output`](crate::Outcome::output). The
    /// model is told what is wrong three times, and then the run fails with `invalid_output`.
    pub fn output_schema(self, schema: Value) -> Self {
        Self { output_schema: Some(schema), ..self }
    }

    /// Uses this `PROVIDER/MODEL`.
    pub fn model(self, name: impl Into<String>) -> Self {
        Self { model: Some(name.into()), ..self }
    }

    /// Has tools work in this existing folder.
    pub fn workspace(self, folder: impl Into<PathBuf>) -> Self {
        Self { workspace: Some(folder.into()), ..self }
    }

    /// Has tools work in this existing sandbox.
    pub fn sandbox(self, sandbox: SandboxId) -> Self {
        Self { sandbox: Some(sandbox), ..self }
    }

    /// For a [fork](crate::Host::fork): has it work in a new workspace, with the files as they were at its step.
    pub fn with_files(self) -> Self {
        Self { with_files: true, ..self }
    }

    /// Has this driver make the thread's sandbox: `local`, `podman`, `docker`, or one from the settings.
    pub fn driver(mut self, name: impl Into<String>) -> Self {
        self.choice.driver = Some(name.into());
        self
    }

    /// Has tools work in a container of this image. With no driver, that is `podman`'s, or else `docker`'s.
    pub fn sandbox_image(mut self, image: impl Into<String>) -> Self {
        self.choice.image = Some(image.into());
        self
    }

    /// Sets a variable for the run's commands.
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.env.push((name.into(), value.into()));
        self
    }

    /// Adds a rule. It beats those of the settings, unless they deny.
    pub fn rule(mut self, rule: Rule) -> Self {
        self.rules.push(rule);
        self
    }

    /// Lets calls of `tool` run without approval.
    pub fn allow(self, tool: impl Into<String>) -> Self {
        self.rule(Rule::new(Permission::Allow, tool))
    }

    /// Has calls of `tool` wait for approval.
    pub fn ask(self, tool: impl Into<String>) -> Self {
        self.rule(Rule::new(Permission::Ask, tool))
    }

    /// Keeps `tool` from the model.
    pub fn deny(self, tool: impl Into<String>) -> Self {
        self.rule(Rule::new(Permission::Deny, tool))
    }

    /// Lets tools reach `HOST[:PORT]` or `*.SUFFIX[:PORT]`. The port is 443 unless named.
    pub fn allow_host(mut self, host: impl Into<String>) -> Self {
        self.hosts.push(host.into());
        self
    }

    /// Grants a credential that the settings declare.
    pub fn credential(mut self, name: impl Into<String>) -> Self {
        self.credentials.push(name.into());
        self
    }

    /// Labels the run. Labels [find it](crate::RunQuery::label) and reach [its tools](crate::CallContext::labels), and
    /// the model is not told of them. A run takes 32, each with a key of 64 bytes and a value of 256 at most.
    pub fn label(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.labels.insert(key.into(), value.into());
        self
    }

    /// Has a [scheduler](crate::Scheduler) cancel the run, and not take it over, if this process dies.
    pub fn cancel_if_interrupted(self) -> Self {
        Self { cancel_if_interrupted: true, ..self }
    }

    /// Names this request. Starting it again gives the same run, and resumes it if a crash interrupted it.
    /// The same key with another request is a `conflict`.
    pub fn key(self, idempotency_key: impl Into<String>) -> Self {
        Self { key: Some(idempotency_key.into()), ..self }
    }

    shared_options!();
}

impl From<&str> for Turn {
    fn from(prompt: &str) -> Self {
        Self::new(prompt)
    }
}

impl From<String> for Turn {
    fn from(prompt: String) -> Self {
        Self::new(prompt)
    }
}

impl Resume {
    pub(crate) fn to_json(&self) -> String {
        serde_json::json!(QueuedResume {
            worker: self.worker.clone(),
            isolation: self.isolation,
            limits: self.limits
        })
        .to_string()
    }

    /// The options that a run was queued with. Those that a newer host wrote, and this one cannot read, are no
    /// reason to hold the run up.
    pub(crate) fn from_row(row: &RunRow) -> Self {
        match row.options.as_deref().map(serde_json::from_str) {
            Some(Ok(QueuedResume { worker, isolation, limits })) => {
                Self { worker, isolation, limits, attended: false }
            }
            _ => Self::default(),
        }
    }

    pub(super) fn names_a_lane(&self) -> bool {
        self.worker.is_some() || self.isolation.is_some()
    }

    pub(crate) fn changes_anything(&self) -> bool {
        self.names_a_lane() || self.limits != Limits::default()
    }

    /// The lane that these options make of the `run`'s own.
    pub(crate) fn lane(&self, run: &RunInfo) -> Result<Lane, Error> {
        match (&self.worker, self.isolation) {
            (Some(worker), isolation) => Lane::resolve(worker, isolation),
            (None, Some(isolation)) => isolate(&run.worker, isolation),
            (None, None) => {
                Ok(Lane { worker: run.worker.clone(), isolation: run.isolation, visibility: run.visibility })
            }
        }
    }

    /// Goes on from the transcript, with the worker in this isolation.
    pub fn isolation(self, isolation: Isolation) -> Self {
        Self { isolation: Some(isolation), ..self }
    }

    shared_options!();
}
