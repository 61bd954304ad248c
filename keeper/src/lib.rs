//! The part of toolcell that runs between `fork` and a user's code.
//!
//! It takes a finished [`Plan`] and applies it: it decides no policy, parses no configuration and
//! has no async runtime. It is linked into the `toolcell` binary, which starts one-off cells with
//! it, and is also built as a shared library that a warm interpreter loads to fork cells.
//!
//! All of toolcell's `unsafe` code is in this crate. Start reading at `cell.rs`.

mod cell;
mod cgroup;
mod checkpoint;
mod commands;
mod failure;
mod guards;
mod keeper;
mod landlock;
mod leftovers;
mod member;
mod mounts;
mod orders;
mod pages;
mod plan;
mod supervisor;
mod sys;
mod template;
mod tree;
mod watchdog;
pub mod wire;

pub use cell::{CONTROL_FD, CellFds, spawn_cell};
pub use failure::Failure;
pub use leftovers::quarantine;
pub use plan::*;
pub use sys::{landlock_abi, release_free_memory};
pub use template::confine_template;
pub use tree::is_beneath;

/// In a template, libc's heap is the interpreter's. Using its gaps would copy a page for each allocation.
#[cfg(feature = "dlmalloc")]
#[global_allocator]
static HEAP: dlmalloc::GlobalDlmalloc = dlmalloc::GlobalDlmalloc;
