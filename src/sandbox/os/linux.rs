//! Linux.

use std::fs::{File, Metadata};
use std::io::{self, Seek, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use cap_std::fs::Dir;
use rustix::fs::{MemfdFlags, Mode, OFlags, ResolveFlags};
use rustix::process::{PidfdFlags, Signal};
use rustix::thread::{CapabilitySet, CapabilitySets};
use tokio::io::{AsyncRead, AsyncWrite, Interest};
use tokio::net::unix::pipe;
pub use toolcell_keeper::{is_beneath, quarantine, release_free_memory};

pub use super::linux_stdin::stdin_for_script;

const PIPE_BYTES: usize = 1 << 20;

/// A nameless file in memory, ready to be read from its start.
pub fn memory_file(name: &str, content: &[u8]) -> io::Result<File> {
    let mut file = File::from(rustix::fs::memfd_create(name, MemfdFlags::CLOEXEC)?);
    if !content.is_empty() {
        file.write_all(content)?;
        file.rewind()?;
    }
    Ok(file)
}

/// Opens a path in a folder that a cell can write to: it follows no link, and no FIFO can block it.
fn open_beneath(folder: impl AsFd, path: &Path, flags: OFlags) -> io::Result<OwnedFd> {
    let path = if path.as_os_str().is_empty() { Path::new(".") } else { path };
    let flags = flags | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
    Ok(rustix::fs::openat2(folder, path, flags, Mode::empty(), ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS)?)
}

pub fn open_folder(folder: &Dir, path: &Path) -> io::Result<Dir> {
    open_beneath(folder, path, OFlags::DIRECTORY).map(Dir::from)
}

pub fn open_file(folder: &Dir, path: &Path, to_write: bool) -> io::Result<File> {
    open_beneath(folder, path, if to_write { OFlags::WRONLY } else { OFlags::RDONLY }).map(File::from)
}

/// A path has one spelling here.
pub fn spelled(path: PathBuf) -> PathBuf {
    path
}

/// Two links mean that it has no subfolder, which spares listing a folder of many files.
pub fn may_hold_folders(folder: &Metadata) -> bool {
    folder.nlink() != 2
}

/// This very program, even after an upgrade has replaced its file.
pub fn own_binary() -> io::Result<PathBuf> {
    Ok("/proc/self/exe".into())
}

pub fn die_with_parent() -> io::Result<()> {
    Ok(rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?)
}

/// Not the kernel's parent-death signal, which comes when the thread that started this process ends.
pub fn parent_gone() -> io::Result<impl Future<Output = ()>> {
    let parent = rustix::process::getppid().ok_or_else(|| io::Error::other("it is outside this PID namespace"))?;
    let pidfd = super::wakeups::reader(rustix::process::pidfd_open(parent, PidfdFlags::empty())?)?;
    Ok(async move {
        if rustix::process::getppid() == Some(parent) {
            let _ = pidfd.ready(Interest::READABLE).await;
        }
    })
}

/// While it lasts, this thread has no capabilities, as a cell has none.
pub struct CellAuthority(CapabilitySets);

impl CellAuthority {
    pub fn assume() -> Result<Self, String> {
        let lower = |held| {
            rustix::thread::set_capabilities(None, CapabilitySets { effective: CapabilitySet::empty(), ..held })
                .map(|()| held)
        };
        rustix::thread::capabilities(None)
            .and_then(lower)
            .map(CellAuthority)
            .map_err(|error| format!("could not drop capabilities: {error}"))
    }
}

impl Drop for CellAuthority {
    fn drop(&mut self) {
        let _ = rustix::thread::set_capabilities(None, self.0);
    }
}

// tokio's own standard streams go through a thread, which would double the latency of a run.

pub fn input() -> Box<dyn AsyncRead + Send + Unpin> {
    if let Ok(pipe) = widened(io::stdin()).and_then(pipe::Receiver::from_owned_fd) {
        Box::new(pipe)
    } else if let Ok(socket) = as_socket(io::stdin()) {
        Box::new(socket)
    } else {
        Box::new(tokio::io::stdin())
    }
}

pub fn output() -> Box<dyn AsyncWrite + Send + Unpin> {
    if let Ok(pipe) = widened(io::stdout()).and_then(pipe::Sender::from_owned_fd) {
        Box::new(pipe)
    } else if let Ok(socket) = as_socket(io::stdout()) {
        Box::new(socket)
    } else {
        Box::new(tokio::io::stdout())
    }
}

fn widened(stream: impl AsFd) -> io::Result<OwnedFd> {
    let _ = rustix::pipe::fcntl_setpipe_size(&stream, PIPE_BYTES);
    stream.as_fd().try_clone_to_owned()
}

fn as_socket(stream: impl AsFd) -> io::Result<tokio::net::UnixStream> {
    let socket = std::os::unix::net::UnixStream::from(stream.as_fd().try_clone_to_owned()?);
    socket.local_addr()?;
    socket.set_nonblocking(true)?;
    tokio::net::UnixStream::from_std(socket)
}

/// Completes when the client has closed standard output or died, even if nothing is being written.
pub async fn reader_is_gone() {
    // It is never written to, so it need not be a pipe.
    if let Ok(stdout) = io::stdout().as_fd().try_clone_to_owned().and_then(pipe::Sender::from_owned_fd_unchecked) {
        while let Ok(ready) = stdout.ready(Interest::WRITABLE).await {
            if ready.is_write_closed() {
                return;
            }
            let _ = stdout.try_io(|| io::Result::<()>::Err(io::ErrorKind::WouldBlock.into()));
        }
    }
    std::future::pending().await
}
