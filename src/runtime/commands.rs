//! A cell as an environment: its keeper starts each command, as confined as a script.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Weak};
use std::time::{Duration, Instant};

use rustix::buffer::spare_capacity;
use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use rustix::pty::OpenptFlags;
use rustix::termios::{OptionalActions, OutputModes, Winsize};
use tokio::io::AsyncReadExt;
use tokio::net::unix::pipe;
use tokio::time::{sleep, timeout, timeout_at};
use tokio_util::sync::CancellationToken;
use tokio_util::task::TaskTracker;
use toolcell_keeper::wire::{Ending, Order, Report};
use toolcell_keeper::{Program, private};

use super::interpreter::Environment as Variables;
use super::keeper::quarantine_notice;
use super::member::Pidfd;
use super::spells::{Spell, Spells};
use super::startup::output_pipe;
use super::{Enclosure, KEEPER_PATIENCE, Keeper};
use crate::environment::{Command, Environment, Exit, Force, Input, MAX_ADDED_NOTES_BYTES, Process, Writer};
use crate::error::Context;
use crate::network::Proxy;
use crate::rpc::wakeups;
use crate::sandbox::{Mechanism, Policy, Tier};
use crate::util::{BoxFuture, memory_file, shell_exit_code};
use crate::{Error, Result};

/// For a repository that names nobody, since the user's own configuration is not in view.
pub(super) const GIT_CONFIG: (&str, &str) = ("gitconfig", "[user]\n\tname = toolcell\n\temail = toolcell@localhost\n");
const CHUNK_BYTES: usize = 64 << 10;
/// More than a pipe can hold. Past that, it is what the command left behind that is writing.
const LAST_OUTPUT_BYTES: usize = 2 << 20;
/// For what a `tee` that it has left behind still has to pass on.
const LAST_WORDS: Duration = Duration::from_millis(50);
const DISCARD_PAUSE: Duration = Duration::from_millis(1);
const WINDOW: Winsize = Winsize { ws_row: 30, ws_col: 120, ws_xpixel: 0, ws_ypixel: 0 };
const NO_LOOPBACK: &str = "listening on a port was refused, since the landlock tier has no private loopback and every \
                           session could reach it; use a Unix socket in $TMPDIR, or unlock the namespaces tier (see \
                           `toolcell doctor`)";

static BASH: LazyLock<Option<PathBuf>> = LazyLock::new(|| {
    let usual = ["/bin/bash", "/usr/bin/bash"].into_iter().map(PathBuf::from).find(|path| path.exists());
    usual.or_else(|| which::which("bash").ok()?.canonicalize().ok())
});

struct Place {
    keeper: Weak<Keeper>,
    policy: Arc<Policy>,
    memory_mb: u64,
    variables: Variables,
    private: Weak<OwnedFd>,
    proxy: Option<Arc<Proxy>>,
    spells: Arc<Spells>,
    /// One task for each command that has left processes behind.
    lingering: TaskTracker,
    closed: CancellationToken,
}

impl Enclosure {
    /// A place for one session's commands. The cell has `memory_mb`.
    pub fn environment(&self, memory_mb: u64) -> Box<dyn Environment> {
        let (factory, git_config) = (&self.factory, self.private_path.join(private::LIB).join(GIT_CONFIG.0));
        // What Python has buffered would be lost at a timeout, and come too late for a watch pattern.
        let fixed = [("GIT_PAGER", "cat"), ("PAGER", "cat"), ("PYTHONUNBUFFERED", "1"), ("TERM", "dumb")];
        let mut variables: Variables = fixed.into_iter().map(|(name, value)| (name.into(), value.into())).collect();
        variables.insert("GIT_CONFIG_SYSTEM".into(), git_config.into());
        variables.extend(BASH.as_ref().map(|bash| ("SHELL".into(), bash.into())));
        variables.extend(factory.interpreter.environment(&factory.policy));
        variables.extend(factory.private_variables(&self.private_path, &self.view));
        Box::new(Arc::new(Place {
            keeper: Arc::downgrade(&self.keeper),
            policy: factory.policy.clone(),
            memory_mb,
            variables,
            private: Arc::downgrade(&self.private),
            proxy: self.proxy.clone(),
            spells: self.spells.clone(),
            lingering: TaskTracker::new(),
            closed: CancellationToken::new(),
        }))
    }
}

impl Environment for Arc<Place> {
    fn start(
        &self,
        Command { arguments, has_variables, input, waits, notes }: Command,
    ) -> BoxFuture<'_, Result<Box<dyn Process>>> {
        const WHAT: &str = "start the command";
        Box::pin(async move {
            if !self.policy.profile.process.programs {
                return Err(Error::invalid("the profile lets no program start (process.programs)"));
            }
            let bash = BASH.clone().ok_or("this machine has no bash").context(WHAT)?;
            let (keeper, private) =
                self.keeper.upgrade().zip(self.private.upgrade()).ok_or("its cell has ended").context(WHAT)?;
            // Without SHELL, bash asks the user database.
            let variables = self.variables.iter().filter(|(name, _)| has_variables || *name == "SHELL");
            let program = Program {
                argv: [bash.into()].into_iter().chain(arguments).collect(),
                env: variables.map(|(name, value)| (name.clone(), value.clone())).collect(),
                has_terminal: input == Input::Terminal,
            };
            let program = memory_file("program", &postcard::to_allocvec(&program).context(WHAT)?).context(WHAT)?;
            let notes = (memory_file("notes", &notes).context(WHAT)?, notes.len() as u64);
            let ((input, output), [stdin, stdout]) = self.streams(input, &private).context(WHAT)?;
            let input = input.map(pipe::Sender::from_owned_fd_unchecked).transpose().context(WHAT)?;
            let output = wakeups::reader(output).context(WHAT)?;
            let started = (!waits).then(|| self.begin());
            let fds = [program.as_fd(), notes.0.as_fd(), stdin.as_fd(), stdout.as_fd()];
            let keeper = keeper.open(Order::Start, &fds).await?;
            let (pid, pidfd) = keeper.started().await?;
            if self.policy.memory == Mechanism::Cgroup {
                Pidfd(pidfd).offer_to_oom_killer(true);
            }
            let (place, ends) = (self.clone(), Some((keeper, Output(output))));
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
    fn begin(&self) -> (Instant, Spell) {
        (Instant::now(), self.spells.begin())
    }

    /// The server's ends of a command's input and output, which never block, and then its own.
    #[expect(clippy::type_complexity, reason = "it is taken apart at once")]
    fn streams(&self, input: Input, private: &OwnedFd) -> io::Result<((Option<OwnedFd>, OwnedFd), [OwnedFd; 2])> {
        if input == Input::Terminal {
            let (ours, theirs) = self.pseudo_terminal(private)?;
            return Ok(((Some(ours.try_clone()?), ours), [theirs.try_clone()?, theirs]));
        }
        let ((stdin, ours), (output, stdout)) = (io::pipe()?, output_pipe()?);
        rustix::io::ioctl_fionbio(&ours, true)?;
        Ok(((Some(ours.into()).filter(|_| input == Input::Pipe), output), [stdin.into(), stdout]))
    }

    fn pseudo_terminal(&self, private: &OwnedFd) -> io::Result<(OwnedFd, OwnedFd)> {
        let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC | OFlags::NONBLOCK;
        let ours = match self.policy.tier {
            // One of the cell's own, which has a name there. The cell can change nothing on this path.
            Tier::Namespaces => {
                rustix::fs::openat2(private, "../dev/pts/ptmx", flags, Mode::empty(), ResolveFlags::NO_SYMLINKS)
            }
            _ => rustix::fs::openat(CWD, Path::new("/dev/ptmx"), flags, Mode::empty()),
        }?;
        rustix::pty::unlockpt(&ours)?;
        let theirs =
            rustix::pty::ioctl_tiocgptpeer(&ours, OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC)?;
        let mut modes = rustix::termios::tcgetattr(&theirs)?;
        // Lines end as they do without a terminal.
        modes.output_modes -= OutputModes::ONLCR;
        rustix::termios::tcsetattr(&theirs, OptionalActions::Now, &modes)?;
        rustix::termios::tcsetwinsize(&theirs, WINDOW)?;
        Ok((ours, theirs))
    }

    /// Looks after what a command has left running, whose writes must neither block nor fail.
    async fn linger(keeper: Keeper, mut output: Output, unwanted: CancellationToken) {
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

struct Output(pipe::Receiver);

impl Output {
    /// False at its end.
    async fn read(&mut self, into: &mut Vec<u8>) -> bool {
        into.reserve(CHUNK_BYTES);
        self.0.read_buf(into).await.is_ok_and(|bytes| bytes > 0)
    }

    /// Takes what is there, and says whether more can come.
    fn drain(&self, into: &mut Vec<u8>) -> bool {
        let most = into.len() + LAST_OUTPUT_BYTES;
        while into.len() < most {
            into.reserve(CHUNK_BYTES);
            match rustix::io::read(&self.0, spare_capacity(into)) {
                Ok(1..) => {}
                ended => return ended == Err(rustix::io::Errno::AGAIN),
            }
        }
        true
    }
}

struct Confined {
    place: Arc<Place>,
    pid: i32,
    /// `None` once it has ended.
    ends: Option<(Keeper, Output)>,
    input: Option<pipe::Sender>,
    /// With the length that they began with.
    notes: (File, u64),
    /// `None` while it waits.
    started: Option<(Instant, Spell)>,
    /// How it has ended, and until when its output is still waited for.
    ending: Option<(Result<Ending>, tokio::time::Instant)>,
}

impl Process for Confined {
    fn pid(&self) -> i32 {
        self.pid
    }

    fn take_input(&mut self) -> Option<Writer> {
        self.started.get_or_insert_with(|| self.place.begin());
        Some(Box::new(self.input.take()?))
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
                    None => Err(Error::internal("the command ended with its cell")),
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
            notes: self.added_notes(),
            remarks: remarks.collect(),
            ..Exit::default()
        }
    }

    fn added_notes(&self) -> Option<Vec<u8>> {
        let (file, start) = &self.notes;
        let length = usize::try_from(file.metadata().ok()?.len().saturating_sub(*start)).ok()?;
        let mut added = (length <= MAX_ADDED_NOTES_BYTES).then(|| vec![0; length])?;
        file.read_exact_at(&mut added, *start).ok().map(|()| added)
    }
}
