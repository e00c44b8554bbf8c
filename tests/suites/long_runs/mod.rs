//! What keeps a run that is left alone within bounds, and on course.

mod briefing;
mod budgets;
mod compaction;
mod images;
mod instructions;
mod progress;
mod reading;
mod skills;
mod steering;

/// The blind loop, and Pi in wasm.
const LOOPS: [&str; 2] = ["rust", "pi"];
