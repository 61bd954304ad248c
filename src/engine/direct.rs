//! A tool call that the caller makes itself, with no script around it.

use std::sync::Arc;
use std::time::Duration;

use serde::Serialize;
use serde_json::value::RawValue;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use utoipa::ToSchema;

use super::queue::{Ticket, Turn};
use super::setting::Setting;
use super::{Engine, Request, Session, leftovers};
use crate::rpc::codec::CallError;
use crate::terminal::{self, Manner};
use crate::{Error, ErrorKind, Result};

/// For a command that is interrupted to tell what it has written.
const GRACE: Duration = Duration::from_secs(2);

pub struct Call {
    pub name: String,
    pub arguments: Box<RawValue>,
}

#[derive(Serialize, ToSchema)]
pub struct Called {
    /// The tool's.
    #[schema(value_type = Value)]
    pub result: Box<RawValue>,
    /// The files that it left in a throw-away workspace, outside a session.
    pub discarded: Vec<String>,
    pub trace_id: String,
}

impl Engine {
    /// In a new cell. The request's script is not used. The future must be run to its end.
    pub async fn call(&self, ticket: Ticket, request: Request, call: Call) -> Result<Called> {
        let (workspace, user) = (self.workspace_for(&request.folder)?, ticket.user());
        let _turn = self.turn_unless_cancelled(ticket, &request.cancel).await?;
        let (cell, member) = self.runtime.clone().open(workspace.as_deref()).await?;
        let setting = self.setting(&*cell, self.limits().memory_mb, user, workspace.as_deref());
        let terminal = setting.terminal.clone();
        let called = self.answer((request, call), setting, Manner::Alone).await;
        if let Some(terminal) = terminal {
            terminal.close().await;
        }
        member.end(true).await;
        let discarded =
            if workspace.is_none() { leftovers::discarded(&cell.premises().workspace.disk).await } else { Vec::new() };
        called.map(|called| Called { discarded, ..called })
    }

    async fn turn_unless_cancelled(&self, ticket: Ticket, cancel: &CancellationToken) -> Result<Turn> {
        let turn = cancel.run_until_cancelled(self.turn(ticket)).await;
        let mut turn = turn.ok_or_else(|| Error::new(ErrorKind::Denied, "the call was cancelled before it began"))?;
        turn.make_way();
        Ok(turn)
    }

    async fn answer(
        &self,
        (mut request, call): (Request, Call),
        setting: Setting<'_>,
        manner: Manner,
    ) -> Result<Called> {
        let limits = request.limits(self.limits())?;
        let (broker, workspace) = self.broker(&mut request, limits, setting, manner);
        // The terminal keeps its own time, from when a command is approved.
        let patience = if terminal::TOOLS.contains(&&*call.name) { Duration::MAX } else { limits.time() };
        let give_up = async {
            let was_cancelled = timeout(patience, request.cancel.cancelled()).await.is_ok();
            request.cancel.cancel();
            sleep(GRACE).await;
            if was_cancelled {
                "it was cancelled".into()
            } else {
                format!("it took more than {} s", limits.timeout_seconds)
            }
        };
        let outcome = tokio::select! {
            biased;
            outcome = broker.call(&call.name, &call.arguments) => outcome.map_err(refusal),
            why = give_up => Err(Error::new(ErrorKind::ToolFailed, why)),
        };
        workspace.close();
        self.metrics.called(broker.calls_made(), broker.calls_failed());
        outcome.map(|result| Called { result, discarded: Vec::new(), trace_id: request.trace_id })
    }
}

impl Session {
    /// It does not wait for the session's runs. The future must be run to its end.
    pub async fn call(self: &Arc<Self>, ticket: Ticket, request: Request, call: Call) -> Result<Called> {
        let _in_use = self.in_use()?;
        let cancel = request.cancel.clone();
        let call = async {
            // It starts nothing, and a `kill` must not wait behind the runs that it would end.
            if call.name == "process" {
                return self.engine.answer((request, call), self.setting(), Manner::Direct).await;
            }
            let _turn = self.engine.turn_unless_cancelled(ticket, &request.cancel).await?;
            self.family.cell.renew_guards(self.workspace()).await?;
            self.engine.answer((request, call), self.setting(), Manner::Direct).await
        };
        self.cancel_at_its_end(cancel, call).await
    }
}

fn refusal(CallError { denied, message, .. }: CallError) -> Error {
    Error::new(if denied { ErrorKind::Denied } else { ErrorKind::ToolFailed }, message)
}
