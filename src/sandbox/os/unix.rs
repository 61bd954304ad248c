//! Linux and macOS.

use std::ffi::{OsStr, OsString};
use std::fs::{DirBuilder, File, Metadata, OpenOptions};
use std::io;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, PermissionsExt};
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::path::{Path, PathBuf};
use std::time::Duration;

use rustix::process::{Pid, Resource, Rlimit, Signal};
use tokio::process::{Child, Command};
use tokio::signal::unix::{SignalKind, signal};

pub const PYTHON: &str = "python3";
/// In a virtual environment.
pub const PYTHON_IN_PREFIX: &str = "bin/python";

pub fn state_home() -> Option<PathBuf> {
    Some(std::env::home_dir()?.join(".local/state"))
}

pub fn real_path(path: &Path) -> io::Result<PathBuf> {
    path.canonicalize()
}

/// Where the WebAssembly guest, whose paths are POSIX's, sees a path of the host's.
pub fn guest_path(path: &Path) -> String {
    path.to_string_lossy().into_owned()
}

pub fn name_of_bytes(bytes: &[u8]) -> OsString {
    OsStr::from_bytes(bytes).into()
}

/// The device and the file.
pub fn identity(found: &Metadata) -> (u64, u64) {
    (found.dev(), found.ino())
}

pub(super) fn last_change(found: &Metadata) -> i128 {
    i128::from(found.ctime()) * 1_000_000_000 + i128::from(found.ctime_nsec())
}

/// The user, the group and the mode.
pub fn ownership(found: &Metadata) -> (u32, u32, u32) {
    (found.uid(), found.gid(), found.mode())
}

/// And the group.
pub fn own_user() -> (u32, u32) {
    (rustix::process::geteuid().as_raw(), rustix::process::getegid().as_raw())
}

pub fn set_mode(path: &Path, mode: u32) -> io::Result<()> {
    std::fs::set_permissions(path, PermissionsExt::from_mode(mode))
}

pub fn set_mode_of(file: &impl std::os::fd::AsFd, mode: u32) -> io::Result<()> {
    Ok(rustix::fs::fchmod(file, rustix::fs::Mode::from_bits_truncate(mode as _))?)
}

pub fn take_over_access(file: &File, before: &Metadata) -> io::Result<()> {
    // Only a group that the user is in can be kept.
    let _ = std::os::unix::fs::fchown(file, None, Some(before.gid()));
    file.set_permissions(before.permissions())
}

/// For a file that only this user may read.
pub fn private_file() -> OpenOptions {
    let mut options = File::options();
    options.mode(0o600);
    options
}

pub fn make_private_folder(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o700).create(path)
}

pub fn temporary_folder(prefix: &str, root: &Path) -> io::Result<tempfile::TempDir> {
    tempfile::Builder::new().prefix(prefix).permissions(PermissionsExt::from_mode(0o700)).tempdir_in(root)
}

pub fn listen_on_unix_socket(path: &Path) -> Option<impl Send + use<>> {
    std::os::unix::net::UnixListener::bind(path).ok()
}

/// Starts a program in a group of its own, which Ctrl-C does not reach. Dropping that kills the group.
pub fn spawn_apart(command: &mut Command) -> io::Result<(Child, Group)> {
    let child = keep_from_ctrl_c(command).spawn()?;
    let group = Group(child.id().and_then(|id| Pid::from_raw(id as i32)));
    Ok((child, group))
}

pub fn keep_from_ctrl_c(command: &mut Command) -> &mut Command {
    command.process_group(0)
}

pub struct Group(Option<Pid>);

impl Drop for Group {
    fn drop(&mut self) {
        let _ = self.0.map(|group| rustix::process::kill_process_group(group, Signal::KILL));
    }
}

pub fn ask_to_end(child: &mut Child) {
    let pid = child.id().and_then(|pid| Pid::from_raw(pid as i32));
    let _ = pid.map(|pid| rustix::process::kill_process(pid, Signal::TERM));
}

pub fn has_ended(pid: i32) -> bool {
    Pid::from_raw(pid).is_some_and(|pid| rustix::process::test_kill_process(pid) == Err(rustix::io::Errno::SRCH))
}

/// Or the negated signal.
pub fn exit_code(status: std::process::ExitStatus) -> i32 {
    status.code().or(status.signal().map(|number| -number)).unwrap_or(-1)
}

/// Returns only if it cannot, or where a process cannot be replaced, with the program's exit code.
pub fn become_program(command: &mut std::process::Command) -> io::Result<u8> {
    Err(command.exec())
}

/// Completes at SIGINT or SIGTERM.
pub fn told_to_stop() -> io::Result<impl Future<Output = ()>> {
    let (mut interrupt, mut terminate) = (signal(SignalKind::interrupt())?, signal(SignalKind::terminate())?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
        }
    })
}

/// As far as it may go. Returns the new limit.
pub fn raise_open_files() -> usize {
    let Rlimit { maximum, .. } = rustix::process::getrlimit(Resource::Nofile);
    // macOS states no maximum, and has one.
    let raise = |current| rustix::process::setrlimit(Resource::Nofile, Rlimit { current, maximum });
    let _ = raise(maximum).or_else(|_| raise(Some(10_240)));
    rustix::process::getrlimit(Resource::Nofile).current.unwrap_or(1 << 20) as usize
}

/// Has this process die if it takes much more than that from now on.
pub fn limit_self(more_seconds: u64, memory_bytes: u64) -> io::Result<()> {
    let limit = |resource, value: u64| {
        let maximum = rustix::process::getrlimit(resource).maximum;
        rustix::process::setrlimit(resource, Rlimit { current: Some(value.min(maximum.unwrap_or(value))), maximum })
    };
    let used = rustix::time::clock_gettime(rustix::time::ClockId::ProcessCPUTime).tv_sec as u64;
    // macOS refuses it.
    let _ = limit(Resource::Data, memory_bytes);
    Ok(limit(Resource::Core, 0).and_then(|()| limit(Resource::Cpu, used + more_seconds))?)
}

pub fn thread_time() -> Duration {
    rustix::time::clock_gettime(rustix::time::ClockId::ThreadCPUTime).try_into().unwrap_or_default()
}

/// The system, its release and the processor, as `uname` has them.
pub fn system() -> [String; 3] {
    let found = rustix::system::uname();
    [found.sysname(), found.release(), found.machine()].map(|part| part.to_string_lossy().into_owned())
}

pub fn outputs_are_one() -> bool {
    let identity = |stream| rustix::fs::fstat(stream).ok().map(|stat| (stat.st_dev, stat.st_ino));
    identity(rustix::stdio::stdout()) == identity(rustix::stdio::stderr())
}

pub fn copy_of_stdin() -> io::Result<File> {
    Ok(rustix::stdio::stdin().try_clone_to_owned()?.into())
}
