//! The `patch` tool. Every change is worked out and written aside before the first takes effect.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::time::Duration;

use serde::{Deserialize, Serialize};

use super::v4a::{self, Change};
use super::workspace::{Place, Staged, Workspace};
use super::{Result, edit, reply};
use crate::broker::Outcome;

/// Past this a diff is still right, but may not be the shortest.
const DIFF_PATIENCE: Duration = Duration::from_millis(100);
const MAX_DIFF_CHARACTERS: usize = 200_000;

#[derive(Deserialize)]
pub struct Arguments {
    path: Option<String>,
    old_string: Option<String>,
    new_string: Option<String>,
    #[serde(default)]
    replace_all: bool,
    mode: Option<String>,
    patch: Option<String>,
}

/// What becomes of one file. Without a `before` it is created, and without an `after` deleted.
struct Edit {
    before: Option<(Place, Vec<u8>)>,
    after: Option<(Place, Vec<u8>)>,
}

impl Edit {
    fn stays(&self) -> bool {
        matches!((&self.before, &self.after), (Some((from, _)), Some((to, _))) if from.relative == to.relative)
    }
}

#[derive(Default, Serialize)]
struct Report {
    success: bool,
    diff: String,
    files_modified: Vec<String>,
    files_created: Vec<String>,
    files_deleted: Vec<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    resolved_path: Option<String>,
}

pub fn patch(workspace: &Workspace, arguments: Arguments) -> Outcome {
    let _turn = workspace.disk.writing().lock();
    let edits: Box<dyn Iterator<Item = Result<Edit>>> = match (arguments.mode.as_deref(), &arguments) {
        (Some("patch"), Arguments { patch: Some(text), .. }) => {
            Box::new(v4a::parse(text)?.into_iter().map(|change| plan(workspace, change)))
        }
        (Some("patch"), _) => return Err("the mode \"patch\" needs the argument `patch`".into()),
        (_, Arguments { path: Some(path), old_string: Some(old), new_string: Some(new), replace_all, .. }) => {
            let place = workspace.locate(path)?;
            let content = workspace.read(&place)?;
            let edited = edit::replace(&content, old, new, *replace_all, workspace.message_bytes)
                .map_err(|problem| place.blame(problem))?;
            Box::new(std::iter::once(Ok(Edit { before: Some((place.clone(), content)), after: Some((place, edited)) })))
        }
        _ => return Err("path, old_string and new_string are all needed, or else mode=\"patch\" and `patch`".into()),
    };

    let mut report = Report { success: true, ..Report::default() };
    let (mut staged, mut removed) = (Vec::new(), Vec::new());
    for edit in check_all(workspace, edits)? {
        let (from, to) = (edit.before.as_ref().map(|(place, _)| place), edit.after.as_ref().map(|(place, _)| place));
        let stays = edit.stays();
        if let Some((to, content)) = &edit.after {
            staged.push(workspace.stage(to, content, from.unwrap_or(to))?);
            (if stays { &mut report.files_modified } else { &mut report.files_created }).push(workspace.full_path(to));
        }
        if let Some(from) = from.filter(|_| !stays) {
            // If it is a link, the link goes, and not what it leads to.
            let entry = workspace.locate_entry(&from.given)?;
            workspace.check_writable(&entry)?;
            report.files_deleted.push(workspace.full_path(&entry));
            removed.push(entry);
        }
        report.resolved_path = to.map(|to| workspace.full_path(to)).filter(|_| staged.len() + removed.len() == 1);
        if report.diff.len() < MAX_DIFF_CHARACTERS {
            report.diff += &diff(&edit);
        }
    }
    Staged::commit_all(staged)?;
    removed.iter().try_for_each(|place| workspace.remove(place))?;
    report.diff = crate::util::shorten(&report.diff, MAX_DIFF_CHARACTERS);
    reply(&report)
}

/// Works out every edit, and finds all that can be found wrong without touching the disk.
fn check_all(workspace: &Workspace, edits: impl Iterator<Item = Result<Edit>>) -> Result<Vec<Edit>> {
    let (mut checked, mut touched, mut bytes) = (Vec::new(), BTreeSet::new(), 0);
    for edit in edits {
        let edit = edit?;
        for (place, content) in edit.before.iter().filter(|_| !edit.stays()).chain(&edit.after) {
            workspace.check_writable(place)?;
            let is_above_another = touched
                .range::<PathBuf, _>(&place.relative..)
                .next()
                .is_some_and(|next: &PathBuf| next.starts_with(&place.relative));
            if is_above_another || place.relative.ancestors().any(|above| touched.contains(above)) {
                return Err(place.blame("the patch names it twice, or as both a file and a folder"));
            }
            touched.insert(place.relative.clone());
            bytes += content.len();
        }
        if bytes > 2 * workspace.message_bytes {
            return Err(format!(
                "the files in one patch may hold {} MiB together",
                (2 * workspace.message_bytes) >> 20
            ));
        }
        checked.push(edit);
    }
    Ok(checked)
}

fn plan(workspace: &Workspace, change: Change) -> Result<Edit> {
    let existing = |path| {
        workspace
            .locate(path)
            .and_then(|place| Ok((workspace.read(&place)?, place)))
            .map(|(content, place)| (place, content))
    };
    let vacant = |path| match workspace.locate(path)? {
        place if workspace.exists(&place) => Err(place.blame("it exists already")),
        place => Ok(place),
    };
    Ok(match change {
        Change::Add { path, content } => Edit { before: None, after: Some((vacant(path)?, content.into())) },
        Change::Delete { path } => Edit { before: Some(existing(path)?), after: None },
        Change::Update { path, move_to, hunks } => {
            let (place, content) = existing(path)?;
            let edited = v4a::apply(&content, &hunks).map_err(|problem| place.blame(problem))?;
            let to = move_to.filter(|to| *to != path).map_or_else(|| Ok(place.clone()), vacant)?;
            Edit { before: Some((place, content)), after: Some((to, edited)) }
        }
    })
}

fn diff(edit: &Edit) -> String {
    fn side<'a>(prefix: &str, side: &'a Option<(Place, Vec<u8>)>) -> (String, &'a [u8]) {
        side.as_ref().map_or(("/dev/null".into(), &[]), |(place, content)| {
            (format!("{prefix}/{}", place.relative.display()), content)
        })
    }
    let ((old_name, old), (new_name, new)) = (side("a", &edit.before), side("b", &edit.after));
    similar::TextDiff::configure()
        .timeout(DIFF_PATIENCE)
        .diff_lines(old, new)
        .unified_diff()
        .header(&old_name, &new_name)
        .to_string()
}
