//! Where cells come from. The engine knows a runtime only by the traits here and in `cell.rs`.

mod cell;
mod choose;
mod commands;
mod interpreter;
mod marshal;
mod member;
#[cfg(target_os = "linux")]
pub mod native;
mod orders;
#[cfg(unix)]
mod pipe;
mod plain;
mod pool;
pub mod remote;
pub mod source;
mod spawned;
mod stubs;
mod variables;
#[cfg(feature = "wasm")]
mod wasm;

use std::ffi::OsString;
use std::fs::File;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use toolcell_keeper::{Access, View};

pub use self::cell::{Cell, Channels, KEEPER_PATIENCE, Keeper, Lease, Output, Premises, Runner, quarantine_notice};
pub use self::choose::{Isolation, Platform, RuntimeKind, Site, build_wasm};
pub use self::interpreter::parts_of_prefix;
pub use self::member::Member;
use crate::Result;
use crate::rpc::Transport;
use crate::sandbox::{Policy, Snapshot};
use crate::stub::Stub;
use crate::util::BoxFuture;

/// Besides one for each process or thread: event loops, and connections that are closing.
const SPARE_CONNECTIONS: usize = 64;

pub trait Runtime: Send + Sync {
    fn facts(&self) -> Facts;

    fn policy(&self) -> Arc<Policy>;

    /// The form of a workspace's path that the other methods take. To them, `None` is a throw-away one.
    fn find_workspace(&self, path: &Path) -> Result<PathBuf>;

    /// A confined cell that holds the script and waits to begin.
    fn offer<'a>(
        self: Arc<Self>,
        workspace: Option<&'a Path>,
        script: &'a Script,
        stub: &'a Arc<Stub>,
    ) -> BoxFuture<'a, Result<Box<dyn Lease>>>;

    /// A confined cell for a session, and its first interpreter.
    fn open(self: Arc<Self>, workspace: Option<&Path>) -> BoxFuture<'_, Result<(Arc<dyn Cell>, Member)>>;

    /// This machine's files as a new cell would see them, if it sees any.
    fn snapshot(&self, workspace: Option<&Path>) -> Result<Option<Snapshot>>;

    /// Waits until every cell that is not running a script is gone, with its files.
    fn shut_down(&self) -> BoxFuture<'_, ()>;
}

#[derive(Clone)]
pub struct Facts {
    /// What really confines its scripts.
    pub isolation: &'static str,
    pub transport: Transport,
    pub python_version: String,
    pub python: PathBuf,
    pub has_checkpoints: bool,
}

pub enum Mode {
    /// Cells are made ahead of time, for many runs.
    Warm,
    /// One cell, for one run.
    Once {
        /// In place of the request's standard input.
        stdin: Option<File>,
        /// Whether stderr goes into stdout, which keeps their order where both reach one place.
        merges_output: bool,
    },
}

pub struct Settings {
    pub python: Option<PathBuf>,
    pub preload: Vec<String>,
    pub transport: Transport,
    pub state_dir: Option<PathBuf>,
    pub mode: Mode,
}

#[derive(Clone, Debug, Default)]
pub struct Script {
    /// A source file's bytes.
    pub source: Bytes,
    /// The file that it came from: a real path, which it keeps if the cell can read there, or a name in the workspace.
    pub path: Option<PathBuf>,
    pub arguments: Vec<OsString>,
    pub stdin: Bytes,
    /// Whether to report the last expression's value and the open figures.
    pub wants_value: bool,
    /// Whether a top-level `await` is a syntax error, as it is to `python`.
    pub refuses_await: bool,
    /// Python that defines names for it.
    pub prelude: String,
}

impl Script {
    /// Its file, if the cell can read that, or else an empty path.
    fn own_path(&self, view: &View, workspace: &Path) -> PathBuf {
        let is_readable =
            |path: &&Path| path.is_relative() || view.access(path).is_some_and(|access| access != Access::Hidden);
        self.path.as_deref().filter(is_readable).map(|path| workspace.join(path)).unwrap_or_default()
    }
}
