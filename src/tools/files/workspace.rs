//! A run's workspace, as the file tools may use it.
//!
//! The script can rearrange it at any moment. So a path is first resolved to one with no link in
//! it, that one is checked against the cell's view, and it is then opened with links forbidden.

use std::fmt::Display;
use std::io;
use std::path::{Component, Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use toolcell_keeper::{Access, View};

use super::Result;
use crate::environment::{Disk, Draft, Later, Opened};
use crate::sandbox::{Profile, os};
use crate::util::shorten;

const MAX_LINKS: usize = 40;
const MAX_PATH_BYTES: usize = 4096;

pub struct Workspace {
    pub disk: Arc<dyn Disk>,
    view: Arc<View>,
    pub(super) is_writable: bool,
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
    draft: Box<dyn Draft>,
    place: Place,
}

impl Staged {
    /// Puts none in its place unless all are written. Says whether folders were made.
    pub fn commit_all(files: Vec<Staged>) -> Result<bool> {
        let checks: Vec<_> = files.iter().filter(|_| files.len() > 1).map(|file| file.draft.check()).collect();
        files.iter().zip(checks).try_for_each(|(file, check)| check().map_err(|error| file.place.blame(error)))?;
        let commits: Vec<_> = files.into_iter().map(|file| (file.draft.commit(), file.place)).collect();
        commits
            .into_iter()
            .try_fold(false, |made, (commit, place)| Ok(made | commit().map_err(|error| place.blame(error))?))
    }
}

/// What has been asked ahead about the links on a path.
type Asked<'a> = Vec<(PathBuf, Later<'a, Option<PathBuf>>)>;

impl Workspace {
    pub fn new(disk: Arc<dyn Disk>, view: Arc<View>, profile: &Profile) -> Self {
        let is_writable = profile.files.workspace == crate::sandbox::WorkspaceAccess::ReadWrite;
        let (file_bytes, message_bytes) = (profile.limits.file_mb << 20, profile.limits.message_bytes());
        Workspace { disk, view, is_writable, file_bytes, message_bytes, is_closed: false.into() }
    }

    /// As the script sees it.
    pub fn path(&self) -> &Path {
        self.disk.root()
    }

    /// The same folder, for one run to `close`.
    pub fn for_run(&self) -> Self {
        self.seen_through(self.view.clone())
    }

    pub fn seen_through(&self, view: Arc<View>) -> Self {
        Workspace { disk: self.disk.clone(), view, is_closed: false.into(), ..*self }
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
        self.disk.check().map_err(|error| error.to_string())?;
        if self.is_closed.load(Relaxed) { Err("the run has ended".into()) } else { Ok(()) }
    }

    pub(super) fn full_path(&self, place: &Place) -> String {
        self.path().join(&place.relative).to_string_lossy().into_owned()
    }

    /// As the view spells it.
    fn ruled(&self, relative: &Path) -> PathBuf {
        let full = self.path().join(relative);
        if self.view.entries.is_empty() { full } else { os::spelled(full) }
    }

    pub(super) fn is_hidden(&self, relative: &Path) -> bool {
        self.view.access(&self.ruled(relative)) == Some(Access::Hidden)
    }

    pub(super) fn holds_hidden(&self, folder: &Path) -> bool {
        let folder = self.ruled(folder);
        self.view.entries.iter().any(|(path, access)| *access == Access::Hidden && path.starts_with(&folder))
    }

    pub(super) fn locate(&self, given: &str) -> Result<Place> {
        self.locating(given)()
    }

    /// Asks at once about each part of the path, as if none were a link.
    pub(super) fn locating<'a>(&'a self, given: &'a str) -> impl FnOnce() -> Result<Place> + 'a {
        let (path, is_too_long) = (Path::new(given), given.len() > MAX_PATH_BYTES);
        let inside: PathBuf = path.strip_prefix(self.path()).unwrap_or(path).components().collect();
        let inside = inside.strip_prefix(".").unwrap_or(&inside);
        let is_plain = !is_too_long && inside.components().all(|part| matches!(part, Component::Normal(_)));
        let parts = inside.ancestors().filter(|part| is_plain && part.file_name().is_some());
        let mut asked: Asked = parts.map(|part| (part.into(), self.disk.link(part))).collect();
        move || {
            if is_too_long {
                return Err(format!("{}: the path is longer than {MAX_PATH_BYTES} bytes", shorten(given, 80)));
            }
            let (mut place, mut links) = (Place { relative: PathBuf::new(), given: given.into() }, 0);
            match self.follow(path, &mut place.relative, &mut links, &mut asked) {
                Err(error) => Err(place.blame(error)),
                Ok(()) if self.is_hidden(&place.relative) => {
                    Err(place.blame("it holds keys, and is not readable from a script"))
                }
                Ok(()) => Ok(place),
            }
        }
    }

    fn follow(&self, mut path: &Path, found: &mut PathBuf, links: &mut usize, asked: &mut Asked) -> io::Result<()> {
        let outside = || io::Error::other(format!("it is outside the workspace, {}", self.path().display()));
        if matches!(path.components().next(), Some(Component::Prefix(_) | Component::RootDir)) {
            path = path.strip_prefix(self.path()).map_err(|_| outside())?;
            found.clear();
        }
        for part in path.components() {
            match part {
                Component::ParentDir => found.pop().then_some(()).ok_or_else(outside)?,
                Component::Normal(name) => {
                    found.push(name);
                    let early = asked.pop_if(|(path, _)| path == found);
                    let Some(target) = early.map_or_else(|| self.disk.link(found)(), |(_, link)| link())? else {
                        continue;
                    };
                    if *links == MAX_LINKS {
                        return Err(io::Error::other("Too many levels of symbolic links"));
                    }
                    *links += 1;
                    found.pop();
                    self.follow(&target, found, links, asked)?;
                }
                _ => {}
            }
        }
        Ok(())
    }

    pub(super) fn open(&self, place: &Place) -> Result<Opened<'_>> {
        self.disk.get(&place.relative)().map_err(|error| place.blame(error))
    }

    pub(super) fn read(&self, place: &Place) -> Result<Vec<u8>> {
        self.open(place)?.whole(self.message_bytes).map_err(|error| place.blame(error))
    }

    pub(super) fn exists(&self, place: &Place) -> bool {
        !self.disk.get(&place.relative)().is_err_and(|error| error.kind() == io::ErrorKind::NotFound)
    }

    pub(super) fn check_writable(&self, place: &Place) -> Result<()> {
        self.check_open()?;
        let full = self.ruled(&place.relative);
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
        let mut draft = self.disk.put(&place.relative, &like.relative).map_err(|error| place.blame(error))?;
        draft.write_all(content).map_err(|error| place.blame(error))?;
        Ok(Staged { draft, place: place.clone() })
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
        self.disk.remove(&place.relative)().map_err(|error| place.blame(error))
    }
}
