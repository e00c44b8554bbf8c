//! The `[webhooks.NAME]` tables.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use turnhost_contracts::{Error, ErrorCode};

use crate::{
    http_client::{self, Address},
    secret::{Secret, Variables, names_a_secret},
};

pub(super) const SECRET_PREFIX: &str = "whsec_";
const ALL_EVENTS: &str = "*";
/// The types of event that the journal gives, and that can therefore be delivered.
const STORED_EVENTS: &str = "\
    approval.decided approval.requested content.disclosed context.compacted context.limited context.masked \
    context.omitted files.captured files.changed files.observed files.restored files.skipped input.delivered \
    input.received message.added model.completed model.discarded model.requested model.retry network.decided \
    program.refused program.requested run.cancelling run.resumed run.started run.stopped run.warning \
    tool.completed tool.deferred tool.started worker.faulted";

/// The tables by name.
pub(crate) type Webhooks = BTreeMap<String, WebhookSettings>;

#[derive(Clone, Debug, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct WebhookSettings {
    pub(super) url: Address,
    /// The variable that holds the signing secret.
    pub(crate) secret_env: String,
    #[serde(default = "default_events")]
    events: Vec<String>,
}

/// Between them they tell of everything that a run can wait for, and of its end.
fn default_events() -> Vec<String> {
    vec!["approval.requested".to_owned(), "run.stopped".to_owned()]
}

impl WebhookSettings {
    pub(crate) fn check(&self, name: &str) -> Result<(), Error> {
        let problem =
            if name.is_empty() || !name.bytes().all(|b| b.is_ascii_alphanumeric() || b"-_".contains(&b)) {
                "the name may hold only letters, digits, _ and -".to_owned()
            } else if let Err(why) = http_client::parse_url(&self.url.0) {
                format!("url is not a URL: {why}")
            } else if !names_a_secret(&self.secret_env) || self.secret_env.starts_with(SECRET_PREFIX) {
                "secret_env must be the name of a variable, not the secret".to_owned()
            } else if self.events.is_empty() {
                "events is empty; name some, such as \"run.stopped\", or leave it out".to_owned()
            } else if let Some(event) =
                self.events.iter().find(|event| *event != ALL_EVENTS && !is_stored_event(event))
            {
                format!("{event:?} is not a stored event; name one such as \"run.stopped\", or \"*\" for all")
            } else {
                return Ok(());
            };
        Err(invalid(name, problem))
    }

    pub(super) fn wants(&self, event: &str) -> bool {
        self.events.iter().any(|wanted| wanted == event || wanted == ALL_EVENTS)
    }

    /// What to mask: the secret without its prefix, and a password in the address.
    pub(crate) fn secrets(&self, variables: &Variables) -> impl Iterator<Item = Secret> + use<> {
        let secret = variables
            .get(&self.secret_env)
            .map(|text| Secret::new(text.trim().trim_start_matches(SECRET_PREFIX)));
        secret.into_iter().chain(http_client::password(&self.url.0))
    }
}

fn is_stored_event(name: &str) -> bool {
    STORED_EVENTS.split(' ').any(|known| known == name)
}

pub(super) fn invalid(name: &str, problem: impl std::fmt::Display) -> Error {
    Error::new(ErrorCode::InvalidSettings, format!("[webhooks.{name}]: {problem}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_type_of_event_can_be_named_unless_it_is_only_live() {
        let declared = include_str!("../../../contracts/src/event.rs").split("rename = \"").skip(1);
        let (stored, others): (Vec<_>, Vec<_>) =
            declared.filter_map(|rest| rest.split('"').next()).partition(|name| is_stored_event(name));
        assert_eq!(others, ["model.delta", "model.reasoning", "tool.output", "unknown"]);
        assert_eq!(stored.len(), STORED_EVENTS.split(' ').count());
    }
}
