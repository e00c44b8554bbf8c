//! A run's labels: what they may hold, and which of them a later run keeps.

use std::collections::BTreeMap;

use turnhost_contracts::{Error, ErrorCode, RunId, limits::check_bytes, record::Setup};

use super::request::Turn;
use crate::{secret::Mask, services::invalid};

const LABELS_MAX: usize = 32;
const KEY_BYTES_MAX: usize = 64;
const VALUE_BYTES_MAX: usize = 256;

/// The host's own labels. They are about one run, and are not passed on.
const FORK_KEYS: [&str; 2] = ["forked_from", "forked_at"];

pub(super) fn of_fork(parent: RunId, step: u32) -> Vec<(String, String)> {
    FORK_KEYS.map(str::to_owned).into_iter().zip([parent.to_string(), step.to_string()]).collect()
}

pub(super) fn is_passed_on(key: &str) -> bool {
    !FORK_KEYS.contains(&key)
}

/// Puts the labels of an `earlier` run beneath those of `turn`.
pub(super) fn inherit(turn: &mut Turn, earlier: &Setup) {
    for (key, value) in earlier.labels.iter().filter(|(key, _)| is_passed_on(key)) {
        turn.labels.entry(key.clone()).or_insert_with(|| value.clone());
    }
}

pub(super) fn check(labels: &BTreeMap<String, String>, mask: &Mask) -> Result<(), Error> {
    if labels.len() > LABELS_MAX {
        let message =
            format!("the run has {} labels, and the limit is {LABELS_MAX}; give fewer", labels.len());
        return Err(Error::new(ErrorCode::LimitExceeded, message));
    }
    for (key, value) in labels {
        check_bytes("a label's key", key.len(), KEY_BYTES_MAX)?;
        check_bytes("a label's value", value.len(), VALUE_BYTES_MAX)?;
        if mask.count(key.as_bytes()) + mask.count(value.as_bytes()) > 0 {
            return Err(invalid(
                "a label holds one of the host's own secrets, which are never stored; leave it out",
            ));
        }
        let problem = if key.trim().is_empty() {
            "has no key; give it one, such as team"
        } else if key.contains('=') {
            "has = in its key; leave that out"
        } else if key.contains(char::is_control) || value.contains(char::is_control) {
            "has a control character; leave that out"
        } else if FORK_KEYS.contains(&key.as_str()) {
            "is one that the host gives to forks; choose another key"
        } else {
            continue;
        };
        return Err(invalid(format!("the label {key:?} {problem}")));
    }
    Ok(())
}
