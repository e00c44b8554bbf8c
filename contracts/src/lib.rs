//! What things mean in turnhost: ids, messages, journal records, events, errors and limits.
//!
//! This crate does no I/O. Programs that embed the host use it through the `turnhost` crate.

/// Defines a fieldless enum whose variants have one spelling, in JSON, on the command line and in text.
///
/// With `else Unrecognized` it gains that variant, which any other name is parsed as, so that a program can read
/// what a newer host sends. Fields that must be strict are parsed with `strict::known`.
macro_rules! named_enum {
    ($(#[$meta:meta])* $name:ident { $($(#[$doc:meta])* $variant:ident = $text:literal,)+ } $(else $other:ident)?) => {
        $(#[$meta])*
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, serde::Serialize, serde::Deserialize)]
        pub enum $name {
            $($(#[$doc])* #[serde(rename = $text)] $variant,)+
            $(
                /// What a newer host's value of a new kind is parsed as. No host stores it.
                #[serde(other, rename = "unrecognized")]
                $other,
            )?
        }

        $(impl $crate::strict::Open for $name {
            fn is_recognized(&self) -> bool {
                *self != Self::$other
            }
        })?

        impl $name {
            /// Every value that this version knows, in the order of declaration.
            pub const ALL: &'static [Self] = &[$(Self::$variant),+];

            /// The value's name, as it appears in JSON.
            pub const fn as_str(self) -> &'static str {
                match self { $(Self::$variant => $text,)+ $(Self::$other => "unrecognized",)? }
            }

            /// The value with this name, ignoring letter case and surrounding space.
            pub fn from_name(name: &str) -> Option<Self> {
                Self::ALL.iter().copied().find(|value| value.as_str().eq_ignore_ascii_case(name.trim()))
            }
        }

        impl std::fmt::Display for $name {
            fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
                f.pad(self.as_str())
            }
        }
    };
}

mod error;
mod event;
mod files;
mod id;
mod lane;
pub mod limits;
mod message;
mod outcome;
#[doc(hidden)]
pub mod record;
mod remedy;
mod rule;
mod strict;
mod usage;

pub use error::{Error, ErrorCode};
pub use event::{Event, EventKind, RunInfo};
pub use files::{Change, FileChange};
pub use id::{CallId, RunId, SandboxId, ThreadId};
pub use lane::{Grant, Isolation, SandboxLevel, Visibility};
pub use message::{
    Assistant, Image, Message, Passage, ProviderData, Role, ToolCall, ToolResult, ToolSpec, ToolStatus,
};
pub use outcome::{ApprovalKind, Decision, Outcome, ParkReason, PendingCall, RunStatus};
pub use remedy::Remedy;
pub use rule::{Permission, Rule};
pub use usage::Usage;
