//! Lists the drivers that make sandboxes.

use serde::Serialize;

use super::Host;
use crate::sandbox::LOCAL;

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
}
