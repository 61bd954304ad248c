//! The processes beneath the keeper, as `/proc` shows them.

use std::fmt::Display;
use std::fs;
use std::ops::ControlFlow;
use std::path::Path;

use crate::sys;

pub(crate) fn own_pid() -> i32 {
    rustix::process::getpid().as_raw_pid()
}

/// Visits each descendant of `top`, parents first, with its number of threads, until told to stop.
pub(crate) fn walk(top: i32, mut visit: impl FnMut(i32, u64) -> ControlFlow<()>) {
    let mut waiting = std::collections::VecDeque::from([top]);
    while let Some(pid) = waiting.pop_front() {
        let Ok(entries) = fs::read_dir(format!("/proc/{pid}/task")) else { continue };
        let threads: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
        if pid != top && visit(pid, threads.len() as u64).is_break() {
            return;
        }
        waiting.extend(threads.iter().flat_map(|thread| children_of_thread(thread)));
    }
}

/// The keeper's own.
pub(crate) fn children() -> Vec<i32> {
    children_of_thread(Path::new("/proc/thread-self"))
}

/// Some of the keeper's children with all that is beneath them, parents first.
pub(crate) fn families(is_meant: impl Fn(i32) -> bool) -> Vec<i32> {
    let tops = children().into_iter().filter(|child| is_meant(*child));
    tops.flat_map(|top| [top].into_iter().chain(beneath(top))).collect()
}

fn children_of_thread(thread: &Path) -> Vec<i32> {
    let children = fs::read_to_string(thread.join("children")).unwrap_or_default();
    children.split_whitespace().filter_map(|child| child.parse().ok()).collect()
}

pub(crate) fn session_of(pid: i32) -> Option<i32> {
    Some(rustix::process::getsid(Some(rustix::process::Pid::from_raw(pid)?)).ok()?.as_raw_pid())
}

pub(crate) fn beneath(top: i32) -> Vec<i32> {
    let mut found = Vec::new();
    walk(top, |pid, _| {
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

/// Tells cheaply whether any process of the cell has run. Only one that has can have started another.
#[derive(Default)]
pub(crate) struct Stillness(Option<Vec<(i32, Option<u64>)>>);

impl Stillness {
    pub(crate) fn has_lasted(&self) -> bool {
        self.0.as_ref().is_some_and(|seen| seen.iter().all(|&(pid, time)| time.is_some() && sys::cpu_time(pid) == time))
    }

    pub(crate) fn restart(&mut self) {
        const MAX_PROCESSES: usize = 4096;
        let look = || {
            let mut seen = Vec::new();
            walk(own_pid(), |pid, _| {
                seen.push((pid, sys::cpu_time(pid)));
                if seen.len() < MAX_PROCESSES { ControlFlow::Continue(()) } else { ControlFlow::Break(()) }
            });
            seen
        };
        // Twice, since one look can miss a process that is orphaned meanwhile.
        self.0 = Some(look()).filter(|seen| seen.len() < MAX_PROCESSES && *seen == look());
    }
}

/// The cell's processes, and their threads' number, which stops counting past `limit`.
pub(crate) fn census(limit: u64) -> (Vec<i32>, u64) {
    let (mut processes, mut tasks) = (Vec::new(), 0);
    walk(own_pid(), |pid, threads| {
        processes.push(pid);
        tasks += threads;
        if tasks > limit { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    });
    (processes, tasks)
}

/// In seconds.
#[derive(Clone, Copy, Default)]
pub(crate) struct Times {
    pub cpu: f64,
    /// The part of that which threads that are still there have had.
    living_cpu: f64,
    /// How long those have been ready to run, with no processor free.
    waiting: f64,
}

impl Times {
    /// The kernel forgets how long a thread that has ended waited. It is taken to have fared as the
    /// others did, or as the machine's load suggests for a new process, which starts at the back.
    pub(crate) fn waited_since(self, then: Times) -> f64 {
        let load = fs::read_to_string("/proc/loadavg").unwrap_or_default();
        let runnable: f64 = load.split([' ', '/']).nth(3).and_then(|count| count.parse().ok()).unwrap_or(0.0);
        let cores = rustix::thread::sched_getaffinity(None).map_or(1, |cores| cores.count());
        // The keeper is one of them.
        let by_load = 2.0 * ((runnable - 1.0) / f64::from(cores) - 1.0);
        let ended_cpu = ((self.cpu - self.living_cpu) - (then.cpu - then.living_cpu)).max(0.0);
        (self.waiting - then.waiting + ended_cpu * by_load.max(self.waiting / self.living_cpu.max(1e-3))).max(0.0)
    }
}

/// The times of a process and its descendants, past and present.
pub(crate) fn times(top: i32) -> Times {
    let numbers = |text: &str| text.split_whitespace().map(|word| word.parse().unwrap_or(0.0)).collect::<Vec<f64>>();
    let (mut cpu, mut living_cpu, mut waiting) = (0.0, 0.0, 0.0);
    for pid in [top].into_iter().chain(beneath(top)) {
        let stat = fs::read(format!("/proc/{pid}/stat")).unwrap_or_default();
        let fields = numbers(String::from_utf8_lossy(&stat).rsplit(')').next().unwrap_or_default());
        // Its own time and its reaped children's, in user and in kernel mode.
        cpu += fields.iter().skip(11).take(4).sum::<f64>() / rustix::param::clock_ticks_per_second() as f64;
        for thread in fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten() {
            let schedstat = fs::read_to_string(thread.path().join("schedstat")).unwrap_or_default();
            if let [running, queued, ..] = numbers(&schedstat)[..] {
                (living_cpu, waiting) = (living_cpu + running / 1e9, waiting + queued / 1e9);
            }
        }
    }
    Times { cpu, living_cpu, waiting }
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
