//! The way out to the network: first the name is checked, then each address that it resolves to.

mod proxy;
mod relay;

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr, UdpSocket};
use std::sync::Arc;

use url::Host;

pub use self::proxy::{Proxy, target_of};
use crate::broker::AuditLog;
use crate::sandbox::Policy;

const OPTION: &str = "--allow-host";

/// Decides for one run, and records each decision.
#[derive(Clone)]
pub struct Gate {
    pub policy: Arc<Policy>,
    pub audit: Arc<AuditLog>,
    pub trace_id: String,
}

/// Each has one line of ASCII for a person or a model.
#[derive(Debug, thiserror::Error)]
pub enum Obstacle {
    #[error("{0}")]
    Refused(String),
    #[error("{0}")]
    Failed(String),
}

impl Gate {
    /// The addresses to connect to, which must not be looked up again. A built-in `tool` may reach any public host.
    pub async fn open(&self, tool: Option<&str>, host: &Host, port: u16) -> Result<Vec<SocketAddr>, Obstacle> {
        let hosts = &self.policy.profile.network.allow;
        let found: Vec<IpAddr> = match host {
            Host::Ipv4(address) => vec![(*address).into()],
            Host::Ipv6(address) => vec![(*address).into()],
            Host::Domain(name) if tool.is_some() || hosts.has_name(name, port) => {
                let found = tokio::net::lookup_host((name.as_str(), port)).await;
                let found = found.map_err(|_| Obstacle::Failed(format!("toolcell could not find the host {name}")))?;
                found.map(|address| address.ip()).collect()
            }
            // Not even looked up, since a query is a message to whoever owns the name.
            Host::Domain(_) => Vec::new(),
        };
        let is_name = matches!(host, Host::Domain(_));
        let is_open = |&address: &IpAddr| {
            hosts.names_address(address, port)
                || hosts.has_address(address, port, is_name || tool.is_some()) && !is_own(address)
        };
        let opened: Vec<_> = found.iter().copied().filter(is_open).collect();
        let refusal = match found.first() {
            _ if !self.audit.note_host(&self.trace_id, tool, &host.to_string(), port, &opened) => {
                "the audit log cannot be written".into()
            }
            _ if !opened.is_empty() => return Ok(opened.into_iter().map(|address| (address, port).into()).collect()),
            // Which one is not said, or a script could map the host's network.
            Some(_) if is_name => format!("it leads to a private address; open that with {OPTION} ADDRESS:{port}"),
            Some(address) if address.is_loopback() && tool.is_none() => {
                format!("open it with {OPTION} {host}:{port} if the host's is meant; the cell's own is localhost")
            }
            _ => format!("open it with {OPTION} {host}:{port}, or network.allow in the profile"),
        };
        Err(Obstacle::Refused(format!("toolcell refused {host}:{port}: {refusal}")))
    }
}

/// Whether it is this machine's, where services may count on a firewall that a connection from inside does not pass.
fn is_own(address: IpAddr) -> bool {
    let address = address.to_canonical();
    let any: IpAddr = if address.is_ipv4() { Ipv4Addr::UNSPECIFIED.into() } else { Ipv6Addr::UNSPECIFIED.into() };
    // It sends nothing, but has the kernel choose a source.
    let source =
        UdpSocket::bind((any, 0)).and_then(|socket| socket.connect((address, 9)).and_then(|()| socket.local_addr()));
    source.is_ok_and(|source| source.ip() == address)
}

#[cfg(test)]
mod tests {
    #[test]
    fn an_interfaces_address_is_the_machines_own() {
        let [own, mapped, other] = ["127.0.0.1", "::ffff:127.0.0.1", "127.0.0.2"].map(|text| text.parse().unwrap());
        assert!(super::is_own(own) && super::is_own(mapped) && !super::is_own(other));
    }
}
