//! A request that goes on by itself, whatever its door is doing.

use std::sync::Arc;

use tokio::sync::mpsc;
use tokio::task::JoinHandle;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::engine::{Call, Called, Engine, Request, RunResult, Session, Ticket};
use crate::error::Context;
use crate::{Event, Events, Result};

/// How far a script may get ahead of the reader of its events.
const EVENTS_AHEAD: usize = 16;

/// Dropping it cancels the work.
pub struct Job<T = RunResult> {
    task: JoinHandle<Result<T>>,
    events: Option<mpsc::Receiver<Event>>,
    outcome: Option<Result<T>>,
    _cancel: DropGuard,
}

pub enum Progress<T = RunResult> {
    Event(Event),
    Done(Result<T>),
}

/// Where a request runs, and its place in the queue.
pub struct Target {
    pub engine: Arc<Engine>,
    pub session: Option<Arc<Session>>,
    pub ticket: Ticket,
}

impl Target {
    pub fn run<T: From<RunResult> + Send + 'static>(self, request: Request, has_events: bool) -> Job<T> {
        let Target { engine, session, ticket } = self;
        let (cancel, request) = (request.cancel.clone(), move |events| Request { events, ..request });
        match session {
            Some(session) => Job::start(cancel, has_events, async move |events| {
                Ok(session.execute(ticket, request(events)).await?.into())
            }),
            None => Job::start(cancel, has_events, async move |events| {
                Ok(engine.execute(ticket, request(events)).await?.into())
            }),
        }
    }

    pub fn call<T: From<Called> + Send + 'static>(self, request: Request, call: Call) -> Job<T> {
        let (Target { engine, session, ticket }, cancel) = (self, request.cancel.clone());
        match session {
            Some(session) => {
                Job::start(cancel, false, async move |_| Ok(session.call(ticket, request, call).await?.into()))
            }
            None => Job::start(cancel, false, async move |_| Ok(engine.call(ticket, request, call).await?.into())),
        }
    }
}

impl<T: Send + 'static> Job<T> {
    /// `work` ends soon after `cancel`.
    pub fn start<F>(cancel: CancellationToken, has_events: bool, work: impl FnOnce(Option<Events>) -> F) -> Self
    where
        F: Future<Output = Result<T>> + Send + 'static,
    {
        let (sender, events) = has_events.then(|| mpsc::channel(EVENTS_AHEAD)).unzip();
        Job { task: tokio::spawn(work(sender)), events, outcome: None, _cancel: cancel.drop_guard() }
    }

    /// It loses nothing if it is dropped. It must not be called again after `Done`.
    pub async fn next(&mut self) -> Progress<T> {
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

    pub async fn result(mut self) -> Result<T> {
        loop {
            if let Progress::Done(outcome) = self.next().await {
                return outcome;
            }
        }
    }
}
