//! Asks the kernel which file a Unix socket is bound to. Not every kernel has this (`CONFIG_UNIX_DIAG`).

use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType, netlink};

const SOCK_DIAG_BY_FAMILY: u16 = 20;
const UDIAG_SHOW_VFS: u32 = 2;
const UNIX_DIAG_VFS: u16 = 1;
const REQUEST_BYTES: u32 = 40;
/// An answer's attributes follow a `nlmsghdr` and a `unix_diag_msg`.
const ATTRIBUTES_OFFSET: usize = 32;
const MINOR_BITS: u32 = 20;

pub(super) struct BoundFile {
    /// On Btrfs and on overlays, `stat` may give another.
    pub device: u64,
    /// The low bits of its number.
    pub inode: u32,
}

pub(super) fn bound_file(socket_id: u64) -> Option<BoundFile> {
    let (family, kind) = (AddressFamily::NETLINK, SocketType::DGRAM);
    let kernel = net::socket_with(family, kind, SocketFlags::CLOEXEC, Some(netlink::SOCK_DIAG)).ok()?;
    let request = [
        // A `nlmsghdr`.
        &REQUEST_BYTES.to_ne_bytes()[..],
        &SOCK_DIAG_BY_FAMILY.to_ne_bytes(),
        &(libc::NLM_F_REQUEST as u16).to_ne_bytes(),
        &[0; 8],
        // A `unix_diag_req`, for any state and any cookie.
        &[libc::AF_UNIX as u8, 0, 0, 0],
        &[0xff; 4],
        &u32::try_from(socket_id).ok()?.to_ne_bytes(),
        &UDIAG_SHOW_VFS.to_ne_bytes(),
        &[0xff; 8],
    ];
    net::send(&kernel, &request.concat(), SendFlags::empty()).ok()?;
    let mut buffer = [0; 256];
    let (length, _) = net::recv(&kernel, &mut buffer[..], RecvFlags::DONTWAIT).ok()?;
    let answer = &buffer[..length];
    let half = |offset: usize| Some(u16::from_ne_bytes(*answer.get(offset..)?.first_chunk()?));
    let word = |offset: usize| Some(u32::from_ne_bytes(*answer.get(offset..)?.first_chunk()?));
    if half(4)? != SOCK_DIAG_BY_FAMILY || half(ATTRIBUTES_OFFSET + 2)? != UNIX_DIAG_VFS {
        return None;
    }
    let device = word(ATTRIBUTES_OFFSET + 8)?;
    let device = rustix::fs::makedev(device >> MINOR_BITS, device & ((1 << MINOR_BITS) - 1));
    Some(BoundFile { device, inode: word(ATTRIBUTES_OFFSET + 4)? })
}
