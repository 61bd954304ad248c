//! Holds, by sampling, the limits for which the kernel has no mechanism on this machine.

use std::collections::{HashMap, HashSet};
use std::fs::{self, Metadata};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::time::{Duration, Instant};

use rustix::fs::{AtFlags, CWD, Dir, FileType};

use crate::leftovers::open_folder;
use crate::tree::{self, Stillness};
use crate::{Limit, Plan, Watched};

const SHORTEST_PAUSE: Duration = Duration::from_millis(5);
const LONGEST_PAUSE: Duration = Duration::from_millis(100);
/// What a file or folder costs at the least, so that empty ones are limited too.
const BLOCK: u64 = 4096;
/// Room for the scripts that clear up, and how far past its limit a session's scratch space may ever be.
const EXCUSED_SLACK: u64 = 1 << 20;
const MAX_EXCUSED: u64 = 1 << 30;
const MAX_STRIKES: u32 = 10;
const MEMORY_SLACK: u64 = 8 << 20;
/// Past this a tree is not measured, and counts as full.
const MAX_DEPTH: usize = 256;

#[derive(Default)]
pub(crate) struct Watchdog {
    /// `None` until it is started.
    pub due: Option<Instant>,
    stillness: Stillness,
    /// The scratch space that was in use when a script was last stopped for it. Its files outlast it,
    /// and a session's next script must be able to remove them.
    excused: u64,
    was_over: bool,
    /// How many samples in a row have been over a limit.
    strikes: u32,
    /// A session that is right at its memory limit needs a little more to run the script that frees some.
    memory_slack: u64,
}

impl Watchdog {
    pub(crate) fn start(&mut self, plan: &Plan) {
        self.stillness = Stillness::default();
        self.due = (plan.limits.watched != Watched::default()).then(Instant::now);
    }

    /// As `start`, for a process that has had no time yet to go over a limit.
    pub(crate) fn stir(&mut self, plan: &Plan) {
        let earlier = self.due;
        self.start(plan);
        self.due = self.due.map(|now| earlier.into_iter().fold(now + SHORTEST_PAUSE, Instant::min));
    }

    /// The limit that the cell is over, if a sample is due.
    pub(crate) fn check(&mut self, plan: &Plan, is_running: bool) -> Option<Limit> {
        let started = Instant::now();
        self.due.filter(|due| *due <= started)?;
        // A thousand idle sessions should not keep a processor busy.
        if !is_running && self.strikes == 0 && self.stillness.has_lasted() {
            self.due = Some(started + LONGEST_PAUSE);
            return None;
        } else if !is_running {
            self.stillness.restart();
        }
        let over = self.sample(plan).err();
        if over == Some(Limit::Memory) {
            self.memory_slack = MEMORY_SLACK;
        }
        self.strikes = if over.is_some() { self.strikes + 1 } else { 0 };
        self.was_over |= over == Some(Limit::Scratch);
        // Killed processes take a moment to give their memory back.
        let shortest = if over.is_some() { LONGEST_PAUSE } else { SHORTEST_PAUSE };
        self.due = Some(Instant::now() + (started.elapsed() * 20).clamp(shortest, LONGEST_PAUSE));
        over
    }

    /// Whether killing a session's interpreters has not helped.
    pub(crate) fn is_defied(&self) -> bool {
        self.strikes > MAX_STRIKES
    }

    /// Once the scripts that were over a limit are gone. False if they have left too much.
    pub(crate) fn excuse(&mut self, plan: &Plan) -> bool {
        if std::mem::take(&mut self.was_over) {
            self.excused = scratch_used(plan).saturating_add(EXCUSED_SLACK);
        }
        self.excused <= plan.limits.scratch_bytes + MAX_EXCUSED
    }

    fn sample(&mut self, plan: &Plan) -> Result<(), Limit> {
        let (limits, Watched { memory, tasks: watch_tasks, scratch }) = (&plan.limits, plan.limits.watched);
        let (processes, tasks) = tree::census(limits.tasks);
        if watch_tasks && tasks > limits.tasks {
            return Err(Limit::Tasks);
        }
        let (in_memory, on_disk) = nameless_files(&processes);
        let room = (limits.memory_bytes + self.memory_slack).saturating_sub(in_memory);
        let is_over = |processes: &[i32]| exceeds_memory(processes, room.saturating_sub(shared_mappings(processes)));
        // A fork or an exit in the middle of a sample has shared pages counted more than once.
        let is_still_over = |_| {
            std::thread::sleep(Duration::from_millis(1));
            is_over(&tree::census(limits.tasks).0)
        };
        if memory && is_over(&processes) && (processes.len() == 1 || (0..3).all(is_still_over)) {
            return Err(Limit::Memory);
        }
        match if scratch { on_disk.saturating_add(scratch_used(plan)) } else { 0 } {
            used if used <= limits.scratch_bytes => self.excused = 0,
            used if used > self.excused => return Err(Limit::Scratch),
            _ => {}
        }
        Ok(())
    }
}

fn exceeds_memory(processes: &[i32], limit: u64) -> bool {
    // Through each thread, since a process whose first thread has left reports no memory.
    let through_a_thread = |pid: i32, read: &dyn Fn(i32) -> Option<u64>| {
        let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
        let ids = threads.filter_map(|thread| thread.file_name().to_str()?.parse().ok());
        std::iter::once(pid).chain(ids).filter_map(read).find(|&bytes| bytes > 0)
    };
    let resident = |pid| through_a_thread(pid, &|id| Some(tree::memory_of(id)?.resident)).unwrap_or(0);
    // Exact, but it walks page tables, so it only confirms what the cheap sum suggests.
    let share = |id, key| tree::field(id, "smaps_rollup", key)?.parse::<u64>().ok().map(|kib| kib * 1024);
    let exact = |pid| through_a_thread(pid, &|id| share(id, "Pss_Anon"));
    processes.iter().map(|&pid| resident(pid)).sum::<u64>() > limit
        && processes.iter().map(|&pid| exact(pid).unwrap_or_else(|| resident(pid))).sum::<u64>() > limit
}

/// Shared anonymous memory, by its full size, since its pages stay allocated when nobody has them resident.
fn shared_mappings(processes: &[i32]) -> u64 {
    let mut sizes = HashMap::new();
    for maps in processes.iter().filter_map(|pid| fs::read(format!("/proc/{pid}/maps")).ok()) {
        for line in String::from_utf8_lossy(&maps).lines().filter(|line| line.ends_with("/dev/zero (deleted)")) {
            let number = |index| {
                line.split([' ', '-']).nth(index).and_then(|hex| u64::from_str_radix(hex, 16).ok()).unwrap_or(0)
            };
            let inode = line.split_whitespace().nth(4).unwrap_or_default().to_owned();
            let size = sizes.entry(inode).or_insert(0);
            *size = number(1).saturating_sub(number(0)).max(*size);
        }
    }
    sizes.values().sum()
}

/// The bytes in open files that have no name: those in memory, and those on disk.
fn nameless_files(processes: &[i32]) -> (u64, u64) {
    let (mut in_memory, mut on_disk, mut seen) = (0, 0, HashSet::new());
    let is_nameless = |file: &Metadata| file.is_file() && file.nlink() == 0;
    for entry in processes.iter().filter_map(|pid| fs::read_dir(format!("/proc/{pid}/fd")).ok()).flatten().flatten() {
        let Some(file) = fs::metadata(entry.path()).ok().filter(is_nameless) else { continue };
        if seen.insert((file.dev(), file.ino())) {
            let is_memfd = fs::read_link(entry.path()).is_ok_and(|name| name.to_string_lossy().starts_with("/memfd:"));
            *(if is_memfd { &mut in_memory } else { &mut on_disk }) += file.blocks() * 512;
        }
    }
    (in_memory, on_disk)
}

fn scratch_used(plan: &Plan) -> u64 {
    let mut bytes = 0;
    if let Ok(folder) = open_folder(CWD, &plan.private) {
        add_sizes(folder, 0, &mut bytes);
    }
    bytes
}

fn add_sizes(folder: OwnedFd, depth: usize, bytes: &mut u64) {
    if depth > MAX_DEPTH {
        *bytes = u64::MAX;
        return;
    }
    for entry in Dir::read_from(&folder).into_iter().flatten().flatten() {
        let name = entry.file_name();
        let Ok(stat) = rustix::fs::statat(&folder, name, AtFlags::SYMLINK_NOFOLLOW) else { continue };
        if name == c"." || name == c".." {
            continue;
        }
        *bytes = bytes.saturating_add((stat.st_blocks as u64 * 512).max(BLOCK));
        if FileType::from_raw_mode(stat.st_mode).is_dir()
            && let Ok(inner) = open_folder(&folder, name)
        {
            add_sizes(inner, depth + 1, bytes);
        }
    }
}
