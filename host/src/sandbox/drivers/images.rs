//! Finds and builds images, with the engine that would run them.

use std::{path::Path, process::Stdio, time::Duration};

use serde_json::Value;
use turnhost_contracts::{Error, ErrorCode};

use super::{DriverChoice, DriverKind, Drivers, program::DriverProgram};

/// One image, whether or not its engine has it yet.
pub(crate) struct Image<'a> {
    engine: DriverProgram,
    name: &'a str,
}

impl<'a> Image<'a> {
    pub(crate) fn new(drivers: &Drivers, settings: &DriverChoice, name: &'a str) -> Result<Self, Error> {
        let choice = DriverChoice { driver: None, image: Some(name.to_owned()) }.over(settings);
        let (driver, _) = drivers.choose(&choice)?.unwrap_or_default();
        let table = drivers.settings(&driver)?;
        if table.kind != DriverKind::Container {
            let message = format!("the driver {driver} keeps no images; choose one of the kind container");
            return Err(Error::new(ErrorCode::InvalidSettings, message));
        }
        Ok(Self { engine: drivers.program(&driver, &table)?, name })
    }

    pub(crate) async fn inspect(&self) -> Result<Value, Error> {
        let inspect = self.engine.command(&["image", "inspect", self.name]);
        let output = self.engine.output(&format!("find the image {}", self.name), inspect).await?;
        serde_json::from_str::<[Value; 1]>(&output).map(|[image]| image).map_err(|error| {
            let message = format!("the engine's description of {} cannot be read: {error}", self.name);
            Error::new(ErrorCode::SandboxUnavailable, message)
        })
    }

    pub(crate) async fn build(
        &self,
        context: &Path,
        dockerfile: &Path,
        has_network: bool,
        limit: Duration,
    ) -> Result<(), Error> {
        // The engine starts in another folder.
        let absolute = |path: &Path| std::env::current_dir().unwrap_or_default().join(path);
        let mut build = self.engine.command(&["build", "--force-rm", "--tag", self.name]);
        build.args((!has_network).then_some("--network=none"));
        build.arg("--file").arg(absolute(dockerfile)).arg(absolute(context));
        // In its own format, Podman ignores SHELL and HEALTHCHECK.
        build.env("BUILDAH_FORMAT", "docker");
        self.engine.output_within("build the image", build, Stdio::null(), limit).await.map(drop)
    }
}
