//! Keeps the server's thread awake for a moment when more input is about to come.
//!
//! Waking a sleeping core takes longer than all the work that the server does for a tool call.

use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::Notify;
use tokio_util::task::AbortOnDropHandle;

use super::Queue;

/// About as long as a quick tool takes to answer, or a script to make its next call.
const CALL: Duration = Duration::from_micros(120);
/// About as long as a short script takes.
const SCRIPT: Duration = Duration::from_micros(700);

pub struct Vigil {
    until: Arc<(Mutex<Instant>, Notify)>,
    _task: Option<AbortOnDropHandle<()>>,
}

impl Vigil {
    pub(super) fn new(cores: usize) -> Self {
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
        Vigil { until, _task: (cores > 1).then(|| AbortOnDropHandle::new(tokio::spawn(stay_awake))) }
    }

    pub fn keep_for_a_call(&self, queue: &Queue) {
        self.keep(queue, CALL);
    }

    pub(super) fn keep_for_a_script(&self, queue: &Queue) {
        self.keep(queue, SCRIPT);
    }

    pub(super) fn end(&self) {
        *self.until.0.lock() = Instant::now();
    }

    /// With several runs the cores have better things to do.
    fn keep(&self, queue: &Queue, time: Duration) {
        if queue.has_one_run() {
            *self.until.0.lock() = Instant::now() + time;
            self.until.1.notify_one();
        }
    }
}
