//! What the model is told of where it works. The same run on the same machine always gets the same bytes.

use std::{env::consts, fs, sync::LazyLock, time::SystemTime};

use serde_json::Value;
use turnhost_contracts::{SandboxLevel, ToolSpec, record::Setup};

use super::{resources::RunResources, tools::is_of_server};
use crate::{run::output_instructions, tool::builtin};

const PAUSES: &str = "The run may pause between calls, for an approval or a limit, and go on much later.";

/// Such as `Debian GNU/Linux 12 (bookworm), x86_64`.
static SYSTEM: LazyLock<String> = LazyLock::new(|| {
    let release = fs::read_to_string("/etc/os-release").unwrap_or_default();
    let name = release.lines().find_map(|line| line.strip_prefix("PRETTY_NAME="));
    format!("{:.80}, {}", name.map_or(consts::OS, |name| name.trim_matches(['"', '\''])), consts::ARCH)
});

/// The line that dates a thread. Like the other lines, it is for a model that has some of the built-in tools.
pub(super) fn date(offered: &[ToolSpec]) -> Option<String> {
    let now = humantime::format_rfc3339(SystemTime::now().max(SystemTime::UNIX_EPOCH)).to_string();
    has_built_in(offered).then(|| format!("This conversation began on {now:.10} (UTC)."))
}

/// A line each on the system, the network and pauses, and then what the MCP servers of `offered` say of their use.
/// The form of the answer comes last.
pub(super) fn briefing(
    setup: &Setup,
    resources: &RunResources,
    offered: &[ToolSpec],
    output_schema: Option<&Value>,
) -> String {
    let tools = &resources.tools;
    let grants = tools.gateway.as_ref().map(|gateway| gateway.briefing());
    let mut lines = match offered.iter().any(|tool| tool.name == "shell") {
        true => vec![system(setup), network(setup.sandbox_level, grants)],
        false => Vec::from_iter(grants),
    };
    let what_lasts = match resources.services.sandboxes().keeps_jobs(&resources.sandbox) {
        true => "Files and background jobs outlast a pause and the turn.",
        false => "Files outlast a pause and the turn; background jobs do not.",
    };
    lines.extend(has_built_in(offered).then(|| format!("{PAUSES} {what_lasts}")));
    for (server, text) in tools.servers.iter().flat_map(|servers| servers.instructions()) {
        if offered.iter().any(|tool| is_of_server(&tool.name, &[server.to_owned()])) {
            lines.push(format!("\nThe MCP server {server} says of its tools, {server}__*:\n{text}"));
        }
    }
    lines.extend(output_schema.map(|schema| format!("\n{}", output_instructions(schema))));
    lines.join("\n").trim().to_owned()
}

fn has_built_in(offered: &[ToolSpec]) -> bool {
    offered.iter().any(|tool| builtin::NAMES.contains(&tool.name.as_str()))
}

fn system(setup: &Setup) -> String {
    match (&setup.driver, &setup.image, setup.sandbox_level) {
        (_, Some(image), _) => format!("Commands run on Linux, in a container of the image {image}."),
        (Some(_), ..) => "Commands run on another Linux machine.".to_owned(),
        (.., SandboxLevel::None) => format!("Commands run on {}, with no sandbox.", *SYSTEM),
        _ => format!(
            "Commands run on {}, in a sandbox with no sudo. Write in the workspace, $HOME or $TMPDIR.",
            *SYSTEM
        ),
    }
}

fn network(level: SandboxLevel, grants: Option<String>) -> String {
    const OPEN: &str = "Commands have the machine's own network.";
    match (level, grants) {
        (SandboxLevel::None, None) => OPEN.to_owned(),
        (SandboxLevel::None, Some(grants)) => format!("{OPEN} Through the proxy and the http tool: {grants}"),
        (_, None) => {
            "There is no network, since no host is allowed. If the task needs one, name it.".to_owned()
        }
        (_, Some(grants)) => grants,
    }
}
