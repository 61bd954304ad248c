//! A JSON-RPC client, as something that the server sends to and asks.

use std::collections::HashMap;
use std::sync::Arc;

use parking_lot::Mutex;
use serde_json::value::RawValue;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use super::message::{self, ToolCall};
use crate::broker::{Approval, BoxFuture, Concern, Outcome, Provider, Tool};
use crate::engine::Engine;

const HUNG_UP: &str = "the caller can no longer answer";
/// How many events may wait to be sent, before their scripts are held up.
const MAX_UNSENT_EVENTS: usize = 64;

/// A message on its way to the client.
pub struct Outgoing {
    pub line: Vec<u8>,
    _place: Option<OwnedSemaphorePermit>,
}

#[derive(Default)]
struct Calls {
    last_id: u64,
    waiting: HashMap<u64, oneshot::Sender<Outcome>>,
}

pub struct Peer {
    engine: Arc<Engine>,
    outgoing: mpsc::UnboundedSender<Outgoing>,
    unsent_events: Arc<Semaphore>,
    /// `None` once no answer can come.
    calls: Mutex<Option<Calls>>,
    /// By the text of their request's id.
    pub running: Mutex<HashMap<String, CancellationToken>>,
}

impl Peer {
    pub fn new(engine: Arc<Engine>) -> (Arc<Peer>, mpsc::UnboundedReceiver<Outgoing>) {
        let (outgoing, unsent) = mpsc::unbounded_channel();
        let (unsent_events, calls) = (Arc::new(Semaphore::new(MAX_UNSENT_EVENTS)), Mutex::new(Some(Calls::default())));
        (Arc::new(Peer { engine, outgoing, unsent_events, calls, running: Mutex::default() }), unsent)
    }

    pub fn send(&self, line: Vec<u8>) {
        // If nobody reads any more, the connection is already being wound up.
        let _ = self.outgoing.send(Outgoing { line, _place: None });
    }

    pub async fn send_event(&self, line: Vec<u8>) {
        let _ = self.outgoing.send(Outgoing { line, _place: self.unsent_events.clone().acquire_owned().await.ok() });
    }

    pub fn answer(&self, id: u64, outcome: Outcome) {
        if let Some(waiting) = self.take_call(id) {
            let _ = waiting.send(outcome);
            self.expect_more();
        }
    }

    /// Fails the calls that wait for an answer, and all later ones.
    pub fn hang_up(&self) {
        self.calls.lock().take();
    }

    async fn ask(&self, method: &'static str, call: ToolCall<'_>) -> Outcome {
        let (sender, answer) = oneshot::channel();
        let register = |Calls { last_id, waiting }: &mut Calls| {
            *last_id += 1;
            waiting.insert(*last_id, sender);
            Awaited(self, *last_id)
        };
        let awaited = self.calls.lock().as_mut().map(register).ok_or(HUNG_UP)?;
        self.send(message::request(awaited.1, method, call));
        self.expect_more();
        answer.await.map_err(|_| HUNG_UP)?
    }

    fn expect_more(&self) {
        self.engine.vigil.keep_for_a_call(&self.engine.queue);
    }

    fn take_call(&self, id: u64) -> Option<oneshot::Sender<Outcome>> {
        self.calls.lock().as_mut()?.waiting.remove(&id)
    }
}

/// Forgets a call when its run stops waiting for it.
struct Awaited<'a>(&'a Peer, u64);

impl Drop for Awaited<'_> {
    fn drop(&mut self) {
        self.0.take_call(self.1);
    }
}

/// The client, as the provider of one run's calls.
pub struct Caller {
    pub peer: Arc<Peer>,
    pub request: Box<RawValue>,
    pub trace_id: String,
    pub approves: bool,
}

impl Caller {
    fn describe<'a>(&'a self, tool: &'a Tool, arguments: &'a RawValue) -> ToolCall<'a> {
        ToolCall { name: &tool.spec.name, request: &self.request, trace_id: &self.trace_id, arguments, reasons: &[] }
    }
}

impl Provider for Caller {
    fn call<'a>(&'a self, tool: &'a Tool, arguments: &'a RawValue) -> BoxFuture<'a, Outcome> {
        Box::pin(self.peer.ask("tool.call", self.describe(tool, arguments)))
    }

    fn approve<'a>(
        &'a self,
        tool: &'a Tool,
        arguments: &'a RawValue,
        reasons: &'a [Concern],
    ) -> BoxFuture<'a, Approval> {
        let ask = self.peer.ask("tool.approve", ToolCall { reasons, ..self.describe(tool, arguments) });
        Box::pin(async { if self.approves { Approval::of(ask.await) } else { Approval::No } })
    }
}
