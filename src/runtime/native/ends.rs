//! The server's ends of one interpreter's control socket and standard streams.

use std::fs::File;
use std::io::{self, Seek};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;

use rustix::buffer::spare_capacity;
use tokio::io::{AsyncReadExt, BufReader};
use tokio::net::unix::pipe;

use super::startup::output_pipe;
use crate::rpc::wakeups;
use crate::runtime::{Channels, Keeper, Output};
use crate::util::{BoxFuture, memory_file};

const CHUNK_BYTES: usize = 64 << 10;
/// More than a pipe can hold. Past that, it is what was left behind that is writing.
const LAST_OUTPUT_BYTES: usize = 2 << 20;

pub struct Ends {
    pub orders: wakeups::Writer,
    pub reports: BufReader<pipe::Receiver>,
    pub stdout: Pipe,
    pub stderr: Pipe,
    pub(super) stdin: File,
    pub(super) has_stdin: bool,
}

impl Ends {
    /// Also returns the interpreter's ends: the control socket, then the standard three.
    pub(super) fn new() -> io::Result<(Ends, [OwnedFd; 4])> {
        let (control, their_control) = std::os::unix::net::UnixStream::pair()?;
        let (reports, orders) = wakeups::split(control.into())?;
        let ((stdout, their_stdout), (stderr, their_stderr)) = (output_pipe()?, output_pipe()?);
        let stdin = memory_file("stdin", b"")?;
        let theirs = [their_control.into(), stdin.try_clone()?.into(), their_stdout, their_stderr];
        let reports = BufReader::with_capacity(1024, reports);
        let (stdout, stderr) = (Pipe::new(stdout), Pipe::new(stderr));
        Ok((Ends { orders, reports, stdout, stderr, stdin, has_stdin: false }, theirs))
    }

    pub(super) fn channels<'a>(&'a mut self, keeper: &'a dyn Keeper) -> Channels<'a> {
        let Ends { orders, reports, stdout, stderr, .. } = self;
        Channels { keeper, orders, reports, stdout, stderr }
    }

    pub(super) fn set_stdin(&mut self, content: &[u8]) -> io::Result<()> {
        if std::mem::replace(&mut self.has_stdin, !content.is_empty()) {
            self.stdin.set_len(0)?;
            self.stdin.rewind()?;
        }
        self.stdin.write_all_at(content, 0)
    }
}

/// The end of a pipe or a terminal that never blocks.
pub struct Pipe {
    pub fd: OwnedFd,
    /// Only while it is waited for, so that a short run's output wakes nobody.
    watched: Option<pipe::Receiver>,
}

impl Pipe {
    pub fn new(fd: OwnedFd) -> Self {
        Pipe { fd, watched: None }
    }
}

impl Output for Pipe {
    fn read<'a>(&'a mut self, into: &'a mut Vec<u8>) -> BoxFuture<'a, bool> {
        Box::pin(async move {
            let watch = || self.fd.try_clone().and_then(pipe::Receiver::from_owned_fd_unchecked).ok();
            self.watched = self.watched.take().or_else(watch);
            let Some(watched) = &mut self.watched else { return false };
            into.reserve(CHUNK_BYTES);
            watched.read_buf(into).await.is_ok_and(|bytes| bytes > 0)
        })
    }

    fn drain(&mut self, into: &mut Vec<u8>) -> bool {
        self.watched = None;
        let (most, mut step) = (into.len() + LAST_OUTPUT_BYTES, 1024);
        while into.len() < most {
            into.reserve(std::mem::replace(&mut step, CHUNK_BYTES));
            match rustix::io::read(&self.fd, spare_capacity(into)) {
                Ok(1..) => {}
                ended => return ended == Err(rustix::io::Errno::AGAIN),
            }
        }
        true
    }
}
