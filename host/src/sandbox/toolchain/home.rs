//! Fills a sandbox's new home with the harmless part of the user's settings, and with links to what they installed.

use std::{
    fs, io,
    os::unix::fs::symlink,
    path::{Path, PathBuf},
};

use turnhost_contracts::SandboxLevel;

use super::{
    formats::{Filter, Format},
    java, managers,
    programs::Programs,
    project,
    secrets::{self, Inspector},
};
use crate::{paths, sandbox::Spec, text};

const SETTINGS_BYTES_MAX: u64 = 1024 * 1024;

/// A settings file. Any setting may hold a credential, or name a path that is outside, so only listed ones enter.
struct SettingsFile {
    /// In a home.
    path: &'static str,
    /// Other files that the tool reads, which the one at `path` overrides.
    others: &'static str,
    format: Format,
    /// The names of the settings, or of the tables or elements that hold them.
    kept: &'static str,
}

const MAVEN_KEPT: &str = "mirrors profiles activeProfiles pluginGroups";

const FILES: [SettingsFile; 9] = [
    SettingsFile {
        path: ".npmrc",
        others: "/etc/npmrc",
        format: Format::Ini,
        kept: "registry cafile strict-ssl audit fund engine-strict ignore-scripts legacy-peer-deps min-release-age \
               package-lock prefer-offline save-exact save-prefix update-notifier",
    },
    SettingsFile {
        path: ".config/pip/pip.conf",
        others: "/etc/xdg/pip/pip.conf /etc/pip.conf .pip/pip.conf",
        format: Format::Ini,
        kept: "index-url extra-index-url trusted-host cert timeout retries only-binary prefer-binary \
               require-virtualenv disable-pip-version-check",
    },
    SettingsFile {
        path: ".config/uv/uv.toml",
        others: "/etc/uv/uv.toml",
        format: Format::Toml,
        kept: "index index-url extra-index-url index-strategy allow-insecure-host exclude-newer link-mode native-tls \
               no-build pip prerelease python-downloads python-preference resolution system-certs",
    },
    SettingsFile {
        path: ".cargo/config.toml",
        others: ".cargo/config",
        format: Format::Toml,
        kept: "alias build cargo-new http net profile registries registry resolver source target term",
    },
    SettingsFile {
        path: ".config/go/env",
        others: "",
        format: Format::Ini,
        kept: "goproxy goprivate gonoproxy gosumdb gonosumdb goinsecure goflags gotoolchain cgo-enabled",
    },
    SettingsFile { path: ".m2/settings.xml", others: "", format: Format::Xml, kept: MAVEN_KEPT },
    SettingsFile {
        path: ".config/mise/config.toml",
        others: "/etc/mise/config.toml .config/mise.toml",
        format: Format::Toml,
        kept: "tools alias tool_alias settings",
    },
    SettingsFile { path: ".tool-versions", others: "", format: Format::Lines, kept: "" },
    SettingsFile { path: ".asdfrc", others: "", format: Format::Ini, kept: "legacy-version-file" },
];

/// Writes into `draft`, which no command can reach yet and which will become [`Spec::home`]. This blocks.
pub(in crate::sandbox) fn fill(spec: &Spec, draft: &Path) -> io::Result<()> {
    if super::user_home(&spec.host).is_none() {
        return Ok(());
    }
    let mut inspector = Inspector::new(spec);
    let home = NewHome { spec, draft, changeable: spec.changeable() };
    let above = project::settings_above(spec, &mut inspector)?.readable;
    for file in &FILES {
        let names = file.others.split_whitespace().chain([file.path]);
        let sources = names.filter_map(|name| managers::in_home(&spec.host, name));
        // Cargo joins the lists of all the files that it finds.
        let is_found_anyway = |source: &PathBuf| file.path.starts_with(".cargo") && above.contains(source);
        home.copy(sources.filter(|source| !is_found_anyway(source)), file.path, file.format, file.kept)?;
    }
    if java::needs_maven_copy(spec, &mut inspector)? {
        let (machine, copy) = (Path::new(java::MAVEN_SETTINGS), Path::new(java::MAVEN_COPY));
        home.copy([machine.into()], copy.join("settings.xml"), Format::Xml, MAVEN_KEPT)?;
        for name in ["logging", "toolchains.xml"] {
            symlink(machine.with_file_name(name), home.prepare(copy.join(name))?)?;
        }
    }
    home.link_python_packages()?;
    if managers::installed(&spec.host).any(|(manager, _)| manager.variable == "PYENV_ROOT") {
        fs::write(home.prepare(Path::new(PYENV_HOOKS).join("exec/no-rehash.bash"))?, NO_REHASH)?;
    }
    for (path, target) in Programs::find_in_home(spec, &mut inspector)?.into_iter().chain(browsers(spec)?) {
        // Nothing may be made through a link, which leads to the user's own files.
        if !path.ancestors().any(|above| draft.join(above).is_symlink()) {
            // A file of settings may have its place.
            _ = home.prepare(&path).and_then(|link| symlink(target, link));
        }
    }
    Ok(())
}

/// In the sandbox's home: the folder that `PYENV_HOOK_PATH` names.
pub(super) const PYENV_HOOKS: &str = ".pyenv.d";

/// pyenv rewrites its shims after each `pip install`, and fails that command if they are read-only.
const NO_REHASH: &str = "pyenv-rehash() { :; }\nexport -f pyenv-rehash\n";

/// The browsers that Playwright has downloaded: each path in a home, with the user's own.
pub(super) fn browsers(spec: &Spec) -> io::Result<Vec<(PathBuf, PathBuf)>> {
    const FOLDER: &str = ".cache/ms-playwright";
    let Some(folder) = managers::in_home(&spec.host, FOLDER) else { return Ok(Vec::new()) };
    // The profiles beside them hold cookies.
    let entries = paths::entries(&folder)?.into_iter();
    let browsers = entries.filter(|entry| entry.path().join("INSTALLATION_COMPLETE").exists());
    Ok(browsers.map(|entry| (Path::new(FOLDER).join(entry.file_name()), entry.path())).collect())
}

struct NewHome<'a> {
    spec: &'a Spec,
    draft: &'a Path,
    changeable: Vec<PathBuf>,
}

impl NewHome<'_> {
    /// Makes the folders on the way to `path`, and returns its place in the draft.
    fn prepare(&self, path: impl AsRef<Path>) -> io::Result<PathBuf> {
        let path = self.draft.join(path);
        path.parent().map_or(Ok(()), fs::create_dir_all).map(|()| path)
    }

    fn copy(
        &self,
        sources: impl IntoIterator<Item = PathBuf>,
        path: impl AsRef<Path>,
        format: Format,
        kept: &str,
    ) -> io::Result<()> {
        let mut texts = Vec::new();
        // A command could have aimed a link of its own at any file.
        for source in
            sources.into_iter().filter(|file| file.is_file() && paths::is_fixed(file, &self.changeable))
        {
            texts.push(text::decode(&paths::read_start(&source, SETTINGS_BYTES_MAX)?).0.into_owned());
        }
        let filter = Filter { kept, value: &|name, value| self.value(name, value) };
        match format.rewrite(&texts, &filter) {
            Some(text) if !text.is_empty() => fs::write(self.prepare(path)?, text),
            _ => Ok(()),
        }
    }

    /// What a setting's value is inside, if it has one there.
    fn value(&self, name: &str, value: &str) -> Option<String> {
        if name == "goproxy" {
            let indexes = secrets::without_login(name, value)?;
            let is_confined = self.spec.level != SandboxLevel::None;
            return Some(if is_confined { super::respell_for_go(&indexes, "") } else { indexes });
        }
        // The gateway is the proxy, a helper may fetch a credential, and a wrapper keeps its own state outside.
        if ["proxy", "provider", "wrapper"].iter().any(|end| name.ends_with(end)) {
            return None;
        }
        let path = value.strip_prefix("file://").unwrap_or(value);
        let is_inside = || {
            let path = Path::new(path);
            path.starts_with("/usr")
                || paths::within(path, &self.changeable)
                || paths::within(path, &self.spec.allowances.readable)
        };
        if !path.starts_with('/') && !path.starts_with("~/") || is_inside() {
            return secrets::without_login(name, value);
        }
        if path.starts_with("/etc/ssl/certs/") {
            return Some(value.into());
        }
        let file = managers::in_home(&self.spec.host, path.strip_prefix("~/").unwrap_or(path))?;
        if !paths::is_fixed(&file, &self.changeable) || !secrets::is_certificates(&file).ok()? {
            return None;
        }
        let copy = Path::new(".certificates").join(file.strip_prefix("/").ok()?.to_str()?.replace('/', "-"));
        fs::write(self.prepare(&copy).ok()?, fs::read(file).ok()?).ok()?;
        self.spec.home().join(copy).into_os_string().into_string().ok()
    }

    /// Lets Python find what `pip install --user` has put in the user's home, and still install into its own.
    fn link_python_packages(&self) -> io::Result<()> {
        let Some(folder) = managers::in_home(&self.spec.host, ".local/lib") else { return Ok(()) };
        for version in paths::entries(&folder)? {
            let packages = version.path().join("site-packages");
            if packages.is_dir() {
                let file = Path::new(".local/lib").join(version.file_name()).join("site-packages/user.pth");
                fs::write(self.prepare(file)?, packages.as_os_str().as_encoded_bytes())?;
            }
        }
        Ok(())
    }
}
