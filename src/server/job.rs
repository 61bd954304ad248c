//! A run that goes on by itself, whatever its door is doing.

use std::sync::Arc;

use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio_util::sync::DropGuard;

use crate::engine::{Engine, Request, RunResult, Session, Ticket};
use crate::error::Context;
use crate::{Event, Result};

/// How far a script may get ahead of the reader of its events.
const EVENTS_AHEAD: usize = 16;

/// Dropping it cancels the run.
pub struct Job {
    task: JoinHandle<Result<RunResult>>,
    events: Option<mpsc::Receiver<Event>>,
    outcome: Option<Result<RunResult>>,
    _cancel: DropGuard,
}

#[expect(clippy::large_enum_variant, reason = "it is matched at once, and never stored")]
pub enum Progress {
    Event(Event),
    Done(Result<RunResult>),
}

impl Job {
    pub fn start(
        engine: Arc<Engine>,
        session: Option<Arc<Session>>,
        ticket: Ticket,
        mut request: Request,
        has_events: bool,
    ) -> Job {
        let events;
        (request.events, events) = has_events.then(|| mpsc::channel(EVENTS_AHEAD)).unzip();
        let _cancel = request.cancel.clone().drop_guard();
        let task = match session {
            Some(session) => tokio::spawn(async move { session.execute(ticket, request).await }),
            None => tokio::spawn(async move { engine.execute(ticket, request).await }),
        };
        Job { task, events, outcome: None, _cancel }
    }

    /// It loses nothing if it is dropped. It must not be called again after `Done`.
    pub async fn next(&mut self) -> Progress {
        if self.outcome.is_none() {
            let event = async { self.events.as_mut()?.recv().await };
            tokio::select! {
                biased;
                Some(event) = event => return Progress::Event(event),
                outcome = &mut self.task => self.outcome = Some(outcome.context("finish the run").flatten()),
            }
        }
        match self.events.as_mut().and_then(|events| events.try_recv().ok()) {
            Some(event) => Progress::Event(event),
            None => Progress::Done(self.outcome.take().expect("it was set above")),
        }
    }

    pub async fn result(mut self) -> Result<RunResult> {
        loop {
            if let Progress::Done(outcome) = self.next().await {
                return outcome;
            }
        }
    }
}
