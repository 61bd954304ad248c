//! What the server tells a runner. `runtime-stubs/_toolcell_runner.py` reads it.

use std::ffi::OsStr;
use std::io;
use std::path::Path;

use tokio::io::{AsyncBufRead, AsyncBufReadExt, AsyncReadExt};
use toolcell_keeper::private;

use super::Script;
use super::marshal::Marshal;
use super::source::may_end_in_value;
use super::variables::Variables;

const MAX_LINE_BYTES: u64 = 32;

macro_rules! modules {
    ($folder:literal: $($name:literal),*) => {
        [$(($name, include_str!(concat!(env!("CARGO_MANIFEST_DIR"), "/runtime-stubs/", $folder, $name, ".py")))),*]
    };
}
pub(super) use modules;

/// What `hermes_tools` imports. A script's own subprocesses need these as files.
pub const CLIENT_MODULES: [(&str, &str); 4] =
    modules!("": "_toolcell_aio", "_toolcell_channel", "_toolcell_lookup", "_toolcell_tools");
pub const RUNNER_MODULES: [(&str, &str); 5] =
    modules!("": "_toolcell_forks", "_toolcell_outcome", "_toolcell_runner", "_toolcell_session", "_toolcell_warm");

/// What every warm interpreter imports.
pub const LIGHT_MODULES: &str = "__future__ _toolcell_forks _toolcell_tools base64 collections contextlib csv dataclasses datetime functools glob \
                                 itertools json math pathlib random re shlex string textwrap time traceback typing";
/// These bring shared libraries, which make each fork a fifth slower.
pub const HEAVY_MODULES: &str =
    "_toolcell_aio asyncio concurrent.futures.thread decimal hashlib shutil statistics subprocess tempfile";

/// An interpreter's first order, which it answers with a line.
pub struct Setup<'a> {
    pub private: &'a Path,
    pub workspace: &'a Path,
    pub variables: Variables,
    /// Where its tool calls go.
    pub address: &'a OsStr,
    pub token: &'a str,
    /// Whether it has time to rehearse, and whether with a tool call.
    pub will_wait: bool,
    pub expects_calls: bool,
}

impl Setup<'_> {
    pub fn message(self) -> Vec<u8> {
        let Setup { private, workspace, mut variables, address, token, will_wait, expects_calls } = self;
        let named = variables.remove(OsStr::new("PYTHONPATH"));
        let named: Vec<_> = named.iter().flat_map(std::env::split_paths).collect();
        let for_children = std::env::join_paths([&private.join(private::LIB)].into_iter().chain(&named));
        variables.extend([
            ("PYTHONPATH".into(), for_children.unwrap_or_default()),
            ("TOOLCELL_RPC".into(), address.into()),
            ("TOOLCELL_RPC_TOKEN".into(), token.into()),
        ]);
        Marshal::message(vec![
            Marshal::text(private),
            Marshal::Tuple([Marshal::text(workspace)].into_iter().chain(named.iter().map(Marshal::text)).collect()),
            Marshal::pairs(&variables),
            Marshal::Bool(will_wait),
            Marshal::Bool(expects_calls),
        ])
    }
}

/// Has it compile a script, which it runs once it is sent a line end.
pub fn for_one_run(script: &Script, path: &Path, compiled_stub: &[u8]) -> Vec<u8> {
    Marshal::message(vec![
        Marshal::Bytes(&script.source),
        Marshal::text(path),
        Marshal::Tuple(script.arguments.iter().map(Marshal::text).collect()),
        Marshal::Bool(script.wants_value && may_end_in_value(&script.source)),
        Marshal::Bool(script.wants_value),
        Marshal::Bytes(compiled_stub),
        Marshal::Bool(script.refuses_await),
        Marshal::text(&script.prelude),
    ])
}

/// In place of a script. It answers with a line.
pub fn become_session() -> Vec<u8> {
    Marshal::message(Vec::new())
}

pub fn for_session<'a>(name: &'a str, fields: Vec<Marshal<'a>>) -> Vec<u8> {
    Marshal::message(vec![Marshal::text(name), Marshal::Tuple(fields)])
}

/// One of the runner's short answers, without its line end.
pub async fn read_line(reports: &mut (impl AsyncBufRead + Unpin)) -> io::Result<String> {
    let mut line = String::new();
    reports.take(MAX_LINE_BYTES).read_line(&mut line).await?;
    if line.pop() == Some('\n') { Ok(line) } else { Err(io::Error::other("its interpreter has ended")) }
}
