//! Gives file tools, which run in the host's process, the same files as confined commands.

use std::{
    io,
    path::{Path, PathBuf},
    sync::{Arc, OnceLock},
};

use turnhost_executor::{Access, Reach};

use super::{explain, grants};
use crate::{
    confine::layout::{Layout, TMP},
    sandbox::{
        Spec,
        reach::{Allowed, folder_of_grant},
    },
};

pub(super) struct ConfinedView {
    spec: Arc<Spec>,
    /// Worked out for the first path that leaves the workspace.
    layout: OnceLock<Layout>,
}

impl ConfinedView {
    pub(super) fn new(spec: Arc<Spec>) -> Self {
        Self { spec, layout: OnceLock::new() }
    }

    fn layout(&self) -> io::Result<&Layout> {
        if let Some(layout) = self.layout.get() {
            return Ok(layout);
        }
        self.spec.make_private_folders()?;
        let layout = grants::layout(&self.spec)?;
        Ok(self.layout.get_or_init(|| layout))
    }
}

impl Reach for ConfinedView {
    fn home(&self) -> Option<PathBuf> {
        Some(self.spec.home())
    }

    fn tmp(&self) -> Option<PathBuf> {
        Some(self.spec.tmp())
    }

    fn alias(&self, path: &Path, is_final: bool) -> io::Result<Option<PathBuf>> {
        if self.spec.tmp_link().is_some_and(|link| link == path) {
            return Ok(Some(self.spec.tmp()));
        }
        // On the way to a grant that lies in the machine's `/tmp`, that folder is still the machine's.
        let is_entry = path.parent() == Some(Path::new(TMP));
        if !(is_entry || is_final && path == Path::new(TMP)) {
            return Ok(None);
        }
        let layout = self.layout()?;
        let own = layout.lasting_tmp.as_ref().filter(|_| !is_entry || !layout.has_anything_in(path));
        Ok(own.map(|own| own.iter().chain(path.iter().skip(2)).collect()))
    }

    fn root(&self, real: &Path, access: Access) -> io::Result<Option<PathBuf>> {
        if let Some(root) = Allowed(self.spec.clone()).root(real, access)? {
            return Ok(Some(root));
        }
        let layout = self.layout()?;
        // The rest of what commands may write is the repository's own data.
        let own = [self.spec.home(), self.spec.tmp()];
        let readable = layout.readable.iter().chain(&layout.writable).filter(|_| access == Access::Read);
        let grant = own.iter().chain(readable).find(|grant| real.starts_with(grant));
        if grant.is_none() && explain::is_in_closed_tmp(&self.spec, real) {
            return Err(io::Error::other(explain::closed_tmp(&self.spec).trim_end_matches('.')));
        }
        Ok(grant.and_then(|grant| folder_of_grant(grant)))
    }
}
