//! A socket that a keeper has made in its cell, for tool calls or for the proxy.

use std::io;
use std::os::fd::OwnedFd;
use std::sync::Arc;

use tokio::net::{TcpListener, UnixListener};

use crate::rpc::Link;
use crate::rpc::socket::{accept_all, serve_connection};
use crate::sandbox::os::wakeups;

pub enum Listener {
    /// With the id of the process whose descendants may connect.
    Unix(UnixListener, i32),
    Tcp(TcpListener),
}

impl Listener {
    /// Takes a listener that a keeper made. Only processes beneath that keeper can use it.
    pub fn unix(fd: OwnedFd) -> io::Result<Self> {
        let maker = rustix::net::sockopt::socket_peercred(&fd)?.pid.as_raw_pid();
        rustix::io::ioctl_fionbio(&fd, true)?;
        Ok(Listener::Unix(UnixListener::from_std(fd.into())?, maker))
    }

    pub fn tcp(fd: OwnedFd) -> io::Result<Self> {
        rustix::io::ioctl_fionbio(&fd, true)?;
        Ok(Listener::Tcp(TcpListener::from_std(fd.into())?))
    }

    /// Serves tool calls until it is dropped.
    pub async fn serve(self, link: Arc<Link>, max_connections: usize) {
        let converse =
            |socket| wakeups::split(socket).map(|(reader, writer)| serve_connection(reader, writer, link.clone()));
        self.accept_all(max_connections, converse).await;
    }

    pub async fn accept_all<F>(self, max_connections: usize, converse: impl Fn(OwnedFd) -> io::Result<F>)
    where
        F: Future<Output = ()> + Send + 'static,
    {
        accept_all(max_connections, || async { self.accept().await?.map(&converse).transpose() }).await;
    }

    /// `None` for a stranger.
    async fn accept(&self) -> io::Result<Option<OwnedFd>> {
        Ok(Some(match self {
            Listener::Unix(listener, keeper) => {
                let (stream, _) = listener.accept().await?;
                // On an old kernel the keeper connects for its cell.
                let is_the_cells = |peer| peer == *keeper || toolcell_keeper::is_beneath(peer, *keeper);
                if !stream.peer_cred()?.pid().is_some_and(is_the_cells) {
                    return Ok(None);
                }
                stream.into_std()?.into()
            }
            Listener::Tcp(listener) => {
                let (stream, _) = listener.accept().await?;
                stream.set_nodelay(true)?;
                stream.into_std()?.into()
            }
        }))
    }
}
