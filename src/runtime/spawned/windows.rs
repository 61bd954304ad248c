//! On Windows a cell's processes are a Job object.

use std::ffi::OsString;
use std::io::{self, PipeReader, PipeWriter, Read};
use std::os::windows::io::AsHandle;
use std::path::Path;
use std::time::{Duration, Instant};

use tokio::net::windows::named_pipe::{NamedPipeServer, ServerOptions};
use tokio::process::{Child, Command};
use toolcell_keeper::Limit;
use toolcell_keeper::windows::{Job, unread_bytes};

use crate::runtime::Output;
use crate::runtime::interpreter::Interpreter;
use crate::runtime::plain::Room;
use crate::runtime::variables::Variables;
use crate::sandbox::{Limits, Mechanism, os};
use crate::util::{BoxFuture, random_hex};

pub const HAS_BASH: bool = false;
pub const LIMITS_HELD_BY: [Mechanism; 3] = [Mechanism::Job, Mechanism::Job, Mechanism::Nothing];
/// Without these, sockets and many programs fail.
const OF_THE_SYSTEM: [&str; 7] =
    ["COMSPEC", "NUMBER_OF_PROCESSORS", "PATHEXT", "PROCESSOR_ARCHITECTURE", "SYSTEMDRIVE", "SYSTEMROOT", "WINDIR"];
const SPIN: Duration = Duration::from_micros(300);
const READ_PAUSE: Duration = Duration::from_millis(2);

/// A virtual environment's own would start this one, before it could be put in the job.
pub fn program(interpreter: &Interpreter) -> &Path {
    &interpreter.base_executable
}

pub fn adjust_variables(variables: &mut Variables, interpreter: &Interpreter) {
    let (own, base) = (&interpreter.folders.executable, &interpreter.base_executable);
    variables.extend(OF_THE_SYSTEM.into_iter().filter_map(|name| Some((name.into(), std::env::var_os(name)?))));
    let folders = [own, base]
        .into_iter()
        .filter_map(|program| program.parent())
        .flat_map(|folder| [folder.into(), folder.join(r"Library\bin")]);
    let system = std::env::var_os("SYSTEMROOT").map(|root| Path::new(&root).join("System32"));
    variables.insert("PATH".into(), std::env::join_paths(folders.chain(system)).unwrap_or_default());
    for (name, like) in [("TEMP", "TMPDIR"), ("TMP", "TMPDIR"), ("USERPROFILE", "HOME"), ("USERNAME", "USER")] {
        variables.extend(variables.get(std::ffi::OsStr::new(like)).cloned().map(|value| (name.into(), value)));
    }
    variables.extend((own != base).then(|| ("__PYVENV_LAUNCHER__".into(), own.into())));
}

pub fn output() -> io::Result<(Box<dyn Output + Sync>, PipeWriter)> {
    io::pipe().map(|(ours, theirs)| (Box::new(Pipe(ours)) as _, theirs))
}

/// It is polled, since a read that waits could not be taken back when the run ends.
struct Pipe(PipeReader);

impl Output for Pipe {
    fn read<'a>(&'a mut self, into: &'a mut Vec<u8>) -> BoxFuture<'a, bool> {
        Box::pin(async {
            let (before, patience) = (into.len(), Instant::now() + SPIN);
            while self.drain(into) && into.len() == before {
                if Instant::now() < patience {
                    tokio::task::yield_now().await
                } else {
                    tokio::time::sleep(READ_PAUSE).await
                }
            }
            into.len() > before
        })
    }

    fn drain(&mut self, into: &mut Vec<u8>) -> bool {
        unread_bytes(self.0.as_handle()).and_then(|length| (&self.0).take(length as u64).read_to_end(into)).is_ok()
    }
}

pub struct Control(NamedPipeServer, String);

impl Control {
    pub fn new(_: &Room) -> io::Result<Self> {
        let name = format!(r"\\.\pipe\toolcell-{}", random_hex::<16>());
        Ok(Control(ServerOptions::new().first_pipe_instance(true).max_instances(1).create(&name)?, name))
    }

    pub fn address(&self) -> OsString {
        self.1.clone().into()
    }

    pub async fn accept(self) -> io::Result<NamedPipeServer> {
        self.0.connect().await.map(|()| self.0)
    }
}

pub struct Tree(Job, u32);

impl Tree {
    pub fn spawn(command: &mut Command, limits: &Limits) -> io::Result<(Child, Self)> {
        let (child, job) = os::spawn_apart(command)?;
        let tree = Tree(job, limits.processes as u32);
        tree.lower_memory(limits.memory_mb << 20).map(|()| (child, tree))
    }

    /// There is no signal to send, so a script is only killed.
    pub fn interrupt(&self, _its_programs_too: bool) {}

    pub fn terminate(&self) {
        self.kill();
    }

    pub fn kill(&self) {
        self.0.kill();
    }

    pub fn was_stopped(&self) -> bool {
        false
    }

    pub fn lower_memory(&self, bytes: u64) -> io::Result<()> {
        self.0.limit(bytes, self.1, None)
    }

    /// The job refuses what would pass a limit.
    pub async fn watch(&self) -> Limit {
        std::future::pending().await
    }

    pub fn usage(&self) -> (Duration, u64) {
        self.0.usage()
    }
}
