//! A thread that waits in a referred call: its arguments, its memory and its files.

use std::ffi::OsStr;
use std::fs;
use std::io::IoSliceMut;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, Mode, OFlags};
use rustix::io::{Errno, Result};

use super::errno;
use crate::{Plan, Tier, private, sys, tree};

const PATH_MAX: usize = 4096;
const PAGE: u64 = 4096;

pub(super) struct Caller {
    /// The supervisor owns this descriptor, and outlives its callers.
    notifications: RawFd,
    id: u64,
    pub thread: i32,
    pub number: usize,
    pub args: [u64; 6],
}

/// A path as a call names it: a folder descriptor of the caller's, and the address of a string.
#[derive(Clone, Copy)]
pub(super) struct At(pub i32, pub u64);

impl At {
    pub(super) fn cwd(path: u64) -> Self {
        At(libc::AT_FDCWD, path)
    }
}

/// A path copied out of the caller, with the folder that it starts from.
pub(super) struct Lookup {
    base: Option<OwnedFd>,
    path: PathBuf,
    /// It named `/dev/shm`, and now names the cell's own stand-in for that.
    pub redirected: bool,
}

/// A name in a folder that is held open, so that it cannot be led elsewhere.
pub(super) struct Entry {
    pub folder: OwnedFd,
    /// With any trailing slashes, which some calls give a meaning.
    pub name: PathBuf,
    pub location: PathBuf,
}

fn ioctl<T>(fd: RawFd, request: libc::Ioctl, argument: &mut T) -> Result<()> {
    // SAFETY: each caller passes the structure that its request is defined with.
    sys::check(unsafe { libc::ioctl(fd, request, std::ptr::from_mut(argument)) }.into()).map(drop).map_err(errno)
}

/// Runs the caller and the keeper in turn on one core. An old kernel refuses, and is only slower.
pub(super) fn prefer_synchronous_wake_ups(notifications: BorrowedFd) {
    const SYNC_WAKE_UP: libc::c_ulong = 1;
    // SAFETY: this request takes its flags by value.
    unsafe { libc::ioctl(notifications.as_raw_fd(), libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS, SYNC_WAKE_UP) };
}

/// Where the file behind `fd` is now.
pub(super) fn location_of(fd: impl AsFd) -> Result<PathBuf> {
    fs::read_link(sys::path_of(fd)).map_err(errno)
}

impl Caller {
    pub(super) fn receive(notifications: BorrowedFd) -> Option<Self> {
        // SAFETY: all zeros is a valid `seccomp_notif`, and is what the kernel asks for.
        let mut call: libc::seccomp_notif = unsafe { std::mem::zeroed() };
        let notifications = notifications.as_raw_fd();
        ioctl(notifications, libc::SECCOMP_IOCTL_NOTIF_RECV, &mut call).ok()?;
        Some(Caller {
            notifications,
            id: call.id,
            thread: call.pid as i32,
            number: call.data.nr as usize,
            args: call.data.args,
        })
    }

    /// Proves that `thread` still names the caller, and so that what was read through it was its.
    pub(super) fn still_waiting(&self) -> Result<()> {
        ioctl(self.notifications, libc::SECCOMP_IOCTL_NOTIF_ID_VALID, &mut { self.id })
    }

    fn send(&self, error: i32, flags: u32) {
        // It fails only when the caller is gone.
        let mut response = libc::seccomp_notif_resp { id: self.id, val: 0, error, flags };
        let _ = ioctl(self.notifications, libc::SECCOMP_IOCTL_NOTIF_SEND, &mut response);
    }

    pub(super) fn respond(self, result: Result<()>) {
        self.send(result.err().map_or(0, |error| -error.raw_os_error()), 0);
    }

    pub(super) fn let_through(self) {
        self.send(0, libc::SECCOMP_USER_NOTIF_FLAG_CONTINUE as u32);
    }

    pub(super) fn respond_with_file(self, file: BorrowedFd, close_on_exec: bool) {
        if let Err(error) = self.add_file(file, libc::SECCOMP_ADDFD_FLAG_SEND as u32, 0, close_on_exec) {
            self.respond(Err(error));
        }
    }

    pub(super) fn replace_file(&self, number: i32, file: BorrowedFd, close_on_exec: bool) -> Result<()> {
        self.add_file(file, libc::SECCOMP_ADDFD_FLAG_SETFD as u32, number as u32, close_on_exec)
    }

    fn add_file(&self, file: BorrowedFd, flags: u32, newfd: u32, close_on_exec: bool) -> Result<()> {
        let newfd_flags = if close_on_exec { libc::O_CLOEXEC as u32 } else { 0 };
        let mut request =
            libc::seccomp_notif_addfd { id: self.id, flags, srcfd: file.as_raw_fd() as u32, newfd, newfd_flags };
        ioctl(self.notifications, libc::SECCOMP_IOCTL_NOTIF_ADDFD, &mut request)
    }

    pub(super) fn read(&self, address: u64, buffer: &mut [u8]) -> Result<()> {
        let length = buffer.len();
        let local = [IoSliceMut::new(buffer)];
        let remote = libc::iovec { iov_base: address as *mut _, iov_len: length };
        // SAFETY: `IoSliceMut` is laid out as an `iovec`, and only that buffer is written.
        let read = unsafe { libc::process_vm_readv(self.thread, local.as_ptr().cast(), 1, &remote, 1, 0) };
        if sys::check(read as _).map_err(errno)? as usize == length { Ok(()) } else { Err(Errno::FAULT) }
    }

    pub(super) fn read_string(&self, mut address: u64) -> Result<PathBuf> {
        let mut text = Vec::new();
        while text.len() < PATH_MAX {
            // A page at a time, since the next one may not be mapped.
            let start = text.len();
            text.resize(start + (PAGE - address % PAGE) as usize, 0);
            self.read(address, &mut text[start..])?;
            if let Some(end) = text.iter().position(|&byte| byte == 0) {
                return Ok(OsStr::from_bytes(&text[..end]).into());
            }
            address = address.wrapping_add((text.len() - start) as u64);
        }
        Err(Errno::NAMETOOLONG)
    }

    /// The file behind one of the caller's descriptors, or its current folder.
    pub(super) fn file(&self, fd: i32) -> Result<OwnedFd> {
        let link = match fd {
            libc::AT_FDCWD => format!("/proc/{}/cwd", self.thread),
            _ => format!("/proc/{}/fd/{fd}", self.thread),
        };
        let file = rustix::fs::open(link, OFlags::PATH | OFlags::CLOEXEC, Mode::empty());
        self.still_waiting()?;
        file.map_err(|error| if error == Errno::NOENT { Errno::BADF } else { error })
    }

    pub(super) fn lookup(&self, plan: &Plan, at: At) -> Result<Lookup> {
        self.lookup_path(plan, at.0, self.read_string(at.1)?)
    }

    pub(super) fn lookup_path(&self, plan: &Plan, folder: i32, path: PathBuf) -> Result<Lookup> {
        if path.is_relative() {
            return Ok(Lookup { base: Some(self.file(folder)?), path, redirected: false });
        }
        self.still_waiting()?;
        if let (Tier::Landlock, Ok(name), None) = (plan.tier, path.strip_prefix("/dev/shm"), plan.view.access(&path)) {
            return Ok(Lookup { base: None, path: plan.private.join(private::SHM).join(name), redirected: true });
        }
        // To the keeper, these would name its own descriptors.
        let aliases = [("/proc/self", ""), ("/dev/fd", "/fd"), ("/dev/stdout", "/fd/1"), ("/dev/stderr", "/fd/2")];
        let unaliased = aliases.into_iter().find_map(|(alias, meaning)| {
            let rest = path.strip_prefix(alias).ok()?;
            Some(Path::new(&format!("/proc/{}{meaning}", self.thread)).iter().chain(rest).collect())
        });
        Ok(Lookup { base: None, path: unaliased.unwrap_or(path), redirected: false })
    }

    pub(super) fn process(&self) -> Option<i32> {
        tree::field(self.thread, "status", "Tgid")?.parse().ok()
    }

    /// Runs `create` under the caller's umask.
    pub(super) fn with_umask<T>(&self, create: impl FnOnce() -> Result<T>) -> Result<T> {
        let umask = tree::field(self.thread, "status", "Umask").and_then(|octal| u32::from_str_radix(&octal, 8).ok());
        let own = rustix::process::umask(Mode::from_raw_mode(umask.ok_or(Errno::SRCH)?));
        let created = create();
        // The keeper's later children inherit it.
        rustix::process::umask(own);
        created
    }
}

impl Lookup {
    /// Follows the links in the last name, which may lead to a file that does not exist yet.
    pub(super) fn follow_links(&mut self) {
        const MAX_LINKS: usize = 40;
        for _ in 0..MAX_LINKS {
            let Ok(entry) = self.entry() else { return };
            let Ok(target) = rustix::fs::readlinkat(&entry.folder, &entry.name, Vec::new()) else { return };
            (self.base, self.path) = (Some(entry.folder), OsStr::from_bytes(target.as_bytes()).into());
        }
    }

    pub(super) fn is_empty(&self) -> bool {
        self.path.as_os_str().is_empty()
    }

    fn open(&self, path: &Path, flags: OFlags) -> Result<OwnedFd> {
        let base = self.base.as_ref().map_or(CWD, AsFd::as_fd);
        rustix::fs::openat(base, path, flags | OFlags::PATH | OFlags::CLOEXEC, Mode::empty())
    }

    /// The file that the path leads to.
    pub(super) fn target(&self, follow: bool) -> Result<OwnedFd> {
        self.open(&self.path, if follow { OFlags::empty() } else { OFlags::NOFOLLOW })
    }

    /// The path's last name, whether or not it exists.
    pub(super) fn entry(&self) -> Result<Entry> {
        let bytes = self.path.as_os_str().as_bytes();
        let end = bytes.iter().rposition(|&byte| byte != b'/').map_or(0, |last| last + 1);
        let start = bytes[..end].iter().rposition(|&byte| byte == b'/').map_or(0, |slash| slash + 1);
        if matches!(&bytes[start..end], b"" | b"." | b"..") {
            return Err(Errno::INVAL);
        }
        let part = |bytes| Path::new(OsStr::from_bytes(bytes));
        let folder = self.open(if start == 0 { Path::new(".") } else { part(&bytes[..start]) }, OFlags::DIRECTORY)?;
        let location = location_of(&folder)?.join(part(&bytes[start..end]));
        Ok(Entry { folder, name: part(&bytes[start..]).into(), location })
    }
}
