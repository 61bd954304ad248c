//! The tools that a run may call.

use std::collections::HashMap;
use std::sync::{Arc, OnceLock};

use jsonschema::Validator;

use super::arguments;
use crate::stub::{self, Stub, ToolSpec};
use crate::util::shorten;
use crate::{Error, Result};

const MAX_NAME_CHARACTERS: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    BuiltIn,
    Caller,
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
        // Offline, so that a schema cannot make the server fetch a reference.
        let compile = || jsonschema::options().offline().build(&self.spec.input_schema);
        let compiled =
            self.validator.get_or_init(|| compile().map_err(|error| format!("its input_schema is not valid: {error}")));
        compiled.as_ref().map_err(Clone::clone)
    }

    pub(super) fn check(&self, arguments: &[u8]) -> std::result::Result<(), String> {
        let arguments = arguments::parse(arguments)?;
        self.validator()?.validate(&arguments).map_err(|error| {
            let problem = shorten(&error.masked_with("the value").to_string(), 500);
            match error.instance_path().as_str().strip_prefix('/') {
                Some(place) => format!("argument {}: {problem}", shorten(place, 200)),
                None => problem,
            }
        })
    }
}

pub struct Allowlist {
    tools: HashMap<String, Arc<Tool>>,
    pub stub: Arc<Stub>,
}

impl Allowlist {
    pub fn new(tools: Vec<Arc<Tool>>) -> Result<Self> {
        let stub = Arc::new(stub::generate(&tools.iter().map(|tool| &tool.spec).collect::<Vec<_>>()));
        let mut by_name = HashMap::new();
        for tool in tools {
            if let Some(twin) = by_name.insert(tool.spec.name.clone(), tool) {
                return Err(Error::invalid(format_args!("two tools are named {:?}", twin.spec.name)));
            }
        }
        Ok(Allowlist { tools: by_name, stub })
    }

    pub fn get(&self, name: &str) -> Option<&Arc<Tool>> {
        self.tools.get(name)
    }

    pub(super) fn summary(&self) -> String {
        let mut names: Vec<_> = self.tools.keys().map(String::as_str).collect();
        names.sort_unstable();
        if names.is_empty() { "none".into() } else { shorten(&names.join(", "), 2000) }
    }
}
