//! One client's requests, and the calls to its tools.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;
use serde::Deserialize;
use serde_json::json;
use serde_json::value::RawValue;
use tokio::sync::{mpsc, oneshot};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::message::{self, Incoming, ToolCall};
use super::vigil::Vigil;
use crate::broker::{Allowlist, BoxFuture, Outcome, Provider, Tool};
use crate::engine::{Engine, Request, Script, source_of_text};
use crate::error::Context;
use crate::rpc::lines::Frame;
use crate::stub::ToolSpec;
use crate::{Error, Result};

const MAX_REMEMBERED_ALLOWLISTS: usize = 64;
const MAX_QUEUED_REQUESTS: usize = 10_000;
const HUNG_UP: &str = "the caller can no longer answer";

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Initialize<'a> {
    #[serde(borrow)]
    tools: Option<&'a RawValue>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Describe<'a> {
    #[serde(borrow)]
    tools: Option<&'a RawValue>,
    allow: Option<Vec<String>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Execute<'a> {
    code: String,
    stdin: Option<String>,
    timeout: Option<f64>,
    workspace: Option<PathBuf>,
    #[serde(borrow)]
    tools: Option<&'a RawValue>,
    allow: Option<Vec<String>>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Cancel<'a> {
    #[serde(borrow)]
    request: &'a RawValue,
}

/// The text of a request's `tools`, and its `allow`.
type GrantKey = (Option<String>, Option<Vec<String>>);

pub struct Connection {
    engine: Arc<Engine>,
    peer: Arc<Peer>,
    /// The caller's tools, for requests that bring none.
    standing_tools: Vec<Arc<Tool>>,
    allowlists: HashMap<GrantKey, Arc<Allowlist>>,
    runs: TaskTracker,
}

#[derive(Default)]
struct Calls {
    last_id: u64,
    waiting: HashMap<u64, oneshot::Sender<Outcome>>,
}

struct Peer {
    vigil: Vigil,
    outgoing: mpsc::UnboundedSender<Vec<u8>>,
    /// `None` once no answer can come.
    calls: Mutex<Option<Calls>>,
    /// By the text of their request's id.
    running: Mutex<HashMap<String, CancellationToken>>,
}

impl Connection {
    pub fn new(engine: Arc<Engine>, outgoing: mpsc::UnboundedSender<Vec<u8>>) -> Self {
        let peer = Arc::new(Peer {
            vigil: Vigil::new(),
            outgoing,
            calls: Mutex::new(Some(Default::default())),
            running: Mutex::default(),
        });
        Connection { engine, peer, standing_tools: Vec::new(), allowlists: HashMap::new(), runs: TaskTracker::new() }
    }

    pub fn receive(&mut self, frame: &Frame) {
        match message::parse(frame) {
            Incoming::Request { id, method, params } => {
                let outcome = self.dispatch(id, &method, params.map_or("{}", RawValue::get));
                if let (Some(id), Some(line)) = (id, outcome) {
                    self.peer
                        .send(line.unwrap_or_else(|error| message::failure(&id, message::code_of(&error), &error)));
                }
            }
            Incoming::Response { id, outcome } => {
                if let Some(waiting) = self.peer.take_call(id) {
                    let _ = waiting.send(outcome);
                    self.peer.expect_more();
                }
            }
            Incoming::Invalid(line) => self.peer.send(line),
            Incoming::Nothing => {}
        }
    }

    /// No more input will come. Fails the calls that wait for some, and waits for the runs to end.
    pub async fn finish(&self) {
        self.peer.calls.lock().take();
        self.runs.close();
        self.runs.wait().await;
    }

    pub fn cancel_all(&self) {
        self.peer.running.lock().values().for_each(CancellationToken::cancel);
    }

    /// The answer, unless it comes later.
    fn dispatch(&mut self, id: Option<&RawValue>, method: &str, params: &str) -> Option<Result<Vec<u8>>> {
        let or_null = id.unwrap_or(RawValue::NULL);
        Some(match method {
            "execute" => {
                let id = id?.to_owned();
                Err(parse(params).and_then(|params| self.execute(id, params)).err()?)
            }
            "initialize" => {
                parse(params).and_then(|params| self.initialize(params)).map(|facts| message::success(or_null, &facts))
            }
            "describe" => parse(params)
                .and_then(|Describe { tools, allow }| self.allowlist(tools, allow))
                .map(|allowlist| message::success(or_null, &self.engine.describe(&allowlist))),
            "cancel" => parse(params).map(|Cancel { request }| {
                message::success(
                    or_null,
                    &self.peer.running.lock().get(request.get()).map(CancellationToken::cancel).is_some(),
                )
            }),
            _ => Ok(message::failure(
                &id,
                message::METHOD_NOT_FOUND,
                &Error::invalid("the methods are execute, cancel, describe and initialize"),
            )),
        })
    }

    fn initialize(&mut self, Initialize { tools }: Initialize) -> Result<serde_json::Value> {
        self.standing_tools = tools.map(own_tools).transpose()?.unwrap_or_default();
        self.allowlists.clear();
        self.allowlist(None, None)?;
        let (engine, version) = (&self.engine, env!("CARGO_PKG_VERSION"));
        Ok(json!({"version": version, "isolation": engine.policy.tier.name(), "python": engine.interpreter().version}))
    }

    fn allowlist(&mut self, tools: Option<&RawValue>, allow: Option<Vec<String>>) -> Result<Arc<Allowlist>> {
        let key = (tools.map(|tools| tools.get().into()), allow);
        if let Some(known) = self.allowlists.get(&key) {
            return Ok(known.clone());
        }
        let own = tools.map(own_tools).transpose()?;
        let allowlist =
            Arc::new(self.engine.toolbox.allowlist(own.as_ref().unwrap_or(&self.standing_tools), key.1.as_deref())?);
        if self.allowlists.len() == MAX_REMEMBERED_ALLOWLISTS {
            self.allowlists.clear();
        }
        self.allowlists.insert(key, allowlist.clone());
        Ok(allowlist)
    }

    fn execute(&mut self, id: Box<RawValue>, params: Execute) -> Result<()> {
        let Execute { code, stdin, timeout, workspace, tools, allow } = params;
        let script = Script {
            source: source_of_text(code),
            stdin: stdin.unwrap_or_default().into(),
            wants_value: true,
            ..Script::default()
        };
        let caller = Arc::new(Caller { peer: self.peer.clone(), request: id });
        let request = Request {
            caller: Some(caller.clone()),
            timeout_seconds: timeout,
            workspace,
            ..Request::new(script, self.allowlist(tools, allow)?)
        };
        let mut running = self.peer.running.lock();
        if running.len() >= MAX_QUEUED_REQUESTS {
            return Err(Error::unavailable(format_args!("{MAX_QUEUED_REQUESTS} requests are waiting already")));
        } else if running.contains_key(caller.request.get()) {
            return Err(Error::invalid("a request with this id is still running"));
        }
        running.insert(caller.request.get().into(), request.cancel.clone());
        let engine = self.engine.clone();
        self.runs.spawn(async move {
            let Caller { peer, request: id } = &*caller;
            let outcome = engine.execute(request).await;
            peer.running.lock().remove(id.get());
            peer.send(outcome.map_or_else(
                |error| message::failure(id, message::code_of(&error), &error),
                |result| message::success(id, &result),
            ));
        });
        Ok(())
    }
}

fn parse<'a, T: Deserialize<'a>>(params: &'a str) -> Result<T> {
    serde_json::from_str(params).blame("params")
}

fn own_tools(tools: &RawValue) -> Result<Vec<Arc<Tool>>> {
    serde_json::from_str::<Vec<ToolSpec>>(tools.get()).blame("tools")?.into_iter().map(Tool::of_caller).collect()
}

impl Peer {
    fn send(&self, line: Vec<u8>) {
        // If nobody reads any more, the connection is already being wound up.
        let _ = self.outgoing.send(line);
    }

    /// With several runs the cores have better things to do.
    fn expect_more(&self) {
        if self.running.lock().len() == 1 {
            self.vigil.keep();
        }
    }

    fn take_call(&self, id: u64) -> Option<oneshot::Sender<Outcome>> {
        self.calls.lock().as_mut()?.waiting.remove(&id)
    }
}

/// The client, as the provider of one run's calls.
struct Caller {
    peer: Arc<Peer>,
    request: Box<RawValue>,
}

/// Forgets a call when its run stops waiting for it.
struct Awaited<'a>(&'a Peer, u64);

impl Drop for Awaited<'_> {
    fn drop(&mut self) {
        self.0.take_call(self.1);
    }
}

impl Provider for Caller {
    fn call<'a>(&'a self, tool: &'a Tool, arguments: &'a RawValue) -> BoxFuture<'a, Outcome> {
        Box::pin(async move {
            let (sender, answer) = oneshot::channel();
            let register = |Calls { last_id, waiting }: &mut Calls| {
                *last_id += 1;
                waiting.insert(*last_id, sender);
                Awaited(&self.peer, *last_id)
            };
            let awaited = self.peer.calls.lock().as_mut().map(register).ok_or(HUNG_UP)?;
            self.peer.send(message::tool_call(
                awaited.1,
                ToolCall { name: &tool.spec.name, request: &self.request, arguments },
            ));
            self.peer.expect_more();
            answer.await.map_err(|_| HUNG_UP)?
        })
    }
}
