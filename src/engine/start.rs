//! From a configuration to an engine: chooses the runtime, and the strongest isolation that it has.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::{Engine, Metrics, Queue, Sessions, Tidier, Vigil};
use crate::broker::AuditLog;
use crate::environment::backends::{Backend, Destination, Wall};
use crate::runtime::native::{Interpreter, Native};
use crate::runtime::remote::{Confinement, Remote};
use crate::runtime::{Runtime, Settings};
use crate::sandbox::{Machine, Policy, Profile, Tier, real_workspace};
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
    /// The environment that --env names, such as a container
    Remote,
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
    /// `None` is this machine.
    pub destination: Option<Destination>,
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

impl Engine {
    /// Returns once a confined cell is waiting. It must be called on a thread that outlives the engine.
    pub async fn start(config: Config) -> Result<Engine> {
        let Config {
            mut profile,
            isolation,
            tools,
            mcp_config,
            workspace,
            audit_log,
            destination,
            runtime: settings,
            capacity,
        } = config;
        profile.check()?;
        rules::check_approved(&profile.terminal.approved)?;
        let (backend, idle) = destination.map(|named| (named.backend(&profile.limits), named.idle)).unzip();
        let backend = backend.transpose()?;
        let sees_host = backend.as_ref().is_none_or(|backend| backend.wall() == Wall::Container);
        let workspace = workspace.map(|path| if sees_host { real_workspace(&path) } else { Ok(path) }).transpose()?;
        let audit = Arc::new(audit_log.as_deref().map(AuditLog::appending_to).transpose()?.unwrap_or_default());
        // Before the interpreter is probed, since a cgroup can be handed down only while it holds no other process.
        let machine = backend.is_none().then(Machine::detect).transpose()?;
        let mut addresses = mcp_config.as_deref().map(mcp::config::load).transpose()?.unwrap_or_default();
        let archive = settings.state_dir.as_ref().map(|state| state.join(Archive::FOLDER));
        if sees_host {
            profile.files.hide.extend(mcp_config);
            mcp::guard(&mut addresses, &mut profile.files, workspace.as_deref())?;
            profile.files.hide.extend(archive.clone());
            let trusted = settings.state_dir.clone().into_iter().chain(audit_log).chain(std::env::current_exe());
            profile.files.protect.extend(trusted);
        }
        let toolbox =
            Toolbox::new(&tools, &profile, mcp::Servers::start(addresses, profile.limits.message_bytes()).await?)?;
        profile.terminal.is_granted = terminal::TOOLS.iter().any(|name| toolbox.grants(name));
        let archive =
            archive.filter(|folder| profile.terminal.is_granted && Archive::prepare(folder).is_ok()).map(Arc::from);

        let site = Site { profile, isolation, settings: Arc::new(settings), workspace: workspace.as_deref() };
        let runtime = match (backend.zip(idle), machine) {
            (Some((backend, idle)), _) => site.remote(backend, idle).await?,
            (None, machine) => site.native(machine.expect("it is detected where there is no back end")).await?,
        };
        // Asking takes longer than a one-off run can spare.
        let cores = (capacity.runs > 1).then(std::thread::available_parallelism);
        let cores = cores.and_then(|cores| cores.ok()).map_or(1, Into::into);
        Ok(Engine {
            toolbox,
            policy: runtime.policy(),
            facts: runtime.facts(),
            queue: Queue::new(cores, capacity.runs, capacity.queue),
            sessions: Sessions::new(capacity.sessions, capacity.session_idle),
            runtime,
            workspace,
            audit,
            archive,
            metrics: Metrics::new(),
            tidier: Tidier::default(),
            vigil: Vigil::new(cores),
        })
    }
}

struct Site<'a> {
    profile: Profile,
    isolation: Isolation,
    settings: Arc<Settings>,
    workspace: Option<&'a Path>,
}

impl Site<'_> {
    async fn native(&self, machine: Machine) -> Result<Arc<dyn Runtime>> {
        let Site { profile, settings, workspace, .. } = self;
        if self.isolation == Isolation::Remote {
            return Err(Error::invalid("--isolation remote needs an --env that is not local"));
        }
        let interpreter = Arc::new(Interpreter::find(settings.python.as_deref(), settings.state_dir.as_deref()).await?);
        let start = |tier| {
            let (policy, interpreter) = (Policy::new(tier, profile.clone(), machine.clone()), interpreter.clone());
            async move { Ok(Arc::new(Native::start(settings.clone(), policy?, interpreter, *workspace).await?) as _) }
        };
        self.strongest("`toolcell doctor` says how to mend that", start).await
    }

    async fn remote(&self, backend: Arc<dyn Backend>, idle: Duration) -> Result<Arc<dyn Runtime>> {
        let start = |confinement| {
            let (profile, settings) = (self.profile.clone(), self.settings.clone());
            let starting = Remote::start(backend.clone(), confinement, profile, settings, self.workspace, idle);
            async move { Ok(starting.await? as Arc<dyn Runtime>) }
        };
        let name = backend.name();
        let started = match (backend.wall(), self.isolation) {
            (Wall::Container | Wall::Cloud, Isolation::Namespaces | Isolation::Landlock) => Err(Error::invalid(
                format_args!("{name} is its own sandbox, and has neither of toolcell's tiers; leave --isolation out"),
            )),
            (Wall::Container | Wall::Cloud, _) => start(Confinement::Place).await,
            (Wall::Unknown, Isolation::Remote) => start(Confinement::Vouched).await,
            (Wall::None, Isolation::Remote) => Err(Error::invalid(format_args!(
                "{name} confines nothing by itself; in place of `--isolation remote`, say auto or none"
            ))),
            (Wall::None | Wall::Unknown, _) => {
                let way = "on the far side; `--isolation none` runs them there unconfined";
                self.strongest(way, |tier| start(Confinement::Tier(tier))).await
            }
        };
        if started.is_err() {
            backend.close().await;
        }
        started
    }

    async fn strongest<F>(&self, way: &str, start: impl Fn(Tier) -> F) -> Result<Arc<dyn Runtime>>
    where
        F: Future<Output = Result<Arc<dyn Runtime>>>,
    {
        let tiers: &[Tier] = match self.isolation {
            Isolation::Auto | Isolation::Remote => &[Tier::Namespaces, Tier::Landlock],
            Isolation::Namespaces => &[Tier::Namespaces],
            Isolation::Landlock => &[Tier::Landlock],
            Isolation::None => &[Tier::None],
        };
        let mut reasons = String::new();
        for &tier in tiers {
            match start(tier).await {
                Err(error) if error.kind == ErrorKind::Unavailable => {
                    reasons += &format!("\n  {}: {error}", tier.name())
                }
                started => return started,
            }
        }
        Err(Error::unavailable(format_args!("scripts cannot be confined as asked ({way}){reasons}")))
    }
}
