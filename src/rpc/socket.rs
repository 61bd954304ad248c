//! The Unix socket and loopback TCP transports.

use std::io::{self, IoSlice};
use std::sync::Arc;
use std::time::Duration;

use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt};
use tokio::sync::mpsc;
use tokio::task::JoinSet;

use super::flow::{Reply, TOKEN_LENGTH};
use super::lines::{LARGE_BYTES, Lines};
use super::{Link, Seat};

const TOKEN_PATIENCE: Duration = Duration::from_secs(10);
const ACCEPT_RETRY: Duration = Duration::from_millis(10);

/// Connections past `max_connections` wait their turn. `next` gives `None` for a stranger. Dropping the future ends them all.
pub async fn accept_all<F, A>(max_connections: usize, next: impl Fn() -> A)
where
    A: Future<Output = io::Result<Option<F>>>,
    F: Future<Output = ()> + Send + 'static,
{
    let mut connections = JoinSet::new();
    loop {
        while connections.try_join_next().is_some() {}
        if connections.len() >= max_connections {
            connections.join_next().await;
        }
        match next().await {
            Ok(conversation) => connections.extend(conversation),
            Err(_) => tokio::time::sleep(ACCEPT_RETRY).await,
        }
    }
}

pub async fn serve_connection(mut reader: impl AsyncRead + Unpin, writer: impl AsyncWrite + Unpin, link: Arc<Link>) {
    let mut first_line = [0; TOKEN_LENGTH + 1];
    let heard = matches!(tokio::time::timeout(TOKEN_PATIENCE, reader.read_exact(&mut first_line)).await, Ok(Ok(_)));
    if let Some(seat) = link.seat_of(&first_line).filter(|_| heard) {
        let (replies, outgoing) = mpsc::unbounded_channel();
        tokio::join!(read_calls(reader, &link, seat, replies), write_replies(writer, outgoing));
    }
}

async fn read_calls(
    mut reader: impl AsyncRead + Unpin,
    link: &Arc<Link>,
    seat: Arc<Seat>,
    replies: mpsc::UnboundedSender<Reply>,
) {
    let mut lines = Lines::new(link.message_bytes());
    let mut calls = JoinSet::new();
    let mut large_read = None;
    loop {
        while let Some(message) = lines.next_frame() {
            let admission = link.admit(message.bytes().len()).await;
            let (link, seat, replies) = (link.clone(), seat.clone(), replies.clone());
            calls.spawn(async move { drop(replies.send(link.answer(&seat, message, admission).await)) });
            while calls.try_join_next().is_some() {}
        }
        if lines.buffered() <= LARGE_BYTES {
            large_read = None;
        } else if large_read.is_none() {
            large_read = Some(link.large_read().await);
        }
        if !reader.read_buf(&mut lines.space()).await.is_ok_and(|read| read > 0) {
            break;
        }
    }
    drop((lines, large_read));
    // A call that was admitted keeps its place until it ends, so hanging up frees none.
    while calls.join_next().await.is_some() {}
}

async fn write_replies(mut writer: impl AsyncWrite + Unpin, mut outgoing: mpsc::UnboundedReceiver<Reply>) {
    let mut batch = Vec::new();
    while outgoing.recv_many(&mut batch, MAX_BATCH).await > 0 {
        if write_lines(&mut writer, batch.iter().map(|reply| &reply.line[..])).await.is_err() {
            return;
        }
        batch.clear();
    }
}

/// How many lines are written at once.
pub const MAX_BATCH: usize = 256;

/// Writes lines with as few system calls as the stream allows.
pub async fn write_lines(writer: &mut (impl AsyncWrite + Unpin), lines: impl Iterator<Item = &[u8]>) -> io::Result<()> {
    let mut slices: Vec<_> = lines.map(IoSlice::new).collect();
    let mut left = &mut slices[..];
    while !left.is_empty() {
        match writer.write_vectored(left).await? {
            0 => return Err(io::ErrorKind::WriteZero.into()),
            written => IoSlice::advance_slices(&mut left, written),
        }
    }
    writer.flush().await
}
