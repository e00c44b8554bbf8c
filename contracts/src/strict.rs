//! Strict parsing of the enums that otherwise take any name. A journal must never be misread.

use serde::{Deserialize, Deserializer, de::Error};

/// A type whose unknown names are parsed as `Unrecognized`.
pub(crate) trait Open {
    fn is_recognized(&self) -> bool;
}

impl<T: Open> Open for Option<T> {
    fn is_recognized(&self) -> bool {
        self.as_ref().is_none_or(T::is_recognized)
    }
}

impl<T: Open> Open for Vec<T> {
    fn is_recognized(&self) -> bool {
        self.iter().all(T::is_recognized)
    }
}

/// Parses a value, and refuses one that this version does not know.
pub(crate) fn known<'de, D: Deserializer<'de>, T: Deserialize<'de> + Open>(input: D) -> Result<T, D::Error> {
    let value = T::deserialize(input)?;
    if value.is_recognized() { Ok(value) } else { Err(D::Error::custom("unknown variant")) }
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, from_value, json};

    use crate::{ErrorCode, Event, EventKind, ParkReason, RunStatus, SandboxLevel, record::Record};

    const ID: &str = "00000000-0000-4000-8000-000000000000";

    fn stop(status: &str, reason: &str, error: Value) -> Value {
        json!({ "thread": ID, "status": status, "reason": reason, "usage": {}, "steps": 1, "error": error })
    }

    #[test]
    fn an_event_with_new_names_is_parsed() {
        let error =
            json!({ "code": "on_fire", "message": "Hot.", "remedies": [{ "action": "hose", "at": 1 }] });
        let mut event = stop("paused", "lunch", error);
        event["type"] = "run.stopped".into();
        event["run"] = ID.into();
        event["pending"] = json!([{ "call": "abcdefghi", "tool": "t", "arguments": {}, "kind": "riddle" }]);
        let EventKind::RunStopped { outcome, .. } = from_value::<Event>(event).unwrap().kind else {
            panic!()
        };
        assert_eq!(
            (outcome.status, outcome.reason),
            (RunStatus::Unrecognized, Some(ParkReason::Unrecognized))
        );
        assert_eq!(
            outcome.error.map(|error| (error.code, error.message)),
            Some((ErrorCode::Unrecognized, "Hot.".into()))
        );
        assert_eq!(from_value::<SandboxLevel>("vm".into()).unwrap(), SandboxLevel::Unrecognized);
        assert_eq!(RunStatus::from_name("unrecognized"), None);
    }

    #[test]
    fn a_record_with_a_new_name_is_refused() {
        let parses = |stop| from_value::<Record>(json!({ "type": "run.stopped", "stop": stop })).is_ok();
        assert!(parses(stop("parked", "budget", "budget_spent".into())));
        assert!(!parses(stop("paused", "budget", "budget_spent".into())));
        assert!(!parses(stop("parked", "lunch", "budget_spent".into())));
        assert!(!parses(stop("parked", "budget", "on_fire".into())));
        let completed = |status| {
            from_value::<Record>(json!({ "type": "tool.completed", "call": "abcdefghi", "status": status }))
        };
        assert!(completed("ok").is_ok() && completed("odd").is_err());

        let started = |grant: &str| {
            let setup = json!({
                "thread": ID, "profile": "p", "worker": "w", "isolation": "wasm", "visibility": "resolved",
                "grants": [grant], "sandbox": ID, "sandbox_level": "full", "workspace": "/w", "model": "a/b",
                "scripted": true, "context_tokens": 2, "reply_tokens": 1, "run_rules": [], "host_rules": [],
                "asks_outside": true, "budget": { "steps": 1 }, "env": [], "hosts": [], "credentials": [],
            });
            from_value::<Record>(json!({ "type": "run.started", "setup": setup }))
        };
        assert!(started("prompts").is_ok() && started("odd").is_err());
    }
}
