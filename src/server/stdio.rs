//! Serves one client on standard input and output.

use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::Arc;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, Interest};
use tokio::net::unix::pipe;
use tokio_util::sync::CancellationToken;

use super::api::Reach;
use super::connection::Connection;
use super::message::ENVELOPE_BYTES;
use crate::engine::{Engine, Party};
use crate::rpc::lines::Lines;
use crate::rpc::socket::{MAX_BATCH, write_lines};

const PIPE_BYTES: usize = 1 << 20;

/// At the end of input it lets the runs finish. If the client stops reading, or at `stop`, it cancels them.
pub async fn serve(engine: Arc<Engine>, stop: impl Future<Output = ()>) {
    let mut lines = Lines::new(engine.limits().message_bytes() + ENVELOPE_BYTES);
    let (mut connection, mut unsent) =
        Connection::new(engine, Party::default(), Reach::Local, CancellationToken::new());
    let mut writing = tokio::spawn(async move {
        let (mut output, mut batch) = (output(), Vec::new());
        while unsent.recv_many(&mut batch, MAX_BATCH).await > 0
            && write_lines(&mut output, batch.iter().map(|outgoing| &outgoing.line[..])).await.is_ok()
        {
            batch.clear();
        }
    });
    let read_all = async {
        let (mut input, mut is_open) = (input(), true);
        while is_open {
            is_open = input.read_buf(&mut lines.space()).await.is_ok_and(|read| read > 0);
            if !is_open {
                lines.finish();
            }
            while let Some(frame) = lines.next_frame() {
                connection.receive(&frame);
            }
        }
        connection.finish().await;
    };
    let can_write = tokio::select! {
        () = read_all => true,
        () = stop => true,
        () = reader_is_gone() => false,
        _ = &mut writing => false,
    };
    if !can_write {
        writing.abort();
    }
    connection.cancel_all();
    connection.finish().await;
    drop(connection);
    if can_write {
        let _ = writing.await;
    }
}

// tokio's own standard streams go through a thread, which would double the latency of a run.

pub(super) fn input() -> Box<dyn AsyncRead + Send + Unpin> {
    if let Ok(pipe) = widened(io::stdin()).and_then(pipe::Receiver::from_owned_fd) {
        Box::new(pipe)
    } else if let Ok(socket) = as_socket(io::stdin()) {
        Box::new(socket)
    } else {
        Box::new(tokio::io::stdin())
    }
}

pub(super) fn output() -> Box<dyn AsyncWrite + Send + Unpin> {
    if let Ok(pipe) = widened(io::stdout()).and_then(pipe::Sender::from_owned_fd) {
        Box::new(pipe)
    } else if let Ok(socket) = as_socket(io::stdout()) {
        Box::new(socket)
    } else {
        Box::new(tokio::io::stdout())
    }
}

fn widened(stream: impl AsFd) -> io::Result<OwnedFd> {
    let _ = rustix::pipe::fcntl_setpipe_size(&stream, PIPE_BYTES);
    stream.as_fd().try_clone_to_owned()
}

fn as_socket(stream: impl AsFd) -> io::Result<tokio::net::UnixStream> {
    let socket = std::os::unix::net::UnixStream::from(stream.as_fd().try_clone_to_owned()?);
    socket.local_addr()?;
    socket.set_nonblocking(true)?;
    tokio::net::UnixStream::from_std(socket)
}

/// Completes when the client has closed standard output or died, even if nothing is being written.
pub(super) async fn reader_is_gone() {
    // It is never written to, so it need not be a pipe.
    if let Ok(stdout) = io::stdout().as_fd().try_clone_to_owned().and_then(pipe::Sender::from_owned_fd_unchecked) {
        while let Ok(ready) = stdout.ready(Interest::WRITABLE).await {
            if ready.is_write_closed() {
                return;
            }
            let _ = stdout.try_io(|| io::Result::<()>::Err(io::ErrorKind::WouldBlock.into()));
        }
    }
    std::future::pending().await
}
