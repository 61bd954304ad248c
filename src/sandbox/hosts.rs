//! The hosts that a profile opens, and the addresses that only naming them opens. It does no I/O.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::str::FromStr;
use std::sync::LazyLock;

use ipnet::IpNet;
use serde::Deserialize;

use crate::util::shorten;

/// IPv4 that the Internet does not route, and Azure's link to its host, which has a public address.
const PRIVATE_V4: &str = "0.0.0.0/8 10.0.0.0/8 100.64.0.0/10 127.0.0.0/8 168.63.129.16/32 169.254.0.0/16 172.16.0.0/12 \
                          192.0.0.0/24 192.0.2.0/24 192.88.99.0/24 192.168.0.0/16 198.18.0.0/15 198.51.100.0/24 \
                          203.0.113.0/24 224.0.0.0/3";
/// All of IPv6 outside 2000::/3, and within it the tunnels and the ranges for examples.
const PRIVATE_V6: &str = "::/3 4000::/2 8000::/1 2001::/23 2001:db8::/32 2002::/16 3fff::/20";
/// A NAT64 gateway turns such an address into the IPv4 one at its end.
const NAT64: [u16; 6] = [0x64, 0xff9b, 0, 0, 0, 0];

static PRIVATE: LazyLock<Vec<IpNet>> = LazyLock::new(|| {
    let ranges = PRIVATE_V4.split_whitespace().chain(PRIVATE_V6.split_whitespace());
    ranges.map(|range| range.parse().expect("the shipped ranges are valid")).collect()
});

#[derive(Clone, Debug, Default, PartialEq, Deserialize)]
#[serde(transparent)]
pub struct Hosts(pub Vec<Host>);

/// One entry of the list.
#[derive(Clone, Debug, PartialEq, Deserialize)]
#[serde(try_from = "String")]
pub struct Host {
    pub text: String,
    pattern: Pattern,
    port: Option<u16>,
}

#[derive(Clone, Debug, PartialEq)]
enum Pattern {
    AnyPublic,
    Name(String),
    /// With its leading dot.
    Suffix(String),
    Addresses(IpNet),
}

impl Hosts {
    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    /// Whether a name may be looked up. It is in the form that `url::Host` gives.
    pub fn has_name(&self, name: &str, port: u16) -> bool {
        let name = name.strip_suffix('.').unwrap_or(name);
        self.for_port(port).any(|pattern| match pattern {
            Pattern::AnyPublic => true,
            Pattern::Name(named) => name == named,
            Pattern::Suffix(suffix) => name.ends_with(suffix),
            Pattern::Addresses(_) => false,
        })
    }

    /// Whether an address may be reached. If it `is_vouched_for` by an open name, being public is enough.
    pub fn has_address(&self, address: IpAddr, port: u16, is_vouched_for: bool) -> bool {
        let any_public = is_vouched_for || self.for_port(port).any(|pattern| *pattern == Pattern::AnyPublic);
        self.names_address(address, port) || any_public && is_public(address)
    }

    pub fn names_address(&self, address: IpAddr, port: u16) -> bool {
        self.for_port(port)
            .any(|pattern| matches!(pattern, Pattern::Addresses(range) if range.contains(&address.to_canonical())))
    }

    /// The loopback's names that still mean the cell itself, since no entry gives them to the host.
    pub fn own_loopback(&self) -> Vec<&'static str> {
        let is_taken = |name: &str| {
            self.0.iter().any(|host| match &host.pattern {
                Pattern::Name(named) => named == name,
                Pattern::Addresses(range) => name.parse::<IpAddr>().is_ok_and(|address| range.contains(&address)),
                _ => false,
            })
        };
        ["localhost", "127.0.0.1", "0.0.0.0", "::1"].into_iter().filter(|name| !is_taken(name)).collect()
    }

    fn for_port(&self, port: u16) -> impl Iterator<Item = &Pattern> {
        self.0.iter().filter(move |host| host.port.is_none_or(|only| only == port)).map(|host| &host.pattern)
    }
}

fn is_public(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V6(address) if address.segments().starts_with(&NAT64) => {
            is_public(Ipv4Addr::from_bits(address.to_bits() as u32).into())
        }
        address => !PRIVATE.iter().any(|range| range.contains(&address)),
    }
}

impl FromStr for Host {
    type Err = String;

    fn from_str(given: &str) -> Result<Self, String> {
        let text = given.trim();
        let mistake = || {
            let forms = "HOST, HOST:PORT, *.DOMAIN, an address, or a range such as 10.0.0.0/8";
            format!("the host {:?} must be {forms}, with no scheme or path", shorten(given, 200))
        };
        let is_bare_v6 = text.split('/').next().is_some_and(|address| address.parse::<Ipv6Addr>().is_ok());
        let (host, port) = match text.rsplit_once(':').filter(|_| !is_bare_v6 && !text.ends_with(']')) {
            Some((host, port)) => (host, Some(port.parse().ok().filter(|port| *port != 0).ok_or_else(mistake)?)),
            None => (text, None),
        };
        let unbracketed = host.strip_prefix('[').and_then(|inner| inner.strip_suffix(']')).unwrap_or(host);
        let range = unbracketed.parse().or_else(|_| unbracketed.parse::<IpAddr>().map(|one| one.to_canonical().into()));
        let name = |text: &str| match url::Host::parse(text.strip_suffix('.').unwrap_or(text)) {
            Ok(url::Host::Domain(name)) if !name.contains(['*', ',']) => Ok(name),
            _ => Err(mistake()),
        };
        let pattern = match (range, host.strip_prefix("*.")) {
            (Ok(range), _) => Pattern::Addresses(range),
            _ if host == "*" => Pattern::AnyPublic,
            (_, Some(domain)) => Pattern::Suffix(format!(".{}", name(domain)?)),
            _ => Pattern::Name(name(host)?),
        };
        Ok(Host { text: text.into(), pattern, port })
    }
}

impl TryFrom<String> for Host {
    type Error = String;

    fn try_from(text: String) -> Result<Self, String> {
        text.parse()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn hosts(entries: &str) -> Hosts {
        Hosts(entries.split(' ').map(|entry| entry.parse().unwrap()).collect())
    }

    #[test]
    fn a_name_matches_whole_labels_and_its_port() {
        let open = hosts("Example.COM. *.corp.test:443 bücher.test");
        for (name, port) in
            [("example.com", 22), ("example.com.", 80), ("a.b.corp.test", 443), ("xn--bcher-kva.test", 80)]
        {
            assert!(open.has_name(name, port), "{name}");
        }
        for name in ["a.example.com", "notexample.com", "example.com.evil.test", "corp.test", "evilcorp.test"] {
            assert!(!open.has_name(name, 443), "{name}");
        }
        assert!(!open.has_name("a.corp.test", 80));
    }

    #[test]
    fn no_name_opens_a_private_address() {
        let private = "0.0.0.0 10.1.2.3 100.100.100.200 127.9.9.9 168.63.129.16 169.254.169.254 172.31.0.1 192.168.1.1 \
                       224.0.0.1 255.255.255.255 :: ::1 ::ffff:127.0.0.1 ::127.0.0.1 64:ff9b::a00:1 64:ff9b:1::1 \
                       2002:7f00:1:: 2001::1 fc00::1 fd00:ec2::254 fe80::1 fec0::1 ff02::1";
        for address in private.split_whitespace() {
            assert!(!hosts("*").has_address(address.parse().unwrap(), 80, true), "{address}");
        }
        for address in ["1.1.1.1", "172.32.0.1", "::ffff:8.8.8.8", "64:ff9b::808:808", "2606:4700::1111"] {
            let address = address.parse().unwrap();
            assert!(hosts("*").has_address(address, 80, false) && hosts("a.test").has_address(address, 80, true));
            assert!(!hosts("a.test *:443").has_address(address, 80, false));
        }
    }

    #[test]
    fn an_address_or_a_range_opens_just_that() {
        let open = hosts("127.0.0.1:8080 10.2.0.0/16 [::1]:9 fd00::/8 fe80::1 [fc00::/16]:1");
        for (address, port, is_open) in [
            ("127.0.0.1", 8080, true),
            ("::ffff:127.0.0.1", 8080, true),
            ("127.0.0.1", 8081, false),
            ("127.0.0.2", 8080, false),
            ("10.2.3.4", 1, true),
            ("10.3.0.0", 1, false),
            ("::1", 9, true),
            ("::1", 10, false),
            ("fd12::1", 5, true),
            ("fe80::1", 5, true),
            ("fc00::5", 1, true),
            ("fc00::5", 2, false),
        ] {
            assert_eq!(open.has_address(address.parse().unwrap(), port, false), is_open, "{address} {port}");
        }
        assert_eq!(open.own_loopback(), ["localhost", "0.0.0.0"]);
    }

    #[test]
    fn a_mistake_is_refused() {
        for entry in
            ["", "*.", "a*.test", "http://a.test", "a.test/x", "a.test:0", "a.test:99999", "a b", "0x7f.1", "u@a.test"]
        {
            assert!(entry.parse::<Host>().unwrap_err().contains("HOST:PORT"), "{entry}");
        }
    }
}
