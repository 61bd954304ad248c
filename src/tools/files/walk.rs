//! Lists the files beneath a folder of the workspace, in path order, as ripgrep would choose them.
//!
//! `ignore`'s own walker goes by host paths, which a script could redirect while it runs.

use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::rc::Rc;

use ignore::gitignore::{Gitignore, GitignoreBuilder};
use rustix::fs::FileType;

use super::workspace::Workspace;
use crate::util::{list_beneath, read_regular};

const IGNORE_FILES: [&str; 2] = [".gitignore", ".ignore"];
const MAX_IGNORE_BYTES: usize = 1 << 20;

/// A folder's ignore rules, and those of the folders above it.
struct Rules {
    own: Gitignore,
    outer: Option<Rc<Rules>>,
}

pub struct Walk<'a> {
    workspace: &'a Workspace,
    all_files: bool,
    /// What is still to come, last first.
    waiting: Vec<(PathBuf, FileType, Option<Rc<Rules>>)>,
}

impl<'a> Walk<'a> {
    pub fn new(workspace: &'a Workspace, start: &Path, is_folder: bool, all_files: bool) -> Self {
        let mut walk = Walk { workspace, all_files, waiting: Vec::new() };
        let above: Vec<_> = start.ancestors().skip(1).collect();
        let rules = above.into_iter().rev().fold(None, |outer, folder| walk.rules_in(folder, outer));
        walk.waiting.push((start.into(), if is_folder { FileType::Directory } else { FileType::RegularFile }, rules));
        walk
    }

    fn rules_in(&self, folder: &Path, outer: Option<Rc<Rules>>) -> Option<Rc<Rules>> {
        let mut builder = GitignoreBuilder::new(self.workspace.path.join(folder));
        for name in IGNORE_FILES.iter().filter(|_| !self.all_files) {
            let bytes = read_regular(&self.workspace.root, &folder.join(name), MAX_IGNORE_BYTES).unwrap_or_default();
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

    fn enter(&mut self, folder: &Path, mut rules: Option<Rc<Rules>>) {
        let mut entries: Vec<_> = list_beneath(&self.workspace.root, folder).into_iter().flatten().collect();
        if entries.iter().any(|(name, _)| IGNORE_FILES.iter().any(|known| name == known)) {
            rules = self.rules_in(folder, rules);
        }
        entries.sort_unstable_by(|a, b| b.0.cmp(&a.0));
        let holds_keys = self.workspace.holds_hidden(folder);
        for (name, kind) in entries {
            let path = folder.join(&name);
            let is_ignored = || {
                let (full, levels) = (
                    self.workspace.path.join(&path),
                    std::iter::successors(rules.as_deref(), |rules| rules.outer.as_deref()),
                );
                let verdict =
                    levels.map(|rules| rules.own.matched(&full, kind.is_dir())).find(|verdict| !verdict.is_none());
                verdict.is_some_and(|verdict| verdict.is_ignore())
            };
            let is_passed_over =
                !self.all_files && (name.as_bytes().starts_with(b".") || rules.is_some() && is_ignored());
            if !(is_passed_over || holds_keys && self.workspace.is_hidden(&path)) {
                self.waiting.push((path, kind, rules.clone()));
            }
        }
    }
}

impl Iterator for Walk<'_> {
    type Item = PathBuf;

    fn next(&mut self) -> Option<PathBuf> {
        while self.workspace.check_open().is_ok() {
            match self.waiting.pop()? {
                (path, FileType::RegularFile, _) => return Some(path),
                (path, FileType::Directory, rules) => self.enter(&path, rules),
                _ => {}
            }
        }
        None
    }
}
