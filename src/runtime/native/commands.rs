//! Has a cell's keeper start bash.

use std::fs::File;
use std::io;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock, Weak};

use rustix::fs::{CWD, Mode, OFlags, ResolveFlags};
use rustix::pty::OpenptFlags;
use rustix::termios::{OptionalActions, OutputModes, Winsize};
use tokio::net::unix::pipe;
use toolcell_keeper::Program;
use toolcell_keeper::wire::Order;

use super::Enclosure;
use super::keeper::KeeperSocket;
use super::spells::Spells;
use crate::Result;
use crate::environment::{Command, HostDisk, Input, MAX_ADDED_NOTES_BYTES, Writer};
use crate::error::Context;
use crate::runtime::Keeper;
use crate::runtime::commands::{Launched, Launcher};
use crate::runtime::pipe::{Pipe, output_pipe};
use crate::runtime::variables::{self, Variables};
use crate::sandbox::os::memory_file;
use crate::sandbox::{Mechanism, Policy, Tier};
use crate::util::BoxFuture;

const WINDOW: Winsize = Winsize { ws_row: 30, ws_col: 120, ws_xpixel: 0, ws_ypixel: 0 };

static BASH: LazyLock<Option<PathBuf>> = LazyLock::new(|| {
    let usual = ["/bin/bash", "/usr/bin/bash"].into_iter().map(PathBuf::from).find(|path| path.exists());
    usual.or_else(|| which::which("bash").ok()?.canonicalize().ok())
});

pub(super) struct Shells {
    keeper: Weak<KeeperSocket>,
    policy: Arc<Policy>,
    variables: Variables,
    private: Weak<HostDisk>,
    spells: Arc<Spells>,
}

impl Launcher for Shells {
    fn launch(
        &self,
        Command { arguments, has_variables, input, notes, .. }: Command,
    ) -> BoxFuture<'_, Result<Launched>> {
        const WHAT: &str = "start the command";
        Box::pin(async move {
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
            let (notes, first_length) = (memory_file("notes", &notes).context(WHAT)?, notes.len() as u64);
            let ((input, output), [stdin, stdout]) = self.streams(input, private.folder.as_fd()).context(WHAT)?;
            let input = input.map(pipe::Sender::from_owned_fd_unchecked).transpose().context(WHAT)?;
            let fds = [program.as_fd(), notes.as_fd(), stdin.as_fd(), stdout.as_fd()];
            let mut keeper = keeper.open(Order::Start, &fds).await?;
            let pid = keeper.started().await?;
            if self.policy.memory == Mechanism::Cgroup {
                keeper.offer_to_oom_killer(true);
            }
            keeper.process = None;
            Ok(Launched {
                pid,
                keeper: Box::new(keeper),
                output: Box::new(Pipe::new(output)),
                input: input.map(|input| Box::new(input) as Writer),
                notes: Box::new(move || added_to(&notes, first_length)),
            })
        })
    }

    fn note_work(&self) -> Box<dyn Send> {
        Box::new(self.spells.begin())
    }
}

impl Shells {
    pub fn new(cell: &Enclosure) -> Self {
        let (factory, private) = (&cell.factory, &cell.private.path);
        let mut variables = variables::for_commands(private);
        variables.extend(BASH.as_ref().map(|bash| ("SHELL".into(), bash.into())));
        variables.extend(factory.interpreter.environment(&factory.policy));
        variables.extend(factory.private_variables(private, &cell.view));
        let (keeper, private) = (Arc::downgrade(&cell.keeper), Arc::downgrade(&cell.private));
        Shells { keeper, policy: factory.policy.clone(), variables, private, spells: cell.spells.clone() }
    }

    /// The server's ends of a command's input and output, which never block, and then its own.
    #[expect(clippy::type_complexity, reason = "it is taken apart at once")]
    fn streams(&self, input: Input, private: BorrowedFd) -> io::Result<((Option<OwnedFd>, OwnedFd), [OwnedFd; 2])> {
        if input == Input::Terminal {
            let (ours, theirs) = self.pseudo_terminal(private)?;
            return Ok(((Some(ours.try_clone()?), ours), [theirs.try_clone()?, theirs]));
        }
        let ((stdin, ours), (output, stdout)) = (io::pipe()?, output_pipe()?);
        rustix::io::ioctl_fionbio(&ours, true)?;
        Ok(((Some(ours.into()).filter(|_| input == Input::Pipe), output), [stdin.into(), stdout]))
    }

    fn pseudo_terminal(&self, private: BorrowedFd) -> io::Result<(OwnedFd, OwnedFd)> {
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
}

fn added_to(notes: &File, first_length: u64) -> Option<Vec<u8>> {
    let length = usize::try_from(notes.metadata().ok()?.len().saturating_sub(first_length)).ok()?;
    let mut added = (length <= MAX_ADDED_NOTES_BYTES).then(|| vec![0; length])?;
    notes.read_exact_at(&mut added, first_length).ok().map(|()| added)
}
