//! What an operator says about an MCP server.

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    time::Duration,
};

use reqwest::header::HeaderMap;
use serde::{Deserialize, Serialize};
use turnhost_contracts::{Error, ErrorCode};

use super::expand::{Expander, OPENING};
use crate::{
    http_client::{self, Address, Hidden, Timeout},
    secret::{Secret, Variables, is_variable, names_a_secret},
    server_name,
};

/// Stands for the run's workspace in `args`, `env` and `cwd`.
pub(super) const WORKSPACE: &str = "{workspace}";

const TIMEOUT_DEFAULT: Duration = Duration::from_secs(120);

/// What programs need to find their user, the desktop and the certificates that this machine trusts. Every server
/// gets them, and none holds a secret.
pub(super) fn basic_variables<'a>() -> impl Iterator<Item = &'a str> {
    "HOME LOGNAME USER SHELL TMPDIR LANG LC_ALL TZ XDG_CACHE_HOME XDG_CONFIG_HOME XDG_DATA_HOME XDG_RUNTIME_DIR DISPLAY \
     WAYLAND_DISPLAY SSL_CERT_FILE SSL_CERT_DIR NODE_EXTRA_CA_CERTS NODE_USE_SYSTEM_CA REQUESTS_CA_BUNDLE CURL_CA_BUNDLE \
     GIT_SSL_CAINFO PIP_CERT UV_NATIVE_TLS NODE_USE_ENV_PROXY NO_PROXY no_proxy"
        .split(' ')
}

/// Every server gets these too. Their URLs may have a password.
pub(super) fn proxy_variables<'a>() -> impl Iterator<Item = &'a str> {
    ["HTTP_PROXY", "HTTPS_PROXY", "ALL_PROXY", "http_proxy", "https_proxy", "all_proxy"].into_iter()
}

/// Which HTTP transport is tried first.
#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum HttpTransport {
    #[serde(alias = "streamable-http")]
    Http,
    Sse,
}

/// An `[mcp.NAME]` table.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct McpSettings {
    pub(super) command: Option<String>,
    pub(super) args: Vec<Hidden>,
    pub(super) env: BTreeMap<String, Hidden>,
    pub(super) env_from: Vec<String>,
    pub(super) cwd: Option<String>,
    pub(super) url: Option<Address>,
    pub(super) transport: Option<HttpTransport>,
    headers: BTreeMap<String, Hidden>,
    /// The variable that holds each of these headers.
    headers_from: BTreeMap<String, String>,
    bearer_from: Option<String>,
    timeout: Option<Timeout>,
    start_timeout: Option<Timeout>,
    /// The `.mcp.json` that it comes from.
    #[serde(skip_deserializing)]
    file: Option<PathBuf>,
}

impl McpSettings {
    /// Whether it names a path beneath the run's workspace.
    pub(crate) fn reaches_into_workspace(&self) -> bool {
        let mut texts = self.args.iter().chain(self.env.values()).map(|value| &value.0).chain(&self.cwd);
        texts.any(|text| text.contains(&format!("{WORKSPACE}/")))
    }

    pub(crate) fn from_table(name: &str, table: serde_json::Value) -> Result<Self, Error> {
        let settings = Self::deserialize(table).map_err(|error| invalid(name, &error.to_string()))?;
        settings.check(name).map(|()| settings)
    }

    /// `table` is an entry of the `.mcp.json` at `path`, with the keys of an `[mcp.NAME]` table.
    pub(super) fn from_file(
        name: &str,
        table: serde_json::Map<String, serde_json::Value>,
        path: &Path,
    ) -> Result<Self, String> {
        // The parser's own message quotes the value, which may be a secret.
        let parsed = Self::deserialize(serde_json::Value::Object(table)).map_err(|_| {
            "command, url and cwd must be texts, args a list of texts, env and headers objects of texts, and timeout up to a week"
        })?;
        parsed.problem(name).map(|()| Self { file: Some(path.to_owned()), ..parsed })
    }

    /// Checks everything but the variables' values.
    pub(crate) fn check(&self, name: &str) -> Result<(), Error> {
        self.problem(name).map_err(|problem| invalid(name, &problem))
    }

    /// Where the operator has declared the server `name`.
    pub(super) fn location(&self, name: &str) -> String {
        self.file.as_ref().map_or(format!("[mcp.{name}]"), |path| format!("{name:?} of {}", path.display()))
    }

    /// What may explain why a server that works for other clients does not start here.
    pub(super) fn folder_hint(&self) -> &'static str {
        match self.file.is_some() && self.command.is_some() && self.cwd.is_none() {
            true => " It starts in /, so begin a path in the project with ./, or set \"cwd\": \".\".",
            false => "",
        }
    }

    pub(super) fn has_headers(&self) -> bool {
        !self.headers.is_empty() || !self.headers_from.is_empty() || self.bearer_from.is_some()
    }

    /// The settings with the host's variables filled in, if all of those are set.
    pub(super) fn resolve(&self, name: &str, variables: &Variables) -> Result<Self, Error> {
        let (expanded, expander) = self.expand(variables);
        let unset = self.host_variables().find(|variable| variables.get(variable).is_none());
        let unset = unset.map(|unset| format!("the variable {unset} is not set; set it"));
        match expander.problem.or_else(|| expanded.problem(name).err()).or(unset) {
            Some(problem) => {
                Err(Error::new(ErrorCode::InvalidSettings, format!("in {}, {problem}", self.location(name))))
            }
            None => Ok(expanded),
        }
    }

    /// Also gives the expander, whose `used` leaves out what is only in `command` and `cwd`, which are no secrets.
    fn expand<'a>(&self, variables: &'a Variables) -> (Self, Expander<'a>) {
        let (mut expanded, mut expander) = (self.clone(), Expander::new(variables));
        expanded.command.iter_mut().chain(&mut expanded.cwd).for_each(|path| expander.text(path));
        expander.used.clear();
        let is_given =
            |name: &str| self.env.contains_key(name) || self.env_from.iter().any(|own| own == name);
        let program = self.command.as_deref().unwrap_or_default().rsplit('/').next().unwrap_or_default();
        let is_shell = ["sh", "bash", "dash", "ash", "ksh", "zsh"].contains(&program);
        let mut is_script = false;
        for Hidden(argument) in &mut expanded.args {
            if is_script {
                expander.script(argument, is_given)
            } else {
                expander.text(argument)
            }
            is_script = is_shell
                && argument.starts_with('-')
                && !argument.starts_with("--")
                && argument.contains('c');
        }
        expanded.env_from.append(&mut expander.for_shell);
        let values = expanded.env.values_mut().chain(expanded.headers.values_mut()).map(|value| &mut value.0);
        values.chain(expanded.url.as_mut().map(|url| &mut url.0)).for_each(|text| expander.text(text));
        (expanded, expander)
    }

    pub(crate) fn secrets(&self, variables: &Variables) -> Vec<Secret> {
        let (expanded, Expander { mut used, .. }) = self.expand(variables);
        used.retain(|name| {
            !basic_variables().chain(proxy_variables()).chain(["PATH", "PWD"]).any(|own| own == name)
        });
        let named = self.host_variables().chain(&used).filter_map(|name| variables.secret(name));
        let is_secret = |name: &String| !variables.plain_names().contains(name);
        let written = expanded
            .env
            .iter()
            .filter(|(name, _)| is_secret(name))
            .chain(&expanded.headers)
            .flat_map(|(name, value)| value.secrets(name));
        let after_scheme = self
            .headers_from
            .values()
            .filter(|name| is_secret(name))
            .filter_map(|name| variables.get(name)?.split_once(' '));
        let proxies =
            proxy_variables().filter(|_| self.command.is_some()).filter_map(|name| variables.get(name));
        let urls = expanded.url.iter().map(|url| url.0.as_str()).chain(proxies);
        named
            .chain(written)
            .chain(after_scheme.map(|(_, token)| Secret::new(token)))
            .chain(urls.filter_map(http_client::password))
            .collect()
    }

    /// The names of the host's variables that the server gets.
    fn host_variables(&self) -> impl Iterator<Item = &String> {
        self.env_from.iter().chain(self.headers_from.values()).chain(&self.bearer_from)
    }

    pub(super) fn call_timeout(&self) -> Duration {
        self.timeout.map_or(TIMEOUT_DEFAULT, |limit| limit.0)
    }

    pub(super) fn start_timeout(&self) -> Duration {
        self.start_timeout.map_or(TIMEOUT_DEFAULT, |limit| limit.0)
    }

    pub(super) fn http_headers(&self, variables: &Variables) -> Result<HeaderMap, String> {
        let value = |name: &str| variables.get(name).unwrap_or_default().trim();
        let mut table = self.headers.clone();
        table.extend(
            self.headers_from.iter().map(|(header, name)| (header.clone(), Hidden(value(name).to_owned()))),
        );
        let bearer = self.bearer_from.as_ref().map(|name| Hidden(format!("Bearer {}", value(name))));
        table.extend(bearer.map(|value| ("authorization".to_owned(), value)));
        http_client::headers(&table)
    }

    fn problem(&self, name: &str) -> Result<(), String> {
        let require = |holds: bool, rule: &str| if holds { Ok(()) } else { Err(rule.to_owned()) };
        // With these rules, SERVER__TOOL can be split in only one way.
        require(
            name.len() <= server_name::BYTES_MAX
                && name.starts_with(|c: char| c.is_ascii_alphabetic())
                && name
                    .split(['_', '-'])
                    .all(|word| !word.is_empty() && word.chars().all(|c| c.is_ascii_alphanumeric())),
            "the name must start with a letter, and be up to 32 letters and digits with a single _ or - between words",
        )?;
        require(
            self.host_variables().all(|name| names_a_secret(name))
                && self.env.keys().all(|name| is_variable(name)),
            "a variable's name may hold only letters, digits and _, and must not be the secret itself",
        )?;
        let for_command =
            !self.args.is_empty() || !self.env.is_empty() || !self.env_from.is_empty() || self.cwd.is_some();
        let for_url = self.has_headers() || self.transport.is_some();
        // Such a text is checked once its variable is filled in.
        let is_open = |text: &str| text.contains(OPENING);
        match (&self.command, &self.url) {
            (Some(command), None) => {
                require(
                    !for_url,
                    "headers, headers_from, bearer_from and transport go with url, not with command",
                )?;
                require(
                    is_open(command)
                        || Path::new(command).is_absolute()
                        || !(command.is_empty() || command.contains(['/', ' '])),
                    "command must be an absolute path or the name of a program on PATH; put its arguments in args",
                )?;
                require(
                    self.cwd.as_ref().is_none_or(|cwd| {
                        is_open(cwd) || Path::new(cwd).is_absolute() || cwd.starts_with(WORKSPACE)
                    }),
                    "cwd must be an absolute path, or start with {workspace}",
                )
            }
            (None, Some(url)) => {
                require(!for_command, "args, env, env_from and cwd go with command, not with url")?;
                if !is_open(&url.0) {
                    http_client::parse_url(&url.0).map_err(|why| format!("url is not a URL: {why}"))?;
                }
                self.http_headers(&Variables::default()).map(drop)
            }
            _ => Err("set either command or url".to_owned()),
        }
    }
}

fn invalid(name: &str, problem: &str) -> Error {
    Error::new(ErrorCode::InvalidSettings, format!("in [mcp.{name}], {problem}"))
}
