//! The server's side of a cell: builds one, and hands it its script.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use rustix::fs::OFlags;
use tokio::io::AsyncWriteExt;
use tokio_util::task::AbortOnDropHandle;
use toolcell_keeper::wire::{self, Order};
use toolcell_keeper::{Access, CellFds, View, private};

use super::Factory;
use super::commands::Shells;
use super::ends::Ends;
use super::keeper::KeeperSocket;
use super::listener::Listener;
use super::runner::Followed;
use super::spells::Spells;
use super::startup::last_words;
use crate::broker::Broker;
use crate::environment::HostDisk;
use crate::error::Context;
use crate::network::Proxy;
use crate::rpc::{Link, Seat, Transport};
use crate::runtime::commands::Launcher;
use crate::runtime::orders::{become_session, for_one_run, read_line};
use crate::runtime::{Cell, Channels, Keeper, Lease, Member, Mode, Premises, SPARE_CONNECTIONS, Script};
use crate::sandbox::os::wakeups::pollable;
use crate::sandbox::os::{memory_file, open_folder};
use crate::sandbox::{Snapshot, Tier};
use crate::stub::Stub;
use crate::tools::files::Workspace;
use crate::util::BoxFuture;
use crate::{Error, Result};

/// What a waiting cell is wanted for.
#[derive(Clone, Copy)]
pub enum Offer<'a> {
    Script(&'a Script, &'a Arc<Stub>),
    Session,
}

/// A cell with its first interpreter.
pub struct Waiting {
    pub enclosure: Enclosure,
    pub ends: Ends,
    pub(super) seat: Arc<Seat>,
    script: File,
}

/// What all of a cell's interpreters share. Dropping it ends the cell.
pub struct Enclosure {
    pub keeper: Arc<KeeperSocket>,
    pub premises: Premises,
    pub private: Arc<HostDisk>,
    /// The view that it was built with.
    pub view: Arc<View>,
    /// The newest, in a session.
    pub(super) snapshot: Mutex<Snapshot>,
    pub(super) address: OsString,
    pub(super) factory: Arc<Factory>,
    pub(super) spells: Arc<Spells>,
    transport: Option<AbortOnDropHandle<()>>,
    _proxying: Option<AbortOnDropHandle<()>>,
}

impl Waiting {
    /// Returns once the cell is confined and waits for a script. If it `will_wait`, it rehearses first.
    pub(super) async fn build(
        factory: Arc<Factory>,
        snapshot: Snapshot,
        workspace: Option<PathBuf>,
        will_wait: bool,
    ) -> Result<Self> {
        const WHAT: &str = "build a cell";
        let Factory { settings, policy, interpreter, template, tasks } = &*factory;
        let view = snapshot.view.clone();
        let plan = factory.plan(&view, workspace.as_deref())?;
        let (keeper_socket, their_keeper) = wire::pair().context(WHAT)?;
        let (mut ends, [control, mut stdin, stdout, mut stderr]) = Ends::new().context(WHAT)?;
        let merges_output = matches!(settings.mode, Mode::Once { merges_output: true, .. });
        if merges_output {
            stderr = stdout.try_clone().context(WHAT)?;
        }
        if let Mode::Once { stdin: Some(given), .. } = &settings.mode {
            stdin = given.try_clone().context(WHAT)?.into();
        }
        let fds = CellFds {
            plan: memory_file("plan", &postcard::to_allocvec(&plan).context(WHAT)?).context(WHAT)?.into(),
            keeper: their_keeper,
            control,
            stdio: [stdin, stdout, stderr],
        };
        let mut keeper = KeeperSocket::new(keeper_socket, tasks.clone()).context(WHAT)?;
        match template {
            Some(template) => template.fork(fds).await?,
            None => {
                ends.orders.write_all(&interpreter.bundle).await.context(WHAT)?;
                keeper.child = Some(toolcell_keeper::spawn_cell(policy.tier, fds).context(WHAT)?);
            }
        }

        let mut handles = keeper.ready().await?.into_iter();
        let (private, root) = handles.next().zip(handles.next()).ok_or("too many files are open").context(WHAT)?;
        let for_proxy = plan.has_proxy.then(|| handles.next_back()).flatten();
        let (proxy, _proxying) = for_proxy.map(|fd| start_proxy(policy.tier, fd)).transpose().context(WHAT)?.unzip();
        let limits = &policy.profile.limits;
        let link = Link::new(limits.message_bytes(), limits.max_concurrency as usize);
        let (address, listener) =
            listen(settings.transport, handles.next(), &plan.private).context("listen for tool calls")?;
        let max_connections = limits.processes as usize + SPARE_CONNECTIONS;
        let transport = listener
            .map(|listener| AbortOnDropHandle::new(tokio::spawn(listener.serve(link.clone(), max_connections))));
        let root = Arc::new(HostDisk { folder: root.into(), path: plan.workspace });
        let (workspace, seat) = (Workspace::new(root, view.clone(), &policy.profile), link.new_seat());
        let private = Arc::new(HostDisk { folder: private.into(), path: plan.private });
        let enclosure = Enclosure {
            keeper: Arc::new(keeper),
            premises: Premises { workspace, private: private.clone(), link, proxy },
            private,
            view,
            snapshot: Mutex::new(snapshot),
            address,
            factory,
            spells: Arc::default(),
            transport,
            _proxying,
        };

        let setup = enclosure.factory.setup_message(&enclosure, seat.token(), will_wait);
        let Ends { orders, reports, stdout, stderr, .. } = &mut ends;
        let is_ready = async { orders.write_all(&setup).await.is_ok() && read_line(reports).await.is_ok() };
        last_words(if merges_output { &stdout.fd } else { &stderr.fd }, is_ready).await?;
        let script = enclosure.create("script.py").context(WHAT)?;
        Ok(Waiting { enclosure, ends, seat, script })
    }

    /// Has the cell compile the script, but not yet run it.
    pub(super) async fn offer(&mut self, offer: Offer<'_>) -> io::Result<()> {
        let Offer::Script(script, stub) = offer else {
            self.ends.orders.write_all(&become_session()).await?;
            return read_line(&mut self.ends.reports).await.map(drop);
        };
        let Enclosure { keeper, factory, view, premises, .. } = &self.enclosure;
        let compiled_stub = match &factory.template {
            Some(template) => template.stubs.for_script(script, stub, self.ends.channels(&**keeper)).await?,
            None => Bytes::new(),
        };
        let order = for_one_run(script, &script.own_path(view, premises.workspace.path()), &compiled_stub);
        // First, since a warning from the compiler quotes it.
        self.script.write_all(&script.source)?;
        self.ends.orders.write_all(&order).await
    }

    async fn let_run(&mut self, script: &Script, stub: &Stub, broker: Arc<Broker>) -> io::Result<()> {
        self.seat.attach(broker);
        self.enclosure.create("lib/hermes_tools.py")?.write_all(stub.source.as_bytes())?;
        self.ends.set_stdin(&script.stdin)?;
        self.enclosure.open_transport()?;
        if !self.enclosure.view.absent.is_empty() {
            self.enclosure.keeper.order(Order::Begin)?;
        }
        // If the script was too much to compile, the keeper will tell.
        let _ = self.ends.orders.write_all(b"\n").await;
        Ok(())
    }
}

impl Lease for Waiting {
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
        Box::pin(self.let_run(script, stub, broker))
    }

    fn channels(&mut self) -> (&dyn Cell, Channels<'_>) {
        (&self.enclosure, self.ends.channels(&*self.enclosure.keeper))
    }
}

impl Cell for Enclosure {
    fn premises(&self) -> &Premises {
        &self.premises
    }

    fn workspace_for_run(&self) -> Workspace {
        self.premises.workspace.seen_through(self.snapshot.lock().view.clone())
    }

    fn launcher(&self) -> Box<dyn Launcher> {
        Box::new(Shells::new(self))
    }

    fn spawn(self: Arc<Self>) -> BoxFuture<'static, Result<Member>> {
        Box::pin(Followed::spawn(self))
    }

    fn renew_guards<'a>(&'a self, workspace: Option<&'a Path>) -> BoxFuture<'a, Result<()>> {
        Box::pin(self.renew_view(workspace))
    }

    fn has_forbidden_paths(&self) -> bool {
        self.snapshot.lock().view.has_exceptions()
    }

    fn can_write_to_host(&self) -> bool {
        self.view.entries.iter().any(|(_, access)| *access == Access::Write)
    }
}

impl Enclosure {
    async fn renew_view(&self, workspace: Option<&Path>) -> Result<()> {
        const WHAT: &str = "write the view";
        let is_current = |snapshot: &Snapshot| snapshot.cells_are_current() && snapshot.search_is_current();
        if is_current(&self.snapshot.lock()) {
            self.spells.forget();
            return Ok(());
        }
        let Factory { policy, interpreter, .. } = &*self.factory;
        // What is guarded stays so, whatever a clock says.
        let older = self.snapshot.lock().view.clone();
        let is_own = |path: &Path, made| !older.is_pinned(path) && self.spells.include(made);
        let newer = policy.later_snapshot(&interpreter.folders, workspace, &is_own)?;
        self.spells.forget();
        let gains_guards = |(path, _): &&(PathBuf, _)| newer.view.is_guarded(path) && !self.view.is_guarded(path);
        if policy.tier == Tier::Landlock
            && let Some((path, _)) = newer.view.entries.iter().find(gains_guards)
        {
            return Err(Error::unavailable(format_args!(
                "{} now holds a repository or another protected file, which the landlock tier can guard only in a new session",
                path.display()
            )));
        }
        let view = memory_file("view", &postcard::to_allocvec(&*newer.view).context(WHAT)?).context(WHAT)?;
        self.keeper.open(Order::Renew, &[view.as_fd()]).await?.ready().await?;
        *self.snapshot.lock() = newer;
        Ok(())
    }

    /// Only for use before a script runs, while the private folder is as the keeper made it.
    fn create(&self, name: &str) -> io::Result<File> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        Ok(rustix::fs::openat(&self.private.folder, name, flags, rustix::fs::Mode::from_raw_mode(0o600))?.into())
    }

    /// A socket is served from the start. A folder is watched only once the cell is in use.
    pub(super) fn open_transport(&mut self) -> io::Result<()> {
        if self.transport.is_none() {
            let folder = open_folder(&self.private.folder, Path::new(private::RPC))?;
            let serving = super::mailbox::serve(folder, self.premises.link.clone(), true);
            self.transport = Some(AbortOnDropHandle::new(tokio::spawn(serving)));
        }
        Ok(())
    }
}

fn start_proxy(tier: Tier, fd: OwnedFd) -> io::Result<(Arc<Proxy>, AbortOnDropHandle<()>)> {
    let listener = if tier == Tier::Namespaces { Listener::tcp(fd) } else { Listener::unix(fd) }?;
    let proxy = Arc::<Proxy>::default();
    let serving = proxy.clone();
    let converse = move |socket| pollable(socket).map(|client| serving.clone().converse(client));
    Ok((proxy, AbortOnDropHandle::new(tokio::spawn(listener.accept_all(Proxy::MAX_CONNECTIONS, converse)))))
}

/// The address that the script's stub uses, and the listener behind it, if that is a socket.
fn listen(transport: Transport, fd: Option<OwnedFd>, private: &Path) -> io::Result<(OsString, Option<Listener>)> {
    let within = |scheme: &str, name| [OsStr::new(scheme), private.join(name).as_os_str()].into_iter().collect();
    Ok(match (transport, fd) {
        (Transport::File | Transport::Direct, _) => (within("file:", private::RPC), None),
        (Transport::Uds, Some(fd)) => (within("uds:", private::SOCKET), Some(Listener::unix(fd)?)),
        (Transport::Tcp, Some(fd)) => {
            let address = std::net::SocketAddr::try_from(rustix::net::getsockname(&fd)?)?;
            (format!("tcp:{}", address.port()).into(), Some(Listener::tcp(fd)?))
        }
        (_, None) => return Err(io::Error::other("too many files are open")),
    })
}
