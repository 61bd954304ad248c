//! Serves one client on standard input and output.

use std::sync::Arc;

use tokio::io::AsyncReadExt;
use tokio_util::sync::CancellationToken;

use super::api::Reach;
use super::connection::Connection;
use super::message::ENVELOPE_BYTES;
use crate::engine::{Engine, Party};
use crate::rpc::lines::Lines;
use crate::rpc::socket::{MAX_BATCH, write_lines};
use crate::sandbox::os::{input, output, reader_is_gone};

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
