//! Process groups, for where no subreaper can hold a tree of processes together.

use rustix::process::{Pid, Signal, kill_process_group};

/// The group that a child leads. Dropping this kills it, so do that before its id can become another's.
pub(crate) struct ProcessGroup(Pid);

impl ProcessGroup {
    pub(crate) fn led_by(child: &tokio::process::Child) -> Option<Self> {
        child.id().and_then(|id| Pid::from_raw(id as i32)).map(Self)
    }
}

impl Drop for ProcessGroup {
    fn drop(&mut self) {
        _ = kill_process_group(self.0, Signal::KILL);
    }
}
