//! `serve --config FILE`: options by their long names, and a table of users.

use std::collections::BTreeMap;
use std::ffi::OsString;
use std::path::Path;

use serde::Deserialize;
use toml::Value;

use crate::error::Context;
use crate::{Error, Result};

const MAX_BYTES: u64 = 16 << 20;

pub struct Config {
    pub arguments: Vec<OsString>,
    /// Names and tokens.
    pub users: Vec<(String, String)>,
}

#[derive(Deserialize)]
struct File {
    users: Option<Value>,
    #[serde(flatten)]
    options: BTreeMap<String, Value>,
}

pub fn load(path: &Path) -> Result<Config> {
    let read = || std::io::read_to_string(std::io::Read::take(std::fs::File::open(path)?, MAX_BYTES + 1));
    let subject = format!("--config {}", path.display());
    parse(&read().blame(&subject)?, path.parent().unwrap_or(path)).blame(&subject)
}

/// Reads a file whose relative paths start at `folder`.
pub fn parse(text: &str, folder: &Path) -> Result<Config> {
    if text.len() as u64 > MAX_BYTES {
        return Err(Error::invalid("it is larger than 16 MiB"));
    }
    // Without the line itself, which may hold a token.
    let File { users, options } = toml::from_str(text).map_err(|error| {
        let line =
            text.bytes().take(error.span().map_or(0, |span| span.start)).filter(|byte| *byte == b'\n').count() + 1;
        Error::invalid(format_args!("line {line}: {}", error.message()))
    })?;
    let command = <super::serve::Arguments as clap::Args>::augment_args(clap::Command::new("serve"));
    let mut arguments = Vec::new();
    for (key, values) in options {
        let name = key.replace('_', "-");
        let Some(option) = command.get_arguments().find(|option| option.get_long() == Some(&name) && name != "config")
        else {
            return Err(Error::invalid(format_args!("{key:?} is not an option of `toolcell serve`")));
        };
        let is_path = option.get_value_hint() == clap::ValueHint::AnyPath;
        for value in if let Value::Array(values) = values { values } else { vec![values] } {
            let value: OsString = match value {
                Value::Boolean(is_set) if !option.get_action().takes_values() => {
                    arguments.extend(is_set.then(|| format!("--{name}").into()));
                    continue;
                }
                // These two also take a bare name.
                Value::String(text) if name == "python" && !text.contains('/') => text.into(),
                Value::String(text) if name == "profile" && ["default", "strict", "hermes"].contains(&&*text) => {
                    text.into()
                }
                Value::String(text) if is_path => folder.join(text).into(),
                Value::String(text) => text.into(),
                Value::Integer(number) => number.to_string().into(),
                Value::Float(number) => number.to_string().into(),
                _ => return Err(Error::invalid(format_args!("{key} must be text, a number, or a list of them"))),
            };
            arguments.push([OsString::from(format!("--{name}=")), value].into_iter().collect());
        }
    }
    // Nor the value, which serde's own message would quote.
    let users: Option<BTreeMap<_, _>> = users
        .map(Value::try_into)
        .transpose()
        .map_err(|_| Error::invalid("users must be a table of names, each with its token in quotes"))?;
    Ok(Config { arguments, users: users.into_iter().flatten().collect() })
}
