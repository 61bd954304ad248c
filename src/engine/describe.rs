//! `execute_code`, described for a model.

use std::collections::BTreeMap;
use std::fmt::Write;

use serde_json::json;

use super::{Engine, Session};
use crate::broker::Allowlist;
use crate::sandbox::{Limits, Tier, WorkspaceAccess};
use crate::stub::ToolSpec;

/// Past both of these, tools are only named.
const MANY_TOOLS: usize = 40;
const LONG_LISTING_BYTES: usize = 16 << 10;
/// Past this many, they are named only while the description is within this share of their schemas' size.
const TOO_MANY_TOOLS: usize = 200;
const SHARE: f64 = 0.015;

impl Engine {
    pub fn describe(&self, allowlist: &Allowlist, limits: &Limits, session: Option<&Session>) -> ToolSpec {
        let (is_for_session, workspace) =
            (session.is_some(), session.map_or(self.workspace.as_deref(), Session::workspace));
        let profile = &self.policy.profile;
        let mut text = format!(
            "Run a Python {} script. You get back what it prints and its last expression's value, so filter and \
             summarise in the script. {}\n\n",
            self.facts().python_version,
            if is_for_session {
                "Variables last from one run to the next."
            } else {
                "Each run starts with no variables."
            }
        );
        let _ = match (workspace, profile.files.workspace) {
            (Some(path), WorkspaceAccess::ReadWrite) => {
                write!(text, "It runs in {}, where files last. ", path.display())
            }
            (Some(path), WorkspaceAccess::ReadOnly) => {
                write!(text, "It runs in {}, which is read-only. ", path.display())
            }
            (None, _) if is_for_session => write!(text, "It runs in a folder that lasts as long as the variables. "),
            (None, _) => write!(text, "It runs in an empty folder that is discarded afterwards. "),
        };
        text += "Files that it writes to $TOOLCELL_OUT are returned. ";
        if workspace.is_none() && profile.files.workspace == WorkspaceAccess::ReadOnly {
            text += "Its folder is read-only. ";
        }
        if self.policy.tier != Tier::None {
            let hosts: Vec<_> = profile.network.allow.0.iter().map(|host| &*host.text).collect();
            text += &match hosts.is_empty() {
                true => "It has no network, and the machine's other files are closed to it. ".into(),
                false => format!(
                    "Of the network it reaches only {}, through the proxy in $HTTPS_PROXY. The machine's other files are closed to it. ",
                    hosts.join(", ")
                ),
            };
            for (paths, verb) in [(&profile.files.read, "read"), (&profile.files.write, "write")] {
                text.extend(paths.iter().map(|path| format!("It may also {verb} {}. ", path.display())));
            }
            text += if profile.process.programs { "" } else { "It cannot start other programs. " };
        }
        let _ = write!(text, "Limits: {} s and {} MiB.", limits.timeout_seconds, limits.memory_mb);
        if let Some(first) = allowlist.stub.functions.first() {
            let _ = write!(
                text,
                "\n\nIt can call these tools, up to {} times, after `from hermes_tools import {first}` and so on. A call returns \
                 the tool's result as Python data, or raises `ToolError`. `{first}.map(list_of_argument_dicts)` makes many \
                 calls at once, and returns their results in order.\n\n",
                limits.tool_calls,
            );
            text += &listing(allowlist, text.len());
        }
        for (server, problem) in self.toolbox.servers.failures() {
            let _ = write!(text, "\n\nThe MCP server {server:?} has no tools here: {problem}");
        }
        let input_schema = json!({"type": "object", "properties": {"code": {"type": "string", "description": "The Python script."}}, "required": ["code"]});
        ToolSpec { name: "execute_code".into(), description: text, input_schema, ..ToolSpec::default() }
    }
}

/// `used` is the length of the description so far.
fn listing(allowlist: &Allowlist, used: usize) -> String {
    let (tools, stub) = (allowlist.tools(), &allowlist.stub);
    if tools.len() <= MANY_TOOLS || stub.listing.len() <= LONG_LISTING_BYTES {
        return stub.listing.trim_end().into();
    }
    let mut text = String::from(
        "Look tools up before you call them: `print(search_tools(\"some words\"))` gives signatures and descriptions, \
         and `help(\"name\")` prints one. Import both from `hermes_tools`.",
    );
    let mut toolsets = BTreeMap::<_, Vec<_>>::new();
    for (tool, function) in tools.iter().zip(&stub.functions) {
        toolsets.entry(tool.spec.toolset.as_deref().unwrap_or("tools")).or_default().push(function.as_str());
    }
    let schema_bytes: usize =
        tools.iter().map(|tool| serde_json::to_vec(&tool.spec).map_or(0, |json| json.len())).sum();
    let room = if tools.len() > TOO_MANY_TOOLS { (schema_bytes as f64 * SHARE) as usize } else { usize::MAX };
    let share = room.saturating_sub(used + text.len()) / toolsets.len();
    for (toolset, functions) in toolsets {
        let mut line = format!("\n{toolset} ({})", functions.len());
        for (place, function) in functions.iter().enumerate() {
            let separator = if place == 0 { ": " } else { ", " };
            if line.len() + function.len() + 8 > share {
                line += if place == 0 { "" } else { ", …" };
                break;
            }
            line.extend([separator, function]);
        }
        text += &line;
    }
    text
}
