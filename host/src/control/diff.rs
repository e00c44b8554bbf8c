//! Shows what a pending call would do to a file.

use turnhost_contracts::{Decision, Error, PendingCall, RunId, ToolCall};

use super::approvals::read_with_decisions;
use crate::{
    services::Services,
    tool::{Effect, builtin},
};

pub(crate) async fn diff(
    services: &Services,
    run: RunId,
    call: &PendingCall,
) -> Result<Option<String>, Error> {
    let state = read_with_decisions(services, run, false).await?;
    let is_denied = |call: &ToolCall| {
        state.questions.iter().any(|asked| asked.call == call.call && asked.decision == Some(Decision::Deny))
    };
    let may_change_files = |call: &ToolCall| {
        call.tool != "http"
            && services.tools.get(&call.tool).is_none_or(|tool| tool.definition.effect != Effect::Read)
    };
    let open: Vec<_> = state.batch.open_calls().map(|(_, call)| call).collect();
    let before = open.iter().position(|open| open.call == call.call).unwrap_or(0);
    let earlier: Vec<_> = open[..before]
        .iter()
        .copied()
        .filter(|call| may_change_files(call) && !is_denied(call))
        .cloned()
        .collect();

    let call = ToolCall::new(call.call, &call.tool, call.arguments.clone());
    let Some(path) = builtin::changed_path(&call) else { return Ok(None) };
    let Some(sandbox) = services.sandboxes().open_for_preview(&state.setup, path).await? else {
        return Ok(None);
    };
    let diff = builtin::preview(&sandbox, &earlier, &call, services.mask()).await;
    sandbox.stop().await?;
    Ok(diff.map(|diff| services.mask().text(&diff).into_owned()))
}
