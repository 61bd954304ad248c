//! `GET /v1/ws`: JSON-RPC, one message in each frame.

use std::sync::Arc;
use std::time::Duration;

use axum::Extension;
use axum::extract::ws::rejection::WebSocketUpgradeRejection;
use axum::extract::ws::{CloseFrame, Message, WebSocket, WebSocketUpgrade, close_code};
use axum::response::{IntoResponse, Response};
use futures_util::stream::SplitSink;
use futures_util::{SinkExt, StreamExt};
use tokio::sync::{mpsc, oneshot};
use tokio::time::{sleep, timeout};
use tokio_util::task::AbortOnDropHandle;

use super::guard::Client;
use super::{App, State, body};
use crate::Result;
use crate::error::Context;
use crate::rpc::lines::Frame;
use crate::rpc::socket::MAX_BATCH;
use crate::server::api::Reach;
use crate::server::connection::{Connection, next_number};
use crate::server::peer::Outgoing;

/// It keeps proxies from dropping a quiet connection, and finds out a client that has vanished.
const HEARTBEAT: Duration = Duration::from_secs(20);
const READ_BYTES: usize = 16 << 10;

/// Open a WebSocket that speaks JSON-RPC 2.0 in both directions.
#[utoipa::path(get, path = "/v1/ws", responses((status = SWITCHING_PROTOCOLS, description = "It is open")))]
pub(super) async fn upgrade(
    app: State,
    Extension(mut client): Extension<Client>,
    upgrade: std::result::Result<WebSocketUpgrade, WebSocketUpgradeRejection>,
) -> Result<Response> {
    // A message that is somewhat too large gets an error, and only a far larger one ends the connection.
    let limit = 2 * body::limit(&app.engine);
    let upgrade = upgrade.blame("this route is a WebSocket")?;
    let upgrade = upgrade.read_buffer_size(READ_BYTES).max_message_size(limit).max_frame_size(limit);
    // Its own, since the sessions that it opens are its own.
    client.party.connection = next_number();
    let (mut connection, unsent) =
        Connection::new(app.engine.clone(), client.party.clone(), Reach::Network, app.abort.child_token());
    connection.trace_id = client.named_its_trace.then(|| client.trace_id());
    // So that a client can tell what not to send.
    let told = [("toolcell-message-bytes", body::limit(&app.engine))];
    let converse = move |socket| app.connections.track_future(converse(app.0.clone(), socket, connection, unsent));
    Ok((told, upgrade.on_upgrade(converse)).into_response())
}

async fn converse(
    app: Arc<App>,
    socket: WebSocket,
    mut connection: Connection,
    unsent: mpsc::UnboundedReceiver<Outgoing>,
) {
    let ((sink, mut messages), (close, closed)) = (socket.split(), oneshot::channel());
    let mut writing = AbortOnDropHandle::new(tokio::spawn(write(sink, unsent, closed, app.patience)));
    let read = async {
        loop {
            match messages.next().await? {
                Ok(message @ (Message::Text(_) | Message::Binary(_))) => {
                    let bytes = message.into_data();
                    let is_too_long = bytes.len() > body::limit(&app.engine);
                    connection.receive(&if is_too_long { Frame::TooLong(bytes) } else { Frame::Line(bytes) });
                }
                Ok(_) => {}
                Err(error) => {
                    let is_too_large =
                        matches!(error.into_inner().downcast_ref(), Some(tungstenite::Error::Capacity(_)));
                    return is_too_large
                        .then_some((close_code::SIZE, "a message was far larger than message_mb allows"));
                }
            }
        }
    };
    let farewell = tokio::select! {
        farewell = read => farewell,
        _ = &mut writing => None,
        () = app.closing.cancelled() => Some((close_code::AWAY, "the server is stopping")),
    };
    if farewell.is_none() {
        writing.abort();
    }
    connection.cancel_all();
    connection.finish().await;
    if let Some((code, reason)) = farewell {
        let _ = close.send(CloseFrame { code, reason: reason.into() });
        let _ = writing.await;
    }
}

async fn write(
    mut sink: SplitSink<WebSocket, Message>,
    mut unsent: mpsc::UnboundedReceiver<Outgoing>,
    mut closed: oneshot::Receiver<CloseFrame>,
    patience: Duration,
) -> Option<()> {
    let mut batch = Vec::new();
    loop {
        let last = tokio::select! {
            biased;
            1.. = unsent.recv_many(&mut batch, MAX_BATCH) => None,
            farewell = &mut closed => Some(Message::Close(farewell.ok())),
            () = sleep(HEARTBEAT) => Some(Message::Pong(Default::default())),
        };
        let is_closing = matches!(last, Some(Message::Close(_)));
        let allowed = patience + body::allowance(batch.iter().map(|outgoing| outgoing.line.len()).sum());
        let send = async {
            let texts =
                batch.iter_mut().filter_map(|outgoing| String::from_utf8(std::mem::take(&mut outgoing.line)).ok());
            for message in texts.map(Message::text).chain(last) {
                sink.feed(message).await?;
            }
            sink.flush().await
        };
        timeout(allowed, send).await.ok()?.ok().filter(|()| !is_closing)?;
        batch.clear();
    }
}
