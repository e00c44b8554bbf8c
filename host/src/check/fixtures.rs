//! The fixtures for checking a worker: a scripted model, a few tools, and a tap on the worker's pipe.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use async_trait::async_trait;
use serde::Deserialize;
use serde_json::json;
use tokio::sync::Semaphore;
use turnhost_wire::{Answer, Claim, HostFrame, WorkerFrame};

use super::dialect::Dialect;
use crate::{
    CallContext, Delta, Effect, Message, Model, ModelError, ModelInfo, ModelReply, ModelRequest, RunId, Tool,
    ToolDefinition, ToolOutput,
    launch::{Tap, Traffic},
};

/// The model's reply once its script has run out.
const FINAL_REPLY: &str = "Done.";

const RECENT_FRAMES_MAX: usize = 8;

/// What the model does when it is next asked.
#[expect(clippy::large_enum_variant, reason = "a script has a few, and nearly all are replies")]
pub(super) enum ModelAction {
    Reply(ModelReply),
    /// Ends the conversation, with this text if the loop takes text.
    Answer(&'static str),
    Fail(ModelError),
    /// Waits to be released, and then takes the next action.
    Hold,
}

/// One run's script, and what has been observed of the run.
#[derive(Default)]
pub(super) struct ScenarioState {
    pub actions: VecDeque<ModelAction>,
    pub window: Option<u64>,
    /// Whether a request for a summary waits to be released.
    pub hold_summary: bool,
    /// The number, from 0, of the frame at which to kill the worker.
    pub kill_at: Option<usize>,
    /// The latest conversation that was sent to the model. A loop may have several of its own, and then it is all.
    pub conversation: Vec<Arc<Message>>,
    /// How many replies the model has given, apart from the host's summaries.
    pub replies: usize,
    /// The text of each call that had an effect, in order.
    pub effects: Vec<String>,
    pub frames: usize,
    /// Whether the check has killed the worker, and the resulting fault is still to come.
    pub expects_fault: bool,
    pub recent_frames: VecDeque<String>,
    /// The features that were in force for the latest worker.
    pub features: Vec<String>,
    /// The number of the first frame that was a `mask`.
    pub first_mask: Option<usize>,
    /// How the latest worker finished.
    pub claim: Option<Claim>,
}

/// The state that the model, the tools and the tap share with the scenario.
pub(super) struct Fixture {
    state: Mutex<ScenarioState>,
    /// Unlike the state, it lasts from one run to the next.
    dialect: Mutex<Dialect>,
    /// Gains a permit when the model or a tool starts waiting to be released.
    pub holding: Semaphore,
    /// A permit releases it.
    pub release: Semaphore,
}

impl Fixture {
    pub(super) fn new(dialect: Dialect) -> Arc<Self> {
        Arc::new(Self {
            state: Mutex::default(),
            dialect: Mutex::new(dialect),
            holding: Semaphore::new(0),
            release: Semaphore::new(0),
        })
    }

    pub(super) fn set(&self, state: ScenarioState) {
        let features = std::mem::take(&mut self.state().features);
        *self.state() = ScenarioState { features, ..state };
        self.holding.forget_permits(usize::MAX);
        self.release.forget_permits(usize::MAX);
    }

    pub(super) fn state(&self) -> MutexGuard<'_, ScenarioState> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) fn dialect(&self) -> MutexGuard<'_, Dialect> {
        self.dialect.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Plays the script up to the model's next reply or error. A side conversation uses none of it.
    async fn next_reply(&self) -> Result<ModelReply, ModelError> {
        loop {
            let is_aside = self.dialect().is_aside();
            let action = if is_aside { None } else { self.state().actions.pop_front() };
            return match action {
                Some(ModelAction::Hold) => {
                    self.hold().await;
                    continue;
                }
                Some(ModelAction::Reply(scripted)) => {
                    let (reply, rest) = self.dialect().translate(scripted);
                    if let Some(rest) = rest {
                        self.state().actions.push_front(ModelAction::Reply(rest));
                    }
                    Ok(reply)
                }
                Some(ModelAction::Answer(text)) => Ok(self.dialect().answer(text)),
                Some(ModelAction::Fail(error)) => Err(error),
                None => Ok(self.dialect().answer(FINAL_REPLY)),
            };
        }
    }

    async fn use_tool(&self, kind: FixtureToolKind, text: String) -> ToolOutput {
        match kind {
            FixtureToolKind::Look => {}
            FixtureToolKind::Act | FixtureToolKind::Pay => self.state().effects.push(text.clone()),
            FixtureToolKind::Wait => self.hold().await,
            FixtureToolKind::Fail => return ToolOutput::error(text),
        }
        ToolOutput::ok(text)
    }

    async fn hold(&self) {
        self.holding.add_permits(1);
        if let Ok(permit) = self.release.acquire().await {
            permit.forget();
        }
    }
}

pub(super) struct FixtureModel(pub Arc<Fixture>);

#[async_trait]
impl Model for FixtureModel {
    fn info(&self) -> ModelInfo {
        let mut info = ModelInfo::new("script/check");
        info.scripted = true;
        info.context_tokens = self.0.state().window.unwrap_or(info.context_tokens);
        info
    }

    async fn complete(
        &self,
        request: ModelRequest<'_>,
        _: &mut (dyn for<'a> FnMut(Delta<'a>) + Send),
    ) -> Result<ModelReply, ModelError> {
        if request.summary {
            if self.0.state().hold_summary {
                self.0.hold().await;
            }
            return Ok(ModelReply::new("Some work was done."));
        }
        if !self.0.dialect().holds_own_conversation() {
            self.0.state().conversation.clear();
        }
        self.0.state().conversation.extend_from_slice(request.messages);
        let reply = self.0.next_reply().await?;
        self.0.state().replies += 1;
        Ok(reply)
    }
}

/// Each tool takes a `text`, and answers with it.
#[derive(Clone, Copy)]
pub(super) enum FixtureToolKind {
    /// Only reads.
    Look,
    /// Has an effect.
    Act,
    /// Has an effect that needs approval.
    Pay,
    /// Waits to be released.
    Wait,
    Fail,
}

impl FixtureToolKind {
    pub(super) const ALL: [Self; 5] = [Self::Look, Self::Act, Self::Pay, Self::Wait, Self::Fail];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::Look => "look",
            Self::Act => "act",
            Self::Pay => "pay",
            Self::Wait => "wait",
            Self::Fail => "fail",
        }
    }
}

pub(super) struct FixtureTool(pub FixtureToolKind, pub Arc<Fixture>);

#[derive(Deserialize)]
pub(super) struct Arguments {
    text: String,
}

#[async_trait]
impl Tool for FixtureTool {
    type Arguments = Arguments;

    fn definition(&self) -> ToolDefinition {
        let schema =
            json!({"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]});
        ToolDefinition::new(self.0.name(), "Answers with its text.", schema).effect(match self.0 {
            FixtureToolKind::Look | FixtureToolKind::Fail => Effect::Read,
            FixtureToolKind::Act | FixtureToolKind::Wait => Effect::Sandbox,
            FixtureToolKind::Pay => Effect::Outside,
        })
    }

    async fn call(&self, Arguments { text }: Arguments, _: &CallContext) -> ToolOutput {
        self.1.use_tool(self.0, text).await
    }
}

/// Stands in for the shell, for loops that only run commands. Each other tool is a command, and so is `echo`.
pub(super) struct FixtureShell(pub Arc<Fixture>);

impl FixtureShell {
    /// The settings under which its `pay` needs approval, as the tool does.
    pub(super) const RULES: &str = r#"rules = [{ tool = "shell", pattern = "pay *", action = "ask" }]"#;
}

#[derive(Deserialize)]
pub(super) struct ShellArguments {
    command: String,
}

#[async_trait]
impl Tool for FixtureShell {
    type Arguments = ShellArguments;

    fn definition(&self) -> ToolDefinition {
        let schema =
            json!({"type": "object", "properties": {"command": {"type": "string"}}, "required": ["command"]});
        ToolDefinition::new("shell", "Runs a command.", schema).effect(Effect::Sandbox)
    }

    async fn call(&self, ShellArguments { command }: ShellArguments, _: &CallContext) -> ToolOutput {
        // A loop may set variables or a folder on the lines before.
        let line = command.trim().lines().last().unwrap_or_default();
        let (program, text) = line.split_once(' ').unwrap_or((line, ""));
        match FixtureToolKind::ALL.into_iter().find(|kind| kind.name() == program) {
            Some(kind) => self.0.use_tool(kind, text.to_owned()).await,
            None if program == "echo" => ToolOutput::ok(format!("{text}\n")),
            None => ToolOutput::ok("No output."),
        }
    }
}

impl Tap for Fixture {
    fn frame(&self, _: RunId, frame: Traffic<'_>) -> bool {
        let mut state = self.state();
        let passes = state.kill_at != Some(state.frames);
        match frame {
            _ if !passes => {}
            Traffic::FromWorker(WorkerFrame::Generate(generate)) => self.dialect().observe(generate),
            Traffic::FromWorker(WorkerFrame::Mask { .. }) => {
                state.first_mask = state.first_mask.or(Some(state.frames))
            }
            Traffic::FromWorker(WorkerFrame::Finish { claim, .. }) => state.claim = Some(*claim),
            Traffic::ToWorker(HostFrame::Start(start)) => {
                state.features = start.features.iter().map(|name| name.0.clone()).collect();
                state.claim = None;
            }
            _ => {}
        }
        state.frames += 1;
        state.expects_fault |= !passes;
        if state.recent_frames.len() == RECENT_FRAMES_MAX {
            state.recent_frames.pop_front();
        }
        state
            .recent_frames
            .push_back(summarise_frame(frame) + if passes { "" } else { " (lost in the kill)" });
        passes
    }
}

/// A frame in a few words, for the explanation of a failure.
fn summarise_frame(frame: Traffic<'_>) -> String {
    match frame {
        Traffic::FromWorker(frame) => match frame {
            WorkerFrame::Hello(_) => "hello".into(),
            WorkerFrame::History { from, .. } => format!("history from {from}"),
            WorkerFrame::Resolve { messages, .. } => format!("resolve {}", messages.len()),
            WorkerFrame::Author { .. } => "author".into(),
            WorkerFrame::Model { keep, append, .. } => format!("model keep {keep} append {}", append.len()),
            WorkerFrame::Tools { calls, .. } => format!("tools {}", calls.len()),
            WorkerFrame::Compact { messages, .. } => format!("compact {}", messages.len()),
            WorkerFrame::Checkpoint { .. } => "checkpoint".into(),
            WorkerFrame::Finish { claim, .. } => format!("finish {}", json!(claim)),
            WorkerFrame::Describe { .. } => "describe".into(),
            WorkerFrame::Usage { .. } => "usage".into(),
            WorkerFrame::Mask { messages, .. } => format!("mask {}", messages.len()),
            WorkerFrame::Generate(generate) => {
                format!("generate {:.96} with {} messages", &*generate.key, generate.messages.len())
            }
            WorkerFrame::Call { key, .. } => format!("call {:.96}", &**key),
            WorkerFrame::Receive { key, .. } => format!("receive {:.96}", &**key),
            WorkerFrame::Conclude { .. } => "conclude".into(),
            _ => "a frame".into(),
        },
        Traffic::ToWorker(frame) => match frame {
            HostFrame::Start(start) => format!(
                "host: start with {} of {} messages, {} open calls and {} unread",
                start.context.len(),
                start.context_total,
                start.open_calls.len(),
                start.unread
            ),
            HostFrame::Reply { answer: Answer::Refused(refusal), .. } => {
                format!("host: refused {}", json!(refusal.code))
            }
            HostFrame::Reply { answer: Answer::Tools { waiting, .. }, .. } if !waiting.is_empty() => {
                format!("host: reply with {} waiting", waiting.len())
            }
            HostFrame::Input { .. } => "host: input".into(),
            HostFrame::Cancel {} => "host: cancel".into(),
            _ => "host: reply".into(),
        },
    }
}
