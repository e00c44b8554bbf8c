//! Says which of the host's variables toolchains get.

use std::{
    fs, io,
    path::{Path, PathBuf},
};

use super::{home::PYENV_HOOKS, java, lists, managers, name_of, search_path, secrets, user_home};
use crate::{
    paths,
    process::search,
    sandbox::{Spec, baseline::CommandVariables},
    secret::Variables,
};

/// They choose a version, an index or a format. Any may be in lower case, as npm's usually are.
const SETTINGS: &str = "RUSTUP_TOOLCHAIN UV_PYTHON MISE_ENV GOTOOLCHAIN GOFLAGS GOPROXY GOPRIVATE GONOPROXY GOSUMDB \
                        GONOSUMDB GOINSECURE PIP_INDEX_URL PIP_EXTRA_INDEX_URL PIP_TRUSTED_HOST UV_INDEX UV_INDEX_URL \
                        UV_EXTRA_INDEX_URL UV_DEFAULT_INDEX NPM_CONFIG_REGISTRY TZ LC_ALL";

/// They name a file of certificates to trust.
const CERTIFICATES: &str = "SSL_CERT_FILE CURL_CA_BUNDLE REQUESTS_CA_BUNDLE NODE_EXTRA_CA_CERTS PIP_CERT \
                            GIT_SSL_CAINFO CARGO_HTTP_CAINFO";

/// They name an installation that holds only code, whether or not it is on `PATH`.
const WHOLE: [&str; 2] = ["JAVA_HOME", "GOROOT"];

/// They look like the name of an installation, but commands must be able to write there.
const WRITTEN_TO: &str =
    "CARGO_HOME GEM_HOME PNPM_HOME COMPOSER_HOME DENO_DIR NPM_CONFIG_PREFIX XDG_BIN_HOME";

const LIBRARY_PATH: &str = "LD_LIBRARY_PATH";

/// The variables by which toolchains find themselves once `HOME` is no longer the user's. This blocks.
pub(in crate::sandbox) fn variables(spec: &Spec) -> io::Result<CommandVariables> {
    let host = &spec.host;
    let text = |path: &Path| path.to_string_lossy().into_owned();
    let mut variables = CommandVariables::new();
    for (name, value) in host.pairs().filter(|(_, value)| !value.is_empty()) {
        if lists(SETTINGS, &name.to_ascii_uppercase()) || managers::chooses_version(name) {
            variables.extend(secrets::without_login("", value).map(|value| (name.into(), value)));
        }
    }
    let whole = WHOLE.into_iter().filter_map(|name| Some((name, host.get(name)?)));
    variables.extend(installations(host).chain(whole).map(|(name, top)| (name.into(), top.into())));
    variables.extend(managers::installed(host).map(|(manager, root)| (manager.variable.into(), text(&root))));
    variables.extend(certificates(spec)?.into_iter().map(|(name, file)| (name.into(), text(&file))));
    let libraries: Vec<_> = library_folders(host).map(|folder| text(&folder)).collect();
    if !libraries.is_empty() {
        variables.insert(LIBRARY_PATH.into(), libraries.join(":"));
    }
    if variables.contains_key("MISE_DATA_DIR") {
        variables.extend(mise(spec)?);
    }
    if variables.contains_key("PYENV_ROOT") {
        variables.insert("PYENV_HOOK_PATH".into(), text(&spec.home().join(PYENV_HOOKS)));
    }
    variables.extend(java::options(spec)?);
    Ok(variables)
}

/// The variables that name the installation of a folder on `PATH`, such as `MAVEN_HOME` or `VIRTUAL_ENV`.
pub(super) fn installations(host: &Variables) -> impl Iterator<Item = (&str, &str)> {
    host.pairs().filter(|(name, value)| {
        let top = Path::new(value);
        let is_on_path = |folder: PathBuf| folder == top || folder.parent() == Some(top);
        ["_HOME", "ROOT", "_DIR", "_PREFIX", "_ENV"].iter().any(|end| name.ends_with(end))
            && !lists(WRITTEN_TO, name)
            && !name.starts_with("TURNHOST_")
            && !name.starts_with("GIT_")
            && !user_home(host).is_some_and(|home| home.starts_with(top))
            && search::folders(search_path(host).as_ref()).any(is_on_path)
    })
}

/// The folders that variables name, and that hold only code.
pub(super) fn whole_folders(host: &Variables) -> impl Iterator<Item = PathBuf> {
    WHOLE.into_iter().filter_map(|name| Some(host.get(name)?.into())).chain(library_folders(host))
}

fn library_folders(host: &Variables) -> impl Iterator<Item = PathBuf> {
    let folders = search::folders(host.get(LIBRARY_PATH).unwrap_or_default().as_ref());
    folders.filter(|folder| folder.ancestors().take(2).any(|part| lists("lib lib32 lib64", name_of(part))))
}

/// Each variable that names certificates, with its file.
pub(super) fn certificates(spec: &Spec) -> io::Result<Vec<(&'static str, PathBuf)>> {
    let mut found: Vec<(&str, PathBuf)> = Vec::new();
    for name in CERTIFICATES.split(' ') {
        let Some(file) = spec.host.get(name).map(Path::new).filter(|file| file.is_absolute()) else {
            continue;
        };
        let is_known = file.starts_with("/etc/ssl/certs") || found.iter().any(|(_, other)| other == file);
        if is_known || secrets::is_certificates(file)? {
            found.push((name, file.into()));
        }
    }
    Ok(found)
}

/// Has mise trust what the user has trusted, and pass over their own settings, which it may find above the workspace.
fn mise(spec: &Spec) -> io::Result<Vec<(String, String)>> {
    let records = managers::in_home(&spec.host, ".local/state/mise/trusted-configs");
    let records = records.map(|folder| paths::entries(&folder)).transpose()?.unwrap_or_default();
    let recorded = records.iter().filter_map(|record| fs::read_link(record.path()).ok());
    let named = search::folders(spec.host.get("MISE_TRUSTED_CONFIG_PATHS").unwrap_or_default().as_ref());
    let is_near = |path: &PathBuf| path.starts_with(&spec.workspace) || spec.workspace.starts_with(path);
    let trusted: Vec<_> = recorded.chain(named).filter(is_near).collect();
    let own = [".config/mise", ".config/mise.toml"].map(|path| Some(user_home(&spec.host)?.join(path)));
    let own = own.iter().flatten().filter(|path| path.exists()).map(|path| paths::real(path)).collect();
    let lists = [("MISE_TRUSTED_CONFIG_PATHS", trusted), ("MISE_IGNORED_CONFIG_PATHS", own)];
    let join = |(name, paths): (&str, Vec<PathBuf>)| {
        Some((name.to_owned(), std::env::join_paths(paths).ok()?.into_string().ok()?))
    };
    Ok(lists.into_iter().filter(|(_, paths)| !paths.is_empty()).filter_map(join).collect())
}

/// Spells the loopback hosts in `GOPROXY` so that Go sends them to the gateway, as it never does with the usual
/// spellings. The hosts in `direct`, which is `NO_PROXY`, stay as they are.
pub(in crate::sandbox) fn respell_for_go(indexes: &str, direct: &str) -> String {
    let spellings = [("127.0.0.1", "127.1"), ("localhost", "LOCALHOST")].into_iter();
    let proxied = spellings.filter(|(usual, _)| !direct.split(',').any(|name| name == *usual));
    proxied.fold(indexes.into(), |text, (usual, other)| {
        text.replace(&format!("//{usual}:"), &format!("//{other}:"))
    })
}
