//! Cells that no template forks: each interpreter is started ahead of time, in a private folder of this machine's.
//! The WebAssembly runtime and the native one off Linux are both of this kind.

mod follower;
mod room;

use std::fs::File;
use std::io::{self, Seek, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;
use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt, BufReader};
use tokio_util::task::TaskTracker;
use toolcell_keeper::wire::Order;
use toolcell_keeper::{View, private};

pub use self::follower::Follower;
pub use self::room::{Room, Rooms};
use super::commands::Launcher;
use super::orders::{become_session, for_one_run, read_line};
use super::pool::{Maker, Pools};
use super::stubs::CompiledStubs;
use super::{Cell, Channels, Facts, Keeper, Lease, Member, Mode, Output, Premises, Runner, Runtime, Script, Settings};
use crate::broker::Broker;
use crate::environment::HostDisk;
use crate::error::Context;
use crate::rpc::{Link, Seat};
use crate::sandbox::{Policy, Snapshot, os, real_workspace};
use crate::stub::Stub;
use crate::tools::files::Workspace;
use crate::util::BoxFuture;
use crate::{Error, Result};

/// What differs between such runtimes.
pub trait Starter: Send + Sync {
    fn facts(&self) -> Facts;

    fn snapshot(&self, workspace: Option<&Path>) -> Result<Snapshot>;

    /// A path of the host's, as a script in that room sees it.
    fn seen(&self, _room: &Room, path: &Path) -> PathBuf {
        path.into()
    }

    /// Returns once the interpreter waits for a script.
    fn start(&self, start: Start) -> BoxFuture<'_, Result<Started>>;

    fn launcher(&self, room: Arc<Room>) -> Box<dyn Launcher>;
}

#[cfg_attr(not(feature = "wasm"), expect(dead_code))]
pub struct Start {
    pub room: Arc<Room>,
    pub seat: Arc<Seat>,
    pub stdin: File,
    pub merges_output: bool,
    /// Whether it has time to rehearse, and whether with a tool call.
    pub will_wait: bool,
    pub expects_calls: bool,
}

pub struct Started {
    pub keeper: Follower,
    pub orders: Box<dyn AsyncWrite + Send + Sync + Unpin>,
    pub reports: BufReader<Box<dyn AsyncRead + Send + Sync + Unpin>>,
    pub stdout: Box<dyn Output + Sync>,
    pub stderr: Box<dyn Output + Sync>,
}

pub struct Plain(Arc<Pools<Factory>>);

pub struct Factory {
    starter: Box<dyn Starter>,
    policy: Arc<Policy>,
    settings: Arc<Settings>,
    rooms: Rooms,
    stubs: CompiledStubs,
}

pub struct PlainCell {
    premises: Premises,
    room: Arc<Room>,
    /// The one that it was built with.
    view: Arc<View>,
    snapshot: Mutex<Snapshot>,
    factory: Arc<Factory>,
}

struct PlainRunner {
    started: Started,
    stdin: File,
    had_stdin: bool,
}

/// A cell with its first interpreter.
pub struct Waiting {
    runner: PlainRunner,
    cell: Arc<PlainCell>,
    seat: Arc<Seat>,
    /// The script's and the stub's, which are made ahead.
    files: [File; 2],
    compiled_stub: Bytes,
}

impl Plain {
    /// Starts the first cell too, which proves that it works here.
    pub async fn start(
        starter: Box<dyn Starter>,
        (policy, settings, rooms): (Arc<Policy>, Arc<Settings>, Rooms),
        workspace: Option<&Path>,
    ) -> Result<Arc<dyn Runtime>> {
        let pools = Pools::new(Factory { starter, policy, settings, rooms, stubs: CompiledStubs::default() });
        pools.warm(workspace).await?;
        Ok(Arc::new(Plain(pools)))
    }

    async fn take(&self, workspace: Option<&Path>) -> Result<super::pool::Lease<Factory>> {
        const ATTEMPTS: usize = 4;
        for _ in 0..ATTEMPTS {
            match self.0.take(workspace).await {
                (Ok(lease), _) if self.0.confirm(&lease)? && !lease.runner.started.keeper.has_news() => {
                    return Ok(lease);
                }
                (Err(error), false) => return Err(error),
                _ => {}
            }
        }
        Err(Error::internal("could not build a cell: its interpreter keeps ending, or the workspace keeps changing"))
    }
}

impl Runtime for Plain {
    fn facts(&self) -> Facts {
        self.0.maker.starter.facts()
    }

    fn policy(&self) -> Arc<Policy> {
        self.0.maker.policy.clone()
    }

    fn find_workspace(&self, path: &Path) -> Result<PathBuf> {
        real_workspace(path)
    }

    fn offer<'a>(
        self: Arc<Self>,
        workspace: Option<&'a Path>,
        script: &'a Script,
        stub: &'a Arc<Stub>,
    ) -> BoxFuture<'a, Result<Box<dyn Lease>>> {
        Box::pin(async move {
            let mut lease = self.take(workspace).await?;
            let channels = lease.runner.channels();
            lease.compiled_stub =
                self.0.maker.stubs.for_script(script, stub, channels).await.context("hand the script to its cell")?;
            Ok(Box::new(lease) as _)
        })
    }

    fn open(self: Arc<Self>, workspace: Option<&Path>) -> BoxFuture<'_, Result<(Arc<dyn Cell>, Member)>> {
        Box::pin(async move {
            let Waiting { runner, cell, seat, .. } = self.take(workspace).await?.keep();
            Ok((cell as _, runner.into_member(seat).await?))
        })
    }

    fn snapshot(&self, workspace: Option<&Path>) -> Result<Option<Snapshot>> {
        self.0.maker.starter.snapshot(workspace).map(Some)
    }

    fn shut_down(&self) -> BoxFuture<'_, ()> {
        self.0.close();
        Box::pin(self.0.maker.rooms.close())
    }
}

impl Maker for Factory {
    type Cell = Waiting;

    fn is_warm(&self) -> bool {
        matches!(self.settings.mode, Mode::Warm)
    }

    fn tasks(&self) -> &TaskTracker {
        &self.rooms.tasks
    }

    fn snapshot(&self, workspace: Option<&Path>) -> Result<Snapshot> {
        self.starter.snapshot(workspace)
    }

    fn view_of(waiting: &Waiting) -> &Arc<View> {
        &waiting.cell.view
    }

    async fn build(
        self: Arc<Self>,
        snapshot: Snapshot,
        workspace: Option<PathBuf>,
        will_wait: bool,
    ) -> Result<Waiting> {
        const WHAT: &str = "make a cell's folder";
        let (profile, view) = (&self.policy.profile, snapshot.view.clone());
        let link = Link::new(profile.limits.message_bytes(), profile.limits.max_concurrency as usize);
        let room = self.rooms.make(workspace.clone(), view.clone(), link.clone(), profile).await.context(WHAT)?;
        let disk =
            |host: &Path, path| os::open_ambient(host).map(|folder| Arc::new(HostDisk { folder, path })).context(WHAT);
        // The view names a workspace by its path on the host.
        let named = workspace.unwrap_or_else(|| self.starter.seen(&room, &room.workspace));
        let workspace = Workspace::new(disk(&room.workspace, named)?, view.clone(), profile);
        let private = disk(&room.folder, self.starter.seen(&room, &room.folder))?;
        let create = |name| File::create_new(room.folder.join(name)).context(WHAT);
        let files = [create("script.py".into())?, create(Path::new(private::LIB).join("hermes_tools.py"))?];
        let premises = Premises { workspace, private, link, proxy: None };
        let cell = Arc::new(PlainCell { premises, room, view, snapshot: Mutex::new(snapshot), factory: self });
        let (runner, seat) = cell.start(will_wait).await?;
        Ok(Waiting { runner, cell, seat, files, compiled_stub: Bytes::new() })
    }
}

impl PlainCell {
    async fn start(&self, will_wait: bool) -> Result<(PlainRunner, Arc<Seat>)> {
        const WHAT: &str = "make the script's standard input";
        let Factory { starter, settings, stubs, .. } = &*self.factory;
        let (stdin, seat) = (tempfile::tempfile_in(&self.room.folder).context(WHAT)?, self.premises.link.new_seat());
        let (given, merges_output) = match &settings.mode {
            Mode::Once { stdin, merges_output } => (stdin.as_ref(), *merges_output),
            Mode::Warm => (None, false),
        };
        let theirs = given.unwrap_or(&stdin).try_clone().context(WHAT)?;
        let (room, expects_calls) = (self.room.clone(), !stubs.is_empty());
        let start = Start { room, seat: seat.clone(), stdin: theirs, merges_output, will_wait, expects_calls };
        Ok((PlainRunner { started: starter.start(start).await?, stdin, had_stdin: false }, seat))
    }
}

impl Cell for PlainCell {
    fn premises(&self) -> &Premises {
        &self.premises
    }

    fn workspace_for_run(&self) -> Workspace {
        self.premises.workspace.seen_through(self.room.view())
    }

    fn launcher(&self) -> Box<dyn Launcher> {
        self.factory.starter.launcher(self.room.clone())
    }

    fn spawn(self: Arc<Self>) -> BoxFuture<'static, Result<Member>> {
        Box::pin(async move {
            let (runner, seat) = self.start(false).await?;
            runner.into_member(seat).await
        })
    }

    fn renew_guards<'a>(&'a self, workspace: Option<&'a Path>) -> BoxFuture<'a, Result<()>> {
        Box::pin(async move {
            let mut snapshot = self.snapshot.lock();
            if !snapshot.cells_are_current() || !snapshot.search_is_current() {
                *snapshot = self.factory.starter.snapshot(workspace)?;
                self.room.set_view(snapshot.view.clone());
            }
            Ok(())
        })
    }

    /// Its guards go by names, so no such path can be made.
    fn has_forbidden_paths(&self) -> bool {
        false
    }

    fn can_write_to_host(&self) -> bool {
        true
    }
}

impl PlainRunner {
    async fn into_member(mut self, seat: Arc<Seat>) -> Result<Member> {
        let Started { orders, reports, .. } = &mut self.started;
        orders.write_all(&become_session()).await.and(read_line(reports).await).context("start a session")?;
        Ok(Member::new(Box::new(self), seat))
    }
}

impl Runner for PlainRunner {
    fn keeper(&self) -> &dyn Keeper {
        &self.started.keeper
    }

    fn channels(&mut self) -> Channels<'_> {
        let Started { keeper, orders, reports, stdout, stderr } = &mut self.started;
        Channels { keeper, orders, reports, stdout: &mut **stdout, stderr: &mut **stderr }
    }

    fn set_stdin(&mut self, content: &[u8]) -> io::Result<()> {
        if std::mem::replace(&mut self.had_stdin, !content.is_empty()) || self.had_stdin {
            // The interpreter shares the offset.
            let mut file = &self.stdin;
            file.set_len(0).and(file.rewind()).and(file.write_all(content)).and(file.rewind())?;
        }
        Ok(())
    }

    fn take_checkpoint(&mut self) {}

    fn has_checkpoint(&self) -> bool {
        false
    }

    fn wake_checkpoint(&mut self, _: bool) -> BoxFuture<'_, Result<Box<dyn Runner>>> {
        Box::pin(async { Err(Error::invalid("a session can be forked only with --runtime native, on Linux")) })
    }

    fn hibernate(&mut self) -> BoxFuture<'_, ()> {
        Box::pin(async {})
    }
}

impl Lease for Waiting {
    fn cell(&self) -> &dyn Cell {
        &*self.cell
    }

    fn lower_memory(&self, bytes: u64) -> BoxFuture<'_, Result<()>> {
        Box::pin(async move { self.runner.keeper().order(Order::LowerMemory(bytes)).context("lower the memory limit") })
    }

    fn begin<'a>(
        &'a mut self,
        script: &'a Script,
        stub: &'a Stub,
        broker: Arc<Broker>,
    ) -> BoxFuture<'a, io::Result<()>> {
        Box::pin(async {
            self.seat.attach(broker);
            self.files[0].write_all(&script.source).and(self.files[1].write_all(stub.source.as_bytes()))?;
            self.runner.set_stdin(&script.stdin)?;
            let PlainCell { room, view, factory, .. } = &*self.cell;
            let path = script.own_path(view, &room.workspace);
            let path = if path == Path::new("") { path } else { factory.starter.seen(room, &path) };
            let mut order = for_one_run(script, &path, &self.compiled_stub);
            order.push(b'\n');
            // If it has ended, its keeper will tell.
            let _ = self.runner.started.orders.write_all(&order).await;
            Ok(())
        })
    }

    fn channels(&mut self) -> (&dyn Cell, Channels<'_>) {
        (&*self.cell, self.runner.channels())
    }
}
