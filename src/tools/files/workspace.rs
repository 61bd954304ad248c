//! A run's workspace, as the file tools may use it.
//!
//! The script can rearrange it at any moment. So a path is first resolved to one with no link in
//! it, that one is checked against the cell's view, and it is then opened with links forbidden.

use std::ffi::OsString;
use std::fmt::Display;
use std::fs::File;
use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::MetadataExt;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use parking_lot::{Mutex, MutexGuard};
use rustix::fs::{AtFlags, Mode, OFlags};
use toolcell_keeper::{Access, View};

use super::Result;
use crate::sandbox::Profile;
use crate::util::{StagedFile, open_beneath, open_regular, read_regular, shorten};

const MAX_LINKS: usize = 40;
const MAX_PATH_BYTES: usize = 4096;

/// Edits are read, changed and written back, so two at once could lose one. Runs may share a workspace.
static WRITING: Mutex<()> = Mutex::new(());

pub struct Workspace {
    pub root: Arc<OwnedFd>,
    /// As the script sees it.
    pub path: PathBuf,
    view: Arc<View>,
    is_writable: bool,
    file_bytes: u64,
    pub(super) message_bytes: usize,
    is_closed: AtomicBool,
}

/// A path beneath the workspace, free of links.
#[derive(Clone)]
pub(super) struct Place {
    pub relative: PathBuf,
    /// As the script wrote it.
    pub given: String,
}

impl Place {
    pub fn blame(&self, cause: impl Display) -> String {
        format!("{}: {cause}", self.given)
    }
}

/// A file's new content, written but not yet in its place.
pub(super) struct Staged {
    pub file: StagedFile,
    pub place: Place,
    pub made_folders: bool,
}

impl Staged {
    pub fn commit(self) -> Result<()> {
        self.file.commit(self.place.relative.file_name().unwrap_or_default()).map_err(|error| self.place.blame(error))
    }
}

impl Workspace {
    pub fn new(root: OwnedFd, path: PathBuf, view: Arc<View>, profile: &Profile) -> Self {
        let is_writable = profile.files.workspace == crate::sandbox::WorkspaceAccess::ReadWrite;
        let (file_bytes, message_bytes) = (profile.limits.file_mb << 20, profile.limits.message_bytes());
        Workspace { root: Arc::new(root), path, view, is_writable, file_bytes, message_bytes, is_closed: false.into() }
    }

    /// The same folder, for one run to `close`.
    pub fn for_run(&self) -> Self {
        self.seen_through(self.view.clone())
    }

    pub fn seen_through(&self, view: Arc<View>) -> Self {
        let (root, path) = (self.root.clone(), self.path.clone());
        Workspace { root, path, view, is_closed: false.into(), ..*self }
    }

    /// The same folder, for the caller to fill whatever the profile lets scripts do there.
    pub(super) fn unsealed(&self) -> Self {
        Workspace { is_writable: true, ..self.for_run() }
    }

    /// Stops the work of calls that outlast their run.
    pub fn close(&self) {
        self.is_closed.store(true, Relaxed);
    }

    pub(super) fn check_open(&self) -> Result<()> {
        if self.is_closed.load(Relaxed) { Err("the run has ended".into()) } else { Ok(()) }
    }

    pub(super) fn turn_to_write(&self) -> MutexGuard<'static, ()> {
        WRITING.lock()
    }

    pub(super) fn full_path(&self, place: &Place) -> String {
        self.path.join(&place.relative).to_string_lossy().into_owned()
    }

    pub(super) fn is_hidden(&self, relative: &Path) -> bool {
        self.view.access(&self.path.join(relative)) == Some(Access::Hidden)
    }

    pub(super) fn holds_hidden(&self, folder: &Path) -> bool {
        let folder = self.path.join(folder);
        self.view.entries.iter().any(|(path, access)| *access == Access::Hidden && path.starts_with(&folder))
    }

    pub(super) fn locate(&self, given: &str) -> Result<Place> {
        if given.len() > MAX_PATH_BYTES {
            return Err(format!("{}: the path is longer than {MAX_PATH_BYTES} bytes", shorten(given, 80)));
        }
        let (mut place, mut links) = (Place { relative: PathBuf::new(), given: given.into() }, 0);
        match self.follow(Path::new(given), &mut place.relative, &mut links) {
            Err(error) => Err(place.blame(error)),
            Ok(()) if self.is_hidden(&place.relative) => {
                Err(place.blame("it holds keys, and is not readable from a script"))
            }
            Ok(()) => Ok(place),
        }
    }

    fn follow(&self, mut path: &Path, found: &mut PathBuf, links: &mut usize) -> io::Result<()> {
        let outside = || io::Error::other(format!("it is outside the workspace, {}", self.path.display()));
        if path.is_absolute() {
            path = path.strip_prefix(&self.path).map_err(|_| outside())?;
            found.clear();
        }
        for part in path.components() {
            match part {
                Component::ParentDir => found.pop().then_some(()).ok_or_else(outside)?,
                Component::Normal(name) => {
                    let folder = open_beneath(&self.root, found, OFlags::DIRECTORY);
                    match folder.and_then(|folder| Ok(rustix::fs::readlinkat(folder, name, Vec::new())?)) {
                        Ok(_) if *links == MAX_LINKS => return Err(rustix::io::Errno::LOOP.into()),
                        Ok(target) => {
                            *links += 1;
                            self.follow(Path::new(&OsString::from_vec(target.into_bytes())), found, links)?;
                        }
                        Err(_) => found.push(name),
                    }
                }
                _ => {}
            }
        }
        Ok(())
    }

    /// A regular file, with its size.
    pub(super) fn open(&self, place: &Place) -> Result<(File, u64)> {
        let (file, found) = open_regular(&self.root, &place.relative).map_err(|error| place.blame(error))?;
        Ok((file, found.len()))
    }

    pub(super) fn read(&self, place: &Place) -> Result<Vec<u8>> {
        read_regular(&self.root, &place.relative, self.message_bytes).map_err(|error| place.blame(error))
    }

    pub(super) fn exists(&self, place: &Place) -> bool {
        !open_regular(&self.root, &place.relative).is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
    }

    pub(super) fn check_writable(&self, place: &Place) -> Result<()> {
        self.check_open()?;
        let full = self.path.join(&place.relative);
        if !self.is_writable {
            Err(place.blame("the profile makes the workspace read-only"))
        } else if matches!(self.view.access(&full), Some(Access::Read | Access::Hidden))
            || self.view.is_pinned(&full) && !place.relative.as_os_str().is_empty()
        {
            Err(place.blame("it is read-only to scripts, since the host runs or trusts it"))
        } else {
            Ok(())
        }
    }

    /// Writes `content` beside `place`, with the mode and group that the file at `like` has, if any.
    pub(super) fn stage(&self, place: &Place, content: &[u8], like: &Place) -> Result<Staged> {
        self.check_writable(place)?;
        if place.given.ends_with('/') {
            return Err(place.blame("it names a folder"));
        } else if content.len() as u64 > self.file_bytes {
            return Err(place.blame("it would be larger than a file may be (file_mb in the profile)"));
        }
        let stage = || {
            // Renaming over a file would otherwise ignore that it is read-only.
            let before = match open_regular(&self.root, &like.relative) {
                Ok((_, found)) => open_beneath(&self.root, &like.relative, OFlags::WRONLY).map(|_| Some(found))?,
                Err(error) if error.kind() == io::ErrorKind::NotFound => None,
                Err(error) => return Err(error),
            };
            let (folder, made_folders) = self.make_folders(place.relative.parent().unwrap_or(Path::new("")))?;
            let file =
                StagedFile::new(folder, Mode::from_raw_mode(if before.is_some() { 0o600 } else { 0o666 }), content)?;
            if let Some(before) = before {
                // Only a group that the user is in can be kept.
                let _ = std::os::unix::fs::fchown(&file.file, None, Some(before.gid()));
                file.file.set_permissions(before.permissions())?;
            }
            Ok(Staged { file, place: place.clone(), made_folders })
        };
        stage().map_err(|error| place.blame(error))
    }

    fn make_folders(&self, path: &Path) -> io::Result<(OwnedFd, bool)> {
        match (open_beneath(&self.root, path, OFlags::DIRECTORY), path.parent().zip(path.file_name())) {
            (Err(error), Some((parent, name))) if error.kind() == io::ErrorKind::NotFound => {
                let (parent, _) = self.make_folders(parent)?;
                match rustix::fs::mkdirat(&parent, name, Mode::from_raw_mode(0o777)) {
                    Ok(()) | Err(rustix::io::Errno::EXIST) => {
                        Ok((open_beneath(parent, Path::new(name), OFlags::DIRECTORY)?, true))
                    }
                    Err(error) => Err(error.into()),
                }
            }
            (opened, _) => Ok((opened?, false)),
        }
    }

    /// The entry that `given` names. Unlike `locate`, it does not follow a link in the last part.
    pub(super) fn locate_entry(&self, given: &str) -> Result<Place> {
        let (folder, name) =
            given.rsplit_once('/').map_or(("", given), |(folder, name)| (&given[..folder.len() + 1], name));
        if ["", ".", ".."].contains(&name) {
            return Err(format!("{given}: it is a folder"));
        }
        Ok(Place { relative: self.locate(folder)?.relative.join(name), given: given.into() })
    }

    pub(super) fn remove(&self, place: &Place) -> Result<()> {
        self.check_writable(place)?;
        let folder = open_beneath(&self.root, place.relative.parent().unwrap_or(Path::new("")), OFlags::DIRECTORY);
        let remove = |folder| {
            Ok(rustix::fs::unlinkat(folder, place.relative.file_name().unwrap_or_default(), AtFlags::empty())?)
        };
        folder.and_then(remove).map_err(|error| place.blame(error))
    }
}
