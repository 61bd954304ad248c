//! Turns a request's `tools` and `allow` into an allowlist, and remembers the last ones.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::value::RawValue;

use crate::Result;
use crate::broker::{Allowlist, Tool};
use crate::engine::{Engine, Session};
use crate::error::Context;
use crate::sandbox::Limits;
use crate::stub::ToolSpec;
use crate::tools::Toolbox;

const MAX_REMEMBERED: usize = 64;
const MAX_REMEMBERED_BYTES: usize = 1 << 20;

/// The text of a request's `tools`, its `allow` and its source.
type Key = (Option<String>, Option<Vec<String>>, Option<String>);

pub struct Grants {
    pub engine: Arc<Engine>,
    pub limits: Limits,
    pub toolbox: Arc<Toolbox>,
    /// The caller's tools, for requests that bring none.
    standing: Vec<Arc<Tool>>,
    remembered: Mutex<HashMap<Key, Arc<Allowlist>>>,
}

impl Grants {
    pub fn new(engine: Arc<Engine>) -> Self {
        let (toolbox, limits) = (Arc::new(engine.toolbox.clone()), *engine.limits());
        Grants { engine, limits, toolbox, standing: Vec::new(), remembered: Mutex::default() }
    }

    /// For a client that brings tools for all its requests, or wants less than the server grants.
    pub fn chosen(
        engine: Arc<Engine>,
        tools: Option<&RawValue>,
        built_ins: Option<&[String]>,
        timeout: Option<f64>,
    ) -> Result<Self> {
        let mut grants = Grants::new(engine);
        grants.standing = tools.map(own_tools).transpose()?.unwrap_or_default();
        built_ins.map(|names| Arc::make_mut(&mut grants.toolbox).keep(names)).transpose()?;
        grants.limits = grants.limits.with_timeout(timeout)?;
        // Now, so that a mistake in its tools is reported at once.
        grants.allowlist(None, None, None).map(|_| grants)
    }

    pub fn allowlist(
        &self,
        tools: Option<&RawValue>,
        allow: Option<Vec<String>>,
        source: Option<String>,
    ) -> Result<Arc<Allowlist>> {
        let key: Key = (tools.map(|tools| tools.get().into()), allow, source);
        if let Some(known) =
            self.remembered.lock().get(&key).filter(|known| known.version == self.toolbox.servers.version())
        {
            return Ok(known.clone());
        }
        let own = tools.map(own_tools).transpose()?;
        let own = own.as_ref().unwrap_or(&self.standing);
        let allowlist = Arc::new(self.toolbox.allowlist(own, key.1.as_deref(), key.2.as_deref())?);
        let mut remembered = self.remembered.lock();
        if remembered.len() == MAX_REMEMBERED {
            remembered.clear();
        }
        let texts = key.0.iter().chain(key.1.iter().flatten()).chain(&key.2);
        if texts.map(|text| size_of::<String>() + text.len()).sum::<usize>() <= MAX_REMEMBERED_BYTES {
            remembered.insert(key, allowlist.clone());
        }
        Ok(allowlist)
    }

    pub fn in_session(
        &self,
        session: &Session,
        tools: Option<&RawValue>,
        allow: Option<Vec<String>>,
    ) -> Result<Arc<Allowlist>> {
        match (tools, allow) {
            (None, None) => session.allowlist(),
            (None, Some(allow)) => session.allowlist()?.narrowed(&allow),
            (tools, allow) => self.allowlist(tools, allow, session.source().map(Into::into)),
        }
    }
}

fn own_tools(tools: &RawValue) -> Result<Vec<Arc<Tool>>> {
    serde_json::from_str::<Vec<ToolSpec>>(tools.get()).blame("tools")?.into_iter().map(Tool::of_caller).collect()
}
