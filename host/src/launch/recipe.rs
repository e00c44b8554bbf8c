//! What each lane is made from, and how.

use std::{
    ffi::{OsStr, OsString},
    path::{Path, PathBuf},
};

use turnhost_contracts::Isolation;

use super::{
    AgentProgram,
    cache::{Cache, digest},
    command,
    container::Contained,
    install::{BUN, BUN_GLUE, PI_BUNDLE, Package, pi_version},
    lane::{LEAN, Lane, PI, RUST},
    manifest::{Code, Granted, Manifest, read_file},
    wasm::Guest,
};
use crate::{jail::WorkerProgram, paths, process::own_program::RustLoop, sandbox::Environment};

/// An outside worker's module or bundle.
const CODE_BYTES_MAX: u64 = 64 * 1024 * 1024;

/// Equal recipes make the same worker, so code that the host compiles is held by value.
#[derive(PartialEq)]
pub(super) enum Recipe {
    RustInline(RustLoop),
    RustProcess(RustLoop),
    Command {
        folder: PathBuf,
        program: String,
        arguments: Vec<String>,
        readable: Vec<PathBuf>,
    },
    Module(Vec<u8>),
    Agent(AgentProgram),
    /// A bundle's text, or none for Pi.
    QuickJs(Option<Vec<u8>>),
    /// A bundle's path, or none for Pi.
    Bun(Option<PathBuf>),
    /// What would be a process on the host, in a container. Without an image, it is the driver's.
    Container {
        process: Box<Recipe>,
        image: Option<String>,
    },
}

/// A worker that can be started at once.
pub(super) enum Runnable {
    Inline(RustLoop),
    Process(WorkerProgram),
    Container(Contained),
    Wasm(Box<Guest>),
    /// Nothing to start: the run's sandbox does that.
    Agent,
}

impl Runnable {
    pub(super) fn program(&self) -> Option<&WorkerProgram> {
        match self {
            Self::Process(program) | Self::Container(Contained { program, .. }) => Some(program),
            Self::Inline(_) | Self::Wasm(_) | Self::Agent => None,
        }
    }
}

impl Recipe {
    pub(super) fn built_in(lane: &Lane) -> Option<Self> {
        let agent = if lane.worker == LEAN { RustLoop::Lean } else { RustLoop::Plain };
        match (lane.worker.as_str(), lane.isolation) {
            (PI, Isolation::Wasm) => Some(Self::QuickJs(None)),
            (PI, Isolation::Process) => Some(Self::Bun(None)),
            (PI, Isolation::Container) => Some(Self::Bun(None).in_container(None)),
            (RUST | LEAN, Isolation::Process) => Some(Self::RustProcess(agent)),
            (RUST | LEAN, Isolation::Container) => Some(Self::RustProcess(agent).in_container(None)),
            (RUST | LEAN, Isolation::None) => Some(Self::RustInline(agent)),
            _ => None,
        }
    }

    /// Reads an outside worker as it is now, with what its manifest grants, and its variables. This blocks.
    pub(super) fn outside(lane: &Lane) -> Result<(Self, Granted, Environment), String> {
        let manifest = Manifest::read(Path::new(&lane.worker))?;
        if !manifest.isolations().contains(&lane.isolation) {
            return Err(
                "its manifest no longer has that isolation; name the worker again to take its own".into()
            );
        }
        let Manifest { folder, code, image, granted, env, .. } = manifest;
        let read = |path: &Path| {
            read_file(path, CODE_BYTES_MAX)
                .map_err(|cause| format!("{cause}; restore it, or choose another worker"))
        };
        let recipe = match code {
            Code::Command { program, arguments, readable } => {
                Self::Command { folder, program, arguments, readable }
            }
            Code::Agent(agent) => Self::Agent(agent),
            Code::Wasm(path) => Self::Module(read(&path)?),
            Code::JavaScript(path) if lane.isolation == Isolation::Wasm => Self::QuickJs(Some(read(&path)?)),
            Code::JavaScript(path) => read(&path).map(|_| Self::Bun(Some(path)))?,
        };
        let is_contained = lane.isolation == Isolation::Container;
        Ok((if is_contained { recipe.in_container(image) } else { recipe }, granted, env))
    }

    fn in_container(self, image: Option<String>) -> Self {
        Self::Container { process: Box::new(self), image }
    }

    /// Whether a manifest chooses the program and its files.
    pub(super) fn is_command(&self) -> bool {
        match self {
            Self::Container { process, .. } => process.is_command(),
            _ => matches!(self, Self::Command { .. }),
        }
    }

    /// The lane's recipe, if it can be read. This blocks.
    pub(super) fn of(lane: &Lane) -> Option<Self> {
        Self::built_in(lane).or_else(|| Some(Self::outside(lane).ok()?.0))
    }

    /// Tells one loop's code from another's. A command may load any file, so it has no version. This blocks.
    pub(super) fn version(&self) -> Option<String> {
        match self {
            Self::RustInline(_) | Self::RustProcess(_) => Some(env!("CARGO_PKG_VERSION").to_owned()),
            Self::QuickJs(None) | Self::Bun(None) => pi_version(),
            Self::Module(code) | Self::QuickJs(Some(code)) => Some(digest([&code[..]])),
            Self::Bun(Some(path)) => Some(digest([&read_file(path, CODE_BYTES_MAX).ok()?[..]])),
            Self::Command { .. } | Self::Agent(_) => None,
            Self::Container { process, .. } => process.version(),
        }
    }

    /// What must be downloaded first.
    pub(super) fn packages(&self) -> &'static [Package] {
        match self {
            Self::QuickJs(_) => &[Package::Pi],
            Self::Bun(_) => &[Package::Pi, Package::Bun],
            Self::Container { process, .. } => process.packages(),
            _ => &[],
        }
    }

    /// Makes the worker, finding programs on `search_path`. This blocks.
    pub(super) fn build(&self, cache: &Cache, search_path: &OsStr) -> Result<Runnable, String> {
        Ok(match self {
            Self::Agent(_) => Runnable::Agent,
            Self::RustInline(agent) => Runnable::Inline(*agent),
            Self::RustProcess(agent) => Runnable::Process(WorkerProgram::RustLoop(*agent)),
            Self::Command { folder, program, arguments, readable } => Runnable::Process(command::resolve(
                program,
                arguments,
                readable.clone(),
                folder,
                search_path,
            )?),
            Self::Module(wasm) => Runnable::Wasm(Guest::module(cache, wasm)?.into()),
            Self::QuickJs(bundle) => {
                let runtime = Package::Pi.install(cache, search_path)?;
                let bundle = match bundle {
                    Some(bundle) => bundle,
                    None => &read_file(&runtime.join(PI_BUNDLE), CODE_BYTES_MAX)?,
                };
                Runnable::Wasm(Guest::javascript(cache, &runtime, bundle)?.into())
            }
            Self::Bun(bundle) => Runnable::Process(on_bun(cache, search_path, bundle.as_deref())?),
            Self::Container { process, image } => {
                let mut contained = match &**process {
                    Self::Command { folder, program, arguments, readable } => Contained::new(
                        command::resolve_for_image(program, arguments, readable.clone(), folder)?,
                    ),
                    Self::Bun(bundle) => Contained::with_libraries(
                        on_bun(cache, search_path, bundle.as_deref())?,
                        search_path,
                    )?,
                    Self::RustProcess(agent) => Contained::new(WorkerProgram::RustLoop(*agent)),
                    _ => return Err("it cannot run in a container".into()),
                };
                contained.image.clone_from(image);
                Runnable::Container(contained)
            }
        })
    }
}

fn on_bun(cache: &Cache, search_path: &OsStr, bundle: Option<&Path>) -> Result<WorkerProgram, String> {
    // A container has them at their real paths only.
    let runtime = paths::real(&Package::Pi.install(cache, search_path)?);
    let bun = paths::real(&Package::Bun.install(cache, search_path)?.join(BUN));
    let bundle = bundle.map_or_else(|| runtime.join(PI_BUNDLE), paths::real);
    let mut argv = vec![bun.clone().into()];
    // Bun would otherwise run what a `bunfig.toml` names, read `.env`, and fetch missing packages.
    argv.extend(["--no-install", "--config=/dev/null", "--no-env-file"].map(OsString::from));
    argv.extend([runtime.join(BUN_GLUE).into(), bundle.clone().into()]);
    // Bun lists the folder of the file that it runs.
    Ok(WorkerProgram::Command { argv, readable: vec![bun, runtime, bundle] })
}
