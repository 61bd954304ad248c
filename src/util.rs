//! Small pieces that several layers share.

use std::fs::{File, Metadata};
use std::io::{self, Read, Seek, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::pin::Pin;
use std::time::{Duration, SystemTime};

use rustix::fs::{AtFlags, Dir, FileType, MemfdFlags, Mode, OFlags, ResolveFlags};
use serde::{Deserialize, Serialize};

/// Of a script or a command that toolcell has stopped.
pub const TIMEOUT_EXIT_CODE: i32 = 124;
pub const INTERRUPTED_EXIT_CODE: i32 = 130;
/// Work that prepares for the next request waits this long, so that the last result goes out first.
pub const RESULT_HEAD_START: Duration = Duration::from_millis(1);

/// A negated signal as a shell reports it.
pub fn shell_exit_code(code: i32) -> i32 {
    if code < 0 { 128 - code } else { code }
}

pub fn seconds_since_1970() -> f64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs_f64()
}

pub type BoxFuture<'a, T> = Pin<Box<dyn Future<Output = T> + Send + 'a>>;

/// `BYTES` random bytes, in hexadecimal.
pub fn random_hex<const BYTES: usize>() -> String {
    let mut bytes = [0; BYTES];
    getrandom::fill(&mut bytes).expect("the kernel has randomness");
    let digits = bytes.iter().flat_map(|byte| [byte >> 4, byte & 15]);
    digits.map(|digit| char::from(b"0123456789abcdef"[usize::from(digit)])).collect()
}

/// A nameless file in memory, ready to be read from its start.
pub fn memory_file(name: &str, content: &[u8]) -> io::Result<File> {
    let mut file = File::from(rustix::fs::memfd_create(name, MemfdFlags::CLOEXEC)?);
    if !content.is_empty() {
        file.write_all(content)?;
        file.rewind()?;
    }
    Ok(file)
}

/// At most `limit` characters of `text`, for a message that quotes what a script sent.
pub fn shorten(text: &str, limit: usize) -> String {
    match text.char_indices().nth(limit) {
        Some((end, _)) => format!("{}…", &text[..end]),
        None => text.to_owned(),
    }
}

/// Changes when a file is replaced or written to, or a folder's entries change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Stamp(Option<(u64, i64, i64)>);

impl Stamp {
    pub fn of(path: &Path) -> Self {
        Stamp(path.metadata().ok().map(|found| (found.ino(), found.ctime(), found.ctime_nsec())))
    }
}

/// Opens a path in a folder that a cell can write to: it follows no link, and no FIFO can block it.
pub fn open_beneath(folder: impl AsFd, path: &Path, flags: OFlags) -> io::Result<OwnedFd> {
    let path = if path.as_os_str().is_empty() { Path::new(".") } else { path };
    let flags = flags | OFlags::CLOEXEC | OFlags::NONBLOCK | OFlags::NOCTTY;
    Ok(rustix::fs::openat2(folder, path, flags, Mode::empty(), ResolveFlags::BENEATH | ResolveFlags::NO_SYMLINKS)?)
}

pub fn open_regular(folder: impl AsFd, path: &Path) -> io::Result<(File, Metadata)> {
    let file = File::from(open_beneath(folder, path, OFlags::RDONLY)?);
    match file.metadata()? {
        found if found.is_file() => Ok((file, found)),
        found if found.is_dir() => Err(io::Error::new(io::ErrorKind::IsADirectory, "it is a folder")),
        _ => Err(io::Error::other("it is not a regular file")),
    }
}

/// A whole regular file, as `read_whole`.
pub fn read_regular(folder: impl AsFd, path: &Path, limit: usize) -> io::Result<Vec<u8>> {
    open_regular(folder, path).and_then(|(file, found)| read_whole(file, found.len(), limit))
}

/// All of a file that was last seen to have `size`, or `FileTooLarge` if it holds more than `limit` bytes.
pub fn read_whole(file: impl Read, size: u64, limit: usize) -> io::Result<Vec<u8>> {
    let too_large = || io::Error::new(io::ErrorKind::FileTooLarge, format!("it is larger than {} MiB", limit >> 20));
    if size > limit as u64 {
        return Err(too_large());
    }
    let mut content = Vec::with_capacity(size as usize + 1);
    file.take(limit as u64 + 1).read_to_end(&mut content)?;
    if content.len() > limit { Err(too_large()) } else { Ok(content) }
}

/// The names and kinds in the folder at `path`, in no order.
pub fn list_beneath(
    folder: impl AsFd,
    path: &Path,
) -> io::Result<impl Iterator<Item = (std::ffi::OsString, FileType)>> {
    use std::os::unix::ffi::OsStrExt;
    let mut entries = Dir::new(open_beneath(folder, path, OFlags::RDONLY | OFlags::DIRECTORY)?)?;
    let next = move || {
        let entry = entries.find_map(|entry| entry.ok().filter(|entry| ![c".", c".."].contains(&entry.file_name())))?;
        let kind = match entry.file_type() {
            FileType::Unknown => rustix::fs::statat(entries.fd().ok()?, entry.file_name(), AtFlags::SYMLINK_NOFOLLOW)
                .map_or(FileType::Unknown, |stat| FileType::from_raw_mode(stat.st_mode)),
            known => known,
        };
        Some((std::ffi::OsStr::from_bytes(entry.file_name().to_bytes()).to_owned(), kind))
    };
    Ok(std::iter::from_fn(next))
}

/// A file written under a temporary name. Dropping it before `commit` leaves nothing.
pub struct StagedFile {
    folder: OwnedFd,
    name: String,
    pub file: File,
}

impl StagedFile {
    pub fn new(folder: OwnedFd, mode: Mode, content: &[u8]) -> io::Result<Self> {
        let name = format!(".toolcell-{}", random_hex::<8>());
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let file = File::from(rustix::fs::openat(&folder, &name, flags, mode)?);
        let mut staged = StagedFile { folder, name, file };
        staged.file.write_all(content)?;
        Ok(staged)
    }

    /// Gives the file its name, replacing whatever had it.
    pub fn commit(mut self, name: &std::ffi::OsStr) -> io::Result<()> {
        rustix::fs::renameat(&self.folder, &self.name, &self.folder, name)?;
        self.name.clear();
        Ok(())
    }
}

impl Drop for StagedFile {
    fn drop(&mut self) {
        if !self.name.is_empty() {
            let _ = rustix::fs::unlinkat(&self.folder, &self.name, AtFlags::empty());
        }
    }
}

#[expect(deprecated, reason = "it lacks post-quantum key exchange, but the other provider takes minutes to build")]
pub fn tls_provider() -> tokio_rustls::rustls::crypto::CryptoProvider {
    tokio_rustls::rustls::crypto::ring::default_provider()
}
