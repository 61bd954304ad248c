//! From a configuration to an engine.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::{Engine, Metrics, Queue, Sessions, Tidier, Vigil};
use crate::Result;
use crate::broker::AuditLog;
use crate::environment::backends::{Destination, Wall};
use crate::runtime::{Isolation, Platform, RuntimeKind, Settings, Site};
use crate::sandbox::{Profile, real_workspace};
use crate::terminal::{self, Archive, rules};
use crate::tools::{Toolbox, mcp};

pub struct Config {
    pub profile: Profile,
    pub isolation: Isolation,
    /// `None` is the platform's usual one.
    pub kind: Option<RuntimeKind>,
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
            kind,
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
        let platform = backend.is_none().then(Platform::detect).transpose()?;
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

        let site = Site { profile, kind, isolation, settings: Arc::new(settings), workspace: workspace.as_deref() };
        let runtime = match (backend.zip(idle), platform) {
            (Some((backend, idle)), _) => site.remote(backend, idle).await?,
            (None, platform) => site.local(platform.expect("it is detected where there is no back end")).await?,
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
