//! Cells in another place, which needs only a shell and Python.
//!
//! A back end gives a shell's streams. Through them, a Python there is sent `runtime-stubs/far/`, which keeps cells as
//! `keeper/` does here. The runner in a cell is the same.

mod boot;
mod cell;
pub mod disk;
pub mod frames;
mod guards;
pub mod line;
mod place;
mod pool;
mod runner;
mod sandbox;
mod stream;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;

use self::cell::Waiting;
use self::pool::Pool;
use super::{Cell, Facts, Lease, Member, Runtime, Script, Settings};
use crate::environment::backends::{Backend, Wall, unreachable};
use crate::rpc::Transport;
use crate::sandbox::{Enforcement, Files, Mechanism, Policy, Profile, Snapshot, Tier, WorkspaceAccess, real_workspace};
use crate::stub::Stub;
use crate::util::BoxFuture;
use crate::{Error, ErrorKind, Result};

/// Each of the reasons to try another cell is gone once it has been dealt with.
const ATTEMPTS: usize = 12;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Confinement {
    /// A container or a cloud's sandbox that toolcell has made.
    Place,
    /// One that the user has made, and takes for a wall.
    Vouched,
    /// A toolcell on the far side, unless it is `Tier::None`.
    Tier(Tier),
}

/// All that goes into starting a place.
struct Site {
    backend: Arc<dyn Backend>,
    confinement: Confinement,
    policy: Arc<Policy>,
    settings: Arc<Settings>,
    /// For the workspaces that cells may share.
    writing: Arc<Mutex<()>>,
}

pub struct Remote {
    pool: Arc<Pool>,
    facts: Facts,
}

impl Site {
    fn own_tier(&self) -> Option<Tier> {
        if let Confinement::Tier(tier) = self.confinement {
            Some(tier).filter(|tier| *tier != Tier::None)
        } else {
            None
        }
    }

    /// A toolcell on the far side has its own.
    fn has_proxy(&self) -> bool {
        self.confinement == Confinement::Place && self.policy.has_proxy()
    }

    /// Elsewhere `~` is as the place's maker has set it up.
    fn has_own_home(&self) -> bool {
        self.backend.wall() != Wall::Cloud && self.confinement != Confinement::Vouched
    }

    /// `None` if a container that was made from it no longer fits this machine's files.
    fn refreshed(&self, snapshot: &Snapshot, workspace: Option<&Path>) -> Option<Snapshot> {
        match (snapshot.cells_are_current(), snapshot.search_is_current()) {
            (false, _) => None,
            (true, true) => Some(snapshot.clone()),
            (true, false) => self.policy.shared(workspace).ok().filter(|newer| newer.view == snapshot.view),
        }
    }
}

impl Remote {
    /// Starts the first place too, which proves that scripts can run there.
    pub async fn start(
        backend: Arc<dyn Backend>,
        confinement: Confinement,
        profile: Profile,
        settings: Arc<Settings>,
        workspace: Option<&Path>,
        idle: Duration,
    ) -> Result<Arc<Self>> {
        if !profile.process.programs || profile.limits.enforcement == Enforcement::Kernel {
            return Err(Error::invalid(format_args!(
                "{} cannot hold a profile that forbids programs (process.programs) or a watchdog (limits.enforcement), \
                 as `strict` does",
                backend.name()
            )));
        }
        let Files { workspace: access, hide, protect, .. } = &profile.files;
        let has_guards = *access == WorkspaceAccess::ReadOnly || !hide.is_empty() || !protect.is_empty();
        if has_guards && (confinement == Confinement::Vouched || backend.wall() == Wall::Cloud) {
            return Err(Error::invalid(format_args!(
                "{} is used as it is, so toolcell cannot hide or protect a path there, or make the workspace read-only",
                backend.name()
            )));
        }
        let (tier, isolation) = match confinement {
            Confinement::Place => (Tier::Namespaces, "remote"),
            Confinement::Vouched => (Tier::None, "remote"),
            Confinement::Tier(tier) => (tier, tier.name()),
        };
        let is_bounded = backend.bounds_scratch() || confinement == Confinement::Tier(Tier::Namespaces);
        let scratch = if is_bounded { Mechanism::Tmpfs } else { Mechanism::Watchdog };
        let shared = if backend.wall() == Wall::Container { profile.files.clone() } else { Files::default() };
        let policy =
            Arc::new(Policy::elsewhere(tier, profile, &shared, [Mechanism::Watchdog, Mechanism::Watchdog, scratch])?);
        backend.prepare().await?;
        let pool = Pool::new(Site { backend, confinement, policy, settings, writing: Arc::default() }, idle);
        let first = match pool.take(workspace).await {
            Ok(first) => first,
            Err(error) => {
                pool.shut_down().await;
                return Err(error);
            }
        };
        let cell::Greeting { python, version: python_version, has_checkpoints, .. } = first.cell.greeting.clone();
        pool.put_back(first);
        let facts = Facts { isolation, transport: Transport::File, python_version, python, has_checkpoints };
        Ok(Arc::new(Remote { pool, facts }))
    }

    async fn take(&self, workspace: Option<&Path>) -> Result<Waiting> {
        let site = &self.pool.site;
        for _ in 0..ATTEMPTS {
            let waiting = self.pool.take(workspace).await?;
            let (line, guards) = (&waiting.cell.line, &waiting.cell.guards);
            let shares_folders = workspace.is_some() || !site.policy.profile.files.write.is_empty();
            let is_current = match shares_folders && site.backend.wall() != Wall::Container {
                true => line.call("check_guards", []).await.is_ok(),
                false => site.refreshed(&guards.snapshot, workspace).is_some() && line.check().is_ok(),
            };
            if !is_current {
                line.lose(Snapshot::OUTDATED);
                continue;
            } else if !guards.snapshot.view.entries.is_empty() {
                tokio::spawn(guards.clone().patrol(line.clone()));
            }
            return Ok(waiting);
        }
        Err(unreachable(format_args!("{} keeps failing, or its workspace keeps changing", site.backend.name())))
    }
}

impl Runtime for Remote {
    fn facts(&self) -> Facts {
        self.facts.clone()
    }

    fn policy(&self) -> Arc<Policy> {
        self.pool.site.policy.clone()
    }

    fn find_workspace(&self, path: &Path) -> Result<PathBuf> {
        if self.pool.site.backend.wall() == Wall::Container { real_workspace(path) } else { Ok(path.into()) }
    }

    fn offer<'a>(
        self: Arc<Self>,
        workspace: Option<&'a Path>,
        _: &'a Script,
        _: &'a Arc<Stub>,
    ) -> BoxFuture<'a, Result<Box<dyn Lease>>> {
        Box::pin(async move { Ok(Box::new(self.take(workspace).await.map_err(before_start)?) as _) })
    }

    fn open(self: Arc<Self>, workspace: Option<&Path>) -> BoxFuture<'_, Result<(Arc<dyn Cell>, Member)>> {
        Box::pin(async move {
            // No script is sent yet, so a connection that turns out to be dead can be made again.
            match self.take(workspace).await?.into_session().await {
                Err(error) if error.kind == ErrorKind::Unreachable => self.take(workspace).await?.into_session().await,
                opened => opened,
            }
        })
    }

    fn snapshot(&self, _: Option<&Path>) -> Result<Option<Snapshot>> {
        Ok(None)
    }

    fn shut_down(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {
            self.pool.shut_down().await;
            self.pool.site.backend.close().await;
        })
    }
}

fn before_start(error: Error) -> Error {
    match error.kind {
        ErrorKind::Unreachable => unreachable(format_args!("{error}\nThe script did not run.")),
        _ => error,
    }
}
