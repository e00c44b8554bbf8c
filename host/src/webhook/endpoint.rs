//! One webhook's receiver, and one attempt to post to it, signed as Standard Webhooks 1.0 has it.

use std::time::Duration;

use base64::{
    Engine,
    engine::general_purpose::{STANDARD, STANDARD_NO_PAD},
};
use hmac::{Hmac, KeyInit, Mac};
use reqwest::{Client, StatusCode, header};
use sha2::Sha256;
use turnhost_checkpoints::Delivery;
use turnhost_contracts::Error;
use url::Url;

use super::settings::{SECRET_PREFIX, WebhookSettings, invalid};
use crate::{http_client, secret::Variables};

pub(super) const ATTEMPT_TIMEOUT: Duration = Duration::from_secs(10);

pub(crate) struct Endpoint {
    pub(super) name: String,
    url: Url,
    key: Hmac<Sha256>,
    client: Client,
}

/// Why a delivery was not accepted.
pub(super) struct Rejection {
    pub(super) cause: String,
    /// Whether any other message would have fared the same.
    pub(super) is_outage: bool,
    pub(super) retry_after: Duration,
}

impl Endpoint {
    /// Fails if this host lacks the secret.
    pub(crate) fn open(name: &str, settings: &WebhookSettings, variables: &Variables) -> Result<Self, Error> {
        let variable = &settings.secret_env;
        let no_key = |problem| {
            invalid(
                name,
                format!("{variable} {problem}; set it to {SECRET_PREFIX}$(openssl rand -base64 32)"),
            )
        };
        let secret = variables.get(variable).ok_or_else(|| no_key("is not set"))?;
        let key =
            STANDARD_NO_PAD.decode(secret.trim().trim_start_matches(SECRET_PREFIX).trim_end_matches('='));
        let key = key.ok().filter(|key| !key.is_empty()).ok_or_else(|| no_key("is not a key in base64"))?;
        let url = http_client::parse_url(&settings.url.0).map_err(|why| invalid(name, why))?;
        let client =
            http_client::builder(&url).map_err(|why| invalid(name, why))?.timeout(ATTEMPT_TIMEOUT).build();
        Ok(Self {
            name: name.to_owned(),
            url,
            key: Hmac::new_from_slice(&key).expect("HMAC takes keys of any length"),
            client: client.map_err(|error| invalid(name, http_client::cause(error)))?,
        })
    }

    /// Only a 2xx answer accepts it. The answer's body is not read.
    pub(super) async fn post(&self, Delivery { id, body, .. }: Delivery) -> Result<(), Rejection> {
        let timestamp = std::time::SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs();
        let signed = self.key.clone().chain_update(format!("{id}.{timestamp}.")).chain_update(&body);
        let request = (self.client.post(self.url.clone()))
            .header(header::CONTENT_TYPE, "application/json")
            .header("webhook-id", id)
            .header("webhook-timestamp", timestamp)
            .header("webhook-signature", format!("v1,{}", STANDARD.encode(signed.finalize().into_bytes())));
        let answer = request.body(body).send().await.map_err(|error| Rejection {
            cause: http_client::cause(error),
            is_outage: true,
            retry_after: Duration::ZERO,
        })?;
        let status = answer.status();
        if status.is_success() {
            return Ok(());
        }
        let seconds =
            answer.headers().get(header::RETRY_AFTER).and_then(|value| value.to_str().ok()?.parse().ok());
        Err(Rejection {
            cause: format!("it answered {status}"),
            is_outage: matches!(
                status,
                StatusCode::TOO_MANY_REQUESTS
                    | StatusCode::BAD_GATEWAY
                    | StatusCode::SERVICE_UNAVAILABLE
                    | StatusCode::GATEWAY_TIMEOUT
            ),
            retry_after: Duration::from_secs(seconds.unwrap_or(0)),
        })
    }
}
