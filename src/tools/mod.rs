//! Providers, and the grant that chooses among them.

mod census;
pub mod files;
pub mod mcp;
mod router;
pub mod web;

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, LazyLock};

use globset::GlobSet;

pub use self::census::Census;
use self::mcp::{Offered, Servers};
pub use self::router::Router;
use crate::broker::{Allowlist, Tool, not_granted};
use crate::sandbox::Profile;
use crate::stub::ToolSpec;
use crate::{Error, Result};

static BUILT_INS: LazyLock<Vec<ToolSpec>> = LazyLock::new(|| {
    let lists =
        [include_str!("files/tools.json"), include_str!("../terminal/tools.json"), include_str!("web/tools.json")];
    let parse = |list| serde_json::from_str::<Vec<_>>(list).expect("the shipped descriptions are valid");
    lists.into_iter().flat_map(parse).collect()
});

/// The tools that the server grants, and the profile's ceiling on all tools.
#[derive(Clone)]
pub struct Toolbox {
    granted: Vec<Arc<Tool>>,
    pub servers: Arc<Servers>,
    /// The names of those servers or their tools that are granted, unless all are.
    chosen: Option<Vec<String>>,
    admitted: Option<GlobSet>,
    asked: GlobSet,
    sources: BTreeMap<String, String>,
}

impl Toolbox {
    /// `names` are built-in tools to grant. If there are any, they also choose among the servers' tools.
    pub fn new(names: &[String], profile: &Profile, servers: Servers) -> Result<Self> {
        let (admitted, asked) = (profile.tool_patterns()?, profile.approval_patterns()?);
        let (mut granted, mut chosen): (Vec<Arc<Tool>>, _) = (Vec::new(), Vec::new());
        let offered = if names.is_empty() { Vec::new() } else { servers.tools(HashSet::new(), |_| false) };
        for name in names {
            match BUILT_INS.iter().find(|spec| spec.name == *name) {
                Some(_) if granted.iter().any(|tool| tool.spec.name == *name) => {}
                Some(spec) => granted.push(Tool::built_in(spec.clone())),
                // It may be a tool of a server that has yet to start.
                None if offered.iter().any(|tool| tool.is_named(name)) || !servers.failures().is_empty() => {
                    chosen.push(name.clone())
                }
                None => {
                    let known: Vec<_> = BUILT_INS.iter().map(|spec| spec.name.as_str()).collect();
                    let besides = if servers.is_empty() { "" } else { ", nor an MCP server or tool of that name" };
                    let known = known.join(", ");
                    return Err(Error::invalid(format_args!(
                        "there is no built-in tool {name:?}{besides}; there are {known}"
                    )));
                }
            }
        }
        let (chosen, sources) = ((!names.is_empty()).then_some(chosen), profile.tools.sources.clone());
        Ok(Toolbox { granted, servers: Arc::new(servers), chosen, admitted, asked, sources })
    }

    pub fn grants(&self, built_in: &str) -> bool {
        self.granted.iter().any(|tool| tool.spec.name == built_in)
    }

    /// Narrows the server's grant to these tools.
    pub fn keep(&mut self, names: &[String]) -> Result<()> {
        let served = self.served(&[]);
        let is_built_in = |name: &&String| self.granted.iter().any(|tool| tool.spec.name == **name);
        let (kept, others): (Vec<_>, Vec<_>) = names.iter().partition(is_built_in);
        if let Some(name) = others.iter().find(|name| !served.iter().any(|tool| tool.is_named(name))) {
            return Err(Error::invalid(format_args!("the tool {name:?} is not granted by the server's --tools")));
        }
        let meant = served.iter().filter(|tool| others.iter().any(|name| tool.is_named(name)));
        self.chosen = Some(meant.map(Offered::qualified_name).collect());
        self.granted.retain(|tool| kept.contains(&&tool.spec.name));
        Ok(())
    }

    /// The MCP servers' granted tools, under names that no built-in tool has, nor any of the caller's `own`.
    fn served(&self, own: &[Arc<Tool>]) -> Vec<Offered> {
        if self.servers.is_empty() {
            return Vec::new();
        }
        let taken = self.granted.iter().chain(own).map(|tool| tool.spec.name.clone()).collect();
        let mut tools = self.servers.tools(taken, |name| self.asked.is_match(name));
        tools.retain(|tool| self.chosen.as_ref().is_none_or(|names| names.iter().any(|name| tool.is_named(name))));
        tools
    }

    /// What is granted, by the server or as the caller's `own`, and that both the profile and `allow` admit.
    /// `source` is the session's.
    pub fn allowlist(&self, own: &[Arc<Tool>], allow: Option<&[String]>, source: Option<&str>) -> Result<Allowlist> {
        let (version, served) = (self.servers.version(), self.served(own));
        let granted = || self.granted.iter().chain(own).chain(served.iter().map(|offered| &offered.tool));
        let names: HashSet<_> = granted().map(|tool| &tool.spec.name).collect();
        if let Some(name) = allow.into_iter().flatten().find(|name| !names.contains(name)) {
            return Err(not_granted(name));
        }
        let allow: Option<HashSet<_>> = allow.map(|names| names.iter().collect());
        let is_allowed = |name: &String| {
            allow.as_ref().is_none_or(|allow| allow.contains(name))
                && self.admitted.as_ref().is_none_or(|patterns| patterns.is_match(name))
        };
        let suits_source = |toolset: &String| self.sources.get(toolset).is_none_or(|only| Some(&**only) == source);
        let tools = granted().filter(|tool| is_allowed(&tool.spec.name) && tool.spec.toolset.iter().all(suits_source));
        Allowlist::new(tools.cloned().collect(), self.asked.clone(), version)
    }
}
