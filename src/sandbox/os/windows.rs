//! Windows. It has no owners or modes of files: a folder in the user's profile is private by inheritance.

use std::ffi::OsString;
use std::fs::{File, Metadata, OpenOptions};
use std::io;
use std::os::windows::fs::MetadataExt;
use std::os::windows::io::{AsHandle, AsRawHandle};
use std::path::{Component, Path, PathBuf, Prefix};
use std::time::Duration;

use tokio::process::{Child, Command};
use tokio::signal::windows::{ctrl_break, ctrl_c, ctrl_close};
use toolcell_keeper::windows;
pub use toolcell_keeper::windows::Job as Group;

pub const PYTHON: &str = "python";
/// In a virtual environment.
pub const PYTHON_IN_PREFIX: &str = "Scripts/python.exe";
const CREATE_NEW_PROCESS_GROUP: u32 = 0x200;
const CREATE_NO_WINDOW: u32 = 0x0800_0000;

pub fn state_home() -> Option<PathBuf> {
    std::env::var_os("LOCALAPPDATA").map(Into::into)
}

/// Without the `\\?\` that few programs take.
pub fn real_path(path: &Path) -> io::Result<PathBuf> {
    dunce::canonicalize(path)
}

/// `C:\My Data` is `/C/My Data` to the WebAssembly guest, whose paths are POSIX's.
pub fn guest_path(path: &Path) -> String {
    let part = |part| match part {
        Component::Prefix(prefix) => Some(match prefix.kind() {
            Prefix::Disk(letter) | Prefix::VerbatimDisk(letter) => char::from(letter).into(),
            _ => prefix.as_os_str().to_string_lossy().replace(['\\', '?'], "/").trim_start_matches('/').to_owned(),
        }),
        Component::RootDir => None,
        name => Some(name.as_os_str().to_string_lossy().into_owned()),
    };
    path.components().filter_map(part).map(|name| format!("/{name}")).collect()
}

pub fn name_of_bytes(bytes: &[u8]) -> OsString {
    String::from_utf8_lossy(bytes).into_owned().into()
}

pub fn identity(found: &Metadata) -> (u64, u64) {
    (0, found.creation_time())
}

pub(super) fn last_change(found: &Metadata) -> i128 {
    found.last_write_time().into()
}

pub fn ownership(_: &Metadata) -> (u32, u32, u32) {
    (own_user().0, own_user().1, 0o600)
}

pub fn own_user() -> (u32, u32) {
    (1000, 1000)
}

pub fn set_mode(_: &Path, _: u32) -> io::Result<()> {
    Ok(())
}

pub fn set_mode_of<T>(_: &T, _: u32) -> io::Result<()> {
    Ok(())
}

pub fn take_over_access(_: &File, _: &Metadata) -> io::Result<()> {
    Ok(())
}

pub fn private_file() -> OpenOptions {
    File::options()
}

pub fn make_private_folder(path: &Path) -> io::Result<()> {
    std::fs::create_dir_all(path)
}

pub fn temporary_folder(prefix: &str, root: &Path) -> io::Result<tempfile::TempDir> {
    tempfile::Builder::new().prefix(prefix).tempdir_in(root)
}

pub fn listen_on_unix_socket(_: &Path) -> Option<()> {
    None
}

/// Starts a program in a job of its own, which Ctrl-C does not reach. Dropping that kills the job.
pub fn spawn_apart(command: &mut Command) -> io::Result<(Child, Group)> {
    let (job, mut child) = (Group::new()?, keep_from_ctrl_c(command).spawn()?);
    let added = child.raw_handle().map_or(Ok(()), |process| job.add(process as usize));
    added.inspect_err(|_| drop(child.start_kill())).map(|()| (child, job))
}

pub fn keep_from_ctrl_c(command: &mut Command) -> &mut Command {
    command.creation_flags(CREATE_NEW_PROCESS_GROUP | CREATE_NO_WINDOW)
}

pub fn ask_to_end(child: &mut Child) {
    let _ = child.start_kill();
}

pub fn has_ended(_: i32) -> bool {
    false
}

pub fn exit_code(status: std::process::ExitStatus) -> i32 {
    const ACCESS_VIOLATION: i32 = 0xc000_0005_u32 as i32;
    match status.code().unwrap_or(1) {
        ACCESS_VIOLATION => -super::SIGSEGV,
        // Any other failure that Windows names.
        ..0 => -super::SIGABRT,
        code => code,
    }
}

pub fn become_program(command: &mut std::process::Command) -> io::Result<u8> {
    command.status().map(|status| exit_code(status).try_into().unwrap_or(1))
}

pub fn told_to_stop() -> io::Result<impl Future<Output = ()>> {
    let (mut interrupt, mut other, mut close) = (ctrl_c()?, ctrl_break()?, ctrl_close()?);
    Ok(async move {
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = other.recv() => {}
            _ = close.recv() => {}
        }
    })
}

pub fn raise_open_files() -> usize {
    1 << 20
}

/// Has this process die if it takes much more than that from now on.
pub fn limit_self(more_seconds: u64, memory_bytes: u64) -> io::Result<()> {
    static JOB: parking_lot::Mutex<Option<Group>> = parking_lot::Mutex::new(None);
    let mut job = JOB.lock();
    if job.is_none() {
        job.insert(Group::new()?).add_self()?;
    }
    job.iter().try_for_each(|job| job.limit(memory_bytes, 1, Some(Duration::from_secs(more_seconds))))
}

pub fn thread_time() -> Duration {
    windows::thread_time()
}

pub fn system() -> [String; 3] {
    ["Windows", "", std::env::consts::ARCH].map(Into::into)
}

pub fn outputs_are_one() -> bool {
    io::stdout().as_raw_handle() == io::stderr().as_raw_handle()
}

pub fn copy_of_stdin() -> io::Result<File> {
    Ok(io::stdin().as_handle().try_clone_to_owned()?.into())
}

/// Completes when the process that started this one has ended.
pub fn parent_gone() -> io::Result<impl Future<Output = ()>> {
    let parent = windows::Parent::find()?;
    let (sender, gone) = tokio::sync::oneshot::channel();
    std::thread::spawn(move || sender.send(parent.wait()));
    Ok(async { drop(gone.await) })
}

#[cfg(test)]
mod tests {
    #[test]
    fn a_drive_is_the_guests_top_folder() {
        assert_eq!(super::guest_path(r"C:\My Data\é".as_ref()), "/C/My Data/é");
    }
}
