//! `task.toml`.

use std::{collections::BTreeMap, net::Ipv6Addr, path::PathBuf};

use serde::{Deserialize, Serialize};
use toml::{Table, Value};
use turnhost::Error;

use super::healthcheck::Healthcheck;
use crate::bench::invalid;

/// Keys that change what a task means, with what each stands for.
const UNSUPPORTED: [(&str, &str); 9] = [
    ("steps", "several steps"),
    ("verifier.environment", "a container of the verifier's own"),
    ("verifier.environment_mode", "a container of the verifier's own"),
    ("verifier.collect", "commands that collect artifacts"),
    ("environment.os", "another system than Linux"),
    ("environment.gpus", "GPUs"),
    ("environment.tpu", "TPUs"),
    ("environment.mcp_servers", "MCP servers"),
    ("environment.skills_dir", "a folder of skills"),
];

/// Keys that Harbor knows, and that make no difference here.
const IGNORED: [&str; 11] = [
    "schema_version",
    "version",
    "source",
    "artifacts",
    "multi_step_reward_strategy",
    "environment.cpus",
    "environment.memory",
    "environment.memory_mb",
    "environment.storage",
    "environment.storage_mb",
    "environment.gpu_types",
];

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Config {
    pub(super) task: Table,
    pub(super) metadata: Table,
    pub(super) agent: Section,
    pub(super) verifier: Section,
    pub(super) solution: Section,
    pub(super) environment: Environment,
    #[serde(flatten)]
    other: Table,
}

/// `[agent]`, `[verifier]` or `[solution]`.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Section {
    pub(super) timeout_sec: Option<f64>,
    pub(super) user: Option<User>,
    pub(super) env: Variables,
    network_mode: Option<NetworkMode>,
    allowed_hosts: Vec<String>,
    #[serde(flatten)]
    other: Table,
}

#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Environment {
    pub(super) docker_image: Option<String>,
    pub(super) build_timeout_sec: Option<f64>,
    pub(super) workdir: Option<PathBuf>,
    pub(super) env: Variables,
    pub(super) healthcheck: Option<Healthcheck>,
    network_mode: Option<NetworkMode>,
    allowed_hosts: Vec<String>,
    /// What older tasks have in place of `network_mode`.
    allow_internet: Option<bool>,
    #[serde(flatten)]
    other: Table,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "kebab-case")]
enum NetworkMode {
    NoNetwork,
    Public,
    Allowlist,
}

#[derive(Deserialize)]
#[serde(untagged, expecting = "a user's name or number")]
pub(super) enum User {
    Name(String),
    Number(u32),
}

impl From<User> for String {
    fn from(user: User) -> Self {
        match user {
            User::Name(name) => name,
            User::Number(number) => number.to_string(),
        }
    }
}

impl Config {
    pub(super) fn parse(text: &str) -> Result<Self, String> {
        toml::from_str(text).map_err(|error| {
            let before = error.span().map_or(0, |span| span.start);
            let line = 1 + text.bytes().take(before).filter(|&byte| byte == b'\n').count();
            format!("line {line}: {}", error.message())
        })
    }

    /// Refuses what is not supported, and gives a warning for each key that Harbor does not know either.
    pub(super) fn check(&self) -> Result<Vec<String>, String> {
        let tables = [
            ("", &self.other),
            ("agent.", &self.agent.other),
            ("verifier.", &self.verifier.other),
            ("solution.", &self.solution.other),
            ("environment.", &self.environment.other),
        ];
        let mut warnings = Vec::new();
        for (prefix, table) in tables {
            for (key, value) in table {
                let key = format!("{prefix}{key}");
                match UNSUPPORTED.iter().find(|(name, _)| *name == key) {
                    Some(_) if is_default(value) => {}
                    Some((_, what)) => {
                        return Err(format!("it needs {what} ({key}), which is not supported"));
                    }
                    None if IGNORED.contains(&key.as_str()) => {}
                    None => warnings.push(format!("the key {key:.80?} is not known, and is ignored")),
                }
            }
        }
        let listed =
            [&self.environment.allowed_hosts, &self.agent.allowed_hosts, &self.verifier.allowed_hosts];
        warnings.extend(listed.into_iter().flatten().filter(|name| is_address(name.trim())).map(|name| {
            format!("the allowed host {name:.80?} is ignored, since only your own `allow_hosts` can allow an address")
        }));
        Ok(warnings)
    }

    /// The hosts to allow to the entry point and the health check, to the agent, and to the verifier.
    pub(super) fn hosts(&self) -> Result<[Vec<String>; 3], String> {
        let Environment { network_mode, allowed_hosts, allow_internet, .. } = &self.environment;
        let older = if *allow_internet == Some(false) { NetworkMode::NoNetwork } else { NetworkMode::Public };
        let baseline = hosts(network_mode.unwrap_or(older), allowed_hosts)?;
        let of = |phase: &Section| match phase.network_mode {
            None if phase.allowed_hosts.is_empty() => Ok(baseline.clone()),
            mode => hosts(mode.unwrap_or(NetworkMode::Public), &phase.allowed_hosts),
        };
        Ok([baseline.clone(), of(&self.agent)?, of(&self.verifier)?])
    }
}

/// Whether an unsupported key has its default value, which Harbor's own tools write out.
fn is_default(value: &Value) -> bool {
    match value {
        Value::Integer(count) => *count == 0,
        Value::Array(items) => items.is_empty(),
        Value::String(text) => text.eq_ignore_ascii_case("linux") || text == "shared",
        _ => false,
    }
}

/// Harbor's hosts have no port, so each gets those of HTTPS and HTTP.
fn hosts(mode: NetworkMode, listed: &[String]) -> Result<Vec<String>, String> {
    let names = match mode {
        NetworkMode::Allowlist => listed.to_vec(),
        _ if !listed.is_empty() => return Err("allowed_hosts needs network_mode = \"allowlist\"".into()),
        NetworkMode::NoNetwork => Vec::new(),
        NetworkMode::Public => vec!["*.*".to_owned()],
    };
    let mut patterns = Vec::new();
    for name in names.iter().map(|name| name.trim()) {
        if name.contains('/') {
            return Err(format!("it needs a range of addresses ({name:.80}), which is not supported"));
        }
        if is_address(name) {
            continue;
        }
        if name.contains(':') {
            return Err(format!("the allowed host {name:.80?} has a port; give its name alone"));
        }
        patterns.extend([format!("{name}:80"), name.to_owned()]);
    }
    Ok(patterns)
}

/// Whether `name` is an IP address or `localhost`. Allowing one would let a stranger's task into the host's own network.
fn is_address(name: &str) -> bool {
    match url::Host::parse(name) {
        Ok(url::Host::Domain(domain)) => domain.trim_end_matches('.').rsplit('.').next() == Some("localhost"),
        Ok(_) => true,
        Err(_) => name.parse::<Ipv6Addr>().is_ok(),
    }
}

/// Each value is text, `${NAME}` or `${NAME:-DEFAULT}`.
#[derive(Default, Deserialize, Serialize)]
pub(super) struct Variables(BTreeMap<String, String>);

impl Variables {
    /// A task may be a stranger's, so it gets only those of the user's variables that are `passed`.
    pub(super) fn resolve(&self, passed: &BTreeMap<String, String>) -> Result<Vec<(String, String)>, Error> {
        let resolve = |(name, value): (&String, &String)| {
            let Some(template) = value.strip_prefix("${").and_then(|rest| rest.strip_suffix('}')) else {
                return Ok((name.clone(), value.clone()));
            };
            let (source, default) = template.split_once(":-").map_or((template, None), |(a, b)| (a, Some(b)));
            if source.is_empty() || source.contains(['}', ':']) {
                return Ok((name.clone(), value.clone()));
            }
            let value = passed.get(source).map(String::as_str).or(default).ok_or_else(|| {
                invalid(format!("the task wants your variable {source}; to give it, add --pass-env {source}"))
            })?;
            Ok((name.clone(), value.to_owned()))
        };
        self.0.iter().map(resolve).collect()
    }
}
