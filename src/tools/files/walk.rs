//! Lists the files beneath a folder of the workspace, in path order, as ripgrep would choose them.
//!
//! `ignore`'s own walker goes by host paths, which a script could redirect while it runs.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use ignore::gitignore::{Gitignore, GitignoreBuilder};

use super::workspace::Workspace;
use crate::environment::{Kind, Later};

const IGNORE_FILES: [&str; 2] = [".gitignore", ".ignore"];
const MAX_IGNORE_BYTES: usize = 1 << 20;

/// A folder's ignore rules, and those of the folders above it.
struct Rules {
    own: Gitignore,
    outer: Option<Rc<Rules>>,
}

enum Step<'a> {
    File,
    /// Its listing is asked for as soon as it is found.
    Folder(Later<'a, Vec<(OsString, Kind)>>, Option<Rc<Rules>>),
}

pub struct Walk<'a> {
    workspace: &'a Workspace,
    all_files: bool,
    /// What is still to come, last first.
    waiting: Vec<(PathBuf, Step<'a>)>,
}

impl<'a> Walk<'a> {
    pub fn new(workspace: &'a Workspace, start: &Path, is_folder: bool, all_files: bool) -> Self {
        let mut walk = Walk { workspace, all_files, waiting: Vec::new() };
        let above: Vec<_> = start.ancestors().skip(1).collect();
        let rules = above.into_iter().rev().fold(None, |outer, folder| walk.rules_in(folder, outer));
        let step = if is_folder { Step::Folder(workspace.disk.list(start), rules) } else { Step::File };
        walk.waiting.push((start.into(), step));
        walk
    }

    fn rules_in(&self, folder: &Path, outer: Option<Rc<Rules>>) -> Option<Rc<Rules>> {
        let mut builder = GitignoreBuilder::new(self.workspace.path().join(folder));
        let names = IGNORE_FILES.iter().filter(|_| !self.all_files);
        for file in names.map(|name| self.workspace.disk.get(&folder.join(name))).collect::<Vec<_>>() {
            let bytes = file().and_then(|file| file.whole(MAX_IGNORE_BYTES)).unwrap_or_default();
            for line in String::from_utf8_lossy(&bytes).trim_start_matches('\u{feff}').lines() {
                // Like git, pass over a line that is no pattern.
                let _ = builder.add_line(None, line);
            }
        }
        match builder.build() {
            Ok(own) if !own.is_empty() => Some(Rc::new(Rules { own, outer })),
            _ => outer,
        }
    }

    fn enter(&mut self, folder: &Path, mut entries: Vec<(OsString, Kind)>, mut rules: Option<Rc<Rules>>) {
        if entries.iter().any(|(name, _)| IGNORE_FILES.iter().any(|known| name == known)) {
            rules = self.rules_in(folder, rules);
        }
        entries.sort_unstable_by(|a, b| b.0.cmp(&a.0));
        let holds_keys = self.workspace.holds_hidden(folder);
        for (name, kind) in entries {
            let path = folder.join(&name);
            let is_ignored = || {
                let (full, levels) = (
                    self.workspace.path().join(&path),
                    std::iter::successors(rules.as_deref(), |rules| rules.outer.as_deref()),
                );
                let verdict = levels
                    .map(|rules| rules.own.matched(&full, kind == Kind::Folder))
                    .find(|verdict| !verdict.is_none());
                verdict.is_some_and(|verdict| verdict.is_ignore())
            };
            let is_passed_over =
                !self.all_files && (name.as_encoded_bytes().starts_with(b".") || rules.is_some() && is_ignored());
            let step = match kind {
                _ if is_passed_over || holds_keys && self.workspace.is_hidden(&path) => continue,
                Kind::File => Step::File,
                Kind::Folder => Step::Folder(self.workspace.disk.list(&path), rules.clone()),
                Kind::Other => continue,
            };
            self.waiting.push((path, step));
        }
    }
}

impl Iterator for Walk<'_> {
    type Item = PathBuf;

    fn next(&mut self) -> Option<PathBuf> {
        while self.workspace.check_open().is_ok() {
            match self.waiting.pop()? {
                (path, Step::File) => return Some(path),
                (path, Step::Folder(entries, rules)) => self.enter(&path, entries().unwrap_or_default(), rules),
            }
        }
        None
    }
}
