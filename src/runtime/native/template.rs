//! The server's side of a template.

use std::os::fd::{AsFd, AsRawFd};
use std::process::Stdio;

use rustix::net::{RecvFlags, SendFlags};
use tokio::io::Interest;
use tokio::net::UnixStream;
use toolcell_keeper::{CellFds, Tier, wire};

use super::startup::{BOOT, boot_arguments, last_words};
use crate::error::Context;
use crate::runtime::interpreter::{Interpreter, folder_variables};
use crate::runtime::orders::{HEAVY_MODULES, LIGHT_MODULES};
use crate::runtime::pipe::output_pipe;
use crate::runtime::stubs::CompiledStubs;
use crate::sandbox::Policy;
use crate::sandbox::os::memory_file;
use crate::sandbox::os::wakeups::pollable;
use crate::{Error, Result};

const KEEPER_LIBRARY: &[u8] = include_bytes!(env!("TOOLCELL_KEEPER_LIBRARY"));

/// Dropping it ends the template. Its cells live on.
pub struct Template {
    socket: UnixStream,
    tier: Tier,
    /// Whether it has the heavy modules, which it gets only once a script has asked for one.
    is_full: bool,
    pub stubs: CompiledStubs,
}

impl Template {
    pub async fn start(policy: &Policy, interpreter: &Interpreter, preload: &[String], is_full: bool) -> Result<Self> {
        const WHAT: &str = "start the template";
        let (socket, theirs) = wire::pair().context(WHAT)?;
        rustix::net::send(&socket, &interpreter.bundle, SendFlags::NOSIGNAL).context(WHAT)?;
        wire::send_descriptors(&socket, &[memory_file("toolcell-keeper", KEEPER_LIBRARY).context(WHAT)?.as_fd()])
            .context(WHAT)?;
        // Libraries write their caches here while they load.
        let scratch = tempfile::Builder::new().prefix("toolcell-").tempdir().context("make a temporary folder")?;
        std::fs::create_dir(scratch.path().join(toolcell_keeper::private::HOME)).context("make a temporary folder")?;
        let (output, their_output) = output_pipe().context(WHAT)?;

        let standard = [LIGHT_MODULES, if is_full { HEAVY_MODULES } else { "" }].join(" ");
        let executable = &interpreter.folders.executable;
        let mut command = std::process::Command::new(executable);
        command
            .args(["-S", "-c", BOOT])
            .args(boot_arguments(interpreter, "_toolcell_template", &[&[standard], preload].concat()))
            .current_dir(scratch.path());
        command
            .env_clear()
            .envs(interpreter.environment(policy))
            .envs(folder_variables(scratch.path(), scratch.path().into()));
        // The same kinds of file as a cell's, since Python's streams remember whether they can seek.
        command.stdin(memory_file("stdin", b"").context(WHAT)?);
        command.stdout(Stdio::from(their_output.try_clone().context(WHAT)?)).stderr(their_output);
        let real = executable.canonicalize().blame(executable.display())?;
        toolcell_keeper::confine_template(&mut command, policy.tier, real, policy.allow_list(), theirs.as_raw_fd());
        let mut child =
            tokio::process::Command::from(command).kill_on_drop(true).spawn().map_err(|error| match policy.tier {
                Tier::None => Error::internal(format_args!("could not start {}: {error}", executable.display())),
                _ => Error::unavailable(format_args!("could not confine {}: {error}", executable.display())),
            })?;
        drop(theirs);

        let socket = pollable(socket).context(WHAT)?;
        let ready =
            socket.async_io(Interest::READABLE, || Ok(rustix::net::recv(&socket, &mut [0; 8], RecvFlags::empty())?.0));
        last_words(&output, async { ready.await.is_ok_and(|bytes| bytes > 0) }).await?;
        tokio::spawn(async move { child.wait().await });
        Ok(Template { socket, tier: policy.tier, is_full, stubs: CompiledStubs::default() })
    }

    pub async fn fork(&self, fds: CellFds) -> Result<()> {
        self.socket
            .async_io(Interest::WRITABLE, || wire::send(&self.socket, &self.tier, &fds.borrowed()))
            .await
            .context("reach the template")
    }

    /// Whether `source` seems to need a module that only a full template has.
    pub fn lacks_modules_for(&self, source: &[u8]) -> bool {
        let mut words = HEAVY_MODULES.split(' ').filter_map(|name| name.split('.').next()).chain(["await"]);
        !self.is_full && words.any(|word| memchr::memmem::find(source, word.as_bytes()).is_some())
    }

    pub fn is_dead(&self) -> bool {
        // It sends nothing once it is ready, so anything but waiting means that it has closed.
        rustix::net::recv(&self.socket, &mut [0; 1], RecvFlags::DONTWAIT).err() != Some(rustix::io::Errno::AGAIN)
    }
}
