//! Reads a request's body within its limits, and writes responses.

use std::convert::Infallible;
use std::sync::Arc;
use std::time::Duration;

use axum::extract::{FromRequest, Request};
use axum::http::{HeaderMap, HeaderValue, StatusCode, header};
use axum::response::{IntoResponse, Response};
use bytes::Bytes;
use futures_util::{Stream, StreamExt};
use http_body_util::BodyExt;
use hyper::body::Body as _;
use serde::Serialize;
use tokio::time::{Instant, timeout, timeout_at};
use utoipa::ToSchema;

use super::App;
use super::guard::Client;
use crate::engine::Engine;
use crate::error::Context;
use crate::rpc::codec::to_line;
use crate::server::message::ENVELOPE_BYTES;
use crate::{Error, ErrorKind, Result};

/// A client that sends or reads more slowly than this runs out of time.
const SLOWEST_BYTES_A_SECOND: f64 = 16_384.0;
/// A body up to this size needs no room of its own, and so never waits behind large ones.
const SMALL_BYTES: usize = 64 << 10;
/// Proxies drop a stream that is silent for long.
const HEARTBEAT: Duration = Duration::from_secs(15);

pub fn limit(engine: &Engine) -> usize {
    engine.limits().message_bytes() + ENVELOPE_BYTES
}

/// The time that a slow client may take over `bytes`, on top of the server's patience.
pub fn allowance(bytes: usize) -> Duration {
    Duration::from_secs_f64(bytes as f64 / SLOWEST_BYTES_A_SECOND)
}

/// A request's whole body.
pub struct Whole(pub Vec<u8>);

impl FromRequest<Arc<App>> for Whole {
    type Rejection = Error;

    async fn from_request(request: Request, app: &Arc<App>) -> Result<Self> {
        let exchange = request.extensions().get::<Client>().map(|client| client.exchange.clone());
        let (mut body, mut bytes, mut room, limit) = (request.into_body(), Vec::new(), None, limit(&app.engine));
        let (stated, mut started) = (body.size_hint().upper().map(|bytes| bytes as usize), Instant::now());
        loop {
            let known = stated.unwrap_or(bytes.len());
            if known > limit {
                let most = app.engine.limits().message_mb;
                let problem = format!("the request is larger than {most} MiB (message_mb in the profile)");
                return Err(Error::new(ErrorKind::TooLarge, problem));
            } else if known > SMALL_BYTES && room.is_none() {
                room = app.body_room.clone().acquire_many_owned((stated.unwrap_or(limit) >> 10) as u32).await.ok();
                started = Instant::now();
            }
            let deadline = (started + allowance(bytes.len())).min(Instant::now()) + app.patience;
            let frame = timeout_at(deadline, body.frame()).await;
            let frame = frame.map_err(|_| Error::new(ErrorKind::TooSlow, "the request's body came too slowly"))?;
            let Some(frame) = frame else { break };
            bytes.extend(frame.blame("the request's body")?.data_ref().map_or(&[][..], |data| data));
        }
        let _ = exchange.map(|exchange| exchange.room.set(room.and_then(|mut room| room.split(bytes.len() >> 10))));
        Ok(Whole(bytes))
    }
}

pub fn json(status: StatusCode, value: &impl Serialize) -> Response {
    (status, [(header::CONTENT_TYPE, HeaderValue::from_static("application/json"))], to_line(value, 512))
        .into_response()
}

pub fn ok(value: &impl Serialize) -> Response {
    json(StatusCode::OK, value)
}

#[derive(Serialize, ToSchema)]
pub struct Problem {
    pub error: Error,
}

impl IntoResponse for Error {
    fn into_response(self) -> Response {
        let status = match self.kind {
            ErrorKind::Invalid => StatusCode::BAD_REQUEST,
            ErrorKind::Unauthorized => StatusCode::UNAUTHORIZED,
            ErrorKind::Forbidden | ErrorKind::Denied => StatusCode::FORBIDDEN,
            ErrorKind::ToolFailed => StatusCode::UNPROCESSABLE_ENTITY,
            ErrorKind::NotFound => StatusCode::NOT_FOUND,
            ErrorKind::Gone => StatusCode::GONE,
            ErrorKind::TooSlow => StatusCode::REQUEST_TIMEOUT,
            ErrorKind::TooLarge => StatusCode::PAYLOAD_TOO_LARGE,
            ErrorKind::Busy => StatusCode::TOO_MANY_REQUESTS,
            ErrorKind::Unavailable => StatusCode::SERVICE_UNAVAILABLE,
            ErrorKind::Unreachable => StatusCode::BAD_GATEWAY,
            ErrorKind::Internal => StatusCode::INTERNAL_SERVER_ERROR,
        };
        let hint = match self.kind {
            ErrorKind::Unauthorized => Some((header::WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"))),
            ErrorKind::Busy | ErrorKind::Unavailable => Some((header::RETRY_AFTER, HeaderValue::from(1))),
            _ => None,
        };
        let mut response = json(status, &Problem { error: self.clone() });
        response.headers_mut().extend(hint);
        // For the guard, which words it as another runner would.
        response.extensions_mut().insert(self);
        response
    }
}

pub fn wants_events(headers: &HeaderMap) -> bool {
    headers.get(header::ACCEPT).is_some_and(|accept| accept.as_bytes().starts_with(b"text/event-stream"))
}

/// One server-sent event. JSON keeps a script's text from ending it.
pub fn event(name: &str, data: &impl Serialize) -> Vec<u8> {
    [b"event: ", name.as_bytes(), b"\ndata: ", &to_line(data, 0), b"\n"].concat()
}

pub fn events(events: impl Stream<Item = Vec<u8>> + Send + 'static) -> Response {
    let with_heartbeat = futures_util::stream::unfold(Box::pin(events), async |mut events| {
        Some((timeout(HEARTBEAT, events.next()).await.unwrap_or_else(|_| Some(b":\n\n".into()))?, events))
    });
    streamed("text/event-stream", with_heartbeat)
}

pub fn streamed(content_type: &'static str, parts: impl Stream<Item = Vec<u8>> + Send + 'static) -> Response {
    let headers = [("content-type", content_type), ("cache-control", "no-store"), ("x-accel-buffering", "no")];
    let parts = parts.map(|part| Ok::<_, Infallible>(Bytes::from(part)));
    (headers, axum::body::Body::from_stream(parts)).into_response()
}
