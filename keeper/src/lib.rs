//! The part of toolcell that runs between `fork` and a user's code.
//!
//! It takes a finished [`Plan`] and applies it: it decides no policy, parses no configuration and
//! has no async runtime. It is linked into the `toolcell` binary, which starts one-off cells with
//! it, and is also built as a shared library that a warm interpreter loads to fork cells.
//!
//! toolcell's `unsafe` system calls are all in this crate. Start reading at `cell.rs`. Off Linux it has only the plain
//! data, and `windows.rs`.

#[cfg(target_os = "linux")]
mod cell;
#[cfg(target_os = "linux")]
mod cgroup;
#[cfg(target_os = "linux")]
mod checkpoint;
#[cfg(target_os = "linux")]
mod commands;
mod failure;
#[cfg(target_os = "linux")]
mod guards;
#[cfg(target_os = "linux")]
mod keeper;
#[cfg(target_os = "linux")]
mod landlock;
#[cfg(target_os = "linux")]
mod leftovers;
#[cfg(target_os = "linux")]
mod member;
#[cfg(target_os = "linux")]
mod mounts;
#[cfg(target_os = "linux")]
mod orders;
#[cfg(target_os = "linux")]
mod packets;
#[cfg(target_os = "linux")]
mod pages;
mod plan;
#[cfg(target_os = "linux")]
mod supervisor;
#[cfg(target_os = "linux")]
mod sys;
#[cfg(target_os = "linux")]
mod template;
#[cfg(target_os = "linux")]
mod tree;
#[cfg(target_os = "linux")]
mod watchdog;
#[cfg(windows)]
pub mod windows;
pub mod wire;

#[cfg(target_os = "linux")]
pub use cell::{CellFds, spawn_cell};
pub use failure::Failure;
#[cfg(target_os = "linux")]
pub use leftovers::quarantine;
pub use plan::*;
#[cfg(target_os = "linux")]
pub use sys::{landlock_abi, release_free_memory};
#[cfg(target_os = "linux")]
pub use template::confine_template;
#[cfg(target_os = "linux")]
pub use tree::is_beneath;

/// In a template, libc's heap is the interpreter's. Using its gaps would copy a page for each allocation.
#[cfg(feature = "dlmalloc")]
#[global_allocator]
static HEAP: dlmalloc::GlobalDlmalloc = dlmalloc::GlobalDlmalloc;
