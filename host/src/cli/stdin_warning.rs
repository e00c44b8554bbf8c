//! Warns when input was piped to a command that does not read it.

use std::io::{self, IsTerminal};

use super::output::Console;

/// Checks stdin when it is made, and again when it is dropped, since the other side of a pipe may be slow to write.
///
/// It never reads or waits. A pipe may stay idle for good, and its input may be meant for a later command, as in a
/// shell's `while read` loop.
pub struct StdinWarning<'a> {
    console: &'a Console,
    remedy: &'static str,
    has_warned: bool,
}

impl<'a> StdinWarning<'a> {
    pub fn new(console: &'a Console, remedy: &'static str) -> Self {
        let mut warning = Self { console, remedy, has_warned: false };
        warning.check();
        warning
    }

    fn check(&mut self) {
        if !self.has_warned && !io::stdin().is_terminal() && has_unread_input() {
            self.has_warned = true;
            self.console.note(&format!("warning: the input on stdin is ignored; {}", self.remedy));
        }
    }
}

impl Drop for StdinWarning<'_> {
    fn drop(&mut self) {
        self.check();
    }
}

fn has_unread_input() -> bool {
    rustix::io::ioctl_fionread(io::stdin()).is_ok_and(|bytes| bytes > 0)
}
