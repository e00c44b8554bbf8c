//! What a run needs beside its machine when an agent program takes the worker's place.

mod address;
mod delta;
mod slot;

pub(super) use self::delta::DeltaEncoder;
pub(crate) use self::slot::ProgramSlot;
