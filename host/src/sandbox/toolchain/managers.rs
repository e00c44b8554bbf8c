//! The version managers whose installations every sandbox can read.

use std::path::{Path, PathBuf};

use super::user_home;
use crate::secret::Variables;

/// The parts of pyenv's root that its shims use. Most managers with shims have copied its layout.
pub(super) const SHIM_PARTS: &str =
    "bin shims libexec lib plugins versions version installs pyenv.d rbenv.d nodenv.d goenv.d jenv.d";

pub(super) struct Manager {
    /// The variable that names its root. Commands get it, so that a path means the same inside and outside.
    pub variable: &'static str,
    /// Its usual root, beneath the user's home.
    usual: &'static str,
    /// What holds code there. The rest may hold tokens.
    parts: &'static str,
}

const fn manager(variable: &'static str, usual: &'static str, parts: &'static str) -> Manager {
    Manager { variable, usual, parts }
}

const MANAGERS: [Manager; 11] = [
    // It tries to make the folders that it does not find.
    manager("RUSTUP_HOME", ".rustup", "toolchains settings.toml update-hashes downloads tmp"),
    manager("UV_PYTHON_INSTALL_DIR", ".local/share/uv/python", "."),
    manager("MISE_DATA_DIR", ".local/share/mise", "installs shims plugins migrations"),
    manager("ASDF_DATA_DIR", ".asdf", SHIM_PARTS),
    manager("PYENV_ROOT", ".pyenv", SHIM_PARTS),
    manager("RBENV_ROOT", ".rbenv", SHIM_PARTS),
    manager("NODENV_ROOT", ".nodenv", SHIM_PARTS),
    manager("GOENV_ROOT", ".goenv", SHIM_PARTS),
    manager("JENV_ROOT", ".jenv", SHIM_PARTS),
    manager("VOLTA_HOME", ".volta", "bin tools tmp cache log layout.v3 layout.v4"),
    manager("RYE_HOME", ".rye", "shims py self"),
];

/// Other folders beneath the user's home that hold only installations of Python.
const PYTHON_FOLDERS: &str = "miniconda3 anaconda3 miniforge3 mambaforge micromamba .conda/envs .pixi/envs \
                              .local/share/mamba .local/share/pdm/python .local/share/hatch/pythons \
                              .local/share/pypoetry/python";

impl Manager {
    pub(super) fn parts(&self, root: &Path) -> impl Iterator<Item = PathBuf> {
        self.parts.split(' ').map(move |part| root.join(part).components().collect())
    }
}

/// The managers that the user has, each with its root.
pub(super) fn installed(host: &Variables) -> impl Iterator<Item = (&'static Manager, PathBuf)> {
    MANAGERS.iter().filter_map(|manager| {
        let root = host.get(manager.variable).map(PathBuf::from).or_else(|| in_home(host, manager.usual))?;
        (root.is_absolute() && root.is_dir()).then_some((manager, root))
    })
}

/// Everywhere that a link which a command could have made may lead to.
pub(super) fn installation_folders(host: &Variables) -> Vec<PathBuf> {
    let others = PYTHON_FOLDERS.split(' ').filter_map(|folder| in_home(host, folder));
    let parts = installed(host).flat_map(|(manager, root)| manager.parts(&root).collect::<Vec<_>>());
    parts.chain(others).collect()
}

/// Whether a variable chooses a manager's version, as `PYENV_VERSION` and `MISE_NODE_VERSION` do.
pub(super) fn chooses_version(name: &str) -> bool {
    let family = |variable: &'_ str| variable.split('_').next().map(str::to_owned);
    name.ends_with("_VERSION") && MANAGERS.iter().any(|manager| family(manager.variable) == family(name))
}

/// Where the user has what is usually at `path` in a home.
pub(super) fn in_home(host: &Variables, path: &str) -> Option<PathBuf> {
    let moved = [
        (".config/mise/", "MISE_CONFIG_DIR"),
        (".config/", "XDG_CONFIG_HOME"),
        (".local/share/", "XDG_DATA_HOME"),
        (".local/state/", "XDG_STATE_HOME"),
        (".cache/", "XDG_CACHE_HOME"),
        (".cargo/", "CARGO_HOME"),
    ];
    let elsewhere = moved.into_iter().find_map(|(usual, variable)| {
        Some(Path::new(host.get(variable)?).join(path.strip_prefix(usual)?)).filter(|path| path.is_absolute())
    });
    elsewhere.or_else(|| Some(user_home(host)?.join(path)))
}
