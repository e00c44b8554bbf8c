//! Where a connection would go, and the patterns that allow it.

use std::{
    fmt,
    net::{IpAddr, SocketAddr},
    str::FromStr,
};

use turnhost_contracts::{Error, ErrorCode};
use url::{Host, Url};

const PORT_DEFAULT: u16 = 443;
const NAME_BYTES_MAX: usize = 253;
/// The suffix in `*.*`, which stands for every name that has a dot.
const ANY_SUFFIX: &str = "*";

/// A host and a port, in the one spelling that patterns are compared in.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct Target {
    pub(super) host: Host,
    pub(super) port: u16,
}

impl Target {
    pub(super) fn new(host: &str, port: u16) -> Option<Self> {
        let host = match Host::parse(host).ok()? {
            Host::Domain(name) => {
                let name = name.strip_suffix('.').unwrap_or(&name);
                let allowed = |byte: u8| byte.is_ascii_alphanumeric() || matches!(byte, b'-' | b'_');
                let valid = name.split('.').all(|label| !label.is_empty() && label.bytes().all(allowed));
                Host::Domain((valid && name.len() <= NAME_BYTES_MAX).then(|| name.to_owned())?)
            }
            Host::Ipv6(address) => address.to_ipv4_mapped().map_or(Host::Ipv6(address), Host::Ipv4),
            host => host,
        };
        (port != 0).then_some(Self { host, port })
    }

    pub(super) fn of(url: &Url) -> Option<Self> {
        Self::new(url.host_str()?, url.port_or_known_default()?)
    }

    /// The address, unless the host is a name.
    pub(super) fn address(&self) -> Option<SocketAddr> {
        match self.host {
            Host::Domain(_) => None,
            Host::Ipv4(address) => Some((address, self.port).into()),
            Host::Ipv6(address) => Some((address, self.port).into()),
        }
    }
}

impl From<SocketAddr> for Target {
    fn from(address: SocketAddr) -> Self {
        let host = match address.ip().to_canonical() {
            IpAddr::V4(address) => Host::Ipv4(address),
            IpAddr::V6(address) => Host::Ipv6(address),
        };
        Self { host, port: address.port() }
    }
}

impl fmt::Display for Target {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.port {
            PORT_DEFAULT => self.host.fmt(f),
            port => write!(f, "{}:{port}", self.host),
        }
    }
}

/// An allowed host: a name, `*.suffix`, `*.*` or an address, on port 443 unless another is named.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct HostPattern {
    pub(super) target: Target,
    /// Whether it stands for the names below the target's, and not for that name itself.
    wildcard: bool,
}

impl HostPattern {
    pub(super) fn matches(&self, target: &Target) -> bool {
        match (&self.target.host, &target.host) {
            _ if self.target.port != target.port => false,
            (Host::Domain(suffix), Host::Domain(name)) if suffix == ANY_SUFFIX => name.contains('.'),
            (Host::Domain(suffix), Host::Domain(name)) if self.wildcard => {
                name.strip_suffix(suffix).is_some_and(|rest| rest.ends_with('.'))
            }
            (allowed, asked) => allowed == asked,
        }
    }

    fn parse(text: &str) -> Option<Self> {
        if let Ok(address) = text.parse::<IpAddr>() {
            return Some(Self { target: SocketAddr::new(address, PORT_DEFAULT).into(), wildcard: false });
        }
        let (wildcard, text) = text.strip_prefix("*.").map_or((false, text), |suffix| (true, suffix));
        let (host, port) = match text.rsplit_once(':').filter(|_| !text.ends_with(']')) {
            Some((host, port)) => (host, port.parse().ok()?),
            None => (text, PORT_DEFAULT),
        };
        let target = match host {
            ANY_SUFFIX if wildcard && port != 0 => Target { host: Host::Domain(host.to_owned()), port },
            _ => Target::new(host, port)?,
        };
        (!wildcard || target.address().is_none()).then_some(Self { target, wildcard })
    }
}

impl FromStr for HostPattern {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        Self::parse(text.trim()).ok_or_else(|| {
            let message = format!(
                "{text:?} is not a host to allow; write it like example.com, *.example.com or 127.0.0.1:8080, \
                 with no scheme or path"
            );
            Error::new(ErrorCode::InvalidInput, message)
        })
    }
}

impl fmt::Display for HostPattern {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", if self.wildcard { "*." } else { "" }, self.target)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_pattern_has_one_spelling() {
        for (text, expected) in [
            (" Example.COM.:443 ", "example.com"),
            ("*.bücher.example:80", "*.xn--bcher-kva.example:80"),
            ("0x7f.1:8080", "127.0.0.1:8080"),
            ("2130706433", "127.0.0.1"),
            ("[::ffff:7f00:1]:1", "127.0.0.1:1"),
            ("::1", "[::1]"),
            ("*.*:80", "*.*:80"),
        ] {
            let pattern: HostPattern = text.parse().unwrap();
            assert_eq!((pattern.to_string(), expected.parse()), (expected.to_owned(), Ok(pattern)));
        }
        for text in
            ["", "*", "*.", "a*.b", "*.1.2.3.4", "a..b", "a:0", "a:65536", "https://a", "a/b", "u@a", "a,b"]
        {
            assert!(text.parse::<HostPattern>().is_err(), "{text}");
        }
    }

    #[test]
    fn a_pattern_matches_whole_labels_and_one_port() {
        for (pattern, host, port, expected) in [
            ("example.com", "EXAMPLE.com.", 443, true),
            ("example.com", "example.com", 80, false),
            ("example.com", "www.example.com", 443, false),
            ("*.example.com", "a.b.example.com", 443, true),
            ("*.example.com", "example.com", 443, false),
            ("*.example.com", "badexample.com", 443, false),
            ("*.example.com", "a.example.com.test", 443, false),
            ("*.*", "a.example.com", 443, true),
            ("*.*", "a.example.com", 80, false),
            ("*.*", "localhost", 443, false),
            ("*.*", "192.0.2.1", 443, false),
        ] {
            let target = Target::new(host, port).unwrap();
            assert_eq!(
                pattern.parse::<HostPattern>().unwrap().matches(&target),
                expected,
                "{pattern} {target}"
            );
        }
    }
}
