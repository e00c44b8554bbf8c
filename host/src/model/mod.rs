//! Models: the trait that embedders implement, and the providers that turnhost speaks to.
//!
//! A model makes one attempt and classifies its failure. Retries, budgets and compaction are the run's.

mod contract;

pub use contract::{Delta, Model, ModelError, ModelInfo, ModelReply, ModelRequest, Prices};
pub(crate) use contract::{FailureKind, ProposedCall, RequestCache};
