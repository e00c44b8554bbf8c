//! Wire v2: the frames that a turnhost host and its workers exchange, and their two codecs.
//!
//! `docs/wire.md` is the normative description. This crate does no I/O.
//!
//! A released type never changes: bincode has no field names, so even a reordering would decode to wrong
//! values silently. Anything new is an appended variant, sent only behind a feature named in the handshake.

pub mod binary;
mod codec;
mod features;
mod host;
mod message;
mod value;
mod worker;

pub use codec::{Codec, Deframer, FrameError, HEADER_BYTES, VERSION};
pub use features::{Description, Generate, Message, ReplyUsage, Stop, Tool, Usage, feature};
pub use host::{Answer, HostFrame, Limits, Refusal, RefusalCode, Start, Visibility};
pub use message::{Call, CallMeta, Content, Handle, Image, Meta, ResultMeta, Role, Status};
pub use value::{Bytes, List, Reference, Text, Token};
pub use worker::{Claim, Hello, Note, Notice, Scope, WorkerFrame};
