//! Lets background jobs go on after their session, on a machine that is shared with commands.

use std::{
    fs::File,
    io::Read,
    os::{
        fd::{AsFd, AsRawFd, BorrowedFd},
        unix::fs::OpenOptionsExt,
    },
};

use rustix::event::{PollFd, PollFlags, Timespec};

/// The reading ends of the pipes that commands write to. A job would die of one that the host closed.
#[derive(Default)]
pub(super) struct JobOutputs(Vec<File>);

impl JobOutputs {
    /// Holds the pipe that has this writing end, and lets go of those that nothing writes to any more.
    pub(super) fn hold(&mut self, writer: impl AsFd) {
        self.0.retain(|reader| !is_hung_up(reader));
        let path = format!("/proc/self/fd/{}", writer.as_fd().as_raw_fd());
        self.0.extend(File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path));
    }

    pub(super) fn readers(&self) -> impl Iterator<Item = BorrowedFd<'_>> {
        self.0.iter().map(AsFd::as_fd)
    }

    /// Throws away some of what has been written.
    pub(super) fn discard(&mut self) {
        let mut chunk = [0; 16 * 1024];
        self.0.retain_mut(|reader| !matches!(reader.read(&mut chunk), Ok(0)));
    }
}

fn is_hung_up(reader: &File) -> bool {
    let mut polled = [PollFd::new(reader, PollFlags::empty())];
    rustix::event::poll(&mut polled, Some(&Timespec::default())).is_ok_and(|ready| ready > 0)
}
