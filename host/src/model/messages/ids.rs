//! The ids by which a request names calls.
//!
//! Claude binds each block of thinking to all that precedes it, which includes the earlier calls of the same
//! reply under the ids that Claude gave them. So a reply with thinking goes back with those, and not the host's.

use std::collections::HashMap;

use turnhost_contracts::{Assistant, CallId};

use crate::model::{endpoint::Endpoint, layout::provider_ids, profile::is_claude};

/// The provider's ids in one request, each with the index of its message and the host's id.
#[derive(Default)]
pub(in crate::model) struct CallIds {
    owners: HashMap<String, (usize, CallId)>,
    of_call: HashMap<CallId, String>,
}

impl CallIds {
    /// Takes the ids of the message at `index`. One that would be refused, as some gateways give, is not used.
    pub(in crate::model) fn add(&mut self, endpoint: &Endpoint, index: usize, reply: &Assistant) {
        if !is_claude(&endpoint.model) {
            return;
        }
        for (call, id) in reply.calls.iter().zip(provider_ids(endpoint, reply)) {
            let is_valid =
                !id.is_empty() && id.bytes().all(|c| c.is_ascii_alphanumeric() || b"_-".contains(&c));
            if is_valid && !self.owners.contains_key(&id) {
                self.owners.insert(id.clone(), (index, call.call));
                self.of_call.insert(call.call, id);
            }
        }
    }

    /// Forgets the messages from `index` on.
    pub(in crate::model) fn truncate(&mut self, index: usize) {
        for (_, (_, call)) in self.owners.extract_if(|_, (owner, _)| *owner >= index) {
            self.of_call.remove(&call);
        }
    }

    pub(super) fn of<'a>(&'a self, call: &'a CallId) -> &'a str {
        self.of_call.get(call).map_or(call.as_str(), String::as_str)
    }
}
