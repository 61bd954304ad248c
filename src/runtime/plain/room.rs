//! The private folders of one engine's cells. What a killed toolcell leaves, the next one removes.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use parking_lot::Mutex;
use tokio::runtime::Handle;
use tokio_util::task::TaskTracker;
use toolcell_keeper::{View, private};

use crate::environment::untouched_date;
use crate::rpc::Link;
use crate::sandbox::{Profile, WorkspaceAccess, os};
use crate::util::random_hex;

const PREFIX: &str = "toolcell-cells-";
const LOCK: &str = "lock";

pub struct Rooms {
    /// A real path.
    pub folder: PathBuf,
    /// Cells that are being built, and folders that are in use.
    pub tasks: TaskTracker,
    lock: Mutex<Option<File>>,
}

/// Dropping it removes the folder.
pub struct Room {
    pub folder: PathBuf,
    pub workspace: PathBuf,
    pub link: Arc<Link>,
    view: Mutex<Arc<View>>,
    runtime: Handle,
    tasks: TaskTracker,
    _in_use: tokio_util::task::task_tracker::TaskTrackerToken,
}

impl Rooms {
    pub fn new(sweeps: bool) -> io::Result<Self> {
        let temporary = os::real_path(&std::env::temp_dir())?;
        let folder = os::temporary_folder(PREFIX, &temporary)?.keep();
        // It gets its name only once it is held.
        let lock = File::create_new(folder.join("new"))?;
        lock.lock().and_then(|()| std::fs::rename(folder.join("new"), folder.join(LOCK)))?;
        let tasks = TaskTracker::new();
        if sweeps {
            tasks.spawn_blocking(move || sweep(&temporary));
        }
        Ok(Rooms { folder, tasks, lock: Mutex::new(Some(lock)) })
    }

    /// `workspace` is `None` for a throw-away one.
    pub async fn make(
        &self,
        workspace: Option<PathBuf>,
        view: Arc<View>,
        link: Arc<Link>,
        profile: &Profile,
    ) -> io::Result<Arc<Room>> {
        let (folder, is_throw_away) = (self.folder.join(random_hex::<6>()), workspace.is_none());
        let workspace = workspace.unwrap_or_else(|| folder.join(private::WORKSPACE));
        let (runtime, tasks, _in_use) = (Handle::current(), self.tasks.clone(), self.tasks.token());
        let room = Room { folder, workspace, link, view: Mutex::new(view), runtime, tasks, _in_use };
        let is_sealed = is_throw_away && profile.files.workspace == WorkspaceAccess::ReadOnly;
        let make = move || {
            std::fs::create_dir(&room.folder)?;
            let names = [private::HOME, private::LIB, private::OUT, private::TMP];
            for name in names.into_iter().chain(is_throw_away.then_some(private::WORKSPACE)) {
                std::fs::create_dir(room.folder.join(name))?;
                // Where that fails, the folder is only listed once more.
                let _ = File::open(room.folder.join(name)).and_then(|made| made.set_modified(untouched_date()));
            }
            if is_sealed { os::set_mode(&room.workspace, 0o500) } else { Ok(()) }.map(|()| Arc::new(room))
        };
        tokio::task::spawn_blocking(make).await?
    }

    pub async fn close(&self) {
        self.tasks.close();
        self.tasks.wait().await;
        self.remove();
    }

    fn remove(&self) {
        if self.lock.lock().take().is_some() {
            remove_tree(&self.folder);
        }
    }
}

impl Drop for Rooms {
    fn drop(&mut self) {
        self.remove();
    }
}

impl Room {
    pub fn view(&self) -> Arc<View> {
        self.view.lock().clone()
    }

    pub fn set_view(&self, view: Arc<View>) {
        *self.view.lock() = view;
    }
}

impl Drop for Room {
    fn drop(&mut self) {
        let folder = std::mem::take(&mut self.folder);
        self.tasks.spawn_blocking_on(move || remove_tree(&folder), &self.runtime);
    }
}

fn sweep(temporary: &Path) {
    for entry in std::fs::read_dir(temporary).into_iter().flatten().flatten() {
        let is_ours = |found: std::fs::Metadata| found.is_dir() && os::ownership(&found).0 == os::own_user().0;
        if entry.file_name().as_encoded_bytes().starts_with(PREFIX.as_bytes())
            && entry.metadata().is_ok_and(is_ours)
            && File::open(entry.path().join(LOCK)).is_ok_and(|lock| lock.try_lock().is_ok())
        {
            remove_tree(&entry.path());
        }
    }
}

/// A script may have taken its owner's rights to a folder away.
fn remove_tree(top: &Path) {
    if std::fs::remove_dir_all(top).is_ok() {
        return;
    }
    let mut folders = vec![top.to_path_buf()];
    while let Some(folder) = folders.pop() {
        let entries = os::set_mode(&folder, 0o700).and_then(|()| folder.read_dir()).into_iter().flatten().flatten();
        folders.extend(
            entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| entry.path()),
        );
    }
    let _ = std::fs::remove_dir_all(top);
}
