//! A process's output, on Linux and macOS.

use std::io;
use std::os::fd::OwnedFd;

use rustix::buffer::spare_capacity;
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;

use super::Output;
use crate::util::BoxFuture;

const CHUNK_BYTES: usize = 64 << 10;
/// More than a pipe can hold. Past that, it is what was left behind that is writing.
const LAST_OUTPUT_BYTES: usize = 2 << 20;

/// A pipe: the server's end, and the end for a cell to write to.
pub fn output_pipe() -> io::Result<(OwnedFd, OwnedFd)> {
    let (ours, theirs) = io::pipe()?;
    rustix::io::ioctl_fionbio(&ours, true)?;
    Ok((ours.into(), theirs.into()))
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
