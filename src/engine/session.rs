//! A session's life: open, fork, reset, narrow, expire, close. `session_run.rs` has its runs.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};
use std::time::Duration;

use parking_lot::Mutex;
use tokio::sync::{MappedMutexGuard, MutexGuard, Notify, OwnedSemaphorePermit};
use tokio::time::Instant;
use tokio_util::sync::CancellationToken;
use toolcell_keeper::private;

use super::queue::Ticket;
use super::setting::Setting;
use super::{Engine, Folder, Owner, leftovers};
use crate::broker::{Allowlist, Decisions, Source, not_granted};
use crate::error::Context;
use crate::runtime::{Cell, Member};
use crate::sandbox::Limits;
use crate::terminal::Terminal;
use crate::tools::Toolbox;
use crate::tools::files::transfer::{self, Files};
use crate::util::{RESULT_HEAD_START, random_hex};
use crate::{Error, ErrorKind, Result};

/// With more sessions than this, one that has not been used for `DROWSY` hibernates.
const CROWD: usize = 32;
const DROWSY: Duration = Duration::from_secs(1);

pub struct SessionOptions {
    pub owner: Owner,
    /// What kind of client it serves, which decides the toolsets that it may have.
    pub source: Option<String>,
    pub allowlist: Arc<Allowlist>,
    /// What that was made from.
    pub toolbox: Arc<Toolbox>,
    /// Whether `allowlist` is also a bound on the tools that its runs bring.
    pub is_narrowed: bool,
    pub folder: Folder,
    pub files: Files,
    pub checkpoints: bool,
    /// At most the engine's.
    pub idle_seconds: Option<f64>,
}

/// What a session shares with its forks.
pub(super) struct Family {
    pub cell: Arc<dyn Cell>,
    pub is_throw_away: bool,
    pub checkpoints: bool,
    pub decisions: Arc<Decisions>,
    allowlist: Mutex<Arc<Allowlist>>,
    toolbox: Arc<Toolbox>,
    /// Whether a run has brought tools of its own.
    pub has_other_tools: AtomicBool,
    source: Option<String>,
    idle: Duration,
    /// The last number that was given to a script or a fork.
    pub last_number: AtomicU64,
    open: AtomicUsize,
}

pub struct Session {
    pub id: String,
    pub(super) owner: Owner,
    pub(super) engine: Arc<Engine>,
    pub(super) family: Arc<Family>,
    /// The folder of its artifacts.
    pub(super) out: String,
    /// Its runs and forks take turns at this. `None` once it has ended.
    member: tokio::sync::Mutex<Option<Member>>,
    pub(super) terminal: Option<Arc<Terminal>>,
    /// The number of the last notice that `unheard_notices` has given.
    pub(super) heard: Mutex<u64>,
    last_used: Mutex<Instant>,
    /// The requests in progress that do not hold `member`.
    users: AtomicUsize,
    is_used: Notify,
    was_last: AtomicBool,
    /// Its place in the table, or why it has ended.
    standing: Mutex<Result<OwnedSemaphorePermit>>,
    pub(super) ended: CancellationToken,
}

pub(super) struct InUse<'a>(&'a Session);

impl Drop for InUse<'_> {
    fn drop(&mut self) {
        self.0.users.fetch_sub(1, Relaxed);
        self.0.touch();
    }
}

impl Engine {
    pub async fn open_session(self: &Arc<Self>, ticket: Ticket, options: SessionOptions) -> Result<Arc<Session>> {
        let SessionOptions { owner, source, allowlist, toolbox, is_narrowed, folder, files, checkpoints, idle_seconds } =
            options;
        let ceiling = self.sessions.idle;
        let idle = idle_seconds.map_or(Ok(ceiling), |seconds| Limits::timeout(seconds).blame("idle_timeout"))?;
        if idle > ceiling {
            return Err(Error::invalid(format_args!(
                "idle_timeout is above this server's {} s; raise that with --session-idle",
                ceiling.as_secs_f64()
            )));
        }
        transfer::check_names("files", files.iter().map(|(name, _)| name.as_str()))?;
        let (place, workspace) = (self.sessions.reserve()?, self.workspace_for(&folder)?);
        let (user, _turn) = (ticket.user(), ticket.turn().await);
        let (cell, member) = self.runtime.clone().open(workspace.as_deref()).await?;
        transfer::put(&cell.premises().workspace, files, workspace.is_none()).await?;
        let Setting { terminal, decisions, .. } =
            self.setting(&*cell, self.limits().memory_mb, user, workspace.as_deref());
        if is_narrowed {
            decisions.narrowing.narrow(&allowlist.names().map(Into::into).collect::<Vec<_>>());
        }
        let family = Family {
            cell,
            is_throw_away: workspace.is_none(),
            checkpoints: checkpoints && self.facts.has_checkpoints,
            decisions,
            allowlist: Mutex::new(allowlist),
            toolbox,
            source,
            idle,
            has_other_tools: false.into(),
            last_number: 0.into(),
            open: 0.into(),
        };
        Ok(Session::start(self.clone(), owner, Arc::new(family), private::OUT.into(), (member, terminal, place)))
    }
}

impl Session {
    fn start(
        engine: Arc<Engine>,
        owner: Owner,
        family: Arc<Family>,
        out: String,
        (member, terminal, place): (Member, Option<Arc<Terminal>>, OwnedSemaphorePermit),
    ) -> Arc<Session> {
        family.open.fetch_add(1, Relaxed);
        let session = Arc::new(Session {
            id: random_hex::<16>(),
            owner,
            engine,
            family,
            out,
            member: Some(member).into(),
            terminal,
            heard: Mutex::new(0),
            last_used: Mutex::new(Instant::now()),
            users: 0.into(),
            is_used: Notify::new(),
            was_last: false.into(),
            standing: Mutex::new(Ok(place)),
            ended: CancellationToken::new(),
        });
        session.engine.sessions.add(session.clone());
        session.rest();
        tokio::spawn(session.clone().tend());
        session
    }

    /// `None` if it is a throw-away one.
    pub(super) fn workspace(&self) -> Option<&std::path::Path> {
        (!self.family.is_throw_away).then_some(self.family.cell.premises().workspace.path())
    }

    pub fn source(&self) -> Option<&str> {
        self.family.source.as_deref()
    }

    /// It follows the services' changing tools. What it was narrowed to still holds.
    pub fn allowlist(&self) -> Result<Arc<Allowlist>> {
        let Family { toolbox, decisions, allowlist, .. } = &*self.family;
        let mut allowlist = allowlist.lock();
        if allowlist.version != toolbox.servers.version() {
            let own = allowlist.tools().iter().filter(|tool| matches!(tool.source, Source::Caller));
            let newer = toolbox.allowlist(&own.cloned().collect::<Vec<_>>(), None, self.source())?;
            *allowlist = Arc::new(newer).filtered(|name| decisions.narrowing.admits(name))?;
        }
        Ok(allowlist.clone())
    }

    /// Takes away every tool but these, from its forks and from its runs in progress too.
    pub fn narrow(&self, allow: &[String]) -> Result<()> {
        let mut allowlist = self.family.allowlist.lock();
        let (narrowing, has_other_tools) = (&self.family.decisions.narrowing, &self.family.has_other_tools);
        let may_be_granted =
            |name: &str| allowlist.get(name).is_some() || has_other_tools.load(Relaxed) && narrowing.admits(name);
        if let Some(name) = allow.iter().find(|name| !may_be_granted(name)) {
            return Err(not_granted(name));
        }
        narrowing.narrow(allow);
        *allowlist = allowlist.filtered(|name| narrowing.admits(name))?;
        Ok(())
    }

    /// A second session with the variables that this one has once its earlier runs have ended.
    pub async fn fork(self: &Arc<Self>, _ticket: Ticket) -> Result<Arc<Session>> {
        let place = self.engine.sessions.reserve()?;
        let mut member = self.member().await?;
        self.revive(&mut member).await?;
        if member.has_changed || member.has_company || !member.runner.has_checkpoint() {
            member.take_checkpoint();
        }
        let forked = member.wake_checkpoint(&*self.family.cell, true).await;
        self.rest();
        let out = format!("{}-{}", private::OUT, self.family.last_number.fetch_add(1, Relaxed) + 1);
        let environment = || self.family.cell.environment(self.engine.policy.clone(), self.engine.limits().memory_mb);
        let terminal = self.terminal.as_ref().map(|terminal| terminal.fork(environment()));
        Ok(Session::start(
            self.engine.clone(),
            self.owner.clone(),
            self.family.clone(),
            out,
            (forked?, terminal, place),
        ))
    }

    /// Starts again in a new interpreter, with the same files.
    pub async fn reset(self: &Arc<Self>, _ticket: Ticket) -> Result<()> {
        let mut slot = self.member.lock().await;
        self.check_open()?;
        // The old one goes first, since the cell may have no room for both.
        if let Some(old) = slot.take() {
            old.end(self.family.open.load(Relaxed) == 1).await;
        }
        let spawned = self.family.cell.clone().spawn().await;
        *slot = Some(spawned.map_err(|error| self.lose(&error.message))?);
        self.rest();
        Ok(())
    }

    /// Cancels its runs. Returns the names of the files that go with it.
    pub async fn close(&self) -> Vec<String> {
        self.end("the session was closed".into());
        self.release().await
    }

    /// Looks after it while it is not in use.
    async fn tend(self: Arc<Self>) {
        let idle = self.family.idle;
        let tend = async {
            loop {
                let used = *self.last_used.lock();
                let Some(mut slot) = self.stays_unused(used, DROWSY.min(idle)).await else { continue };
                if let Some(member) = slot.as_mut().filter(|member| !member.has_company)
                    && self.engine.sessions.len() > CROWD
                {
                    member.hibernate().await;
                }
                let used_again = self.is_used.notified();
                drop(slot);
                tokio::select! {
                    biased;
                    () = used_again => {}
                    unused = self.stays_unused(used, idle) => if unused.is_some() {
                        return self.end(format!("the session expired after {} s without use", idle.as_secs_f64()));
                    }
                }
            }
        };
        if self.ended.run_until_cancelled(tend).await.is_some() {
            self.release().await;
        }
    }

    /// Waits until `time` after it was `used`, and if it has not been since, keeps others from using it.
    async fn stays_unused(&self, used: Instant, time: Duration) -> Option<MutexGuard<'_, Option<Member>>> {
        tokio::time::sleep_until(used + time).await;
        let slot = self.member.lock().await;
        if self.users.load(Relaxed) > 0 {
            self.touch();
        }
        (*self.last_used.lock() == used).then_some(slot)
    }

    /// Ends it because its interpreter cannot be had back.
    pub(super) fn lose(&self, cause: &str) -> Error {
        self.end(format!("the session was lost, with its variables: {cause}"))
    }

    fn end(&self, why: String) -> Error {
        let mut standing = self.standing.lock();
        let error = standing.as_ref().err().cloned().unwrap_or_else(|| Error::new(ErrorKind::Gone, why));
        if std::mem::replace(&mut *standing, Err(error.clone())).is_ok() {
            self.was_last.store(self.family.open.fetch_sub(1, Relaxed) == 1, Relaxed);
        }
        self.engine.sessions.remove(self, error.clone());
        self.ended.cancel();
        error
    }

    async fn release(&self) -> Vec<String> {
        if let Some(terminal) = &self.terminal {
            terminal.close().await;
        }
        let Some(member) = self.member.lock().await.take() else { return Vec::new() };
        let Family { cell, is_throw_away, .. } = &*self.family;
        let is_last = self.was_last.load(Relaxed);
        member.end(is_last).await;
        if !is_last {
            leftovers::remove_outputs(&cell.premises().private, &self.out).await;
        }
        if is_last && *is_throw_away { leftovers::discarded(&cell.premises().workspace.disk).await } else { Vec::new() }
    }

    fn check_open(&self) -> Result<()> {
        self.standing.lock().as_ref().map(drop).map_err(Clone::clone)
    }

    pub(super) fn setting(&self) -> Setting<'_> {
        Setting { cell: &*self.family.cell, terminal: self.terminal.clone(), decisions: self.family.decisions.clone() }
    }

    /// `work` ends soon after `cancel`.
    pub(super) async fn cancel_at_its_end<T>(&self, cancel: CancellationToken, work: impl Future<Output = T>) -> T {
        let mut work = std::pin::pin!(work);
        tokio::select! { biased; outcome = &mut work => return outcome, () = self.ended.cancelled() => cancel.cancel() }
        work.await
    }

    /// Keeps it from expiring.
    pub(super) fn in_use(&self) -> Result<InUse<'_>> {
        self.check_open()?;
        self.users.fetch_add(1, Relaxed);
        Ok(InUse(self))
    }

    pub(super) fn touch(&self) {
        *self.last_used.lock() = Instant::now();
        self.is_used.notify_waiters();
    }

    /// Waits for its earlier requests.
    pub(super) async fn member(&self) -> Result<MappedMutexGuard<'_, Member>> {
        let slot = self.member.lock().await;
        self.check_open()?;
        MutexGuard::try_map(slot, Option::as_mut).map_err(|_| self.lose("its reset was cut short"))
    }

    /// Restores an interpreter that has died since its last run. Says whether it had.
    pub(super) async fn revive(&self, member: &mut Member) -> Result<bool> {
        if !member.runner.keeper().has_news() {
            return Ok(false);
        } else if let Some(loss) = member.runner.keeper().loss() {
            return Err(self.lose(&format!("{loss}; the script did not run")));
        }
        let woken =
            if member.has_changed { None } else { member.wake_checkpoint(&*self.family.cell, false).await.ok() };
        *member = woken.ok_or_else(|| self.lose("its interpreter died between runs, or was stopped at a limit"))?;
        Ok(true)
    }

    /// Notes that it was used, and takes its next checkpoint once the answer is on its way.
    pub(super) fn rest(self: &Arc<Self>) {
        self.touch();
        if self.family.checkpoints {
            let session = self.clone();
            tokio::spawn(async move {
                tokio::time::sleep(RESULT_HEAD_START).await;
                if let Ok(mut slot) = session.member.try_lock() {
                    slot.iter_mut().filter(|member| member.has_changed).for_each(Member::take_checkpoint);
                }
            });
        }
    }
}
