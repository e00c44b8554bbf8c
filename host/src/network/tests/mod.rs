//! Real clients in the real sandbox, against loopback servers that the tests start.

#[cfg(target_os = "linux")]
mod commands;
#[cfg(target_os = "linux")]
mod tool;

use std::sync::{Arc, Mutex};

use turnhost_contracts::record::Access;

use super::*;
use crate::secret::Mask;

pub(super) const TOKEN: &str = "tok/en+0123456789abcdef";

pub(super) fn settings(url: &str) -> CredentialSettings {
    let (from_env, header) = ("SERVICE_TOKEN".to_owned(), "Authorization: Bearer {}".to_owned());
    CredentialSettings { from_env, url: url.to_owned(), header, methods: None }
}

pub(super) fn credential(settings: &CredentialSettings) -> Credential {
    Credential::open("my-api", settings, &[("SERVICE_TOKEN", TOKEN)].into_iter().collect()).unwrap()
}

/// A gateway, and the decisions that it has journalled.
pub(super) fn gateway(
    hosts: &[&str],
    credentials: &[CredentialSettings],
) -> (Arc<Gateway>, Arc<Mutex<Vec<Access>>>) {
    let decisions = Arc::<Mutex<Vec<Access>>>::default();
    let record = decisions.clone();
    let journal: Journal = Arc::new(move |access| {
        record.lock().unwrap().push(access);
        Box::pin(async { true })
    });
    let hosts = hosts.iter().map(|host| host.parse().unwrap()).collect();
    (
        Gateway::new(
            hosts,
            credentials.iter().map(credential).collect(),
            None,
            Mask::default(),
            journal,
            str::to_owned,
        ),
        decisions,
    )
}

/// The path of each request that a server got, and whether it had the token.
fn seen(server: &crate::http_client::test_server::TestServer) -> Vec<(String, bool)> {
    let has_token = |headers| format!("{headers:?}").contains(TOKEN);
    server
        .requests()
        .iter()
        .map(|request| (request.uri().to_string(), has_token(request.headers().clone())))
        .collect()
}
