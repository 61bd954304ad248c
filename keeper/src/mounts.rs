//! The `namespaces` tier's file system: a size-limited tmpfs with the view bound into it.

use std::ffi::OsStr;
use std::os::fd::{AsFd, OwnedFd};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Mode, OFlags, ResolveFlags, StatVfsMountFlags, StatxAttributes, StatxFlags};
use rustix::io::Errno;
use rustix::mount::{
    FsMountFlags, FsOpenFlags, MountAttrFlags, MountPropagationFlags, MoveMountFlags, OpenTreeFlags, UnmountFlags,
};

use crate::failure::{Result, Step};
use crate::{Access, Plan, sys};

pub(crate) const DEVICES: [&str; 5] = ["/dev/null", "/dev/zero", "/dev/full", "/dev/random", "/dev/urandom"];

/// It leads only to the terminal that a process controls.
pub(crate) const OWN_TERMINAL: &str = "/dev/tty";

const DEVICE_LINKS: [(&str, &str); 5] = [
    ("dev/fd", "/proc/self/fd"),
    ("dev/stdin", "/proc/self/fd/0"),
    ("dev/stdout", "/proc/self/fd/1"),
    ("dev/stderr", "/proc/self/fd/2"),
    ("dev/ptmx", "pts/ptmx"),
];

const NO_SUID: MountAttrFlags = MountAttrFlags::MOUNT_ATTR_NOSUID;
const WRITABLE: MountAttrFlags = NO_SUID.union(MountAttrFlags::MOUNT_ATTR_NODEV);
const READ_ONLY: MountAttrFlags = WRITABLE.union(MountAttrFlags::MOUNT_ATTR_RDONLY);
/// A device stays writable on a read-only mount, but its mode and owner do not.
const DEVICE: MountAttrFlags = NO_SUID.union(MountAttrFlags::MOUNT_ATTR_RDONLY);

/// Folders that only lead to a mount. Not writable, or a file saved there would silently vanish.
const SKELETON: Mode = Mode::from_raw_mode(0o555);

pub(crate) fn swap_root(plan: &Plan) -> Result<()> {
    rustix::mount::mount_change("/", MountPropagationFlags::PRIVATE | MountPropagationFlags::REC)
        .tier_step("make the mounts private")?;
    let bytes = plan.limits.scratch_bytes;
    let options = [("size", &*bytes.to_string()), ("nr_inodes", &(bytes / 4096 + 1024).to_string()), ("mode", "755")];
    let root = Root(new_filesystem("tmpfs", &options, WRITABLE).tier_step("mount a tmpfs")?);
    // On top of the old root, where paths still lead to the old one until the pivot.
    rustix::mount::move_mount(&root.0, "", CWD, "/", MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH)
        .tier_step("attach the new root")?;

    let umask = rustix::process::umask(Mode::empty());
    root.add_system_folders(plan.has_commands).tier_step("mount /proc and /dev")?;
    let mut covers = Vec::new();
    for (path, access) in &plan.view.entries {
        covers.extend(root.add_entry(path, *access).step(format_args!("mount {}", path.display()))?);
    }
    for (link, target) in &plan.view.links {
        let made = root.parent_of(link).and_then(|(parent, name)| rustix::fs::symlinkat(target, parent, name));
        made.step(format_args!("link {}", link.display()))?;
    }
    // Sealed last, since a cover may hold the way to something readable.
    for cover in covers {
        sys::set_mount_flags(cover, READ_ONLY.bits(), false).step("seal a hidden folder")?;
    }
    rustix::process::umask(umask);

    rustix::process::fchdir(&root.0)
        .and_then(|()| rustix::process::pivot_root(".", "."))
        .and_then(|()| rustix::mount::unmount(".", UnmountFlags::DETACH))
        .tier_step("swap the root")
}

/// Gives each of these entries of a view its mount, if it has lost it or never had one. Returns the
/// protected ones that are gone.
pub(crate) fn renew(entries: &[&(PathBuf, Access)]) -> Result<Vec<PathBuf>> {
    let root = Root(sys::open_planned(Path::new("/")).step("open the cell's root")?);
    let seal = |mount| sys::set_mount_flags(mount, READ_ONLY.bits(), false);
    let renew = |path: &Path, access, found: OwnedFd| -> std::io::Result<()> {
        let facts = rustix::fs::statx(&found, "", AtFlags::EMPTY_PATH, StatxFlags::empty())?;
        let is_writable =
            || rustix::fs::fstatvfs(&found).map(|facts| !facts.f_flag.contains(StatVfsMountFlags::RDONLY));
        match (facts.stx_attributes.contains(StatxAttributes::MOUNT_ROOT), access) {
            (true, Access::Write) => Ok(()),
            (true, _) if !is_writable()? => Ok(()),
            (true, Access::Read) => sys::set_mount_flags(found, READ_ONLY.bits(), true),
            _ => root.add_entry(path, access)?.map_or(Ok(()), seal),
        }
    };
    // The folders on the way last, since a script may be in one, and would not see what is mounted on its copy.
    let (pins, guards): (Vec<&&(PathBuf, Access)>, Vec<_>) =
        entries.iter().partition(|(_, access)| *access == Access::Write);
    let mut gone = Vec::new();
    for &&(ref path, access) in guards.into_iter().chain(pins) {
        match root.open(path) {
            Err(Errno::NOENT) => gone.extend((access != Access::Write).then(|| path.clone())),
            found => found
                .map_err(Into::into)
                .and_then(|found| renew(path, access, found))
                .step(format_args!("guard {} again", path.display()))?,
        }
    }
    Ok(gone)
}

/// Makes the file at `path` read-only in this mount namespace.
pub(crate) fn make_read_only(path: &Path) -> std::io::Result<()> {
    Ok(attach(copy_of(path, READ_ONLY)?, sys::open_planned(path)?)?)
}

struct Root(OwnedFd);

impl Root {
    fn add_system_folders(&self, has_commands: bool) -> std::io::Result<()> {
        for (name, mode) in [("dev", 0o755), ("etc", 0o755), ("tmp", 0o1777), ("dev/shm", 0o1777)] {
            rustix::fs::mkdirat(&self.0, name, Mode::from_raw_mode(mode))?;
        }
        for (link, target) in DEVICE_LINKS {
            rustix::fs::symlinkat(target, &self.0, link)?;
        }
        for device in DEVICES.into_iter().chain(has_commands.then_some(OWN_TERMINAL)).map(Path::new) {
            attach(copy_of(device, DEVICE)?, self.mount_point(device, false)?)?;
        }
        let terminals = new_filesystem("devpts", &[("ptmxmode", "666"), ("mode", "620"), ("max", "64")], NO_SUID)?;
        attach(terminals, self.mount_point(Path::new("/dev/pts"), true)?)?;
        let processes = new_filesystem("proc", &[], READ_ONLY | MountAttrFlags::MOUNT_ATTR_NOEXEC)?;
        Ok(attach(processes, self.mount_point(Path::new("/proc"), true)?)?)
    }

    /// Mounts one entry of the view. Returns the empty folder that covers a hidden one.
    fn add_entry(&self, path: &Path, access: Access) -> std::io::Result<Option<OwnedFd>> {
        let (mount, is_cover) = match access {
            Access::Write => (copy_of(path, WRITABLE)?, false),
            Access::Read => (copy_of(path, READ_ONLY)?, false),
            Access::Hidden if sys::is_folder(sys::open_planned(path)?)? => {
                (new_filesystem("tmpfs", &[("mode", "111")], WRITABLE)?, true)
            }
            // A device on a mount that forbids devices cannot be opened.
            Access::Hidden => (copy_of(Path::new("/dev/null"), READ_ONLY)?, false),
        };
        attach(&mount, self.mount_point(path, sys::is_folder(&mount)?)?)?;
        Ok(is_cover.then_some(mount))
    }

    fn open(&self, path: &Path) -> rustix::io::Result<OwnedFd> {
        let flags = OFlags::PATH | OFlags::NOFOLLOW | OFlags::CLOEXEC;
        rustix::fs::openat2(&self.0, path, flags, Mode::empty(), ResolveFlags::IN_ROOT | ResolveFlags::NO_SYMLINKS)
    }

    fn parent_of<'a>(&self, path: &'a Path) -> rustix::io::Result<(OwnedFd, &'a OsStr)> {
        let (parent, name) = path.parent().zip(path.file_name()).ok_or(Errno::INVAL)?;
        Ok((self.mount_point(parent, true)?, name))
    }

    fn mount_point(&self, path: &Path, folder: bool) -> rustix::io::Result<OwnedFd> {
        match self.open(path) {
            Err(Errno::NOENT) => {
                let (parent, name) = self.parent_of(path)?;
                match folder {
                    true => rustix::fs::mkdirat(parent, name, SKELETON)?,
                    false => rustix::fs::mknodat(parent, name, rustix::fs::FileType::RegularFile, Mode::empty(), 0)?,
                }
                self.open(path)
            }
            found => found,
        }
    }
}

fn new_filesystem(kind: &str, options: &[(&str, &str)], flags: MountAttrFlags) -> rustix::io::Result<OwnedFd> {
    let context = rustix::mount::fsopen(kind, FsOpenFlags::FSOPEN_CLOEXEC)?;
    for &(key, value) in options {
        rustix::mount::fsconfig_set_string(&context, key, value)?;
    }
    rustix::mount::fsconfig_create(&context)?;
    rustix::mount::fsmount(context, FsMountFlags::FSMOUNT_CLOEXEC, flags)
}

/// A detached copy of the host's tree at `path`.
fn copy_of(path: &Path, flags: MountAttrFlags) -> std::io::Result<OwnedFd> {
    let how = OpenTreeFlags::OPEN_TREE_CLONE | OpenTreeFlags::OPEN_TREE_CLOEXEC | OpenTreeFlags::AT_RECURSIVE;
    let copy = rustix::mount::open_tree(sys::open_planned(path)?, "", how | OpenTreeFlags::AT_EMPTY_PATH)?;
    sys::set_mount_flags(&copy, flags.bits(), true)?;
    Ok(copy)
}

fn attach(mount: impl AsFd, at: impl AsFd) -> rustix::io::Result<()> {
    let flags = MoveMountFlags::MOVE_MOUNT_F_EMPTY_PATH | MoveMountFlags::MOVE_MOUNT_T_EMPTY_PATH;
    rustix::mount::move_mount(mount, "", at, "", flags)
}
