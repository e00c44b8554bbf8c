//! What a caller may ask for: anything that tightens the operator's settings, and nothing that loosens them.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    time::Duration,
};

use turnhost::{DriverInfo, Host, Isolation, LaneInfo, Permission, Rule, Visibility};

use super::problem::Problem;
use crate::setting::setting;

/// Options that only the command line takes. A request that has one gets a 403, not an "unknown field" error.
pub const OPERATOR_ONLY_FIELDS: &[&str] =
    &["allow", "allow_host", "allow_hosts", "always", "api_key", "base_url", "isolation", "profile", "rules"];

const DEMO: &str = "script/demo";

/// Limits on a whole run.
#[derive(Clone, Copy)]
pub struct Budget {
    pub steps: Option<u32>,
    pub tokens: Option<u64>,
    pub cost: Option<f64>,
    pub time: Option<Duration>,
}

/// The operator's settings, as bounds on requests. Each method passes a requested value or refuses it with a 403.
pub struct RequestLimits {
    budget: Budget,
    model: Option<String>,
    /// The operator's lane comes first, so that a worker named alone means that one.
    lanes: Vec<LaneInfo>,
    /// Those that the settings select or have a table for, each with its image. The selected one comes first.
    drivers: Vec<DriverInfo>,
    credentials: Vec<String>,
    workspace_root: PathBuf,
    /// Whether a rule asks about or denies `shell`.
    restricts_shell: bool,
    /// Whether a rule on `shell` matches the text of commands.
    has_shell_patterns: bool,
}

impl RequestLimits {
    pub fn of(host: &Host) -> Self {
        let values = |name| {
            host.settings()
                .into_iter()
                .filter(move |setting| setting.name == name)
                .filter_map(|setting| setting.value)
        };
        let ceiling = |name: &str| setting(host, &format!("{name}_ceiling")).or_else(|| setting(host, name));
        let budget = Budget {
            steps: ceiling("max_steps").and_then(|text| text.parse().ok()),
            tokens: ceiling("max_tokens").and_then(|text| text.parse().ok()),
            cost: ceiling("max_cost").and_then(|text| text.parse().ok()),
            time: ceiling("timeout").and_then(|text| crate::parse::duration(&text)),
        };
        // A rule that cannot be parsed counts as a match, which is the safe side.
        let any_shell_rule = |test: fn(&Rule) -> bool| {
            let matches = |rule: Rule| test(&rule) && rule.tool.split('*').all(|part| "shell".contains(part));
            values("rules").any(|rule| serde_json::from_str(&rule).ok().is_none_or(matches))
        };
        let mut drivers = host.drivers();
        drivers.retain(|info| info.selected || setting(host, &format!("drivers.{}", info.driver)).is_some());
        drivers.sort_by_key(|info| !info.selected);
        Self {
            drivers,
            budget,
            model: setting(host, "model"),
            lanes: allowed_lanes(host.lanes()),
            credentials: values("credentials").collect(),
            workspace_root: setting(host, "workspace_root").unwrap_or_default().into(),
            restricts_shell: any_shell_rule(|rule| rule.action != Permission::Allow),
            has_shell_patterns: any_shell_rule(|rule| rule.pattern.is_some()),
        }
    }

    pub fn budget(&self, asked: Budget) -> Result<Budget, Problem> {
        fn within<T: PartialOrd + std::fmt::Debug>(
            name: &str,
            asked: Option<T>,
            limit: Option<T>,
        ) -> Result<(), Problem> {
            match asked.zip(limit) {
                Some((asked, limit)) if asked > limit => Err(Problem::forbidden(format!(
                    "`{name}` is above this server's limit of {limit:?}; ask for no more than that, \
                     or have the operator set a higher `{name}_ceiling`"
                ))),
                _ => Ok(()),
            }
        }
        within("max_steps", asked.steps, self.budget.steps)?;
        within("max_tokens", asked.tokens, self.budget.tokens)?;
        within("max_cost", asked.cost, self.budget.cost)?;
        within("timeout", asked.time, self.budget.time)?;
        Ok(asked)
    }

    /// Another provider would send the run's content elsewhere, and a script would read a file on the host.
    pub fn model(&self, name: &str) -> Result<String, Problem> {
        let provider = |name: &str| name.split('/').next().unwrap_or_default().to_lowercase();
        let name = name.trim();
        if name == DEMO || Some(name) == self.model.as_deref() {
            return Ok(name.to_owned());
        }
        let problem = match self.model.as_deref().map(provider) {
            _ if provider(name) == "script" => format!("a request can name no script but {DEMO}"),
            Some(own) if own != provider(name) => format!("this server uses only the provider {own}"),
            _ if self.budget.cost.is_some() => "this server limits cost at its own model's prices".to_owned(),
            _ => return Ok(name.to_owned()),
        };
        Err(Problem::forbidden(format!("{problem}; leave `model` out, or name another")))
    }

    pub fn lane(&self, name: &str) -> Result<String, Problem> {
        let is_named = |text: &str| text.eq_ignore_ascii_case(name.trim());
        let found = self.lanes.iter().find(|lane| is_named(&lane.lane) || is_named(&lane.worker));
        found.map(|lane| lane.lane.clone()).ok_or_else(|| {
            let choices: Vec<_> = self.lanes.iter().map(|lane| lane.lane.as_str()).collect();
            Problem::forbidden(format!("leave `worker` out, or name one of {}", choices.join(", ")))
        })
    }

    /// The listed driver, with its image, that a request means. `None` if it names neither.
    pub fn driver(&self, driver: Option<&str>, image: Option<&str>) -> Result<Option<&DriverInfo>, Problem> {
        if driver.is_none() && image.is_none() {
            return Ok(None);
        }
        let is_meant = |info: &&DriverInfo| {
            driver.is_none_or(|name| name == info.driver)
                && (image.is_none() || image == info.image.as_deref())
        };
        self.drivers.iter().find(is_meant).map(Some).ok_or_else(|| {
            let describe = |info: &DriverInfo| match &info.image {
                Some(image) => format!("{} with {image}", info.driver),
                None => info.driver.clone(),
            };
            let choices: Vec<_> = self.drivers.iter().map(describe).collect();
            Problem::forbidden(format!(
                "leave `driver` and `image` out, or name one of {}",
                choices.join(", ")
            ))
        })
    }

    pub fn credential(&self, name: String) -> Result<String, Problem> {
        if self.credentials.contains(&name) {
            return Ok(name);
        }
        Err(Problem::forbidden(format!(
            "this server's profile grants no credential {name:.64?}; its operator can grant one in config.toml"
        )))
    }

    /// Only a folder directly in the root is allowed: a run could swap a deeper one for a link after this check.
    /// Every other path gets the same error, so that nobody learns what exists on the host.
    pub fn workspace(&self, path: &Path) -> Result<PathBuf, Problem> {
        let inside = self.workspace_root.canonicalize().ok().and_then(|root| {
            let folder = root.join(path).canonicalize().ok()?;
            (folder.parent() == Some(&root)).then_some(folder)
        });
        inside.ok_or_else(|| {
            Problem::forbidden(
                "`workspace` must name a folder directly in the server's workspace root; or leave it out",
            )
        })
    }

    /// Variables such as `BASH_ENV` and `PATH` decide what a command's text means, and no list of them is complete.
    pub fn variables(&self, env: &BTreeMap<String, String>) -> Result<(), Problem> {
        if self.has_shell_patterns && !env.is_empty() {
            return Err(Problem::forbidden(
                "this server has rules about commands, which a variable could bypass; leave `env` out",
            ));
        }
        Ok(())
    }

    /// A command that is run directly is no tool call, so no rule would see it.
    pub fn command(&self) -> Result<(), Problem> {
        if self.restricts_shell {
            return Err(Problem::forbidden(
                "this server has rules about `shell`, which a direct command would bypass; start a run instead",
            ));
        }
        Ok(())
    }
}

/// The operator's lane, and those that are isolated, installed, and see no more than it does.
fn allowed_lanes(mut lanes: Vec<LaneInfo>) -> Vec<LaneInfo> {
    let may_read = lanes.iter().any(|lane| lane.selected && lane.visibility == Visibility::Resolved);
    lanes.retain(|lane| {
        let sees_no_more = may_read || lane.visibility == Visibility::Blind;
        lane.selected || lane.isolation != Isolation::None && lane.installed && sees_no_more
    });
    lanes.sort_by_key(|lane| !lane.selected);
    lanes
}
