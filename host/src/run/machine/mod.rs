//! The run as a pure state machine: input and time in, actions out.
//!
//! Whatever must outlast the process is in the [`Ledger`], and gets there only by being recorded. The
//! machine adds what dies with the process: the worker's session, the model call and the running tools.

mod calls;
mod compact;
mod content;
mod contributions;
mod deferred;
mod draft;
mod exchanges;
mod exit;
mod features;
mod files;
mod generate;
mod halt;
mod images;
mod mask;
mod model;
mod omissions;
mod output;
mod program;
mod references;
mod reply;
mod sandbox;
mod session;
mod snapshots;
mod unusable;
mod window;
mod worker;

use std::{collections::BTreeMap, sync::Arc};

use turnhost_checkpoints::{Checkpoint, Entry, Mail, MailId, RunSecret};
use turnhost_contracts::{
    CallId, Message, Passage, RunId, ThreadId,
    record::{Access, Content, Millis, Ordinal, Record, Source},
};
use turnhost_wire::{HostFrame, WorkerFrame};

use self::{
    calls::Calls, files::FileCheck, halt::Halt, model::Attempt, sandbox::SandboxCheck,
    snapshots::SnapshotProgress, worker::Worker,
};
pub(crate) use self::{
    calls::Permit,
    compact::summary_text,
    exchanges::{ProgramAction, ProgramInput, ProgramRequest},
    exit::Conclusion,
    model::{CallKind, ModelCall},
    output::output_instructions,
    session::refusal,
    worker::late_start,
};
use super::{
    backoff::ProviderPaused,
    ledger::{ContentLocation, Ledger},
};
use crate::{
    model::{ModelError, ModelInfo, ModelReply, Prices},
    policy::Policy,
    snapshot::{Captured, Scope},
    tool::{ToolOutput, Toolbox},
};

/// How each note of the host's to the model begins.
pub(crate) const HOST_NOTE_HEADING: &str = "[A note from the host, not from the user]\n";
/// How the note about a failover begins, by which a replay knows it. Stored runs have these words, so they stay.
pub(crate) const RESTORE_HEADING: &str =
    "[A note from the host, not from the user]\nThe workspace has been restored from its last snapshot.";

/// Something that happened outside the machine.
#[derive(Debug)]
pub(crate) enum Input {
    /// The inbox's unread mail. This is always the first input, even if there is none.
    Mail(Vec<(MailId, Mail)>),
    /// Follows [`Action::LaunchWorker`], once the worker exists.
    WorkerStarted,
    Frame(WorkerFrame),
    /// The worker could not be started or understood. The cause completes "the worker ...".
    LinkBroken(String),
    /// Follows [`Action::EndWorker`].
    WorkerEnded {
        how: String,
        stderr: String,
    },
    Model(Result<ModelReply, ModelError>),
    /// The model call was not made, since its provider is paused.
    ProviderPaused(ProviderPaused),
    Tool(CallId, ToolOutput),
    /// From the address at which an agent program reaches the model.
    Program(ProgramInput),
    Access(Access),
    Warning(String),
    /// Nobody is there to answer any more.
    Unattended,
    /// The host is shutting down. No call starts from now on, and the run is handed back at a safe point.
    Drain,
    /// Follows [`Action::LoadMessages`].
    MessagesLoaded {
        messages: Vec<(Ordinal, Arc<Message>)>,
        frame: WorkerFrame,
    },
    /// Follows [`Action::ObserveFiles`].
    FilesObserved(Vec<(CallId, [u8; 32])>),
    /// Follows [`Action::ReachSandbox`]. An error says why it cannot be reached.
    SandboxReached(Result<(), String>),
    /// Follows [`Action::TakeSnapshot`]. An error says why there is none.
    SnapshotTaken(Result<Captured, String>),
    /// A recorded note of the host's, which a replay gives to the next model call.
    Note(String),
    /// [`Machine::deadline`] may have passed.
    Tick,
}

/// Something for the driver to do. Order matters.
#[derive(Debug)]
pub(crate) enum Action {
    Record(Entry),
    /// Goes into the same commit as the records before it.
    MarkRead(MailId),
    SaveCheckpoint(Checkpoint),
    /// Commit what has been recorded. Without this, the driver does so when it suits.
    Persist(Durability),
    LaunchWorker,
    Send(HostFrame),
    EndWorker,
    CallModel(ModelCall),
    DropModel,
    Program(ProgramAction),
    Execute(Permit),
    /// Hash the file at the path of each of these calls.
    ObserveFiles(Vec<(CallId, String)>),
    /// Attach to the sandbox's place, unless the pipe to it still holds.
    ReachSandbox,
    /// Take a snapshot of the workspace, and go on meanwhile.
    TakeSnapshot(Scope),
    /// Stop every running tool. Each still gives its result.
    Interrupt,
    /// Fetch content that `frame` needs and that is not in memory.
    LoadMessages {
        locations: Vec<(Ordinal, ContentLocation)>,
        frame: WorkerFrame,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Durability {
    /// Begin now, and go on meanwhile.
    Soon,
    /// Wait until the records would survive this process.
    Written,
    /// Wait until they would survive this machine.
    Synced,
}

/// What a machine needs beside its ledger.
#[derive(Default)]
pub(crate) struct MachineConfig {
    pub(crate) tools: Toolbox,
    /// The command of the agent program that takes the worker's place, if one does.
    pub(crate) program: Vec<String>,
    pub(crate) prices: Option<Prices>,
    /// The cap on a reply, if requests set one.
    pub(crate) output_tokens: Option<u64>,
    /// The models that the loop may call beside the run's, by the names that its manifest gives them.
    pub(crate) other_models: BTreeMap<String, ModelInfo>,
    /// The worker's last checkpoint, verified.
    pub(crate) checkpoint: Option<Checkpoint>,
    /// Whether someone is there to answer, so that the run waits for approvals and does not park.
    pub(crate) attended: bool,
    /// Whether the driver takes snapshots.
    pub(crate) snapshots: bool,
}

/// Decides everything that happens in a run, and does no I/O.
///
/// A driver feeds [`Machine::handle`] each [`Input`], beginning with the run's mail, and performs the actions that
/// it returns, in order. It sends a tick at [`Machine::deadline`]. Once [`Machine::conclusion`] gives the last
/// entry, the driver commits that and the run has stopped.
///
/// The machine launches the worker, and the worker leads from there: each model call begins with one of its frames.
/// With an agent program there is no worker, and [`program`] leads.
pub(crate) struct Machine {
    run: RunId,
    secret: RunSecret,
    ledger: Ledger,
    policy: Policy,
    config: MachineConfig,
    worker: Worker,
    /// How often the worker has crashed, hung or broken the protocol.
    faults: u32,
    attempt: Option<Attempt>,
    /// How often the conversation has not fitted since the model last replied.
    overflows: u32,
    warned_of_cut_prompt: bool,
    substitutes: omissions::Substitutes,
    calls: Calls,
    exchanges: exchanges::Exchanges,
    /// What an agent program printed, from its call's result until that is recorded as the reply.
    program_stdout: Option<String>,
    file_check: FileCheck,
    sandbox_check: SandboxCheck,
    capture: SnapshotProgress,
    /// Why the run must stop, if the host has decided that.
    halt: Option<Halt>,
    /// Set once the run is to be handed back: when that becomes urgent.
    hand_back_by: Option<Millis>,
    now: Millis,
    actions: Vec<Action>,
}

impl Machine {
    pub(crate) fn new(run: RunId, secret: RunSecret, ledger: Ledger, config: MachineConfig) -> Self {
        let mut machine = Self {
            run,
            secret,
            policy: Policy::new(&ledger.run.setup),
            halt: ledger.run.cancelling.then_some(Halt::Cancel),
            ledger,
            config,
            worker: Worker::Absent { claim: None },
            faults: 0,
            attempt: None,
            overflows: 0,
            warned_of_cut_prompt: false,
            substitutes: omissions::Substitutes::new(),
            calls: Calls::default(),
            exchanges: Default::default(),
            program_stdout: None,
            file_check: FileCheck::Idle,
            sandbox_check: SandboxCheck::Due,
            capture: SnapshotProgress::default(),
            hand_back_by: None,
            now: 0,
            actions: Vec::new(),
        };
        machine.begin_snapshots();
        machine
    }

    pub(crate) fn ids(&self) -> (RunId, ThreadId) {
        (self.run, self.ledger.run.setup.thread)
    }

    #[cfg(test)]
    pub(crate) fn ledger(&self) -> &Ledger {
        &self.ledger
    }

    pub(crate) fn into_ledger(self) -> Ledger {
        self.ledger
    }

    pub(crate) fn handle(&mut self, now: Millis, input: Input) -> Vec<Action> {
        self.now = now;
        match input {
            Input::Mail(unread) => {
                for (id, mail) in unread {
                    self.on_mail(id, mail);
                }
            }
            Input::WorkerStarted => self.on_worker_started(),
            Input::Frame(frame) => self.on_frame(frame),
            Input::LinkBroken(cause) => self.fault(cause),
            Input::WorkerEnded { how, stderr } => self.on_worker_ended(&how, stderr),
            Input::Model(result) => self.on_model_result(result),
            Input::ProviderPaused(paused) => self.on_provider_paused(paused),
            Input::Tool(call, mut output) => {
                self.program_stdout = output.stdout.take();
                self.on_tool_result(call, output);
            }
            Input::Program(input) => self.on_program_input(input),
            Input::Access(access) => {
                self.record(Record::NetworkDecided { access }, None);
                self.act(Action::Persist(Durability::Written));
            }
            Input::Warning(message) => self.record(Record::Warning { message }, None),
            Input::Drain => self.drain(),
            Input::Unattended => self.config.attended = false,
            Input::MessagesLoaded { messages, frame } => {
                self.on_messages_loaded(messages, frame);
            }
            Input::FilesObserved(hashes) => self.on_files_observed(hashes),
            Input::SandboxReached(reached) => self.on_sandbox_reached(reached),
            Input::SnapshotTaken(result) => self.on_snapshot_taken(result),
            Input::Note(text) => self.record_note(Source::Host, text),
            Input::Tick => {
                self.check_time_budget();
                self.check_worker();
                self.check_retry();
            }
        }
        self.advance_calls();
        self.advance_program();
        self.advance_snapshots();
        self.advance_exit();
        std::mem::take(&mut self.actions)
    }

    /// When the machine next needs a [`Input::Tick`].
    pub(crate) fn deadline(&self) -> Option<Millis> {
        let retry = self.attempt.as_ref().and_then(Attempt::retry_at);
        let hand_back = self.hand_back_by.filter(|by| *by > self.now);
        [self.worker.deadline(), retry, self.time_deadline(), hand_back, self.snapshot_deadline()]
            .into_iter()
            .flatten()
            .min()
    }

    fn on_mail(&mut self, id: MailId, mail: Mail) {
        match mail {
            Mail::Input { text } => {
                self.record_message(Record::InputReceived, Message::user(text));
                if self.worker.session().is_some() {
                    self.act(Action::Send(HostFrame::Input { unread: self.ledger.unread.len() as u32 }));
                }
            }
            // An answer counts only for the very question that the person was shown.
            Mail::Decision { call, question, decision, by, reason, always } => {
                if self.ledger.run.batch.is_asked(call, question) {
                    self.record(Record::ApprovalDecided { call, decision, by, reason, always }, None);
                }
            }
            Mail::Result { call, status, output } => self.on_deferred_result(call, status, output),
            Mail::Cancel { by } => {
                self.record(Record::Cancelling { by }, None);
                self.halt(Halt::Cancel);
            }
        }
        self.act(Action::MarkRead(id));
    }

    fn act(&mut self, action: Action) {
        self.actions.push(action);
    }

    fn record(&mut self, record: Record, content: Option<Content>) {
        let entry = self.ledger.record(self.now, record, content);
        self.act(Action::Record(entry));
    }

    fn record_message(&mut self, record: Record, message: Message) {
        self.record(record, Some(Content::Message(Arc::new(message))));
    }

    fn record_note(&mut self, source: Source, text: String) {
        self.record_message(Record::MessageAdded { source }, Message::Note(Passage::new(text, Vec::new())));
    }

    /// The message that was recorded last.
    fn newest(&self) -> Ordinal {
        self.ledger.catalog.len() as Ordinal - 1
    }
}
