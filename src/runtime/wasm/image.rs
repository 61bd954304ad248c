//! Where the guest comes from, and its machine code, which is compiled once and kept in the state folder.

use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};

use wasmtime::component::Component;
use wasmtime::{Config, Engine};

use crate::error::Context;
use crate::runtime::orders::{CLIENT_MODULES, RUNNER_MODULES};
use crate::sandbox::os;
use crate::{Error, Result};

macro_rules! sources {
    ($($path:literal),*) => { [$(($path, include_str!(concat!("../../../guest/", $path)))),*] };
}

/// Empty unless `TOOLCELL_GUEST` named one as this was built.
static EMBEDDED: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/guest.wasm.gz"));
const SOURCES: [(&str, &str); 6] = sources!(
    "build.py",
    "cell.wit",
    "app/_toolcell_gaps.py",
    "app/_toolcell_guest.py",
    "app/_toolcell_host.py",
    "app/_toolcell_library.py"
);
const FOLDER: &str = "wasm";
/// CPython frees nested objects by recursion, and cannot see how much of this stack that takes.
const STACK_BYTES: usize = 128 << 20;
pub const HOW_TO_BUILD: &str = "run `toolcell build-wasm` once";

fn digest(value: impl std::hash::Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}

fn version() -> u64 {
    digest((SOURCES, CLIENT_MODULES, RUNNER_MODULES))
}

fn guest_file(state_dir: &Path) -> PathBuf {
    state_dir.join(FOLDER).join(format!("{:016x}.wasm.gz", version()))
}

/// Runs `guest/build.py` with `python`, unless the guest is there, and compiles it.
pub fn build(python: &Path, state_dir: &Path) -> Result<()> {
    const WHAT: &str = "build the WebAssembly guest";
    if EMBEDDED.is_empty() && !guest_file(state_dir).exists() {
        let tree = os::temporary_folder("toolcell-", &std::env::temp_dir()).context(WHAT)?;
        let own = SOURCES.map(|(path, text)| (format!("guest/{path}"), text));
        let modules = CLIENT_MODULES
            .into_iter()
            .chain(RUNNER_MODULES)
            .map(|(name, text)| (format!("runtime-stubs/{name}.py"), text));
        for (path, text) in own.into_iter().chain(modules).map(|(path, text)| (tree.path().join(path), text)) {
            std::fs::create_dir_all(path.parent().unwrap_or(&path))
                .and_then(|()| std::fs::write(&path, text))
                .context(WHAT)?;
        }
        os::make_private_folder(&state_dir.join(FOLDER)).context(WHAT)?;
        let mut command = std::process::Command::new(python);
        let status = command.arg(tree.path().join("guest/build.py")).arg(guest_file(state_dir)).status();
        let status = status.blame(format_args!("could not start {}; name a Python with --python", python.display()))?;
        status.success().then_some(()).ok_or("its script has failed").context(WHAT)?;
    }
    load(Some(state_dir)).map(drop)
}

pub fn load(state_dir: Option<&Path>) -> Result<Component> {
    const WHAT: &str = "compile the WebAssembly guest";
    let mut config = Config::new();
    config.epoch_interruption(true).max_wasm_stack(STACK_BYTES).async_stack_size(STACK_BYTES + (1 << 20));
    // Instances share the image's pages until they write to them. `interrupt.rs` relies on memory that stays in place.
    config.memory_guaranteed_dense_image_size(256 << 20).memory_may_move(false).wasm_backtrace_max_frames(None);
    let engine = Engine::new(&config).context(WHAT)?;
    let key = digest((version(), engine.precompile_compatibility_hash()));
    let cache = state_dir.map(|state| state.join(FOLDER).join(format!("{key:016x}.compiled")));
    if let Some(compiled) = cache.as_deref().and_then(|path| open_compiled(&engine, path)) {
        return Ok(compiled);
    }
    let stored = state_dir.filter(|_| EMBEDDED.is_empty()).and_then(|state| std::fs::read(guest_file(state)).ok());
    let (packed, mut guest) = (stored.as_deref().unwrap_or(EMBEDDED), Vec::new());
    if packed.is_empty() {
        return Err(Error::unavailable(format_args!(
            "this build of toolcell lacks the WebAssembly guest; {HOW_TO_BUILD}"
        )));
    }
    flate2::read::GzDecoder::new(packed).read_to_end(&mut guest).context(WHAT)?;
    let compiled = Component::new(&engine, &guest).context(WHAT)?;
    // Without a cache a start is slower, and nothing else.
    let kept = cache.filter(|path| store(&compiled, path).is_ok()).and_then(|path| open_compiled(&engine, &path));
    Ok(kept.unwrap_or(compiled))
}

#[expect(unsafe_code, reason = "wasmtime cannot check machine code")]
fn open_compiled(engine: &Engine, path: &Path) -> Option<Component> {
    let is_own = |path: &Path| {
        let (owner, _, mode) = os::ownership(&path.symlink_metadata().ok()?);
        (owner == os::own_user().0 && mode & 0o022 == 0).then_some(())
    };
    is_own(path.parent()?).and(is_own(path))?;
    // SAFETY: only this user can have written it, no cell can, and `store` never changes a file that has this name.
    let mapped = unsafe { Component::deserialize_file(engine, path) };
    // SAFETY: likewise. Wine, and a mount without execution, cannot map it.
    mapped.ok().or_else(|| unsafe { Component::deserialize(engine, std::fs::read(path).ok()?) }.ok())
}

fn store(compiled: &Component, path: &Path) -> std::io::Result<()> {
    let folder = path.parent().unwrap_or(path);
    os::make_private_folder(folder)?;
    // Each is large, and other versions' are seldom wanted again.
    let is_old = |entry: &std::fs::DirEntry| {
        let age = entry.metadata().and_then(|found| found.modified()).ok().and_then(|date| date.elapsed().ok());
        !entry.file_name().to_string_lossy().starts_with(&format!("{:016x}.", version()))
            && age.is_some_and(|age| age.as_secs() > 7 * 24 * 3600)
    };
    folder.read_dir()?.flatten().filter(is_old).for_each(|entry| drop(std::fs::remove_file(entry.path())));
    let mut staged = tempfile::NamedTempFile::new_in(folder)?;
    staged.write_all(&compiled.serialize().map_err(std::io::Error::other)?)?;
    staged.as_file().sync_all()?;
    staged.persist(path).map(drop).map_err(|error| error.error)
}
