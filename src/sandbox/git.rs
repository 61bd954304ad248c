//! Finds the files through which a repository makes git run a program.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use super::paths;
use crate::util::{Stamp, read_regular};

/// How many folders below a writable tree's top a repository is still found.
const SEARCH_DEPTH: usize = 2;
const SUBMODULE_DEPTH: usize = 12;

#[derive(Default)]
pub struct Repositories {
    pub protected: Vec<PathBuf>,
    /// The files and folders that the search read, to tell when it is out of date.
    pub consulted: Vec<(PathBuf, Stamp)>,
}

impl Repositories {
    /// Searches `tree`. `names` are the entries to protect in each folder where git keeps a repository.
    pub fn search(&mut self, tree: &Path, names: &[PathBuf]) {
        self.add_store(tree, None, names, 0);
        self.search_folder(tree, names, 0);
    }

    fn search_folder(&mut self, folder: &Path, names: &[PathBuf], depth: usize) {
        let inner = if depth < SEARCH_DEPTH { self.folders_in(folder) } else { Vec::new() };
        let dot_git = folder.join(".git");
        match dot_git.symlink_metadata() {
            Ok(found) if found.is_dir() => self.add_store(&dot_git, Some(folder), names, 0),
            // A pointer to where the repository is kept.
            Ok(_) => self.protected.push(dot_git),
            Err(_) => {}
        }
        for inner in inner.iter().filter(|inner| !inner.ends_with(".git") && !inner.ends_with("node_modules")) {
            self.search_folder(inner, names, depth + 1);
        }
    }

    fn add_store(&mut self, store: &Path, work_tree: Option<&Path>, names: &[PathBuf], depth: usize) {
        if work_tree.is_none() && !store.join("HEAD").is_file() {
            // A submodule's name may have several parts.
            if (1..SUBMODULE_DEPTH).contains(&depth) {
                self.folders_in(store).iter().for_each(|inner| self.add_store(inner, None, names, depth + 1));
            }
            return;
        }
        self.protected.extend(names.iter().map(|name| store.join(name)));
        let config = store.join("config");
        self.consulted.push((config, Stamp::of(&store.join("config"))));
        let text = fs::File::open(store)
            .and_then(|store| read_regular(store, Path::new("config"), 1 << 20))
            .unwrap_or_default();
        for (key, value) in String::from_utf8_lossy(&text).lines().filter_map(|line| line.split_once('=')) {
            let base = match key.trim().to_ascii_lowercase().as_str() {
                "hookspath" => work_tree.unwrap_or(store),
                "path" => store,
                _ => continue,
            };
            let named = paths::expand(Path::new(value.trim().trim_matches('"'))).map(|path| base.join(path));
            self.protected.extend(named.filter(|path| path != base));
        }
        if depth < SUBMODULE_DEPTH {
            for inner in ["modules", "worktrees"].map(|name| self.folders_in(&store.join(name))).concat() {
                self.add_store(&inner, None, names, depth + 1);
            }
        }
    }

    fn folders_in(&mut self, folder: &Path) -> Vec<PathBuf> {
        self.consulted.push((folder.into(), Stamp::of(folder)));
        // Two links mean that it has no subfolder, which spares listing a folder of many files.
        if !folder.symlink_metadata().is_ok_and(|found| found.is_dir() && found.nlink() != 2) {
            return Vec::new();
        }
        let entries = fs::read_dir(folder).into_iter().flatten().flatten();
        entries.filter(|entry| entry.file_type().is_ok_and(|kind| kind.is_dir())).map(|entry| entry.path()).collect()
    }
}
