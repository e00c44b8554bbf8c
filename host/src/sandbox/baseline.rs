//! What every command starts with: a private home, a temporary folder and its variables.

use std::{
    collections::BTreeMap,
    fs::{self, DirBuilder, Permissions},
    io,
    net::TcpListener,
    os::unix::fs::{DirBuilderExt, PermissionsExt},
};

use super::{
    Listener, Spec,
    git_settings::{self, GitSettings},
    toolchain,
};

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

/// Every Java reads its options from this, and of two that clash takes the later.
pub(crate) const JAVA_OPTIONS: &str = "JAVA_TOOL_OPTIONS";

pub(super) struct Baseline {
    variables: CommandVariables,
    git: GitSettings,
}

/// Puts a layer on top of `variables`. Java's options add up, since several layers have some.
pub(super) fn overlay(variables: &mut CommandVariables, layer: impl IntoIterator<Item = (String, String)>) {
    for (name, value) in layer {
        match variables.get_mut(&name) {
            Some(options) if name == JAVA_OPTIONS => options.extend([" ", &value]),
            _ => _ = variables.insert(name, value),
        }
    }
}

/// Lets Go reach an allowed index on the host's loopback. `variables` have the gateway's.
fn lead_go_to_the_gateway(variables: &mut CommandVariables) {
    if let (Some(indexes), Some(direct)) = (variables.get("GOPROXY"), variables.get("NO_PROXY")) {
        variables.insert("GOPROXY".into(), toolchain::respell_for_go(indexes, direct));
    }
}

impl Spec {
    pub(super) fn make_private_folders(&self) -> io::Result<()> {
        DirBuilder::new().recursive(true).mode(0o700).create(self.tmp())?;
        DirBuilder::new().recursive(true).mode(0o700).create(self.git_folder())?;
        if self.home().exists() {
            return Ok(());
        }
        // Only a home that commands cannot reach yet is safe to write in: they may leave links there.
        let draft =
            tempfile::Builder::new().permissions(Permissions::from_mode(0o700)).tempdir_in(&self.private)?;
        fs::write(draft.path().join(".gitconfig"), GIT_IDENTITY)?;
        if self.shared_machine.is_none() {
            toolchain::fill_home(self, draft.path())?;
        }
        match fs::rename(draft.path(), self.home()) {
            // Another session was quicker.
            Err(_) if self.home().exists() => Ok(()),
            renamed => renamed,
        }
    }

    /// What commands get from this machine. The private folders must exist. This blocks.
    pub(super) fn baseline(&self) -> io::Result<Baseline> {
        if let Some(inherited) = &self.shared_machine {
            let mut variables = inherited.clone();
            variables.entry("PATH".into()).or_insert_with(|| toolchain::search_path(&self.host).into());
            // Git falls back on this, so an identity in the machine's settings wins.
            variables.entry("EMAIL".into()).or_insert_with(|| "turnhost@localhost".into());
            return Ok(Baseline { variables, git: GitSettings::default() });
        }
        let git = git_settings::copy(self)?;
        let mut variables = toolchain::variables(self)?;
        let mut set = |name: &str, value: &str| variables.insert(name.into(), value.into());
        set("PATH", toolchain::search_path(&self.host));
        set("LANG", self.host.get("LANG").unwrap_or("C.UTF-8"));
        set("HOME", &self.home().to_string_lossy());
        set("TMPDIR", &self.short_tmp().to_string_lossy());
        if git.system_file.is_none() {
            // The machine's git settings may hold credentials, and git stops if it is refused them.
            set("GIT_CONFIG_NOSYSTEM", "1");
        }
        Ok(Baseline { variables, git })
    }

    /// All layers of the environment. `listener` is handed to the proxy, whose variables point at it.
    pub(super) fn variables(&self, baseline: Baseline, listener: Option<TcpListener>) -> CommandVariables {
        let Baseline { mut variables, git } = baseline;
        overlay(&mut variables, self.variables_in_place(git, listener.map(Listener::Socket)));
        if self.egress.is_some() {
            lead_go_to_the_gateway(&mut variables);
        }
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
            overlay(&mut variables, egress.clone().serve(listener));
            lead_go_to_the_gateway(&mut variables);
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
