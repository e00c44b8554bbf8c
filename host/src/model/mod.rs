//! Models: the trait that embedders implement, and the providers that turnhost speaks to.
//!
//! A model makes one attempt and classifies its failure. Retries, budgets and compaction are the run's.

mod access;
mod body;
mod catalogue;
mod chat;
mod contract;
mod defect;
mod dialect;
mod draft;
mod encoding;
mod ending;
mod endpoint;
mod failure;
#[cfg(test)]
pub(crate) mod fuzz;
mod images;
mod layout;
mod local_window;
mod markdown;
mod messages;
mod presets;
mod prices;
mod profile;
mod reader;
mod reasoning;
mod relay;
mod remote;
mod report;
mod request_settings;
mod responses;
mod schema;
mod script;
mod settings;
mod sse;
#[cfg(test)]
mod tests;
mod text_calls;
mod think_tags;

use std::{collections::BTreeMap, sync::Arc};

pub(crate) use catalogue::credit as catalogue_credit;
pub use contract::{Delta, Model, ModelError, ModelInfo, ModelReply, ModelRequest};
pub(crate) use contract::{FailureKind, ProposedCall, RequestCache};
pub(crate) use defect::{DEFECT_HEADING, Defect};
pub(crate) use local_window::filled_by;
pub use prices::Prices;
pub use profile::ListedModel;
pub(crate) use relay::{Caller, Relay, RelayRequest, Relayed, Route, error_response};
pub(crate) use remote::Clients;
pub(crate) use request_settings::{RequestSettings, ToolChoice};
pub(crate) use settings::{ModelSettings, ProviderSettings, VendorVariables, secrets};
use turnhost_contracts::{Error, ErrorCode};

use self::{endpoint::Endpoint, remote::RemoteModel, script::Script, settings::provider_names};
use crate::nearest::closest;

/// Opens `PROVIDER/MODEL`, `script/PATH` or `script/demo`, without connecting to anything.
pub(crate) fn open(
    name: &str,
    settings: &ModelSettings<'_>,
    clients: &Arc<Clients>,
) -> Result<Arc<dyn Model>, Error> {
    let name = name.trim();
    let Some((provider, model)) = name.split_once('/').filter(|(_, model)| !model.trim().is_empty()) else {
        return Err(invalid(format!(
            "the model {name:?} is not PROVIDER/MODEL. {}",
            choices(settings.providers)
        ))
        .option("model"));
    };
    if provider.eq_ignore_ascii_case("script") {
        return Ok(Arc::new(Script::open(model)?.with_window(settings.context_tokens)));
    }
    let provider =
        settings.provider(provider).ok_or_else(|| no_provider(provider, settings).option("model"))?;
    Ok(Arc::new(RemoteModel::new(Endpoint::resolve(provider, model.trim(), settings)?, clients.clone())))
}

/// The models of the catalogue and of the settings, of one provider or of all.
pub(crate) fn list(provider: Option<&str>, settings: &ModelSettings<'_>) -> Result<Vec<ListedModel>, Error> {
    let known =
        |name| settings.provider(name).or(in_catalogue(name)).ok_or_else(|| no_provider(name, settings));
    Ok(profile::list(provider.map(known).transpose()?, settings))
}

fn in_catalogue(provider: &str) -> Option<&'static str> {
    catalogue::models().map(|(known, _)| known).find(|known| known.eq_ignore_ascii_case(provider))
}

fn no_provider(provider: &str, settings: &ModelSettings<'_>) -> Error {
    if let Some(name) = in_catalogue(provider) {
        return invalid(format!(
            "the provider {name} needs your region's address; add [providers.{name}] to config.toml, as docs/models.md shows"
        ));
    }
    let nearest =
        closest(provider, settings.provider_names().chain(["script"])).filter(|(edits, _)| *edits <= 3);
    let hint = nearest.map_or(".".to_owned(), |(_, nearest)| format!("; did you mean {nearest:?}?"));
    invalid(format!("there is no provider {provider:?}{hint} {}", choices(settings.providers)))
}

/// What to say when no model is set.
pub(crate) fn no_model_error() -> Error {
    invalid(format!(
        "no model is set. Give `model` or TURNHOST_MODEL a PROVIDER/MODEL, such as ollama/qwen3. {}",
        choices(&BTreeMap::new())
    ))
    .option("model")
}

/// A model that plays back `script`, and is recorded as `name`.
pub(crate) fn scripted(name: &str, script: &str) -> Result<Arc<dyn Model>, Error> {
    Ok(Arc::new(Script::parse(name, script.as_bytes())?))
}

fn choices(configured: &BTreeMap<String, ProviderSettings>) -> String {
    let names = provider_names(configured).collect::<Vec<_>>().join(", ");
    format!("The providers are {names}. To try turnhost without a key, set `model` to script/demo")
}

fn invalid(message: String) -> Error {
    Error::new(ErrorCode::InvalidSettings, message)
}
