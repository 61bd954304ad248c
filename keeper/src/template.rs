//! A template: a warm interpreter that only ever forks cells.

use std::io;
use std::ops::Range;
use std::os::fd::{BorrowedFd, RawFd};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use rustix::process::Signal;
use rustix::thread::UnshareFlags;

use crate::cell::{self, CellFds, User};
use crate::{CONTROL_FD, Filter, Tier, mounts, pages, sys, wire};

/// Arranges for `command` to start as a template, with `control` at [`CONTROL_FD`].
///
/// `executable` is the real path of the interpreter. The spawning thread must outlive the template.
pub fn confine_template(
    command: &mut Command,
    tier: Tier,
    executable: PathBuf,
    allow_list: Option<Filter>,
    control: RawFd,
) {
    let user = User::current();
    let prepare = move || -> io::Result<()> {
        rustix::process::setsid()?;
        if tier == Tier::Namespaces {
            // SAFETY: the descriptor table is not among what is unshared.
            unsafe {
                rustix::thread::unshare_unsafe(UnshareFlags::NEWUSER | UnshareFlags::NEWNS | UnshareFlags::NEWNET)
            }?;
            user.map_to_itself()?;
            // Every cell's /proc/self/exe leads to this mount, and Landlock does not stop `chmod`.
            mounts::make_read_only(&executable)?;
        }
        rustix::process::set_parent_process_death_signal(Some(Signal::KILL))?;
        // SAFETY: the caller keeps `control` open, and this process is about to `exec`.
        unsafe { sys::duplicate_to(BorrowedFd::borrow_raw(control), CONTROL_FD) }?;
        if let Some(filter) = &allow_list {
            rustix::thread::set_no_new_privs(true)?;
            sys::install_filter(filter)?;
        }
        Ok(())
    };
    // SAFETY: `prepare` takes no lock but the allocator's, which libc's fork leaves usable.
    unsafe { command.pre_exec(prepare) };
}

/// Forks a cell for each request on [`CONTROL_FD`], and exits when the server closes it.
/// Returns only in a cell's interpreter, once that is confined.
///
/// # Safety
/// The process must have one thread, and its socket to the server must be at [`CONTROL_FD`].
#[unsafe(no_mangle)]
pub unsafe extern "C" fn toolcell_fork_cells() {
    // SAFETY: the caller's promise.
    let server = unsafe { BorrowedFd::borrow_raw(CONTROL_FD) };
    sys::set_disposition(libc::SIGCHLD, libc::SIG_IGN);
    fill_gaps();
    use_huge_pages();
    while let Ok(Some((tier, fds))) = wire::receive_into::<Tier>(server, &mut [0]) {
        let Some(fds) = CellFds::from_received(fds) else { continue };
        // SAFETY: the caller's promise.
        if let Some(user) = unsafe { cell::fork_keeper(tier, &fds) } {
            return cell::enter(user, fds);
        }
    }
    sys::exit(0)
}

/// Uses up the small gaps in Python's heap and in libc's, so that a cell's new objects lie together and
/// cost it fewer pages of its own.
fn fill_gaps() {
    type Allocate = unsafe extern "C" fn(usize) -> *mut libc::c_void;
    const MAX_GAPS: usize = 50_000;
    /// Blocks that follow each other for this long are in no small gap.
    const STRETCH: usize = 3000;
    // SAFETY: that is the function's type. The caller holds the interpreter's lock, which it needs.
    let objects: Option<Allocate> =
        unsafe { std::mem::transmute(libc::dlsym(libc::RTLD_DEFAULT, c"PyObject_Malloc".as_ptr())) };
    for (allocate, sizes) in
        objects.map(|objects| (objects, 16..=512)).into_iter().chain([(libc::malloc as Allocate, 24..=1032)])
    {
        for size in sizes.step_by(16) {
            let (mut last, mut stretch) = (0, 0);
            for _ in 0..MAX_GAPS {
                // SAFETY: the block is never used or freed.
                let address = std::hint::black_box(unsafe { allocate(size) }) as usize;
                stretch = if address.wrapping_sub(last) <= size + 8 { stretch + size } else { 0 };
                last = address;
                if stretch >= STRETCH {
                    break;
                }
            }
        }
    }
}

/// Moves the heap into huge pages where the kernel can (Linux 6.1). A fork then copies, and an exit
/// frees, a few page table entries and not thousands. A write still copies only one small page.
fn use_huge_pages() {
    const HUGE_PAGE: usize = 2 << 20;
    const MADV_COLLAPSE: libc::c_int = 25;
    for (Range { start, end }, _) in pages::mappings().into_iter().filter(|(_, name)| ["", "[heap]"].contains(&&**name))
    {
        for page in (start.next_multiple_of(HUGE_PAGE)..end - end % HUGE_PAGE).step_by(HUGE_PAGE) {
            // SAFETY: it changes how the memory is mapped, and not what it holds.
            unsafe { libc::madvise(page as *mut _, HUGE_PAGE, MADV_COLLAPSE) };
        }
    }
}
