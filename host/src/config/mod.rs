//! Settings. The caller beats a variable, which beats `config.toml`, which beats the profile.

mod budget;
mod file;
#[cfg(test)]
pub(crate) mod fuzz;
mod lane;
mod layers;
mod listing;
mod profile;
mod service_links;
mod store;
mod values;

use std::{
    collections::BTreeMap,
    path::{Path, PathBuf},
    sync::Arc,
    time::Duration,
};

use turnhost_contracts::{Error, ErrorCode, Isolation, Rule, SandboxLevel, record::Budget};

pub(crate) use self::lane::isolate;
pub use self::listing::Setting;
use self::{
    file::{ConfigFile, Layer},
    layers::{allowances, environment, grants, hosts, plain_variables, rules},
    profile::BuiltInProfile,
    store::SharedStore,
    values::{Key, PathResolver, Rank, Values},
};
use crate::{
    http_client::parse_url,
    launch::{Lane, is_path},
    model::{ModelSettings, ProviderSettings, VendorVariables},
    network::{Credential, CredentialSettings, UpstreamProxy},
    sandbox::{Allowances, DriverChoice, DriverSettings, Drivers, Engine, Environment},
    secret::{Secret, Variables},
    tool::mcp::{McpFile, McpSettings},
    webhook::{WebhookSettings, Webhooks},
};

/// Where settings come from.
#[derive(Default)]
pub(crate) struct Sources {
    /// What the caller set, by key. The last one wins.
    pub(crate) set: Vec<(String, String)>,
    pub(crate) variables: Variables,
    /// Whether to look for the user's folders and for the file in the home folder.
    pub(crate) discover: bool,
    /// Text to use in place of that file.
    pub(crate) file: Option<String>,
}

/// The settings in force. They are checked, and no later source changes them.
pub(crate) struct Settings {
    pub(crate) profile: String,
    pub(crate) base: &'static BuiltInProfile,
    /// A missing manifest is an error only for a run that needs it: other runs must stay reachable.
    pub(crate) lane: Result<Lane, Error>,
    pub(crate) sandbox_level: Option<SandboxLevel>,
    /// Whether local commands get the host's variables, home and files, and their jobs outlive a run.
    pub(crate) shares_machine: bool,
    /// For new sandboxes.
    pub(crate) driver_choice: DriverChoice,
    pub(crate) drivers: Arc<Drivers>,
    /// The driver whose engine runs workers' containers.
    pub(crate) worker_driver: Option<String>,
    pub(crate) model: Option<String>,
    pub(crate) budget: Budget,
    /// The most that a server's caller may ask for. It is never below `budget`.
    pub(crate) budget_ceiling: Budget,
    pub(crate) home: PathBuf,
    pub(crate) cache: PathBuf,
    pub(crate) workspace_root: PathBuf,
    /// Whether snapshots are taken of workspaces.
    pub(crate) snapshots: bool,
    /// Without one, the store is SQLite in the namespace.
    pub(crate) shared_store: Option<SharedStore>,
    /// How long an idle sandbox or a finished thread is kept. If it is unset, nothing is removed automatically.
    pub(crate) gc_after: Option<Duration>,
    pub(crate) signing_key: PathBuf,
    pub(crate) wire_log: Option<PathBuf>,
    /// In falling precedence.
    pub(crate) rules: Vec<Vec<Rule>>,
    /// Each rule of the file, with its line.
    pub(crate) rule_locations: Vec<(String, Rule)>,
    pub(crate) env: Environment,
    pub(crate) allowances: Allowances,
    /// The hosts that every run may reach.
    pub(crate) hosts: Vec<String>,
    pub(crate) gateway_proxy: Option<Arc<UpstreamProxy>>,
    pub(crate) credentials: BTreeMap<String, CredentialSettings>,
    /// The credentials that the profile grants to every run.
    pub(crate) grants: Vec<String>,
    /// With those of `mcp_file`.
    pub(crate) mcp: BTreeMap<String, McpSettings>,
    pub(crate) mcp_file: Option<McpFile>,
    /// Those that only other profiles load, and do not pin. This profile's sandboxes must not write them either.
    pub(crate) other_mcp_files: Vec<McpFile>,
    pub(crate) webhooks: Arc<Webhooks>,
    pub(crate) variables: Variables,
    base_url: Option<String>,
    api_key: Option<Secret>,
    context_tokens: Option<u64>,
    providers: BTreeMap<String, ProviderSettings>,
    models: BTreeMap<String, ProviderSettings>,
    /// Whether the variables are the process's own, and not an embedder's choice.
    is_from_environment: bool,
    values: Values,
}

impl Settings {
    pub(crate) fn load(sources: Sources) -> Result<Self, Error> {
        let Sources { set, variables, discover, file } = sources;
        let mut values = Values::new(&set, &variables)?;
        let user = variables.get("HOME");
        let xdg = |variable, usual: &str| {
            let named = variables.get(variable).map(PathBuf::from).filter(|path| path.is_absolute());
            named
                .or(user.map(|user| Path::new(user).join(usual)))
                .filter(|_| discover)
                .map(|base| base.join("turnhost"))
        };
        let home = values.get(Key::Home).map(|value| PathResolver { user, home: Path::new("") }.path(value));
        let home = home.or_else(|| xdg("XDG_DATA_HOME", ".local/share")).ok_or_else(|| {
            invalid(
                "turnhost needs a home folder for its store; set TURNHOST_HOME, or `home` on the builder"
                    .into(),
            )
        })?;
        let paths = PathResolver { user, home: &home };
        let file = match file {
            Some(text) => ConfigFile::parse(Path::new("the settings"), text.as_bytes())?,
            None if discover => ConfigFile::read(&home.join("config.toml"))?,
            None => ConfigFile::default(),
        };

        let variables = variables.clone().with_plain(plain_variables(&file)?);
        let mut layers = vec![file.tables.layer()];
        add_scalars(&mut values, &file, &layers[0], Rank::File);
        let chain = profile::choose(values.get(Key::Profile), &file)?;
        for (depth, table) in chain.tables.iter().enumerate() {
            layers.push(table.layer());
            add_scalars(&mut values, &file, &table.layer(), Rank::Profile(depth));
        }
        let base = chain.base;
        values.add(Key::Worker, base.lane, Rank::Profile(layers.len()), format!("the profile {}", base.name));

        let lane = lane::choose(&values, values.choice(Key::Isolation, Isolation::ALL)?, &paths);
        let is_manifest = values.get(Key::Worker).is_some_and(|value| is_path(&value.text));
        if !is_manifest && let Err(error) = &lane {
            return Err(error.clone());
        }
        values.choice(Key::Log, &["off", "error", "warn", "info", "debug", "trace"])?;
        values.parse(Key::Model, "PROVIDER/MODEL, such as script/demo", |name| {
            name.contains('/').then_some(())
        })?;
        if let Some(address) = values.get(Key::BaseUrl) {
            parse_url(&address.text).map_err(|problem| address.error(problem))?;
        }
        let path = |key| values.get(key).map(|value| paths.path(value));
        let mut rules = layers.iter().map(|layer| rules(&file, layer)).collect::<Result<Vec<_>, _>>()?;
        rules.push(base.rules());
        rules.retain(|layer| !layer.is_empty());
        let credentials = file.named(&file.tables.credentials, CredentialSettings::check)?;
        let cache = path(Key::Cache).or_else(|| xdg("XDG_CACHE_HOME", ".cache"));
        let cache = cache.unwrap_or_else(|| home.join("cache"));
        let drivers = Drivers {
            tables: file.named(&file.tables.drivers, DriverSettings::check)?,
            variables: variables.clone(),
            cache: cache.clone(),
            needs_container: base.confined && !cfg!(target_os = "linux"),
        };
        if let Some(name) = values.get(Key::WorkerDriver) {
            Engine::check_driver(&drivers, &name.text).map_err(|error| name.error(error))?;
        }
        let gateway_proxy = values.get(Key::GatewayProxy).map(|address| {
            UpstreamProxy::new(&address.text, &variables)
                .map(Arc::new)
                .map_err(|problem| address.error(problem))
        });
        let providers = file.named(&file.tables.providers, ProviderSettings::check)?;
        let pin = values.parse(Key::McpFileSha256, "the 64 hex digits that sha256sum prints", |text| {
            <[u8; 32] as hex::FromHex>::from_hex(text).ok().map(hex::encode)
        })?;
        let mcp_file = path(Key::McpFile).map(|path| McpFile::load(path, pin.as_deref()));
        let mut mcp = mcp_file.as_ref().map(|file| file.servers.clone()).unwrap_or_default();
        mcp.extend(file.named(&file.tables.mcp, McpSettings::check)?);
        let budget = budget::default(&values)?;
        Ok(Self {
            hosts: hosts(&file, &layers)?,
            gateway_proxy: gateway_proxy.transpose()?,
            grants: grants(&file, &chain.tables, &credentials)?,
            credentials,
            mcp,
            mcp_file,
            other_mcp_files: unpinned_mcp_files(&file, &paths, path(Key::McpFile)),
            webhooks: Arc::new(file.named(&file.tables.webhooks, WebhookSettings::check)?),
            profile: chain.name,
            base,
            shares_machine: shares_machine(&values, base)?,
            lane,
            sandbox_level: values.choice(Key::SandboxLevel, &[SandboxLevel::Full, SandboxLevel::Reduced])?,
            model: values.get(Key::Model).map(|model| match model.text.split_once('/') {
                Some((provider, script)) if provider.eq_ignore_ascii_case("script") && script != "demo" => {
                    format!("script/{}", paths.resolve(Path::new(script), model.rank).display())
                }
                _ => model.text.clone(),
            }),
            budget,
            budget_ceiling: budget::ceiling(&values, budget)?,
            cache,
            driver_choice: driver_choice(&values, &drivers)?,
            worker_driver: values.text(Key::WorkerDriver),
            drivers: Arc::new(drivers),
            workspace_root: path(Key::WorkspaceRoot).unwrap_or_else(|| home.join("workspaces")),
            snapshots: values.parse(Key::Snapshots, "on or off", parse_switch)?.unwrap_or(true),
            shared_store: SharedStore::load(&values, &variables)?,
            gc_after: values.parse(Key::GcAfter, "a time such as 12h or 30d", parse_duration)?,
            signing_key: path(Key::SigningKey).unwrap_or_else(|| home.join("signing.key")),
            wire_log: path(Key::WireLog),
            rules,
            rule_locations: (layers.iter().flat_map(|layer| layer.rules))
                .map(|rule| (file.location(rule.span()), rule.get_ref().clone()))
                .collect(),
            env: environment(&file, &layers)?,
            allowances: allowances(&layers, &paths),
            base_url: values.text(Key::BaseUrl),
            api_key: values.get(Key::ApiKey).and_then(|value| match value.rank {
                Rank::Variable => variables.secret(&value.source),
                _ => Some(Secret::new(&value.text)),
            }),
            context_tokens: values.count(Key::ContextTokens)?,
            models: file.named(&file.tables.models, |table, name| table.check_model(name, &providers))?,
            providers,
            is_from_environment: discover,
            variables,
            home,
            values,
        })
    }

    pub(crate) fn for_models(&self) -> ModelSettings<'_> {
        ModelSettings {
            providers: &self.providers,
            models: &self.models,
            vendor_variables: match self.is_from_environment {
                true => VendorVariables::Honoured,
                false => VendorVariables::Ignored,
            },
            base_url: self.base_url.as_deref(),
            api_key: self.api_key.as_ref(),
            context_tokens: self.context_tokens,
            variables: &self.variables,
        }
    }

    /// The built-in lanes, and the one in force if that is another. Those in containers count only once the settings
    /// ask for containers, since most machines have no engine.
    pub(crate) fn lanes(&self) -> Vec<Lane> {
        let mut lanes = Lane::built_in();
        lanes.retain(|lane| self.has_container_lanes() || lane.isolation != Isolation::Container);
        let outside = self.lane.clone().ok().filter(|lane| !lanes.contains(lane));
        lanes.extend(outside);
        lanes
    }

    pub(crate) fn has_container_lanes(&self) -> bool {
        self.worker_driver.is_some()
            || self.lane.as_ref().is_ok_and(|lane| lane.isolation == Isolation::Container)
    }

    /// Fails if `mcp_file` is set, and its servers could not be loaded.
    pub(crate) fn check_mcp_file(&self) -> Result<(), Error> {
        self.mcp_file.as_ref().map_or(Ok(()), McpFile::check)
    }

    /// Whether anything but the profile chooses the lane.
    pub(crate) fn names_a_lane(&self) -> bool {
        let mut chosen = [Key::Worker, Key::Isolation].into_iter().filter_map(|key| self.values.get(key));
        chosen.any(|value| value.rank <= Rank::File)
    }

    /// Whether anything but the profile chooses the worker.
    pub(crate) fn names_a_worker(&self) -> bool {
        self.values.get(Key::Worker).is_some_and(|value| value.rank <= Rank::File)
    }

    /// The folder of this profile's store and sandboxes.
    pub(crate) fn namespace(&self) -> PathBuf {
        self.home.join("profiles").join(&self.profile)
    }

    /// What no tool or worker may read or change.
    pub(crate) fn protected(&self) -> Vec<PathBuf> {
        vec![self.home.clone(), self.cache.clone(), self.signing_key.clone()]
    }

    /// Every secret that the host holds, whether or not a run uses it.
    pub(crate) fn secrets(&self) -> Vec<Secret> {
        let mut secrets = self.secrets_but_drivers();
        secrets.extend(self.drivers.secrets());
        secrets
    }

    pub(crate) fn secrets_but_drivers(&self) -> Vec<Secret> {
        let keys = crate::model::secrets(&self.for_models()).into_iter().map(|(_, secret)| secret);
        let token = self.values.get(Key::Token).map(|value| Secret::new(&value.text));
        let credentials = (self.credentials.iter())
            .filter_map(|(name, declared)| Credential::open(name, declared, &self.variables).ok())
            .flat_map(|credential| credential.secrets().to_vec());
        let servers = self.mcp.values().flat_map(|server| server.secrets(&self.variables));
        let store = self.shared_store.iter().flat_map(|store| store.secrets(&self.values));
        let proxy = self.gateway_proxy.iter().flat_map(|proxy| proxy.secrets().to_vec());
        let webhooks = self.webhooks.values().flat_map(|webhook| webhook.secrets(&self.variables));
        keys.chain(token)
            .chain(store)
            .chain(proxy)
            .chain(credentials)
            .chain(servers)
            .chain(webhooks)
            .collect()
    }
}

fn add_scalars(values: &mut Values, file: &ConfigFile, layer: &Layer<'_>, rank: Rank) {
    for (key, scalar) in &layer.scalars {
        if let Some(scalar) = scalar {
            values.add(*key, &scalar.get_ref().0, rank, file.location(scalar.span()));
        }
    }
}

/// The files that any table names with no digest beside them, apart from `loaded`.
fn unpinned_mcp_files(file: &ConfigFile, paths: &PathResolver<'_>, loaded: Option<PathBuf>) -> Vec<McpFile> {
    let layers = file.tables.profiles.values().map(|table| table.layer()).chain([file.tables.layer()]);
    let unpinned = layers.filter_map(|layer| {
        let mut values = Values::default();
        add_scalars(&mut values, file, &layer, Rank::File);
        let named = values.get(Key::McpFile).filter(|_| values.get(Key::McpFileSha256).is_none());
        named.map(|named| paths.path(named))
    });
    unpinned.filter(|path| Some(path) != loaded.as_ref()).map(|path| McpFile::load(path, None)).collect()
}

/// Where `local` and an image contradict each other, the one from the stronger source wins.
fn driver_choice(values: &Values, drivers: &Drivers) -> Result<DriverChoice, Error> {
    if let Some(name) = values.get(Key::Driver).filter(|name| name.text != crate::sandbox::LOCAL) {
        drivers.settings(&name.text).map_err(|error| name.error(error))?;
    }
    let driver = DriverChoice { driver: values.text(Key::Driver), image: None };
    let image = DriverChoice { driver: None, image: values.text(Key::Image) };
    let rank = |key| values.get(key).map(|value| value.rank);
    Ok(match rank(Key::Driver).cmp(&rank(Key::Image)) {
        std::cmp::Ordering::Less => driver.over(&image),
        std::cmp::Ordering::Greater => image.over(&driver),
        std::cmp::Ordering::Equal => DriverChoice { image: image.image, ..driver },
    })
}

fn parse_switch(text: &str) -> Option<bool> {
    match text.to_lowercase().as_str() {
        "on" | "true" | "1" => Some(true),
        "off" | "false" | "0" => Some(false),
        _ => None,
    }
}

fn shares_machine(values: &Values, base: &BuiltInProfile) -> Result<bool, Error> {
    let is_on = values.parse(Key::ShareMachine, "true or false", parse_switch)? == Some(true);
    match values.get(Key::ShareMachine) {
        Some(value) if is_on && base.confined => Err(value.error(
            "share_machine gives commands the whole machine, and this profile sandboxes them; inside a container or \
             a VM use the profile contained, and elsewhere leave it out",
        )),
        _ => Ok(is_on),
    }
}

/// A time such as `10m`. A bare number is seconds.
fn parse_duration(text: &str) -> Option<Duration> {
    let time = text.parse().map(Duration::from_secs).or_else(|_| humantime::parse_duration(text));
    time.ok().filter(|time| time.as_millis() > 0)
}

fn invalid(message: String) -> Error {
    Error::new(ErrorCode::InvalidSettings, message)
}
