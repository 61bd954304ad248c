//! How the news of a session's background processes reaches its caller.

use std::time::Duration;

use tokio_util::sync::CancellationToken;

use super::Session;
use crate::terminal::Journal;
use crate::{Event, Events, Result};

impl Session {
    /// Those with numbers above `after`. It waits up to `patience` for the first.
    pub async fn notices(&self, mut after: u64, patience: Duration, cancel: &CancellationToken) -> Result<Vec<Event>> {
        let (_in_use, journal) = (self.in_use()?, self.journal()?);
        // Even a timer of no time takes a millisecond.
        if patience.is_zero() {
            return Ok(journal.read(&mut after));
        }
        let next = tokio::time::timeout(patience, journal.next(&mut after));
        Ok(cancel.run_until_cancelled(next).await.and_then(|next| next.ok()).unwrap_or_default())
    }

    /// Sends those with numbers above `after`, until the session ends or `cancel`.
    pub async fn send_notices(&self, after: u64, events: Events, cancel: &CancellationToken) -> Result<()> {
        let _in_use = self.in_use()?;
        forward(self.journal()?, after, &events, cancel).await;
        Ok(())
    }

    /// The `most` oldest of those that it has not given yet, for a door whose callers keep no place of their own.
    pub fn unheard_notices(&self, most: usize) -> Vec<Event> {
        let mut heard = self.heard.lock();
        let mut notices = self.journal().map(|journal| journal.read(&mut heard)).unwrap_or_default();
        *heard -= notices.drain(most.min(notices.len())..).len() as u64;
        notices
    }

    fn journal(&self) -> Result<&Journal> {
        let none = || crate::Error::invalid("there are no events, since `terminal` is not granted");
        self.terminal.as_ref().map(|terminal| &terminal.journal).ok_or_else(none)
    }
}

/// Sends what comes after `place`, up to the last that is there at `end`.
pub(super) async fn forward(journal: &Journal, mut place: u64, events: &Events, end: &CancellationToken) -> Option<()> {
    loop {
        let notices =
            end.run_until_cancelled(journal.next(&mut place)).await.unwrap_or_else(|| journal.read(&mut place));
        notices.first()?;
        for notice in notices {
            events.send(notice).await.ok()?;
        }
    }
}
