//! The one rule for what providers accept as a conversation.

use turnhost_contracts::{CallId, Message, Role};

/// What the rule needs to know of a message.
pub(crate) struct Shape<Calls> {
    pub(crate) role: Role,
    pub(crate) calls: Calls,
    /// The call that the message is the result of.
    pub(crate) answers: Option<CallId>,
}

pub(crate) fn shape_of(message: &Message) -> Shape<impl Iterator<Item = CallId>> {
    Shape {
        role: message.role(),
        calls: message.calls().iter().map(|call| call.call),
        answers: if let Message::Tool(result) = message { Some(result.call) } else { None },
    }
}

/// The index of the first message that breaks the rule, and what is wrong with it.
pub(crate) type Violation = (usize, &'static str);

/// Checks that each call is directly followed by its one result, and that no result stands elsewhere.
/// If `is_start`, the messages begin their conversation, which the model must not do.
pub(crate) fn check_conversation<Calls: Iterator<Item = CallId>>(
    messages: impl IntoIterator<Item = Shape<Calls>>,
    is_start: bool,
) -> Result<(), Violation> {
    const UNPAIRED: &str = "is out of place: each call must be directly followed by its one result";
    let mut unanswered: Option<Calls> = None;
    let mut last = 0;
    for (index, message) in messages.into_iter().enumerate() {
        if message.answers != unanswered.as_mut().and_then(Iterator::next) {
            return Err((index, UNPAIRED));
        }
        if index == 0 && is_start && message.role == Role::Assistant {
            return Err((index, "is the model's; begin with the user's"));
        }
        if message.answers.is_none() {
            unanswered = Some(message.calls);
        }
        last = index;
    }
    match unanswered.as_mut().and_then(Iterator::next) {
        Some(_) => Err((last, UNPAIRED)),
        None => Ok(()),
    }
}
