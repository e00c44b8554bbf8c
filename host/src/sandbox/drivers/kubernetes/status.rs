//! Reads a pod's status, with the cluster's own reasons.

use std::time::Duration;

use serde_json::Value;

use crate::sandbox::drivers::tidy_stderr;

const STUCK: [&str; 4] =
    ["ImagePullBackOff", "InvalidImageName", "ErrImageNeverPull", "CreateContainerConfigError"];

pub(super) enum PodState {
    Running,
    Waiting(String),
    /// It waits for something that a person must mend.
    Stuck(String),
    /// It will never run again.
    Ended(String),
}

impl PodState {
    pub(super) fn of(pod: &Value) -> Self {
        let status = &pod["status"];
        let containers =
            || items(&status["initContainerStatuses"]).chain(items(&status["containerStatuses"]));
        let conditions = |kind: &'static str, value: &'static str| {
            items(&status["conditions"]).filter(move |it| it["type"] == kind && it["status"] == value)
        };
        let states = |name: &'static str| containers().map(move |container| &container["state"][name]);
        let is_deleted = !pod["metadata"]["deletionTimestamp"].is_null();
        // A sidecar keeps the phase at `Running`.
        let has_exited = items(&status["containerStatuses"]).any(|container| {
            container["name"] == super::CONTAINER && container["state"]["terminated"].is_object()
        });
        if is_deleted || has_exited || status["phase"] == "Failed" || status["phase"] == "Succeeded" {
            let causes = [status].into_iter().chain(conditions("DisruptionTarget", "True"));
            let fallback = if is_deleted { "it was deleted" } else { "the cluster gives no reason" };
            return Self::Ended(first_reason(causes.chain(states("terminated")), fallback));
        }
        if status["phase"] == "Running" {
            return Self::Running;
        }
        if let Some(state) =
            states("waiting").find(|state| STUCK.iter().any(|reason| state["reason"] == *reason))
        {
            return Self::Stuck(first_reason([state].into_iter(), ""));
        }
        let causes = conditions("PodScheduled", "False").chain(states("waiting")).chain([status]);
        Self::Waiting(first_reason(causes, "it is pending, and the cluster gives no reason"))
    }
}

/// By this machine's clock.
pub(super) fn age(pod: &Value) -> Duration {
    let created =
        pod["metadata"]["creationTimestamp"].as_str().and_then(|at| humantime::parse_rfc3339(at).ok());
    created.and_then(|at| at.elapsed().ok()).unwrap_or_default()
}

fn items(list: &Value) -> impl Iterator<Item = &Value> {
    list.as_array().into_iter().flatten()
}

fn first_reason<'a>(mut causes: impl Iterator<Item = &'a Value>, fallback: &str) -> String {
    let describe = |cause: &Value| {
        let words: Vec<_> = ["reason", "message"].iter().filter_map(|key| cause[key].as_str()).collect();
        (!words.is_empty()).then(|| tidy_stderr(&format!("{:.1000}", words.join(": "))))
    };
    causes.find_map(describe).unwrap_or_else(|| fallback.to_owned())
}
