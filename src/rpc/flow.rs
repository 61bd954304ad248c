//! What all of one cell's channels share: the secrets that they may show, and the bounds on its traffic.

use std::sync::{Arc, Weak};

use bytes::Bytes;
use parking_lot::Mutex;
use subtle::ConstantTimeEq;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::Handler;
use super::lines::{Frame, HEAD_BYTES};
use crate::util::random_hex;

/// How many messages of the largest size a cell can make the server hold, in each stage.
const LARGEST_AT_ONCE: usize = 4;
/// What a message costs besides its bytes, so that tiny ones are bounded too.
const OVERHEAD_BYTES: usize = 256;

pub(super) const TOKEN_LENGTH: usize = 32;

pub struct Link {
    message_bytes: usize,
    seats: Mutex<Vec<Weak<Seat>>>,
    calls: Arc<Semaphore>,
    large_reads: Arc<Semaphore>,
    request_bytes: Arc<Semaphore>,
    reply_bytes: Arc<Semaphore>,
}

/// One interpreter's token, and who answers the calls that come with it.
pub struct Seat {
    token: String,
    handler: Mutex<Option<Arc<dyn Handler>>>,
}

impl Seat {
    /// The first line of each connection and of each request file.
    pub fn token(&self) -> &str {
        &self.token
    }

    /// Names who answers from now on. A cell is connected before its run is known.
    pub fn attach(&self, handler: Arc<dyn Handler>) {
        *self.handler.lock() = Some(handler);
    }
}

/// A message's place among the calls in flight.
pub struct Admission {
    _call: OwnedSemaphorePermit,
    _bytes: OwnedSemaphorePermit,
}

/// A reply that counts against the cell until it is delivered.
pub struct Reply {
    pub line: Vec<u8>,
    _bytes: OwnedSemaphorePermit,
}

impl Link {
    pub fn new(message_bytes: usize, max_concurrency: usize) -> Arc<Self> {
        let bytes = || Arc::new(Semaphore::new((message_bytes + OVERHEAD_BYTES) * LARGEST_AT_ONCE));
        Arc::new(Link {
            message_bytes,
            seats: Mutex::default(),
            calls: Arc::new(Semaphore::new(max_concurrency)),
            large_reads: Arc::new(Semaphore::new(LARGEST_AT_ONCE)),
            request_bytes: bytes(),
            reply_bytes: bytes(),
        })
    }

    /// Its token is good for as long as it is held.
    pub fn new_seat(&self) -> Arc<Seat> {
        let seat = Arc::new(Seat { token: random_hex::<{ TOKEN_LENGTH / 2 }>(), handler: Mutex::default() });
        let mut seats = self.seats.lock();
        seats.retain(|seat| seat.strong_count() > 0);
        seats.push(Arc::downgrade(&seat));
        seat
    }

    pub fn message_bytes(&self) -> usize {
        self.message_bytes
    }

    pub(super) fn seat_of(&self, first_line: &[u8]) -> Option<Arc<Seat>> {
        self.seat_with(first_line.strip_suffix(b"\n")?)
    }

    pub fn seat_with(&self, offered: &[u8]) -> Option<Arc<Seat>> {
        self.seats.lock().iter().filter_map(Weak::upgrade).find(|seat| offered.ct_eq(seat.token.as_bytes()).into())
    }

    /// Waits for a turn to buffer a large message.
    pub(super) async fn large_read(&self) -> OwnedSemaphorePermit {
        acquire(&self.large_reads, 1).await
    }

    /// Waits until the cell may have one more call of this size in flight.
    pub async fn admit(&self, bytes: usize) -> Admission {
        let _bytes = acquire(&self.request_bytes, self.cost(bytes)).await;
        Admission { _call: acquire(&self.calls, 1).await, _bytes }
    }

    pub async fn answer(&self, seat: &Seat, message: Frame, _admission: Admission) -> Reply {
        let handler = seat.handler.lock().clone();
        let line = match handler {
            Some(handler) => handler.answer(message).await,
            // No run has begun, and the cell is rehearsing.
            None => super::codec::encode(Some(0), Ok(serde_json::value::RawValue::NULL)),
        };
        // While the admission is still held, so a cell that reads no replies gets no more calls.
        Reply { _bytes: acquire(&self.reply_bytes, self.cost(line.len())).await, line }
    }

    fn cost(&self, bytes: usize) -> usize {
        bytes.min(self.message_bytes) + OVERHEAD_BYTES
    }
}

impl Link {
    /// How much to read of a request's file, and whether that is all of it.
    pub fn part_to_read(&self, size: u64) -> (usize, bool) {
        let limit = self.message_bytes();
        // The token and the call each have a line end.
        match size <= (TOKEN_LENGTH + limit + 2) as u64 {
            true => (size as usize, true),
            false => (TOKEN_LENGTH + 1 + limit.min(HEAD_BYTES), false),
        }
    }

    /// `None` if it does not start with a token of the cell's.
    pub fn open_request(&self, mut content: Vec<u8>, is_whole: bool) -> Option<(Arc<Seat>, Frame)> {
        let seat = self.seat_of(content.get(..=TOKEN_LENGTH)?)?;
        if is_whole && content.len() > TOKEN_LENGTH + 1 {
            content.pop_if(|last| *last == b'\n');
        }
        let call = Bytes::from(content).slice(TOKEN_LENGTH + 1..);
        Some((seat, if is_whole { Frame::Line(call) } else { Frame::TooLong(call) }))
    }
}

async fn acquire(semaphore: &Arc<Semaphore>, count: usize) -> OwnedSemaphorePermit {
    semaphore.clone().acquire_many_owned(count as u32).await.expect("it is never closed")
}
