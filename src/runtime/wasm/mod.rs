//! The WebAssembly runtime: CPython for WASI inside wasmtime, which needs nothing of the kernel. `guest/` is its other half.

mod fence;
mod files;
pub mod image;
mod instance;
mod interrupt;
mod streams;

use std::path::{Path, PathBuf};
use std::sync::Arc;

use serde_json::json;
use toolcell_keeper::private;
use wasmtime::component::InstancePre;

use self::instance::Guest;
use super::commands::{Launcher, NoCommands};
use super::interpreter::named_python;
use super::plain::{Plain, Room, Rooms, Start, Started, Starter};
use super::{Facts, Mode, Runtime, Settings, parts_of_prefix, variables};
use crate::error::Context;
use crate::rpc::Transport;
use crate::sandbox::{Mechanism, PRIVATE, Policy, Profile, Snapshot, Tier, os};
use crate::util::BoxFuture;
use crate::{Error, Result};

pub const PYTHON_VERSION: &str = "3.14.0";

struct Wasm {
    ready: InstancePre<Guest>,
    policy: Arc<Policy>,
    settings: Arc<Settings>,
    /// The folders of the host's interpreter that hold its installed packages.
    packages: Vec<PathBuf>,
}

pub async fn start(
    mut profile: Profile,
    settings: Arc<Settings>,
    workspace: Option<&Path>,
) -> Result<Arc<dyn Runtime>> {
    let lacks = [(profile.terminal.is_granted, "`terminal`"), (!profile.network.allow.is_empty(), "--allow-host")];
    if let Some((_, what)) = lacks.into_iter().find(|(is_asked, _)| *is_asked) {
        return Err(Error::invalid(format_args!(
            "{what} needs --runtime native, since a WebAssembly guest has neither processes nor a network"
        )));
    }
    let state_dir = settings.state_dir.clone();
    let ready = tokio::task::spawn_blocking(move || instance::link(&image::load(state_dir.as_deref())?)).await;
    let ready = ready.context("load the WebAssembly guest")??;
    let rooms = Rooms::new(matches!(settings.mode, Mode::Warm)).context("make a temporary folder")?;
    let prefixes = prefixes_of(settings.python.as_deref())?;
    let packages: Vec<_> = prefixes.iter().flat_map(|prefix| packages_in(prefix)).collect();
    let mut files = profile.files.clone();
    files.read.extend(packages.clone());
    files.protect.extend(prefixes.into_iter().flat_map(parts_of_prefix));
    files.hide.push(rooms.folder.clone());
    profile.process.programs = false;
    let policy = Arc::new(Policy::elsewhere(Tier::Namespaces, profile, &files, [Mechanism::Runtime; 3])?);
    let wasm = Wasm { ready, policy: policy.clone(), settings: settings.clone(), packages };
    Plain::start(Box::new(wasm), (policy, settings, rooms), workspace).await
}

/// Found without running it. Only an interpreter that the user has chosen lends its packages.
fn prefixes_of(python: Option<&Path>) -> Result<Vec<PathBuf>> {
    let Some(program) = named_python(python).map(|name| super::interpreter::locate(&name)).transpose()? else {
        return Ok(Vec::new());
    };
    Ok(program
        .ancestors()
        .skip(1)
        .take(2)
        .filter(|prefix| !packages_in(prefix).is_empty())
        .take(1)
        .map(Into::into)
        .collect())
}

fn packages_in(prefix: &Path) -> Vec<PathBuf> {
    let versions = prefix.join("lib").read_dir().into_iter().flatten().flatten().map(|entry| entry.path());
    let folders =
        versions.chain([prefix.join("Lib")]).filter_map(|folder| os::real_path(&folder.join("site-packages")).ok());
    folders.collect::<std::collections::BTreeSet<_>>().pop_last().into_iter().collect()
}

impl Starter for Wasm {
    fn facts(&self) -> Facts {
        let (python_version, python) = (PYTHON_VERSION.into(), "WebAssembly".into());
        Facts { isolation: "wasm", transport: Transport::Direct, python_version, python, has_checkpoints: false }
    }

    fn snapshot(&self, workspace: Option<&Path>) -> Result<Snapshot> {
        self.policy.shared(workspace)
    }

    fn seen(&self, room: &Room, path: &Path) -> PathBuf {
        seen(room, path).into()
    }

    fn start(&self, start: Start) -> BoxFuture<'_, Result<Started>> {
        let Start { room, will_wait, expects_calls, .. } = &start;
        let mut variables = variables::usual();
        let folders = [("HOME", private::HOME), ("TOOLCELL_OUT", private::OUT)];
        variables.extend(folders.map(|(name, folder)| (name.into(), format!("{PRIVATE}/{folder}").into())));
        variables.extend(
            [("TMPDIR", "/tmp"), ("USER", "user"), ("LOGNAME", "user")]
                .map(|(name, value)| (name.into(), value.into())),
        );
        variables.extend(variables::of_profile(&self.policy));
        let named = variables.get(std::ffi::OsStr::new("PYTHONPATH")).into_iter().flat_map(std::env::split_paths);
        let named = named.map(|folder| seen(room, &room.workspace.join(folder)));
        let import_path: Vec<_> = std::iter::once(seen(room, &room.workspace)).chain(named).collect();
        let terms = json!({
            "private": PRIVATE,
            "workspace": seen(room, &room.workspace),
            "import_path": import_path,
            "packages": self.packages.iter().map(|folder| os::guest_path(folder)).collect::<Vec<_>>(),
            "variables": variables.iter().map(|(name, value)| [name.to_string_lossy(), value.to_string_lossy()]).collect::<Vec<_>>(),
            "preload": self.settings.preload,
            "will_wait": will_wait,
            "expects_calls": expects_calls,
        });
        Box::pin(instance::start(self.ready.clone(), start, &self.policy.profile, terms.to_string()))
    }

    fn launcher(&self, _: Arc<Room>) -> Box<dyn Launcher> {
        Box::new(NoCommands)
    }
}

fn seen(room: &Room, path: &Path) -> String {
    match path.strip_prefix(&room.folder) {
        Ok(inside) => inside.iter().fold(PRIVATE.into(), |above: String, name| format!("{above}/{}", name.display())),
        Err(_) => os::guest_path(path),
    }
}
