//! The sources of the Pi worker, from which a host installs it. They hold no third-party code.

macro_rules! files {
    ($folder:literal: $($name:literal),+ $(,)?) => {
        &[$(($name, include_str!(concat!($folder, $name)))),+]
    };
}

/// The npm package of the worker and of the JavaScript runtimes' glue, as pairs of path and text.
pub const PACKAGE: &[(&str, &str)] = files!("../pi/":
    "package.json",
    "package-lock.json",
    "src/agent.ts",
    "src/host.ts",
    "src/main.ts",
    "src/messages.ts",
    "src/runtime/bun.ts",
    "src/runtime/framing.ts",
    "src/runtime/quickjs.ts",
    "src/shims.ts",
    "src/transcript.ts",
    "src/wire.ts",
);

/// The npm package that pins Bun. It stands apart because Bun is large, and only one lane needs it.
pub const BUN_PACKAGE: &[(&str, &str)] = files!("../pi/bun/": "package.json", "package-lock.json");

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lockfiles_pin_every_package_by_digest_and_name_no_registry() {
        for package in [PACKAGE, BUN_PACKAGE] {
            let (_, lockfile) = package.iter().find(|(path, _)| *path == "package-lock.json").unwrap();
            assert_eq!(
                lockfile.matches("\"integrity\"").count(),
                lockfile.matches("\"node_modules/").count()
            );
            assert!(!lockfile.contains("\"resolved\""));
        }
    }
}
