//! What a tool call is answered with, whether a script makes it or the caller.

use std::path::Path;
use std::sync::Arc;

use super::{Engine, Request};
use crate::broker::{Broker, Decisions};
use crate::network::Gate;
use crate::runtime::Cell;
use crate::sandbox::Limits;
use crate::terminal::{Archive, Asker, Manner, Terminal};
use crate::tools::Router;
use crate::tools::files::Workspace;

/// What outlasts one request in a session.
pub(super) struct Setting<'a> {
    pub cell: &'a dyn Cell,
    pub terminal: Option<Arc<Terminal>>,
    pub decisions: Arc<Decisions>,
}

impl Engine {
    /// For a new cell. `workspace` is `None` if it is a throw-away one.
    pub(super) fn setting<'a>(
        &self,
        cell: &'a dyn Cell,
        memory_mb: u64,
        user: Arc<str>,
        workspace: Option<&Path>,
    ) -> Setting<'a> {
        let terminal = self.policy.profile.terminal.is_granted.then(|| {
            let workspace = workspace.map(|path| path.to_string_lossy().into_owned());
            let archive = self.archive.clone().map(|folder| Archive { folder, user, workspace });
            let environment = cell.environment(self.policy.clone(), memory_mb);
            Terminal::new(environment, self.policy.clone(), cell.premises().workspace.path(), archive)
        });
        Setting { cell, terminal, decisions: Arc::default() }
    }

    /// One request's broker, and its file tools' way to the workspace.
    pub(super) fn broker(
        &self,
        request: &mut Request,
        limits: Limits,
        setting: Setting,
        manner: Manner,
    ) -> (Broker, Arc<Workspace>) {
        let Setting { cell, terminal, decisions } = setting;
        let gate = Gate { policy: self.policy.clone(), audit: self.audit.clone(), trace_id: request.trace_id.clone() };
        cell.premises().proxy.iter().for_each(|proxy| proxy.attach(gate.clone()));
        let (workspace, asker) =
            (Arc::new(cell.workspace_for_run()), Asker { interrupt: request.cancel.clone(), manner });
        let router =
            Arc::new(Router { workspace: workspace.clone(), terminal, gate, caller: request.caller.take(), asker });
        let broker =
            Broker::new(request.allowlist.clone(), router, limits, self.audit.clone(), request.trace_id.clone());
        (broker.bound_by(decisions).reporting_to(request.events.clone()), workspace)
    }
}
