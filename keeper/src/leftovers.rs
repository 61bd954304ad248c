//! Deals with the files that a cell leaves, which it may have made hard to get at.

use std::ffi::CString;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Dir, Mode, OFlags};
use rustix::io::Errno;

use crate::sys;

/// Moves a forbidden path aside. It is kept, in case the host made it and not the cell.
pub fn quarantine(path: &Path) -> Option<PathBuf> {
    let allow = |folder: &Path, needed| {
        let found = sys::open_planned(folder)?;
        let mode = Mode::from_raw_mode(rustix::fs::fstat(&found)?.st_mode);
        if !mode.contains(needed) {
            let _ = rustix::fs::chmod(sys::path_of(&found), mode | needed);
        }
        rustix::io::Result::Ok(found)
    };
    match sys::open_planned(path) {
        Err(Errno::NOENT) => return None,
        // The cell may have barred the way to it.
        _ => path
            .ancestors()
            .skip(1)
            .collect::<Vec<_>>()
            .into_iter()
            .rev()
            .for_each(|above| drop(allow(above, Mode::XUSR))),
    }
    sys::open_planned(path).ok()?;
    let (parent, name) = (allow(path.parent()?, Mode::RWXU).ok()?, path.file_name()?);
    (1..).find_map(|number| {
        let mut aside = name.to_owned();
        aside.push(format!(".blocked-{number}"));
        // The cell is gone, so nothing takes the name between the look and the rename.
        let is_free = rustix::fs::statat(&parent, &aside, AtFlags::SYMLINK_NOFOLLOW).is_err();
        is_free.then(|| {
            rustix::fs::renameat(&parent, name, &parent, &aside)
                .map_or_else(|_| path.into(), |()| path.with_file_name(aside))
        })
    })
}

/// Removes a tree whatever its depth and modes, with one descriptor at a time.
pub(crate) fn remove_tree(path: &Path) -> rustix::io::Result<()> {
    let mut folder = open_folder(CWD, path)?;
    // For each level on the way down, the folders there that are still to be removed.
    let mut levels = vec![remove_files(&folder)?];
    while let Some(level) = levels.last() {
        if let Some(inner) = level.last() {
            folder = open_folder(&folder, inner)?;
            levels.push(remove_files(&folder)?);
        } else {
            levels.pop();
            if let Some(emptied) = levels.last_mut().and_then(Vec::pop) {
                folder = open_folder(&folder, "..")?;
                rustix::fs::unlinkat(&folder, emptied, AtFlags::REMOVEDIR)?;
            }
        }
    }
    rustix::fs::rmdir(path)
}

/// Removes the files and empty folders in `folder`, and returns the names that are left.
fn remove_files(folder: impl AsFd) -> rustix::io::Result<Vec<CString>> {
    rustix::fs::fchmod(&folder, Mode::RWXU)?;
    let mut left = Vec::new();
    for entry in Dir::read_from(&folder)? {
        let name = entry?.file_name().to_owned();
        if ![c".", c".."].contains(&name.as_c_str())
            && rustix::fs::unlinkat(&folder, &name, AtFlags::empty()).is_err()
            && rustix::fs::unlinkat(&folder, &name, AtFlags::REMOVEDIR).is_err()
        {
            left.push(name);
        }
    }
    Ok(left)
}

/// Opens a folder of the cell's, giving its owner back the rights that the cell took away.
pub(crate) fn open_folder(parent: impl AsFd, name: impl rustix::path::Arg) -> rustix::io::Result<OwnedFd> {
    let found = rustix::fs::openat(
        parent,
        name,
        OFlags::PATH | OFlags::DIRECTORY | OFlags::NOFOLLOW | OFlags::CLOEXEC,
        Mode::empty(),
    )?;
    let mode = Mode::from_raw_mode(rustix::fs::fstat(&found)?.st_mode);
    if !mode.contains(Mode::RUSR | Mode::XUSR) {
        rustix::fs::chmod(sys::path_of(&found), mode | Mode::RUSR | Mode::XUSR)?;
    }
    rustix::fs::openat(found, ".", OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty())
}
