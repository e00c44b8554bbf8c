//! A private TCP loopback for the `reduced` level, which has no network namespace.
//!
//! A server that asks for a port gets any free one on the machine's `127.0.0.1`, and clients that ask for the same
//! port are sent there. So it takes no port that the user's own programs expect. Every socket also signs its segments
//! with the session's key (RFC 2385), so the kernel makes no connection with an outside process, in either direction.

use std::{
    collections::BTreeSet,
    io,
    net::{IpAddr, Ipv4Addr, SocketAddr, TcpListener},
    os::fd::OwnedFd,
};

use rustix::{io::Errno, net::sockopt};

use super::{
    live_sockets::LiveSockets,
    socket_calls::{Address, id_of, new_socket, option, set_option},
};
use crate::process::shortage;

const CANNOT_SIGN: &str = "this kernel has no TCP MD5 (CONFIG_TCP_MD5SIG), so every local user could use the proxy \
                           and its credentials; enable the `full` level, or allow no hosts and grant no credentials";

/// Past this, the ports on which nothing listens are forgotten.
const PORTS_MAX: usize = 1024;
const PROXY_BACKLOG: i32 = 128;

/// Only a socket that the kernel still holds in full can sign a reset. This is the longest that it holds a closed one.
const LINGER_SECONDS: i32 = 120;

pub(crate) struct Loopback {
    /// `None` if the kernel cannot sign. Then nothing may listen.
    key: Option<[u8; 16]>,
    ports: Vec<Port>,
    /// The sockets of any family that have listened, and are still open.
    pub(super) listeners: LiveSockets,
}

struct Port {
    socket_id: u64,
    /// What the server believes that it is bound to.
    shown: SocketAddr,
    real: u16,
}

impl Loopback {
    pub(crate) fn new() -> io::Result<Self> {
        let mut key = [0; 16];
        getrandom::fill(&mut key).map_err(io::Error::other)?;
        let signing = Self { key: Some(key), ports: Vec::new(), listeners: LiveSockets::new()? };
        match signing.socket(libc::AF_INET, libc::SOCK_STREAM) {
            Ok(_) => Ok(signing),
            Err(error) if shortage::is_shortage(&error) => Err(error),
            Err(_) => Ok(Self { key: None, ..signing }),
        }
    }

    /// A listener for the host's proxy.
    pub(crate) fn listen_for_proxy(&mut self) -> io::Result<TcpListener> {
        if self.key.is_none() {
            return Err(io::Error::other(CANNOT_SIGN));
        }
        let socket = self.socket(libc::AF_INET, libc::SOCK_STREAM)?;
        self.bind(&socket, (Ipv4Addr::LOCALHOST, 0).into())?;
        rustix::net::listen(&socket, PROXY_BACKLOG)?;
        self.listeners.insert(&socket)?;
        Ok(socket.into())
    }

    pub(super) fn socket(&self, family: i32, kind: i32) -> io::Result<OwnedFd> {
        const FOR_A_PREFIX: u8 = 1;
        let socket = new_socket(family, kind)?;
        if let Some(key) = &self.key {
            // A `tcp_md5sig` for the empty prefix, which is every IPv4 peer.
            let mut request = real_address(&socket, 0)?.0;
            request.resize(size_of::<libc::sockaddr_storage>(), 0);
            request.extend([FOR_A_PREFIX, 0]);
            request.extend((key.len() as u16).to_ne_bytes());
            request.extend(0_i32.to_ne_bytes());
            request.extend(key);
            request.resize(request.len() - key.len() + libc::TCP_MD5SIG_MAXKEYLEN, 0);
            set_option(&socket, libc::IPPROTO_TCP, libc::TCP_MD5SIG_EXT, &request)?;
            set_option(&socket, libc::IPPROTO_TCP, libc::TCP_LINGER2, &LINGER_SECONDS.to_ne_bytes())?;
        }
        Ok(socket)
    }

    pub(super) fn bind(&mut self, socket: &OwnedFd, mut shown: SocketAddr) -> io::Result<()> {
        if self.key.is_none() {
            return Err(Errno::NETUNREACH.into());
        }
        if !is_local(shown.ip()) {
            return Err(Errno::ADDRNOTAVAIL.into());
        }
        let listeners = self.listeners.ids()?;
        let is_same = |port: &&Port| port.shown.port() == shown.port() && is_v6(port.shown) == is_v6(shown);
        // If the port is taken, the kernel decides whether the two may share it.
        let taken = self.ports.iter().filter(is_same).find(|port| port.is_listening(&listeners));
        sockopt::set_socket_reuseaddr(socket, true)?;
        real_address(socket, taken.map_or(0, |port| port.real))?.bind(socket)?;
        let real = SocketAddr::try_from(rustix::net::getsockname(socket)?)?.port();
        if shown.port() == 0 {
            shown.set_port(real);
        }
        self.ports.retain(|port| port.real != real || port.shown.port() == shown.port());
        if self.ports.len() >= PORTS_MAX {
            self.ports.retain(|port| port.is_listening(&listeners));
        }
        self.ports.push(Port { socket_id: id_of(socket)?, shown, real });
        Ok(())
    }

    pub(super) fn listen(&mut self, socket: &OwnedFd, backlog: i32) -> io::Result<()> {
        // The kernel would choose a port on every interface.
        if self.shown_address(id_of(socket)?).is_none() {
            let any = real_address(socket, 0)?.ip().ok_or(Errno::INVAL)?;
            self.bind(socket, any)?;
        }
        Ok(rustix::net::listen(socket, backlog)?)
    }

    /// Where a connection to `wanted` really goes.
    pub(super) fn route(&self, socket: &OwnedFd, wanted: SocketAddr) -> io::Result<Address> {
        if !is_local(wanted.ip()) {
            return Err(Errno::NETUNREACH.into());
        }
        let listeners = self.listeners.ids()?;
        // An accepted socket shows the real port, and a server may pass that on.
        let named = self.ports.iter().filter(|port| [port.shown.port(), port.real].contains(&wanted.port()));
        let port = (named.filter(|port| port.is_listening(&listeners)))
            .min_by_key(|port| (port.shown.port() != wanted.port(), is_v6(port.shown) != is_v6(wanted)));
        real_address(socket, port.ok_or(Errno::CONNREFUSED)?.real)
    }

    pub(super) fn shown_address(&self, socket_id: u64) -> Option<SocketAddr> {
        self.ports.iter().rfind(|port| port.socket_id == socket_id).map(|port| port.shown)
    }
}

impl Port {
    fn is_listening(&self, listeners: &BTreeSet<u64>) -> bool {
        // `shutdown` leaves a listener open. Sockets that all allow reuse can share a port while none of them listens.
        let bind = || {
            let socket = new_socket(libc::AF_INET, libc::SOCK_STREAM)?;
            sockopt::set_socket_reuseaddr(&socket, true)?;
            real_address(&socket, self.real)?.bind(&socket)
        };
        listeners.contains(&self.socket_id) && bind().is_err()
    }
}

/// This port of `127.0.0.1`, as the socket's family writes it. An IPv6 socket is made to take that.
fn real_address(socket: &OwnedFd, port: u16) -> io::Result<Address> {
    if option(socket, libc::SO_DOMAIN)? == libc::AF_INET {
        return Ok(Address::of_ip((Ipv4Addr::LOCALHOST, port).into()));
    }
    // This fails on a socket that is bound, for which it has been done.
    _ = sockopt::set_ipv6_v6only(socket, false);
    Ok(Address::of_ip((Ipv4Addr::LOCALHOST.to_ipv6_mapped(), port).into()))
}

fn is_local(ip: IpAddr) -> bool {
    ip.to_canonical().is_loopback() || ip.to_canonical().is_unspecified()
}

fn is_v6(address: SocketAddr) -> bool {
    address.ip().to_canonical().is_ipv6()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_that_cannot_sign_gets_no_proxy() {
        let mut unsigned = Loopback { key: None, ..Loopback::new().unwrap() };
        assert!(unsigned.listen_for_proxy().unwrap_err().to_string().contains("CONFIG_TCP_MD5SIG"));
    }
}
