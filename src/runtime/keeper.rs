//! The server's side of a cell's keeper.

use std::io;
use std::os::fd::OwnedFd;

use tokio::io::Interest;
use tokio::net::UnixStream;
use tokio_util::task::TaskTracker;
use toolcell_keeper::wire::{self, Ending, Order, Report};

use super::startup::pollable;

/// The socket to a cell's keeper. Closing it ends the cell, and so does the server's death.
pub struct Keeper {
    socket: Option<UnixStream>,
    /// Set if the server forked it, and so must reap it.
    pub(super) child: Option<rustix::process::Pid>,
    tasks: TaskTracker,
}

impl Keeper {
    pub(super) fn new(socket: OwnedFd, tasks: TaskTracker) -> io::Result<Self> {
        Ok(Keeper { socket: Some(pollable(socket)?), child: None, tasks })
    }

    fn socket(&self) -> &UnixStream {
        self.socket.as_ref().expect("only `drop` takes it")
    }

    pub fn order(&self, order: Order) -> io::Result<()> {
        wire::send(self.socket(), &order, &[])
    }

    pub(super) async fn receive(&self) -> Option<(Report, Vec<OwnedFd>)> {
        receive(self.socket()).await
    }

    /// Waits until no process of the cell is left. `None` if the keeper itself was killed.
    pub async fn ending(&self) -> Option<Ending> {
        loop {
            if let (Report::Ended(ending), _) = self.receive().await? {
                return Some(ending);
            }
        }
    }

    /// Kills the cell, and waits until it can change nothing more. That may be its ending already.
    pub async fn stop(&self) -> Option<Ending> {
        self.order(Order::Kill).ok()?;
        match self.receive().await? {
            (Report::Ended(ending), _) => Some(ending),
            _ => None,
        }
    }
}

async fn receive(socket: &UnixStream) -> Option<(Report, Vec<OwnedFd>)> {
    socket.async_io(Interest::READABLE, || wire::receive(socket)).await.ok()?
}

impl Drop for Keeper {
    fn drop(&mut self) {
        let (Some(socket), Ok(runtime)) = (self.socket.take(), tokio::runtime::Handle::try_current()) else { return };
        let _ = rustix::net::shutdown(&socket, rustix::net::Shutdown::Write);
        let child = self.child;
        let see_it_out = async move {
            while receive(&socket).await.is_some() {}
            if let Some(child) = child {
                let _ = tokio::task::spawn_blocking(move || {
                    rustix::process::waitpid(Some(child), rustix::process::WaitOptions::empty())
                })
                .await;
            }
        };
        self.tasks.spawn_on(see_it_out, &runtime);
    }
}
