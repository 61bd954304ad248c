//! The way out to the network: first the name is checked, then each address that it resolves to.

mod proxy;

use std::net::{IpAddr, SocketAddr};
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
        let is_open = |address: &IpAddr| hosts.has_address(*address, port, is_name || tool.is_some());
        let opened: Vec<_> = found.iter().copied().filter(is_open).collect();
        let refusal = match found.first() {
            _ if !self.audit.note_host(&self.trace_id, tool, &host.to_string(), port, &opened) => {
                "the audit log cannot be written".into()
            }
            _ if !opened.is_empty() => return Ok(opened.into_iter().map(|address| (address, port).into()).collect()),
            Some(&address) if is_name => {
                format!("it leads to a private address; open that with {OPTION} {}", SocketAddr::from((address, port)))
            }
            _ => format!("open it with {OPTION} {host}:{port}, or network.allow in the profile"),
        };
        Err(Obstacle::Refused(format!("toolcell refused {host}:{port}: {refusal}")))
    }
}
