//! Installs Pi and the JavaScript runtimes into the cache, from turnhost's own package or from the lockfiles that
//! the host carries.

use std::{
    ffi::{OsStr, OsString},
    fs::{self, File},
    io::{self, Read},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use turnhost_worker::pi;

use super::cache::{Cache, checksum, digest};
use crate::process::{own_program, search};

pub(super) const PI_BUNDLE: &str = "pi.js";
pub(super) const QUICKJS: &str = "quickjs.wasm";
pub(super) const QUICKJS_GLUE: &str = "quickjs.js";
pub(super) const BUN: &str = "bun";
pub(super) const BUN_GLUE: &str = "bun.js";

/// Each bundle, with its entry and the platform that it may assume.
const BUNDLES: [(&str, &str, &str); 3] = [
    (PI_BUNDLE, "src/main.ts", "neutral"),
    (QUICKJS_GLUE, "src/runtime/quickjs.ts", "neutral"),
    (BUN_GLUE, "src/runtime/bun.ts", "node"),
];

/// Lists an installation's files with their sizes and checksums.
const INVENTORY: &str = "inventory";

/// Reading all of Bun would take longer than starting it.
const CHECKED_BYTES_MAX: u64 = 1024 * 1024;

const STDERR_LINES_MAX: usize = 12;

/// The release of Pi's loop that the host pins.
pub(super) fn pi_version() -> Option<String> {
    let (_, manifest) = pi::PACKAGE.iter().find(|(path, _)| *path == "package.json")?;
    let manifest: serde_json::Value = serde_json::from_str(manifest).ok()?;
    manifest["dependencies"]["@earendil-works/pi-agent-core"].as_str().map(str::to_owned)
}

#[derive(Clone, Copy)]
pub(super) enum Package {
    /// The Pi bundle, QuickJS, and the glue for both runtimes. It is the same on every platform.
    Pi,
    Bun,
}

impl Package {
    /// The installation's name in the cache, which changes with its sources.
    pub(super) fn name(self) -> String {
        let digest =
            digest(self.sources().iter().flat_map(|(path, text)| [path.as_bytes(), text.as_bytes()]));
        match self {
            Self::Pi => format!("pi-{digest}"),
            Self::Bun => format!("bun-{}-{digest}", std::env::consts::ARCH),
        }
    }

    pub(super) fn is_installed(self, cache: &Cache) -> bool {
        self.is_intact(&cache.folder.join(self.name())) || self.packaged().is_some()
    }

    /// The folder of the installation, which is made if need be with the npm or Bun on `search_path`. This blocks.
    pub(super) fn install(self, cache: &Cache, search_path: &OsStr) -> Result<PathBuf, String> {
        let open = |folder: &Path| self.is_intact(folder).then(|| folder.to_owned());
        cache.entry(&self.name(), open, |folder| {
            if let Some(packaged) = self.packaged() {
                return self.copy(&packaged, folder).map_err(|error| cache.unwritable(error));
            }
            let mut installer = installer(search_path)?;
            (cache.progress)(match self {
                Self::Pi => "Installing Pi and QuickJS (first use only)",
                Self::Bun => "Installing Bun (first use only)",
            });
            let build = folder.with_file_name("build");
            self.unpack(&build)
                .and_then(|()| fs::create_dir(folder))
                .map_err(|error| cache.unwritable(error))?;
            run(installer.current_dir(&build)).map_err(|cause| {
                format!("{cause}\nCheck the network and the registry's settings, or set TURNHOST_WORKER=rust")
            })?;
            let (built, name) = match self {
                Self::Pi => (bundle(&build, folder)?, QUICKJS),
                Self::Bun => (platform_file(&build, "@oven", "bin/bun")?, BUN),
            };
            fs::rename(built, folder.join(name))
                .and_then(|()| fs::write(folder.join(INVENTORY), self.inventory(folder)?))
                .map_err(|error| cache.unwritable(error))
        })
    }

    /// The installation that came with this program, if one did.
    fn packaged(self) -> Option<PathBuf> {
        own_program::packaged(&self.name()).filter(|folder| self.is_intact(folder))
    }

    fn copy(self, from: &Path, to: &Path) -> io::Result<()> {
        fs::create_dir(to)?;
        self.files()
            .iter()
            .chain(&[INVENTORY])
            .try_for_each(|name| fs::copy(from.join(name), to.join(name)).map(drop))
    }

    fn files(self) -> &'static [&'static str] {
        match self {
            Self::Pi => &[PI_BUNDLE, QUICKJS, QUICKJS_GLUE, BUN_GLUE],
            Self::Bun => &[BUN],
        }
    }

    fn sources(self) -> &'static [(&'static str, &'static str)] {
        match self {
            Self::Pi => pi::PACKAGE,
            Self::Bun => pi::BUN_PACKAGE,
        }
    }

    fn unpack(self, build: &Path) -> io::Result<()> {
        self.sources().iter().try_for_each(|(path, text)| {
            let path = build.join(path);
            fs::create_dir_all(path.parent().unwrap_or(build))?;
            fs::write(path, text)
        })
    }

    fn is_intact(self, folder: &Path) -> bool {
        let Ok(stored) = fs::read_to_string(folder.join(INVENTORY)) else { return false };
        self.inventory(folder).is_ok_and(|found| found == stored)
    }

    fn inventory(self, folder: &Path) -> io::Result<String> {
        let line = |name: &&str| {
            let file = File::open(folder.join(name))?;
            let bytes = file.metadata()?.len();
            Ok(format!("{name} {bytes} {:08x}\n", checksum(file.take(CHECKED_BYTES_MAX))?))
        };
        self.files().iter().map(line).collect()
    }
}

/// A command that installs exactly what the lockfile names, and runs none of it.
fn installer(search_path: &OsStr) -> Result<Command, String> {
    let npm: &[&str] = &[
        "ci",
        "--omit=dev",
        "--include=optional",
        "--engine-strict=false",
        "--no-audit",
        "--no-fund",
        "--loglevel=error",
    ];
    let bun: &[&str] =
        &["install", "--frozen-lockfile", "--production", "--backend=copyfile", "--linker=hoisted"];
    let (program, arguments) = [("npm", npm), ("bun", bun)]
        .into_iter()
        .find_map(|(name, arguments)| Some((search::find(name, search_path).next()?, arguments)))
        .ok_or(
            "it must be installed first, and neither npm nor Bun is on PATH; install one of them, or set \
             TURNHOST_WORKER=rust",
        )?;
    let mut command = Command::new(program);
    command.args(arguments).arg("--ignore-scripts").env("PATH", search_path);
    // It needs the user's settings for registries and proxies, and none of the host's keys.
    for (name, _) in std::env::vars_os() {
        if name.to_str().is_some_and(|name| name.starts_with("TURNHOST_") || name.ends_with("_API_KEY")) {
            command.env_remove(name);
        }
    }
    Ok(command)
}

/// Writes the bundles to `folder`, and returns where QuickJS is.
fn bundle(build: &Path, folder: &Path) -> Result<PathBuf, String> {
    // The executable itself, since its wrapper needs Node.
    let esbuild = platform_file(build, "@esbuild", "bin/esbuild")?;
    for (name, entry, platform) in BUNDLES {
        let mut outfile = OsString::from("--outfile=");
        outfile.push(folder.join(name));
        let format = if platform == "node" { "--format=cjs" } else { "--format=iife" };
        run(Command::new(&esbuild)
            .env_clear()
            .current_dir(build)
            .args([entry, "--bundle", format, "--main-fields=module,main", "--tsconfig-raw={}"])
            .args(["--minify-syntax", "--log-level=error", &format!("--platform={platform}")])
            .arg(outfile))?;
    }
    Ok(build.join("node_modules/quickjs-wasi").join(QUICKJS))
}

/// A file of the one package in `scope` that the installer chose for this platform.
fn platform_file(build: &Path, scope: &str, file: &str) -> Result<PathBuf, String> {
    let packages = fs::read_dir(build.join("node_modules").join(scope)).into_iter().flatten().flatten();
    packages.map(|package| package.path().join(file)).find(|path| path.is_file()).ok_or_else(|| {
        format!(
            "no {scope} package was installed for this platform; check the network, or choose another lane"
        )
    })
}

fn run(command: &mut Command) -> Result<(), String> {
    let program = command.get_program().display().to_string();
    let output = command
        .stdin(Stdio::null())
        .output()
        .map_err(|error| format!("{program} does not start: {error}"))?;
    if output.status.success() {
        return Ok(());
    }
    let stderr = String::from_utf8_lossy(&output.stderr);
    let lines: Vec<_> = stderr.lines().take(STDERR_LINES_MAX).collect();
    Err(format!("{program} failed ({}):\n{}", output.status, lines.join("\n")))
}
