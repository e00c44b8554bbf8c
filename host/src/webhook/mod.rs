//! Webhooks: a run's events, posted to the operator's addresses at least once.
//!
//! An [`Outbox`] turns an event into deliveries, which the store takes in the same write as the event's record. A
//! [`Sender`] on any host of the store then claims, signs and posts them, and removes each only once it is accepted.

mod endpoint;
mod outbox;
mod sender;
mod settings;

pub(crate) use self::{
    endpoint::Endpoint,
    outbox::Outbox,
    sender::Sender,
    settings::{WebhookSettings, Webhooks},
};
