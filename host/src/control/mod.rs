//! Reaches a run from outside: approvals, results, steering and cancellation. All go through its inbox, so they
//! work from any process, and whether or not the run is being driven.

mod approvals;
mod diff;
mod inbox;
mod results;

pub use self::approvals::Answer;
pub(crate) use self::{
    approvals::decide,
    diff::diff,
    inbox::{cancel, steer},
    results::{claim_call, complete_call},
};
