//! Reaches a run from outside: approvals, steering and cancellation. All go through its inbox, so they
//! work from any process, and whether or not the run is being driven.

use std::{sync::Arc, time::Duration};

use turnhost_checkpoints::{Mail, Posted, read_journal};
use turnhost_contracts::{
    CallId, Decision, Error, ErrorCode, Message, Outcome, PendingCall, RunId,
    limits::{MESSAGE_BYTES_MAX, NOTE_BYTES_MAX, PROMPT_BYTES_MAX, check_bytes},
    record::Record,
};

use super::{Host, invalid};
use crate::{
    run::{Equipment, Machine, Scribe, json_bytes, recover, wind_up},
    tool::builtin,
};

const NAME_BYTES_MAX: usize = 256;
const STOP_PATIENCE: Duration = Duration::from_secs(5);
const STOP_POLL: Duration = Duration::from_millis(10);

/// A person's answer about calls that wait for one.
#[must_use]
#[derive(Clone, Debug)]
pub struct Answer {
    decision: Decision,
    calls: Vec<String>,
    reason: Option<String>,
    always: bool,
    by: Option<String>,
}

impl Answer {
    /// This decision, about all calls that are pending.
    pub fn new(decision: Decision) -> Self {
        Self { decision, calls: Vec::new(), reason: None, always: false, by: None }
    }

    /// Narrows the answer to this call, given by its id or a unique prefix. Repeat it for more calls.
    pub fn call(mut self, call: impl ToString) -> Self {
        self.calls.push(call.to_string());
        self
    }

    /// Says why. The model is told the reason for a denial.
    pub fn reason(self, reason: impl Into<String>) -> Self {
        Self { reason: Some(reason.into()), ..self }
    }

    /// Has an approval stand for later calls of the same tool, for the rest of the thread.
    pub fn always(self) -> Self {
        Self { always: true, ..self }
    }

    /// Says who decided, for the journal. By default it is the user that this process runs as.
    pub fn by(self, who: impl Into<String>) -> Self {
        Self { by: Some(who.into()), ..self }
    }
}

/// The latest question about a call.
#[derive(Clone, Copy)]
struct Question {
    call: CallId,
    seq: u64,
    /// The step that proposed the call.
    step: u32,
    answer: Option<Decision>,
    always: bool,
    is_moot: bool,
}

impl Host {
    /// Lets one call run. A parked run then needs [`Host::resume`].
    pub async fn approve(&self, run: RunId, call: CallId) -> Result<(), Error> {
        self.decide(run, Answer::new(Decision::Approve).call(call)).await.map(drop)
    }

    /// Refuses one call. A parked run then needs [`Host::resume`].
    pub async fn deny(&self, run: RunId, call: CallId) -> Result<(), Error> {
        self.decide(run, Answer::new(Decision::Deny).call(call)).await.map(drop)
    }

    /// Stores a decision, and returns the calls that it covers.
    ///
    /// Repeating a decision succeeds and changes nothing. Contradicting one is a `conflict`.
    pub async fn decide(&self, run: RunId, answer: Answer) -> Result<Vec<CallId>, Error> {
        let Answer { decision, always, .. } = answer;
        let by = answer.by.clone().unwrap_or_else(|| self.user());
        let reason = answer.reason.as_deref().map(|reason| self.mask().text(reason).into_owned());
        check_bytes("the name of who decides", by.len(), NAME_BYTES_MAX)?;
        check_bytes("the reason", reason.as_ref().map_or(0, String::len), NOTE_BYTES_MAX)?;
        if always && decision != Decision::Approve {
            return Err(invalid("only an approval can stand for the whole thread; deny a tool with a rule"));
        }
        let chosen = choose(run, &self.questions(run).await?, &answer)?;
        for Question { call, seq, .. } in chosen.iter().filter(|question| question.answer.is_none()).copied()
        {
            let mail = Mail::Decision {
                call,
                question: seq,
                decision,
                by: by.clone(),
                reason: reason.clone(),
                always,
            };
            if let Posted::Preceded(Mail::Decision { decision: first, .. }) = self.post(run, mail).await?
                && first != decision
            {
                return Err(contradiction(call, first));
            }
        }
        Ok(chosen.iter().map(|question| question.call).collect())
    }

    /// Adds to what the user has said. The model gets it with its next call, and the run cannot complete
    /// before that. A parked run gets it when it is resumed.
    pub async fn steer(&self, run: RunId, text: impl Into<String>) -> Result<(), Error> {
        let mut text = text.into();
        if text.trim().is_empty() {
            return Err(invalid("the input is empty; say what the agent should know"));
        }
        check_bytes("the input", text.len(), PROMPT_BYTES_MAX)?;
        self.mask().apply(&mut text);
        check_bytes("the input as a message", json_bytes(&Message::user(&text)), MESSAGE_BYTES_MAX)?;
        self.row(run).await?;
        self.post(run, Mail::Input { text }).await.map(drop)
    }

    /// Ends a run, and waits until its tools are dead. The thread stays usable.
    ///
    /// A run that has finished keeps its outcome.
    pub async fn cancel(&self, run: RunId) -> Result<Outcome, Error> {
        let store = self.store().await?;
        self.row(run).await?;
        store.post(run, Mail::Cancel { by: self.user() }).await?;
        self.0.live.ring(run);
        let mut patience = Some(tokio::time::Instant::now() + STOP_PATIENCE);
        while !self.row(run).await?.status.is_finished() {
            if patience.take_if(|until| *until < tokio::time::Instant::now()).is_some() {
                tracing::warn!(
                    "the cancellation is stored, and the host that drives the run has yet to act on it"
                );
            }
            if store.is_held(run).await? {
                tokio::time::sleep(STOP_POLL).await;
            } else if let Some(lease) = store.claim(run).await? {
                let row = self.row(run).await?;
                if !row.status.is_finished() {
                    let (ledger, chain) = recover(&**store, &row, row.head).await?;
                    let scribe = Scribe::new(store.clone(), lease, chain, Arc::default());
                    wind_up(Machine::new(run, ledger, Equipment::default()), scribe).await?;
                }
            }
        }
        Ok(self.show(run).await?.outcome)
    }

    /// The diff that a pending `write` or `edit` would make now. Other tools have none.
    pub async fn diff(&self, run: RunId, call: &PendingCall) -> Result<Option<String>, Error> {
        let workspace = self.show(run).await?.info.workspace;
        let call = call.clone();
        let diff =
            super::blocking(move || Ok(builtin::preview(&workspace, &call.tool, &call.arguments))).await?;
        Ok(diff.map(|diff| self.mask().text(&diff).into_owned()))
    }

    async fn post(&self, run: RunId, mail: Mail) -> Result<Posted, Error> {
        match self.store().await?.post(run, mail).await? {
            Posted::Finished => {
                let thread = self.row(run).await?.thread;
                let message =
                    format!("run {run} is over; start another turn with `turnhost run --thread {thread}`");
                Err(Error::new(ErrorCode::RunFinished, message))
            }
            posted => {
                self.0.live.ring(run);
                Ok(posted)
            }
        }
    }

    async fn questions(&self, run: RunId) -> Result<Vec<Question>, Error> {
        let store = self.store().await?;
        // The inbox first: an answer that moves to the journal meanwhile is then seen twice, and not missed.
        let mail = store.unread(run).await?;
        let row = self.row(run).await?;
        let (mut questions, mut step) = (Vec::<Question>::new(), 0);
        read_journal(&**store, &row, 0, row.head, |entry, _| {
            let mut change = |call, change: &dyn Fn(&mut Question)| {
                questions
                    .iter_mut()
                    .rev()
                    .take_while(|asked| asked.step == step)
                    .filter(|q| q.call == call)
                    .for_each(change);
            };
            match entry.record {
                Record::ModelCompleted { .. } => step += 1,
                Record::ApprovalDecided { call, decision, always, .. } => {
                    change(call, &|asked| (asked.answer, asked.always) = (Some(decision), always))
                }
                Record::ToolCompleted { call, .. } => {
                    change(call, &|asked| asked.is_moot = asked.answer.is_none())
                }
                Record::ApprovalRequested { call, .. } => {
                    questions.retain(|asked| asked.call != call);
                    questions.push(Question {
                        call,
                        seq: entry.seq,
                        step,
                        answer: None,
                        always: false,
                        is_moot: false,
                    });
                }
                _ => {}
            }
        })
        .await?;
        for (_, mail) in mail {
            if let Mail::Decision { question, decision, always, .. } = mail {
                questions
                    .iter_mut()
                    .filter(|asked| asked.seq == question)
                    .for_each(|asked| (asked.answer, asked.always) = (Some(decision), always));
            }
        }
        Ok(questions)
    }

    /// The user that this process runs as.
    fn user(&self) -> String {
        let named =
            ["USER", "LOGNAME", "USERNAME"].iter().find_map(|name| self.0.settings.variables.get(name));
        #[cfg(unix)]
        let numbered = || format!("uid {}", rustix::process::getuid().as_raw());
        #[cfg(not(unix))]
        let numbered = || "unknown".to_owned();
        named.map_or_else(numbered, |name| name.chars().take(NAME_BYTES_MAX / 4).collect())
    }
}

/// The questions that `answer` is about. Nothing is chosen unless all of them can take it.
fn choose(run: RunId, questions: &[Question], answer: &Answer) -> Result<Vec<Question>, Error> {
    let select = |test: &dyn Fn(&Question) -> bool| {
        questions.iter().filter(|asked| test(asked)).copied().collect::<Vec<_>>()
    };
    let mut chosen = Vec::new();
    for prefix in &answer.calls {
        match select(&|asked| !prefix.is_empty() && asked.call.as_str().starts_with(prefix.as_str()))[..] {
            [question] => chosen.push(question),
            [] => {
                let message = format!(
                    "no call {prefix:?} of run {run} has asked for approval; see `turnhost show {run}`"
                );
                return Err(Error::new(ErrorCode::NotFound, message));
            }
            _ => {
                return Err(Error::new(
                    ErrorCode::AmbiguousId,
                    format!("several calls start with {prefix:?}; give more"),
                ));
            }
        }
    }
    if answer.calls.is_empty() {
        let Some(latest) = questions.last() else {
            return Err(Error::new(
                ErrorCode::NotFound,
                format!("no call of run {run} has asked for approval"),
            ));
        };
        // With nothing pending, this is a repeat of the latest step's answers, or a contradiction of them.
        let pending = select(&|asked| asked.answer.is_none() && !asked.is_moot);
        let repeated = select(&|asked| asked.step == latest.step && asked.answer == Some(answer.decision));
        chosen = [pending, repeated].into_iter().find(|found| !found.is_empty()).unwrap_or(vec![*latest]);
    }
    for question in &chosen {
        if let Some(first) = question.answer.filter(|first| *first != answer.decision) {
            return Err(contradiction(question.call, first));
        }
        if question.answer.is_some() && answer.always && !question.always {
            let message = format!(
                "the call {} has been approved for once already; pass --always with the next",
                question.call
            );
            return Err(Error::new(ErrorCode::Conflict, message));
        }
        if question.is_moot {
            let message = format!(
                "the call {} was settled without a decision; see `turnhost show {run}`",
                question.call
            );
            return Err(Error::new(ErrorCode::Conflict, message));
        }
    }
    Ok(chosen)
}

fn contradiction(call: CallId, first: Decision) -> Error {
    let first = if first == Decision::Approve { "approved" } else { "denied" };
    let message = format!(
        "the call {call} has been {first} already, and a decision is final; cancel the run if it has not finished"
    );
    Error::new(ErrorCode::Conflict, message)
}
