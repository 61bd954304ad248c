//! A folder on this machine, held by its descriptor.

use std::ffi::OsString;
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;
use rustix::fs::{AtFlags, FileType, Mode, OFlags};
use rustix::io::Errno;
use toolcell_keeper::private::UNTOUCHED;

use super::{Disk, Draft, Kind, Later, Opened};
use crate::util::{StagedFile, list_beneath, open_beneath, open_regular};

/// One for all, since runs may share a workspace.
static WRITING: Mutex<()> = Mutex::new(());

pub struct HostDisk {
    pub folder: OwnedFd,
    pub path: PathBuf,
}

impl HostDisk {
    fn in_parent<T>(&self, path: &Path, act: impl FnOnce(OwnedFd, &Path) -> rustix::io::Result<T>) -> io::Result<T> {
        let parent = open_beneath(&self.folder, path.parent().unwrap_or(Path::new("")), OFlags::DIRECTORY)?;
        Ok(act(parent, path.file_name().unwrap_or_default().as_ref())?)
    }

    fn make_folders(&self, path: &Path) -> io::Result<(OwnedFd, bool)> {
        match (open_beneath(&self.folder, path, OFlags::DIRECTORY), path.parent().zip(path.file_name())) {
            (Err(error), Some((parent, name))) if error.kind() == io::ErrorKind::NotFound => {
                let (parent, _) = self.make_folders(parent)?;
                match rustix::fs::mkdirat(&parent, name, Mode::from_raw_mode(0o777)) {
                    Ok(()) | Err(Errno::EXIST) => Ok((open_beneath(parent, Path::new(name), OFlags::DIRECTORY)?, true)),
                    Err(error) => Err(error.into()),
                }
            }
            (opened, _) => Ok((opened?, false)),
        }
    }
}

fn later<'a, T>(path: &Path, answer: impl FnOnce(&Path) -> io::Result<T> + Send + 'a) -> Later<'a, T> {
    let path = path.to_owned();
    Box::new(move || answer(&path))
}

impl Disk for HostDisk {
    fn root(&self) -> &Path {
        &self.path
    }

    fn link(&self, path: &Path) -> Later<'_, Option<PathBuf>> {
        later(path, |path| {
            let target = self.in_parent(path, |parent, name| rustix::fs::readlinkat(parent, name, Vec::new()));
            Ok(target.ok().map(|target| OsString::from_vec(target.into_bytes()).into()))
        })
    }

    fn get(&self, path: &Path) -> Later<'_, Opened<'_>> {
        later(path, |path| {
            open_regular(&self.folder, path).map(|(file, found)| Opened { content: Box::new(file), size: found.len() })
        })
    }

    fn put(&self, path: &Path, like: &Path) -> io::Result<Box<dyn Draft>> {
        // Renaming over a file would otherwise ignore that it is read-only.
        let before = match open_regular(&self.folder, like) {
            Ok((_, found)) => open_beneath(&self.folder, like, OFlags::WRONLY).map(|_| Some(found))?,
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            Err(error) => return Err(error),
        };
        let (folder, made_folders) = self.make_folders(path.parent().unwrap_or(Path::new("")))?;
        let staged = StagedFile::new(folder, Mode::from_raw_mode(if before.is_some() { 0o600 } else { 0o666 }), b"")?;
        Ok(Box::new(HostDraft { staged, name: path.file_name().unwrap_or_default().into(), before, made_folders }))
    }

    fn list(&self, folder: &Path) -> Later<'_, Vec<(OsString, Kind)>> {
        let kind = |found| match found {
            FileType::RegularFile => Kind::File,
            FileType::Directory => Kind::Folder,
            _ => Kind::Other,
        };
        later(folder, move |folder| {
            Ok(list_beneath(&self.folder, folder)?.map(|(name, found)| (name, kind(found))).collect())
        })
    }

    fn remove(&self, path: &Path) -> Later<'_, ()> {
        later(path, |path| {
            self.in_parent(path, |parent, name| match rustix::fs::unlinkat(&parent, name, AtFlags::empty()) {
                Err(Errno::ISDIR) => rustix::fs::unlinkat(&parent, name, AtFlags::REMOVEDIR),
                removed => removed,
            })
        })
    }

    fn date(&self, path: &Path) -> Later<'_, SystemTime> {
        later(path, |path| {
            let found =
                self.in_parent(path, |parent, name| rustix::fs::statat(parent, name, AtFlags::SYMLINK_NOFOLLOW))?;
            let since = Duration::new(found.st_mtime.clamp(0, u32::MAX.into()) as u64, found.st_mtime_nsec as u32);
            Ok(SystemTime::UNIX_EPOCH + since)
        })
    }

    fn set_date(&self, path: &Path, date: SystemTime) {
        let _ = open_regular(&self.folder, path).and_then(|(file, _)| file.set_modified(date));
    }

    fn is_untouched(&self, folder: &Path) -> bool {
        let found = rustix::fs::statat(&self.folder, folder, AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW);
        found.is_ok_and(|found| found.st_mtime == UNTOUCHED)
    }

    fn set_writable(&self, is_writable: bool) {
        let _ = rustix::fs::fchmod(&self.folder, if is_writable { Mode::RWXU } else { Mode::RUSR | Mode::XUSR });
    }

    fn writing(&self) -> &Mutex<()> {
        &WRITING
    }
}

struct HostDraft {
    staged: StagedFile,
    name: OsString,
    before: Option<std::fs::Metadata>,
    made_folders: bool,
}

impl Write for HostDraft {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.staged.file.write(bytes)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Draft for HostDraft {
    fn check(&self) -> Later<'static, ()> {
        Box::new(|| Ok(()))
    }

    fn commit(self: Box<Self>) -> Later<'static, bool> {
        Box::new(move || {
            let HostDraft { staged, name, before, made_folders } = *self;
            if let Some(before) = before {
                // Only a group that the user is in can be kept.
                let _ = std::os::unix::fs::fchown(&staged.file, None, Some(before.gid()));
                staged.file.set_permissions(before.permissions())?;
            }
            staged.commit(&name).map(|()| made_folders)
        })
    }
}
