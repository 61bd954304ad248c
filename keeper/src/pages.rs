//! The pages that an interpreter shares with no other process, which are what a session costs.
//!
//! This runs inside a cell, with a script's rights, and so is no part of confinement. Where `/proc/self`
//! cannot be read, it does nothing.

use std::ffi::c_void;
use std::fs::File;
use std::ops::Range;
use std::os::fd::BorrowedFd;
use std::os::unix::fs::FileExt;
use std::slice;

use rustix::event::{PollFd, PollFlags, Timespec};
use rustix::mm::{Advice, MapFlags, ProtFlags};

use crate::{CONTROL_FD, sys};

/// Larger mappings hold a script's data, and would take long to look through.
const LARGEST_MAPPING: usize = 48 << 20;
const MAX_PACKED_PAGES: usize = 2048;
const MAX_UNSHARED_PAGES: usize = 1024;
/// Before each packed page: its address and its packed length.
const HEADER: usize = 2 * size_of::<usize>();

/// The private, writable mappings, each with its name.
pub(crate) fn mappings() -> Vec<(Range<usize>, String)> {
    let maps = std::fs::read("/proc/self/maps").unwrap_or_default();
    let parse = |line: &str| {
        let mut fields = line.split_whitespace();
        let (start, end) = fields.next()?.split_once('-')?;
        let range = usize::from_str_radix(start, 16).ok()?..usize::from_str_radix(end, 16).ok()?;
        (fields.next()? == "rw-p").then(|| (range, fields.nth(3).unwrap_or_default().into()))
    };
    String::from_utf8_lossy(&maps).lines().filter_map(parse).collect()
}

/// The addresses of up to `limit` pages that this process alone has written to.
fn own_pages(limit: usize) -> Vec<usize> {
    const PRESENT_FILE_AND_EXCLUSIVE: u64 = 1 << 63 | 1 << 61 | 1 << 56;
    const OWN: u64 = 1 << 63 | 1 << 56;
    let (Ok(pagemap), page) = (File::open("/proc/self/pagemap"), rustix::param::page_size()) else { return Vec::new() };
    let own_in = |range: Range<usize>| {
        let mut entries = vec![0; range.len() / page * 8];
        let _ = pagemap.read_exact_at(&mut entries, (range.start / page * 8) as u64);
        let is_own = |entry: &[u8; 8]| u64::from_ne_bytes(*entry) & PRESENT_FILE_AND_EXCLUSIVE == OWN;
        let pages = range.step_by(page).zip(entries.as_chunks().0);
        pages.filter_map(|(address, entry)| is_own(entry).then_some(address)).collect::<Vec<_>>()
    };
    let small = mappings().into_iter().map(|(range, _)| range).filter(|range| range.len() <= LARGEST_MAPPING);
    small.flat_map(own_in).take(limit).collect()
}

/// Whether the server has sent an order, or hung up. `wait` waits for that.
fn has_order(wait: bool) -> bool {
    // SAFETY: `poll` only reports one that is closed.
    let mut control = [PollFd::from_borrowed_fd(unsafe { BorrowedFd::borrow_raw(CONTROL_FD) }, PollFlags::IN)];
    rustix::event::poll(&mut control, (!wait).then_some(&Timespec::default())) != Ok(0)
}

/// The pages that were written since the last checkpoint, which the next run is likely to write too.
pub(crate) fn in_use() -> Vec<usize> {
    let pages = if has_order(false) { Vec::new() } else { own_pages(MAX_UNSHARED_PAGES) };
    if pages.len() < MAX_UNSHARED_PAGES { pages } else { Vec::new() }
}

/// Copies pages that a checkpoint has made shared, so that the next run need not.
pub(crate) fn unshare(pages: &[usize]) {
    for &address in pages.chunks(32).take_while(|_| !has_order(false)).flatten() {
        // SAFETY: it changes how the page is mapped, and not what it holds.
        let _ =
            unsafe { rustix::mm::madvise(address as *mut _, rustix::param::page_size(), Advice::LinuxPopulateWrite) };
    }
}

/// Keeps this process's own pages compressed until the server's next order.
///
/// # Safety
/// The process must have one thread, which runs on its first stack.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn toolcell_hibernate() {
    let (page, signals) = (rustix::param::page_size(), sys::block_signals(true));
    let mut pages = own_pages(MAX_PACKED_PAGES);
    pages.retain(|&address| !is_needed_awake(address));
    let room = pages.len() * (HEADER + lz4_flex::block::get_maximum_output_size(page));
    let protection = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the mapping is new, so none of the pages lies in it.
    if let Ok(store) = unsafe { rustix::mm::mmap_anonymous(std::ptr::null_mut(), room, protection, MapFlags::PRIVATE) }
    {
        // SAFETY: the caller's promise. The mapping has that size, and is not used afterwards.
        unsafe {
            let _ = rustix::mm::madvise(store, room, Advice::LinuxNoHugepage);
            sleep_packed(&pages, page, slice::from_raw_parts_mut(store.cast(), room));
            let _ = rustix::mm::munmap(store, room);
        }
    }
    sys::restore_signals(&signals);
}

/// Whether the page may be this function's stack, its thread's own data, or a variable of libc's or this library's.
fn is_needed_awake(address: usize) -> bool {
    const STACK_REACH: usize = 8 << 20;
    const THREAD_DATA_REACH: usize = 32 << 10;
    let library_of = |address: usize| {
        // SAFETY: all zeros is a valid `Dl_info`, and the call only writes to it.
        unsafe {
            let mut found: libc::Dl_info = std::mem::zeroed();
            (libc::dladdr(address as *const c_void, &mut found) != 0).then_some(found.dli_fbase)
        }
    };
    // SAFETY: neither call has a precondition.
    let (thread, in_libc) = unsafe { (libc::pthread_self() as usize, libc::strerror(0) as usize) };
    address.abs_diff(&raw const address as usize) < STACK_REACH
        || address.abs_diff(thread) < THREAD_DATA_REACH
        || library_of(address)
            .is_some_and(|library| [in_libc, own_pages as *const () as usize].map(library_of).contains(&Some(library)))
}

/// # Safety
/// Nothing else may use the pages meanwhile. That includes the allocator, and `pages` itself, which may lie in them.
#[inline(never)]
unsafe fn sleep_packed(pages: &[usize], page: usize, store: &mut [u8]) {
    let mut length = 0;
    for &address in pages {
        let (header, body) = store[length..].split_at_mut(HEADER);
        // SAFETY: the page is mapped, and no other thread writes to it.
        let content = unsafe { slice::from_raw_parts(address as *const u8, page) };
        let Ok(packed) = lz4_flex::block::compress_into(content, body) else { return };
        header.copy_from_slice([address, packed].map(usize::to_ne_bytes).as_flattened());
        length += HEADER + packed;
    }
    let entries = || {
        let mut rest = &store[..length];
        std::iter::from_fn(move || {
            let [address, packed] =
                [0, 1].map(|index| rest.as_chunks().0.get(index).copied().map(usize::from_ne_bytes));
            let body;
            (body, rest) = rest.get(HEADER..)?.split_at(packed?);
            Some((address? as *mut u8, body))
        })
    };
    for (address, _) in entries() {
        // SAFETY: its content is put back below, before anything reads it.
        let _ = unsafe { rustix::mm::madvise(address.cast(), page, Advice::LinuxDontNeed) };
    }
    has_order(true);
    for (address, body) in entries() {
        // SAFETY: the page is still mapped, and writable.
        if lz4_flex::block::decompress_into(body, unsafe { slice::from_raw_parts_mut(address, page) }).ok()
            != Some(page)
        {
            sys::exit(1);
        }
    }
}
