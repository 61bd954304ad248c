//! Keeps a container from the files that the host runs or trusts, where its mounts alone cannot.

use std::path::PathBuf;
use std::sync::Arc;

use parking_lot::Mutex;

use super::line::Line;
use crate::sandbox::{PATROL_PAUSE, Snapshot};

pub struct Guards {
    pub snapshot: Snapshot,
    quarantined: Mutex<Vec<PathBuf>>,
}

impl Guards {
    pub fn new(snapshot: Snapshot) -> Arc<Self> {
        Arc::new(Guards { snapshot, quarantined: Mutex::default() })
    }

    /// Moves aside each forbidden path that has appeared.
    pub fn inspect(&self) {
        let mut quarantined = self.quarantined.lock();
        quarantined.extend(self.snapshot.view.absent.iter().filter_map(|path| crate::sandbox::os::quarantine(path)));
        quarantined.truncate(16);
    }

    /// Where the paths that were moved aside since the last call are now.
    pub fn quarantined(&self) -> Vec<PathBuf> {
        self.inspect();
        std::mem::take(&mut self.quarantined.lock())
    }

    /// A container cannot be given a mount again, so it ends when it has lost one.
    pub fn enforce(&self, line: &Line) {
        self.inspect();
        if !self.snapshot.cells_are_current() {
            line.end(Some(format!("the container was ended, since {}", Snapshot::OUTDATED)));
        }
    }

    pub async fn patrol(self: Arc<Self>, line: Arc<Line>) {
        while line.ended.run_until_cancelled(tokio::time::sleep(PATROL_PAUSE)).await.is_some() {
            self.enforce(&line);
        }
    }
}
