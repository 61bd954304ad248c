//! A place where commands run and files lie. Shell state, background processes and the file tools are built on this,
//! once for every place.

pub mod backends;
mod disk;
mod host_disk;

use std::ffi::OsString;

use tokio::io::AsyncWrite;
use tokio_util::sync::CancellationToken;

pub use self::disk::{Disk, Draft, Kind, Later, Opened};
pub use self::host_disk::{HostDisk, StagedFile, untouched_date};
use crate::Result;
use crate::util::BoxFuture;

/// Where a command finds its notes, as a file.
pub const NOTES_FD: i32 = toolcell_keeper::CONTROL_FD;
/// The most that a command can add to them.
pub const MAX_ADDED_NOTES_BYTES: usize = 4 << 20;

pub trait Environment: Send + Sync {
    /// Starts bash in the workspace.
    fn start(&self, command: Command) -> BoxFuture<'_, Result<Box<dyn Process>>>;

    /// The password for `sudo`, if one is known, or why `sudo` cannot work here.
    fn sudo(&self) -> std::result::Result<Option<String>, &'static str>;

    /// Ends what its commands have left running, and waits for that.
    fn close(&self) -> BoxFuture<'_, ()>;
}

pub struct Command {
    pub arguments: Vec<OsString>,
    /// Whether it starts with the environment's variables, or with none.
    pub has_variables: bool,
    pub input: Input,
    /// Whether it does nothing until its input is taken.
    pub waits: bool,
    /// It can read them at `NOTES_FD`, and then add to them. No argument list shows them.
    pub notes: Vec<u8>,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Input {
    Empty,
    Pipe,
    /// A pseudo-terminal, which takes its output too.
    Terminal,
}

pub type Writer = Box<dyn AsyncWrite + Send + Unpin>;

/// Dropping one that has not ended kills it, with all that it has started.
pub trait Process: Send {
    /// As its neighbours see it.
    fn pid(&self) -> i32;

    fn take_input(&mut self) -> Option<Writer>;

    /// Appends more of what it writes to stdout and stderr. With the last of that comes its exit.
    /// Dropping the future loses nothing.
    fn read<'a>(&'a mut self, output: &'a mut Vec<u8>) -> BoxFuture<'a, Option<Result<Exit>>>;

    /// Signals all that it has started too. Its exit then waits for theirs.
    fn stop(&self, force: Force);
}

#[derive(Clone, Copy)]
pub enum Force {
    Terminate,
    Kill,
}

#[derive(Default)]
pub struct Exit {
    /// As a shell gives it: 128 plus the signal, if one has killed it.
    pub code: i32,
    /// Whether it was still running when it was told to stop.
    pub was_stopped: bool,
    pub has_hit_limit: bool,
    /// What it has added to its notes, or `None` if that is too much.
    pub notes: Option<Vec<u8>>,
    /// What the environment has refused it or done to it, for a person or a model.
    pub remarks: Vec<String>,
    /// Cancelling it kills what the command has left running.
    pub leftovers: CancellationToken,
}
