//! A session's checkpoint: a sleeping copy of its interpreter, which shares its memory.
//!
//! This runs inside a cell, with a script's rights, and so is no part of confinement.

use std::io;
use std::os::fd::{AsRawFd, BorrowedFd, OwnedFd, RawFd};

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::fs::{FileType, Mode, OFlags, SeekFrom};
use rustix::io::Errno;
use rustix::net::{AddressFamily, SocketType};

use crate::{CONTROL_FD, pages, sys, wire};

/// The keeper spares a process of this name when it ends an interpreter.
pub(crate) const NAME: &std::ffi::CStr = c"cell-checkpoint";
/// Descriptors are searched this many at a time, until the second half of them is closed.
const DESCRIPTOR_STEP: RawFd = 1024;

/// Takes a checkpoint, whose socket to the server is next on [`CONTROL_FD`]. The copy exits when
/// that closes. Returns false in the caller, and true in a copy that the server has woken.
///
/// With `as_sibling` the copy is a child of the caller's parent, so that a script cannot wait for it.
///
/// # Safety
/// The process must have one thread, and its socket to the server must be at [`CONTROL_FD`].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn toolcell_checkpoint(as_sibling: bool) -> bool {
    // SAFETY: the caller's promise.
    let control = unsafe { BorrowedFd::borrow_raw(CONTROL_FD) };
    // Not in the place of a standard stream that a script has closed.
    let Ok(server) =
        wire::receive_descriptors(control).map_or(Err(Errno::BADF), |[low]| rustix::io::fcntl_dupfd_cloexec(low, 3))
    else {
        return false;
    };
    let Ok((settled, settling)) = io::pipe() else { return false };
    let in_use = if as_sibling { pages::in_use() } else { Vec::new() };
    let signals = sys::block_signals(true);
    // SAFETY: the caller's promise.
    let is_copy = matches!(unsafe { sys::fork_with(if as_sibling { libc::CLONE_PARENT } else { 0 }) }, Ok(None));
    if is_copy {
        drop(settled);
        // The socket closes only with the process, which tells the server that its memory is free.
        sleep(&server, settling.into()).unwrap_or_else(|| sys::exit(0));
    } else {
        drop(settling);
        let _ = rustix::io::read(settled, &mut [0]);
        pages::unshare(&in_use);
    }
    sys::restore_signals(&signals);
    is_copy
}

/// A number that changes with the regular files that are open for writing, and is 0 without any.
#[unsafe(no_mangle)]
pub extern "C" fn toolcell_written_files() -> u32 {
    let identity = |number: RawFd| {
        // SAFETY: it was just found open, and is only asked about.
        let fd = unsafe { BorrowedFd::borrow_raw(number) };
        rustix::fs::fcntl_getfl(fd).ok().filter(|flags| *flags & OFlags::ACCMODE != OFlags::RDONLY)?;
        let found = rustix::fs::fstat(fd).ok().filter(|found| FileType::from_raw_mode(found.st_mode).is_file())?;
        Some((found.st_ino as u32).wrapping_mul(number as u32 * 2 + 1))
    };
    open_descriptors().into_iter().filter(|&number| number > 2).filter_map(identity).fold(0, u32::wrapping_add)
}

/// Closes `settling` once it shares nothing more, and waits for its own standard descriptors.
fn sleep(server: &OwnedFd, settling: OwnedFd) -> Option<()> {
    rustix::thread::set_name(NAME).ok()?;
    rustix::process::setsid().ok()?;
    let dead = rustix::net::socket(AddressFamily::UNIX, SocketType::STREAM, None).ok()?;
    let own = [server, &settling, &dead].map(AsRawFd::as_raw_fd);
    for number in open_descriptors().into_iter().filter(|number| !own.contains(number)) {
        // SAFETY: it is open, and whatever owns it finds an open descriptor there afterwards too.
        unsafe { detach(number, &dead) }.ok()?;
    }
    drop((settling, dead));
    let handed: [OwnedFd; 4] = wire::receive_descriptors(server)?;
    for (fd, number) in handed.into_iter().zip([CONTROL_FD, 0, 1, 2]) {
        // SAFETY: these four are the interpreter's to replace.
        unsafe { sys::duplicate_to(&fd, number) }.ok()?;
        if fd.as_raw_fd() == number {
            std::mem::forget(fd);
        }
    }
    Some(())
}

/// Gives a file an offset and locks of its own. Anything with a far end is cut off, or that end
/// would never see the interpreter close it.
///
/// # Safety
/// `number` must be open, and this replaces it.
unsafe fn detach(number: RawFd, dead: &OwnedFd) -> io::Result<()> {
    // SAFETY: the caller's promise.
    let fd = unsafe { BorrowedFd::borrow_raw(number) };
    let inheritance = rustix::io::fcntl_getfd(fd)?;
    let reopened = match FileType::from_raw_mode(rustix::fs::fstat(fd)?.st_mode) {
        _ if number < 3 => None,
        FileType::RegularFile | FileType::Directory => match reopen(fd) {
            Ok(reopened) => Some(reopened),
            Err(_) => return Ok(()),
        },
        FileType::CharacterDevice if !rustix::termios::isatty(fd) => return Ok(()),
        _ => None,
    };
    // SAFETY: the caller's promise.
    unsafe { sys::duplicate_to(reopened.as_ref().unwrap_or(dead), number) }?;
    Ok(rustix::io::fcntl_setfd(fd, inheritance)?)
}

fn reopen(fd: BorrowedFd) -> rustix::io::Result<OwnedFd> {
    let flags = rustix::fs::fcntl_getfl(fd)? & (OFlags::ACCMODE | OFlags::APPEND);
    let reopened = rustix::fs::open(sys::path_of(fd), flags, Mode::empty())?;
    rustix::fs::seek(&reopened, SeekFrom::Start(rustix::fs::tell(fd)?))?;
    Ok(reopened)
}

/// By `poll`, since the landlock tier has no `/proc/self/fd` to list.
fn open_descriptors() -> Vec<RawFd> {
    let mut open = Vec::new();
    for first in (0..).step_by(DESCRIPTOR_STEP as usize) {
        let numbers = first..first + DESCRIPTOR_STEP;
        // SAFETY: `poll` only reports one that is closed.
        let borrow = |number| PollFd::from_borrowed_fd(unsafe { BorrowedFd::borrow_raw(number) }, PollFlags::empty());
        let mut polled: Vec<_> = numbers.clone().map(borrow).collect();
        // It takes no more at once than may be open, and that is at least 64.
        if polled.chunks_mut(64).any(|chunk| rustix::event::poll(chunk, Some(&Timespec::default())).is_err()) {
            break;
        }
        open.extend(numbers.zip(polled).filter(|(_, fd)| !fd.revents().contains(PollFlags::NVAL)).map(|found| found.0));
        if open.last().is_none_or(|&last| last < first + DESCRIPTOR_STEP / 2) {
            break;
        }
    }
    open
}
