//! Works out what a worker's program needs in order to start.

use std::{
    ffi::{OsStr, OsString},
    io,
    path::{Path, PathBuf},
};

use turnhost_contracts::{Error, ErrorCode};

use super::{Provisions, child::JailPlan, venv};
use crate::{paths, process::search};

/// As much of a script's first line as the kernel reads.
const SHEBANG_BYTES_MAX: u64 = 256;

const LIBRARIES: &str = "/lib /lib64 /usr/lib /usr/lib64 /usr/local/lib /nix/store /etc/ld.so.cache \
                         /etc/ssl/openssl.cnf /sys/devices/system/cpu";
const LOADERS: &str = "/lib64/ld-linux-x86-64.so.2 /lib/ld-linux-aarch64.so.1 /lib/ld-musl-x86_64.so.1 \
                       /lib/ld-musl-aarch64.so.1";

/// Time zones, certificates, media types, locales and Perl's modules. A program that finds one of these and may not
/// open it usually fails.
const SYSTEM_DATA: &str = "/etc/localtime /etc/timezone /usr/share/zoneinfo /etc/os-release /etc/debian_version \
                           /etc/lsb-release /etc/ssl/certs /etc/ssl/cert.pem /etc/ca-certificates /etc/crypto-policies \
                           /etc/pki/ca-trust /etc/pki/tls/certs /etc/pki/tls/cert.pem /etc/pki/tls/openssl.cnf \
                           /usr/share/ca-certificates /usr/local/share/ca-certificates /etc/mime.types \
                           /etc/apache2/mime.types /etc/httpd/mime.types /etc/httpd/conf/mime.types \
                           /usr/local/etc/mime.types /usr/share/locale /usr/share/nodejs /usr/share/perl \
                           /usr/share/perl5 /usr/local/share/perl /usr/local/share/perl5";
/// The same in an installation that brings its own, as conda's does.
const INSTALLATION_DATA: &str = "share/zoneinfo share/perl5 ssl/cacert.pem ssl/cert.pem ssl/openssl.cnf";

pub(super) fn find_program(argv: &[OsString]) -> Result<PathBuf, Error> {
    let name = argv.first().map_or(OsStr::new(""), OsString::as_os_str);
    find(name).ok_or_else(|| {
        let message = format!(
            "the worker's program {name:?} is missing or not executable; install it, or give its path"
        );
        Error::new(ErrorCode::WorkerUnavailable, message)
    })
}

/// The command that runs `program`, and what that must be able to read and execute.
pub(super) fn plan(
    program: PathBuf,
    arguments: &[OsString],
    readable: &[PathBuf],
    provisions: &Provisions<'_>,
) -> io::Result<JailPlan> {
    let mut command = interpreter(&paths::read_start(&program, SHEBANG_BYTES_MAX)?).unwrap_or_default();
    command.push(program.clone().into());
    let runtime = PathBuf::from(&command[0]);
    command.extend_from_slice(arguments);

    let protected: Vec<_> = provisions.protected.iter().map(|path| paths::real(path)).collect();
    let grant = |wanted: Vec<PathBuf>| -> io::Result<Vec<PathBuf>> {
        let real = wanted.iter().filter_map(|path| path.canonicalize().ok());
        let parts: io::Result<Vec<_>> = real.map(|path| paths::carve(path, &protected)).collect();
        Ok(parts?.concat())
    };
    let mut plan = JailPlan::new();
    let mut libraries: Vec<_> = LIBRARIES.split(' ').map(PathBuf::from).collect();
    // A runtime keeps its standard library beside its `bin`.
    let real_runtime = paths::real(&runtime);
    let installation = real_runtime.parent().filter(|folder| folder.ends_with("bin")).and_then(Path::parent);
    libraries.extend(installation.map(|top| top.join("lib")));
    if provisions.homes.is_some() {
        let imports = venv::imports(&runtime)?;
        let mut data = imports.readable;
        for top in installation.into_iter().chain(imports.base.as_deref()) {
            data.extend(installation_data(top)?);
        }
        // The environment's own files chose these paths, and not the manifest.
        data.retain(|path| !paths::within(&paths::real(path), &protected));
        libraries.extend(SYSTEM_DATA.split(' ').map(PathBuf::from).chain(data));
        let listable = imports.listable.iter().map(|folder| paths::real(folder));
        let is_apart = |folder: &PathBuf| {
            !protected.iter().any(|closed| closed.starts_with(folder) || folder.starts_with(closed))
        };
        plan.listable = listable.filter(is_apart).collect();
    }
    let programs = LOADERS.split(' ').map(PathBuf::from).chain([program, runtime]);
    plan.argv = command;
    plan.variables.clone_from(provisions.variables);
    plan.readable = grant(libraries)?;
    plan.executable = grant(programs.chain(readable.iter().cloned()).collect())?;
    Ok(plan)
}

/// The libraries and data of the runtime that is installed in `top`.
fn installation_data(top: &Path) -> io::Result<Vec<PathBuf>> {
    let mut found: Vec<_> = INSTALLATION_DATA.split(' ').chain(["lib"]).map(|part| top.join(part)).collect();
    // Debian's is a link into `/etc`.
    let libraries = paths::entries(&top.join("lib"))?;
    let pythons =
        libraries.iter().filter(|entry| entry.file_name().as_encoded_bytes().starts_with(b"python3"));
    found.extend(pythons.map(|entry| entry.path().join("sitecustomize.py")));
    Ok(found)
}

/// Finds a program as a shell would. The worker itself has no `PATH` and another current folder.
fn find(name: &OsStr) -> Option<PathBuf> {
    if name.as_encoded_bytes().contains(&b'/') {
        return std::path::absolute(name).ok().filter(|path| search::is_executable(path));
    }
    let search_path = std::env::var_os("PATH")?;
    // A worker may not start other programs, as a shim does.
    search::find(name, &search_path).find(|path| !search::is_shim(path))
}

/// The command that the `start` of a script names, with `env` seen through.
fn interpreter(start: &[u8]) -> Option<Vec<OsString>> {
    let line = str::from_utf8(start.strip_prefix(b"#!")?.split(|byte| *byte == b'\n').next()?).ok()?;
    let mut words = line.split_whitespace().skip_while(|word| word.ends_with("/env") || *word == "-S");
    let program = find(words.next()?.as_ref())?;
    Some([program.into()].into_iter().chain(words.map(OsString::from)).collect())
}
