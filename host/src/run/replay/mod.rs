//! Runs a worker against a run's recorded replies and results, with no model and no tools.
//!
//! The real state machine answers the worker. Only its driver is another, and that stores nothing.

mod recording;

use std::{
    collections::{HashMap, VecDeque},
    sync::Arc,
};

use async_trait::async_trait;
use serde::Serialize;
use serde_json::{Value, json};
use turnhost_checkpoints::{Entry, Mail, RunRow, Store, read_journal};
use turnhost_contracts::{
    Error, ErrorCode, Message, Outcome, ParkReason, RunStatus,
    record::{Budget, Content, CutOff, Record, Source},
};

use turnhost_wire::WorkerFrame;

use self::recording::{Exchange, Label, RecordedRequest, Recording};
use super::{
    Ledger, Machine, MachineConfig,
    clock::Clock,
    driver::end_worker,
    machine::{Action, CallKind, Input, ModelCall, RESTORE_HEADING, summary_text},
    recover::{load_messages, recover},
};
use crate::{
    launch::{Link, PreparedLane},
    model::{Defect, ModelError, ModelReply},
    tool::{AnyTool, CallContext, Effect, ToolDefinition, ToolOutput, Toolbox},
};

/// How a worker fared against a recording.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Replayed {
    /// The lane that was tried.
    pub lane: String,
    /// How many model requests it made exactly as recorded.
    pub matched: usize,
    /// Its next request, if that differs from the recording.
    pub difference: Option<Difference>,
}

/// A request that a worker made differently.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Difference {
    /// What the recorded run asked for.
    pub recorded: String,
    /// What the worker did.
    pub replayed: String,
}

pub(crate) async fn replay(
    store: &dyn Store,
    row: &RunRow,
    worker: &PreparedLane,
) -> Result<Replayed, Error> {
    let mut entries = Vec::new();
    read_journal(store, row, 0, row.head, |entry, _| entries.push(entry)).await?;
    let opens = |entry: &&Entry| {
        matches!(
            entry.record,
            Record::Started { .. } | Record::MessageAdded { source: Source::Prompt | Source::History }
        )
    };
    let opening = entries.iter().take_while(opens).count();
    let (mut ledger, _) = recover(store, row, opening as u64).await?;
    let (mut recorded, replayed) =
        (Recording::new(ledger.catalog.len()), Recording::new(ledger.catalog.len()));
    if ledger.run.setup.undoes.is_some() {
        return Err(Error::new(ErrorCode::InvalidInput, "the run is an undo, which has no loop to replay"));
    }
    let (mut setup, lane) = (ledger.run.setup.clone(), worker.lane());
    let mut preamble = None;
    for entry in entries.drain(..).skip(opening) {
        recorded.observe(&entry);
        if let Some(Content::Preamble(_)) = entry.content {
            preamble = entry.content;
        }
        // The largest window holds every recorded request. Where a smaller one forced a summary, `answer` does.
        if let Record::Resumed { setup: later, .. } = entry.record
            && later.context_tokens > setup.context_tokens
        {
            setup.context_tokens = later.context_tokens;
            setup.reply_tokens = later.reply_tokens;
        }
    }

    // Rules and budgets have had their say already: it is in the recorded results.
    setup.worker = lane.worker.clone();
    setup.isolation = lane.isolation;
    setup.visibility = lane.visibility;
    setup.grants.clone_from(&worker.granted().grants);
    setup.other_models.clone_from(&worker.granted().models);
    setup.run_rules.clear();
    setup.host_rules.clear();
    setup.asks_outside = false;
    setup.budget = Budget { steps: u32::MAX, tokens: None, cost_usd: None, time_ms: None };
    let clock = Clock::start();
    ledger.record(clock.now(), Record::Resumed { setup: Box::new(setup), fresh: true }, preamble);

    let mut player = Player {
        store,
        row,
        worker,
        recorded,
        replayed,
        tools: Toolbox::default(),
        messages: HashMap::new(),
        inputs: 0,
        noted: 0,
        link: None,
        clock,
    };
    let difference = player.play(ledger).await?;
    let pairs = player.recorded.exchanges.iter().zip(&player.replayed.exchanges);
    let matched = pairs.take_while(|(recorded, replayed)| recorded.request == replayed.request).count();
    Ok(Replayed { lane: lane.to_string(), matched, difference })
}

struct Player<'a> {
    store: &'a dyn Store,
    row: &'a RunRow,
    worker: &'a PreparedLane,
    recorded: Recording,
    replayed: Recording,
    tools: Toolbox,
    /// The replay's own messages, by the sequence number of their record.
    messages: HashMap<u64, Arc<Message>>,
    /// How much steering input has been played.
    inputs: usize,
    /// How many exchanges have had their notes about failovers.
    noted: usize,
    link: Option<Link>,
    clock: Clock,
}

/// The replay is over, with the first difference if there is one.
struct Finished(Option<Difference>);

impl Player<'_> {
    async fn play(&mut self, mut ledger: Ledger) -> Result<Option<Difference>, Error> {
        for spec in &ledger.run.preamble.tools {
            self.tools.add(Arc::new(Recorded(spec.name.clone())))?;
        }
        loop {
            let mut machine = Machine::new(
                self.row.id,
                self.row.secret.clone(),
                ledger,
                MachineConfig { tools: self.tools.clone(), ..MachineConfig::default() },
            );
            let mut inputs = VecDeque::from([self.mail_for(0)]);
            let last = loop {
                let input = match (inputs.pop_front(), machine.conclusion(self.clock.now())) {
                    (Some(input), _) => input,
                    (None, Some(last)) => break last,
                    (None, None) => match self.next_input(&machine).await {
                        input @ Input::Frame(WorkerFrame::Model { .. } | WorkerFrame::Finish { .. }) => {
                            inputs.extend(self.restore_notes());
                            inputs.push_back(input);
                            self.mail_for(0)
                        }
                        input => input,
                    },
                };
                for action in machine.handle(self.clock.now(), input) {
                    if let Some(Finished(difference)) = self.perform(action, &mut inputs).await? {
                        return Ok(difference);
                    }
                }
            };
            // The recorded run went on from here only because a person resumed it.
            if last.outcome.reason != Some(ParkReason::NoProgress) || self.next().is_none() {
                return Ok(self.stopped(&last.outcome));
            }
            ledger = machine.into_ledger();
            ledger.record(last.entry.at, last.entry.record, None);
        }
    }

    async fn next_input(&mut self, machine: &Machine) -> Input {
        let deadline = self.clock.instant(machine.deadline().unwrap_or_else(|| self.clock.now()));
        let Some(link) = &mut self.link else { return Input::Tick };
        let input = tokio::time::timeout_at(deadline, link.recv()).await;
        input.map_or(Input::Tick, |frame| frame.map_or_else(Input::LinkBroken, Input::Frame))
    }

    async fn perform(
        &mut self,
        action: Action,
        inputs: &mut VecDeque<Input>,
    ) -> Result<Option<Finished>, Error> {
        match action {
            Action::Record(entry) => return Ok(self.record(entry)),
            Action::LaunchWorker => {
                self.link.insert(self.worker.launch(self.row.id)?).started().await;
                inputs.push_back(Input::WorkerStarted);
            }
            Action::Send(frame) => {
                if let Some(link) = &mut self.link {
                    let _ = link.send(&frame);
                }
            }
            Action::EndWorker => inputs.push_back(end_worker(self.link.take()).await),
            Action::CallModel(call) => return Ok(self.answer(&call, inputs)),
            Action::Execute(permit) => {
                let call = permit.into_parts().0.call;
                let result =
                    self.replayed.position_of(call).and_then(|location| self.recorded.results.get(&location));
                let Some(Message::Tool(result)) = result.map(|result| &**result) else {
                    return Ok(Some(Finished(None)));
                };
                let output = ToolOutput {
                    status: result.status,
                    text: result.output.clone(),
                    images: result.images.clone(),
                    stdout: None,
                };
                inputs.push_back(Input::Tool(call, output));
            }
            Action::LoadMessages { locations, frame } => {
                let mut messages = Vec::new();
                for (ordinal, location) in locations {
                    match self.messages.get(&location.seq).filter(|_| location.turn == self.row.turn) {
                        Some(own) => messages.push((ordinal, own.clone())),
                        None => messages.extend(
                            load_messages(self.store, self.row.thread, &[(ordinal, location)]).await?,
                        ),
                    }
                }
                inputs.push_back(Input::MessagesLoaded { messages, frame });
            }
            Action::ObserveFiles(_) => inputs.push_back(Input::FilesObserved(Vec::new())),
            Action::ReachSandbox => inputs.push_back(Input::SandboxReached(Ok(()))),
            Action::MarkRead(_)
            | Action::SaveCheckpoint(_)
            | Action::Persist(_)
            | Action::DropModel
            | Action::Program(_)
            | Action::TakeSnapshot(_)
            | Action::Interrupt => {}
        }
        Ok(None)
    }

    fn record(&mut self, entry: Entry) -> Option<Finished> {
        let (position, contributed) = (self.replayed.exchanges.len(), self.replayed.contributions.len());
        self.replayed.observe(&entry);
        if let Some(Content::Message(message)) = entry.content {
            self.messages.insert(entry.seq, message);
        }
        if let Some(replayed) = self.replayed.contributions.get(contributed) {
            return match self.recorded.contributions.get(contributed) {
                Some(recorded) => (recorded != replayed).then(|| differ(recorded, replayed)),
                None if self.recorded.status == Some(RunStatus::Completed) => {
                    Some(differ("nothing: the run was completed", replayed))
                }
                None => Some(Finished(None)),
            };
        }
        let (replayed, recorded) =
            (self.replayed.exchanges.get(position)?, self.recorded.exchanges.get(position)?);
        (replayed.request != recorded.request).then(|| differ(&recorded.request, &replayed.request))
    }

    fn next(&self) -> Option<&Exchange> {
        self.recorded.exchanges.get(self.replayed.exchanges.len())
    }

    fn answer(&mut self, call: &ModelCall, inputs: &mut VecDeque<Input>) -> Option<Finished> {
        let Some(Exchange { request, reply, usage, cut, advice, .. }) = self.next() else {
            let is_complete = self.recorded.status == Some(RunStatus::Completed);
            return Some(if is_complete {
                differ("nothing: the run was completed", "another model call")
            } else {
                Finished(None)
            });
        };
        // The recorded loop made this request too, and another in its place once the provider found it too large.
        let was_refused = |(after, refused): &(usize, RecordedRequest)| {
            *after == self.replayed.exchanges.len()
                && Some(refused) == self.replayed.requested.as_ref()
                && refused != request
        };
        if self.recorded.unanswered.iter().any(was_refused) {
            inputs.push_back(Input::Model(Err(ModelError::overflow("the recorded request was refused"))));
            return None;
        }
        if let Some(advice) =
            advice.get(self.replayed.advice.len()).filter(|_| matches!(call.kind, CallKind::Step))
        {
            let defect =
                Some(Defect { cause: "the recorded reply was discarded".to_owned(), advice: advice.clone() });
            inputs.push_back(Input::Model(Ok(ModelReply { defect, ..ModelReply::default() })));
            return None;
        }
        let mut answer = match (request, call.is_summary(), &**reply) {
            (RecordedRequest::Summary { .. }, true, summary) => ModelReply::new(summary_text(summary)),
            (_, false, Message::Assistant(reply)) => {
                let said = ModelReply {
                    reasoning: reply.reasoning.clone(),
                    truncated: cut.is_some(),
                    filtered: *cut == Some(CutOff::Filter),
                    ..ModelReply::new(&reply.text)
                };
                reply.calls.iter().fold(said, |said, call| {
                    // A host's tool has its result in the recording. Of its own, a loop must hear again what was wrong.
                    let is_malformed = call.defect.is_some() && self.tools.get(&call.tool).is_none();
                    said.call(&call.tool, if is_malformed { &Value::Null } else { &call.arguments })
                })
            }
            // A provider's refusal leaves no record but the compaction that followed it.
            (RecordedRequest::Summary { .. }, ..) => {
                inputs.push_back(Input::Model(Err(ModelError::overflow("the recorded run compacted here"))));
                return None;
            }
            _ => return Some(differ(request, "a summary")),
        };
        answer.usage = *usage;
        inputs.extend([self.mail_for(1), Input::Model(Ok(answer))]);
        None
    }

    /// What the next exchange tells the model of failovers, which a replay has none of.
    fn restore_notes(&mut self) -> Vec<Input> {
        let exchanges = self.replayed.exchanges.len() + 1;
        let is_new = std::mem::replace(&mut self.noted, exchanges) < exchanges;
        let Some(RecordedRequest::Step { append, .. }) =
            self.next().filter(|_| is_new).map(|next| &next.request)
        else {
            return Vec::new();
        };
        let note = |label: &Label| match label {
            Label::Note(text) if text.starts_with(RESTORE_HEADING) => Some(Input::Note(text.clone())),
            _ => None,
        };
        append.iter().filter_map(note).collect()
    }

    /// The steering input that the exchange `ahead` of the next one delivers, and that had come by now.
    fn mail_for(&mut self, ahead: usize) -> Input {
        let mut mail = Vec::new();
        if let Some(Exchange { request: RecordedRequest::Step { append, .. }, early_inputs, .. }) =
            self.recorded.exchanges.get(self.replayed.exchanges.len() + ahead)
        {
            // Input that came after a correction must not forestall it.
            let is_to_come = |label: &Label| matches!(*label, Label::Correction { number } if number > self.replayed.corrections);
            for label in append.iter().take_while(|label| !is_to_come(label)) {
                if let Label::Input { number, text } = label
                    && *number > self.inputs
                    && (ahead == 0 || number <= early_inputs)
                {
                    self.inputs = *number;
                    mail.push((0, Mail::Input { text: text.clone() }));
                }
            }
        }
        // A loop that takes its input itself must have heard of it by the reply before.
        for (after, input) in &self.recorded.received {
            if let Label::Input { number, text } = input
                && *number > self.inputs
                && *after <= self.replayed.exchanges.len() + ahead
            {
                self.inputs = *number;
                mail.push((0, Mail::Input { text: text.clone() }));
            }
        }
        Input::Mail(mail)
    }

    fn stopped(&self, outcome: &Outcome) -> Option<Difference> {
        let recorded = match self.next() {
            Some(next) => next.request.to_string(),
            None if self.recorded.status == Some(RunStatus::Completed)
                && outcome.status != RunStatus::Completed =>
            {
                "nothing: the run was completed".to_owned()
            }
            None => return None,
        };
        let cause = outcome.error.as_ref().map(|error| format!(": {error}")).unwrap_or_default();
        differ(recorded, format!("nothing: the run was {}{cause}", outcome.status)).0
    }
}

fn differ(recorded: impl ToString, replayed: impl ToString) -> Finished {
    Finished(Some(Difference { recorded: recorded.to_string(), replayed: replayed.to_string() }))
}

/// Stands for a tool whose results are in the recording. It takes any arguments, and is never run.
struct Recorded(String);

#[async_trait]
impl AnyTool for Recorded {
    fn definition(&self) -> ToolDefinition {
        ToolDefinition::new(&self.0, "", json!({})).effect(Effect::Sandbox)
    }

    async fn call(&self, _: Value, _: &CallContext) -> ToolOutput {
        ToolOutput::error("A replay runs no tools.")
    }
}
