//! Decides which of the machine's files a sandbox has.

use std::{
    collections::BTreeSet,
    io,
    path::{Path, PathBuf},
};

use turnhost_contracts::SandboxLevel;

use super::passwd;
use crate::{
    confine::layout::{Layout, TMP, covers},
    paths,
    sandbox::{
        Spec,
        repository::{self, RepositoryGrants},
        toolchain,
    },
};

const SYSTEM: &str = "/usr /bin /sbin /lib /lib32 /lib64 /nix/store /sys/devices/system/cpu \
                      /sys/kernel/mm/transparent_hugepage";

/// The parts of `/etc` that any program may need. [`toolchain::readable`] adds those of installed programs.
const ETC: &str = "alternatives bash.bashrc ca-certificates crypto-policies debian_version fonts gai.conf \
                   gitattributes group host.conf hosts inputrc ld.so.cache ld.so.conf ld.so.conf.d locale.alias localtime \
                   lsb-release magic man_db.conf manpath.config mime.types mtab nsswitch.conf os-release \
                   passwd pki/ca-trust pki/tls/cert.pem pki/tls/certs pki/tls/openssl.cnf profile protocols \
                   services shells ssl/cert.pem ssl/certs ssl/openssl.cnf terminfo timezone";

/// This blocks.
pub(super) fn layout(spec: &Spec) -> io::Result<Layout> {
    let mut layout = Layout::default();
    if spec.level == SandboxLevel::None {
        return Ok(layout);
    }
    let changeable = spec.changeable();
    let protected: Vec<_> = spec.protected.iter().chain([&spec.private]).map(|p| paths::real(p)).collect();
    let repository =
        if spec.preexisting { repository::grants(spec, &changeable)? } else { RepositoryGrants::default() };
    let mut grant = |wanted: Vec<PathBuf>| -> io::Result<BTreeSet<PathBuf>> {
        let existing = wanted.iter().filter(|path| path.exists());
        let resolved = existing.filter_map(|path| paths::resolve_grant(path, &changeable));
        let mut granted = BTreeSet::new();
        for found in resolved.filter(|found| !paths::within(&found.real, &protected)) {
            layout.links.extend(found.links);
            granted.extend(paths::carve(found.real, &protected)?);
        }
        Ok(granted)
    };
    let toolchains = toolchain::readable(spec)?;
    let mut readable =
        grant([system()?, toolchains, spec.allowances.readable.clone(), repository.readable].concat())?;
    let mut writable = grant([spec.allowances.writable.clone(), repository.writable].concat())?;
    writable.extend([spec.workspace.clone(), spec.home(), spec.tmp()]);
    readable.insert(spec.git_folder());
    readable.retain(|path| !covers(&writable, path));
    layout.readable = outermost(&readable);
    layout.writable = outermost(&writable);
    layout.pinned = repository.pinned.into_iter().filter(|path| covers(&writable, path)).collect();
    layout.frozen = repository.frozen.into_iter().filter(|path| covers(&writable, path)).collect();
    if spec.level == SandboxLevel::Full {
        layout.links.extend(spec.tmp_link().map(|link| (link, spec.tmp())));
        layout.replaced.insert(paths::real(passwd::FILE.as_ref()), passwd::text(spec)?);
        let has_machines_tmp = covers(&layout.readable, Path::new(TMP)) || covers(&writable, Path::new(TMP));
        layout.lasting_tmp = (!has_machines_tmp).then(|| spec.tmp());
        for file in repository::worktree_files(&layout.writable, &repository.git_folders)? {
            add_placeholder(&mut layout, &file);
        }
    }
    Ok(layout)
}

fn add_placeholder(layout: &mut Layout, file: &Path) {
    let Ok(found) = paths::resolve_own(file) else { return };
    if !found.real.is_file() || !found.real.ends_with(".git") {
        return;
    }
    let is_granted = |path: &Path| covers(&layout.readable, path) || covers(&layout.writable, path);
    layout.links.extend(found.links.into_iter().filter(|(link, _)| !is_granted(link)));
    if !is_granted(&found.real) {
        layout.placeholders.insert(found.real);
    }
}

fn outermost(grants: &BTreeSet<PathBuf>) -> BTreeSet<PathBuf> {
    grants
        .iter()
        .filter(|path| !path.parent().is_some_and(|parent| covers(grants, parent)))
        .cloned()
        .collect()
}

fn system() -> io::Result<Vec<PathBuf>> {
    let etc = Path::new("/etc");
    let mut paths: Vec<_> = SYSTEM.split(' ').map(PathBuf::from).collect();
    paths.extend(ETC.split(' ').map(|name| etc.join(name)));
    // Programs built on libgit2, such as cargo, stop if this file exists and is refused to them.
    let git_settings = etc.join("gitconfig");
    if !may_hold_secret(&paths::read_start(&git_settings, u64::MAX)?) {
        paths.push(git_settings);
    }
    Ok(paths)
}

fn may_hold_secret(git_settings: &[u8]) -> bool {
    let text = String::from_utf8_lossy(git_settings).to_lowercase();
    let has_login = text.split_whitespace().any(|word| word.contains("http") && word.contains('@'));
    has_login || ["extraheader", "pass", "token"].iter().any(|sign| text.contains(sign))
}
