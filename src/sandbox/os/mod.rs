//! What the rest of toolcell needs of an operating system. Each has the same names, so no other module asks which it is.

cfg_select! {
    target_os = "linux" => {
        mod linux;
        mod linux_stdin;
        pub use self::linux::*;
    }
    _ => {
        mod portable;
        pub use self::portable::*;
    }
}

cfg_select! {
    unix => {
        mod unix;
        pub mod wakeups;
        pub use self::unix::*;
    }
    _ => {
        mod windows;
        pub use self::windows::*;
    }
}

use std::path::Path;

use serde::{Deserialize, Serialize};

/// As Linux numbers them, which results use everywhere.
pub const SIGABRT: i32 = 6;
pub const SIGKILL: i32 = 9;
pub const SIGSEGV: i32 = 11;
pub const SIGXFSZ: i32 = 25;

/// Changes when a file is replaced or written to, or a folder's entries change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp(Option<(u64, i128)>);

impl Stamp {
    pub fn of(path: &Path) -> Self {
        Stamp(path.metadata().ok().map(|found| (identity(&found).1, last_change(&found))))
    }
}

/// A regular file in a folder that a cell can write to, and its size.
pub fn open_regular(folder: &cap_std::fs::Dir, path: &Path) -> std::io::Result<(std::fs::File, std::fs::Metadata)> {
    let file = open_file(folder, path, false)?;
    match file.metadata()? {
        found if found.is_file() => Ok((file, found)),
        found if found.is_dir() => Err(std::io::Error::new(std::io::ErrorKind::IsADirectory, "it is a folder")),
        _ => Err(std::io::Error::other("it is not a regular file")),
    }
}

pub fn open_ambient(path: &Path) -> std::io::Result<cap_std::fs::Dir> {
    cap_std::fs::Dir::open_ambient_dir(path, cap_std::ambient_authority())
}
