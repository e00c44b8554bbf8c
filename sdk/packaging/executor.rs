//! The packages' static executor: the library alone, which takes the process over before `main`.

use std::process::ExitCode;

use turnhost as _;

fn main() -> ExitCode {
    eprintln!("only turnhost starts this program, inside a sandbox; name it as a driver's `executor`");
    ExitCode::from(2)
}
