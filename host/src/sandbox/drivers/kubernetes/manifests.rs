//! The objects that the driver makes, and the settings that shape them.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::sandbox::drivers::{EXECUTOR_FOLDER, OWNER_LABEL};

pub(super) const CONTAINER: &str = "sandbox";
pub(super) const POLICY: &str = "turnhost-sandboxes";
const HOME: &str = "/home/turnhost";
const USER: u32 = 1000;

/// The first process. A shell that waits also reaps orphans. With no trap, no command's `kill` or `pkill` can end it.
const IDLE_SCRIPT: &str = "while :; do sleep 3600 & wait $!; done";

const LIFE_SECONDS_DEFAULT: u32 = 24 * 60 * 60;
const START_SECONDS_DEFAULT: u32 = 300;
/// It leaves time to send the executor within the bound on attaching.
const START_SECONDS_MAX: u32 = 540;

/// The `pod` table of a driver of the kind `kubernetes`.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct PodSettings {
    pub namespace: Option<String>,
    /// As a container's in a manifest.
    resources: Option<Map<String, Value>>,
    runtime_class: Option<String>,
    /// A pod's `metadata` and `spec`, which are merged over the defaults.
    template: Option<Map<String, Value>>,
    max_life_seconds: Option<u32>,
    max_wait_seconds: Option<u32>,
}

impl PodSettings {
    /// It completes "the driver NAME".
    pub(in crate::sandbox::drivers) fn problem(&self) -> Option<&'static str> {
        let is_label = |name: &String| {
            (1..=63).contains(&name.len())
                && name.bytes().all(|byte| matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'-'))
        };
        let is_part =
            |(key, part): (&String, &Value)| ["metadata", "spec"].contains(&&**key) && part.is_object();
        if !self.namespace.iter().all(is_label) {
            Some("must have up to 63 lower-case letters, digits and - in `pod.namespace`")
        } else if !self.template.iter().flatten().all(is_part) {
            Some("can have only the tables `metadata` and `spec` in `pod.template`")
        } else if self.max_life_seconds == Some(0) {
            Some("must have at least 1 in `pod.max_life_seconds`")
        } else if self.max_wait_seconds.is_some_and(|seconds| !(1..=START_SECONDS_MAX).contains(&seconds)) {
            Some("must have from 1 to 540 in `pod.max_wait_seconds`")
        } else {
            None
        }
    }

    pub(super) fn start_wait(&self) -> Duration {
        Duration::from_secs(self.max_wait_seconds.unwrap_or(START_SECONDS_DEFAULT).into())
    }

    /// Its defaults meet the `restricted` level of pod security.
    pub(super) fn pod(&self, name: &str, owner: &str, image: &str) -> Value {
        let mut pod = json!({
            "spec": {
                "enableServiceLinks": false,
                "terminationGracePeriodSeconds": 1,
                "securityContext": {
                    "runAsNonRoot": true,
                    "runAsUser": USER,
                    "runAsGroup": USER,
                    "fsGroup": USER,
                    "seccompProfile": { "type": "RuntimeDefault" },
                },
                "containers": [{
                    "name": CONTAINER,
                    "env": [{ "name": "HOME", "value": HOME }],
                    "securityContext": { "allowPrivilegeEscalation": false, "capabilities": { "drop": ["ALL"] } },
                    "volumeMounts": [
                        { "name": "home", "mountPath": HOME },
                        { "name": "executor", "mountPath": EXECUTOR_FOLDER },
                    ],
                }],
                // With no source each is an `emptyDir`, and a template can give another.
                "volumes": [{ "name": "home" }, { "name": "executor" }],
            },
        });
        merge(&mut pod, json!(self.template));
        // No template changes these.
        let fixed = json!({
            "apiVersion": "v1",
            "kind": "Pod",
            "metadata": { "name": name, "labels": { OWNER_LABEL: owner } },
            "spec": {
                "automountServiceAccountToken": false,
                "restartPolicy": "Never",
                "activeDeadlineSeconds": self.max_life_seconds.unwrap_or(LIFE_SECONDS_DEFAULT),
                "runtimeClassName": self.runtime_class,
                "containers": [{
                    "name": CONTAINER,
                    "image": image,
                    "command": ["sh", "-c", IDLE_SCRIPT],
                    "resources": self.resources,
                }],
            },
        });
        merge(&mut pod, fixed);
        pod
    }
}

/// Tables are merged by key, and lists of named things by name. A null changes nothing, and all else replaces.
fn merge(lower: &mut Value, upper: Value) {
    let is_named = |item: &Value| item["name"].is_string();
    match (lower, upper) {
        (_, Value::Null) => {}
        (Value::Object(lower), Value::Object(upper)) => {
            for (key, value) in upper.into_iter().filter(|(_, value)| !value.is_null()) {
                merge(lower.entry(key).or_insert(Value::Null), value);
            }
        }
        (Value::Array(lower), Value::Array(upper)) if lower.iter().chain(&upper).all(is_named) => {
            let known = lower.len();
            for item in upper {
                // One volume may be mounted at several paths.
                let is_same =
                    |old: &&mut Value| old["name"] == item["name"] && old["mountPath"] == item["mountPath"];
                match lower[..known].iter_mut().find(is_same) {
                    Some(old) => merge(old, item),
                    None => lower.push(item),
                }
            }
        }
        (lower, upper) => *lower = upper,
    }
}

/// One policy serves all sandboxes of a namespace, whichever store they belong to.
pub(super) fn policy() -> Value {
    json!({
        "apiVersion": "networking.k8s.io/v1",
        "kind": "NetworkPolicy",
        "metadata": { "name": POLICY },
        "spec": {
            "podSelector": { "matchExpressions": [{ "key": OWNER_LABEL, "operator": "Exists" }] },
            "policyTypes": ["Ingress", "Egress"],
        },
    })
}

pub(super) fn denies_all(found: &Value) -> bool {
    found["spec"] == policy()["spec"]
}
