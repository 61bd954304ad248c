//! On macOS a cell's processes are a process group.

use std::ffi::OsString;
use std::io::{self, PipeWriter};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::Relaxed};
use std::time::Duration;

use rustix::process::{Pid, Signal};
use tokio::net::{UnixListener, UnixStream};
use tokio::process::{Child, Command};
use toolcell_keeper::Limit;

use crate::environment::backends::output_of;
use crate::runtime::Output;
use crate::runtime::interpreter::Interpreter;
use crate::runtime::pipe::{Pipe, output_pipe};
use crate::runtime::plain::Room;
use crate::runtime::variables::Variables;
use crate::sandbox::{Limits, Mechanism, os};
use crate::util::random_hex;

pub const HAS_BASH: bool = true;
pub const LIMITS_HELD_BY: [Mechanism; 3] = [Mechanism::Watchdog, Mechanism::Watchdog, Mechanism::Nothing];
const WATCH_PAUSE: Duration = Duration::from_millis(200);

pub fn program(interpreter: &Interpreter) -> &Path {
    &interpreter.folders.executable
}

pub fn adjust_variables(_: &mut Variables, _: &Interpreter) {}

pub fn output() -> io::Result<(Box<dyn Output + Sync>, PipeWriter)> {
    output_pipe().map(|(ours, theirs)| (Box::new(Pipe::new(ours)) as _, theirs.into()))
}

pub struct Control(UnixListener, PathBuf);

impl Control {
    pub fn new(room: &Room) -> io::Result<Self> {
        let path = room.folder.join(random_hex::<2>());
        Ok(Control(UnixListener::bind(&path)?, path))
    }

    pub fn address(&self) -> OsString {
        self.1.clone().into()
    }

    pub async fn accept(self) -> io::Result<UnixStream> {
        let (stream, _) = self.0.accept().await?;
        std::fs::remove_file(&self.1).map(|()| stream)
    }
}

pub struct Tree {
    leader: Pid,
    /// It kills the group when its input ends, as that does if toolcell is killed.
    guardian: parking_lot::Mutex<Child>,
    is_killed: AtomicBool,
    was_stopped: AtomicBool,
    memory_bytes: AtomicU64,
    peak_bytes: AtomicU64,
    processes: u64,
}

impl Tree {
    pub fn spawn(command: &mut Command, limits: &Limits) -> io::Result<(Child, Self)> {
        let child = os::keep_from_ctrl_c(command).kill_on_drop(true).spawn()?;
        let leader = child.id().and_then(|id| Pid::from_raw(id as i32)).ok_or(io::ErrorKind::NotFound)?;
        let mut guardian = Command::new("/bin/sh");
        guardian.args(["-c", &format!("read _; kill -9 -{}", leader.as_raw_pid())]).env_clear();
        let guardian = os::keep_from_ctrl_c(&mut guardian)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .stderr(Stdio::null())
            .spawn()?;
        let (memory_bytes, processes) = ((limits.memory_mb << 20).into(), limits.processes);
        let (is_killed, was_stopped, peak_bytes) = Default::default();
        Ok((
            child,
            Tree { leader, guardian: guardian.into(), is_killed, was_stopped, memory_bytes, peak_bytes, processes },
        ))
    }

    fn signal(&self, signal: Signal) {
        // Afterwards the group's id may be another's.
        if !self.is_killed.load(Relaxed) {
            let _ = rustix::process::kill_process_group(self.leader, signal);
        }
    }

    /// The runner handles it. What it has started dies of it.
    pub fn interrupt(&self, its_programs_too: bool) {
        match its_programs_too {
            true => self.signal(Signal::XCPU),
            false => drop(rustix::process::kill_process(self.leader, Signal::XCPU)),
        }
    }

    pub fn terminate(&self) {
        self.was_stopped.store(true, Relaxed);
        self.signal(Signal::TERM);
    }

    pub fn kill(&self) {
        self.signal(Signal::KILL);
        self.is_killed.store(true, Relaxed);
        let _ = self.guardian.lock().start_kill();
    }

    pub fn was_stopped(&self) -> bool {
        self.was_stopped.load(Relaxed)
    }

    pub fn lower_memory(&self, bytes: u64) -> io::Result<()> {
        self.memory_bytes.store(bytes, Relaxed);
        Ok(())
    }

    /// Completes once it is over a limit. The kernel here holds neither.
    pub async fn watch(&self) -> Limit {
        let group = self.leader.as_raw_pid().to_string();
        loop {
            tokio::time::sleep(WATCH_PAUSE).await;
            let listing = everyone().await;
            let sizes =
                listing.lines().filter_map(|line| line.trim_start().split_once(' ').filter(|(id, _)| *id == group));
            let sizes: Vec<u64> = sizes.filter_map(|(_, kilobytes)| kilobytes.trim().parse().ok()).collect();
            self.peak_bytes.fetch_max(sizes.iter().max().unwrap_or(&0) << 10, Relaxed);
            if sizes.iter().sum::<u64>() << 10 > self.memory_bytes.load(Relaxed) {
                return Limit::Memory;
            } else if sizes.len() as u64 > self.processes {
                return Limit::Tasks;
            }
        }
    }

    pub fn usage(&self) -> (Duration, u64) {
        (Duration::ZERO, self.peak_bytes.load(Relaxed))
    }
}

/// Each process's group and size. One listing serves all the cells for a while.
async fn everyone() -> std::sync::Arc<str> {
    static LAST: tokio::sync::Mutex<Option<(std::time::Instant, std::sync::Arc<str>)>> =
        tokio::sync::Mutex::const_new(None);
    let mut last = LAST.lock().await;
    if let Some((_, listing)) = last.as_ref().filter(|(taken, _)| taken.elapsed() < WATCH_PAUSE) {
        return listing.clone();
    }
    let mut command = Command::new("/bin/ps");
    command.args(["-A", "-o", "pgid=", "-o", "rss="]);
    let listing = output_of(command).await.unwrap_or_default().into();
    last.insert((std::time::Instant::now(), listing)).1.clone()
}
