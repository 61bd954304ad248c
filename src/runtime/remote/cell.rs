//! The server's side of a cell in another place.

use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde::Deserialize;
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::task::JoinSet;
use tokio::time::timeout;
use toolcell_keeper::{Access, private};

use super::Site;
use super::disk::FarDisk;
use super::guards::Guards;
use super::line::Line;
use super::runner::{FarRunner, FarShells};
use super::stream::{Reader, Writer};
use crate::broker::Broker;
use crate::environment::backends::unreachable;
use crate::error::Context;
use crate::network::Proxy;
use crate::rpc::{self, Link, Seat};
use crate::runtime::commands::Launcher;
use crate::runtime::marshal::Marshal;
use crate::runtime::member::WAKE_PATIENCE;
use crate::runtime::orders::{Setup, become_session, for_one_run, read_line};
use crate::runtime::variables;
use crate::runtime::{Cell, Channels, Lease, Member, Mode, Premises, Runner, Script};
use crate::stub::Stub;
use crate::tools::files::Workspace;
use crate::util::BoxFuture;
use crate::{Error, Result};

/// The streams that every cell has.
const CALLS: u32 = 1;
const CONNECTIONS: u32 = 2;

/// What a far keeper says of itself when it is ready.
#[derive(Clone, Debug, Deserialize)]
pub struct Greeting {
    pub private: PathBuf,
    pub workspace: PathBuf,
    pub python: PathBuf,
    pub version: String,
    pub python_path: Option<String>,
    pub has_checkpoints: bool,
    /// Whether its place may serve another cell afterwards.
    pub is_reusable: bool,
}

/// Dropping it ends the cell.
pub struct FarCell {
    pub line: Arc<Line>,
    pub guards: Arc<Guards>,
    pub greeting: Greeting,
    premises: Premises,
    site: Arc<Site>,
}

/// A cell with its first interpreter.
pub struct Waiting {
    runner: FarRunner,
    pub cell: Arc<FarCell>,
    seat: Arc<Seat>,
}

impl Waiting {
    /// If it `will_wait`, it rehearses first.
    pub async fn new(
        site: Arc<Site>,
        line: Arc<Line>,
        greeting: Greeting,
        guards: Arc<Guards>,
        will_wait: bool,
    ) -> Self {
        let profile = &site.policy.profile;
        let disk =
            |name, path: &Path, writing| Arc::new(FarDisk { line: line.clone(), name, path: path.into(), writing });
        let is_throw_away = greeting.workspace.starts_with(&greeting.private);
        let writing = if is_throw_away { Arc::default() } else { site.writing.clone() };
        let workspace =
            Workspace::new(disk("workspace", &greeting.workspace, writing), guards.snapshot.view.clone(), profile);
        let link = Link::new(profile.limits.message_bytes(), profile.limits.max_concurrency as usize);
        let (requests, replies) = line.stream(CALLS);
        tokio::spawn(line.ended.clone().run_until_cancelled_owned(rpc::relay::serve(requests, replies, link.clone())));
        let proxy = site.has_proxy().then(Arc::<Proxy>::default);
        if let Some(proxy) = proxy.clone() {
            let serving = serve_proxy(line.clone(), line.reader(CONNECTIONS), proxy);
            tokio::spawn(line.ended.clone().run_until_cancelled_owned(serving));
        }
        let premises = Premises { workspace, private: disk("private", &greeting.private, Arc::default()), link, proxy };
        let cell = Arc::new(FarCell { line, guards, greeting, premises, site });
        let (runner, seat) = cell.start_interpreter(will_wait).await;
        Waiting { runner, cell, seat }
    }

    pub async fn into_session(self) -> Result<(Arc<dyn Cell>, Member)> {
        Ok((self.cell, into_member(self.runner, self.seat).await?))
    }
}

async fn into_member(mut runner: FarRunner, seat: Arc<Seat>) -> Result<Member> {
    const WHAT: &str = "start a new interpreter";
    let Channels { keeper, orders, mut reports, stderr, .. } = runner.channels();
    let greet = async { orders.write_all(&become_session()).await.and(read_line(&mut reports).await) };
    if timeout(WAKE_PATIENCE, greet).await.context(WHAT)?.is_ok() {
        return Ok(Member::new(Box::new(runner), seat));
    }
    let mut said = Vec::new();
    stderr.drain(&mut said);
    let its_own = || Error::internal(format_args!("could not {WHAT}: {}", String::from_utf8_lossy(&said).trim()));
    Err(keeper.loss().map_or_else(its_own, unreachable))
}

impl FarCell {
    async fn start_interpreter(self: &Arc<Self>, will_wait: bool) -> (FarRunner, Arc<Seat>) {
        let (mut runner, seat) = (FarRunner::new(self.clone()), self.premises.link.new_seat());
        let (has_pipe, merges_output) = match &self.site.settings.mode {
            Mode::Once { stdin, merges_output } => (stdin.is_some(), *merges_output),
            Mode::Warm => (false, false),
        };
        self.line.tell("spawn", [runner.keeper.process.id(), Marshal::Bool(has_pipe), Marshal::Bool(merges_output)]);
        let variables = self.greeting.python_path.iter().map(|path| ("PYTHONPATH".into(), path.into())).collect();
        let address = format!("file:{}", self.greeting.private.join(private::RPC).display());
        let Greeting { private, workspace, .. } = &self.greeting;
        let (address, token) = (address.as_ref(), seat.token());
        let setup = Setup { private, workspace, variables, address, token, will_wait, expects_calls: false };
        // If it has ended, its keeper will tell.
        let _ = runner.orders.write_all(&setup.message()).await;
        (runner, seat)
    }
}

impl Cell for FarCell {
    fn premises(&self) -> &Premises {
        &self.premises
    }

    fn launcher(&self) -> Box<dyn Launcher> {
        let mut variables = variables::for_commands(&self.greeting.private);
        if !self.site.has_own_home() {
            variables.remove(std::ffi::OsStr::new("GIT_CONFIG_SYSTEM"));
        }
        variables.extend(variables::of_profile(&self.site.policy));
        Box::new(FarShells { line: self.line.clone(), guards: self.guards.clone(), variables })
    }

    fn spawn(self: Arc<Self>) -> BoxFuture<'static, Result<Member>> {
        Box::pin(async move {
            let (runner, seat) = self.start_interpreter(false).await;
            into_member(runner, seat).await
        })
    }

    fn renew_guards<'a>(&'a self, _: Option<&'a Path>) -> BoxFuture<'a, Result<()>> {
        self.guards.enforce(&self.line);
        Box::pin(async { self.line.check().map_err(unreachable) })
    }

    fn has_forbidden_paths(&self) -> bool {
        self.guards.snapshot.view.has_exceptions()
    }

    fn can_write_to_host(&self) -> bool {
        self.guards.snapshot.view.entries.iter().any(|(_, access)| *access == Access::Write)
    }
}

impl Drop for FarCell {
    fn drop(&mut self) {
        self.line.close();
    }
}

impl Lease for Waiting {
    fn cell(&self) -> &dyn Cell {
        &*self.cell
    }

    fn lower_memory(&self, bytes: u64) -> BoxFuture<'_, Result<()>> {
        self.cell.line.tell("lower_memory", [Marshal::Number(bytes)]);
        Box::pin(async { Ok(()) })
    }

    fn begin<'a>(
        &'a mut self,
        script: &'a Script,
        stub: &'a Stub,
        broker: Arc<Broker>,
    ) -> BoxFuture<'a, io::Result<()>> {
        Box::pin(async {
            let FarCell { line, guards, greeting, site, .. } = &*self.cell;
            self.seat.attach(broker);
            for (name, content) in [("script.py", &script.source[..]), ("lib/hermes_tools.py", stub.source.as_bytes())]
            {
                line.tell("create", [Marshal::text(name), Marshal::Bytes(content)]);
            }
            self.runner.set_stdin(&script.stdin)?;
            if let Mode::Once { stdin: Some(given), .. } = &site.settings.mode {
                let (_, writer) = line.stream(self.runner.keeper.process.id + FarRunner::STDIN);
                tokio::spawn(pass_on(given.try_clone()?, writer));
            }
            let mut order = for_one_run(script, &script.own_path(&guards.snapshot.view, &greeting.workspace), &[]);
            order.push(b'\n');
            let _ = self.runner.orders.write_all(&order).await;
            Ok(())
        })
    }

    fn channels(&mut self) -> (&dyn Cell, Channels<'_>) {
        (&*self.cell, self.runner.channels())
    }
}

async fn pass_on(stdin: std::fs::File, mut writer: Writer) -> io::Result<u64> {
    tokio::io::copy(&mut tokio::fs::File::from_std(stdin), &mut writer).await
}

/// The far keeper sends a byte for each connection to the proxy's address, and takes it up when it is given a stream.
async fn serve_proxy(line: Arc<Line>, mut arrivals: Reader, proxy: Arc<Proxy>) {
    let mut connections = JoinSet::new();
    while arrivals.read_u8().await.is_ok() {
        while connections.try_join_next().is_some() {}
        if connections.len() >= Proxy::MAX_CONNECTIONS {
            connections.join_next().await;
        }
        let connection = line.hold();
        let (reader, writer) = line.stream(connection.id);
        line.tell("accept", [connection.id()]);
        let conversation = proxy.clone().converse(tokio::io::join(reader, writer));
        connections.spawn(async { (conversation.await, drop(connection)) });
    }
}
