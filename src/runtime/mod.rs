//! The native runtime: CPython in a cell, forked from a template or started for one run.

mod cell;
mod commands;
mod ends;
mod factory;
mod interpreter;
mod keeper;
mod marshal;
mod member;
mod pool;
pub mod source;
mod spells;
mod startup;
mod template;

use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::Mutex;
use tokio_util::task::TaskTracker;

pub use self::cell::{Cell, Enclosure, Offer, Script};
pub use self::ends::Ends;
use self::factory::Factory;
pub use self::interpreter::Interpreter;
pub use self::keeper::{KEEPER_PATIENCE, Keeper, quarantine_notice};
pub use self::member::Member;
pub use self::pool::Lease;
use self::pool::Pools;
use self::template::Template;
use crate::rpc::Transport;
use crate::sandbox::{Policy, Tier};
use crate::{Error, Result};

pub enum Mode {
    /// Cells are forked ahead of time, for many runs.
    Warm,
    /// One cell, for one run.
    Once {
        /// In place of the request's standard input.
        stdin: Option<OwnedFd>,
        /// Whether stderr goes into stdout, which keeps their order where both reach one place.
        merges_output: bool,
    },
}

pub struct Settings {
    pub python: Option<PathBuf>,
    pub preload: Vec<String>,
    pub transport: Transport,
    pub state_dir: Option<PathBuf>,
    pub mode: Mode,
}

pub struct Runtime {
    pools: Mutex<Arc<Pools>>,
    renewing: tokio::sync::Mutex<()>,
    is_filling_out: AtomicBool,
}

impl Runtime {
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
        Ok(Runtime { pools: Mutex::new(pools), renewing: Default::default(), is_filling_out: false.into() })
    }

    pub fn policy(&self) -> Arc<Policy> {
        self.pools.lock().factory.policy.clone()
    }

    pub fn interpreter(&self) -> Arc<Interpreter> {
        self.pools.lock().factory.interpreter.clone()
    }

    /// A confined cell that holds the `offer` and waits to begin. `workspace` is a real path, or `None`
    /// for a throw-away one.
    pub async fn take(self: &Arc<Self>, workspace: Option<&Path>, offer: Offer<'_>) -> Result<Lease> {
        // Each of the reasons to try again is gone once it has been dealt with.
        const ATTEMPTS: usize = 4;
        let mut failure = Error::internal("could not build a cell: the interpreter or the workspace keeps changing");
        for _ in 0..ATTEMPTS {
            let pools = self.pools.lock().clone();
            let (taken, was_waiting) = pools.take(workspace, offer).await;
            // Checked only now, while the cell wakes and compiles.
            let Factory { settings, interpreter, template, .. } = &*pools.factory;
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
            let Factory { settings, policy, interpreter, tasks, .. } = &*stale.factory;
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
        let (runtime, tasks) = (self.clone(), old.factory.tasks.clone());
        tasks.spawn(async move {
            let Factory { settings, policy, interpreter, tasks, .. } = &*old.factory;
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

    /// Waits until every cell that is not running a script is gone, with its files.
    pub async fn shut_down(&self) {
        let pools = self.pools.lock().clone();
        pools.close();
        pools.factory.tasks.close();
        pools.factory.tasks.wait().await;
    }
}
