//! turnhost's content-blind agent loops, and the kit for writing other loops in Rust.
//!
//! A loop is a pure state machine that implements [`Loop`]. [`run`] connects one to a byte pipe.

mod blind;
#[cfg(any(target_arch = "wasm32", doc))]
pub mod guest;
mod lean;
#[doc(hidden)]
pub mod pi;
mod pipe;

pub use blind::BlindLoop;
pub use pipe::{Loop, run};
pub use turnhost_wire as wire;

/// The sources of the built-in Rust loops, for the digest that a host gives them.
#[doc(hidden)]
pub const LOOP_SOURCES: &[&str] = &[include_str!("blind.rs"), include_str!("lean.rs")];
