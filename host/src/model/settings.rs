//! What an operator can say about providers and models.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use turnhost_contracts::Error;

use super::{
    Prices, invalid,
    presets::{Api, PRESETS},
};
use crate::{
    http_client::{self, Address, Hidden, Timeout},
    nearest::nearest,
    secret::{Secret, Variables, names_a_secret},
};

pub(super) const KEY_VARIABLE: &str = "TURNHOST_API_KEY";

/// The settings that are needed to open a model.
pub(crate) struct ModelSettings<'a> {
    pub(crate) providers: &'a BTreeMap<String, ProviderSettings>,
    /// By `PROVIDER/MODEL`.
    pub(crate) models: &'a BTreeMap<String, ProviderSettings>,
    /// Replaces the provider's address.
    pub(crate) base_url: Option<&'a str>,
    /// The only key that goes to a replaced address.
    pub(crate) api_key: Option<&'a Secret>,
    pub(crate) context_tokens: Option<u64>,
    pub(crate) variables: &'a Variables,
    pub(crate) vendor_variables: VendorVariables<'a>,
}

/// Which of the variables that redirect a vendor's own clients count, such as `ANTHROPIC_BASE_URL`.
#[derive(Clone, Copy)]
pub(crate) enum VendorVariables<'a> {
    Ignored,
    Honoured,
    /// Those that a run began with.
    Only(&'a [String]),
}

/// A `[providers.NAME]` table, which changes a preset or defines a provider, or a `[models."PROVIDER/MODEL"]` one.
#[derive(Clone, Debug, Default, Deserialize, Serialize)]
#[serde(deny_unknown_fields, default)]
pub(crate) struct ProviderSettings {
    pub(super) api: Option<Api>,
    pub(super) base_url: Option<Address>,
    pub(super) api_key_env: Option<String>,
    pub(super) api_key_header: Option<String>,
    pub(super) headers: BTreeMap<String, Hidden>,
    pub(super) catalogue: Option<bool>,
    pub(super) context_tokens: Option<u64>,
    pub(super) prices: Option<Prices>,
    pub(super) max_output_tokens: Option<u64>,
    pub(super) temperature: Option<f64>,
    pub(super) reasoning_effort: Option<String>,
    pub(super) images: Option<bool>,
    pub(super) max_image_side: Option<u32>,
    pub(super) first_token_timeout: Option<Timeout>,
    pub(super) progress_timeout: Option<Timeout>,
}

impl ModelSettings<'_> {
    pub(super) fn provider_names(&self) -> impl Iterator<Item = &str> {
        provider_names(self.providers)
    }

    /// The provider of this name, in its own spelling.
    pub(super) fn provider(&self, name: &str) -> Option<&str> {
        self.provider_names().find(|known| known.eq_ignore_ascii_case(name))
    }
}

pub(super) fn provider_names(configured: &BTreeMap<String, ProviderSettings>) -> impl Iterator<Item = &str> {
    let presets = PRESETS.iter().map(|preset| preset.name).filter(|name| !configured.contains_key(*name));
    configured.keys().map(String::as_str).chain(presets)
}

impl ProviderSettings {
    /// These settings, and those of `provider` where these say nothing.
    pub(super) fn over(self, provider: Self) -> Self {
        Self {
            api: self.api.or(provider.api),
            base_url: self.base_url.or(provider.base_url),
            api_key_env: self.api_key_env.or(provider.api_key_env),
            api_key_header: self.api_key_header.or(provider.api_key_header),
            headers: (provider.headers.into_iter().chain(self.headers))
                .map(|(name, value)| (name.to_ascii_lowercase(), value))
                .collect(),
            catalogue: self.catalogue.or(provider.catalogue),
            context_tokens: self.context_tokens.or(provider.context_tokens),
            prices: self.prices.or(provider.prices),
            max_output_tokens: self.max_output_tokens.or(provider.max_output_tokens),
            temperature: self.temperature.or(provider.temperature),
            reasoning_effort: self.reasoning_effort.or(provider.reasoning_effort),
            images: self.images.or(provider.images),
            max_image_side: self.max_image_side.or(provider.max_image_side),
            first_token_timeout: self.first_token_timeout.or(provider.first_token_timeout),
            progress_timeout: self.progress_timeout.or(provider.progress_timeout),
        }
    }

    /// The secrets that are written in the table itself.
    fn secrets(&self) -> impl Iterator<Item = Secret> {
        let headers = self.headers.iter().flat_map(|(name, value)| value.secrets(name));
        headers.chain(self.base_url.as_ref().and_then(|address| http_client::password(&address.0)))
    }

    pub(crate) fn check(&self, name: &str) -> Result<(), Error> {
        self.check_key_variable().map_err(|problem| invalid(format!("in [providers.{name}], {problem}")))
    }

    /// Checks the table of the model `name`. One that names no model of any of `providers` would never apply.
    pub(crate) fn check_model(&self, name: &str, providers: &BTreeMap<String, Self>) -> Result<(), Error> {
        let checked = match name.split_once('/') {
            Some((provider, _)) if !provider_names(providers).any(|it| it.eq_ignore_ascii_case(provider)) => {
                Err(format!(
                    "there is no provider {provider:?}; {}",
                    nearest(provider, provider_names(providers))
                ))
            }
            Some((_, model)) if !model.is_empty() && model == model.trim() => {
                self.check_key_variable().and_then(|()| self.check_numbers())
            }
            _ => Err("the name is not PROVIDER/MODEL; write it as in [models.\"openai/gpt-5.5\"]".to_owned()),
        };
        checked.map_err(|problem| invalid(format!("in [models.{name:?}], {problem}")))
    }

    fn check_key_variable(&self) -> Result<(), String> {
        match &self.api_key_env {
            Some(name) if !names_a_secret(name) => {
                Err("api_key_env must be the name of a variable".to_owned())
            }
            _ => Ok(()),
        }
    }

    pub(super) fn check_numbers(&self) -> Result<(), String> {
        let counts = [
            ("context_tokens", self.context_tokens),
            ("max_output_tokens", self.max_output_tokens),
            ("max_image_side", self.max_image_side.map(u64::from)),
        ];
        if let Some((key, _)) = counts.iter().find(|(_, count)| *count == Some(0)) {
            Err(format!("{key} must be above zero"))
        } else if self.prices.is_some_and(|prices| !prices.are_valid()) {
            Err("each price must be a number that is zero or more".to_owned())
        } else if self.temperature.is_some_and(|number| !number.is_finite() || number < 0.0) {
            Err("temperature must be a number that is zero or more".to_owned())
        } else {
            Ok(())
        }
    }
}

/// Every provider's secret that the host holds, used or not, with the name of its source.
pub(crate) fn secrets(settings: &ModelSettings<'_>) -> Vec<(String, Secret)> {
    let tables = settings.providers.values().chain(settings.models.values());
    let configured = tables.filter_map(|table| table.api_key_env.as_deref());
    let usual = PRESETS.iter().flat_map(|preset| [preset.key_variable, preset.token_variable]).flatten();
    let secret = |name: &str| Some((name.to_owned(), settings.variables.secret(name)?));
    let mut found: Vec<_> = usual.chain(configured).filter_map(secret).collect();
    found.extend(settings.api_key.map(|key| (KEY_VARIABLE.to_owned(), key.clone())));
    let addresses = PRESETS.iter().flat_map(|preset| preset.address_variables);
    let addresses = addresses.map(|name| (*name, settings.variables.get(name)));
    for (name, address) in addresses.chain([("TURNHOST_BASE_URL", settings.base_url)]) {
        found.extend(address.and_then(http_client::password).map(|password| (name.to_owned(), password)));
    }
    for (name, table) in settings.providers {
        found.extend(table.secrets().map(|secret| (format!("[providers.{name}]"), secret)));
    }
    for (name, table) in settings.models {
        found.extend(table.secrets().map(|secret| (format!("[models.{name:?}]"), secret)));
    }
    found
}
