//! Writes the `hermes_tools` module for a list of tools.
//!
//! Names, descriptions and defaults come from outside. They reach the source only through
//! `text::string`, `text::docstring` or `names::Names`, so none of them can become code.

mod names;
mod signature;
mod text;

use std::fmt::Write;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use self::names::Names;
pub use self::names::is_keyword;
use self::signature::Signature;
pub use self::text::string as python_string;

/// What every module has besides its tools and `help`, which `import *` must not put in the built-in's place.
const HELPERS: [&str; 7] = ["ToolDenied", "ToolError", "call", "json_parse", "retry", "search_tools", "shell_quote"];

/// A tool, as its provider describes it.
#[derive(Clone, Debug, Default, Deserialize, Serialize, utoipa::ToSchema)]
pub struct ToolSpec {
    pub name: String,
    #[serde(default)]
    pub description: String,
    /// A JSON Schema for its arguments.
    #[serde(default = "any_object", alias = "parameters", alias = "inputSchema")]
    pub input_schema: Value,
    /// Whether each call must be approved first.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub needs_approval: bool,
    /// The profile can limit a toolset to the sessions of one source.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub toolset: Option<String>,
}

pub fn any_object() -> Value {
    serde_json::json!({"type": "object"})
}

#[derive(Debug)]
pub struct Stub {
    pub source: String,
    /// Each tool's signature and documentation, as a model should read them.
    pub listing: String,
    /// Each tool's name in Python, in the order given.
    pub functions: Vec<String>,
}

pub fn generate(tools: &[&ToolSpec]) -> Stub {
    // A tool may take the name of one of the optional helpers, and then replaces it.
    let functions =
        Names::reserving(&["ToolDenied", "ToolError", "_tools"]).assign(tools.iter().map(|tool| &*tool.name));
    let mut source = format!(
        "\"\"\"The tools that this run may call. Each also has `.map(calls)` and `.aio(...)`.\"\"\"\n\n\
         from __future__ import annotations\n\nimport _toolcell_tools as _tools\nfrom _toolcell_tools import help, {}\n\n\
         __all__ = [{}]\n__getattr__ = _tools.explain_missing({})\n",
        HELPERS.join(", "),
        HELPERS
            .into_iter()
            .chain(functions.iter().map(String::as_str))
            .map(text::string)
            .collect::<Vec<_>>()
            .join(", "),
        text::tuple(functions.iter().map(String::as_str)),
    );
    let mut listing = String::new();
    for (tool, function) in tools.iter().zip(&functions) {
        let signature = Signature::new(&tool.input_schema);
        let documentation = signature.document(&tool.description);
        let (parameters, name) = (signature.parameters(), text::string(&tool.name));
        let _ = write!(
            source,
            "\n\n@_tools.tool({name}, {}, {}{})\ndef {function}({parameters}):\n    {}\n    return {}\n",
            signature.renamed(),
            signature.not_null(),
            tool.toolset.as_deref().map(|toolset| format!(", {}", text::string(toolset))).unwrap_or_default(),
            text::docstring(&documentation),
            signature.arguments(),
        );
        let _ = writeln!(listing, "{function}({parameters})");
        listing.extend(documentation.lines().filter(|line| !line.is_empty()).map(|line| format!("    {line}\n")));
    }
    Stub { source, listing, functions }
}
