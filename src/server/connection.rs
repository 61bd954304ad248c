//! One JSON-RPC client's requests.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use serde::{Deserialize, Serialize};
use serde_json::json;
use serde_json::value::RawValue;
use tokio::sync::mpsc;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::api::{Closed, DirectCall, Execute, Listen, Open, Opened, Reach, parse};
use super::grants::Grants;
use super::job::{Job, Progress, Target};
use super::message::{self, Incoming};
use super::peer::{Caller, Outgoing, Peer};
use crate::engine::{Called, Engine, Owner, Party, Refusal, Request, RunResult, Session, Ticket};
use crate::rpc::lines::Frame;
use crate::{Error, Result};

const METHODS: &str = "the methods are execute, call, cancel, describe, initialize, session.open, session.fork, \
                       session.reset, session.narrow, session.events and session.close";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Initialize {
    tools: Option<Box<RawValue>>,
    built_ins: Option<Vec<String>>,
    timeout: Option<f64>,
    source: Option<String>,
    approvals: Option<bool>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Describe {
    tools: Option<Box<RawValue>>,
    allow: Option<Vec<String>>,
    session: Option<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Cancel {
    request: Box<RawValue>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Named {
    session: String,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Narrow {
    session: String,
    allow: Vec<String>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Events {
    session: String,
    after: Option<u64>,
    wait: Option<f64>,
    stream: Option<bool>,
}

/// A number that no other connection has had.
pub fn next_number() -> u64 {
    static LAST: AtomicU64 = AtomicU64::new(0);
    LAST.fetch_add(1, Relaxed) + 1
}

pub struct Connection {
    grants: Grants,
    peer: Arc<Peer>,
    party: Party,
    reach: Reach,
    /// For the requests that name none of their own.
    pub trace_id: Option<String>,
    source: Option<String>,
    approves: bool,
    requests: TaskTracker,
    /// Cancels all of its runs.
    cancel: CancellationToken,
    /// Ends its waits for events.
    deaf: CancellationToken,
}

impl Connection {
    /// Also returns the messages to send.
    pub fn new(
        engine: Arc<Engine>,
        party: Party,
        reach: Reach,
        cancel: CancellationToken,
    ) -> (Self, mpsc::UnboundedReceiver<Outgoing>) {
        let ((peer, unsent), grants, requests) = (Peer::new(engine.clone()), Grants::new(engine), TaskTracker::new());
        let deaf = cancel.child_token();
        (
            Connection {
                grants,
                peer,
                party,
                reach,
                trace_id: None,
                source: None,
                approves: false,
                requests,
                cancel,
                deaf,
            },
            unsent,
        )
    }

    pub fn receive(&mut self, frame: &Frame) {
        match message::parse(frame) {
            Incoming::Request { id, method, params } => {
                let dispatched = self.dispatch(id, &method, params.map_or("{}", RawValue::get).as_bytes());
                if dispatched.is_err() {
                    self.reply(id, dispatched);
                }
            }
            Incoming::Response { id, outcome } => self.peer.answer(id, outcome),
            Incoming::Invalid(line) => self.peer.send(line),
            Incoming::Nothing => {}
        }
    }

    /// No more input will come. Fails the calls that wait for some, waits for the runs, and closes the sessions.
    pub async fn finish(&self) {
        self.peer.hang_up();
        self.deaf.cancel();
        self.requests.close();
        self.requests.wait().await;
        self.grants.engine.sessions.close_all(Some(&self.owner())).await;
    }

    pub fn cancel_all(&self) {
        self.cancel.cancel();
    }

    fn dispatch(&mut self, id: Option<&RawValue>, method: &str, params: &[u8]) -> Result<()> {
        match method {
            // Without an id, nobody would hear of what they make.
            "execute" | "call" | "session.open" | "session.fork" | "session.events" if id.is_none() => {}
            "execute" => {
                let params: Execute = parse(params)?;
                let has_events = params.stream == Some(true);
                self.submit(id.unwrap_or(RawValue::NULL), params, |target, request| {
                    target.run::<RunResult>(request, has_events)
                })?;
            }
            "call" => {
                let (params, call) = parse::<DirectCall>(params)?.split();
                self.submit(id.unwrap_or(RawValue::NULL), params, |target, request| {
                    target.call::<Called>(request, call)
                })?;
            }
            "session.events" => {
                let Events { session, after, wait, stream } = parse(params)?;
                let (listen, session) = (Listen { after, wait, stream: stream == Some(true) }, self.session(&session)?);
                self.follow(id.unwrap_or(RawValue::NULL), self.deaf.child_token(), |cancel| {
                    listen.start(session, cancel)
                })?;
            }
            "initialize" => {
                let facts = self.initialize(parse(params)?);
                self.reply(id, facts);
            }
            "describe" => self.reply(id, self.describe(parse(params)?)),
            "cancel" => {
                let Cancel { request } = parse(params)?;
                self.reply(
                    id,
                    Ok(self.peer.running.lock().get(request.get()).map(CancellationToken::cancel).is_some()),
                );
            }
            "session.open" => {
                let mut open: Open = parse(params)?;
                open.source = open.source.or_else(|| self.source.clone());
                let options = open.into_options(&self.grants, self.owner(), self.reach)?;
                let (engine, ticket) = (self.grants.engine.clone(), self.ticket()?);
                self.reply_later(id, async move {
                    Ok(Opened { id: engine.open_session(ticket, options).await?.id.clone() })
                });
            }
            "session.fork" => {
                let (session, ticket) = (self.named(params)?, self.ticket()?);
                self.reply_later(id, async move { Ok(Opened { id: session.fork(ticket).await?.id.clone() }) });
            }
            "session.reset" => {
                let (session, ticket) = (self.named(params)?, self.ticket()?);
                self.reply_later(id, async move { session.reset(ticket).await.map(|()| json!({})) });
            }
            "session.narrow" => {
                let Narrow { session, allow } = parse(params)?;
                self.reply(id, self.session(&session)?.narrow(&allow).map(|()| json!({})));
            }
            "session.close" => {
                let session = self.named(params)?;
                self.reply_later(id, async move { Ok(Closed { discarded: session.close().await }) });
            }
            _ if id.is_none() => {}
            _ => self.peer.send(message::failure(&id, message::METHOD_NOT_FOUND, &Error::invalid(METHODS))),
        }
        Ok(())
    }

    fn reply(&self, id: Option<&RawValue>, outcome: Result<impl Serialize>) {
        if let Some(id) = id {
            self.peer.send(message::response(id, outcome));
        }
    }

    fn reply_later<T: Serialize>(&self, id: Option<&RawValue>, work: impl Future<Output = Result<T>> + Send + 'static) {
        let (id, peer) = (id.map(RawValue::to_owned), self.peer.clone());
        self.requests.spawn(async move {
            let outcome = work.await;
            id.map(|id| peer.send(message::response(&id, outcome)))
        });
    }

    fn owner(&self) -> Owner {
        Owner::Connection(self.party.connection)
    }

    fn ticket(&self) -> Result<Ticket> {
        self.grants.engine.queue.join(self.party.clone(), Refusal::WhenFull)
    }

    fn session(&self, id: &str) -> Result<Arc<Session>> {
        self.grants.engine.sessions.find(&self.owner(), id)
    }

    fn named(&self, params: &[u8]) -> Result<Arc<Session>> {
        self.session(&parse::<Named>(params)?.session)
    }

    fn initialize(
        &mut self,
        Initialize { tools, built_ins, timeout, source, approvals }: Initialize,
    ) -> Result<serde_json::Value> {
        self.grants = Grants::chosen(self.grants.engine.clone(), tools.as_deref(), built_ins.as_deref(), timeout)?;
        (self.source, self.approves) = (source, approvals == Some(true));
        let (facts, version) = (self.grants.engine.facts(), env!("CARGO_PKG_VERSION"));
        Ok(json!({"version": version, "isolation": facts.isolation, "python": facts.python_version}))
    }

    fn describe(&self, Describe { tools, allow, session }: Describe) -> Result<impl Serialize + use<>> {
        let session = session.map(|id| self.session(&id)).transpose()?;
        let allowlist = match &session {
            Some(session) => self.grants.in_session(session, tools.as_deref(), allow)?,
            None => self.grants.allowlist(tools.as_deref(), allow, self.source.clone())?,
        };
        Ok(self.grants.engine.describe(&allowlist, &self.grants.limits, session.as_deref()))
    }

    fn submit<T: Serialize + Send + 'static>(
        &self,
        id: &RawValue,
        mut params: Execute,
        start: impl FnOnce(Target, Request) -> Job<T>,
    ) -> Result<()> {
        let session = params.session.as_deref().map(|id| self.session(id)).transpose()?;
        params.source = params.source.or_else(|| self.source.clone().filter(|_| session.is_none()));
        params.trace_id = params.trace_id.or_else(|| self.trace_id.clone());
        let approves = params.approvals.unwrap_or(self.approves);
        let mut request = params.into_request(&self.grants, session.as_deref(), self.reach)?;
        let (peer, trace_id) = (self.peer.clone(), request.trace_id.clone());
        request.caller = Some(Arc::new(Caller { peer, request: id.to_owned(), trace_id, approves }));
        self.follow(id, self.cancel.child_token(), |cancel| {
            let target = Target { engine: self.grants.engine.clone(), session, ticket: self.ticket()? };
            Ok(start(target, Request { cancel, ..request }))
        })
    }

    /// Starts a job that the method `cancel` can name, and sends its events and its outcome.
    fn follow<T: Serialize + Send + 'static>(
        &self,
        id: &RawValue,
        cancel: CancellationToken,
        start: impl FnOnce(CancellationToken) -> Result<Job<T>>,
    ) -> Result<()> {
        let mut running = self.peer.running.lock();
        if running.contains_key(id.get()) {
            return Err(Error::invalid("a request with this id is still running"));
        }
        let (mut job, peer, id) = (start(cancel.clone())?, self.peer.clone(), id.to_owned());
        running.insert(id.get().into(), cancel);
        self.requests.spawn(async move {
            loop {
                match job.next().await {
                    Progress::Event(event) => peer.send_event(message::event(&id, &event)).await,
                    Progress::Done(outcome) => {
                        peer.running.lock().remove(id.get());
                        return peer.send(message::response(&id, outcome));
                    }
                }
            }
        });
        Ok(())
    }
}
