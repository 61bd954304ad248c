//! Messages between the server, a template and a keeper.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

#[cfg(target_os = "linux")]
pub use crate::packets::*;
use crate::{Failure, Limit};

/// From the server. Closing the socket ends the cell, or the one interpreter or command whose socket it is.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub enum Order {
    /// A script is about to run. Until then, a forbidden path that appears is the host's own.
    Begin,
    /// The run is lasting long enough to need the watchdog.
    Watch,
    /// Answered by `Waited`.
    Measure,
    /// Ask the interpreter to flush its output and unwind. A session's second one also kills what the run has started.
    /// A command's processes are sent SIGTERM.
    Interrupt,
    Kill,
    /// To this many bytes. Answered by `Ready` or `Failed`.
    LowerMemory(u64),
    /// Make this process, or else the cell's first interpreter, a session's: its end is not the cell's.
    /// Carries a socket for its orders, on which `Ready` answers with a pidfd, or `Failed`.
    Follow {
        pid: Option<i32>,
        is_fork: bool,
    },
    /// Start a new interpreter, and follow it. After that socket come its control and standard descriptors.
    Spawn,
    /// Start a command. Carries a socket for its orders, on which `Started` or `Failed` answers, then a file with its
    /// `Program`, the file to put at `CONTROL_FD`, its input and its output. The socket closes with its last process.
    Start,
    /// Fit a session's cell to a newer view. Carries a socket, on which `Ready` or `Failed` answers, and a file with the view.
    Renew,
    /// A session's next script is about to run. Answered by `Ready`.
    Resume,
    /// A session's script has ended. Answered by `Settled`.
    Settle {
        was_stopped: bool,
    },
}

/// From the keeper.
#[derive(Debug, Serialize, Deserialize)]
pub enum Report {
    /// The cell is confined. The first carries its private folder, its workspace and the plan's listeners.
    Ready,
    /// A command's process id, with a pidfd. `Failed` follows if it cannot be confined or executed.
    Started(i32),
    Failed(Failure),
    /// The seconds that the run's threads have spent waiting for a processor since `Watch`.
    Waited(f64),
    /// The account of a run whose interpreter lives on.
    Settled(Ending),
    /// Every process of the cell has been sent SIGKILL at once, so none runs another instruction,
    /// and it made no forbidden path. Otherwise only `Ended` comes.
    Stopped,
    /// No process of the cell is left, or none of this interpreter's. For a command: its first process has ended,
    /// and if it was told to stop, so have the others.
    Ended(Ending),
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Ending {
    /// The interpreter's exit code, or the negated number of the signal that killed it.
    pub exit_code: i32,
    pub cpu_seconds: f64,
    pub peak_memory_kb: u64,
    /// The limit for which the watchdog ended the cell.
    pub killed_for: Option<Limit>,
    /// The limits that the cell ran into, whether or not it carried on.
    pub reached: Vec<Limit>,
    /// Where the forbidden paths that the cell made are now, after the keeper has renamed what it could.
    pub quarantined: Vec<PathBuf>,
    /// Whether a command was still running when it was told to stop.
    pub was_stopped: bool,
    /// Whether a command was refused a port, since the tier has no private loopback.
    pub has_tried_to_listen: bool,
}
