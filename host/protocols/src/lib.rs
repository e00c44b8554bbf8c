//! turnhost's side of three standards, each on its library. This crate is a part of `turnhost`, and has no stable API.
//!
//! Those libraries are large and generic, and Rust compiles generic code in the crate that uses it. No function here is
//! generic or `async`, so their code is compiled once, in a crate that the release profile does not optimise.

#[cfg(feature = "acp")]
pub mod acp;
pub mod json_schema;
pub mod mcp;
