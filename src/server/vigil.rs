//! Keeps the server's thread awake for a moment when more input is about to come.
//!
//! Waking a sleeping core takes longer than all the work that the server does for a tool call.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;

/// About as long as a quick tool takes to answer, or a script to make its next call.
const AWAKE: Duration = Duration::from_micros(120);

pub struct Vigil {
    until: Arc<(Mutex<Instant>, Notify)>,
    _task: Option<AbortOnDropHandle<()>>,
}

impl Vigil {
    pub fn new() -> Self {
        let until = Arc::new((Mutex::new(Instant::now()), Notify::new()));
        let shared = until.clone();
        let stay_awake = async move {
            loop {
                shared.1.notified().await;
                while Instant::now() < *shared.0.lock() {
                    // The first lets in a thread that shares this core, and the second polls for input.
                    std::thread::yield_now();
                    tokio::task::yield_now().await;
                }
            }
        };
        let has_a_core_to_spare = std::thread::available_parallelism().is_ok_and(|cores| cores.get() > 1);
        Vigil { until, _task: has_a_core_to_spare.then(|| AbortOnDropHandle::new(tokio::spawn(stay_awake))) }
    }

    pub fn keep(&self) {
        *self.until.0.lock() = Instant::now() + AWAKE;
        self.until.1.notify_one();
    }
}
