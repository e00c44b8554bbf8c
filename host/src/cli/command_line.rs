//! Keeps the prompt out of the list of processes, where an agent's `pkill -f` on a word of its task would find the host.

use std::{fs, os::unix::fs::FileExt};

/// Overwrites each argument that equals `text` with blanks. It does nothing on a system without `/proc`.
pub fn blank_out(text: &str) {
    let overwrite = || {
        // The 48th field is the arguments' address, and the name in brackets is the second.
        let stat = fs::read_to_string("/proc/self/stat").ok()?;
        let mut address: u64 = stat.rsplit_once(") ")?.1.split(' ').nth(45)?.parse().ok()?;
        let memory = fs::File::options().write(true).open("/proc/self/mem").ok()?;
        for (index, argument) in fs::read("/proc/self/cmdline").ok()?.split(|byte| *byte == 0).enumerate() {
            if index > 0 && argument == text.as_bytes() {
                memory.write_all_at(&vec![b' '; argument.len()], address).ok()?;
            }
            address += argument.len() as u64 + 1;
        }
        Some(())
    };
    _ = overwrite();
}
