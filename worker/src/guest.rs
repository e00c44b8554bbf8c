//! Runs a loop as a WebAssembly guest. Build a `cdylib` for `wasm32-unknown-unknown` that exports `run`.

use std::io::{self, Read, Write};

use turnhost_wire::Codec;

use crate::Loop;

#[expect(unsafe_code)]
#[link(wasm_import_module = "turnhost")]
unsafe extern "C" {
    #[link_name = "read"]
    fn host_read(buffer: *mut u8, length: usize) -> usize;
    #[link_name = "write"]
    fn host_write(bytes: *const u8, length: usize) -> usize;
    #[link_name = "log"]
    fn host_log(bytes: *const u8, length: usize);
}

/// Runs `agent` on the host's pipe until it finishes. A panic's message goes to the log.
pub fn run(agent: impl Loop) {
    std::panic::set_hook(Box::new(|panic| log(&format!("{panic}\n"))));
    if let Err(error) = crate::run(agent, Codec::Bincode, HostPipe, HostPipe) {
        log(&format!("{error}\n"));
    }
}

/// Writes to the guest's stderr, whose tail the host reports if the guest fails.
#[expect(unsafe_code)]
pub fn log(text: &str) {
    // SAFETY: The host reads only the bytes of `text`.
    unsafe { host_log(text.as_ptr(), text.len()) }
}

struct HostPipe;

#[expect(unsafe_code)]
impl Read for HostPipe {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        // SAFETY: The host writes only within `buffer`.
        Ok(unsafe { host_read(buffer.as_mut_ptr(), buffer.len()) })
    }
}

#[expect(unsafe_code)]
impl Write for HostPipe {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        // SAFETY: The host reads only within `bytes`.
        Ok(unsafe { host_write(bytes.as_ptr(), bytes.len()) })
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}
