//! The settings that have a variable: where each value comes from, and which source wins.

use std::{
    fmt::{self, Display},
    path::{Path, PathBuf},
    str::FromStr,
};

use turnhost_contracts::Error;

use super::{invalid, service_links::is_service_link};
use crate::{nearest::nearest, secret::Variables};

const PREFIX: &str = "TURNHOST_";

/// What a host sets inside its sandboxes. A turnhost that is started in one ignores them.
const METADATA: [&str; 4] = ["RUN_ID", "THREAD_ID", "SANDBOX_ID", "LABELS"];
/// What the clients read. A host ignores them, so that one shell can have both.
const FOR_CLIENTS: [&str; 2] = ["URL", "BINARY"];
const CREDENTIAL_METADATA: &str = "CREDENTIAL_";

macro_rules! keys {
    ($($variant:ident = $name:literal,)+) => {
        #[derive(Clone, Copy, Debug, PartialEq, Eq)]
        #[expect(clippy::enum_variant_names, reason = "two of the settings are keys of another kind")]
        pub(super) enum Key { $($variant,)+ }

        impl Key {
            pub(super) const ALL: &[(Self, &str)] = &[$((Self::$variant, $name)),+];
        }
    };
}

keys! {
    Profile = "profile",
    Worker = "worker",
    Isolation = "isolation",
    SandboxLevel = "sandbox_level",
    ShareMachine = "share_machine",
    Driver = "driver",
    Image = "image",
    WorkerDriver = "worker_driver",
    Model = "model",
    BaseUrl = "base_url",
    ApiKey = "api_key",
    ContextTokens = "context_tokens",
    MaxSteps = "max_steps",
    MaxTokens = "max_tokens",
    MaxCost = "max_cost",
    Timeout = "timeout",
    MaxStepsCeiling = "max_steps_ceiling",
    MaxTokensCeiling = "max_tokens_ceiling",
    MaxCostCeiling = "max_cost_ceiling",
    TimeoutCeiling = "timeout_ceiling",
    GatewayProxy = "gateway_proxy",
    Home = "home",
    Cache = "cache",
    WorkspaceRoot = "workspace_root",
    Snapshots = "snapshots",
    Store = "store",
    Lease = "lease",
    GcAfter = "gc_after",
    SigningKey = "signing_key",
    McpFile = "mcp_file",
    McpFileSha256 = "mcp_file_sha256",
    Token = "token",
    WireLog = "wire_log",
    Log = "log",
}

impl Key {
    pub(super) fn name(self) -> &'static str {
        Self::ALL[self as usize].1
    }
}

/// The kind of source that gave a value. The lesser one wins.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Rank {
    Caller,
    Variable,
    File,
    /// A profile, and how many others extend it on the way to the chosen one.
    Profile(usize),
}

/// A setting's text, as one source gives it.
pub(super) struct SourcedValue {
    pub(super) text: String,
    pub(super) rank: Rank,
    /// For a person: the variable's name, the file's line, and so on.
    pub(super) source: String,
}

impl SourcedValue {
    pub(super) fn error(&self, problem: impl Display) -> Error {
        invalid(format!("{}: {problem}", self.source))
    }
}

/// Every value that any source gives.
#[derive(Default)]
pub(super) struct Values(Vec<(Key, SourcedValue)>);

impl Values {
    /// Takes what the caller set, and the variables.
    pub(super) fn new(set: &[(String, String)], variables: &Variables) -> Result<Self, Error> {
        let mut values = Self::default();
        let names = || Key::ALL.iter().map(|(_, name)| *name);
        for (name, text) in set.iter().rev() {
            let Some((key, _)) = Key::ALL.iter().find(|(_, known)| known == name) else {
                return Err(invalid(format!("there is no setting {name:?}; {}", nearest(name, names()))));
            };
            values.add(*key, text, Rank::Caller, format!("--{}", name.replace('_', "-")));
        }
        for variable in variables.names() {
            let Some((name, text)) = variable.strip_prefix(PREFIX).zip(variables.get(variable)) else {
                continue;
            };
            match Key::ALL.iter().find(|(_, known)| known.to_uppercase() == name) {
                Some((key, _)) => values.add(*key, text, Rank::Variable, variable.to_owned()),
                None if METADATA.contains(&name) || name.starts_with(CREDENTIAL_METADATA) => {}
                None if FOR_CLIENTS.contains(&name) => {}
                None if is_service_link(variable, variables) => {}
                None => {
                    let known: Vec<_> =
                        names().map(|name| format!("{PREFIX}{}", name.to_uppercase())).collect();
                    let hint = nearest(variable, known.iter().map(String::as_str));
                    return Err(invalid(format!("{variable} is not a variable of turnhost; {hint}")));
                }
            }
        }
        Ok(values)
    }

    pub(super) fn add(&mut self, key: Key, text: &str, rank: Rank, source: String) {
        if !text.trim().is_empty() {
            self.0.push((key, SourcedValue { text: text.trim().to_owned(), rank, source }));
        }
    }

    pub(super) fn get(&self, key: Key) -> Option<&SourcedValue> {
        self.0
            .iter()
            .filter(|(known, _)| *known == key)
            .map(|(_, value)| value)
            .min_by_key(|value| value.rank)
    }

    pub(super) fn text(&self, key: Key) -> Option<String> {
        self.get(key).map(|value| value.text.clone())
    }

    /// Parses the winning value, which should be `expected`.
    pub(super) fn parse<T>(
        &self,
        key: Key,
        expected: &str,
        parse: impl Fn(&str) -> Option<T>,
    ) -> Result<Option<T>, Error> {
        let parsed = |value: &SourcedValue| {
            parse(&value.text)
                .ok_or_else(|| value.error(format!("{} is {:?}; give {expected}", key.name(), value.text)))
        };
        self.get(key).map(parsed).transpose()
    }

    pub(super) fn count<T: FromStr + PartialOrd + Default>(&self, key: Key) -> Result<Option<T>, Error> {
        self.parse(key, "a whole number above 0", |text| {
            text.parse().ok().filter(|count| *count > T::default())
        })
    }

    /// The one of `choices` that the winning value names, in any letter case.
    pub(super) fn choice<T: Copy + fmt::Display>(&self, key: Key, choices: &[T]) -> Result<Option<T>, Error> {
        let Some(value) = self.get(key) else { return Ok(None) };
        let names: Vec<_> = choices.iter().map(T::to_string).collect();
        match names.iter().position(|name| name.eq_ignore_ascii_case(&value.text)) {
            Some(index) => Ok(Some(choices[index])),
            None => {
                let hint = nearest(&value.text, names.iter().map(String::as_str));
                Err(value.error(format!("there is no {} {:?}; {hint}", key.name(), value.text)))
            }
        }
    }
}

/// Makes the paths in settings absolute.
pub(super) struct PathResolver<'a> {
    /// What `~` stands for.
    pub(super) user: Option<&'a str>,
    /// What the file's paths are relative to. It is never the working folder, which may be a workspace.
    pub(super) home: &'a Path,
}

impl PathResolver<'_> {
    pub(super) fn resolve(&self, path: &Path, rank: Rank) -> PathBuf {
        let path = match (path.strip_prefix("~"), self.user) {
            (Ok(rest), Some(user)) => Path::new(user).join(rest),
            _ if rank >= Rank::File => self.home.join(path),
            _ => path.to_owned(),
        };
        std::path::absolute(&path).unwrap_or(path)
    }

    pub(super) fn path(&self, value: &SourcedValue) -> PathBuf {
        self.resolve(Path::new(&value.text), value.rank)
    }
}
