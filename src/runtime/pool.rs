//! Keeps cells ready for the workspaces that were used last.

use std::collections::VecDeque;
use std::io;
use std::ops::{Deref, DerefMut};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::task::JoinHandle;
use tokio_util::task::TaskTracker;
use toolcell_keeper::View;

use crate::Result;
use crate::broker::Broker;
use crate::error::Context;
use crate::runtime::{self, Cell, Channels, Script};
use crate::sandbox::Snapshot;
use crate::stub::Stub;
use crate::util::{BoxFuture, RESULT_HEAD_START};

const MAX_POOLS: usize = 8;
const MAX_DEPTH: usize = 16;

/// What a pool's cells are made by.
pub trait Maker: Send + Sync + Sized + 'static {
    type Cell: runtime::Lease + 'static;

    /// If not, there is only ever one cell.
    fn is_warm(&self) -> bool;

    /// Cells that are being built or are on their way out.
    fn tasks(&self) -> &TaskTracker;

    fn snapshot(&self, workspace: Option<&Path>) -> Result<Snapshot>;

    fn view_of(cell: &Self::Cell) -> &Arc<View>;

    /// If it `will_wait`, it may rehearse first.
    fn build(
        self: Arc<Self>,
        snapshot: Snapshot,
        workspace: Option<PathBuf>,
        will_wait: bool,
    ) -> impl Future<Output = Result<Self::Cell>> + Send;
}

type Building<M> = JoinHandle<Result<Box<<M as Maker>::Cell>>>;

pub struct Pools<M: Maker> {
    pub maker: Arc<M>,
    /// How many cells a busy pool keeps.
    depth: usize,
    /// Most recently used last. `None` once closed.
    pools: Mutex<Option<Vec<Pool<M>>>>,
}

struct Pool<M: Maker> {
    workspace: Option<PathBuf>,
    /// All of `cells` share this very view.
    snapshot: Snapshot,
    /// Oldest first, whether ready or still being built.
    cells: VecDeque<Building<M>>,
    /// It grows with use, so a workspace that is used once costs no second cell.
    depth: usize,
}

impl<M: Maker> Pools<M> {
    pub fn new(maker: M) -> Arc<Self> {
        let depth = match maker.is_warm() {
            true => std::thread::available_parallelism().map_or(4, |cores| (2 * cores.get()).clamp(4, MAX_DEPTH)),
            false => 0,
        };
        Arc::new(Pools { maker: Arc::new(maker), depth, pools: Mutex::new(Some(Vec::new())) })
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

    /// A cell, and whether its pool is older than this request.
    pub async fn take(self: &Arc<Self>, workspace: Option<&Path>) -> (Result<Lease<M>>, bool) {
        let mut was_waiting = false;
        let take = async {
            let cell = self.next(workspace, &mut was_waiting)?.await.context("build a cell")??;
            Ok(Lease { cell: Some(cell), pools: self.clone(), workspace: workspace.map(Into::into) })
        };
        (take.await, was_waiting)
    }

    /// Whether the cell still fits the host's files.
    pub fn confirm(&self, lease: &Lease<M>) -> Result<bool> {
        let confirm = |pool: &mut Pool<M>| {
            self.refresh(pool)?;
            // Building competes with the run for the processor, so it waits for the run's end if it can.
            if pool.cells.len() * 2 < pool.depth {
                self.fill(pool);
            }
            Ok(Arc::ptr_eq(&pool.snapshot.view, M::view_of(lease)))
        };
        self.with_pool(lease.workspace.as_deref(), confirm)
            .unwrap_or_else(|| Ok(self.new_pool(lease.workspace.as_deref())?.snapshot.view == *M::view_of(lease)))
    }

    #[cfg_attr(not(target_os = "linux"), expect(dead_code))]
    pub fn discard(&self, workspace: Option<&Path>) {
        self.pools.lock().iter_mut().for_each(|pools| pools.retain(|pool| pool.workspace.as_deref() != workspace));
    }

    pub fn close(&self) {
        self.pools.lock().take();
    }

    fn new_pool(&self, workspace: Option<&Path>) -> Result<Pool<M>> {
        let snapshot = self.maker.snapshot(workspace)?;
        Ok(Pool { workspace: workspace.map(Into::into), snapshot, cells: VecDeque::new(), depth: 0 })
    }

    fn next(&self, workspace: Option<&Path>, was_waiting: &mut bool) -> Result<Building<M>> {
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
        let newest = pool.cells.iter().rposition(JoinHandle::is_finished).unwrap_or(0);
        let next = pool.cells.remove(newest).unwrap_or_else(|| self.build(&pool, false));
        if pools.len() == MAX_POOLS {
            pools.remove(0);
        }
        pools.push(pool);
        Ok(next)
    }

    /// Drops the waiting cells if the host's files have changed under them.
    fn refresh(&self, pool: &mut Pool<M>) -> Result<()> {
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

    fn fill(&self, pool: &mut Pool<M>) {
        // With none ready, the new ones will be taken at once, and a rehearsal would only delay them.
        let will_wait = pool.cells.is_empty() && pool.depth == 1 || pool.cells.iter().any(JoinHandle::is_finished);
        while pool.cells.len() < pool.depth {
            pool.cells.push_back(self.build(pool, will_wait));
        }
    }

    fn build(&self, pool: &Pool<M>, will_wait: bool) -> Building<M> {
        let building = self.maker.clone().build(pool.snapshot.clone(), pool.workspace.clone(), will_wait);
        self.maker.tasks().spawn(async { building.await.map(Box::new) })
    }

    fn with_pool<T>(&self, workspace: Option<&Path>, change: impl FnOnce(&mut Pool<M>) -> T) -> Option<T> {
        self.pools.lock().iter_mut().flatten().find(|pool| pool.workspace.as_deref() == workspace).map(change)
    }
}

/// A cell that was taken for a run. Dropping it ends the cell and refills its pool.
pub struct Lease<M: Maker> {
    cell: Option<Box<M::Cell>>,
    pools: Arc<Pools<M>>,
    workspace: Option<PathBuf>,
}

impl<M: Maker> Lease<M> {
    /// For a session, which outlasts the lease.
    pub fn keep(mut self) -> M::Cell {
        *self.cell.take().expect("only this and `drop` take it")
    }
}

impl<M: Maker> runtime::Lease for Lease<M> {
    fn cell(&self) -> &dyn Cell {
        (**self).cell()
    }

    fn lower_memory(&self, bytes: u64) -> BoxFuture<'_, Result<()>> {
        (**self).lower_memory(bytes)
    }

    fn begin<'a>(
        &'a mut self,
        script: &'a Script,
        stub: &'a Stub,
        broker: Arc<Broker>,
    ) -> BoxFuture<'a, io::Result<()>> {
        (**self).begin(script, stub, broker)
    }

    fn channels(&mut self) -> (&dyn Cell, Channels<'_>) {
        (**self).channels()
    }
}

impl<M: Maker> Deref for Lease<M> {
    type Target = M::Cell;

    fn deref(&self) -> &M::Cell {
        self.cell.as_ref().expect("it is there while the lease is")
    }
}

impl<M: Maker> DerefMut for Lease<M> {
    fn deref_mut(&mut self) -> &mut M::Cell {
        self.cell.as_mut().expect("it is there while the lease is")
    }
}

impl<M: Maker> Drop for Lease<M> {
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
        self.pools.maker.tasks().spawn_on(retire, &runtime);
    }
}
