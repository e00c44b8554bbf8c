//! Reads one of a host's settings.

use turnhost::Host;

/// The value of a setting in force.
pub fn setting(host: &Host, name: &str) -> Option<String> {
    host.settings().into_iter().find(|setting| setting.name == name)?.value
}
