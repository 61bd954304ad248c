//! From a request to a result. Every door comes here.

mod describe;
mod direct;
mod for_model;
mod leftovers;
mod metrics;
mod notices;
mod output;
mod queue;
pub mod report;
mod request;
mod result;
mod run;
mod session;
mod session_run;
mod sessions;
mod setting;
mod start;
mod supervise;
mod tidy;
mod verdict;
mod vigil;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Instant;

pub use self::direct::{Call, Called};
use self::metrics::Metrics;
pub use self::output::Streams;
use self::queue::Turn;
pub use self::queue::{Party, Queue, Refusal, Ticket};
pub use self::request::{Folder, Request, Stopwatch, new_trace_id};
pub use self::result::{Artifact, FailureKind, RunResult, Status, Truncated, Variables};
use self::run::Run;
pub use self::session::{Session, SessionOptions};
pub use self::sessions::{Owner, Sessions};
pub use self::start::{Capacity, Config};
use self::tidy::Tidier;
pub use self::verdict::signal_name;
use self::vigil::Vigil;
use crate::Result;
use crate::broker::AuditLog;
pub use crate::runtime::source::source_of_text;
use crate::runtime::{Facts, Runtime};
pub use crate::runtime::{Isolation, Mode, RuntimeKind, Script};
use crate::sandbox::{Limits, Policy, Snapshot};
use crate::tools::Toolbox;

pub struct Engine {
    pub toolbox: Toolbox,
    pub policy: Arc<Policy>,
    pub queue: Arc<Queue>,
    pub sessions: Sessions,
    pub vigil: Vigil,
    runtime: Arc<dyn Runtime>,
    /// As they were at the start.
    facts: Facts,
    workspace: Option<PathBuf>,
    audit: Arc<AuditLog>,
    /// Where background processes are checkpointed.
    archive: Option<Arc<Path>>,
    metrics: Metrics,
    tidier: Tidier,
}

impl Engine {
    pub fn limits(&self) -> &Limits {
        &self.policy.profile.limits
    }

    pub fn facts(&self) -> Facts {
        self.runtime.facts()
    }

    /// As `Policy::check_hidden`.
    pub fn check_hidden(&self, path: &Path) -> Result<()> {
        self.snapshot()?.map_or(Ok(()), |snapshot| self.policy.check_hidden(&snapshot, path))
    }

    /// As `Runtime::snapshot`, for the usual workspace.
    pub fn snapshot(&self) -> Result<Option<Snapshot>> {
        self.runtime.snapshot(self.workspace.as_deref())
    }

    /// Runs a script in a new cell. An error means that the script did not start.
    pub async fn execute(&self, ticket: Ticket, request: Request) -> Result<RunResult> {
        let trace_id = request.trace_id.clone();
        let outcome = self.queue_and_run(ticket, request).await;
        self.metrics.ran(&trace_id, &outcome);
        outcome
    }

    /// For an engine that has only one caller.
    pub async fn execute_alone(&self, request: Request) -> Result<RunResult> {
        self.execute(self.queue.join(Party::default(), Refusal::Never)?, request).await
    }

    async fn queue_and_run(&self, ticket: Ticket, request: Request) -> Result<RunResult> {
        let (limits, workspace) = (request.limits(self.limits())?, self.workspace_for(&request.folder)?);
        let (user, runtime) = (ticket.user(), self.runtime.clone());
        let take = async {
            let turn = self.turn(ticket).await;
            Result::Ok((turn, runtime.offer(workspace.as_deref(), &request.script, &request.allowlist.stub).await?))
        };
        let Some(taken) = request.cancel.run_until_cancelled(take).await else {
            return Ok(run::cancelled_before_start(self, request.trace_id));
        };
        let (turn, cell) = taken?;
        let setting = self.setting(cell.cell(), limits.memory_mb, user, workspace.as_deref());
        Run::new(self, (request, limits, turn), setting).once(cell, workspace.is_none()).await
    }

    async fn turn(&self, ticket: Ticket) -> Turn {
        let asked = Instant::now();
        let turn = ticket.turn().await;
        self.metrics.waited(asked.elapsed());
        self.tidier.count_run();
        turn
    }

    /// `None` for a throw-away folder.
    fn workspace_for(&self, folder: &Folder) -> Result<Option<PathBuf>> {
        match folder {
            Folder::Usual => Ok(self.workspace.clone()),
            Folder::New => Ok(None),
            Folder::At(path) => self.runtime.find_workspace(path).map(Some),
        }
    }

    /// Closes the sessions, and waits until the cells that are not running a script are gone.
    pub async fn shut_down(&self) {
        self.sessions.close_all(None).await;
        tokio::join!(self.runtime.shut_down(), self.toolbox.servers.close());
    }
}
