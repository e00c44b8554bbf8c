//! Sandboxes: where tools run.

/// One use of a sandbox.
pub(crate) struct Sandbox;
