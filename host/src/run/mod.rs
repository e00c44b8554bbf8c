//! A run: one task, the [`RunDriver`], around a pure state [`Machine`] and the [`Ledger`] of its thread.

mod backoff;
mod clock;
mod conversation;
mod driver;
mod event_bus;
mod journal_writer;
mod ledger;
mod machine;
mod model_slot;
mod program;
mod recover;
mod replay;
#[cfg(test)]
mod sim;
mod thread_cache;
mod tool_slots;
mod trace;

pub use self::replay::{Difference, Replayed};
pub(crate) use self::{
    backoff::Backoffs,
    clock::now,
    conversation::{check_conversation, shape_of},
    driver::{AccessRequest, DriverIo, GreetedWorker, RunDriver, RunSignals, finish_cancelled, finish_undo},
    event_bus::{EventBus, Published},
    journal_writer::JournalWriter,
    ledger::{Ledger, Question, RunState, json_bytes, reply_tokens, tokens_of},
    machine::{HOST_NOTE_HEADING, Machine, MachineConfig, RESTORE_HEADING, late_start, output_instructions},
    model_slot::ModelSlot,
    program::ProgramSlot,
    recover::{load_contents, read_latest_step, read_run, recover},
    replay::replay,
    thread_cache::ThreadCache,
    tool_slots::ToolSlots,
};
