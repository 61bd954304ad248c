//! Keeps cells ready for the workspaces that were used last.

use std::collections::VecDeque;
use std::io;
use std::ops::{Deref, DerefMut};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::task::JoinHandle;
use toolcell_keeper::wire::Order;

use super::{Factory, Offer, Waiting};
use crate::Result;
use crate::broker::Broker;
use crate::error::Context;
use crate::runtime::{self, Cell, Channels, Mode, Script};
use crate::sandbox::Snapshot;
use crate::stub::Stub;
use crate::util::{BoxFuture, RESULT_HEAD_START};

const MAX_POOLS: usize = 8;
const MAX_DEPTH: usize = 16;

type Building = JoinHandle<Result<Box<Waiting>>>;

pub(super) struct Pools {
    pub factory: Arc<Factory>,
    /// How many cells a busy pool keeps.
    depth: usize,
    /// Most recently used last. `None` once closed.
    pools: Mutex<Option<Vec<Pool>>>,
}

struct Pool {
    workspace: Option<PathBuf>,
    /// All of `cells` share this very view.
    snapshot: Snapshot,
    /// Oldest first, whether ready or still being built.
    cells: VecDeque<Building>,
    /// It grows with use, so a workspace that is used once costs no second cell.
    depth: usize,
}

impl Pools {
    pub fn new(factory: Factory) -> Arc<Self> {
        let depth = match factory.settings.mode {
            Mode::Warm => std::thread::available_parallelism().map_or(4, |cores| (2 * cores.get()).clamp(4, MAX_DEPTH)),
            Mode::Once { .. } => 0,
        };
        Arc::new(Pools { factory: Arc::new(factory), depth, pools: Mutex::new(Some(Vec::new())) })
    }

    /// Fills the pool for `workspace`, and waits until that is done.
    pub async fn warm(&self, workspace: Option<&Path>) -> Result<()> {
        let mut pool = Pool { depth: self.depth, ..self.new_pool(workspace)? };
        let building: Vec<_> = (0..self.depth.max(1)).map(|_| self.build(&pool, self.depth > 0)).collect();
        for building in building {
            let cell = building.await.context("build a cell")??;
            pool.cells.push_back(tokio::spawn(async { Ok(cell) }));
        }
        self.pools.lock().get_or_insert_default().push(pool);
        Ok(())
    }

    /// A cell that was made the `offer`, and whether its pool is older than this request.
    pub async fn take(self: &Arc<Self>, workspace: Option<&Path>, offer: Offer<'_>) -> (Result<Lease>, bool) {
        let mut was_waiting = false;
        let take = async {
            let cell = self.next(workspace, &mut was_waiting)?.await.context("build a cell")??;
            let mut lease = Lease { cell: Some(cell), pools: self.clone(), workspace: workspace.map(Into::into) };
            lease.offer(offer).await.context("hand the script to its cell")?;
            Ok(lease)
        };
        (take.await, was_waiting)
    }

    /// Whether the cell still fits the host's files.
    pub fn confirm(&self, lease: &Lease) -> Result<bool> {
        let confirm = |pool: &mut Pool| {
            self.refresh(pool)?;
            // Building competes with the run for the processor, so it waits for the run's end if it can.
            if pool.cells.len() * 2 < pool.depth {
                self.fill(pool);
            }
            Ok(Arc::ptr_eq(&pool.snapshot.view, &lease.enclosure.view))
        };
        self.with_pool(lease.workspace.as_deref(), confirm)
            .unwrap_or_else(|| Ok(self.new_pool(lease.workspace.as_deref())?.snapshot.view == lease.enclosure.view))
    }

    pub fn discard(&self, workspace: Option<&Path>) {
        self.pools.lock().iter_mut().for_each(|pools| pools.retain(|pool| pool.workspace.as_deref() != workspace));
    }

    pub fn close(&self) {
        self.pools.lock().take();
    }

    fn new_pool(&self, workspace: Option<&Path>) -> Result<Pool> {
        let snapshot = self.factory.policy.snapshot(&self.factory.interpreter.folders, workspace)?;
        Ok(Pool { workspace: workspace.map(Into::into), snapshot, cells: VecDeque::new(), depth: 0 })
    }

    fn next(&self, workspace: Option<&Path>, was_waiting: &mut bool) -> Result<Building> {
        let mut guard = self.pools.lock();
        let mut unkept = Vec::new();
        let pools = guard.as_mut().unwrap_or(&mut unkept);
        let mut pool = match pools.iter().position(|pool| pool.workspace.as_deref() == workspace) {
            Some(index) => {
                *was_waiting = true;
                let pool = pools.remove(index);
                Pool { depth: (pool.depth + 1).min(self.depth), ..pool }
            }
            None => self.new_pool(workspace)?,
        };
        // The newest that is ready, since the processor's caches still know it.
        let newest = pool.cells.iter().rposition(Building::is_finished).unwrap_or(0);
        let next = pool.cells.remove(newest).unwrap_or_else(|| self.build(&pool, false));
        if pools.len() == MAX_POOLS {
            pools.remove(0);
        }
        pools.push(pool);
        Ok(next)
    }

    /// Drops the waiting cells if the host's files have changed under them.
    fn refresh(&self, pool: &mut Pool) -> Result<()> {
        let cells_are_current = pool.snapshot.cells_are_current();
        if !cells_are_current || !pool.snapshot.search_is_current() {
            let mut snapshot = self.new_pool(pool.workspace.as_deref())?.snapshot;
            match cells_are_current && snapshot.view == pool.snapshot.view {
                true => snapshot.view = pool.snapshot.view.clone(),
                false => pool.cells.clear(),
            }
            pool.snapshot = snapshot;
        }
        Ok(())
    }

    fn fill(&self, pool: &mut Pool) {
        // With none ready, the new ones will be taken at once, and a rehearsal would only delay them.
        let will_wait = pool.cells.is_empty() && pool.depth == 1 || pool.cells.iter().any(Building::is_finished);
        while pool.cells.len() < pool.depth {
            pool.cells.push_back(self.build(pool, will_wait));
        }
    }

    fn build(&self, pool: &Pool, will_wait: bool) -> Building {
        let building = Waiting::build(self.factory.clone(), pool.snapshot.clone(), pool.workspace.clone(), will_wait);
        self.factory.tasks.spawn(async { building.await.map(Box::new) })
    }

    fn with_pool<T>(&self, workspace: Option<&Path>, change: impl FnOnce(&mut Pool) -> T) -> Option<T> {
        self.pools.lock().iter_mut().flatten().find(|pool| pool.workspace.as_deref() == workspace).map(change)
    }
}

/// A cell that was taken for a run. Dropping it ends the cell and refills its pool.
pub struct Lease {
    cell: Option<Box<Waiting>>,
    pools: Arc<Pools>,
    workspace: Option<PathBuf>,
}

impl Lease {
    /// For a session, which outlasts the lease.
    pub fn keep(mut self) -> Waiting {
        *self.cell.take().expect("only this and `drop` take it")
    }
}

impl runtime::Lease for Lease {
    fn cell(&self) -> &dyn Cell {
        &self.enclosure
    }

    fn lower_memory(&self, bytes: u64) -> BoxFuture<'_, Result<()>> {
        Box::pin(self.enclosure.keeper.ask(Order::LowerMemory(bytes)))
    }

    fn begin<'a>(
        &'a mut self,
        script: &'a Script,
        stub: &'a Stub,
        broker: Arc<Broker>,
    ) -> BoxFuture<'a, io::Result<()>> {
        Box::pin(Waiting::begin(self, script, stub, broker))
    }

    fn channels(&mut self) -> (&dyn Cell, Channels<'_>) {
        let Waiting { enclosure, ends, .. } = &mut **self;
        (enclosure, ends.channels(&*enclosure.keeper))
    }
}

impl Deref for Lease {
    type Target = Waiting;

    fn deref(&self) -> &Waiting {
        self.cell.as_ref().expect("it is there while the lease is")
    }
}

impl DerefMut for Lease {
    fn deref_mut(&mut self) -> &mut Waiting {
        self.cell.as_mut().expect("it is there while the lease is")
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let Ok(runtime) = tokio::runtime::Handle::try_current() else { return };
        let (cell, pools, workspace) = (self.cell.take(), self.pools.clone(), self.workspace.take());
        let retire = async move {
            if pools.depth == 0 {
                return;
            }
            tokio::time::sleep(RESULT_HEAD_START).await;
            drop(cell);
            pools.with_pool(workspace.as_deref(), |pool| pools.refresh(pool).map(|()| pools.fill(pool)));
        };
        self.pools.factory.tasks.spawn_on(retire, &runtime);
    }
}
