//! The `command` drivers that come with the Python package. A table for one needs only what differs.

use std::path::Path;

use super::{DriverKind, DriverSettings, settings::WorkspaceMode};

/// Each one's name, with its provider's variables.
const DRIVERS: [(&str, &[&str]); 3] = [
    ("qemu", &[]),
    (
        "wandb",
        &[
            "WANDB_API_KEY",
            "WANDB_BASE_URL",
            "WANDB_ENTITY",
            "WANDB_PROJECT",
            "CWSANDBOX_API_KEY",
            "CWSANDBOX_BASE_URL",
        ],
    ),
    ("islo", &["ISLO_API_KEY", "ISLO_BASE_URL", "ISLO_COMPUTE_URL"]),
];

const PROGRAM_PREFIX: &str = "turnhost-driver-";

pub(super) fn names() -> impl Iterator<Item = &'static str> {
    DRIVERS.into_iter().map(|(name, _)| name)
}

pub(crate) fn is_providers_variable(name: &str) -> bool {
    DRIVERS.iter().any(|(_, variables)| variables.contains(&name))
}

/// The one whose program this is, with its variables.
pub(super) fn of_program(program: &str) -> Option<(&'static str, &'static [&'static str])> {
    let name = Path::new(program).file_name()?.to_str()?.strip_prefix(PROGRAM_PREFIX)?;
    DRIVERS.into_iter().find(|(known, _)| *known == name)
}

/// Fills in what the table of such a driver leaves out.
pub(super) fn complete(name: &str, mut settings: DriverSettings) -> DriverSettings {
    if settings.kind != DriverKind::Command {
        return settings;
    }
    if settings.program.is_empty() {
        settings.program.push(format!("{PROGRAM_PREFIX}{name}"));
    }
    if of_program(&settings.program[0]).is_some() {
        settings.workspace.get_or_insert(WorkspaceMode::Copy);
    }
    settings
}
