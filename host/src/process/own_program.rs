//! This program's own files, which can run anywhere as a folder: its executable, its loader and its libraries.

use std::{io, path::PathBuf};

use turnhost_worker::BlindLoop;

/// The executable's name in that folder. Under this name it is an executor, and never reaches `main`.
pub(crate) const EXECUTOR: &str = "turnhost-executor";

/// A loop that is part of this program.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum RustLoop {
    Plain,
    Lean,
}

impl RustLoop {
    pub(crate) const ALL: [Self; 2] = [Self::Plain, Self::Lean];

    /// Another name of the executable, under which it is this loop, with the container as its only confinement.
    pub(crate) fn file_name(self) -> &'static str {
        match self {
            Self::Plain => "turnhost-rust-loop",
            Self::Lean => "turnhost-lean-loop",
        }
    }

    pub(crate) fn start(self) -> BlindLoop {
        match self {
            Self::Plain => BlindLoop::default(),
            Self::Lean => BlindLoop::lean(),
        }
    }
}

/// The architectures that a package has a static executor for.
pub(crate) const ARCHITECTURES: [&str; 2] = ["x86_64", "aarch64"];

/// A file or folder that the wheel, the npm package or the archive installed with this program.
pub(crate) fn packaged(name: &str) -> Option<PathBuf> {
    let program = std::env::current_exe().ok()?.canonicalize().ok()?;
    Some(program.parent()?.parent()?.join("lib/turnhost").join(name)).filter(|path| path.exists())
}

pub(crate) fn packaged_executor(architecture: &str) -> io::Result<PathBuf> {
    packaged(&format!("executor-{architecture}")).ok_or_else(|| {
        io::Error::other(format!(
            "this turnhost came with no executor for Linux on {architecture}; install it from a package, or set the \
             driver's `executor` to the path of one"
        ))
    })
}

/// The loader's name in that folder.
pub(crate) const LOADER: &str = "ld.so";

/// Each file's name in the folder, with where it is now.
#[cfg(target_os = "linux")]
#[expect(unsafe_code)]
pub(crate) fn files() -> io::Result<Vec<(String, PathBuf)>> {
    use std::{
        ffi::{CStr, OsStr, c_int, c_void},
        os::unix::ffi::OsStrExt,
    };

    type Objects = Vec<(u64, PathBuf)>;
    unsafe extern "C" fn note(object: *mut libc::dl_phdr_info, _: usize, objects: *mut c_void) -> c_int {
        // SAFETY: the C library lends a valid description, and `objects` is the vector below.
        let (object, objects) = unsafe { (&*object, &mut *objects.cast::<Objects>()) };
        if !object.dlpi_name.is_null() {
            // SAFETY: a name is a C string.
            let name = unsafe { CStr::from_ptr(object.dlpi_name) };
            objects.push((object.dlpi_addr as _, OsStr::from_bytes(name.to_bytes()).into()));
        }
        0
    }
    let mut objects = Objects::new();
    // SAFETY: `note` matches the vector, which outlives the call. Reading the auxiliary vector has no preconditions.
    let loader_address: u64 = unsafe {
        libc::dl_iterate_phdr(Some(note), (&raw mut objects).cast());
        libc::getauxval(libc::AT_BASE) as _
    };
    let mut files = vec![(EXECUTOR.to_owned(), PathBuf::from("/proc/self/exe"))];
    // The executable comes first, and the kernel's own library has no path.
    for (address, path) in objects.into_iter().skip(1).filter(|(_, path)| path.is_absolute()) {
        let own_name = path.file_name().unwrap_or_default().to_string_lossy().into_owned();
        files.push((if address == loader_address { LOADER.to_owned() } else { own_name }, path));
    }
    Ok(files)
}

/// This program cannot run on Linux, so the packaged executor takes its place.
#[cfg(not(target_os = "linux"))]
pub(crate) fn files() -> io::Result<Vec<(String, PathBuf)>> {
    Ok(vec![(EXECUTOR.to_owned(), packaged_executor(std::env::consts::ARCH)?)])
}
