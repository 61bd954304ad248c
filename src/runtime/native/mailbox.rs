//! The file transport.
//!
//! A script renames `NAME.req` into the folder, holding the cell's token and then one call, each on
//! a line. The server removes it, so that it is served at most once, and renames `NAME.res` in.
//! The script can write anything there, so nothing in the folder is followed, awaited or trusted.

use std::ffi::OsStr;
use std::io::{self, Read, Write};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use cap_std::fs::Dir;
use notify::{EventKindMask, RecursiveMode, Watcher};
use tokio::sync::Notify;
use tokio::task::JoinSet;

use crate::environment::StagedFile;
use crate::rpc::lines::Frame;
use crate::rpc::{Admission, Link, Seat};
use crate::sandbox::os::open_regular;

/// Entries past this many are not looked at, so a script that floods its folder only stalls itself.
const MAX_ENTRIES: usize = 65_536;
const POLL_BEHIND_EVENTS: Duration = Duration::from_millis(50);
const POLL_WITHOUT_EVENTS: Duration = Duration::from_millis(2);

/// Serves the folder until it is dropped. Without `use_events` it only polls.
pub async fn serve(folder: Dir, link: Arc<Link>, use_events: bool) {
    let folder = Arc::new(folder);
    let changed = Arc::new(Notify::new());
    let watcher = use_events.then(|| watch(&folder, changed.clone()).ok()).flatten();
    let pause = if watcher.is_some() { POLL_BEHIND_EVENTS } else { POLL_WITHOUT_EVENTS };
    let mut calls = JoinSet::new();
    loop {
        for name in requests_in(&folder) {
            if let Ok((seat, message, admission)) = take_request(&folder, &name, &link).await {
                let (folder, link) = (folder.clone(), link.clone());
                calls.spawn(async move {
                    let reply = link.answer(&seat, message, admission).await;
                    let deliver = |line| {
                        let mut staged = StagedFile::new(folder.try_clone()?)?;
                        staged.file.write_all(line).and_then(|()| staged.commit(name.with_extension("res").as_os_str()))
                    };
                    // An empty reply says that there was no room for the real one.
                    deliver(&reply.line).or_else(|_| deliver(b""))
                });
            }
            while calls.try_join_next().is_some() {}
            tokio::task::consume_budget().await;
        }
        let _ = tokio::time::timeout(pause, changed.notified()).await;
    }
}

fn watch(folder: &Dir, changed: Arc<Notify>) -> notify::Result<impl Watcher + use<>> {
    let on_event = move |event: notify::Result<notify::Event>| {
        // An error or an overflow names no path, and calls for a scan too.
        if event.map_or(true, |event| event.paths.last().is_none_or(|path| is_request(path))) {
            changed.notify_one();
        }
    };
    let config = notify::Config::default().with_event_kinds(EventKindMask::MODIFY_NAME);
    let mut watcher = notify::RecommendedWatcher::new(on_event, config)?;
    watcher.watch(Path::new(&format!("/proc/self/fd/{}", folder.as_raw_fd())), RecursiveMode::NonRecursive)?;
    Ok(watcher)
}

fn is_request(name: &Path) -> bool {
    name.extension() == Some(OsStr::new("req"))
}

fn requests_in(folder: &Dir) -> Vec<PathBuf> {
    let entries = folder.entries().into_iter().flatten().flatten().take(MAX_ENTRIES);
    let files = entries.map(|entry| PathBuf::from(entry.file_name()));
    let mut names: Vec<_> = files.filter(|name| is_request(name)).collect();
    names.sort_unstable();
    names
}

async fn take_request(folder: &Dir, name: &Path, link: &Link) -> io::Result<(Arc<Seat>, Frame, Admission)> {
    let (file, found) = open_regular(folder, name)?;
    folder.remove_file(name)?;
    let (wanted, is_whole) = link.part_to_read(found.len());
    let admission = link.admit(wanted).await;
    // Only what is there now is read, however the file grows.
    let mut content = Vec::with_capacity(wanted);
    file.take(wanted as u64).read_to_end(&mut content)?;
    let (seat, message) = link.open_request(content, is_whole).ok_or(io::ErrorKind::PermissionDenied)?;
    Ok((seat, message, admission))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// As on a drive that WSL2 has mounted.
    #[tokio::test]
    async fn a_request_is_answered_with_no_change_event() {
        let (folder, link) = (tempfile::tempdir().unwrap(), Link::new(512, 4));
        let (seat, reply) = (link.new_seat(), folder.path().join("1.res"));
        tokio::spawn(serve(Dir::from_std_file(std::fs::File::open(&folder).unwrap()), link, false));
        tokio::time::sleep(POLL_BEHIND_EVENTS).await;
        std::fs::write(folder.path().join("1.req"), format!("{}\n{{}}\n", seat.token())).unwrap();
        let answered = async {
            while !reply.exists() {
                tokio::time::sleep(POLL_WITHOUT_EVENTS).await;
            }
        };
        assert!(tokio::time::timeout(Duration::from_secs(20), answered).await.is_ok());
    }
}
