//! The places that are starting, waiting or in use. Each serves one cell at a time, so no two cells share one.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use tokio::sync::oneshot;
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;

use super::cell::Waiting;
use super::guards::Guards;
use super::line::Line;
use super::{Site, place};
use crate::environment::backends::Wall;
use crate::runtime::Mode;
use crate::{Error, Result};

/// Meanwhile, short runs take turns at the places that there are.
const MOST_STARTING: usize = 4;
const MOST_IDLE: usize = 8;

pub struct Pool {
    pub site: Arc<Site>,
    idle: Duration,
    state: Mutex<State>,
    closed: CancellationToken,
    tasks: TaskTracker,
}

#[derive(Default)]
struct State {
    last_number: u64,
    places: BTreeMap<u64, Entry>,
    /// Oldest first.
    askers: Vec<(Option<PathBuf>, oneshot::Sender<Result<Waiting>>)>,
}

struct Entry {
    workspace: Option<PathBuf>,
    stage: Stage,
    /// Those of a cell that has been used.
    guards: Option<Arc<Guards>>,
    retired: CancellationToken,
}

enum Stage {
    Starting,
    Idle(Box<Waiting>, Instant),
    Busy { line: Arc<Line>, is_reusable: bool },
}

/// A place's own way to its pool.
pub struct Berth {
    pub pool: Arc<Pool>,
    pub workspace: Option<PathBuf>,
    pub retired: CancellationToken,
    number: u64,
}

impl Pool {
    pub fn new(site: Site, idle: Duration) -> Arc<Self> {
        let (closed, tasks) = (CancellationToken::new(), TaskTracker::new());
        Arc::new(Pool { site: Arc::new(site), idle, state: Mutex::default(), closed, tasks })
    }

    pub async fn take(self: &Arc<Self>, workspace: Option<&Path>) -> Result<Waiting> {
        let (sender, cell) = oneshot::channel();
        self.change(|state| state.askers.push((workspace.map(Into::into), sender)));
        cell.await.map_err(|_| Error::unavailable("toolcell is stopping"))?
    }

    /// For a cell that has not been used.
    pub fn put_back(self: &Arc<Self>, cell: Waiting) {
        let is_its =
            |entry: &&mut Entry| matches!(&entry.stage, Stage::Busy { line, .. } if Arc::ptr_eq(line, &cell.cell.line));
        let mut state = self.state.lock();
        if let Some(entry) = state.places.values_mut().find(is_its) {
            (entry.stage, entry.guards) = (Stage::Idle(Box::new(cell), Instant::now()), None);
        }
    }

    pub async fn shut_down(self: &Arc<Self>) {
        self.closed.cancel();
        self.change(|_| {});
        self.tasks.close();
        self.tasks.wait().await;
    }

    /// Then gives each asker a cell, or sees that one is coming.
    fn change(self: &Arc<Self>, change: impl FnOnce(&mut State)) {
        let state = &mut *self.state.lock();
        change(state);
        let mut promised = Vec::new();
        for (workspace, sender) in std::mem::take(&mut state.askers) {
            if sender.is_closed() || self.closed.is_cancelled() {
                continue;
            }
            let mut fitting = state.places.iter_mut().filter(|(_, entry)| entry.workspace == workspace);
            if let Some(cell) = fitting.find_map(|(_, entry)| entry.hand_over()) {
                let _ = sender.send(Ok(cell));
                continue;
            }
            let is_free = |(number, entry): &(&u64, &Entry)| {
                entry.workspace == workspace && entry.is_coming() && !promised.contains(*number)
            };
            let coming = state.places.iter().find(is_free).map(|(number, _)| *number);
            promised.extend(coming.or_else(|| self.start(state, workspace.clone())));
            state.askers.push((workspace, sender));
        }
        let mut idle: Vec<_> =
            state.places.values().filter_map(|entry| Some((entry.idle_since()?, &entry.retired))).collect();
        idle.sort_unstable_by_key(|(since, _)| std::cmp::Reverse(*since));
        idle.iter().skip(MOST_IDLE).for_each(|(_, retired)| retired.cancel());
    }

    fn start(self: &Arc<Self>, state: &mut State, workspace: Option<PathBuf>) -> Option<u64> {
        let starting = state.places.values().filter(|entry| matches!(entry.stage, Stage::Starting)).count();
        if starting >= MOST_STARTING || self.closed.is_cancelled() {
            return None;
        }
        state.last_number += 1;
        let (number, retired) = (state.last_number, self.closed.child_token());
        let entry =
            Entry { workspace: workspace.clone(), stage: Stage::Starting, guards: None, retired: retired.clone() };
        state.places.insert(number, entry);
        self.tasks.spawn(place::live(Berth { pool: self.clone(), workspace, retired, number }));
        Some(number)
    }
}

impl Entry {
    fn idle_since(&self) -> Option<Instant> {
        if let Stage::Idle(_, since) = self.stage { Some(since).filter(|_| !self.retired.is_cancelled()) } else { None }
    }

    fn is_coming(&self) -> bool {
        match &self.stage {
            Stage::Starting => true,
            Stage::Idle(..) => false,
            Stage::Busy { line, is_reusable } => *is_reusable && line.ended.is_cancelled() && line.loss().is_none(),
        }
    }

    fn hand_over(&mut self) -> Option<Waiting> {
        self.idle_since()?;
        let Stage::Idle(waiting, _) = std::mem::replace(&mut self.stage, Stage::Starting) else { return None };
        let cell = &waiting.cell;
        self.stage = Stage::Busy { line: cell.line.clone(), is_reusable: cell.greeting.is_reusable };
        self.guards = Some(cell.guards.clone());
        Some(*waiting)
    }
}

impl Berth {
    fn entry<T: Default>(&self, look: impl FnOnce(&mut Entry) -> T) -> T {
        self.pool.state.lock().places.get_mut(&self.number).map(look).unwrap_or_default()
    }

    pub fn is_coming(&self) -> bool {
        self.entry(|entry| entry.is_coming())
    }

    pub fn is_awaited(&self) -> bool {
        self.pool.state.lock().askers.iter().any(|(workspace, _)| *workspace == self.workspace)
    }

    pub fn take_guards(&self) -> Option<Arc<Guards>> {
        self.entry(|entry| entry.guards.take())
    }

    pub fn retire_if_idle(&self) {
        if self.entry(|entry| entry.idle_since()).is_some_and(|since| since.elapsed() >= self.pool.idle) {
            self.retired.cancel();
        }
    }

    pub fn offer(&self, cell: Waiting) {
        self.entry(|entry| entry.stage = Stage::Idle(Box::new(cell), Instant::now()));
        self.pool.change(|_| {});
    }

    /// The longest waiting asker hears of a `failure` to start.
    pub fn leave(&self, failure: Option<Error>) {
        let site = &self.pool.site;
        self.pool.change(|state| {
            let was_used =
                state.places.remove(&self.number).is_some_and(|entry| matches!(entry.stage, Stage::Busy { .. }));
            let asker = state.askers.iter().position(|(workspace, _)| *workspace == self.workspace);
            if let Some((failure, asker)) = failure.zip(asker) {
                let _ = state.askers.remove(asker).1.send(Err(failure));
            }
            let is_free = |entry: &Entry| entry.is_coming() || entry.idle_since().is_some();
            let has_another = state.places.values().any(|entry| entry.workspace == self.workspace && is_free(entry));
            // One in a cloud would be paid for while it waits.
            if was_used
                && !has_another
                && matches!(site.settings.mode, Mode::Warm)
                && site.backend.wall() != Wall::Cloud
            {
                self.pool.start(state, self.workspace.clone());
            }
        });
    }
}
