//! WASI's file system, with each call that names a path or adds bytes put to the fence first.

use std::path::PathBuf;

use wasmtime::component::{HasData, Resource};
use wasmtime_wasi::filesystem::{Descriptor, WasiFilesystemCtxView};
use wasmtime_wasi::p2::bindings::filesystem::preopens;
use wasmtime_wasi::p2::bindings::filesystem::types::{
    self, Advice, DescriptorFlags, DescriptorStat, DescriptorType, DirectoryEntry, DirectoryEntryStream, ErrorCode,
    HostDescriptor, HostDirectoryEntryStream, MetadataHashValue, NewTimestamp, OpenFlags, PathFlags,
};
use wasmtime_wasi::p2::{DynInputStream, DynOutputStream, FsError, FsResult};

use super::fence::{ENTRY_BYTES, Fence, Metered};

type Fd = Resource<Descriptor>;

pub struct Fenced<'a> {
    pub inner: WasiFilesystemCtxView<'a>,
    pub fence: &'a mut Fence,
}

pub struct Files;

impl HasData for Files {
    type Data<'a> = Fenced<'a>;
}

/// Why a stream's write has failed.
#[derive(Debug, thiserror::Error)]
#[error("{0}")]
pub struct Refusal(pub ErrorCode);

impl Fenced<'_> {
    fn find(&self, fd: &Fd, path: &str, flags: PathFlags) -> FsResult<PathBuf> {
        Ok(self.fence.find(fd.rep(), path, flags.contains(PathFlags::SYMLINK_FOLLOW))?)
    }

    fn entry(&self, fd: &Fd, path: &str) -> FsResult<PathBuf> {
        self.find(fd, path, PathFlags::empty())
    }

    /// For a name that is to be made.
    fn new_entry(&self, fd: &Fd, path: &str) -> FsResult<PathBuf> {
        let real = self.entry(fd, path)?;
        if real.symlink_metadata().is_ok() {
            return Err(ErrorCode::Exist.into());
        }
        self.fence.may_replace(&real).and_then(|()| self.fence.meter.charge(&real, ENTRY_BYTES))?;
        Ok(real)
    }

    fn writable(&self, fd: &Fd) -> FsResult<PathBuf> {
        let path = self.fence.paths.get(&fd.rep()).ok_or(ErrorCode::BadDescriptor)?;
        self.fence.may_write(path)?;
        Ok(path.clone())
    }

    fn writer(&self, fd: &Fd, position: Option<u64>) -> FsResult<Metered> {
        let Descriptor::File(opened) = self.inner.table.get(fd)? else { return Err(ErrorCode::BadDescriptor.into()) };
        Ok(Metered { file: opened.file.clone(), path: self.writable(fd)?, position, meter: self.fence.meter.clone() })
    }

    fn grow(&self, fd: &Fd, end: u64) -> FsResult<()> {
        let Metered { file, path, meter, .. } = self.writer(fd, None)?;
        Ok(meter.grow(&path, &file, end)?)
    }

    fn stream(&mut self, fd: &Fd, position: Option<u64>) -> FsResult<Resource<DynOutputStream>> {
        let writer: DynOutputStream = Box::new(self.writer(fd, position)?);
        Ok(self.inner.table.push(writer)?)
    }
}

impl preopens::Host for Fenced<'_> {
    fn get_directories(&mut self) -> wasmtime::Result<Vec<(Fd, String)>> {
        let opened = preopens::Host::get_directories(&mut self.inner)?;
        let Fence { paths, opened: known, .. } = self.fence;
        paths.extend(opened.iter().zip(known).map(|((fd, _), (_, real, _))| (fd.rep(), real.clone())));
        Ok(opened)
    }
}

impl types::Host for Fenced<'_> {
    fn convert_error_code(&mut self, error: FsError) -> wasmtime::Result<ErrorCode> {
        self.inner.convert_error_code(error)
    }

    fn filesystem_error_code(&mut self, error: Resource<wasmtime::Error>) -> wasmtime::Result<Option<ErrorCode>> {
        match self.inner.table.get(&error)?.downcast_ref() {
            Some(Refusal(code)) => Ok(Some(*code)),
            None => self.inner.filesystem_error_code(error),
        }
    }
}

/// The calls that only look at what is open already.
macro_rules! pass_on {
    ($($name:ident($($argument:ident: $kind:ty),*) -> $result:ty;)*) => {$(
        async fn $name(&mut self, $($argument: $kind),*) -> $result {
            self.inner.$name($($argument),*).await
        }
    )*};
}

impl HostDescriptor for Fenced<'_> {
    pass_on! {
        advise(fd: Fd, offset: u64, length: u64, advice: Advice) -> FsResult<()>;
        get_flags(fd: Fd) -> FsResult<DescriptorFlags>;
        get_type(fd: Fd) -> FsResult<DescriptorType>;
        is_same_object(one: Fd, other: Fd) -> wasmtime::Result<bool>;
        metadata_hash(fd: Fd) -> FsResult<MetadataHashValue>;
        read(fd: Fd, length: u64, offset: u64) -> FsResult<(Vec<u8>, bool)>;
        stat(fd: Fd) -> FsResult<DescriptorStat>;
        sync(fd: Fd) -> FsResult<()>;
        sync_data(fd: Fd) -> FsResult<()>;
    }

    fn read_via_stream(&mut self, fd: Fd, offset: u64) -> FsResult<Resource<DynInputStream>> {
        self.inner.read_via_stream(fd, offset)
    }

    fn write_via_stream(&mut self, fd: Fd, offset: u64) -> FsResult<Resource<DynOutputStream>> {
        self.stream(&fd, Some(offset))
    }

    fn append_via_stream(&mut self, fd: Fd) -> FsResult<Resource<DynOutputStream>> {
        self.stream(&fd, None)
    }

    async fn write(&mut self, fd: Fd, bytes: Vec<u8>, offset: u64) -> FsResult<u64> {
        self.grow(&fd, offset.saturating_add(bytes.len() as u64))?;
        self.inner.write(fd, bytes, offset).await
    }

    async fn set_size(&mut self, fd: Fd, size: u64) -> FsResult<()> {
        self.grow(&fd, size)?;
        self.inner.set_size(fd, size).await
    }

    async fn set_times(&mut self, fd: Fd, accessed: NewTimestamp, changed: NewTimestamp) -> FsResult<()> {
        self.writable(&fd)?;
        self.inner.set_times(fd, accessed, changed).await
    }

    async fn read_directory(&mut self, fd: Fd) -> FsResult<Resource<DirectoryEntryStream>> {
        self.fence.may_list(fd.rep())?;
        self.inner.read_directory(fd).await
    }

    async fn open_at(
        &mut self,
        fd: Fd,
        how: PathFlags,
        path: String,
        open: OpenFlags,
        rights: DescriptorFlags,
    ) -> FsResult<Fd> {
        let _turn = self.fence.turn().await;
        let real = self.find(&fd, &path, how)?;
        let writes = rights.contains(DescriptorFlags::WRITE) || open.contains(OpenFlags::TRUNCATE);
        match real.metadata() {
            _ if self.fence.paths.len() >= self.fence.most_open => return Err(ErrorCode::Quota.into()),
            // It could block the guest's thread, or lead to a device.
            Ok(found) if !found.is_file() && !found.is_dir() => return Err(ErrorCode::Access.into()),
            Err(_) if open.contains(OpenFlags::CREATE) => {
                self.fence.may_replace(&real).and_then(|()| self.fence.meter.charge(&real, ENTRY_BYTES))?;
            }
            _ if writes => self.fence.may_write(&real)?,
            _ => {}
        }
        let opened = self.inner.open_at(fd, how, path, open, rights).await?;
        if let Descriptor::File(opened) = self.inner.table.get(&opened)? {
            self.fence.meter.note_open(&real, &opened.file);
        }
        self.fence.paths.insert(opened.rep(), real);
        Ok(opened)
    }

    fn drop(&mut self, fd: Fd) -> wasmtime::Result<()> {
        self.fence.paths.remove(&fd.rep());
        HostDescriptor::drop(&mut self.inner, fd)
    }

    async fn stat_at(&mut self, fd: Fd, how: PathFlags, path: String) -> FsResult<DescriptorStat> {
        self.find(&fd, &path, how)?;
        self.inner.stat_at(fd, how, path).await
    }

    async fn metadata_hash_at(&mut self, fd: Fd, how: PathFlags, path: String) -> FsResult<MetadataHashValue> {
        self.find(&fd, &path, how)?;
        self.inner.metadata_hash_at(fd, how, path).await
    }

    async fn readlink_at(&mut self, fd: Fd, path: String) -> FsResult<String> {
        self.entry(&fd, &path)?;
        self.inner.readlink_at(fd, path).await
    }

    async fn set_times_at(
        &mut self,
        fd: Fd,
        how: PathFlags,
        path: String,
        accessed: NewTimestamp,
        changed: NewTimestamp,
    ) -> FsResult<()> {
        let _turn = self.fence.turn().await;
        self.fence.may_write(&self.find(&fd, &path, how)?)?;
        self.inner.set_times_at(fd, how, path, accessed, changed).await
    }

    async fn create_directory_at(&mut self, fd: Fd, path: String) -> FsResult<()> {
        let _turn = self.fence.turn().await;
        self.new_entry(&fd, &path)?;
        self.inner.create_directory_at(fd, path).await
    }

    async fn link_at(&mut self, fd: Fd, how: PathFlags, path: String, new_fd: Fd, new_path: String) -> FsResult<()> {
        let _turn = self.fence.turn().await;
        let (from, to) = (self.find(&fd, &path, how)?, self.new_entry(&new_fd, &new_path)?);
        self.fence.may_write(&from).and_then(|()| self.fence.may_move(&from, &to))?;
        self.inner.link_at(fd, how, path, new_fd, new_path).await
    }

    async fn symlink_at(&mut self, fd: Fd, target: String, path: String) -> FsResult<()> {
        let _turn = self.fence.turn().await;
        self.fence.may_link(&self.new_entry(&fd, &path)?)?;
        self.inner.symlink_at(fd, target, path).await
    }

    async fn rename_at(&mut self, fd: Fd, path: String, new_fd: Fd, new_path: String) -> FsResult<()> {
        let _turn = self.fence.turn().await;
        let (from, to) = (self.entry(&fd, &path)?, self.entry(&new_fd, &new_path)?);
        self.fence
            .may_replace(&from)
            .and_then(|()| self.fence.may_replace(&to))
            .and_then(|()| self.fence.may_move(&from, &to))?;
        self.inner.rename_at(fd, path, new_fd, new_path).await?;
        for open in self.fence.paths.values_mut() {
            if let Ok(inside) = open.strip_prefix(&from) {
                *open = to.join(inside);
            }
        }
        Ok(())
    }

    async fn remove_directory_at(&mut self, fd: Fd, path: String) -> FsResult<()> {
        let _turn = self.fence.turn().await;
        self.fence.may_replace(&self.entry(&fd, &path)?)?;
        self.inner.remove_directory_at(fd, path).await
    }

    async fn unlink_file_at(&mut self, fd: Fd, path: String) -> FsResult<()> {
        let _turn = self.fence.turn().await;
        self.fence.may_replace(&self.entry(&fd, &path)?)?;
        self.inner.unlink_file_at(fd, path).await
    }
}

impl HostDirectoryEntryStream for Fenced<'_> {
    pass_on! {
        read_directory_entry(stream: Resource<DirectoryEntryStream>) -> FsResult<Option<DirectoryEntry>>;
    }

    fn drop(&mut self, stream: Resource<DirectoryEntryStream>) -> wasmtime::Result<()> {
        HostDirectoryEntryStream::drop(&mut self.inner, stream)
    }
}
