//! The tools that a run can call, and the checking of their arguments.

use std::{
    collections::BTreeMap,
    sync::{Arc, OnceLock},
};

use turnhost_contracts::{Error, ErrorCode, ToolCall, ToolSpec, record::Setup};
use turnhost_protocols::json_schema::Validator;

use super::{AnyTool, ToolDefinition, schema};

/// The longest name that every provider takes.
pub(crate) const TOOL_NAME_BYTES_MAX: usize = 64;

/// Whether every provider takes `name` for a tool.
pub(crate) fn is_tool_name(name: &str) -> bool {
    let is_plain = name.bytes().all(|byte| byte.is_ascii_alphanumeric() || b"_-".contains(&byte));
    is_plain && (1..=TOOL_NAME_BYTES_MAX).contains(&name.len())
}

/// A tool with its definition.
pub(crate) struct Registered {
    pub(crate) definition: ToolDefinition,
    pub(crate) tool: Arc<dyn AnyTool>,
    /// Compiled on the first call, since most runs call few of their tools.
    validator: OnceLock<Result<Validator, String>>,
}

/// Tools by name. Clones share the tools.
#[derive(Clone, Default)]
pub(crate) struct Toolbox(BTreeMap<String, Arc<Registered>>);

impl Toolbox {
    pub(crate) fn add(&mut self, tool: Arc<dyn AnyTool>) -> Result<&Registered, Error> {
        let definition = tool.definition();
        let name = definition.spec.name.clone();
        let problem = if !is_tool_name(&name) {
            "needs a name of 1 to 64 letters, digits, _ and -"
        } else if self.0.contains_key(&name) {
            "has the name of another tool; rename it, or turn the other off"
        } else if !definition.spec.schema.is_object() {
            "needs a JSON Schema that is an object"
        } else {
            return Ok(self.0.entry(name).or_insert(Arc::new(Registered {
                definition,
                tool,
                validator: OnceLock::new(),
            })));
        };
        Err(Error::new(ErrorCode::InvalidSettings, format!("the tool {name:?} {problem}")))
    }

    pub(crate) fn get(&self, name: &str) -> Option<&Arc<Registered>> {
        self.0.get(name)
    }

    /// Whether a call of this tool may have changed files in this run. One that is not here may have done anything.
    pub(crate) fn may_change_files(&self, name: &str, run: &Setup) -> bool {
        self.get(name).is_none_or(|tool| tool.definition.may_change_files(run))
    }

    /// The definitions, in an order that never varies.
    pub(crate) fn specs(&self) -> impl Iterator<Item = &ToolSpec> {
        self.0.values().map(|registered| &registered.definition.spec)
    }
}

impl Registered {
    pub(crate) fn validator(&self) -> Result<&Validator, String> {
        let spec = &self.definition.spec;
        let compile = || {
            Validator::new(&spec.schema)
                .map_err(|error| format!("the schema of the tool {:?} is not valid: {error}", spec.name))
        };
        self.validator.get_or_init(compile).as_ref().map_err(String::clone)
    }

    /// Gives `arguments` the types that the schema asks for, where that has one meaning and loses nothing.
    pub(crate) fn coerce(&self, arguments: &mut serde_json::Value) {
        super::coerce::coerce(&self.definition.spec.schema, arguments);
    }

    /// Checks the arguments of `call` against the schema. The error is written for the model.
    pub(crate) fn check(&self, call: &ToolCall) -> Result<(), String> {
        // Only a server's schema can be in a dialect that does not compile, and a server checks for itself.
        let Ok(validator) = self.validator() else { return Ok(()) };
        schema::check(validator, &self.definition.spec.schema, &call.arguments, "the arguments")
            .map_err(|complaints| format!("The arguments are not valid: {complaints}."))
    }
}
