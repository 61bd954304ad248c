//! The files that a run leaves in its private folders.

use std::collections::VecDeque;
use std::os::fd::OwnedFd;
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, FileType, OFlags};
use toolcell_keeper::private;

use super::Artifact;
use crate::util::{is_seen, list_beneath, mark_seen, open_beneath, open_regular, read_regular};

const MAX_FILES: usize = 1000;
const MAX_ENTRIES: usize = 10 * MAX_FILES;

/// The new and changed files in the folder `out`, and the names of those that cannot be returned.
pub fn artifacts(private: &OwnedFd, out: &str, mut budget: usize) -> (Vec<Artifact>, Vec<String>) {
    let (mut artifacts, mut lost) = (Vec::new(), Vec::new());
    let (paths, is_cut_short) = files_in(private, Path::new(out));
    for path in paths {
        let name = path.strip_prefix(out).unwrap_or(&path).to_string_lossy().into_owned();
        match read_regular(private, &path, budget) {
            Ok(content) => {
                budget -= content.len();
                let mime = mime_guess::from_path(&path).first_raw().unwrap_or("application/octet-stream");
                artifacts.push(Artifact { name, mime, base64: data_encoding::BASE64.encode(&content) });
            }
            Err(_) => lost.push(format!("$TOOLCELL_OUT/{name}")),
        }
        // A session's next run does not return it again.
        let _ = open_regular(private, &path).map(|(file, _)| mark_seen(&file, private, &path));
    }
    lost.extend(is_cut_short.then(|| "$TOOLCELL_OUT/…".into()));
    (artifacts, lost)
}

/// The files that scripts wrote in a throw-away workspace. A last name `…` stands for any past the limit.
pub fn discarded(workspace: &OwnedFd) -> Vec<String> {
    let (paths, is_cut_short) = files_in(workspace, Path::new(""));
    paths.iter().map(|path| path.to_string_lossy().into_owned()).chain(is_cut_short.then(|| "…".into())).collect()
}

/// Frees the scratch space that a session's artifacts and long output take, for its forks.
pub fn remove_outputs(private: &OwnedFd, out: &str) {
    let Ok(folder) = open_beneath(private, Path::new(out), OFlags::DIRECTORY) else { return };
    for (name, _) in list_beneath(&folder, Path::new("")).into_iter().flatten().take(MAX_ENTRIES) {
        let _ = rustix::fs::unlinkat(&folder, name, AtFlags::empty());
    }
    for (suffix, flags) in [("", AtFlags::REMOVEDIR), (".stdout", AtFlags::empty()), (".stderr", AtFlags::empty())] {
        let _ = rustix::fs::unlinkat(private, format!("{out}{suffix}"), flags);
    }
}

fn files_in(root: &OwnedFd, top: &Path) -> (Vec<PathBuf>, bool) {
    let found = rustix::fs::statat(root, top, AtFlags::EMPTY_PATH | AtFlags::SYMLINK_NOFOLLOW);
    if found.is_ok_and(|found| found.st_mtime == private::UNTOUCHED) {
        return (Vec::new(), false);
    }
    let (mut files, mut folders, mut entries) = (Vec::new(), VecDeque::from([top.to_path_buf()]), 0);
    let mut is_cut_short = false;
    while let Some(folder) = folders.pop_front().filter(|_| !is_cut_short) {
        for (name, kind) in list_beneath(root, &folder).into_iter().flatten() {
            entries += 1;
            is_cut_short = files.len() == MAX_FILES || entries > MAX_ENTRIES;
            match kind {
                _ if is_cut_short => break,
                FileType::Directory => folders.push_back(folder.join(name)),
                _ => files.extend(Some(folder.join(name)).filter(|path| !is_seen(root, path))),
            }
        }
    }
    files.sort_unstable();
    (files, is_cut_short)
}
