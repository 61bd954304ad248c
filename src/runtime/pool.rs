//! Keeps cells ready for the workspaces that were used last.

use std::collections::VecDeque;
use std::ops::{Deref, DerefMut};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::task::JoinHandle;

use super::{Cell, Factory, Mode};
use crate::Result;
use crate::error::Context;
use crate::sandbox::Snapshot;

const MAX_POOLS: usize = 8;
const MAX_DEPTH: usize = 16;

type Building = JoinHandle<Result<Cell>>;

pub(super) struct Pools {
    pub factory: Arc<Factory>,
    /// How many cells a busy pool keeps.
    depth: usize,
    /// Most recently used last. `None` once closed.
    pools: Mutex<Option<Vec<Pool>>>,
}

struct Pool {
    workspace: Option<PathBuf>,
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
        let snapshot = self.snapshot(workspace)?;
        let mut pool =
            Pool { workspace: workspace.map(Into::into), snapshot, cells: VecDeque::new(), depth: self.depth };
        let building: Vec<_> = (0..self.depth.max(1)).map(|_| self.build(&pool, self.depth > 0)).collect();
        for building in building {
            let cell = building.await.context("build a cell")??;
            pool.cells.push_back(tokio::spawn(async { Ok(cell) }));
        }
        self.pools.lock().get_or_insert_default().push(pool);
        Ok(())
    }

    pub async fn take(self: &Arc<Self>, workspace: Option<&Path>) -> Result<Lease> {
        loop {
            let (building, was_waiting) = self.next(workspace)?;
            match building.await.context("build a cell")? {
                Ok(cell) if cell.is_alive() => return Ok(Lease(Some((cell, self.clone(), workspace.map(Into::into))))),
                // Whatever befell a cell earlier says nothing about one that is built now.
                _ if was_waiting => self.with_pool(workspace, |pool| pool.cells.clear()),
                Ok(_) => return Err("it died at once").context("build a cell"),
                Err(error) => return Err(error),
            }
        }
    }

    pub fn close(&self) {
        self.pools.lock().take();
    }

    fn snapshot(&self, workspace: Option<&Path>) -> Result<Snapshot> {
        self.factory.policy.snapshot(&self.factory.interpreter.folders, workspace)
    }

    /// The next cell, and whether it was begun before this request.
    fn next(&self, workspace: Option<&Path>) -> Result<(Building, bool)> {
        let mut guard = self.pools.lock();
        let mut unkept = Vec::new();
        let pools = guard.as_mut().unwrap_or(&mut unkept);
        let known =
            pools.iter().position(|pool| pool.workspace.as_deref() == workspace).map(|index| pools.remove(index));
        let mut pool = match known {
            Some(mut pool) => {
                self.refresh(&mut pool)?;
                pool.depth = (pool.depth + 1).min(self.depth);
                pool
            }
            None => Pool {
                workspace: workspace.map(Into::into),
                snapshot: self.snapshot(workspace)?,
                cells: VecDeque::new(),
                depth: 0,
            },
        };
        let next = pool.cells.pop_front().map_or_else(|| (self.build(&pool, false), false), |cell| (cell, true));
        // Building competes with the run for the processor, so it waits for the run's end if it can.
        if pool.cells.len() * 2 < pool.depth {
            self.fill(&mut pool);
        }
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
            let snapshot = self.snapshot(pool.workspace.as_deref())?;
            if !cells_are_current || snapshot.view != pool.snapshot.view {
                pool.cells.clear();
            }
            pool.snapshot = snapshot;
        }
        Ok(())
    }

    fn fill(&self, pool: &mut Pool) {
        while pool.cells.len() < pool.depth {
            pool.cells.push_back(self.build(pool, true));
        }
    }

    fn build(&self, pool: &Pool, will_wait: bool) -> Building {
        self.factory.tasks.spawn(Cell::build(
            self.factory.clone(),
            pool.snapshot.view.clone(),
            pool.workspace.clone(),
            will_wait,
        ))
    }

    fn with_pool(&self, workspace: Option<&Path>, change: impl FnOnce(&mut Pool)) {
        if let Some(pool) = self.pools.lock().iter_mut().flatten().find(|pool| pool.workspace.as_deref() == workspace) {
            change(pool);
        }
    }
}

/// A cell that was taken for a run. Dropping it ends the cell and refills its pool.
pub struct Lease(Option<(Cell, Arc<Pools>, Option<PathBuf>)>);

impl Deref for Lease {
    type Target = Cell;

    fn deref(&self) -> &Cell {
        &self.0.as_ref().expect("only `drop` takes it").0
    }
}

impl DerefMut for Lease {
    fn deref_mut(&mut self) -> &mut Cell {
        &mut self.0.as_mut().expect("only `drop` takes it").0
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        let (Some((cell, pools, workspace)), Ok(runtime)) = (self.0.take(), tokio::runtime::Handle::try_current())
        else {
            return;
        };
        let tasks = pools.factory.tasks.clone();
        let retire = async move {
            // The result goes out first.
            tokio::task::yield_now().await;
            drop(cell);
            pools.with_pool(workspace.as_deref(), |pool| {
                if pools.refresh(pool).is_ok() {
                    pools.fill(pool);
                }
            });
        };
        tasks.spawn_on(retire, &runtime);
    }
}
