//! What the run asks of a tool, and what it gets back.

use std::{collections::BTreeMap, path::Path, sync::Arc};

use async_trait::async_trait;
use serde::de::DeserializeOwned;
use serde_json::Value;
use tokio_util::sync::CancellationToken;
use turnhost_checkpoints::random;
use turnhost_contracts::{CallId, Error, Image, RunId, ThreadId, ToolSpec, ToolStatus, record::Setup};

use super::{SandboxHandle, live_output::OutputSink};
use crate::{sandbox::Sandbox, secret::Mask};

/// Something that the model can call. It runs in the host's process, with the host's rights.
///
/// ```
/// use turnhost::{CallContext, Effect, Tool, ToolDefinition, ToolOutput, async_trait};
///
/// struct Count;
///
/// #[derive(serde::Deserialize)]
/// struct Arguments {
///     text: String,
/// }
///
/// #[async_trait]
/// impl Tool for Count {
///     type Arguments = Arguments;
///
///     fn definition(&self) -> ToolDefinition {
///         let schema = serde_json::json!({"type": "object", "properties": {"text": {"type": "string"}}});
///         ToolDefinition::new("count", "Count the words of a text.", schema).effect(Effect::Read)
///     }
///
///     async fn call(&self, arguments: Arguments, _: &CallContext) -> ToolOutput {
///         ToolOutput::ok(arguments.text.split_whitespace().count().to_string())
///     }
/// }
///
/// # let home = tempfile::tempdir().unwrap();
/// let host = turnhost::Host::builder().set("home", home.path()).tool(Count).build()?;
/// # Ok::<(), turnhost::Error>(())
/// ```
#[async_trait]
pub trait Tool: Send + Sync + 'static {
    /// The arguments, which the host has already checked against the definition's schema.
    type Arguments: DeserializeOwned + Send;

    /// The tool's name and schema, and how careful the host must be with it.
    fn definition(&self) -> ToolDefinition;

    /// Runs one call. The host drops the future to cancel it.
    async fn call(&self, arguments: Self::Arguments, context: &CallContext) -> ToolOutput;
}

/// What a tool's calls can change.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Effect {
    /// Nothing. Such calls run in parallel, and run again after a crash.
    Read,
    /// Only the run's sandbox. The host takes the tool's word for that, and confines nothing.
    Sandbox,
    /// Anything. Unless a rule or the profile says otherwise, such calls wait for approval.
    Outside,
}

/// A tool's name and schema, and how careful the host must be with it.
#[derive(Clone, Debug)]
pub struct ToolDefinition {
    pub(crate) spec: ToolSpec,
    pub(crate) effect: Effect,
    pub(crate) replay_safe: bool,
    /// Whether the results of its calls come from outside the host.
    pub(crate) is_deferred: bool,
    /// The argument that names the one file which a call changes.
    pub(crate) file_argument: Option<&'static str>,
    /// Whether its effects, wherever they are, leave the workspace as it is.
    pub(crate) changes_no_files: bool,
    /// The MCP server that has the tool.
    pub(crate) server: Option<String>,
}

impl ToolDefinition {
    /// A tool with [`Effect::Outside`] that is not safe to replay. `schema` is a JSON Schema for an object.
    pub fn new(name: impl Into<String>, description: impl Into<String>, schema: Value) -> Self {
        Self {
            spec: ToolSpec::new(name, description, schema),
            effect: Effect::Outside,
            replay_safe: false,
            is_deferred: false,
            file_argument: None,
            changes_no_files: false,
            server: None,
        }
    }

    /// Says what the tool's calls can change.
    pub fn effect(self, effect: Effect) -> Self {
        Self { effect, ..self }
    }

    /// Declares that running a call twice does no harm, so one that a crash cut short may run again.
    pub fn replay_safe(self) -> Self {
        Self { replay_safe: true, ..self }
    }

    /// Whether a call that began and has no result may run again.
    pub(crate) fn may_repeat(&self) -> bool {
        self.replay_safe || self.effect == Effect::Read
    }

    pub(crate) fn changes_file(self, argument: &'static str) -> Self {
        Self { file_argument: Some(argument), ..self }
    }

    pub(crate) fn changes_no_files(self) -> Self {
        Self { changes_no_files: true, ..self }
    }

    /// Whether snapshots are taken around its calls in this run. A tool with effects outside the sandbox runs on the
    /// host, and is no reason to start a driver's place.
    pub(crate) fn may_change_files(&self, run: &Setup) -> bool {
        match self.effect {
            Effect::Read => false,
            Effect::Sandbox => true,
            Effect::Outside => !self.changes_no_files && run.driver.is_none(),
        }
    }
}

/// The run that makes a call.
#[derive(Clone)]
pub(crate) struct Caller {
    pub(crate) run: RunId,
    pub(crate) thread: ThreadId,
    pub(crate) labels: Arc<BTreeMap<String, String>>,
}

impl Caller {
    /// One with new ids, which belongs to no host.
    pub(crate) fn for_test() -> Self {
        Self {
            run: RunId::from_random(random()),
            thread: ThreadId::from_random(random()),
            labels: Arc::default(),
        }
    }
}

/// The call that a tool is running.
pub struct CallContext {
    pub(crate) id: CallId,
    pub(crate) caller: Caller,
    pub(crate) sandbox: Arc<Sandbox>,
    /// Fires when the call must stop. The tool then ends what it started and returns promptly.
    pub(crate) cancel: CancellationToken,
    /// Applied before output is cut or kept, so that no part of a secret survives a cut.
    pub(crate) mask: Mask,
    /// Whether the run's model takes images.
    pub(crate) images: bool,
    /// For those who watch the call. It takes text that is masked already.
    pub(crate) live_output: OutputSink,
}

impl CallContext {
    /// The call's id. It is the same if the call runs again, so use it as an idempotency key.
    pub fn id(&self) -> CallId {
        self.id
    }

    /// The run that made the call.
    pub fn run(&self) -> RunId {
        self.caller.run
    }

    /// That run's thread.
    pub fn thread(&self) -> ThreadId {
        self.caller.thread
    }

    /// That run's [labels](crate::Turn::label). They come from its caller, and the model cannot change them.
    pub fn labels(&self) -> &BTreeMap<String, String> {
        &self.caller.labels
    }

    /// That run's sandbox.
    pub fn sandbox(&self) -> SandboxHandle<'_> {
        SandboxHandle(self)
    }

    /// A context with new ids, for calling a tool in a test with no host. Its sandbox is the existing folder
    /// `workspace`, and **does not confine commands**.
    ///
    /// ```
    /// # #[tokio::main]
    /// # async fn main() -> Result<(), turnhost::Error> {
    /// let folder = tempfile::tempdir().unwrap();
    /// let context = turnhost::CallContext::for_test(folder.path())?;
    /// context.sandbox().write("note", "kept").await?;
    /// let ran = context.sandbox().shell("cat note", std::time::Duration::from_secs(60)).await?;
    /// assert_eq!((ran.code, &ran.output[..]), (Some(0), &b"kept"[..]));
    /// # Ok(())
    /// # }
    /// ```
    pub fn for_test(workspace: &Path) -> Result<Self, Error> {
        Ok(Self {
            id: CallId::from_random(u64::from_ne_bytes(random())),
            caller: Caller::for_test(),
            sandbox: Arc::new(Sandbox::unconfined(workspace)?),
            cancel: CancellationToken::new(),
            mask: Mask::default(),
            images: true,
            live_output: Arc::new(drop),
        })
    }
}

/// What a call produced.
#[derive(Clone, Debug, PartialEq)]
pub struct ToolOutput {
    pub(crate) status: ToolStatus,
    pub(crate) text: String,
    pub(crate) images: Vec<Image>,
    /// What an agent program printed, if it succeeded. That is the run's reply, and no part of the result.
    pub(crate) stdout: Option<String>,
}

impl ToolOutput {
    /// A success.
    pub fn ok(text: impl Into<String>) -> Self {
        Self::new(ToolStatus::Ok, text)
    }

    /// A failure, explained for the model.
    pub fn error(text: impl Into<String>) -> Self {
        Self::new(ToolStatus::Error, text)
    }

    /// Adds an image.
    pub fn image(mut self, image: Image) -> Self {
        self.images.push(image);
        self
    }

    /// How the call went.
    pub fn status(&self) -> ToolStatus {
        self.status
    }

    /// What the model is told.
    pub fn text(&self) -> &str {
        &self.text
    }

    /// What the model is shown.
    pub fn images(&self) -> &[Image] {
        &self.images
    }

    pub(crate) fn new(status: ToolStatus, text: impl Into<String>) -> Self {
        Self { status, text: text.into(), images: Vec::new(), stdout: None }
    }

    pub(crate) fn interrupted() -> Self {
        Self::new(ToolStatus::Interrupted, "The call was interrupted. It may have had an effect.")
    }
}

/// A tool as the run sees it: untyped, and trusted to heed [`CallContext::cancel`] by itself.
#[async_trait]
pub(crate) trait AnyTool: Send + Sync + 'static {
    fn definition(&self) -> ToolDefinition;

    async fn call(&self, arguments: Value, context: &CallContext) -> ToolOutput;
}

/// Adapts a typed [`Tool`], and cancels it by dropping its future.
pub(crate) struct Typed<T>(pub(crate) T);

#[async_trait]
impl<T: Tool> AnyTool for Typed<T> {
    fn definition(&self) -> ToolDefinition {
        self.0.definition()
    }

    async fn call(&self, arguments: Value, context: &CallContext) -> ToolOutput {
        match parse(arguments) {
            Ok(arguments) => {
                let call = self.0.call(arguments, context);
                context.cancel.run_until_cancelled(call).await.unwrap_or_else(ToolOutput::interrupted)
            }
            Err(refusal) => refusal,
        }
    }
}

pub(super) fn parse<T: DeserializeOwned>(arguments: Value) -> Result<T, ToolOutput> {
    serde_json::from_value(arguments).map_err(|error| {
        ToolOutput::new(ToolStatus::Invalid, format!("The arguments are not valid: {error}"))
    })
}
