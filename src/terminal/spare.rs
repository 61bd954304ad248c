//! A shell that is started ahead of a session's next command, since starting takes longer than most commands do.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::Mutex;
use tokio::io::AsyncWriteExt;
use tokio::time::sleep;
use tokio_util::task::AbortOnDropHandle;

use super::Terminal;
use super::running::Running;
use super::shell::{Invocation, Snapshot};
use crate::util::RESULT_HEAD_START;

const KEPT: Duration = Duration::from_secs(300);

/// Dropping it ends the shell.
pub struct Spare {
    snapshot: Arc<Snapshot>,
    /// `None` while it starts.
    shell: Arc<Mutex<Option<Running>>>,
    life: AbortOnDropHandle<()>,
}

impl Terminal {
    pub(super) fn prepare_spare(self: &Arc<Self>) {
        let Some(snapshot) = self.snapshot.lock().clone().filter(|_| !self.closed.is_cancelled()) else { return };
        let mut spare = self.spare.lock();
        if spare.as_ref().is_some_and(|spare| Arc::ptr_eq(&spare.snapshot, &snapshot) && !spare.life.is_finished()) {
            return;
        }
        let (terminal, command, shell) = (self.clone(), Invocation::awaited(&snapshot), Arc::<Mutex<_>>::default());
        let slot = shell.clone();
        let life = AbortOnDropHandle::new(tokio::spawn(async move {
            sleep(RESULT_HEAD_START).await;
            let Ok(running) = terminal.start(command).await else { return };
            drop(terminal);
            *slot.lock() = Some(running);
            sleep(KEPT).await;
            slot.lock().take();
        }));
        *spare = Some(Spare { snapshot, shell, life });
    }

    /// `None` if no shell is waiting with this snapshot, or if it cannot take this command.
    pub(super) async fn start_in_spare(
        &self,
        invocation: &Invocation<'_>,
        snapshot: Option<&Arc<Snapshot>>,
    ) -> Option<Running> {
        let (order, snapshot) = (invocation.for_waiting_shell()?, snapshot?);
        let is_ready = |spare: &mut Spare| Arc::ptr_eq(&spare.snapshot, snapshot) && spare.shell.lock().is_some();
        let mut running = self.spare.lock().take_if(is_ready)?.shell.lock().take()?;
        // It fails if the shell has been killed meanwhile.
        running.process.take_input()?.write_all(&order).await.ok().map(|()| running)
    }
}
