//! What a benchmark holds fixed, and whether two benchmarks held the same things fixed.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use turnhost::Host;

use super::{
    lanes::{self, LaneVersion},
    suite::Suite,
};

/// The prefixes of the settings that affect a score.
const SCORE_SETTINGS: [&str; 13] = [
    "profile",
    "sandbox",
    "context_tokens",
    "max_",
    "rules",
    "env.",
    "providers.",
    "models.",
    "image",
    "allow_hosts",
    "credentials",
    "mcp.",
    "base_url",
];

#[derive(Clone, Deserialize, Serialize)]
pub struct BenchSetup {
    pub model: String,
    /// Whether the model plays back a script.
    pub scripted: bool,
    pub judge: Option<String>,
    pub judge_scripted: bool,
    pub suite: SuiteInfo,
    pub versions: Versions,
    pub settings: BTreeMap<String, String>,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct SuiteInfo {
    pub name: String,
    pub digest: String,
    pub tasks: Vec<TaskInfo>,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct TaskInfo {
    pub id: String,
    pub name: Option<String>,
    pub category: Option<String>,
    /// A broken task has none.
    pub digest: Option<String>,
}

#[derive(Clone, Deserialize, Serialize)]
pub struct Versions {
    pub turnhost: String,
    /// The graders' interpreter, if any task has needed it.
    pub python: Option<String>,
    /// In the order that they were given.
    pub lanes: Vec<LaneVersion>,
}

impl BenchSetup {
    /// A lane's name for people.
    pub fn label(&self, lane: &str) -> String {
        lanes::label(lane, &self.versions.lanes)
    }

    /// The caveat to show with these results, if a model is scripted.
    pub fn notice(&self) -> Option<String> {
        let who = if self.scripted { "model" } else { self.judge_scripted.then_some("judge")? };
        Some(format!(
            "The {who} is scripted, so this measures no quality. It shows only that the harness works."
        ))
    }

    /// How the model and the judge differ from those of `other`.
    pub(super) fn model_differences(&self, other: &Self) -> Vec<String> {
        let judges = [self, other].map(|setup| setup.judge.as_deref().unwrap_or("none"));
        [difference("the model", &self.model, &other.model), difference("the judge", judges[0], judges[1])]
            .into_iter()
            .flatten()
            .collect()
    }

    /// How the versions of turnhost, and of the lanes that both have, differ from those of `other`.
    pub(super) fn version_differences(&self, other: &Self) -> Vec<String> {
        let lanes = self.versions.lanes.iter().filter_map(|ours| {
            let theirs = other.versions.lanes.iter().find(|theirs| theirs.lane == ours.lane)?;
            let differs = |what, of: fn(&LaneVersion) -> &Option<String>| {
                difference(&format!("the {what} of {}", ours.lane), of(ours).as_ref()?, of(theirs).as_ref()?)
            };
            differs("version", |lane| &lane.version).or_else(|| differs("code", |lane| &lane.digest))
        });
        let own = difference("the version of turnhost", &self.versions.turnhost, &other.versions.turnhost);
        own.into_iter().chain(lanes).collect()
    }

    pub(super) fn setting_differences(&self, other: &Self) -> Vec<String> {
        let names = self
            .settings
            .keys()
            .chain(other.settings.keys().filter(|name| !self.settings.contains_key(*name)));
        let differs = |name: &String| {
            let [ours, theirs] =
                [self, other].map(|setup| setup.settings.get(name).map_or("not set", String::as_str));
            difference(&format!("the setting {name}"), ours, theirs)
        };
        names.filter_map(differs).collect()
    }
}

pub(super) fn difference(what: &str, first: &str, second: &str) -> Option<String> {
    (first != second).then(|| format!("{what} differs: {first}, then {second}"))
}

impl SuiteInfo {
    pub(super) fn of(suite: &Suite) -> Self {
        let tasks = suite.entries.iter().map(|entry| TaskInfo {
            id: entry.id().to_owned(),
            name: entry.task.as_ref().ok().map(|task| task.name.clone()),
            category: entry.task.as_ref().ok().map(|task| task.category.clone()),
            digest: entry.digest(),
        });
        Self { name: suite.name.clone(), digest: suite.digest(), tasks: tasks.collect() }
    }
}

/// The settings in force that affect a score. The host hides their secrets.
pub(super) fn settings(host: &Host) -> BTreeMap<String, String> {
    let mut kept = BTreeMap::<String, String>::new();
    // As a prefix, `driver` would also match the tables of drivers that are not in use.
    let relevant = host.settings().into_iter().filter(|setting| {
        setting.name == "driver" || SCORE_SETTINGS.iter().any(|prefix| setting.name.starts_with(prefix))
    });
    for (name, value) in relevant.filter_map(|setting| Some((setting.name, setting.value?))) {
        kept.entry(name).and_modify(|all| all.extend([", ", &value])).or_insert(value);
    }
    kept
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_drivers_name_the_image_and_the_models_tables_are_recorded() {
        let home = tempfile::tempdir().unwrap();
        let config = "driver = 'box'
                      image = 'debian:12'
                      [drivers.box]
                      kind = 'container'
                      [models.'openai/mine']
                      temperature = 0.5";
        let kept = settings(&Host::builder().set("home", home.path()).config(config).build().unwrap());
        assert_eq!(kept["driver"], "box");
        assert_eq!(kept["image"], "debian:12");
        assert!(kept[r#"models."openai/mine""#].contains(r#""temperature":0.5"#));
        assert!(!kept.contains_key("drivers.box"));
    }
}
