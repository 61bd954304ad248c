//! Tells a client that dawdles from one that is waiting for the server.

use std::io::{self, IoSlice};
use std::pin::Pin;
use std::sync::Arc;
use std::task::{self, Poll};
use std::time::Duration;

use axum::body::Body;
use bytes::Bytes;
use hyper::body::{Frame, SizeHint};
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, ReadBuf};
use tokio::net::TcpStream;
use tokio::runtime::Handle;
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, sleep_until, timeout};

use super::guard::Exchange;

/// How long the input of a connection that the server has closed is still read and discarded.
const LINGERING: Duration = Duration::from_secs(5);

/// Whether a connection is getting anywhere.
#[derive(Clone)]
pub struct Pace(Arc<Mutex<State>>);

struct State {
    /// Those whose response is not yet made.
    requests: usize,
    /// The socket and the responses that wait for the client to read.
    stalls: usize,
    progressed: Instant,
}

impl Pace {
    pub fn new() -> Self {
        Pace(Arc::new(Mutex::new(State { requests: 0, stalls: 0, progressed: Instant::now() })))
    }

    /// Completes once the server has waited for the client for this long from now on: for a whole request, or to be read.
    pub async fn dawdles(&self, patience: Duration) {
        let since = Instant::now();
        loop {
            let due = match &*self.0.lock() {
                State { requests: 1.., stalls: 0, .. } => Instant::now() + patience,
                State { progressed, .. } => since.max(*progressed) + patience,
            };
            if due <= Instant::now() {
                return;
            }
            sleep_until(due).await;
        }
    }

    fn set_stalled(&self, was_stalled: &mut bool, is_stalled: bool) {
        if std::mem::replace(was_stalled, is_stalled) != is_stalled {
            let mut state = self.0.lock();
            (state.stalls, state.progressed) =
                (if is_stalled { state.stalls + 1 } else { state.stalls - 1 }, Instant::now());
        }
    }
}

/// A request from its start, and then its response's body.
pub struct InFlight {
    pace: Pace,
    /// It has given a part, and has not been asked for the next. Over HTTP/2 the socket shows nothing of that.
    is_stalled: bool,
    body: Body,
    exchange: Option<Arc<Exchange>>,
}

impl InFlight {
    pub fn new(pace: Pace) -> Self {
        pace.0.lock().requests += 1;
        InFlight { pace, is_stalled: false, body: Body::empty(), exchange: None }
    }

    pub(super) fn answered(mut self, body: Body, exchange: Arc<Exchange>) -> Self {
        (self.body, self.exchange) = (body, Some(exchange));
        self
    }
}

impl hyper::body::Body for InFlight {
    type Data = Bytes;
    type Error = axum::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        context: &mut task::Context,
    ) -> Poll<Option<Result<Frame<Bytes>, axum::Error>>> {
        let InFlight { pace, is_stalled, body, .. } = &mut *self;
        pace.set_stalled(is_stalled, false);
        let polled = Pin::new(body).poll_frame(context);
        pace.set_stalled(is_stalled, polled.is_ready());
        polled
    }

    fn is_end_stream(&self) -> bool {
        self.body.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.body.size_hint()
    }
}

impl Drop for InFlight {
    fn drop(&mut self) {
        self.pace.set_stalled(&mut self.is_stalled, false);
        let mut state = self.pace.0.lock();
        (state.requests, state.progressed) = (state.requests - 1, Instant::now());
    }
}

pub struct Paced {
    /// With its place among the server's connections.
    held: Option<(TcpStream, OwnedSemaphorePermit)>,
    pace: Pace,
    is_stalled: bool,
}

impl Paced {
    pub fn new(stream: TcpStream, pace: Pace, place: OwnedSemaphorePermit) -> Self {
        Paced { held: Some((stream, place)), pace, is_stalled: false }
    }

    fn stream(&mut self) -> Pin<&mut TcpStream> {
        Pin::new(&mut self.held.as_mut().expect("only `drop` takes it").0)
    }
}

impl Drop for Paced {
    /// Closing with input unread resets the connection, and a client that is still sending then never reads why.
    fn drop(&mut self) {
        let (Some((mut stream, place)), Ok(runtime)) = (self.held.take(), Handle::try_current()) else { return };
        runtime.spawn(async move {
            let _ = stream.shutdown().await;
            let _ = timeout(LINGERING, tokio::io::copy(&mut stream, &mut tokio::io::sink())).await;
            drop(place);
        });
    }
}

impl AsyncRead for Paced {
    fn poll_read(mut self: Pin<&mut Self>, context: &mut task::Context, into: &mut ReadBuf) -> Poll<io::Result<()>> {
        self.stream().poll_read(context, into)
    }
}

impl AsyncWrite for Paced {
    fn poll_write(self: Pin<&mut Self>, context: &mut task::Context, bytes: &[u8]) -> Poll<io::Result<usize>> {
        self.poll_write_vectored(context, &[IoSlice::new(bytes)])
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        context: &mut task::Context,
        slices: &[IoSlice],
    ) -> Poll<io::Result<usize>> {
        let written = self.stream().poll_write_vectored(context, slices);
        let Paced { pace, is_stalled, .. } = &mut *self;
        pace.set_stalled(is_stalled, written.is_pending());
        written
    }

    fn is_write_vectored(&self) -> bool {
        true
    }

    fn poll_flush(self: Pin<&mut Self>, _: &mut task::Context) -> Poll<io::Result<()>> {
        Poll::Ready(Ok(()))
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, context: &mut task::Context) -> Poll<io::Result<()>> {
        self.stream().poll_shutdown(context)
    }
}
