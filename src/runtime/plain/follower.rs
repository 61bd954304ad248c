//! The keeper of an interpreter or a command that this process follows itself.

use std::io;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;
use tokio::sync::watch;
use tokio_util::sync::CancellationToken;
use toolcell_keeper::wire::{Ending, Order, Report};

use crate::Result;
use crate::runtime::Keeper;
use crate::util::BoxFuture;

/// Dropping it orders a kill.
pub struct Follower {
    obey: Box<dyn Fn(Order) -> io::Result<()> + Send + Sync>,
    ending: watch::Receiver<Option<Ending>>,
    /// The answer to the last order.
    answer: Mutex<Option<Report>>,
    has_told: AtomicBool,
    killed: CancellationToken,
}

pub struct Ended(watch::Sender<Option<Ending>>);

impl Ended {
    pub fn tell(&self, ending: Ending) {
        self.0.send_replace(Some(ending));
    }
}

impl Follower {
    pub fn new(obey: impl Fn(Order) -> io::Result<()> + Send + Sync + 'static) -> (Self, Ended) {
        let ((ended, ending), killed) = (watch::channel(None), CancellationToken::new());
        (
            Follower { obey: Box::new(obey), ending, answer: Mutex::default(), has_told: false.into(), killed },
            Ended(ended),
        )
    }
}

impl Keeper for Follower {
    fn order(&self, order: Order) -> io::Result<()> {
        match order {
            Order::Settle { .. } => *self.answer.lock() = Some(Report::Settled(Ending::default())),
            Order::Measure => *self.answer.lock() = Some(Report::Waited(0.0)),
            Order::Kill => self.killed.cancel(),
            _ => {}
        }
        (self.obey)(order)
    }

    fn report(&self) -> BoxFuture<'_, Option<Report>> {
        Box::pin(async {
            if let Some(answer) = self.answer.lock().take() {
                return Some(answer);
            } else if self.has_told.load(Relaxed) {
                // What a command has left running goes on until then.
                self.killed.cancelled().await;
                return None;
            }
            let ending = self.ending.clone().wait_for(Option::is_some).await.ok()?.clone();
            self.has_told.store(true, Relaxed);
            ending.map(Report::Ended)
        })
    }

    fn has_news(&self) -> bool {
        self.ending.borrow().is_some() || self.ending.has_changed().is_err()
    }

    fn resume(&self) -> BoxFuture<'_, Result<()>> {
        Box::pin(async { Ok(()) })
    }
}

impl Drop for Follower {
    fn drop(&mut self) {
        let _ = (self.obey)(Order::Kill);
    }
}
