//! The `command` driver: a program of the operator's own, with the four verbs of `docs/drivers.md`.

use std::path::PathBuf;

use async_trait::async_trait;
use turnhost_contracts::{Error, SandboxId};

use super::{AttachRequest, Attacher, Driver, PlaceName, program::DriverProgram};

pub(super) struct CommandDriver {
    pub program: DriverProgram,
    pub args: Vec<String>,
}

impl CommandDriver {
    async fn names(&self) -> Result<String, Error> {
        self.program.output("list its places", self.program.command(&["list"])).await
    }
}

#[async_trait]
impl Driver for CommandDriver {
    async fn check(&self, _image: Option<&str>) -> Result<Option<PathBuf>, Error> {
        self.names().await.map(|_| None)
    }

    async fn attach(&self, request: &AttachRequest<'_>) -> Result<Attacher, Error> {
        let AttachRequest { spec, place, bundle, .. } = request;
        let name = place.name();
        let verb = |verb, words: &[String]| {
            let mut command = self.program.command(&[verb, &name.to_string()]);
            command.args(words).env("TURNHOST_EXECUTOR", &bundle.folder);
            if !place.record.is_copied {
                command.env("TURNHOST_WORKSPACE", &spec.workspace);
            }
            command.envs(place.record.image.as_ref().map(|image| ("TURNHOST_IMAGE", image)));
            command
        };
        if !self.list(&name.owner).await?.contains(&name.sandbox) {
            self.program.output("create a place", verb("create", &self.args)).await?;
        }
        let own_folder = place.record.is_copied.then(|| format!("~/{name}").into());
        Ok(Attacher { command: verb("attach", &bundle.command), ends_place: false, own_folder })
    }

    async fn destroy(&self, name: &PlaceName) -> Result<(), Error> {
        let destroy = self.program.command(&["destroy", &name.to_string()]);
        self.program.output("destroy a place", destroy).await.map(drop)
    }

    async fn list(&self, owner: &str) -> Result<Vec<SandboxId>, Error> {
        Ok(self.names().await?.lines().filter_map(|name| PlaceName::sandbox_in(name.trim(), owner)).collect())
    }
}
