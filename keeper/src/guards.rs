//! Keeps a cell from the files that the host runs or trusts, while the host changes them under it.

use std::path::PathBuf;
use std::time::{Duration, Instant};

use crate::failure::Result;
use crate::tree::Stillness;
use crate::{Access, Plan, Tier, cell, leftovers, mounts, sys};

const PATROL_PAUSE: Duration = Duration::from_millis(100);
const LONGER_THAN_A_TICK: Duration = Duration::from_millis(25);

#[derive(Default)]
pub(crate) struct Guards {
    /// When a session's next patrol is.
    pub due: Option<Instant>,
    /// The paths that the cell may not make.
    forbidden: Vec<PathBuf>,
    /// Those of them that the host has made, which are read-only until the next view says what they are.
    adopted: Vec<(PathBuf, Access)>,
    quarantined: Vec<PathBuf>,
    stillness: Stillness,
}

impl Guards {
    /// Until now, a forbidden path that has appeared is the host's own.
    pub(crate) fn begin(&mut self, plan: &Plan) {
        self.forbidden.clone_from(&plan.view.absent);
    }

    /// Makes a session's cell fit the plan's view.
    pub(crate) fn renew(&mut self, plan: &Plan) -> Result<()> {
        // In the landlock tier the supervisor goes by names, which the host's changes leave as they are.
        if plan.tier != Tier::Namespaces || !plan.shares_folders || self.due.is_none() && !plan.view.has_exceptions() {
            return Ok(());
        }
        self.due = Some(Instant::now() + PATROL_PAUSE);
        // What was forbidden stays so, and is never mounted: a newer view may rest on what the cell has done.
        let entries = plan.view.entries.iter().chain(&self.adopted).filter(|(path, _)| !self.forbidden.contains(path));
        let gone = cell::with_privileges(|| mounts::renew(&entries.collect::<Vec<_>>()))?;
        self.forbidden.extend(gone);
        Ok(())
    }

    /// The keeper itself has started a process, which no stillness shows.
    pub(crate) fn stir(&mut self) {
        self.stillness = Stillness::default();
    }

    pub(crate) fn adopt_view(&mut self, plan: &Plan) -> Result<()> {
        self.inspect();
        self.adopted.clear();
        if plan.tier == Tier::Namespaces {
            let new: Vec<_> = plan.view.absent.iter().filter(|path| !self.forbidden.contains(path)).cloned().collect();
            self.forbidden.extend(new);
        }
        self.renew(plan)
    }

    /// A session's threads and processes go on between its runs.
    pub(crate) fn patrol(&mut self, plan: &Plan) -> Result<()> {
        self.inspect();
        self.renew(plan)
    }

    /// Moves aside each forbidden path that has appeared, unless nothing in a session's cell has run meanwhile.
    pub(crate) fn inspect(&mut self) {
        if self.forbidden.is_empty() {
            return;
        }
        let appeared: Vec<_> = self.forbidden.iter().filter(|path| sys::open_planned(path).is_ok()).cloned().collect();
        // A thread that is running right now is charged for it only at the next tick.
        let is_certain = || {
            std::thread::sleep(LONGER_THAN_A_TICK);
            self.stillness.has_lasted()
        };
        if self.due.is_some() && self.stillness.has_lasted() && (appeared.is_empty() || is_certain()) {
            self.forbidden.retain(|path| !appeared.contains(path));
            return self.adopted.extend(appeared.into_iter().map(|path| (path, Access::Read)));
        }
        // First, so that whatever runs after the look below is noticed next time.
        self.stillness.restart();
        self.quarantined.extend(self.forbidden.iter().filter_map(|path| leftovers::quarantine(path)));
        // They must fit in one message.
        self.quarantined.truncate(16);
    }

    /// Where the paths that were moved aside since the last call are now.
    pub(crate) fn quarantined(&mut self) -> Vec<PathBuf> {
        self.inspect();
        std::mem::take(&mut self.quarantined)
    }
}
