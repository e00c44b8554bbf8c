//! The blind loop as a WebAssembly guest. `tests/wasm-guest` builds it, and `worker.toml` is its manifest.

/// What the host calls.
#[cfg(target_arch = "wasm32")]
#[expect(unsafe_code)]
// SAFETY: Nothing else in the module has this name.
#[unsafe(no_mangle)]
pub extern "C" fn run() {
    turnhost_worker::guest::run(turnhost_worker::BlindLoop::default());
}
