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
mod supervise;
mod tidy;
mod verdict;
mod vigil;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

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
use self::tidy::Tidier;
pub use self::verdict::signal_name;
use self::vigil::Vigil;
use crate::broker::AuditLog;
use crate::error::Context;
use crate::rpc::Transport;
pub use crate::runtime::source::source_of_text;
use crate::runtime::{Interpreter, Offer, Runtime, Settings};
pub use crate::runtime::{Mode, Script};
use crate::sandbox::{Limits, Machine, Policy, Profile, Tier};
use crate::terminal::{self, Archive, rules};
use crate::tools::{Toolbox, mcp};
use crate::{Error, ErrorKind, Result};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, clap::ValueEnum)]
pub enum Isolation {
    /// The strongest tier that this machine has, and never `none`
    #[default]
    Auto,
    /// Namespaces, Landlock and seccomp
    Namespaces,
    /// Landlock and seccomp
    Landlock,
    /// No confinement: the script can do whatever you can
    None,
}

pub struct Config {
    pub profile: Profile,
    pub isolation: Isolation,
    /// The tools to grant. With none named, all of the MCP servers' are.
    pub tools: Vec<String>,
    pub mcp_config: Option<PathBuf>,
    /// `None` gives each run a throw-away one.
    pub workspace: Option<PathBuf>,
    pub audit_log: Option<PathBuf>,
    pub runtime: Settings,
    pub capacity: Capacity,
}

/// How much the engine takes on at once.
#[derive(Clone, Copy)]
pub struct Capacity {
    pub runs: usize,
    /// For each user.
    pub queue: usize,
    pub sessions: usize,
    pub session_idle: Duration,
}

impl Capacity {
    pub const USUAL: Capacity =
        Capacity { runs: 256, queue: 10_000, sessions: 1024, session_idle: Duration::from_secs(3600) };
    pub const ONE_RUN: Capacity = Capacity { runs: 1, queue: 0, sessions: 0, session_idle: Duration::ZERO };
}

pub struct Engine {
    pub toolbox: Toolbox,
    pub policy: Arc<Policy>,
    pub queue: Arc<Queue>,
    pub sessions: Sessions,
    pub vigil: Vigil,
    runtime: Arc<Runtime>,
    transport: Transport,
    workspace: Option<PathBuf>,
    audit: Arc<AuditLog>,
    /// Where background processes are checkpointed.
    archive: Option<Arc<Path>>,
    metrics: Metrics,
    tidier: Tidier,
}

impl Engine {
    /// Returns once a confined cell is waiting. It must be called on a thread that outlives the engine.
    pub async fn start(config: Config) -> Result<Engine> {
        let Config { mut profile, isolation, tools, mcp_config, workspace, audit_log, runtime: settings, capacity } =
            config;
        profile.check()?;
        rules::check_approved(&profile.terminal.approved)?;
        let workspace = workspace.as_deref().map(real_workspace).transpose()?;
        let audit = Arc::new(audit_log.as_deref().map(AuditLog::appending_to).transpose()?.unwrap_or_default());
        // Before the interpreter is probed, since a cgroup can be handed down only while it holds no other process.
        let machine = Machine::detect()?;
        let mut addresses = mcp_config.as_deref().map(mcp::config::load).transpose()?.unwrap_or_default();
        profile.files.hide.extend(mcp_config);
        mcp::guard(&mut addresses, &mut profile.files, workspace.as_deref())?;
        let toolbox =
            Toolbox::new(&tools, &profile, mcp::Servers::start(addresses, profile.limits.message_bytes()).await?)?;
        profile.terminal.is_granted = terminal::TOOLS.iter().any(|name| toolbox.grants(name));
        let archive = settings.state_dir.as_ref().map(|state| state.join(Archive::FOLDER));
        profile.files.hide.extend(archive.clone());
        let archive =
            archive.filter(|folder| profile.terminal.is_granted && Archive::prepare(folder).is_ok()).map(Arc::from);
        let interpreter = Arc::new(Interpreter::find(settings.python.as_deref(), settings.state_dir.as_deref()).await?);
        profile
            .files
            .protect
            .extend(settings.state_dir.clone().into_iter().chain(audit_log).chain(std::env::current_exe()));

        let tiers: &[Tier] = match isolation {
            Isolation::Auto => &[Tier::Namespaces, Tier::Landlock],
            Isolation::Namespaces => &[Tier::Namespaces],
            Isolation::Landlock => &[Tier::Landlock],
            Isolation::None => &[Tier::None],
        };
        let (settings, mut reasons) = (Arc::new(settings), String::new());
        for &tier in tiers {
            let start = async {
                let policy = Policy::new(tier, profile.clone(), machine.clone())?;
                Runtime::start(settings.clone(), policy, interpreter.clone(), workspace.as_deref()).await
            };
            match start.await {
                Ok(runtime) => {
                    let runtime = Arc::new(runtime);
                    // Asking takes longer than a one-off run can spare.
                    let cores = (capacity.runs > 1).then(std::thread::available_parallelism);
                    let cores = cores.and_then(|cores| cores.ok()).map_or(1, Into::into);
                    return Ok(Engine {
                        toolbox,
                        policy: runtime.policy(),
                        queue: Queue::new(cores, capacity.runs, capacity.queue),
                        sessions: Sessions::new(capacity.sessions, capacity.session_idle),
                        runtime,
                        transport: settings.transport,
                        workspace,
                        audit,
                        archive,
                        metrics: Metrics::new(),
                        tidier: Tidier::default(),
                        vigil: Vigil::new(cores),
                    });
                }
                Err(error) if error.kind == ErrorKind::Unavailable => {
                    reasons += &format!("\n  {}: {error}", tier.name())
                }
                Err(error) => return Err(error),
            }
        }
        Err(Error::unavailable(format_args!(
            "scripts cannot be confined as asked (`toolcell doctor` says how to mend that){reasons}"
        )))
    }

    pub fn limits(&self) -> &Limits {
        &self.policy.profile.limits
    }

    pub fn interpreter(&self) -> Arc<Interpreter> {
        self.runtime.interpreter()
    }

    /// As `Policy::check_hidden`.
    pub fn check_hidden(&self, path: &Path) -> Result<()> {
        self.policy.check_hidden(&self.policy.snapshot(&self.interpreter().folders, self.workspace.as_deref())?, path)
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
        let (offer, user) = (Offer::Script(&request.script, &request.allowlist.stub), ticket.user());
        let take =
            async { Result::Ok((self.turn(ticket).await, self.runtime.take(workspace.as_deref(), offer).await?)) };
        let Some(taken) = request.cancel.run_until_cancelled(take).await else {
            return Ok(run::cancelled_before_start(self, request.trace_id));
        };
        let (turn, cell) = taken?;
        let setting = self.setting(&cell.enclosure, limits.memory_mb, user, workspace.as_deref());
        Run::new(self, (request, limits, turn), setting).once(cell, workspace.is_none()).await
    }

    async fn turn(&self, ticket: Ticket) -> Turn {
        let asked = Instant::now();
        let turn = ticket.turn().await;
        self.metrics.waited(asked.elapsed());
        self.tidier.count_run();
        turn
    }

    /// A real path, or `None` for a throw-away folder.
    fn workspace_for(&self, folder: &Folder) -> Result<Option<PathBuf>> {
        match folder {
            Folder::Usual => Ok(self.workspace.clone()),
            Folder::New => Ok(None),
            Folder::At(path) => real_workspace(path).map(Some),
        }
    }

    /// Closes the sessions, and waits until the cells that are not running a script are gone.
    pub async fn shut_down(&self) {
        self.sessions.close_all(None).await;
        tokio::join!(self.runtime.shut_down(), self.toolbox.servers.close());
    }
}

fn real_workspace(path: &Path) -> Result<PathBuf> {
    path.canonicalize().blame(format_args!("workspace {}", path.display()))
}
