//! The scenarios. They ask for what the wire's page requires, and leave a loop its own policy.

use std::time::Duration;

use futures_util::future::BoxFuture;
use serde_json::json;

use super::{
    stage::{
        Cue, Prop,
        Prop::{Act, Fail, Look, Pay, Wait},
        Scene,
    },
    trial::{Trial, Verdict, require},
};
use crate::{ErrorCode, Message, ModelError, ModelReply, ParkReason, Resume, RunStatus, Turn};

pub(super) struct Scenario {
    pub name: &'static str,
    /// What a worker must do to pass.
    pub rule: &'static str,
    pub play: for<'a> fn(&'a mut Trial) -> BoxFuture<'a, Verdict>,
}

macro_rules! scenarios {
    ($($play:ident: $rule:literal,)+) => {
        &[$(Scenario { name: stringify!($play), rule: $rule, play: |trial| Box::pin($play(trial)) }),+]
    };
}

pub(super) const SCENARIOS: &[Scenario] = scenarios! {
    plain_reply: "Say `hello`, send `model`, and finish with `completed` after a reply with no calls.",
    batch: "Settle every call of a reply, and then append the reply and its results in their order.",
    invalid_calls: "Send invalid and unknown calls to `tools` like any other.",
    park_and_resume: "Finish with `parked` when calls are `waiting`, and send `open_calls` to `tools` at the start.",
    denial: "Give the model the result of a denied call.",
    cancel_at_start: "Answer `cancel` with the claim `cancelled` within a second.",
    cancel_in_model_call: "Answer `cancel` with the claim `cancelled` within a second, though `model` is open.",
    cancel_in_tool_call: "Answer `cancel` with the claim `cancelled` within a second, though `tools` is open.",
    cancel_in_compaction: "Answer `cancel` with the claim `cancelled` within a second, though `compact` is open.",
    kill_at_each_frame: "Go on from `start` alone, wherever the run stands and however old the checkpoint is.",
    provider_errors: "Finish with `parked` or `failed` when the host refuses with that code.",
    large_messages: "Take frames of up to 16 MiB, and keep each `resolve` within the limits.",
    long_history: "Fetch the rest of a long context with `history`.",
    steering: "Expect `input` at any time, count `delivered` into the last list, and send `model` when input is unread.",
    compaction: "Send `compact` when `model` is refused with `context_overflow`, and then `model` again.",
    spent_budget: "Finish with `parked` when the host refuses with that code.",
    no_progress: "Expect the host's own notes in `delivered`, and finish with `parked` when refused so.",
};

const TASK: &str = "Do the task.";

fn script(cues: impl IntoIterator<Item = Cue>) -> Scene {
    Scene { cues: cues.into_iter().collect(), ..Scene::default() }
}

fn with_calls(reply: ModelReply, calls: &[(Prop, &str)]) -> Cue {
    Cue::Reply(
        calls.iter().fold(reply, |reply, (prop, text)| reply.call(prop.name(), &json!({"text": text}))),
    )
}

fn calls(calls: &[(Prop, &str)]) -> Cue {
    with_calls(ModelReply::default(), calls)
}

fn overflow() -> Cue {
    Cue::Fail(ModelError::overflow("the prompt is too long"))
}

async fn plain_reply(trial: &mut Trial) -> Verdict {
    trial.start(script([]), TASK).await?;
    trial.completes().await?;
    trial.model_saw(&[TASK])
}

async fn batch(trial: &mut Trial) -> Verdict {
    let first = calls(&[(Look, "one"), (Act, "two"), (Fail, "three"), (Act, "four")]);
    trial.start(script([first, calls(&[(Act, "five")])]), TASK).await?;
    trial.completes().await?;
    trial.had_effects(&["two", "four", "five"])?;
    trial.model_saw(&["five"])
}

async fn invalid_calls(trial: &mut Trial) -> Verdict {
    let wrong = ModelReply::default().call("nonesuch", &json!({})).call(Act.name(), &json!({"text": 4}));
    let mut cut_off = ModelReply::default().call(Act.name(), &json!({"text": "cut off"}));
    cut_off.truncated = true;
    trial.start(script([with_calls(wrong, &[(Act, "valid")]), Cue::Reply(cut_off)]), TASK).await?;
    trial.completes().await?;
    trial.had_effects(&["valid"])
}

async fn park_and_resume(trial: &mut Trial) -> Verdict {
    trial.start(script([calls(&[(Act, "before"), (Pay, "gated"), (Act, "after")])]), TASK).await?;
    trial.parks(ParkReason::Approval).await?;
    trial.had_effects(&["before"])?;
    trial.approve().await?;
    trial.resume().await?;
    trial.completes().await?;
    trial.had_effects(&["before", "gated", "after"])?;
    trial.model_saw(&["before", "gated", "after"])
}

async fn denial(trial: &mut Trial) -> Verdict {
    trial.start(script([calls(&[(Pay, "gated"), (Act, "after")])]), TASK).await?;
    trial.parks(ParkReason::Approval).await?;
    trial.deny("not today").await?;
    trial.resume().await?;
    trial.completes().await?;
    trial.had_effects(&["after"])?;
    trial.model_saw(&["not today", "after"])
}

/// The thread must stay usable, though the new run's context ends in whatever the cancel left.
async fn cancel_and_go_on(trial: &mut Trial) -> Verdict {
    trial.cancel().await?;
    trial.stops(RunStatus::Cancelled).await?;
    trial.follow_up(script([]), "Try again.").await?;
    trial.completes().await?;
    trial.model_saw(&["Try again."])
}

async fn cancel_at_start(trial: &mut Trial) -> Verdict {
    trial.start(script([Cue::Hold]), TASK).await?;
    cancel_and_go_on(trial).await
}

async fn cancel_in_model_call(trial: &mut Trial) -> Verdict {
    trial.start(script([calls(&[(Look, "one")]), Cue::Hold]), TASK).await?;
    trial.holds().await?;
    cancel_and_go_on(trial).await
}

async fn cancel_in_tool_call(trial: &mut Trial) -> Verdict {
    trial.start(script([calls(&[(Wait, "one"), (Act, "two")])]), TASK).await?;
    trial.holds().await?;
    cancel_and_go_on(trial).await
}

async fn cancel_in_compaction(trial: &mut Trial) -> Verdict {
    trial.start(Scene { hold_summary: true, ..script([calls(&[(Look, "one")]), overflow()]) }, TASK).await?;
    trial.holds().await?;
    cancel_and_go_on(trial).await
}

async fn kill_at_each_frame(trial: &mut Trial) -> Verdict {
    // The last round is the one that ends before its cut comes.
    for cut in 0.. {
        let cues = [calls(&[(Act, "one"), (Pay, "two")]), overflow(), calls(&[(Act, "three")])];
        let round = async {
            trial.start(Scene { cut_at: Some(cut), ..script(cues) }, TASK).await?;
            trial.parks(ParkReason::Approval).await?;
            trial.approve().await?;
            trial.resume().await?;
            trial.completes().await?;
            trial.had_effects(&["one", "two", "three"])
        };
        round.await.map_err(|failure| format!("after a kill at frame {}, {failure}", cut + 1))?;
        if trial.stage.scene().frames <= cut {
            break;
        }
    }
    Ok(())
}

async fn provider_errors(trial: &mut Trial) -> Verdict {
    let busy = |seconds| Cue::Fail(ModelError::transient("overloaded", Some(Duration::from_secs(seconds))));
    let refusal = Cue::Fail(ModelError::fatal("no such model"));
    trial
        .start(script([busy(0), calls(&[(Act, "one")]), busy(3600), calls(&[(Act, "two")]), refusal]), TASK)
        .await?;
    trial.parks(ParkReason::Provider).await?;
    trial.resume().await?;
    let error = trial.stops(RunStatus::Failed).await?.error;
    let blames_provider = error.as_ref().is_some_and(|error| error.code == ErrorCode::ProviderRefused);
    require(blames_provider, || format!("the run failed with {error:?}, and not with the provider's error"))?;
    trial.had_effects(&["one", "two"])
}

async fn large_messages(trial: &mut Trial) -> Verdict {
    // Together they pass the limit of one `resolve`, which shows when the run resumes.
    let large = |mib: usize| format!("\"語\"\n🦀{}", "x".repeat(1013)).repeat(mib * 1024);
    let reply = with_calls(ModelReply::new(large(6)), &[(Pay, "one")]);
    trial.start(Scene { window: Some(20_000_000), ..script([reply]) }, large(3)).await?;
    trial.parks(ParkReason::Approval).await?;
    trial.approve().await?;
    trial.resume().await?;
    trial.completes().await?;
    trial.model_saw(&["one"])
}

async fn long_history(trial: &mut Trial) -> Verdict {
    const TURNS: usize = 1100;
    let history =
        (0..TURNS).flat_map(|turn| [Message::user(format!("Turn {turn}")), Message::assistant("Yes.")]);
    trial.start(script([calls(&[(Act, "one")])]), Turn::new(TASK).history(history)).await?;
    trial.completes().await?;
    trial.model_saw(&[TASK, "one"])
}

async fn steering(trial: &mut Trial) -> Verdict {
    let early_answer = Cue::Reply(ModelReply::new("That is all."));
    let cues =
        [calls(&[(Wait, "one")]), calls(&[(Look, "more")]), calls(&[(Pay, "two")]), Cue::Hold, early_answer];
    trial.start(script(cues), TASK).await?;
    trial.steer_while_held("During a tool.").await?;
    trial.parks(ParkReason::Approval).await?;
    trial.steer("While parked.").await?;
    trial.approve().await?;
    trial.resume().await?;
    trial.steer_while_held("During the last reply.").await?;
    trial.completes().await?;
    trial.model_saw(&[
        "one",
        "During a tool.",
        "two",
        "While parked.",
        "That is all.",
        "During the last reply.",
    ])
}

async fn compaction(trial: &mut Trial) -> Verdict {
    let texts: Vec<_> = (0..24).map(|step| format!("{step} {}", "word ".repeat(300))).collect();
    let steps = texts.iter().map(|text| calls(&[(Look, text)]));
    // Then the provider turns out to hold less than the host thinks, twice in a row.
    let cues = steps.chain([overflow(), overflow(), calls(&[(Act, "last")])]);
    trial.start(Scene { window: Some(8000), ..script(cues) }, TASK).await?;
    trial.completes().await?;
    trial.had_effects(&["last"])?;
    trial.model_saw(&[TASK, "last"])
}

async fn spent_budget(trial: &mut Trial) -> Verdict {
    trial
        .start(script([calls(&[(Act, "one")]), calls(&[(Act, "two")])]), Turn::new(TASK).max_steps(1))
        .await?;
    trial.parks(ParkReason::Budget).await?;
    trial.resume_with(Resume::default().max_steps(100)).await?;
    trial.completes().await?;
    trial.had_effects(&["one", "two"])
}

async fn no_progress(trial: &mut Trial) -> Verdict {
    trial.start(script((0..40).map(|_| calls(&[(Fail, "the same")]))), TASK).await?;
    trial.parks(ParkReason::NoProgress).await?;
    trial.stage.scene().cues.clear();
    trial.resume().await?;
    trial.completes().await
}
