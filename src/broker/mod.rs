//! The one gate that every tool call passes: size, allowlist, budget, schema, approval, call, audit.

mod allowlist;
mod approval;
mod arguments;
mod audit;

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};

use serde_json::value::RawValue;
use tokio_util::sync::CancellationToken;

pub use self::allowlist::{Allowlist, Narrowing, Source, Tool, is_schema, not_granted};
use self::approval::Approved;
pub use self::approval::{Approval, Concern};
pub use self::audit::AuditLog;
use self::audit::Record;
use crate::rpc::Handler;
use crate::rpc::codec::{self, CallError, Reason};
use crate::rpc::lines::Frame;
use crate::sandbox::Limits;
pub use crate::util::BoxFuture;
use crate::util::shorten;
use crate::{Event, Events};

/// Checking arguments larger than this would hold up other runs, so it moves to another thread.
const INLINE_CHECK_BYTES: usize = 256 << 10;

/// A tool's result as JSON, or why it failed.
pub type Outcome = Result<Box<RawValue>, String>;

/// What answers a call that the broker has let through.
pub trait Provider: Send + Sync {
    /// Dropping the future abandons the call.
    fn call<'a>(&'a self, tool: &'a Tool, arguments: &'a RawValue) -> BoxFuture<'a, Outcome>;

    /// What needs approval in a built-in tool's arguments, or why no approval would do.
    fn screen<'a>(&'a self, _tool: &'a Tool, _arguments: &'a RawValue) -> BoxFuture<'a, Result<Vec<Concern>, String>> {
        Box::pin(std::future::ready(Ok(Vec::new())))
    }

    /// With nobody to ask, no.
    fn approve<'a>(&'a self, _tool: &'a Tool, _arguments: &'a RawValue, _: &'a [Concern]) -> BoxFuture<'a, Approval> {
        Box::pin(std::future::ready(Approval::No))
    }
}

/// What the caller has decided for all of a session's runs.
#[derive(Default)]
pub struct Decisions {
    pub narrowing: Narrowing,
    approved: Approved,
}

/// One run's gate.
pub struct Broker {
    allowlist: Arc<Allowlist>,
    provider: Arc<dyn Provider>,
    limits: Limits,
    audit: Arc<AuditLog>,
    trace_id: String,
    decisions: Arc<Decisions>,
    events: Option<Events>,
    heard: AtomicU64,
    made: AtomicU64,
    failed: AtomicU64,
    is_closed: AtomicBool,
    abandoned: CancellationToken,
}

impl Broker {
    pub fn new(
        allowlist: Arc<Allowlist>,
        provider: Arc<dyn Provider>,
        limits: Limits,
        audit: Arc<AuditLog>,
        trace_id: String,
    ) -> Self {
        Broker {
            allowlist,
            provider,
            limits,
            audit,
            trace_id,
            decisions: Arc::default(),
            events: None,
            heard: 0.into(),
            made: 0.into(),
            failed: 0.into(),
            is_closed: false.into(),
            abandoned: CancellationToken::new(),
        }
    }

    pub fn bound_by(self, decisions: Arc<Decisions>) -> Self {
        Broker { decisions, ..self }
    }

    pub fn reporting_to(self, events: Option<Events>) -> Self {
        Broker { events, ..self }
    }

    /// Also gives up on the calls in flight.
    pub fn abandon(&self) {
        self.close();
        self.abandoned.cancel();
    }

    /// Refuses every later call.
    pub fn close(&self) {
        self.is_closed.store(true, Relaxed);
    }

    /// The calls that reached a provider.
    pub fn calls_made(&self) -> u64 {
        self.made.load(Relaxed)
    }

    /// Those of them that failed.
    pub fn calls_failed(&self) -> u64 {
        self.failed.load(Relaxed)
    }

    async fn pass(&self, message: &Frame, number: u64, record: &mut Record<'_>) -> Result<Box<RawValue>, CallError> {
        let Frame::Line(line) = message else { return Err(denied(Reason::Size, self.over_size_limit("the call"))) };
        let call = codec::decode(line).map_err(|error| {
            denied(Reason::Malformed, format!("not a tool call: {}", shorten(&error.to_string(), 200)))
        })?;
        let name = shorten(&call.tool, 256);
        record.identify(call.id, name.clone(), call.arguments.get().len());
        self.tell(|| Event::ToolCall { call: number, name: name.clone() }).await;

        let allowed = || {
            self.allowlist.get(&call.tool).filter(|_| self.decisions.narrowing.admits(&call.tool)).ok_or_else(|| {
                let names = self.allowlist.summary(&self.decisions.narrowing);
                denied(Reason::NotAllowed, format!("{name:?} is not a tool that this run may call. Allowed: {names}"))
            })
        };
        let tool = allowed()?;
        let budget = self.limits.tool_calls;
        let over_budget = || denied(Reason::Budget, format!("this run has made all of its {budget} tool calls"));
        if self.calls_made() >= budget {
            return Err(over_budget());
        }
        let checked = match call.arguments.get().len() <= INLINE_CHECK_BYTES {
            true => tool.check(call.arguments.get().as_bytes()),
            false => {
                let (tool, arguments) = (tool.clone(), line.slice_ref(call.arguments.get().as_bytes()));
                tokio::task::spawn_blocking(move || tool.check(&arguments))
                    .await
                    .unwrap_or_else(|error| Err(error.to_string()))
            }
        };
        checked.map_err(|problem| denied(Reason::Arguments, format!("{name}: {problem}")))?;
        self.check_open()?;
        self.seek_approval(tool, call.arguments).await?;
        // Either may have changed while the call waited.
        self.check_open().and_then(|()| allowed())?;
        // Spent only now, so a refused call costs nothing and concurrent ones cannot overdraw.
        self.made
            .fetch_update(Relaxed, Relaxed, |made| (made < budget).then_some(made + 1))
            .map_err(|_| over_budget())?;

        let (reason, message) = match self.provider.call(tool, call.arguments).await {
            Ok(result) if result.get().len() <= self.limits.message_bytes() => return Ok(result),
            Ok(_) => (Reason::Size, self.over_size_limit(&format!("the result of {name}"))),
            Err(message) => (Reason::Failed, shorten(&message, 1 << 16)),
        };
        self.failed.fetch_add(1, Relaxed);
        Err(CallError { denied: false, reason, message })
    }

    async fn seek_approval(&self, tool: &Tool, arguments: &RawValue) -> Result<(), CallError> {
        let name = &tool.spec.name;
        let mut concerns = match tool.source {
            Source::BuiltIn => {
                self.provider.screen(tool, arguments).await.map_err(|why| denied(Reason::Blocked, why))?
            }
            _ => Vec::new(),
        };
        concerns.retain(|concern| !self.decisions.approved.has(concern));
        let reasons: String = concerns.iter().map(|Concern { rule, reason }| format!("\n{rule}: {reason}")).collect();
        let of_tool = self.allowlist.needs_approval(tool).then(|| Concern::for_tool(name));
        concerns.extend(of_tool.filter(|concern| !self.decisions.approved.has(concern)));
        if concerns.is_empty() {
            return Ok(());
        }
        match self.provider.approve(tool, arguments, &concerns).await {
            Approval::Once => {}
            Approval::Session => self.decisions.approved.add(concerns),
            Approval::No => {
                let way = if reasons.is_empty() {
                    ""
                } else {
                    "\nterminal.approved in the profile names the rules that need none"
                };
                let problem = format!("{name} needs approval, and this call was not given it{reasons}{way}");
                return Err(denied(Reason::NotApproved, problem));
            }
        }
        Ok(())
    }

    /// A call that comes from the caller, and not from a script.
    pub async fn call(&self, tool: &str, arguments: &RawValue) -> Result<Box<RawValue>, CallError> {
        let line = codec::to_line(&codec::Call { id: 1, tool: tool.into(), arguments }, arguments.get().len());
        let message = if line.len() > self.limits.message_bytes() { Frame::TooLong } else { Frame::Line }(line.into());
        self.hear(&message).await.1
    }

    /// Also returns the call's id.
    async fn hear(&self, message: &Frame) -> (Option<u64>, Result<Box<RawValue>, CallError>) {
        let mut record = self.audit.begin(&self.trace_id);
        let number = self.heard.fetch_add(1, Relaxed) + 1;
        let was_abandoned = self.abandoned.is_cancelled();
        let outcome = self.abandoned.run_until_cancelled(self.pass(message, number, &mut record)).await;
        let id = record.call_id().or_else(|| codec::id_in(message.bytes()));
        let Some(outcome) = outcome.or_else(|| was_abandoned.then(|| Err(ended()))) else {
            return (id, Err(CallError { denied: false, ..ended() }));
        };
        record.end(outcome.as_deref());
        self.tell(|| record.as_event(number)).await;
        (id, outcome)
    }

    fn check_open(&self) -> Result<(), CallError> {
        if self.is_closed.load(Relaxed) || self.audit.is_broken() { Err(ended()) } else { Ok(()) }
    }

    async fn tell(&self, event: impl FnOnce() -> Event) {
        if let Some(events) = self.events.as_ref().filter(|_| !self.is_closed.load(Relaxed)) {
            self.abandoned.run_until_cancelled(events.send(event())).await;
        }
    }

    fn over_size_limit(&self, what: &str) -> String {
        format!(
            "{what} is larger than the {} MiB limit on a message (message_mb in the profile)",
            self.limits.message_mb
        )
    }
}

fn denied(reason: Reason, message: String) -> CallError {
    CallError { denied: true, reason, message }
}

fn ended() -> CallError {
    denied(Reason::Ended, "the run has ended, or its audit log cannot be written".into())
}

impl Handler for Broker {
    fn answer(&self, message: Frame) -> BoxFuture<'_, Vec<u8>> {
        Box::pin(async move {
            let (id, outcome) = self.hear(&message).await;
            codec::encode(id, outcome.as_deref())
        })
    }
}
