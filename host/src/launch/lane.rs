//! A lane: a worker with an isolation.

use std::{fmt, path::Path};

use turnhost_contracts::{Error, ErrorCode, Isolation, Visibility};

use super::manifest::{CheckHints, Manifest};
use crate::nearest::closest;

pub(super) const PI: &str = "pi";
pub(super) const RUST: &str = "rust";
pub(super) const LEAN: &str = "lean";

/// A worker's first lane is its default.
const BUILT_IN: [(&str, Isolation, Visibility); 9] = [
    (PI, Isolation::Wasm, Visibility::Resolved),
    (PI, Isolation::Process, Visibility::Resolved),
    (RUST, Isolation::Process, Visibility::Blind),
    (RUST, Isolation::None, Visibility::Blind),
    (LEAN, Isolation::Process, Visibility::Blind),
    (LEAN, Isolation::None, Visibility::Blind),
    (PI, Isolation::Container, Visibility::Resolved),
    (RUST, Isolation::Container, Visibility::Blind),
    (LEAN, Isolation::Container, Visibility::Blind),
];

/// Which loop runs, where, and what it may learn.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Lane {
    /// `pi`, `rust`, `lean`, or the absolute path of a manifest.
    pub worker: String,
    pub isolation: Isolation,
    pub visibility: Visibility,
}

impl Lane {
    /// The lane that `worker` names: `pi`, `rust`, `lean` or a manifest's path, with or without `:ISOLATION`.
    ///
    /// Alone, a worker gets its first isolation. This reads the manifest, and nothing else.
    pub(crate) fn resolve(worker: &str, isolation: Option<Isolation>) -> Result<Self, Error> {
        let (name, suffix) = split(worker.trim())?;
        if let (Some(suffix), Some(isolation)) = (suffix, isolation)
            && suffix != isolation
        {
            return Err(invalid(format!(
                "the lane {name}:{suffix} contradicts the isolation {isolation}; give only one of them"
            )));
        }
        let lanes = Self::of_worker(name)?;
        let Some(isolation) = suffix.or(isolation) else { return Ok(lanes[0].clone()) };
        lanes.iter().find(|lane| lane.isolation == isolation).cloned().ok_or_else(|| {
            let reason = match isolation {
                Isolation::None => "only the built-in Rust loops run unconfined",
                _ => "that worker has no such isolation",
            };
            let choices: Vec<_> = lanes.iter().map(Self::to_string).collect();
            invalid(format!("{name}:{isolation} is not a lane: {reason}; use {}", choices.join(" or ")))
        })
    }

    pub(crate) fn check_hints(&self) -> Result<CheckHints, Error> {
        if !is_path(&self.worker) {
            return Ok(CheckHints::default());
        }
        Ok(Manifest::read(Path::new(&self.worker)).map_err(invalid)?.check)
    }

    /// The lanes that need no manifest.
    pub(crate) fn built_in() -> Vec<Self> {
        BUILT_IN
            .map(|(worker, isolation, visibility)| Self { worker: worker.into(), isolation, visibility })
            .into()
    }

    /// The lanes of one worker. There is at least one.
    fn of_worker(name: &str) -> Result<Vec<Self>, Error> {
        let mut lanes = Self::built_in();
        lanes.retain(|lane| lane.worker.eq_ignore_ascii_case(name));
        if !lanes.is_empty() {
            return Ok(lanes);
        }
        if !is_path(name) {
            return Err(invalid(format!(
                "{name:?} is not a worker; did you mean {}? A worker is {PI}, {RUST}, {LEAN}, or the path of a manifest",
                nearest(name, [PI, RUST, LEAN])
            )));
        }
        let manifest = Manifest::read(Path::new(name)).map_err(invalid)?;
        let lane = |&isolation| Self {
            worker: manifest.path.clone(),
            isolation,
            visibility: manifest.granted.visibility,
        };
        Ok(manifest.isolations().iter().map(lane).collect())
    }
}

impl fmt::Display for Lane {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(&format!("{}:{}", self.worker, self.isolation))
    }
}

/// Takes `:ISOLATION` off the end. A path may hold colons of its own.
fn split(lane: &str) -> Result<(&str, Option<Isolation>), Error> {
    let Some((worker, suffix)) = lane.rsplit_once(':') else { return Ok((lane, None)) };
    match Isolation::from_name(suffix) {
        Some(isolation) => Ok((worker.trim(), Some(isolation))),
        None if is_path(suffix) => Ok((lane, None)),
        None => Err(invalid(format!(
            "{suffix:?} is not an isolation; did you mean {}? The isolations are wasm, process, container and none",
            nearest(suffix, Isolation::ALL.iter().map(|isolation| isolation.as_str()))
        ))),
    }
}

/// Whether `name` is that of a manifest, and not of a built-in worker.
pub(crate) fn is_path(name: &str) -> bool {
    name.contains(std::path::is_separator) || name.ends_with(".toml")
}

fn nearest<'a>(name: &str, choices: impl IntoIterator<Item = &'a str>) -> &'a str {
    closest(name, choices).unwrap_or_default().1
}

fn invalid(message: String) -> Error {
    Error::new(ErrorCode::InvalidSettings, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolved(worker: &str, isolation: Option<Isolation>) -> String {
        Lane::resolve(worker, isolation).map_or_else(|error| error.message, |lane| lane.to_string())
    }

    #[test]
    fn a_worker_alone_gets_its_first_isolation() {
        assert_eq!(resolved(" PI ", None), "pi:wasm");
        assert_eq!(resolved("rust", None), "rust:process");
        assert_eq!(resolved("Rust:None", None), "rust:none");
        assert_eq!(resolved("pi", Some(Isolation::Process)), "pi:process");
    }

    #[test]
    fn a_wrong_lane_is_refused_with_the_nearest_right_one() {
        assert!(resolved("rsut", None).contains("did you mean rust?"));
        assert!(resolved("pi:proces", None).contains("did you mean process?"));
        assert!(resolved("pi", Some(Isolation::None)).contains("use pi:wasm or pi:process"));
        assert!(resolved("rust:wasm", None).contains("use rust:process or rust:none"));
        assert!(resolved("pi:wasm", Some(Isolation::Process)).contains("contradicts"));
    }

    #[test]
    fn an_outside_worker_never_runs_in_process() {
        let folder = tempfile::tempdir().unwrap();
        let path = folder.path().canonicalize().unwrap().join("a:b.toml").display().to_string();
        std::fs::write(&path, "javascript = 'loop.js'").unwrap();
        assert_eq!(resolved(&path, None), format!("{path}:wasm"));
        assert_eq!(resolved(&format!("{path}:process"), None), format!("{path}:process"));
        assert!(resolved(&path, Some(Isolation::None)).contains("only the built-in Rust loop"));
        assert_eq!(Lane::resolve(&path, None).unwrap().visibility, Visibility::Blind);
    }
}
