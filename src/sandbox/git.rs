//! Finds the files through which a repository makes git run a program.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use super::os::{self, Stamp};
use super::paths;
use crate::util::read_whole;

/// How many folders below a writable tree's top a repository is still found.
const SEARCH_DEPTH: usize = 2;
const SUBMODULE_DEPTH: usize = 12;

/// Whether this, which was made at that time, is the cell's own work. Guarding that would only be in its way.
pub type IsOwn<'a> = &'a dyn Fn(&Path, SystemTime) -> bool;

pub struct Repositories<'a> {
    is_own: IsOwn<'a>,
    pub protected: Vec<PathBuf>,
    /// The files and folders that the search read, to tell when it is out of date.
    pub consulted: Vec<(PathBuf, Stamp)>,
}

impl<'a> Repositories<'a> {
    pub fn new(is_own: IsOwn<'a>) -> Self {
        Repositories { is_own, protected: Vec::new(), consulted: Vec::new() }
    }

    fn is_own(&self, path: &Path) -> bool {
        path.symlink_metadata().and_then(|found| found.created()).is_ok_and(|made| (self.is_own)(path, made))
    }

    /// Searches `tree`. `names` are the entries to protect in each folder where git keeps a repository.
    pub fn search(&mut self, tree: &Path, names: &[PathBuf]) {
        // A bare repository.
        if tree.join("config").is_file()
            && ["HEAD", "hooks"].iter().any(|name| tree.join(name).exists())
            && tree.join("objects").is_dir()
        {
            self.add_store(tree, tree, names, 0);
        }
        self.search_folder(tree, names, 0);
    }

    fn search_folder(&mut self, folder: &Path, names: &[PathBuf], depth: usize) {
        let inner = if depth < SEARCH_DEPTH { self.folders_in(folder) } else { Vec::new() };
        let dot_git = folder.join(".git");
        match dot_git.metadata() {
            Ok(_) if self.is_own(&dot_git) => {}
            Ok(found) if found.is_dir() => self.add_store(&dot_git, folder, names, 0),
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            // A pointer to where the repository is kept, or a folder that cannot be looked into.
            _ => {
                if let Some(store) = self.read(folder, ".git").trim_end().strip_prefix("gitdir: ") {
                    self.add_store(&folder.join(store), folder, names, 0);
                }
                self.protected.push(dot_git);
            }
        }
        for inner in inner.iter().filter(|inner| !inner.ends_with(".git") && !inner.ends_with("node_modules")) {
            self.search_folder(inner, names, depth + 1);
        }
    }

    fn add_store(&mut self, store: &Path, work_tree: &Path, names: &[PathBuf], depth: usize) {
        self.protected.extend(names.iter().map(|name| store.join(name)));
        for (key, value) in self.read(store, "config").lines().filter_map(|line| line.split_once('=')) {
            let base = match key.trim().to_ascii_lowercase().as_str() {
                "hookspath" => work_tree,
                "path" => store,
                _ => continue,
            };
            let named = paths::expand(Path::new(value.trim().trim_matches('"'))).map(|path| base.join(path));
            self.protected.extend(named.filter(|path| path != base));
        }
        for name in ["modules", "worktrees"] {
            self.add_stores_in(&store.join(name), names, depth);
        }
    }

    fn add_stores_in(&mut self, folder: &Path, names: &[PathBuf], depth: usize) {
        for inner in if depth < SUBMODULE_DEPTH { self.folders_in(folder) } else { Vec::new() } {
            // By a file that is protected, so that no script can disguise one.
            match names
                .iter()
                .any(|name| !inner.join(name).metadata().is_err_and(|error| error.kind() == ErrorKind::NotFound))
            {
                true if self.is_own(&inner) => {}
                true => self.add_store(&inner, &inner, names, depth + 1),
                // A submodule's name may have several parts.
                false => self.add_stores_in(&inner, names, depth + 1),
            }
        }
    }

    fn read(&mut self, folder: &Path, name: &str) -> String {
        self.consulted.push((folder.join(name), Stamp::of(&folder.join(name))));
        let opened = os::open_ambient(folder).and_then(|folder| os::open_regular(&folder, Path::new(name)));
        let bytes = opened.and_then(|(file, found)| read_whole(file, found.len(), 1 << 20));
        String::from_utf8_lossy(&bytes.unwrap_or_default()).into_owned()
    }

    fn folders_in(&mut self, folder: &Path) -> Vec<PathBuf> {
        self.consulted.push((folder.into(), Stamp::of(folder)));
        if !folder.symlink_metadata().is_ok_and(|found| found.is_dir() && os::may_hold_folders(&found)) {
            return Vec::new();
        }
        let Ok(entries) = fs::read_dir(folder) else {
            // It may hold anything, and a script could give itself the right to look.
            self.protected.push(folder.into());
            return Vec::new();
        };
        entries
            .flatten()
            .filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir()))
            .map(|entry| entry.path())
            .collect()
    }
}
