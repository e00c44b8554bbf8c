//! A person's decisions about calls that wait for one.

use turnhost_checkpoints::{Mail, Posted};
use turnhost_contracts::{
    ApprovalKind, CallId, Decision, Error, ErrorCode, Remedy, RunId,
    limits::{NOTE_BYTES_MAX, check_bytes},
};

use super::inbox::{NAME_BYTES_MAX, post, user};
use crate::{
    run::{Question, RunState, read_latest_step, read_run},
    services::{Services, invalid},
};

/// A person's answer about calls that wait for one.
#[must_use]
#[derive(Clone, Debug)]
pub struct Answer {
    decision: Decision,
    calls: Vec<String>,
    kind: Option<ApprovalKind>,
    reason: Option<String>,
    always: bool,
    by: Option<String>,
}

impl Answer {
    /// This decision, about all calls that are pending.
    pub fn new(decision: Decision) -> Self {
        Self { decision, calls: Vec::new(), kind: None, reason: None, always: false, by: None }
    }

    /// Narrows the answer to this call, given by its id or a unique prefix. Repeat it for more calls.
    pub fn call(mut self, call: impl ToString) -> Self {
        self.calls.push(call.to_string());
        self
    }

    /// Makes it a `conflict` if a call's latest question is of another kind. So an approval that is repeated after a
    /// crash cannot be taken for consent to run the call again.
    pub fn kind(self, kind: ApprovalKind) -> Self {
        Self { kind: Some(kind), ..self }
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

/// Stores a decision, and returns the calls that it covers.
pub(crate) async fn decide(services: &Services, run: RunId, answer: Answer) -> Result<Vec<CallId>, Error> {
    let Answer { decision, always, .. } = answer;
    let by = answer.by.clone().unwrap_or_else(|| user(services));
    let reason = answer.reason.as_deref().map(|reason| services.mask().text(reason).into_owned());
    check_bytes("the name of who decides", by.len(), NAME_BYTES_MAX)?;
    check_bytes("the reason", reason.as_ref().map_or(0, String::len), NOTE_BYTES_MAX)?;
    if always && decision != Decision::Approve {
        return Err(invalid("only an approval can stand for the whole thread; deny a tool with a rule"));
    }
    let chosen = match choose(run, &read_with_decisions(services, run, false).await?.questions, &answer) {
        // It may repeat a decision about an earlier step.
        Err(error) if error.code == ErrorCode::NotFound => {
            choose(run, &read_with_decisions(services, run, true).await?.questions, &answer)?
        }
        chosen => chosen?,
    };
    for question in chosen.iter().filter(|question| question.decision.is_none()) {
        let Question { call, seq, .. } = *question;
        let mail =
            Mail::Decision { call, question: seq, decision, by: by.clone(), reason: reason.clone(), always };
        if let Posted::Preceded(Mail::Decision { decision: first, .. }) = post(services, run, mail).await?
            && first != decision
        {
            return Err(contradiction(call, first));
        }
    }
    Ok(chosen.iter().map(|question| question.call).collect())
}

/// The state of `run` from its latest step or from `all_steps`. Its questions have the decisions that are still
/// in its inbox.
pub(super) async fn read_with_decisions(
    services: &Services,
    run: RunId,
    all_steps: bool,
) -> Result<RunState, Error> {
    let store = &**services.store().await?;
    // The inbox first: a decision that moves to the journal meanwhile is then seen twice, and not missed.
    let unread = store.unread(run).await?;
    let row = services.row(run).await?;
    let mut state =
        if all_steps { read_run(store, &row).await? } else { read_latest_step(store, &row).await? };
    for (_, mail) in unread {
        if let Mail::Decision { question: seq, decision, always, .. } = mail
            && let Some(question) = state.questions.iter_mut().find(|question| question.seq == seq)
        {
            question.decision = Some(decision);
            question.always = always;
        }
    }
    Ok(state)
}

/// The questions that `answer` is about. Nothing is chosen unless all of them can take it.
fn choose(run: RunId, questions: &[Question], answer: &Answer) -> Result<Vec<Question>, Error> {
    let select =
        |test: &dyn Fn(&Question) -> bool| questions.iter().copied().filter(test).collect::<Vec<_>>();
    let mut chosen = Vec::new();
    for prefix in &answer.calls {
        match select(&|asked| !prefix.is_empty() && asked.call.as_str().starts_with(prefix.as_str()))[..] {
            [question] => chosen.push(question),
            [] => {
                let message = format!("no call {prefix:?} of run {run} has asked for approval");
                return Err(Error::new(ErrorCode::NotFound, message).remedy(Remedy::Show { run }));
            }
            _ => {
                let message = format!("several calls start with {prefix:?}; give more");
                return Err(Error::new(ErrorCode::AmbiguousId, message));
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
        let pending = select(&|asked| asked.decision.is_none() && !asked.withdrawn);
        let repeated = select(&|asked| asked.step == latest.step && asked.decision == Some(answer.decision));
        chosen = [pending, repeated].into_iter().find(|found| !found.is_empty()).unwrap_or(vec![*latest]);
    }
    for Question { call, kind, decision, always, withdrawn, .. } in &chosen {
        if let Some(given) = answer.kind.filter(|given| given != kind) {
            let message = format!(
                "the latest question about the call {call} has the `kind` {kind}, and not {given}; read it, and decide anew"
            );
            return Err(Error::new(ErrorCode::Conflict, message).remedy(Remedy::Show { run }));
        }
        if let Some(first) = decision.filter(|first| *first != answer.decision) {
            return Err(contradiction(*call, first));
        }
        if decision.is_some() && answer.always && !always {
            let message =
                format!("the call {call} has been approved for once already; give `always` with the next");
            return Err(Error::new(ErrorCode::Conflict, message).option("always"));
        }
        if *withdrawn {
            let message = format!("the call {call} was settled without a decision");
            return Err(Error::new(ErrorCode::Conflict, message).remedy(Remedy::Show { run }));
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
