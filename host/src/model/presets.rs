//! The providers that need no settings.

use serde::{Deserialize, Serialize};
use url::Url;

const OLLAMA_PORT: u16 = 11434;

/// The protocol that a provider speaks.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Api {
    #[serde(alias = "compat")]
    Chat,
    #[serde(alias = "anthropic")]
    Messages,
    #[serde(alias = "openai")]
    Responses,
}

pub(super) struct Preset {
    pub(super) name: &'static str,
    pub(super) api: Api,
    pub(super) vendor: Vendor,
    pub(super) base_url: Option<&'static str>,
    /// The variables from which the vendor's own clients take the address.
    pub(super) address_variables: &'static [&'static str],
    /// What those clients add to the path of that address.
    pub(super) address_path: &'static str,
    pub(super) key_variable: Option<&'static str>,
    /// The header for the key, if it is not the API's usual one.
    pub(super) key_header: Option<&'static str>,
    /// A variable whose value is sent as a bearer token, in place of a key.
    pub(super) token_variable: Option<&'static str>,
    /// Whether a table of this name that has a `base_url` is a provider of its own, and gets nothing from the preset.
    pub(super) yields_to_table: bool,
}

/// The vendor whose quirks a request must allow for.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Vendor {
    DeepSeek,
    Gemini,
    Mistral,
    Ollama,
    OpenAi,
    OpenRouter,
    XAi,
    Other,
}

const COMPAT: Preset = Preset {
    name: "compat",
    api: Api::Chat,
    vendor: Vendor::Other,
    base_url: None,
    address_variables: &[],
    address_path: "",
    key_variable: None,
    key_header: None,
    token_variable: None,
    yields_to_table: false,
};

const fn hosted(name: &'static str, url: &'static str, key: &'static str, vendor: Vendor) -> Preset {
    Preset { name, base_url: Some(url), key_variable: Some(key), vendor, ..COMPAT }
}

pub(super) const PRESETS: &[Preset] = &[
    Preset {
        api: Api::Messages,
        address_variables: &["ANTHROPIC_BASE_URL"],
        address_path: "/v1",
        token_variable: Some("ANTHROPIC_AUTH_TOKEN"),
        ..hosted("anthropic", "https://api.anthropic.com/v1", "ANTHROPIC_API_KEY", Vendor::Other)
    },
    Preset {
        api: Api::Responses,
        address_variables: &["OPENAI_BASE_URL"],
        ..hosted("openai", "https://api.openai.com/v1", "OPENAI_API_KEY", Vendor::OpenAi)
    },
    Preset {
        name: "azure",
        api: Api::Responses,
        vendor: Vendor::OpenAi,
        address_variables: &["AZURE_OPENAI_ENDPOINT", "AZURE_OPENAI_BASE_URL"],
        address_path: "/openai/v1",
        key_variable: Some("AZURE_OPENAI_API_KEY"),
        key_header: Some("api-key"),
        yields_to_table: true,
        ..COMPAT
    },
    Preset {
        api: Api::Responses,
        yields_to_table: true,
        ..hosted("xai", "https://api.x.ai/v1", "XAI_API_KEY", Vendor::XAi)
    },
    hosted("openrouter", "https://openrouter.ai/api/v1", "OPENROUTER_API_KEY", Vendor::OpenRouter),
    hosted(
        "gemini",
        "https://generativelanguage.googleapis.com/v1beta/openai",
        "GEMINI_API_KEY",
        Vendor::Gemini,
    ),
    hosted("deepseek", "https://api.deepseek.com/v1", "DEEPSEEK_API_KEY", Vendor::DeepSeek),
    hosted("mistral", "https://api.mistral.ai/v1", "MISTRAL_API_KEY", Vendor::Mistral),
    hosted("groq", "https://api.groq.com/openai/v1", "GROQ_API_KEY", Vendor::Other),
    Preset { name: "ollama", base_url: Some("http://localhost:11434/v1"), vendor: Vendor::Ollama, ..COMPAT },
    COMPAT,
];

pub(super) fn preset_at(url: &Url) -> Option<&'static Preset> {
    let origin = format!("{}/", url.origin().ascii_serialization());
    PRESETS.iter().find(|preset| preset.base_url.is_some_and(|base| base.starts_with(&origin)))
}

/// The vendor that serves `model` at `url`, so that a provider under another name gets the same handling.
pub(super) fn vendor_at(url: &Url, model: &str) -> Vendor {
    match preset_at(url) {
        Some(preset) if !preset.yields_to_table => preset.vendor,
        _ if url.port() == Some(OLLAMA_PORT) => Vendor::Ollama,
        _ if provider_at(url) == Some("vertex") && model.contains("gemini-") => Vendor::Gemini,
        _ => Vendor::Other,
    }
}

/// The catalogue's name for the provider at `url`.
pub(super) fn provider_at(url: &Url) -> Option<&'static str> {
    let host = url.host_str()?;
    match preset_at(url) {
        Some(preset) => Some(preset.name),
        None if host.ends_with(".azure.com") => Some("azure"),
        None if host.starts_with("bedrock-") => Some("bedrock"),
        None => (url.path().contains("/projects/") && url.path().contains("/locations/")).then_some("vertex"),
    }
}
