//! Why a reply cannot be used, although the model may do better when it is told.

/// Begins each note that tells a model of a defect. A replay knows such notes by it.
pub(crate) const DEFECT_HEADING: &str =
    "[A note from the host, not from the user]\nYour last reply was discarded, and nothing in it ran. ";

const CALL_AGAIN: &str = "Make the call again, with one of your tools and with valid JSON arguments.";

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Defect {
    /// For the user. It goes into a record, so it has none of the model's text.
    pub(crate) cause: String,
    /// For the model.
    pub(crate) advice: String,
}

impl Defect {
    /// `detail` is what the provider said of the call.
    pub(crate) fn malformed_call(detail: &str) -> Self {
        Self {
            cause: "the provider could not make out the model's tool call".to_owned(),
            advice: format!("Its tool call was malformed: {}. {CALL_AGAIN}", detail.trim_end_matches('.')),
        }
    }

    pub(super) fn call_in_text() -> Self {
        Self {
            cause: "the model wrote a tool call as text, so its server may need a chat template or a parser for tools"
                .to_owned(),
            advice: "It had a tool call written as text. Call tools only through the tool-calling interface. \
                To show a call to the user, explain it and put it in a code block."
                .to_owned(),
        }
    }

    pub(super) fn unknown_ending(reason: &str) -> Self {
        Self {
            cause: format!("the reply ended with the unknown reason {reason:?}"),
            advice: format!("The provider ended it early, with the reason {reason:?}. Give it again."),
        }
    }

    pub(crate) fn only_reasoning() -> Self {
        Self {
            cause: "the model's reply had nothing but reasoning".to_owned(),
            advice: "It had nothing but reasoning. After you think, call a tool or give your answer."
                .to_owned(),
        }
    }
}
