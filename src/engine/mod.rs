//! From a request to a result. Every door comes here.

pub mod capture;
mod describe;
mod leftovers;
pub mod report;
mod result;
mod run;
mod verdict;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;

pub use self::capture::Streams;
pub use self::result::{Artifact, FailureKind, RunResult, Status, Truncated};
use crate::broker::{Allowlist, AuditLog, Provider};
use crate::error::Context;
use crate::rpc::Transport;
pub use crate::runtime::source::source_of_text;
use crate::runtime::{Interpreter, Runtime, Settings};
pub use crate::runtime::{Mode, Script};
use crate::sandbox::{Limits, Machine, Policy, Profile, Tier};
use crate::tools::Toolbox;
use crate::{Error, ErrorKind, Result};

/// Later requests wait their turn, and their time limit starts only then.
const MAX_RUNS_AT_ONCE: usize = 256;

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
    /// The built-in tools to grant.
    pub tools: Vec<String>,
    /// `None` gives each run a throw-away one.
    pub workspace: Option<PathBuf>,
    pub audit_log: Option<PathBuf>,
    pub runtime: Settings,
}

pub struct Request {
    pub script: Script,
    pub allowlist: Arc<Allowlist>,
    /// Who answers the caller's own tools.
    pub caller: Option<Arc<dyn Provider>>,
    /// At most the profile's.
    pub timeout_seconds: Option<f64>,
    /// In place of the engine's. Only a door whose callers may name host paths sets it.
    pub workspace: Option<PathBuf>,
    /// Where output goes as it comes, in place of the result.
    pub streams: Option<Streams>,
    pub trace_id: String,
    pub cancel: CancellationToken,
}

impl Request {
    pub fn new(script: Script, allowlist: Arc<Allowlist>) -> Self {
        let (trace_id, cancel) = (format!("{:032x}", fastrand::u128(1..)), CancellationToken::new());
        Request {
            script,
            allowlist,
            caller: None,
            timeout_seconds: None,
            workspace: None,
            streams: None,
            trace_id,
            cancel,
        }
    }
}

pub struct Engine {
    pub toolbox: Toolbox,
    pub policy: Arc<Policy>,
    runtime: Arc<Runtime>,
    transport: Transport,
    workspace: Option<PathBuf>,
    audit: Arc<AuditLog>,
    turns: Semaphore,
}

impl Engine {
    /// Returns once a confined cell is waiting. It must be called on a thread that outlives the engine.
    pub async fn start(config: Config) -> Result<Engine> {
        let Config { mut profile, isolation, tools, workspace, audit_log, runtime: settings } = config;
        profile.check()?;
        let toolbox = Toolbox::new(&tools, &profile)?;
        let workspace = workspace.as_deref().map(real_workspace).transpose()?;
        let audit = Arc::new(audit_log.as_deref().map(AuditLog::appending_to).transpose()?.unwrap_or_default());
        // Before the interpreter is probed, since a cgroup can be handed down only while it holds no other process.
        let machine = Machine::detect()?;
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
                    let (policy, turns) = (runtime.policy(), Semaphore::new(MAX_RUNS_AT_ONCE));
                    return Ok(Engine {
                        toolbox,
                        policy,
                        runtime,
                        transport: settings.transport,
                        workspace,
                        audit,
                        turns,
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

    /// Runs a script in a new cell. An error means that the script did not start.
    pub async fn execute(&self, request: Request) -> Result<RunResult> {
        let timeout = self.timeout(request.timeout_seconds)?;
        let limits = self.limits();
        if request.script.source.len()
            > limits.message_bytes().min((limits.file_mb.min(limits.scratch_mb) << 20) as usize)
        {
            return Err(Error::invalid(
                "the script is larger than the profile's message_mb, file_mb or scratch_mb allows",
            ));
        }
        let own_workspace = request.workspace.as_deref().map(real_workspace).transpose()?;
        let workspace = own_workspace.as_deref().or(self.workspace.as_deref());
        let take = async {
            Result::Ok((
                self.turns.acquire().await,
                self.runtime.take(workspace, &request.script, &request.allowlist.stub).await?,
            ))
        };
        let Some(taken) = request.cancel.run_until_cancelled(take).await else {
            return Ok(run::cancelled_before_start(self, request));
        };
        let (_turn, cell) = taken?;
        run::run(self, cell, request, timeout, workspace.is_none()).await
    }

    /// Waits until the cells that are not running a script are gone.
    pub async fn shut_down(&self) {
        self.runtime.shut_down().await;
    }

    fn timeout(&self, asked: Option<f64>) -> Result<Duration> {
        let ceiling = self.limits().timeout_seconds;
        match asked {
            Some(seconds) if seconds > ceiling => Err(Error::invalid(format_args!(
                "a timeout of {seconds} s is above this sandbox's {ceiling} s; raise that with --timeout, or `timeout` on the Sandbox"
            ))),
            _ => Limits::timeout(asked.unwrap_or(ceiling)),
        }
    }
}

fn real_workspace(path: &Path) -> Result<PathBuf> {
    path.canonicalize().blame(format_args!("workspace {}", path.display()))
}
