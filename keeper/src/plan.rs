//! What the server hands a keeper: every decision about one cell, already made.

use std::ffi::OsString;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::path::{Path, PathBuf};

use serde::{Deserialize, Serialize};

/// Where the interpreter finds its socket to the server: out of the way of a script's own files.
pub const CONTROL_FD: i32 = 63;
/// Where a cell finds the proxy. The port is above those that the kernel hands out.
pub const PROXY_ADDRESS: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::LOCALHOST, 61080);

/// The first Landlock ABI that keeps signals and abstract sockets within a domain.
pub const SCOPE_ABI: u8 = 6;
/// The first that has a rule for Unix sockets with a path.
pub const UNIX_SOCKET_ABI: u8 = 9;

/// The entries of a cell's private folder.
pub mod private {
    pub const HOME: &str = "home";
    /// What scripts import from.
    pub const LIB: &str = "lib";
    pub const OUT: &str = "out";
    pub const RPC: &str = "rpc";
    pub const SHM: &str = "shm";
    pub const TMP: &str = "tmp";
    pub const WORKSPACE: &str = "workspace";
    pub const SOCKET: &str = "rpc.sock";
    /// In the `landlock` tier, what stands behind the proxy's address.
    pub const PROXY: &str = "proxy.sock";

    /// The date that `out` and `workspace` start with, so that one look shows if they were used.
    pub const UNTOUCHED: i64 = 946_684_800;
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub enum Tier {
    Namespaces,
    Landlock,
    None,
}

impl Tier {
    pub fn name(self) -> &'static str {
        match self {
            Tier::Namespaces => "namespaces",
            Tier::Landlock => "landlock",
            Tier::None => "none",
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    pub tier: Tier,
    /// The newest Landlock ABI that the cell may rely on.
    pub landlock_abi: u8,
    /// The cell's own folder, which the keeper makes and removes.
    pub private: PathBuf,
    pub workspace: PathBuf,
    pub workspace_is_writable: bool,
    /// Whether the view has folders of the user's.
    pub shares_folders: bool,
    pub view: View,
    /// Files to create, by their full path in the cell.
    pub files: Vec<(PathBuf, String)>,
    pub listener: Option<Listener>,
    /// Whether to make a listener for the proxy too.
    pub has_proxy: bool,
    /// Whether the server will start commands in it.
    pub has_commands: bool,
    pub limits: Limits,
    pub cgroups: Vec<Cgroup>,
    /// The allow-list. Left out when the cell inherits it from its template.
    pub base_filter: Option<Filter>,
    pub cell_filter: Option<Filter>,
    /// Whether `cell_filter` refers some calls to the keeper.
    pub supervised: bool,
    /// The program to start. Left out when the cell is a fork of a warm interpreter.
    pub program: Option<Program>,
}

impl Plan {
    pub fn has_terminal(&self) -> bool {
        self.program.as_ref().is_some_and(|program| program.has_terminal)
    }
}

/// A seccomp program, one BPF instruction in each word.
pub type Filter = Vec<u64>;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub enum Access {
    Hidden,
    Read,
    Write,
}

/// The host's files as a cell sees them. No path has a symbolic link before its last part.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct View {
    /// Sorted, so a folder comes before what it holds. The deepest entry above a path decides.
    pub entries: Vec<(PathBuf, Access)>,
    /// Symbolic links, outside every entry, on the way to an entry.
    pub links: Vec<(PathBuf, PathBuf)>,
    /// Paths in a writable tree that do not exist and must not come to.
    pub absent: Vec<PathBuf>,
    /// Folders that must be listable for `import` to find the entries in them.
    pub listable: Vec<PathBuf>,
}

impl View {
    pub fn access(&self, path: &Path) -> Option<Access> {
        let deepest = self.entries.iter().rfind(|(entry, _)| path.starts_with(entry));
        match deepest?.1 {
            Access::Write if self.absent.iter().any(|absent| path.starts_with(absent)) => Some(Access::Read),
            access => Some(access),
        }
    }

    /// Whether `path` is, or holds, something that has a rule of its own. Such a path cannot be
    /// renamed or removed, since the rule would then guard the wrong thing.
    pub fn is_pinned(&self, path: &Path) -> bool {
        self.ruled_paths().any(|ruled| ruled.starts_with(path))
    }

    /// Whether `path` lies in a writable tree that has exceptions, which Landlock cannot express.
    pub fn is_guarded(&self, path: &Path) -> bool {
        let mut trees = self.entries.iter().filter(|(tree, access)| *access == Access::Write && path.starts_with(tree));
        trees.any(|(tree, _)| self.ruled_paths().any(|ruled| ruled != tree && ruled.starts_with(tree)))
    }

    pub fn has_guarded_tree(&self) -> bool {
        self.entries.iter().any(|(path, _)| self.is_guarded(path))
    }

    /// Whether anything in it could lose its rule, or come to exist, by what the host does later.
    pub fn has_exceptions(&self) -> bool {
        let is_nested = |(path, _): &(PathBuf, _)| path.parent().is_some_and(|parent| self.access(parent).is_some());
        !self.absent.is_empty() || self.entries.iter().any(is_nested)
    }

    fn ruled_paths(&self) -> impl Iterator<Item = &PathBuf> {
        self.entries.iter().map(|(path, _)| path).chain(&self.absent)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Listener {
    Unix,
    Tcp,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Limits {
    pub memory_bytes: u64,
    pub tasks: u64,
    pub file_bytes: u64,
    pub scratch_bytes: u64,
    pub open_files: u64,
    /// `RLIMIT_DATA`, on top of what the interpreter holds when the cell starts.
    pub data_bytes: u64,
    /// A hard `RLIMIT_STACK`, where `RLIMIT_DATA` alone has to bound memory.
    pub stack_bytes: Option<u64>,
    pub tasks_by_rlimit: bool,
    /// The limits that no kernel mechanism holds here.
    pub watched: Watched,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub struct Watched {
    pub memory: bool,
    pub tasks: bool,
    pub scratch: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub enum Limit {
    Memory,
    Tasks,
    Scratch,
}

/// A control group to make for the cell.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Cgroup {
    pub parent: PathBuf,
    pub name: String,
    /// Files to write, in order.
    pub settings: Vec<(String, String)>,
    /// Those of them that hold the memory limit.
    pub memory_files: Vec<String>,
    /// The file that a process writes `0` to, to join.
    pub join: String,
    /// A file and a key in it that counts how often a limit was hit.
    pub counters: Vec<(String, String, Limit)>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Program {
    pub argv: Vec<OsString>,
    pub env: Vec<(OsString, OsString)>,
    /// Whether its input is a pseudo-terminal, for it to control.
    pub has_terminal: bool,
}
