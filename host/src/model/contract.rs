//! What the run asks of a model, and what it gets back.

use std::{any::Any, fmt, ops::Range, sync::Arc, time::Duration};

use async_trait::async_trait;
use serde_json::Value;
use turnhost_contracts::{ErrorCode, Message, ProviderData, ThreadId, ToolSpec, Usage};

use super::{Defect, Prices, Relay, RequestSettings, ToolChoice};
use crate::secret::Mask;

/// OpenAI refuses a lower cap on a reply.
const OUTPUT_TOKENS_MIN: u64 = 16;

/// A language model.
///
/// ```
/// use turnhost::{Delta, Host, Model, ModelError, ModelInfo, ModelReply, ModelRequest, async_trait};
///
/// struct Echo;
///
/// #[async_trait]
/// impl Model for Echo {
///     fn info(&self) -> ModelInfo {
///         ModelInfo::new("mine/echo")
///     }
///
///     async fn complete(
///         &self,
///         request: ModelRequest<'_>,
///         _: &mut (dyn for<'a> FnMut(Delta<'a>) + Send),
///     ) -> Result<ModelReply, ModelError> {
///         Ok(ModelReply::new(request.messages.last().map_or("", |message| message.text())))
///     }
/// }
///
/// # #[tokio::main]
/// # async fn main() -> Result<(), turnhost::Error> {
/// # let home = tempfile::tempdir().unwrap();
/// let host = Host::builder().set("home", home.path()).set("worker", "rust").model(Echo).build()?;
/// assert_eq!(host.start("Hello").await?.wait().await?.reply.as_deref(), Some("Hello"));
/// # Ok(())
/// # }
/// ```
#[async_trait]
pub trait Model: Send + Sync + 'static {
    /// The model's name, window and prices.
    fn info(&self) -> ModelInfo;

    /// Makes one attempt at a reply, passing pieces to `on_delta` as they arrive.
    ///
    /// The host retries transient errors, and drops the future to cancel.
    async fn complete(
        &self,
        request: ModelRequest<'_>,
        on_delta: &mut (dyn for<'a> FnMut(Delta<'a>) + Send),
    ) -> Result<ModelReply, ModelError>;

    /// The way for an agent program to call the model. Only turnhost's own models have one.
    #[doc(hidden)]
    fn relay(self: Arc<Self>) -> Option<Relay> {
        None
    }
}

/// What the host must know about a model.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct ModelInfo {
    /// The name that runs record, as `PROVIDER/MODEL`.
    pub name: String,
    /// The size of the window, for the request and the reply together.
    pub context_tokens: u64,
    /// The cap on a reply, if requests set one.
    pub output_tokens: Option<u64>,
    /// What tokens cost. Without prices, a cost limit is refused.
    pub prices: Option<Prices>,
    /// Whether it takes images.
    pub images: bool,
    /// Whether it plays back a script. A scripted model is always shown as such.
    pub scripted: bool,
    /// What a run should say of how its settings were taken.
    pub(crate) warnings: Vec<String>,
    /// The vendor's variables, such as `ANTHROPIC_BASE_URL`, that decide where its requests and its key go.
    pub(crate) vendor_variables: Vec<String>,
}

impl ModelInfo {
    /// A model with a window of 128,000 tokens that takes images and has no known price.
    pub fn new(name: impl Into<String>) -> Self {
        let name = name.into();
        Self {
            name,
            context_tokens: 128_000,
            output_tokens: None,
            prices: None,
            images: true,
            scripted: false,
            warnings: Vec::new(),
            vendor_variables: Vec::new(),
        }
    }
}

/// One request to a model.
///
/// The host has checked `messages`: they begin and end with something other than the model's own reply,
/// and every call is directly followed by its one result.
#[non_exhaustive]
pub struct ModelRequest<'a> {
    /// The system prompt.
    pub system: &'a str,
    /// The tools on offer. There are none in a request for a summary.
    pub tools: &'a [ToolSpec],
    /// The conversation.
    pub messages: &'a [Arc<Message>],
    /// The conversation's id, which suits a provider's cache key.
    pub thread: ThreadId,
    /// How many replies this run has had.
    pub step: u32,
    /// Whether this asks for a summary of earlier messages, and not for the next step.
    pub summary: bool,
    /// The `messages` that were produced after a different prefix than they have now, because of compaction, a mask
    /// or a change of tools. Reasoning that is bound to its prefix must be left out of these.
    pub(crate) rebased: Range<usize>,
    /// The index of the last placeholder. The next mask is likely to change only what follows it.
    pub(crate) last_masked: Option<usize>,
    /// The model's window, which its provider may have shown to be smaller than [`ModelInfo`] says.
    pub(crate) window: u64,
    /// Whether a loop put it together, and so may have asked for calls that are written as text.
    pub(crate) is_from_loop: bool,
    pub(crate) settings: &'a RequestSettings,
    pub(crate) cache: &'a mut RequestCache,
}

impl<'a> ModelRequest<'a> {
    /// A first step's request in a new thread, for calling a model in a test with no host. Its public fields can be
    /// changed. Each one leaks a few bytes.
    pub fn for_test(messages: &'a [Arc<Message>]) -> Self {
        Self::plain(messages, Box::leak(Box::default()))
    }

    pub(super) fn plain(messages: &'a [Arc<Message>], cache: &'a mut RequestCache) -> Self {
        Self {
            system: "",
            tools: &[],
            messages,
            thread: ThreadId::from_random(turnhost_checkpoints::random()),
            step: 0,
            summary: false,
            rebased: 0..0,
            last_masked: None,
            window: u64::MAX,
            is_from_loop: false,
            settings: RequestSettings::NONE,
            cache,
        }
    }

    /// What a loop with the grant `prompts` asks for, such as `tool_choice`, as the manual's page on grants lists.
    /// It is an empty object for any other loop.
    pub fn settings(&self) -> Value {
        serde_json::json!(self.settings)
    }

    /// Whether the model must call a tool, and whether it may call several. Providers refuse either without tools.
    pub(super) fn tool_use(&self) -> (Option<&ToolChoice>, Option<bool>) {
        if self.tools.is_empty() {
            return (None, None);
        }
        (self.settings.tool_choice.as_ref(), self.settings.parallel_tool_calls)
    }

    /// The cap on the reply. Some providers refuse a request whose prompt and cap together pass the window.
    pub(super) fn output_tokens(&self, model: &ModelInfo) -> Option<u64> {
        let is_smaller = self.window < model.context_tokens;
        let cap = model.output_tokens.map(|cap| if is_smaller { cap.min(self.window / 2) } else { cap });
        let asked = self.settings.max_output_tokens.map(|asked| asked.get().max(OUTPUT_TOKENS_MIN));
        cap.into_iter().chain(asked).min()
    }

    /// The texts at which the model is to stop.
    pub(super) fn stops(&self) -> impl Iterator<Item = &str> {
        self.settings.stop.iter().flatten().map(String::as_str).filter(|stop| !stop.is_empty())
    }
}

/// Where an adapter keeps its encoding of earlier messages. It lasts while a run is driven.
pub(crate) type RequestCache = Option<Box<dyn Any + Send + Sync>>;

/// A piece of a reply that is still arriving.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Delta<'a> {
    /// More of the reply.
    Text(&'a str),
    /// More of the reasoning.
    Reasoning(&'a str),
}

/// A whole reply.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ModelReply {
    /// What the model said.
    pub text: String,
    /// The readable part of its reasoning.
    pub reasoning: String,
    /// What its provider wants back with this reply in later requests.
    pub provider_data: Option<ProviderData>,
    /// What the call consumed. The host works out a missing cost from the model's prices.
    pub usage: Usage,
    /// Whether the reply hit the output cap. None of its calls will run.
    pub truncated: bool,
    /// Why it cannot be used.
    pub(crate) defect: Option<Defect>,
    /// Whether it was a content filter, and not the output cap, that truncated it.
    pub(crate) filtered: bool,
    /// What the user should know of it.
    pub(crate) warnings: Vec<String>,
    /// The window that its input fills exactly, as a prompt does that the server has cut.
    pub(crate) filled_window: Option<u64>,
    pub(crate) calls: Vec<ProposedCall>,
}

impl ModelReply {
    /// A reply with this text.
    pub fn new(text: impl Into<String>) -> Self {
        Self { text: text.into(), ..Self::default() }
    }

    /// Each call's tool, and its arguments as JSON text.
    pub fn calls(&self) -> impl Iterator<Item = (&str, &str)> {
        self.calls.iter().map(|call| (call.tool.as_str(), call.arguments.as_str()))
    }

    /// Masks all of its text. A provider has seen its key, and could say it back.
    pub(crate) fn mask(&mut self, mask: &Mask) {
        let calls = self.calls.iter_mut().flat_map(|call| [&mut call.tool, &mut call.arguments]);
        let data = self.provider_data.iter_mut().map(|data| &mut data.data);
        let defect = self.defect.iter_mut().flat_map(|defect| [&mut defect.cause, &mut defect.advice]);
        let notes = defect.chain(&mut self.warnings);
        for text in calls.chain(data).chain(notes).chain([&mut self.text, &mut self.reasoning]) {
            mask.apply(text);
        }
    }

    /// Adds a tool call. The host mints its id.
    pub fn call(mut self, tool: impl Into<String>, arguments: &Value) -> Self {
        self.calls.push(ProposedCall { tool: tool.into(), arguments: arguments.to_string() });
        self
    }
}

/// A call exactly as the model gave it. The run parses the arguments, and takes blank ones for `{}`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ProposedCall {
    pub(crate) tool: String,
    pub(crate) arguments: String,
}

/// Why an attempt failed, sorted by what the host should do about it.
#[derive(Clone, Debug)]
pub struct ModelError {
    pub(crate) kind: FailureKind,
    pub(crate) message: String,
    /// For [`FailureKind::Image`]: the indexes of the request's messages whose images it is most likely about.
    pub(crate) suspects: Vec<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum FailureKind {
    /// Try again, after this long if the provider said so.
    Transient { retry_after: Option<Duration> },
    /// The request does not fit the window, whose size the provider may have named.
    Overflow { window: Option<u64> },
    /// The request was not sent, since the server says that its window has only this many tokens.
    SmallerWindow { tokens: u64 },
    /// The provider refused an image.
    Image,
    /// The provider refused the reasoning of an earlier reply.
    Reasoning,
    /// Trying again cannot help.
    Fatal(ErrorCode),
}

impl ModelError {
    pub(crate) fn new(kind: FailureKind, message: impl Into<String>) -> Self {
        Self { kind, message: message.into(), suspects: Vec::new() }
    }

    /// A failure that may pass. The host retries, and parks the run if it lasts.
    pub fn transient(message: impl Into<String>, retry_after: Option<Duration>) -> Self {
        Self::new(FailureKind::Transient { retry_after }, message)
    }

    /// The request does not fit the window. The host has the loop compact the conversation.
    pub fn overflow(message: impl Into<String>) -> Self {
        Self::new(FailureKind::Overflow { window: None }, message)
    }

    /// A failure that trying again cannot mend. The run fails.
    pub fn fatal(message: impl Into<String>) -> Self {
        Self::new(FailureKind::Fatal(ErrorCode::ProviderRefused), message)
    }
}

impl fmt::Display for ModelError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for ModelError {}
