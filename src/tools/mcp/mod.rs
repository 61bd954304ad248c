//! Other MCP servers' tools, as a script's.

pub mod config;
mod process;
mod upstream;
pub mod wire;

use std::collections::{HashMap, HashSet};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use serde_json::value::RawValue;
use tokio::sync::watch;
use tokio_util::task::{AbortOnDropHandle, TaskTracker};

use self::config::Address;
use self::upstream::Upstream;
use crate::broker::{BoxFuture, Outcome, Provider, Tool};
use crate::sandbox::{Files, WorkspaceAccess, holds_code};
use crate::stub::ToolSpec;
use crate::{Error, Result};

/// A server that takes longer to start joins later, since toolcell's own host is waiting too.
const START_PATIENCE: Duration = Duration::from_secs(20);

#[derive(Default)]
pub struct Servers {
    upstreams: Vec<Arc<Upstream>>,
    /// It goes up when any of their tools change.
    version: watch::Sender<u64>,
    following: Vec<AbortOnDropHandle<()>>,
}

/// A tool, and what it is called where it comes from.
pub struct Offered {
    pub tool: Arc<Tool>,
    pub server: String,
    pub own_name: String,
}

impl Offered {
    /// Whether `--tools` means it by this name.
    pub fn is_named(&self, name: &str) -> bool {
        name == self.server || name == self.own_name || name == self.qualified_name()
    }

    pub fn qualified_name(&self) -> String {
        qualified(&self.server, &self.own_name)
    }
}

/// Keeps the servers' code from scripts, which could otherwise have theirs run outside the sandbox.
pub fn guard(addresses: &mut [(String, Address)], files: &mut Files, workspace: Option<&Path>) -> Result<()> {
    let workspace = workspace.filter(|_| files.workspace == WorkspaceAccess::ReadWrite);
    let writable = files.write.iter().map(|tree| &**tree).chain(workspace).filter_map(|tree| tree.canonicalize().ok());
    let writable: Vec<_> = writable.collect();
    for (_, address) in addresses {
        let Address::Command(command) = address else { continue };
        command.avoid(&writable);
        files.code_paths.extend(command.code_paths());
    }
    // Now, before any of them starts.
    writable
        .iter()
        .find(|tree| files.code_paths.iter().any(|path| path.canonicalize().is_ok_and(|real| real == **tree)))
        .map_or(Ok(()), |tree| Err(holds_code(tree)))
}

impl Servers {
    /// One that fails is tried again later, and stops no other.
    pub async fn start(addresses: Vec<(String, Address)>, message_bytes: usize) -> Result<Self> {
        if addresses.is_empty() {
            return Ok(Servers::default());
        } else if std::env::var_os(process::NESTED).is_some() {
            return Err(Error::invalid("--mcp-config: this toolcell was itself started from such a file"));
        }
        let (mut servers, starting) = (Servers::default(), TaskTracker::new());
        for (name, address) in addresses {
            let (upstream, token) = (Upstream::new(name, address, message_bytes), starting.token());
            let follow = upstream.clone().follow(servers.version.clone(), move || drop(token));
            servers.following.push(AbortOnDropHandle::new(tokio::spawn(follow)));
            servers.upstreams.push(upstream);
        }
        starting.close();
        let _ = tokio::time::timeout(START_PATIENCE, starting.wait()).await;
        Ok(servers)
    }

    pub fn version(&self) -> u64 {
        *self.version.borrow()
    }

    pub fn changes(&self) -> watch::Receiver<u64> {
        self.version.subscribe()
    }

    /// The names of those that have no tools yet, and why.
    pub fn failures(&self) -> Vec<(&str, String)> {
        self.upstreams
            .iter()
            .filter_map(|upstream| Some((&*upstream.name, upstream.tools.lock().clone().err()?)))
            .collect()
    }

    pub fn is_empty(&self) -> bool {
        self.upstreams.is_empty()
    }

    /// Each has its own name, unless that is `taken` or another server has it too. Then its server's comes first.
    pub fn tools(&self, mut taken: HashSet<String>, needs_approval: impl Fn(&str) -> bool) -> Vec<Offered> {
        let lists = self.upstreams.iter().filter_map(|upstream| Some((upstream, upstream.tools.lock().clone().ok()?)));
        let lists: Vec<_> = lists.collect();
        let all = || lists.iter().flat_map(|(upstream, tools)| tools.iter().map(move |tool| (*upstream, tool)));
        let mut owners = HashMap::<&str, usize>::new();
        all().for_each(|(_, tool)| *owners.entry(&tool.name).or_default() += 1);
        let kept: HashSet<_> = owners
            .into_iter()
            .filter(|(name, count)| *count == 1 && !taken.contains(*name))
            .map(|found| found.0)
            .collect();
        taken.extend(kept.iter().map(|name| name.to_string()));
        let offer = |(upstream, tool): (&Arc<Upstream>, &rmcp::model::Tool)| {
            let (server, own_name) = (upstream.name.clone(), tool.name.to_string());
            let mut name = own_name.clone();
            if !kept.contains(&*own_name) {
                name = qualified(&server, &own_name);
                while !taken.insert(name.clone()) {
                    name.push('_');
                }
            }
            let spec = ToolSpec {
                name,
                description: tool.description.as_deref().or(tool.title.as_deref()).unwrap_or_default().into(),
                input_schema: tool.schema_as_json_value(),
                // Under either name, or a clash would spare it.
                needs_approval: needs_approval(&own_name) || needs_approval(&qualified(&server, &own_name)),
                toolset: Some(server.clone()),
            };
            let tool = Tool::of_service(spec, Arc::new(Remote { upstream: upstream.clone(), name: own_name.clone() }));
            Offered { tool, server, own_name }
        };
        all().map(offer).collect()
    }

    pub async fn close(&self) {
        self.following.iter().for_each(AbortOnDropHandle::abort);
        futures_util::future::join_all(self.upstreams.iter().map(|upstream| upstream.close())).await;
    }
}

fn qualified(server: &str, tool: &str) -> String {
    format!("{server}_{tool}")
}

struct Remote {
    upstream: Arc<Upstream>,
    name: String,
}

impl Provider for Remote {
    fn call<'a>(&'a self, _: &'a Tool, arguments: &'a RawValue) -> BoxFuture<'a, Outcome> {
        Box::pin(self.upstream.call(&self.name, arguments))
    }
}
