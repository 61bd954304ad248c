//! `bind` and `connect`, where Landlock cannot tell the cell's own Unix sockets from the host's.
//!
//! A cell in the `landlock` tier never holds an Internet socket. One that asks for TCP gets a Unix socket, which can
//! be connected to the proxy and to no other address.

use std::ffi::OsStr;
use std::net::SocketAddrV4;
use std::os::fd::{AsFd, AsRawFd, OwnedFd};
use std::os::unix::ffi::OsStrExt;
use std::path::PathBuf;

use rustix::fs::OFlags;
use rustix::io::{Errno, Result};
use rustix::net::{AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use rustix::process::{Pid, PidfdFlags, PidfdGetfdFlags};

use super::caller::{Caller, location_of};
use super::files::check_writable;
use super::{Answer, errno};
use crate::{PROXY_ADDRESS, Plan, Tier, UNIX_SOCKET_ABI, private, sys, tree};

pub(super) fn answer(plan: &Plan, caller: &Caller, name: &str) -> Option<Result<Answer>> {
    match name {
        "socket" => Some(stand_in(caller)),
        "bind" => Some(bind(plan, caller)),
        "connect" => Some(connect(plan, caller)),
        _ => None,
    }
}

fn stand_in(caller: &Caller) -> Result<Answer> {
    let flags = SocketFlags::from_bits_truncate(caller.args[1] as u32);
    let file = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, flags | SocketFlags::CLOEXEC, None)?;
    Ok(Answer::File { file, close_on_exec: flags.contains(SocketFlags::CLOEXEC) })
}

/// The port and the host in an IPv4 address.
fn internet_address_in(address: &[u8]) -> Option<SocketAddrV4> {
    let [high, low, host @ ..] = *address.strip_prefix(&(libc::AF_INET as u16).to_ne_bytes())?.first_chunk::<6>()?;
    Some(SocketAddrV4::new(host.into(), u16::from_be_bytes([high, low])))
}

fn read_address(caller: &Caller) -> Result<Vec<u8>> {
    let length = caller.args[2] as u32 as usize;
    if !(2..=size_of::<libc::sockaddr_storage>()).contains(&length) {
        return Err(Errno::INVAL);
    }
    let mut address = vec![0; length];
    caller.read(caller.args[1], &mut address)?;
    Ok(address)
}

/// The file that an address names. An abstract address or another family's names none.
fn path_in(address: &[u8]) -> Option<PathBuf> {
    let name = address.strip_prefix(&(libc::AF_UNIX as u16).to_ne_bytes())?.split(|&byte| byte == 0).next()?;
    (!name.is_empty()).then(|| OsStr::from_bytes(name).into())
}

fn bind(plan: &Plan, caller: &Caller) -> Result<Answer> {
    let address = read_address(caller)?;
    if internet_address_in(&address).is_some() {
        return Ok(Answer::NoLoopback);
    }
    // An abstract name would be open to every process on the host.
    let path = path_in(&address).ok_or(Errno::ACCESS)?;
    let entry = caller.lookup_path(plan, libc::AT_FDCWD, path.clone())?.entry()?;
    check_writable(plan, &entry.location)?;
    let socket = Socket::of(caller)?;
    // A socket remembers the name that it was bound by, and programs hand that name on. If the
    // cell redirects the path meanwhile, it gains an empty socket file in a tree of its own.
    rustix::process::fchdir(&entry.folder)?;
    let address = SocketAddrUnix::new(if path == entry.location { &path } else { &entry.name })?;
    caller.with_umask(|| rustix::net::bind(&socket.fd, &address))?;
    socket.hand_back(caller)
}

fn connect(plan: &Plan, caller: &Caller) -> Result<Answer> {
    let mut address = read_address(caller)?;
    let (mut path, mut target) = (path_in(&address), None);
    let landlock_decides = plan.landlock_abi >= UNIX_SOCKET_ABI;
    match (plan.tier, internet_address_in(&address)) {
        (Tier::Namespaces, Some(_)) if landlock_decides => return Ok(Answer::Continue),
        (Tier::Namespaces, _) => {}
        (_, Some(PROXY_ADDRESS)) if plan.has_proxy => path = Some(plan.private.join(private::PROXY)),
        _ if path.is_none() => return Err(Errno::ACCESS),
        _ => {}
    }
    if let Some(path) = path {
        let file = caller.lookup_path(plan, libc::AT_FDCWD, path)?.target(true)?;
        if !is_private(plan, &file)? {
            return if landlock_decides { Ok(Answer::Continue) } else { Err(Errno::ACCESS) };
        }
        address = [&(libc::AF_UNIX as u16).to_ne_bytes(), sys::path_of(&file).as_os_str().as_bytes()].concat();
        target = Some(file);
    }
    Connecting { socket: Socket::of(caller)?, address, _target: target }.retry(caller)
}

/// Whether only the cell, or its keeper, can have made this file.
fn is_private(plan: &Plan, file: &OwnedFd) -> Result<bool> {
    match plan.tier {
        Tier::Namespaces => Ok(rustix::fs::fstat(file)?.st_dev == rustix::fs::stat(&plan.private)?.st_dev),
        _ => Ok(location_of(file)?.starts_with(&plan.private)),
    }
}

pub(super) struct Connecting {
    socket: Socket,
    address: Vec<u8>,
    /// Keeps the descriptor that `address` names open.
    _target: Option<OwnedFd>,
}

impl Connecting {
    pub(super) fn retry(self, caller: &Caller) -> Result<Answer> {
        let fd = &self.socket.fd;
        let flags = rustix::fs::fcntl_getfl(fd)?;
        rustix::fs::fcntl_setfl(fd, flags | OFlags::NONBLOCK)?;
        // The cell shares that flag and could clear it again, to hang its keeper.
        let result = sys::without_waiting(|| {
            // SAFETY: the kernel reads only as many bytes as `address` holds.
            let result =
                unsafe { libc::connect(fd.as_raw_fd(), self.address.as_ptr().cast(), self.address.len() as _) };
            sys::check(result.into()).map_err(errno)
        });
        rustix::fs::fcntl_setfl(fd, flags)?;
        match result {
            Ok(_) => self.socket.hand_back(caller),
            Err(Errno::AGAIN | Errno::INPROGRESS | Errno::ALREADY) if !flags.contains(OFlags::NONBLOCK) => {
                Ok(Answer::Later(self))
            }
            Err(Errno::INTR) => Ok(Answer::Later(self)),
            Err(error) => Err(error),
        }
    }
}

/// The socket that a call names.
struct Socket {
    fd: OwnedFd,
    /// For a stand-in: the flags of the descriptor that it will replace.
    replaces: Option<OFlags>,
}

impl Socket {
    fn of(caller: &Caller) -> Result<Self> {
        let number = caller.args[0] as i32;
        let process = caller.process().and_then(Pid::from_raw);
        let borrowed = rustix::process::pidfd_open(process.ok_or(Errno::SRCH)?, PidfdFlags::empty())
            .and_then(|process| rustix::process::pidfd_getfd(process, number, PidfdGetfdFlags::empty()));
        caller.still_waiting()?;
        match borrowed {
            Ok(fd) => Ok(Socket { fd, replaces: None }),
            // Container runtimes forbid borrowing a descriptor, so a new socket takes its place.
            Err(Errno::PERM | Errno::NOSYS) => {
                let flags = tree::field(caller.thread, &format!("fdinfo/{number}"), "flags");
                let flags = OFlags::from_bits_retain(
                    flags.and_then(|octal| u32::from_str_radix(&octal, 8).ok()).ok_or(Errno::BADF)?,
                );
                let fd = rustix::net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
                rustix::fs::fcntl_setfl(&fd, flags & OFlags::NONBLOCK)?;
                Ok(Socket { fd, replaces: Some(flags) })
            }
            Err(error) => Err(error),
        }
    }

    fn hand_back(self, caller: &Caller) -> Result<Answer> {
        if let Some(flags) = self.replaces {
            caller.replace_file(caller.args[0] as i32, self.fd.as_fd(), flags.contains(OFlags::CLOEXEC))?;
        }
        Ok(Answer::Done)
    }
}
