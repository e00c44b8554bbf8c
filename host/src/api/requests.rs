//! The bodies that start and resume a run, and what they become once they are within the request limits.

use std::{collections::BTreeMap, path::PathBuf};

use base64::{Engine, engine::general_purpose::STANDARD};
use serde::Deserialize;
use turnhost::{Error, ErrorCode, Image, Resume, ToolDefinition, Turn};
use utoipa::ToSchema;

use super::{Api, problem::Problem, request_limits::Budget};
use crate::{parse, set_if::SetIf};

/// Every rule is stored with the run and consulted for each call.
const RULES_MAX: usize = 256;

/// A turn to start. It can tighten the operator's settings, and cannot loosen them.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(examples(json!({ "prompt": "Write a program and make it work", "ask": ["shell"] })))]
pub struct NewRun {
    /// The task.
    prompt: String,
    /// PNG, JPEG, GIF or WebP files in base64, shown after the prompt.
    #[serde(default)]
    images: Vec<String>,
    /// Go on in this thread.
    thread: Option<String>,
    /// Keep the lane, rules, limits, variables and labels of that thread's last turn, as far as a request could ask for them.
    #[serde(default)]
    inherit: bool,
    /// Begin a new thread with these messages, such as `{"role": "user", "text": "Hello"}`.
    #[serde(default)]
    #[schema(value_type = Vec<Object>)]
    history: Vec<serde_json::Value>,
    /// Replaces the system prompt.
    system: Option<String>,
    /// Work in this sandbox.
    sandbox: Option<String>,
    /// Work in this folder, which must lie directly in the server's workspace root.
    #[schema(value_type = Option<String>)]
    workspace: Option<PathBuf>,
    /// A driver that the operator lists.
    driver: Option<String>,
    /// The image of such a driver.
    image: Option<String>,
    /// Variables for the run's commands.
    #[serde(default)]
    env: BTreeMap<String, String>,
    /// The caller's own tools. A call to one parks the run until it is given its result.
    #[serde(default)]
    tools: Vec<CallersTool>,
    /// A JSON Schema that the answer must fit. The run then has `output`, or fails with `invalid_output`.
    #[schema(value_type = Option<Object>)]
    output_schema: Option<serde_json::Value>,
    /// Tools whose calls wait for approval.
    #[serde(default)]
    ask: Vec<String>,
    /// Tools to keep from the model.
    #[serde(default)]
    deny: Vec<String>,
    /// Credentials that the run needs. It is refused unless the profile grants them.
    #[serde(default)]
    credentials: Vec<String>,
    /// Up to 32 labels, which find the run and reach its tools. A key has at most 64 bytes and no `=`, and a value 256.
    #[serde(default)]
    labels: BTreeMap<String, String>,
    /// Another model of the server's provider, or `script/demo`.
    model: Option<String>,
    /// An isolated, built-in lane that sees no more than the server's own, such as `rust:process`.
    worker: Option<String>,
    /// Park after this many model replies.
    #[schema(minimum = 1, format = "uint32")]
    max_steps: Option<u32>,
    /// Park after this many tokens.
    #[schema(minimum = 1, format = "uint64")]
    max_tokens: Option<u64>,
    /// Park after this cost in US dollars.
    max_cost: Option<f64>,
    timeout: Option<Time>,
}

/// A tool that the caller runs.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(as = Tool)]
pub struct CallersTool {
    /// Up to 64 letters, digits, `_` and `-`. It cannot be the name of one of the host's tools.
    name: String,
    /// What it does, for the model.
    #[serde(default)]
    description: String,
    /// The JSON Schema of its arguments, which are an object.
    #[schema(value_type = Object)]
    schema: serde_json::Value,
    /// Whether running a call twice does no harm.
    #[serde(default)]
    replay_safe: bool,
}

impl From<CallersTool> for ToolDefinition {
    fn from(tool: CallersTool) -> Self {
        let definition = Self::new(tool.name, tool.description, tool.schema);
        if tool.replay_safe { definition.replay_safe() } else { definition }
    }
}

/// How to go on. Each limit is on the whole run, and none can exceed the operator's ceiling.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub struct Resumption {
    /// Go on from the transcript in this lane.
    worker: Option<String>,
    #[schema(minimum = 1, format = "uint32")]
    max_steps: Option<u32>,
    #[schema(minimum = 1, format = "uint64")]
    max_tokens: Option<u64>,
    max_cost: Option<f64>,
    timeout: Option<Time>,
}

/// A length of time: seconds, or text such as `10m`.
#[derive(Deserialize, ToSchema)]
#[serde(untagged, expecting = "expected seconds, or a time such as \"10m\"")]
pub enum Time {
    #[schema(format = "uint32")]
    Seconds(u32),
    Text(String),
}

impl Time {
    pub fn duration(self) -> Result<std::time::Duration, Problem> {
        let time = match self {
            Self::Seconds(seconds) => Some(std::time::Duration::from_secs(seconds.into())),
            Self::Text(text) => parse::duration(&text),
        };
        time.filter(|time| !time.is_zero())
            .ok_or_else(|| Problem::invalid("`timeout` is not a time above 0; give one such as 90s or 10m"))
    }
}

/// A [`Turn`] or a [`Resume`] with the lane and the budget of a body. It returns early if they are not allowed.
macro_rules! within_limits {
    ($kind:ty, $body:expr, $limits:expr) => {{
        let time = $body.timeout.map(Time::duration).transpose()?;
        let asked = Budget { steps: $body.max_steps, tokens: $body.max_tokens, cost: $body.max_cost, time };
        let budget = $limits.budget(asked)?;
        let lane = $body.worker.as_deref().map(|name| $limits.lane(name)).transpose()?;
        <$kind>::default()
            .set_if(budget.steps, <$kind>::max_steps)
            .set_if(budget.tokens, <$kind>::max_tokens)
            .set_if(budget.cost, <$kind>::max_cost)
            .set_if(budget.time, <$kind>::timeout)
            .set_if(lane, <$kind>::worker)
    }};
}

impl NewRun {
    pub(super) async fn into_turn(self, Api { host, limits, .. }: &Api) -> Result<Turn, Problem> {
        if self.ask.len() + self.deny.len() > RULES_MAX {
            let message =
                format!("`ask` and `deny` are over their limit of {RULES_MAX} tools; use `*` in a name");
            return Err(Error::new(ErrorCode::LimitExceeded, message).into());
        }
        let history = parse::history(self.history)
            .map_err(|problem| Problem::invalid(format!("`history`: {problem}")))?;
        let mut turn = within_limits!(Turn, self, limits).prompt(self.prompt).history(history);
        turn = turn.set_if(self.system, Turn::system);
        limits.variables(&self.env)?;
        turn = self.env.into_iter().fold(turn, |turn, (name, value)| turn.env(name, value));
        turn = self.labels.into_iter().fold(turn, |turn, (key, value)| turn.label(key, value));
        turn = self.tools.into_iter().map(Into::into).fold(turn, Turn::deferred_tool);
        turn = turn.set_if(self.output_schema, Turn::output_schema);
        turn = self.ask.into_iter().fold(turn, Turn::ask);
        turn = self.deny.into_iter().fold(turn, Turn::deny);
        for name in self.credentials {
            turn = turn.credential(limits.credential(name)?);
        }
        for image in self.images {
            let not_base64 = |error| Problem::invalid(format!("an image is not in standard base64: {error}"));
            turn = turn.image(Image::from_bytes(&STANDARD.decode(image).map_err(not_base64)?)?);
        }
        if let Some(name) = &self.model {
            turn = turn.model(limits.model(name)?);
        }
        if let Some(info) = limits.driver(self.driver.as_deref(), self.image.as_deref())? {
            turn = turn.driver(&info.driver).set_if(info.image.as_ref(), Turn::sandbox_image);
        }
        if let Some(path) = &self.workspace {
            turn = turn.workspace(limits.workspace(path)?);
        }
        if let Some(id) = &self.thread {
            turn = turn.thread(host.find_thread(id).await?);
        }
        if self.inherit {
            turn = turn.inherit_within_settings();
        }
        if let Some(id) = &self.sandbox {
            // A whole id is not looked up here, so that a request can be repeated once its sandbox is gone.
            turn = turn.sandbox(match id.parse() {
                Ok(whole) => whole,
                Err(_) => host.find_sandbox(id).await?,
            });
        }
        Ok(turn)
    }
}

impl Resumption {
    pub(super) fn into_resume(self, api: &Api) -> Result<Resume, Problem> {
        Ok(within_limits!(Resume, self, api.limits))
    }
}
