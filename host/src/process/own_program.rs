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

#[cfg(not(target_os = "linux"))]
pub(crate) fn files() -> io::Result<Vec<(String, PathBuf)>> {
    Err(io::Error::other("this program is not built for Linux; set the driver's `executor` to one that is"))
}
