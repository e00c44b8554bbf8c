//! `environment/docker-compose.yaml`, as far as it describes a single container.

use std::path::Path;

use serde_json::Value;

use super::read_text;
use crate::bench::task::yaml;

pub(super) const FILE: &str = "environment/docker-compose.yaml";

#[derive(Default)]
pub(super) struct Compose {
    pub(super) is_offline: bool,
    pub(super) builds_offline: bool,
}

impl Compose {
    /// A task with no such file has the defaults.
    pub(super) fn read(task: &Path) -> Result<Self, String> {
        let mut compose = Self::default();
        if !task.join(FILE).exists() {
            return Ok(compose);
        }
        let file: Value = yaml(&read_text(task, FILE)?).map_err(|cause| format!("{FILE}: {cause}"))?;
        let services: Vec<_> = members(&file["services"]).map(|(name, _)| name).collect();
        if services.iter().any(|name| *name != "main") {
            return Err(format!(
                "it needs several services ({}), which is not supported",
                services.join(", ")
            ));
        }
        let unsupported = |key: &str| Err(format!("it needs `{key}` of {FILE}, which is not supported"));
        let is_accepted = |key: &str| matches!(key, "services" | "version" | "name") || key.starts_with("x-");
        if let Some((key, _)) = members(&file).find(|(key, _)| !is_accepted(key)) {
            return unsupported(key);
        }
        let main = &file["services"]["main"];
        for (key, value) in members(main) {
            match key {
                "network_mode" if value == "none" => compose.is_offline = true,
                "build" if value.is_object() || value == "." => {}
                "pull_policy" => {}
                _ => return unsupported(key),
            }
        }
        for (key, value) in members(&main["build"]) {
            match (key, value.as_str()) {
                ("network", Some("none")) => compose.builds_offline = true,
                ("context", Some("." | "${CONTEXT_DIR}")) | ("dockerfile", Some("Dockerfile")) => {}
                _ => return unsupported(&format!("build.{key}")),
            }
        }
        Ok(compose)
    }
}

fn members(mapping: &Value) -> impl Iterator<Item = (&str, &Value)> {
    mapping.as_object().into_iter().flatten().map(|(key, value)| (key.as_str(), value))
}
