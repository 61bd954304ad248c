//! The file transport.
//!
//! A script renames `NAME.req` into the folder, holding the cell's token and then one call, each on
//! a line. The server removes it, so that it is served at most once, and renames `NAME.res` in.
//! The script can write anything there, so nothing in the folder is followed, awaited or trusted.

use std::ffi::OsStr;
use std::io::{self, Read};
use std::os::fd::{AsRawFd, OwnedFd};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use bytes::Bytes;
use notify::{EventKindMask, RecursiveMode, Watcher};
use rustix::fs::{AtFlags, FileType, Mode};
use tokio::sync::Notify;
use tokio::task::JoinSet;

use super::flow::{Admission, TOKEN_LENGTH};
use super::lines::{Frame, HEAD_BYTES};
use super::{Link, Seat};
use crate::util::{StagedFile, list_beneath, open_regular};

/// Entries past this many are not looked at, so a script that floods its folder only stalls itself.
const MAX_ENTRIES: usize = 65_536;
const POLL_BEHIND_EVENTS: Duration = Duration::from_millis(50);
const POLL_WITHOUT_EVENTS: Duration = Duration::from_millis(2);

/// Serves the folder until it is dropped. Without `use_events` it only polls.
pub async fn serve(folder: OwnedFd, link: Arc<Link>, use_events: bool) {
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
                        StagedFile::new(folder.try_clone()?, Mode::RUSR | Mode::WUSR, line)?
                            .commit(name.with_extension("res").as_os_str())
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

fn watch(folder: &OwnedFd, changed: Arc<Notify>) -> notify::Result<impl Watcher + use<>> {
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

fn requests_in(folder: &OwnedFd) -> Vec<PathBuf> {
    let entries = list_beneath(folder, Path::new("")).into_iter().flatten().take(MAX_ENTRIES);
    let files = entries.filter(|(_, kind)| *kind == FileType::RegularFile).map(|(name, _)| PathBuf::from(name));
    let mut names: Vec<_> = files.filter(|name| is_request(name)).collect();
    names.sort_unstable();
    names
}

async fn take_request(folder: &OwnedFd, name: &Path, link: &Link) -> io::Result<(Arc<Seat>, Frame, Admission)> {
    let (file, found) = open_regular(folder, name)?;
    rustix::fs::unlinkat(folder, name, AtFlags::empty())?;
    let (wanted, is_whole) = link.part_to_read(found.len());
    let admission = link.admit(wanted).await;
    // Only what is there now is read, however the file grows.
    let mut content = Vec::with_capacity(wanted);
    file.take(wanted as u64).read_to_end(&mut content)?;
    let (seat, message) = link.open_request(content, is_whole).ok_or(io::ErrorKind::PermissionDenied)?;
    Ok((seat, message, admission))
}

impl Link {
    /// How much to read of a request's file, and whether that is all of it.
    pub(super) fn part_to_read(&self, size: u64) -> (usize, bool) {
        let limit = self.message_bytes();
        // The token and the call each have a line end.
        match size <= (TOKEN_LENGTH + limit + 2) as u64 {
            true => (size as usize, true),
            false => (TOKEN_LENGTH + 1 + limit.min(HEAD_BYTES), false),
        }
    }

    /// `None` if it does not start with a token of the cell's.
    pub(super) fn open_request(&self, mut content: Vec<u8>, is_whole: bool) -> Option<(Arc<Seat>, Frame)> {
        let seat = self.seat_of(content.get(..=TOKEN_LENGTH)?)?;
        if is_whole && content.len() > TOKEN_LENGTH + 1 {
            content.pop_if(|last| *last == b'\n');
        }
        let call = Bytes::from(content).slice(TOKEN_LENGTH + 1..);
        Some((seat, if is_whole { Frame::Line(call) } else { Frame::TooLong(call) }))
    }
}
