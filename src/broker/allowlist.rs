//! The tools that a run may call.

use std::collections::{HashMap, HashSet};
use std::sync::{Arc, OnceLock};

use globset::GlobSet;
use jsonschema::Validator;
use parking_lot::RwLock;
use serde_json::Value;

use super::{Provider, arguments};
use crate::stub::{self, Stub, ToolSpec};
use crate::util::shorten;
use crate::{Error, Result};

const MAX_NAME_CHARACTERS: usize = 256;

pub enum Source {
    BuiltIn,
    Caller,
    /// It brings its own provider.
    Service(Arc<dyn Provider>),
}

pub struct Tool {
    pub spec: ToolSpec,
    pub source: Source,
    /// Compiled on first use, which a one-off run that calls no tool is spared.
    validator: OnceLock<std::result::Result<Validator, String>>,
}

impl Tool {
    pub fn built_in(spec: ToolSpec) -> Arc<Self> {
        Arc::new(Tool { spec, source: Source::BuiltIn, validator: OnceLock::new() })
    }

    pub fn of_service(spec: ToolSpec, provider: Arc<dyn Provider>) -> Arc<Self> {
        Arc::new(Tool { spec, source: Source::Service(provider), validator: OnceLock::new() })
    }

    /// A tool of the caller's own, if its description is sound.
    pub fn of_caller(spec: ToolSpec) -> Result<Arc<Self>> {
        if !(1..=MAX_NAME_CHARACTERS).contains(&spec.name.chars().count()) {
            return Err(Error::invalid(format_args!("a tool's name must have 1 to {MAX_NAME_CHARACTERS} characters")));
        }
        let tool = Tool { spec, source: Source::Caller, validator: OnceLock::new() };
        match tool.validator() {
            Ok(_) => Ok(Arc::new(tool)),
            Err(problem) => Err(Error::invalid(format_args!("tool {:?}: {problem}", tool.spec.name))),
        }
    }

    fn validator(&self) -> std::result::Result<&Validator, String> {
        let explain = |error| format!("its input_schema is not valid: {error}");
        let compiled = self.validator.get_or_init(|| compile(&self.spec.input_schema).map_err(explain));
        compiled.as_ref().map_err(Clone::clone)
    }

    pub(super) fn check(&self, arguments: &[u8]) -> std::result::Result<(), String> {
        let arguments = arguments::parse(arguments)?;
        // Its user cannot mend a service's schema, and the service checks its arguments too.
        if matches!(self.source, Source::Service(_)) && self.validator().is_err() {
            return Ok(());
        }
        self.validator()?.validate(&arguments).map_err(|error| {
            let problem = shorten(&error.masked_with("the value").to_string(), 500);
            match error.instance_path().as_str().strip_prefix('/') {
                Some(place) => format!("argument {}: {problem}", shorten(place, 200)),
                None => problem,
            }
        })
    }
}

/// Offline, so that a schema cannot make the server fetch a reference.
fn compile(schema: &Value) -> std::result::Result<Validator, String> {
    jsonschema::options().offline().build(schema).map_err(|error| error.to_string())
}

pub fn is_schema(schema: &Value) -> bool {
    compile(schema).is_ok()
}

pub struct Allowlist {
    /// In the order that they were granted.
    tools: Vec<Arc<Tool>>,
    places: HashMap<String, usize>,
    /// The names that need approval, besides the tools that say so themselves.
    asked: GlobSet,
    pub stub: Arc<Stub>,
    /// Which of the services' changing lists it was made from.
    pub version: u64,
}

impl Allowlist {
    pub fn new(tools: Vec<Arc<Tool>>, asked: GlobSet, version: u64) -> Result<Self> {
        let stub = Arc::new(stub::generate(&tools.iter().map(|tool| &tool.spec).collect::<Vec<_>>()));
        let mut places = HashMap::new();
        for (place, tool) in tools.iter().enumerate() {
            if places.insert(tool.spec.name.clone(), place).is_some() {
                return Err(Error::invalid(format_args!("two tools are named {:?}", tool.spec.name)));
            }
        }
        Ok(Allowlist { tools, places, asked, stub, version })
    }

    pub fn get(&self, name: &str) -> Option<&Arc<Tool>> {
        self.tools.get(*self.places.get(name)?)
    }

    pub fn tools(&self) -> &[Arc<Tool>] {
        &self.tools
    }

    pub fn names(&self) -> impl Iterator<Item = &str> {
        self.tools.iter().map(|tool| tool.spec.name.as_str())
    }

    /// Only the tools that `allow` names, each of which must be here.
    pub fn narrowed(self: &Arc<Self>, allow: &[String]) -> Result<Arc<Self>> {
        if let Some(name) = allow.iter().find(|name| self.get(name).is_none()) {
            return Err(not_granted(name));
        }
        let allow: HashSet<_> = allow.iter().map(String::as_str).collect();
        self.filtered(|name| allow.contains(name))
    }

    pub fn filtered(self: &Arc<Self>, keeps: impl Fn(&str) -> bool) -> Result<Arc<Self>> {
        if self.names().all(&keeps) {
            return Ok(self.clone());
        }
        let kept = self.tools.iter().filter(|tool| keeps(&tool.spec.name)).cloned().collect();
        Allowlist::new(kept, self.asked.clone(), self.version).map(Arc::new)
    }

    pub(super) fn needs_approval(&self, tool: &Tool) -> bool {
        tool.spec.needs_approval || self.asked.is_match(&tool.spec.name)
    }

    pub(super) fn summary(&self, narrowing: &Narrowing) -> String {
        let mut names: Vec<_> = self.names().filter(|name| narrowing.admits(name)).collect();
        names.sort_unstable();
        if names.is_empty() { "none".into() } else { shorten(&names.join(", "), 2000) }
    }
}

pub fn not_granted(name: &str) -> Error {
    Error::invalid(format_args!(
        "`allow` names {:?}, which is not granted; it can only narrow the grant",
        shorten(name, 256)
    ))
}

/// The names to which a session's grant has been narrowed. It binds the runs in progress too.
#[derive(Default)]
pub struct Narrowing(RwLock<Option<HashSet<String>>>);

impl Narrowing {
    pub fn admits(&self, name: &str) -> bool {
        self.0.read().as_ref().is_none_or(|names| names.contains(name))
    }

    pub fn narrow(&self, allow: &[String]) {
        let names = allow.iter().filter(|name| self.admits(name)).cloned().collect();
        *self.0.write() = Some(names);
    }
}
