//! Anthropic's Messages API.

mod ids;
mod request;
mod stream;

pub(super) use ids::CallIds;
pub(super) use request::{fields, input, reply};
pub(super) use stream::MessagesDecoder;
