//! Works out which of the host's files a cell sees, and which of those it may change.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};
use std::sync::{Arc, LazyLock};
use std::time::{Duration, SystemTime};

use serde::{Deserialize, Serialize};
use toolcell_keeper::{Access, Tier, View};

use super::git::{IsOwn, Repositories};
use super::paths::{self, Resolved};
use super::profile::{Files, WorkspaceAccess};
use crate::error::Context;
use crate::sandbox::os::{self, Stamp};
use crate::{Error, Result};

/// A cell's private folder in the `namespaces` tier.
pub const PRIVATE: &str = "/toolcell";
pub const PATROL_PAUSE: Duration = Duration::from_millis(100);
/// The same number on every system.
const NO_SUCH_FILE: i32 = 2;
/// What an installation consists of, where its prefix holds other things too.
const PREFIX_PARTS: [&str; 4] = ["bin", "lib", "lib64", "pyvenv.cfg"];

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct HostFiles {
    system: Vec<PathBuf>,
    names: Vec<PathBuf>,
    hide: Vec<PathBuf>,
    protect: Vec<PathBuf>,
    git: Vec<PathBuf>,
}

static HOST_FILES: LazyLock<HostFiles> = LazyLock::new(|| {
    toml::from_str(include_str!("../../sandbox-profiles/files.toml")).expect("the shipped list is valid")
});

/// Where an interpreter keeps what it needs.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct InterpreterFolders {
    pub executable: PathBuf,
    pub prefixes: Vec<PathBuf>,
    pub standard_library: Vec<PathBuf>,
    pub site_folders: Vec<PathBuf>,
    pub libraries: Vec<PathBuf>,
    /// Source that editable installs point to.
    pub editable: Vec<PathBuf>,
}

/// The profile's paths, followed once, so that a link planted later cannot lead a grant elsewhere.
#[derive(Clone)]
pub struct Grants {
    opened: Vec<(Resolved, Access)>,
    hide: Vec<PathBuf>,
    protect: Vec<PathBuf>,
    code_paths: Vec<PathBuf>,
    workspace: Access,
}

impl Grants {
    pub fn new(files: &Files) -> Result<Self> {
        let mut opened = Vec::new();
        for (paths, access, verb) in [(&files.read, Access::Read, "read"), (&files.write, Access::Write, "write")] {
            for path in paths {
                let found = existing(path).blame(format_args!("cannot let scripts {verb} {}", path.display()))?;
                if found.real == Path::new("/") && access == Access::Read {
                    let top = std::fs::read_dir("/").context("list /")?.flatten().map(|entry| entry.path());
                    let top = top.filter(|path| !is_reserved(path) && path != Path::new("/tmp"));
                    opened.extend(top.filter_map(|path| Some((existing(&path).ok()?, access))));
                } else {
                    opened.push((grantable(found)?, access));
                }
            }
        }
        let with_shipped = |shipped: &[PathBuf], own: &[PathBuf]| {
            let shipped = shipped.iter().filter_map(|path| paths::expand(path));
            shipped.chain(own.iter().cloned()).filter_map(|path| std::path::absolute(path).ok()).collect()
        };
        Ok(Grants {
            opened,
            hide: with_shipped(&HOST_FILES.hide, &files.hide),
            protect: with_shipped(&HOST_FILES.protect, &files.protect),
            code_paths: files.code_paths.clone(),
            workspace: if files.workspace == WorkspaceAccess::ReadOnly { Access::Read } else { Access::Write },
        })
    }

    /// The view for `workspace`, a real path, as the host's files are now. A container has no `interpreter` of the
    /// host's, and needs none of its system.
    pub fn snapshot(
        &self,
        tier: Tier,
        interpreter: Option<&InterpreterFolders>,
        workspace: Option<&Path>,
        is_own: IsOwn,
    ) -> Result<Snapshot> {
        let mut builder = Builder::default();
        for (found, access) in &self.opened {
            builder.open(found.clone(), *access);
        }
        if let Some(workspace) = workspace {
            let found = existing(workspace).blame(format_args!("workspace {}", workspace.display()))?;
            if found.real != workspace || !workspace.is_dir() {
                return Err(Error::invalid(format_args!("workspace {} is not a folder", workspace.display())));
            }
            builder.open(grantable(found)?, self.workspace);
        }
        let opened: Vec<_> = builder.entries.clone().into_iter().collect();
        let writable: Vec<_> =
            opened.iter().filter(|(_, access)| *access == Access::Write).map(|(path, _)| path.as_path()).collect();

        let mut repositories = Repositories::new(is_own);
        if tier != Tier::None {
            let names = HOST_FILES.names.iter().filter(|_| tier == Tier::Landlock);
            HOST_FILES.system.iter().chain(names).filter(|_| interpreter.is_some()).for_each(|path| builder.show(path));
            for path in &self.hide {
                builder.hide(path, workspace)?;
            }
            let installation = interpreter.map(|found| installation(found, &writable)).unwrap_or_default();
            for tree in writable.iter().filter(|tree| tree.is_dir()) {
                // A script may have made it so, to hide the repositories in it.
                tree.join(".").read_dir().blame(format_args!("cannot list {}", tree.display()))?;
            }
            writable.iter().for_each(|tree| repositories.search(tree, &HOST_FILES.git));
            for path in installation.iter().chain(&self.protect) {
                builder.protect(path, &writable)?;
            }
            for found in self.code_paths.iter().filter_map(|path| paths::resolve(path).ok()) {
                if writable.contains(&&*found.real) {
                    return Err(holds_code(&found.real));
                }
                builder.guard(found);
            }
            // A script may have written these, so one that makes no sense must not stop later runs.
            repositories.protected.iter().for_each(|path| drop(builder.protect(path, &writable)));
            installation.iter().for_each(|path| builder.show(path));
            for source in interpreter.iter().flat_map(|found| &found.editable) {
                repositories.consulted.push((source.clone(), Stamp::of(source)));
                builder.show_source(source);
            }
        }
        let awaited = std::mem::take(&mut builder.awaited);
        let view = builder.finish();
        if let (Tier::Landlock, Some((hidden, _))) =
            (tier, view.entries.iter().find(|(_, access)| *access == Access::Hidden))
        {
            return Err(cannot_hide(hidden));
        }
        let changeable = view
            .entries
            .iter()
            .map(|(path, _)| path)
            .filter(|path| opened.iter().any(|(tree, _)| path.starts_with(tree)));
        let identities =
            changeable.chain(&view.absent).chain(&awaited).map(|path| (path.clone(), Identity::of(path))).collect();
        Ok(Snapshot { view: Arc::new(view), identities, consulted: repositories.consulted })
    }
}

/// A view, and what tells whether it still fits the host's files.
#[derive(Clone, Default)]
pub struct Snapshot {
    pub view: Arc<View>,
    identities: Vec<(PathBuf, Option<Identity>)>,
    consulted: Vec<(PathBuf, Stamp)>,
}

impl Snapshot {
    pub const OUTDATED: &str = "a file that scripts must not change or read, such as .git/config, was made or replaced";

    /// Whether a cell that was built from it still guards the right files. When the host replaces
    /// a file, as `git config` does, the cell's mount on it goes too.
    pub fn cells_are_current(&self) -> bool {
        self.identities.iter().all(|(path, identity)| Identity::of(path) == *identity)
    }

    /// Completes once that is no longer so.
    pub async fn outdated(&self) {
        while self.cells_are_current() {
            tokio::time::sleep(PATROL_PAUSE).await;
        }
    }

    /// Whether a new snapshot would find the same repositories.
    pub fn search_is_current(&self) -> bool {
        self.consulted.iter().all(|(path, stamp)| Stamp::of(path) == *stamp)
    }
}

#[derive(Clone, Copy, PartialEq)]
struct Identity((u64, u64), Option<SystemTime>);

impl Identity {
    fn of(path: &Path) -> Option<Self> {
        path.symlink_metadata().ok().map(|found| Identity(os::identity(&found), found.created().ok()))
    }
}

pub fn real_workspace(path: &Path) -> Result<PathBuf> {
    os::real_path(path).blame(format_args!("workspace {}", path.display()))
}

pub fn holds_code(folder: &Path) -> Error {
    Error::invalid(format_args!(
        "{} cannot be writable, since an MCP server loads code from it; move the server's script to another folder, \
         or give the server another cwd",
        folder.display()
    ))
}

pub(super) fn cannot_hide(path: &Path) -> Error {
    Error::invalid(format_args!(
        "{} must stay unreadable, and the landlock tier cannot hide a part of an opened folder; \
         open a folder that does not hold it, or unlock the namespaces tier (see `toolcell doctor`)",
        path.display()
    ))
}

fn existing(path: &Path) -> std::io::Result<Resolved> {
    let found = paths::resolve(&std::path::absolute(path)?)?;
    if found.is_barred {
        path.metadata()?;
    }
    if found.exists { Ok(found) } else { Err(std::io::Error::from_raw_os_error(NO_SUCH_FILE)) }
}

fn is_reserved(path: &Path) -> bool {
    let in_shm = path.parent().is_some_and(|parent| parent.starts_with("/dev/shm"));
    path == Path::new("/")
        || !in_shm && ["/proc", "/sys", "/dev", PRIVATE].iter().any(|reserved| path.starts_with(reserved))
}

fn grantable(found: Resolved) -> Result<Resolved> {
    match is_reserved(&found.real) {
        true => Err(Error::invalid(format_args!(
            "{} cannot be opened to scripts; name a folder of files",
            found.real.display()
        ))),
        false => Ok(found),
    }
}

/// The interpreter's own files: readable, and never writable.
fn installation(interpreter: &InterpreterFolders, writable: &[&Path]) -> Vec<PathBuf> {
    let home = std::env::home_dir().map(|home| home.join(".local"));
    let mut paths = Vec::new();
    for prefix in &interpreter.prefixes {
        let real = prefix.canonicalize().unwrap_or_else(|_| prefix.clone());
        match writable.iter().copied().chain(home.as_deref()).any(|inner| inner.starts_with(&real)) {
            true => paths.extend(PREFIX_PARTS.iter().map(|part| prefix.join(part))),
            false => paths.push(prefix.clone()),
        }
    }
    let InterpreterFolders { executable, standard_library, site_folders, libraries, .. } = interpreter;
    paths.extend([executable].into_iter().chain(standard_library).chain(site_folders).chain(libraries).cloned());
    paths
}

#[derive(Default)]
struct Builder {
    entries: BTreeMap<PathBuf, Access>,
    links: BTreeMap<PathBuf, PathBuf>,
    absent: Vec<PathBuf>,
    listable: Vec<PathBuf>,
    /// What will have to be hidden, should it come to exist.
    awaited: Vec<PathBuf>,
}

impl Builder {
    fn access(&self, path: &Path) -> Option<Access> {
        path.ancestors().find_map(|above| self.entries.get(above).copied())
    }

    /// Adds what the user named. Reading and writing the same path means writing it.
    fn open(&mut self, found: Resolved, access: Access) {
        let held = self.entries.entry(found.real).or_insert(access);
        *held = access.max(*held);
        self.links.extend(found.links);
    }

    /// Makes a path readable, if it is not yet.
    fn show(&mut self, path: &Path) {
        let Ok(found) = existing(path) else { return };
        if !matches!(self.access(&found.real), Some(Access::Read | Access::Write)) && found.real != Path::new("/") {
            self.entries.insert(found.real, Access::Read);
        }
        self.links.extend(found.links);
    }

    /// Makes an editable install importable. Of a project's top folder, only its modules are shown.
    fn show_source(&mut self, source: &Path) {
        let Ok(found) = existing(source) else { return };
        let is_plantable = |link: &PathBuf| self.access(link) == Some(Access::Write);
        if source.is_symlink()
            || found.links.iter().any(|(link, _)| is_plantable(link))
            || self.access(&found.real) == Some(Access::Write)
        {
            return;
        }
        let is_project = ["pyproject.toml", "setup.py", ".git"].iter().any(|marker| source.join(marker).exists());
        if !is_project || source.join("__init__.py").exists() {
            return self.show(source);
        }
        for entry in std::fs::read_dir(source).into_iter().flatten().flatten().map(|entry| entry.path()) {
            let is_module = entry
                .extension()
                .is_some_and(|kind| ["py", "so", "egg-info", "dist-info"].iter().any(|known| kind == *known));
            if !entry.is_symlink() && (is_module || entry.join("__init__.py").exists()) {
                self.show(&entry);
            }
        }
        self.listable.push(found.real);
    }

    fn hide(&mut self, path: &Path, workspace: Option<&Path>) -> Result<()> {
        let Ok(found) = paths::resolve(path) else { return Ok(()) };
        if Some(found.real.as_path()) == workspace {
            return Err(Error::invalid(format_args!("the workspace cannot be {}, which holds keys", path.display())));
        }
        // Whoever names it exactly means it.
        if self.entries.contains_key(&found.real) {
            return Ok(());
        }
        match self.access(&found.real) {
            Some(_) if found.exists => drop(self.entries.insert(found.real.clone(), Access::Hidden)),
            Some(_) => self.awaited.push(found.real.clone()),
            None => {}
        }
        self.guard(found);
        Ok(())
    }

    fn protect(&mut self, path: &Path, writable: &[&Path]) -> Result<()> {
        if writable.is_empty() {
            return Ok(());
        }
        let Ok(found) = paths::resolve(path) else { return Ok(()) };
        if let Some(tree) = writable.iter().find(|tree| tree.starts_with(&found.real)) {
            let (tree, path) = (tree.display(), path.display());
            return Err(Error::invalid(format_args!(
                "{tree} cannot be writable, since the host runs or trusts what is in {path}"
            )));
        }
        self.guard(found);
        Ok(())
    }

    /// Stops a cell from changing what the path leads to.
    fn guard(&mut self, found: Resolved) {
        self.hold_links(&found.links);
        match self.access(&found.real) {
            Some(Access::Write) if found.exists => drop(self.entries.insert(found.real, Access::Read)),
            Some(Access::Write) => self.absent.push(found.real),
            _ => {}
        }
    }

    fn hold_links(&mut self, links: &[(PathBuf, PathBuf)]) {
        for (link, _) in links {
            if self.access(link) == Some(Access::Write) {
                self.entries.insert(link.clone(), Access::Read);
            }
        }
    }

    fn finish(mut self) -> View {
        let mut links: Vec<_> = std::mem::take(&mut self.links).into_iter().collect();
        self.hold_links(&links);
        links.retain(|(link, _)| matches!(self.access(link), None | Some(Access::Hidden)));
        let mut absent = std::mem::take(&mut self.absent);
        absent.retain(|path| self.access(path) == Some(Access::Write));
        absent.sort();
        absent.dedup();
        for (path, access) in self.entries.clone() {
            if access != Access::Write && path.parent().and_then(|parent| self.access(parent)) == Some(access) {
                self.entries.remove(&path);
            }
        }
        // Each folder on the way to a rule gets one too, or it could be renamed to shake that off.
        let ruled: Vec<_> = self.entries.keys().chain(&absent).cloned().collect();
        for above in ruled.iter().flat_map(|path| path.ancestors().skip(1)) {
            if self.access(above) == Some(Access::Write) {
                self.entries.insert(above.into(), Access::Write);
            }
        }
        View { entries: self.entries.into_iter().collect(), links, absent, listable: self.listable }
    }
}
