//! A folder on this machine, held open.

use std::ffi::{OsStr, OsString};
use std::fs::{File, Metadata};
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use cap_std::fs::{Dir, DirEntry, OpenOptions};
use parking_lot::Mutex;
use toolcell_keeper::private::UNTOUCHED;

use super::{Disk, Draft, Kind, Later, Opened};
use crate::sandbox::os::{self, open_file, open_folder, open_regular};
use crate::util::random_hex;

/// One for all, since runs may share a workspace.
static WRITING: Mutex<()> = Mutex::new(());

pub struct HostDisk {
    pub folder: Dir,
    pub path: PathBuf,
}

impl HostDisk {
    fn in_parent<T>(&self, path: &Path, act: impl FnOnce(&Dir, &OsStr) -> io::Result<T>) -> io::Result<T> {
        let name = path.file_name().unwrap_or_default();
        match path.parent().filter(|parent| *parent != Path::new("")) {
            Some(parent) => act(&open_folder(&self.folder, parent)?, name),
            None => act(&self.folder, name),
        }
    }

    fn make_folders(&self, path: &Path) -> io::Result<(Dir, bool)> {
        match (open_folder(&self.folder, path), path.parent().zip(path.file_name())) {
            (Err(error), Some((parent, name))) if error.kind() == io::ErrorKind::NotFound => {
                let (parent, _) = self.make_folders(parent)?;
                match parent.create_dir(name) {
                    Err(error) if error.kind() != io::ErrorKind::AlreadyExists => Err(error),
                    _ => Ok((open_folder(&parent, Path::new(name))?, true)),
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

fn kind_of(entry: &DirEntry) -> Kind {
    // Some file systems do not say in a listing.
    let listed = entry.file_type().ok().filter(|kind| kind.is_file() || kind.is_dir() || kind.is_symlink());
    match listed.or_else(|| Some(entry.metadata().ok()?.file_type())) {
        Some(kind) if kind.is_file() => Kind::File,
        Some(kind) if kind.is_dir() => Kind::Folder,
        _ => Kind::Other,
    }
}

impl Disk for HostDisk {
    fn root(&self) -> &Path {
        &self.path
    }

    fn link(&self, path: &Path) -> Later<'_, Option<PathBuf>> {
        later(path, |path| Ok(self.in_parent(path, |parent, name| parent.read_link_contents(name)).ok()))
    }

    fn get(&self, path: &Path) -> Later<'_, Opened<'_>> {
        later(path, |path| {
            open_regular(&self.folder, path).map(|(file, found)| Opened { content: Box::new(file), size: found.len() })
        })
    }

    fn put(&self, path: &Path, like: &Path) -> io::Result<Box<dyn Draft>> {
        // Renaming over a file would otherwise ignore that it is read-only.
        let before = match open_regular(&self.folder, like) {
            Ok((_, found)) => open_file(&self.folder, like, true).map(|_| Some(found))?,
            Err(error) if error.kind() == io::ErrorKind::NotFound => None,
            Err(error) => return Err(error),
        };
        let (folder, made_folders) = self.make_folders(path.parent().unwrap_or(Path::new("")))?;
        let staged = StagedFile::new(folder)?;
        before.iter().try_for_each(|_| os::set_mode_of(&staged.file, 0o600))?;
        Ok(Box::new(HostDraft { staged, name: path.file_name().unwrap_or_default().into(), before, made_folders }))
    }

    fn list(&self, folder: &Path) -> Later<'_, Vec<(OsString, Kind)>> {
        later(folder, |folder| {
            let entries = open_folder(&self.folder, folder)?.entries()?.flatten();
            Ok(entries.map(|entry| (entry.file_name(), kind_of(&entry))).collect())
        })
    }

    fn remove(&self, path: &Path) -> Later<'_, ()> {
        let remove = |parent: &Dir, name: &OsStr| {
            parent.remove_file(name).or_else(|error| parent.remove_dir(name).or(Err(error)))
        };
        later(path, move |path| self.in_parent(path, remove))
    }

    fn date(&self, path: &Path) -> Later<'_, SystemTime> {
        later(path, |path| {
            Ok(self.in_parent(path, |parent, name| parent.symlink_metadata(name))?.modified()?.into_std())
        })
    }

    fn set_date(&self, path: &Path, date: SystemTime) {
        // Windows needs the right to write for it, and a read-only file elsewhere does not.
        let set = |to_write| open_file(&self.folder, path, to_write)?.set_modified(date);
        let _ = set(false).or_else(|_| set(true));
    }

    fn is_untouched(&self, folder: &Path) -> bool {
        let found =
            if folder == Path::new("") { self.folder.dir_metadata() } else { self.folder.symlink_metadata(folder) };
        found.and_then(|found| found.modified()).is_ok_and(|date| date.into_std() == untouched_date())
    }

    fn set_writable(&self, is_writable: bool) {
        let _ = open_file(&self.folder, Path::new(""), false)
            .and_then(|top| os::set_mode_of(&top, if is_writable { 0o700 } else { 0o500 }));
    }

    fn writing(&self) -> &Mutex<()> {
        &WRITING
    }
}

pub fn untouched_date() -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_secs(UNTOUCHED as u64)
}

/// A file written under a temporary name. Dropping it before `commit` leaves nothing.
pub struct StagedFile {
    folder: Dir,
    name: String,
    pub file: File,
}

impl StagedFile {
    pub fn new(folder: Dir) -> io::Result<Self> {
        let name = format!(".toolcell-{}", random_hex::<8>());
        let file = folder.open_with(&name, OpenOptions::new().write(true).create_new(true))?.into_std();
        Ok(StagedFile { folder, name, file })
    }

    /// Gives the file its name, replacing whatever had it.
    pub fn commit(mut self, name: &OsStr) -> io::Result<()> {
        self.folder.rename(&self.name, &self.folder, name)?;
        self.name.clear();
        Ok(())
    }
}

impl Drop for StagedFile {
    fn drop(&mut self) {
        if !self.name.is_empty() {
            let _ = self.folder.remove_file(&self.name);
        }
    }
}

struct HostDraft {
    staged: StagedFile,
    name: OsString,
    before: Option<Metadata>,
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
            before.iter().try_for_each(|before| os::take_over_access(&staged.file, before))?;
            staged.commit(&name).map(|()| made_folders)
        })
    }
}
