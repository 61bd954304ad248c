//! macOS and Windows, where Linux has a quicker or a stricter way.

use std::fs::{File, Metadata};
use std::io;
use std::path::{Component, Path, PathBuf};

use cap_fs_ext::{DirExt, FollowSymlinks, OpenOptionsFollowExt, OpenOptionsMaybeDirExt, OpenOptionsSyncExt};
use cap_std::fs::{Dir, OpenOptions};
use tokio::io::{AsyncRead, AsyncWrite};

/// It follows no link.
pub fn open_folder(folder: &Dir, path: &Path) -> io::Result<Dir> {
    path.iter().try_fold(folder.try_clone()?, |folder, name| folder.open_dir_nofollow(name))
}

/// It follows no link, and no FIFO can block it.
pub fn open_file(folder: &Dir, path: &Path, to_write: bool) -> io::Result<File> {
    let mut options = OpenOptions::new();
    options.read(!to_write).write(to_write).follow(FollowSymlinks::No).nonblock(true).maybe_dir(!to_write);
    let parent = open_folder(folder, path.parent().unwrap_or(Path::new("")))?;
    Ok(parent.open_with(path.file_name().unwrap_or(".".as_ref()), &options)?.into_std())
}

/// One spelling for all those that the file system takes for the same path, so that none slips past a guard.
pub fn spelled(path: PathBuf) -> PathBuf {
    let found =
        path.ancestors().find_map(|above| Some((above, super::real_path(above).ok()?)).filter(|_| !above.is_symlink()));
    let Some((above, mut real)) = found else { return path };
    for part in path.strip_prefix(above).into_iter().flat_map(Path::components) {
        let Component::Normal(name) = part else { continue };
        // Windows drops a stream's name, and dots and spaces at the end. macOS passes over joiners and marks of direction.
        let name =
            name.to_string_lossy().to_lowercase().replace(|c| matches!(c, '\u{200c}'..='\u{206f}' | '\u{feff}'), "");
        real.push(name.split(':').next().unwrap_or_default().trim_end_matches(['.', ' ']));
    }
    real
}

/// Moves a forbidden path aside. It is kept, in case the host made it and not the cell.
pub fn quarantine(path: &Path) -> Option<PathBuf> {
    path.symlink_metadata().ok()?;
    let aside = (1..)
        .map(|number| path.with_added_extension(format!("blocked-{number}")))
        .find(|aside| aside.symlink_metadata().is_err())?;
    Some(std::fs::rename(path, &aside).map_or_else(|_| path.into(), |()| aside))
}

pub fn may_hold_folders(_: &Metadata) -> bool {
    true
}

pub fn own_binary() -> io::Result<PathBuf> {
    std::env::current_exe()
}

/// A worker ends with its input.
pub fn die_with_parent() -> io::Result<()> {
    Ok(())
}

pub fn release_free_memory() {}

pub fn is_beneath(_: i32, _: i32) -> bool {
    false
}

/// Only Linux has capabilities to set aside.
pub struct CellAuthority;

impl CellAuthority {
    pub fn assume() -> Result<Self, String> {
        Ok(CellAuthority)
    }
}

pub fn input() -> Box<dyn AsyncRead + Send + Unpin> {
    Box::new(tokio::io::stdin())
}

pub fn output() -> Box<dyn AsyncWrite + Send + Unpin> {
    Box::new(tokio::io::stdout())
}

/// The next write will tell.
pub async fn reader_is_gone() {
    std::future::pending().await
}

pub fn stdin_for_script() -> io::Result<Option<File>> {
    Ok(super::copy_of_stdin().ok())
}

#[cfg(unix)]
pub fn parent_gone() -> io::Result<impl Future<Output = ()>> {
    let parent = rustix::process::getppid();
    Ok(async move {
        while rustix::process::getppid() == parent {
            tokio::time::sleep(std::time::Duration::from_millis(200)).await;
        }
    })
}
