//! Decides what may be reached.

use std::{
    fmt,
    net::SocketAddr,
    sync::{
        Arc, OnceLock,
        atomic::{AtomicU64, Ordering},
    },
    time::Duration,
};

use futures_util::future::BoxFuture;
use hyper::Method;
use tokio_util::sync::{CancellationToken, DropGuard};
use turnhost_contracts::record::Access;
use url::Url;

use super::{Credential, HostPattern, ModelAddress, UpstreamProxy, address::special_class, pattern::Target};
use crate::{sandbox::WordHint, secret::Mask};

/// A refusal costs a command nothing, so one that loops could otherwise fill the store.
const REFUSALS_JOURNALLED_MAX: u64 = 1000;
/// Behind a proxy, a lookup of an outside name may never be answered.
const PROXIED_LOOKUP_TIMEOUT: Duration = Duration::from_secs(2);

/// Records a decision before any connection is made. If it returns false, the connection is refused.
pub(crate) type Journal = Arc<dyn Fn(Access) -> BoxFuture<'static, bool> + Send + Sync>;

/// The network of one driven run, or of one `sandbox exec`.
pub(crate) struct Gateway {
    pub(super) hosts: Vec<HostPattern>,
    pub(super) credentials: Vec<Credential>,
    /// The mask for the credentials' secrets in all their encodings, then the host's mask.
    pub(super) masks: [Mask; 2],
    pub(super) closed: CancellationToken,
    /// Set if the run has an agent program.
    pub(super) model_address: OnceLock<ModelAddress>,
    upstream: Option<Arc<UpstreamProxy>>,
    journal: Journal,
    word_hint: WordHint,
    refusals: AtomicU64,
}

/// The only way that an allowed connection may take.
pub(super) enum Route<'a> {
    Direct(Vec<SocketAddr>),
    Through(&'a UpstreamProxy),
}

impl Route<'_> {
    /// The failure of `attempt`, such as "the connection", to reach `target` this way.
    pub(super) fn failure(&self, attempt: &str, target: &Target, cause: impl fmt::Display) -> GatewayError {
        let way = match self {
            Self::Direct(_) => String::new(),
            Self::Through(proxy) => {
                // Many clients show only the status of a tunnel that failed.
                tracing::warn!("{attempt} through {proxy} (the setting gateway_proxy) failed: {cause}");
                format!(" through {proxy} (the setting gateway_proxy)")
            }
        };
        GatewayError::Failed(format!("{attempt} to {target}{way} failed: {cause}"))
    }
}

/// Why a request got no response.
#[derive(Debug)]
pub(crate) enum GatewayError {
    /// It is not allowed, and nothing was sent.
    Refused(String),
    /// The server cannot be reached, or its response cannot be passed on.
    Failed(String),
}

impl fmt::Display for GatewayError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (Self::Refused(reason) | Self::Failed(reason)) = self;
        f.write_str(reason)
    }
}

impl Gateway {
    pub(crate) fn new(
        hosts: Vec<HostPattern>,
        credentials: Vec<Credential>,
        upstream: Option<Arc<UpstreamProxy>>,
        mask: Mask,
        journal: Journal,
        word_hint: WordHint,
    ) -> Arc<Self> {
        let masks = [Mask::new(credentials.iter().flat_map(Credential::secrets)), mask];
        let closed = CancellationToken::new();
        Arc::new(Self {
            hosts,
            credentials,
            masks,
            closed,
            model_address: OnceLock::new(),
            upstream,
            journal,
            word_hint,
            refusals: AtomicU64::new(0),
        })
    }

    /// Has the proxy serve an agent program's model too.
    pub(crate) fn serve_model(&self, address: ModelAddress) {
        self.model_address.get_or_init(|| address);
    }

    /// Dropping the guard ends the listeners and every open connection.
    pub(crate) fn close_on_drop(&self) -> DropGuard {
        self.closed.clone().drop_guard()
    }

    /// What the model should know. It holds nothing that changes when a run resumes.
    pub(crate) fn briefing(&self) -> String {
        let mut text = match self.hosts.iter().map(ToString::to_string).collect::<Vec<_>>().join(", ") {
            _ if self.hosts.is_empty() && self.credentials.is_empty() => "There is no network.".to_owned(),
            hosts if hosts.is_empty() => "The network is closed, except as follows.".to_owned(),
            hosts => format!("The network is open only to {hosts}."),
        };
        for credential in &self.credentials {
            let (url, variable) = (credential.url.as_str().trim_end_matches('/'), credential.variable());
            text += &format!(
                " Requests under {url} are authenticated for you: use that URL with git and the http tool, \
                 and ${variable} in its place with other commands."
            );
        }
        text
    }

    /// The credential for this request: of those that are bound to it, the most specific.
    pub(crate) fn credential_for(&self, method: &Method, url: &Url) -> Option<&Credential> {
        let bound =
            self.credentials.iter().filter(|credential| credential.covers(url) && credential.allows(method));
        bound.rev().max_by_key(|credential| credential.prefix().len())
    }

    /// Decides on one connection.
    ///
    /// `credential` is bound to the request that the connection is for.
    pub(super) async fn admit(
        &self,
        target: &Target,
        credential: Option<&Credential>,
    ) -> Result<Route<'_>, GatewayError> {
        let pattern = self.hosts.iter().find(|pattern| pattern.matches(target));
        let is_granted = credential.is_some() || pattern.is_some();
        // A name that is not allowed is not even looked up, since a lookup carries data out.
        let decision = if is_granted {
            self.route(target, credential.is_some()).await
        } else {
            Err(GatewayError::Refused(self.not_allowed(target)))
        };
        // The name is a command's own text, even under `*.suffix`, so the log has only the grant that matched.
        match &decision {
            Ok(_) => {
                let credential = credential.map(|credential| credential.name.as_str());
                tracing::debug!(
                    pattern = pattern.map(tracing::field::display),
                    credential,
                    "allowed a connection"
                );
            }
            Err(GatewayError::Refused(_)) => {
                tracing::debug!(port = target.port, is_granted, "refused a connection")
            }
            Err(GatewayError::Failed(_)) => {
                tracing::debug!(port = target.port, "cannot resolve an allowed host")
            }
        }
        let mut refused = decision.as_ref().err().map(ToString::to_string);
        if let Some(reason) = &mut refused {
            match self.refusals.fetch_add(1, Ordering::Relaxed) + 1 {
                ..REFUSALS_JOURNALLED_MAX => {}
                REFUSALS_JOURNALLED_MAX => reason.push_str(". Further refusals are left out of the journal"),
                _ => return decision,
            }
        }
        let access = Access {
            host: target.host.to_string(),
            port: target.port,
            refused,
            credential: credential.filter(|_| decision.is_ok()).map(|credential| credential.name.clone()),
        };
        if self.closed.is_cancelled() || !(self.journal)(access).await {
            return Err(GatewayError::Refused("the run is stopping, so its network is closed".to_owned()));
        }
        decision
    }

    async fn route(&self, target: &Target, has_credential: bool) -> Result<Route<'_>, GatewayError> {
        let Some(proxy) = self.upstream.as_deref().filter(|proxy| proxy.carries(target)) else {
            return self.filter_addresses(target, resolve(target).await?, has_credential).map(Route::Direct);
        };
        // The proxy looks the name up itself, and often it alone can.
        if let Ok(Ok(found)) = tokio::time::timeout(PROXIED_LOOKUP_TIMEOUT, resolve(target)).await {
            self.filter_addresses(target, found, has_credential)?;
        }
        Ok(Route::Through(proxy))
    }

    fn allows(&self, target: &Target) -> bool {
        self.hosts.iter().any(|pattern| pattern.matches(target))
    }

    /// Keeps the addresses that are public or were allowed themselves. Whoever owns a name can point it anywhere.
    fn filter_addresses(
        &self,
        target: &Target,
        found: Vec<SocketAddr>,
        granted: bool,
    ) -> Result<Vec<SocketAddr>, GatewayError> {
        let granted_loopback = granted && target.host.to_string() == "localhost";
        let mut kept = Vec::new();
        let mut refusal = format!("{} has no address", target.host);
        for address in found.into_iter().rev() {
            let by_address = Target::from(address);
            let named = by_address == *target
                || self.allows(&by_address)
                || (granted_loopback && address.ip().is_loopback());
            match special_class(address.ip()).filter(|_| !named) {
                None => kept.insert(0, address),
                Some(class) => {
                    refusal = format!(
                        "{target} resolves to the {class} address {}; to allow that, list it in the setting allow_hosts, or use `allow_host` {by_address}",
                        address.ip()
                    );
                }
            }
        }
        if kept.is_empty() { Err(GatewayError::Refused((self.word_hint)(&refusal))) } else { Ok(kept) }
    }

    fn not_allowed(&self, target: &Target) -> String {
        let mut reason = (self.word_hint)(&format!(
            "{target} is not an allowed host; to allow it, list it in the setting allow_hosts, or use `allow_host` {target}"
        ));
        if let Some(near) =
            self.credentials.iter().find(|near| Target::of(&near.url).as_ref() == Some(target))
        {
            let (name, url, variable) = (&near.name, &near.url, near.variable());
            reason += &format!(
                ". The credential {name} covers only its own methods under {url} (${variable} in commands)"
            );
        } else if target.address().is_some_and(|address| address.ip().is_loopback()) {
            reason += ". That is the host's loopback: commands reach their own by the names in $NO_PROXY";
        }
        reason
    }
}

async fn resolve(target: &Target) -> Result<Vec<SocketAddr>, GatewayError> {
    if let Some(address) = target.address() {
        return Ok(vec![address]);
    }
    let found = tokio::net::lookup_host((target.host.to_string(), target.port)).await;
    found.map(Vec::from_iter).map_err(|error| {
        let remedy =
            "If a proxy is this machine's way out, the user can name it in the setting gateway_proxy";
        GatewayError::Failed(format!("cannot resolve {}: {error}. {remedy}", target.host))
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::network::tests::gateway;

    #[tokio::test]
    async fn endless_refusals_neither_fill_the_journal_nor_hide_a_connection() {
        let (gateway, decisions) = gateway(&["127.0.0.1:1"], &[]);
        let [allowed, other] = [1, 2].map(|port| Target::new("127.0.0.1", port).unwrap());
        for _ in 0..2 * REFUSALS_JOURNALLED_MAX {
            assert!(gateway.admit(&other, None).await.is_err());
        }
        gateway.admit(&allowed, None).await.unwrap();
        let decisions = decisions.lock().unwrap();
        let [earlier @ .., last_refusal, connection] = &decisions[..] else { panic!("too few decisions") };
        assert_eq!(earlier.len() as u64 + 1, REFUSALS_JOURNALLED_MAX);
        assert!(last_refusal.refused.as_ref().unwrap().contains("Further refusals"));
        assert_eq!((connection.port, &connection.refused), (1, &None));
    }

    #[test]
    fn a_name_leads_only_to_addresses_that_are_public_or_allowed() {
        let (gateway, _) = gateway(&["a.example", "10.0.0.2", "10.0.0.3:80"], &[]);
        let addresses =
            |text: &str| text.split(' ').map(|ip| SocketAddr::new(ip.parse().unwrap(), 443)).collect();
        let filter_addresses = |found, granted| {
            gateway.filter_addresses(&Target::new("a.example", 443).unwrap(), addresses(found), granted)
        };
        let kept: Vec<_> = addresses("1.1.1.1 ::ffff:10.0.0.2");
        assert_eq!(filter_addresses("10.0.0.1 1.1.1.1 ::ffff:10.0.0.2 10.0.0.3", false).unwrap(), kept);
        for granted in [false, true] {
            let refusal = filter_addresses("127.0.0.1 ::1", granted).unwrap_err().to_string();
            assert!(refusal.contains("loopback") && refusal.ends_with("`allow_host` 127.0.0.1"), "{refusal}");
        }
    }
}
