//! The ways to other places. Each is only a command whose streams are those of a shell there.

mod address;
mod apptainer;
mod container;
mod mounts;
mod program;
mod ssh;

use std::ffi::{OsStr, OsString};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tempfile::TempDir;
use tokio::process::Command;
use toolcell_keeper::View;

pub use self::address::Address;
use crate::error::Context;
use crate::sandbox::{Limits, os};
use crate::util::BoxFuture;
use crate::{Error, ErrorKind, Result};

/// What a place holds in by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Wall {
    /// toolcell makes it, with no network and with the folders of this machine that the profile opens.
    Container,
    /// The same, with none of this machine's folders. It is paid for, and scripts can change all of it.
    Cloud,
    /// Only the user knows.
    Unknown,
    None,
}

pub trait Backend: Send + Sync {
    /// For messages.
    fn name(&self) -> &str;

    fn wall(&self) -> Wall;

    /// Whether its temporary folders are full at the profile's limit.
    fn bounds_scratch(&self) -> bool {
        false
    }

    /// Before the first shell.
    fn prepare(&self) -> BoxFuture<'_, Result<()>> {
        Box::pin(async { Ok(()) })
    }

    /// A container mounts `shared`, which holds the `workspace`.
    fn shell(&self, shared: &View, workspace: Option<&Path>) -> Result<Shell>;

    /// After the last.
    fn close(&self) -> BoxFuture<'_, ()> {
        Box::pin(async {})
    }
}

pub struct Shell {
    /// It runs `sh` there, and gives the place up when that ends.
    pub command: Command,
    /// Ends the place, if that has not.
    pub removal: Option<Command>,
    /// What the command needs on this machine.
    pub folder: Option<TempDir>,
}

impl From<Command> for Shell {
    fn from(command: Command) -> Self {
        Shell { command, removal: None, folder: None }
    }
}

/// What the user has said of an environment.
pub struct Destination {
    pub address: Address,
    /// For its program.
    pub options: Vec<OsString>,
    /// How long a place that is not in use is kept.
    pub idle: Duration,
    /// An interpreter of this machine that has the `toolcell` package.
    pub host_python: Option<PathBuf>,
}

impl Destination {
    pub fn backend(&self, limits: &Limits) -> Result<Arc<dyn Backend>> {
        let (name, options) = (self.address.to_string(), self.options.clone());
        Ok(match &self.address {
            Address::Ssh(login) => Arc::new(ssh::Ssh::new(name, find("ssh")?, login.clone(), options)?),
            Address::Container { engine, image } => {
                Arc::new(container::Containers::new(name, find(engine)?, image.clone(), options, *limits))
            }
            Address::Apptainer { program, image } => {
                Arc::new(apptainer::Apptainer { name, program: find(program)?, image: image.clone(), options })
            }
            Address::Cloud { vendor, image } => {
                let python = self.host_python.clone().or_else(python_beside_toolcell);
                let python = python.map_or_else(|| find("python3"), Ok)?;
                Arc::new(program::Program::cloud(name, python, (vendor, image), options, limits))
            }
            Address::Program(program) => Arc::new(program::Program::new(name, find(program)?, options)),
        })
    }
}

fn find(program: impl AsRef<OsStr>) -> Result<PathBuf> {
    let missing = |_| unreachable(format_args!("--env needs {}, which is not on PATH", program.as_ref().display()));
    which::which(&program).map_err(missing)
}

/// A wheel puts the binary there.
fn python_beside_toolcell() -> Option<PathBuf> {
    Some(std::env::current_exe().ok()?.with_file_name("python3")).filter(|path| path.exists())
}

fn private_folder() -> Result<TempDir> {
    // It may hold a socket, whose path cannot be long.
    let root = Some(std::env::temp_dir()).filter(|root| root.as_os_str().len() < 60).unwrap_or("/tmp".into());
    os::temporary_folder("toolcell-", &root).context("make a temporary folder")
}

pub fn unreachable(why: impl std::fmt::Display) -> Error {
    Error::new(ErrorKind::Unreachable, why)
}

/// What a short command prints, or why it has failed.
pub async fn output_of(mut command: Command) -> std::result::Result<String, String> {
    const PATIENCE: Duration = Duration::from_secs(30);
    let output = command.stdin(std::process::Stdio::null()).kill_on_drop(true).output();
    let output = tokio::time::timeout(PATIENCE, output).await.map_err(|_| "it does not answer")?;
    let output = output.map_err(|error| error.to_string())?;
    let text = |bytes: &[u8]| String::from_utf8_lossy(bytes).trim().to_owned();
    if output.status.success() { Ok(text(&output.stdout)) } else { Err(text(&output.stderr)) }
}
