//! Sends the executor to a place that mounts nothing of the host's, through a shell there.

use std::{fs, io, process::Command};

use turnhost_contracts::Error;

use super::{Bundle, program::DriverProgram};
use crate::sandbox::errors::unavailable;

/// Sends the executor unless the place has it, and gives its folder there. `shell` gives the command that runs a
/// script in the place. No script has a single quote. `place` completes "cannot reach".
pub(super) async fn provide(
    program: &DriverProgram,
    bundle: &Bundle,
    place: &str,
    shell: impl Fn(&str) -> Command,
) -> Result<String, Error> {
    let folder = format!("executors/{}", bundle.stamp);
    let look = shell(&format!("test -f {folder}/complete || echo bare"));
    let found = program.output(&format!("reach {place}"), look).await?;
    if !found.lines().any(|line| line == "bare") {
        return Ok(folder);
    }
    let unreadable = |error| unavailable("cannot read the executor", error);
    for (index, name) in bundle.files.iter().enumerate() {
        let file = fs::File::open(bundle.folder.join(name)).map_err(unreadable)?;
        // To `cat`, a connection that is cut looks like the end of the file.
        let size = file.metadata().map_err(unreadable)?.len();
        let ending = if index + 1 == bundle.files.len() { " && : > complete" } else { "" };
        let script = format!(
            "mkdir -p {folder}; cd {folder}; cat > draft-$$; test $(wc -c < draft-$$) = {size} || {{ rm draft-$$; exit 1; }}; \
             chmod 555 draft-$$; mv -f draft-$$ \"{name}\"{ending} && echo sent"
        );
        // kubectl exits with 0 when its stream is cut.
        let said = program.output_for("send the executor", shell(&script), file.into()).await?;
        if !said.lines().any(|line| line == "sent") {
            return Err(unavailable("cannot send the executor", io::Error::other("the connection was cut")));
        }
    }
    Ok(folder)
}
