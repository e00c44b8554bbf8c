//! Tells Java what other programs learn from `HOME` and `TMPDIR`, both of which it ignores.

use std::{io, path::Path};

use turnhost_contracts::SandboxLevel;

use super::{
    search_path,
    secrets::{Check, Inspector},
};
use crate::{
    process::search,
    sandbox::{Spec, baseline::JAVA_OPTIONS},
};

/// The machine's settings for Maven, and the folder in the sandbox's home that has their harmless part.
pub(super) const MAVEN_SETTINGS: &str = "/etc/maven/settings.xml";
pub(super) const MAVEN_COPY: &str = ".m2/machine";

/// Java prints a line whenever it is given options, so it gets none that it can do without.
pub(super) fn options(spec: &Spec) -> io::Result<Option<(String, String)>> {
    let is_on_path = || search::find("java", search_path(&spec.host).as_ref()).next().is_some();
    if spec.host.get("JAVA_HOME").is_none() && !is_on_path() {
        return Ok(None);
    }
    let mut properties = Vec::new();
    // The `full` level has its own `/etc/passwd` and `/tmp`.
    if spec.level != SandboxLevel::Full {
        properties.push(("user.home", spec.home()));
    }
    if spec.level == SandboxLevel::Reduced {
        properties.push(("java.io.tmpdir", spec.tmp()));
    }
    if needs_maven_copy(spec, &mut Inspector::new(spec))? {
        properties.push(("maven.conf", spec.home().join(MAVEN_COPY)));
    }
    let options: Vec<_> =
        properties.iter().map(|(name, path)| format!("-D{name}=\"{}\"", path.display())).collect();
    Ok((!options.is_empty()).then(|| (JAVA_OPTIONS.into(), options.join(" "))))
}

/// Whether the machine's settings are closed. Maven would then stop, or miss its mirrors.
pub(super) fn needs_maven_copy(spec: &Spec, inspector: &mut Inspector) -> io::Result<bool> {
    let file = Path::new(MAVEN_SETTINGS);
    let is_confined = spec.level != SandboxLevel::None && spec.host.get("PATH").is_some();
    Ok(is_confined && file.is_file() && !inspector.is_harmless(file, Check::Everything)?)
}
