//! The settings in force as a list for people, with the source of each and no secret's value.

use serde::Serialize;

use super::{Key, Settings};
use crate::{
    http_client::{Address, Hidden},
    sandbox::DriverSettings,
};

/// One setting in force.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Setting {
    /// Its key.
    pub name: String,
    /// Its value, if it has one. A secret shows only as `(set)`.
    pub value: Option<String>,
    /// The flag, variable, line or profile that gave it, or `default`.
    pub source: String,
}

const SET: &str = "(set)";

impl Settings {
    pub(crate) fn listing(&self) -> Vec<Setting> {
        let scalars = Key::ALL.iter().map(|&(key, name)| {
            let source =
                self.values.get(key).or(self.values.get(Key::Worker).filter(|_| key == Key::Isolation));
            let source = source.map_or("default".to_owned(), |value| value.source.clone());
            Setting { name: name.to_owned(), value: self.shown(key), source }
        });
        let mut list: Vec<_> = scalars.collect();
        let mut add = |name: &str, value: String| {
            let source = "config.toml or the profile".to_owned();
            list.push(Setting { name: name.to_owned(), value: Some(value), source });
        };
        self.rules.iter().flatten().for_each(|rule| add("rules", json(rule)));
        self.env.names().iter().for_each(|name| add(&format!("env.{name}"), SET.to_owned()));
        let allowances = serde_json::to_value(&self.allowances).unwrap_or_default();
        for (name, value) in allowances.as_object().into_iter().flatten().filter(|(_, value)| is_set(value)) {
            add(&format!("sandbox.{name}"), value.to_string());
        }
        self.providers.iter().for_each(|(name, table)| add(&format!("providers.{name}"), json(table)));
        self.models.iter().for_each(|(name, table)| add(&format!("models.{name:?}"), json(table)));
        self.hosts.iter().for_each(|host| add("allow_hosts", host.clone()));
        self.variables.plain_names().iter().for_each(|name| add("plain_variables", name.clone()));
        self.grants.iter().for_each(|name| add("credentials", name.clone()));
        self.credentials.iter().for_each(|(name, table)| add(&format!("credentials.{name}"), json(table)));
        self.drivers
            .tables
            .iter()
            .for_each(|(name, table)| add(&format!("drivers.{name}"), driver_json(table)));
        self.mcp.iter().for_each(|(name, table)| add(&format!("mcp.{name}"), json(table)));
        self.webhooks.iter().for_each(|(name, table)| add(&format!("webhooks.{name}"), json(table)));
        for (source, _) in crate::model::secrets(&self.for_models()) {
            list.push(Setting { name: "secret".to_owned(), value: Some(SET.to_owned()), source });
        }
        list
    }

    fn shown(&self, key: Key) -> Option<String> {
        let path = |path: &std::path::Path| Some(path.display().to_string());
        let given = self.values.text(key);
        let lane = self.lane.as_ref().ok();
        match key {
            Key::Profile => Some(self.profile.clone()),
            Key::Worker => lane.map(|lane| lane.worker.clone()).or(given),
            Key::Isolation => lane.map(|lane| lane.isolation.to_string()).or(given),
            Key::SandboxLevel => self.sandbox_level.map(|level| level.to_string()),
            Key::ShareMachine => Some(self.shares_machine.to_string()),
            Key::Driver => self.driver_choice.driver.clone(),
            Key::Image => self.driver_choice.image.clone(),
            Key::WorkerDriver | Key::McpFile | Key::McpFileSha256 => given,
            Key::Model => self.model.clone(),
            Key::BaseUrl | Key::GatewayProxy => given.map(|url| format!("{:?}", Address(url))),
            Key::Store => self.shared_store.as_ref().map(|store| store.address.to_string()),
            Key::Lease => {
                (self.shared_store.as_ref().map(|store| humantime::format_duration(store.lease).to_string()))
                    .or(given)
            }
            Key::GcAfter => self.gc_after.map(|age| humantime::format_duration(age).to_string()),
            Key::ApiKey | Key::Token => given.map(|_| SET.to_owned()),
            Key::MaxSteps => Some(self.budget.steps.to_string()),
            Key::Home => path(&self.home),
            Key::Cache => path(&self.cache),
            Key::WorkspaceRoot => path(&self.workspace_root),
            Key::Snapshots => Some(if self.snapshots { "on" } else { "off" }.to_owned()),
            Key::SigningKey => path(&self.signing_key),
            Key::WireLog => self.wire_log.as_deref().and_then(path),
            Key::Log => Some(given.map_or("warn".to_owned(), |level| level.to_lowercase())),
            Key::ContextTokens | Key::MaxTokens | Key::MaxCost | Key::Timeout => given,
            Key::MaxStepsCeiling | Key::MaxTokensCeiling | Key::MaxCostCeiling | Key::TimeoutCeiling => given,
        }
    }
}

fn is_set(value: &serde_json::Value) -> bool {
    !value.is_null() && value.as_array().is_none_or(|items| !items.is_empty())
}

/// A table with only the keys that are set.
fn json(table: &impl Serialize) -> String {
    let mut value = serde_json::to_value(table).unwrap_or_default();
    if let Some(fields) = value.as_object_mut() {
        fields.retain(|_, value| is_set(value));
    }
    value.to_string()
}

/// A driver's table without its arguments and its pod's template, which may hold secrets.
fn driver_json(table: &DriverSettings) -> String {
    let hidden = serde_json::json!(Hidden(String::new()));
    let mut value = serde_json::to_value(table).unwrap_or_default();
    for (key, shown_words) in [("program", 1), ("args", 0)] {
        let words = value[key].as_array_mut().into_iter().flatten();
        words.skip(shown_words).for_each(|word| word.clone_from(&hidden));
    }
    if let Some(template) = value.pointer_mut("/pod/template").filter(|template| !template.is_null()) {
        *template = hidden;
    }
    json(&value)
}
