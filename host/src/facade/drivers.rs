//! The drivers that make sandboxes, and their images.

use std::{path::Path, time::Duration};

use serde::Serialize;
use turnhost_contracts::Error;

use super::Host;
use crate::sandbox::{Image, LOCAL};

/// A way to make sandboxes.
#[derive(Clone, Debug, Serialize)]
#[non_exhaustive]
pub struct DriverInfo {
    /// Its name, such as `podman`.
    pub driver: String,
    /// `local`, `container`, `ssh`, `command` or `kubernetes`.
    pub kind: String,
    /// The image that it uses unless another is named.
    pub image: Option<String>,
    /// Whether its program is there.
    pub installed: bool,
    /// Whether the settings choose it for new sandboxes.
    pub selected: bool,
}

impl Host {
    /// The built-in drivers, and those of the settings.
    pub fn drivers(&self) -> Vec<DriverInfo> {
        let drivers = &self.0.settings.drivers;
        let choice = &self.0.settings.driver_choice;
        let chosen = drivers.choose(choice).ok().map(|chosen| chosen.unwrap_or((LOCAL.to_owned(), None)));
        let (selected, selected_image) =
            chosen.unwrap_or_else(|| (choice.driver.clone().unwrap_or_default(), None));
        let describe = |name: &str| {
            let settings = drivers.settings(name).ok();
            let image = if name == selected { selected_image.clone() } else { None };
            DriverInfo {
                driver: name.to_owned(),
                kind: settings.as_ref().map_or(LOCAL, |settings| settings.kind.name()).to_owned(),
                image: image.or(settings.and_then(|settings| settings.image)),
                installed: name == LOCAL || drivers.open(name).is_ok(),
                selected: name == selected,
            }
        };
        [LOCAL].into_iter().chain(drivers.names()).map(describe).collect()
    }

    /// What `image inspect` says of an image, on the engine that would run it. It fails if the engine lacks the image.
    pub async fn inspect_image(&self, name: &str) -> Result<serde_json::Value, Error> {
        self.image(name)?.inspect().await.map_err(|error| self.0.masked(error))
    }

    /// Builds an image on the engine that would run it, and gives up after `limit`.
    ///
    /// The engine pulls base images that it lacks. Only with `has_network` do the Dockerfile's commands have its network.
    pub async fn build_image(
        &self,
        name: &str,
        context: &Path,
        dockerfile: &Path,
        has_network: bool,
        limit: Duration,
    ) -> Result<(), Error> {
        let built = self.image(name)?.build(context, dockerfile, has_network, limit).await;
        built.map_err(|error| self.0.masked(error))
    }

    fn image<'a>(&self, name: &'a str) -> Result<Image<'a>, Error> {
        Image::new(&self.0.settings.drivers, &self.0.settings.driver_choice, name)
    }
}
