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
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio_util::task::AbortOnDropHandle;
use toolcell_keeper::wire::{self, Order};
use toolcell_keeper::{Access, CellFds, View, private};

use super::ends::read_line;
use super::factory::Factory;
use super::marshal::Marshal;
use super::source::{may_end_in_value, mentions_tools};
use super::spells::Spells;
use super::startup::last_words;
use super::{Ends, Keeper, Mode};
use crate::broker::Broker;
use crate::error::Context;
use crate::network::Proxy;
use crate::rpc::{self, Link, Seat, Transport, socket};
use crate::sandbox::{Snapshot, Tier};
use crate::stub::Stub;
use crate::tools::files::Workspace;
use crate::util::{memory_file, open_beneath};
use crate::{Error, Result};

/// Besides one for each process or thread: event loops, and connections that are closing.
const SPARE_CONNECTIONS: usize = 64;

#[derive(Clone, Debug, Default)]
pub struct Script {
    /// A source file's bytes.
    pub source: Bytes,
    /// The file that it came from: a real path, which it keeps if the cell can read there, or a name in the workspace.
    pub path: Option<PathBuf>,
    pub arguments: Vec<OsString>,
    pub stdin: Bytes,
    /// Whether to report the last expression's value and the open figures.
    pub wants_value: bool,
    /// Whether a top-level `await` is a syntax error, as it is to `python`.
    pub refuses_await: bool,
    /// Python that defines names for it.
    pub prelude: String,
}

/// What a waiting cell is wanted for.
#[derive(Clone, Copy)]
pub enum Offer<'a> {
    Script(&'a Script, &'a Arc<Stub>),
    Session,
}

/// A cell with its first interpreter.
pub struct Cell {
    pub enclosure: Enclosure,
    pub ends: Ends,
    pub(super) seat: Arc<Seat>,
    script: File,
}

/// What all of a cell's interpreters share. Dropping it ends the cell.
pub struct Enclosure {
    pub keeper: Arc<Keeper>,
    pub workspace: Workspace,
    pub private: Arc<OwnedFd>,
    /// As a script sees it.
    pub private_path: PathBuf,
    /// The view that it was built with.
    pub view: Arc<View>,
    /// The newest, in a session.
    pub(super) snapshot: Mutex<Snapshot>,
    pub(super) address: OsString,
    pub(super) link: Arc<Link>,
    pub(super) factory: Arc<Factory>,
    pub proxy: Option<Arc<Proxy>>,
    pub(super) spells: Arc<Spells>,
    transport: Option<AbortOnDropHandle<()>>,
    _proxying: Option<AbortOnDropHandle<()>>,
}

impl Cell {
    /// Returns once the cell is confined and waits for a script. If it `will_wait`, it rehearses first.
    pub(super) async fn build(
        factory: Arc<Factory>,
        snapshot: Snapshot,
        workspace: Option<PathBuf>,
        will_wait: bool,
    ) -> Result<Cell> {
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
            stdin = given.try_clone().context(WHAT)?;
        }
        let fds = CellFds {
            plan: memory_file("plan", &postcard::to_allocvec(&plan).context(WHAT)?).context(WHAT)?.into(),
            keeper: their_keeper,
            control,
            stdio: [stdin, stdout, stderr],
        };
        let mut keeper = Keeper::new(keeper_socket, tasks.clone()).context(WHAT)?;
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
        let workspace = Workspace::new(root, plan.workspace, view.clone(), &policy.profile);
        let (seat, private_path, snapshot) = (link.new_seat(), plan.private, Mutex::new(snapshot));
        let (keeper, private) = (Arc::new(keeper), Arc::new(private));
        let enclosure = Enclosure {
            keeper,
            workspace,
            private,
            private_path,
            view,
            snapshot,
            address,
            link,
            factory,
            proxy,
            spells: Arc::default(),
            transport,
            _proxying,
        };

        let setup = enclosure.factory.setup_message(&enclosure, seat.token(), will_wait);
        let Ends { orders, reports, stdout, stderr, .. } = &mut ends;
        let is_ready = async { orders.write_all(&setup).await.is_ok() && read_line(reports).await.is_ok() };
        last_words(if merges_output { stdout } else { stderr }, is_ready).await?;
        let script = enclosure.create("script.py").context(WHAT)?;
        Ok(Cell { enclosure, ends, seat, script })
    }

    /// Has the cell compile the script, but not yet run it.
    pub(super) async fn offer(&mut self, offer: Offer<'_>) -> io::Result<()> {
        let Offer::Script(script, stub) = offer else {
            self.ends.orders.write_all(&Marshal::message(Vec::new())).await?;
            return read_line(&mut self.ends.reports).await.map(drop);
        };
        let compiled_stub = match mentions_tools(&script.source) || mentions_tools(script.prelude.as_bytes()) {
            true => self.compile(stub).await?,
            false => Bytes::new(),
        };
        let Enclosure { view, workspace, .. } = &self.enclosure;
        let is_readable =
            |path: &&PathBuf| path.is_relative() || view.access(path).is_some_and(|access| access != Access::Hidden);
        let path = script.path.as_ref().filter(is_readable).map(|path| workspace.path.join(path)).unwrap_or_default();
        let order = Marshal::message(vec![
            Marshal::Bytes(&script.source),
            Marshal::text(&path),
            Marshal::Tuple(script.arguments.iter().map(Marshal::text).collect()),
            Marshal::Bool(script.wants_value && may_end_in_value(&script.source)),
            Marshal::Bool(script.wants_value),
            Marshal::Bytes(&compiled_stub),
            Marshal::Bool(script.refuses_await),
            Marshal::text(&script.prelude),
        ]);
        // First, since a warning from the compiler quotes it.
        self.script.write_all(&script.source)?;
        self.ends.orders.write_all(&order).await
    }

    /// Lets the offered script run. From here on, nothing that the cell says can be trusted.
    pub async fn begin(&mut self, script: &Script, stub: &Stub, broker: Arc<Broker>) -> io::Result<()> {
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

    /// The stub's bytecode, or nothing if there is no template to keep it for.
    async fn compile(&mut self, stub: &Arc<Stub>) -> io::Result<Bytes> {
        let Some(template) = &self.enclosure.factory.template else { return Ok(Bytes::new()) };
        if let Some(code) = template.compiled(stub) {
            return Ok(code);
        }
        let Ends { orders, reports, .. } = &mut self.ends;
        orders.write_all(&Marshal::message(vec![Marshal::text(&stub.source)])).await?;
        let length = read_line(reports).await.ok().and_then(|line| line.parse().ok());
        let mut code = vec![0; length.ok_or_else(|| io::Error::other("it could not compile hermes_tools"))?];
        reports.read_exact(&mut code).await?;
        let code = Bytes::from(code);
        template.remember(stub, code.clone());
        Ok(code)
    }
}

impl Enclosure {
    /// The file tools' way to the workspace, for one run.
    pub fn workspace_for_run(&self) -> Workspace {
        self.workspace.seen_through(self.snapshot.lock().view.clone())
    }

    /// Brings a session's guards up to date with the host's files. `workspace` is `None` if it is a throw-away one.
    pub async fn renew_guards(&self, workspace: Option<&Path>) -> Result<()> {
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

    /// Whether there are paths that a script may not make.
    pub fn has_forbidden_paths(&self) -> bool {
        self.snapshot.lock().view.has_exceptions()
    }

    /// Only for use before a script runs, while the private folder is as the keeper made it.
    fn create(&self, name: &str) -> io::Result<File> {
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        Ok(rustix::fs::openat(&self.private, name, flags, rustix::fs::Mode::from_raw_mode(0o600))?.into())
    }

    /// A socket is served from the start. A folder is watched only once the cell is in use.
    pub(super) fn open_transport(&mut self) -> io::Result<()> {
        if self.transport.is_none() {
            let folder = open_beneath(&self.private, Path::new(private::RPC), OFlags::DIRECTORY)?;
            let serving = rpc::file::serve(folder, self.link.clone(), true);
            self.transport = Some(AbortOnDropHandle::new(tokio::spawn(serving)));
        }
        Ok(())
    }
}

fn start_proxy(tier: Tier, fd: OwnedFd) -> io::Result<(Arc<Proxy>, AbortOnDropHandle<()>)> {
    let listener = if tier == Tier::Namespaces { socket::Listener::tcp(fd) } else { socket::Listener::unix(fd) }?;
    let proxy = Arc::<Proxy>::default();
    Ok((proxy.clone(), AbortOnDropHandle::new(tokio::spawn(proxy.serve(listener)))))
}

/// The address that the script's stub uses, and the listener behind it, if that is a socket.
fn listen(
    transport: Transport,
    fd: Option<OwnedFd>,
    private: &Path,
) -> io::Result<(OsString, Option<socket::Listener>)> {
    let within = |scheme: &str, name| [OsStr::new(scheme), private.join(name).as_os_str()].into_iter().collect();
    Ok(match (transport, fd) {
        (Transport::File, _) => (within("file:", private::RPC), None),
        (Transport::Uds, Some(fd)) => (within("uds:", private::SOCKET), Some(socket::Listener::unix(fd)?)),
        (Transport::Tcp, Some(fd)) => {
            let address = std::net::SocketAddr::try_from(rustix::net::getsockname(&fd)?)?;
            (format!("tcp:{}", address.port()).into(), Some(socket::Listener::tcp(fd)?))
        }
        (_, None) => return Err(io::Error::other("too many files are open")),
    })
}
