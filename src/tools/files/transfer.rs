//! Files that a request brings for its workspace, and those that it wants back.

use std::path::{Component, Path};

use bytes::Bytes;

use super::workspace::Staged;
use super::{CellAuthority, Workspace};
use crate::error::Context;
use crate::util::shorten;
use crate::{Error, Result};

const MAX_FILES: usize = 10_000;

pub type Files = Vec<(String, Bytes)>;

/// Refuses a name that is not plainly beneath a workspace. Links are dealt with when it is used.
pub fn check_names<'a>(field: &str, mut names: impl ExactSizeIterator<Item = &'a str>) -> Result<()> {
    if names.len() > MAX_FILES {
        return Err(Error::invalid(format_args!("{field}: a request may name at most {MAX_FILES} files")));
    }
    let is_sound = |name: &&str| {
        let mut parts = Path::new(name).components().filter(|part| *part != Component::CurDir).peekable();
        parts.peek().is_some() && parts.all(|part| matches!(part, Component::Normal(_))) && !name.contains('\0')
    };
    match names.find(|name| !is_sound(name)) {
        Some(name) => Err(Error::invalid(format_args!(
            "{field}: {:?} is not a file's name inside the workspace",
            shorten(name, 200)
        ))),
        None => Ok(()),
    }
}

/// Writes none of the files if any has a name that scripts could not write to.
pub async fn put(workspace: &Workspace, files: Files, is_throw_away: bool) -> Result<()> {
    if files.is_empty() {
        return Ok(());
    }
    // A read-only profile keeps scripts from writing, and not the caller from filling a new folder.
    let is_sealed = is_throw_away && !workspace.is_writable;
    let workspace = if is_throw_away { workspace.unsealed() } else { workspace.for_run() };
    let write = move || {
        let _authority = CellAuthority::assume()?;
        let _turn = workspace.disk.writing().lock();
        is_sealed.then(|| workspace.disk.set_writable(true));
        let written = write_all(&workspace, &files, is_throw_away);
        is_sealed.then(|| workspace.disk.set_writable(false));
        written
    };
    tokio::task::spawn_blocking(write).await.context("write the request's files")?.blame("files")
}

fn write_all(workspace: &Workspace, files: &Files, is_throw_away: bool) -> super::Result<()> {
    // Each staged file holds two descriptors.
    const AT_ONCE: usize = 64;
    let locating: Vec<_> = files.iter().map(|(name, _)| workspace.locating(name)).collect();
    let places = locating.into_iter().map(|locate| locate()).collect::<super::Result<Vec<_>>>()?;
    places.iter().try_for_each(|place| workspace.check_writable(place))?;
    for (places, files) in places.chunks(AT_ONCE).zip(files.chunks(AT_ONCE)) {
        let staged = places.iter().zip(files).map(|(place, (_, content))| workspace.stage(place, content, place));
        Staged::commit_all(staged.collect::<super::Result<_>>()?)?;
        // So that they are not reported as the script's, unless the script changes them.
        places.iter().filter(|_| is_throw_away).for_each(|place| workspace.disk.mark_seen(&place.relative));
    }
    Ok(())
}

/// Those of the files that exist. It is an error if they hold more than `budget` bytes.
pub async fn get(workspace: &Workspace, names: Vec<String>, mut budget: usize) -> Result<Files> {
    if names.is_empty() {
        return Ok(Vec::new());
    }
    let workspace = workspace.for_run();
    let read = move || {
        let (_authority, mut files) = (CellAuthority::assume()?, Vec::new());
        for place in names.iter().filter_map(|name| workspace.locate(name).ok()) {
            match workspace.disk.get(&place.relative)().and_then(|file| file.whole(budget)) {
                Ok(content) => {
                    budget -= content.len();
                    files.push((place.given, content.into()));
                }
                Err(error) if error.kind() == std::io::ErrorKind::FileTooLarge => {
                    return Err(place.blame("the files to fetch are larger than artifacts_mb in the profile allows"));
                }
                Err(_) => {}
            }
        }
        workspace.disk.check().map(|()| files).map_err(|error| error.to_string())
    };
    tokio::task::spawn_blocking(read).await.context("read the files to fetch")?.map_err(Error::invalid)
}
