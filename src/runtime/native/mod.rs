//! The native runtime: CPython in a cell, forked from a template or started for one run.

mod cell;
mod commands;
mod ends;
mod factory;
mod keeper;
pub mod listener;
pub mod mailbox;
mod runner;
mod spells;
mod startup;
mod template;

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;
use tokio_util::task::TaskTracker;

use self::cell::{Enclosure, Offer, Waiting};
use self::factory::Factory;
use self::runner::Followed;
use self::template::Template;
use super::interpreter::Interpreter;
use super::{Cell, Facts, Member, Mode, Runtime, Script, Settings};
use crate::error::Context;
use crate::rpc::Transport;
use crate::sandbox::{Policy, Snapshot, Tier, real_workspace};
use crate::stub::Stub;
use crate::util::BoxFuture;
use crate::{Error, Result};

type Pools = super::pool::Pools<Factory>;
type Lease = super::pool::Lease<Factory>;

pub struct Native {
    pools: Mutex<Arc<Pools>>,
    renewing: tokio::sync::Mutex<()>,
    is_filling_out: AtomicBool,
}

impl Native {
    /// Builds the first cell too, which proves that the tier works here.
    pub async fn start(
        settings: Arc<Settings>,
        policy: Policy,
        interpreter: Arc<Interpreter>,
        workspace: Option<&Path>,
    ) -> Result<Self> {
        if settings.transport == Transport::Tcp && policy.tier == Tier::Landlock {
            return Err(Error::unavailable("it has no private loopback for `--transport tcp`; use `uds` or `file`"));
        }
        let pools = Pools::new(Factory::new(settings, Arc::new(policy), interpreter, TaskTracker::new(), false).await?);
        pools.warm(workspace).await?;
        Ok(Native { pools: Mutex::new(pools), renewing: Default::default(), is_filling_out: false.into() })
    }

    fn factory(&self) -> Arc<Factory> {
        self.pools.lock().maker.clone()
    }

    /// A confined cell that holds the `offer` and waits to begin.
    async fn take(self: &Arc<Self>, workspace: Option<&Path>, offer: Offer<'_>) -> Result<Lease> {
        // Each of the reasons to try again is gone once it has been dealt with.
        const ATTEMPTS: usize = 4;
        let mut failure = Error::internal("could not build a cell: the interpreter or the workspace keeps changing");
        for _ in 0..ATTEMPTS {
            let pools = self.pools.lock().clone();
            let (mut taken, was_waiting) = pools.take(workspace).await;
            if let Ok(lease) = &mut taken {
                taken = lease.offer(offer).await.context("hand the script to its cell").and(taken);
            }
            // Checked only now, while the cell wakes and compiles.
            let Factory { settings, interpreter, template, .. } = &*pools.maker;
            if !interpreter.is_current() || taken.is_err() && template.as_ref().is_some_and(Template::is_dead) {
                self.renew(&pools).await?;
                continue;
            }
            match taken {
                Ok(lease) if pools.confirm(&lease)? => {
                    if let (Mode::Warm, Offer::Script(script, _)) = (&settings.mode, offer)
                        && template.as_ref().is_some_and(|template| template.lacks_modules_for(&script.source))
                    {
                        self.fill_out(pools.clone(), workspace.map(Into::into));
                    }
                    return Ok(lease);
                }
                Ok(_) => {}
                // Whatever befell a cell earlier says nothing about one that is built now.
                Err(error) if was_waiting => {
                    pools.discard(workspace);
                    failure = error;
                }
                Err(error) => return Err(error),
            }
        }
        Err(failure)
    }

    async fn renew(&self, stale: &Arc<Pools>) -> Result<()> {
        let _turn = self.renewing.lock().await;
        if Arc::ptr_eq(&self.pools.lock(), stale) {
            let Factory { settings, policy, interpreter, tasks, .. } = &*stale.maker;
            let interpreter = Arc::new(
                Interpreter::find(Some(&interpreter.folders.executable), settings.state_dir.as_deref()).await?,
            );
            let factory = Factory::new(
                settings.clone(),
                policy.clone(),
                interpreter,
                tasks.clone(),
                self.is_filling_out.load(Relaxed),
            )
            .await?;
            *self.pools.lock() = Pools::new(factory);
            stale.close();
        }
        Ok(())
    }

    /// Moves to a full template in the background. Runs use the old one until its cells are ready.
    fn fill_out(self: &Arc<Self>, old: Arc<Pools>, workspace: Option<PathBuf>) {
        if self.is_filling_out.swap(true, Relaxed) {
            return;
        }
        let (runtime, tasks) = (self.clone(), old.maker.tasks.clone());
        tasks.spawn(async move {
            let Factory { settings, policy, interpreter, tasks, .. } = &*old.maker;
            let pools = Pools::new(
                Factory::new(settings.clone(), policy.clone(), interpreter.clone(), tasks.clone(), true).await?,
            );
            pools.warm(workspace.as_deref()).await?;
            let _turn = runtime.renewing.lock().await;
            let mut current = runtime.pools.lock();
            if Arc::ptr_eq(&current, &old) && !tasks.is_closed() {
                *current = pools;
                old.close();
            }
            Result::Ok(())
        });
    }
}

impl Runtime for Native {
    fn facts(&self) -> Facts {
        let Factory { settings, policy, interpreter, .. } = &*self.factory();
        Facts {
            isolation: policy.tier.name(),
            transport: settings.transport,
            python_version: interpreter.version.clone(),
            python: interpreter.folders.executable.clone(),
            has_checkpoints: policy.allows_checkpoints(),
        }
    }

    fn policy(&self) -> Arc<Policy> {
        self.factory().policy.clone()
    }

    fn find_workspace(&self, path: &Path) -> Result<PathBuf> {
        real_workspace(path)
    }

    fn offer<'a>(
        self: Arc<Self>,
        workspace: Option<&'a Path>,
        script: &'a Script,
        stub: &'a Arc<Stub>,
    ) -> BoxFuture<'a, Result<Box<dyn super::Lease>>> {
        Box::pin(async move { Ok(Box::new(self.take(workspace, Offer::Script(script, stub)).await?) as _) })
    }

    fn open(self: Arc<Self>, workspace: Option<&Path>) -> BoxFuture<'_, Result<(Arc<dyn Cell>, Member)>> {
        Box::pin(async move { Followed::first(self.take(workspace, Offer::Session).await?.keep()).await })
    }

    fn snapshot(&self, workspace: Option<&Path>) -> Result<Option<Snapshot>> {
        let Factory { policy, interpreter, .. } = &*self.factory();
        policy.snapshot(&interpreter.folders, workspace).map(Some)
    }

    fn shut_down(&self) -> BoxFuture<'_, ()> {
        let pools = self.pools.lock().clone();
        pools.close();
        pools.maker.tasks.close();
        Box::pin(async move { pools.maker.tasks.wait().await })
    }
}
