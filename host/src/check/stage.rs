//! What surrounds a worker under check: a scripted model, a few tools, and a watch on its pipe.

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use async_trait::async_trait;
use serde::Deserialize;
use serde_json::json;
use tokio::sync::Semaphore;
use turnhost_wire::{Answer, HostFrame, WorkerFrame};

use crate::{
    CallContext, Delta, Effect, Message, Model, ModelError, ModelInfo, ModelReply, ModelRequest, RunId, Tool,
    ToolDefinition, ToolOutput,
    launch::{Tap, Traffic},
};

/// The model's last word, whenever its script has run out.
const ANSWER: &str = "Done.";

const RECENT_FRAMES_MAX: usize = 8;

/// What the model does when it is next asked.
pub(super) enum Cue {
    Reply(ModelReply),
    Fail(ModelError),
    /// Waits to be released, and then takes the next cue.
    Hold,
}

/// One run's script, and what has been seen of it.
#[derive(Default)]
pub(super) struct Scene {
    pub cues: VecDeque<Cue>,
    pub window: Option<u64>,
    /// Whether a request for a summary waits to be released.
    pub hold_summary: bool,
    /// The number, from 0, of the frame at which to end the worker.
    pub cut_at: Option<usize>,
    /// The latest conversation that the model was asked to go on with.
    pub conversation: Vec<Arc<Message>>,
    /// The text of each call that had an effect, in order.
    pub effects: Vec<String>,
    pub frames: usize,
    /// Whether the worker has been ended, and the fault for that has yet to be seen.
    pub owes_fault: bool,
    pub recent_frames: VecDeque<String>,
}

pub(super) struct Stage {
    scene: Mutex<Scene>,
    /// Gains a permit when the model or a tool begins to hold.
    pub holding: Semaphore,
    /// A permit lets it go on.
    pub release: Semaphore,
}

impl Stage {
    pub(super) fn new() -> Arc<Self> {
        Arc::new(Self { scene: Mutex::default(), holding: Semaphore::new(0), release: Semaphore::new(0) })
    }

    pub(super) fn set(&self, scene: Scene) {
        *self.scene() = scene;
        self.holding.forget_permits(usize::MAX);
        self.release.forget_permits(usize::MAX);
    }

    pub(super) fn scene(&self) -> MutexGuard<'_, Scene> {
        self.scene.lock().unwrap_or_else(PoisonError::into_inner)
    }

    async fn hold(&self) {
        self.holding.add_permits(1);
        if let Ok(permit) = self.release.acquire().await {
            permit.forget();
        }
    }
}

pub(super) struct StageModel(pub Arc<Stage>);

#[async_trait]
impl Model for StageModel {
    fn info(&self) -> ModelInfo {
        let mut info = ModelInfo::new("script/check");
        info.scripted = true;
        info.context_tokens = self.0.scene().window.unwrap_or(info.context_tokens);
        info
    }

    async fn complete(
        &self,
        request: ModelRequest<'_>,
        _: &mut (dyn for<'a> FnMut(Delta<'a>) + Send),
    ) -> Result<ModelReply, ModelError> {
        if request.summary {
            if self.0.scene().hold_summary {
                self.0.hold().await;
            }
            return Ok(ModelReply::new("Some work was done."));
        }
        self.0.scene().conversation = request.messages.to_vec();
        loop {
            let cue = self.0.scene().cues.pop_front();
            match cue {
                Some(Cue::Hold) => self.0.hold().await,
                Some(Cue::Reply(reply)) => return Ok(reply),
                Some(Cue::Fail(error)) => return Err(error),
                None => return Ok(ModelReply::new(ANSWER)),
            }
        }
    }
}

/// Each tool takes a `text`, and answers with it.
#[derive(Clone, Copy)]
pub(super) enum Prop {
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

impl Prop {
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

pub(super) struct StageTool(pub Prop, pub Arc<Stage>);

#[derive(Deserialize)]
pub(super) struct Arguments {
    text: String,
}

#[async_trait]
impl Tool for StageTool {
    type Arguments = Arguments;

    fn definition(&self) -> ToolDefinition {
        let schema =
            json!({"type": "object", "properties": {"text": {"type": "string"}}, "required": ["text"]});
        ToolDefinition::new(self.0.name(), "Answers with its text.", schema).effect(match self.0 {
            Prop::Look | Prop::Fail => Effect::Read,
            Prop::Act | Prop::Wait => Effect::Sandbox,
            Prop::Pay => Effect::Outside,
        })
    }

    async fn call(&self, Arguments { text }: Arguments, _: &CallContext) -> ToolOutput {
        match self.0 {
            Prop::Look => {}
            Prop::Act | Prop::Pay => self.1.scene().effects.push(text.clone()),
            Prop::Wait => self.1.hold().await,
            Prop::Fail => return ToolOutput::error(text),
        }
        ToolOutput::ok(text)
    }
}

impl Tap for Stage {
    fn frame(&self, _: RunId, frame: Traffic<'_>) -> bool {
        let mut scene = self.scene();
        let passes = scene.cut_at != Some(scene.frames);
        scene.frames += 1;
        scene.owes_fault |= !passes;
        if scene.recent_frames.len() == RECENT_FRAMES_MAX {
            scene.recent_frames.pop_front();
        }
        scene.recent_frames.push_back(outline(frame) + if passes { "" } else { " (lost in the kill)" });
        passes
    }
}

/// A frame in a few words, for the explanation of a failure.
fn outline(frame: Traffic<'_>) -> String {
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
