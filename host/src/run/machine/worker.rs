//! The worker's life: its greeting, its requests, its faults and its restarts.

use turnhost_checkpoints::Checkpoint;
use turnhost_contracts::{
    Error, ErrorCode, Visibility,
    limits::{
        CHECKPOINT_BYTES_MAX, FRAME_BYTES_MAX, MESSAGE_BYTES_MAX, OPEN_REQUESTS_MAX, RESOLVE_REFERENCES_MAX,
        WORKER_RESTARTS_MAX, WORKER_SILENCE_MAX, WORKER_START_MAX,
    },
    record::{Content, Millis, Ordinal, Record},
};
use turnhost_wire::{
    self as wire, Answer, Bytes, Claim, Hello, HostFrame, Limits, RefusalCode, Scope, Start, WorkerFrame,
};

use super::{
    Action, Machine,
    halt::Halt,
    session::{WorkerSession, refusal},
};
use crate::run::ledger::ContentLocation;

const SILENCE_MS: Millis = WORKER_SILENCE_MAX.as_millis() as Millis;
const START_MS: Millis = WORKER_START_MAX.as_millis() as Millis;
const CANCEL_GRACE_MS: Millis = 1000;
const HELLO_FIELD_BYTES_MAX: usize = 128;

/// How far the run's worker has come, from its launch to its end.
pub(super) enum Worker {
    /// None is running. The last one may have finished with a claim about the outcome, which the host found true.
    Absent {
        claim: Option<Claim>,
    },
    /// It has yet to say `hello`. Its time for that counts only from when the host has managed to start it.
    Greeting {
        since: Option<Millis>,
    },
    Active(Box<WorkerSession>),
    /// It was sent `cancel`. The run's work has been stopped already, without its help.
    Leaving {
        until: Millis,
    },
    /// It is being ended, for a fault or after its claim.
    Ending {
        fault: Option<String>,
        claim: Option<Claim>,
    },
}

impl Worker {
    pub(super) fn session(&mut self) -> Option<&mut WorkerSession> {
        match self {
            Self::Active(session) => Some(session),
            _ => None,
        }
    }

    pub(super) fn deadline(&self) -> Option<Millis> {
        match self {
            Self::Greeting { since } => since.map(|since| since + START_MS),
            Self::Active(session) if session.finish_by.is_some() => session.finish_by,
            Self::Active(session) if session.open_requests() == 0 => Some(session.active_at + SILENCE_MS),
            Self::Leaving { until } => Some(*until),
            _ => None,
        }
    }
}

impl Machine {
    pub(super) fn launch_worker(&mut self) {
        self.worker = Worker::Greeting { since: None };
        self.act(Action::LaunchWorker);
    }

    pub(super) fn on_worker_started(&mut self) {
        if let Worker::Greeting { since } = &mut self.worker {
            *since = Some(self.now);
        }
    }

    pub(super) fn end_worker(&mut self, fault: Option<String>, claim: Option<Claim>) {
        if !matches!(self.worker, Worker::Absent { .. } | Worker::Ending { .. }) {
            self.worker = Worker::Ending { fault, claim };
            self.act(Action::EndWorker);
        }
    }

    /// Ends the worker for a `cause` that completes "the worker ...".
    pub(super) fn fault(&mut self, cause: impl Into<String>) {
        self.end_worker(Some(cause.into()), None);
    }

    pub(super) fn cancel_worker(&mut self) {
        if self.worker.session().is_some() {
            self.worker = Worker::Leaving { until: self.now + CANCEL_GRACE_MS };
            self.act(Action::Send(HostFrame::Cancel {}));
        }
    }

    pub(super) fn check_worker(&mut self) {
        match self.worker {
            _ if self.worker.deadline().is_none_or(|deadline| deadline > self.now) => {}
            Worker::Leaving { .. } => self.fault("ignored cancel"),
            Worker::Greeting { .. } => self.fault(late_start()),
            _ if self.halt.is_some() => self.fault("did not finish when the run had to stop"),
            _ => self.fault(format!("was silent for {} s", WORKER_SILENCE_MAX.as_secs())),
        }
    }

    pub(super) fn on_worker_ended(&mut self, how: &str, stderr: String) {
        let Worker::Ending { fault, claim } = &mut self.worker else { return };
        let (fault, claim) = (fault.take(), *claim);
        self.worker = Worker::Absent { claim };
        let Some(fault) = fault else { return };
        let cause = if how.is_empty() {
            format!("the worker {fault}")
        } else {
            format!("the worker {fault} and {how}")
        };
        self.faults += 1;
        if self.faults > WORKER_RESTARTS_MAX {
            let tail = if stderr.trim().is_empty() {
                String::new()
            } else {
                format!("; its stderr ends:\n{stderr}")
            };
            let message = format!("after {WORKER_RESTARTS_MAX} restarts, {cause}{tail}");
            self.fail(Error::new(ErrorCode::WorkerFailed, message));
        }
        self.record(Record::WorkerFaulted { cause }, Some(Content::Stderr(stderr)));
    }

    pub(super) fn on_frame(&mut self, frame: WorkerFrame) {
        match (&mut self.worker, frame) {
            (Worker::Greeting { .. }, WorkerFrame::Hello(hello)) => self.greet(&hello),
            (Worker::Greeting { .. }, _) => self.fault("sent another frame before hello"),
            (Worker::Active(_), WorkerFrame::Hello(_)) => self.fault("sent hello twice"),
            (Worker::Active(_), WorkerFrame::Finish { claim, reason }) => {
                self.on_claim(claim, reason.as_deref())
            }
            (Worker::Active(session), frame) => {
                match session.admit(&frame, self.now, self.ledger.catalog.len()) {
                    Ok(()) => self.on_request(frame),
                    Err(cause) => self.fault(cause),
                }
            }
            (Worker::Leaving { .. }, WorkerFrame::Finish { .. }) => self.end_worker(None, None),
            // Requests may cross `cancel` on the pipe.
            _ => {}
        }
    }

    pub(super) fn on_request(&mut self, frame: WorkerFrame) {
        let (id, outcome) = match frame {
            WorkerFrame::Checkpoint { schema, payload } => return self.save_checkpoint(schema.0, payload.0),
            WorkerFrame::History { id, scope, from } => {
                (id, Ok(Handled::Answered(self.history(scope, from))))
            }
            WorkerFrame::Resolve { id, ref messages } => (id, self.resolve(messages).map_err(refusal)),
            WorkerFrame::Author { id, ref note } => (id, self.author(note).map_err(refusal)),
            WorkerFrame::Model { id, keep, ref append } => {
                (id, self.request_step(id, keep as usize, append).map_err(refusal))
            }
            WorkerFrame::Tools { id, ref calls } => (id, self.request_calls(id, calls).map_err(refusal)),
            WorkerFrame::Compact { id, ref messages } => {
                (id, self.request_summary(id, messages).map_err(refusal))
            }
            WorkerFrame::Describe { id } => (id, self.describe()),
            WorkerFrame::Usage { id } => (id, self.report_usage()),
            WorkerFrame::Mask { id, ref messages } => (id, self.mask(messages)),
            WorkerFrame::Generate(ref request) => (request.id, self.generate(request)),
            WorkerFrame::Call { id, ref key, ref tool, ref arguments } => {
                (id, self.propose_call(key, tool, arguments))
            }
            WorkerFrame::Receive { id, ref key } => (id, self.receive(key)),
            WorkerFrame::Conclude { id, ref text } => (id, self.conclude(text)),
            _ => return self.fault("sent a frame that this host did not offer"),
        };
        match outcome {
            Ok(Handled::Answered(answer)) => self.reply(id, answer),
            Ok(Handled::Pending) => {}
            Ok(Handled::NeedsMessages(locations)) => self.act(Action::LoadMessages { locations, frame }),
            Err(refusal) => self.reply(id, Answer::Refused(refusal)),
        }
    }

    pub(super) fn reply(&mut self, id: u32, answer: Answer) {
        if let Answer::Refused(refusal) = &answer {
            tracing::debug!(code = ?refusal.code, "the worker's request is refused");
        }
        if let Some(session) = self.worker.session() {
            session.answered(id, &answer, self.now);
            self.act(Action::Send(HostFrame::Reply { id, answer }));
        }
    }

    pub(super) fn refuse(&mut self, id: u32, code: RefusalCode) {
        self.reply(id, Answer::Refused(refusal(code)));
    }

    /// Refuses to begin anything once the host has decided to stop.
    pub(super) fn check_halt(&self) -> Result<(), RefusalCode> {
        self.halt.as_ref().map(Halt::refusal).map_or(Ok(()), Err)
    }

    fn greet(&mut self, hello: &Hello) {
        if [&hello.name, &hello.version, &hello.checkpoint_schema]
            .iter()
            .any(|text| text.len() > HELLO_FIELD_BYTES_MAX)
        {
            return self.fault(format!("sent a hello with a field of over {HELLO_FIELD_BYTES_MAX} bytes"));
        }
        let listed = self.ledger.context.messages().len();
        let (schema, owes_input) = (hello.checkpoint_schema.0.clone(), !self.ledger.unread.is_empty());
        let features = self.negotiate(&hello.features);
        self.worker = Worker::Active(Box::new(WorkerSession::new(
            schema,
            features.clone(),
            listed,
            owes_input,
            self.now,
        )));
        let run = &self.ledger.run;
        let checkpoint =
            self.config.checkpoint.as_ref().filter(|saved| saved.schema == *hello.checkpoint_schema);
        let open_calls = if run.batch.is_settled() { &[] } else { run.batch.calls() };
        let start = Start {
            run: self.run.to_string().into(),
            visibility: match run.setup.visibility {
                Visibility::Resolved => wire::Visibility::Resolved,
                _ => wire::Visibility::Blind,
            },
            features: features.into_iter().map(Into::into).collect(),
            limits: Limits {
                frame_bytes: FRAME_BYTES_MAX as u32,
                checkpoint_bytes: CHECKPOINT_BYTES_MAX as u32,
                resolve_references: RESOLVE_REFERENCES_MAX as u32,
                resolve_bytes: MESSAGE_BYTES_MAX as u32,
                open_requests: OPEN_REQUESTS_MAX as u32,
                silence_ms: SILENCE_MS as u32,
                context_tokens: run.window.try_into().unwrap_or(u32::MAX),
            },
            tools: run.preamble.tools.iter().map(|tool| tool.name.as_str().into()).collect(),
            context: self.page(Scope::Context, 0).0,
            context_total: listed as u32,
            open_calls: open_calls.iter().map(|call| call.call.as_str().into()).collect(),
            unread: self.ledger.unread.len() as u32,
            checkpoint: checkpoint.map(|saved| Bytes(saved.payload.clone())),
        };
        self.act(Action::Send(HostFrame::Start(Box::new(start))));
    }

    fn save_checkpoint(&mut self, schema: String, payload: Vec<u8>) {
        let (worker, position) = (self.ledger.run.setup.worker.clone(), self.ledger.run.location.seq);
        let checkpoint = Checkpoint { run: self.run, worker, schema, position, payload };
        self.config.checkpoint = Some(checkpoint.clone());
        self.act(Action::SaveCheckpoint(checkpoint));
    }
}

/// The fault of a worker that has not said `hello` in time.
pub(crate) fn late_start() -> String {
    format!(
        "was silent for the {} s that its start-up may take, and sent no hello",
        WORKER_START_MAX.as_secs()
    )
}

/// What became of a request that was not refused.
pub(super) enum Handled {
    Answered(Answer),
    /// Its reply comes later.
    Pending,
    /// It needs content from the store first.
    NeedsMessages(Vec<(Ordinal, ContentLocation)>),
}
