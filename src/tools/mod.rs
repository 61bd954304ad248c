//! Providers, and the grant that chooses among them.

pub mod files;

use std::collections::{BTreeMap, HashSet};
use std::sync::{Arc, LazyLock};

use globset::GlobSet;
use serde_json::value::RawValue;

use self::files::Workspace;
use crate::broker::{Allowlist, BoxFuture, Outcome, Provider, Source, Tool, not_granted};
use crate::sandbox::Profile;
use crate::stub::ToolSpec;
use crate::{Error, Result};

static BUILT_INS: LazyLock<Vec<ToolSpec>> = LazyLock::new(|| {
    serde_json::from_str(include_str!("files/tools.json")).expect("the shipped descriptions are valid")
});

/// The built-in tools that were granted, and the profile's ceiling on all tools.
#[derive(Clone)]
pub struct Toolbox {
    granted: Vec<Arc<Tool>>,
    admitted: Option<GlobSet>,
    asked: GlobSet,
    sources: BTreeMap<String, String>,
}

impl Toolbox {
    pub fn new(built_ins: &[String], profile: &Profile) -> Result<Self> {
        let mut granted: Vec<Arc<Tool>> = Vec::new();
        for name in built_ins {
            let Some(spec) = BUILT_INS.iter().find(|spec| spec.name == *name) else {
                let known: Vec<_> = BUILT_INS.iter().map(|spec| spec.name.as_str()).collect();
                return Err(Error::invalid(format_args!(
                    "there is no built-in tool {name:?}; there are {}",
                    known.join(", ")
                )));
            };
            if granted.iter().all(|tool| tool.spec.name != *name) {
                granted.push(Tool::built_in(spec.clone()));
            }
        }
        let (admitted, asked) = (profile.tool_patterns()?, profile.approval_patterns()?);
        Ok(Toolbox { granted, admitted, asked, sources: profile.tools.sources.clone() })
    }

    pub fn keep_built_ins(&mut self, names: &[String]) -> Result<()> {
        if let Some(name) = names.iter().find(|name| self.granted.iter().all(|tool| tool.spec.name != **name)) {
            return Err(Error::invalid(format_args!(
                "the built-in tool {name:?} is not granted by the server's --tools"
            )));
        }
        self.granted.retain(|tool| names.contains(&tool.spec.name));
        Ok(())
    }

    /// What is granted, by the server or as the caller's `own`, and that both the profile and `allow` admit.
    /// `source` is the session's.
    pub fn allowlist(&self, own: &[Arc<Tool>], allow: Option<&[String]>, source: Option<&str>) -> Result<Allowlist> {
        let granted = || self.granted.iter().chain(own);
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
        Allowlist::new(tools.cloned().collect(), self.asked.clone())
    }
}

/// Sends each of a run's calls to the provider of its tool.
pub struct Router {
    pub workspace: Arc<Workspace>,
    pub caller: Option<Arc<dyn Provider>>,
}

impl Provider for Router {
    fn call<'a>(&'a self, tool: &'a Tool, arguments: &'a RawValue) -> BoxFuture<'a, Outcome> {
        match (tool.source, &self.caller) {
            (Source::BuiltIn, _) => {
                Box::pin(files::call(self.workspace.clone(), tool.spec.name.clone(), arguments.to_owned()))
            }
            (Source::Caller, Some(caller)) => caller.call(tool, arguments),
            (Source::Caller, None) => Box::pin(std::future::ready(Err("no caller is there to answer".into()))),
        }
    }

    fn approve<'a>(&'a self, tool: &'a Tool, arguments: &'a RawValue) -> BoxFuture<'a, bool> {
        Box::pin(async move {
            let Some(caller) = &self.caller else { return false };
            caller.approve(tool, arguments).await
        })
    }
}
