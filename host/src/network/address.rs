//! Tells addresses on the public internet from all others.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

const SPECIAL_V4: [(Ipv4Addr, u32, &str); 15] = [
    // Linux takes this for loopback.
    (Ipv4Addr::new(0, 0, 0, 0), 8, "unspecified"),
    (Ipv4Addr::new(10, 0, 0, 0), 8, "private"),
    // Carrier-grade NAT, and so also overlay networks.
    (Ipv4Addr::new(100, 64, 0, 0), 10, "private"),
    (Ipv4Addr::new(127, 0, 0, 0), 8, "loopback"),
    // Azure's agent, on a public address that never leaves the machine's host.
    (Ipv4Addr::new(168, 63, 129, 16), 32, "link-local"),
    (Ipv4Addr::new(169, 254, 0, 0), 16, "link-local"),
    (Ipv4Addr::new(172, 16, 0, 0), 12, "private"),
    (Ipv4Addr::new(192, 0, 0, 0), 24, "reserved"),
    (Ipv4Addr::new(192, 0, 2, 0), 24, "reserved"),
    (Ipv4Addr::new(192, 88, 99, 0), 24, "reserved"),
    (Ipv4Addr::new(192, 168, 0, 0), 16, "private"),
    (Ipv4Addr::new(198, 18, 0, 0), 15, "reserved"),
    (Ipv4Addr::new(198, 51, 100, 0), 24, "reserved"),
    (Ipv4Addr::new(203, 0, 113, 0), 24, "reserved"),
    // Multicast, future use and broadcast.
    (Ipv4Addr::new(224, 0, 0, 0), 3, "reserved"),
];

/// The class of `address`, such as `loopback`, unless it is public.
pub(super) fn special_class(address: IpAddr) -> Option<&'static str> {
    match address.to_canonical() {
        IpAddr::V4(address) => class_v4(address.to_bits()),
        IpAddr::V6(address) => class_v6(address),
    }
}

fn class_v4(bits: u32) -> Option<&'static str> {
    let holds =
        |(network, length, _): &&(Ipv4Addr, u32, _)| (bits ^ network.to_bits()).leading_zeros() >= *length;
    SPECIAL_V4.iter().find(holds).map(|(.., class)| *class)
}

fn class_v6(address: Ipv6Addr) -> Option<&'static str> {
    let embedded = |high: u16, low: u16| class_v4(u32::from(high) << 16 | u32::from(low));
    match address.segments() {
        [0, 0, 0, 0, 0, 0, 0, 0] => Some("unspecified"),
        [0, 0, 0, 0, 0, 0, 0, 1] => Some("loopback"),
        // NAT64 and 6to4 lead to the IPv4 address that they hold.
        [0x64, 0xff9b, 0, 0, 0, 0, high, low] | [0x2002, high, low, ..] => embedded(high, low),
        // Protocol assignments such as Teredo, and documentation.
        [0x2001, 0..0x200 | 0xdb8, ..] | [0x3fff, 0..0x1000, ..] => Some("reserved"),
        [0x2000..0x4000, ..] => None,
        [0xfc00..0xfe00 | 0xfec0..0xff00, ..] => Some("private"),
        [0xfe80..0xfec0, ..] => Some("link-local"),
        _ => Some("reserved"),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_way_to_write_an_inner_address_has_its_class() {
        for (class, addresses) in [
            (
                None,
                "1.1.1.1 9.255.255.255 100.128.0.0 172.32.0.0 2606:4700::1 64:ff9b::101:101 2002:101:101::",
            ),
            (Some("loopback"), "127.0.0.1 127.255.0.9 ::1 ::ffff:127.0.0.1 64:ff9b::7f00:1 2002:7f00:1::"),
            (Some("private"), "10.0.0.1 100.64.0.0 100.127.255.255 172.31.0.1 192.168.1.1 fd00::1 fec0::1"),
            (Some("link-local"), "169.254.0.7 ::ffff:169.254.0.7 fe80::1 febf::1"),
            (Some("unspecified"), "0.0.0.0 0.1.2.3 ::"),
            (
                Some("reserved"),
                "224.0.0.1 255.255.255.255 198.19.0.1 ::10.0.0.1 64:ff9b:1::1 2001::1 ff02::1",
            ),
        ] {
            for address in addresses.split(' ') {
                assert_eq!(special_class(address.parse().unwrap()), class, "{address}");
            }
        }
    }
}
