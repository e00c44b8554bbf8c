//! The `turnhost` binary. Its front ends are outside the library, so they can use only what an embedder can.

mod acp;
mod api;
mod bench;
mod cli;
#[cfg(test)]
#[expect(dead_code, reason = "the library uses the rest")]
mod fuzz;
mod parse;
mod printable;
mod questions;
mod server_name;
mod set_if;
mod setting;
mod text;

fn main() -> std::process::ExitCode {
    cli::main()
}
