//! What is known of one model: its own table beats its provider's, which beats the catalogue.

use std::collections::BTreeSet;

use serde::Serialize;

use super::{
    ModelInfo, ModelSettings, Prices, ProviderSettings,
    catalogue::{self, Facts, Trait},
    presets::{self, PRESETS, Preset, Vendor},
};
use crate::http_client;

/// Where the host compacts unless told otherwise. A larger window raises bills.
const COMPACTS_AT_USUAL: u64 = 128_000;
const COMPACTS_AT_CLAUDE: u64 = 200_000;

/// A model of the catalogue or of the settings, with the settings applied.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct ListedModel {
    /// `PROVIDER/MODEL`.
    pub model: String,
    /// Its window.
    pub context_tokens: u64,
    /// The part of the window that runs use.
    pub compacts_at: u64,
    /// The cap on a reply.
    pub output_tokens: Option<u64>,
    /// What tokens cost.
    pub prices: Option<Prices>,
    /// Whether it takes images.
    pub images: bool,
}

pub(super) struct Profile {
    pub(super) preset: Option<&'static Preset>,
    /// The model's table over its provider's.
    pub(super) table: ProviderSettings,
    /// The heading of the table in which to change a setting of this model.
    pub(super) heading: String,
    pub(super) facts: Option<Facts>,
    /// Whose quirks the settings call for. The address that is used in the end may say more.
    pub(super) vendor: Vendor,
    pub(super) info: ModelInfo,
    /// Whether the operator has said how large the window is.
    pub(super) has_set_window: bool,
}

impl Profile {
    pub(super) fn new(provider: &str, model: &str, settings: &ModelSettings<'_>) -> Self {
        let name = format!("{provider}/{model}");
        let mut table = settings.providers.get(provider).cloned().unwrap_or_default();
        let preset = PRESETS.iter().find(|preset| preset.name == provider);
        let preset = preset.filter(|preset| !(preset.yields_to_table && table.base_url.is_some()));
        let mut heading = format!("[providers.{provider}]");
        if let Some((key, own)) = settings.models.iter().find(|(key, _)| key.eq_ignore_ascii_case(&name)) {
            table = own.clone().over(table);
            heading = format!("[models.{key:?}]");
        }

        let address = table.base_url.as_ref().and_then(|address| http_client::parse_url(&address.0).ok());
        let vendor = match (preset.map(|preset| preset.vendor), &address) {
            (None | Some(Vendor::Other), Some(address)) => presets::vendor_at(address, model),
            (vendor, _) => vendor.unwrap_or(Vendor::Other),
        };
        let facts = (table.catalogue != Some(false)).then(|| {
            let at_address = || catalogue::find(presets::provider_at(address.as_ref()?)?, model);
            catalogue::find(provider, model).or_else(at_address).or_else(|| catalogue::find_claude(model))
        });
        let facts = facts.flatten().map(|facts| facts.with_reasoning_of(model));

        let set_window = settings.context_tokens.or(table.context_tokens);
        let usual = if is_claude(model) { COMPACTS_AT_CLAUDE } else { COMPACTS_AT_USUAL };
        let known_window = facts.map_or(usual, |facts| facts.context_tokens.min(usual));
        let takes_images = facts.map_or(vendor != Vendor::DeepSeek, |facts| facts.has(Trait::Images));
        let info = ModelInfo {
            context_tokens: set_window.unwrap_or(known_window),
            output_tokens: table.max_output_tokens,
            prices: table.prices.or(facts.and_then(|facts| facts.prices)),
            images: table.images.unwrap_or(takes_images),
            ..ModelInfo::new(name)
        };
        Self { preset, table, heading, facts, vendor, info, has_set_window: set_window.is_some() }
    }

    fn listed(self) -> ListedModel {
        let Self { info, facts, .. } = self;
        let known = facts.filter(|_| !self.has_set_window).map(|facts| facts.context_tokens);
        ListedModel {
            model: info.name,
            context_tokens: known.unwrap_or(info.context_tokens),
            compacts_at: info.context_tokens,
            output_tokens: info.output_tokens.or(facts.map(|facts| facts.output_tokens)),
            prices: info.prices,
            images: info.images,
        }
    }
}

pub(super) fn is_claude(model: &str) -> bool {
    model.contains("claude-")
}

/// Whether it is of OpenAI's `o` series, or GPT-5 or later.
pub(super) fn is_openai_reasoner(model: &str) -> bool {
    let version = |prefix| model.strip_prefix(prefix)?.chars().next()?.to_digit(10);
    version("o").is_some()
        || version("gpt-").is_some_and(|version| version >= 5)
        || model.starts_with("codex-")
}

/// The models of the catalogue and of the settings, of one provider or of all.
pub(super) fn list(only: Option<&str>, settings: &ModelSettings<'_>) -> Vec<ListedModel> {
    let configured = settings.models.keys().filter_map(|name| name.split_once('/'));
    let configured = configured.filter_map(|(provider, model)| Some((settings.provider(provider)?, model)));
    let mut names: BTreeSet<(&str, &str)> = catalogue::models().collect();
    names.extend(configured);
    let wanted = names.into_iter().filter(|(provider, _)| only.is_none_or(|only| only == *provider));
    wanted.map(|(provider, model)| Profile::new(provider, model, settings).listed()).collect()
}
