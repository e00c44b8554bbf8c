//! What the host and a supervisor say to each other.
//!
//! On the control socket, the host sends a [`Plan`] and its lease's timer, and gets the proxy's listener and [`Ready`]. For each
//! command it then passes a new socket with the command's streams, sends a [`Request`] on that, and gets an
//! `Ending`. Closing a command's socket kills the command, and closing the control socket kills everything.

use std::{
    io::{self, IoSlice, IoSliceMut, Read},
    mem::MaybeUninit,
    os::fd::{AsFd, BorrowedFd, OwnedFd},
    path::PathBuf,
};

use rustix::net::{
    RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags,
};
use serde::{Deserialize, Serialize, de::DeserializeOwned};
use tokio::io::{AsyncRead, AsyncReadExt};
use turnhost_contracts::SandboxLevel;

use super::resource_limits::ResourceLimits;
use crate::{confine::layout::Layout, sandbox::baseline::CommandVariables};

/// Room for a command's socket and its three streams.
const DESCRIPTORS_BYTES: usize = rustix::cmsg_space!(ScmRights(4));

/// How a supervisor is to confine itself.
#[derive(Deserialize, Serialize)]
pub(super) struct Plan {
    pub level: SandboxLevel,
    pub workspace: PathBuf,
    /// A folder that commands never see, to build their root on.
    pub scratch: PathBuf,
    pub layout: Layout,
    pub limits: ResourceLimits,
    /// The cgroup that commands join.
    pub cgroup: Option<PathBuf>,
    /// Whether the proxy wants a listener.
    pub listen: bool,
    /// Whether background jobs go on when the control socket closes. The supervisor then answers with a byte.
    pub keeps_jobs: bool,
    /// The host's process id.
    pub host: u32,
}

/// Success, or the step that failed.
pub(super) type Ready = Result<(), String>;

#[derive(Deserialize, Serialize)]
pub(super) struct Request {
    pub argv: Vec<String>,
    pub variables: CommandVariables,
}

/// A length, and then JSON. Both ends are the same executable, and no command can reach either.
pub(super) fn encode(message: &impl Serialize) -> io::Result<Vec<u8>> {
    let json = serde_json::to_vec(message)?;
    let length = u32::try_from(json.len()).map_err(io::Error::other)?;
    Ok([&length.to_be_bytes(), &json[..]].concat())
}

pub(super) fn read<T: DeserializeOwned>(mut socket: impl Read) -> io::Result<T> {
    let mut length = [0; 4];
    socket.read_exact(&mut length)?;
    let mut json = vec![0; u32::from_be_bytes(length) as usize];
    socket.read_exact(&mut json)?;
    Ok(serde_json::from_slice(&json)?)
}

pub(super) async fn read_async<T: DeserializeOwned>(socket: &mut (impl AsyncRead + Unpin)) -> io::Result<T> {
    let mut json = vec![0; socket.read_u32().await? as usize];
    socket.read_exact(&mut json).await?;
    Ok(serde_json::from_slice(&json)?)
}

/// Sends descriptors on a single byte, which cannot be torn apart or mixed with another sender's.
pub(super) fn send_descriptors(socket: impl AsFd, descriptors: &[BorrowedFd]) -> io::Result<()> {
    let mut space = [MaybeUninit::uninit(); DESCRIPTORS_BYTES];
    let mut ancillary = SendAncillaryBuffer::new(&mut space);
    ancillary.push(SendAncillaryMessage::ScmRights(descriptors));
    rustix::net::sendmsg(socket, &[IoSlice::new(&[0])], &mut ancillary, SendFlags::NOSIGNAL)?;
    Ok(())
}

pub(super) fn receive_descriptors(socket: impl AsFd) -> io::Result<Vec<OwnedFd>> {
    let mut space = [MaybeUninit::uninit(); DESCRIPTORS_BYTES];
    let mut ancillary = RecvAncillaryBuffer::new(&mut space);
    let flags = RecvFlags::CMSG_CLOEXEC;
    if rustix::net::recvmsg(socket, &mut [IoSliceMut::new(&mut [0])], &mut ancillary, flags)?.bytes == 0 {
        return Err(io::Error::new(io::ErrorKind::UnexpectedEof, "the helper process has ended"));
    }
    let rights = ancillary.drain().filter_map(|message| match message {
        RecvAncillaryMessage::ScmRights(descriptors) => Some(descriptors),
        _ => None,
    });
    Ok(rights.flatten().collect())
}
