//! Messages between the server, a template and a keeper: one packet each, with descriptors.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Read};
use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::path::PathBuf;

use rustix::net::{
    AddressFamily, RecvAncillaryBuffer, RecvAncillaryMessage, RecvFlags, SendAncillaryBuffer, SendAncillaryMessage,
    SendFlags, SocketFlags, SocketType,
};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::{Failure, Limit};

const MAX_FDS: usize = 6;
const MAX_PACKET: usize = 16 * 1024;
/// A larger buffer would cost each waiting process pages of its own.
const MAX_ORDER: usize = 32;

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

/// What is too large for a packet comes in a file.
pub(crate) fn read_file<T: DeserializeOwned>(file: OwnedFd) -> io::Result<T> {
    let mut bytes = Vec::new();
    File::from(file).read_to_end(&mut bytes)?;
    postcard::from_bytes(&bytes).map_err(io::Error::other)
}

pub fn pair() -> io::Result<(OwnedFd, OwnedFd)> {
    Ok(rustix::net::socketpair(AddressFamily::UNIX, SocketType::SEQPACKET, SocketFlags::CLOEXEC, None)?)
}

pub fn send(socket: impl AsFd, message: &impl Serialize, fds: &[BorrowedFd]) -> io::Result<()> {
    let packet = postcard::to_allocvec(message).map_err(io::Error::other)?;
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
    let mut control = SendAncillaryBuffer::new(&mut space);
    if !fds.is_empty() && !control.push(SendAncillaryMessage::ScmRights(fds)) {
        return Err(io::Error::other("too many descriptors for one message"));
    }
    rustix::io::retry_on_intr(|| {
        rustix::net::sendmsg(&socket, &[IoSlice::new(&packet)], &mut control, SendFlags::NOSIGNAL)
    })?;
    Ok(())
}

/// The next message, or `None` once the other end has closed.
pub fn receive<T: DeserializeOwned>(socket: impl AsFd) -> io::Result<Option<(T, Vec<OwnedFd>)>> {
    receive_into(socket, &mut [0; MAX_PACKET])
}

pub(crate) fn receive_order(socket: impl AsFd) -> io::Result<Option<(Order, Vec<OwnedFd>)>> {
    receive_into(socket, &mut [0; MAX_ORDER])
}

/// Sends descriptors with one byte, which also suits a stream socket.
pub fn send_descriptors(socket: impl AsFd, fds: &[BorrowedFd]) -> io::Result<()> {
    send(socket, &true, fds)
}

pub(crate) fn receive_descriptors<const N: usize>(socket: impl AsFd) -> Option<[OwnedFd; N]> {
    receive_into::<bool>(socket, &mut [0]).ok()??.1.try_into().ok()
}

pub(crate) fn receive_into<T: DeserializeOwned>(
    socket: impl AsFd,
    packet: &mut [u8],
) -> io::Result<Option<(T, Vec<OwnedFd>)>> {
    let mut space = [MaybeUninit::uninit(); rustix::cmsg_space!(ScmRights(MAX_FDS))];
    let mut control = RecvAncillaryBuffer::new(&mut space);
    let received = loop {
        match rustix::net::recvmsg(&socket, &mut [IoSliceMut::new(packet)], &mut control, RecvFlags::CMSG_CLOEXEC) {
            // A peer that closes with unread input reports a reset first, then what it had sent.
            Err(rustix::io::Errno::INTR | rustix::io::Errno::CONNRESET) => {}
            result => break result?,
        }
    };
    if received.bytes == 0 {
        return Ok(None);
    }
    let mut fds = Vec::new();
    for message in control.drain() {
        if let RecvAncillaryMessage::ScmRights(rights) = message {
            fds.extend(rights);
        }
    }
    let message = postcard::from_bytes(&packet[..received.bytes]).map_err(io::Error::other)?;
    Ok(Some((message, fds)))
}
