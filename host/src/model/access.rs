//! Works out where a model's requests go, and with which key.

use reqwest::header::{ACCEPT, CONTENT_TYPE, HeaderMap, HeaderName, HeaderValue};
use turnhost_contracts::Error;
use url::Url;

use super::{
    ModelSettings, VendorVariables, invalid,
    presets::{Api, Preset, preset_at},
    profile::Profile,
    settings::KEY_VARIABLE,
};
use crate::{http_client, secret::Secret};

const BEARER_HEADER: &str = "authorization";
pub(super) const MESSAGES_VERSION: &str = "2023-06-01";
pub(super) const VERTEX_VERSION: &str = "vertex-2023-10-16";

/// The address of a model, and the headers that let a request in.
pub(super) struct Access {
    /// The address with its `/v1`, and without the API's own path.
    pub(super) base: Url,
    pub(super) headers: HeaderMap,
    /// The variable that the key came from, if one is sent.
    pub(super) key_source: Option<String>,
    /// The vendor's variables that changed where requests go, or how they are let in.
    pub(super) vendor_variables: Vec<String>,
    pub(super) warnings: Vec<String>,
}

struct Key {
    source: String,
    secret: Secret,
    is_token: bool,
}

impl Access {
    pub(super) fn resolve(
        provider: &str,
        profile: &Profile,
        api: Api,
        settings: &ModelSettings<'_>,
    ) -> Result<Self, Error> {
        let Profile { preset, table, heading, .. } = profile;
        let mut warnings = Vec::new();
        let (base, redirected_by) = address(provider, profile, settings, &mut warnings)?;
        let key = key(provider, profile, settings, redirected_by.is_some())?;
        let token = key.as_ref().filter(|key| key.is_token).map(|key| key.source.clone());

        let mut headers = HeaderMap::new();
        headers.insert(CONTENT_TYPE, HeaderValue::from_static("application/json"));
        headers.insert(ACCEPT, HeaderValue::from_static("application/json, text/event-stream"));
        let is_anthropics_own = api == Api::Messages && !is_claude_on_vertex(&base);
        if is_anthropics_own {
            headers.insert("anthropic-version", HeaderValue::from_static(MESSAGES_VERSION));
        }
        if let Some(key) = &key {
            let usual = if is_anthropics_own && !key.is_token { "x-api-key" } else { BEARER_HEADER };
            let name = table.api_key_header.as_deref().or(preset.and_then(|preset| preset.key_header));
            let name = HeaderName::try_from(name.unwrap_or(usual))
                .map_err(|_| invalid(format!("in {heading}, api_key_header is not a header's name")))?;
            let value = key.header_value(if name == BEARER_HEADER { "Bearer " } else { "" })?;
            headers.insert(name, value);
        }
        let mut extra = table.headers.clone();
        let has_own_address = table.base_url.is_some() || preset.is_some_and(|it| it.name != "compat");
        if settings.base_url.is_some() && has_own_address {
            extra.retain(|name, value| value.secrets(name).is_empty());
        }
        if let Some(variable) = redirected_by {
            for (name, _) in extra.extract_if(.., |name, value| !value.secrets(name).is_empty()) {
                warnings.push(format!(
                    "the secret header {name} is not sent to {variable}; to send it, set base_url in {heading}"
                ));
            }
        }
        let extra = http_client::headers(&extra);
        headers.extend(extra.map_err(|problem| invalid(format!("in {heading}, {problem}")))?);

        let vendor_variables = redirected_by.map(str::to_owned).into_iter().chain(token).collect();
        Ok(Self { base, headers, key_source: key.map(|key| key.source), vendor_variables, warnings })
    }
}

impl Key {
    fn header_value(&self, scheme: &str) -> Result<HeaderValue, Error> {
        let mut value = HeaderValue::try_from(format!("{scheme}{}", self.secret.expose())).map_err(|_| {
            invalid(format!("{} holds a control character; set it to the key alone", self.source))
        })?;
        value.set_sensitive(true);
        Ok(value)
    }
}

impl VendorVariables<'_> {
    fn allow(self, name: &str) -> bool {
        matches!(self, Self::Honoured) || self.began_with(name)
    }

    fn began_with(self, name: &str) -> bool {
        matches!(self, Self::Only(names) if names.iter().any(|own| own == name))
    }
}

/// Vertex serves the Messages API with the model in the path, and with its own version in the body.
pub(super) fn is_claude_on_vertex(base: &Url) -> bool {
    base.path().trim_end_matches('/').trim_end_matches("/models").ends_with("/publishers/anthropic")
}

/// The address, and the vendor's variable if that took it away from the preset's.
fn address(
    provider: &str,
    Profile { preset, table, heading, .. }: &Profile,
    settings: &ModelSettings<'_>,
    warnings: &mut Vec<String>,
) -> Result<(Url, Option<&'static str>), Error> {
    if let Some(address) = settings.base_url {
        return Ok((parse(address, "TURNHOST_BASE_URL")?, None));
    }
    if let Some(address) = &table.base_url {
        return Ok((parse(&address.0, &format!("in {heading}, base_url"))?, None));
    }
    let variables = preset.map_or(&[][..], |preset| preset.address_variables);
    let set = variables.iter().find_map(|name| Some((*name, settings.variables.get(name)?)));
    let (Some(preset), Some(usual)) = (preset, preset.and_then(|preset| preset.base_url)) else {
        if let Some((preset, (name, address))) = preset.zip(set) {
            return Ok((with_path(parse(address, name)?, preset), None));
        }
        let usual = format!(
            "TURNHOST_BASE_URL, such as http://localhost:8080/v1, or base_url in [providers.{provider}]"
        );
        let remedy = variables.first().copied().unwrap_or(&usual);
        return Err(invalid(format!("the provider {provider} has no address; set {remedy}")));
    };
    let allowed = settings.vendor_variables;
    match set {
        Some((name, address)) if allowed.allow(name) => {
            let url = with_path(parse(address, name)?, preset);
            if preset_at(&url).is_none_or(|serving| serving.name != preset.name) {
                let address = http_client::shown(&url);
                warnings.push(format!("requests to {provider} go to {address} with its key, as {name} says"));
                return Ok((url, Some(name)));
            }
        }
        Some((name, _)) if matches!(allowed, VendorVariables::Only(_)) => {
            warnings.push(format!("the run began without {name}, so its requests still go to {usual}"));
        }
        Some(_) => {}
        // The key that is set may well be the gateway's.
        None => {
            if let Some(name) = variables.iter().find(|name| allowed.began_with(name)) {
                return Err(invalid(format!(
                    "the run began with {name}, which is not set here; set it again"
                )));
            }
        }
    }
    Ok((parse(usual, provider)?, None))
}

fn parse(address: &str, source: &str) -> Result<Url, Error> {
    http_client::parse_url(address).map_err(|problem| invalid(format!("{source} is not a URL: {problem}")))
}

/// Adds the path that the vendor's clients add. People often write some of it themselves, or a whole request's.
fn with_path(mut url: Url, preset: &Preset) -> Url {
    let given = url.path().trim_end_matches('/').to_owned();
    let mut roots = ["/messages", "/responses", "/chat/completions"]
        .into_iter()
        .filter_map(|api| given.strip_suffix(api));
    if let Some(root) = roots.find(|root| root.ends_with("/v1")) {
        url.set_path(root);
    }
    let Some(first) = preset.address_path.split('/').nth(1) else { return url };
    let path = format!("{}/", url.path().trim_end_matches('/'));
    let root = match path.rsplit_once(&format!("/{first}/")) {
        Some((root, "" | "v1/")) => root,
        Some((root, rest)) if rest.ends_with("responses/") || rest.starts_with("deployments/") => {
            // Its query names a version of the older API.
            url.set_query(None);
            root
        }
        _ => path.trim_end_matches('/'),
    };
    url.set_path(&format!("{root}{}", preset.address_path));
    url
}

/// A provider's usual key goes only to its usual address, or to the one that the vendor's own variable names.
fn key(
    provider: &str,
    Profile { preset, table, .. }: &Profile,
    settings: &ModelSettings<'_>,
    is_redirected: bool,
) -> Result<Option<Key>, Error> {
    if settings.api_key.is_some() || settings.base_url.is_some() {
        let key =
            |key: &Secret| Key { source: KEY_VARIABLE.to_owned(), secret: key.clone(), is_token: false };
        return Ok(settings.api_key.map(key));
    }
    let preset =
        preset.filter(|_| is_redirected || (table.base_url.is_none() && table.api_key_env.is_none()));
    let Some(variable) = table.api_key_env.as_deref().or(preset.and_then(|it| it.key_variable)) else {
        return Ok(None);
    };
    let read = |name: &str, is_token| {
        Some(Key { source: name.to_owned(), secret: settings.variables.secret(name)?, is_token })
    };
    let token = preset.and_then(|it| it.token_variable).filter(|name| settings.vendor_variables.allow(name));
    let (key, token) = (read(variable, false), token.and_then(|name| read(name, true)));
    // Where both are set, the token is the gateway's and the key is the vendor's.
    let chosen = if is_redirected { token.or(key) } else { key.or(token) };
    chosen.map(Some).ok_or_else(|| invalid(format!("the provider {provider} needs a key; set {variable}")))
}
