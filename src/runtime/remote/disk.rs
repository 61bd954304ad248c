//! A far cell's folder. `runtime-stubs/far/_toolcell_disk.py` answers.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::{Duration, SystemTime};

use bytes::{Buf, Bytes};
use parking_lot::Mutex;

use super::line::{Held, Line};
use crate::environment::{Disk, Draft, Kind, Later, Opened};
use crate::runtime::marshal::Marshal;
use crate::sandbox::os::name_of_bytes;

/// A search asks for this much of a thousand files at once.
const FIRST_BYTES: u64 = 32 << 10;
const PART_BYTES: usize = 4 << 20;

pub struct FarDisk {
    pub line: Arc<Line>,
    /// `private` or `workspace`.
    pub name: &'static str,
    pub path: PathBuf,
    pub writing: Arc<Mutex<()>>,
}

impl FarDisk {
    fn ask<'a, T>(
        &self,
        what: &str,
        path: &Path,
        numbers: &[u64],
        read: impl FnOnce(Bytes) -> io::Result<T> + Send + 'a,
    ) -> Later<'a, T> {
        let fields = [Marshal::text(self.name), Marshal::text(what), Marshal::text(path)];
        self.line.ask("disk", fields.into_iter().chain(numbers.iter().copied().map(Marshal::Number)), read)
    }
}

impl Disk for FarDisk {
    fn root(&self) -> &Path {
        &self.path
    }

    fn link(&self, path: &Path) -> Later<'_, Option<PathBuf>> {
        self.ask("link", path, &[], |target| Ok((!target.is_empty()).then(|| name_of_bytes(&target).into())))
    }

    fn get(&self, path: &Path) -> Later<'_, Opened<'_>> {
        let mut file =
            FarFile { disk: self, path: path.into(), identity: 0, offset: 0, part: Bytes::new(), has_more: true };
        self.ask("get", path, &[0, FIRST_BYTES], move |reply| {
            let size = file.adopt(reply, FIRST_BYTES)?;
            Ok(Opened { content: Box::new(file), size })
        })
    }

    fn put(&self, path: &Path, like: &Path) -> io::Result<Box<dyn Draft>> {
        let draft = self.line.hold();
        self.line.tell("put", [draft.id(), Marshal::text(self.name), Marshal::text(path), Marshal::text(like)]);
        Ok(Box::new(FarDraft(draft)))
    }

    fn list(&self, folder: &Path) -> Later<'_, Vec<(OsString, Kind)>> {
        self.ask("list", folder, &[], |reply| Ok(entries(&reply)))
    }

    fn remove(&self, path: &Path) -> Later<'_, ()> {
        self.ask("remove", path, &[], |_| Ok(()))
    }

    fn date(&self, path: &Path) -> Later<'_, SystemTime> {
        self.ask("date", path, &[], |mut reply| {
            Ok(SystemTime::UNIX_EPOCH + Duration::from_nanos(reply.try_get_u64_le()?))
        })
    }

    fn set_date(&self, path: &Path, date: SystemTime) {
        let since = date.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default();
        drop(self.ask("set_date", path, &[since.as_nanos() as u64], |_| Ok(())));
    }

    fn is_untouched(&self, folder: &Path) -> bool {
        !self.line.is_used(&self.path.join(folder))
    }

    fn set_writable(&self, is_writable: bool) {
        drop(self.ask("set_mode", Path::new(""), &[if is_writable { 0o700 } else { 0o500 }], |_| Ok(())));
    }

    fn writing(&self) -> &Mutex<()> {
        &self.writing
    }

    fn check(&self) -> io::Result<()> {
        self.line.check()
    }
}

/// Each is a letter for its kind, its name and a NUL.
pub fn entries(listing: &[u8]) -> Vec<(OsString, Kind)> {
    let entry = |record: &[u8]| {
        let (kind, name) = record.split_first()?;
        let kind = match kind {
            b'f' => Kind::File,
            b'd' => Kind::Folder,
            _ => Kind::Other,
        };
        (!matches!(name, b"" | b"." | b"..") && !name.contains(&b'/')).then(|| (name_of_bytes(name), kind))
    };
    listing.split(|byte| *byte == 0).filter_map(entry).collect()
}

/// The far side keeps nothing open for it.
struct FarFile<'a> {
    disk: &'a FarDisk,
    path: PathBuf,
    identity: u64,
    offset: u64,
    part: Bytes,
    has_more: bool,
}

impl FarFile<'_> {
    /// Returns the file's size.
    fn adopt(&mut self, mut reply: Bytes, asked: u64) -> io::Result<u64> {
        let (identity, size) = (reply.try_get_u64_le()?, reply.try_get_u64_le()?);
        if self.offset > 0 && identity != self.identity {
            return Err(io::Error::other("it was replaced while it was being read"));
        }
        (self.identity, self.offset, self.has_more) =
            (identity, self.offset + reply.len() as u64, reply.len() as u64 == asked);
        self.part = reply;
        Ok(size)
    }
}

impl Read for FarFile<'_> {
    fn read(&mut self, into: &mut [u8]) -> io::Result<usize> {
        if self.part.is_empty() && self.has_more {
            let reply = self.disk.ask("get", &self.path, &[self.offset, PART_BYTES as u64], Ok)()?;
            self.adopt(reply, PART_BYTES as u64)?;
        }
        (&mut self.part).reader().read(into)
    }
}

/// The far side keeps its first failure for `check` and `commit`.
struct FarDraft(Held);

impl Write for FarDraft {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        let part = &bytes[..bytes.len().min(PART_BYTES)];
        self.0.line.tell("write", [self.0.id(), Marshal::Bytes(part)]);
        Ok(part.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

impl Draft for FarDraft {
    fn check(&self) -> Later<'static, ()> {
        self.0.line.ask("check", [self.0.id()], |_| Ok(()))
    }

    fn commit(self: Box<Self>) -> Later<'static, bool> {
        self.0.line.ask("commit", [self.0.id()], |made_folders| Ok(!made_folders.is_empty()))
    }
}
