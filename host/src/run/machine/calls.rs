//! Settles the calls of the latest reply: checks them, asks about them, and runs them in order.

use std::{collections::BTreeSet, sync::Arc};

use turnhost_contracts::{
    ApprovalKind, CallId, Message, Permission, ToolCall, ToolResult, ToolStatus,
    limits::CALLS_PER_REPLY_MAX,
    record::{Content, Record},
};
use turnhost_wire::{Answer, RefusalCode, Text};

use super::{
    Action, Durability, Machine, deferred, files::FileCheck, halt::Halt, session::NamedCall, worker::Handled,
};
use crate::{
    run::ledger::Stage,
    tool::{Effect, Registered, ToolDefinition, ToolOutput},
};

const UNKNOWN_OUTCOME: &str = "The host stopped while this call was running, so its outcome is unknown. \
    It may have had its effect. Check before you repeat it.";

/// The authority to run one call once. Only this module makes one, and only after recording the intent.
pub(crate) struct Permit {
    call: ToolCall,
    tool: Arc<Registered>,
}

impl Permit {
    pub(crate) fn into_parts(self) -> (ToolCall, Arc<Registered>) {
        (self.call, self.tool)
    }
}

impl std::fmt::Debug for Permit {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        self.call.fmt(f)
    }
}

/// What this process knows of the latest reply's calls, beyond the journal.
#[derive(Default)]
pub(super) struct Calls {
    /// How many leading calls a worker has named.
    named: usize,
    running: Vec<(usize, Effect)>,
    /// Whether those run on although the run is to park.
    pub(super) may_finish: bool,
}

impl Calls {
    /// Names the first call as a worker would, and says whether that is new.
    pub(super) fn name_first(&mut self) -> bool {
        std::mem::replace(&mut self.named, 1) == 0
    }

    pub(super) fn any_running(&self) -> bool {
        !self.running.is_empty()
    }

    pub(super) fn runs_an_effect(&self) -> bool {
        self.running.iter().any(|(_, effect)| *effect != Effect::Read)
    }

    fn effect_if_running(&self, index: usize) -> Option<Effect> {
        self.running.iter().find(|(running, _)| *running == index).map(|(_, effect)| *effect)
    }
}

/// The kinds of call that come before one in its reply, and have no result yet.
#[derive(Clone, Copy, Default)]
struct OpenCalls {
    read: bool,
    deferred: bool,
    effect: bool,
}

impl OpenCalls {
    /// Reads overlap with each other, and so do deferred calls. Any other effect overlaps with nothing.
    fn allow(self, tool: &ToolDefinition) -> bool {
        !self.effect && (!self.read || tool.effect == Effect::Read) && (!self.deferred || tool.is_deferred)
    }
}

/// What is to happen to a call that is not running.
enum Next {
    Settle(ToolStatus, String),
    Ask(ApprovalKind),
    Wait,
    Run,
}

impl Machine {
    pub(super) fn request_calls(&mut self, id: u32, ids: &[Text]) -> Result<Handled, RefusalCode> {
        if ids.len() > CALLS_PER_REPLY_MAX {
            return Err(RefusalCode::TooLarge);
        }
        if matches!(self.halt, Some(Halt::Fail(_))) {
            return Err(RefusalCode::Failed);
        }
        let unknown: Vec<_> = ids.iter().filter(|id| self.find_call(id).is_none()).collect();
        if !unknown.is_empty()
            && let Some(locations) = self.take_up_calls(&unknown).map_err(|refusal| refusal.code)?
        {
            return Ok(Handled::NeedsMessages(locations));
        }
        let run = &self.ledger.run;
        let mut named: Vec<_> = ids.iter().filter_map(|id| self.find_call(id)).collect();
        named.sort();
        named.dedup();
        if let Some(&NamedCall::Latest(last)) = named.last() {
            // A call that waited for an earlier one which nobody has named would wait for ever.
            let skipped =
                |index| run.batch.result(index).is_none() && !named.contains(&NamedCall::Latest(index));
            if (self.calls.named..last).any(skipped) {
                return Err(RefusalCode::InvalidCall);
            }
            self.calls.named = self.calls.named.max(last + 1);
        }
        if let Some(session) = self.worker.session() {
            session.tool_requests.push((id, named));
        }
        Ok(Handled::Pending)
    }

    fn find_call(&self, id: &str) -> Option<NamedCall> {
        let (catalog, run) = (&self.ledger.catalog, &self.ledger.run);
        let latest = run.batch.calls().iter().position(|call| call.call.as_str() == id);
        latest
            .map(NamedCall::Latest)
            .or_else(|| catalog.result_of(id, run.location.turn).map(NamedCall::Earlier))
    }

    /// Does all that can be done now for the named calls, and answers the requests that this completes.
    pub(super) fn advance_calls(&mut self) {
        let reply = self.ledger.run.batch.reply().filter(|_| self.halt.is_none()).cloned();
        let mut open = OpenCalls::default();
        for (index, call) in reply.iter().flat_map(|reply| reply.calls()).enumerate().take(self.calls.named) {
            let is_due =
                !matches!(self.ledger.run.batch.stage(index), Stage::Deferred | Stage::Settled { .. });
            let effect = match self.calls.effect_if_running(index) {
                None if is_due => self.advance_call(index, call, open),
                running => running,
            };
            match effect {
                _ if *self.ledger.run.batch.stage(index) == Stage::Deferred => open.deferred = true,
                Some(Effect::Read) => open.read = true,
                Some(_) => open.effect = true,
                None => {}
            }
        }
        self.observe_files_before_waiting();
        self.answer_tool_requests();
    }

    /// Returns the call's effect, unless the call is settled now.
    fn advance_call(&mut self, index: usize, call: &ToolCall, earlier: OpenCalls) -> Option<Effect> {
        let tool = match self.validate(call) {
            Ok(tool) => tool,
            Err((status, text)) => {
                self.settle_without_running(index, call, status, text);
                return None;
            }
        };
        let effect = tool.definition.effect;
        match self.next(index, call, &tool) {
            Next::Settle(status, text) => {
                self.settle_without_running(index, call, status, text);
                return None;
            }
            Next::Ask(kind) => {
                let record = Record::ApprovalRequested { call: call.call, tool: call.tool.clone(), kind };
                self.record(record, Some(Content::Arguments(call.arguments.clone())));
            }
            Next::Run if let Some(result) = self.read_masked(call) => {
                self.settle(result);
                return None;
            }
            Next::Run if tool.definition.is_deferred => {
                if earlier.allow(&tool.definition) && self.hand_back_by.is_none() && self.has_time() {
                    self.defer(call);
                }
            }
            Next::Run
                if earlier.allow(&tool.definition)
                    && self.hand_back_by.is_none()
                    && self.has_time()
                    && self.sandbox_is_in_reach(effect)
                    && self.snapshot_is_current(&tool.definition)
                    && self.files_are_checked() =>
            {
                let is_approved = matches!(self.ledger.run.batch.stage(index), Stage::Approved { .. });
                self.record(Record::ToolStarted { call: call.call, tool: call.tool.clone() }, None);
                // Sync first, so that a crash can never hide an effect that began or an approval that was used.
                if effect != Effect::Read || is_approved {
                    self.act(Action::Persist(Durability::Synced));
                }
                self.calls.running.push((index, effect));
                self.expect_changes(call, &tool.definition);
                self.act(Action::Execute(Permit { call: call.clone(), tool }));
            }
            Next::Run | Next::Wait => {}
        }
        Some(effect)
    }

    /// A call that the time budget would interrupt at once must not begin, nor use up its approval.
    fn has_time(&mut self) -> bool {
        self.check_time_budget();
        self.halt.is_none()
    }

    /// The tool for a well-formed call.
    fn validate(&self, call: &ToolCall) -> Result<Arc<Registered>, (ToolStatus, String)> {
        let offered = &self.ledger.run.preamble.tools;
        let is_offered = offered.iter().any(|tool| tool.name == call.tool);
        let invalid = |text| (ToolStatus::Invalid, text);
        match (self.config.tools.get(&call.tool), &call.defect) {
            (Some(_), _) if !self.policy.offers(&call.tool) => Err(denied_by_rule()),
            (Some(_), Some(defect)) if is_offered => Err(invalid(format!("The call did not run: {defect}"))),
            (Some(tool), None) if is_offered => tool.check(call).map(|()| tool.clone()).map_err(invalid),
            _ => {
                let names: Vec<_> = offered.iter().map(|tool| tool.name.as_str()).collect();
                Err(invalid(format!(
                    "There is no tool named {:?}. The tools are: {}.",
                    call.tool,
                    names.join(", ")
                )))
            }
        }
    }

    fn next(&self, index: usize, call: &ToolCall, tool: &Registered) -> Next {
        let definition = &tool.definition;
        // What a caller's own tool does is the caller's business, so only a rule makes it ask.
        let effect = if definition.is_deferred { Effect::Sandbox } else { definition.effect };
        match (self.ledger.run.batch.stage(index), self.policy.judge(call, effect, &self.ledger.granted)) {
            (_, Permission::Deny) => {
                let (status, text) = denied_by_rule();
                Next::Settle(status, text)
            }
            (Stage::Refused { reason, .. }, _) => {
                let reason =
                    reason.as_ref().map(|reason| format!(" Their reason: {reason}")).unwrap_or_default();
                Next::Settle(ToolStatus::Denied, format!("The user did not allow this call to run.{reason}"))
            }
            (Stage::Proposed, Permission::Allow) | (Stage::Approved { .. }, _) => Next::Run,
            (Stage::Proposed, _) => Next::Ask(ApprovalKind::Approval),
            // It is started and not running, so the host that ran it died.
            (Stage::Started { was_approved: true }, _) => Next::Ask(ApprovalKind::UnknownOutcome),
            (Stage::Started { .. }, _) if definition.may_repeat() => Next::Run,
            (Stage::Started { .. }, _) => Next::Settle(ToolStatus::Unknown, String::new()),
            (Stage::Asked { .. } | Stage::Deferred | Stage::Settled { .. }, _) => Next::Wait,
        }
    }

    /// Gives a result to a call that will not run now. One that began earlier is never said not to have run.
    pub(super) fn settle_without_running(
        &mut self,
        index: usize,
        call: &ToolCall,
        status: ToolStatus,
        text: String,
    ) {
        let result = match self.ledger.run.batch.stage(index) {
            Stage::Deferred => ToolResult::new(call, ToolStatus::Unknown, deferred::RUN_ENDED),
            stage if stage.began() => {
                ToolResult::new(call, ToolStatus::Unknown, format!("{UNKNOWN_OUTCOME} {text}").trim_end())
            }
            _ => ToolResult::new(call, status, text),
        };
        self.settle(result);
    }

    pub(super) fn settle(&mut self, mut result: ToolResult) {
        let ended = self.ledger.used_tools.ended.iter().filter_map(|name| self.config.tools.get(name));
        let servers: BTreeSet<_> = ended.filter_map(|tool| tool.definition.server.as_deref()).collect();
        for server in servers {
            let gap = if result.output.is_empty() || result.output.ends_with('\n') { "" } else { "\n" };
            result.output += &format!(
                "{gap}[The session with the MCP server {server} ended when the run paused or its turn ended. \
                 This is a new one: state that the server kept only in memory is gone.]"
            );
        }
        self.record_message(
            Record::ToolCompleted { call: result.call, status: result.status },
            Message::Tool(result),
        );
    }

    pub(super) fn on_tool_result(&mut self, id: CallId, output: ToolOutput) {
        let calls = self.ledger.run.batch.calls();
        let Some(slot) = self.calls.running.iter().position(|(index, _)| calls[*index].call == id) else {
            return;
        };
        let (index, effect) = self.calls.running.swap_remove(slot);
        let mut result = ToolResult::new(&calls[index], output.status, output.text);
        self.expire_sandbox_check();
        result.images = output.images;
        self.limit_images(&mut result);
        self.settle(result);
        // Until the result is written, a crash leaves the outcome unknown.
        if effect != Effect::Read {
            self.act(Action::Persist(Durability::Soon));
        }
    }

    fn answer_tool_requests(&mut self) {
        let is_idle = !self.calls.any_running()
            && self.file_check != FileCheck::InFlight
            && !self.waits_for_the_sandbox()
            && !self.waits_for_a_snapshot();
        let Some(session) = self.worker.session() else { return };
        let batch = &self.ledger.run.batch;
        let result = |named: &NamedCall| match *named {
            NamedCall::Earlier(result) => Ok(result),
            NamedCall::Latest(index) => {
                batch.result(index).ok_or(Text::from(batch.calls()[index].call.as_str()))
            }
        };
        // Whoever attends a run answers its questions, and not its deferred calls.
        let stays_live = self.config.attended && (batch.has_question() || !batch.has_deferred());
        // A run that is being handed back does not park: its calls are left for the next host.
        let parks_for_answers = !stays_live && self.hand_back_by.is_none();
        let must_park = is_idle && (parks_for_answers || self.halt.is_some());
        let is_ready = |named: &[NamedCall]| must_park || named.iter().all(|call| result(call).is_ok());
        let ready: Vec<(u32, Vec<_>)> = (session.tool_requests.extract_if(.., |(_, named)| is_ready(named)))
            .map(|(id, named)| (id, named.iter().map(result).collect()))
            .collect();
        for (id, outcomes) in ready {
            let results = self.metas(outcomes.iter().flatten().copied());
            self.reply(
                id,
                Answer::Tools { results, waiting: outcomes.into_iter().filter_map(Result::err).collect() },
            );
        }
    }
}

fn denied_by_rule() -> (ToolStatus, String) {
    (ToolStatus::Denied, "A rule denies this call. Do not try to get around it.".to_owned())
}
