//! Chooses the runtime, and the strongest isolation that it has on this platform.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use super::remote::{Confinement, Remote};
use super::{Runtime, Settings, spawned};
use crate::environment::backends::{Backend, Wall};
use crate::sandbox::{Profile, Tier};
use crate::{Error, ErrorKind, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
pub enum RuntimeKind {
    /// This machine's CPython
    Native,
    /// CPython in WebAssembly, which needs nothing of the kernel, and has no native packages or processes
    Wasm,
}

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

/// Where scripts are to run, and under what.
pub struct Site<'a> {
    pub profile: Profile,
    pub kind: Option<RuntimeKind>,
    pub isolation: Isolation,
    pub settings: Arc<Settings>,
    pub workspace: Option<&'a Path>,
}

/// What this machine's native runtime is.
pub enum Platform {
    #[cfg(target_os = "linux")]
    Linux(crate::sandbox::Machine),
    /// With the program that applies a Seatbelt profile.
    Mac(PathBuf),
    Windows,
}

impl Platform {
    /// On Linux it must come before any process is started, since a cgroup can be handed down only while it holds no other.
    pub fn detect() -> Result<Self> {
        cfg_select! {
            target_os = "linux" => {
                // To behave as on macOS, with a stand-in.
                let stand_in = std::env::var_os("TOOLCELL_SEATBELT").map(|program| Ok(Platform::Mac(program.into())));
                stand_in.unwrap_or_else(|| crate::sandbox::Machine::detect().map(Platform::Linux))
            }
            windows => { Ok(Platform::Windows) }
            _ => { Ok(Platform::Mac("/usr/bin/sandbox-exec".into())) }
        }
    }

    /// The names of its native sandboxes, the strongest first, and how each is asked for.
    pub fn tiers(&self) -> &'static [(&'static str, Isolation)] {
        match self {
            #[cfg(target_os = "linux")]
            Platform::Linux(_) => &[("namespaces", Isolation::Namespaces), ("landlock", Isolation::Landlock)],
            Platform::Mac(_) => &[("seatbelt", Isolation::Auto)],
            Platform::Windows => &[],
        }
    }

    /// `None` off Linux.
    pub fn landlock_abi(&self) -> Option<u8> {
        match self {
            #[cfg(target_os = "linux")]
            Platform::Linux(machine) => Some(machine.landlock_abi),
            _ => None,
        }
    }
}

impl Site<'_> {
    pub async fn local(&self, platform: Platform) -> Result<Arc<dyn Runtime>> {
        let spawned = |seatbelt| spawned::start(self.profile.clone(), self.settings.clone(), self.workspace, seatbelt);
        let is_tier = matches!(self.isolation, Isolation::Namespaces | Isolation::Landlock);
        match (platform, self.kind, self.isolation) {
            (.., Isolation::Remote) => Err(Error::invalid("--isolation remote needs an --env that is not local")),
            #[cfg(target_os = "linux")]
            (Platform::Linux(machine), None | Some(RuntimeKind::Native), _) => self.native(machine).await,
            _ if is_tier => Err(Error::invalid("that tier is the native runtime's, on Linux; leave --isolation out")),
            (_, Some(RuntimeKind::Wasm), _) | (Platform::Windows, None, _) => self.wasm().await,
            (.., Isolation::None) => spawned(None).await,
            (Platform::Mac(program), kind, _) => match spawned(Some(program)).await {
                Err(error) if kind.is_none() && error.kind == ErrorKind::Unavailable => {
                    eprintln!("toolcell: using --runtime wasm, since {error}");
                    self.wasm().await.map_err(|other| Error { message: format!("{error}, and {other}"), ..other })
                }
                started => started,
            },
            _ => Err(Error::unavailable(
                "on Windows nothing keeps a native script from your files and the network; use --runtime wasm, or add --isolation none",
            )),
        }
    }

    async fn wasm(&self) -> Result<Arc<dyn Runtime>> {
        cfg_select! {
            feature = "wasm" => { super::wasm::start(self.profile.clone(), self.settings.clone(), self.workspace).await }
            _ => { Err(without_wasm()) }
        }
    }

    #[cfg(target_os = "linux")]
    async fn native(&self, machine: crate::sandbox::Machine) -> Result<Arc<dyn Runtime>> {
        use super::interpreter::Interpreter;
        use super::native::Native;
        use crate::sandbox::Policy;

        let Site { profile, settings, workspace, .. } = self;
        let interpreter = Arc::new(Interpreter::find(settings.python.as_deref(), settings.state_dir.as_deref()).await?);
        let start = |tier| {
            let (policy, interpreter) = (Policy::new(tier, profile.clone(), machine.clone()), interpreter.clone());
            async move { Ok(Arc::new(Native::start(settings.clone(), policy?, interpreter, *workspace).await?) as _) }
        };
        self.strongest("`toolcell doctor` says how to mend that", start).await
    }

    pub async fn remote(&self, backend: Arc<dyn Backend>, idle: Duration) -> Result<Arc<dyn Runtime>> {
        if cfg!(windows) {
            return Err(Error::invalid("--env needs Linux or macOS; on Windows, run toolcell in WSL2"));
        } else if self.kind == Some(RuntimeKind::Wasm) {
            return Err(Error::invalid("--runtime wasm runs here, and cannot go with --env"));
        }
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

/// Builds and compiles the WebAssembly guest, unless that is done.
pub fn build_wasm(python: &Path, state_dir: &Path) -> Result<()> {
    cfg_select! {
        feature = "wasm" => { super::wasm::image::build(python, state_dir) }
        _ => {
            let _ = (python, state_dir);
            Err(without_wasm())
        }
    }
}

#[cfg(not(feature = "wasm"))]
fn without_wasm() -> Error {
    Error::unavailable("this toolcell was built without the cargo feature `wasm`")
}
