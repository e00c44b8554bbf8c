//! What file tools reach beyond the workspace, where commands are not confined by this process.

use std::{
    io,
    path::{Path, PathBuf},
    sync::Arc,
};

use turnhost_executor::{Access, Reach};

use super::{Location, Spec, baseline::CommandVariables};
use crate::paths;

/// On the host, only what the settings allow. Inside a place, which is the confinement, everything.
pub(super) struct Allowed(pub Arc<Spec>);

impl Allowed {
    /// The variables that commands start with, unless they get a private home.
    fn inherited(&self) -> Option<&CommandVariables> {
        match &self.0.location {
            Location::Inside(variables) => Some(variables),
            _ => self.0.shared_machine.as_ref(),
        }
    }
}

impl Reach for Allowed {
    fn home(&self) -> Option<PathBuf> {
        self.inherited()?.get("HOME").map(PathBuf::from)
    }

    fn tmp(&self) -> Option<PathBuf> {
        Some(self.inherited()?.get("TMPDIR").map_or("/tmp", String::as_str).into())
    }

    /// The outermost such folder.
    fn root(&self, real: &Path, access: Access) -> io::Result<Option<PathBuf>> {
        let spec = &self.0;
        if let Location::Inside(_) = spec.location {
            return Ok(Some("/".into()));
        }
        if spec.protected.iter().chain([&spec.private]).any(|path| real.starts_with(paths::real(path))) {
            return Ok(None);
        }
        if spec.shared_machine.is_some() {
            // The host's own variables and memory are there.
            return Ok((!real.starts_with("/proc")).then(|| "/".into()));
        }
        let changeable = spec.changeable();
        let readable = spec.allowances.readable.iter().filter(|_| access == Access::Read);
        let granted = spec.allowances.writable.iter().chain(readable);
        let roots = granted.filter_map(|path| Some(paths::resolve_grant(path, &changeable)?.real));
        Ok(roots.filter(|root| real.starts_with(root)).min().as_deref().and_then(folder_of_grant))
    }
}

/// A grant may be of a single file.
pub(super) fn folder_of_grant(grant: &Path) -> Option<PathBuf> {
    if grant.is_dir() { Some(grant.into()) } else { grant.parent().map(Path::to_owned) }
}
