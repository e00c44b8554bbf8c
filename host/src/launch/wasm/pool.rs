//! The engines, and their pools of instances.
//!
//! Setting up a pool costs a system call for each slot, which a single run should not pay thousands of times.
//! So pools grow in steps, and each is set up when those before it are full. They are shared by the whole
//! process, whose address space they claim.

use std::sync::{
    OnceLock,
    atomic::{AtomicU32, Ordering::SeqCst},
};

use turnhost_contracts::limits::WORKER_MEMORY_BYTES_MAX;
use wasmtime::{Config, Engine, OptLevel, PoolingAllocationConfig, RegallocAlgorithm, Result};

use super::clock;

const POOL_SLOTS: [u32; 3] = [16, 256, 4096];
/// Wasmtime itself holds a free slot for a moment, to clear it of a module that is dropped.
const SPARE_SLOTS: u32 = 4;

/// The pools, and then an engine that allocates on demand.
pub(super) const ENGINES: usize = POOL_SLOTS.len() + 1;

pub(super) const TABLE_ELEMENTS_MAX: usize = 65_536;
const STACK_BYTES_MAX: usize = 1024 * 1024;

static POOLS: [OnceLock<Option<Engine>>; POOL_SLOTS.len()] = [const { OnceLock::new() }; _];
static TAKEN: [AtomicU32; POOL_SLOTS.len()] = [const { AtomicU32::new(0) }; _];
static ON_DEMAND: OnceLock<Result<Engine, String>> = OnceLock::new();

/// Room for one instance. Every slot's engine runs the same compiled code.
pub(super) struct PoolSlot {
    pub engine: &'static Engine,
    /// Which of the [`ENGINES`] that is.
    pub index: usize,
}

impl PoolSlot {
    pub(super) fn take() -> Result<Self, String> {
        for (index, slots) in POOL_SLOTS.into_iter().enumerate() {
            let Some(engine) = pool(index) else { break };
            if TAKEN[index].fetch_update(SeqCst, SeqCst, |taken| (taken < slots).then_some(taken + 1)).is_ok()
            {
                return Ok(Self { engine, index });
            }
        }
        let engine = ON_DEMAND.get_or_init(|| start(&on_demand()).map_err(|error| format!("{error:#}")));
        Ok(Self { engine: engine.as_ref()?, index: POOL_SLOTS.len() })
    }
}

impl Drop for PoolSlot {
    fn drop(&mut self) {
        if let Some(taken) = TAKEN.get(self.index) {
            taken.fetch_sub(1, SeqCst);
        }
    }
}

/// An engine that compiles quickly, for code that runs once.
pub(super) fn fast_compile_engine() -> Result<Engine> {
    start(
        on_demand()
            .cranelift_opt_level(OptLevel::None)
            .cranelift_regalloc_algorithm(RegallocAlgorithm::SinglePass),
    )
}

fn pool(index: usize) -> Option<&'static Engine> {
    let slots = POOL_SLOTS[index];
    let set_up = || {
        let mut pool = PoolingAllocationConfig::new();
        let total = slots + SPARE_SLOTS;
        pool.total_core_instances(total).total_memories(total).total_tables(total).total_stacks(total);
        pool.max_memory_size(WORKER_MEMORY_BYTES_MAX).table_elements(TABLE_ELEMENTS_MAX);
        start(config().allocation_strategy(pool))
            .inspect_err(|error| {
                tracing::warn!(
                    "wasm workers are allocated on demand, as a pool of {slots} does not fit: {error:#}"
                );
            })
            .ok()
    };
    POOLS[index].get_or_init(set_up).as_ref()
}

fn on_demand() -> Config {
    let mut config = config();
    // Where not even the first pool fits, address space is scarce: check bounds instead of reserving 4 GiB.
    if pool(0).is_none() {
        config.memory_reservation(0).memory_reservation_for_growth(16 << 20).memory_guard_size(64 << 10);
    }
    config
}

fn config() -> Config {
    let mut config = Config::new();
    config.epoch_interruption(true).max_wasm_stack(STACK_BYTES_MAX);
    config.wasm_multi_memory(false).wasm_memory64(false);
    // These tables serve only native debuggers, and would be checked and loaded at each start.
    config.generate_address_map(false).native_unwind_info(cfg!(windows));
    config
}

fn start(config: &Config) -> Result<Engine> {
    let engine = Engine::new(config)?;
    clock::drive(&engine)?;
    Ok(engine)
}
