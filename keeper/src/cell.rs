//! Confinement, step by step. `docs/security.md` lists the same steps in the same order.
//!
//! A cell is built by two processes. The keeper prepares the place (`build`), then forks the
//! interpreter, which locks itself in (`confine`). A step that fails ends the cell.

use std::fs::{self, DirBuilder, File};
use std::io;
use std::net::{Ipv4Addr, TcpListener};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::DirBuilderExt;
use std::os::unix::net::UnixListener;

use rustix::fs::{CWD, Mode, OFlags};
use rustix::process::{DumpableBehavior, Gid, Pid, Resource, Rlimit, Signal, Uid};
use rustix::thread::{CapabilitySet, CapabilitySets};

use crate::CONTROL_FD;
use crate::cgroup::Cgroups;
use crate::failure::{Result, Step};
use crate::keeper::Keeper;
use crate::member::Member;
use crate::supervisor::Supervisor;
use crate::wire::{self, Report};
use crate::{Failure, Listener, PROXY_ADDRESS, Plan, Tier, landlock, mounts, private, sys};

const CONFIRM_PATIENCE: std::time::Duration = std::time::Duration::from_secs(20);

pub(crate) const NAMESPACES: libc::c_int =
    libc::CLONE_NEWUSER | libc::CLONE_NEWNS | libc::CLONE_NEWPID | libc::CLONE_NEWNET | libc::CLONE_NEWIPC;

/// Everything that a new cell starts with.
pub struct CellFds {
    /// A file that holds the serialised [`Plan`].
    pub plan: OwnedFd,
    /// The keeper's socket to the server.
    pub keeper: OwnedFd,
    /// The interpreter's socket to the server.
    pub control: OwnedFd,
    pub stdio: [OwnedFd; 3],
}

impl CellFds {
    pub fn borrowed(&self) -> [BorrowedFd<'_>; 6] {
        let [stdin, stdout, stderr] = &self.stdio;
        [&self.plan, &self.keeper, &self.control, stdin, stdout, stderr].map(AsFd::as_fd)
    }

    pub(crate) fn from_received(fds: Vec<OwnedFd>) -> Option<Self> {
        let [plan, keeper, control, stdin, stdout, stderr] = fds.try_into().ok()?;
        Some(CellFds { plan, keeper, control, stdio: [stdin, stdout, stderr] })
    }
}

/// The invoking user, read before a new user namespace hides it.
#[derive(Clone, Copy)]
pub(crate) struct User(Uid, Gid);

impl User {
    pub(crate) fn current() -> Self {
        User(rustix::process::geteuid(), rustix::process::getegid())
    }

    pub(crate) fn map_to_itself(self) -> rustix::io::Result<()> {
        let (uid, gid) = (self.0.as_raw(), self.1.as_raw());
        sys::write_setting(CWD, "/proc/self/setgroups", "deny")?;
        sys::write_setting(CWD, "/proc/self/uid_map", &format!("{uid} {uid} 1"))?;
        sys::write_setting(CWD, "/proc/self/gid_map", &format!("{gid} {gid} 1"))
    }
}

/// Starts a cell whose plan names a program. Returns the child for the caller to reap.
pub fn spawn_cell(tier: Tier, fds: CellFds) -> io::Result<Pid> {
    if let Some(child) = sys::fork()? {
        return Ok(child);
    }
    if tier == Tier::Namespaces {
        // Only a process with one thread can fork into namespaces, hence this one in between.
        // SAFETY: the fork above left one thread.
        let keeper = unsafe { fork_keeper(tier, &fds) };
        let Some(user) = keeper else {
            // SAFETY: this process only waits and exits.
            let _ = unsafe { sys::close_all_but(&mut []) };
            let _ = rustix::io::retry_on_intr(|| rustix::process::wait(rustix::process::WaitOptions::empty()));
            sys::exit(0)
        };
        enter(user, fds);
    } else {
        enter(User::current(), fds);
    }
    sys::exit(127)
}

/// Forks a keeper. Returns the user in the keeper, and `None` in the caller.
///
/// # Safety
/// The caller must have one thread.
pub(crate) unsafe fn fork_keeper(tier: Tier, fds: &CellFds) -> Option<User> {
    let user = User::current();
    let forked = match tier {
        // SAFETY: the caller's promise.
        Tier::Namespaces => match unsafe { sys::fork_with(NAMESPACES) } {
            Err(error) if matches!(error.raw_os_error(), Some(libc::EAGAIN | libc::ENOMEM)) => Err(error).step("fork"),
            forked => forked.tier_step("create namespaces"),
        },
        Tier::Landlock | Tier::None => sys::fork().step("fork"),
    };
    match forked {
        Ok(None) => return Some(user),
        Ok(Some(_)) => {}
        Err(failure) => drop(wire::send(&fds.keeper, &Report::Failed(failure), &[])),
    }
    None
}

/// Turns a new process into a keeper. Returns only in the interpreter, once that is confined.
pub(crate) fn enter(user: User, fds: CellFds) {
    sys::block_signals(true);
    sys::set_disposition(libc::SIGCHLD, libc::SIG_DFL);
    let plan = match shed_inheritance(&fds) {
        Ok(plan) => plan,
        Err(failure) => {
            let _ = wire::send(&fds.keeper, &Report::Failed(failure), &[]);
            sys::exit(1)
        }
    };
    let CellFds { plan: plan_file, keeper: server, control, stdio } = fds;
    drop(plan_file);
    let mut keeper = Keeper::new(plan, server);
    match build(&mut keeper, user, control, stdio) {
        // The interpreter has closed the keeper's descriptors already.
        Ok(false) => std::mem::forget(keeper),
        Ok(true) => keeper.keep(),
        Err(failure) => keeper.fail(failure),
    }
}

fn shed_inheritance(fds: &CellFds) -> Result<Plan> {
    // SAFETY: this process never returns to the owners of the other descriptors. The interpreter
    // does, and its Python objects hold no descriptor that they still use.
    unsafe { sys::close_all_but(&mut fds.borrowed().map(|fd| fd.as_raw_fd())) }
        .tier_step("close inherited descriptors")?;
    fds.plan.try_clone().and_then(wire::read_file).step("read the plan")
}

/// The keeper's steps. Returns false in the interpreter.
fn build(keeper: &mut Keeper, user: User, control: OwnedFd, stdio: [OwnedFd; 3]) -> Result<bool> {
    let plan = &keeper.plan;
    // 1. Leave the server's session, and adopt whatever the cell orphans.
    rustix::process::setsid().step("start a session")?;
    rustix::process::set_child_subreaper(Some(rustix::process::getpid())).step("become a subreaper")?;
    // 2. Keep the user's own id in the new user namespace.
    if plan.tier == Tier::Namespaces {
        user.map_to_itself().tier_step("map the user's id")?;
    }
    // 3. Make the control groups.
    keeper.cgroups.create(&plan.cgroups)?;
    // 4. Swap the root for one that holds only the view, and start a private loopback.
    if plan.tier == Tier::Namespaces {
        mounts::swap_root(plan)?;
        sys::bring_loopback_up().tier_step("start the private loopback")?;
    }
    // 5. Make the private folder and the listeners for tool calls and for the proxy.
    DirBuilder::new().mode(0o700).create(&plan.private).step(format_args!("create {}", plan.private.display()))?;
    keeper.made_private = true;
    let handles = furnish(plan)?;
    // 6. From here on nothing gains privileges. The keeper acts for the cell, so bound it too.
    if plan.tier != Tier::None {
        rustix::thread::set_no_new_privs(true).tier_step("set no_new_privs")?;
    }
    if plan.tier == Tier::Landlock {
        landlock::restrict_keeper(plan)?;
    }
    // 7. Fork the interpreter, and wait until it confirms that it is confined.
    let Some(interpreter) = fork_interpreter(keeper, control, stdio)? else {
        std::mem::forget(handles);
        return Ok(false);
    };
    keeper.members.push(Member::new(&keeper.plan, interpreter, None));
    let handles: Vec<_> = handles.iter().map(AsFd::as_fd).collect();
    wire::send(&keeper.server, &Report::Ready, &handles).step("reach the server")?;
    Ok(true)
}

/// Returns the interpreter's process id once it is confined, or `None` in the interpreter.
pub(crate) fn fork_interpreter(keeper: &mut Keeper, control: OwnedFd, stdio: [OwnedFd; 3]) -> Result<Option<i32>> {
    let (ours, theirs) = wire::pair().step("create a socket pair")?;
    let Some(interpreter) = sys::fork().step("fork the interpreter")? else {
        start_confined(&keeper.plan, &keeper.cgroups, theirs, control, stdio);
        std::mem::forget(ours);
        return Ok(None);
    };
    drop((theirs, control, stdio));
    retire_from_parent(&keeper.plan).step("drop the keeper's privileges")?;
    // In a session, another of the cell's processes could stop it for good.
    let _ =
        rustix::net::sockopt::set_socket_timeout(&ours, rustix::net::sockopt::Timeout::Recv, Some(CONFIRM_PATIENCE));
    let mut hear = || {
        let mut confirmed = false;
        while let Some((outcome, fds)) =
            wire::receive_into::<Result<()>>(&ours, &mut [0; 1024]).step("hear from the interpreter")?
        {
            outcome?;
            confirmed = true;
            keeper.supervisors.extend(fds.into_iter().map(|fd| Supervisor::new(fd, interpreter.as_raw_pid())));
        }
        confirmed.then_some(Some(interpreter.as_raw_pid())).ok_or("it died first").step("confine the interpreter")
    };
    hear().inspect_err(|_| drop(sys::kill(interpreter.as_raw_pid(), libc::SIGKILL)))
}

/// Fills the private folder. Returns it, the workspace and the listeners, for the server.
fn furnish(plan: &Plan) -> Result<Vec<OwnedFd>> {
    let folder_flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC;
    let folder = rustix::fs::open(&plan.private, folder_flags, Mode::empty()).step("open the private folder")?;
    let mut names = vec![private::HOME, private::LIB, private::OUT, private::TMP];
    names.extend(plan.listener.is_none().then_some(private::RPC));
    names.extend(plan.workspace.starts_with(&plan.private).then_some(private::WORKSPACE));
    names.extend((plan.tier == Tier::Landlock).then_some(private::SHM));
    for name in names {
        let is_sealed = name == private::WORKSPACE && !plan.workspace_is_writable;
        rustix::fs::mkdirat(&folder, name, if is_sealed { Mode::RUSR | Mode::XUSR } else { Mode::RWXU })
            .step(format_args!("create the private folder {name}"))?;
        if name == private::OUT || name == private::WORKSPACE {
            let never = rustix::fs::Timespec { tv_sec: private::UNTOUCHED, tv_nsec: 0 };
            let times = rustix::fs::Timestamps { last_access: never, last_modification: never };
            rustix::fs::utimensat(&folder, name, &times, rustix::fs::AtFlags::empty()).step("date a private folder")?;
        }
    }
    for (path, content) in &plan.files {
        fs::write(path, content).step(format_args!("write {}", path.display()))?;
    }
    let workspace = sys::open_planned(&plan.workspace)
        .and_then(|found| rustix::fs::openat(found, ".", folder_flags, Mode::empty()))
        .step(format_args!("open the workspace {}", plan.workspace.display()))?;
    // By a relative name, since a socket's address has room for only 107 bytes.
    rustix::process::fchdir(&folder).step("enter the private folder")?;
    let listener = match plan.listener {
        Some(Listener::Unix) => Some(UnixListener::bind(private::SOCKET).map(OwnedFd::from)),
        Some(Listener::Tcp) => Some(TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).map(OwnedFd::from)),
        None => None,
    };
    let proxy = plan.has_proxy.then(|| match plan.tier {
        Tier::Namespaces => TcpListener::bind(PROXY_ADDRESS).map(OwnedFd::from),
        _ => UnixListener::bind(private::PROXY).map(OwnedFd::from),
    });
    let listeners =
        [listener.transpose().step("listen for tool calls")?, proxy.transpose().step("listen for the proxy")?];
    Ok([folder, workspace].into_iter().chain(listeners.into_iter().flatten()).collect())
}

/// Leaves the keeper nothing of its parent's that it does not need, and closed to inspection.
fn retire_from_parent(plan: &Plan) -> io::Result<()> {
    let null = File::options().read(true).write(true).open("/dev/null")?;
    rustix::stdio::dup2_stdin(&null)?;
    rustix::stdio::dup2_stdout(&null)?;
    rustix::stdio::dup2_stderr(&null)?;
    rustix::thread::set_name(c"cell-keeper")?;
    rustix::process::set_dumpable_behavior(DumpableBehavior::NotDumpable)?;
    // To be raised again for removing a control group, and for renewing a session's mounts.
    let mut needed = CapabilitySet::DAC_OVERRIDE;
    needed.set(CapabilitySet::SYS_ADMIN, plan.tier == Tier::Namespaces && plan.shares_folders);
    Ok(set_capabilities(CapabilitySet::empty(), rustix::thread::capabilities(None)?.permitted & needed)?)
}

/// Runs `work` with the capabilities that the keeper has kept in reserve.
pub(crate) fn with_privileges<T>(work: impl FnOnce() -> T) -> T {
    let held = rustix::thread::capabilities(None).map_or(CapabilitySet::empty(), |held| held.permitted);
    let _ = set_capabilities(held, held);
    let outcome = work();
    // The supervisor must not act with them.
    set_capabilities(CapabilitySet::empty(), held).unwrap_or_else(|_| sys::exit(1));
    outcome
}

fn set_capabilities(effective: CapabilitySet, permitted: CapabilitySet) -> rustix::io::Result<()> {
    rustix::thread::set_capabilities(None, CapabilitySets { effective, permitted, inheritable: CapabilitySet::empty() })
}

/// Confines a new child of the keeper, and executes the plan's program if there is one.
pub(crate) fn start_confined(plan: &Plan, cgroups: &Cgroups, keeper: OwnedFd, control: OwnedFd, stdio: [OwnedFd; 3]) {
    let fail = |keeper: &OwnedFd, failure: Failure| -> ! {
        let _ = wire::send(keeper, &Err::<(), _>(failure), &[]);
        sys::exit(1)
    };
    // Above CONTROL_FD, so that placing the interpreter's descriptors cannot overwrite it.
    let keeper = match keeper.as_raw_fd() {
        CONTROL_FD => rustix::io::fcntl_dupfd_cloexec(&keeper, CONTROL_FD + 1).unwrap_or_else(|_| sys::exit(1)),
        _ => keeper,
    };
    let notifications =
        confine(plan, cgroups, &keeper, control, stdio).unwrap_or_else(|failure| fail(&keeper, failure));
    let passed: Vec<_> = notifications.iter().map(AsFd::as_fd).collect();
    if wire::send(&keeper, &Ok::<_, Failure>(()), &passed).is_err() {
        sys::exit(1);
    }
    drop(notifications);
    // A session's later interpreter has these from the keeper.
    let _ = rustix::process::set_dumpable_behavior(DumpableBehavior::Dumpable);
    sys::set_disposition(libc::SIGALRM, libc::SIG_DFL);
    sys::block_signals(false);
    if let Some(program) = &plan.program {
        let Err(failure) = sys::execute(program).step(format_args!("start {}", program.argv[0].display()));
        fail(&keeper, failure);
    }
}

/// The steps of an interpreter or a command. Returns the descriptor on which supervised calls arrive.
fn confine(
    plan: &Plan,
    cgroups: &Cgroups,
    keeper: &OwnedFd,
    control: OwnedFd,
    stdio: [OwnedFd; 3],
) -> Result<Option<OwnedFd>> {
    // 8. Join the control groups, and a session that holds nothing but the cell. Enter the workspace.
    cgroups.join()?;
    rustix::process::setsid().step("start a session")?;
    rustix::process::set_parent_process_death_signal(Some(Signal::KILL)).step("tie the interpreter to its keeper")?;
    let enter = |folder| sys::open_planned(folder).and_then(rustix::process::fchdir);
    // The cell can remove a throw-away one.
    enter(&plan.workspace).or_else(|_| enter(&plan.private)).step("enter the workspace")?;
    if plan.has_terminal() {
        rustix::process::ioctl_tiocsctty(&stdio[0]).step("take the terminal")?;
    }
    // 9. Hold no descriptor but the standard three and the socket to the server.
    place_descriptors(keeper, control, stdio).step("set up descriptors")?;
    // 10. Set hard resource limits.
    set_rlimits(plan).step("set resource limits")?;
    if plan.tier == Tier::None {
        return Ok(None);
    }
    // 11. Enter the Landlock domain.
    landlock::restrict_cell(plan)?;
    // 12. Drop every capability. With no_new_privs, `exec` cannot bring one back, even for root.
    set_capabilities(CapabilitySet::empty(), CapabilitySet::empty()).step("drop capabilities")?;
    // 13. Filter system calls.
    if let Some(filter) = &plan.base_filter {
        sys::install_filter(filter).tier_step("install the seccomp allow-list")?;
    }
    let filter = plan.cell_filter.as_ref().ok_or("the plan has none").step("install the cell's seccomp filter")?;
    match plan.supervised {
        true => sys::install_supervised_filter(filter).map(Some),
        false => sys::install_filter(filter).map(|()| None),
    }
    .tier_step("install the cell's seccomp filter")
}

fn place_descriptors(keeper: &OwnedFd, control: OwnedFd, stdio: [OwnedFd; 3]) -> io::Result<()> {
    let placed = std::mem::ManuallyDrop::new((control, stdio));
    let (control, [stdin, stdout, stderr]) = &*placed;
    rustix::stdio::dup2_stdin(stdin)?;
    rustix::stdio::dup2_stdout(stdout)?;
    rustix::stdio::dup2_stderr(stderr)?;
    // SAFETY: the interpreter forgets every owner of a descriptor that the keeper made.
    unsafe {
        sys::duplicate_to(control, CONTROL_FD)?;
        sys::close_all_but(&mut [keeper.as_raw_fd(), CONTROL_FD])
    }
}

fn set_rlimits(plan: &Plan) -> io::Result<()> {
    let limits = &plan.limits;
    let lower = |resource, value: u64| {
        let value = Some(value.min(rustix::process::getrlimit(resource).maximum.unwrap_or(u64::MAX)));
        rustix::process::setrlimit(resource, Rlimit { current: value, maximum: value })
    };
    let inherited_data = match plan.program {
        Some(_) => 0,
        None => crate::tree::memory_of("self").map_or(0, |memory| memory.data),
    };
    lower(Resource::Core, 0)?;
    lower(Resource::Fsize, limits.file_bytes)?;
    lower(Resource::Nofile, limits.open_files)?;
    lower(Resource::Data, limits.data_bytes.saturating_add(inherited_data))?;
    if limits.tasks_by_rlimit {
        // The keeper is in the same user namespace, and counts.
        lower(Resource::Nproc, limits.tasks + 1)?;
    }
    if let Some(bytes) = limits.stack_bytes {
        lower(Resource::Stack, bytes)?;
    }
    Ok(())
}
