//! The simulated run's setup, tools and model.

use std::{
    sync::{Arc, LazyLock},
    time::Duration,
};

use async_trait::async_trait;
use serde_json::{Value, json};
use turnhost_contracts::{
    Grant, Isolation, Permission, ProviderData, Rule, SandboxId, SandboxLevel, ThreadId, Usage, Visibility,
    record::{Budget, Setup},
};

use super::{Rng, World};
use crate::{
    model::{Defect, FailureKind, ModelError, ModelReply},
    run::machine::ModelCall,
    tool::{AnyTool, CallContext, Effect, ToolDefinition, ToolOutput, Toolbox, deferred},
};

/// In every piece of content, and so in no frame of a blind worker.
pub(super) const SECRET: &str = "plantedtext";
pub(super) const PROMPT: &str = "The plantedtext task.";

pub(super) const LEAN: &str = "lean";

const SERVED_WINDOW: u64 = 1600;

pub(super) const READ: &str = "look";
/// An effect that is safe to replay, and changes a file of its own.
pub(super) const SAFE: &str = "put";
pub(super) const UNSAFE: &str = "append";
/// An effect that needs approval.
pub(super) const GATED: &str = "pay";
pub(super) const DENIED: &str = "destroy";
/// A caller's own tool. In some runs a rule asks about it.
pub(super) const DEFERRED: &str = "refund";

pub(super) static TOOLS: LazyLock<Toolbox> = LazyLock::new(|| {
    let mut tools = Toolbox::default();
    for name in [READ, SAFE, UNSAFE, GATED, DENIED] {
        tools.add(Arc::new(Declared(name))).unwrap();
    }
    tools.add(deferred(Declared(DEFERRED).definition())).unwrap();
    tools
});

/// The simulator plays the tools itself, and needs only their definitions.
struct Declared(&'static str);

#[async_trait]
impl AnyTool for Declared {
    fn definition(&self) -> ToolDefinition {
        let definition = ToolDefinition::new(self.0, "", json!({ "required": ["text"] }));
        match self.0 {
            READ => definition.effect(Effect::Read),
            SAFE => definition.effect(Effect::Sandbox).replay_safe().changes_file("text"),
            GATED => definition,
            _ => definition.effect(Effect::Sandbox),
        }
    }

    async fn call(&self, _: Value, _: &CallContext) -> ToolOutput {
        unreachable!("the simulator has no runtime")
    }
}

pub(super) fn setup(rng: &mut Rng) -> Setup {
    let steps = if rng.one_in(5) { 2 } else { 500 };
    let has_grants = rng.one_in(4);
    let mut run_rules = vec![Rule::new(Permission::Deny, DENIED)];
    run_rules.extend(rng.one_in(3).then(|| Rule::new(Permission::Ask, DEFERRED)));
    let is_lean = !has_grants && rng.one_in(4);
    let context_tokens = match rng.one_in(3) {
        _ if is_lean => 14_000,
        true if !has_grants => 1400,
        _ => 128_000,
    };
    Setup {
        thread: ThreadId::from_random([1; 16]),
        profile: "sandboxed".into(),
        worker: if is_lean { LEAN } else { "rust" }.into(),
        isolation: Isolation::None,
        visibility: if has_grants || rng.one_in(3) { Visibility::Resolved } else { Visibility::Blind },
        grants: if has_grants { Grant::ALL.into() } else { Vec::new() },
        other_models: Vec::new(),
        sandbox: SandboxId::from_random([2; 16]),
        sandbox_level: SandboxLevel::Full,
        driver: rng.one_in(2).then(|| "podman".into()),
        image: None,
        soft_limits: Vec::new(),
        caveats: Vec::new(),
        workspace: "/work".into(),
        workspace_in_image: false,
        workspace_copy: 0,
        snapshots: !rng.one_in(4),
        undoes: None,
        model: "script/sim".into(),
        scripted: true,
        context_tokens,
        reply_tokens: 100,
        run_rules,
        host_rules: Vec::new(),
        asks_outside: true,
        budget: Budget { steps, tokens: None, cost_usd: None, time_ms: rng.one_in(5).then_some(1500) },
        env: Vec::new(),
        hosts: Vec::new(),
        credentials: Vec::new(),
        labels: Default::default(),
    }
}

/// What the model says. Asked again after a loss of power, it says something else.
pub(super) fn reply(call: &ModelCall, world: &mut World) -> Result<ModelReply, ModelError> {
    let mut reply = ModelReply { usage: Usage::tokens(7, 3), ..ModelReply::new(SECRET) };
    reply.provider_data = Some(ProviderData::new("sim", SECRET));
    if world.fault(6, "broken model") {
        return match world.rng.below(16) {
            0 => Err(ModelError::fatal(SECRET)),
            1 | 2 => Err(ModelError::overflow(SECRET)),
            3 | 4 => Err(ModelError::transient(SECRET, Some(Duration::from_secs(600)))),
            5 | 6 => Ok(ModelReply { text: String::new(), ..reply }),
            7 => Ok(ModelReply { truncated: true, ..reply.call(UNSAFE, &json!({ "text": SECRET })) }),
            8 | 9 => Ok(ModelReply { defect: Some(Defect::malformed_call(SECRET)), ..reply }),
            10 => Err(ModelError::new(FailureKind::Reasoning, SECRET)),
            11 if call.window > SERVED_WINDOW => {
                Err(ModelError::new(FailureKind::SmallerWindow { tokens: SERVED_WINDOW }, SECRET))
            }
            _ => Err(ModelError::transient(SECRET, None)),
        };
    }
    if !call.is_summary() && call.step < world.steps {
        for _ in 0..=world.rng.below(4) {
            let tools =
                [READ, READ, READ, SAFE, UNSAFE, UNSAFE, GATED, GATED, DEFERRED, DEFERRED, DENIED, SECRET];
            let tool = tools[world.rng.below(tools.len() as u64) as usize];
            let name = if world.rng.one_in(12) { "wrong" } else { "text" };
            reply = reply.call(tool, &json!({ name: format!("{SECRET} {}", world.rng.below(1 << 40)) }));
        }
    } else if world.rng.one_in(2) {
        // This answer fits the output schema, which some runs have.
        reply.text = json!([SECRET]).to_string();
    }
    Ok(reply)
}
