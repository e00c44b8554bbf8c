//! A run: one task, the [`Driver`], around a pure state [`Machine`] and the [`Ledger`] of its thread.

mod clock;
mod driver;
mod feed;
mod ledger;
mod machine;
mod model_slot;
mod recover;
mod replay;
mod scribe;
#[cfg(test)]
mod sim;
mod tool_slots;

pub use self::replay::{Difference, Replayed};
pub(crate) use self::{
    clock::now,
    driver::{AccessRequest, Crew, Driver, wind_up},
    feed::{Feed, Published},
    ledger::{Ledger, json_bytes},
    machine::{Equipment, Machine},
    model_slot::ModelSlot,
    recover::{recall_all, recover, recover_before},
    replay::replay,
    scribe::Scribe,
    tool_slots::ToolSlots,
};
