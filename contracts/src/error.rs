//! The one error type that users see.

use std::{fmt, panic::AssertUnwindSafe, sync::Arc};

use serde::{Deserialize, Serialize};

use crate::Remedy;

named_enum! {
    /// What went wrong, as a stable name that programs can branch on.
    #[non_exhaustive]
    ErrorCode {
        /// An argument, prompt or file is not acceptable.
        InvalidInput = "invalid_input",
        /// A variable or the settings file is wrong or incomplete.
        InvalidSettings = "invalid_settings",
        /// Something is larger than a documented limit.
        LimitExceeded = "limit_exceeded",
        /// A request to the server lacks its token.
        Unauthorized = "unauthorized",
        /// A request to the server asks for what only its operator may choose, or comes from another site.
        Forbidden = "forbidden",
        /// No run, thread, call or sandbox has that id.
        NotFound = "not_found",
        /// More than one id starts with that prefix.
        AmbiguousId = "ambiguous_id",
        /// The request contradicts an earlier one.
        Conflict = "conflict",
        /// The thread has an unfinished run.
        ThreadBusy = "thread_busy",
        /// Another host is driving the run.
        RunHeld = "run_held",
        /// Too many runs wait for a host.
        QueueFull = "queue_full",
        /// The run is over.
        RunFinished = "run_finished",
        /// The sandbox cannot be set up here, or is stopped.
        SandboxUnavailable = "sandbox_unavailable",
        /// An unfinished run holds the sandbox.
        SandboxBusy = "sandbox_busy",
        /// A tool that the run needs is missing, or its server does not start.
        ToolUnavailable = "tool_unavailable",
        /// The worker is missing, cannot be installed, or has changed its checkpoint schema.
        WorkerUnavailable = "worker_unavailable",
        /// The worker gave up, or crashed, hung or broke the protocol too often.
        WorkerFailed = "worker_failed",
        /// The worker claimed an outcome that the journal does not bear out.
        FalseClaim = "false_claim",
        /// The provider refused the key.
        ProviderAuth = "provider_auth",
        /// The provider's account is out of credit.
        ProviderQuota = "provider_quota",
        /// The provider refused the request, or cannot be trusted. Trying again will not help.
        ProviderRefused = "provider_refused",
        /// The provider is unreachable or overloaded.
        ProviderUnavailable = "provider_unavailable",
        /// The conversation cannot be made to fit the model's window.
        ContextOverflow = "context_overflow",
        /// The model kept answering with neither text nor calls.
        EmptyReply = "empty_reply",
        /// A budget for steps, tokens, cost or time is used up.
        BudgetSpent = "budget_spent",
        /// The model keeps making calls that get nowhere.
        NoProgress = "no_progress",
        /// The store cannot be read or written at present.
        StoreUnavailable = "store_unavailable",
        /// Stored data fails its checks.
        StoreDamaged = "store_damaged",
        /// A newer turnhost wrote this data.
        FormatTooNew = "format_too_new",
        /// This host's lease on the run has ended, and another may have taken it over.
        LeaseLost = "lease_lost",
        /// A receipt does not match its signature.
        ReceiptInvalid = "receipt_invalid",
        /// Output could not be delivered.
        OutputFailed = "output_failed",
        /// A fault in turnhost itself.
        Internal = "internal",
        /// The run's answer did not fit its output schema, even after corrections.
        InvalidOutput = "invalid_output",
    } else Unrecognized
}

/// A failure: a stable code, a message that names the cause and the remedy, and that remedy as data.
///
/// The message suits any front end, so it names no flag or command.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct Error {
    /// What went wrong.
    pub code: ErrorCode,
    /// The explanation for a person. Its wording may change.
    pub message: String,
    /// What the caller can do about it, if the remedy is theirs to apply.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub remedies: Vec<Remedy>,
    #[serde(skip)]
    source: Source,
}

/// The error underneath. It is not stored or sent, and so takes no part in comparisons.
#[derive(Clone, Debug, Default)]
struct Source(Option<Arc<AssertUnwindSafe<Box<dyn std::error::Error + Send + Sync>>>>);

impl PartialEq for Source {
    fn eq(&self, _: &Self) -> bool {
        true
    }
}

impl Eq for Source {}

impl Error {
    /// An error with this code and message.
    pub fn new(code: ErrorCode, message: impl Into<String>) -> Self {
        Self { code, message: message.into(), remedies: Vec::new(), source: Source::default() }
    }
}

#[doc(hidden)]
impl Error {
    /// Adds a remedy.
    pub fn remedy(mut self, remedy: Remedy) -> Self {
        self.remedies.push(remedy);
        self
    }

    /// Says that the message's `name` in backquotes is an option of the request.
    pub fn option(self, name: &str) -> Self {
        self.remedy(Remedy::SetOption { name: name.to_owned() })
    }

    /// Keeps the error underneath, which must hold no secret, for [`std::error::Error::source`].
    pub fn caused_by(self, source: impl Into<Box<dyn std::error::Error + Send + Sync>>) -> Self {
        Self { source: Source(Some(Arc::new(AssertUnwindSafe(source.into())))), ..self }
    }
}

impl fmt::Display for Error {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.message)
    }
}

impl std::error::Error for Error {
    fn source(&self) -> Option<&(dyn std::error::Error + 'static)> {
        Some(&*self.source.0.as_ref()?.0)
    }
}
