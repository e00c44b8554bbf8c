//! Requests that carry an idempotency key: what makes two the same, and the answer to the second.

use std::{path::Path, sync::Arc};

use serde_json::json;
use turnhost_checkpoints::{Hash, Idempotency, RunRow};
use turnhost_contracts::{Error, ErrorCode, RunStatus, limits::check_bytes};

use super::{
    request::{Admission, Inherit, Resume, ThreadSeed, Turn},
    resume::resume,
};
use crate::{
    config::Settings,
    inspect::Run,
    services::{Services, invalid},
};

const KEY_BYTES_MAX: usize = 256;

/// The request's key and fingerprint, if it has a key.
pub(super) fn of_request(
    settings: &Settings,
    turn: &Turn,
    seed: &ThreadSeed,
) -> Result<Option<Idempotency>, Error> {
    let Some(key) = turn.key.clone() else { return Ok(None) };
    if key.trim().is_empty() {
        return Err(invalid("the idempotency key is empty; give one, or leave it out"));
    }
    check_bytes("the idempotency key", key.len(), KEY_BYTES_MAX)?;
    // The same words mean another request in another folder, or for another model.
    let folder = turn.workspace.as_deref().or((!settings.base.confined).then_some(".".as_ref()));
    let folder = folder.map(|folder| folder.canonicalize().unwrap_or_else(|_| folder.into()));
    let model = turn.model.as_deref().or(settings.model.as_deref());
    Ok(Some(Idempotency { key, fingerprint: fingerprint(turn, seed, folder.as_deref(), model) }))
}

/// Answers a `request` whose key the run `earlier` has used.
pub(super) async fn repeat(
    services: &Arc<Services>,
    earlier: &RunRow,
    request: &Idempotency,
    admission: &Admission,
    attended: bool,
) -> Result<Run, Error> {
    if earlier.idempotency.as_ref() != Some(request) {
        let message = format!(
            "the key {:?} started run {} with another request; use a new key",
            request.key, earlier.id
        );
        return Err(Error::new(ErrorCode::Conflict, message));
    }
    let after = match earlier.status {
        // A run that was queued again after it parked has that stop as its last record.
        RunStatus::Queued => earlier.head,
        RunStatus::Running => earlier.opened.saturating_sub(1),
        _ => return Ok(Run::stopped(services, earlier)),
    };
    if let Admission::Direct = admission {
        match resume(services, earlier.id, Resume { attended, ..Resume::default() }, Default::default()).await
        {
            Err(error) if error.code == ErrorCode::RunHeld => {}
            resumed => return resumed,
        }
    }
    Ok(Run::watched(services, earlier, after))
}

/// Fingerprints are stored. What is unset is left out, so that a later option changes none of them.
fn fingerprint(turn: &Turn, seed: &ThreadSeed, folder: Option<&Path>, model: Option<&str>) -> String {
    let tools: Vec<_> = turn.tools.iter().map(|tool| (&tool.spec, tool.may_repeat())).collect();
    let mut request = json!({
        "tools": tools, "output_schema": turn.output_schema,
        "messages": seed.messages, "labels": seed.labels, "thread": turn.thread, "system": turn.system,
        "inherit": (turn.inherit != Inherit::Nothing).then_some(true),
        "model": model, "worker": turn.worker, "folder": folder.map(Path::to_string_lossy), "sandbox": turn.sandbox,
        "driver": turn.choice.driver, "image": turn.choice.image,
        "env": turn.env, "rules": turn.rules, "hosts": turn.hosts, "credentials": turn.credentials,
        "own_labels": Vec::from_iter(&turn.labels),
        "steps": turn.limits.steps, "tokens": turn.limits.tokens, "cost": turn.limits.cost_usd, "time": turn.limits.time,
    });
    if let Some(fields) = request.as_object_mut() {
        fields.retain(|_, value| !value.is_null() && *value != json!([]));
    }
    request.sort_all_objects();
    hex::encode(Hash::of(&[], &request.to_string()).0)
}

#[cfg(test)]
mod tests {
    use turnhost_contracts::{Message, record::Source};

    use super::*;

    #[test]
    fn a_fingerprint_covers_only_what_is_set_and_never_changes() {
        let seed =
            ThreadSeed { messages: vec![(Source::Prompt, Message::user("Go"))], ..ThreadSeed::default() };
        let covered = r#"{"messages":[["prompt",{"role":"user","text":"Go"}]],"model":"a/b","steps":3}"#;
        assert_eq!(
            fingerprint(&Turn::new("Go").max_steps(3).attended(), &seed, None, Some("a/b")),
            hex::encode(Hash::of(&[], covered).0)
        );
    }
}
