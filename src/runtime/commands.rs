//! A cell as an environment: its keeper starts each command, as confined as a script.

use std::sync::Arc;
use std::time::{Duration, Instant};

use tokio::time::{sleep, timeout, timeout_at};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use toolcell_keeper::wire::{Ending, Order, Report};

use super::{Cell, KEEPER_PATIENCE, Keeper, Output, quarantine_notice};
use crate::environment::{Command, Environment, Exit, Force, Process, Writer};
use crate::network::Proxy;
use crate::sandbox::{Policy, Tier};
use crate::util::{BoxFuture, shell_exit_code};
use crate::{Error, Result};

/// For what a `tee` that it has left behind still has to pass on.
const LAST_WORDS: Duration = Duration::from_millis(50);
const DISCARD_PAUSE: Duration = Duration::from_millis(1);
const NO_LOOPBACK: &str = "listening on a port was refused, since the landlock tier has no private loopback and every \
                           session could reach it; use a Unix socket in $TMPDIR, or unlock the namespaces tier (see \
                           `toolcell doctor`)";

/// How one kind of cell starts bash.
pub trait Launcher: Send + Sync {
    fn launch(&self, command: Command) -> BoxFuture<'_, Result<Launched>>;

    /// What it returns is held for as long as a command is at work.
    fn note_work(&self) -> Box<dyn Send> {
        Box::new(())
    }
}

/// For a runtime that refuses to start if `terminal` is granted.
#[cfg(feature = "wasm")]
pub struct NoCommands;

#[cfg(feature = "wasm")]
impl Launcher for NoCommands {
    fn launch(&self, _: Command) -> BoxFuture<'_, Result<Launched>> {
        Box::pin(async { Err(Error::invalid("starting a process needs --runtime native")) })
    }
}

pub struct Launched {
    pub pid: i32,
    pub keeper: Box<dyn Keeper>,
    pub output: Box<dyn Output>,
    pub input: Option<Writer>,
    /// Gives `Exit::notes`, once it has ended.
    pub notes: Box<dyn Fn() -> Option<Vec<u8>> + Send>,
}

struct Place {
    launcher: Box<dyn Launcher>,
    policy: Arc<Policy>,
    memory_mb: u64,
    proxy: Option<Arc<Proxy>>,
    /// One task for each command that has left processes behind.
    lingering: TaskTracker,
    closed: CancellationToken,
}

impl dyn Cell + '_ {
    /// A place for one session's commands. The cell has `memory_mb`.
    pub fn environment(&self, policy: Arc<Policy>, memory_mb: u64) -> Box<dyn Environment> {
        Box::new(Arc::new(Place {
            launcher: self.launcher(),
            policy,
            memory_mb,
            proxy: self.premises().proxy.clone(),
            lingering: TaskTracker::new(),
            closed: CancellationToken::new(),
        }))
    }
}

impl Environment for Arc<Place> {
    fn start(&self, command: Command) -> BoxFuture<'_, Result<Box<dyn Process>>> {
        Box::pin(async move {
            if !self.policy.profile.process.programs {
                return Err(Error::invalid("the profile lets no program start (process.programs)"));
            }
            let started = (!command.waits).then(|| self.begin());
            let Launched { pid, keeper, output, input, notes } = self.launcher.launch(command).await?;
            let (place, ends) = (self.clone(), Some((keeper, output)));
            Ok(Box::new(Confined { place, pid, ends, input, notes, started, ending: None }) as Box<dyn Process>)
        })
    }

    fn sudo(&self) -> std::result::Result<Option<String>, &'static str> {
        match self.policy.tier {
            Tier::None => Ok(std::env::var("SUDO_PASSWORD").ok().filter(|password| !password.is_empty())),
            _ => Err("sudo cannot work in a cell, where nothing gains privileges; run the command without it"),
        }
    }

    fn close(&self) -> BoxFuture<'_, ()> {
        self.closed.cancel();
        self.lingering.close();
        Box::pin(self.lingering.wait())
    }
}

impl Place {
    fn begin(&self) -> (Instant, Box<dyn Send>) {
        (Instant::now(), self.launcher.note_work())
    }

    /// Looks after what a command has left running, whose writes must neither block nor fail.
    async fn linger(keeper: Box<dyn Keeper>, mut output: Box<dyn Output>, unwanted: CancellationToken) {
        let discard = async {
            while output.read(&mut Vec::new()).await {
                sleep(DISCARD_PAUSE).await;
            }
            std::future::pending().await
        };
        tokio::select! { biased; () = keeper.gone() => return, () = unwanted.cancelled() => {}, () = discard => {} }
        let _ = keeper.order(Order::Kill);
        let _ = timeout(KEEPER_PATIENCE, keeper.gone()).await;
    }
}

struct Confined {
    place: Arc<Place>,
    pid: i32,
    /// `None` once it has ended.
    ends: Option<(Box<dyn Keeper>, Box<dyn Output>)>,
    input: Option<Writer>,
    notes: Box<dyn Fn() -> Option<Vec<u8>> + Send>,
    /// `None` while it waits.
    started: Option<(Instant, Box<dyn Send>)>,
    /// How it has ended, and until when its output is still waited for.
    ending: Option<(Result<Ending>, tokio::time::Instant)>,
}

impl Process for Confined {
    fn pid(&self) -> i32 {
        self.pid
    }

    fn take_input(&mut self) -> Option<Writer> {
        self.started.get_or_insert_with(|| self.place.begin());
        self.input.take()
    }

    fn read<'a>(&'a mut self, into: &'a mut Vec<u8>) -> BoxFuture<'a, Option<Result<Exit>>> {
        Box::pin(async move {
            let (keeper, output) = self.ends.as_mut().expect("it is not read after its exit");
            let started = self.started.get_or_insert_with(|| self.place.begin()).0;
            while self.ending.is_none() {
                let ending = match tokio::select! { biased; report = keeper.report() => report, true = output.read(into) => return None }
                {
                    Some(Report::Ended(ending)) => Ok(ending),
                    Some(Report::Failed(failure)) => Err(failure.into()),
                    Some(_) => continue,
                    None => Err(Error::internal(keeper.loss().map_or_else(
                        || "the command ended with its cell".into(),
                        |loss| format!("{loss}; the command may have run, in part or whole"),
                    ))),
                };
                self.ending = Some((ending, tokio::time::Instant::now() + LAST_WORDS));
            }
            let due = self.ending.as_ref()?.1;
            if output.drain(into)
                && tokio::time::Instant::now() < due
                && timeout_at(due, output.read(into)).await == Ok(true)
            {
                return None;
            }
            let ((keeper, output), (ending, _), leftovers) =
                (self.ends.take()?, self.ending.take()?, self.place.closed.child_token());
            self.place.lingering.spawn(Place::linger(keeper, output, leftovers.clone()));
            Some(ending.map(|ending| Exit { leftovers, ..self.exit(ending, started) }))
        })
    }

    fn stop(&self, force: Force) {
        let order = match force {
            Force::Terminate => Order::Interrupt,
            Force::Kill => Order::Kill,
        };
        let _ = self.ends.as_ref().map(|(keeper, _)| keeper.order(order));
    }
}

impl Confined {
    fn exit(&self, ending: Ending, started: Instant) -> Exit {
        let Place { policy, memory_mb, proxy, .. } = &*self.place;
        let limit = ending.killed_for.or(ending.reached.first().copied());
        let remarks =
            (limit.map(|limit| format!("the cell reached its {}", policy.explain(limit, *memory_mb))).into_iter())
                .chain(quarantine_notice(&ending))
                .chain((ending.has_tried_to_listen && ending.exit_code != 0).then(|| NO_LOOPBACK.into()))
                .chain(proxy.iter().flat_map(|proxy| proxy.refusals_since(started)));
        Exit {
            code: shell_exit_code(ending.exit_code),
            was_stopped: ending.was_stopped,
            has_hit_limit: limit.is_some(),
            notes: (self.notes)(),
            remarks: remarks.collect(),
            ..Exit::default()
        }
    }
}
