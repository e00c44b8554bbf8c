//! Answering the calls of a caller's own tools.

use std::time::Duration;

use turnhost_contracts::{Error, RunId};

use super::Host;
use crate::{control, tool::ToolOutput};

impl Host {
    /// Says that the caller begins a [deferred](crate::Turn::deferred_tool) call, given by its id or a unique prefix.
    ///
    /// The claim lasts for `duration`, at most 24 hours. `name` is the caller's own, and must be new for each attempt
    /// at the call: claiming again with it renews the claim, and any other name is a `conflict`. If the claim expires
    /// with no result, the call's outcome is `unknown`, unless its tool is safe to replay and so may be claimed anew.
    pub async fn claim_call(
        &self,
        run: RunId,
        call: impl ToString,
        name: impl Into<String>,
        duration: Duration,
    ) -> Result<(), Error> {
        control::claim_call(&self.0, run, &call.to_string(), name.into(), duration).await
    }

    /// Gives a deferred call its result, with or without a claim. A parked run then needs [`Host::resume`].
    ///
    /// The first result stands. Repeating it succeeds and changes nothing, and another is a `conflict`.
    pub async fn complete_call(
        &self,
        run: RunId,
        call: impl ToString,
        result: ToolOutput,
    ) -> Result<(), Error> {
        control::complete_call(&self.0, run, &call.to_string(), result).await
    }
}
