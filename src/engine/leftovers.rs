//! The files that a run leaves in its private folders.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::Artifact;
use crate::environment::{Disk, Kind};

const MAX_FILES: usize = 1000;
const MAX_ENTRIES: usize = 10 * MAX_FILES;

/// The new and changed files in the folder `out`, and the names of those that cannot be returned.
pub async fn artifacts(private: &Arc<dyn Disk>, out: &str, mut budget: usize) -> (Vec<Artifact>, Vec<String>) {
    let collect = move |private: &dyn Disk, out: &Path| {
        let (mut artifacts, mut lost) = (Vec::new(), Vec::new());
        let (paths, is_cut_short) = files_in(private, out);
        for (path, file) in paths.iter().zip(paths.iter().map(|path| private.get(path)).collect::<Vec<_>>()) {
            let name = path.strip_prefix(out).unwrap_or(path).to_string_lossy().into_owned();
            match file().and_then(|file| file.whole(budget)) {
                Ok(content) => {
                    budget -= content.len();
                    let mime = mime_guess::from_path(path).first_raw().unwrap_or("application/octet-stream");
                    artifacts.push(Artifact { name, mime, base64: data_encoding::BASE64.encode(&content) });
                }
                Err(_) => lost.push(format!("$TOOLCELL_OUT/{name}")),
            }
            // A session's next run does not return it again.
            private.mark_seen(path);
        }
        lost.extend(is_cut_short.then(|| "$TOOLCELL_OUT/…".into()));
        (artifacts, lost)
    };
    if_touched(private, out, collect).await
}

/// The files that scripts wrote in a throw-away workspace. A last name `…` stands for any past the limit.
pub async fn discarded(workspace: &Arc<dyn Disk>) -> Vec<String> {
    let name_all = |workspace: &dyn Disk, top: &Path| {
        let (paths, is_cut_short) = files_in(workspace, top);
        paths.iter().map(|path| path.to_string_lossy().into_owned()).chain(is_cut_short.then(|| "…".into())).collect()
    };
    if_touched(workspace, "", name_all).await
}

/// Frees the scratch space that a session's artifacts and long output take, for its forks.
pub async fn remove_outputs(private: &Arc<dyn Disk>, out: &str) {
    let (private, out) = (private.clone(), PathBuf::from(out));
    let remove = move || {
        let files =
            private.list(&out)().unwrap_or_default().into_iter().take(MAX_ENTRIES).map(|(name, _)| out.join(name));
        let paths = files.chain(["", "stdout", "stderr"].map(|suffix| out.with_extension(suffix)));
        let removals: Vec<_> = paths.map(|path| private.remove(&path)).collect();
        removals.into_iter().for_each(|removal| drop(removal()));
    };
    let _ = tokio::task::spawn_blocking(remove).await;
}

async fn if_touched<T: Default + Send + 'static>(
    disk: &Arc<dyn Disk>,
    folder: &str,
    look: impl FnOnce(&dyn Disk, &Path) -> T + Send + 'static,
) -> T {
    if disk.is_untouched(folder.as_ref()) {
        return T::default();
    }
    let (disk, folder) = (disk.clone(), PathBuf::from(folder));
    tokio::task::spawn_blocking(move || look(&*disk, &folder)).await.unwrap_or_default()
}

/// Also says whether there may be more.
fn files_in(disk: &dyn Disk, top: &Path) -> (Vec<PathBuf>, bool) {
    let (mut files, mut level, mut room) = (Vec::new(), vec![top.to_path_buf()], MAX_ENTRIES);
    let mut is_cut_short = false;
    while !level.is_empty() && !is_cut_short {
        let listings: Vec<_> = level.drain(..).map(|folder| (disk.list(&folder), folder)).collect();
        let mut entries = listings.into_iter().flat_map(|(entries, folder)| {
            entries().into_iter().flatten().map(move |(name, kind)| (folder.join(name), kind))
        });
        let mut found = Vec::new();
        for (path, kind) in entries.by_ref().take(room) {
            room -= 1;
            if kind == Kind::Folder { level.push(path) } else { found.push(path) }
        }
        files.extend(disk.unseen(found));
        is_cut_short = entries.next().is_some() || files.len() > MAX_FILES;
    }
    files.truncate(MAX_FILES);
    files.sort_unstable();
    (files, is_cut_short || disk.check().is_err())
}
