//! System calls that rustix leaves out, and the few that cannot be made safe by their types alone.

use std::convert::Infallible;
use std::ffi::{CString, c_long};
use std::io;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::ptr;

use rustix::fs::{Mode, OFlags};
use rustix::process::Pid;

use crate::Program;

pub(crate) fn check(result: c_long) -> io::Result<c_long> {
    if result < 0 { Err(io::Error::last_os_error()) } else { Ok(result) }
}

/// The kernel's Landlock ABI, or 0 without Landlock.
pub fn landlock_abi() -> u8 {
    const CREATE_RULESET_VERSION: u32 = 1;
    // SAFETY: with this flag the call takes no attributes and creates nothing.
    let abi =
        unsafe { libc::syscall(libc::SYS_landlock_create_ruleset, ptr::null::<u8>(), 0usize, CREATE_RULESET_VERSION) };
    u8::try_from(abi).unwrap_or(0)
}

/// Has libc's allocator return its free pages to the kernel.
pub fn release_free_memory() {
    // SAFETY: it has no precondition.
    #[cfg(target_env = "gnu")]
    unsafe {
        libc::malloc_trim(0)
    };
}

/// Forks through libc, which leaves the child's allocator usable. Returns `None` in the child.
pub(crate) fn fork() -> io::Result<Option<Pid>> {
    // SAFETY: every child runs only this crate's code, which takes no lock but the allocator's,
    // until it executes a program, exits, or returns to a single-threaded interpreter.
    Ok(Pid::from_raw(check(unsafe { libc::fork() }.into())? as i32))
}

/// Forks with flags for `clone`, such as those of new namespaces.
///
/// # Safety
/// libc does not see this fork, so the caller must have one thread.
pub(crate) unsafe fn fork_with(flags: libc::c_int) -> io::Result<Option<Pid>> {
    // SAFETY: without CLONE_VM or a stack this is a plain fork.
    let pid =
        unsafe { libc::syscall(libc::SYS_clone, c_long::from(flags | libc::SIGCHLD), 0usize, 0usize, 0usize, 0usize) };
    Ok(Pid::from_raw(check(pid)? as i32))
}

/// `execve`. Not `Command`, whose lock on the environment another thread may have held at the fork.
pub(crate) fn execute(program: &Program) -> io::Result<Infallible> {
    let argv = program.argv.iter().map(|argument| CString::new(argument.as_bytes())).collect::<Result<Vec<_>, _>>()?;
    let env = program.env.iter().map(|(name, value)| CString::new([name.as_bytes(), b"=", value.as_bytes()].concat()));
    let env = env.collect::<Result<Vec<_>, _>>()?;
    let pointers = |list: &[CString]| list.iter().map(|item| item.as_ptr()).chain([ptr::null()]).collect::<Vec<_>>();
    // SAFETY: both lists end in a null pointer, and their strings outlive the call.
    unsafe { libc::execve(argv[0].as_ptr(), pointers(&argv).as_ptr(), pointers(&env).as_ptr()) };
    Err(io::Error::last_os_error())
}

/// Ends the process without running the exit handlers that it inherited.
pub(crate) fn exit(code: i32) -> ! {
    // SAFETY: `_exit` has no preconditions.
    unsafe { libc::_exit(code) }
}

/// Closes every descriptor above the standard three, except `keep`.
///
/// # Safety
/// Nothing may use or drop the closed descriptors afterwards.
pub(crate) unsafe fn close_all_but(keep: &mut [RawFd]) -> io::Result<()> {
    keep.sort_unstable();
    let mut first = 3;
    for end in keep.iter().map(|&fd| fd as u32).chain([u32::MAX]) {
        if first < end {
            // SAFETY: the caller's promise.
            check(unsafe { libc::syscall(libc::SYS_close_range, first, end - 1, 0) })?;
        }
        first = first.max(end.saturating_add(1));
    }
    Ok(())
}

/// Makes `fd` also available as `number`, across `exec`.
///
/// # Safety
/// Nothing may use or drop what was at `number` afterwards.
pub(crate) unsafe fn duplicate_to(fd: impl AsFd, number: RawFd) -> io::Result<()> {
    // SAFETY: the caller's promise.
    check(unsafe { libc::dup2(fd.as_fd().as_raw_fd(), number) }.into())?;
    // SAFETY: only clears a flag, which `dup2` leaves when both numbers are the same.
    check(unsafe { libc::fcntl(number, libc::F_SETFD, 0) }.into()).map(drop)
}

pub(crate) fn set_disposition(signal: libc::c_int, disposition: libc::sighandler_t) {
    assert!(disposition == libc::SIG_DFL || disposition == libc::SIG_IGN);
    // SAFETY: neither disposition runs code.
    unsafe { libc::signal(signal, disposition) };
}

/// Runs `work`, in which any system call that waits for long fails with EINTR.
pub(crate) fn without_waiting<T>(work: impl FnOnce() -> T) -> T {
    extern "C" fn interrupt(_: libc::c_int) {}
    let every = |tv_usec| {
        let period = libc::timeval { tv_sec: 0, tv_usec };
        // SAFETY: it only reads the structure.
        unsafe {
            libc::syscall(
                libc::SYS_setitimer,
                libc::ITIMER_REAL,
                &libc::itimerval { it_interval: period, it_value: period },
                0usize,
            )
        };
    };
    // SAFETY: all zeros is a valid `sigaction`, one without SA_RESTART, and the handler does nothing.
    unsafe {
        let mut action: libc::sigaction = std::mem::zeroed();
        action.sa_sigaction = interrupt as extern "C" fn(_) as usize;
        libc::sigaction(libc::SIGALRM, &action, ptr::null_mut());
        libc::sigaddset(&mut action.sa_mask, libc::SIGALRM);
        libc::sigprocmask(libc::SIG_UNBLOCK, &action.sa_mask, ptr::null_mut());
    }
    every(10_000);
    let outcome = work();
    every(0);
    outcome
}

/// Blocks all signals, or none. Returns those that were blocked.
pub(crate) fn block_signals(all: bool) -> libc::sigset_t {
    // SAFETY: the set is initialised before it is read.
    unsafe {
        let mut set = std::mem::zeroed();
        if all {
            libc::sigfillset(&mut set)
        } else {
            libc::sigemptyset(&mut set)
        };
        restore_signals(&set)
    }
}

pub(crate) fn restore_signals(blocked: &libc::sigset_t) -> libc::sigset_t {
    let mut before = *blocked;
    // SAFETY: both are valid sets.
    unsafe { libc::sigprocmask(libc::SIG_SETMASK, blocked, &mut before) };
    before
}

/// The nanoseconds of processor time that a process has had.
pub(crate) fn cpu_time(pid: i32) -> Option<u64> {
    let (mut clock, mut time) = (0, libc::timespec { tv_sec: 0, tv_nsec: 0 });
    // SAFETY: each call only writes to its last argument.
    let is_read =
        unsafe { libc::clock_getcpuclockid(pid, &mut clock) == 0 && libc::clock_gettime(clock, &mut time) == 0 };
    is_read.then_some(time.tv_sec as u64 * 1_000_000_000 + time.tv_nsec as u64)
}

/// A descriptor that is readable while a blocked SIGCHLD is pending.
pub(crate) fn child_signals() -> io::Result<OwnedFd> {
    // SAFETY: the set is initialised before it is read, and the new descriptor has no other owner.
    unsafe {
        let mut set = std::mem::zeroed();
        libc::sigemptyset(&mut set);
        libc::sigaddset(&mut set, libc::SIGCHLD);
        let fd = check(libc::signalfd(-1, &set, libc::SFD_CLOEXEC | libc::SFD_NONBLOCK).into())?;
        Ok(OwnedFd::from_raw_fd(fd as RawFd))
    }
}

/// `kill` with the raw arguments, where 0 and negative numbers have their own meanings.
pub(crate) fn kill(pid: i32, signal: i32) -> io::Result<()> {
    // SAFETY: takes no pointer.
    check(unsafe { libc::kill(pid, signal) }.into()).map(drop)
}

/// The CPU seconds of all reaped descendants, and the peak resident KiB of the largest.
pub(crate) fn usage_of_children() -> (f64, u64) {
    // SAFETY: all zeros is a valid `rusage`, and the call only writes to it.
    let usage = unsafe {
        let mut usage: libc::rusage = std::mem::zeroed();
        libc::getrusage(libc::RUSAGE_CHILDREN, &mut usage);
        usage
    };
    let seconds = |time: libc::timeval| time.tv_sec as f64 + time.tv_usec as f64 / 1e6;
    (seconds(usage.ru_utime) + seconds(usage.ru_stime), usage.ru_maxrss as u64)
}

fn seccomp(filter: &[u64], flags: libc::c_ulong) -> io::Result<c_long> {
    let program = libc::sock_fprog {
        len: filter.len().try_into().map_err(|_| io::ErrorKind::InvalidInput)?,
        filter: filter.as_ptr().cast_mut().cast(),
    };
    // SAFETY: the kernel only reads `len` instructions of eight bytes each.
    check(unsafe { libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program) })
}

pub(crate) fn install_filter(filter: &[u64]) -> io::Result<()> {
    seccomp(filter, 0).map(drop)
}

/// Installs a filter and returns the descriptor on which its referred calls arrive.
pub(crate) fn install_supervised_filter(filter: &[u64]) -> io::Result<OwnedFd> {
    // The second flag (Linux 5.19) keeps a signal from restarting a call that was already carried out.
    let fd = seccomp(filter, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV)
        .or_else(|_| seccomp(filter, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER))?;
    // SAFETY: the descriptor is new and has no other owner.
    Ok(unsafe { OwnedFd::from_raw_fd(fd as RawFd) })
}

/// Sets `MOUNT_ATTR_*` flags on a mount, and if `recursive` on all mounts beneath it.
pub(crate) fn set_mount_flags(mount: impl AsFd, flags: u32, recursive: bool) -> io::Result<()> {
    let attributes: [u64; 4] = [flags.into(), 0, 0, 0];
    let (fd, scope) = (mount.as_fd().as_raw_fd(), libc::AT_EMPTY_PATH | if recursive { libc::AT_RECURSIVE } else { 0 });
    // SAFETY: `attributes` has the layout of `struct mount_attr`, and is only read.
    check(unsafe {
        libc::syscall(libc::SYS_mount_setattr, fd, c"".as_ptr(), scope, &attributes, size_of_val(&attributes))
    })
    .map(drop)
}

pub(crate) fn bring_loopback_up() -> io::Result<()> {
    let socket = rustix::net::socket(rustix::net::AddressFamily::INET, rustix::net::SocketType::DGRAM, None)?;
    // SAFETY: all zeros is a valid `ifreq`, which the call only reads.
    let result = unsafe {
        let mut request: libc::ifreq = std::mem::zeroed();
        request.ifr_name[..2].copy_from_slice(&[b'l' as _, b'o' as _]);
        request.ifr_ifru.ifru_flags = (libc::IFF_UP | libc::IFF_LOOPBACK | libc::IFF_RUNNING) as _;
        libc::ioctl(socket.as_raw_fd(), libc::SIOCSIFFLAGS as _, &request)
    };
    check(result.into()).map(drop)
}

/// Opens a path of the plan. One that has gained a symbolic link since is an error.
pub(crate) fn open_planned(path: &Path) -> rustix::io::Result<OwnedFd> {
    let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    rustix::fs::openat2(rustix::fs::CWD, path, flags, Mode::empty(), rustix::fs::ResolveFlags::NO_SYMLINKS)
}

pub(crate) fn is_folder(fd: impl AsFd) -> rustix::io::Result<bool> {
    Ok(rustix::fs::FileType::from_raw_mode(rustix::fs::fstat(fd)?.st_mode).is_dir())
}

/// A path that leads to exactly the file behind `fd`, for calls that take no descriptor.
pub(crate) fn path_of(fd: impl AsFd) -> PathBuf {
    format!("/proc/self/fd/{}", fd.as_fd().as_raw_fd()).into()
}

/// Writes to a kernel file that must already exist.
pub(crate) fn write_setting(folder: impl AsFd, name: &str, value: &str) -> rustix::io::Result<()> {
    let file = rustix::fs::openat(folder, name, OFlags::WRONLY | OFlags::CLOEXEC, Mode::empty())?;
    rustix::io::write(file, value.as_bytes()).map(drop)
}
