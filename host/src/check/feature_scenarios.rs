//! The scenarios for the frames in `docs/grants.md`. A worker that has no feature in force is spared them.

use turnhost_wire::feature;

use super::{
    fixtures::{
        FixtureToolKind::{Act, Look, Pay},
        ScenarioState,
    },
    runner::{Checked, NotPassed, Runner, require},
    scenarios::{Scenario, TASK, calls, overflow, scenarios, script},
};
use crate::{ErrorCode, ParkReason, RunStatus};

pub(super) const FEATURE_SCENARIOS: &[Scenario] = scenarios! {
    running_again: "Give each `generate`, `call` and `receive` the key that it had before, and take new input only for a new step.",
    own_overflow: "When `generate` is refused with `context_overflow`, send a shorter one or finish with `failed`.",
    masking: "Mask only results of the live context, and go on from `start` whether or not a `mask` was answered.",
};

fn needs_own_conversation(runner: &Runner) -> Checked {
    NotPassed::leave_out_if(!runner.holds_own_conversation(), "The loop sends no `generate`.")
}

async fn running_again(runner: &mut Runner) -> Checked {
    needs_own_conversation(runner)?;
    let steps = |kind| script([calls(&[(Act, "one"), (kind, "two")]), calls(&[(kind, "three")])]);
    runner.start(steps(Act), TASK).await?;
    runner.completes().await?;
    let replies = runner.replies();

    // With no input, nothing excuses another reply.
    runner.start(script([calls(&[(Act, "one"), (Pay, "two")]), calls(&[(Act, "three")])]), TASK).await?;
    runner.parks(ParkReason::Approval).await?;
    runner.approve().await?;
    runner.resume().await?;
    runner.completes().await?;
    runner.had_replies_within(replies..=replies)?;

    runner.start(steps(Pay), TASK).await?;
    for input in ["At the first park.", "At the second park."] {
        runner.parks(ParkReason::Approval).await?;
        runner.steer(input).await?;
        runner.approve().await?;
        runner.resume().await?;
    }
    runner.completes().await?;
    runner.had_effects(&["one", "two", "three"])?;
    runner.model_saw(&["one", "two", "three", "At the first park.", "At the second park."])?;
    // A loop may give each input a request of its own, such as a guardrail's.
    runner.had_replies_within(replies..=replies + 2)
}

async fn own_overflow(runner: &mut Runner) -> Checked {
    needs_own_conversation(runner)?;
    runner.start(script([calls(&[(Act, "one")]), overflow(), calls(&[(Pay, "two")])]), TASK).await?;
    let outcome = runner.outcome().await?;
    if outcome.status == RunStatus::Failed {
        let gave_up = outcome.error.as_ref().is_some_and(|error| error.code == ErrorCode::WorkerFailed);
        require(gave_up, || {
            format!("the run failed with {:?}, and not by the loop's choice", outcome.error)
        })?;
        return runner.had_effects(&["one"]);
    }
    require(outcome.status == RunStatus::Parked, || format!("the run is {} too early", outcome.status))?;
    // The refused request has no stored reply, and the loop must get past it once more.
    runner.approve().await?;
    runner.resume().await?;
    runner.completes().await?;
    runner.had_effects(&["one", "two"])
}

async fn masking(runner: &mut Runner) -> Checked {
    let may_mask = runner.fixture.state().features.iter().any(|name| name == feature::MASK);
    NotPassed::leave_out_if(!may_mask, "The loop does not ask for `mask`.")?;
    work_long(runner, None).await?;
    let Some(first_mask) = runner.fixture.state().first_mask else {
        return Err(NotPassed::LeftOut(
            "The loop masked nothing in a run that nearly filled its window.".into(),
        ));
    };
    // The request is lost, and then its answer.
    for cut in [first_mask, first_mask + 1] {
        work_long(runner, Some(cut)).await.map_err(|failure| failure.after_kill_at(cut))?;
    }
    Ok(())
}

async fn work_long(runner: &mut Runner, kill_at: Option<usize>) -> Checked {
    let texts: Vec<_> = (0..12).map(|step| format!("{step} {}", "word ".repeat(1000))).collect();
    let actions = texts.iter().map(|text| calls(&[(Look, text)])).chain([calls(&[(Pay, "last")])]);
    runner.start(ScenarioState { window: Some(40_000), kill_at, ..script(actions) }, TASK).await?;
    runner.parks(ParkReason::Approval).await?;
    runner.approve().await?;
    runner.resume().await?;
    runner.completes().await?;
    runner.had_effects(&["last"])?;
    runner.model_saw(&[TASK, "last"])
}
