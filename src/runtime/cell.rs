//! What the engine needs of a cell, wherever that is.

use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncBufRead, AsyncWrite};
use toolcell_keeper::wire::{Ending, Order, Report};

use super::commands::Launcher;
use super::{Member, Script};
use crate::Result;
use crate::broker::Broker;
use crate::environment::Disk;
use crate::network::Proxy;
use crate::rpc::Link;
use crate::stub::Stub;
use crate::tools::files::Workspace;
use crate::util::BoxFuture;

/// How long the keeper gets to answer, or the kernel to end a killed cell, before the result goes out regardless.
pub const KEEPER_PATIENCE: Duration = Duration::from_secs(10);

/// What all of a cell's interpreters share. Dropping it and them ends the cell.
pub trait Cell: Send + Sync {
    fn premises(&self) -> &Premises;

    /// The file tools' way to the workspace, for one run.
    fn workspace_for_run(&self) -> Workspace {
        self.premises().workspace.for_run()
    }

    /// It does not keep the cell alive.
    fn launcher(&self) -> Box<dyn Launcher>;

    /// A new interpreter, with no variables, in a session's cell.
    fn spawn(self: Arc<Self>) -> BoxFuture<'static, Result<Member>>;

    /// Brings a session's guards up to date with the host's files. `workspace` is `None` if it is a throw-away one.
    fn renew_guards<'a>(&'a self, workspace: Option<&'a Path>) -> BoxFuture<'a, Result<()>>;

    /// Whether there are paths that a script may not make.
    fn has_forbidden_paths(&self) -> bool;

    fn can_write_to_host(&self) -> bool;
}

pub struct Premises {
    pub workspace: Workspace,
    pub private: Arc<dyn Disk>,
    pub link: Arc<Link>,
    pub proxy: Option<Arc<Proxy>>,
}

/// A cell that was offered one script. Dropping it ends the cell.
pub trait Lease: Send {
    fn cell(&self) -> &dyn Cell;

    fn lower_memory(&self, bytes: u64) -> BoxFuture<'_, Result<()>>;

    /// Lets the script run. From here on, nothing that the cell says can be trusted.
    fn begin<'a>(
        &'a mut self,
        script: &'a Script,
        stub: &'a Stub,
        broker: Arc<Broker>,
    ) -> BoxFuture<'a, io::Result<()>>;

    fn channels(&mut self) -> (&dyn Cell, Channels<'_>);
}

/// One of a session's interpreters. Dropping it ends that, and its checkpoint.
pub trait Runner: Send + Sync {
    fn keeper(&self) -> &dyn Keeper;

    fn channels(&mut self) -> Channels<'_>;

    /// For its next script.
    fn set_stdin(&mut self, content: &[u8]) -> io::Result<()>;

    /// Orders a new checkpoint in place of the old, and does not wait for it.
    fn take_checkpoint(&mut self);

    fn has_checkpoint(&self) -> bool;

    /// Turns the checkpoint into an interpreter of its own.
    fn wake_checkpoint(&mut self, is_fork: bool) -> BoxFuture<'_, Result<Box<dyn Runner>>>;

    /// Gives its checkpoint up, and takes as little memory as it can until its next order.
    fn hibernate(&mut self) -> BoxFuture<'_, ()>;
}

/// The server's ends of one interpreter's control socket and output.
pub struct Channels<'a> {
    pub keeper: &'a dyn Keeper,
    pub orders: &'a mut (dyn AsyncWrite + Send + Unpin),
    pub reports: &'a mut (dyn AsyncBufRead + Send + Unpin),
    pub stdout: &'a mut dyn Output,
    pub stderr: &'a mut dyn Output,
}

pub trait Output: Send {
    /// Appends more. False at its end. Dropping the future loses nothing.
    fn read<'a>(&'a mut self, into: &'a mut Vec<u8>) -> BoxFuture<'a, bool>;

    /// Appends what was written before the last report or ending, and says whether more can come.
    fn drain(&mut self, into: &mut Vec<u8>) -> bool;
}

/// A cell's keeper, as it follows the whole cell, one interpreter or one command.
pub trait Keeper: Send + Sync {
    fn order(&self, order: Order) -> io::Result<()>;

    /// `None` once it has no more to say, or is out of reach. Dropping the future loses nothing.
    fn report(&self) -> BoxFuture<'_, Option<Report>>;

    /// Whether it has something to say unasked, which can only be of an end.
    fn has_news(&self) -> bool;

    /// Readies it for a session's next script.
    fn resume(&self) -> BoxFuture<'_, Result<()>>;

    /// Why it is out of reach, if that is known.
    fn loss(&self) -> Option<String> {
        None
    }

    /// How long an order and its answer may be on their way.
    fn lag(&self) -> std::time::Duration {
        std::time::Duration::ZERO
    }

    /// When a cell runs out of memory, the script or command that is running should pay, and not a checkpoint or an idle fork.
    fn offer_to_oom_killer(&self, _is_offered: bool) {}
}

impl dyn Keeper + '_ {
    /// The account of a session's run, and whether its interpreter is still there.
    pub async fn settle(&self, was_stopped: bool) -> Option<(Ending, bool)> {
        let _ = self.order(Order::Settle { was_stopped });
        loop {
            match self.report().await? {
                Report::Settled(ending) => return Some((ending, true)),
                Report::Ended(ending) => return Some((ending, false)),
                _ => {}
            }
        }
    }

    /// Waits until no process of the cell is left. `None` if the keeper itself was killed.
    pub async fn ending(&self) -> Option<Ending> {
        loop {
            if let Report::Ended(ending) = self.report().await? {
                return Some(ending);
            }
        }
    }

    /// Kills the cell, and waits until it can change nothing more. That may be its ending already.
    pub async fn stop(&self) -> Option<Ending> {
        self.order(Order::Kill).ok()?;
        loop {
            match self.report().await? {
                Report::Ended(ending) => return Some(ending),
                Report::Stopped => return None,
                _ => {}
            }
        }
    }

    /// Completes when it has no more to say.
    pub(super) async fn gone(&self) {
        while self.report().await.is_some() {}
    }
}

pub fn quarantine_notice(ending: &Ending) -> Option<String> {
    let moved: Vec<_> = ending.quarantined.iter().map(|path| path.display().to_string()).collect();
    let what = "a file that the host would run or trust appeared during the run";
    (!moved.is_empty()).then(|| format!("{what}; it is now {}", moved.join(", ")))
}
