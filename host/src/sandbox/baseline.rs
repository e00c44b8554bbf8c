//! What every command starts with: a private home, a temporary folder and its variables.

use std::{
    collections::BTreeMap,
    fs::{self, DirBuilder},
    io,
    net::TcpListener,
    os::unix::fs::DirBuilderExt,
};

use super::{Listener, Spec, git_settings::GitSettings, toolchain};

/// Nothing may wait for a person. An editor that fails makes `git commit` without a message fail at once.
const UNATTENDED: [(&str, &str); 6] = [
    ("TERM", "dumb"),
    ("EDITOR", "false"),
    ("GIT_EDITOR", "false"),
    ("PAGER", "cat"),
    ("GIT_PAGER", "cat"),
    ("GIT_TERMINAL_PROMPT", "0"),
];

/// Git refuses to commit without an identity. A repository's own, or `GIT_AUTHOR_NAME` and its kin, win.
pub(super) const GIT_IDENTITY: &str = "[user]\n\tname = turnhost\n\temail = turnhost@localhost\n";

const GIT_OVERRIDES: &str = "GIT_CONFIG_PARAMETERS";

/// All layers of a command's environment, merged.
pub(crate) type CommandVariables = BTreeMap<String, String>;

impl Spec {
    pub(super) fn make_private_folders(&self) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(self.tmp())?;
        DirBuilder::new().recursive(true).mode(0o700).create(self.git_folder())?;
        match DirBuilder::new().mode(0o700).create(self.home()) {
            // Only a new home is safe to write in: commands may have left links in an old one.
            Ok(()) => fs::write(self.home().join(".gitconfig"), GIT_IDENTITY),
            Err(error) if error.kind() == io::ErrorKind::AlreadyExists => Ok(()),
            Err(error) => Err(error),
        }
    }

    /// All layers of the environment. `listener` is handed to the proxy, whose variables point at it.
    pub(super) fn variables(&self, git: GitSettings, listener: Option<TcpListener>) -> CommandVariables {
        let mut variables: CommandVariables = toolchain::variables(&self.host).into_iter().collect();
        let mut set = |name: &str, value: &str| variables.insert(name.into(), value.into());
        set("PATH", toolchain::search_path(&self.host));
        set("LANG", self.host.get("LANG").unwrap_or("C.UTF-8"));
        set("HOME", &self.home().to_string_lossy());
        set("TMPDIR", &self.short_tmp().to_string_lossy());
        if git.system_file.is_none() {
            // The machine's git settings may hold credentials, and git stops if it is refused them.
            set("GIT_CONFIG_NOSYSTEM", "1");
        }
        variables.extend(self.variables_in_place(git, listener.map(Listener::Socket)));
        variables
    }

    /// The layers that lie above a machine's or an image's own.
    pub(super) fn variables_in_place(
        &self,
        git: GitSettings,
        listener: Option<Listener>,
    ) -> CommandVariables {
        let mut variables: CommandVariables =
            UNATTENDED.map(|(name, value)| (name.into(), value.into())).into();
        if let Some(file) = git.system_file {
            variables.insert("GIT_CONFIG_SYSTEM".into(), file.to_string_lossy().into_owned());
        }
        variables.extend(self.env.pairs());
        if let (Some(egress), Some(listener)) = (&self.egress, listener) {
            variables.extend(egress.clone().serve(listener));
        }
        if !git.overrides.is_empty() {
            // The proxy uses this variable too.
            let mut overrides = git.overrides;
            overrides.extend(variables.remove(GIT_OVERRIDES).filter(|others| !others.is_empty()));
            variables.insert(GIT_OVERRIDES.into(), overrides.join(" "));
        }
        variables.extend(self.metadata.iter().map(|(name, value)| (name.to_string(), value.clone())));
        variables
    }
}
