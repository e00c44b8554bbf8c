//! `config.toml`: its shape, and errors that name the line.

use std::{
    collections::BTreeMap,
    fmt::Display,
    io,
    ops::Range,
    path::{Path, PathBuf},
};

use serde::{Deserialize, de};
use toml::Spanned;
use turnhost_contracts::{Error, Rule};

use super::{Key, invalid};
use crate::{
    model::ProviderSettings,
    nearest::nearest,
    network::CredentialSettings,
    sandbox::{Allowances, DriverSettings},
    tool::mcp::McpSettings,
    webhook::WebhookSettings,
};

/// Defines a table with the keys that the file and its profiles share, and with some of its own.
///
/// The keys in brackets also have a variable, and are listed with their [`Key`].
macro_rules! table {
    ($name:ident [$($own:tt)*] $fields:tt) => {
        table!(@with $name [
            worker: Worker, isolation: Isolation, sandbox_level: SandboxLevel, model: Model, base_url: BaseUrl,
            context_tokens: ContextTokens, workspace_root: WorkspaceRoot, max_steps: MaxSteps,
            max_tokens: MaxTokens, max_cost: MaxCost, timeout: Timeout, driver: Driver, image: Image,
            max_steps_ceiling: MaxStepsCeiling, max_tokens_ceiling: MaxTokensCeiling,
            max_cost_ceiling: MaxCostCeiling, timeout_ceiling: TimeoutCeiling,
            worker_driver: WorkerDriver, gateway_proxy: GatewayProxy, share_machine: ShareMachine,
            mcp_file: McpFile, mcp_file_sha256: McpFileSha256, snapshots: Snapshots, $($own)*
        ] $fields);
    };
    (@with $name:ident [$($scalar:ident: $key:ident,)*] { $($field:ident: $kind:ty,)* }) => {
        #[derive(Default, Deserialize)]
        #[serde(default, deny_unknown_fields)]
        pub(super) struct $name {
            $($scalar: Option<Spanned<Scalar>>,)*
            rules: Vec<Spanned<Rule>>,
            allow_hosts: Vec<Spanned<String>>,
            // Not numbers, since TOML would turn 3.10 into 3.1.
            env: BTreeMap<String, Spanned<String>>,
            sandbox: Allowances,
            $(pub(super) $field: $kind,)*
        }

        impl $name {
            pub(super) fn layer(&self) -> Layer<'_> {
                let Self { rules, allow_hosts, env, sandbox, .. } = self;
                Layer { scalars: vec![$((Key::$key, &self.$scalar)),*], rules, allow_hosts, env, sandbox }
            }
        }
    };
}

table!(Tables [
    profile: Profile, cache: Cache, store: Store, lease: Lease, gc_after: GcAfter, signing_key: SigningKey,
    wire_log: WireLog, log: Log,
] {
    plain_variables: Vec<Spanned<String>>,
    profiles: BTreeMap<Spanned<String>, ProfileTable>,
    providers: BTreeMap<Spanned<String>, ProviderSettings>,
    models: BTreeMap<Spanned<String>, ProviderSettings>,
    credentials: BTreeMap<Spanned<String>, CredentialSettings>,
    drivers: BTreeMap<Spanned<String>, DriverSettings>,
    mcp: BTreeMap<Spanned<String>, McpSettings>,
    webhooks: BTreeMap<Spanned<String>, WebhookSettings>,
});

table!(ProfileTable [] {
    extends: Option<Spanned<String>>,
    credentials: Vec<Spanned<String>>,
});

/// What the top of the file, or one profile, sets.
pub(super) struct Layer<'a> {
    pub(super) scalars: Vec<(Key, &'a Option<Spanned<Scalar>>)>,
    pub(super) rules: &'a [Spanned<Rule>],
    pub(super) allow_hosts: &'a [Spanned<String>],
    pub(super) env: &'a BTreeMap<String, Spanned<String>>,
    pub(super) sandbox: &'a Allowances,
}

/// A string, a number or a boolean, kept as text so that it is parsed exactly like the variable of the same name.
pub(super) struct Scalar(pub(super) String);

impl<'de> Deserialize<'de> for Scalar {
    fn deserialize<D: de::Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        match toml::Value::deserialize(deserializer)? {
            toml::Value::String(text) => Ok(Self(text)),
            toml::Value::Integer(number) => Ok(Self(number.to_string())),
            toml::Value::Float(number) => Ok(Self(number.to_string())),
            toml::Value::Boolean(is_on) => Ok(Self(is_on.to_string())),
            other => {
                Err(de::Error::custom(format!("expected a string or a number, found a {}", other.type_str())))
            }
        }
    }
}

/// The settings file.
#[derive(Default)]
pub(super) struct ConfigFile {
    name: PathBuf,
    text: String,
    pub(super) tables: Tables,
}

impl ConfigFile {
    /// Reads the file at `path`. There need not be one.
    pub(super) fn read(path: &Path) -> Result<Self, Error> {
        match std::fs::read(path) {
            Ok(bytes) => Self::parse(path, &bytes),
            Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(Self::default()),
            Err(error) => Err(invalid(format!("cannot read {}: {error}", path.display()))),
        }
    }

    pub(super) fn parse(name: &Path, bytes: &[u8]) -> Result<Self, Error> {
        let (text, is_valid) = crate::text::decode(bytes);
        if !is_valid || text.contains('\0') {
            let name = name.display();
            return Err(invalid(format!("cannot read {name}: its encoding is unknown; save it as UTF-8")));
        }
        let mut file = Self { name: name.to_owned(), text: text.into_owned(), tables: Tables::default() };
        // The parser's own rendering quotes the line, which may hold a secret.
        let explained = |error: toml::de::Error| {
            let span = error.span().unwrap_or_default();
            file.error(span.clone(), explain(error.message(), file.text.get(span).unwrap_or_default()))
        };
        file.tables = toml::from_str(&file.text).map_err(explained)?;
        Ok(file)
    }

    /// Such as `config.toml, line 3`.
    pub(super) fn location(&self, span: Range<usize>) -> String {
        let line = 1 + self.text.bytes().take(span.start).filter(|byte| *byte == b'\n').count();
        format!("{}, line {line}", self.name.display())
    }

    /// The tables of one kind by name, each of which passes `check`.
    pub(super) fn named<T: Clone>(
        &self,
        tables: &BTreeMap<Spanned<String>, T>,
        check: impl Fn(&T, &str) -> Result<(), Error>,
    ) -> Result<BTreeMap<String, T>, Error> {
        let checked = tables.iter().map(|(name, table)| {
            check(table, name.get_ref()).map_err(|error| self.error(name.span(), error))?;
            Ok((name.get_ref().clone(), table.clone()))
        });
        checked.collect()
    }

    pub(super) fn error(&self, span: Range<usize>, problem: impl Display) -> Error {
        invalid(format!("{}: {problem}", self.location(span)))
    }
}

/// Adds a remedy to the parser's `message` about the text `culprit`. It quotes keys, and never a value.
fn explain(message: &str, culprit: &str) -> String {
    let mut names = message.split('`').skip(1).step_by(2);
    let name = names.next();
    let start: Vec<_> = message.split(' ').take(2).collect();
    let is_at_top = names.clone().any(|key| key == "worker");
    match (start.as_slice(), name) {
        (["unknown", "field"], Some("api_key")) => {
            "api_key cannot be set in this file; set the variable TURNHOST_API_KEY, or name a provider's variable with api_key_env".into()
        }
        (["unknown", "field"], Some(name @ ("token" | "home"))) if is_at_top => {
            format!("{name} cannot be set in this file; set the variable TURNHOST_{}", name.to_uppercase())
        }
        (["unknown", "field"], Some(name @ ("allow_hosts" | "rules" | "model" | "worker" | "profile" | "plain_variables" | "mcp_file" | "mcp_file_sha256"))) => {
            format!("unknown key {name:?} in this table; move it to the top of the file, before any [table]")
        }
        (["unknown", "field"], Some(name)) => format!("unknown key {name:?}; {}", nearest(name, names)),
        (["unknown", "variant"], Some(name)) => format!("unknown value {name:?}; {}", nearest(name, names)),
        (["duplicate", "key"], _) => format!("{culprit:?} is set twice in its table; remove one"),
        (["invalid", "type:"], _) => match message.trim().rsplit(", ").next().unwrap_or_default() {
            "expected a string" => "expected a string; put the value in quotes".into(),
            "expected a sequence" => "expected a list; put the value in brackets".into(),
            "expected a map" => "expected a table; see docs/settings.md".into(),
            expected => expected.into(),
        },
        _ => message.trim().replace('\n', "; "),
    }
}
