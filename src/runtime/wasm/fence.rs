//! What a guest may do with the host's files. WASI only keeps it beneath the folders that are opened to it; the guards
//! inside them, and the limits, are here.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, Seek, SeekFrom, Write};
use std::path::{Path, PathBuf};
use std::sync::{Arc, Weak};

use async_trait::async_trait;
use bytes::Bytes;
use parking_lot::Mutex;
use toolcell_keeper::{Access, private};
use wasmtime_wasi::FsPerms;
use wasmtime_wasi::p2::bindings::filesystem::types::ErrorCode;
use wasmtime_wasi::p2::{OutputStream, Pollable, StreamError, StreamResult};

use crate::runtime::plain::Room;
use crate::sandbox::{PRIVATE, Profile, WorkspaceAccess, os, paths};

/// Each is one of the server's own.
const MOST_OPEN_FILES: u64 = 512;
/// What a file or a folder costs besides its bytes.
pub const ENTRY_BYTES: u64 = 4096;
const DEVICES: &str = "dev";

pub struct Fence {
    room: Arc<Room>,
    /// The guest's names for the folders that are opened to it, and their real paths.
    pub opened: Vec<(String, PathBuf, FsPerms)>,
    /// The real path of each of its descriptors.
    pub paths: HashMap<u32, PathBuf>,
    pub most_open: usize,
    is_workspace_sealed: bool,
    pub meter: Arc<Meter>,
}

type OpenFile = (PathBuf, Weak<File>);

/// Holds the limits on a file's size and on scratch space.
pub struct Meter {
    folder: PathBuf,
    file_bytes: u64,
    scratch_bytes: u64,
    /// No less than is used, and the files that may take space without having a name.
    state: Mutex<(u64, Vec<OpenFile>)>,
}

impl Fence {
    pub fn new(room: Arc<Room>, profile: &Profile) -> io::Result<Self> {
        let (view, folder, limits) = (room.view(), &room.folder, &profile.limits);
        std::fs::create_dir_all(folder.join(DEVICES))?;
        File::create(folder.join(DEVICES).join("null"))?;
        let own = [(PRIVATE, folder.clone()), ("/tmp", folder.join(private::TMP)), ("/dev", folder.join(DEVICES))];
        let mut opened = HashMap::from(own.map(|(name, path)| (name.to_owned(), (path, FsPerms::ReadWrite))));
        let is_top = |path: &Path| path.parent().is_none_or(|parent| view.access(parent).is_none());
        let tops = view.entries.iter().filter(|(path, _)| is_top(path)).map(|(path, _)| (path.clone(), path.clone()));
        let links = view.links.iter().filter_map(|(link, _)| Some((link.clone(), os::real_path(link).ok()?)));
        for (name, real) in tops.chain(links.filter(|(_, real)| real.is_dir() && view.access(real).is_some())) {
            // WASI opens only folders. The rest of a file's is outside the view, and so stays closed.
            let (name, real) = match real.parent().filter(|_| !real.is_dir()) {
                Some(parent) => (parent.into(), parent.into()),
                None => (name, real),
            };
            let writes = |(path, access): &(PathBuf, Access)| {
                *access == Access::Write && (path.starts_with(&real) || real.starts_with(path))
            };
            let rights = if view.entries.iter().any(writes) { FsPerms::ReadWrite } else { FsPerms::ReadOnly };
            opened.insert(os::guest_path(&name), (real, rights));
        }
        let (file_bytes, scratch_bytes) = (limits.file_mb << 20, limits.scratch_mb << 20);
        Ok(Fence {
            most_open: limits.open_files.min(MOST_OPEN_FILES) as usize + opened.len(),
            opened: opened.into_iter().map(|(name, (path, rights))| (name, path, rights)).collect(),
            paths: HashMap::new(),
            is_workspace_sealed: profile.files.workspace == WorkspaceAccess::ReadOnly,
            meter: Arc::new(Meter { folder: folder.clone(), file_bytes, scratch_bytes, state: Mutex::default() }),
            room,
        })
    }

    /// Where a path leads from a descriptor, if the guest may see that. A link at its end is followed if it `follows`.
    pub fn find(&self, descriptor: u32, path: &str, follows: bool) -> Result<PathBuf, ErrorCode> {
        let whole = self.paths.get(&descriptor).ok_or(ErrorCode::BadDescriptor)?.join(path);
        let resolve = |path| paths::resolve(path).map(|found| found.real).map_err(|_| ErrorCode::Loop);
        // With a slash or a dot at its end, a name is followed whatever was asked.
        let last = whole
            .parent()
            .zip(whole.file_name())
            .filter(|(_, name)| !follows && path.as_bytes().ends_with(name.as_encoded_bytes()));
        let real = match last {
            Some((parent, name)) => os::spelled(resolve(parent)?.join(name)),
            None => resolve(&whole)?,
        };
        match self.access(&real) {
            None => Err(ErrorCode::NoEntry),
            Some(Access::Hidden) => Err(ErrorCode::Access),
            Some(_) if self.is_respelled(&real) => Err(ErrorCode::Access),
            Some(_) => Ok(real),
        }
    }

    /// Guards go by names, and some of Linux's mounts, such as WSL's drives, ignore case without telling the right one.
    fn is_respelled(&self, real: &Path) -> bool {
        let (view, identity) =
            (self.room.view(), |path: PathBuf| path.symlink_metadata().ok().map(|found| os::identity(&found)));
        let folded = |name: &std::ffi::OsStr| name.to_string_lossy().to_uppercase();
        view.entries.iter().map(|(path, _)| path).chain(&view.absent).any(|guarded| {
            let parting = guarded.iter().zip(real).enumerate().find(|(_, (right, given))| right != given);
            parting.is_some_and(|(depth, (right, given))| {
                folded(right) == folded(given)
                    && identity(guarded.iter().take(depth + 1).collect())
                        == identity(real.iter().take(depth + 1).collect())
            })
        })
    }

    fn access(&self, real: &Path) -> Option<Access> {
        match real.starts_with(&self.room.folder) {
            true if self.is_workspace_sealed && real.starts_with(&self.room.workspace) => Some(Access::Read),
            true => Some(Access::Write),
            false => self.room.view().access(real),
        }
    }

    pub fn may_list(&self, descriptor: u32) -> Result<(), ErrorCode> {
        self.find(descriptor, "", true).map(drop)
    }

    pub fn may_write(&self, real: &Path) -> Result<(), ErrorCode> {
        if self.access(real) == Some(Access::Write) { Ok(()) } else { Err(ErrorCode::ReadOnly) }
    }

    /// To make, rename or remove it.
    pub fn may_replace(&self, real: &Path) -> Result<(), ErrorCode> {
        self.may_write(real)?;
        let is_pinned = !real.starts_with(&self.room.folder) && self.room.view().is_pinned(real);
        if is_pinned { Err(ErrorCode::Busy) } else { Ok(()) }
    }

    /// Another process's guest could swap a new link in, between a check and what it lets through.
    pub fn may_link(&self, real: &Path) -> Result<(), ErrorCode> {
        let is_guarded = !real.starts_with(&self.room.folder) && self.room.view().is_guarded(real);
        if is_guarded { Err(ErrorCode::NotPermitted) } else { self.may_replace(real) }
    }

    /// The private folder counts as a file system of its own, as it is in the native runtime.
    pub fn may_move(&self, from: &Path, to: &Path) -> Result<(), ErrorCode> {
        let is_own = |path: &Path| path.starts_with(&self.room.folder);
        if is_own(from) == is_own(to) { Ok(()) } else { Err(ErrorCode::CrossDevice) }
    }

    /// Held from a check to the end of what it lets through, so that no other guest here rearranges a shared folder meanwhile.
    pub fn turn(&self) -> impl Future<Output = Option<tokio::sync::MutexGuard<'static, ()>>> + use<> {
        static SHARED: tokio::sync::Mutex<()> = tokio::sync::Mutex::const_new(());
        futures_util::future::OptionFuture::from(self.room.view().has_exceptions().then(|| SHARED.lock()))
    }
}

impl Meter {
    pub fn note_open(&self, path: &Path, file: &Arc<File>) {
        let open = &mut self.state.lock().1;
        open.retain(|(_, file)| file.strong_count() > 0);
        open.extend(path.starts_with(&self.folder).then(|| (path.into(), Arc::downgrade(file))));
    }

    /// For a file that is to reach so far.
    pub fn grow(&self, path: &Path, file: &File, end: u64) -> Result<(), ErrorCode> {
        match end.saturating_sub(file.metadata()?.len()) {
            0 => Ok(()),
            _ if end > self.file_bytes => Err(ErrorCode::FileTooLarge),
            growth => self.charge(path, growth),
        }
    }

    pub fn charge(&self, path: &Path, bytes: u64) -> Result<(), ErrorCode> {
        if !path.starts_with(&self.folder) {
            return Ok(());
        }
        let (used, open) = &mut *self.state.lock();
        if used.saturating_add(bytes) > self.scratch_bytes {
            // Nothing is given back as files go, so it is counted again only now.
            let is_nameless = |path: &Path, found: &std::fs::Metadata| {
                !path.metadata().is_ok_and(|named| os::identity(&named) == os::identity(found))
            };
            let nameless = open
                .iter()
                .filter_map(|(path, file)| file.upgrade()?.metadata().ok().filter(|found| is_nameless(path, found)));
            *used = size_of_tree(&self.folder).saturating_add(nameless.map(|found| found.len()).sum());
        }
        *used =
            used.checked_add(bytes).filter(|total| *total <= self.scratch_bytes).ok_or(ErrorCode::InsufficientSpace)?;
        Ok(())
    }
}

/// A folder that is too deep to list counts as too much.
fn size_of_tree(top: &Path) -> u64 {
    let (mut total, mut folders) = (0, vec![top.to_path_buf()]);
    while let Some(folder) = folders.pop() {
        let Ok(entries) = folder.read_dir() else { return u64::MAX };
        for (path, found) in entries.flatten().filter_map(|entry| Some((entry.path(), entry.metadata().ok()?))) {
            total += ENTRY_BYTES + if found.is_file() { found.len() } else { 0 };
            folders.extend(found.is_dir().then_some(path));
        }
    }
    total
}

/// Writes to a file, within the limits.
pub struct Metered {
    pub file: Arc<File>,
    pub path: PathBuf,
    /// `None` appends.
    pub position: Option<u64>,
    pub meter: Arc<Meter>,
}

#[async_trait]
impl Pollable for Metered {
    async fn ready(&mut self) {}
}

impl OutputStream for Metered {
    fn write(&mut self, bytes: Bytes) -> StreamResult<()> {
        if self.path.strip_prefix(&self.meter.folder).is_ok_and(|inside| inside.starts_with(DEVICES)) {
            return Ok(());
        }
        let mut write = || {
            let start = (&*self.file).seek(self.position.map_or(SeekFrom::End(0), SeekFrom::Start))?;
            let end = start.saturating_add(bytes.len() as u64);
            self.meter.grow(&self.path, &self.file, end).map_err(super::files::Refusal)?;
            self.position = self.position.and(Some(end));
            wasmtime::Result::Ok((&*self.file).write_all(&bytes)?)
        };
        write().map_err(StreamError::LastOperationFailed)
    }

    fn flush(&mut self) -> StreamResult<()> {
        Ok(())
    }

    fn check_write(&mut self) -> StreamResult<usize> {
        Ok(1 << 20)
    }
}
