//! What runs inside a turnhost sandbox. It knows nothing of runs, models or stores.
//!
//! A [`Session`] runs commands and reaches files. [`serve`] offers one over a byte stream, and a [`Client`] is the
//! same session at the other end of that stream.
//!
//! This crate is a part of `turnhost`, and has no stable interface of its own.

#![doc(hidden)]

mod client;
mod describe;
mod files;
mod fold;
mod frame;
#[cfg(test)]
mod golden;
mod hash_cache;
mod ignores;
pub mod item;
mod pipe;
mod protocol;
mod resolve;
mod scanner;
mod search;
mod server;
mod session;
pub mod shortage;
pub mod tree;

pub use self::{
    client::Client,
    describe::Found,
    files::{Files, Reach},
    fold::{fold, fold_char},
    frame::Frame,
    ignores::{IGNORE_FILE_BYTES_MAX, IGNORE_FILES},
    pipe::Stream,
    protocol::{CopyInfo, GREETING, Ready, Start, Workspace},
    resolve::{Resolved, resolve},
    scanner::Filter,
    search::{LINE_SHOWN_BYTES_MAX, Line, lines},
    server::{Opened, serve},
    session::{
        Access, Ending, Excerpt, Exit, FileError, FileReply, FileRequest, Invocation, Program, Query,
        SearchSummary, Session, Streams,
    },
};
