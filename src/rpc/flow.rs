//! What all of one cell's channels share: its secret, its handler, and the bounds on its traffic.

use std::sync::{Arc, OnceLock};

use subtle::ConstantTimeEq;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use super::Handler;
use super::lines::Frame;
use crate::util::random_hex;

/// How many messages of the largest size a cell can make the server hold, in each stage.
const LARGEST_AT_ONCE: usize = 4;
/// What a message costs besides its bytes, so that tiny ones are bounded too.
const OVERHEAD_BYTES: usize = 256;

pub struct Link {
    token: String,
    message_bytes: usize,
    handler: OnceLock<Arc<dyn Handler>>,
    calls: Arc<Semaphore>,
    large_reads: Arc<Semaphore>,
    request_bytes: Arc<Semaphore>,
    reply_bytes: Arc<Semaphore>,
}

/// A message's place among the calls in flight.
pub(super) struct Admission {
    _call: OwnedSemaphorePermit,
    _bytes: OwnedSemaphorePermit,
}

/// A reply that counts against the cell until it is delivered.
pub(super) struct Reply {
    pub line: Vec<u8>,
    _bytes: OwnedSemaphorePermit,
}

impl Link {
    pub fn new(message_bytes: usize, max_concurrency: usize) -> Arc<Self> {
        let bytes = || Arc::new(Semaphore::new((message_bytes + OVERHEAD_BYTES) * LARGEST_AT_ONCE));
        Arc::new(Link {
            token: random_hex::<16>(),
            message_bytes,
            handler: OnceLock::new(),
            calls: Arc::new(Semaphore::new(max_concurrency)),
            large_reads: Arc::new(Semaphore::new(LARGEST_AT_ONCE)),
            request_bytes: bytes(),
            reply_bytes: bytes(),
        })
    }

    /// The first line of each connection and of each request file.
    pub fn token(&self) -> &str {
        &self.token
    }

    /// Names who answers. A cell is connected before its run is known.
    pub fn attach(&self, handler: Arc<dyn Handler>) {
        let _ = self.handler.set(handler);
    }

    pub(super) fn message_bytes(&self) -> usize {
        self.message_bytes
    }

    pub(super) fn is_token(&self, offered: &[u8]) -> bool {
        offered.ct_eq(self.token.as_bytes()).into()
    }

    /// Waits for a turn to buffer a large message.
    pub(super) async fn large_read(&self) -> OwnedSemaphorePermit {
        acquire(&self.large_reads, 1).await
    }

    /// Waits until the cell may have one more call of this size in flight.
    pub(super) async fn admit(&self, bytes: usize) -> Admission {
        let _bytes = acquire(&self.request_bytes, self.cost(bytes)).await;
        Admission { _call: acquire(&self.calls, 1).await, _bytes }
    }

    pub(super) async fn answer(&self, message: Frame, _admission: Admission) -> Reply {
        let line = match self.handler.get() {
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

async fn acquire(semaphore: &Arc<Semaphore>, count: usize) -> OwnedSemaphorePermit {
    semaphore.clone().acquire_many_owned(count as u32).await.expect("it is never closed")
}
