//! A turn's own tools and its output schema: their checks, and how a run keeps them.

use serde_json::Value;
use turnhost_contracts::{
    Error, ErrorCode,
    limits::check_bytes,
    record::{DeferredTool, Preamble},
};
use turnhost_protocols::json_schema::Validator;

use super::{request::Turn, tools::is_of_server};
use crate::{
    secret::Mask,
    services::{Services, invalid},
    tool::{ToolDefinition, Toolbox, builtin, deferred, schema::depth},
};

/// The most that providers take.
const TOOLS_MAX: usize = 128;
const DESCRIPTION_BYTES_MAX: usize = 16 * 1024;
const SCHEMA_BYTES_MAX: usize = 64 * 1024;
const SCHEMA_DEPTH_MAX: usize = 64;

/// Checks and masks what `turn` defines. Gives the host's tools together with the turn's.
pub(super) fn check(services: &Services, turn: &mut Turn) -> Result<Toolbox, Error> {
    let mask = services.mask();
    if let Some(schema) = &mut turn.output_schema {
        check_schema("the output schema", schema, mask)?;
    }
    if turn.tools.len() > TOOLS_MAX {
        let message = format!("the turn has more than the limit of {TOOLS_MAX} tools of its own; give fewer");
        return Err(Error::new(ErrorCode::LimitExceeded, message));
    }
    let servers: Vec<_> = services.settings.mcp.keys().cloned().collect();
    for ToolDefinition { spec, .. } in &mut turn.tools {
        let name = spec.name.as_str();
        let tool = format!("the tool {:?}", format!("{name:.80}"));
        if builtin::NAMES.contains(&name)
            || services.tools.get(name).is_some()
            || is_of_server(name, &servers)
        {
            return Err(invalid(format!("{tool} has a name that belongs to the host's tools; rename it")));
        }
        check_bytes(&format!("the description of {tool}"), spec.description.len(), DESCRIPTION_BYTES_MAX)?;
        mask.apply(&mut spec.description);
        check_schema(&format!("the schema of {tool}"), &mut spec.schema, mask)?;
        if spec.schema.get("type").is_some_and(|kind| kind != "object") {
            return Err(invalid(format!(
                "the schema of {tool} must have the type \"object\"; make each argument one of its properties"
            )));
        }
    }
    let mut toolbox = services.tools.clone();
    add_tools(&mut toolbox, &turn.tools).map_err(|error| invalid(error.message))?;
    Ok(toolbox)
}

fn check_schema(what: &str, schema: &mut Value, mask: &Mask) -> Result<(), Error> {
    if !schema.is_object() {
        return Err(invalid(format!(
            r#"{what} is not a JSON object; give one such as {{"type": "object"}}"#
        )));
    }
    if depth(schema) > SCHEMA_DEPTH_MAX {
        let message = format!("{what} nests more than {SCHEMA_DEPTH_MAX} deep; move parts of it to $defs");
        return Err(Error::new(ErrorCode::LimitExceeded, message));
    }
    let text = schema.to_string();
    check_bytes(what, text.len(), SCHEMA_BYTES_MAX)?;
    *schema = serde_json::from_str(&mask.text(&text))
        .map_err(|_| invalid(format!("{what} holds a secret of the host's; take that out")))?;
    Validator::new(schema).map(drop).map_err(|error| {
        invalid(format!(
            "{what} is not a valid JSON Schema: {error:.300}; correct it, and refer to nothing outside it"
        ))
    })
}

pub(super) fn add_tools(toolbox: &mut Toolbox, tools: &[ToolDefinition]) -> Result<(), Error> {
    tools.iter().try_for_each(|tool| toolbox.add(deferred(tool.clone())).map(drop))
}

/// The turn's tools as a preamble keeps them, beside their specs.
pub(super) fn stored_tools(turn: &Turn) -> Vec<DeferredTool> {
    let store =
        |tool: &ToolDefinition| DeferredTool { name: tool.spec.name.clone(), replay_safe: tool.may_repeat() };
    turn.tools.iter().map(store).collect()
}

/// The caller's tools that a run with this preamble offers.
pub(super) fn tools_of(preamble: &Preamble) -> Vec<ToolDefinition> {
    let restore = |stored: &DeferredTool| {
        let spec = preamble.tools.iter().find(|spec| spec.name == stored.name)?;
        let tool = ToolDefinition::new(&spec.name, &spec.description, spec.schema.clone());
        Some(if stored.replay_safe { tool.replay_safe() } else { tool })
    };
    preamble.deferred.iter().filter_map(restore).collect()
}
