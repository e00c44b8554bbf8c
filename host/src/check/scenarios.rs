//! The scenarios. They ask for what the wire's page requires, and leave a loop its own policy.

use std::time::Duration;

use futures_util::future::BoxFuture;
use serde_json::json;

use super::{
    dialect::Channel,
    fixtures::{
        FixtureToolKind,
        FixtureToolKind::{Act, Fail, Look, Pay, Wait},
        ModelAction, ScenarioState,
    },
    runner::{Checked, NotPassed, Runner, require},
};
use crate::{
    Answer, Decision, ErrorCode, Message, ModelError, ModelReply, ParkReason, Resume, RunStatus, Turn,
};

pub(super) struct Scenario {
    pub name: &'static str,
    /// What a worker must do to pass.
    pub rule: &'static str,
    pub play: for<'a> fn(&'a mut Runner) -> BoxFuture<'a, Checked>,
}

macro_rules! scenarios {
    ($($play:ident: $rule:literal,)+) => {
        &[$(Scenario { name: stringify!($play), rule: $rule, play: |runner| Box::pin($play(runner)) }),+]
    };
}
pub(super) use scenarios;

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
    kill_at_each_frame: "Go on from `start` alone, wherever the run stands and however old the checkpoint is, and repeat nothing.",
    provider_errors: "Finish with `parked` or `failed` when the host refuses with that code.",
    large_messages: "Take frames of up to 16 MiB, and keep each `resolve` within the limits.",
    long_history: "Fetch the rest of a long context with `history`.",
    steering: "Expect `input` at any time, count `delivered` into the last list, and send `model` when input is unread.",
    compaction: "Send `compact` when `model` is refused with `context_overflow`, and then `model` again.",
    spent_budget: "Finish with `parked` when the host refuses with that code.",
    no_progress: "Expect the host's own notes in `delivered`, and finish with `parked` when refused so.",
};

pub(super) const TASK: &str = "Do the task.";

pub(super) fn script(actions: impl IntoIterator<Item = ModelAction>) -> ScenarioState {
    ScenarioState { actions: actions.into_iter().collect(), ..ScenarioState::default() }
}

fn with_calls(reply: ModelReply, calls: &[(FixtureToolKind, &str)]) -> ModelAction {
    ModelAction::Reply(
        calls.iter().fold(reply, |reply, (kind, text)| reply.call(kind.name(), &json!({"text": text}))),
    )
}

pub(super) fn calls(calls: &[(FixtureToolKind, &str)]) -> ModelAction {
    with_calls(ModelReply::default(), calls)
}

pub(super) fn overflow() -> ModelAction {
    ModelAction::Fail(ModelError::overflow("the prompt is too long"))
}

/// It also finds the ending that a loop with its own conversation takes, which the other scenarios then use.
async fn plain_reply(runner: &mut Runner) -> Checked {
    let first = answer_at_once(runner).await;
    let (Err(NotPassed::Failed(failure)), true) = (&first, runner.holds_own_conversation()) else {
        return first;
    };
    let endings = runner.fixture.dialect().other_endings();
    for ending in endings {
        runner.clear().await;
        runner.fixture.dialect().ending = ending;
        if answer_at_once(runner).await.is_ok() {
            return Ok(());
        }
    }
    Err(NotPassed::Failed(format!(
        "{failure}\nNor did the loop end on a call to one of its own tools. If it ends on a command, or parses \
         commands from text, say how under [check] in its manifest."
    )))
}

async fn answer_at_once(runner: &mut Runner) -> Checked {
    // Enough for guardrails and plans, and a quick end for a loop that takes none of the answers.
    const STEPS_MAX: u32 = 16;
    runner.start(script([]), Turn::new(TASK).max_steps(STEPS_MAX)).await?;
    runner.completes().await?;
    runner.model_saw(&[TASK])
}

fn needs_host_compaction(runner: &Runner) -> Checked {
    let reason = "The loop holds its own conversation, which the host does not compact.";
    NotPassed::leave_out_if(runner.holds_own_conversation(), reason)
}

async fn batch(runner: &mut Runner) -> Checked {
    let first = calls(&[(Look, "one"), (Act, "two"), (Fail, "three"), (Act, "four")]);
    runner.start(script([first, calls(&[(Act, "five")])]), TASK).await?;
    runner.completes().await?;
    runner.had_effects(&["two", "four", "five"])?;
    runner.model_saw(&["five"])
}

async fn invalid_calls(runner: &mut Runner) -> Checked {
    let only_runs_commands =
        runner.fixture.dialect().channel.as_ref().is_some_and(|it| *it != Channel::Calls);
    NotPassed::leave_out_if(only_runs_commands, "The loop only runs commands.")?;
    let wrong = ModelReply::default().call("nonesuch", &json!({})).call(Act.name(), &json!({"text": 4}));
    let mut cut_off = ModelReply::default().call(Act.name(), &json!({"text": "cut off"}));
    cut_off.truncated = true;
    runner.start(script([with_calls(wrong, &[(Act, "valid")]), ModelAction::Reply(cut_off)]), TASK).await?;
    let completed = runner.completes().await;
    runner.unless_loop_stopped(completed, "The loop judges calls itself, and stopped at a bad one")?;
    runner.had_effects(&["valid"])
}

async fn park_and_resume(runner: &mut Runner) -> Checked {
    runner.start(script([calls(&[(Act, "before"), (Pay, "gated"), (Act, "after")])]), TASK).await?;
    runner.parks(ParkReason::Approval).await?;
    runner.had_effects(&["before"])?;
    runner.approve().await?;
    runner.resume().await?;
    runner.completes().await?;
    runner.had_effects(&["before", "gated", "after"])?;
    runner.model_saw(&["before", "gated", "after"])
}

async fn denial(runner: &mut Runner) -> Checked {
    runner.start(script([calls(&[(Pay, "gated"), (Act, "after")])]), TASK).await?;
    runner.parks(ParkReason::Approval).await?;
    runner.decide(Answer::new(Decision::Deny).reason("not today")).await?;
    runner.resume().await?;
    runner.completes().await?;
    runner.had_effects(&["after"])?;
    runner.model_saw(&["not today", "after"])
}

/// The thread must stay usable, though the new run's context ends in whatever the cancel left.
async fn cancel_and_follow_up(runner: &mut Runner) -> Checked {
    runner.cancel().await?;
    runner.stops(RunStatus::Cancelled).await?;
    runner.follow_up(script([]), "Try again.").await?;
    runner.completes().await?;
    runner.model_saw(&["Try again."])
}

async fn cancel_at_start(runner: &mut Runner) -> Checked {
    runner.start(script([ModelAction::Hold]), TASK).await?;
    cancel_and_follow_up(runner).await
}

async fn cancel_in_model_call(runner: &mut Runner) -> Checked {
    runner.start(script([calls(&[(Look, "one")]), ModelAction::Hold]), TASK).await?;
    runner.holds().await?;
    cancel_and_follow_up(runner).await
}

async fn cancel_in_tool_call(runner: &mut Runner) -> Checked {
    runner.start(script([calls(&[(Wait, "one"), (Act, "two")])]), TASK).await?;
    runner.holds().await?;
    cancel_and_follow_up(runner).await
}

async fn cancel_in_compaction(runner: &mut Runner) -> Checked {
    needs_host_compaction(runner)?;
    runner
        .start(ScenarioState { hold_summary: true, ..script([calls(&[(Look, "one")]), overflow()]) }, TASK)
        .await?;
    runner.holds().await?;
    cancel_and_follow_up(runner).await
}

async fn kill_at_each_frame(runner: &mut Runner) -> Checked {
    park_once(runner, None).await?;
    // A plain loop's requests have no keys, so it is free to make more of them after a restart.
    let replies = runner.holds_own_conversation().then(|| runner.replies());
    // The last round is the first whose run ends before the frame of the kill.
    for cut in 0.. {
        let round = park_once(runner, Some(cut)).await;
        round
            .and_then(|()| replies.map_or(Ok(()), |replies| runner.had_replies_within(replies..=replies)))
            .map_err(|failure| failure.after_kill_at(cut))?;
        if runner.fixture.state().frames <= cut {
            break;
        }
    }
    Ok(())
}

async fn park_once(runner: &mut Runner, kill_at: Option<usize>) -> Checked {
    let compaction = (!runner.holds_own_conversation()).then(overflow);
    let actions = [Some(calls(&[(Act, "one"), (Pay, "two")])), compaction, Some(calls(&[(Act, "three")]))];
    runner.start(ScenarioState { kill_at, ..script(actions.into_iter().flatten()) }, TASK).await?;
    runner.parks(ParkReason::Approval).await?;
    runner.approve().await?;
    runner.resume().await?;
    runner.completes().await?;
    runner.had_effects(&["one", "two", "three"])
}

async fn provider_errors(runner: &mut Runner) -> Checked {
    let busy =
        |seconds| ModelAction::Fail(ModelError::transient("overloaded", Some(Duration::from_secs(seconds))));
    let refusal = ModelAction::Fail(ModelError::fatal("no such model"));
    runner
        .start(script([busy(0), calls(&[(Act, "one")]), busy(3600), calls(&[(Act, "two")]), refusal]), TASK)
        .await?;
    runner.parks(ParkReason::Provider).await?;
    runner.resume().await?;
    let error = runner.stops(RunStatus::Failed).await?.error;
    let blames_provider = error.as_ref().is_some_and(|error| error.code == ErrorCode::ProviderRefused);
    require(blames_provider, || format!("the run failed with {error:?}, and not with the provider's error"))?;
    runner.had_effects(&["one", "two"])
}

async fn large_messages(runner: &mut Runner) -> Checked {
    // Together they pass the limit of one `resolve`, which shows when the run resumes.
    let large = |mib: usize| format!("\"語\"\n🦀{}", "x".repeat(1013)).repeat(mib * 1024);
    // A loop that holds the text itself, in several copies, gets about what the largest windows take.
    let prompt_mib = if runner.holds_own_conversation() { 1 } else { 3 };
    let reply = with_calls(ModelReply::new(large(2 * prompt_mib)), &[(Pay, "one")]);
    runner.start(ScenarioState { window: Some(20_000_000), ..script([reply]) }, large(prompt_mib)).await?;
    runner.parks(ParkReason::Approval).await?;
    runner.approve().await?;
    runner.resume().await?;
    runner.completes().await?;
    runner.model_saw(&["one"])
}

async fn long_history(runner: &mut Runner) -> Checked {
    const TURNS: usize = 1100;
    let history =
        (0..TURNS).flat_map(|turn| [Message::user(format!("Turn {turn}")), Message::assistant("Yes.")]);
    runner.start(script([calls(&[(Act, "one")])]), Turn::new(TASK).history(history)).await?;
    runner.completes().await?;
    runner.model_saw(&[TASK, "one"])
}

async fn steering(runner: &mut Runner) -> Checked {
    let actions = [
        calls(&[(Wait, "one")]),
        calls(&[(Look, "more")]),
        calls(&[(Pay, "two")]),
        ModelAction::Hold,
        ModelAction::Answer("That is all."),
    ];
    runner.start(script(actions), TASK).await?;
    runner.steer_while_held("During a tool.").await?;
    runner.parks(ParkReason::Approval).await?;
    runner.steer("While parked.").await?;
    runner.approve().await?;
    runner.resume().await?;
    runner.steer_while_held("During the last reply.").await?;
    runner.completes().await?;
    runner.model_saw(&["one", "During a tool.", "two", "While parked.", "During the last reply."])?;
    // A loop with its own conversation may have had that answer in another form.
    if runner.holds_own_conversation() { Ok(()) } else { runner.model_saw(&["That is all."]) }
}

async fn compaction(runner: &mut Runner) -> Checked {
    needs_host_compaction(runner)?;
    let texts: Vec<_> = (0..24).map(|step| format!("{step} {}", "word ".repeat(300))).collect();
    let steps = texts.iter().map(|text| calls(&[(Look, text)]));
    // Then the provider turns out to hold less than the host thinks, twice in a row.
    let actions = steps.chain([overflow(), overflow(), calls(&[(Act, "last")])]);
    runner.start(ScenarioState { window: Some(8000), ..script(actions) }, TASK).await?;
    runner.completes().await?;
    runner.had_effects(&["last"])?;
    runner.model_saw(&[TASK, "last"])
}

async fn spent_budget(runner: &mut Runner) -> Checked {
    runner
        .start(script([calls(&[(Act, "one")]), calls(&[(Act, "two")])]), Turn::new(TASK).max_steps(1))
        .await?;
    runner.parks(ParkReason::Budget).await?;
    runner.resume_with(Resume::default().max_steps(100)).await?;
    runner.completes().await?;
    runner.had_effects(&["one", "two"])
}

async fn no_progress(runner: &mut Runner) -> Checked {
    runner.start(script((0..40).map(|_| calls(&[(Fail, "the same")]))), TASK).await?;
    let parked = runner.parks(ParkReason::NoProgress).await;
    runner.unless_loop_stopped(parked, "The loop stopped at a limit of its own before the host parked it")?;
    runner.fixture.state().actions.clear();
    runner.resume().await?;
    runner.completes().await
}
