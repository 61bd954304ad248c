//! The processes beneath the keeper, as `/proc` shows them.

use std::fmt::Display;
use std::fs;
use std::ops::ControlFlow;

/// Visits each descendant, parents first, with its number of threads, until told to stop.
pub(crate) fn walk(mut visit: impl FnMut(i32, u64) -> ControlFlow<()>) {
    let own = rustix::process::getpid().as_raw_pid();
    let mut waiting = std::collections::VecDeque::from([own]);
    while let Some(pid) = waiting.pop_front() {
        let Ok(entries) = fs::read_dir(format!("/proc/{pid}/task")) else { continue };
        let threads: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
        if pid != own && visit(pid, threads.len() as u64).is_break() {
            return;
        }
        for thread in threads {
            let children = fs::read_to_string(thread.join("children")).unwrap_or_default();
            waiting.extend(children.split_whitespace().filter_map(|child| child.parse::<i32>().ok()));
        }
    }
}

pub(crate) fn descendants() -> Vec<i32> {
    let mut found = Vec::new();
    walk(|pid, _| {
        found.push(pid);
        ControlFlow::Continue(())
    });
    found
}

/// The first word after `key:` in a file of `/proc/PID`.
pub(crate) fn field(pid: i32, file: &str, key: &str) -> Option<String> {
    let bytes = fs::read(format!("/proc/{pid}/{file}")).ok()?;
    // The kernel escapes line ends in a process's name, so no line here is forged.
    let text = String::from_utf8_lossy(&bytes);
    let value = text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(':'))?;
    value.split_whitespace().next().map(str::to_owned)
}

/// Whether the process or thread `id` belongs to the cell of `keeper`.
pub fn is_beneath(mut id: i32, keeper: i32) -> bool {
    while let Some(parent) = field(id, "status", "PPid").and_then(|parent| parent.parse().ok()) {
        if parent == keeper {
            return true;
        }
        id = parent;
    }
    false
}

pub(crate) struct Memory {
    pub resident: u64,
    pub data: u64,
}

pub(crate) fn memory_of(pid: impl Display) -> Option<Memory> {
    let text = fs::read_to_string(format!("/proc/{pid}/statm")).ok()?;
    let bytes = |column| Some(text.split(' ').nth(column)?.parse::<u64>().ok()? * rustix::param::page_size() as u64);
    Some(Memory { resident: bytes(1)?, data: bytes(5)? })
}
