//! The server's side of a cell: builds one, and hands it its script.

use std::ffi::{OsStr, OsString};
use std::fs::File;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use rustix::fs::OFlags;
use tokio::io::{AsyncBufReadExt, AsyncReadExt, AsyncWriteExt, BufReader};
use tokio::net::unix::pipe;
use tokio_util::task::AbortOnDropHandle;
use toolcell_keeper::wire::{self, Order, Report};
use toolcell_keeper::{Access, CellFds, View, private};

use super::factory::Factory;
use super::marshal::Marshal;
use super::startup::{last_words, output_pipe};
use super::{Keeper, Mode};
use crate::broker::Broker;
use crate::error::Context;
use crate::rpc::{self, Link, Transport, socket, wakeups};
use crate::stub::Stub;
use crate::tools::files::Workspace;
use crate::util::{memory_file, open_beneath};
use crate::{Error, Result};

const BUILD_PATIENCE: Duration = Duration::from_secs(30);
/// Besides one for each process or thread: event loops, and connections that are closing.
const SPARE_CONNECTIONS: usize = 64;

#[derive(Clone, Debug, Default)]
pub struct Script {
    /// A source file's bytes.
    pub source: Bytes,
    /// The real path of the file that it came from. The script keeps it, if the cell can read there.
    pub path: Option<PathBuf>,
    pub arguments: Vec<OsString>,
    pub stdin: Bytes,
    /// Whether to report the last expression's value and the open figures.
    pub wants_value: bool,
}

/// Dropping it ends the cell.
pub struct Cell {
    pub keeper: Keeper,
    pub reports: BufReader<pipe::Receiver>,
    /// Not yet watched, so that a short run's output wakes nobody.
    pub stdout: OwnedFd,
    pub stderr: OwnedFd,
    pub workspace: Arc<Workspace>,
    pub private: OwnedFd,
    pub view: Arc<View>,
    orders: wakeups::Writer,
    stdin: Option<File>,
    script: File,
    link: Arc<Link>,
    transport: Option<AbortOnDropHandle<()>>,
    factory: Arc<Factory>,
}

impl Cell {
    /// Returns once the cell is confined and waits for a script. If it `will_wait`, it rehearses first.
    pub(super) async fn build(
        factory: Arc<Factory>,
        view: Arc<View>,
        workspace: Option<PathBuf>,
        will_wait: bool,
    ) -> Result<Cell> {
        const WHAT: &str = "build a cell";
        let Factory { settings, policy, interpreter, template, tasks } = &*factory;
        let plan = factory.plan(&view, workspace.as_deref())?;
        let (keeper_socket, their_keeper) = wire::pair().context(WHAT)?;
        let (control, their_control) = std::os::unix::net::UnixStream::pair().context(WHAT)?;
        let (stdout, their_stdout) = output_pipe().context(WHAT)?;
        let (stderr, mut their_stderr) = output_pipe().context(WHAT)?;
        let merges_output = matches!(settings.mode, Mode::Once { merges_output: true, .. });
        if merges_output {
            their_stderr = their_stdout.try_clone().context(WHAT)?;
        }
        let (stdin, their_stdin) = match &settings.mode {
            Mode::Once { stdin: Some(given), .. } => (None, given.try_clone()),
            _ => memory_file("stdin", b"")
                .map(|file| (file.try_clone().map(OwnedFd::from), file))
                .map(|(theirs, ours)| (Some(ours), theirs))
                .context(WHAT)?,
        };
        let fds = CellFds {
            plan: memory_file("plan", &postcard::to_allocvec(&plan).context(WHAT)?).context(WHAT)?.into(),
            keeper: their_keeper,
            control: their_control.into(),
            stdio: [their_stdin.context(WHAT)?, their_stdout, their_stderr],
        };
        let (reports, mut orders) = wakeups::split(control.into()).context(WHAT)?;
        let mut reports = BufReader::with_capacity(1024, reports);
        let mut keeper = Keeper::new(keeper_socket, tasks.clone()).context(WHAT)?;
        match template {
            Some(template) => template.fork(fds).await?,
            None => {
                orders.write_all(&interpreter.bundle).await.context(WHAT)?;
                keeper.child = Some(toolcell_keeper::spawn_cell(policy.tier, fds).context(WHAT)?);
            }
        }

        let mut handles = match tokio::time::timeout(BUILD_PATIENCE, keeper.receive()).await.context(WHAT)? {
            Some((Report::Ready, handles)) => handles.into_iter(),
            Some((Report::Failed(failure), _)) => return Err(failure.into()),
            _ => return Err(Error::internal("could not build a cell: its keeper died")),
        };
        let (private, root) = handles.next().zip(handles.next()).ok_or("too many files are open").context(WHAT)?;
        let limits = &policy.profile.limits;
        let link = Link::new(limits.message_bytes(), limits.max_concurrency as usize);
        let (address, listener) =
            listen(settings.transport, handles.next(), &plan.private).context("listen for tool calls")?;
        let max_connections = limits.processes as usize + SPARE_CONNECTIONS;
        let transport = listener
            .map(|listener| AbortOnDropHandle::new(tokio::spawn(listener.serve(link.clone(), max_connections))));

        let setup = factory.setup_message(&plan, address, link.token(), will_wait);
        let is_ready = async {
            orders.write_all(&setup).await.is_ok()
                && reports.read_line(&mut String::new()).await.is_ok_and(|read| read > 0)
        };
        last_words(if merges_output { &stdout } else { &stderr }, is_ready).await?;
        let script = create(&private, "script.py").context(WHAT)?;
        let workspace = Arc::new(Workspace::new(root, plan.workspace, view.clone(), &policy.profile));
        Ok(Cell {
            keeper,
            reports,
            orders,
            stdout,
            stderr,
            workspace,
            private,
            view,
            stdin,
            script,
            link,
            transport,
            factory,
        })
    }

    /// Has the cell compile the script, but not yet run it.
    pub(super) async fn offer(&mut self, script: &Script, stub: &Arc<Stub>) -> io::Result<()> {
        let compiled_stub = match memchr::memmem::find(&script.source, b"hermes_tools") {
            Some(_) => self.compile(stub).await?,
            None => Bytes::new(),
        };
        let is_readable = |path: &&Path| self.view.access(path).is_some_and(|access| access != Access::Hidden);
        let order = Marshal::message(vec![
            Marshal::Bytes(&script.source),
            Marshal::text(script.path.as_deref().filter(is_readable).unwrap_or(Path::new(""))),
            Marshal::Tuple(script.arguments.iter().map(Marshal::text).collect()),
            Marshal::Bool(script.wants_value && super::source::may_end_in_value(&script.source)),
            Marshal::Bool(script.wants_value),
            Marshal::Bytes(&compiled_stub),
        ]);
        // First, since a warning from the compiler quotes it.
        self.script.write_all(&script.source)?;
        self.orders.write_all(&order).await
    }

    /// Lets the offered script run. From here on, nothing that the cell says can be trusted.
    pub async fn begin(&mut self, script: &Script, stub: &Stub, broker: Arc<Broker>) -> io::Result<()> {
        self.link.attach(broker);
        create(&self.private, "lib/hermes_tools.py")?.write_all(stub.source.as_bytes())?;
        if let Some(stdin) = self.stdin.as_ref().filter(|_| !script.stdin.is_empty()) {
            stdin.write_all_at(&script.stdin, 0)?;
        }
        if self.factory.settings.transport == Transport::File {
            let folder = open_beneath(&self.private, Path::new(private::RPC), OFlags::DIRECTORY)?;
            self.transport =
                Some(AbortOnDropHandle::new(tokio::spawn(rpc::file::serve(folder, self.link.clone(), true))));
        }
        if !self.view.absent.is_empty() {
            self.keeper.order(Order::Begin)?;
        }
        // If the script was too much to compile, the keeper will tell.
        let _ = self.orders.write_all(b"\n").await;
        Ok(())
    }

    /// The stub's bytecode, or nothing if there is no template to keep it for.
    async fn compile(&mut self, stub: &Arc<Stub>) -> io::Result<Bytes> {
        let Some(template) = &self.factory.template else { return Ok(Bytes::new()) };
        if let Some(code) = template.compiled(stub) {
            return Ok(code);
        }
        self.orders.write_all(&Marshal::message(vec![Marshal::text(&stub.source)])).await?;
        let mut length = String::new();
        self.reports.read_line(&mut length).await?;
        let mut code =
            vec![0; length.trim_end().parse().map_err(|_| io::Error::other("it could not compile hermes_tools"))?];
        self.reports.read_exact(&mut code).await?;
        let code = Bytes::from(code);
        template.remember(stub, code.clone());
        Ok(code)
    }
}

/// Only for use before the script runs, while the private folder is as the keeper made it.
fn create(private: &OwnedFd, path: &str) -> io::Result<File> {
    let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
    Ok(rustix::fs::openat(private, path, flags, rustix::fs::Mode::from_raw_mode(0o600))?.into())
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
