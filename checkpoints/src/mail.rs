//! The inbox: how other processes reach a run without writing to its driver's chain.

use serde::{Deserialize, Serialize};
use turnhost_contracts::{CallId, Decision, ToolStatus};

pub(crate) const CANCEL_KEY: &str = "cancel";

/// Orders the mail of a run.
pub type MailId = i64;

/// Something for the driver of a run to journal and act on.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Mail {
    /// A person's answer about a call.
    Decision {
        /// The call.
        call: CallId,
        /// The sequence number of the `approval.requested` record. It binds the answer to that one question, and
        /// through it to the exact arguments.
        question: u64,
        /// The answer.
        decision: Decision,
        /// Who gave it.
        by: String,
        /// Why, for the model.
        reason: Option<String>,
        /// Whether it stands for the tool for the rest of the thread.
        always: bool,
    },
    /// The result of a deferred call.
    Result {
        /// The call.
        call: CallId,
        /// `ok` or `error`, or `unknown` if a claim on the call expired first.
        status: ToolStatus,
        /// The text for the model.
        output: String,
    },
    /// A request to cancel the run.
    Cancel {
        /// Who asked.
        by: String,
    },
    /// Steering input.
    Input {
        /// What the user said.
        text: String,
    },
}

impl Mail {
    /// What stands for the result of a call whose claim has expired.
    pub fn expired_claim(call: CallId) -> Self {
        Self::Result { call, status: ToolStatus::Unknown, output: String::new() }
    }

    /// Whether it answers a pending call, and so counts towards what a parked run waits for.
    pub(crate) fn is_answer(&self) -> bool {
        matches!(self, Self::Decision { .. } | Self::Result { .. })
    }

    /// A run takes only the first mail with each key.
    pub(crate) fn key(&self) -> Option<String> {
        match self {
            Self::Decision { question, .. } => Some(format!("decision/{question}")),
            Self::Result { call, .. } => Some(result_key(*call)),
            Self::Cancel { .. } => Some(CANCEL_KEY.to_owned()),
            Self::Input { .. } => None,
        }
    }
}

pub(crate) fn result_key(call: CallId) -> String {
    format!("result/{call}")
}

/// What became of posted mail.
#[derive(Clone, Debug, PartialEq)]
pub enum Posted {
    /// It is on disk, and the run cannot stop without reading it.
    Accepted,
    /// This mail came first, and stands.
    Preceded(Mail),
    /// The run is over.
    Finished,
}
