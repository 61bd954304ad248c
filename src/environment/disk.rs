//! A folder of a cell's, here or elsewhere. The file tools and a run's leftovers are built on this, once for every place.

use std::ffi::OsString;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::time::{Duration, SystemTime};

use parking_lot::Mutex;

/// Calling it waits for an answer. Questions that are asked before any is waited for share one round trip.
pub type Later<'a, T> = Box<dyn FnOnce() -> io::Result<T> + Send + 'a>;

/// Its paths are relative, and none leads through a link: the cell can rearrange the folder at any moment.
/// Only waiting for a [`Later`] or reading a file blocks for long.
pub trait Disk: Send + Sync {
    /// As a script sees it.
    fn root(&self) -> &Path;

    /// Where a link leads, or `None` for anything else.
    fn link(&self, path: &Path) -> Later<'_, Option<PathBuf>>;

    /// A regular file.
    fn get(&self, path: &Path) -> Later<'_, Opened<'_>>;

    /// Begins a file beside `path`, with the mode and group that the file at `like` has, if any.
    fn put(&self, path: &Path, like: &Path) -> io::Result<Box<dyn Draft>>;

    /// In no order.
    fn list(&self, folder: &Path) -> Later<'_, Vec<(OsString, Kind)>>;

    /// A file, a link or an empty folder.
    fn remove(&self, path: &Path) -> Later<'_, ()>;

    fn date(&self, path: &Path) -> Later<'_, SystemTime>;

    fn set_date(&self, path: &Path, date: SystemTime);

    /// Whether a folder that toolcell has made is known to be empty still.
    fn is_untouched(&self, folder: &Path) -> bool;

    /// Of the top folder's mode.
    fn set_writable(&self, is_writable: bool);

    /// Edits are read, changed and written back, so two at once could lose one.
    fn writing(&self) -> &Mutex<()>;

    /// Fails once the place is out of reach, so that its silence does not pass for a lack of files.
    fn check(&self) -> io::Result<()> {
        Ok(())
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    File,
    Folder,
    Other,
}

pub struct Opened<'a> {
    pub content: Box<dyn Read + Send + 'a>,
    pub size: u64,
}

/// A file under a temporary name. Dropping it leaves nothing.
pub trait Draft: Write + Send + Sync {
    /// Whether all has been written.
    fn check(&self) -> Later<'static, ()>;

    /// Gives it its name, replacing whatever had that. Says whether folders were made for it.
    fn commit(self: Box<Self>) -> Later<'static, bool>;
}

impl Opened<'_> {
    /// All of it, or `FileTooLarge` if that is more than `limit` bytes.
    pub fn whole(self, limit: usize) -> io::Result<Vec<u8>> {
        crate::util::read_whole(self.content, self.size, limit)
    }
}

impl dyn Disk + '_ {
    /// Dates a file so that one look shows if it has been written to since.
    pub fn mark_seen(&self, path: &Path) {
        self.set_date(path, self.date_of_seen(path));
    }

    /// Those of the files that have been written to since they were marked.
    pub fn unseen(&self, paths: Vec<PathBuf>) -> Vec<PathBuf> {
        let dates: Vec<_> = paths.iter().map(|path| self.date(path)).collect();
        let unseen =
            |(path, date): (PathBuf, Later<_>)| (date().ok() != Some(self.date_of_seen(&path))).then_some(path);
        paths.into_iter().zip(dates).filter_map(unseen).collect()
    }

    /// It depends on the place, since a copy or a move keeps a file's date.
    fn date_of_seen(&self, path: &Path) -> SystemTime {
        // Windows keeps times to a tenth of a microsecond.
        let nanoseconds = BuildHasherDefault::<DefaultHasher>::new().hash_one((self.root(), path)) % 10_000_000 * 100;
        super::untouched_date() + Duration::from_nanos(nanoseconds)
    }
}
