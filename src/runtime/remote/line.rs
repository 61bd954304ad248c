//! One cell's calls and streams on the channel to its far keeper. Nothing that arrives is trusted.

use std::collections::HashMap;
use std::io;
use std::path::Path;
use std::sync::{Arc, Weak};
use std::time::Duration;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;

use super::frames::{self, Frame, Kind};
use super::stream::{Flow, Reader, Writer};
use crate::environment::Later;
use crate::runtime::marshal::Marshal;
use crate::util::{BoxFuture, shorten};

/// Ids come in blocks, so that an interpreter or a command has those after its own for its streams.
const BLOCK: u32 = 8;
const REPLY_PATIENCE: Duration = Duration::from_secs(300);

pub struct Line {
    /// The environment's.
    pub name: Arc<str>,
    /// Cancelled once no more can be sent.
    pub ended: CancellationToken,
    /// Cancelled if that is not by `close`.
    pub lost: CancellationToken,
    outgoing: mpsc::UnboundedSender<Vec<u8>>,
    runtime: Handle,
    state: Mutex<State>,
}

#[derive(Default)]
struct State {
    last_id: u32,
    waiting: HashMap<u32, oneshot::Sender<Bytes>>,
    streams: HashMap<u32, Weak<Mutex<Flow>>>,
    /// The private folders that are not empty.
    used: Vec<String>,
    loss: Option<String>,
}

/// Something that the far keeper holds until this is dropped.
pub struct Held {
    pub line: Arc<Line>,
    pub id: u32,
}

impl Line {
    pub fn new(name: Arc<str>, outgoing: mpsc::UnboundedSender<Vec<u8>>) -> Arc<Self> {
        let (ended, runtime) = (CancellationToken::new(), Handle::current());
        Arc::new(Line { name, ended, lost: CancellationToken::new(), outgoing, runtime, state: Mutex::default() })
    }

    pub fn hold(self: &Arc<Self>) -> Held {
        Held { line: self.clone(), id: self.state.lock().next_id() }
    }

    /// It must be opened before the far side is told of it.
    pub fn stream(self: &Arc<Self>, id: u32) -> (Reader, Writer) {
        let flow = self.open(id);
        (Reader::new(self.clone(), id, flow.clone()), Writer::new(self.clone(), id, flow))
    }

    /// As `stream`, for one that only the far side writes to.
    pub fn reader(self: &Arc<Self>, id: u32) -> Reader {
        Reader::new(self.clone(), id, self.open(id))
    }

    fn open(&self, id: u32) -> Arc<Mutex<Flow>> {
        let mut state = self.state.lock();
        let flow = Arc::new(Mutex::new(Flow::new(self.ended.is_cancelled())));
        state.streams.retain(|_, flow| flow.strong_count() > 0);
        state.streams.insert(id, Arc::downgrade(&flow));
        flow
    }

    pub(super) fn send(&self, kind: Kind, id: u32, payload: &[u8]) {
        let frame = frames::encode(kind, id, payload);
        // Held, so that nothing follows `close`: it would reach the place's next cell.
        let _state = self.state.lock();
        if !self.ended.is_cancelled() {
            let _ = self.outgoing.send(frame);
        }
    }

    /// A call with no reply. If it fails, the far keeper ends the cell.
    pub fn tell<'a>(&self, name: &'a str, fields: impl IntoIterator<Item = Marshal<'a>>) {
        self.send(Kind::Call, 0, &request(name, fields));
    }

    /// It is sent at once, whether or not the future is awaited.
    pub fn call<'a>(
        self: &Arc<Self>,
        name: &'a str,
        fields: impl IntoIterator<Item = Marshal<'a>>,
    ) -> BoxFuture<'static, io::Result<Bytes>> {
        let ((sender, reply), line) = (oneshot::channel(), self.clone());
        let mut state = self.state.lock();
        let id = state.next_id();
        state.waiting.extend((!self.ended.is_cancelled()).then_some((id, sender)));
        drop(state);
        self.send(Kind::Call, id, &request(name, fields));
        Box::pin(async move {
            let reply = tokio::time::timeout(REPLY_PATIENCE, reply).await;
            let reply = reply.inspect_err(|_| line.lose("it left a request unanswered")).ok().and_then(Result::ok);
            reply.ok_or_else(|| line.failure()).and_then(outcome)
        })
    }

    /// As `call`, for a thread that may block.
    pub fn ask<'a, 'b, T>(
        self: &Arc<Self>,
        name: &'a str,
        fields: impl IntoIterator<Item = Marshal<'a>>,
        read: impl FnOnce(Bytes) -> io::Result<T> + Send + 'b,
    ) -> Later<'b, T> {
        let (reply, runtime) = (self.call(name, fields), self.runtime.clone());
        Box::new(move || runtime.block_on(reply).and_then(read))
    }

    pub fn receive(&self, Frame { kind, id, payload }: Frame) -> Result<(), &'static str> {
        let mut state = self.state.lock();
        if kind == Kind::Call {
            let _ = state.waiting.remove(&id).map(|waiting| waiting.send(payload));
            return Ok(());
        }
        let flow = state.streams.get(&id).and_then(Weak::upgrade);
        drop(state);
        flow.map_or(Ok(()), |flow| flow.lock().receive(kind, &payload))
    }

    pub fn note_used(&self, folders: Vec<String>) {
        self.state.lock().used = folders;
    }

    pub fn is_used(&self, folder: &Path) -> bool {
        self.state.lock().used.iter().any(|used| Path::new(used) == folder)
    }

    /// Ends the cell, and leaves its place to the next.
    pub fn close(&self) {
        self.end(None);
    }

    pub fn lose(&self, why: &str) {
        self.end(Some(format!("the connection to {} was lost ({})", self.name, shorten(why, 1000))));
    }

    pub fn end(&self, loss: Option<String>) {
        let mut state = self.state.lock();
        if self.ended.is_cancelled() {
            return;
        } else if loss.is_none() {
            let _ = self.outgoing.send(frames::encode(Kind::Call, 0, &request("close", [])));
        } else {
            self.lost.cancel();
        }
        self.ended.cancel();
        let State { streams, .. } = std::mem::replace(&mut *state, State { loss, ..State::default() });
        drop(state);
        streams.values().filter_map(Weak::upgrade).for_each(|flow| flow.lock().cut());
    }

    pub fn loss(&self) -> Option<String> {
        self.state.lock().loss.clone()
    }

    pub fn check(&self) -> io::Result<()> {
        if self.ended.is_cancelled() { Err(self.failure()) } else { Ok(()) }
    }

    fn failure(&self) -> io::Error {
        io::Error::new(io::ErrorKind::ConnectionAborted, self.loss().unwrap_or_else(|| "its cell has ended".into()))
    }
}

impl State {
    fn next_id(&mut self) -> u32 {
        self.last_id = self.last_id.wrapping_add(BLOCK).max(BLOCK);
        self.last_id
    }
}

impl Held {
    pub fn id(&self) -> Marshal<'static> {
        Marshal::Number(self.id.into())
    }
}

impl Drop for Held {
    fn drop(&mut self) {
        self.line.tell("drop", [self.id()]);
    }
}

fn request<'a>(name: &'a str, fields: impl IntoIterator<Item = Marshal<'a>>) -> Vec<u8> {
    let mut payload = Vec::new();
    Marshal::Tuple([Marshal::text(name)].into_iter().chain(fields).collect()).write(&mut payload);
    payload
}

/// A reply starts with 0, or with Linux's number for an error, which the rest describes.
fn outcome(reply: Bytes) -> io::Result<Bytes> {
    let kind = match reply.first() {
        Some(0) => return Ok(reply.slice(1..)),
        Some(2) => io::ErrorKind::NotFound,
        Some(21) => io::ErrorKind::IsADirectory,
        _ => io::ErrorKind::Other,
    };
    Err(io::Error::new(kind, shorten(&String::from_utf8_lossy(reply.get(1..).unwrap_or_default()), 1000)))
}
