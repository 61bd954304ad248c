//! Finds a Python interpreter, and learns what a cell needs of it.

use std::collections::BTreeMap;
use std::hash::{DefaultHasher, Hash, Hasher};
use std::io::{Read, Write};
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use serde::{Deserialize, Serialize};
use tokio::io::AsyncWriteExt;
use toolcell_keeper::private;

use crate::error::Context;
use crate::runtime::orders::{CLIENT_MODULES, RUNNER_MODULES, modules};
use crate::runtime::variables::{self, Variables};
use crate::sandbox::os::{self, Stamp};
use crate::sandbox::{InterpreterFolders, Policy};
use crate::{Error, Result};

const PROBE: &str = include_str!("../../runtime-stubs/_toolcell_probe.py");
const TEMPLATE_MODULES: [(&str, &str); 2] = modules!("": "_toolcell_site", "_toolcell_template");

const PROBE_PATIENCE: Duration = Duration::from_secs(60);

#[derive(Serialize, Deserialize)]
pub struct Interpreter {
    pub folders: InterpreterFolders,
    pub version: String,
    /// The one that a virtual environment was made from.
    pub base_executable: PathBuf,
    user_base: Option<PathBuf>,
    /// toolcell's Python modules, compiled by this interpreter.
    pub bundle: Vec<u8>,
    /// The folders that change when a package is installed or removed.
    packages: Vec<(PathBuf, Stamp)>,
    /// What else the findings rest on.
    installation: Vec<(PathBuf, Stamp)>,
}

#[derive(Deserialize)]
struct Findings {
    #[serde(flatten)]
    folders: InterpreterFolders,
    version: String,
    base_executable: PathBuf,
    user_base: Option<PathBuf>,
}

impl Interpreter {
    /// The named interpreter, or else the active environment's, or else `python3`.
    pub async fn find(python: Option<&Path>, state_dir: Option<&Path>) -> Result<Self> {
        let program = locate(&named_python(python).unwrap_or(os::PYTHON.into()))?;
        let cache = state_dir.and_then(|state_dir| cache_file(&program, state_dir));
        if let Some(cached) =
            cache.as_deref().and_then(load).filter(|cached| cached.is_current() && unchanged(&cached.installation))
        {
            return Ok(cached);
        }
        let probed =
            probe(&program).await.blame(format_args!("{} cannot be used as the interpreter", program.display()))?;
        // Without a cache a cold start is slower, and nothing else.
        let _ = cache.map(|file| store(&file, &probed));
        Ok(probed)
    }

    pub fn is_current(&self) -> bool {
        unchanged(&self.packages)
    }

    /// The variables that are the same in every cell. The profile's come last, and win.
    pub(super) fn environment(&self, policy: &Policy) -> Variables {
        let mut path = self.folders.executable.parent().unwrap_or(Path::new("/usr/bin")).as_os_str().to_owned();
        path.push(":/usr/local/bin:/usr/bin:/bin:/usr/sbin:/sbin");
        let mut environment = variables::usual();
        environment.extend(["LOGNAME", "USER"].map(|name| (name.into(), policy.user_name().into())));
        environment.insert("PATH".into(), path);
        environment.extend(self.user_base.clone().map(|base| ("PYTHONUSERBASE".into(), base.into())));
        environment.extend(variables::of_profile(policy));
        environment.remove(std::ffi::OsStr::new("PYTHONPATH"));
        environment
    }
}

/// The one that the user has chosen, by its name or by activating its environment.
pub(super) fn named_python(python: Option<&Path>) -> Option<PathBuf> {
    let active = std::env::var_os("VIRTUAL_ENV").map(|prefix| Path::new(&prefix).join(os::PYTHON_IN_PREFIX));
    python.map(Into::into).or(active.filter(|path| path.exists()))
}

pub(super) fn locate(name: &Path) -> Result<PathBuf> {
    let not_found =
        |_| Error::invalid(format_args!("there is no Python interpreter {}; name one with --python", name.display()));
    std::path::absolute(which::which(name).map_err(not_found)?).context("find the current folder")
}

/// What the host runs of a virtual environment.
pub fn parts_of_prefix(prefix: PathBuf) -> impl Iterator<Item = PathBuf> {
    ["bin", "lib", "Lib", "Scripts", "pyvenv.cfg"]
        .into_iter()
        .map(move |part| prefix.join(part))
        .filter(|path| path.exists())
}

/// The variables that name a private folder's parts.
pub(super) fn folder_variables(private: &Path, temporary: PathBuf) -> Variables {
    let folders =
        [("HOME", private.join(private::HOME)), ("TMPDIR", temporary), ("TOOLCELL_OUT", private.join(private::OUT))];
    folders.into_iter().map(|(name, path)| (name.into(), path.into())).collect()
}

fn unchanged(stamps: &[(PathBuf, Stamp)]) -> bool {
    stamps.iter().all(|(path, stamp)| Stamp::of(path) == *stamp)
}

async fn probe(program: &Path) -> std::result::Result<Interpreter, Box<dyn std::error::Error + Send + Sync>> {
    let mut command = tokio::process::Command::new(program);
    command.args(["-I", "-S", "-B", "-c", PROBE]).stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::piped());
    let mut child = command.kill_on_drop(true).spawn()?;
    let modules: BTreeMap<_, _> = CLIENT_MODULES.into_iter().chain(RUNNER_MODULES).chain(TEMPLATE_MODULES).collect();
    let sources = serde_json::to_vec(&modules)?;
    let mut stdin = child.stdin.take().expect("it is piped");
    // If it stops reading, its own error says more than a broken pipe does.
    let feed = async move { drop(stdin.write_all(&sources).await) };
    let (_, output) = tokio::time::timeout(PROBE_PATIENCE, async { tokio::join!(feed, child.wait_with_output()) })
        .await
        .map_err(|_| "it does not answer")?;
    let output = output?;
    let Some(end) =
        memchr::memchr(b'\n', &output.stdout).filter(|_| output.status.success() && output.stdout.starts_with(b"{"))
    else {
        let said = String::from_utf8_lossy(&output.stderr);
        return Err(format!(
            "it did not answer as CPython 3.9 or newer does. {}",
            crate::util::shorten(said.trim(), 2000)
        )
        .trim_end()
        .into());
    };
    let Findings { folders, version, base_executable, user_base } = serde_json::from_slice(&output.stdout[..end])?;
    let stamped = |path: PathBuf| (path.clone(), Stamp::of(&path));
    let configurations = folders.prefixes.iter().map(|prefix| prefix.join("pyvenv.cfg"));
    let installation = configurations.chain([program.into(), folders.executable.clone()]).map(stamped).collect();
    let packages = folders.site_folders.iter().cloned().map(stamped).collect();
    Ok(Interpreter {
        bundle: output.stdout[end + 1..].to_vec(),
        folders,
        version,
        base_executable,
        user_base,
        packages,
        installation,
    })
}

/// `None` for a script such as a pyenv shim, which may choose another interpreter each time.
fn cache_file(program: &Path, state_dir: &Path) -> Option<PathBuf> {
    let mut magic = [0; 4];
    std::fs::File::open(program).ok()?.read_exact(&mut magic).ok()?;
    let is_python = program.canonicalize().ok()?.file_name()?.as_encoded_bytes().starts_with(b"python");
    let mut key = DefaultHasher::new();
    (program, env!("CARGO_PKG_VERSION"), PROBE, CLIENT_MODULES, RUNNER_MODULES, TEMPLATE_MODULES).hash(&mut key);
    (std::env::var_os("HOME"), std::env::var_os("PYTHONUSERBASE")).hash(&mut key);
    (magic == *b"\x7fELF" && is_python).then(|| state_dir.join(format!("interpreters/{:016x}", key.finish())))
}

fn load(file: &Path) -> Option<Interpreter> {
    let mut file = std::fs::File::open(file).ok()?;
    // It holds code that a template runs, so nobody else may have written it.
    let is_own = |(owner, _, mode): (u32, u32, u32)| owner == os::own_user().0 && mode & 0o022 == 0;
    let found = file.metadata().ok().filter(|found| is_own(os::ownership(found)))?;
    let mut bytes = Vec::with_capacity(found.len() as usize);
    file.read_to_end(&mut bytes).ok()?;
    postcard::from_bytes(&bytes).ok()
}

fn store(file: &Path, interpreter: &Interpreter) -> std::io::Result<()> {
    let folder = file.parent().expect("it is in the state folder");
    os::make_private_folder(folder)?;
    let mut staged = tempfile::NamedTempFile::new_in(folder)?;
    staged.write_all(&postcard::to_allocvec(interpreter).map_err(std::io::Error::other)?)?;
    staged.persist(file).map(drop).map_err(|error| error.error)
}
