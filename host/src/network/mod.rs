//! The one way from a sandbox, or from the `http` tool, to the network.
//!
//! The gateway decides, has the decision journalled, and only then connects, to the addresses that it judged, or
//! through the proxy that the operator named.

mod address;
mod credential;
mod forward;
#[cfg(test)]
pub(crate) mod fuzz;
mod gateway;
mod model_address;
mod pattern;
mod proxy;
#[cfg(test)]
mod tests;
mod upstream;

pub(crate) use credential::{Credential, CredentialSettings};
pub(crate) use forward::{Chunks, Outgoing};
pub(crate) use gateway::{Gateway, GatewayError, Journal};
pub(crate) use model_address::ModelAddress;
pub(crate) use pattern::HostPattern;
pub(crate) use upstream::UpstreamProxy;
