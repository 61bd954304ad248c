//! The `mcpServers` JSON that MCP hosts keep.

use std::collections::BTreeMap;
use std::path::Path;
use std::sync::LazyLock;

use regex::Regex;
use serde::Deserialize;
use serde_json::{Map, Value};

use super::process::Command;
use crate::error::Context;
use crate::{Error, Result};

const MAX_BYTES: u64 = 16 << 20;

/// `${NAME}`, `${env:NAME}` or `${NAME:-default}`.
static VARIABLE: LazyLock<Regex> =
    LazyLock::new(|| Regex::new(r"\$\{(?:env:)?([A-Za-z_][A-Za-z0-9_]*)(?::-([^}]*))?\}").expect("it is valid"));

#[derive(Clone, Debug, PartialEq)]
pub enum Address {
    Command(Command),
    Url { url: String, headers: BTreeMap<String, String> },
}

/// Hosts add keys of their own, which are passed over.
#[derive(Deserialize)]
struct File {
    #[serde(rename = "mcpServers", alias = "servers")]
    servers: Map<String, Value>,
}

pub fn load(path: &Path) -> Result<Vec<(String, Address)>> {
    let read = || std::io::read_to_string(std::io::Read::take(std::fs::File::open(path)?, MAX_BYTES));
    let subject = format!("--mcp-config {}", path.display());
    parse(&read().blame(&subject)?, |name| std::env::var(name).ok()).blame(&subject)
}

/// No message quotes a value, since any may be a key.
pub fn parse(text: &str, variable: impl Fn(&str) -> Option<String>) -> Result<Vec<(String, Address)>> {
    let File { servers } =
        serde_json::from_str(text.trim_start_matches('\u{feff}')).map_err(|error| match error.is_data() {
            true => Error::invalid("it has no `mcpServers` object"),
            false => Error::invalid(format_args!("it is not JSON: {error}")),
        })?;
    let enabled = servers.into_iter().filter(|(_, entry)| entry["disabled"] != true && entry["enabled"] != false);
    let read = |(name, entry): (String, Value)| {
        let address = Entry { entry: &entry, variable: &variable }.address().blame(format_args!("server {name:?}"))?;
        Ok((name, address))
    };
    // A host's own file lists toolcell too, which would start itself without end.
    let is_another = |address: &Address| !matches!(address, Address::Command(command) if command.is_toolcell());
    enabled.map(read).filter(|read| read.as_ref().map_or(true, |(_, address)| is_another(address))).collect()
}

struct Entry<'a> {
    entry: &'a Value,
    variable: &'a dyn Fn(&str) -> Option<String>,
}

impl Entry<'_> {
    fn address(&self) -> Result<Address> {
        let url =
            ["url", "serverUrl", "httpUrl"].into_iter().find_map(|key| self.field(key).transpose()).transpose()?;
        match (self.field("command")?, url) {
            (Some(program), None) => {
                let arguments = match &self.entry["args"] {
                    Value::Null => Vec::new(),
                    Value::Array(items) => items.iter().map(|item| self.text("args", item)).collect::<Result<_>>()?,
                    _ => return Err(Error::invalid("args must be a list")),
                };
                Ok(Address::Command(Command {
                    program,
                    arguments,
                    env: self.table("env")?,
                    folder: self.field("cwd")?.map(Into::into),
                }))
            }
            (None, Some(url)) => Ok(Address::Url { url, headers: self.table("headers")? }),
            _ => Err(Error::invalid("it needs either a command or a url")),
        }
    }

    fn field(&self, key: &str) -> Result<Option<String>> {
        Some(&self.entry[key]).filter(|value| !value.is_null()).map(|value| self.text(key, value)).transpose()
    }

    fn table(&self, key: &str) -> Result<BTreeMap<String, String>> {
        match &self.entry[key] {
            Value::Null => Ok(BTreeMap::new()),
            Value::Object(items) => {
                items.iter().map(|(name, value)| Ok((name.clone(), self.text(key, value)?))).collect()
            }
            _ => Err(Error::invalid(format_args!("{key} must be an object"))),
        }
    }

    fn text(&self, key: &str, value: &Value) -> Result<String> {
        let text = match value {
            Value::String(text) => text,
            Value::Number(_) | Value::Bool(_) => return Ok(value.to_string()),
            _ => return Err(Error::invalid(format_args!("{key} must hold text"))),
        };
        let mut unset = None;
        let expanded = VARIABLE.replace_all(text, |found: &regex::Captures| {
            (self.variable)(&found[1])
                .filter(|value| !value.is_empty() || found.get(2).is_none())
                .or_else(|| Some(found.get(2)?.as_str().into()))
                .unwrap_or_else(|| {
                    unset = Some(found[1].to_owned());
                    String::new()
                })
        });
        unset.map_or(Ok(expanded.into_owned()), |name| {
            Err(Error::invalid(format_args!("{key}: the variable {name} is not set")))
        })
    }
}
