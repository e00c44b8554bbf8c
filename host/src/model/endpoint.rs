//! One model at one address: all that a request to it is made from.

use std::{
    sync::{Mutex, MutexGuard, PoisonError},
    time::Duration,
};

use reqwest::header::HeaderMap;
use turnhost_contracts::Error;
use url::Url;

use super::{
    ModelInfo, ModelSettings,
    access::{Access, is_claude_on_vertex},
    dialect::Dialect,
    invalid,
    presets::{self, Api, Vendor},
    profile::{Profile, is_claude},
    reasoning::{Reasoning, Thinking},
    settings::secrets,
};
use crate::secret::Mask;

/// A local model may take minutes to load and to read a long prompt.
const FIRST_TOKEN_TIMEOUT_DEFAULT: Duration = Duration::from_secs(600);
/// Providers hold back long arguments and hidden reasoning, and send only pings meanwhile.
const PROGRESS_TIMEOUT_DEFAULT: Duration = Duration::from_secs(300);
/// The Messages API demands a cap.
const MESSAGES_OUTPUT_TOKENS_DEFAULT: u64 = 32_000;
/// What that cap leaves for the reply, after a budget for thinking.
const ANSWER_TOKENS_MIN: u64 = 4096;
/// What Claude takes in a request of many images. Other providers scale down to about as much themselves.
const IMAGE_SIDE_DEFAULT: u32 = 2000;

pub(super) struct Endpoint {
    pub(super) info: ModelInfo,
    /// The heading of the table in which to change a setting of this model.
    pub(super) heading: String,
    /// The provider's own name for the model.
    pub(super) model: String,
    /// Identifies who made a piece of provider data. It leaves out the address, since a run may resume through another.
    pub(super) origin: String,
    pub(super) api: Api,
    pub(super) vendor: Vendor,
    /// The address without the API's own path.
    pub(super) base: Url,
    pub(super) url: Url,
    pub(super) headers: HeaderMap,
    /// The variable that the key came from, if one is sent.
    pub(super) key_source: Option<String>,
    pub(super) mask: Mask,
    pub(super) reasoning: Reasoning,
    dialect: Mutex<Dialect>,
    /// Whether the settings or the catalogue give the window.
    pub(super) has_known_window: bool,
    /// The cap on a reply, if the settings give one.
    pub(super) configured_cap: Option<u64>,
    pub(super) image_side_max: u32,
    pub(super) first_token_timeout: Duration,
    pub(super) progress_timeout: Duration,
}

impl Endpoint {
    pub(super) fn resolve(provider: &str, model: &str, settings: &ModelSettings<'_>) -> Result<Self, Error> {
        let profile = Profile::new(provider, model, settings);
        let checked = profile.table.check_numbers();
        checked.map_err(|problem| invalid(format!("in [providers.{provider}], {problem}")))?;
        let api = profile.table.api.or(profile.preset.map(|preset| preset.api)).unwrap_or(Api::Chat);
        let access = Access::resolve(provider, &profile, api, settings)?;
        let (base, url) = addresses(access.base, api, model);
        let vendor = match (profile.vendor, presets::vendor_at(&base, model)) {
            (Vendor::Other, serving) | (_, serving @ Vendor::Ollama) => serving,
            (vendor, _) => vendor,
        };
        let mut warnings = access.warnings;
        let reasoning = Reasoning::fit(&profile, api, vendor, &mut warnings);

        let Profile { table, heading, facts, mut info, has_set_window, .. } = profile;
        let window = info.context_tokens;
        if let Some(cap) = info.output_tokens.filter(|cap| *cap >= window) {
            return Err(invalid(format!(
                "in {heading}, max_output_tokens ({cap}) leaves no room in a window of {window}; \
                 lower it or raise context_tokens"
            )));
        }
        if api == Api::Messages && info.output_tokens.is_none() {
            let mut cap = MESSAGES_OUTPUT_TOKENS_DEFAULT.min(window.div_ceil(4));
            if let Thinking::Budget(tokens) = reasoning.thinking {
                cap = cap.max(tokens.saturating_add(ANSWER_TOKENS_MIN).min(window / 2));
            }
            info.output_tokens = Some(facts.map_or(cap, |facts| cap.min(facts.output_tokens)));
        }
        info.images &= table.images.is_some() || facts.is_some() || vendor != Vendor::DeepSeek;
        info.warnings = warnings;
        info.vendor_variables = access.vendor_variables;

        Ok(Self {
            origin: format!("{}:{}", path(api), info.name),
            info,
            heading,
            model: model.to_owned(),
            api,
            vendor,
            base,
            url,
            headers: access.headers,
            key_source: access.key_source,
            mask: Mask::new(secrets(settings).iter().map(|(_, secret)| secret)),
            reasoning,
            dialect: Mutex::new(Dialect {
                has_claude_options: api == Api::Messages
                    && is_claude(model)
                    && table.catalogue != Some(false),
                has_strict_names: is_claude(model),
                has_basic_schemas: false,
            }),
            has_known_window: has_set_window || facts.is_some(),
            configured_cap: table.max_output_tokens,
            image_side_max: table.max_image_side.unwrap_or(IMAGE_SIDE_DEFAULT),
            first_token_timeout: table
                .first_token_timeout
                .map_or(FIRST_TOKEN_TIMEOUT_DEFAULT, |limit| limit.0),
            progress_timeout: table.progress_timeout.map_or(PROGRESS_TIMEOUT_DEFAULT, |limit| limit.0),
        })
    }

    pub(super) fn dialect(&self) -> MutexGuard<'_, Dialect> {
        self.dialect.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

pub(super) fn path(api: Api) -> &'static str {
    match api {
        Api::Chat => "chat/completions",
        Api::Messages => "messages",
        Api::Responses => "responses",
    }
}

/// `given` without the API's own path, and with it.
pub(super) fn addresses(given: Url, api: Api, model: &str) -> (Url, Url) {
    let suffix = format!("/{}", path(api));
    let root = given.path().trim_end_matches('/');
    let root = root.strip_suffix(&suffix).unwrap_or(root);
    let (mut base, mut url) = (given.clone(), given.clone());
    base.set_path(root);
    if api == Api::Messages && is_claude_on_vertex(&base) {
        url.set_path(root.trim_end_matches("/models"));
        if let Ok(mut segments) = url.path_segments_mut() {
            segments.extend(["models", &format!("{model}:streamRawPredict")]);
        }
    } else {
        url.set_path(&format!("{root}{suffix}"));
    }
    (base, url)
}
