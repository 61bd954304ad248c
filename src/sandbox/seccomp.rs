//! A cell's two seccomp filters.
//!
//! The allow-list is long, so a template installs it once and its cells inherit it. The cell's own
//! filter is short: it takes away what only the keeper needed, and refers calls to the supervisor.

use std::collections::BTreeMap;
use std::str::FromStr;
use std::sync::LazyLock;

use libc::{EACCES, EAFNOSUPPORT, ENOSYS, ENOTSUP, ENOTTY, EPERM};
use seccompiler::{
    BpfProgram, SeccompAction, SeccompCmpArgLen, SeccompCmpOp, SeccompCondition, SeccompFilter, SeccompRule,
    sock_filter,
};
use serde::Deserialize;
use syscalls::Sysno;
use toolcell_keeper::{Filter, SCOPE_ABI, Tier, UNIX_SOCKET_ABI};

const TRUNCATE_ABI: u8 = 3;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Table {
    script: Vec<Group>,
    keeper: Vec<Group>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Group {
    #[cfg_attr(not(test), expect(dead_code, reason = "it is required for the reader's sake"))]
    reason: String,
    calls: String,
}

static TABLE: LazyLock<Table> = LazyLock::new(|| {
    toml::from_str(include_str!("../../sandbox-profiles/syscalls.toml")).expect("the shipped table is valid")
});

/// What the filters depend on.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct Needs {
    pub tier: Tier,
    pub landlock_abi: u8,
    pub programs: bool,
    /// `RLIMIT_DATA` alone bounds memory, so the cell gets nothing that escapes it.
    pub single_process: bool,
    /// The view has folders of the user's, which may hold the host's sockets.
    pub shares_folders: bool,
    pub has_guarded_tree: bool,
    /// Each has a Landlock domain of its own, and yet must reach the cell's other processes.
    pub has_commands: bool,
    /// In the `landlock` tier, whether the supervisor answers a request for a TCP socket.
    pub has_stand_ins: bool,
    /// The script is a far keeper, which must close its memory and its channel to its own cells.
    pub holds_keeper: bool,
}

pub fn allow_list(tier: Tier, has_stand_ins: bool) -> Filter {
    let mut rules = Rules::default();
    // Requests to terminals and sockets. Not TIOCSTI, nor any that changes a file's attributes.
    let requests = [
        libc::TCGETS,
        libc::TCSETS,
        libc::TCSETSW,
        libc::TCSETSF,
        libc::TCGETS2,
        libc::TCSETS2,
        libc::TCSETSW2,
        libc::TCSETSF2,
        libc::TCSBRK,
        libc::TCXONC,
        libc::TCFLSH,
        libc::TIOCSCTTY,
        libc::TIOCNOTTY,
        libc::TIOCGPGRP,
        libc::TIOCSPGRP,
        libc::TIOCGSID,
        libc::TIOCOUTQ,
        libc::TIOCGWINSZ,
        libc::TIOCSWINSZ,
        libc::TIOCPKT,
        libc::TIOCGPTN,
        libc::TIOCSPTLCK,
        libc::TIOCGPTPEER,
        libc::FIONREAD,
        libc::FIONBIO,
        libc::FIOCLEX,
        libc::FIONCLEX,
        libc::SIOCGIFINDEX as _,
        libc::SIOCGIFNAME as _,
        // The keeper's own, which do nothing without its capabilities and descriptors.
        libc::SIOCSIFFLAGS as _,
        libc::SECCOMP_IOCTL_NOTIF_RECV,
        libc::SECCOMP_IOCTL_NOTIF_SEND,
        libc::SECCOMP_IOCTL_NOTIF_ID_VALID,
        libc::SECCOMP_IOCTL_NOTIF_ADDFD,
        libc::SECCOMP_IOCTL_NOTIF_SET_FLAGS,
    ];
    rules.deny(ENOTTY, "ioctl", [requests.map(|request| is_not(1, request as i32)).into()]);
    // Accepted and ignored. Closing such a socket waits, and the cell can hand one to the server to close.
    rules.deny(0, "setsockopt", [vec![is(1, libc::SOL_SOCKET), is(2, libc::SO_LINGER)]]);
    rules.deny(EAFNOSUPPORT, "socketpair", [vec![is_not(0, libc::AF_UNIX)]]);
    if tier == Tier::Namespaces {
        // TCP and UDP on the private loopback, and the netlink queries that find it.
        let families = [libc::AF_UNIX, libc::AF_INET, libc::AF_INET6, libc::AF_NETLINK];
        let protocols = [0, libc::IPPROTO_TCP, libc::IPPROTO_UDP];
        let other_netlink = vec![is(0, libc::AF_NETLINK), is_not(2, libc::NETLINK_ROUTE)];
        let refused = [
            families.map(|family| is_not(0, family)).into(),
            protocols.map(|protocol| is_not(2, protocol)).into(),
            other_netlink,
        ];
        rules.deny(EAFNOSUPPORT, "socket", refused);
    } else {
        if has_stand_ins {
            // What is left, the cell's filter refers.
            let other_kinds = (0..16).filter(|kind| *kind != libc::SOCK_STREAM);
            let other_kinds = other_kinds.map(|kind| vec![is(0, libc::AF_INET), masked(1, 0xf, kind)]);
            rules.deny(EACCES, "socket", other_kinds.chain([vec![is_not(0, libc::AF_UNIX), is_not(0, libc::AF_INET)]]));
            // Clients set these on what they take for a TCP socket.
            rules.deny(0, "setsockopt", [libc::IPPROTO_IP, libc::IPPROTO_TCP].map(|level| vec![is(1, level)]));
        } else {
            rules.deny(EACCES, "socket", [vec![is_not(0, libc::AF_UNIX)]]);
        }
        // Landlock does not cover these, so they would reach any file that the user owns.
        let attributes = "getxattr lgetxattr fgetxattr listxattr llistxattr flistxattr setxattr lsetxattr fsetxattr \
                          removexattr lremovexattr fremovexattr";
        rules.deny(ENOTSUP, attributes, ALWAYS);
        rules.deny(ENOSYS, "inotify_init inotify_init1", ALWAYS);
    }
    // clone3 is not listed, since its flags cannot be checked. On ENOSYS libc falls back to clone.
    let listed = TABLE.script.iter().chain(&TABLE.keeper).flat_map(|group| numbers(&group.calls));
    rules.compile_allowing(listed.collect())
}

/// The cell's filter, and whether it refers any call to the supervisor.
pub fn cell_filter(needs: Needs) -> (Filter, bool) {
    let mut rules = Rules::default();
    TABLE.keeper.iter().for_each(|group| rules.deny(EPERM, &group.calls, ALWAYS));
    let namespaces = [
        libc::CLONE_NEWUSER,
        libc::CLONE_NEWNS,
        libc::CLONE_NEWPID,
        libc::CLONE_NEWNET,
        libc::CLONE_NEWIPC,
        libc::CLONE_NEWUTS,
        libc::CLONE_NEWCGROUP,
    ];
    rules.deny(EPERM, "clone", namespaces.map(|flag| vec![has(0, flag)]));
    // A filter of the script's own with a listener would take referred calls before the keeper.
    rules.deny(EPERM, "seccomp", [vec![has(1, libc::SECCOMP_FILTER_FLAG_NEW_LISTENER as i32)]]);
    // The watchdog and the supervisor could no longer look into the process.
    if !needs.holds_keeper {
        rules.deny(EPERM, "prctl", [vec![is(0, libc::PR_SET_DUMPABLE), is(1, 0)]]);
    }
    if !needs.programs {
        rules.deny(EPERM, "execve execveat", ALWAYS);
    }
    if needs.single_process {
        rules.deny(EPERM, "fork vfork memfd_create", ALWAYS);
        rules.deny(EPERM, "clone", [vec![masked(0, libc::CLONE_THREAD, 0)]]);
        rules.deny(
            EPERM,
            "mmap",
            [vec![has(3, libc::MAP_SHARED | libc::MAP_ANONYMOUS)], vec![has(3, libc::MAP_GROWSDOWN)]],
        );
    }
    if needs.landlock_abi < UNIX_SOCKET_ABI && (needs.tier == Tier::Landlock || needs.shares_folders) {
        // A datagram names its destination when it is sent, where the supervisor does not look.
        let datagrams = [libc::SOCK_DGRAM, libc::SOCK_RAW].map(|kind| vec![is(0, libc::AF_UNIX), masked(1, 0xf, kind)]);
        rules.deny(EACCES, "socket socketpair", datagrams);
        rules.refer("connect", ALWAYS);
    }
    if needs.has_stand_ins {
        rules.refer("socket", [vec![is_not(0, libc::AF_UNIX)]]);
        rules.refer("connect", ALWAYS);
    }
    if needs.has_commands {
        rules.refer(if needs.landlock_abi >= SCOPE_ABI { "connect kill" } else { "kill" }, ALWAYS);
    }
    match needs.tier {
        Tier::Landlock => close_landlock_gaps(&mut rules, needs),
        // The keeper is process 1, and has the same user id.
        _ => rules.deny(EPERM, "prlimit64", [vec![is(0, 1)]]),
    }
    let is_supervised = rules.0.iter().any(|(action, _)| *action == REFER);
    (rules.compile(), is_supervised)
}

fn close_landlock_gaps(rules: &mut Rules, needs: Needs) {
    const F_SETOWN_EX: i32 = 15;
    let names_a_process = |argument| [vec![is_not(argument, 0)]];
    if needs.landlock_abi < TRUNCATE_ABI {
        let truncates_unwritten = |flags| {
            [
                vec![masked(flags, libc::O_ACCMODE | libc::O_TRUNC, libc::O_TRUNC)],
                vec![has(flags, libc::O_ACCMODE | libc::O_TRUNC)],
            ]
        };
        rules.deny(EACCES, "open", truncates_unwritten(1));
        rules.deny(EACCES, "openat", truncates_unwritten(2));
    }
    if needs.landlock_abi < SCOPE_ABI {
        rules.deny(EPERM, "fcntl", [vec![is(1, libc::F_SETOWN)], vec![is(1, F_SETOWN_EX)]]);
        rules.deny(ENOSYS, "pidfd_send_signal", ALWAYS);
        rules.refer("kill tkill tgkill rt_sigqueueinfo rt_tgsigqueueinfo", ALWAYS);
    }
    // Its flags are in memory, where no filter sees them.
    rules.deny(ENOSYS, "openat2", ALWAYS);
    rules.refer("prlimit64 sched_setaffinity sched_setattr sched_setparam sched_setscheduler", names_a_process(0));
    rules.refer("setpriority", [vec![is_not(0, libc::PRIO_PROCESS as i32)], vec![is_not(1, 0)]]);
    rules.refer(
        "chmod fchmod fchmodat fchmodat2 chown fchown lchown fchownat utime utimes futimesat utimensat truncate bind",
        ALWAYS,
    );
    // Enough to catch libc making semaphores and shared memory in /dev/shm.
    let mut opening = vec![libc::O_RDWR | libc::O_EXCL, libc::O_RDWR | libc::O_NOFOLLOW];
    rules.refer("link linkat unlink", ALWAYS);
    rules.refer("unlinkat", [vec![is(0, libc::AT_FDCWD)]]);
    if needs.has_guarded_tree {
        opening = vec![libc::O_WRONLY, libc::O_RDWR, libc::O_CREAT, libc::O_TRUNC];
        rules.refer(
            "creat mkdir mkdirat mknod mknodat symlink symlinkat rmdir unlinkat rename renameat renameat2",
            ALWAYS,
        );
    }
    rules.refer("open", opening.iter().map(|&flags| vec![has(1, flags)]));
    rules.refer("openat", opening.iter().map(|&flags| vec![has(2, flags)]));
}

/// Conditions that must all hold. A rule applies when any of its cases does, or if it has none.
type Case = Vec<SeccompCondition>;
const ALWAYS: [Case; 0] = [];

/// Stands for SECCOMP_RET_USER_NOTIF, for which seccompiler has no name.
const REFER: SeccompAction = SeccompAction::Trace(0);

// Only the low half of each argument is compared, as the kernel ignores the rest of these.
fn condition(argument: u8, operator: SeccompCmpOp, value: i32) -> SeccompCondition {
    SeccompCondition::new(argument, SeccompCmpArgLen::Dword, operator, u64::from(value as u32))
        .expect("a call has six arguments")
}

fn is(argument: u8, value: i32) -> SeccompCondition {
    condition(argument, SeccompCmpOp::Eq, value)
}

fn is_not(argument: u8, value: i32) -> SeccompCondition {
    condition(argument, SeccompCmpOp::Ne, value)
}

fn masked(argument: u8, mask: i32, value: i32) -> SeccompCondition {
    condition(argument, SeccompCmpOp::MaskedEq(u64::from(mask as u32)), value)
}

fn has(argument: u8, flags: i32) -> SeccompCondition {
    masked(argument, flags, flags)
}

fn numbers(names: &str) -> impl Iterator<Item = i64> {
    names.split_whitespace().filter_map(|name| Sysno::from_str(name).ok()).map(|call| call.id().into())
}

/// Actions with the calls that they apply to. The first that matches decides.
#[derive(Default)]
struct Rules(Vec<(SeccompAction, BTreeMap<i64, Vec<SeccompRule>>)>);

impl Rules {
    fn deny(&mut self, errno: i32, calls: &str, cases: impl IntoIterator<Item = Case>) {
        self.add(SeccompAction::Errno(errno as u32), calls, cases);
    }

    fn refer(&mut self, calls: &str, cases: impl IntoIterator<Item = Case>) {
        self.add(REFER, calls, cases);
    }

    fn add(&mut self, action: SeccompAction, calls: &str, cases: impl IntoIterator<Item = Case>) {
        let cases: Vec<_> =
            cases.into_iter().map(|case| SeccompRule::new(case).expect("a case has a condition")).collect();
        let repeats = |held: &BTreeMap<_, _>| numbers(calls).any(|call| held.contains_key(&call));
        if self.0.last().is_none_or(|(last, held)| *last != action || repeats(held)) {
            self.0.push((action, BTreeMap::new()));
        }
        let (_, held) = self.0.last_mut().expect("one was just added");
        held.extend(numbers(calls).map(|call| (call, cases.clone())));
    }

    fn compile(self) -> Filter {
        let mut program = self.chain();
        program.push(instruction(libc::BPF_RET | libc::BPF_K, libc::SECCOMP_RET_ALLOW, 0, 0));
        pack(&program)
    }

    /// Like `compile`, but what no rule matches passes only if it is `listed`.
    fn compile_allowing(self, mut listed: Vec<i64>) -> Filter {
        let mut program = self.chain();
        listed.sort_unstable();
        listed.dedup();
        // Runs of numbers, in order: an eighth of seccompiler's five instructions for each call,
        // which every cold start would wait for the kernel to compile. No x32 number is in a run.
        let refuse = instruction(libc::BPF_RET | libc::BPF_K, libc::SECCOMP_RET_ERRNO | ENOSYS as u32, 0, 0);
        program.push(instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, 0, 0));
        let runs: Vec<_> = listed.chunk_by(|a, b| a + 1 == *b).collect();
        for (index, run) in runs.iter().enumerate() {
            let to_refusal = u8::try_from(2 * (runs.len() - index - 1)).expect("the list has few enough runs");
            program.push(instruction(libc::BPF_JMP | libc::BPF_JGE | libc::BPF_K, run[0] as u32, 0, to_refusal + 1));
            program.push(instruction(
                libc::BPF_JMP | libc::BPF_JGT | libc::BPF_K,
                run[run.len() - 1] as u32,
                0,
                to_refusal + 1,
            ));
        }
        program.extend([refuse, instruction(libc::BPF_RET | libc::BPF_K, libc::SECCOMP_RET_ALLOW, 0, 0)]);
        pack(&program)
    }

    /// seccompiler gives one action a program. Here each falls through to the next where it would allow.
    fn chain(self) -> BpfProgram {
        let architecture = std::env::consts::ARCH.try_into().expect("seccompiler knows this processor");
        let mut chained = BpfProgram::new();
        for (action, calls) in self.0 {
            let filter = SeccompFilter::new(calls, SeccompAction::Allow, action, architecture);
            let program: BpfProgram = filter.and_then(TryInto::try_into).expect("the rules are valid");
            let length = program.len();
            chained.extend(program.into_iter().enumerate().map(|(index, step)| match (u32::from(step.code), step.k) {
                (libc::BPF_RET, libc::SECCOMP_RET_ALLOW) => {
                    instruction(libc::BPF_JMP | libc::BPF_JA, (length - index - 1) as u32, 0, 0)
                }
                (libc::BPF_RET, libc::SECCOMP_RET_TRACE) => sock_filter { k: libc::SECCOMP_RET_USER_NOTIF, ..step },
                _ => step,
            }));
        }
        chained
    }
}

fn instruction(code: u32, k: u32, jt: u8, jf: u8) -> sock_filter {
    sock_filter { code: code as u16, jt, jf, k }
}

fn pack(program: &[sock_filter]) -> Filter {
    let word = |step: &sock_filter| {
        u64::from(step.code) | u64::from(step.jt) << 16 | u64::from(step.jf) << 24 | u64::from(step.k) << 32
    };
    program.iter().map(word).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    /// What the kernel would answer to a call whose arguments are all zero.
    fn evaluate(filter: &Filter, architecture: u32, number: u32) -> u32 {
        let (mut at, mut held) = (0, 0);
        loop {
            let (code, k) = (filter[at] as u32 & 0xffff, (filter[at] >> 32) as u32);
            let jump = |taken: bool| (filter[at] >> if taken { 16 } else { 24 }) as usize & 0xff;
            at += 1 + match code {
                libc::BPF_RET => return k,
                0x20 | 0x54 => {
                    held = if code == 0x54 {
                        held & k
                    } else {
                        [number, architecture].get(k as usize / 4).copied().unwrap_or(0)
                    };
                    0
                }
                0x05 => k as usize,
                0x15 => jump(held == k),
                0x25 => jump(held > k),
                0x35 => jump(held >= k),
                _ => panic!("unknown instruction {code:#x}"),
            };
        }
    }

    #[test]
    #[cfg(target_arch = "x86_64")]
    fn only_listed_calls_pass_and_none_of_another_abi() {
        const X86_64: u32 = 0xc000_003e;
        const I386: u32 = 0x4000_0003;
        const X32_BIT: u32 = 0x4000_0000;
        let (filter, refused) = (allow_list(Tier::Namespaces, false), libc::SECCOMP_RET_ERRNO | ENOSYS as u32);
        let listed: Vec<_> = TABLE.script.iter().chain(&TABLE.keeper).flat_map(|group| numbers(&group.calls)).collect();
        for number in 0..1024 {
            assert_eq!(evaluate(&filter, X86_64, number) != refused, listed.contains(&number.into()), "{number}");
            assert_eq!(evaluate(&filter, X86_64, number | X32_BIT), refused);
            assert_eq!(evaluate(&filter, I386, number), libc::SECCOMP_RET_KILL_PROCESS);
        }
    }

    #[test]
    fn every_listed_call_has_a_reason_and_exists() {
        for group in TABLE.script.iter().chain(&TABLE.keeper) {
            assert!(group.reason.len() > 10, "{} has no reason", group.calls);
            for name in group.calls.split_whitespace() {
                // The one call that only other processors have under that name.
                assert!(!cfg!(target_arch = "x86_64") || name == "fstatat" || Sysno::from_str(name).is_ok(), "{name}");
            }
        }
    }
}
