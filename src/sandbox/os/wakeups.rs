//! Reads and writes descriptors without needless wake-ups, which cost more than the I/O itself.
//!
//! tokio watches a socket in both directions, so the server would wake each time its peer reads.

use std::io::{self, IoSlice};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::io::AsyncWrite;
use tokio::net::UnixStream;
use tokio::net::unix::pipe;

/// Watches a pipe or a socket for input alone.
pub fn reader(fd: OwnedFd) -> io::Result<pipe::Receiver> {
    rustix::io::ioctl_fionbio(&fd, true)?;
    pipe::Receiver::from_owned_fd_unchecked(fd)
}

/// Watches a socket of any family, in both directions.
pub fn pollable(fd: OwnedFd) -> io::Result<UnixStream> {
    rustix::io::ioctl_fionbio(&fd, true)?;
    UnixStream::from_std(fd.into())
}

pub fn split(socket: OwnedFd) -> io::Result<(pipe::Receiver, Writer)> {
    let writer = Writer { fd: socket.try_clone()?, blocked: None };
    Ok((reader(socket)?, writer))
}

/// Watches its socket only while that is full.
pub struct Writer {
    fd: OwnedFd,
    blocked: Option<pipe::Sender>,
}

impl AsFd for Writer {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

impl AsyncWrite for Writer {
    fn poll_write(self: Pin<&mut Self>, context: &mut Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let sender = match self.blocked.take() {
            Some(sender) => sender,
            None => match rustix::io::writev(&self.fd, slices) {
                Err(rustix::io::Errno::AGAIN) => pipe::Sender::from_owned_fd_unchecked(self.fd.try_clone()?)?,
                written => return Poll::Ready(Ok(written?)),
            },
        };
        let written = ready!(Pin::new(self.blocked.insert(sender)).poll_write_vectored(context, slices))?;
        if written == slices.iter().map(|slice| slice.len()).sum::<usize>() {
            self.blocked = None;
        }
        Poll::Ready(Ok(written))
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(self: Pin<&mut Self>, _: &mut Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }
}
